//! The names of exchanges, queues and routing keys.

pub const REQUEST_KEY: &str = "tool.execute.request";
pub const CANCEL_KEY: &str = "tool.execute.cancel";
pub const SANDBOX_REQUEST_KEY: &str = "sandbox.execute.tool";
pub const RESPONSE_KEY: &str = "tool.execute.response";
pub const SANDBOX_RESPONSE_KEY: &str = "sandbox.execute.response";

/// Returns the tenant-scoped routing key that a response or an event also carries. It lets the
/// broker confine a reader to one tenant.
pub fn tenant_key(tenant_id: &str, key: &str) -> String {
    format!("tenant.{tenant_id}.{key}")
}

/// The exchange and queue names of one installation.
#[derive(Clone, Debug)]
pub struct Topology {
    pub namespace: String,
    pub requests_exchange: String,
    pub responses_exchange: String,
    pub events_exchange: String,
}

impl Default for Topology {
    fn default() -> Self {
        Self::new("toolbus")
    }
}

impl Topology {
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            requests_exchange: format!("{namespace}.requests"),
            responses_exchange: format!("{namespace}.responses"),
            events_exchange: format!("{namespace}.events"),
        }
    }

    fn name(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.namespace)
    }

    pub fn work_exchange(&self) -> String {
        self.name("work")
    }

    pub fn requests_queue(&self) -> String {
        self.name("requests")
    }

    /// Cancels have a queue of their own, so that they do not wait behind requests.
    pub fn cancels_queue(&self) -> String {
        self.name("cancels")
    }

    /// The queue, and the exchange of the same name, for messages that were delivered several times
    /// and never acknowledged.
    pub fn suspects_queue(&self) -> String {
        self.name("suspects")
    }

    /// Where the broker parks a message whose AMQP properties no coordinator can decode.
    pub fn undecodable_queue(&self) -> String {
        self.name("undecodable")
    }

    pub fn dead_queue(&self) -> String {
        self.name("dead")
    }

    /// The queue that holds the database's latest high-water marks, which are used to detect a
    /// restore from backup.
    pub fn marks_queue(&self) -> String {
        self.name("marks")
    }

    /// A pool's queue, whose name is also its routing key on the work exchange.
    pub fn work_queue(&self, pool: &str, express: bool) -> String {
        self.name(&format!(
            "work.{pool}.{}",
            if express { "express" } else { "normal" }
        ))
    }

    /// The routing key that sends calls to the one worker that holds their session.
    pub fn worker_key(&self, id: &str, pool: &str) -> String {
        self.name(&format!("work.{pool}.{id}"))
    }

    /// The queue on which one coordinator or worker receives the outcomes that it waits for.
    pub fn outcomes_queue(&self, id: &str) -> String {
        self.name(&format!("outcomes.{id}"))
    }

    /// The stream that retains one tenant's events for readers over HTTP.
    pub fn event_stream(&self, tenant_id: &str, epoch: i64) -> String {
        format!("{}.stream.{tenant_id}.{epoch}", self.namespace)
    }

    /// Whether `queue` is one of toolbus's own queues, to which no response may be sent.
    pub fn is_system_queue(&self, queue: &str) -> bool {
        let suffix = queue
            .strip_prefix(&self.namespace)
            .and_then(|rest| rest.strip_prefix('.'))
            .unwrap_or_default();
        [
            "requests",
            "cancels",
            "suspects",
            "undecodable",
            "dead",
            "marks",
        ]
        .contains(&suffix)
            || ["work.", "outcomes.", "stream."]
                .iter()
                .any(|prefix| suffix.starts_with(prefix))
    }
}
