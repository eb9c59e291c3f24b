//! Parses the reply of a provider's token endpoint.

use chrono::Utc;
use serde_json::{Map, Value};
use toolbus_schemas::json::Tree;
use toolbus_schemas::request::Secret;
use url::form_urlencoded;

use crate::postgres::grants::Tokens;

/// The error codes for a grant that has ended: the standard's, then GitHub's, and then Slack's.
const GRANT_ENDED_CODES: [&str; 5] = [
    "invalid_grant",
    "bad_refresh_token",
    "invalid_refresh_token",
    "token_revoked",
    "token_expired",
];
/// The error codes for a temporary failure of the provider: the standard's, and then Slack's.
const TRANSIENT_CODES: [&str; 8] = [
    "server_error",
    "temporarily_unavailable",
    "slow_down",
    "internal_error",
    "fatal_error",
    "service_unavailable",
    "request_timeout",
    "ratelimited",
];

pub(super) struct TokenReply {
    pub status: u16,
    fields: Tree,
}

/// Why a reply holds no token. Each variant has only the error's code, since its description may
/// quote a token.
#[derive(Debug, PartialEq)]
pub(super) enum TokenRefusal {
    /// Only a new consent can fix this.
    GrantEnded(String),
    /// A later request may succeed.
    Transient(Option<String>),
    /// The client's secret or settings are wrong, which no consent would fix.
    Other(String),
}

impl TokenReply {
    pub(super) fn parse(status: u16, body: &[u8]) -> Self {
        // Some providers answer with a form.
        let form = || {
            form_urlencoded::parse(body)
                .map(|(name, value)| (name.into_owned(), value.into()))
                .collect()
        };
        let fields: Map<String, Value> = serde_json::from_slice(body).unwrap_or_else(|_| form());
        Self {
            status,
            fields: (&Value::Object(fields)).into(),
        }
    }

    pub(super) fn tokens(&self) -> Option<Tokens> {
        self.tokens_in(&self.fields)
    }

    /// Returns the tokens of the person who consented, which Slack sends beside those of the app's
    /// bot.
    pub(super) fn user_tokens(&self) -> Option<Tokens> {
        self.tokens_in(self.fields.get("authed_user"))
    }

    fn tokens_in(&self, fields: &Tree) -> Option<Tokens> {
        let token = |name| match fields.get(name) {
            Tree::String(text) if !text.is_empty() && !text.contains(char::is_control) => {
                Some(Secret::from(text))
            }
            _ => None,
        };
        let access_token = token("access_token").filter(|_| (200..300).contains(&self.status))?;
        let life = fields
            .get("expires_in")
            .text()
            .parse::<f64>()
            .ok()
            .filter(|seconds| (0.001..1e10).contains(seconds));
        let renew_after_ms = |seconds: f64| ((seconds - (seconds / 2.0).min(60.0)) * 1000.0) as i64;
        let renew_at = life.map(|seconds| Utc::now().timestamp_millis() + renew_after_ms(seconds));
        Some(Tokens {
            access_token,
            refresh_token: token("refresh_token"),
            renew_at,
        })
    }

    /// Classifies the reply's error. The status is not enough, since some providers send errors
    /// with 200.
    pub(super) fn refusal(&self) -> TokenRefusal {
        let Some(error) = self.fields.get("error").as_str() else {
            return TokenRefusal::Transient(None);
        };
        let is_code = error.len() <= 40
            && error
                .bytes()
                .all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        let reason = if is_code { error } else { "an error" }.to_owned();
        // Atlassian reports an ended grant as `unauthorized_client`, with this description.
        let names_the_token =
            self.fields.get("error_description").as_str() == Some("refresh_token is invalid");
        if self.status >= 500 || self.status == 429 || TRANSIENT_CODES.contains(&error) {
            TokenRefusal::Transient(Some(reason))
        } else if GRANT_ENDED_CODES.contains(&error) || names_the_token {
            TokenRefusal::GrantEnded(reason)
        } else {
            TokenRefusal::Other(reason)
        }
    }
}
