//! Tests against the real services. This executable is also their launcher, and the owner that they
//! kill.

mod lifecycle;
mod owner;
mod processes;
mod supervised;
mod support;

use libtest_mimic::{Arguments, Trial};

macro_rules! trials {
    ($($test:path),* $(,)?) => {
        vec![$(Trial::test(stringify!($test), || {
            $test();
            Ok(())
        })),*]
    };
}

fn main() {
    toolbus_devstack::run_if_asked();
    owner::run_if_asked();
    let trials = trials![
        lifecycle::services_come_back_from_kills_and_crashes_with_their_data,
        lifecycle::a_killed_owner_leaves_no_process_and_loses_no_data,
        lifecycle::a_killed_first_start_is_redone_and_a_temporary_directory_is_removed,
        lifecycle::a_failed_start_shows_the_end_of_the_log,
        supervised::a_program_gets_its_environment_and_log_and_reports_its_status,
        supervised::a_program_that_ignores_term_is_killed_with_its_descendants,
        supervised::a_program_dies_with_its_launcher,
        supervised::a_missing_program_is_an_error,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
