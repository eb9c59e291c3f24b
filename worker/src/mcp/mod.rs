//! The worker as a client of MCP servers.
//!
//! `rmcp` handles the protocol: the handshake of each revision, ids, cancellation and the server's
//! own requests. The transports beneath it are ours, because those of `rmcp` round large numbers,
//! drop a reply that has an invalid character, and cannot say whether a request was sent.

mod connection;
mod http;
pub(crate) mod pending_requests;
mod sessions;
mod stdio;
pub(crate) mod transport;

pub(crate) use connection::{Connection, Endpoint};
pub(crate) use http::RemoteServer;
pub(crate) use pending_requests::{FailureKind, RequestFailure, RequestState};
pub(crate) use sessions::Session;
