//! Serves what a running tool asks of its worker: checkpoints, documents, calls, sleeps and memory.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use toolbus_core::channel::{ChannelRequest, MemoryRequest};
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::session_memory::Entry;
use toolbus_schemas::artifact::Source;
use toolbus_schemas::bridge::{Document, DocumentContext};
use toolbus_schemas::{CallError, Code, Json};

use super::checkpoints::CheckpointSaver;
use super::children::{CallAnswer, ChildCaller, Unanswered};
use super::durable::{self, Clock};
use super::memory::SessionMemory;
use super::{AttemptInput, bridges};
use crate::Worker;
use crate::sandbox::ToolRequest;

const MAX_DOCUMENT_REQUESTS: usize = 100;

pub(crate) struct RequestServer<'a> {
    worker: &'a Arc<Worker>,
    tool: &'a Definition,
    input: &'a AttemptInput<'a>,
    saver: CheckpointSaver<'a>,
    document_requests: usize,
    pub children: ChildCaller<'a>,
    /// The documents that the tool has been given.
    pub sources: Vec<Source>,
    /// This token serves as a flag that can be awaited: cancelling it sets it.
    pub has_checkpoint: CancellationToken,
    /// How the attempt ends, if the tool was stopped from here.
    pub ending: Option<AttemptEnd>,
}

/// An answer's line. A durable tool's also has the time.
#[derive(Serialize)]
struct Line<T> {
    #[serde(flatten)]
    content: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    now: Option<f64>,
}

/// The answer to any request but a single call.
#[derive(Default, Serialize)]
struct Content {
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    documents: Option<Vec<Document>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    answers: Option<Vec<CallAnswer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Json>,
}

impl<'a> RequestServer<'a> {
    pub(crate) fn new(
        worker: &'a Arc<Worker>,
        tool: &'a Definition,
        input: &'a AttemptInput<'a>,
        children: ChildCaller<'a>,
    ) -> Self {
        Self {
            worker,
            tool,
            input,
            saver: CheckpointSaver::new(worker, input),
            document_requests: 0,
            children,
            sources: Vec::new(),
            has_checkpoint: CancellationToken::new(),
            ending: None,
        }
    }

    /// Answers one request after another, until it has to stop the tool through `interrupt`.
    pub(crate) async fn serve(
        &mut self,
        mut requests: mpsc::Receiver<ToolRequest>,
        interrupt: &CancellationToken,
    ) {
        let compute_timeout = match self.children.clock {
            Some(_) => durable::COMPUTE_TIMEOUT,
            None => Duration::MAX,
        };
        // The last request is kept unanswered, since the tool could act on a refusal.
        let (ending, _unanswered) = loop {
            let (request, sender) = match timeout(compute_timeout, requests.recv()).await {
                Ok(Some(received)) => received,
                Ok(None) => return,
                Err(_) => break (durable::computed_too_long(), None),
            };
            let answer = match self.answer(request).await {
                Ok(line) => Ok(line),
                Err(Unanswered::Refused(error)) => Err(error),
                Err(Unanswered::Stopped(ending)) => break (*ending, Some(sender)),
            };
            // The tool may have ended.
            let _ = sender.send(answer);
        };
        self.ending = Some(ending);
        interrupt.cancel();
        std::future::pending().await
    }

    async fn answer(&mut self, request: ChannelRequest) -> Result<Option<Json>, Unanswered> {
        let mut content = Content {
            ok: true,
            ..Content::default()
        };
        match request {
            ChannelRequest::Checkpoint(_) if self.tool.manifest.durable => {
                let message =
                    "a `durable` tool saves no checkpoints: it is replayed from its start";
                return Err(CallError::new(Code::MALFORMED, message).into());
            }
            ChannelRequest::Checkpoint(checkpoint) => {
                self.saver.save(checkpoint).await?;
                self.has_checkpoint.cancel();
                return Ok(None);
            }
            ChannelRequest::Call(call) => {
                let answer = self.children.call_all(vec![call]).await?.pop();
                return Ok(self.line(answer));
            }
            ChannelRequest::Calls(calls) => {
                content.answers = Some(self.children.call_all(calls).await?);
            }
            ChannelRequest::Sleep(span) => self.children.sleep(span).await?,
            ChannelRequest::Documents(wanted) => {
                content.documents = Some(self.read_documents(wanted).await?);
            }
            ChannelRequest::Memory(request) => content.value = self.use_memory(request).await?,
        }
        Ok(self.line(content))
    }

    fn line(&self, content: impl Serialize) -> Option<Json> {
        let now = self.children.clock.as_ref().map(Clock::seconds);
        Json::of(&Line { content, now }).ok()
    }

    async fn read_documents(
        &mut self,
        wanted: DocumentContext,
    ) -> Result<Vec<Document>, CallError> {
        if self.document_requests == MAX_DOCUMENT_REQUESTS {
            let message = format!("an attempt may ask for documents {MAX_DOCUMENT_REQUESTS} times");
            return Err(CallError::new(Code::TOO_LARGE, message));
        }
        self.document_requests += 1;
        let documents = bridges::fetch_documents(self.worker, self.input.execution, wanted).await?;
        for source in documents.iter().map(Document::source) {
            if !self.sources.contains(&source) {
                self.sources.push(source);
            }
        }
        Ok(documents)
    }

    /// Returns the value that was asked for, if there is one.
    async fn use_memory(&mut self, request: MemoryRequest) -> Result<Option<Json>, CallError> {
        if !self.tool.manifest.permissions.memory {
            let message = "this tool has no memory: give it `permissions.memory: true`";
            return Err(CallError::new(Code::NOT_ALLOWED, message));
        }
        let memory = SessionMemory::of_tools(self.worker, self.input);
        let has_secrets = &mut self.children.flags.sensitive;
        match request {
            MemoryRequest::Get { key } => {
                let entry = memory.get(&key).await?;
                *has_secrets |= entry.as_ref().is_some_and(|entry| entry.is_sensitive);
                return Ok(entry.map(|entry| entry.value));
            }
            MemoryRequest::Set {
                key,
                value,
                expires_in_seconds,
            } => {
                memory.check_quota(value.as_str().len()).await?;
                let entry = Entry {
                    value,
                    is_sensitive: *has_secrets || self.input.call.is_sensitive(),
                };
                memory.set(&key, &entry, expires_in_seconds).await?;
            }
            MemoryRequest::Delete { key } => memory.delete(&key).await?,
        }
        Ok(None)
    }
}
