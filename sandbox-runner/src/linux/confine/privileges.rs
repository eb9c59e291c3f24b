//! Gives up every capability, and every way of gaining one.

use std::io;

use rustix::process::{
    DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, configure_capability_in_ambient_set,
    set_capabilities, set_no_new_privs,
};

use crate::linux::sys;

/// Drops every capability except `kept`, which the programs that this process starts inherit.
pub(crate) fn drop_all_but(kept: CapabilitySet) -> io::Result<()> {
    // The limit is one byte and not zero, because only that value also keeps a core dump from being
    // piped to a handler on the host.
    lower_limit(Resource::Core, 1)?;
    // The tool has this process's user, and must not reach its memory or descriptors through /proc.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    set_no_new_privs(true)?;
    // An ordinary user may not change its bounding set, but `no_new_privs` already keeps any
    // program from gaining those capabilities.
    if capabilities(None)?
        .effective
        .contains(CapabilitySet::SETPCAP)
    {
        sys::clear_capability_bounds(kept)?;
    }
    set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: kept,
        },
    )?;
    Ok(kept
        .iter()
        .try_for_each(|capability| configure_capability_in_ambient_set(capability, true))?)
}

pub(crate) fn lower_limit(resource: Resource, limit: u64) -> io::Result<()> {
    let limit = Some(limit.min(getrlimit(resource).maximum.unwrap_or(u64::MAX)));
    Ok(setrlimit(
        resource,
        Rlimit {
            current: limit,
            maximum: limit,
        },
    )?)
}
