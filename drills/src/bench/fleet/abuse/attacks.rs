//! The inputs that the abusive tenant sends. Each attack checks the responses, and returns only
//! when the work that it caused has finished.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;
use toolbus_client::{Bus, Code, Error, Http, Request, Topology};
use toolbus_infra::Endpoints;
use toolbus_infra::amqp::Broker;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::topology::tenant_key;

use super::measurements::time_call_ms;
use crate::bench::fleet::register_tool;

pub(super) const LARGE_REQUEST_BYTES: usize = 7_000_000;
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(600);
pub(super) const FLOOD_REQUESTS: usize = 200;
/// An attack of small requests is sent in this many rounds. Each round sends
/// `CONCURRENCY_PER_TRANSPORT` requests at once over HTTP, and as many over the bus.
const ROUNDS: usize = 25;
const CONCURRENCY_PER_TRANSPORT: usize = 2;
const ROUND_PAUSE: Duration = Duration::from_millis(100);
const STUCK_CONNECTIONS: usize = 5000;
const WRITE_CHUNK_BYTES: usize = 64 << 10;

/// The latencies of an attack's requests, in milliseconds from the start of each request.
#[derive(Default)]
pub(super) struct Timings {
    pub refused_ms: Vec<f64>,
    /// The time until the broker confirmed the request, or the HTTP API answered that it is
    /// recorded.
    pub queued_ms: Vec<f64>,
}

pub(super) struct AbusiveTenant {
    url: String,
    key: String,
    endpoints: Endpoints,
    http: Http,
    bus: Bus,
}

/// Registers a tool that discards its parameters. It is a workflow, so that its result is small
/// however large the parameters are.
pub(super) async fn register_sink_tool(
    http: &Http,
    tool_id: &str,
    schema: Value,
) -> anyhow::Result<()> {
    let run = json!({"kind": "workflow", "steps": {"only": {"tool_id": "echo", "parameters": {}}}});
    register_tool(
        http,
        tool_id,
        json!({"parameters_schema": schema, "run": run}),
    )
    .await
}

/// A recursive schema for a filter that is made of `and`, `or`, `not` and strings.
pub(super) fn filter_schema() -> Value {
    let filter = json!({"$ref": "#/$defs/filter"});
    let operation = |name| {
        let fields = json!({"op": {"const": name}, "args": {"type": "array", "items": filter}});
        json!({"type": "object", "properties": fields, "required": ["op", "args"]})
    };
    let choices = json!([operation("and"), operation("or"), operation("not"), {"type": "string"}]);
    json!({
        "type": "object",
        "properties": {"filter": filter},
        "$defs": {"filter": {"anyOf": choices}},
    })
}

pub(super) fn large_text_request() -> Request {
    Request::new("echo", json!({"text": "x".repeat(LARGE_REQUEST_BYTES)}))
}

pub(super) fn rows_parameters(bytes: usize) -> Value {
    let row = |id| json!({"id": id, "name": "a name", "tags": ["a", "b"]});
    let row_bytes = row(100_000).to_string().len() + 1;
    let rows = Vec::from_iter((100_000..).take(bytes / row_bytes).map(row));
    json!({"rows": rows})
}

pub(super) fn large_rows_request() -> Request {
    Request::new("echo", rows_parameters(LARGE_REQUEST_BYTES))
}

pub(super) async fn stay_idle() -> anyhow::Result<Timings> {
    sleep(Duration::from_secs(3)).await;
    Ok(Timings::default())
}

pub(super) async fn upload_past_quota(http: &Http) -> anyhow::Result<Timings> {
    let mut timings = Timings::default();
    for number in 0..40 {
        let began = Instant::now();
        match http
            .upload(None, "application/octet-stream", vec![number; 10 << 20])
            .await
        {
            Ok(_) => {}
            Err(Error::Refused(error)) if error.code == Code::OVER_STORAGE_QUOTA => {
                timings.refused_ms.push(elapsed_ms(began))
            }
            Err(error) => return Err(error.into()),
        }
    }
    ensure!(!timings.refused_ms.is_empty(), "the quota refused nothing");
    Ok(timings)
}

impl AbusiveTenant {
    pub(super) async fn new(
        url: String,
        key: String,
        endpoints: Endpoints,
    ) -> anyhow::Result<Self> {
        let http = Http::new(&url, &key)?;
        register_sink_tool(&http, "filter", filter_schema()).await?;
        let bus = Bus::new(&endpoints.amqp_url, Topology::default())?.with_key(&key);
        Ok(Self {
            url,
            key,
            endpoints,
            http,
            bus,
        })
    }

    pub(super) async fn send_invalid_filters(&self) -> anyhow::Result<Timings> {
        let filter = (0..13).fold(
            json!(7),
            |inner, _| json!({"op": "and", "args": ["a", inner]}),
        );
        self.time_refusals(
            Request::new("filter", json!({"filter": filter})),
            Code::SCHEMA_VIOLATION,
        )
        .await
    }

    pub(super) async fn send_doubling_expressions(&self) -> anyhow::Result<Timings> {
        let doubling = format!("${{parameters{}}}", "|[@,@]".repeat(30));
        let steps = json!({"only": {"tool_id": "echo", "parameters": {"all": doubling}}});
        self.time_refusals(
            Request::new("workflow", json!({"steps": steps, "parameters": {"a": 1}})),
            Code::STEP_FAILED,
        )
        .await
    }

    pub(super) async fn trigger_quadratic_policy(&self) -> anyhow::Result<Timings> {
        let rule =
            r#"deny if count(replace(input.parameters.text, "x", input.parameters.text)) < 0"#;
        self.http
            .put_policy("squaring", format!("package toolbus\n{rule}"))
            .await?;
        let timings = self
            .time_refusals(
                Request::new("echo", json!({"text": "x".repeat(60_000)})),
                Code::NOT_ALLOWED,
            )
            .await;
        self.http.remove_policy("squaring").await?;
        timings
    }

    /// Sends `request` in rounds, and times the refusals. Each must be refused with `code`, or
    /// because the tenant has used up its share of the evaluator.
    async fn time_refusals(&self, request: Request, code: Code) -> anyhow::Result<Timings> {
        let refusal = async |number: usize| {
            let began = Instant::now();
            let response = match number % 2 {
                0 => self.http.submit(&request, CALL_TIMEOUT).await?,
                _ => self.bus.invoke(request.clone(), CALL_TIMEOUT).await?,
            };
            match response.error {
                Some(error) if [code, Code::TOO_MANY_CALLS].contains(&error.code) => {
                    Ok(elapsed_ms(began))
                }
                other => bail!("{code} was expected, and the answer was {other:?}"),
            }
        };
        let mut timings = Timings::default();
        for _ in 0..ROUNDS {
            timings
                .refused_ms
                .extend(try_join_all((0..2 * CONCURRENCY_PER_TRANSPORT).map(&refusal)).await?);
            sleep(ROUND_PAUSE).await;
        }
        Ok(timings)
    }

    pub(super) async fn flood_http(&self, request: Request) -> anyhow::Result<Timings> {
        let body = to_bytes(&request);
        let head = format!(
            "POST /v1/executions?wait=0 HTTP/1.1\r\n\
             Host: toolbus\r\n\
             Authorization: Bearer {}\r\n\
             Content-Length: {}\r\n\r\n",
            self.key,
            body.len()
        );
        let message: Arc<[u8]> = [head.as_bytes(), &body].concat().into();
        let mut posts = JoinSet::new();
        for _ in 0..FLOOD_REQUESTS {
            posts.spawn(post_raw(self.address().to_owned(), Arc::clone(&message)));
        }
        let mut timings = Timings::default();
        for answer in posts.join_all().await {
            match answer? {
                (status, ms) if status.ends_with("429") => timings.refused_ms.push(ms),
                (status, ms) if status.ends_with("202") => timings.queued_ms.push(ms),
                (status, _) => bail!("a large request got {status}"),
            }
        }
        self.wait_for_calls_to_finish().await.map(|()| timings)
    }

    /// Floods the bus from one publisher, which keeps up to `concurrency` messages unconfirmed.
    pub(super) async fn flood_bus(&self, concurrency: usize) -> anyhow::Result<Timings> {
        let request = large_text_request();
        let submit = async |_| {
            let began = Instant::now();
            self.bus
                .submit(request.clone())
                .await
                .map(|id| (id, elapsed_ms(began)))
        };
        let submitted: Vec<_> = stream::iter(0..FLOOD_REQUESTS)
            .map(&submit)
            .buffer_unordered(concurrency)
            .try_collect()
            .await?;
        let (ids, queued_ms): (Vec<_>, _) = submitted.into_iter().unzip();
        let timings = Timings {
            queued_ms,
            ..Timings::default()
        };
        for id in ids {
            while self
                .http
                .executions(&[("id_prefix", id.clone())])
                .await?
                .items
                .is_empty()
            {
                sleep(ROUND_PAUSE).await;
            }
        }
        self.wait_for_calls_to_finish().await.map(|()| timings)
    }

    /// Sends the same burst to a queue that nobody reads, to show what it costs the broker alone.
    pub(super) async fn flood_broker(&self) -> anyhow::Result<Timings> {
        const QUEUE: &str = "unread";
        let connection = Broker::new(&self.endpoints)?.connect("bench").await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        let mut arguments = FieldTable::default();
        arguments.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("quorum".into()),
        );
        channel
            .queue_declare(QUEUE.into(), QueueDeclareOptions::durable(), arguments)
            .await?;
        let body = to_bytes(&large_text_request());
        let publish = async |_| {
            let began = Instant::now();
            channel
                .basic_publish(
                    "".into(),
                    QUEUE.into(),
                    Default::default(),
                    &body,
                    Default::default(),
                )
                .await?
                .await?;
            anyhow::Ok(elapsed_ms(began))
        };
        let queued_ms = try_join_all((0..FLOOD_REQUESTS).map(&publish)).await?;
        channel
            .queue_delete(QUEUE.into(), Default::default())
            .await?;
        Ok(Timings {
            queued_ms,
            ..Timings::default()
        })
    }

    /// Opens connections that never complete a request: a third send nothing, a third half of the
    /// headers, and a third half of the body. Returns when the coordinator has closed them all.
    pub(super) async fn open_stuck_connections(&self) -> anyhow::Result<Timings> {
        let half_head = format!(
            "POST /v1/executions HTTP/1.1\r\nHost: toolbus\r\nAuthorization: Bearer {}\r\n",
            self.key
        );
        let half_body = format!("{half_head}Content-Length: 100\r\n\r\n{{");
        let mut stuck = JoinSet::new();
        for sent in ["", &half_head, &half_body]
            .into_iter()
            .cycle()
            .take(STUCK_CONNECTIONS)
        {
            let mut socket = TcpStream::connect(self.address()).await?;
            let began = Instant::now();
            socket.write_all(sent.as_bytes()).await?;
            stuck.spawn(async move {
                // A connection reset also counts as closed.
                let _ = socket.read_to_end(&mut Vec::new()).await;
                elapsed_ms(began)
            });
        }
        Ok(Timings {
            refused_ms: stuck.join_all().await,
            ..Timings::default()
        })
    }

    pub(super) async fn overflow_event_queue(&self) -> anyhow::Result<Timings> {
        let connection = Broker::new(&self.endpoints)?.connect("bench").await?;
        let channel = connection.create_channel().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-max-length".into(), 1.into());
        arguments.insert(
            "x-overflow".into(),
            AMQPValue::LongString("reject-publish".into()),
        );
        let options = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        let queue = channel
            .queue_declare("".into(), options, arguments)
            .await?
            .name()
            .clone();
        let exchange = self.endpoints.topology.events_exchange.clone();
        let key = tenant_key("bench", "#");
        channel
            .queue_bind(
                queue,
                exchange.into(),
                key.into(),
                Default::default(),
                FieldTable::default(),
            )
            .await?;
        try_join_all((0..FLOOD_REQUESTS).map(|_| {
            time_call_ms(
                self.bus
                    .invoke(Request::new("echo", json!({})), CALL_TIMEOUT),
            )
        }))
        .await?;
        // Wait until the coordinator has stopped republishing these calls' events.
        sleep(Duration::from_secs(12)).await;
        connection.close(200, "done".into()).await?;
        Ok(Timings::default())
    }

    async fn wait_for_calls_to_finish(&self) -> anyhow::Result<()> {
        for status in ["pending", "running"] {
            while !self
                .http
                .executions(&[("status", status.to_owned())])
                .await?
                .items
                .is_empty()
            {
                sleep(ROUND_PAUSE).await;
            }
        }
        Ok(())
    }

    fn address(&self) -> &str {
        self.url.trim_start_matches("http://")
    }
}

/// Posts a raw HTTP message, and returns the status line up to its code with the milliseconds until
/// it arrived. The whole message is sent, even if the response comes first.
async fn post_raw(address: String, message: Arc<[u8]>) -> anyhow::Result<(String, f64)> {
    let began = Instant::now();
    let mut socket = TcpStream::connect(address).await?;
    let (mut incoming, mut outgoing) = socket.split();
    let answer = async {
        let mut status = [0; "HTTP/1.1 200".len()];
        incoming.read_exact(&mut status).await?;
        Ok((
            String::from_utf8_lossy(&status).into_owned(),
            elapsed_ms(began),
        ))
    };
    // Write in chunks, so that this process can read the responses to its other requests meanwhile.
    let send = async {
        for piece in message.chunks(WRITE_CHUNK_BYTES) {
            outgoing.write_all(piece).await?;
            tokio::task::yield_now().await;
        }
        std::io::Result::Ok(())
    };
    tokio::join!(answer, send).0
}

fn elapsed_ms(began: Instant) -> f64 {
    began.elapsed().as_secs_f64() * 1000.0
}
