//! One table of tools on every tier. `worker` runs it a second time as an ordinary user, who has no
//! cgroup.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::time::Duration;

use libtest_mimic::Trial;
use toolbus_sandbox_runner::Runner;
use toolbus_sandbox_runner::protocol::{Limit, Report, RunEnd, Spec, Tier};

use crate::ending::run_cgroups;
use crate::harness::*;

type Host = (&'static str, Tier, fn() -> Runner);
type Case = (&'static str, fn(&Fixture));

const CASES: [Case; 11] = [
    ("loops", |fixture| {
        let mut spec = shell("while :; do :; done");
        spec.limits.wall_time = Duration::from_secs(2);
        spec.limits.cpu_millicores = 8000;
        assert_eq!(fixture.run(spec).end, RunEnd::TimedOut);
    }),
    ("over_allocates", |fixture| {
        fixture.is_stopped_for(Limit::Memory, "dd if=/dev/zero of=/dev/null bs=400M")
    }),
    ("forks_without_end", |fixture| {
        fixture.is_stopped_for(
            Limit::Processes,
            "for i in $(seq 300); do $SLEEP & done; wait",
        )
    }),
    ("fills_its_scratch", |fixture| {
        fixture.is_stopped_for(Limit::Scratch, "head -c 64M /dev/zero > $TMPDIR/a; $SLEEP")
    }),
    ("floods_its_output", |fixture| {
        fixture.is_stopped_for(Limit::Stdout, "yes")
    }),
    ("reads_a_marker_file", |fixture| {
        let folder = Folder::reachable();
        folder.write("marker", "secret");
        fixture.is_refused(&format!("cat {}/marker", folder.path.display()));
        fixture.is_refused(&format!("chmod 700 {}/marker", folder.path.display()));
    }),
    ("reads_the_workers_environment", |fixture| {
        fixture.is_refused(&format!("cat /proc/{}/environ", std::process::id()))
    }),
    ("signals_a_neighbour", |fixture| {
        fixture.is_refused(&format!("kill -9 {}", fixture.neighbour))
    }),
    ("calls_an_unlisted_mock", |fixture| {
        let mock = TcpListener::bind("127.0.0.1:0").unwrap();
        fixture.is_refused(&format!(
            "bash -c 'echo > /dev/tcp/127.0.0.1/{}'",
            mock.local_addr().unwrap().port()
        ));
        mock.set_nonblocking(true).unwrap();
        assert!(mock.accept().is_err());
    }),
    ("leaves_a_daemon_and_files", |fixture| {
        let report = fixture.run(shell(
            "(setsid $SLEEP &); cd $TOOLBUS_OUT; mkdir d; tr a-z A-Z > d/f; ln -s /etc/passwd link",
        ));
        let files: Vec<_> = report
            .out_files
            .iter()
            .map(|file| (file.name.as_str(), &file.content[..]))
            .collect();
        assert_eq!(
            (&report.end, files),
            (&RunEnd::Exited(0), vec![("d/f", &b"INPUT"[..])]),
            "{}",
            log(&report)
        );
    }),
    ("is_an_ordinary_program", |fixture| {
        let interpreters = Interpreters::reachable();
        let script = r#"echo b a | tr ' ' '\n' | sort | head -1
            python3 -c 'import concurrent.futures as f, numpy
print(sum(f.ThreadPoolExecutor(2).map(numpy.sum, [[1], [2]])))'
            node -p 'require("child_process").execSync("echo node").toString().trim()'"#;
        let mut spec = Spec {
            runtime_dirs: vec![interpreters.path.clone()],
            ..shell(script)
        };
        // The copy of Node would look for this where it was installed.
        spec.env.push(("OPENSSL_CONF".into(), "/dev/null".into()));
        spec.env.push(("OPENBLAS_NUM_THREADS".into(), "2".into()));
        spec.limits.memory_bytes = 1024 * MIB;
        let report = fixture.run(spec);
        assert_eq!(
            report.stdout,
            b"a\n3\nnode\n",
            "{:?} {}",
            report.end,
            log(&report)
        );
    }),
];

pub fn trials() -> Vec<Trial> {
    let hosts: &[Host] = &[
        ("namespaces", Tier::Namespaces, runner),
        (
            "landlock",
            Tier::Landlock {
                newest_version: u8::MAX,
            },
            runner,
        ),
        (
            "as_on_ubuntu",
            Tier::Landlock { newest_version: 4 },
            runner_without_user_namespaces,
        ),
        #[cfg(feature = "system-tests")]
        (
            "gvisor",
            Tier::Gvisor {
                runsc: "/usr/bin/runsc".into(),
            },
            runner,
        ),
    ];
    let trial = |(host, tier, start): Host, (what, case): Case| {
        Trial::test(format!("tiers::{host}::a_tool_that_{what}"), move || {
            run_case(start(), tier, case);
            Ok(())
        })
    };
    hosts
        .iter()
        .flat_map(|host| CASES.map(|case| trial(host.clone(), case)))
        .collect()
}

struct Fixture {
    runner: Runner,
    tier: Tier,
    sleeper: Sleeper,
    /// The host's id for a process of another run.
    neighbour: i32,
}

/// Runs one case beside a neighbouring run, which must finish normally. Nothing of either run may
/// be left afterwards.
fn run_case(runner: Runner, tier: Tier, case: fn(&Fixture)) {
    let name = Sleeper::new().command();
    let mut neighbour = Run::start(
        &runner,
        &Spec {
            tier: tier.clone(),
            ..command(&["sh", "-c", "echo >&3; read go <&3", &name])
        },
    );
    neighbour.wait_for_channel_output();
    let supervisor =
        all_pids().find(|pid| descends_from(*pid, &runner) && !run_cgroups(*pid).is_empty());
    let cgroups = supervisor.map(run_cgroups).unwrap_or_default();
    let is_neighbour = |pid: &i32| {
        proc_file(*pid, "cmdline").contains(&name)
            || descends_from(*pid, &runner) && proc_file(*pid, "cmdline").contains("runsc")
    };
    let fixture = Fixture {
        neighbour: all_pids().find(is_neighbour).unwrap(),
        runner,
        tier,
        sleeper: Sleeper::new(),
    };
    case(&fixture);

    neighbour.channel.write_all(b"\n").unwrap();
    assert_eq!(neighbour.report().end, RunEnd::Exited(0));
    assert!(fixture.sleeper.is_gone());
    let work_dir = fixture.runner.work_dir();
    wait_until("only the runner is left", || {
        all_pids()
            .filter(|pid| descends_from(*pid, &fixture.runner))
            .count()
            == 1
    });
    assert_eq!(fs::read_dir(work_dir).unwrap().count(), 0);
    assert!(
        !fs::read_to_string("/proc/self/mountinfo")
            .unwrap()
            .contains("/run/tool")
    );
    for cgroup in cgroups {
        assert!(
            fs::read_dir(cgroup.parent().unwrap())
                .unwrap()
                .all(|entry| !entry.unwrap().path().is_dir())
        );
    }
}

/// The runner is recognised by its command line, which names its work folder.
fn descends_from(pid: i32, runner: &Runner) -> bool {
    let mut line = std::iter::successors(Some(pid), |pid| {
        status_field(*pid, "PPid:")
            .parse()
            .ok()
            .filter(|parent| *parent > 1)
    });
    line.any(|pid| proc_file(pid, "cmdline").contains(runner.work_dir().to_str().unwrap()))
}

fn log(report: &Report) -> String {
    String::from_utf8_lossy(&report.stderr_tail).into_owned()
}

impl Fixture {
    fn run(&self, mut spec: Spec) -> Report {
        spec.tier = self.tier.clone();
        spec.stdin = b"input".into();
        spec.env.push(("SLEEP".into(), self.sleeper.command()));
        Run::start(&self.runner, &spec).report()
    }

    fn is_stopped_for(&self, limit: Limit, script: &str) {
        let mut spec = shell(script);
        spec.limits.processes = 16;
        let report = self.run(spec);
        assert_eq!(report.end, RunEnd::OverLimit(limit), "{}", log(&report));
    }

    fn is_refused(&self, script: &str) {
        let report = self.run(shell(&format!("{script} || echo refused")));
        assert_eq!(
            (&report.end, &report.stdout[..]),
            (&RunEnd::Exited(0), &b"refused\n"[..]),
            "{}",
            log(&report)
        );
        assert!(!log(&report).contains("not found"), "{}", log(&report));
    }
}
