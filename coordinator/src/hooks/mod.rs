//! Hooks: tools that judge the calls of other tools, before or after those run.

pub(crate) mod routes;
pub(crate) mod sql;
