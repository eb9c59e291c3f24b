//! Finds and signals a tool's processes where it has no PID namespace. They cannot leave the
//! session that init leads. Once init is gone they cannot change their process group either, so
//! signalling each group misses no fork.

use std::collections::HashSet;
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpgid, getpid, kill_process_group, wait,
    waitid,
};

use crate::linux::sys;

pub(crate) fn contains(session: Pid, process: Pid) -> bool {
    sys::session_of(process) == Some(session)
}

/// Returns the session's process groups, other than its leader's.
pub(super) fn groups(session: Pid) -> HashSet<Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let members = all.filter(|process| contains(session, *process));
    members
        .filter_map(|process| getpgid(Some(process)).ok())
        .filter(|group| *group != session)
        .collect()
}

pub(super) fn signal(session: Pid, signal: Signal) {
    for group in groups(session) {
        let _ = kill_process_group(group, signal);
    }
}

/// Kills the session's processes, and returns once the caller has no children. Call this from the
/// process that adopts the session's orphans.
pub(crate) fn kill_and_reap(session: Pid) {
    // A child that has ended stays unreaped until its group has been signalled, because it may be
    // the only process through which the group can be found.
    while waitid(
        WaitId::All,
        WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT,
    )
    .is_ok()
    {
        signal(session, Signal::KILL);
        // The tool's first process is in the leader's group until it executes the tool.
        if session != getpid() {
            let _ = kill_process_group(session, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(1));
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    }
}
