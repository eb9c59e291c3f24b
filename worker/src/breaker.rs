//! This worker's own circuit breakers. They count every run, but decide only while Redis is
//! unavailable.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::sync::Cache;
use parking_lot::Mutex;
use toolbus_infra::redis::guards::{BreakerChange, BreakerVerdict, Guards};
use toolbus_schemas::TenantId;
use toolbus_schemas::manifest::CircuitBreaker;
use uuid::Uuid;

pub(crate) struct LocalBreakers(Cache<(TenantId, Option<String>), Arc<Mutex<Breaker>>>);

impl Default for LocalBreakers {
    fn default() -> Self {
        Self(Cache::new(10_000))
    }
}

impl LocalBreakers {
    /// Admits a call, or returns how long the breaker may stay open.
    pub(crate) fn enter(&self, guards: Guards, token: Uuid) -> Result<(), Duration> {
        let Some(policy) = guards.tool.manifest.breaker() else {
            return Ok(());
        };
        self.breaker_for(guards)
            .lock()
            .enter(&policy, token, Instant::now())
    }

    pub(crate) fn record(
        &self,
        guards: Guards,
        token: Uuid,
        verdict: BreakerVerdict,
    ) -> Option<BreakerChange> {
        let policy = guards.tool.manifest.breaker()?;
        self.breaker_for(guards)
            .lock()
            .record(&policy, token, verdict, Instant::now())
    }

    fn breaker_for(&self, guards: Guards) -> Arc<Mutex<Breaker>> {
        self.0.get_with(
            (guards.tenant_id.clone(), guards.breaker_name()),
            Arc::default,
        )
    }
}

#[derive(Default)]
struct Breaker {
    /// One entry for each recent run, newest first, which is true if the run failed.
    recent_failures: VecDeque<bool>,
    open_until: Option<Instant>,
    probe: Option<Uuid>,
}

impl Breaker {
    fn enter(
        &mut self,
        policy: &CircuitBreaker,
        token: Uuid,
        now: Instant,
    ) -> Result<(), Duration> {
        match self.open_until {
            Some(until) if now < until => return Err(until - now),
            Some(_) if self.probe.is_some() => {
                return Err(Duration::from_secs_f64(policy.open_seconds));
            }
            Some(_) => self.probe = Some(token),
            None => {}
        }
        Ok(())
    }

    fn record(
        &mut self,
        policy: &CircuitBreaker,
        token: Uuid,
        verdict: BreakerVerdict,
        now: Instant,
    ) -> Option<BreakerChange> {
        self.probe.take_if(|probe| *probe == token);
        let has_failed = match verdict {
            BreakerVerdict::Healthy => false,
            BreakerVerdict::Faulty => true,
            BreakerVerdict::Neutral | BreakerVerdict::NotRun => return None,
        };
        let opens = match self.open_until {
            Some(until) if now < until || self.probe.is_some() => return None,
            Some(_) if !has_failed => {
                self.open_until = None;
                return Some(BreakerChange::Closed);
            }
            Some(_) => true,
            None => {
                self.recent_failures.push_front(has_failed);
                self.recent_failures.truncate(policy.window as usize);
                let runs = self.recent_failures.len();
                let failures = self
                    .recent_failures
                    .iter()
                    .filter(|failed| **failed)
                    .count();
                runs >= policy.runs_needed() as usize
                    && failures as f64 * 100.0 >= policy.failure_rate * runs as f64
            }
        };
        opens.then(|| {
            *self = Self {
                open_until: Some(now + Duration::from_secs_f64(policy.open_seconds)),
                ..Self::default()
            };
            BreakerChange::Opened
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_lets_one_probe_through_and_closes() {
        let policy = CircuitBreaker {
            failure_rate: 50.0,
            window: 4,
            min_calls: 4,
            open_seconds: 10.0,
        };
        let mut breaker = Breaker::default();
        let start = Instant::now();
        let [a, b] = [Uuid::new_v4(), Uuid::new_v4()];
        let verdicts = [
            BreakerVerdict::Faulty,
            BreakerVerdict::Neutral,
            BreakerVerdict::Healthy,
            BreakerVerdict::Healthy,
            BreakerVerdict::Faulty,
        ];
        let changes = verdicts.map(|verdict| breaker.record(&policy, a, verdict, start));
        assert_eq!(
            changes,
            [None, None, None, None, Some(BreakerChange::Opened)]
        );
        assert_eq!(
            breaker.enter(&policy, a, start),
            Err(Duration::from_secs(10))
        );

        let later = start + Duration::from_secs(10);
        assert!(
            breaker.enter(&policy, a, later).is_ok() && breaker.enter(&policy, b, later).is_err()
        );
        assert_eq!(
            breaker.record(&policy, a, BreakerVerdict::Neutral, later),
            None
        );
        assert!(breaker.enter(&policy, b, later).is_ok());
        assert_eq!(
            breaker.record(&policy, b, BreakerVerdict::Healthy, later),
            Some(BreakerChange::Closed)
        );
    }
}
