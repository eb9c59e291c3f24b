//! Credentials: how an admin stores one, and how a manifest asks for one.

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
        /// Signs webhooks, and is never sent.
        Webhook = "webhook",
        /// Is only ever exposed to a program as an environment variable, so it may have several
        /// lines.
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
    /// Restricts the credential to this user's calls.
    pub user_id: Option<String>,
    /// Lets the value travel without TLS to a host that is not on loopback.
    #[serde(default)]
    pub allow_http: bool,
    /// The value is an ordinary setting, such as a mode or a path. It is sealed like any other, and
    /// never masked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub setting: bool,
    /// The name of the header, the query parameter or the variable.
    pub name: Option<String>,
    pub username: Option<String>,
    /// Also called `token`, `password`, `secret` or `client_secret`.
    #[serde(
        alias = "token",
        alias = "password",
        alias = "secret",
        alias = "client_secret"
    )]
    pub value: Option<Secret>,
    pub token_url: Option<String>,
    pub client_id: Option<String>,
    /// The URL at which a person gives consent. Without this or a `refresh_token`, the client
    /// credentials grant is used.
    pub authorize_url: Option<String>,
    pub refresh_token: Option<Secret>,
    /// The OAuth scope, as the provider writes it.
    pub scope: Option<String>,
    /// Each user consents for themselves.
    #[serde(default)]
    pub per_user: bool,
    #[serde(default)]
    pub token_request: TokenRequest,
}

words! {
    /// How the OAuth client authenticates to the token endpoint.
    #[derive(Default)]
    TokenRequest {
        /// In the form body.
        #[default]
        Form = "form",
        /// With HTTP Basic authentication, alongside a form body.
        Basic = "basic",
        Json = "json",
    }
}

/// A link at which a person authorises an `oauth2` credential.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Consent {
    pub consent_url: String,
    /// The redirect URI that must be registered with the provider.
    pub redirect_uri: String,
}

/// The parts of a credential that can be read back. The value is never among them.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CredentialInfo {
    pub name: String,
    pub user_id: Option<String>,
    pub kind: Kind,
    pub hosts: Vec<String>,
    pub updated_at: DateTime<Utc>,
}

/// One entry of `permissions.credentials`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a credential's name, or {name, env, expose}"
)]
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
            Self::Detailed {
                env: Some(variable),
                ..
            } => variable.clone(),
            _ => format!(
                "TOOLBUS_CREDENTIAL_{}",
                self.name().to_uppercase().replace('-', "_")
            ),
        }
    }

    /// Returns the text that a tool sends in place of the value.
    ///
    /// It is not secret: only the proxy of a call that has this credential replaces it. No
    /// placeholder contains another. It is the same in every call, so a warm parent process may
    /// read it at import.
    pub fn placeholder(&self) -> String {
        format!("toolbus.{}.placeholder", self.name())
    }
}
