//! Runs one program, and kills all its descendants once the owner closes the pipe.
//!
//! The guard reports two lines on standard output: the program's process id, and then its wait
//! status. It never restarts anything. While the pipe is open it leaves the program's orphans
//! alone, so that tests can see what a crash leaves behind.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::{EXEC_FLAG, ProgramKind};
use crate::wait;

const QUIT_GRACE: Duration = Duration::from_secs(1);

static PROGRAM_ENDED: AtomicBool = AtomicBool::new(false);

pub(super) fn run(kind: ProgramKind, command: &[OsString]) -> io::Result<()> {
    super::detach()?;
    // PostgreSQL's and Erlang's children start sessions of their own, so a process group would not
    // hold them.
    process::set_child_subreaper(Some(process::getpid()))?;
    let program = start(kind, command)?;
    report(program.as_raw_pid());
    thread::spawn(move || {
        super::wait_for_owner_to_close_pipe();
        kill_tree(kind, program)
    });
    reap_all(program)
}

fn start(kind: ProgramKind, command: &[OsString]) -> io::Result<Pid> {
    // This path still works after a rebuild has replaced the executable.
    let mut child = Command::new("/proc/self/exe")
        .args([EXEC_FLAG, kind.as_arg()])
        .args(command)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn()?;
    let mut start_error = String::new();
    child
        .stdout
        .take()
        .expect("stdout is piped")
        .read_to_string(&mut start_error)?;
    if start_error.is_empty() {
        Ok(Pid::from_child(&child))
    } else {
        Err(io::Error::other(start_error))
    }
}

/// Reports a number to the owner. It ignores errors, because cleaning up must go on after the owner
/// has died.
fn report(number: i32) {
    let _ = writeln!(io::stdout(), "{number}");
}

/// Returns when no descendant is left.
fn reap_all(program: Pid) -> io::Result<()> {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == program => {
                PROGRAM_ENDED.store(true, Ordering::SeqCst);
                report(status.as_raw());
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::CHILD) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Kills this process's children over and over: as a subreaper, it inherits the children of each
/// one that dies. The process exits, which ends this loop, when the last is reaped.
fn kill_tree(kind: ProgramKind, program: Pid) -> ! {
    if kind == ProgramKind::Postgres && !PROGRAM_ENDED.load(Ordering::SeqCst) {
        let _ = process::kill_process(program, Signal::QUIT);
        let _ = process::kill_process(program, Signal::CONT);
        wait::until(QUIT_GRACE, || PROGRAM_ENDED.load(Ordering::SeqCst));
    }
    loop {
        for child in children() {
            let _ = process::kill_process(child, Signal::KILL);
        }
        thread::sleep(Duration::from_millis(2));
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let me = process::getpid();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes =
        entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    processes.filter(move |&pid| parent_of(pid) == Some(me))
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    // `pid (name) state parent …`, where the name may hold anything.
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    Pid::from_raw(after_name.split_whitespace().nth(1)?.parse().ok()?)
}
