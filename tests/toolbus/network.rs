//! A tool's network access, against a mock on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use toolbus_client::Code;

use crate::support::{Stack, client_tools_prefix, code, result};

/// A server that answers each request with its path and its `Host`.
struct PathEchoServer {
    port: u16,
    connections: Arc<AtomicUsize>,
}

impl PathEchoServer {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connections = Arc::new(AtomicUsize::new(0));
        let mock = Self {
            port: listener.local_addr().unwrap().port(),
            connections: Arc::clone(&connections),
        };
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::Relaxed);
                let head: Vec<_> = BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let host = head
                    .iter()
                    .filter_map(|line| line.to_lowercase().strip_prefix("host: ").map(String::from))
                    .reduce(|a, b| a + &b);
                let body = format!(
                    "{} {}",
                    head.first()
                        .and_then(|line| line.split(' ').nth(1))
                        .unwrap_or_default(),
                    host.unwrap_or_default()
                );
                let _ = write!(
                    stream,
                    "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                );
            }
        });
        mock
    }
}

async fn add_fetching_tool(stack: &Stack, command: &[&str], network: Value) {
    let run = json!({"kind": "process", "command": command, "output": "text"});
    stack
        .register(json!({
            "tool_id": "t",
            "description": "Fetches.",
            "permissions": {"network": network},
            "run": run,
        }))
        .await;
}

#[tokio::test]
async fn curl_python_and_node_reach_a_listed_host_unchanged() {
    let mock = PathEchoServer::start();
    let builder = Stack::builder().set("TOOLBUS_ALLOW_PRIVATE", format!("127.0.0.1:{}", mock.port));
    let stack = builder
        .set(
            "TOOLBUS_RUNTIME_DIRS",
            client_tools_prefix().await.display(),
        )
        .start()
        .await;
    let url = format!("http://localhost:{}/a?b", mock.port);
    for command in [
        &["curl", "-sSf", "-H", "Host: another.example"][..],
        &["curl", "-sSf", "--proxytunnel"],
        &["curl", "-sSf", "--noproxy", "*"],
        &[
            "python3",
            "-c",
            "import sys, urllib.request as web; \
             print(web.urlopen(sys.argv[1]).read().decode(), end='')",
        ],
        &[
            "node",
            "-e",
            "fetch(process.argv[1]).then(answer => answer.text()).then(text => \
             process.stdout.write(text))",
        ],
    ] {
        add_fetching_tool(
            &stack,
            &[command, &[&url]].concat(),
            json!([{"host": "localhost", "port": mock.port}]),
        )
        .await;
        assert_eq!(
            result(&stack.call("t", json!({})).await),
            format!("/a?b localhost:{}", mock.port),
            "{command:?}"
        );
    }
    let resolve = [
        "python3",
        "-c",
        "import socket; print(socket.gethostbyname('api.invalid'))",
    ];
    add_fetching_tool(&stack, &resolve, json!([{"host": "api.invalid"}])).await;
    assert_eq!(result(&stack.call("t", json!({})).await), "127.77.1.1\n");
}

#[tokio::test]
async fn an_unlisted_host_or_a_private_address_is_refused_with_its_reason() {
    let allowed = PathEchoServer::start();
    let other = PathEchoServer::start();
    let builder = Stack::builder().set(
        "TOOLBUS_ALLOW_PRIVATE",
        format!("127.0.0.1:{}", allowed.port),
    );
    let stack = builder
        .set(
            "TOOLBUS_RUNTIME_DIRS",
            client_tools_prefix().await.display(),
        )
        .start()
        .await;
    for (rule, host, port, reason) in [
        (
            json!({"host": "localhost", "port": other.port}),
            "localhost",
            allowed.port,
            "is not in the tool's `permissions.network`",
        ),
        (
            json!({"host": "localhost"}),
            "127.0.0.1",
            allowed.port,
            "which allows only localhost",
        ),
        (
            json!({"host": "localhost"}),
            "localhost",
            other.port,
            "TOOLBUS_ALLOW_PRIVATE",
        ),
        (
            json!({"host": "*"}),
            "127.0.0.1",
            other.port,
            "has no public address",
        ),
    ] {
        for scheme in ["http", "https"] {
            add_fetching_tool(
                &stack,
                &["curl", "-sSf", &format!("{scheme}://{host}:{port}/")],
                json!([rule]),
            )
            .await;
            let response = stack.call("t", json!({})).await;
            assert_eq!(code(&response), Code::NETWORK_DENIED);
            assert_eq!(
                response.execution_metadata.network_denied,
                vec![format!("{host}:{port}")]
            );
            assert!(
                response.error.as_ref().unwrap().message.contains(reason),
                "{response:?}"
            );
        }
    }
    assert_eq!(
        [allowed, other].map(|mock| mock.connections.load(Ordering::Relaxed)),
        [0, 0]
    );
}
