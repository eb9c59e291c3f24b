//! Reads, checks and compiles manifests.

mod check;
mod read;
mod written;

pub use check::{CompiledManifest, check, compile};
pub(crate) use read::parse;
pub use read::{decode, read};
