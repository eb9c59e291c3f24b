//! Runs that share a supervisor.

use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use toolbus_sandbox_runner::Runner;
use toolbus_sandbox_runner::protocol::{Enforcement, Limit, Report, RunEnd, Spec, Tier};

use crate::ending::run_cgroups;
use crate::harness::*;

crate::tests![
    a_run_inherits_neither_files_nor_peak_from_its_kin,
    a_run_has_its_own_limits_after_its_kin,
    a_run_after_its_kin_is_the_same_user_with_a_loopback_that_works,
    a_network_that_was_used_is_not_passed_on,
    a_supervisor_that_carried_much_is_not_passed_on,
    strangers_share_no_supervisor,
    a_supervisor_that_waits_in_vain_leaves_with_its_cgroup,
    a_supervisor_that_died_waiting_is_passed_over,
];

/// Usually enough for a supervisor that has reported.
const TO_OFFER_ITSELF: Duration = Duration::from_millis(20);

struct Seen {
    supervisor: i32,
    cgroups: Vec<PathBuf>,
    network: PathBuf,
    report: Report,
}

/// Holds the script back until its supervisor is known.
fn watch(runner: &Runner, kin: &str, script: &str, adjust: impl Fn(&mut Spec)) -> Seen {
    let sleeper = Sleeper::new();
    let mut spec = shell(&format!("{}; {script}", sleeper.command()));
    adjust(&mut spec);
    let run = Run::with_sockets(
        runner.open_reusable(&Tier::Namespaces, &[], kin).unwrap(),
        &spec,
    );
    let sleep = sleeper.wait_for_start();
    let supervisor = parent_of(parent_of(parent_of(sleep)));
    let cgroups = run_cgroups(sleep);
    let network = std::fs::read_link(format!("/proc/{sleep}/ns/net")).unwrap();
    kill_process(Pid::from_raw(sleep).unwrap(), Signal::KILL).unwrap();
    Seen {
        supervisor,
        cgroups,
        network,
        report: run.report(),
    }
}

/// The report of `script`, from a supervisor whose last run left thirty megabytes of scratch. That
/// takes luck in timing.
fn after_its_kin(script: &str, adjust: impl Fn(&mut Spec)) -> Report {
    let runner = runner();
    let mut report = None;
    let mut tries = 0;
    wait_until("two runs share a supervisor and a network", || {
        // A supervisor whose first run used its network shares none afterwards, so no try inherits
        // another's.
        tries += 1;
        let kin = tries.to_string();
        let first = watch(
            &runner,
            &kin,
            "head -c 30000000 /dev/zero > /tmp/mine",
            |spec| spec.limits.scratch_bytes = 64 * MIB,
        );
        assert_eq!(first.report.end, RunEnd::Exited(0));
        std::thread::sleep(TO_OFFER_ITSELF);
        let second = watch(&runner, &kin, script, &adjust);
        report = Some(second.report);
        (second.supervisor, second.network) == (first.supervisor, first.network)
    });
    report.unwrap()
}

fn a_run_inherits_neither_files_nor_peak_from_its_kin() {
    let report = after_its_kin("ls -A /tmp; ls /proc/$$/fd", |_| {});
    assert_eq!(
        (&report.end, &report.stdout[..]),
        (&RunEnd::Exited(0), &b"0\n1\n2\n3\n"[..])
    );
    assert!(
        report.enforcement == Enforcement::Polled || report.memory_peak_bytes < 30_000_000,
        "{report:?}"
    );
}

fn a_run_has_its_own_limits_after_its_kin() {
    let eight = "for i in 1 2 3 4 5 6 7 8; do sleep 600 & done; wait";
    assert_eq!(
        after_its_kin(eight, |spec| spec.limits.processes = 4).end,
        RunEnd::OverLimit(Limit::Processes)
    );
    let hoard = "held=$(head -c 100000000 /dev/zero | tr '\\0' x); sleep 600; echo $held";
    assert_eq!(
        after_its_kin(hoard, |spec| spec.limits.memory_bytes = 32 * MIB).end,
        RunEnd::OverLimit(Limit::Memory)
    );
    let burn = "SECONDS=0; until read -a stat < /proc/$$/stat && ((stat[13] + stat[14] >= 20)); do :; done; echo $SECONDS";
    let report = after_its_kin(&format!("bash -c '{burn}'"), |spec| {
        spec.limits.cpu_millicores = 100
    });
    assert_eq!(report.end, RunEnd::Exited(0));
    assert!(
        report.enforcement == Enforcement::Polled || report.stdout != b"0\n",
        "{report:?}"
    );
}

fn a_run_after_its_kin_is_the_same_user_with_a_loopback_that_works() {
    let talk = "from socket import *; server = create_server(('127.0.0.1', 0)); create_connection(server.getsockname())";
    let script = format!("id -u; grep CapEff /proc/self/status; python3 -c \"{talk}\"");
    let report = after_its_kin(&script, |spec| {
        spec.runtime_dirs = vec![INTERPRETERS.clone()]
    });
    assert_eq!(
        (&report.end, &report.stdout[..]),
        (
            &RunEnd::Exited(0),
            &b"1000\nCapEff:\t0000000000000000\n"[..]
        )
    );
}

fn a_network_that_was_used_is_not_passed_on() {
    let runner = runner();
    let count_then_knock = "grep lo: /proc/net/dev; bash -c 'echo > /dev/tcp/127.0.0.1/9'; true";
    for script in [
        count_then_knock,
        count_then_knock,
        "true",
        "true",
        count_then_knock,
        count_then_knock,
    ] {
        let counts =
            String::from_utf8(watch(&runner, "kin", script, |_| {}).report.stdout).unwrap();
        assert!(
            script == "true" || counts.split_whitespace().skip(1).eq(["0"; 16]),
            "{counts}"
        );
        std::thread::sleep(TO_OFFER_ITSELF);
    }
}

fn a_supervisor_that_carried_much_is_not_passed_on() {
    let runner = runner();
    let first = watch(&runner, "kin", "head -c 2000000 /dev/zero", |spec| {
        spec.limits.stdout_bytes = 4 << 20
    });
    assert_eq!(first.report.end, RunEnd::Exited(0));
    std::thread::sleep(TO_OFFER_ITSELF);
    assert_ne!(
        watch(&runner, "kin", "true", |_| {}).supervisor,
        first.supervisor
    );
}

fn strangers_share_no_supervisor() {
    let runner = runner();
    let mut supervisors = ["a", "b", "c", "d"]
        .map(|kin| watch(&runner, kin, "true", |_| {}).supervisor)
        .to_vec();
    supervisors.sort_unstable();
    supervisors.dedup();
    assert_eq!(supervisors.len(), 4);
}

fn a_supervisor_that_waits_in_vain_leaves_with_its_cgroup() {
    let runner = runner();
    let seen = watch(&runner, "kin", "true", |_| {});
    wait_until("the supervisor is gone", || {
        proc_file(seen.supervisor, "stat").is_empty()
    });
    assert!(seen.cgroups.iter().all(|cgroup| !cgroup.exists()));
}

fn a_supervisor_that_died_waiting_is_passed_over() {
    let runner = runner();
    let supervisor = watch(&runner, "kin", "true", |_| {}).supervisor;
    std::thread::sleep(TO_OFFER_ITSELF);
    // On a slow machine it has left already.
    let _ = kill_process(Pid::from_raw(supervisor).unwrap(), Signal::KILL);
    wait_until("the supervisor is gone", || {
        proc_file(supervisor, "stat").is_empty()
    });
    assert_eq!(
        watch(&runner, "kin", "true", |_| {}).report.end,
        RunEnd::Exited(0)
    );
}
