//! Prints what one run costs. It judges nothing, so it runs only when asked for with `--cost`.

use std::process::Command;
use std::time::Instant;

use toolbus_sandbox_runner::protocol::End;

use crate::harness::*;

const RUNS_EACH: u32 = 300;

pub fn measure_if_asked() {
    if std::env::args().nth(1).as_deref() != Some("--cost") {
        return;
    }
    let (runner, spec) = (runner(), command(&["true"]));
    let name = format!("toolbus, {:?}", runner.probe().unwrap().limits);
    for at_once in [1, 4] {
        measure(&name, at_once, || assert_eq!(Run::start(&runner, &spec).report().end, End::Exited(0)));
        measure("bwrap", at_once, || {
            let arguments = ["--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "true"];
            let status = Command::new("bwrap").args(arguments).status().expect("bubblewrap is installed");
            assert!(status.success());
        });
    }
    drop(runner);
    std::process::exit(0);
}

fn measure(name: &str, at_once: u32, run: impl Fn() + Sync) {
    let began = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| (0..RUNS_EACH).for_each(|_| run()));
        }
    });
    let each = began.elapsed() / RUNS_EACH;
    println!("{name}: {at_once} at once, {each:.2?} each, {:.0} a second", f64::from(at_once) / each.as_secs_f64());
}
