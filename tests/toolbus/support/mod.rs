//! A stack for each test: its own database, namespace and processes, on services that the tests
//! share.

mod amqp;
mod builder;
mod mcp;
mod node;
mod partners;
mod python;
mod tools;
mod upstream;
mod vendor;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;
use toolbus_client::{Bus, Code, Http, Request, Response, Status, Topology};
use toolbus_devstack::{Cache, FaultProxy, Progress, Service, Services};

pub use amqp::{Amqp, QueueRecorder};
pub use builder::StackBuilder;
pub use mcp::{McpClient, tool_listing};
pub use node::Node;
pub use partners::{
    ThirdPartyServer, github_openapi_path, node_command, npm_packages_dir, partner_script,
    python_with_sdk, python_with_wheels, stdout_of,
};
pub use python::{add_python_tool, python_stack_builder};
pub use tools::{LOG_CALL, WAIT_FOR_GATE, count_processes_with, merge};
pub use upstream::{MockUpstream, RecordedRequest, http_response, json_ok};
pub use vendor::TlsEchoServer;

pub const BINARY: &str = env!("CARGO_BIN_EXE_toolbus");
pub const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
pub const OPERATOR_KEY: &str = "the operator's key, long enough";
/// The deadline for anything that must happen. No test uses it to measure speed.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(90);
/// A lease that is short, yet long enough that a busy machine does not lose one by accident.
pub const SHORT_LEASE_SECONDS: u32 = 4;

/// A shell script that runs its arguments with at most 1,024 descriptors and 2 GiB of writable
/// memory. Thread stacks count towards that in full, and on a busy machine a flood of large
/// requests takes about a hundred threads of 8 MiB each.
pub const RESOURCE_LIMITED_LAUNCHER: &str =
    r#"ulimit -n 1024 && ulimit -d 2097152 && MIMALLOC_ARENA_RESERVE=32MiB exec "$@""#;
const PLAIN_LAUNCHER: &str = r#"exec "$@""#;

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap()
}

/// Polls until `holds` returns true, and panics after [`TEST_TIMEOUT`].
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < TEST_TIMEOUT, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

/// Asserts that the call has finished with success.
#[track_caller]
pub fn assert_success(response: &Response) {
    assert_eq!(response.error, None);
    assert_eq!(response.status, Status::Success);
}

/// Asserts that the call has an error, and returns its code.
#[track_caller]
pub fn code(response: &Response) -> Code {
    let Some(error) = &response.error else {
        panic!("expected an error: {response:?}");
    };
    error.code
}

/// Returns the response's error code, or its status if it has no error.
pub fn code_or_status(response: &Response) -> Result<Status, Code> {
    match &response.error {
        Some(error) => Err(error.code),
        None => Ok(response.status),
    }
}

/// Asserts that the call has no error, and returns its result.
#[track_caller]
pub fn result(response: &Response) -> Value {
    assert_eq!(response.error, None);
    response
        .result
        .as_ref()
        .map_or(Value::Null, |result| result.parse().unwrap())
}

/// Installs a Python with `pika`, at the same version on every machine, and returns its prefix.
pub async fn python_prefix() -> PathBuf {
    static PREFIX: tokio::sync::OnceCell<PathBuf> = tokio::sync::OnceCell::const_new();
    let install = async || {
        Cache::per_user()
            .ensure(&["python=3.12", "pika"], Progress::Silent)
            .await
            .unwrap()
    };
    PREFIX.get_or_init(install).await.clone()
}

/// Installs curl, Python and Node, and returns their prefix.
pub async fn client_tools_prefix() -> PathBuf {
    Cache::per_user()
        .ensure(
            &["python=3.12", "numpy", "nodejs=22", "curl"],
            Progress::Silent,
        )
        .await
        .unwrap()
}

pub struct Stack {
    pub coordinator: Node,
    pub workers: Vec<Node>,
    pub amqp: Amqp,
    /// Every lifecycle event since the start.
    pub events: QueueRecorder,
    /// An admin key of the tenant `acme`, which `http` and `bus` use.
    pub key: String,
    pub http: Http,
    pub bus: Arc<Bus>,
    pub operator: Http,
    pub topology: Topology,
    pub env: BTreeMap<String, String>,
    pub postgres_url: String,
    proxies: [FaultProxy; 3],
    pub services: Arc<Services>,
    pub dir: TempDir,
    pub effects: TempDir,
}

impl Stack {
    pub fn builder() -> StackBuilder {
        StackBuilder::default()
    }

    pub async fn start() -> Self {
        Self::builder().start().await
    }

    /// Starts another coordinator or worker, and waits until it is ready. `settings` override the
    /// stack's own.
    pub async fn add_node(&self, role: &str, settings: &[(&str, &str)]) -> Node {
        let node = self.spawn_node(role, settings);
        node.wait_until_ready().await;
        node
    }

    pub fn spawn_node(&self, role: &str, settings: &[(&str, &str)]) -> Node {
        self.spawn_node_with_launcher(PLAIN_LAUNCHER, role, settings)
    }

    /// Starts a process through `script`, which is run by `sh` and must end by running its
    /// arguments.
    pub fn spawn_node_with_launcher(
        &self,
        script: &str,
        role: &str,
        settings: &[(&str, &str)],
    ) -> Node {
        let mut env = self.env.clone();
        env.extend(
            settings
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_string())),
        );
        Node::start(role, &env, self.dir.path(), script)
    }

    pub async fn wait_until_ready(&self) {
        for node in std::iter::once(&self.coordinator).chain(&self.workers) {
            node.wait_until_ready().await;
        }
    }

    /// Returns the proxy through which every coordinator and worker reaches `service`. The test's
    /// own connections bypass it.
    pub fn fault_proxy(&self, service: Service) -> &FaultProxy {
        &self.proxies[service as usize]
    }

    pub async fn call(&self, tool_id: &str, parameters: Value) -> Response {
        self.send(Request::new(tool_id, parameters)).await
    }

    pub async fn send(&self, request: Request) -> Response {
        self.bus.invoke(request, TEST_TIMEOUT).await.unwrap()
    }

    /// Submits a call, and returns its invocation id once it is recorded.
    pub async fn submit(&self, request: Request) -> String {
        let response = self.http.submit(&request, Duration::ZERO).await.unwrap();
        assert_eq!(response.error, None);
        response.invocation_id.unwrap()
    }

    pub async fn wait_for_outcome(&self, id: &str) -> Response {
        let is_final = async || {
            self.http
                .execution(id)
                .await
                .is_ok_and(|found| found.response.status.is_final())
        };
        eventually(&format!("{id} ends"), is_final).await;
        self.http.execution(id).await.unwrap().response
    }

    pub async fn wait_until_waiting_for(&self, id: &str, reason: &str) {
        let waits = async || {
            self.http
                .execution(id)
                .await
                .unwrap()
                .history
                .waiting_for
                .is_some_and(|wait| wait.as_str() == reason)
        };
        eventually(&format!("{id} waits for {reason}"), waits).await;
    }

    pub async fn new_key(&self, fields: Value) -> String {
        let new =
            serde_json::from_value(merge(json!({"tenant_id": "acme", "role": "agent"}), fields))
                .unwrap();
        self.operator.create_key(&new).await.unwrap().key.unwrap()
    }

    pub fn http_as(&self, key: &str) -> Http {
        Http::new(&self.coordinator.url, key).unwrap()
    }

    /// Sends an HTTP request with `key`, and returns the status and the JSON body.
    pub async fn http_request(
        &self,
        key: &str,
        method: &str,
        path: &str,
        body: impl ToString,
    ) -> (u16, Value) {
        let request = http_client().request(
            method.parse().unwrap(),
            format!("{}{path}", self.coordinator.url),
        );
        let request = request
            .header("content-type", "application/json")
            .header("accept", "application/json, text/event-stream");
        let response = request
            .bearer_auth(key)
            .body(body.to_string())
            .send()
            .await
            .unwrap();
        // The event stream never ends, so its body is not read.
        let status = response.status().as_u16();
        let text = if path == "/v1/events" {
            String::new()
        } else {
            response.text().await.unwrap()
        };
        (status, serde_json::from_str(&text).unwrap_or(text.into()))
    }

    /// Sends an HTTP request as the tenant's admin, asserts that it succeeded, and returns the
    /// body.
    pub async fn admin_request(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, answer) = self.http_request(&self.key, method, path, body).await;
        assert!(status < 300, "{method} {path}: {answer}");
        answer
    }

    /// Calls a tool over the bus, with `secret` as the key or token and the fields of `more` added
    /// to the request.
    pub async fn call_as(&self, secret: &str, tool_id: &str, more: Value) -> Response {
        let request = merge(
            json!({"tool_id": tool_id, "capability_token": secret}),
            more,
        );
        self.send(Request::read(request.to_string().as_bytes()).unwrap())
            .await
    }

    pub async fn put_policy(&self, name: &str, rules: &str) {
        self.http
            .put_policy(name, format!("package toolbus\n{rules}"))
            .await
            .unwrap();
    }

    pub async fn execute_sql(&self, statements: &str) {
        sqlx::raw_sql(AssertSqlSafe(statements))
            .execute(&mut self.database().await)
            .await
            .unwrap();
    }

    /// Stores each sealed audit entry as a row of its own, so that a test can tamper with one.
    pub async fn split_audit_blocks(&self) {
        self.execute_sql(
            "CREATE TEMPORARY TABLE single AS SELECT tenant_id, seq, hash, entry FROM audit_entries;
            DELETE FROM audit;
            INSERT INTO audit TABLE single",
        )
        .await;
    }

    /// Kills the coordinator, and starts another at its address. Dropping the child stops that one.
    pub async fn kill_and_replace_coordinator(&self) -> tokio::process::Child {
        self.coordinator.kill().await;
        let address = self.coordinator.url.trim_start_matches("http://");
        let mut successor = self.new_command(&["coordinator", "--listen", address]);
        successor.stdout(Stdio::null()).stderr(Stdio::null());
        successor.spawn().unwrap()
    }

    /// The variables with which a client reaches this stack as `key`.
    pub fn client_variables<'a>(&'a self, key: &'a str) -> [(&'static str, &'a str); 4] {
        [
            ("TOOLBUS_URL", &self.coordinator.url),
            ("TOOLBUS_KEY", key),
            ("TOOLBUS_NAMESPACE", &self.topology.namespace),
            ("AMQP_URL", &self.env["AMQP_URL"]),
        ]
    }

    /// Approves a call, with a key of its own.
    pub async fn approve(&self, id: &str) {
        let approver = self.new_key(json!({"role": "approver"})).await;
        let path = format!("/v1/executions/{id}/approve");
        let (status, body) = self.http_request(&approver, "POST", &path, "").await;
        assert_eq!(status, 200, "{body}");
    }

    /// Returns a command of the binary, set up to act as the tenant's admin.
    pub fn new_command(&self, arguments: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(BINARY);
        command
            .args(arguments)
            .current_dir(self.dir.path())
            .envs(&self.env)
            .env("TOOLBUS_URL", &self.coordinator.url)
            .env("TOOLBUS_KEY", &self.key)
            .kill_on_drop(true);
        command
    }

    pub async fn command(&self, arguments: &[&str]) -> Output {
        self.new_command(arguments).output().await.unwrap()
    }

    /// Runs a command with `--json`, asserts that it succeeded, and returns its output.
    pub async fn command_json(&self, arguments: &[&str]) -> Value {
        let output = self.command(&[&["--json"], arguments].concat()).await;
        assert!(
            output.status.success(),
            "{arguments:?} ended with {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        serde_json::from_slice(&output.stdout).unwrap()
    }

    pub async fn database(&self) -> PgConnection {
        PgConnection::connect(&self.postgres_url).await.unwrap()
    }

    pub async fn count_executions(&self, condition: &str) -> i64 {
        let query = AssertSqlSafe(format!("SELECT count(*) FROM executions WHERE {condition}"));
        sqlx::query_scalar(query)
            .fetch_one(&mut self.database().await)
            .await
            .unwrap()
    }

    pub async fn redis(&self) -> redis::aio::MultiplexedConnection {
        redis_at(&self.services.urls().redis).await
    }

    /// Returns this stack's Redis keys that begin with `start`.
    pub async fn redis_keys(&self, start: &str) -> Vec<String> {
        let pattern = format!("{}:{start}*", self.topology.namespace);
        redis::cmd("KEYS")
            .arg(pattern)
            .query_async(&mut self.redis().await)
            .await
            .unwrap()
    }

    pub async fn rabbitmqctl(&self, arguments: &'static [&'static str]) {
        let services = Arc::clone(&self.services);
        blocking(move || services.rabbitmqctl(arguments).unwrap()).await;
    }
}

pub async fn redis_at(url: &str) -> redis::aio::MultiplexedConnection {
    let config = redis::AsyncConnectionConfig::new()
        .set_response_timeout(Some(TEST_TIMEOUT))
        .set_connection_timeout(Some(TEST_TIMEOUT));
    redis::Client::open(url)
        .unwrap()
        .get_multiplexed_async_connection_with_config(&config)
        .await
        .unwrap()
}

pub fn http_client() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(TEST_TIMEOUT)
        .build()
        .unwrap()
}
