//! What the owner's executable does when it is started again as a launcher.
//!
//! ```text
//! owner ─pipe─> guard ──> exec, which becomes the program
//!       ─pipe─> janitor
//! ```
//!
//! The separate `exec` step does what would otherwise need unsafe code between `fork` and `exec`.

mod exec;
mod guard;
mod janitor;

use std::ffi::OsString;
use std::path::Path;
use std::{env, io, process};

pub(crate) use exec::NOBODY;
pub(crate) use janitor::Janitor;

pub(crate) const GUARD_FLAG: &str = "--devstack-guard";
const EXEC_FLAG: &str = "--devstack-exec";
const JANITOR_FLAG: &str = "--devstack-janitor";

/// Becomes a launcher, never to return, if this process was started as one. Call it first in
/// `main`, before any thread exists.
pub fn run_if_asked() {
    let args: Vec<OsString> = env::args_os().skip(1).collect();
    let outcome = match args.as_slice() {
        [role, kind, command @ ..] if role == GUARD_FLAG => {
            guard::run(ProgramKind::from_arg(kind), command)
        }
        [role, kind, program, args @ ..] if role == EXEC_FLAG => {
            exec::run(ProgramKind::from_arg(kind), program, args)
        }
        [role, dir] if role == JANITOR_FLAG => janitor::run(Path::new(dir)),
        _ => return,
    };
    if let Err(error) = &outcome {
        eprintln!("launcher: {error}");
    }
    process::exit(i32::from(outcome.is_err()));
}

/// How a program must be treated.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum ProgramKind {
    Plain,
    /// Never runs as root, and is told to quit before it is killed, or its System V shared memory
    /// would leak.
    Postgres,
}

impl ProgramKind {
    pub(crate) fn as_arg(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Postgres => "postgres",
        }
    }

    fn from_arg(arg: &OsString) -> Self {
        if arg == Self::Postgres.as_arg() {
            Self::Postgres
        } else {
            Self::Plain
        }
    }
}

/// Leaves the owner's terminal, so that Ctrl-C reaches only the owner, and arranges to be woken if
/// the owner dies while this process is stopped.
fn detach() -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::CONT))?;
    Ok(())
}

/// The owner never writes to the pipe, so reading ends only when the owner closes it or dies.
fn wait_for_owner_to_close_pipe() {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
}
