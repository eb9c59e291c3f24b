//! Encryption, keyed hashes and signatures.

pub mod vault;
pub mod webhook;
