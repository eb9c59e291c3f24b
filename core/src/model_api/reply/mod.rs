//! Finds the tool calls in a model's reply. No call is silently skipped: a call in an unsupported
//! shape causes the whole reply to be rejected, and a call that the model did not finish gets an
//! error in place of its arguments.

mod fields;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use toolbus_schemas::model_api::Format;
use toolbus_schemas::{CallError, Code, Json, excerpt};

use self::fields::Fields;

const MAX_CALLS: usize = 128;
/// The fields in which other APIs and frameworks keep calls.
const FOREIGN_CALL_FIELDS: [&str; 3] = ["tooluse", "functioncalls", "invalidtoolcalls"];

/// The tool calls of one reply of a model.
#[derive(Debug)]
pub struct ModelReply {
    pub format: Format,
    /// Distinguishes this reply from others. It is `None` if the reply has no id.
    pub identity: Option<String>,
    pub calls: Vec<ToolCall>,
}

#[derive(Debug)]
pub struct ToolCall {
    /// Gemini may give none, and the `function_call` of Chat Completions never has one.
    pub id: Option<String>,
    pub name: String,
    /// An error here is written for the model to read.
    pub arguments: Result<Json, CallError>,
}

impl ToolCall {
    pub fn id_or_name(&self) -> &str {
        self.id.as_deref().unwrap_or(&self.name)
    }
}

impl ModelReply {
    /// Parses a whole reply from any of the APIs, or just the message, output or content within
    /// one.
    pub fn read(body: &Json) -> Result<Self, CallError> {
        let whole = Fields::of(body.as_str());
        let message = match Fields::of_each(body.as_str()) {
            Some(items) => Message::of_items(Format::OpenaiResponses, &items)?,
            None => Message::of_reply(&whole)?,
        };
        if message.calls.len() > MAX_CALLS {
            return Err(CallError::new(
                Code::TOO_LARGE,
                format!("a reply may hold {MAX_CALLS} tool calls"),
            ));
        }
        // Some providers reuse a small set of ids, so the creation time is part of the identity.
        let time = |key| {
            whole
                .string(key)
                .or(whole.json(key).map(str::to_owned))
                .unwrap_or("null".to_owned())
        };
        let id = whole
            .string("id")
            .or(whole.string("responseid"))
            .filter(|id| !id.is_empty());
        let identity = id.map(|id| format!("{id} {} {}", time("created"), time("createdat")));
        Ok(Self {
            format: message.format,
            identity,
            calls: message.calls,
        })
    }
}

/// What the model wrote, without what the API says around it.
struct Message {
    format: Format,
    calls: Vec<ToolCall>,
    /// Whether a call is the last thing in it.
    ends_in_call: bool,
}

impl Message {
    fn of_reply(whole: &Fields) -> Result<Self, CallError> {
        let Some(choices) = whole.list("choices").or(whole.list("candidates")) else {
            return Self::of_choice(whole, false);
        };
        let is_gemini = whole.has("candidates");
        let mut messages = choices
            .iter()
            .map(|choice| Self::of_choice(choice, is_gemini));
        let first = messages.next().ok_or_else(unrecognised_reply_error)??;
        if messages.any(|other| other.is_ok_and(|other| !other.calls.is_empty())) {
            return Err(malformed(
                "the reply has tool calls in a choice after its first: send only the one to run",
            ));
        }
        Ok(first)
    }

    /// Reads the object that holds the stop reason: a choice, a candidate, or a whole reply that
    /// has neither.
    fn of_choice(choice: &Fields, is_gemini: bool) -> Result<Self, CallError> {
        if choice.has("delta") {
            return Err(malformed(
                "this is one piece of a stream: put the reply together, and send it whole",
            ));
        }
        let mut message = if choice
            .json("message")
            .is_some_and(|json| json.starts_with('{'))
        {
            Self::of_message(&choice.object("message"), Some(Format::Openai))?
        } else if is_gemini || choice.object("content").has("parts") {
            Self::of_message(&choice.object("content"), Some(Format::Gemini))?
        } else {
            Self::of_message(choice, None)?
        };
        let status = choice
            .string("status")
            .filter(|_| message.format == Format::OpenaiResponses);
        let why_incomplete = choice.object("incompletedetails").string("reason");
        let why_stopped = ["finishreason", "stopreason", "donereason"]
            .iter()
            .find_map(|key| choice.string(key));
        if let Some(reason) = why_stopped.or(why_incomplete).or(status) {
            message.apply_stop_reason(&reason)?;
        }
        Ok(message)
    }

    /// `format` is given if the object around the message has already revealed it.
    fn of_message(message: &Fields, format: Option<Format>) -> Result<Self, CallError> {
        if FOREIGN_CALL_FIELDS.iter().any(|key| message.has(key)) {
            return Err(foreign_call_error("a call in a framework's own shape"));
        }
        let mut format = format;
        let mut items = Vec::new();
        for (key, its_format) in [
            ("parts", Format::Gemini),
            ("output", Format::OpenaiResponses),
            ("content", Format::Anthropic),
        ] {
            if let Some(list) = message.list(key) {
                format = format.or(Some(its_format));
                items.extend(list);
            }
        }
        let tool_calls = message.list("toolcalls");
        let is_chat =
            tool_calls.is_some() || message.has("functioncall") || message.is("role", "assistant");
        let mut read = Self::of_items(
            format
                .or(is_chat.then_some(Format::Openai))
                .ok_or_else(unrecognised_reply_error)?,
            &items,
        )?;
        if tool_calls.is_none() && message.has("toolcalls") {
            return Err(malformed("`tool_calls` must be a list"));
        }
        for item in tool_calls.iter().flatten() {
            read.push(Format::Openai, chat_call(item)?)?;
        }
        if message.has("functioncall") {
            let call = read_call(None, &message.object("functioncall"), "arguments")?;
            // Some gateways write one call in both ways.
            if !read
                .calls
                .iter()
                .any(|other| other.name == call.name && other.arguments == call.arguments)
            {
                read.push(Format::Openai, call)?;
            }
        }
        Ok(read)
    }

    /// `format` is assumed unless the shape of a call reveals another.
    fn of_items(format: Format, items: &[Fields]) -> Result<Self, CallError> {
        let mut message = Self {
            format,
            calls: Vec::new(),
            ends_in_call: false,
        };
        let is_output = |item: &&Fields| {
            item.string("type")
                .is_some_and(|kind| kind.ends_with("_output"))
        };
        let answered: HashSet<_> = items
            .iter()
            .filter(is_output)
            .filter_map(|item| item.string("callid"))
            .collect();
        for item in items {
            message.ends_in_call = false;
            match item.string("type").as_deref() {
                Some("tool_use") => message.push(
                    Format::Anthropic,
                    read_call(Some(required_id(item, "id")?), item, "input")?,
                )?,
                Some("function_call") => {
                    message.push(Format::OpenaiResponses, responses_call(item)?)?
                }
                _ if item.has("function") => message.push(Format::Openai, chat_call(item)?)?,
                None if item.has("functioncall") && !item.has("role") => {
                    message.push(Format::Gemini, gemini_call(&item.object("functioncall"))?)?;
                }
                kind if is_foreign_call(item, &answered) => {
                    let what =
                        kind.map(|kind| format!("a call of the type {:?}", excerpt(kind, 64)));
                    return Err(foreign_call_error(
                        what.as_deref().unwrap_or("a call in an unknown shape"),
                    ));
                }
                _ => {}
            }
        }
        Ok(message)
    }

    fn push(&mut self, format: Format, call: ToolCall) -> Result<(), CallError> {
        if !self.calls.is_empty() && format != self.format {
            return Err(malformed(
                "the reply has calls in the shapes of two APIs: send it as its API returned it",
            ));
        }
        self.format = format;
        self.calls.push(call);
        self.ends_in_call = true;
        Ok(())
    }

    /// Replaces the arguments with an error in each call that may be incomplete, given the reason
    /// why the model stopped.
    fn apply_stop_reason(&mut self, reason: &str) -> Result<(), CallError> {
        match reason.to_lowercase().as_str() {
            "queued" | "in_progress" => {
                return Err(malformed(
                    "the model is still writing this reply: send it once it has ended",
                ));
            }
            "tool_calls"
            | "function_call"
            | "tool_use"
            | "malformed_function_call"
            | "unexpected_tool_call"
                if self.calls.is_empty() =>
            {
                let problem = format!(
                    "the model stopped for {reason}, but its reply holds no call that can be read"
                );
                return Err(malformed(&problem));
            }
            "length"
            | "model_length"
            | "max_tokens"
            | "max_output_tokens"
            | "max_messages"
            | "incomplete"
            | "model_context_window_exceeded"
            | "reasoning_deadline_exceeded"
            | "stop_sequence"
            | "continuation" => {
                if let Some(last) = self.calls.last_mut().filter(|_| self.ends_in_call) {
                    last.arguments = Err(cut_off_error());
                }
            }
            word if self.is_failure(word) => {
                let problem = format!(
                    "this call did not run, since the reply was stopped ({})",
                    excerpt(reason, 64)
                );
                for call in &mut self.calls {
                    call.arguments = Err(malformed(&problem));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Gemini has many stop reasons that mean failure, whereas OpenAI-compatible providers have
    /// many that mean success.
    fn is_failure(&self, reason: &str) -> bool {
        match self.format {
            Format::Gemini => !["stop", "finish_reason_unspecified"].contains(&reason),
            Format::Openai | Format::OpenaiResponses | Format::Anthropic => [
                "content_filter",
                "refusal",
                "schema_enforcement_failed",
                "error",
                "failed",
                "cancelled",
            ]
            .contains(&reason),
        }
    }
}

fn chat_call(item: &Fields) -> Result<ToolCall, CallError> {
    if !item.has("function") {
        return Err(foreign_call_error(
            "an entry of `tool_calls` that has no `function`",
        ));
    }
    read_call(
        Some(required_id(item, "id")?),
        &item.object("function"),
        "arguments",
    )
}

fn responses_call(item: &Fields) -> Result<ToolCall, CallError> {
    let mut call = read_call(Some(required_id(item, "callid")?), item, "arguments")?;
    if item.is("status", "incomplete") || item.is("status", "in_progress") {
        call.arguments = Err(cut_off_error());
    }
    Ok(call)
}

fn gemini_call(function: &Fields) -> Result<ToolCall, CallError> {
    let mut call = read_call(function.string("id"), function, "args")?;
    if function.has("willcontinue") || function.has("partialargs") {
        call.arguments = Err(cut_off_error());
    }
    Ok(call)
}

fn required_id(item: &Fields, key: &str) -> Result<String, CallError> {
    item.string(key)
        .ok_or_else(|| malformed("a tool call has no id"))
}

fn read_call(id: Option<String>, function: &Fields, key: &str) -> Result<ToolCall, CallError> {
    let name = function
        .string("name")
        .ok_or_else(|| malformed("a tool call has no name"))?;
    let Some(given) = function.json(key) else {
        // Arguments under the wrong key are an error, since the tool would otherwise run without
        // them.
        if ["arguments", "args", "input", "parameters"]
            .iter()
            .any(|other| function.has(other))
        {
            return Err(malformed(&format!(
                "a tool call of this shape must have its arguments under `{key}`"
            )));
        }
        return Ok(ToolCall {
            id,
            name,
            arguments: Ok(Json::empty_object()),
        });
    };
    Ok(ToolCall {
        id,
        name,
        arguments: read_arguments(given),
    })
}

/// Reads a call's arguments, which are JSON or, as from OpenAI, JSON within a string.
pub fn read_arguments(given: &str) -> Result<Json, CallError> {
    let arguments = match serde_json::from_str::<String>(given) {
        Ok(text) if text.trim().is_empty() => Ok(Json::empty_object()),
        Ok(text) => text.parse(),
        Err(error) if given.starts_with('"') => Err(error),
        Err(_) => given.parse(),
    };
    arguments.map_err(|error| {
        malformed(&format!(
            "the arguments are not JSON ({error}): write them again"
        ))
    })
}

/// Whether the item is a call, in an unsupported shape, that waits for the client to run it. A call
/// that the vendor has run itself has no `call_id`, or has its id in `answered`.
fn is_foreign_call(item: &Fields, answered: &HashSet<String>) -> bool {
    let is_call = |item: &Fields| {
        let kind = item
            .string("type")
            .unwrap_or_default()
            .replace(['_', '-'], "")
            .to_lowercase();
        let is_unanswered = item
            .string("callid")
            .is_some_and(|id| !answered.contains(&id));
        ["toolcall", "tooluse", "functioncall", "custom"].contains(&kind.as_str())
            || (kind.ends_with("call") && is_unanswered && !item.is("execution", "server"))
            || (kind.is_empty()
                && item.has("name")
                && ["arguments", "args", "input"]
                    .iter()
                    .any(|key| item.json(key).is_some()))
            || ["toolcalls", "functioncall"]
                .iter()
                .chain(&FOREIGN_CALL_FIELDS)
                .any(|key| item.has(key))
    };
    // In a list of messages, the calls lie one level further in.
    is_call(item)
        || ["content", "parts"]
            .iter()
            .filter_map(|key| item.list(key))
            .flatten()
            .any(|inner| is_call(&inner))
}

fn malformed(problem: &str) -> CallError {
    CallError::new(Code::MALFORMED, problem)
}

fn unrecognised_reply_error() -> CallError {
    malformed(
        "send the model's reply as its API returned it: it has `choices`, `output`, `content` or \
         `candidates`",
    )
}

fn foreign_call_error(what: &str) -> CallError {
    malformed(&format!(
        "the reply holds {what}, which toolbus cannot run, so nothing ran: send the reply as its \
         API returned it, without the calls that you answer yourself"
    ))
}

fn cut_off_error() -> CallError {
    malformed(
        "this call did not run, since the reply was cut off before its end: make it again, \
         shorter if you can",
    )
}
