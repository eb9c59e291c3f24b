//! Credentials: how an admin gives one, and how a manifest asks for one.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::request::Secret;
use crate::{Name, words};

words! {
    /// Where in a request the value belongs.
    Kind {
        Bearer = "bearer",
        Header = "header",
        Basic = "basic",
        Query = "query",
        /// An access token goes where `bearer` does.
        Oauth2 = "oauth2",
        /// It signs, and is never sent.
        Webhook = "webhook",
        /// It is only ever exposed to a program as a variable, so it may have several lines.
        Env = "env",
    }
}

/// The body of `PUT /v1/credentials/{name}`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCredential {
    pub kind: Kind,
    /// Each is `HOST`, `HOST:PORT` or `*.NAME`.
    pub hosts: Vec<String>,
    /// For this user's calls alone.
    pub user_id: Option<String>,
    /// Lets the value travel without TLS to a host that is not on loopback.
    #[serde(default)]
    pub allow_http: bool,
    /// The value is an ordinary setting, such as a mode or a path. It is sealed like any other, and never masked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub setting: bool,
    /// Of the header, the query's parameter or the variable.
    pub name: Option<String>,
    pub username: Option<String>,
    /// Also called `token`, `password`, `secret` or `client_secret`.
    #[serde(alias = "token", alias = "password", alias = "secret", alias = "client_secret")]
    pub value: Option<Secret>,
    pub token_url: Option<String>,
    pub client_id: Option<String>,
    /// Where a person consents. Without it or a `refresh_token`, the client's own credentials are the grant.
    pub authorize_url: Option<String>,
    pub refresh_token: Option<Secret>,
    /// As the provider writes it.
    pub scope: Option<String>,
    /// Each user consents for themselves.
    #[serde(default)]
    pub per_user: bool,
    #[serde(default)]
    pub token_request: TokenRequest,
}

words! {
    /// How the client shows itself to the token's address.
    #[derive(Default)]
    TokenRequest {
        /// In a form.
        #[default]
        Form = "form",
        /// By Basic, beside a form.
        Basic = "basic",
        Json = "json",
    }
}

/// A link at which a person gives an `oauth2` credential its grant.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Consent {
    pub consent_url: String,
    /// What the provider must know as the client's.
    pub redirect_uri: String,
}

/// All that can be read back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CredentialInfo {
    pub name: String,
    pub user_id: Option<String>,
    pub kind: Kind,
    pub hosts: Vec<String>,
    pub updated_at: DateTime<Utc>,
}

/// One entry of `permissions.credentials`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "expected a credential's name, or {name, env, expose}")]
pub enum CredentialUse {
    Named(Name),
    Detailed {
        name: Name,
        /// The variable that holds it. `TOOLBUS_CREDENTIAL_` and the name in capitals when absent.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        env: Option<String>,
        /// Gives the tool the value itself, and not a placeholder.
        #[serde(default)]
        expose: bool,
    },
}

impl CredentialUse {
    pub fn name(&self) -> &str {
        let (Self::Named(name) | Self::Detailed { name, .. }) = self;
        name
    }

    pub fn is_exposed(&self) -> bool {
        matches!(self, Self::Detailed { expose: true, .. })
    }

    pub fn variable(&self) -> String {
        match self {
            Self::Detailed { env: Some(variable), .. } => variable.clone(),
            _ => format!("TOOLBUS_CREDENTIAL_{}", self.name().to_uppercase().replace('-', "_")),
        }
    }

    /// It is no secret: only the proxy of a call that has this credential gives it a meaning. No placeholder holds
    /// another, and it is the same in every call, so a warm parent may read it at import.
    pub fn placeholder(&self) -> String {
        format!("toolbus.{}.placeholder", self.name())
    }
}
