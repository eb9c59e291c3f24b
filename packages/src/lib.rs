//! Resolves conda-forge packages and installs them into a cache.
//! Never uses another channel and never runs a package's link scripts.
#![forbid(unsafe_code)]

mod cache;
mod channel;
mod error;
mod install;
mod lock;
mod resolve;

pub use cache::Cache;
pub use error::{Error, Result};
pub use install::Progress;
pub use lock::Lock;
