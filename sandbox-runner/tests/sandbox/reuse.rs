//! Runs that reuse an earlier run's supervisor and network namespace. Each test asserts on what the
//! runner reports as reused, so none can pass because no reuse happened.

use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use toolbus_sandbox_runner::Runner;
use toolbus_sandbox_runner::protocol::{Enforcement, Limit, Report, Reuse, RunEnd, Spec, Tier};

use crate::ending::run_cgroups;
use crate::harness::*;

crate::tests![
    a_run_inherits_neither_files_nor_a_memory_peak,
    a_run_has_its_own_process_limit,
    a_run_has_its_own_memory_limit,
    a_run_has_its_own_cpu_limit,
    a_run_is_the_same_user_with_a_loopback_that_works,
    a_network_that_its_first_run_used_is_not_reused,
    a_network_that_a_later_run_used_is_not_reused,
    a_supervisor_that_buffered_much_is_not_reused,
    runs_with_different_keys_share_nothing,
    an_idle_supervisor_exits_and_removes_its_cgroup,
    a_supervisor_that_died_while_idle_is_skipped,
];

const KEY: &str = "tool";
const NOTHING: Reuse = Reuse {
    supervisor: false,
    network_namespace: false,
    warm_parent: false,
};
const SUPERVISOR: Reuse = Reuse {
    supervisor: true,
    ..NOTHING
};
const SUPERVISOR_AND_NETWORK: Reuse = Reuse {
    network_namespace: true,
    ..SUPERVISOR
};

/// Prints the counters of the sandbox's loopback, and then sends a packet over it.
const COUNT_THEN_SEND: &str = "grep lo: /proc/net/dev; bash -c 'echo > /dev/tcp/127.0.0.1/9'; true";

/// A run's report, and what the host saw of the run while it was alive.
struct Observed {
    supervisor: i32,
    cgroups: Vec<PathBuf>,
    network: PathBuf,
    report: Report,
}

/// Returns a runner whose idle supervisors outwait any test, so that one exits only if it must not
/// be reused.
fn runner_that_keeps_supervisors() -> Runner {
    Runner::with_idle_timeout(Path::new(THIS_BINARY), TEST_TIMEOUT * 10).unwrap()
}

/// Runs `script`, which is held back until its supervisor and namespaces have been observed.
fn observe(runner: &Runner, reuse_key: &str, script: &str, adjust: impl Fn(&mut Spec)) -> Observed {
    let sleeper = Sleeper::new();
    let mut spec = shell(&format!("{}; {script}", sleeper.command()));
    adjust(&mut spec);
    let sockets = runner
        .open_reusable(&Tier::Namespaces, &[], reuse_key)
        .unwrap();
    let run = Run::with_sockets(sockets, &spec);
    let sleep = sleeper.wait_for_start();
    let init = parent_of(parent_of(sleep));
    let supervisor = parent_of(init);
    let cgroups = run_cgroups(sleep);
    let network = std::fs::read_link(format!("/proc/{sleep}/ns/net")).unwrap();
    kill(sleep);
    Observed {
        supervisor,
        cgroups,
        network,
        report: run.report(),
    }
}

fn kill(pid: i32) {
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

#[track_caller]
fn wait_for_idle_supervisors(runner: &Runner, count: usize) {
    wait_until("the supervisors are idle", || {
        runner.idle_supervisors().unwrap() == count
    });
}

#[track_caller]
fn wait_for_exit(supervisor: i32) {
    wait_until("the supervisor is gone", || {
        proc_file(supervisor, "stat").is_empty()
    });
}

#[track_caller]
fn assert_found_an_unused_loopback(report: &Report) {
    let counters = String::from_utf8_lossy(&report.stdout);
    assert!(
        counters.split_whitespace().skip(1).eq(["0"; 16]),
        "{counters}"
    );
}

/// Runs `script` with the supervisor and network of a run that left 30 MB of scratch files.
fn run_second(script: &str, adjust: impl Fn(&mut Spec)) -> Report {
    let runner = runner_that_keeps_supervisors();
    let fill_scratch = "head -c 30000000 /dev/zero > /tmp/mine";
    let first = observe(&runner, KEY, fill_scratch, |spec| {
        spec.limits.scratch_bytes = 64 * MIB
    });
    assert_eq!(first.report.end, RunEnd::Exited(0));
    assert_eq!(first.report.reuse, NOTHING);
    wait_for_idle_supervisors(&runner, 1);

    let second = observe(&runner, KEY, script, adjust);
    assert_eq!(second.report.reuse, SUPERVISOR_AND_NETWORK);
    assert_eq!(second.supervisor, first.supervisor);
    assert_eq!(second.network, first.network);
    second.report
}

fn a_run_inherits_neither_files_nor_a_memory_peak() {
    let report = run_second("ls -A /tmp; ls /proc/$$/fd", |_| {});
    assert_eq!(report.end, RunEnd::Exited(0));
    assert_eq!(report.stdout, b"0\n1\n2\n3\n");
    assert!(
        report.enforcement == Enforcement::Polled || report.memory_peak_bytes < 30_000_000,
        "{report:?}"
    );
}

fn a_run_has_its_own_process_limit() {
    let start_eight = "for i in 1 2 3 4 5 6 7 8; do sleep 600 & done; wait";
    let report = run_second(start_eight, |spec| spec.limits.processes = 4);
    assert_eq!(report.end, RunEnd::OverLimit(Limit::Processes));
}

fn a_run_has_its_own_memory_limit() {
    let hold_100_mb = "held=$(head -c 100000000 /dev/zero | tr '\\0' x); sleep 600; echo $held";
    let report = run_second(hold_100_mb, |spec| spec.limits.memory_bytes = 32 * MIB);
    assert_eq!(report.end, RunEnd::OverLimit(Limit::Memory));
}

fn a_run_has_its_own_cpu_limit() {
    // Prints how many seconds it took to get 0.2 s of CPU time.
    let spin = "bash -c 'SECONDS=0
        until read -a stat < /proc/$$/stat && ((stat[13] + stat[14] >= 20)); do :; done
        echo $SECONDS'";
    let report = run_second(spin, |spec| spec.limits.cpu_millicores = 100);
    assert_eq!(report.end, RunEnd::Exited(0));
    assert!(
        report.enforcement == Enforcement::Polled || report.stdout != b"0\n",
        "{report:?}"
    );
}

fn a_run_is_the_same_user_with_a_loopback_that_works() {
    let connect = "from socket import *
server = create_server(('127.0.0.1', 0))
create_connection(server.getsockname())";
    let script = format!("id -u; grep CapEff /proc/self/status; python3 -c \"{connect}\"");
    let report = run_second(&script, |spec| {
        spec.runtime_dirs = vec![INTERPRETERS.clone()]
    });
    assert_eq!(report.end, RunEnd::Exited(0));
    assert_eq!(report.stdout, b"1000\nCapEff:\t0000000000000000\n");
}

fn a_network_that_its_first_run_used_is_not_reused() {
    let runner = runner_that_keeps_supervisors();
    let first = observe(&runner, KEY, COUNT_THEN_SEND, |_| {});
    assert_found_an_unused_loopback(&first.report);
    wait_for_idle_supervisors(&runner, 1);

    let second = observe(&runner, KEY, COUNT_THEN_SEND, |_| {});
    assert_eq!(second.report.reuse, SUPERVISOR);
    assert_found_an_unused_loopback(&second.report);
}

fn a_network_that_a_later_run_used_is_not_reused() {
    let runner = runner_that_keeps_supervisors();
    observe(&runner, KEY, "true", |_| {});
    wait_for_idle_supervisors(&runner, 1);

    let second = observe(&runner, KEY, COUNT_THEN_SEND, |_| {});
    assert_eq!(second.report.reuse, SUPERVISOR_AND_NETWORK);
    assert_found_an_unused_loopback(&second.report);
    // The supervisor is inside the used namespace, and cannot leave it.
    wait_for_exit(second.supervisor);

    let third = observe(&runner, KEY, COUNT_THEN_SEND, |_| {});
    assert_eq!(third.report.reuse, NOTHING);
    assert_found_an_unused_loopback(&third.report);
}

fn a_supervisor_that_buffered_much_is_not_reused() {
    let runner = runner_that_keeps_supervisors();
    let first = observe(&runner, KEY, "head -c 2000000 /dev/zero", |spec| {
        spec.limits.stdout_bytes = 4 * MIB
    });
    assert_eq!(first.report.end, RunEnd::Exited(0));
    wait_for_exit(first.supervisor);

    let second = observe(&runner, KEY, "true", |_| {});
    assert_eq!(second.report.reuse, NOTHING);
    assert_ne!(second.supervisor, first.supervisor);
}

fn runs_with_different_keys_share_nothing() {
    let runner = runner_that_keeps_supervisors();
    let mut supervisors = Vec::new();
    for reuse_key in ["a", "b", "c", "d"] {
        let observed = observe(&runner, reuse_key, "true", |_| {});
        assert_eq!(observed.report.reuse, NOTHING);
        assert!(!supervisors.contains(&observed.supervisor));
        supervisors.push(observed.supervisor);
        wait_for_idle_supervisors(&runner, supervisors.len());
    }
}

fn an_idle_supervisor_exits_and_removes_its_cgroup() {
    let runner = runner();
    let observed = observe(&runner, KEY, "true", |_| {});
    wait_for_exit(observed.supervisor);
    assert!(observed.cgroups.iter().all(|cgroup| !cgroup.exists()));
}

fn a_supervisor_that_died_while_idle_is_skipped() {
    let runner = runner_that_keeps_supervisors();
    let first = observe(&runner, KEY, "true", |_| {});
    wait_for_idle_supervisors(&runner, 1);
    kill(first.supervisor);
    wait_for_exit(first.supervisor);

    let second = observe(&runner, KEY, "true", |_| {});
    assert_eq!(second.report.end, RunEnd::Exited(0));
    assert_eq!(second.report.reuse, NOTHING);
}
