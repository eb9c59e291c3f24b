//! The health checks that `/readyz` reports. Each connection owns one check, and a change is logged
//! once however long it lasts.
//!
//! A process is ready while it can do its job. An optional check does not affect that, but is still
//! shown and logged.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;
use toolbus_schemas::api::Readiness;

const OK: &str = "ok";

#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<BTreeMap<String, CheckStatus>>>);

#[derive(PartialEq)]
struct CheckStatus {
    state: String,
    allows_readiness: bool,
}

impl Health {
    /// Adds a check without which the process is not ready. It fails until it first passes.
    pub fn required_check(&self, name: impl Into<String>) -> HealthCheck {
        self.add(name.into(), true)
    }

    /// Adds a check that blocks readiness only until it has first been tried, and during shutdown.
    pub fn optional_check(&self, name: impl Into<String>) -> HealthCheck {
        self.add(name.into(), false)
    }

    fn add(&self, name: String, is_required: bool) -> HealthCheck {
        let check = HealthCheck {
            health: self.clone(),
            name,
            is_required,
        };
        check.set("starting".to_owned(), false);
        check
    }

    pub fn readiness(&self) -> Readiness {
        let statuses = self.0.lock();
        Readiness {
            ready: statuses.values().all(|status| status.allows_readiness),
            checks: statuses
                .iter()
                .map(|(name, status)| (name.clone(), status.state.clone()))
                .collect(),
        }
    }
}

#[derive(Clone)]
pub struct HealthCheck {
    health: Health,
    name: String,
    is_required: bool,
}

impl HealthCheck {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn pass(&self) {
        if self.set(OK.to_owned(), true) {
            tracing::info!(check = self.name, "ready");
        }
    }

    pub fn fail(&self, problem: impl Display) {
        if self.set(problem.to_string(), !self.is_required) {
            let effect = if self.is_required {
                "not ready"
            } else {
                "degraded"
            };
            tracing::warn!(check = self.name, %problem, "{effect}");
        }
    }

    /// Fails the check if there is a problem, and passes it otherwise.
    pub fn report(&self, problem: Option<impl Display>) {
        match problem {
            Some(problem) => self.fail(problem),
            None => self.pass(),
        }
    }

    /// Makes the process unready because it is shutting down, without logging a warning.
    pub fn mark_shutting_down(&self) {
        self.set("shutting down".to_owned(), false);
    }

    /// Records the check's status, and returns whether it changed.
    fn set(&self, state: String, allows_readiness: bool) -> bool {
        metrics::gauge!("toolbus_ready", "check" => self.name.clone()).set(u8::from(state == OK));
        let status = CheckStatus {
            state,
            allows_readiness,
        };
        let mut statuses = self.health.0.lock();
        let has_changed = statuses.get(&self.name) != Some(&status);
        statuses.insert(self.name.clone(), status);
        has_changed
    }
}
