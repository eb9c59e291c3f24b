//! The rows of tenants, keys and token issuers.

pub(crate) mod issuers;
pub(crate) mod keys;
pub(crate) mod tenants;
