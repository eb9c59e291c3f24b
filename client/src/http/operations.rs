//! Watching and changing a running system.

use std::time::Duration;

use reqwest::Method;
use toolbus_schemas::Manifest;
use toolbus_schemas::api::{
    BreakerInfo, ConsoleKeys, Overview, Removed, RolledBack, Rollout, RolloutChange, RolloutStatus,
    SignInLink,
};

use super::{Http, error_from_response, send};
use crate::{Code, Error, Event, RETRY_DELAY, Response};

/// The coordinator ends a stream after an hour, and sends a keep-alive every 15 seconds.
const STREAM_TIMEOUT: Duration = Duration::from_hours(2);
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_FRAME_BYTES: usize = 1 << 20;

impl Http {
    pub async fn overview(&self, minutes: u32) -> Result<Overview, Error> {
        send(
            self.request(Method::GET, &["v1", "overview"])
                .query(&[("minutes", minutes)]),
        )
        .await
    }

    pub async fn breakers(&self) -> Result<Vec<BreakerInfo>, Error> {
        self.fetch_all_pages(&["breakers"], &()).await
    }

    /// Runs a call again, and returns the new call's response so far.
    pub async fn rerun(&self, invocation_id: &str) -> Result<Response, Error> {
        send(self.request(Method::POST, &["v1", "executions", invocation_id, "rerun"])).await
    }

    /// Returns a tool's manifest, including its files.
    pub async fn manifest(&self, tool_id: &str, version: Option<&str>) -> Result<Manifest, Error> {
        send(
            self.request(Method::GET, &["v1", "tools", tool_id, "manifest"])
                .query(&[("version", version)]),
        )
        .await
    }

    pub async fn rollouts(&self) -> Result<Vec<RolloutStatus>, Error> {
        self.fetch_all_pages(&["rollouts"], &()).await
    }

    /// Starts the rollout, or replaces who gets it.
    pub async fn put_rollout(
        &self,
        tool_id: &str,
        rollout: &Rollout,
    ) -> Result<RolloutStatus, Error> {
        self.change_rollout(tool_id, &rollout.clone().into()).await
    }

    /// Starts the rollout if it is new, and keeps what `change` leaves out.
    pub async fn change_rollout(
        &self,
        tool_id: &str,
        change: &RolloutChange,
    ) -> Result<RolloutStatus, Error> {
        send(
            self.request(Method::PUT, &["v1", "tools", tool_id, "rollout"])
                .json(change),
        )
        .await
    }

    pub async fn finish_rollout(&self, tool_id: &str) -> Result<Removed, Error> {
        send(self.request(Method::DELETE, &["v1", "tools", tool_id, "rollout"])).await
    }

    pub async fn roll_back(&self, tool_id: &str) -> Result<RolledBack, Error> {
        send(self.request(Method::POST, &["v1", "tools", tool_id, "rollback"])).await
    }

    /// Creates a link that signs in to the console with this client's key, and also with the
    /// operator's key if that is given.
    pub async fn sign_in_link(&self, operator_key: Option<String>) -> Result<SignInLink, Error> {
        send(
            self.request(Method::POST, &["v1", "console", "links"])
                .json(&ConsoleKeys {
                    key: None,
                    operator_key,
                }),
        )
        .await
    }

    /// Follows the tenant's events from now on, or from just after the one with the id `after`.
    pub async fn events(&self, after: Option<String>) -> Result<Events, Error> {
        let stream = self.open_events(after.as_deref()).await?;
        Ok(Events {
            http: self.clone(),
            stream,
            unread: Vec::new(),
            last_id: after,
        })
    }

    async fn open_events(&self, after: Option<&str>) -> Result<reqwest::Response, Error> {
        let get = self
            .request(Method::GET, &["v1", "events"])
            .timeout(STREAM_TIMEOUT)
            .header("last-event-id", after.unwrap_or_default());
        let response = get.send().await.map_err(Error::Http)?;
        if !response.status().is_success() {
            return Err(error_from_response(
                response.status().as_u16(),
                &response.bytes().await.map_err(Error::Http)?,
            ));
        }
        Ok(response)
    }
}

/// A stream of a tenant's events, which reconnects by itself.
pub struct Events {
    http: Http,
    stream: reqwest::Response,
    unread: Vec<u8>,
    last_id: Option<String>,
}

#[derive(Debug)]
pub enum EventStreamItem {
    Event(Box<Event>),
    /// Some events were missed, because the coordinator no longer had them.
    Gap,
}

impl Events {
    /// Returns the id from which a later stream can resume.
    pub fn last_id(&self) -> Option<&str> {
        self.last_id.as_deref()
    }

    /// Waits for the next item. It reconnects for as long as it takes, and fails only if the
    /// coordinator refuses it.
    pub async fn next(&mut self) -> Result<EventStreamItem, Error> {
        loop {
            while let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") {
                let frame =
                    String::from_utf8_lossy(self.unread.drain(..end + 2).as_slice()).into_owned();
                let field = |name: &str| {
                    frame.lines().find_map(|line| {
                        Some(line.strip_prefix(name)?.strip_prefix(':')?.trim_start())
                    })
                };
                self.last_id = field("id").map(Into::into).or(self.last_id.take());
                if field("event") == Some("gap") {
                    return Ok(EventStreamItem::Gap);
                } else if let Some(event) =
                    field("data").and_then(|data| serde_json::from_str(data).ok())
                {
                    return Ok(EventStreamItem::Event(event));
                }
            }
            match tokio::time::timeout(STREAM_IDLE_TIMEOUT, self.stream.chunk()).await {
                Ok(Ok(Some(chunk))) if self.unread.len() < MAX_FRAME_BYTES => {
                    self.unread.extend_from_slice(&chunk)
                }
                _ => self.reconnect().await?,
            }
        }
    }

    async fn reconnect(&mut self) -> Result<(), Error> {
        self.unread.clear();
        self.stream = loop {
            tokio::time::sleep(RETRY_DELAY).await;
            match self.http.open_events(self.last_id()).await {
                Ok(stream) => break stream,
                Err(Error::Refused(error)) if error.code != Code::UNAVAILABLE => {
                    return Err(error.into());
                }
                Err(_) => {}
            }
        };
        Ok(())
    }
}
