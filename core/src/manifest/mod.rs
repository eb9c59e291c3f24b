//! Reads, checks and compiles manifests.

mod check;
mod read;
mod written;

pub use check::{Compiled, check, compile};
pub(crate) use read::parse;
pub use read::{decode, read};
