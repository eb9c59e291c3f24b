//! The search index: an entry for each tool, and vectors of one model at a time. All of it can be made again.

pub mod entries;
pub mod learned;
pub mod matches;
pub mod models;
pub mod vectors;
