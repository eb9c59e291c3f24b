//! The questions that a running MCP tool has asked its caller, and the caller's answers. They last
//! no longer than the attempt that asked.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use toolbus_schemas::Json;
use toolbus_schemas::json::to_bytes;

use super::{RedisClient, RedisClientError, milliseconds};
use crate::crypto::vault::Vault;
use crate::postgres::Execution;

const QUESTIONS_FIELD: &str = "asked";
const ASK_SCRIPT: &str =
    "redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) redis.call('PEXPIRE', KEYS[1], ARGV[3])";
/// The first answer wins, and no answer outlives its question.
const ANSWER_SCRIPT: &str = "
    if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
    return redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2])";

/// The questions of one attempt. Questions and answers are both encrypted.
pub struct Questions<'a> {
    pub redis: &'a RedisClient,
    pub vault: &'a Vault,
    pub execution: &'a Execution,
}

/// Each question of the latest round by its key, with its answer if it has one.
pub type QuestionRound = BTreeMap<String, (Json, Option<Json>)>;

impl Questions<'_> {
    /// Starts a new round of questions. No key may repeat one of an earlier round.
    pub async fn ask(
        &self,
        questions: &BTreeMap<String, Json>,
        lifetime: Duration,
    ) -> Result<(), RedisClientError> {
        let sealed = self.vault.seal(
            &self.encryption_context(QUESTIONS_FIELD),
            to_bytes(questions),
        );
        self.redis
            .command(
                redis::cmd("EVAL")
                    .arg(ASK_SCRIPT)
                    .arg(1)
                    .arg(self.key())
                    .arg(QUESTIONS_FIELD)
                    .arg(sealed)
                    .arg(milliseconds(lifetime)),
            )
            .await
    }

    /// Records an answer. Returns false if the question is no longer open.
    pub async fn answer(&self, key: &str, answer: &Json) -> Result<bool, RedisClientError> {
        let field = answer_field(key);
        let sealed = self
            .vault
            .seal(&self.encryption_context(&field), to_bytes(answer));
        self.redis
            .command(
                redis::cmd("EVAL")
                    .arg(ANSWER_SCRIPT)
                    .arg(1)
                    .arg(self.key())
                    .arg(field)
                    .arg(sealed),
            )
            .await
    }

    pub async fn latest_round(&self) -> Result<QuestionRound, RedisClientError> {
        let mut fields: HashMap<String, Vec<u8>> = self
            .redis
            .command(redis::cmd("HGETALL").arg(self.key()))
            .await?;
        let mut open = |field: &str| {
            serde_json::from_slice::<Json>(
                &self
                    .vault
                    .open(&self.encryption_context(field), fields.remove(field)?)
                    .ok()?,
            )
            .ok()
        };
        let asked: BTreeMap<String, Json> = open(QUESTIONS_FIELD)
            .and_then(|json| json.parse().ok())
            .unwrap_or_default();
        Ok(asked
            .into_iter()
            .map(|(key, question)| (key.clone(), (question, open(&answer_field(&key)))))
            .collect())
    }

    fn key(&self) -> String {
        self.redis.key(format_args!(
            "questions:{}:{}",
            self.execution.id, self.execution.attempts
        ))
    }

    fn encryption_context(&self, field: &str) -> Vec<u8> {
        [self.key().as_bytes(), field.as_bytes()].concat()
    }
}

fn answer_field(key: &str) -> String {
    format!("answer:{key}")
}
