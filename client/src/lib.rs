//! Calls toolbus tools and follows their events, over the bus or over HTTP.
//!
//! ```no_run
//! # async fn example() -> Result<(), toolbus_client::Error> {
//! use std::time::Duration;
//! use toolbus_client::{Bus, Request, Topology};
//!
//! let bus = Bus::new("amqp://localhost", Topology::default())?.with_key("tbk_...");
//! let request = Request::new("csv_parser", serde_json::json!({"text": "a,b\n1,2"}));
//! let response = bus.invoke(request, Duration::from_secs(30)).await?;
//! println!("{:?} {:?}", response.status, response.result);
//! # Ok(())
//! # }
//! ```
//!
//! A call that fails is a [`Response`] with an `error`. An [`Error`] means that no outcome is known
//! yet: send the same id again to learn it.

mod bus;
mod http;

pub use bus::Bus;
pub use http::{EndpointRequest, EventStreamItem, Events, Http};
pub use toolbus_schemas::topology::Topology;
pub use toolbus_schemas::{
    self as schemas, AgentContext, CallError, Code, Event, Json, Request, Response, Status,
};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A route other than a call was refused.
    #[error(transparent)]
    Refused(#[from] CallError),
    #[error(
        "the call {invocation_id} has no outcome yet ({cause}); send the same id again to get it"
    )]
    NoOutcome {
        invocation_id: String,
        cause: String,
    },
    #[error("the {0} is not valid")]
    BadAddress(&'static str),
    #[error("cannot reach the coordinator")]
    Http(#[source] reqwest::Error),
    #[error("the answer, with HTTP status {0}, is not from toolbus")]
    Unexpected(u16),
    #[error("RabbitMQ: {0}")]
    Bus(#[from] lapin::Error),
    #[error("RabbitMQ did not take the message; is a coordinator running in this namespace?")]
    NotTaken,
}

/// Gives the request an id if it has none, so that sending it again is safe.
fn ensure_invocation_id(request: &mut Request) -> String {
    request
        .invocation_id
        .get_or_insert_with(|| uuid::Uuid::now_v7().to_string())
        .clone()
}

const RETRY_DELAY: std::time::Duration = std::time::Duration::from_millis(250);
