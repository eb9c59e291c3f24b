//! The ways in which a request enters: the bus, HTTP, MCP and the model APIs. Each hands it to
//! admission.

pub(crate) mod agent_calls;
pub(crate) mod amqp;
pub(crate) mod http;
pub(crate) mod mcp;
pub(crate) mod model_api;
pub(crate) mod presenter;
pub(crate) mod router;
pub(crate) mod search_and_call;
