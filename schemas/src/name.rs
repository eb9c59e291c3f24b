//! Names of tenants, tools and pools, and the ids of agents, users and projects.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::MAX_ID_BYTES;
use crate::{CallError, Code, excerpt};

/// 1 to 64 letters, digits, `_` or `-`: safe in a routing key, a Redis key, a path and every model
/// API.
#[derive(
    Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "String")]
#[schemars(extend("pattern" = "^[A-Za-z0-9_-]{1,64}$"))]
pub struct Name(String);

impl Name {
    pub fn is_valid(text: &str) -> bool {
        (1..=64).contains(&text.len())
            && text
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    }

    pub fn default_pool() -> Self {
        Self("default".to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if Self::is_valid(&text) {
            Ok(Self(text))
        } else {
            Err(format!(
                "{:?} is not a valid name: use 1 to 64 letters, digits, `_` or `-`",
                excerpt(&text, 80)
            ))
        }
    }
}

impl std::str::FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_owned().try_into()
    }
}

impl std::ops::Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// Checks an optional id of an agent, a user, a project or a token.
pub fn check_id(field: &str, id: Option<&str>) -> Result<(), CallError> {
    if id.is_some_and(|id| !(1..=MAX_ID_BYTES).contains(&id.len()) || id.contains(char::is_control))
    {
        let problem = format!("must be 1 to {MAX_ID_BYTES} bytes with no control character");
        return Err(CallError::for_field(Code::MALFORMED, field, problem));
    }
    Ok(())
}
