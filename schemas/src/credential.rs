//! Credentials: how an admin gives one, how a manifest asks for one, and where its value may go.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::form_urlencoded::byte_serialize;

use crate::masking::SHORTEST_SECRET;
use crate::nesting::MOST_PERMISSIONS;
use crate::network::HostRule;
use crate::request::Secret;
use crate::{CallError, Code, Name, check_id, words};

const SECRET_BYTES: usize = 16 * 1024;
/// The proxy sets these, or they say where a message ends.
const RESERVED_HEADERS: [&str; 4] = ["host", "content-length", "transfer-encoding", "connection"];

words! {
    /// Where in a request the value belongs.
    Kind {
        Bearer = "bearer",
        Header = "header",
        Basic = "basic",
        Query = "query",
    }
}

/// The body of `PUT /v1/credentials/{name}`.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// Of the header, or of the query's parameter.
    pub name: Option<String>,
    pub username: Option<String>,
    #[serde(alias = "token", alias = "password")]
    pub value: Secret,
}

/// What is sealed. The hosts are inside, so whoever can write to the database cannot aim the value elsewhere.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credential {
    pub kind: Kind,
    pub hosts: Vec<HostRule>,
    pub allow_http: bool,
    /// The header, or the query's parameter.
    pub place: String,
    username: String,
    pub value: Secret,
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

impl TryFrom<NewCredential> for Credential {
    type Error = CallError;

    fn try_from(new: NewCredential) -> Result<Self, CallError> {
        let bad = |field, problem: &str| CallError::at(Code::MALFORMED, field, problem);
        let NewCredential { kind, hosts, user_id, allow_http, name, username, value } = new;
        check_id("user_id", user_id.as_deref())?;
        let hosts =
            hosts.iter().map(|host| host.parse().map_err(|why: String| bad("hosts", &format!("is wrong: {why}"))));
        let hosts: Vec<HostRule> = hosts.collect::<Result<_, _>>()?;
        if !(1..=MOST_PERMISSIONS).contains(&hosts.len()) || hosts.iter().any(|rule| rule.host.as_str() == "*") {
            return Err(bad("hosts", &format!("must list 1 to {MOST_PERMISSIONS} hosts, and not `*`")));
        }
        let secret = value.reveal();
        if !(SHORTEST_SECRET..=SECRET_BYTES).contains(&secret.len()) || secret.contains(char::is_control) {
            let problem = format!("must be {SHORTEST_SECRET} to {SECRET_BYTES} bytes with no control character");
            return Err(bad("value", &problem));
        }
        let place = match (kind, name) {
            (Kind::Bearer | Kind::Basic, None) => "authorization".to_owned(),
            (Kind::Bearer | Kind::Basic, Some(_)) => return Err(bad("name", "is only for `header` and `query`")),
            (Kind::Header, Some(name))
                if Name::is_valid(&name) && !RESERVED_HEADERS.contains(&&*name.to_lowercase()) =>
            {
                name.to_lowercase()
            }
            (Kind::Query, Some(name)) if (1..=64).contains(&name.len()) => name,
            (Kind::Header | Kind::Query, _) => {
                return Err(bad("name", "must name the query's parameter, or a header other than Host and its kin"));
            }
        };
        check_id("username", username.as_deref().filter(|name| !name.is_empty()))?;
        if (kind == Kind::Basic) != username.as_ref().is_some_and(|name| !name.contains(':')) {
            return Err(bad("username", "is required for `basic` and for no other kind, and holds no `:`"));
        }
        Ok(Self { kind, hosts, allow_http, place, username: username.unwrap_or_default(), value })
    }
}

impl Credential {
    /// What goes in its place.
    pub fn as_sent(&self) -> String {
        let secret = self.value.reveal();
        match self.kind {
            Kind::Bearer => format!("Bearer {secret}"),
            Kind::Header => secret.to_owned(),
            Kind::Basic => format!("Basic {}", self.basic()),
            Kind::Query => byte_serialize(secret.as_bytes()).collect(),
        }
    }

    /// The spellings in which a host may send it back.
    pub fn spellings(&self) -> Vec<String> {
        let mut spellings = crate::masking::spellings(self.value.reveal());
        spellings.extend((self.kind == Kind::Basic).then(|| self.basic()));
        spellings
    }

    pub fn is_for(&self, target: &HostRule) -> bool {
        self.hosts.iter().any(|host| host.covers(target))
    }

    /// A placeholder must be of use at one of the tool's hosts. A tool that holds the value may reach no others.
    pub fn check(&self, asked: &CredentialUse, network: &[HostRule]) -> Result<(), CallError> {
        let meets = |rule: &HostRule| self.hosts.iter().any(|host| host.overlaps(rule));
        let problem = match network.iter().find(|rule| !self.is_for(rule)) {
            Some(wider) if asked.is_exposed() => format!("may not be exposed to a tool that can reach {wider}"),
            _ if asked.is_exposed() || network.iter().any(meets) => return Ok(()),
            _ => "is for none of the hosts in the tool's `permissions.network`".to_owned(),
        };
        let message = format!("the credential `{}` {problem}", asked.name());
        Err(CallError::new(Code::CREDENTIAL_DENIED, message).with("credential", asked.name()))
    }

    fn basic(&self) -> String {
        BASE64_STANDARD.encode(format!("{}:{}", self.username, self.value.reveal()))
    }
}

pub fn missing(name: &str) -> CallError {
    let message = format!("the tool needs the credential `{name}`: an admin must store it for the tenant or this user");
    CallError::new(Code::CREDENTIAL_MISSING, message).with("credential", name)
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
