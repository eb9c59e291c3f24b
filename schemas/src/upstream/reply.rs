//! What a reply means for its call.

use std::time::Duration;

use chrono::{DateTime, NaiveDateTime, Utc};

use super::Plan;
use crate::json::Tree;
use crate::manifest::Kind;
use crate::template::{Expression, Unfilled};
use crate::{CallError, Code, Json};

/// A larger number is a time, and not a count of seconds.
const EPOCH_FROM: u64 = 1_000_000_000;
const PARTIAL_BYTES: usize = 64 * 1024;

pub struct Reply {
    pub status: u16,
    /// An object, by names in lower case.
    pub headers: Tree,
    /// Parsed JSON, text, null for none, or an artifact's reference.
    pub body: Tree,
}

pub enum Meaning {
    Success,
    /// Nothing was done. It says how long to wait, or it does not.
    RateLimited(Option<Duration>),
    /// The upstream is at fault.
    Fault(CallError),
    /// The call is at fault.
    Refusal(CallError),
}

impl Reply {
    /// Adds it to what expressions see.
    pub fn enter(self, scope: &mut Tree) {
        scope.set("status", Tree::Number(self.status.to_string()));
        scope.set("headers", self.headers);
        scope.set("body", self.body);
    }
}

impl Plan {
    /// `scope` holds the reply. An error's message is whole, so that secrets in it can be found before it is cut.
    pub fn judge(&self, scope: &Tree, now: DateTime<Utc>) -> Meaning {
        let (status, body) = (scope.get("status").text().parse::<u16>().unwrap_or_default(), scope.get("body"));
        if status == 429 || self.rate_limited_when.as_ref().is_some_and(|when| when.holds(scope) == Ok(true)) {
            return Meaning::RateLimited(retry_after(scope.get("headers"), now));
        }
        let failure = |code, what: &str, said: String| {
            let said = self
                .error_message
                .as_ref()
                .and_then(|message| message.value(scope).ok())
                .filter(|said| *said != Tree::Null)
                .map_or(said, |said| said.text());
            let message = format!(
                "{} {what}{}{}",
                self.origin.host.as_str(),
                if said.is_empty() { "" } else { ": " },
                said.trim()
            );
            CallError { message, ..CallError::new(code, "") }.with("http_status", status)
        };
        let (answered, said) = (format!("answered {status}"), || gist(body));
        match status {
            200..=299 => {}
            401 => {
                return Meaning::Refusal(failure(Code::CREDENTIAL_REFUSED, "refused the credential, with 401", said()));
            }
            408 | 500.. => return Meaning::Fault(failure(Code::UPSTREAM_ERROR, &answered, said())),
            _ => return Meaning::Refusal(failure(Code::UPSTREAM_ERROR, &answered, said())),
        }
        if self.kind == Kind::Graphql {
            let (errors, data) = (body.get("errors").items(), body.get("data"));
            if !errors.is_empty() {
                let messages: Vec<_> = errors.iter().take(20).map(|error| error.get("message").text()).collect();
                let kept = Some(data.to_json())
                    .filter(|data| data.as_str().len() <= PARTIAL_BYTES)
                    .map(|json| json.as_str().to_owned());
                let error = failure(Code::UPSTREAM_ERROR, "reported errors", messages.join("; "))
                    .with("partial", *data != Tree::Null);
                return Meaning::Refusal(error.with("data_json", kept.filter(|_| *data != Tree::Null)));
            }
            if *data == Tree::Null {
                return Meaning::Fault(failure(Code::UPSTREAM_ERROR, "gave no GraphQL `data`", said()));
            }
        }
        match self.error_when.as_ref().map_or(Ok(false), |when: &Expression| when.holds(scope)) {
            Ok(false) => Meaning::Success,
            Ok(true) => Meaning::Refusal(failure(Code::UPSTREAM_ERROR, "reported a failure", said())),
            Err(why) => Meaning::Refusal(unexpected(&why).with("http_status", status)),
        }
    }

    pub fn result(&self, scope: &Tree) -> Result<Json, CallError> {
        Ok(match (&self.result, self.kind) {
            (Some(result), _) => result.value(scope).map_err(|why| unexpected(&why))?.to_json(),
            (None, _) if self.pager.is_some() => {
                Tree::object(["items", "truncated"].map(|name| (name, scope.get(name).clone()))).to_json()
            }
            (None, Kind::Graphql) => scope.get("body").get("data").to_json(),
            (None, _) => scope.get("body").to_json(),
        })
    }
}

pub(super) fn unexpected(why: &Unfilled) -> CallError {
    CallError::new(Code::UPSTREAM_ERROR, format!("the reply is not as the tool expects it: {why}"))
}

/// Of a page for people, only its title.
fn gist(body: &Tree) -> String {
    let text = if *body == Tree::Null { String::new() } else { body.text() };
    if !text.trim_start().starts_with('<') || text.trim_start().starts_with("<?xml") {
        return text;
    }
    text.split_once("<title>")
        .and_then(|(_, rest)| rest.split_once('<'))
        .map_or("an HTML page", |(title, _)| title)
        .to_owned()
}

/// From `Retry-After`, or else from the time at which a spent allowance is renewed.
pub fn retry_after(headers: &Tree, now: DateTime<Utc>) -> Option<Duration> {
    let header = |name| if let Tree::String(text) = headers.get(name) { Some(text.trim()) } else { None };
    let until = |at: DateTime<Utc>| (at - now).to_std().unwrap_or_default();
    let seconds = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse::<u64>().ok())?;
    let date = |text: &str| {
        let forms =
            ["%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %e %H:%M:%S %Y", "%Y-%m-%dT%H:%MZ"];
        forms
            .iter()
            .find_map(|form| NaiveDateTime::parse_from_str(text, form).ok())
            .map(|at| at.and_utc())
            .or_else(|| text.parse().ok())
    };
    let asked =
        header("retry-after").and_then(|text| seconds(text).map(Duration::from_secs).or_else(|| date(text).map(until)));
    let renewed = || {
        let text =
            header("x-ratelimit-reset").filter(|_| header("x-ratelimit-remaining").is_none_or(|left| left == "0"))?;
        match seconds(text) {
            Some(seconds) if seconds < EPOCH_FROM => Some(Duration::from_secs(seconds)),
            Some(millis) if millis >= EPOCH_FROM * 1000 => {
                DateTime::from_timestamp_millis(millis.try_into().ok()?).map(until)
            }
            Some(epoch) => DateTime::from_timestamp(epoch.try_into().ok()?, 0).map(until),
            None => date(text).map(until),
        }
    };
    asked.or_else(renewed).map(|wait| wait.min(Duration::from_secs(u32::MAX.into())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_wait_is_read_in_each_standard_form_and_junk_is_none() {
        let now = "1994-11-06T08:49:37Z".parse().unwrap();
        for (headers, expected) in [
            (json!({"retry-after": "7", "x-ratelimit-reset": "9"}), Some(7)),
            (json!({"retry-after": "Sun, 06 Nov 1994 08:49:40 GMT"}), Some(3)),
            (json!({"retry-after": "Sunday, 06-Nov-94 08:49:40 GMT"}), Some(3)),
            (json!({"retry-after": "Sun Nov  6 08:49:40 1994"}), Some(3)),
            (json!({"retry-after": "Sat, 05 Nov 1994 08:49:40 GMT"}), Some(0)),
            (json!({"retry-after": "999999999"}), Some(999_999_999)),
            (json!({"retry-after": "-1"}), None),
            (json!({"x-ratelimit-reset": "1000000000000"}), Some(215_888_223)),
            (json!({"retry-after": "2.5"}), None),
            (json!({"x-ratelimit-reset": "1000000000", "x-ratelimit-remaining": "0"}), Some(215_888_223)),
            (json!({"x-ratelimit-reset": "1000000000", "x-ratelimit-remaining": "40"}), None),
            (json!({"x-ratelimit-reset": "1994-11-06T08:50:00Z"}), Some(23)),
            (json!({"x-ratelimit-reset": "1994-11-06T08:50Z"}), Some(23)),
        ] {
            assert_eq!(retry_after(&(&headers).into(), now).map(|wait| wait.as_secs()), expected, "{headers}");
        }
    }
}
