//! Writes the usage graph to Neo4j. Every write sets whole values, so repeating one changes
//! nothing.

use std::collections::HashMap;
use std::time::Duration;

use neo4rs::{BoltType, ConfigBuilder, Graph, Query, query};
use toolbus_infra::BadSetting;
use toolbus_schemas::api::Relation;

use crate::discovery::sql::graph::mirror::ChangedEdge;
use crate::discovery::sql::graph::read::WHOLE_TENANT;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const SCHEMES: [&str; 4] = ["bolt", "bolt+s", "neo4j", "neo4j+s"];

#[derive(Debug, thiserror::Error)]
pub(crate) enum Neo4jError {
    #[error("Neo4j: {0}")]
    Driver(#[from] neo4rs::Error),
    #[error("Neo4j did not answer in time")]
    TimedOut,
}

/// The parsed `NEO4J_URL`. It has no `Debug`, since it holds a password.
#[derive(Clone)]
pub struct Neo4jConfig(neo4rs::Config);

impl Neo4jConfig {
    pub fn new(url: &str) -> Result<Self, BadSetting> {
        let read = || {
            let url = url::Url::parse(url)
                .ok()
                .filter(|url| SCHEMES.contains(&url.scheme()))?;
            let decode = |text: &str| {
                percent_encoding::percent_decode_str(text)
                    .decode_utf8_lossy()
                    .into_owned()
            };
            let config = ConfigBuilder::new()
                .uri(format!(
                    "{}://{}:{}",
                    url.scheme(),
                    url.host_str()?,
                    url.port().unwrap_or(7687)
                ))
                .user(decode(url.username()))
                .password(decode(url.password().unwrap_or_default()))
                .max_connections(1);
            match url.path().trim_matches('/') {
                "" => config.build().ok(),
                database => config.db(database).build().ok(),
            }
        };
        let problem = "must look like bolt://USER:PASSWORD@HOST:7687/DATABASE".to_owned();
        read().map(Self).ok_or(BadSetting {
            variable: "NEO4J_URL",
            problem,
        })
    }
}

pub(crate) struct Neo4j(Graph);

impl Neo4j {
    /// Creates the client, which connects when it is first used.
    pub fn new(address: &Neo4jConfig) -> Result<Self, Neo4jError> {
        Ok(Self(Graph::connect(address.0.clone())?))
    }

    /// Returns whether Neo4j holds the mirror with this number: it was started, and has not been
    /// emptied since.
    pub async fn has_mirror(&self, mirror: i64) -> Result<bool, Neo4jError> {
        let ask = async {
            let mut rows = self
                .0
                .execute(query("MATCH (m:ToolbusMirror) RETURN m.number AS number"))
                .await?;
            let mut holds = false;
            while let Some(row) = rows.next().await? {
                holds |= row.get("number").is_ok_and(|number: i64| number == mirror);
            }
            Ok(holds)
        };
        tokio::time::timeout(QUERY_TIMEOUT, ask)
            .await
            .map_err(|_| Neo4jError::TimedOut)?
    }

    /// Records the mirror's number in Neo4j, and creates the indexes.
    pub async fn start_mirror(&self, mirror: i64) -> Result<(), Neo4jError> {
        self.run(query("MERGE (m:ToolbusMirror) SET m.number = $number").param("number", mirror))
            .await?;
        for (label, key) in [("Tool", "tool_id"), ("Agent", "agent_did")] {
            let index = format!(
                "CREATE INDEX toolbus_{key} IF NOT EXISTS FOR (n:{label}) ON (n.tenant_id, n.{key})"
            );
            // The graph is still correct without the index.
            if let Err(error) = self.run(query(&index)).await {
                tracing::warn!(%error, "cannot index the {label} nodes, so writing them will be slow");
            }
        }
        Ok(())
    }

    pub async fn write(&self, changes: &[ChangedEdge]) -> Result<(), Neo4jError> {
        let mut groups: HashMap<String, Vec<HashMap<&str, BoltType>>> = HashMap::new();
        for ChangedEdge {
            tenant_id, edge, ..
        } in changes
        {
            let row = [
                ("tenant_id", tenant_id.as_str().into()),
                ("source", edge.source.as_str().into()),
                ("target", edge.target.as_str().into()),
                ("calls", edge.calls.into()),
                ("failures", edge.failures.into()),
                ("duration_ms", edge.duration_ms.into()),
                ("weight", edge.weight.into()),
            ];
            groups
                .entry(edge_statement(
                    edge.kind,
                    edge.source == WHOLE_TENANT,
                    edge.weight > 0.0,
                ))
                .or_default()
                .push(row.into());
        }
        for (statement, rows) in groups {
            self.run(query(&statement).param("rows", rows)).await?;
        }
        Ok(())
    }

    async fn run(&self, query: Query) -> Result<(), Neo4jError> {
        tokio::time::timeout(QUERY_TIMEOUT, self.0.run(query))
            .await
            .map_err(|_| Neo4jError::TimedOut)??;
        Ok(())
    }
}

/// Builds the Cypher that writes or deletes a group of edges. The whole tenant's use of a tool
/// (`is_total`) is kept on the tool's node and not on an edge.
fn edge_statement(kind: Relation, is_total: bool, exists: bool) -> String {
    const TARGET: &str = "(b:Tool {tenant_id: r.tenant_id, tool_id: r.target})";
    const SET: &str = "SET e.calls = r.calls, e.failures = r.failures, e.duration_ms = r.duration_ms, e.weight = r.weight";
    let source = match kind {
        Relation::Uses => "(a:Agent {tenant_id: r.tenant_id, agent_did: r.source})",
        _ => "(a:Tool {tenant_id: r.tenant_id, tool_id: r.source})",
    };
    let label = kind.as_str().to_uppercase();
    match (is_total, exists) {
        (true, _) => format!(
            "UNWIND $rows AS r MERGE {} {SET}",
            TARGET.replace("b:", "e:")
        ),
        (false, true) => format!(
            "UNWIND $rows AS r MERGE {source} MERGE {TARGET} MERGE (a)-[e:{label}]->(b) {SET}"
        ),
        (false, false) => {
            format!("UNWIND $rows AS r MATCH {source}-[e:{label}]->{TARGET} DELETE e")
        }
    }
}
