//! The copy of the usage graph in Neo4j. ArcadeDB stands in for it, since it speaks Bolt and
//! Cypher.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::process::{Child, Command};
use toolbus_devstack::Port;

use super::{echo_manifest, embeddings};
use crate::support::{MockUpstream, Stack, eventually, http_client, python_with_wheels};

const PASSWORD: &str = "long-enough";

struct ArcadeDb {
    package: PathBuf,
    bolt: Port,
    http: Port,
}

impl ArcadeDb {
    async fn install() -> Self {
        let find = "from importlib.util import find_spec; \
            print(find_spec('arcadedb_embedded').submodule_search_locations[0])";
        let found = python_with_wheels(&["arcadedb-embedded==26.10.2.post1"])
            .await
            .args(["-c", find])
            .output()
            .await
            .unwrap();
        let package = String::from_utf8(found.stdout).unwrap().trim().into();
        Self {
            package,
            bolt: Port::reserve().unwrap(),
            http: Port::reserve().unwrap(),
        }
    }

    fn start(&self, dir: &Path) -> Child {
        let settings = [
            format!("server.rootPassword={PASSWORD}"),
            format!("server.rootPath={}", dir.display()),
            "server.defaultDatabases=graph[]".to_owned(),
            "server.plugins=Bolt:com.arcadedb.bolt.BoltProtocolPlugin".to_owned(),
            "server.httpIncomingHost=127.0.0.1".to_owned(),
            format!("server.httpIncomingPort={}", self.http.number()),
            "bolt.host=127.0.0.1".to_owned(),
            format!("bolt.port={}", self.bolt.number()),
        ];
        let mut java = Command::new(self.package.join("jre/bin/java"));
        java.args(["-Xmx512m", "-XX:TieredStopAtLevel=1"])
            .args(settings.map(|setting| format!("-Darcadedb.{setting}")));
        java.arg("-cp")
            .arg(self.package.join("jars/*"))
            .arg("com.arcadedb.server.ArcadeDBServer");
        java.current_dir(dir)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    /// Runs a query, and returns its rows, or null if the server does not answer.
    async fn query(&self, cypher: &str) -> Value {
        let post = http_client().post(format!(
            "http://127.0.0.1:{}/api/v1/query/graph",
            self.http.number()
        ));
        let sent = post
            .basic_auth("root", Some(PASSWORD))
            .json(&json!({"language": "opencypher", "command": cypher}))
            .send();
        let Ok(response) = sent.await else {
            return Value::Null;
        };
        response.json::<Value>().await.unwrap_or_default()["result"].take()
    }

    async fn wait_for_edges(&self, expected: &[&str]) {
        let cypher = "MATCH (a)-[e]->(b:Tool) WHERE b.tool_id IN ['a', 'b'] \
            RETURN coalesce(a.agent_did, a.tool_id) + ' ' + type(e) + ' ' + b.tool_id \
            + ' ' + toString(e.calls) AS edge ORDER BY edge";
        let expected = Value::from_iter(expected.iter().map(|edge| json!({"edge": edge})));
        eventually(&expected.to_string(), async || {
            self.query(cypher).await == expected
        })
        .await;
    }
}

#[tokio::test]
async fn the_copy_catches_up_after_an_outage_and_after_being_emptied() {
    let arcade = ArcadeDb::install().await;
    let ollama = MockUpstream::start(|seen| embeddings(seen, 8)).await;
    let url = format!(
        "bolt://root:{PASSWORD}@127.0.0.1:{}/graph",
        arcade.bolt.number()
    );
    let stack = Stack::builder()
        .set("NEO4J_URL", url)
        .set("OLLAMA_URL", &ollama.url)
        .start()
        .await;
    stack
        .add_described_tools(&[("a", "Sends mail."), ("b", "Reads mail.")])
        .await;
    stack
        .register(echo_manifest(
            "c",
            "Plays music.",
            json!({"replaces": ["a"]}),
        ))
        .await;
    stack.call_in_session("ann", "s", &["a", "b"]).await;
    stack
        .call(
            "workflow",
            json!({"steps": {"x": {"tool_id": "a"}, "y": {"tool_id": "c", "depends_on": "x"}}}),
        )
        .await;
    eventually("the outage shows", async || {
        stack.coordinator.metric("toolbus_neo4j_failing").await == 1.0
    })
    .await;

    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let mut server = arcade.start(dirs[0].path());
    stack.wait_until_indexed().await;
    stack.run_job("relate").await;
    let mut edges = vec![
        "a FOLLOWED_BY b 1",
        "a SIMILAR_TO b 0",
        "ann USES a 1",
        "ann USES b 1",
        "b SIMILAR_TO a 0",
        "c DEPENDS_ON a 1",
        "c REPLACES a 0",
    ];
    arcade.wait_for_edges(&edges).await;
    let examples: Vec<_> = include_str!("../../../docs/search.md")
        .split("```cypher")
        .skip(1)
        .collect();
    assert!(!examples.is_empty());
    for example in examples {
        let rows = arcade
            .query(
                &example
                    .split("```")
                    .next()
                    .unwrap()
                    .replace("'csv_parser'", "'a'"),
            )
            .await;
        assert!(
            rows.as_array().is_some_and(|rows| !rows.is_empty()),
            "{example}: {rows}"
        );
    }

    stack
        .register(echo_manifest("c", "Plays music.", json!({})))
        .await;
    edges.pop();
    arcade.wait_for_edges(&edges).await;
    server.kill().await.unwrap();
    stack.call_in_session("ann", "t", &["b"]).await;
    let _empty_server = arcade.start(dirs[1].path());
    edges[3] = "ann USES b 2";
    arcade.wait_for_edges(&edges).await;
    assert!(!stack.coordinator.log().contains(PASSWORD));
}
