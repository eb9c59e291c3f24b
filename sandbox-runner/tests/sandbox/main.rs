//! Real sandboxes, judged by what a tool in them can and cannot do.
//!
//! The runner is the calling binary started again, so this one needs a `main` of its own.

mod ending;
mod harness;
mod limits;
mod mounts;
mod reuse;
mod streams;
mod tiers;
mod view;
mod worker;

use libtest_mimic::{Arguments, Trial};

/// Lists a module's tests. One left out is an unused function, which the compiler reports.
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[
            $((concat!(module_path!(), "::", stringify!($test)), $test)),*
        ];
    };
}

fn main() {
    toolbus_sandbox_runner::run_if_asked();
    worker::act_if_asked();
    let tests = [
        ending::TESTS,
        limits::TESTS,
        mounts::TESTS,
        reuse::TESTS,
        streams::TESTS,
        view::TESTS,
        worker::TESTS,
    ]
    .concat();
    let trial = |(name, test): (&str, fn())| {
        Trial::test(name.trim_start_matches("sandbox::"), move || {
            test();
            Ok(())
        })
    };
    libtest_mimic::run(
        &Arguments::from_args(),
        tests
            .into_iter()
            .map(trial)
            .chain(tiers::trials())
            .collect(),
    )
    .exit();
}
