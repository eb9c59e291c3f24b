//! What toolbus says and decides: messages, manifests, error codes and the state machine. Nothing here does I/O.

mod adf;
pub mod api;
pub mod artifact;
pub mod audit;
pub mod bridge;
pub mod capability;
pub mod channel;
pub mod credential;
pub mod delay;
mod error;
pub mod event;
pub mod export;
pub mod json;
pub mod limits;
pub mod machine;
pub mod manifest;
pub mod masking;
pub mod mcp;
pub mod model_api;
mod name;
pub mod nesting;
pub mod network;
mod number;
pub mod openapi;
mod repair;
pub mod request;
pub mod response;
pub mod sensitive;
pub mod size;
pub mod template;
pub mod topology;
pub mod upstream;
pub mod validation;
pub mod version;
pub mod workflow;

pub use error::{CallError, Code};
pub use event::Event;
pub use json::Json;
pub use manifest::Manifest;
pub use name::{Name, check_id, excerpt, nearest};
pub use repair::escape as escape_pointer;
pub use request::{AgentContext, Request};
pub use response::{Outcome, Response, Status};

#[derive(Debug, thiserror::Error)]
#[error("expected one of: {}", .0.join(", "))]
pub struct UnknownWord(&'static [&'static str]);

/// Declares an enum whose variants each have one word, the same in JSON, SQL and flags.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident = $word:literal,)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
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
            type Error = $crate::UnknownWord;

            fn try_from(word: String) -> Result<Self, $crate::UnknownWord> {
                word.parse()
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::UnknownWord;

            fn from_str(word: &str) -> Result<Self, Self::Err> {
                match word {
                    $($word => Ok(Self::$variant),)+
                    _ => Err($crate::UnknownWord(&[$($word),+])),
                }
            }
        }
    };
}
pub(crate) use words;

/// The same cases on every run, so that a property test cannot be flaky.
#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
