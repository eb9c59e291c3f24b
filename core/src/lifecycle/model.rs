//! A model test of the state machine. It drives one execution through reordered, repeated and
//! interrupted actions, as coordinators and workers would, and checks the invariants.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use toolbus_schemas::manifest::Retry;
use toolbus_schemas::{CallError, Json, limits};

use super::*;

#[derive(Clone, Debug)]
enum Action {
    Dispatch,
    /// Any message ever sent may arrive, any number of times.
    Deliver(prop::sample::Index),
    Defer(prop::sample::Index),
    /// Any worker that ever claimed may report, however stale, and may repeat itself.
    Report(prop::sample::Index, Box<AttemptEnd>),
    /// The reconciler takes the due row, and may die before it writes its decision.
    TakeDue {
        is_expired: bool,
    },
    Decide(prop::sample::Index),
    Cancel,
}

struct Simulation {
    rules: FailurePolicy,
    is_guarded: bool,
    state: State,
    wait: Option<Wait>,
    revision: u32,
    progress: ExecutionProgress,
    messages: Vec<u32>,
    claims: Vec<u32>,
    decisions: Vec<(u32, NextStep)>,
    /// The number of claims that may have started the tool.
    possible_effects: u32,
    outcomes: Vec<Outcome>,
}

impl Simulation {
    fn new(rules: FailurePolicy, is_guarded: bool) -> Self {
        let (progress, messages, claims, decisions, outcomes) = Default::default();
        let state = State::Held;
        Self {
            rules,
            is_guarded,
            state,
            wait: None,
            revision: 0,
            progress,
            messages,
            claims,
            decisions,
            possible_effects: 0,
            outcomes,
        }
    }

    fn act(&mut self, action: Action) {
        let pick =
            |list: &[u32], index: prop::sample::Index| (!list.is_empty()).then(|| *index.get(list));
        match action {
            Action::Dispatch if self.guarded_write(self.revision, StateChange::Dispatch) => {
                self.messages.push(self.revision)
            }
            Action::Deliver(index) => {
                let Some(revision) = pick(&self.messages, index) else {
                    return;
                };
                if self.guarded_write(revision, StateChange::Claim) || !self.is_guarded {
                    self.claims.push(self.revision);
                    self.progress.attempts += 1;
                    self.possible_effects += 1;
                }
            }
            Action::Defer(index) => {
                let step = NextStep::Wait {
                    reason: Wait::Lock,
                    after: Duration::ZERO,
                    wake_key: None,
                    limit: None,
                };
                pick(&self.messages, index)
                    .map(|revision| self.guarded_write(revision, StateChange::Apply(&step)));
            }
            Action::Report(index, ending) => {
                let Some(revision) = pick(&self.claims, index) else {
                    return;
                };
                let never_started = matches!(
                    *ending,
                    AttemptEnd::NotStarted(_) | AttemptEnd::HandedBack | AttemptEnd::Deferred(_)
                );
                let step = after_attempt(self.rules, self.progress, *ending, 0.5);
                if self.guarded_write(revision, StateChange::Apply(&step)) && never_started {
                    self.progress.attempts -= 1;
                    self.possible_effects -= 1;
                }
            }
            Action::TakeDue { is_expired } if self.state != State::Finished => {
                self.revision += 1;
                let due = DueState {
                    state: self.state,
                    wait: self.wait,
                    is_expired,
                    has_wait_timed_out: is_expired,
                };
                self.decisions
                    .push((self.revision, when_due(due, self.rules, self.progress)));
            }
            Action::Decide(index) if !self.decisions.is_empty() => {
                let (revision, step) = index.get(&self.decisions).clone();
                self.guarded_write(revision, StateChange::Apply(&step));
            }
            Action::Cancel => self.progress.is_cancelled = true,
            Action::Dispatch | Action::TakeDue { .. } | Action::Decide(_) => {}
        }
    }

    /// Models the store's write, which succeeds only at the current revision.
    fn guarded_write(&mut self, revision: u32, next: StateChange) -> bool {
        if revision != self.revision {
            return false;
        }
        let Ok(state) = transition(self.state, next) else {
            assert_eq!(
                next,
                StateChange::Dispatch,
                "a decision made on the current revision is always legal"
            );
            return false;
        };
        self.state = state;
        self.revision = revision + 1;
        self.wait = if let StateChange::Apply(NextStep::Wait { reason, .. }) = next {
            Some(*reason)
        } else {
            None
        };
        match next {
            StateChange::Apply(NextStep::Finish(outcome)) => self.outcomes.push(outcome.clone()),
            StateChange::Apply(NextStep::Recover) => self.progress.lost_workers += 1,
            StateChange::Apply(NextStep::Retry { .. }) => self.progress.retries += 1,
            StateChange::Apply(NextStep::FallBack(_)) => self.progress.fallbacks += 1,
            StateChange::Dispatch
            | StateChange::Claim
            | StateChange::Apply(NextStep::Requeue | NextStep::Wait { .. }) => {}
        }
        true
    }

    /// Finishes the call as if every earlier process had died. The reconciler and one healthy
    /// worker must still reach an outcome.
    fn run_to_completion(&mut self) {
        if self.state == State::Finished {
            return;
        }
        self.act(Action::TakeDue {
            is_expired: self.wait == Some(Wait::Callback),
        });
        let (revision, step) = self.decisions.pop().unwrap();
        self.guarded_write(revision, StateChange::Apply(&step));
        if self.state == State::Delayed {
            self.guarded_write(self.revision, StateChange::Apply(&NextStep::Requeue));
        }
        if self.guarded_write(self.revision, StateChange::Dispatch)
            && self.guarded_write(self.revision, StateChange::Claim)
        {
            self.possible_effects += 1;
            self.guarded_write(
                self.revision,
                StateChange::Apply(&NextStep::Finish(Outcome::success(Json::empty_object()))),
            );
        }
    }

    fn violated_invariant(&self) -> Option<&'static str> {
        let is_retryable = self
            .outcomes
            .iter()
            .flat_map(|outcome| &outcome.error)
            .any(|error| error.retryable);
        let is_once_only = !self.rules.is_repeatable;
        [
            (self.outcomes.len() != 1, "not exactly one outcome"),
            (
                is_once_only && self.possible_effects > 1,
                "a side effect was repeated",
            ),
            (
                is_once_only && self.possible_effects > 0 && is_retryable,
                "retryable after a side effect",
            ),
            (
                self.progress.lost_workers > limits::MAX_LOST_WORKERS,
                "too many recoveries",
            ),
            (
                self.progress.retries > self.rules.retry.map_or(0, |retry| retry.max_retries),
                "too many retries",
            ),
            (
                self.progress.fallbacks > limits::MAX_FALLBACKS,
                "too many fallbacks",
            ),
        ]
        .into_iter()
        .find_map(|(is_broken, promise)| is_broken.then_some(promise))
    }
}

fn any_action() -> impl Strategy<Value = Action> {
    let failure = |code| Outcome::from(CallError::new(code, "no"));
    let endings = prop::sample::select(vec![
        AttemptEnd::Succeeded(Outcome::success(Json::empty_object())),
        AttemptEnd::Faulted(failure(Code::TIMEOUT)),
        AttemptEnd::Faulted(failure(Code::TOOL_FAILED)),
        AttemptEnd::Rejected(failure(Code::TOOL_FAILED)),
        AttemptEnd::NotStarted(failure(Code::BREAKER_OPEN)),
        AttemptEnd::HandedBack,
        AttemptEnd::Deferred(std::time::Duration::ZERO),
        AttemptEnd::AwaitingCallback(std::time::Duration::ZERO),
        AttemptEnd::Cancelled,
        AttemptEnd::Interrupted,
        AttemptEnd::Lost,
    ]);
    let index = any::<prop::sample::Index>;
    prop_oneof![
        8 => Just(Action::Dispatch),
        16 => index().prop_map(Action::Deliver),
        2 => index().prop_map(Action::Defer),
        8 => (index(), endings).prop_map(|(index, ending)| Action::Report(index, ending.into())),
        4 => prop::bool::weighted(0.1).prop_map(|is_expired| Action::TakeDue { is_expired }),
        12 => index().prop_map(Action::Decide),
        1 => Just(Action::Cancel),
    ]
}

fn run(rules: FailurePolicy, is_guarded: bool, actions: Vec<Action>) -> Option<&'static str> {
    let mut world = Simulation::new(rules, is_guarded);
    actions.into_iter().for_each(|action| world.act(action));
    world.run_to_completion();
    world.violated_invariant()
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(2000))]

    #[test]
    fn no_order_of_steps_breaks_a_promise(
        (is_repeatable, retries, has_fallback) in any::<(bool, bool, bool)>(),
        actions in prop::collection::vec(any_action(), 0..120),
    ) {
        let rules = FailurePolicy { is_repeatable, retry: retries.then(Retry::default), has_fallback };
        prop_assert_eq!(run(rules, true, actions), None);
    }
}

#[test]
fn the_model_notices_an_unguarded_claim() {
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    let deliver = Action::Deliver(
        any::<prop::sample::Index>()
            .new_tree(&mut runner)
            .unwrap()
            .current(),
    );
    let actions = vec![Action::Dispatch, deliver.clone(), deliver];
    assert_eq!(
        run(FailurePolicy::default(), false, actions),
        Some("a side effect was repeated")
    );
}

#[test]
fn a_repeatable_call_is_recovered_five_times() {
    let rules = FailurePolicy {
        is_repeatable: true,
        ..FailurePolicy::default()
    };
    let after = |losses| {
        after_attempt(
            rules,
            ExecutionProgress {
                lost_workers: losses,
                ..ExecutionProgress::default()
            },
            AttemptEnd::Lost,
            0.0,
        )
    };
    assert_eq!(after(4), NextStep::Recover);
    assert!(matches!(
        after(5),
        NextStep::Finish(Outcome {
            error: Some(CallError {
                code: Code::LOST_TOO_OFTEN,
                ..
            }),
            ..
        })
    ));
}

#[test]
fn no_due_time_puts_an_unapproved_call_into_line() {
    for flags in 0..16 {
        let [is_expired, is_out_of_patience, is_cancelled, has_run] =
            [1, 2, 4, 8].map(|bit| flags & bit != 0);
        let due = DueState {
            state: State::Delayed,
            wait: Some(Wait::Approval),
            is_expired,
            has_wait_timed_out: is_out_of_patience,
        };
        let step = when_due(
            due,
            FailurePolicy::default(),
            ExecutionProgress {
                is_cancelled,
                attempts: has_run.into(),
                ..ExecutionProgress::default()
            },
        );
        assert!(matches!(
            step,
            NextStep::Finish(Outcome { error: Some(_), .. })
                | NextStep::Wait {
                    reason: Wait::Approval,
                    ..
                }
        ));
    }
}
