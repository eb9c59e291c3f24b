//! Restricts file access with Landlock. Whatever is not granted here cannot be opened, even if a
//! mount makes it visible.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, make_bitflags,
};

/// The newest Landlock version that added a file access right. An older kernel enforces the rights
/// that it knows.
pub(crate) const NEWEST_ABI: ABI = ABI::V9;

#[derive(Clone, Copy)]
pub(crate) enum PathAccess {
    Read,
    Devices,
    /// Everything but connecting to a Unix socket, so that a folder shared with the host is not a
    /// way out of the sandbox.
    Write,
    Everything,
}

pub(crate) struct LandlockRules(RulesetCreated);

impl LandlockRules {
    /// From its sixth version, Landlock also keeps signals and abstract sockets within the sandbox.
    pub(crate) fn new(grants: &[(BorrowedFd, PathAccess)], version: ABI) -> io::Result<Self> {
        let create = || -> Result<_, RulesetError> {
            let known = AccessFs::from_all(version);
            let mut ruleset = Ruleset::default().handle_access(known)?;
            if version >= ABI::V6 {
                ruleset = ruleset.scope(Scope::from_all(version))?;
            }
            let rule = |(beneath, grant): &(_, PathAccess)| {
                PathBeneath::new(*beneath, grant.rights() & known)
            };
            grants
                .iter()
                .map(rule)
                .try_fold(ruleset.create()?, RulesetCreatedAttr::add_rule)
        };
        create().map(Self).map_err(io::Error::other)
    }

    pub(crate) fn enforce(self) -> io::Result<()> {
        match self.0.restrict_self().map_err(io::Error::other)?.ruleset {
            RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced => Ok(()),
            RulesetStatus::NotEnforced => Err(unsupported_error()),
        }
    }

    /// Returns the rule set's descriptor, so that another process can enforce it.
    pub(crate) fn into_descriptor(self) -> io::Result<OwnedFd> {
        Option::from(self.0).ok_or_else(unsupported_error)
    }
}

pub(crate) fn unsupported_error() -> io::Error {
    io::Error::other("the kernel does not offer it")
}

impl PathAccess {
    fn rights(self) -> BitFlags<AccessFs> {
        match self {
            Self::Read => make_bitflags!(AccessFs::{Execute | ReadFile | ReadDir}),
            Self::Devices => make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | IoctlDev}),
            Self::Write => AccessFs::from_all(NEWEST_ABI) & !AccessFs::ResolveUnix,
            Self::Everything => AccessFs::from_all(NEWEST_ABI),
        }
    }
}
