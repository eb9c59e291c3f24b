//! Pins conda-forge packages, wheels and container images, and installs them into a cache.
//! Never uses another conda channel, and never runs anything that a manifest chose.
#![forbid(unsafe_code)]

mod cache;
mod channel;
mod environment;
mod environment_dir;
mod error;
mod evict;
mod image;
mod install;
mod lockfile;
mod pinned;
mod prefix;
mod required;
mod resolve;
pub mod tool_environments;
mod tree;

pub use cache::Cache;
pub use environment::{Environment, EnvironmentKind};
pub use error::{Error, Result};
pub use image::{DialRule, PinnedArchive, PinnedImage};
pub use install::Progress;
pub use lockfile::Lockfile;
pub use pinned::{EnvironmentSpec, PinnedEnvironment};
pub use prefix::DEFAULT_PYTHON;
pub use prefix::PinnedPackages;
pub use required::{package_name, required_packages};
