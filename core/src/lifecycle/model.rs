//! A model test of the state machine. It drives one execution through reordered, repeated and
//! interrupted actions, as coordinators and workers would, and checks the promises at the end.

use std::collections::HashSet;
use std::mem::discriminant;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::strategy::ValueTree;
use toolbus_schemas::manifest::Retry;
use toolbus_schemas::{CallError, Json, limits};

use super::*;

#[derive(Clone, Debug)]
enum Action {
    Dispatch,
    /// A worker finds a held child call, to run it in its parent's slot.
    FindHeld,
    /// Any message ever sent may arrive, any number of times.
    Deliver(Index),
    /// A worker finds the call's lock taken.
    Defer(Index),
    /// The call's lock is released.
    Wake,
    /// Whoever has ever claimed may report, however stale, and may repeat itself.
    Report(Index, Box<AttemptEnd>),
    /// A coordinator that has claimed gives up its claim.
    Suspend(Index),
    /// The reconciler takes the due row, and may die before it writes its decision.
    TakeDue {
        is_expired: bool,
    },
    Decide(Index),
    /// The call is approved, or admitted for its fallback, which may need an approval in turn.
    Readmit {
        needs_approval: bool,
    },
    ReceiveCallback,
    /// The hooks have passed the result.
    PassResult,
    Cancel,
}

#[derive(Clone, Copy, Debug, Default)]
struct Tool {
    policy: FailurePolicy,
    is_run_by_coordinator: bool,
    has_after_hooks: bool,
}

struct Simulation {
    tool: Tool,
    /// Whether a claim needs the current revision. It is false only to test the model itself.
    guards_claims: bool,
    state: State,
    wait: Option<Wait>,
    revision: u32,
    progress: ExecutionProgress,
    has_open_attempt: bool,
    has_callback: bool,
    has_passed_hooks: bool,
    /// The revisions at which somebody may try to claim.
    tickets: Vec<u32>,
    /// The revisions that claims have made.
    claims: Vec<u32>,
    decisions: Vec<(u32, NextStep)>,
    /// The number of attempts that may have started the tool.
    possible_effects: u32,
    outcomes: Vec<Outcome>,
    /// The name of each kind of change that has been written.
    written: HashSet<String>,
}

fn pick(revisions: &[u32], index: Index) -> Option<u32> {
    (!revisions.is_empty()).then(|| *index.get(revisions))
}

fn success() -> Outcome {
    Outcome::success(Json::empty_object())
}

impl Simulation {
    fn new(tool: Tool, guards_claims: bool) -> Self {
        let wait = tool.is_run_by_coordinator.then_some(Wait::Coordinator);
        Self {
            tool,
            guards_claims,
            state: wait.map_or(State::Held, |_| State::Delayed),
            wait,
            revision: 0,
            progress: ExecutionProgress::default(),
            has_open_attempt: false,
            has_callback: false,
            has_passed_hooks: false,
            tickets: Vec::new(),
            claims: Vec::new(),
            decisions: Vec::new(),
            possible_effects: 0,
            outcomes: Vec::new(),
            written: HashSet::new(),
        }
    }

    /// Each arm's condition is the one in its statement's `WHERE`, or in the code that calls it.
    fn act(&mut self, action: Action) {
        let is_on_worker = !self.tool.is_run_by_coordinator;
        let is_finished = self.state == State::Finished;
        match action {
            Action::Dispatch if self.state == State::Held => {
                self.write(self.revision, StateChange::Dispatch);
                self.tickets.push(self.revision);
            }
            Action::FindHeld if self.state == State::Held => self.tickets.push(self.revision),
            Action::Deliver(index) => {
                if let Some(revision) = pick(&self.tickets, index) {
                    self.claim(revision);
                }
            }
            Action::Defer(index) if is_on_worker && self.state != State::Held => {
                if let Some(revision) = pick(&self.tickets, index) {
                    self.apply(revision, &NextStep::wait(Wait::Lock, Duration::ZERO));
                }
            }
            Action::Wake if self.wait == Some(Wait::Lock) => {
                self.write(self.revision, StateChange::Wake);
            }
            Action::Report(index, ending) => {
                if let Some(revision) = pick(&self.claims, index) {
                    self.report(revision, *ending);
                }
            }
            Action::Suspend(index) if !is_on_worker => {
                if let Some(revision) = pick(&self.claims, index) {
                    self.apply(
                        revision,
                        &NextStep::Suspend {
                            after: Duration::ZERO,
                        },
                    );
                }
            }
            Action::TakeDue { is_expired } if !is_finished => self.take_due(is_expired),
            Action::Decide(index) if !self.decisions.is_empty() => {
                let (revision, step) = index.get(&self.decisions).clone();
                self.apply(revision, &step);
            }
            Action::Readmit { needs_approval }
                if matches!(self.wait, Some(Wait::Fallback | Wait::Approval)) =>
            {
                self.write(
                    self.revision,
                    StateChange::Readmit {
                        must_wait: needs_approval,
                    },
                );
            }
            // Only a webhook that has been sent can be answered.
            Action::ReceiveCallback
                if is_on_worker
                    && self.possible_effects > 0
                    && !self.has_callback
                    && !is_finished =>
            {
                self.has_callback = self.write(self.revision, StateChange::ReceiveCallback);
            }
            Action::PassResult if self.wait == Some(Wait::AfterHooks) => {
                let finish = NextStep::Finish(success());
                self.has_passed_hooks = self.write(self.revision, StateChange::Apply(&finish));
            }
            Action::Cancel => self.progress.is_cancelled = true,
            _ => {}
        }
    }

    fn claim(&mut self, revision: u32) {
        let is_resumed = self.has_open_attempt && self.tool.is_run_by_coordinator;
        if self.write(revision, StateChange::Claim) || !self.guards_claims {
            self.claims.push(self.revision);
            if !is_resumed {
                self.progress.attempts += 1;
                self.possible_effects += 1;
            }
        }
    }

    fn report(&mut self, revision: u32, ending: AttemptEnd) {
        if self.tool.is_run_by_coordinator {
            self.apply(revision, &NextStep::Finish(success()));
            return;
        }
        let never_started = matches!(
            ending,
            AttemptEnd::NotStarted(_) | AttemptEnd::HandedBack | AttemptEnd::PausedByUpstream(_)
        );
        let step = after_attempt(self.tool.policy, self.progress, ending, 0.5);
        if self.apply(revision, &step) && never_started {
            self.progress.attempts -= 1;
            self.possible_effects -= 1;
        }
    }

    fn take_due(&mut self, is_expired: bool) {
        self.revision += 1;
        let due = DueState {
            state: self.state,
            wait: self.wait,
            is_expired,
            has_wait_timed_out: is_expired,
            is_run_by_coordinator: self.tool.is_run_by_coordinator,
            has_open_attempt: self.has_open_attempt,
        };
        match when_due(due, self.tool.policy, self.progress) {
            NextStep::Wait {
                reason: Wait::AfterHooks,
                ..
            } => {}
            _ if self.has_callback && self.wait != Some(Wait::AfterHooks) => self
                .decisions
                .push((self.revision, NextStep::Finish(success()))),
            NextStep::Requeue if due.is_run_by_coordinator => self.tickets.push(self.revision),
            step => self.decisions.push((self.revision, step)),
        }
    }

    fn apply(&mut self, revision: u32, step: &NextStep) -> bool {
        let step = if self.tool.has_after_hooks {
            &step.clone().with_after_hooks()
        } else {
            step
        };
        self.write(revision, StateChange::Apply(step))
    }

    /// Models the store's write, which succeeds only at the current revision.
    fn write(&mut self, revision: u32, change: StateChange) -> bool {
        if revision != self.revision {
            return false;
        }
        self.state = transition(self.state, change)
            .expect("a change that is decided on the current revision is legal");
        self.revision += 1;
        self.has_open_attempt = matches!(
            change,
            StateChange::Claim | StateChange::Apply(NextStep::Suspend { .. })
        );
        self.wait = match change {
            StateChange::Apply(NextStep::Wait { reason, .. }) => Some(*reason),
            StateChange::Apply(NextStep::Retry { .. }) => Some(Wait::Retry),
            StateChange::Apply(NextStep::FallBack(_)) => Some(Wait::Fallback),
            StateChange::Apply(NextStep::Suspend { .. }) => Some(Wait::Coordinator),
            StateChange::Apply(NextStep::Judge(_)) => Some(Wait::AfterHooks),
            StateChange::Readmit { must_wait: true } => Some(Wait::Approval),
            StateChange::ReceiveCallback => Some(Wait::Callback),
            _ => None,
        };
        let StateChange::Apply(step) = change else {
            self.written
                .insert(format!("change {:?}", discriminant(&change)));
            return true;
        };
        self.written
            .insert(format!("step {:?}", discriminant(step)));
        match step {
            NextStep::Finish(outcome) => self.outcomes.push(outcome.clone()),
            NextStep::Recover => self.progress.lost_workers += 1,
            NextStep::Retry { .. } => self.progress.retries += 1,
            NextStep::FallBack(_) => self.progress.fallbacks += 1,
            NextStep::Requeue
            | NextStep::Judge(_)
            | NextStep::Wait { .. }
            | NextStep::Suspend { .. } => {}
        }
        true
    }

    /// Finishes the call as if every earlier process had died. The reconciler and one healthy
    /// worker or coordinator must still reach an outcome, within a few passes.
    fn run_to_completion(&mut self) {
        for _ in 0..3 {
            if self.state == State::Finished {
                return;
            }
            self.take_due(matches!(self.wait, Some(Wait::Callback | Wait::Approval)));
            if let Some((revision, step)) = self.decisions.pop() {
                self.apply(revision, &step);
            }
            self.act(Action::Dispatch);
            if self.tickets.last() == Some(&self.revision) {
                self.claim(self.revision);
                self.apply(self.revision, &NextStep::Finish(success()));
            }
            self.act(Action::PassResult);
        }
    }

    fn broken_promise(&self) -> Option<&'static str> {
        let mut errors = self.outcomes.iter().flat_map(|outcome| &outcome.error);
        let is_retryable = errors.any(|error| error.retryable);
        let policy = self.tool.policy;
        let max_retries = policy.retry.map_or(0, |retry| retry.max_retries);
        if self.outcomes.len() != 1 {
            Some("not exactly one outcome")
        } else if !policy.is_repeatable && self.possible_effects > 1 {
            Some("a side effect was repeated")
        } else if !policy.is_repeatable && self.possible_effects > 0 && is_retryable {
            Some("retryable after a side effect")
        } else if self.tool.has_after_hooks
            && !self.has_passed_hooks
            && self.outcomes[0].error.is_none()
        {
            Some("a result went around the hooks")
        } else if self.progress.lost_workers > limits::MAX_LOST_WORKERS {
            Some("too many recoveries")
        } else if self.progress.retries > max_retries {
            Some("too many retries")
        } else if self.progress.fallbacks > limits::MAX_FALLBACKS {
            Some("too many fallbacks")
        } else {
            None
        }
    }
}

fn any_action() -> impl Strategy<Value = Action> {
    let failure = |code| Outcome::from(CallError::new(code, "no"));
    let endings = prop::sample::select(vec![
        AttemptEnd::Succeeded(success()),
        AttemptEnd::FailedByTool(failure(Code::TIMEOUT)),
        AttemptEnd::FailedByTool(failure(Code::TOOL_FAILED)),
        AttemptEnd::FailedByCaller(failure(Code::TOOL_FAILED)),
        AttemptEnd::NotStarted(failure(Code::BREAKER_OPEN)),
        AttemptEnd::HandedBack,
        AttemptEnd::PausedByUpstream(Duration::ZERO),
        AttemptEnd::AwaitingCallback(Duration::ZERO),
        AttemptEnd::Cancelled,
        AttemptEnd::Interrupted,
        AttemptEnd::Lost,
    ]);
    let index = any::<Index>;
    let reports = (index(), endings).prop_map(|(index, end)| Action::Report(index, end.into()));
    let takes = prop::bool::weighted(0.1).prop_map(|is_expired| Action::TakeDue { is_expired });
    let readmissions = any::<bool>().prop_map(|needs_approval| Action::Readmit { needs_approval });
    prop_oneof![
        8 => Just(Action::Dispatch),
        1 => Just(Action::FindHeld),
        16 => index().prop_map(Action::Deliver),
        2 => index().prop_map(Action::Defer),
        2 => Just(Action::Wake),
        8 => reports,
        2 => index().prop_map(Action::Suspend),
        4 => takes,
        12 => index().prop_map(Action::Decide),
        4 => readmissions,
        1 => Just(Action::ReceiveCallback),
        1 => Just(Action::PassResult),
        1 => Just(Action::Cancel),
    ]
}

fn any_scenario() -> impl Strategy<Value = (Tool, Vec<Action>)> {
    let flags = (any::<[bool; 4]>(), prop::bool::weighted(0.2));
    let tools = flags.prop_map(
        |([is_repeatable, retries, has_fallback, has_after_hooks], is_run_by_coordinator)| Tool {
            policy: FailurePolicy {
                is_repeatable,
                retry: retries.then(Retry::default),
                has_fallback,
            },
            is_run_by_coordinator,
            has_after_hooks,
        },
    );
    (tools, prop::collection::vec(any_action(), 0..120))
}

fn simulate(tool: Tool, guards_claims: bool, actions: Vec<Action>) -> Simulation {
    let mut simulation = Simulation::new(tool, guards_claims);
    for action in actions {
        simulation.act(action);
    }
    simulation.run_to_completion();
    simulation
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(2000))]

    #[test]
    fn no_order_of_steps_breaks_a_promise((tool, actions) in any_scenario()) {
        prop_assert_eq!(simulate(tool, true, actions).broken_promise(), None);
    }
}

#[test]
fn the_model_makes_every_kind_of_change() {
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    let scenarios = any_scenario();
    let mut written = HashSet::new();
    for _ in 0..500 {
        let (tool, actions) = scenarios.new_tree(&mut runner).unwrap().current();
        written.extend(simulate(tool, true, actions).written);
    }
    // `StateChange` has five variants beside `Apply`, and `NextStep` has eight.
    assert_eq!(written.len(), 5 + 8, "{written:?}");
}

#[test]
fn the_model_notices_an_unguarded_claim() {
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    let deliver = Action::Deliver(any::<Index>().new_tree(&mut runner).unwrap().current());
    let actions = vec![Action::Dispatch, deliver.clone(), deliver];
    let simulation = simulate(Tool::default(), false, actions);
    assert_eq!(
        simulation.broken_promise(),
        Some("a side effect was repeated")
    );
}

#[test]
fn a_repeatable_call_is_recovered_five_times() {
    let policy = FailurePolicy {
        is_repeatable: true,
        ..FailurePolicy::default()
    };
    let after = |lost_workers| {
        let progress = ExecutionProgress {
            lost_workers,
            ..ExecutionProgress::default()
        };
        after_attempt(policy, progress, AttemptEnd::Lost, 0.0)
    };
    assert_eq!(after(4), NextStep::Recover);
    let NextStep::Finish(outcome) = after(5) else {
        panic!("the call goes on")
    };
    assert_eq!(outcome.error.unwrap().code, Code::LOST_TOO_OFTEN);
}

#[test]
fn no_due_time_puts_an_unapproved_call_into_line() {
    for flags in 0..16 {
        let [is_expired, has_wait_timed_out, is_cancelled, has_run] =
            [1, 2, 4, 8].map(|bit| flags & bit != 0);
        let due = DueState {
            state: State::Delayed,
            wait: Some(Wait::Approval),
            is_expired,
            has_wait_timed_out,
            is_run_by_coordinator: false,
            has_open_attempt: false,
        };
        let progress = ExecutionProgress {
            is_cancelled,
            attempts: has_run.into(),
            ..ExecutionProgress::default()
        };
        match when_due(due, FailurePolicy::default(), progress) {
            NextStep::Finish(outcome) => assert!(outcome.error.is_some()),
            step => assert_eq!(step, NextStep::wait(Wait::Approval, Duration::ZERO)),
        }
    }
}
