//! How a tool calls an outside API: the `run` of the kinds `http`, `graphql` and `webhook`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Kind;
use crate::manifest::{Styles, is_default};
use crate::{Name, words};

/// How to call an API. Strings may contain `${...}` expressions. Those that build the request can
/// read `parameters` and `context`, and those that handle the reply can also read `body`, `status`
/// and `headers`.
#[derive(Clone, Debug, PartialEq)]
pub struct Api {
    pub kind: Kind,
    pub url: String,
    pub method: Option<String>,
    pub query: Option<Value>,
    pub variables: Option<Value>,
    pub headers: Option<Value>,
    pub body: Option<Value>,
    pub encoding: Encoding,
    pub styles: Styles,
    pub credential: Option<Name>,
    pub idempotency_header: Option<Name>,
    pub result: Option<Value>,
    pub error_when: Option<String>,
    pub error_message: Option<String>,
    pub credential_refused_when: Option<String>,
    pub rate_limited_when: Option<String>,
    pub rate_limited_seconds: Option<u32>,
    pub rate_limit_bucket: Option<Name>,
    pub next: Option<String>,
    pub paginate: Option<Paginate>,
    pub await_callback: bool,
}

words! {
    #[derive(Default)]
    Encoding {
        #[default]
        Json = "json",
        Form = "form",
        Multipart = "multipart",
        /// Sends a string or an artifact unchanged.
        Raw = "raw",
        /// `raw` for a string or an artifact, `multipart` for fields that hold an artifact, and
        /// otherwise `json`.
        Auto = "auto",
    }
}

impl Encoding {
    /// Whether an artifact reference is replaced by the artifact's content.
    pub fn takes_files(self) -> bool {
        matches!(self, Self::Multipart | Self::Raw | Self::Auto)
    }
}

words! {
    Paging {
        Link = "link",
        Cursor = "cursor",
        Offset = "offset",
    }
}

/// Fetches page after page, and joins their items.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Paginate {
    pub by: Paging,
    /// An expression that finds a page's items. `body` when absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub items: Option<String>,
    /// For `offset`: an expression that finds the rows that the offset counts. When absent, the
    /// list that `items` starts from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rows: Option<String>,
    /// An expression that finds the next link or cursor, or for `offset` whether more follows. For
    /// `link` it defaults to the `Link` header.
    #[serde(default, skip_serializing_if = "is_default")]
    pub next: Option<String>,
    /// The parameter that carries the cursor or the offset. With `link`, only this part of the
    /// link's query is used.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameter: Option<String>,
    /// The parameter is a field of the body, and not of the query.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_body: bool,
    /// For `link` without `parameter`: an expression that gives the `next` of an earlier call, from
    /// which this call continues.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: Option<String>,
    /// An expression that is true when the API has left out items that no later page holds.
    #[serde(default, skip_serializing_if = "is_default")]
    pub incomplete_when: Option<String>,
    /// 10 when absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_pages: Option<u32>,
    /// A number, or an expression that gives one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_items: Option<Value>,
}
