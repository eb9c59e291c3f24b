//! Classifies an API's reply as a success, a rate limit or a failure.

use std::time::Duration;

use chrono::{DateTime, NaiveDateTime, Utc};
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::Kind;
use toolbus_schemas::{CallError, Code};

use super::ApiPlan;
use crate::expression::{Expression, TemplateError};

/// A number this large is a Unix timestamp, and not a count of seconds.
const MIN_UNIX_TIMESTAMP: u64 = 1_000_000_000;
const MAX_PARTIAL_DATA_BYTES: usize = 64 * 1024;

pub struct Reply {
    pub status: u16,
    /// An object whose keys are the header names in lower case.
    pub headers: Tree,
    /// Parsed JSON, text, null for none, or an artifact's reference.
    pub body: Tree,
}

pub enum ResponseClass {
    Success,
    /// The API did nothing. It may have said how long to wait.
    RateLimited(Option<Duration>),
    /// The upstream is at fault.
    UpstreamFault(CallError),
    /// The call is at fault.
    Rejected(CallError),
}

impl Reply {
    /// Makes the reply visible to expressions, as `status`, `headers` and `body`.
    pub fn add_to_scope(self, scope: &mut Tree) {
        scope.set("status", Tree::Number(self.status.to_string()));
        scope.set("headers", self.headers);
        scope.set("body", self.body);
    }

    /// Takes the last reply out of the scope, so that it can be added again later. Returns `None`
    /// before the first reply.
    pub fn take_from_scope(scope: &mut Tree) -> Option<Self> {
        let status = status_of(scope)?;
        let mut take = |pointer| {
            scope
                .at_mut(pointer)
                .map(|field| std::mem::replace(field, Tree::Null))
        };
        Some(Self {
            status,
            headers: take("/headers")?,
            body: take("/body")?,
        })
    }
}

impl ApiPlan {
    /// Classifies the reply in `scope`. An error's message is not truncated here, so that secrets
    /// in it can be masked first.
    pub fn classify(&self, scope: &Tree, now: DateTime<Utc>) -> ResponseClass {
        let status = status_of(scope).unwrap_or_default();
        // `rate_limited_when` and `credential_refused_when` each describe one kind of failure, so
        // they may fail to evaluate on other replies.
        let holds = |condition: &Option<Expression>| {
            condition
                .as_ref()
                .is_some_and(|it| it.holds(scope) == Ok(true))
        };
        if status == 429 || holds(&self.rate_limited_when) {
            return ResponseClass::RateLimited(retry_after(scope.get("headers"), now));
        }
        let failure =
            |code, what: &str| self.failure(scope, code, what, body_summary(scope.get("body")));
        if status == 401 || holds(&self.credential_refused_when) {
            let what = format!("refused the credential, with {status}");
            return ResponseClass::Rejected(failure(Code::CREDENTIAL_REFUSED, &what));
        }
        match status {
            200..=299 => {}
            408 | 500.. => {
                return ResponseClass::UpstreamFault(failure(
                    Code::UPSTREAM_ERROR,
                    &format!("answered {status}"),
                ));
            }
            _ => {
                return ResponseClass::Rejected(failure(
                    Code::UPSTREAM_ERROR,
                    &format!("answered {status}"),
                ));
            }
        }
        if self.kind == Kind::Graphql {
            if let Some(error) = self.graphql_errors(scope) {
                return ResponseClass::Rejected(error);
            }
            if *scope.get("body").get("data") == Tree::Null {
                return ResponseClass::UpstreamFault(failure(
                    Code::UPSTREAM_ERROR,
                    "gave no GraphQL `data`",
                ));
            }
        }
        match self
            .error_when
            .as_ref()
            .map_or(Ok(false), |when| when.holds(scope))
        {
            Ok(false) => ResponseClass::Success,
            Ok(true) => {
                ResponseClass::Rejected(failure(Code::UPSTREAM_ERROR, "reported a failure"))
            }
            Err(why) => ResponseClass::Rejected(
                unexpected_reply_error(&why).with_detail("http_status", status),
            ),
        }
    }

    fn graphql_errors(&self, scope: &Tree) -> Option<CallError> {
        let body = scope.get("body");
        let errors = match body.get("errors") {
            Tree::Array(errors) => &errors[..],
            // The specification asks for a list, and some gateways give one object or one string.
            single if is_truthy(single) => std::slice::from_ref(single),
            _ => &[],
        };
        if errors.is_empty() {
            return None;
        }
        let message_of = |error: &Tree| {
            error
                .get("message")
                .as_str()
                .map_or_else(|| error.text(), str::to_owned)
        };
        let messages: Vec<_> = errors.iter().take(20).map(message_of).collect();
        let data = Some(body.get("data")).filter(|data| **data != Tree::Null);
        let data_json = data
            .map(|data| data.to_json().as_str().to_owned())
            .filter(|json| json.len() <= MAX_PARTIAL_DATA_BYTES);
        let error = self.failure(
            scope,
            Code::UPSTREAM_ERROR,
            "reported errors",
            messages.join("; "),
        );
        Some(
            error
                .with_detail("partial", data.is_some())
                .with_detail("data_json", data_json),
        )
    }

    /// Builds an error that says `what` the API did, followed by the value of `error_message`, or
    /// else by `said`.
    pub(super) fn failure(&self, scope: &Tree, code: Code, what: &str, said: String) -> CallError {
        let found = self
            .error_message
            .as_ref()
            .and_then(|message| message.value(scope).ok());
        let said = found
            .filter(|found| *found != Tree::Null)
            .map_or(said, |found| found.text());
        let host = self.origin.host.as_str();
        let message = match said.trim() {
            "" => format!("{host} {what}"),
            said => format!("{host} {what}: {said}"),
        };
        CallError {
            message,
            ..CallError::new(code, "")
        }
        .with_detail("http_status", status_of(scope))
    }
}

pub(super) fn status_of(scope: &Tree) -> Option<u16> {
    scope.get("status").text().parse().ok()
}

/// Null, false and empty values are falsy, as in JMESPath.
pub(super) fn is_truthy(value: &Tree) -> bool {
    match value {
        Tree::Null | Tree::Bool(false) => false,
        Tree::Bool(true) | Tree::Number(_) => true,
        Tree::String(text) => !text.is_empty(),
        Tree::Array(items) => !items.is_empty(),
        Tree::Object(fields) => !fields.is_empty(),
    }
}

/// The address that a reply's `Link` header calls `next`. An address may itself hold commas and
/// semicolons.
pub(super) fn next_link(headers: &Tree) -> Option<&str> {
    let is_next = |parameter: &str| {
        let Some((name, relations)) = parameter.split_once('=') else {
            return false;
        };
        let mut relations = relations.trim().trim_matches('"').split(' ');
        name.trim().eq_ignore_ascii_case("rel")
            && relations.any(|relation| relation.eq_ignore_ascii_case("next"))
    };
    let mut links = headers
        .get("link")
        .as_str()?
        .split('<')
        .filter_map(|link| link.split_once('>'));
    links
        .find(|(_, parameters)| parameters.split([';', ',']).any(is_next))
        .map(|(address, _)| address)
}

pub(super) fn unexpected_reply_error(why: &TemplateError) -> CallError {
    CallError::new(
        Code::UPSTREAM_ERROR,
        format!("the reply is not as the tool expects it: {why}"),
    )
}

/// Returns a body as text for an error message. An HTML page is reduced to its title.
pub(super) fn body_summary(body: &Tree) -> String {
    let text = if *body == Tree::Null {
        String::new()
    } else {
        body.text()
    };
    if !text.trim_start().starts_with('<') || text.trim_start().starts_with("<?xml") {
        return text;
    }
    text.split_once("<title>")
        .and_then(|(_, rest)| rest.split_once('<'))
        .map_or("an HTML page", |(title, _)| title)
        .to_owned()
}

/// Returns how long to wait, from `Retry-After`, or else from the time at which an exhausted rate
/// limit resets.
pub fn retry_after(headers: &Tree, now: DateTime<Utc>) -> Option<Duration> {
    let header = |name| {
        if let Tree::String(text) = headers.get(name) {
            Some(text.trim())
        } else {
            None
        }
    };
    let until = |at: DateTime<Utc>| (at - now).to_std().unwrap_or_default();
    let seconds = |text: &str| {
        text.bytes()
            .all(|byte| byte.is_ascii_digit())
            .then(|| text.parse::<u64>().ok())?
    };
    let date = |text: &str| {
        let forms = [
            "%a, %d %b %Y %H:%M:%S GMT",
            "%A, %d-%b-%y %H:%M:%S GMT",
            "%a %b %e %H:%M:%S %Y",
            "%Y-%m-%dT%H:%MZ",
        ];
        forms
            .iter()
            .find_map(|form| NaiveDateTime::parse_from_str(text, form).ok())
            .map(|at| at.and_utc())
            .or_else(|| text.parse().ok())
    };
    let asked = header("retry-after").and_then(|text| {
        seconds(text)
            .map(Duration::from_secs)
            .or_else(|| date(text).map(until))
    });
    let renewed = || {
        let text = header("x-ratelimit-reset")
            .filter(|_| header("x-ratelimit-remaining").is_none_or(|left| left == "0"))?;
        match seconds(text) {
            Some(seconds) if seconds < MIN_UNIX_TIMESTAMP => Some(Duration::from_secs(seconds)),
            Some(millis) if millis >= MIN_UNIX_TIMESTAMP * 1000 => {
                DateTime::from_timestamp_millis(millis.try_into().ok()?).map(until)
            }
            Some(epoch) => DateTime::from_timestamp(epoch.try_into().ok()?, 0).map(until),
            None => date(text).map(until),
        }
    };
    asked
        .or_else(renewed)
        .map(|wait| wait.min(Duration::from_secs(u32::MAX.into())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::http_tool::testing::{plan, scope_with};

    #[test]
    fn the_next_link_is_found_however_the_header_is_written() {
        for (header, expected) in [
            (r#"</?a,b;c>; rel="first", </2>; rel="next""#, Some("/2")),
            (r#"</2>; title="more"; REL = Next"#, Some("/2")),
            (r#"</2>; rel="last next""#, Some("/2")),
            (r#"</2>; rel="next-archive", </3>; title="next""#, None),
        ] {
            assert_eq!(
                next_link(&Tree::object([("link", header.into())])),
                expected,
                "{header}"
            );
        }
    }

    #[test]
    fn graphql_errors_of_any_shape_fail_the_call() {
        let plan = plan(json!({"kind": "graphql", "query": "{ a }"}));
        for (errors, expected) in [
            (json!([{"message": "one"}, "two"]), Some("one; two")),
            (json!({"message": "one"}), Some("one")),
            (json!("one"), Some("one")),
            (json!([]), None),
            (json!(null), None),
        ] {
            let scope = scope_with(200, &json!({"data": {"a": null}, "errors": errors}));
            let said = match plan.classify(&scope, Utc::now()) {
                ResponseClass::Success => None,
                ResponseClass::Rejected(error) => {
                    Some(error.message.replace("a.example reported errors: ", ""))
                }
                ResponseClass::RateLimited(_) | ResponseClass::UpstreamFault(_) => {
                    panic!("{errors} is neither")
                }
            };
            assert_eq!(said.as_deref(), expected);
        }
    }

    #[test]
    fn a_wait_is_read_in_each_standard_form_and_junk_is_none() {
        let now = "1994-11-06T08:49:37Z".parse().unwrap();
        for (headers, expected) in [
            (
                json!({"retry-after": "7", "x-ratelimit-reset": "9"}),
                Some(7),
            ),
            (
                json!({"retry-after": "Sun, 06 Nov 1994 08:49:40 GMT"}),
                Some(3),
            ),
            (
                json!({"retry-after": "Sunday, 06-Nov-94 08:49:40 GMT"}),
                Some(3),
            ),
            (json!({"retry-after": "Sun Nov  6 08:49:40 1994"}), Some(3)),
            (
                json!({"retry-after": "Sat, 05 Nov 1994 08:49:40 GMT"}),
                Some(0),
            ),
            (json!({"retry-after": "999999999"}), Some(999_999_999)),
            (json!({"retry-after": "-1"}), None),
            (
                json!({"x-ratelimit-reset": "1000000000000"}),
                Some(215_888_223),
            ),
            (json!({"retry-after": "2.5"}), None),
            (
                json!({"x-ratelimit-reset": "1000000000", "x-ratelimit-remaining": "0"}),
                Some(215_888_223),
            ),
            (
                json!({"x-ratelimit-reset": "1000000000", "x-ratelimit-remaining": "40"}),
                None,
            ),
            (
                json!({"x-ratelimit-reset": "1994-11-06T08:50:00Z"}),
                Some(23),
            ),
            (json!({"x-ratelimit-reset": "1994-11-06T08:50Z"}), Some(23)),
        ] {
            assert_eq!(
                retry_after(&(&headers).into(), now).map(|wait| wait.as_secs()),
                expected,
                "{headers}"
            );
        }
    }
}
