//! The runner and the worker that owns it: who outlives whom, and on what kind of host.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, geteuid, getpid, kill_process, kill_process_group};
use toolbus_sandbox_runner::Runner;
use toolbus_sandbox_runner::protocol::{BootInstant, Control, Report, RunEnd, SetupFailure, Tier};

use crate::ending::run_cgroups;
use crate::harness::*;

crate::tests![
    the_runner_holds_nothing_of_the_workers,
    a_tool_heeds_the_signals_that_its_worker_ignores,
    the_runner_outlives_its_starting_thread_and_ignores_sigterm,
    a_runner_that_died_is_started_again,
    a_tool_dies_with_its_supervisor,
    a_runner_locks_its_cgroup_in_every_hierarchy,
    everything_goes_when_the_worker_is_killed,
    a_frozen_workers_tool_stops_with_its_lease,
    a_worker_that_is_pid_1_collects_no_zombies,
    a_host_that_refuses_namespaces_runs_nothing_and_is_told_why,
    a_program_that_is_no_runner_fails_the_probe,
    an_ordinary_user_gets_the_same_limits_and_view,
];

const ORDINARY_USER: u32 = 54321;

/// Makes this binary a worker, for the tests that need one as a process of its own.
pub fn act_if_asked() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--worker", script, lease_seconds] => {
            let runner = runner();
            println!("{}", runner.work_dir().display());
            let mut spec = shell(script);
            spec.limits.wall_time = TEST_TIMEOUT * 10;
            spec.lease_until =
                BootInstant::now() + Duration::from_secs(lease_seconds.parse().unwrap());
            println!("{:?}", Run::start(&runner, &spec).report().end);
        }
        ["--worker-as-pid-1"] => leave_no_zombies(),
        _ => return,
    }
    std::process::exit(0);
}

struct Worker {
    process: Child,
    work_dir: PathBuf,
    lines: std::io::Lines<BufReader<std::process::ChildStdout>>,
}

impl Worker {
    fn start(sleeper: &Sleeper, lease_seconds: &str) -> Self {
        let mut command = Command::new(THIS_BINARY);
        command
            .args(["--worker", &sleeper.command(), lease_seconds])
            .stdout(Stdio::piped())
            .process_group(0);
        let mut process = command.spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        Self {
            work_dir: lines.next().unwrap().unwrap().into(),
            process,
            lines,
        }
    }

    fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.process), signal).unwrap();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A run that sleeps, and the processes above it.
struct ProcessChain {
    run: Run,
    sleeper: Sleeper,
    tool: i32,
    supervisor: i32,
    server: i32,
}

impl ProcessChain {
    fn start(runner: &Runner) -> Self {
        let sleeper = Sleeper::new();
        let run = Run::start(runner, &shell(&format!("exec {}", sleeper.command())));
        let tool = sleeper.wait_for_start();
        let supervisor = parent_of(parent_of(tool));
        let server = parent_of(supervisor);
        assert_eq!(parent_of(server), getpid().as_raw_pid());
        Self {
            run,
            sleeper,
            tool,
            supervisor,
            server,
        }
    }
}

fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

fn the_runner_holds_nothing_of_the_workers() {
    let folder = Folder::new();
    let left_open = rustix::fs::open(
        &folder.path,
        rustix::fs::OFlags::RDONLY,
        rustix::fs::Mode::empty(),
    )
    .unwrap();
    let runner = runner();
    drop(left_open);
    let chain = ProcessChain::start(&runner);
    assert_eq!(
        std::fs::read(format!("/proc/{}/environ", chain.server)).unwrap(),
        b""
    );
    for descriptor in std::fs::read_dir(format!("/proc/{}/fd", chain.server)).unwrap() {
        assert_ne!(
            std::fs::read_link(descriptor.unwrap().path()).ok(),
            Some(folder.path.clone())
        );
    }
}

fn a_tool_heeds_the_signals_that_its_worker_ignores() {
    for signal in [Signal::USR1, Signal::HUP, Signal::PIPE] {
        let number = signal.as_raw();
        let worker = format!(r#"trap '' {number}; exec "$0" --worker 'kill -{number} $$' 600"#);
        let printed = Command::new("sh")
            .args(["-c", &worker])
            .arg(std::env::current_exe().unwrap())
            .output()
            .unwrap();
        let printed = String::from_utf8(printed.stdout).unwrap();
        let end = format!("{:?}", RunEnd::Signalled(number));
        assert_eq!(printed.lines().last(), Some(end.as_str()));
    }
}

fn the_runner_outlives_its_starting_thread_and_ignores_sigterm() {
    let runner = std::thread::spawn(runner).join().unwrap();
    let mut chain = ProcessChain::start(&runner);
    for pid in [chain.server, chain.supervisor] {
        signal(pid, Signal::INT);
        signal(pid, Signal::TERM);
    }
    assert_eq!(ProcessChain::start(&runner).server, chain.server);
    assert!(!chain.sleeper.is_gone());
    chain.run.send(Control::Kill);
    assert_eq!(chain.run.report().end, RunEnd::Killed);
}

fn a_runner_that_died_is_started_again() {
    let runner = runner();
    let chain = ProcessChain::start(&runner);
    let cgroups = run_cgroups(chain.tool);
    signal(chain.server, Signal::KILL);
    assert_eq!(chain.run.report().end, RunEnd::Killed);
    wait_until("the runner is reaped", || {
        proc_file(chain.server, "stat").is_empty()
    });
    runner.probe(&Tier::Namespaces).unwrap();
    assert!(runner.work_dir().exists());
    assert!(
        cgroups
            .iter()
            .all(|cgroup| !cgroup.parent().unwrap().exists())
    );
}

/// Another runner removes any cgroup that is not locked, and may have only one of the hierarchies
/// in common with this one.
fn a_runner_locks_its_cgroup_in_every_hierarchy() {
    let runner = runner();
    let chain = ProcessChain::start(&runner);
    let is_locked = |run: &PathBuf| {
        std::fs::File::open(run.parent().unwrap())
            .unwrap()
            .try_lock()
            .is_err()
    };
    assert!(run_cgroups(chain.tool).iter().all(is_locked));
}

fn a_tool_dies_with_its_supervisor() {
    let runner = runner();
    let mut chain = ProcessChain::start(&runner);
    signal(chain.supervisor, Signal::KILL);
    assert!(Report::decode(&chain.run.read_raw_report()).is_err());
    wait_until("the tool is gone", || chain.sleeper.is_gone());
}

fn everything_goes_when_the_worker_is_killed() {
    let sleeper = Sleeper::new();
    let worker = Worker::start(&sleeper, "600");
    let cgroups = run_cgroups(sleeper.wait_for_start());
    worker.signal_group(Signal::KILL);
    wait_until("the work folder is gone", || !worker.work_dir.exists());
    assert!(
        sleeper.is_gone()
            && cgroups
                .iter()
                .all(|cgroup| !cgroup.parent().unwrap().exists())
    );
}

fn a_frozen_workers_tool_stops_with_its_lease() {
    let sleeper = Sleeper::new();
    let mut worker = Worker::start(&sleeper, "4");
    sleeper.wait_for_start();
    worker.signal_group(Signal::STOP);
    wait_until("the tool is gone", || sleeper.is_gone());
    worker.signal_group(Signal::CONT);
    assert_eq!(worker.lines.next().unwrap().unwrap(), "LeaseLapsed");
}

fn a_worker_that_is_pid_1_collects_no_zombies() {
    let mut command = Command::new("unshare");
    if !geteuid().is_root() {
        command.arg("--map-root-user");
    }
    // Through a descriptor, because `unshare` has its own /proc/self and may not be able to reach
    // the build folder.
    command.args([
        "--pid",
        "--fork",
        "--mount-proc",
        "/proc/self/fd/0",
        "--worker-as-pid-1",
    ]);
    assert!(
        command
            .stdin(std::fs::File::open(THIS_BINARY).unwrap())
            .status()
            .unwrap()
            .success()
    );
}

fn leave_no_zombies() {
    assert!(getpid().is_init());
    let runner = runner();
    for _ in 0..200 {
        assert_eq!(
            Run::start(&runner, &shell("sleep 5 & true")).report().end,
            RunEnd::Exited(0)
        );
    }
    signal(ProcessChain::start(&runner).supervisor, Signal::KILL);
    wait_until("only the worker and the runner are left", || {
        all_pids().count() == 2
    });
    let chain = ProcessChain::start(&runner);
    signal(chain.server, Signal::KILL);
    wait_until("only the worker is left", || all_pids().count() == 1);
    runner.probe(&Tier::Namespaces).unwrap();
}

fn a_host_that_refuses_namespaces_runs_nothing_and_is_told_why() {
    let runner = runner_without_user_namespaces();
    let Err(SetupFailure::Sandbox { cause, remedy }) = runner.probe(&Tier::Namespaces) else {
        panic!("the probe passed")
    };
    assert!(
        cause.contains("seccomp") && remedy.contains("deploy/seccomp.json"),
        "{cause}: {remedy}"
    );

    let shared = Folder::new();
    let end = Run::start(&runner, &shared.mounted(true, shell("touch $SHARED/ran")))
        .report()
        .end;
    assert!(
        matches!(end, RunEnd::NotStarted(SetupFailure::Sandbox { .. }))
            && !shared.path.join("ran").exists()
    );
}

fn a_program_that_is_no_runner_fails_the_probe() {
    assert!(Runner::start(Path::new("/no/such/program")).is_err());
    assert!(matches!(
        Runner::start(Path::new("/bin/true"))
            .unwrap()
            .probe(&Tier::Namespaces),
        Err(SetupFailure::Sandbox { .. })
    ));
}

/// Root has a cgroup and another user mostly has none, so under root this is also what tests
/// polling.
fn an_ordinary_user_gets_the_same_limits_and_view() {
    let mut command = Command::new(THIS_BINARY);
    command
        .args(["--skip", "worker::", "--skip", "ending::"])
        .env_remove("TMPDIR")
        .current_dir("/");
    let interpreters = Interpreters::reachable();
    command.env(INTERPRETERS_VARIABLE, &interpreters.path);
    if geteuid().is_root() {
        command.uid(ORDINARY_USER).gid(ORDINARY_USER);
    }
    let ran = command.output().unwrap();
    assert!(
        ran.status.success(),
        "{}{}",
        String::from_utf8_lossy(&ran.stdout),
        String::from_utf8_lossy(&ran.stderr)
    );
}
