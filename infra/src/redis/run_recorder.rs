//! Counts the runs of calls whose only guard was a closed circuit breaker. The runs that end
//! together are counted by one script for each breaker.

use std::collections::HashMap;
use std::sync::LazyLock;

use futures::future::join_all;
use redis::Script;

use super::guards::{BreakerChange, BreakerVerdict, Guards};
use super::{RedisClient, RedisClientError, breakers};
use crate::batch::Batcher;

static COUNT_RUNS: LazyLock<Script> = script!("breaker.lua", "count_runs.lua");

pub struct RunRecorder {
    redis: RedisClient,
    /// Answers whether each run opened its breaker, unless Redis failed.
    writer: Batcher<Run, Option<bool>>,
}

struct Run {
    /// The breaker's key and policy.
    breaker: (String, Vec<String>),
    is_faulty: bool,
}

impl RunRecorder {
    pub fn new(redis: RedisClient) -> Self {
        let client = redis.clone();
        let write = move |runs: Vec<Run>| count_runs(client.clone(), runs);
        let writer = Batcher::new(1, |_| 0, write);
        Self { redis, writer }
    }

    pub async fn record(
        &self,
        guards: Guards<'_>,
        verdict: BreakerVerdict,
    ) -> Result<Option<BreakerChange>, RedisClientError> {
        let is_faulty = match verdict {
            BreakerVerdict::Healthy => false,
            BreakerVerdict::Faulty => true,
            BreakerVerdict::Neutral | BreakerVerdict::NotRun => return Ok(None),
        };
        let policy = guards.tool.manifest.breaker();
        let policy = policy.as_ref().map(breakers::policy_arguments);
        let Some(breaker) = guards.breaker_key(&self.redis).zip(policy) else {
            return Ok(None);
        };
        let mut answers = self.writer.submit(vec![Run { breaker, is_faulty }]).await;
        let has_opened = answers.pop().flatten().ok_or_else(RedisClientError::away)?;
        if has_opened {
            Box::pin(guards.note_opened(&self.redis)).await;
        }
        Ok(has_opened.then_some(BreakerChange::Opened))
    }
}

async fn count_runs(redis: RedisClient, runs: Vec<Run>) -> Vec<Option<bool>> {
    let mut by_breaker = HashMap::<_, Vec<usize>>::new();
    for (index, run) in runs.iter().enumerate() {
        by_breaker.entry(&run.breaker).or_default().push(index);
    }
    let scripts = by_breaker.iter().map(|((key, policy), indexes)| {
        let letter = |index: &usize| if runs[*index].is_faulty { 'F' } else { 'h' };
        let mut script = COUNT_RUNS.prepare_invoke();
        script
            .key(key)
            .arg(String::from_iter(indexes.iter().map(letter)))
            .arg(policy);
        redis.pipelined::<usize>(script)
    });
    let opened_by = join_all(scripts).await;
    let mut answers = vec![None; runs.len()];
    for (indexes, opened_by) in by_breaker.values().zip(opened_by) {
        for (place, index) in (1..).zip(indexes) {
            answers[*index] = opened_by.as_ref().ok().map(|opener| *opener == place);
        }
    }
    answers
}
