//! Landlock: whatever is not granted here cannot be opened, even if a mount shows it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope, make_bitflags,
};

/// The newest version with a right over files. An older kernel enforces the rights it knows.
pub(crate) const VERSION: ABI = ABI::V9;

#[derive(Clone, Copy)]
pub(crate) enum Grant {
    Read,
    Devices,
    /// Without the right to connect to a socket: a folder shared with the host must not be a way out.
    Write,
    Everything,
}

pub(crate) struct Rules(RulesetCreated);

impl Rules {
    /// From its sixth version, Landlock also keeps signals and abstract sockets within the sandbox.
    pub(crate) fn new(grants: &[(BorrowedFd, Grant)], version: ABI) -> io::Result<Self> {
        let create = || -> Result<_, RulesetError> {
            let known = AccessFs::from_all(version);
            let mut ruleset = Ruleset::default().handle_access(known)?;
            if version >= ABI::V6 {
                ruleset = ruleset.scope(Scope::from_all(version))?;
            }
            let rule = |(beneath, grant): &(_, Grant)| PathBeneath::new(*beneath, grant.rights() & known);
            grants.iter().map(rule).try_fold(ruleset.create()?, RulesetCreatedAttr::add_rule)
        };
        create().map(Self).map_err(io::Error::other)
    }

    pub(crate) fn enforce(self) -> io::Result<()> {
        match self.0.restrict_self().map_err(io::Error::other)?.ruleset {
            RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced => Ok(()),
            RulesetStatus::NotEnforced => Err(not_offered()),
        }
    }

    /// For another process to enforce.
    pub(crate) fn into_descriptor(self) -> io::Result<OwnedFd> {
        Option::from(self.0).ok_or_else(not_offered)
    }
}

pub(crate) fn not_offered() -> io::Error {
    io::Error::other("the kernel does not offer it")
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
