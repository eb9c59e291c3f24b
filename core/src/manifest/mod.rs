//! Reads, checks and compiles manifests.

mod check;
mod read;
mod written;

pub use check::{CompiledManifest, check, compile, inline_plan};
pub(crate) use read::parse;
pub use read::{decode, read};
