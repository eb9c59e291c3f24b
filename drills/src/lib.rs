//! `toolbus bench` and `toolbus chaos`, which measure and break a system from outside.

pub mod bench;
#[cfg(target_os = "linux")]
pub mod chaos;
mod scripts;
mod tools;
