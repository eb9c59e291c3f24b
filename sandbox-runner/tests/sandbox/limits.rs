//! Each of these holds under a cgroup and under polling. `worker` runs them a second time as
//! another user.

use std::time::{Duration, Instant};

use toolbus_sandbox_runner::protocol::{Enforcement, Limit, RunEnd, Tier};

use crate::harness::*;

crate::tests![
    memory_counts_what_is_touched_by_the_whole_tree,
    pages_shared_after_a_fork_count_once,
    cpu_is_throttled_or_budgeted,
    too_many_processes_end_the_run,
    a_quick_failure_with_too_many_processes_names_the_limit,
    each_run_has_its_own_count_of_processes,
    scratch_may_be_filled_but_not_passed,
    stdout_may_be_filled_but_not_passed,
];

fn memory_counts_what_is_touched_by_the_whole_tree() {
    let mut spec =
        python("import mmap; untouched = mmap.mmap(-1, 1 << 30); held = b'x' * (30 << 20)");
    spec.limits.memory_bytes = 64 * MIB;
    let report = run(&spec);
    assert_eq!(report.end, RunEnd::Exited(0));
    assert!(
        (30 * MIB..=64 * MIB).contains(&report.memory_peak_bytes),
        "{report:?}"
    );

    spec.command =
        python("import os, time; os.fork(); os.fork(); held = b'x' * (30 << 20); time.sleep(600)")
            .command;
    assert_eq!(run(&spec).end, RunEnd::OverLimit(Limit::Memory));
}

fn pages_shared_after_a_fork_count_once() {
    let mut spec =
        python("import os, time; held = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(0.3)");
    spec.limits.memory_bytes = 128 * MIB;
    output(&spec);
}

fn cpu_is_throttled_or_budgeted() {
    let program = "import time\nwhile time.process_time() < 0.2: pass";
    let runner = runner();
    let mut spec = python(program);
    match runner.probe(&Tier::Namespaces).unwrap().enforcement {
        Enforcement::Cgroup => {
            spec.limits.cpu_millicores = 100;
            let began = Instant::now();
            let report = Run::start(&runner, &spec).report();
            assert_eq!(report.end, RunEnd::Exited(0));
            assert!(report.cpu >= Duration::from_millis(200), "{report:?}");
            assert!(began.elapsed() > Duration::from_millis(1200));
        }
        Enforcement::Polled | Enforcement::Nothing => {
            spec = shell("while :; do :; done");
            spec.limits.cpu_millicores = 3;
            let report = Run::start(&runner, &spec).report();
            assert_eq!(report.end, RunEnd::OverLimit(Limit::Cpu));
            assert!(report.cpu >= TEST_TIMEOUT * 3 / 1000, "{report:?}");
        }
    }
}

fn too_many_processes_end_the_run() {
    let sleeper = Sleeper::new();
    let mut spec = shell(&format!(
        "for i in 1 2 3 4 5 6 7 8; do {} & done; wait",
        sleeper.command()
    ));
    spec.limits.processes = 8;
    assert_eq!(run(&spec).end, RunEnd::OverLimit(Limit::Processes));
    assert!(sleeper.is_gone());
}

fn a_quick_failure_with_too_many_processes_names_the_limit() {
    let mut spec = shell("sleep 600 & sleep 600 & sleep 600 & exit 2");
    spec.limits.processes = 2;
    assert_eq!(run(&spec).end, RunEnd::OverLimit(Limit::Processes));
}

fn each_run_has_its_own_count_of_processes() {
    let runner = runner();
    let mut spec = shell("sleep 0.5 & wait");
    spec.limits.processes = 2;
    for run in [(); 20].map(|()| Run::start(&runner, &spec)) {
        assert_eq!(run.report().end, RunEnd::Exited(0));
    }
}

fn scratch_may_be_filled_but_not_passed() {
    let fill = "head -c 4194304 /dev/zero > $TMPDIR/a; head -c 4194304 /dev/zero > /tmp/b";
    output(&shell(fill));
    let overfill = format!("{fill}; head -c 100000 /dev/zero > /dev/shm/c; true");
    assert_eq!(
        run(&shell(&overfill)).end,
        RunEnd::OverLimit(Limit::Scratch)
    );

    let mut empty_files = shell("cd $TMPDIR; seq 2000 | xargs touch");
    empty_files.limits.scratch_bytes = 0;
    assert_eq!(run(&empty_files).end, RunEnd::OverLimit(Limit::Scratch));
}

fn stdout_may_be_filled_but_not_passed() {
    for (script, end) in [
        ("printf yyyy", RunEnd::Exited(0)),
        ("printf yyyyy", RunEnd::OverLimit(Limit::Stdout)),
        ("yes yyyy", RunEnd::OverLimit(Limit::Stdout)),
    ] {
        let mut spec = shell(script);
        spec.limits.stdout_bytes = 4;
        let report = run(&spec);
        assert_eq!(
            (report.end, &report.stdout[..]),
            (end, &b"yyyy"[..]),
            "{script}"
        );
    }
}
