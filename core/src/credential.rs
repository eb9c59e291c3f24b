//! The rules for credentials: what an admin may store, which tools may use one, and where its value
//! may be sent.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use toolbus_schemas::credential::{CredentialUse, Kind, NewCredential, TokenRequest};
use toolbus_schemas::network::{self, HostRule};
use toolbus_schemas::request::Secret;
use toolbus_schemas::resources::MAX_PERMISSIONS;
use toolbus_schemas::{CallError, Code, Manifest, Name, check_id, manifest};
use url::Url;
use url::form_urlencoded::byte_serialize;

use crate::http_tool::RESERVED_HEADERS;

const MAX_SECRET_BYTES: usize = 16 * 1024;
/// A shorter value, such as `admin`, would match ordinary text, so it is masked only in its wire
/// form.
pub const MIN_MASKED_BYTES: usize = 8;
const MIN_WIRE_FORM_BYTES: usize = 4;

/// An OAuth client. Its client secret is the credential's value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OauthClient {
    pub token_url: String,
    pub client_id: String,
    pub authorize_url: Option<String>,
    /// Used until a grant has replaced it.
    pub refresh_token: Option<Secret>,
    pub scope: Option<String>,
    pub per_user: bool,
    pub token_request: TokenRequest,
}

fn oauth_client(new: &NewCredential) -> Result<Option<OauthClient>, CallError> {
    let bad = |field, problem: &str| CallError::for_field(Code::MALFORMED, field, problem);
    let NewCredential {
        token_url,
        client_id,
        authorize_url,
        refresh_token,
        scope,
        per_user,
        token_request,
        ..
    } = new.clone();
    if new.kind != Kind::Oauth2 {
        let has_any = [&token_url, &client_id, &authorize_url, &scope]
            .into_iter()
            .any(Option::is_some)
            || refresh_token.is_some()
            || per_user;
        return if has_any {
            Err(bad("kind", "must be `oauth2` for these fields"))
        } else {
            Ok(None)
        };
    }
    for (field, url) in [("token_url", &token_url), ("authorize_url", &authorize_url)] {
        let is_safe = |url: &String| {
            Url::parse(url).is_ok_and(|url| {
                network::target(&url).is_some() && (new.allow_http || is_secure_transport(&url))
            })
        };
        if !url.iter().all(is_safe) {
            return Err(bad(field, "must be an https:// URL"));
        }
    }
    if per_user && (authorize_url.is_none() || refresh_token.is_some() || new.user_id.is_some()) {
        return Err(bad(
            "per_user",
            "needs `authorize_url`, and no `refresh_token` or `user_id`",
        ));
    }
    let (token_url, client_id) = token_url
        .zip(client_id)
        .ok_or_else(|| bad("token_url", "and `client_id` are required"))?;
    Ok(Some(OauthClient {
        token_url,
        client_id,
        authorize_url,
        refresh_token,
        scope,
        per_user,
        token_request,
    }))
}

/// Whether traffic to `url` is safe from eavesdropping: it uses HTTPS, or stays on loopback.
pub fn is_secure_transport(url: &Url) -> bool {
    let is_loopback = |rule: HostRule| {
        rule.host
            .address()
            .map_or(rule.host.as_str() == "localhost", |address| {
                address.is_loopback()
            })
    };
    url.scheme() == "https" || network::target(url).is_some_and(is_loopback)
}

/// A credential in the form that is encrypted and stored. The hosts are encrypted with it, so that
/// someone who can write to the database cannot redirect the value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credential {
    pub kind: Kind,
    pub hosts: Vec<HostRule>,
    pub allow_http: bool,
    /// Whether the value is an ordinary setting, which is not masked.
    #[serde(default)]
    setting: bool,
    /// The name of the header, the query parameter or the variable.
    pub place: String,
    username: String,
    pub value: Secret,
    #[serde(default)]
    pub oauth: Option<OauthClient>,
}

impl TryFrom<NewCredential> for Credential {
    type Error = CallError;

    fn try_from(new: NewCredential) -> Result<Self, CallError> {
        let bad = |field, problem: &str| CallError::for_field(Code::MALFORMED, field, problem);
        let oauth = oauth_client(&new)?;
        let NewCredential {
            kind,
            hosts,
            user_id,
            allow_http,
            setting,
            name,
            username,
            value,
            ..
        } = new;
        // A public client has no secret.
        let value = value
            .or(oauth.as_ref().map(|_| "".into()))
            .ok_or_else(|| bad("value", "is required"))?;
        check_id("user_id", user_id.as_deref())?;
        let hosts = hosts.iter().map(|host| {
            host.parse()
                .map_err(|why: String| bad("hosts", &format!("is wrong: {why}")))
        });
        let hosts: Vec<HostRule> = hosts.collect::<Result<_, _>>()?;
        if !(1..=MAX_PERMISSIONS).contains(&hosts.len())
            || hosts.iter().any(|rule| rule.host.as_str() == "*")
        {
            return Err(bad(
                "hosts",
                &format!("must list 1 to {MAX_PERMISSIONS} hosts, and not `*`"),
            ));
        }
        let secret = value.reveal();
        let shortest = if oauth.is_some() || setting { 0 } else { 1 };
        let is_refused = |letter: char| {
            if kind == Kind::Env {
                letter == '\0'
            } else {
                letter.is_control()
            }
        };
        if !(shortest..=MAX_SECRET_BYTES).contains(&secret.len()) || secret.contains(is_refused) {
            return Err(bad(
                "value",
                &format!("must be 1 to {MAX_SECRET_BYTES} bytes with no control character"),
            ));
        }
        if setting && !matches!(kind, Kind::Header | Kind::Query | Kind::Env) {
            return Err(bad("setting", "is only for `header`, `query` and `env`"));
        }
        let place = match (kind, name) {
            (Kind::Bearer | Kind::Basic | Kind::Oauth2 | Kind::Webhook, None) => {
                "authorization".to_owned()
            }
            (Kind::Bearer | Kind::Basic | Kind::Oauth2 | Kind::Webhook, Some(_)) => {
                return Err(bad("name", "is only for `header`, `query` and `env`"));
            }
            (Kind::Header, Some(name))
                if Name::is_valid(&name) && !RESERVED_HEADERS.contains(&&*name.to_lowercase()) =>
            {
                name.to_lowercase()
            }
            (Kind::Query, Some(name)) if (1..=64).contains(&name.len()) => name,
            (Kind::Env, Some(name)) if is_variable_name(&name) => name,
            (Kind::Header | Kind::Query | Kind::Env, _) => {
                let problem = "must name the query's parameter, the variable, or a header other \
                    than Host and its kin";
                return Err(bad("name", problem));
            }
        };
        check_id(
            "username",
            username.as_deref().filter(|name| !name.is_empty()),
        )?;
        if (kind == Kind::Basic) != username.as_ref().is_some_and(|name| !name.contains(':')) {
            return Err(bad(
                "username",
                "is required for `basic` and for no other kind, and holds no `:`",
            ));
        }
        let credential = Self {
            kind,
            hosts,
            allow_http,
            setting,
            place,
            username: username.unwrap_or_default(),
            value,
            oauth,
        };
        if kind == Kind::Webhook && !(24..=64).contains(&credential.signing_key().len()) {
            return Err(bad(
                "secret",
                "must be `whsec_` and 24 to 64 bytes in base64",
            ));
        }
        Ok(credential)
    }
}

impl Credential {
    /// Returns the text to put in the header or the query parameter.
    pub fn wire_value(&self) -> String {
        let secret = self.value.reveal();
        match self.kind {
            Kind::Bearer => format!("Bearer {secret}"),
            // None of these values is sent to the credential's hosts.
            Kind::Oauth2 | Kind::Webhook | Kind::Env => String::new(),
            Kind::Header => secret.to_owned(),
            Kind::Basic => format!("Basic {}", self.basic_auth_token()),
            Kind::Query => byte_serialize(secret.as_bytes()).collect(),
        }
    }

    /// Returns the decoded signing key of a `webhook` credential.
    pub fn signing_key(&self) -> Vec<u8> {
        BASE64_STANDARD
            .decode(self.value.reveal().trim_start_matches("whsec_"))
            .unwrap_or_default()
    }

    /// Turns an `oauth2` credential into a bearer credential with this access token.
    pub fn with_access_token(self, access_token: Secret) -> Self {
        Self {
            kind: Kind::Bearer,
            value: access_token,
            oauth: None,
            ..self
        }
    }

    /// Returns every spelling of the value that must be masked. A short value is masked only in the
    /// forms in which it is sent.
    pub fn masked_spellings(&self) -> Vec<String> {
        let secret = self.value.reveal();
        if self.setting || secret.is_empty() {
            return Vec::new();
        }
        if secret.len() < MIN_MASKED_BYTES {
            return self
                .wire_forms()
                .into_iter()
                .filter(|form| form.len() >= MIN_WIRE_FORM_BYTES)
                .collect();
        }
        let mut spellings = crate::redaction::masking::encoded_forms(secret);
        spellings.extend((self.kind == Kind::Basic).then(|| self.basic_auth_token()));
        spellings
    }

    fn wire_forms(&self) -> Vec<String> {
        let place = &self.place;
        let secret = self.value.reveal();
        match self.kind {
            Kind::Basic => vec![self.basic_auth_token()],
            Kind::Bearer => vec![self.wire_value()],
            Kind::Header => {
                let capitalised: Vec<_> = place.split('-').map(capitalise).collect();
                vec![
                    format!("{place}: {secret}"),
                    format!("{}: {secret}", capitalised.join("-")),
                ]
            }
            Kind::Query => crate::redaction::masking::encoded_forms(secret)
                .iter()
                .map(|value| format!("{place}={value}"))
                .collect(),
            Kind::Env => vec![format!("{place}={secret}")],
            Kind::Oauth2 | Kind::Webhook => Vec::new(),
        }
    }

    pub fn allows_host(&self, target: &HostRule) -> bool {
        self.hosts.iter().any(|host| host.covers(target))
    }

    /// Checks that `tool` may use this credential. With a placeholder, the credential must apply to
    /// at least one of the tool's hosts. With the value exposed, it must apply to all of them.
    pub fn check_use(&self, asked: &CredentialUse, tool: &Manifest) -> Result<(), CallError> {
        let mut network = tool.hosts();
        let is_webhook = tool
            .run
            .api()
            .is_some_and(|api| api.kind == manifest::Kind::Webhook);
        if tool.run.endpoint().is_some() {
            // The credential is sent only to the API's own host, which is listed first.
            network.truncate(1);
        }
        let meets = |rule: &HostRule| self.hosts.iter().any(|host| host.overlaps(rule));
        let problem = match network.iter().find(|rule| !self.allows_host(rule)) {
            _ if is_webhook != (self.kind == Kind::Webhook) => {
                "is of the wrong kind: `webhook` is for webhooks, and for nothing else".to_owned()
            }
            _ if self.kind == Kind::Env && !asked.is_exposed() => {
                "is of the kind `env`, which only a program can take, with `expose: true`"
                    .to_owned()
            }
            Some(wider) if asked.is_exposed() => {
                format!("may not be exposed to a tool that can reach {wider}")
            }
            _ if asked.is_exposed() || network.iter().any(meets) => return Ok(()),
            _ => {
                let list = |rules: &[HostRule]| {
                    rules
                        .iter()
                        .map(ToString::to_string)
                        .collect::<Vec<_>>()
                        .join(", ")
                };
                format!(
                    "is for none of the tool's hosts: it is for {}, and the tool has {}",
                    list(&self.hosts),
                    list(&network)
                )
            }
        };
        let message = format!("the credential `{}` {problem}", asked.name());
        Err(CallError::new(Code::CREDENTIAL_DENIED, message)
            .with_detail("credential", asked.name()))
    }

    fn basic_auth_token(&self) -> String {
        BASE64_STANDARD.encode(format!("{}:{}", self.username, self.value.reveal()))
    }
}

/// Whether a program's variable may have this name.
pub fn is_variable_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn capitalise(word: &str) -> String {
    let mut letters = word.chars();
    letters
        .next()
        .map(|first| first.to_ascii_uppercase())
        .into_iter()
        .chain(letters)
        .collect()
}

pub fn missing_error(name: &str) -> CallError {
    let message = format!(
        "the tool needs the credential `{name}`: an admin must store it for the tenant or this \
         user, with `toolbus credential set {name}`"
    );
    CallError::new(Code::CREDENTIAL_MISSING, message).with_detail("credential", name)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn credential(mut fields: Value) -> Result<Credential, CallError> {
        fields["hosts"] = json!(["api.example"]);
        serde_json::from_value::<NewCredential>(fields)
            .unwrap()
            .try_into()
    }

    #[test]
    fn a_short_value_is_masked_only_as_it_travels_and_a_setting_never() {
        for (fields, expected) in [
            (
                json!({"kind": "basic", "username": "svc", "value": "admin"}),
                &["c3ZjOmFkbWlu"][..],
            ),
            (json!({"kind": "bearer", "value": "test"}), &["Bearer test"]),
            (
                json!({"kind": "header", "name": "X-KEY", "value": "1"}),
                &["x-key: 1", "X-Key: 1"],
            ),
            (
                json!({"kind": "query", "name": "key", "value": "a b"}),
                &["key=a b", "key=a%20b", "key=a+b"],
            ),
            (
                json!({"kind": "env", "name": "DB_PW", "value": "admin"}),
                &["DB_PW=admin"],
            ),
            (
                json!({"kind": "env", "name": "DB_PW", "value": "12345678"}),
                &["12345678"],
            ),
            (
                json!({"kind": "env", "name": "ROOT", "value": "/srv/long/path", "setting": true}),
                &[],
            ),
        ] {
            assert_eq!(credential(fields).unwrap().masked_spellings(), expected);
        }
    }

    #[test]
    fn only_a_variable_may_have_lines_and_only_a_setting_may_be_empty() {
        for (fields, is_stored) in [
            (
                json!({"kind": "env", "name": "PEM", "value": "one\ntwo"}),
                true,
            ),
            (
                json!({"kind": "header", "name": "X-Key", "value": "one\ntwo"}),
                false,
            ),
            (
                json!({"kind": "env", "name": "A", "value": "", "setting": true}),
                true,
            ),
            (json!({"kind": "bearer", "value": ""}), false),
            (
                json!({"kind": "bearer", "value": "a long token", "setting": true}),
                false,
            ),
        ] {
            assert_eq!(credential(fields.clone()).is_ok(), is_stored, "{fields}");
        }
    }
}
