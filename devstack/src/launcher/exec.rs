//! Prepares this process and replaces it with the program.
//!
//! Standard output is a pipe to the guard. It closes empty when the program starts, or carries the
//! reason why not.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{self, Gid, Signal, Uid};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};

use super::ProgramKind;

/// The user and group `nobody`. Any id would do for the kernel, but `initdb` wants one that has a
/// name.
pub(crate) const NOBODY: u32 = 65_534;

pub(super) fn run(kind: ProgramKind, program: &OsStr, args: &[OsString]) -> io::Result<()> {
    let mut guard = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let Err(error) = exec(kind, program, args);
    write!(guard, "{error}")
}

fn exec(kind: ProgramKind, program: &OsStr, args: &[OsString]) -> io::Result<Infallible> {
    rustix::stdio::dup2_stdout(io::stderr())?;
    if kind == ProgramKind::Postgres && process::geteuid().is_root() {
        become_nobody().map_err(|error| {
            io::Error::other(format!(
                "PostgreSQL refuses to run as root, and switching to `nobody` failed: {error}"
            ))
        })?;
    }
    // Die with the guard if it is killed. This must follow the change of user, which would clear
    // it.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Err(Command::new(program).args(args).exec())
}

/// Drops root's privileges except the right to read any path, because the packages and the data may
/// lie under a private `/root`. It needs no namespace and changes no permissions. The calls affect
/// one thread, which is all this process has.
fn become_nobody() -> io::Result<()> {
    // Containers usually withhold the narrower capability and grant the wider one.
    let narrow = thread::capabilities(None)?
        .permitted
        .contains(CapabilitySet::DAC_READ_SEARCH);
    let kept = if narrow {
        CapabilitySet::DAC_READ_SEARCH
    } else {
        CapabilitySet::DAC_OVERRIDE
    };
    // Keeps capabilities through the change of user, and makes `access`, which PostgreSQL calls,
    // count them.
    thread::set_capabilities_secure_bits(
        thread::capabilities_secure_bits()? | CapabilitiesSecureBits::NO_SETUID_FIXUP,
    )?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(NOBODY))?;
    thread::set_thread_uid(Uid::from_raw(NOBODY))?;
    thread::set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: kept,
        },
    )?;
    thread::configure_capability_in_ambient_set(kept, true)?;
    thread::set_no_new_privs(true)?;
    Ok(())
}
