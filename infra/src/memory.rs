//! What each kind of work reserves of the memory budget. A tenant has a separate account for each
//! purpose, so that its slow HTTP requests cannot starve its bus messages, or the replies and
//! workflows that those requests wait for.

use std::time::Duration;

use toolbus_budget::{Budget, FairPool, Reservation};
use toolbus_schemas::limits::MIB;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, TenantId};

/// Anything larger is handled off the threads and batches that small requests share.
pub const SMALL_BYTES: usize = 64 << 10;
/// How long a request may wait in line for its tenant's share.
const WAIT_TIMEOUT: Duration = Duration::from_secs(20);
pub const RETRY_AFTER_MS: u64 = 1000;
const BYTES_PER_REQUEST: usize = 8 << 10;
/// A request is copied as it is read, hashed, repaired, sealed and written.
const COPIES_PER_REQUEST: usize = 8;

pub fn messages_account(tenant_id: &TenantId) -> String {
    format!("{tenant_id} messages")
}

pub fn definitions_account(tenant_id: &TenantId) -> String {
    format!("{tenant_id} definitions")
}

pub fn replies_account(tenant_id: &TenantId) -> String {
    format!("{tenant_id} replies")
}

pub fn workflows_account(tenant_id: &TenantId) -> String {
    format!("{tenant_id} workflows")
}

/// The memory that a request needs from its first byte until it is recorded. It covers the parsed
/// form only if that is small.
pub fn for_request(bytes: usize) -> usize {
    BYTES_PER_REQUEST
        + COPIES_PER_REQUEST * bytes
        + JsonSize::upper_bound_for(bytes)
            .weight()
            .min(toolbus_budget::SMALL_WEIGHT)
}

/// The memory needed to read `bytes` from PostgreSQL and write them out.
pub fn for_reply(bytes: usize) -> usize {
    4 * bytes
}

/// Waits in line, unless the account already waits for more than `max_waiting`.
pub async fn reserve(
    pool: &FairPool,
    account: &str,
    bytes: usize,
    max_waiting: usize,
) -> Result<Reservation, CallError> {
    pool.reserve_within(account, bytes, max_waiting, WAIT_TIMEOUT)
        .await
        .ok_or_else(|| over_share(pool))
}

/// Waits in line for the memory to read `bytes` stored bytes into a reply.
pub async fn reserve_reply(
    budget: &Budget,
    tenant_id: &TenantId,
    bytes: usize,
) -> Result<Reservation, CallError> {
    reserve(
        &budget.requests,
        &replies_account(tenant_id),
        for_reply(bytes),
        usize::MAX,
    )
    .await
}

fn over_share(pool: &FairPool) -> CallError {
    metrics::counter!("toolbus_limits_reached_total", "limit" => "memory_share").increment(1);
    let message = format!(
        "the tenant has its share of the {} MiB that this coordinator keeps for requests and \
         replies: send the same request again shortly",
        pool.total() / MIB
    );
    CallError::new(Code::TOO_MANY_CALLS, message)
        .with_detail("limit", "memory_share")
        .with_detail("retry_after_ms", RETRY_AFTER_MS)
}
