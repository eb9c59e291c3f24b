//! Recorded calls, as their callers read them, wait for them and cancel them.

pub(crate) mod cancel;
pub(crate) mod own;
pub(crate) mod routes;
pub(crate) mod sql;
