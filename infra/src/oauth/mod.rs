//! Gets and renews the access tokens of `oauth2` credentials.
//!
//! Only one process at a time renews a grant, and the new tokens are stored before anybody uses
//! them.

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

use self::reply::{TokenRefusal, TokenReply};
use crate::crypto::vault;
use crate::egress::{self, EgressClient, EgressError};
use crate::postgres::credentials::{self, CredentialKey, StoredCredential};
use crate::postgres::grants::{self, GrantId, OauthGrant, Tokens};
use crate::postgres::{Store, StoreError};

pub const CALLBACK_PATH: &str = "/v1/oauth/callback";
const TOKEN_REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const RENEWAL_LEASE: Duration = Duration::from_secs(25);
const RENEWAL_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REPLY_BYTES: usize = 128 * 1024;
const CONSENT_LINK_TTL_SECONDS: i64 = 3600;
const STATE_ENCRYPTION_CONTEXT: &[u8] = b"consent";

/// Gets access tokens for one grant of one `oauth2` credential.
#[derive(Clone)]
pub struct GrantClient {
    store: Store,
    egress: EgressClient,
    credential_key: CredentialKey,
    pub grant: GrantId,
    settings: OauthClient,
    secret: Secret,
    redirect_uri: String,
}

/// The OAuth `state` parameter. It travels encrypted through the provider, so the coordinator that
/// receives the callback needs nothing stored.
#[derive(Serialize, Deserialize)]
pub struct ConsentState {
    pub place: CredentialKey,
    pub grant: GrantId,
    replaces: Uuid,
    verifier: String,
    public_url: String,
    expires_at: i64,
}

/// How long a new grant lasts.
pub enum GrantLifetime {
    /// The grant has a refresh token.
    Renewable,
    /// The grant has no refresh token, and its access token expires after this long.
    Limited(Duration),
    /// The grant has no refresh token, and the provider named no expiry.
    UntilRevoked,
}

impl GrantClient {
    /// Returns `None` for a credential that is not `oauth2`. `user_id` must be verified.
    pub fn new(
        (store, egress): (&Store, &EgressClient),
        (credential_key, stored): (&CredentialKey, &StoredCredential),
        user_id: Option<&str>,
        public_url: &str,
    ) -> Result<Option<Self>, CallError> {
        let Some(settings) = stored.credential.oauth.clone() else {
            return Ok(None);
        };
        let Some(user_id) = (if settings.per_user { user_id } else { Some("") }) else {
            let message = format!(
                "the credential `{}` is each user's own, and this call has no verified user",
                credential_key.name
            );
            return Err(CallError::new(Code::CREDENTIAL_MISSING, message)
                .with_detail("credential", credential_key.name.as_str()));
        };
        Ok(Some(Self {
            store: store.clone(),
            egress: egress.clone(),
            credential_key: credential_key.clone(),
            grant: GrantId {
                credential_id: stored.id,
                user_id: user_id.to_owned(),
            },
            settings,
            secret: stored.credential.value.clone(),
            redirect_uri: format!("{public_url}{CALLBACK_PATH}"),
        }))
    }

    pub fn lacks_consent(&self, grant: &OauthGrant) -> bool {
        grant.tokens.is_none()
            && !self.uses_client_credentials()
            && self.refresh_token(grant).is_none()
    }

    fn uses_client_credentials(&self) -> bool {
        self.settings.authorize_url.is_none() && self.settings.refresh_token.is_none()
    }

    /// Returns the refresh token to use. The one that came with the credential serves only until
    /// the grant first changes. The client-credentials flow uses none, since a refresh token may
    /// have expired.
    fn refresh_token<'a>(&'a self, grant: &'a OauthGrant) -> Option<&'a Secret> {
        match &grant.tokens {
            Some(tokens) => tokens
                .refresh_token
                .as_ref()
                .filter(|_| !self.uses_client_credentials()),
            None => self
                .settings
                .refresh_token
                .as_ref()
                .filter(|_| grant.revision == 0),
        }
    }

    /// Returns an access token other than `refused`, renewing the grant if necessary. The caller
    /// must apply a timeout.
    pub async fn access_token(&self, refused: Option<&Secret>) -> Result<Secret, CallError> {
        let store = &self.store;
        let holder = Uuid::new_v4();
        let mut first_seen = None;
        loop {
            let grant = store
                .retry_until_available(|| grants::get(store, &self.grant))
                .await
                .map_err(database_unavailable)?;
            // A token that arrived during this wait is the best available, however short its life.
            let is_new = *first_seen.get_or_insert(grant.revision) != grant.revision;
            let is_good = |tokens: &&Tokens| {
                is_new
                    || Some(&tokens.access_token) != refused
                        && tokens
                            .renew_at
                            .is_none_or(|at| Utc::now().timestamp_millis() < at)
            };
            if let Some(tokens) = grant.tokens.as_ref().filter(is_good) {
                return Ok(tokens.access_token.clone());
            }
            // Renew in a separate task: a renewal that is cancelled midway would lose a single-use
            // refresh token.
            let client = self.clone();
            if !tokio::spawn(async move { client.renew(grant, holder).await })
                .await
                .map_err(|_| database_unavailable(StoreError::Unavailable))??
            {
                tokio::time::sleep(RENEWAL_POLL_INTERVAL).await;
            }
        }
    }

    /// Returns false if another process is renewing the grant, or has just renewed it.
    async fn renew(&self, grant: OauthGrant, holder: Uuid) -> Result<bool, CallError> {
        let store = &self.store;
        let old = self.refresh_token(&grant);
        let fields = match (old, self.uses_client_credentials()) {
            (Some(token), _) => vec![
                ("grant_type", "refresh_token"),
                ("refresh_token", token.reveal()),
            ],
            (None, false) if grant.tokens.is_some() => {
                let why = "its access token has lapsed, and the provider gave no refresh token";
                return Err(self.consent_required_error_with_reason(&grant, Some(why)));
            }
            (None, false) => return Err(self.consent_required_error(&grant)),
            (None, true) => [("grant_type", "client_credentials")]
                .into_iter()
                .chain(self.settings.scope.as_deref().map(|scope| ("scope", scope)))
                .collect(),
        };
        if !store
            .retry_until_available(|| {
                grants::acquire_lease(store, &self.grant, grant.revision, holder, RENEWAL_LEASE)
            })
            .await
            .map_err(database_unavailable)?
        {
            return Ok(false);
        }
        metrics::counter!("toolbus_oauth_renewals_total").increment(1);
        let renewed = self.request_token(fields).await.and_then(|reply| {
            // Slack renews a user's token at the top of its reply.
            let new = reply
                .user_tokens()
                .filter(|_| self.asks_for_user_token())
                .or_else(|| reply.tokens());
            new.ok_or_else(|| match reply.refusal() {
                TokenRefusal::GrantEnded(reason) if self.settings.authorize_url.is_some() => {
                    let why = format!("the provider has ended its grant, with `{reason}`");
                    self.consent_required_error_with_reason(&grant, Some(&why))
                        .with_detail("reason", reason)
                }
                _ => self.refusal_error(&reply),
            })
        });
        match renewed {
            Ok(new) => {
                let tokens = Tokens {
                    refresh_token: new.refresh_token.or_else(|| old.cloned()),
                    ..new
                };
                store
                    .retry_until_available(|| {
                        grants::put_renewed_tokens(store, &self.grant, grant.revision, &tokens)
                    })
                    .await
                    .map_err(database_unavailable)?;
                Ok(true)
            }
            Err(error) => {
                // If this fails, the lease expires by itself.
                let _ = grants::release_lease(store, &self.grant, holder).await;
                Err(error)
            }
        }
    }

    /// Slack issues a token for the app's bot, unless `user_scope` asks for a token of the person
    /// who consents.
    fn asks_for_user_token(&self) -> bool {
        let url = self
            .settings
            .authorize_url
            .as_deref()
            .and_then(|url| Url::parse(url).ok());
        url.is_some_and(|url| url.query_pairs().any(|(name, _)| name == "user_scope"))
    }

    pub fn consent_required_error(&self, grant: &OauthGrant) -> CallError {
        self.consent_required_error_with_reason(grant, None)
    }

    fn consent_required_error_with_reason(
        &self,
        grant: &OauthGrant,
        why: Option<&str>,
    ) -> CallError {
        let name = &self.credential_key.name;
        let link = self.consent_link(grant).map(|consent| consent.consent_url);
        let why = why.map(|why| format!(", since {why}")).unwrap_or_default();
        let message = match &link {
            Some(link) => {
                format!(
                    "the credential `{name}` needs consent{why}: \
                     have a person open {link} and then call again"
                )
            }
            None => format!(
                "the credential `{name}` is disconnected{why}: an admin must store it again"
            ),
        };
        CallError::new(Code::CREDENTIAL_MISSING, message)
            .with_detail("credential", name.as_str())
            .with_detail("consent_url", link)
    }

    /// Returns the error for a reply that holds no token.
    fn refusal_error(&self, reply: &TokenReply) -> CallError {
        let status = reply.status;
        match reply.refusal() {
            TokenRefusal::GrantEnded(reason) | TokenRefusal::Other(reason) => self
                .token_endpoint_error(
                    Code::CREDENTIAL_REFUSED,
                    &format!("refused with `{reason}`"),
                )
                .with_detail("reason", reason),
            TokenRefusal::Transient(Some(reason)) => {
                let what = format!("answered {status} with `{reason}`, and no token");
                self.token_endpoint_error(Code::UPSTREAM_ERROR, &what)
                    .with_detail("http_status", status)
                    .with_detail("reason", reason)
            }
            TokenRefusal::Transient(None) => {
                let whose = if self.asks_for_user_token() {
                    " of the user's own"
                } else {
                    ""
                };
                let what = format!("answered {status}, with no token{whose}");
                self.token_endpoint_error(Code::UPSTREAM_ERROR, &what)
                    .with_detail("http_status", status)
            }
        }
    }

    fn token_endpoint_error(&self, code: Code, what: &str) -> CallError {
        let name = self.credential_key.name.as_str();
        CallError::new(code, format!("the token address of `{name}` {what}"))
            .with_detail("credential", name)
    }

    /// Builds a consent link whose grant will replace `replaced`. Returns `None` if the credential
    /// has no `authorize_url`.
    pub fn consent_link(&self, replaced: &OauthGrant) -> Option<Consent> {
        let mut url = Url::parse(self.settings.authorize_url.as_ref()?).ok()?;
        let verifier = vault::new_api_key().replace("tbk_", "");
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(vault::sha256(verifier.as_bytes()));
        let state = ConsentState {
            place: self.credential_key.clone(),
            grant: self.grant.clone(),
            replaces: replaced.id,
            verifier,
            public_url: self.redirect_uri.strip_suffix(CALLBACK_PATH)?.to_owned(),
            expires_at: Utc::now().timestamp() + CONSENT_LINK_TTL_SECONDS,
        };
        let state = BASE64_URL_SAFE_NO_PAD.encode(
            self.store
                .vault
                .seal(STATE_ENCRYPTION_CONTEXT, to_bytes(&state)),
        );
        url.query_pairs_mut()
            .extend_pairs([
                ("response_type", "code"),
                ("client_id", &self.settings.client_id),
                ("redirect_uri", &self.redirect_uri),
            ])
            .extend_pairs(self.settings.scope.as_ref().map(|scope| ("scope", scope)))
            .extend_pairs([
                ("code_challenge", &*challenge),
                ("code_challenge_method", "S256"),
                ("state", &state),
            ]);
        Some(Consent {
            consent_url: url.into(),
            redirect_uri: self.redirect_uri.clone(),
        })
    }

    async fn request_token(&self, mut fields: Vec<(&str, &str)>) -> Result<TokenReply, CallError> {
        let OauthClient {
            token_url,
            client_id,
            token_request,
            ..
        } = &self.settings;
        let secret = self.secret.reveal();
        let url = Url::parse(token_url)
            .map_err(|_| self.token_endpoint_error(Code::CONNECTION_FAILED, "is no URL"))?;
        let send = async {
            let mut request = self
                .egress
                .request(Method::POST, &url)?
                .timeout(TOKEN_REQUEST_TIMEOUT)
                .header(ACCEPT, "application/json");
            if *token_request == TokenRequest::Basic {
                let [user, password] = [&**client_id, secret].map(|part| {
                    form_urlencoded::byte_serialize(part.as_bytes()).collect::<String>()
                });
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
                    let form = form_urlencoded::Serializer::new(String::new())
                        .extend_pairs(&fields)
                        .finish();
                    request
                        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                        .body(form)
                }
            };
            let response = request.send().await?;
            Ok(TokenReply::parse(
                response.status().as_u16(),
                &egress::read_body(response, MAX_REPLY_BYTES).await?,
            ))
        };
        send.await.map_err(|error: EgressError| {
            let code = if matches!(error, EgressError::NotPublic) {
                Code::NETWORK_DENIED
            } else {
                Code::CONNECTION_FAILED
            };
            self.token_endpoint_error(code, &error.to_string())
        })
    }
}

impl ConsentState {
    pub fn open(store: &Store, text: &str) -> Result<Self, CallError> {
        let plain = BASE64_URL_SAFE_NO_PAD
            .decode(text)
            .ok()
            .and_then(|sealed| store.vault.open(STATE_ENCRYPTION_CONTEXT, sealed).ok());
        plain
            .and_then(|plain| serde_json::from_slice(&plain).ok())
            .filter(|state: &Self| state.expires_at > Utc::now().timestamp())
            .ok_or_else(spent_link_error)
    }

    /// Exchanges the authorization code for tokens. A consent link works once, and only while its
    /// credential is unchanged.
    pub async fn redeem(
        &self,
        store: &Store,
        egress: &EgressClient,
        code: &str,
    ) -> Result<GrantLifetime, CallError> {
        let stored = credentials::get(store, &self.place)
            .await
            .map_err(database_unavailable)?;
        let stored = stored
            .filter(|stored| stored.id == self.grant.credential_id)
            .ok_or_else(spent_link_error)?;
        let client = GrantClient::new(
            (store, egress),
            (&self.place, &stored),
            Some(&self.grant.user_id),
            &self.public_url,
        )?
        .ok_or_else(spent_link_error)?;
        if grants::get(store, &self.grant)
            .await
            .map_err(database_unavailable)?
            .id
            != self.replaces
        {
            return Err(spent_link_error());
        }
        let fields = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &client.redirect_uri),
            ("code_verifier", &self.verifier),
        ];
        let reply = client.request_token(fields).await?;
        let tokens = if client.asks_for_user_token() {
            reply.user_tokens()
        } else {
            reply.tokens()
        };
        let tokens = tokens.ok_or_else(|| client.refusal_error(&reply))?;
        if !grants::put_consented_tokens(
            store,
            &self.grant,
            (self.replaces, Uuid::now_v7()),
            &tokens,
        )
        .await
        .map_err(database_unavailable)?
        {
            return Err(spent_link_error());
        }
        Ok(match (tokens.refresh_token, tokens.renew_at) {
            (Some(_), _) => GrantLifetime::Renewable,
            (None, Some(at)) => {
                let left = at - Utc::now().timestamp_millis();
                GrantLifetime::Limited(Duration::from_millis(left.try_into().unwrap_or_default()))
            }
            (None, None) => GrantLifetime::UntilRevoked,
        })
    }
}

fn spent_link_error() -> CallError {
    CallError::for_field(
        Code::MALFORMED,
        "state",
        "is of a consent link that has expired or been used: call the tool again for a new one",
    )
}

fn database_unavailable(_: StoreError) -> CallError {
    CallError::unavailable("PostgreSQL")
}
