//! The client over RabbitMQ. It connects on first use, and again after any failure.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::{Stream, StreamExt};
use lapin::options::{BasicConsumeOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::{FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::request::{Cancel, Secret};
use toolbus_schemas::topology::{CANCEL_KEY, REQUEST_KEY, tenant_key};

use crate::{
    AgentContext, Error, Event, RETRY_DELAY, Request, Response, Topology, ensure_invocation_id,
};

const BROKER_TIMEOUT: Duration = Duration::from_secs(30);
const HEARTBEAT_SECONDS: u16 = 10;
/// A reader of events that falls further behind than this loses the oldest.
const MAX_QUEUED_EVENTS: i32 = 100_000;

/// A client over RabbitMQ. Share one between tasks: any number of calls can use its connection at
/// once.
pub struct Bus {
    uri: AMQPUri,
    topology: Topology,
    key: Option<Secret>,
    trusted_roots: Option<String>,
    session: tokio::sync::Mutex<Option<Arc<Session>>>,
}

/// The calls that are waiting for a reply, by correlation id. `None` once the reply queue has
/// closed.
type PendingReplies = Arc<Mutex<Option<HashMap<u64, oneshot::Sender<Vec<u8>>>>>>;

struct Session {
    channel: Channel,
    reply_queue: ShortString,
    next_call: AtomicU64,
    waiting: PendingReplies,
    reader: AbortHandle,
}

impl Bus {
    pub fn new(amqp_url: &str, topology: Topology) -> Result<Self, Error> {
        let mut uri: AMQPUri = amqp_url
            .parse()
            .map_err(|_| Error::BadAddress("AMQP URL"))?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        Ok(Self {
            uri,
            topology,
            key: None,
            trusted_roots: None,
            session: Default::default(),
        })
    }

    /// Sets the key for every request that does not carry its own.
    pub fn with_key(self, key: impl Into<Secret>) -> Self {
        Self {
            key: Some(key.into()),
            ..self
        }
    }

    /// Adds root certificates to trust, in PEM.
    pub fn with_trusted_roots(self, pem: Option<String>) -> Self {
        Self {
            trusted_roots: pem,
            ..self
        }
    }

    /// Waits up to `max_wait` for the final response. After a lost connection it sends the same id
    /// again, which never runs the tool twice.
    pub async fn invoke(
        &self,
        mut request: Request,
        max_wait: Duration,
    ) -> Result<Response, Error> {
        let invocation_id = ensure_invocation_id(&mut request);
        self.attach_key(&mut request.agent_context);
        let body = to_bytes(&request);
        let mut cause = "it is still waiting or running".to_owned();
        let retry_until_answered = async {
            loop {
                match self.request_once(&body).await {
                    Ok(Some(response)) => return response,
                    Ok(None) => {}
                    Err(error) => cause = error.to_string(),
                }
                sleep(RETRY_DELAY).await;
            }
        };
        let answered = timeout(max_wait, retry_until_answered).await;
        answered.map_err(|_| Error::NoOutcome {
            invocation_id,
            cause,
        })
    }

    /// Returns once the broker has the request. Its response goes to the responses exchange.
    pub async fn submit(&self, mut request: Request) -> Result<String, Error> {
        let invocation_id = ensure_invocation_id(&mut request);
        self.attach_key(&mut request.agent_context);
        self.publish(
            &*self.session().await?,
            REQUEST_KEY,
            &to_bytes(&request),
            BasicProperties::default(),
        )
        .await?;
        Ok(invocation_id)
    }

    /// Returns once the broker has the cancel. The call's own response says how it ended.
    pub async fn cancel(
        &self,
        invocation_id: &str,
        mut agent_context: AgentContext,
    ) -> Result<(), Error> {
        self.attach_key(&mut agent_context);
        let body = to_bytes(&Cancel {
            invocation_id: invocation_id.to_owned(),
            agent_context,
        });
        self.publish(
            &*self.session().await?,
            CANCEL_KEY,
            &body,
            BasicProperties::default(),
        )
        .await
    }

    /// Lifecycle events from now on, of one tenant or of all. The stream ends if its connection is
    /// lost; a reader that must miss none binds a durable queue of its own.
    pub async fn events(
        &self,
        tenant_id: Option<&str>,
    ) -> Result<impl Stream<Item = Event> + Send + Unpin + use<>, Error> {
        let key = tenant_id.map_or("tool.#".to_owned(), |tenant_id| tenant_key(tenant_id, "#"));
        let exchange = short_string(&self.topology.events_exchange)?;
        let key = short_string(&key)?;
        let subscribe = async {
            let mut arguments = FieldTable::default();
            arguments.insert("x-max-length".into(), MAX_QUEUED_EVENTS.into());
            let (channel, consumer) = self.private_queue(arguments).await?;
            channel
                .queue_bind(
                    consumer.queue(),
                    exchange,
                    key,
                    Default::default(),
                    FieldTable::default(),
                )
                .await?;
            Ok::<_, Error>((channel, consumer))
        };
        let (channel, consumer) = timeout(BROKER_TIMEOUT, subscribe)
            .await
            .map_err(|_| Error::NotTaken)??;
        let deliveries = consumer.take_while(|delivery| std::future::ready(delivery.is_ok()));
        Ok(deliveries.filter_map(move |delivery| {
            let _kept_open = &channel;
            std::future::ready(
                delivery
                    .ok()
                    .and_then(|delivery| serde_json::from_slice(&delivery.data).ok()),
            )
        }))
    }

    fn attach_key(&self, context: &mut AgentContext) {
        context.capability_token = context.capability_token.take().or_else(|| self.key.clone());
    }

    /// Publishes a request and waits for its response. Returns `None` if the reply queue closed
    /// first.
    async fn request_once(&self, body: &[u8]) -> Result<Option<Response>, Error> {
        let session = self.session().await?;
        let call = session.next_call.fetch_add(1, Ordering::Relaxed);
        let (sender, response) = oneshot::channel();
        session
            .waiting
            .lock()
            .as_mut()
            .map(|waiting| waiting.insert(call, sender));
        let _forget = PendingReplyGuard(&session.waiting, call);
        let reply_to = BasicProperties::default().with_reply_to(session.reply_queue.clone());
        self.publish(
            &session,
            REQUEST_KEY,
            body,
            reply_to.with_correlation_id(call.to_string().into()),
        )
        .await?;
        Ok(response
            .await
            .ok()
            .and_then(|body| serde_json::from_slice(&body).ok()))
    }

    async fn publish(
        &self,
        session: &Session,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> Result<(), Error> {
        let exchange = short_string(&self.topology.requests_exchange)?;
        let properties = properties
            .with_content_type("application/json".into())
            .with_delivery_mode(2);
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let confirmed = async {
            session
                .channel
                .basic_publish(exchange, key.into(), options, body, properties)
                .await?
                .await
        };
        match timeout(BROKER_TIMEOUT, confirmed).await {
            Ok(Ok(Confirmation::Ack(None))) => Ok(()),
            Ok(Err(error)) => Err(error.into()),
            Ok(Ok(_)) | Err(_) => Err(Error::NotTaken),
        }
    }

    async fn session(&self) -> Result<Arc<Session>, Error> {
        let mut current = self.session.lock().await;
        let is_open = |session: &&Arc<Session>| {
            session.channel.status().connected() && session.waiting.lock().is_some()
        };
        if let Some(session) = current.as_ref().filter(is_open) {
            return Ok(Arc::clone(session));
        }
        let open = async {
            let (channel, replies) = self.private_queue(FieldTable::default()).await?;
            channel.confirm_select(Default::default()).await?;
            let reply_queue = replies.queue();
            let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
            let reader = tokio::spawn(route_replies(replies, Arc::clone(&waiting))).abort_handle();
            Ok::<_, Error>(Session {
                channel,
                reply_queue,
                next_call: AtomicU64::new(0),
                waiting,
                reader,
            })
        };
        let session = timeout(BROKER_TIMEOUT, open)
            .await
            .map_err(|_| Error::NotTaken)??;
        Ok(Arc::clone(current.insert(Arc::new(session))))
    }

    /// Opens a new connection with an exclusive queue. The returned channel keeps the connection
    /// open.
    async fn private_queue(&self, arguments: FieldTable) -> Result<(Channel, Consumer), Error> {
        let tls = OwnedTLSConfig {
            identity: None,
            cert_chain: self.trusted_roots.clone(),
        };
        let properties = ConnectionProperties::default();
        let runtime = lapin::runtime::default_runtime()?;
        let channel =
            Connection::connect_uri_with_config(self.uri.clone(), properties, tls, runtime)
                .await?
                .create_channel()
                .await?;
        let exclusive = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        let queue = channel
            .queue_declare("".into(), exclusive, arguments)
            .await?;
        let no_ack = BasicConsumeOptions {
            no_ack: true,
            ..Default::default()
        };
        let consumer = channel
            .basic_consume(
                queue.name().clone(),
                "".into(),
                no_ack,
                FieldTable::default(),
            )
            .await?;
        Ok((channel, consumer))
    }
}

async fn route_replies(mut replies: Consumer, waiting: PendingReplies) {
    while let Some(Ok(reply)) = replies.next().await {
        let call = reply
            .properties
            .correlation_id()
            .as_ref()
            .and_then(|id| id.as_str().parse().ok());
        if let Some(caller) = call.and_then(|call| waiting.lock().as_mut()?.remove(&call)) {
            // The caller may have just stopped waiting.
            let _ = caller.send(reply.data);
        }
    }
    waiting.lock().take();
}

impl Drop for Session {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

/// Removes a call from the pending replies when its caller stops waiting.
struct PendingReplyGuard<'a>(&'a PendingReplies, u64);

impl Drop for PendingReplyGuard<'_> {
    fn drop(&mut self) {
        self.0
            .lock()
            .as_mut()
            .map(|waiting| waiting.remove(&self.1));
    }
}

fn short_string(name: &str) -> Result<ShortString, Error> {
    ShortString::try_new(name).map_err(|_| Error::BadAddress("exchange or tenant name"))
}
