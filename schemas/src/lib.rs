//! The wire contract: requests, responses, events, errors, manifests and the bodies of the HTTP
//! routes.

pub mod api;
pub mod artifact;
pub mod audit;
pub mod bridge;
pub mod capability;
pub mod credential;
mod error;
pub mod event;
pub mod export;
pub mod json;
pub mod limits;
pub mod manifest;
pub mod mcp;
pub mod model_api;
mod name;
pub mod network;
pub mod request;
pub mod resources;
pub mod response;
pub mod size;
#[cfg(feature = "sqlx")]
mod sql;
pub mod sse;
pub mod state;
mod status;
mod tenant_id;
#[cfg(test)]
mod testing;
mod text;
pub mod topology;
pub mod version;
pub mod workflow;

pub use error::{CallError, Code};
pub use event::Event;
pub use json::Json;
pub use manifest::Manifest;
pub use name::{Name, check_id};
pub use request::{AgentContext, Request};
pub use response::{Outcome, Response};
pub use status::Status;
pub use tenant_id::TenantId;
pub use text::{closest_match, excerpt};

#[derive(Debug, thiserror::Error)]
#[error("expected one of: {}", .0.join(", "))]
pub struct UnknownVariant(pub &'static [&'static str]);

/// Declares an enum whose variants each have one string form, used alike in JSON, SQL and
/// command-line flags.
#[macro_export]
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident = $word:literal,)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $(#[$doc])*
        pub enum $name { $($(#[$meta])* #[serde(rename = $word)] $variant,)+ }

        impl $name {
            pub const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(self.as_str())
            }
        }

        impl TryFrom<String> for $name {
            type Error = $crate::UnknownVariant;

            fn try_from(word: String) -> Result<Self, $crate::UnknownVariant> {
                word.parse()
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::UnknownVariant;

            fn from_str(word: &str) -> Result<Self, Self::Err> {
                match word {
                    $($word => Ok(Self::$variant),)+
                    _ => Err($crate::UnknownVariant(&[$($word),+])),
                }
            }
        }
    };
}
