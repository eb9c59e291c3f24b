//! Sends the small requests that every call makes, such as for its guards, in shared round trips.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use redis::{Cmd, FromRedisValue, ScriptInvocation, ServerErrorKind, Value};

use super::{Inner, RedisClient, RedisClientError};
use crate::batch::Batcher;

pub(super) type Pipeline = Batcher<Request, Result<Value, RedisClientError>>;

pub(super) enum Request {
    /// A command that changes nothing, so that equal ones can share an answer.
    Read(Cmd),
    Script(ScriptInvocation<'static>),
}

impl From<Cmd> for Request {
    fn from(command: Cmd) -> Self {
        Self::Read(command)
    }
}

impl From<ScriptInvocation<'static>> for Request {
    fn from(script: ScriptInvocation<'static>) -> Self {
        Self::Script(script)
    }
}

impl RedisClient {
    /// Sends the request together with any others that are ready. It does not wait for more.
    pub(super) async fn pipelined<T: FromRedisValue>(
        &self,
        request: impl Into<Request>,
    ) -> Result<T, RedisClientError> {
        let pipeline = self
            .0
            .pipeline
            .get_or_init(|| start(Arc::downgrade(&self.0)));
        let answer = pipeline.submit(vec![request.into()]).await.pop();
        let value = answer.ok_or_else(RedisClientError::away)??;
        T::from_redis_value(value).map_err(|error| RedisClientError(error.to_string()))
    }

    /// Returns one answer for each request, or an error if the connection has failed.
    async fn send_together(
        &self,
        requests: &[Request],
    ) -> Result<Vec<Result<Value, RedisClientError>>, RedisClientError> {
        let mut pipeline = redis::Pipeline::with_capacity(requests.len());
        let mut reads = HashMap::new();
        // For each request, this holds the index of its answer among those that Redis gives.
        let mut positions = Vec::with_capacity(requests.len());
        for request in requests {
            let next = pipeline.len();
            positions.push(match request {
                Request::Read(command) => *reads
                    .entry(command.get_packed_command())
                    .or_insert_with(|| {
                        pipeline.add_command(command.clone());
                        next
                    }),
                Request::Script(script) => {
                    pipeline.invoke_script(script);
                    next
                }
            });
        }
        let mut connection = self.connect_if_available().await?;
        let sent = pipeline.ignore_errors().query_async(&mut *connection).await;
        let values: Vec<Value> = self.discard_connection_on_error(sent, connection)?;
        let mut answers = Vec::with_capacity(requests.len());
        for (request, position) in requests.iter().zip(positions) {
            let value = values.get(position).ok_or_else(RedisClientError::away)?;
            answers.push(match (request, value.clone()) {
                // Redis has not run the script. Sent alone, it is loaded first.
                (Request::Script(script), Value::ServerError(error))
                    if error.kind() == Some(ServerErrorKind::NoScript) =>
                {
                    self.script(script).await
                }
                (_, Value::ServerError(error)) => Err(self.mark_unavailable(error)),
                (_, value) => Ok(value),
            });
        }
        Ok(answers)
    }
}

fn start(client: Weak<Inner>) -> Pipeline {
    let send = move |requests: Vec<Request>| {
        let client = client.upgrade().map(RedisClient);
        async move {
            match client {
                Some(client) => client.send_together(&requests).await.unwrap_or_default(),
                None => Vec::new(),
            }
        }
    };
    Batcher::new(1, |_| 0, send)
}
