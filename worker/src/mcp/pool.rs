//! The MCP connections that a worker keeps. They are started on demand, restarted with backoff, and stopped when they are idle or their place is needed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use toolbus_core::resource_limits::GrantedMount;
use toolbus_infra::crypto::vault::Hash;
use toolbus_schemas::CallError;
use toolbus_schemas::network::HostRule;
use uuid::Uuid;

use super::Connection;

/// How long a call holds its slot while its server is starting or busy. After that it waits in the database.
const PATIENCE: Duration = Duration::from_secs(1);
const COME_BACK: Duration = Duration::from_millis(500);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// How long the error of a slow start is kept, so that the calls which wait in the database also learn of it.
const SLOW_FAILURE_KEPT: Duration = Duration::from_secs(5);
/// A connection that lasted this long resets the count of consecutive failures.
const SETTLED: Duration = Duration::from_secs(60);
const MOST_REMOTE: usize = 1024;
/// A stateful session may stay idle this many times longer, because losing its state costs more than a restart.
const SESSIONS_LAST_LONGER: u32 = 6;

/// Calls share a connection only if all of these fields are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub tenant_id: String,
    pub server_ref: Uuid,
    pub is_remote: bool,
    /// A hash that identifies the credentials and their OAuth grants.
    pub credentials: Option<Hash>,
    pub mounts: Vec<GrantedMount>,
    pub network: Vec<HostRule>,
    pub limits: [u32; 4],
    /// For a stateful server: the session id, the agent and the user.
    pub session: Option<[Option<String>; 3]>,
    /// Keeps a caller that merely names a user out of that user's verified session.
    pub is_verified_session: bool,
}

/// A connection, or the error from starting it and the time at which it may be tried again.
type Born = Result<Arc<Connection>, (CallError, Instant)>;

struct Place {
    born: watch::Receiver<Option<Born>>,
    began: Instant,
    used: Instant,
    failures: u32,
}

pub(crate) struct Servers {
    places: Mutex<HashMap<Key, Place>>,
    most_processes: usize,
    idle: Duration,
}

impl Servers {
    pub(crate) const PATIENCE: Duration = PATIENCE;

    pub(crate) fn new(most_processes: u16, idle: Duration) -> Self {
        Self { places: Mutex::default(), most_processes: most_processes.into(), idle }
    }

    /// Returns the connection for `key`, and starts it if necessary. The outer error says how long to wait before asking again.
    pub(crate) async fn get<F>(
        &self,
        key: &Key,
        start: impl Fn() -> F,
    ) -> Result<Result<Arc<Connection>, CallError>, Duration>
    where
        F: Future<Output = Result<Arc<Connection>, CallError>> + Send + 'static,
    {
        let mut born = match self.enter(key, &start) {
            Err(wait) if wait <= COME_BACK => {
                tokio::time::sleep(wait).await;
                self.enter(key, &start)?
            }
            entered => entered?,
        };
        let born = tokio::time::timeout(PATIENCE, born.wait_for(Option::is_some)).await;
        Ok(born.ok().and_then(|born| born.ok()?.clone()).ok_or(COME_BACK)?.map_err(|(error, _)| error))
    }

    fn enter<F>(&self, key: &Key, start: impl Fn() -> F) -> Result<watch::Receiver<Option<Born>>, Duration>
    where
        F: Future<Output = Result<Arc<Connection>, CallError>> + Send + 'static,
    {
        let (mut places, now) = (self.places.lock(), Instant::now());
        let failures = match places.get_mut(key) {
            Some(place) => {
                place.used = now;
                match place.failures_if_over(now)? {
                    Some(failures) => failures,
                    None => return Ok(place.born.clone()),
                }
            }
            None => self.make_room(&mut places, key).map(|()| 0)?,
        };
        let ((tell, born), starting) = (watch::channel(None), start());
        // The start runs in a task of its own, so that it goes on while its first caller waits in the database.
        tokio::spawn(async move {
            let started = tokio::select! {
                started = starting => started,
                () = tell.closed() => return,
            };
            let least = if now.elapsed() >= PATIENCE / 2 { SLOW_FAILURE_KEPT } else { Duration::ZERO };
            tell.send_replace(Some(started.map_err(|error| (error, Instant::now() + backoff(failures).max(least)))));
        });
        places.insert(key.clone(), Place { born: born.clone(), began: now, used: now, failures });
        Ok(born)
    }

    /// Evicts an entry if the pool is full. Connections that have ended go first, and sessions last. Another tenant's live session, or a start in progress, is evicted only for a tenant that has fewer entries.
    fn make_room(&self, places: &mut HashMap<Key, Place>, newcomer: &Key) -> Result<(), Duration> {
        let rivals = || places.iter().filter(|(key, _)| key.is_remote == newcomer.is_remote);
        if rivals().count() >= if newcomer.is_remote { MOST_REMOTE } else { self.most_processes } {
            let mut held = HashMap::<&str, usize>::new();
            rivals().for_each(|(key, _)| *held.entry(&key.tenant_id).or_default() += 1);
            let own = held.get(newcomer.tenant_id.as_str()).copied().unwrap_or(0);
            let may_go = |(key, place): &(&Key, &Place)| match (held[key.tenant_id.as_str()], place.is_idle()) {
                (_, true) if key.session.is_none() || place.live().is_none() => true,
                (theirs, true) => key.tenant_id == newcomer.tenant_id || theirs > own,
                (theirs, false) => place.born.borrow().is_none() && theirs > own + 1,
            };
            let rank = |(key, place): &(&Key, &Place)| {
                (place.live().is_some(), key.session.is_some(), Reverse(held[key.tenant_id.as_str()]), place.used)
            };
            let least_needed = rivals().filter(may_go).min_by_key(rank);
            let key = least_needed.ok_or(COME_BACK)?.0.clone();
            places.remove(&key);
        }
        Ok(())
    }

    pub(crate) fn live(&self, key: &Key) -> Option<Arc<Connection>> {
        self.places.lock().get(key)?.live()
    }

    /// Forgets a failed start whose cause has been fixed, so that the next call tries again at once.
    pub(crate) fn forgive(&self, key: &Key) {
        self.places.lock().retain(|each, place| each != key || !matches!(*place.born.borrow(), Some(Err(_))));
    }

    pub(crate) async fn keep_tidy(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let mut places = self.places.lock();
            places.retain(|key, place| {
                if !place.is_idle() {
                    place.used = Instant::now();
                }
                let is_retired = place
                    .connection()
                    .and_then(|each| each.closure())
                    .is_some_and(|end| end.fault.is_none() && end.at.elapsed() > SLOW_FAILURE_KEPT);
                !is_retired
                    && place.used.elapsed() < self.idle * if key.session.is_some() { SESSIONS_LAST_LONGER } else { 1 }
            });
            metrics::gauge!("toolbus_mcp_connections").set(places.values().filter_map(Place::live).count() as f64);
        }
    }

    pub(crate) fn stop_all(&self) {
        self.places.lock().clear();
    }
}

impl Place {
    fn connection(&self) -> Option<Arc<Connection>> {
        self.born.borrow().as_ref()?.as_ref().ok().cloned()
    }

    fn live(&self) -> Option<Arc<Connection>> {
        self.connection().filter(|connection| connection.closure().is_none())
    }

    /// A connection that has just started is not idle: it is about to get the call that it was started for.
    fn is_idle(&self) -> bool {
        match &*self.born.borrow() {
            Some(Ok(connection)) => Arc::strong_count(connection) == 1 && !connection.is_unused_and_new(),
            born => born.is_some(),
        }
    }

    /// Returns the number of consecutive failures if it is time to start a new connection, and `None` if the entry still stands. The error is the remaining backoff after a crash.
    fn failures_if_over(&self, now: Instant) -> Result<Option<u32>, Duration> {
        let closure = match &*self.born.borrow() {
            None => return Ok(None),
            Some(Err((_, until))) => return Ok((now >= *until).then_some(self.failures + 1)),
            Some(Ok(connection)) => connection.closure(),
        };
        match closure {
            Some(closure) if closure.fault.is_some() && closure.at.duration_since(self.began) < SETTLED => {
                let left = (closure.at + backoff(self.failures)).saturating_duration_since(now);
                if left.is_zero() { Ok(Some(self.failures + 1)) } else { Err(left) }
            }
            closure => Ok(closure.map(|_| 0)),
        }
    }
}

fn backoff(failures: u32) -> Duration {
    (FIRST_BACKOFF * (1 << failures.min(10))).min(LONGEST_BACKOFF)
}
