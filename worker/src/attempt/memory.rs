//! What is kept for the session of a call's owner: the memory that tools use, and which process a
//! stateful function has.

use std::time::Duration;

use tokio::time::timeout;
use toolbus_infra::postgres::StoreError;
use toolbus_infra::postgres::session_memory::{self, Address, Entry, Guarded, MAX_KEYS, Refusal};
use toolbus_schemas::api::StorageKind;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{CallError, Code};

use super::AttemptInput;
use crate::Worker;

const MAX_KEY_BYTES: usize = 512;
const MAX_VALUE_BYTES: usize = 256 << 10;
const DEFAULT_LIFETIME_SECONDS: f64 = 7.0 * 86_400.0;
const MAX_LIFETIME_SECONDS: f64 = 366.0 * 86_400.0;
/// A tool waits this long for PostgreSQL to come back.
const STORE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct SessionMemory<'a> {
    worker: &'a Worker,
    input: &'a AttemptInput<'a>,
    /// Keeps what tools store apart from what the worker does.
    namespace: &'static str,
}

impl<'a> SessionMemory<'a> {
    pub(crate) fn of_tools(worker: &'a Worker, input: &'a AttemptInput<'a>) -> Self {
        Self {
            worker,
            input,
            namespace: "tools",
        }
    }

    /// Holds the id of each stateful function's process, under the function's name.
    pub(crate) fn of_processes(worker: &'a Worker, input: &'a AttemptInput<'a>) -> Self {
        Self {
            namespace: "processes",
            ..Self::of_tools(worker, input)
        }
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Option<Entry>, CallError> {
        let address = self.address(key)?;
        let store = &self.worker.infra.store;
        self.run(|| session_memory::get(store, self.input.execution, &address))
            .await
    }

    pub(crate) async fn set(
        &self,
        key: &str,
        entry: &Entry,
        expires_in_seconds: Option<f64>,
    ) -> Result<(), CallError> {
        let address = self.address(key)?;
        let lifetime = expires_in_seconds.unwrap_or(DEFAULT_LIFETIME_SECONDS);
        if !(lifetime > 0.0 && lifetime <= MAX_LIFETIME_SECONDS) {
            let problem = format!("must be above 0 and at most {MAX_LIFETIME_SECONDS}");
            return Err(CallError::for_field(
                Code::MALFORMED,
                "expires_in_seconds",
                problem,
            ));
        }
        if entry.value.as_str().len() > MAX_VALUE_BYTES {
            let message = format!("a value may be {} KiB of JSON", MAX_VALUE_BYTES >> 10);
            return Err(CallError::new(Code::TOO_LARGE, message));
        }
        let store = &self.worker.infra.store;
        let execution = self.input.execution;
        self.run(|| session_memory::set(store, execution, &address, entry, lifetime))
            .await
    }

    pub(crate) async fn delete(&self, key: &str) -> Result<(), CallError> {
        let address = self.address(key)?;
        let store = &self.worker.infra.store;
        self.run(|| session_memory::delete(store, self.input.execution, &address))
            .await
    }

    /// Fails if the tenant may not store `bytes` more.
    pub(crate) async fn check_quota(&self, bytes: usize) -> Result<(), CallError> {
        let quotas = &self.worker.infra.quotas;
        let tenant_id = &self.input.execution.tenant_id;
        self.through_outage(|| quotas.check(tenant_id, StorageKind::Checkpoints, bytes))
            .await?
    }

    fn address(&self, key: &str) -> Result<Address, CallError> {
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            let message = format!("a key must have 1 to {MAX_KEY_BYTES} bytes");
            return Err(CallError::new(Code::MALFORMED, message));
        }
        let no_owner = || CallError::new(Code::NOT_ALLOWED, "the call has no owner");
        let owner = self.input.call.owner.as_ref().ok_or_else(no_owner)?;
        let session = (self.namespace, owner, &self.input.execution.session_id);
        let vault = &self.worker.infra.vault;
        let scope = vault.hash("memory", &[&to_bytes(&session)]);
        let key = vault.hash("memory key", &[&scope, key.as_bytes()]);
        Ok(Address { scope, key })
    }

    async fn run<T, F: Future<Output = Guarded<T>>>(
        &self,
        statement: impl FnMut() -> F,
    ) -> Result<T, CallError> {
        let refused = |refusal| match refusal {
            Refusal::LeaseLost => {
                CallError::new(Code::NOT_ALLOWED, "this attempt no longer holds the call")
            }
            Refusal::TooManyKeys => {
                let message = format!("a session's memory may have {MAX_KEYS} keys");
                CallError::new(Code::TOO_LARGE, message)
            }
        };
        self.through_outage(statement).await?.map_err(refused)
    }

    async fn through_outage<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        statement: impl FnMut() -> F,
    ) -> Result<T, CallError> {
        let store = &self.worker.infra.store;
        let done = timeout(STORE_TIMEOUT, store.retry_until_available(statement)).await;
        let done = done.ok().and_then(Result::ok);
        done.ok_or_else(|| CallError::unavailable("PostgreSQL"))
    }
}
