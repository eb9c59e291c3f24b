//! Watching and changing a running system.

use std::collections::VecDeque;
use std::time::Duration;

use toolbus_schemas::Manifest;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{
    BreakerInfo, ConsoleKeys, Overview, Removed, RolledBack, Rollout, RolloutChange, RolloutStatus,
    SignInLink,
};
use toolbus_schemas::sse::{SseDecoder, SseEvent};

use super::Http;
use super::request::open;
use crate::{Code, Error, Event, RETRY_DELAY, Response};

/// The coordinator ends a stream after an hour, and sends a keep-alive every 15 seconds.
const STREAM_TIMEOUT: Duration = Duration::from_hours(2);
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_FRAME_BYTES: usize = 1 << 20;

impl Http {
    pub async fn overview(&self, minutes: u32) -> Result<Overview, Error> {
        self.request(endpoints::GetOverview)
            .query_pairs(&[("minutes", minutes)])
            .send()
            .await
    }

    pub async fn breakers(&self) -> Result<Vec<BreakerInfo>, Error> {
        self.request(endpoints::ListBreakers).all_pages().await
    }

    /// Runs a call again, and returns the new call's response so far.
    pub async fn rerun(&self, invocation_id: &str) -> Result<Response, Error> {
        self.request(endpoints::RerunExecution { id: invocation_id })
            .send()
            .await
    }

    /// Returns a tool's manifest, including its files.
    pub async fn manifest(&self, tool_id: &str, version: Option<&str>) -> Result<Manifest, Error> {
        self.request(endpoints::GetManifest { id: tool_id })
            .query_pairs(&[("version", version)])
            .send()
            .await
    }

    pub async fn rollouts(&self) -> Result<Vec<RolloutStatus>, Error> {
        self.request(endpoints::ListRollouts).all_pages().await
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
        self.request(endpoints::PutRollout { id: tool_id })
            .body(change)
            .send()
            .await
    }

    pub async fn finish_rollout(&self, tool_id: &str) -> Result<Removed, Error> {
        self.request(endpoints::FinishRollout { id: tool_id })
            .send()
            .await
    }

    pub async fn roll_back(&self, tool_id: &str) -> Result<RolledBack, Error> {
        self.request(endpoints::RollBack { id: tool_id })
            .send()
            .await
    }

    /// Creates a link that signs in to the console with this client's key, and also with the
    /// operator's key if that is given.
    pub async fn sign_in_link(&self, operator_key: Option<String>) -> Result<SignInLink, Error> {
        self.request(endpoints::MakeSignInLink)
            .body(&ConsoleKeys {
                key: None,
                operator_key,
            })
            .send()
            .await
    }

    /// Follows the tenant's events from now on, or from just after the one with the id `after`.
    pub async fn events(&self, after: Option<String>) -> Result<Events, Error> {
        let stream = self.open_events(after.as_deref()).await?;
        Ok(Events {
            http: self.clone(),
            stream,
            decoder: SseDecoder::default(),
            unread: VecDeque::new(),
            last_id: after,
        })
    }

    async fn open_events(&self, after: Option<&str>) -> Result<reqwest::Response, Error> {
        let get = self
            .request(endpoints::FollowEvents)
            .timeout(STREAM_TIMEOUT)
            .untyped()
            .header("last-event-id", after.unwrap_or_default());
        open(get).await
    }
}

/// A stream of a tenant's events, which reconnects by itself.
pub struct Events {
    http: Http,
    stream: reqwest::Response,
    decoder: SseDecoder,
    unread: VecDeque<SseEvent>,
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
            while let Some(frame) = self.unread.pop_front() {
                self.last_id = frame.id.or(self.last_id.take());
                if frame.name.as_deref() == Some("gap") {
                    return Ok(EventStreamItem::Gap);
                } else if let Ok(event) = serde_json::from_slice(&frame.data) {
                    return Ok(EventStreamItem::Event(event));
                }
            }
            match tokio::time::timeout(STREAM_IDLE_TIMEOUT, self.stream.chunk()).await {
                Ok(Ok(Some(chunk))) if self.decoder.buffered_bytes() < MAX_FRAME_BYTES => {
                    self.unread.extend(self.decoder.feed(&chunk));
                }
                _ => self.reconnect().await?,
            }
        }
    }

    async fn reconnect(&mut self) -> Result<(), Error> {
        self.decoder = SseDecoder::default();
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
