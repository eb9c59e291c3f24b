//! The ways a run ends, and what is left afterwards.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use toolbus_sandbox_runner::protocol::{
    BootInstant, Control, Enforcement, RunEnd, SetupFailure, Tier,
};

use crate::harness::*;

crate::tests![
    the_wall_time_ends_a_run,
    a_lease_holds_for_as_long_as_it_is_extended,
    a_tool_whose_lease_has_lapsed_never_starts,
    a_child_that_ignores_sigterm_is_killed_after_the_grace,
    sigterm_reaches_the_whole_tree,
    background_processes_end_with_the_tool,
    closing_the_socket_kills_the_run,
    no_cgroup_or_folder_outlives_the_runner,
    cgroups_that_were_removed_are_made_again,
];

fn the_wall_time_ends_a_run() {
    let sleeper = Sleeper::new();
    let mut spec = shell(&sleeper.command());
    spec.limits.wall_time = Duration::from_millis(300);
    let began = Instant::now();
    assert_eq!(run(&spec).end, RunEnd::TimedOut);
    assert!(began.elapsed() >= spec.limits.wall_time && sleeper.is_gone());
}

fn a_lease_holds_for_as_long_as_it_is_extended() {
    let runner = runner();
    let sleeper = Sleeper::new();
    let mut spec = shell(&sleeper.command());
    spec.lease_until = BootInstant::now() + Duration::from_secs(3);
    let extended = spec.lease_until + Duration::from_secs(1);
    let mut run = Run::start(&runner, &spec);
    run.send(Control::ExtendLease(extended));
    run.send(Control::ExtendLease(BootInstant::now()));
    assert_eq!(run.report().end, RunEnd::LeaseLapsed);
    assert!(BootInstant::now() >= extended && sleeper.is_gone());
}

fn a_tool_whose_lease_has_lapsed_never_starts() {
    let shared = Folder::new();
    let mut spec = shared.mounted(true, shell("touch $SHARED/ran"));
    spec.lease_until = BootInstant::now();
    assert_eq!(
        run(&spec).end,
        RunEnd::NotStarted(SetupFailure::LeaseLapsed)
    );
    assert!(!shared.path.join("ran").exists());
}

fn a_child_that_ignores_sigterm_is_killed_after_the_grace() {
    let runner = runner();
    let sleeper = Sleeper::new();
    let mut run = Run::start(
        &runner,
        &shell(&format!(
            "(trap '' TERM; exec setsid {}) & wait",
            sleeper.command()
        )),
    );
    sleeper.wait_for_start();
    let began = Instant::now();
    run.send(Control::Kill);
    assert_eq!(run.report().end, RunEnd::Killed);
    assert!(began.elapsed() >= Duration::from_millis(500) && sleeper.is_gone());
}

fn sigterm_reaches_the_whole_tree() {
    let runner = runner();
    let sleeper = Sleeper::new();
    let script = format!(
        "setsid sh -c 'trap \"echo tidied; exit\" TERM; {} & wait' & wait",
        sleeper.command()
    );
    let mut run = Run::start(&runner, &shell(&script));
    sleeper.wait_for_start();
    run.send(Control::Kill);
    let report = run.report();
    assert_eq!(
        (report.end, &report.stdout[..]),
        (RunEnd::Killed, &b"tidied\n"[..])
    );
}

fn background_processes_end_with_the_tool() {
    let sleeper = Sleeper::new();
    assert_eq!(
        output(&shell(&format!("setsid {} & echo done", sleeper.command()))),
        "done\n"
    );
    assert!(sleeper.is_gone());
}

fn closing_the_socket_kills_the_run() {
    let runner = runner();
    let sleeper = Sleeper::new();
    let mut spec = shell(&sleeper.command());
    spec.limits.wall_time = TEST_TIMEOUT * 10;
    let run = Run::start(&runner, &spec);
    sleeper.wait_for_start();
    drop(run);
    wait_until("the tool is gone", || sleeper.is_gone());
}

fn no_cgroup_or_folder_outlives_the_runner() {
    let runner = runner();
    let sleeper = Sleeper::new();
    let limits = runner.probe(&Tier::Namespaces).unwrap().enforcement;
    let work_dir = runner.work_dir().to_owned();
    fs::write(work_dir.join("file"), "").unwrap();
    let run = Run::start(&runner, &shell(&sleeper.command()));
    let cgroups = run_cgroups(sleeper.wait_for_start());
    assert_eq!(cgroups.is_empty(), limits == Enforcement::Polled);
    for cgroup in &cgroups {
        let runs = fs::read_dir(cgroup.parent().unwrap())
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().is_dir());
        assert_eq!(runs.count(), 1, "the probe's cgroup is still there");
    }

    drop(runner);
    assert_eq!(run.report().end, RunEnd::Killed);
    assert!(sleeper.is_gone() && !work_dir.exists());
    wait_until("the cgroups are gone", || {
        cgroups
            .iter()
            .all(|cgroup| !cgroup.parent().unwrap().exists())
    });
}

fn cgroups_that_were_removed_are_made_again() {
    let runner = runner();
    let sleeper = Sleeper::new();
    let mut run = Run::start(&runner, &shell(&sleeper.command()));
    let cgroups = run_cgroups(sleeper.wait_for_start());
    run.send(Control::Kill);
    let enforcement = run.report().enforcement;
    for parent in cgroups.iter().map(|cgroup| cgroup.parent().unwrap()) {
        wait_until("its folder is removed", || {
            fs::remove_dir(parent).is_ok() || !parent.exists()
        });
    }
    let report = Run::start(&runner, &shell("true")).report();
    assert_eq!(
        (report.end, report.enforcement),
        (RunEnd::Exited(0), enforcement)
    );
}

/// Returns the folders of the cgroups that were created for the run that `pid` is in.
pub fn run_cgroups(pid: i32) -> Vec<PathBuf> {
    let membership = proc_file(pid, "cgroup");
    let folders = membership
        .lines()
        .filter(|line| line.contains("/toolbus-runs-"))
        .map(|line| {
            let (controllers, path) = line.split_once(':').unwrap().1.split_once(':').unwrap();
            PathBuf::from(format!("/sys/fs/cgroup/{controllers}{path}"))
        });
    folders.collect()
}
