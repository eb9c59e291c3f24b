//! A model test of the state machine. It drives one execution through reordered, repeated and interrupted actions, as coordinators and workers would, and checks the invariants.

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
    Report(prop::sample::Index, Box<Ending>),
    /// The reconciler takes the due row, and may die before it writes its decision.
    Take {
        is_expired: bool,
    },
    Decide(prop::sample::Index),
    Cancel,
}

struct World {
    rules: Rules,
    is_guarded: bool,
    state: State,
    wait: Option<Wait>,
    revision: u32,
    progress: Progress,
    messages: Vec<u32>,
    claims: Vec<u32>,
    decisions: Vec<(u32, Step)>,
    /// The number of claims that may have started the tool.
    possible_effects: u32,
    outcomes: Vec<Outcome>,
}

impl World {
    fn new(rules: Rules, is_guarded: bool) -> Self {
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
        let pick = |list: &[u32], index: prop::sample::Index| (!list.is_empty()).then(|| *index.get(list));
        match action {
            Action::Dispatch if self.write(self.revision, Move::Dispatch) => self.messages.push(self.revision),
            Action::Deliver(index) => {
                let Some(revision) = pick(&self.messages, index) else { return };
                if self.write(revision, Move::Claim) || !self.is_guarded {
                    self.claims.push(self.revision);
                    self.progress.attempts += 1;
                    self.possible_effects += 1;
                }
            }
            Action::Defer(index) => {
                let step = Step::Wait { reason: Wait::Lock, after: Duration::ZERO, on: None, limit: None };
                pick(&self.messages, index).map(|revision| self.write(revision, Move::Take(&step)));
            }
            Action::Report(index, ending) => {
                let Some(revision) = pick(&self.claims, index) else { return };
                let never_started = matches!(*ending, Ending::NotStarted(_) | Ending::HandedBack | Ending::Deferred(_));
                let step = after_attempt(self.rules, self.progress, *ending, 0.5);
                if self.write(revision, Move::Take(&step)) && never_started {
                    self.progress.attempts -= 1;
                    self.possible_effects -= 1;
                }
            }
            Action::Take { is_expired } if self.state != State::Finished => {
                self.revision += 1;
                let due = Due { state: self.state, wait: self.wait, is_expired, is_out_of_patience: is_expired };
                self.decisions.push((self.revision, when_due(due, self.rules, self.progress)));
            }
            Action::Decide(index) if !self.decisions.is_empty() => {
                let (revision, step) = index.get(&self.decisions).clone();
                self.write(revision, Move::Take(&step));
            }
            Action::Cancel => self.progress.is_cancelled = true,
            Action::Dispatch | Action::Take { .. } | Action::Decide(_) => {}
        }
    }

    /// Models the store's write, which succeeds only at the current revision.
    fn write(&mut self, revision: u32, next: Move) -> bool {
        if revision != self.revision {
            return false;
        }
        let Ok(state) = transition(self.state, next) else {
            assert_eq!(next, Move::Dispatch, "a decision made on the current revision is always legal");
            return false;
        };
        (self.state, self.revision) = (state, revision + 1);
        self.wait = if let Move::Take(Step::Wait { reason, .. }) = next { Some(*reason) } else { None };
        match next {
            Move::Take(Step::Finish(outcome)) => self.outcomes.push(outcome.clone()),
            Move::Take(Step::Recover) => self.progress.losses += 1,
            Move::Take(Step::Retry { .. }) => self.progress.retries += 1,
            Move::Take(Step::FallBack(_)) => self.progress.fallbacks += 1,
            Move::Dispatch | Move::Claim | Move::Take(Step::Requeue | Step::Wait { .. }) => {}
        }
        true
    }

    /// Finishes the call as if every earlier process had died. The reconciler and one healthy worker must still reach an outcome.
    fn heal(&mut self) {
        if self.state == State::Finished {
            return;
        }
        self.act(Action::Take { is_expired: self.wait == Some(Wait::Callback) });
        let (revision, step) = self.decisions.pop().unwrap();
        self.write(revision, Move::Take(&step));
        if self.state == State::Delayed {
            self.write(self.revision, Move::Take(&Step::Requeue));
        }
        if self.write(self.revision, Move::Dispatch) && self.write(self.revision, Move::Claim) {
            self.possible_effects += 1;
            self.write(self.revision, Move::Take(&Step::Finish(Outcome::success(Json::empty_object()))));
        }
    }

    fn broken_promise(&self) -> Option<&'static str> {
        let is_retryable = self.outcomes.iter().flat_map(|outcome| &outcome.error).any(|error| error.retryable);
        let is_once_only = !self.rules.is_repeatable;
        [
            (self.outcomes.len() != 1, "not exactly one outcome"),
            (is_once_only && self.possible_effects > 1, "a side effect was repeated"),
            (is_once_only && self.possible_effects > 0 && is_retryable, "retryable after a side effect"),
            (self.progress.losses > limits::LOST_WORKERS, "too many recoveries"),
            (self.progress.retries > self.rules.retry.map_or(0, |retry| retry.max_retries), "too many retries"),
            (self.progress.fallbacks > limits::FALLBACKS, "too many fallbacks"),
        ]
        .into_iter()
        .find_map(|(is_broken, promise)| is_broken.then_some(promise))
    }
}

fn any_action() -> impl Strategy<Value = Action> {
    let failure = |code| Outcome::from(CallError::new(code, "no"));
    let endings = prop::sample::select(vec![
        Ending::Succeeded(Outcome::success(Json::empty_object())),
        Ending::Faulted(failure(Code::TIMEOUT)),
        Ending::Faulted(failure(Code::TOOL_FAILED)),
        Ending::Rejected(failure(Code::TOOL_FAILED)),
        Ending::NotStarted(failure(Code::BREAKER_OPEN)),
        Ending::HandedBack,
        Ending::Deferred(std::time::Duration::ZERO),
        Ending::Delivered(std::time::Duration::ZERO),
        Ending::Cancelled,
        Ending::Interrupted,
        Ending::Lost,
    ]);
    let index = any::<prop::sample::Index>;
    prop_oneof![
        8 => Just(Action::Dispatch),
        16 => index().prop_map(Action::Deliver),
        2 => index().prop_map(Action::Defer),
        8 => (index(), endings).prop_map(|(index, ending)| Action::Report(index, ending.into())),
        4 => prop::bool::weighted(0.1).prop_map(|is_expired| Action::Take { is_expired }),
        12 => index().prop_map(Action::Decide),
        1 => Just(Action::Cancel),
    ]
}

fn run(rules: Rules, is_guarded: bool, actions: Vec<Action>) -> Option<&'static str> {
    let mut world = World::new(rules, is_guarded);
    actions.into_iter().for_each(|action| world.act(action));
    world.heal();
    world.broken_promise()
}

proptest! {
    #![proptest_config(crate::testing::seeded(2000))]

    #[test]
    fn no_order_of_steps_breaks_a_promise(
        (is_repeatable, retries, has_fallback) in any::<(bool, bool, bool)>(),
        actions in prop::collection::vec(any_action(), 0..120),
    ) {
        let rules = Rules { is_repeatable, retry: retries.then(Retry::default), has_fallback };
        prop_assert_eq!(run(rules, true, actions), None);
    }
}

#[test]
fn the_model_notices_an_unguarded_claim() {
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    let deliver = Action::Deliver(any::<prop::sample::Index>().new_tree(&mut runner).unwrap().current());
    let actions = vec![Action::Dispatch, deliver.clone(), deliver];
    assert_eq!(run(Rules::default(), false, actions), Some("a side effect was repeated"));
}

#[test]
fn a_repeatable_call_is_recovered_five_times() {
    let rules = Rules { is_repeatable: true, ..Rules::default() };
    let after = |losses| after_attempt(rules, Progress { losses, ..Progress::default() }, Ending::Lost, 0.0);
    assert_eq!(after(4), Step::Recover);
    assert!(matches!(
        after(5),
        Step::Finish(Outcome { error: Some(CallError { code: Code::LOST_TOO_OFTEN, .. }), .. })
    ));
}

#[test]
fn no_due_time_puts_an_unapproved_call_into_line() {
    for flags in 0..16 {
        let [is_expired, is_out_of_patience, is_cancelled, has_run] = [1, 2, 4, 8].map(|bit| flags & bit != 0);
        let due = Due { state: State::Delayed, wait: Some(Wait::Approval), is_expired, is_out_of_patience };
        let step =
            when_due(due, Rules::default(), Progress { is_cancelled, attempts: has_run.into(), ..Progress::default() });
        assert!(matches!(
            step,
            Step::Finish(Outcome { error: Some(_), .. }) | Step::Wait { reason: Wait::Approval, .. }
        ));
    }
}
