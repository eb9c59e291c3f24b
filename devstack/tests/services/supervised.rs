use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;
use toolbus_devstack::SupervisedProcess;

use crate::processes::{Process, descendants};
use crate::support::{WAIT_TIMEOUT, eventually, launcher};

fn shell(script: &str, env: &[(String, String)], log: &Path) -> SupervisedProcess {
    SupervisedProcess::spawn(
        &launcher(),
        Path::new("/bin/sh"),
        &["-c".to_owned(), script.to_owned()],
        env,
        log,
    )
    .unwrap()
}

pub fn a_program_gets_its_environment_and_log_and_reports_its_status() {
    let dir = tempfile::tempdir().unwrap();
    let log = dir.path().join("log");
    fs::write(&log, "earlier\n").unwrap();

    let env = [("TOOLBUS_GIVEN".to_owned(), "yes".to_owned())];
    let program = shell("echo $$; env | grep ^TOOLBUS_ >&2; exit 7", &env, &log);

    assert_eq!(program.wait(WAIT_TIMEOUT).unwrap().code(), Some(7));
    assert_eq!(
        fs::read_to_string(log).unwrap(),
        format!("earlier\n{}\nTOOLBUS_GIVEN=yes\n", program.pid())
    );
}

pub fn a_program_that_ignores_term_is_killed_with_its_descendants() {
    let dir = tempfile::tempdir().unwrap();
    let program = shell(
        "trap '' TERM; setsid sleep 1000 & wait",
        &[],
        &dir.path().join("log"),
    );
    assert_eq!(Process::find(program.pid()).unwrap().group, program.pid());
    eventually("it has a child", || {
        descendants(program.pid())
            .iter()
            .any(|child| child.name == "sleep")
    });
    let children = descendants(program.pid());
    assert_eq!(program.try_wait(), None);

    assert_eq!(
        program.stop(Duration::from_millis(100)).unwrap().signal(),
        Some(Signal::KILL.as_raw())
    );
    assert!(!children.iter().any(Process::is_alive));
}

pub fn a_program_dies_with_its_launcher() {
    let dir = tempfile::tempdir().unwrap();
    let program = shell("exec sleep 1000", &[], &dir.path().join("log"));
    let process = Process::find(program.pid()).unwrap();

    Process::find(process.parent).unwrap().signal(Signal::KILL);

    assert!(!program.wait(WAIT_TIMEOUT).unwrap().success());
    eventually("the program is gone", || !process.is_alive());
}

pub fn a_missing_program_is_an_error() {
    let dir = tempfile::tempdir().unwrap();
    let spawned = SupervisedProcess::spawn(
        &launcher(),
        &dir.path().join("absent"),
        &[],
        &[],
        &dir.path().join("log"),
    );
    let message = spawned.unwrap_err().to_string();
    assert!(
        message.starts_with("absent could not be started") && message.contains("No such file"),
        "{message}"
    );
}
