//! Messages that are ready to publish. Untrusted text reaches an AMQP field only through
//! [`to_short_string`].

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde::{Deserialize, Serialize};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::topology::{self, Topology};
use toolbus_schemas::{Event, Response, event};

const PERSISTENT: u8 = 2;

#[derive(Clone, Debug)]
pub struct Message {
    pub(super) exchange: String,
    pub(super) routing_key: String,
    pub(super) properties: BasicProperties,
    pub(super) body: Vec<u8>,
}

/// Where a sender wants its response.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplyTo {
    /// The queue for the response. Without one, the response goes to the responses exchange.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<String>,
    /// The request came as `sandbox.execute.tool`.
    #[serde(rename = "sandbox", skip_serializing_if = "std::ops::Not::not")]
    pub is_sandbox_request: bool,
    /// The request had no id, and was treated as a duplicate of the call whose outcome it receives.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_merged: bool,
}

/// Returns `None` for text that cannot be sent in a routing key or a property. A NUL byte can be
/// received in one, but cannot be sent.
pub(super) fn to_short_string(text: &str) -> Option<ShortString> {
    ShortString::try_new(text)
        .ok()
        .filter(|_| !text.contains('\0'))
}

impl Message {
    pub(super) fn new(exchange: &str, key: &str, content_type: &str, body: Vec<u8>) -> Self {
        let properties = BasicProperties::default()
            .with_content_type(content_type.into())
            .with_delivery_mode(PERSISTENT);
        Self {
            exchange: exchange.to_owned(),
            routing_key: key.to_owned(),
            properties,
            body,
        }
    }

    /// Builds a request that is sealed, and carries its own reply address.
    pub fn sealed_request(topology: &Topology, sealed: Vec<u8>) -> Self {
        let exchange = &topology.requests_exchange;
        let content_type = "application/octet-stream";
        Self::new(exchange, topology::REQUEST_KEY, content_type, sealed)
    }

    pub fn response(topology: &Topology, reply_to: &ReplyTo, response: &Response) -> Self {
        let key = if reply_to.is_sandbox_request {
            topology::SANDBOX_RESPONSE_KEY
        } else {
            topology::RESPONSE_KEY
        };
        let to = |exchange, key| Self::new(exchange, key, "application/json", to_bytes(response));
        let mut message = match &reply_to.queue {
            Some(queue) => to("", queue),
            None => {
                to(&topology.responses_exchange, key).with_tenant_cc(response.tenant_id.as_deref())
            }
        };
        if let Some(id) = reply_to.correlation_id.as_deref().and_then(to_short_string) {
            message.properties = message.properties.with_correlation_id(id);
        }
        message
    }

    pub fn event(topology: &Topology, event: &Event) -> Self {
        let message = Self::new(
            &topology.events_exchange,
            &event.kind,
            event::CONTENT_TYPE,
            to_bytes(event),
        );
        let properties = message.properties.with_message_id(event.id.as_str().into());
        Self {
            properties,
            ..message
        }
        .with_tenant_cc(Some(&event.data.tenant_id))
    }

    /// Adds the tenant's routing key as a `CC` header, so that the message also matches bindings
    /// for that tenant alone.
    fn with_tenant_cc(mut self, tenant_id: Option<&str>) -> Self {
        if let Some(tenant_id) = tenant_id {
            let key =
                AMQPValue::LongString(topology::tenant_key(tenant_id, &self.routing_key).into());
            let mut headers = FieldTable::default();
            headers.insert("CC".into(), AMQPValue::FieldArray(vec![key].into()));
            self.properties = self.properties.with_headers(headers);
        }
        self
    }
}
