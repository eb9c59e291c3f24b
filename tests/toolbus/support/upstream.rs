//! A mock HTTP API on loopback. It responds as its test says, and records the requests that it
//! gets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{ConnectInfo, DefaultBodyLimit};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Stack, StackBuilder, merge};

#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub peer: SocketAddr,
    pub at: Instant,
}

impl RecordedRequest {
    /// Returns a header's value, or an empty string if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    }

    /// Parses the body, or returns null if it is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn query(&self) -> Value {
        parse_form(self.uri.query().unwrap_or_default().as_bytes())
    }

    pub fn form(&self) -> Value {
        parse_form(&self.body)
    }
}

fn parse_form(form: &[u8]) -> Value {
    url::form_urlencoded::parse(form)
        .map(|(name, value)| (name, value.into_owned()))
        .collect()
}

pub fn http_response(status: u16, headers: &[(&str, &str)], body: impl IntoResponse) -> Response {
    let mut response = (StatusCode::from_u16(status).unwrap(), body).into_response();
    for (name, value) in headers {
        response.headers_mut().insert(
            name.parse::<axum::http::HeaderName>().unwrap(),
            value.parse().unwrap(),
        );
    }
    response
}

pub fn json_ok(body: Value) -> Response {
    http_response(200, &[], axum::Json(body))
}

type Handler = Box<dyn FnMut(&RecordedRequest) -> Response + Send>;

pub struct MockUpstream {
    pub host: String,
    pub url: String,
    seen: Arc<Mutex<Vec<RecordedRequest>>>,
    handler: Arc<Mutex<Handler>>,
    is_held: watch::Sender<bool>,
}

impl MockUpstream {
    pub async fn start(handler: impl FnMut(&RecordedRequest) -> Response + Send + 'static) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let is_held = watch::Sender::new(false);
        let handler = Arc::new(Mutex::new(Box::new(handler) as Handler));
        let upstream = Self {
            url: format!("http://{host}"),
            host,
            seen: Arc::default(),
            handler,
            is_held,
        };
        let all = Arc::clone(&upstream.seen);
        let handler = Arc::clone(&upstream.handler);
        let mut is_held = upstream.is_held.subscribe();
        let serve = move |ConnectInfo(peer), method, uri, headers, body| async move {
            let seen = RecordedRequest {
                method,
                uri,
                headers,
                body,
                peer,
                at: Instant::now(),
            };
            all.lock().push(seen.clone());
            drop(is_held.wait_for(|is_held| !is_held).await);
            handler.lock()(&seen)
        };
        let routes = axum::Router::new()
            .fallback(serve)
            .layer(DefaultBodyLimit::disable());
        tokio::spawn(
            axum::serve(
                listener,
                routes.into_make_service_with_connect_info::<SocketAddr>(),
            )
            .into_future(),
        );
        upstream
    }

    /// Returns a builder for a stack that may reach this server.
    pub fn stack_builder(&self) -> StackBuilder {
        Stack::builder().set("TOOLBUS_ALLOW_PRIVATE", &self.host)
    }

    pub fn answer_with(&self, handler: impl FnMut(&RecordedRequest) -> Response + Send + 'static) {
        *self.handler.lock() = Box::new(handler);
    }

    /// While `is_held` is true, requests are recorded but their responses are held back.
    pub fn hold_responses(&self, is_held: bool) {
        self.is_held.send_replace(is_held);
    }

    pub fn request_count(&self) -> usize {
        self.seen.lock().len()
    }

    /// Removes and returns the requests recorded so far.
    pub fn take_requests(&self) -> Vec<RecordedRequest> {
        std::mem::take(&mut *self.seen.lock())
    }

    #[track_caller]
    pub fn take_only_request(&self) -> RecordedRequest {
        let [seen] = self.take_requests().try_into().unwrap();
        seen
    }
}

impl Stack {
    /// Registers an `http` tool. It is unrepeatable, unless `run` or `more` says otherwise.
    pub async fn add_http_tool(&self, tool_id: &str, url: &str, run: Value, more: Value) {
        let run = merge(json!({"kind": "http", "url": url}), run);
        let usual = json!({
            "tool_id": tool_id,
            "description": "For a test.",
            "limits": {"timeout_seconds": 300},
            "run": run,
        });
        self.register(merge(usual, more)).await;
    }

    /// Stores a credential called `api` for `host`.
    pub async fn put_api_credential(&self, host: &str, fields: Value) {
        self.admin_request(
            "PUT",
            "/v1/credentials/api",
            merge(json!({"kind": "bearer", "hosts": [host]}), fields),
        )
        .await;
    }
}
