//! The usage graph: who uses which tool, and how tools relate.

pub mod count;
pub(crate) mod maintenance;
pub mod mirror;
pub mod read;

use toolbus_schemas::api::{Edge, Relation};

#[derive(Debug, sqlx_macros::FromRow)]
struct EdgeRow {
    kind: Relation,
    source: String,
    target: String,
    calls: i64,
    failures: i64,
    duration_ms: i64,
    weight: f64,
}

impl From<EdgeRow> for Edge {
    fn from(
        EdgeRow {
            kind,
            source,
            target,
            calls,
            failures,
            duration_ms,
            weight,
        }: EdgeRow,
    ) -> Self {
        Self {
            kind,
            source,
            target,
            calls,
            failures,
            duration_ms,
            weight,
        }
    }
}
