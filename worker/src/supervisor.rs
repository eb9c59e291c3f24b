//! Supervises what a worker keeps from call to call: connections to MCP servers, and the processes
//! of resident functions. Each is started on demand, restarted with backoff, and stopped when it is
//! idle or its place is needed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use toolbus_core::resource_limits::{GrantedMount, ResolvedLimits};
use toolbus_infra::crypto::vault::Hash;
use toolbus_schemas::network::HostRule;
use toolbus_schemas::{CallError, TenantId};
use uuid::Uuid;

/// How long a call holds its slot while its process is starting or busy. After that it waits in the
/// database.
pub(crate) const SLOT_HOLD_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(500);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How long the error of a slow start is kept, so that the calls which wait in the database also
/// learn of it.
const SLOW_FAILURE_RETENTION: Duration = Duration::from_secs(5);
/// A process or connection that lasted this long resets the count of consecutive failures.
const STABLE_AFTER: Duration = Duration::from_secs(60);
const MAX_REMOTE_CONNECTIONS: usize = 1024;
/// A stateful session may stay idle this many times longer, because losing its state costs more
/// than a restart.
const SESSION_IDLE_MULTIPLIER: u32 = 6;

/// A process or a connection that serves many calls. Dropping it ends it.
pub(crate) trait Supervised: Send + Sync + 'static {
    /// The name of the gauge that counts the live ones.
    const GAUGE: &str;

    /// Returns how it stopped taking calls, if it has.
    fn closure(&self) -> Option<Closure>;

    /// Whether it is about to get the call that it was started for.
    fn is_unused_and_new(&self) -> bool;
}

#[derive(Clone, Copy)]
pub(crate) struct Closure {
    pub at: Instant,
    /// False if it was retired on purpose, in which case its successor starts at once.
    pub has_failed: bool,
}

/// Calls share a process or a connection only if all of these fields are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct SharingKey {
    pub tenant_id: TenantId,
    /// Identifies the version of the server or the function.
    pub version: Uuid,
    pub is_remote: bool,
    /// A hash that identifies the credentials.
    pub credentials: Option<Hash>,
    pub mounts: Vec<GrantedMount>,
    pub network: Vec<HostRule>,
    pub limits: [u32; 4],
    /// For a stateful server or function: the session id, the agent and the user.
    pub session: Option<[Option<String>; 3]>,
    /// Keeps a caller that merely names a user out of that user's verified session.
    pub is_verified_session: bool,
    /// For a function that calls tools or keeps anything for its caller: the hash of the owner.
    pub owner: Option<String>,
    /// Tells apart several processes that serve the same calls.
    pub instance: u16,
}

impl SharingKey {
    /// Returns the key of a local process that has no credentials and no session.
    pub(crate) fn new(tenant_id: &TenantId, version: Uuid, limits: &ResolvedLimits) -> Self {
        Self {
            tenant_id: tenant_id.clone(),
            version,
            is_remote: false,
            credentials: None,
            mounts: limits.mounts.clone(),
            network: limits.network.clone(),
            limits: [
                limits.memory_mb,
                limits.cpu_millicores,
                limits.processes,
                limits.scratch_mb,
            ],
            session: None,
            is_verified_session: false,
            owner: None,
            instance: 0,
        }
    }
}

/// What was started, or the error from starting it and the time at which it may be tried again.
type StartResult<T> = Result<Arc<T>, (CallError, Instant)>;

struct Entry<T> {
    start_result: watch::Receiver<Option<StartResult<T>>>,
    started_at: Instant,
    last_used: Instant,
    consecutive_failures: u32,
}

pub(crate) struct Supervisor<T> {
    entries: Mutex<HashMap<SharingKey, Entry<T>>>,
    max_processes: usize,
    idle_timeout: Duration,
}

impl<T: Supervised> Supervisor<T> {
    pub(crate) fn new(max_processes: u16, idle_timeout: Duration) -> Self {
        Self {
            entries: Mutex::default(),
            max_processes: max_processes.into(),
            idle_timeout,
        }
    }

    /// Returns what serves `key`, and starts it if necessary. The outer error says how long
    /// to wait before asking again.
    pub(crate) async fn get<F>(
        &self,
        key: &SharingKey,
        start: impl Fn() -> F,
    ) -> Result<Result<Arc<T>, CallError>, Duration>
    where
        F: Future<Output = Result<Arc<T>, CallError>> + Send + 'static,
    {
        let mut start_result = match self.find_or_start(key, &start) {
            Err(wait) if wait <= RETRY_DELAY => {
                tokio::time::sleep(wait).await;
                self.find_or_start(key, &start)?
            }
            entered => entered?,
        };
        let start_result =
            tokio::time::timeout(SLOT_HOLD_TIMEOUT, start_result.wait_for(Option::is_some)).await;
        Ok(start_result
            .ok()
            .and_then(|start_result| start_result.ok()?.clone())
            .ok_or(RETRY_DELAY)?
            .map_err(|(error, _)| error))
    }

    fn find_or_start<F>(
        &self,
        key: &SharingKey,
        start: impl Fn() -> F,
    ) -> Result<watch::Receiver<Option<StartResult<T>>>, Duration>
    where
        F: Future<Output = Result<Arc<T>, CallError>> + Send + 'static,
    {
        let mut entries = self.entries.lock();
        let now = Instant::now();
        let failures = match entries.get_mut(key) {
            Some(entry) => {
                entry.last_used = now;
                match entry.failures_if_restart_due(now)? {
                    Some(failures) => failures,
                    None => return Ok(entry.start_result.clone()),
                }
            }
            None => self.make_room(&mut entries, key).map(|()| 0)?,
        };
        let (result_sender, start_result) = watch::channel(None);
        let starting = start();
        // The start runs in a task of its own, so that it goes on while its first caller waits in
        // the database.
        tokio::spawn(async move {
            let started = tokio::select! {
                started = starting => started,
                () = result_sender.closed() => return,
            };
            let min_retention = if now.elapsed() >= SLOT_HOLD_TIMEOUT / 2 {
                SLOW_FAILURE_RETENTION
            } else {
                Duration::ZERO
            };
            result_sender.send_replace(Some(
                started.map_err(|error| {
                    (error, Instant::now() + backoff(failures).max(min_retention))
                }),
            ));
        });
        entries.insert(
            key.clone(),
            Entry {
                start_result: start_result.clone(),
                started_at: now,
                last_used: now,
                consecutive_failures: failures,
            },
        );
        Ok(start_result)
    }

    /// Evicts an entry if there is no room. Those that have ended go first, and sessions
    /// last. Another tenant's live session, or a start in progress, is evicted only for a tenant
    /// that has fewer entries. An additional instance gives way to any first one, once its calls
    /// have ended, and takes no live one's place.
    fn make_room(
        &self,
        entries: &mut HashMap<SharingKey, Entry<T>>,
        newcomer: &SharingKey,
    ) -> Result<(), Duration> {
        let same_kind = || {
            entries
                .iter()
                .filter(|(key, _)| key.is_remote == newcomer.is_remote)
        };
        if same_kind().count()
            >= if newcomer.is_remote {
                MAX_REMOTE_CONNECTIONS
            } else {
                self.max_processes
            }
        {
            let mut entries_by_tenant = HashMap::<&TenantId, usize>::new();
            for (key, _) in same_kind() {
                *entries_by_tenant.entry(&key.tenant_id).or_default() += 1;
            }
            let own = entries_by_tenant
                .get(&newcomer.tenant_id)
                .copied()
                .unwrap_or(0);
            let is_evictable = |(key, entry): &(&SharingKey, &Entry<T>)| match (
                entries_by_tenant[&key.tenant_id],
                entry.is_idle(),
            ) {
                _ if newcomer.instance > 0 => entry.is_idle() && entry.live().is_none(),
                _ if key.instance > 0 => true,
                (_, true) if key.session.is_none() || entry.live().is_none() => true,
                (theirs, true) => key.tenant_id == newcomer.tenant_id || theirs > own,
                (theirs, false) => entry.start_result.borrow().is_none() && theirs > own + 1,
            };
            let rank = |(key, entry): &(&SharingKey, &Entry<T>)| {
                (
                    entry.live().is_some(),
                    key.session.is_some(),
                    Reverse(entries_by_tenant[&key.tenant_id]),
                    entry.last_used,
                )
            };
            let least_needed = same_kind().filter(is_evictable).min_by_key(rank);
            let key = least_needed.ok_or(RETRY_DELAY)?.0.clone();
            entries.remove(&key);
        }
        Ok(())
    }

    pub(crate) fn live(&self, key: &SharingKey) -> Option<Arc<T>> {
        self.entries.lock().get(key)?.live()
    }

    /// Restarts the time after which an unused entry is stopped.
    pub(crate) fn mark_used(&self, key: &SharingKey) {
        if let Some(entry) = self.entries.lock().get_mut(key) {
            entry.last_used = Instant::now();
        }
    }

    /// Forgets a failed start whose cause has been fixed, so that the next call tries again at
    /// once.
    pub(crate) fn clear_start_failure(&self, key: &SharingKey) {
        self.entries.lock().retain(|each, entry| {
            each != key || !matches!(*entry.start_result.borrow(), Some(Err(_)))
        });
    }

    pub(crate) async fn run_eviction_loop(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let mut entries = self.entries.lock();
            entries.retain(|key, entry| {
                if !entry.is_idle() {
                    entry.last_used = Instant::now();
                }
                let is_retired =
                    entry
                        .started()
                        .and_then(|each| each.closure())
                        .is_some_and(|end| {
                            !end.has_failed && end.at.elapsed() > SLOW_FAILURE_RETENTION
                        });
                !is_retired
                    && entry.last_used.elapsed()
                        < self.idle_timeout
                            * if key.session.is_some() {
                                SESSION_IDLE_MULTIPLIER
                            } else {
                                1
                            }
            });
            metrics::gauge!(T::GAUGE).set(entries.values().filter_map(Entry::live).count() as f64);
        }
    }

    pub(crate) fn stop_all(&self) {
        self.entries.lock().clear();
    }
}

impl<T: Supervised> Entry<T> {
    fn started(&self) -> Option<Arc<T>> {
        self.start_result.borrow().as_ref()?.as_ref().ok().cloned()
    }

    fn live(&self) -> Option<Arc<T>> {
        self.started().filter(|started| started.closure().is_none())
    }

    fn is_idle(&self) -> bool {
        match &*self.start_result.borrow() {
            Some(Ok(started)) => Arc::strong_count(started) == 1 && !started.is_unused_and_new(),
            start_result => start_result.is_some(),
        }
    }

    /// Returns the number of consecutive failures if it is time for a new start, and
    /// `None` if the entry still stands. The error is the remaining backoff after a crash.
    fn failures_if_restart_due(&self, now: Instant) -> Result<Option<u32>, Duration> {
        let closure = match &*self.start_result.borrow() {
            None => return Ok(None),
            Some(Err((_, until))) => {
                return Ok((now >= *until).then_some(self.consecutive_failures + 1));
            }
            Some(Ok(started)) => started.closure(),
        };
        match closure {
            Some(closure)
                if closure.has_failed
                    && closure.at.duration_since(self.started_at) < STABLE_AFTER =>
            {
                let left = (closure.at + backoff(self.consecutive_failures))
                    .saturating_duration_since(now);
                if left.is_zero() {
                    Ok(Some(self.consecutive_failures + 1))
                } else {
                    Err(left)
                }
            }
            closure => Ok(closure.map(|_| 0)),
        }
    }
}

fn backoff(failures: u32) -> Duration {
    (FIRST_BACKOFF * (1 << failures.min(10))).min(MAX_BACKOFF)
}
