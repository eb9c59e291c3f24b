//! Reads, checks and compiles manifests.

mod bundle;
mod check;
mod read;
mod written;

pub use bundle::read_bundle;
pub use check::{CompiledManifest, check, compile, inline_plan};
pub use read::{decode, from_value, parse, read};
