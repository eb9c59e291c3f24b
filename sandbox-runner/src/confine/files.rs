//! Landlock: whatever is not granted here cannot be opened, even if a mount shows it.

use std::io;
use std::os::fd::BorrowedFd;

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    RulesetStatus, make_bitflags,
};

/// The newest version with a right over files. An older kernel enforces the rights it knows.
const VERSION: ABI = ABI::V9;

#[derive(Clone, Copy)]
pub(crate) enum Grant {
    Read,
    Devices,
    /// Without the right to connect to a socket: a folder shared with the host must not be a way out.
    Write,
    Everything,
}

pub(crate) fn restrict(grants: &[(BorrowedFd, Grant)]) -> io::Result<()> {
    match enforce(grants).map_err(io::Error::other)? {
        RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced => Ok(()),
        RulesetStatus::NotEnforced => Err(io::Error::other("the kernel does not offer it")),
    }
}

fn enforce(grants: &[(BorrowedFd, Grant)]) -> Result<RulesetStatus, RulesetError> {
    let mut ruleset = Ruleset::default().handle_access(Grant::Everything.rights())?.create()?;
    for (beneath, grant) in grants {
        ruleset = ruleset.add_rule(PathBeneath::new(beneath, grant.rights()))?;
    }
    Ok(ruleset.restrict_self()?.ruleset)
}

impl Grant {
    fn rights(self) -> BitFlags<AccessFs> {
        match self {
            Self::Read => make_bitflags!(AccessFs::{Execute | ReadFile | ReadDir}),
            Self::Devices => make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | IoctlDev}),
            Self::Write => AccessFs::from_all(VERSION) & !AccessFs::ResolveUnix,
            Self::Everything => AccessFs::from_all(VERSION),
        }
    }
}
