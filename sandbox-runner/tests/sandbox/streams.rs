//! Input, output and the run's socket.

use std::net::Shutdown;

use toolbus_sandbox_runner::protocol::{BootInstant, Control, Report, RunEnd};

use crate::harness::*;

crate::tests![
    large_input_is_written_while_output_is_read,
    a_tool_need_not_read_its_input,
    the_streams_can_be_opened_by_name,
    only_the_end_of_stderr_is_kept,
    an_exit_code_and_a_signal_are_told_apart,
    late_controls_do_not_cost_the_report,
    a_worker_that_has_finished_writing_still_gets_its_report,
];

fn large_input_is_written_while_output_is_read() {
    let mut spec = shell("cat | cat");
    spec.stdin = (0..=255).cycle().take(4 << 20).collect();
    assert!(run(&spec).stdout == spec.stdin);
}

fn a_tool_need_not_read_its_input() {
    let mut spec = shell("exec <&-; yes | head -n 1");
    spec.stdin = vec![b'x'; 1 << 20];
    assert_eq!(output(&spec), "y\n");
}

fn the_streams_can_be_opened_by_name() {
    let report = run(&shell(
        "echo out > /dev/stdout; echo log > /dev/stderr; echo gone > /dev/null",
    ));
    assert_eq!(
        (&report.stdout[..], &report.stderr_tail[..]),
        (&b"out\n"[..], &b"log\n"[..])
    );
}

fn only_the_end_of_stderr_is_kept() {
    let report = run(&shell("seq 100000 >&2"));
    assert_eq!(report.stderr_tail.len(), 8192);
    assert!(report.stderr_tail.ends_with(b"\n100000\n"));
}

fn an_exit_code_and_a_signal_are_told_apart() {
    assert_eq!(run(&shell("exit 137")).end, RunEnd::Exited(137));
    assert_eq!(run(&shell("kill -9 $$")).end, RunEnd::Signalled(9));
    assert_eq!(run(&shell("kill 0")).end, RunEnd::Signalled(15));
}

fn late_controls_do_not_cost_the_report() {
    let runner = runner();
    let mut run = Run::start(&runner, &shell("head -c 2000000 /dev/zero"));
    for _ in 0..5000 {
        run.send(Control::ExtendLease(BootInstant::now()));
    }
    let answer = run.read_raw_report();
    run.send(Control::Kill);
    assert_eq!(Report::decode(&answer).unwrap().stdout.len(), 2_000_000);
    assert!(Report::decode(&answer[..answer.len() - 1]).is_err());
}

fn a_worker_that_has_finished_writing_still_gets_its_report() {
    let runner = runner();
    let run = Run::start(&runner, &shell("sleep 0.2"));
    run.socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(run.report().end, RunEnd::Exited(0));
}
