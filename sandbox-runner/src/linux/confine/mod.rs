//! Restrictions that a process puts on itself and on everything it starts. None of them needs a
//! namespace.

pub(crate) mod files;
pub(crate) mod identity;
pub(crate) mod privileges;
pub(crate) mod syscalls;
