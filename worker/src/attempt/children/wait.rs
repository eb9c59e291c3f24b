//! Sends the requests for a tool's calls, and waits until the record has their outcomes.
//!
//! A response from the broker only says that it is time to look. Requests that get lost are sent
//! again, which is harmless since their ids are fixed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until};
use toolbus_infra::amqp::work::OfferedCall;
use toolbus_infra::child_calls::ChildRequest;
use toolbus_infra::postgres::executions::ExecutionRecord;
use toolbus_infra::postgres::{Execution, StoreError, children};
use toolbus_schemas::Response;
use toolbus_schemas::state::Wait;
use uuid::Uuid;

use crate::Worker;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);
const FIRST_RESEND_DELAY: Duration = Duration::from_secs(2);
const MAX_RESEND_DELAY: Duration = Duration::from_secs(16);

pub(super) enum Ended {
    Recorded(Box<ExecutionRecord>),
    /// A refusal that is not recorded.
    Refused(Box<Response>),
}

/// What a look at the record has shown of the calls that have not ended.
pub(super) struct Standing {
    pub are_all_recorded: bool,
    pub awaits_approval: bool,
}

/// Calls that a tool has made together, by their place in its request.
pub(super) struct PendingCalls<'a> {
    worker: &'a Worker,
    parent: &'a Execution,
    unfinished: HashMap<String, usize>,
    /// The requests that have no row yet, as far as is known.
    unrecorded: HashMap<String, ChildRequest>,
    deliveries: FuturesUnordered<BoxFuture<'a, Option<Response>>>,
    next_poll: Instant,
    poll_interval: Duration,
    next_send: Instant,
    resend_delay: Duration,
}

impl<'a> PendingCalls<'a> {
    pub(super) fn new(worker: &'a Worker, parent: &'a Execution) -> Self {
        let now = Instant::now();
        Self {
            worker,
            parent,
            unfinished: HashMap::new(),
            unrecorded: HashMap::new(),
            deliveries: FuturesUnordered::new(),
            next_poll: now + MIN_POLL_INTERVAL,
            poll_interval: MIN_POLL_INTERVAL,
            next_send: now,
            resend_delay: FIRST_RESEND_DELAY,
        }
    }

    /// `request` is `None` for a call that an earlier run has made.
    pub(super) fn add(&mut self, place: usize, id: String, request: Option<ChildRequest>) {
        match request {
            Some(request) => drop(self.unrecorded.insert(id.clone(), request)),
            None => self.next_poll = Instant::now(),
        }
        self.unfinished.insert(id, place);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unfinished.is_empty()
    }

    pub(super) fn has_new_calls(&self) -> bool {
        !self.unrecorded.is_empty()
    }

    /// Waits for news, and returns the calls that have ended. After a poll it also says how the
    /// others stand.
    pub(super) async fn next(&mut self) -> (Vec<(usize, Ended)>, Option<Standing>) {
        if self.has_new_calls() && self.next_send <= Instant::now() {
            self.send().await;
        }
        let mut responses = Vec::new();
        if self.next_poll > Instant::now() {
            tokio::select! {
                Some(first) = self.deliveries.next() => responses.extend(first),
                () = sleep_until(self.next_poll) => {}
            }
        }
        while let Some(Some(more)) = self.deliveries.next().now_or_never() {
            responses.extend(more);
        }
        let mut ended = Vec::new();
        let ids = responses
            .iter()
            .filter_map(|each| each.invocation_id.clone());
        let mut to_read: Vec<_> = ids.collect();
        let is_poll = self.next_poll <= Instant::now();
        if is_poll {
            to_read = self.unfinished.keys().cloned().collect();
            self.poll_interval = (self.poll_interval * 3 / 2).min(MAX_POLL_INTERVAL);
            self.next_poll = Instant::now() + self.poll_interval;
        }
        let awaits_approval = self.read(&to_read, &mut ended).await;
        // A request that was sent twice may have been recorded once and refused once.
        for refusal in responses.into_iter().filter(|each| !each.recorded) {
            let id = refusal.invocation_id.clone().unwrap_or_default();
            if self.unrecorded.remove(&id).is_some()
                && let Some(place) = self.unfinished.remove(&id)
            {
                ended.push((place, Ended::Refused(refusal.into())));
            }
        }
        let standing = is_poll.then_some(Standing {
            are_all_recorded: self.unrecorded.is_empty(),
            awaits_approval,
        });
        (ended, standing)
    }

    async fn send(&mut self) {
        let Worker { infra, waiters, .. } = self.worker;
        let mut requests: Vec<_> = self.unrecorded.iter_mut().collect();
        requests.sort_by_key(|(id, _)| self.unfinished[*id]);
        let mut messages = Vec::new();
        for (_, request) in requests {
            let waiter = waiters.register(infra, &self.parent.tenant_id);
            request.parent.reply_to = waiter.reply_to.clone();
            messages.push(request.to_message(infra));
            self.deliveries.push(waiter.delivered().boxed());
        }
        // What the broker does not take is sent again.
        let _ = infra.publisher.publish(&messages).await;
        self.next_send = Instant::now() + self.resend_delay;
        self.resend_delay = (self.resend_delay * 2).min(MAX_RESEND_DELAY);
    }

    /// Moves those of `ids` that have finished to `ended`. Returns whether another waits for
    /// approval.
    async fn read(&mut self, ids: &[String], ended: &mut Vec<(usize, Ended)>) -> bool {
        if ids.is_empty() {
            return false;
        }
        let store = &self.worker.infra.store;
        let ids: Vec<_> = ids.iter().map(String::as_str).collect();
        let find = || children::find(store, &self.parent.tenant_id, &ids);
        let mut awaits_approval = false;
        for record in store.retry_until_available(find).await.unwrap_or_default() {
            let execution = &record.execution;
            self.unrecorded.remove(&execution.invocation_id);
            awaits_approval |= execution.waiting_for() == Some(Wait::Approval);
            if execution.finished_at.is_some()
                && let Some(place) = self.unfinished.remove(&execution.invocation_id)
            {
                ended.push((place, Ended::Recorded(record.into())));
            }
        }
        awaits_approval
    }
}

/// Runs one of the call's children in the call's own slot, if one waits for a worker. Otherwise
/// calls that all wait for their children could fill the slots that those children need.
/// Returns the ticket that it has tried, as its id and its revision.
pub(crate) async fn run_waiting_child_call(
    worker: &Arc<Worker>,
    execution: &Execution,
) -> Result<Option<(Uuid, i32)>, StoreError> {
    let pools: Vec<_> = worker
        .config
        .pools
        .iter()
        .map(ToString::to_string)
        .collect();
    let Some(child) = children::next_waiting(&worker.infra.store, execution, &pools).await? else {
        return Ok(None);
    };
    let tried = (child.ticket.id, child.ticket.revision);
    let call = OfferedCall {
        tenant_id: child.lane.tenant_id,
        tool_ref: child.tool_ref,
        ticket: child.ticket,
    };
    // The child runs as a task of its own, so that it ends properly whatever becomes of the call
    // that waits for it.
    let _ = worker
        .tasks
        .spawn(Arc::clone(worker).run_without_slot(call))
        .await;
    Ok(Some(tried))
}
