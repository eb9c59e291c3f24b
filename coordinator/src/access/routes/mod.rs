//! The routes that manage who may call what.

pub(crate) mod credentials;
pub(crate) mod keys;
pub(crate) mod policies;
pub(crate) mod tenant;
pub(crate) mod tokens;
