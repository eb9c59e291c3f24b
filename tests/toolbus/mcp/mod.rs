//! MCP in both directions.

mod clients;
mod conformance;
mod endpoint;
mod import;
pub mod official;
mod pins;
mod remote;
mod stdio;
mod supervision;
