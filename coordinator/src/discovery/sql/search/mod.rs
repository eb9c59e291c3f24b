//! The search index: an entry for each tool, and vectors from one model at a time. All of it can be
//! rebuilt.

pub mod entries;
pub mod learned;
pub mod matches;
pub mod models;
pub mod vectors;
