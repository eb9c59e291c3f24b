//! Routes that search, export and verify an audit trail. The operator reads the one that belongs to
//! no tenant.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use serde_json::Value;
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::Page;
use toolbus_schemas::api::endpoints::{
    self, AuditExportQuery, AuditSearchQuery, AuditVerifyQuery, JsonLines,
};
use toolbus_schemas::audit::{SealedEntry, Verification, format_time};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{CallError, Code};

use super::sql::{self, AuditFilter, AuditRow};
use crate::access::Principal;
use crate::ingress::http::authorize::audit_chain;
use crate::ingress::http::extract::Query;
use crate::ingress::http::handler::{HandledBy, RawReply, RouteHandler};
use crate::ingress::http::{ApiResult, App, acquire_permit, page, page_size};

/// One page scans at most this many entries, so it may be short or empty and still have a cursor.
const MAX_ENTRIES_SCANNED: i64 = 20_000;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::SearchAudit::handled_by(search),
        endpoints::ExportAudit::handled_by(export),
        endpoints::VerifyAudit::handled_by(verify),
    ]
}

async fn search(
    State(app): State<App>,
    reader: Principal,
    Query(query): Query<AuditSearchQuery>,
) -> ApiResult<Json<Page<SealedEntry>>> {
    let auditor = &app.coordinator.auditor;
    let size = page_size(query.limit);
    let _permit = acquire_permit(&app.listings).await?;
    let fields = [
        ("action", query.action),
        ("outcome", query.outcome),
        ("code", query.code),
        ("actor", query.actor),
        ("agent_did", query.agent_did),
        ("user_id", query.user_id),
        ("project_id", query.project_id),
        ("subject", query.subject),
        ("invocation_id", query.invocation_id),
    ];
    let fields = fields
        .into_iter()
        .filter_map(|(name, value)| Some((name, auditor.pseudonym(value?))))
        .collect();
    let search = AuditFilter {
        fields,
        text: query.text,
        since: query.since.map(format_time),
        until: query.until.map(format_time),
    };
    let end = (auditor.head(audit_chain(&reader)).await?.seq + 1)
        .min(query.cursor.unwrap_or(i64::MAX))
        .max(1);
    let first = auditor.floor(audit_chain(&reader)).await? + 1;
    let start = (end - MAX_ENTRIES_SCANNED).max(first);
    let rows = sql::search(
        &app.coordinator.infra.store,
        audit_chain(&reader),
        start..end,
        &search,
        size + 1,
    )
    .await?;
    let Page { items, next_cursor } = page(rows.into_iter().map(sealed).collect(), size, |last| {
        last.seq.to_string()
    });
    Ok(Json(Page {
        items,
        next_cursor: next_cursor.or((start > first).then(|| start.to_string())),
    }))
}

/// Streams the trail as JSON Lines, oldest first. A failure midway breaks the connection.
async fn export(
    State(app): State<App>,
    reader: Principal,
    Query(AuditExportQuery { after }): Query<AuditExportQuery>,
) -> ApiResult<RawReply<JsonLines<SealedEntry>>> {
    let head = app.coordinator.auditor.head(audit_chain(&reader)).await?;
    let parts = futures::stream::try_unfold((app, head, after), |(app, head, after)| async move {
        let rows = sql::range(
            &app.coordinator.infra.store,
            &head.tenant_id,
            after,
            head.seq,
        )
        .await?;
        let Some(last) = rows.last().map(|row| row.seq) else {
            return Ok::<_, StoreError>(None);
        };
        let lines: Vec<u8> = rows
            .into_iter()
            .flat_map(|row| to_bytes(&sealed(row)).into_iter().chain([b'\n']))
            .collect();
        Ok(Some((lines, (app, head, last))))
    });
    let headers = [(CONTENT_TYPE, "application/jsonl")];
    Ok(RawReply::new((headers, Body::from_stream(parts))))
}

async fn verify(
    State(app): State<App>,
    reader: Principal,
    Query(query): Query<AuditVerifyQuery>,
) -> ApiResult<Json<Verification>> {
    let read = |head: String| {
        let parts = head.split_once(':').and_then(|(seq, hash)| {
            Some((
                seq.parse().ok().filter(|seq| *seq > 0)?,
                hex::decode(hash).ok()?,
            ))
        });
        parts.ok_or_else(|| {
            CallError::for_field(
                Code::MALFORMED,
                "head",
                "must be SEQ:HASH, as an earlier verification gave it",
            )
        })
    };
    let earlier = query.head.map(read).transpose()?;
    let _permit = acquire_permit(&app.verifications).await?;
    Ok(Json(
        app.coordinator
            .auditor
            .verify(audit_chain(&reader), earlier)
            .await?,
    ))
}

fn sealed(
    AuditRow {
        seq, hash, entry, ..
    }: AuditRow,
) -> SealedEntry {
    SealedEntry {
        seq,
        hash: hex::encode(hash),
        entry: if let Value::Object(fields) = entry {
            fields
        } else {
            Default::default()
        },
    }
}
