//! Admits, records and dispatches calls, and serves the HTTP API.
