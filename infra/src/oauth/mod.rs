//! Gets and renews the access tokens of `oauth2` credentials.
//!
//! Only one process at a time renews a grant, and the new tokens are stored before anybody uses them.

mod reply;

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use chrono::Utc;
use reqwest::Method;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolbus_core::credential::OauthClient;
use toolbus_schemas::credential::{Consent, TokenRequest};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::request::Secret;
use toolbus_schemas::{CallError, Code};
use url::{Url, form_urlencoded};
use uuid::Uuid;

use self::reply::{Refusal, TokenReply};
use crate::crypto::vault;
use crate::egress::{self, Outside, Trouble};
use crate::postgres::credentials::{self, Place, Stored};
use crate::postgres::grants::{self, Grant, GrantId, Tokens};
use crate::postgres::{Store, StoreError};

pub const CALLBACK_PATH: &str = "/v1/oauth/callback";
const TOKEN_DEADLINE: Duration = Duration::from_secs(15);
const LEASE: Duration = Duration::from_secs(25);
const LOOK_EVERY: Duration = Duration::from_millis(100);
const REPLY_BYTES: usize = 128 * 1024;
const CONSENT_SECONDS: i64 = 3600;
const STATE: &[u8] = b"consent";

/// Gets access tokens for one grant of one `oauth2` credential.
#[derive(Clone)]
pub struct Client {
    store: Store,
    outside: Outside,
    place: Place,
    pub grant: GrantId,
    settings: OauthClient,
    secret: Secret,
    redirect_uri: String,
}

/// The OAuth `state` parameter. It travels encrypted through the provider, so the coordinator that receives the callback needs nothing stored.
#[derive(Serialize, Deserialize)]
pub struct State {
    pub place: Place,
    pub grant: GrantId,
    replaces: Uuid,
    verifier: String,
    public_url: String,
    expires_at: i64,
}

/// How long a new grant lasts.
pub enum GrantLife {
    /// The grant has a refresh token.
    Renewable,
    /// The grant has no refresh token, and its access token expires after this long.
    Limited(Duration),
    /// The grant has no refresh token, and the provider named no expiry.
    UntilRevoked,
}

impl Client {
    /// Returns `None` for a credential that is not `oauth2`. `user_id` must be verified.
    pub fn new(
        (store, outside): (&Store, &Outside),
        (place, stored): (&Place, &Stored),
        user_id: Option<&str>,
        public_url: &str,
    ) -> Result<Option<Self>, CallError> {
        let Some(settings) = stored.credential.oauth.clone() else { return Ok(None) };
        let Some(user_id) = (if settings.per_user { user_id } else { Some("") }) else {
            let message =
                format!("the credential `{}` is each user's own, and this call has no verified user", place.name);
            return Err(CallError::new(Code::CREDENTIAL_MISSING, message).with("credential", place.name.as_str()));
        };
        Ok(Some(Self {
            store: store.clone(),
            outside: outside.clone(),
            place: place.clone(),
            grant: GrantId { credential_id: stored.id, user_id: user_id.to_owned() },
            settings,
            secret: stored.credential.value.clone(),
            redirect_uri: format!("{public_url}{CALLBACK_PATH}"),
        }))
    }

    pub fn lacks_consent(&self, grant: &Grant) -> bool {
        grant.tokens.is_none() && !self.is_its_own_grant() && self.refresh_token(grant).is_none()
    }

    fn is_its_own_grant(&self) -> bool {
        self.settings.authorize_url.is_none() && self.settings.refresh_token.is_none()
    }

    /// Returns the refresh token to use. The one that came with the credential serves only until the grant first changes. The client-credentials flow uses none, since a refresh token may have expired.
    fn refresh_token<'a>(&'a self, grant: &'a Grant) -> Option<&'a Secret> {
        match &grant.tokens {
            Some(tokens) => tokens.refresh_token.as_ref().filter(|_| !self.is_its_own_grant()),
            None => self.settings.refresh_token.as_ref().filter(|_| grant.revision == 0),
        }
    }

    /// Returns an access token other than `refused`, renewing the grant if necessary. The caller must apply a timeout.
    pub async fn access_token(&self, refused: Option<&Secret>) -> Result<Secret, CallError> {
        let (store, holder, mut first_seen) = (&self.store, Uuid::new_v4(), None);
        loop {
            let grant = store.persist(|| grants::get(store, &self.grant)).await.map_err(unavailable)?;
            // A token that arrived during this wait is the best available, however short its life.
            let is_new = *first_seen.get_or_insert(grant.revision) != grant.revision;
            let is_good = |tokens: &&Tokens| {
                is_new
                    || Some(&tokens.access_token) != refused
                        && tokens.renew_at.is_none_or(|at| Utc::now().timestamp_millis() < at)
            };
            if let Some(tokens) = grant.tokens.as_ref().filter(is_good) {
                return Ok(tokens.access_token.clone());
            }
            // Renew in a separate task: a renewal that is cancelled midway would lose a single-use refresh token.
            let client = self.clone();
            if !tokio::spawn(async move { client.renew(grant, holder).await })
                .await
                .map_err(|_| unavailable(StoreError::Away))??
            {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
    }

    /// Returns false if another process is renewing the grant, or has just renewed it.
    async fn renew(&self, grant: Grant, holder: Uuid) -> Result<bool, CallError> {
        let (store, old) = (&self.store, self.refresh_token(&grant));
        let fields = match (old, self.is_its_own_grant()) {
            (Some(token), _) => vec![("grant_type", "refresh_token"), ("refresh_token", token.reveal())],
            (None, false) if grant.tokens.is_some() => {
                let why = "its access token has lapsed, and the provider gave no refresh token";
                return Err(self.needs_consent_because(&grant, Some(why)));
            }
            (None, false) => return Err(self.needs_consent(&grant)),
            (None, true) => [("grant_type", "client_credentials")]
                .into_iter()
                .chain(self.settings.scope.as_deref().map(|scope| ("scope", scope)))
                .collect(),
        };
        if !store
            .persist(|| grants::hold(store, &self.grant, grant.revision, holder, LEASE))
            .await
            .map_err(unavailable)?
        {
            return Ok(false);
        }
        metrics::counter!("toolbus_oauth_renewals_total").increment(1);
        let renewed = self.ask(fields).await.and_then(|reply| {
            // Slack renews a user's token at the top of its reply.
            let new = reply.user_tokens().filter(|_| self.asks_for_user_token()).or_else(|| reply.tokens());
            new.ok_or_else(|| match reply.refusal() {
                Refusal::GrantEnded(reason) if self.settings.authorize_url.is_some() => {
                    let why = format!("the provider has ended its grant, with `{reason}`");
                    self.needs_consent_because(&grant, Some(&why)).with("reason", reason)
                }
                _ => self.refused(&reply),
            })
        });
        match renewed {
            Ok(new) => {
                let tokens = Tokens { refresh_token: new.refresh_token.or_else(|| old.cloned()), ..new };
                store
                    .persist(|| grants::renew(store, &self.grant, grant.revision, &tokens))
                    .await
                    .map_err(unavailable)?;
                Ok(true)
            }
            Err(error) => {
                // If this fails, the lease expires by itself.
                let _ = grants::let_go(store, &self.grant, holder).await;
                Err(error)
            }
        }
    }

    /// Slack issues a token for the app's bot, unless `user_scope` asks for a token of the person who consents.
    fn asks_for_user_token(&self) -> bool {
        let url = self.settings.authorize_url.as_deref().and_then(|url| Url::parse(url).ok());
        url.is_some_and(|url| url.query_pairs().any(|(name, _)| name == "user_scope"))
    }

    pub fn needs_consent(&self, grant: &Grant) -> CallError {
        self.needs_consent_because(grant, None)
    }

    fn needs_consent_because(&self, grant: &Grant, why: Option<&str>) -> CallError {
        let name = &self.place.name;
        let link = self.consent(grant).map(|consent| consent.consent_url);
        let why = why.map(|why| format!(", since {why}")).unwrap_or_default();
        let message = match &link {
            Some(link) => {
                format!("the credential `{name}` needs consent{why}: have a person open {link} and then call again")
            }
            None => format!("the credential `{name}` is disconnected{why}: an admin must store it again"),
        };
        CallError::new(Code::CREDENTIAL_MISSING, message).with("credential", name.as_str()).with("consent_url", link)
    }

    /// Returns the error for a reply that holds no token.
    fn refused(&self, reply: &TokenReply) -> CallError {
        let status = reply.status;
        match reply.refusal() {
            Refusal::GrantEnded(reason) | Refusal::Other(reason) => {
                self.failed(Code::CREDENTIAL_REFUSED, &format!("refused with `{reason}`")).with("reason", reason)
            }
            Refusal::Passing(Some(reason)) => {
                let what = format!("answered {status} with `{reason}`, and no token");
                self.failed(Code::UPSTREAM_ERROR, &what).with("http_status", status).with("reason", reason)
            }
            Refusal::Passing(None) => {
                let whose = if self.asks_for_user_token() { " of the user's own" } else { "" };
                let what = format!("answered {status}, with no token{whose}");
                self.failed(Code::UPSTREAM_ERROR, &what).with("http_status", status)
            }
        }
    }

    fn failed(&self, code: Code, what: &str) -> CallError {
        let name = self.place.name.as_str();
        CallError::new(code, format!("the token address of `{name}` {what}")).with("credential", name)
    }

    /// Builds a consent link whose grant will replace `replaced`. Returns `None` if the credential has no `authorize_url`.
    pub fn consent(&self, replaced: &Grant) -> Option<Consent> {
        let (mut url, verifier) =
            (Url::parse(self.settings.authorize_url.as_ref()?).ok()?, vault::new_key().replace("tbk_", ""));
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(vault::sha256(verifier.as_bytes()));
        let state = State {
            place: self.place.clone(),
            grant: self.grant.clone(),
            replaces: replaced.id,
            verifier,
            public_url: self.redirect_uri.strip_suffix(CALLBACK_PATH)?.to_owned(),
            expires_at: Utc::now().timestamp() + CONSENT_SECONDS,
        };
        let state = BASE64_URL_SAFE_NO_PAD.encode(self.store.vault.seal(STATE, to_bytes(&state)));
        url.query_pairs_mut()
            .extend_pairs([
                ("response_type", "code"),
                ("client_id", &self.settings.client_id),
                ("redirect_uri", &self.redirect_uri),
            ])
            .extend_pairs(self.settings.scope.as_ref().map(|scope| ("scope", scope)))
            .extend_pairs([("code_challenge", &*challenge), ("code_challenge_method", "S256"), ("state", &state)]);
        Some(Consent { consent_url: url.into(), redirect_uri: self.redirect_uri.clone() })
    }

    async fn ask(&self, mut fields: Vec<(&str, &str)>) -> Result<TokenReply, CallError> {
        let (OauthClient { token_url, client_id, token_request, .. }, secret) = (&self.settings, self.secret.reveal());
        let url = Url::parse(token_url).map_err(|_| self.failed(Code::CONNECTION_FAILED, "is no URL"))?;
        let send = async {
            let mut request =
                self.outside.request(Method::POST, &url)?.timeout(TOKEN_DEADLINE).header(ACCEPT, "application/json");
            if *token_request == TokenRequest::Basic {
                let [user, password] = [&**client_id, secret]
                    .map(|part| form_urlencoded::byte_serialize(part.as_bytes()).collect::<String>());
                request = request.basic_auth(user, Some(password));
            } else {
                fields.extend(
                    [("client_id", &**client_id), ("client_secret", secret)]
                        .into_iter()
                        .filter(|(_, value)| !value.is_empty()),
                );
            }
            request = match token_request {
                TokenRequest::Json => request.json(&fields.iter().copied().collect::<Value>()),
                TokenRequest::Form | TokenRequest::Basic => {
                    let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(&fields).finish();
                    request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form)
                }
            };
            let response = request.send().await?;
            Ok(TokenReply::read(response.status().as_u16(), &egress::read(response, REPLY_BYTES).await?))
        };
        send.await.map_err(|trouble: Trouble| {
            let code =
                if matches!(trouble, Trouble::NotPublic) { Code::NETWORK_DENIED } else { Code::CONNECTION_FAILED };
            self.failed(code, &trouble.to_string())
        })
    }
}

impl State {
    pub fn open(store: &Store, text: &str) -> Result<Self, CallError> {
        let plain = BASE64_URL_SAFE_NO_PAD.decode(text).ok().and_then(|sealed| store.vault.open(STATE, sealed).ok());
        plain
            .and_then(|plain| serde_json::from_slice(&plain).ok())
            .filter(|state: &Self| state.expires_at > Utc::now().timestamp())
            .ok_or_else(spent)
    }

    /// Exchanges the authorization code for tokens. A consent link works once, and only while its credential is unchanged.
    pub async fn redeem(&self, store: &Store, outside: &Outside, code: &str) -> Result<GrantLife, CallError> {
        let stored = credentials::get(store, &self.place).await.map_err(unavailable)?;
        let stored = stored.filter(|stored| stored.id == self.grant.credential_id).ok_or_else(spent)?;
        let client =
            Client::new((store, outside), (&self.place, &stored), Some(&self.grant.user_id), &self.public_url)?
                .ok_or_else(spent)?;
        if grants::get(store, &self.grant).await.map_err(unavailable)?.id != self.replaces {
            return Err(spent());
        }
        let fields = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &client.redirect_uri),
            ("code_verifier", &self.verifier),
        ];
        let reply = client.ask(fields).await?;
        let tokens = if client.asks_for_user_token() { reply.user_tokens() } else { reply.tokens() };
        let tokens = tokens.ok_or_else(|| client.refused(&reply))?;
        if !grants::begin(store, &self.grant, (self.replaces, Uuid::now_v7()), &tokens).await.map_err(unavailable)? {
            return Err(spent());
        }
        Ok(match (tokens.refresh_token, tokens.renew_at) {
            (Some(_), _) => GrantLife::Renewable,
            (None, Some(at)) => {
                let left = at - Utc::now().timestamp_millis();
                GrantLife::Limited(Duration::from_millis(left.try_into().unwrap_or_default()))
            }
            (None, None) => GrantLife::UntilRevoked,
        })
    }
}

fn spent() -> CallError {
    CallError::at(
        Code::MALFORMED,
        "state",
        "is of a consent link that has expired or been used: call the tool again for a new one",
    )
}

fn unavailable(_: StoreError) -> CallError {
    CallError::unavailable("PostgreSQL")
}
