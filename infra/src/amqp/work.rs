//! The message from a coordinator to a worker. It only identifies rows: the worker reads the call
//! itself when it claims the row.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use toolbus_schemas::TenantId;
use toolbus_schemas::capability::AgentShare;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::topology::Topology;
use uuid::Uuid;

use super::Message;
use crate::crypto::vault::Hash;

/// Calls of one tenant to one version of a tool. Each runs in a slot of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkMessage {
    pub tenant_id: TenantId,
    pub tool_ref: Uuid,
    pub tickets: Vec<Ticket>,
}

/// The right to claim one execution, for as long as it stays at this revision.
#[derive(Clone, Debug, Serialize, Deserialize, sqlx_macros::FromRow)]
pub struct Ticket {
    pub id: Uuid,
    pub revision: i32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lock_key: Option<Hash>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_key: Option<Hash>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[sqlx(json(nullable))]
    pub share: Option<AgentShare>,
    /// How many times the call has had to wait for a guard.
    pub waits: i32,
    /// The call has already waited its turn at the rate limit.
    #[serde(rename = "had_turn")]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_waited_for_rate_limit: bool,
}

/// One call of a work message.
#[derive(Clone, Debug)]
pub struct OfferedCall {
    pub tenant_id: TenantId,
    pub tool_ref: Uuid,
    pub ticket: Ticket,
}

impl From<OfferedCall> for WorkMessage {
    fn from(call: OfferedCall) -> Self {
        Self {
            tenant_id: call.tenant_id,
            tool_ref: call.tool_ref,
            tickets: vec![call.ticket],
        }
    }
}

impl WorkMessage {
    pub fn into_calls(self) -> impl Iterator<Item = OfferedCall> {
        self.tickets.into_iter().map(move |ticket| OfferedCall {
            tenant_id: self.tenant_id.clone(),
            tool_ref: self.tool_ref,
            ticket,
        })
    }

    /// Builds the message for a pool's queue. The broker drops it after `lifetime`, by which time a
    /// new one is sent from PostgreSQL anyway.
    pub fn to_message(
        &self,
        topology: &Topology,
        pool: &str,
        express: bool,
        lifetime: Duration,
    ) -> Message {
        self.to_message_with_key(topology, &topology.work_queue(pool, express), lifetime)
    }

    pub fn to_message_with_key(
        &self,
        topology: &Topology,
        key: &str,
        lifetime: Duration,
    ) -> Message {
        let message = Message::new(
            &topology.work_exchange(),
            key,
            "application/json",
            to_bytes(self),
        );
        Message {
            properties: message
                .properties
                .with_expiration(lifetime.as_millis().to_string().into()),
            ..message
        }
    }
}
