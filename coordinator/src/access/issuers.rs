//! The public keys of each tenant's token issuers. Keys that are fetched from a JWKS URL are stored
//! in PostgreSQL, so that tokens still verify while the issuer is down.

use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind};
use moka::sync::Cache;
use serde_json::Value;
use toolbus_infra::crypto::vault::sha256;
use toolbus_infra::egress::EgressClient;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::api::{IssuerInfo, NewIssuer};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{CallError, Code, TenantId, check_id};

use super::sql::issuers::{self, Issuer};
use super::unavailable;
use crate::epoch_cache::{Epoch, EpochCache};

pub(super) const AUDIENCE_PREFIX: &str = "toolbus:";
const MAX_ISSUERS: i64 = 8;
const MAX_KEYS: usize = 32;
const CACHE_TTL: Duration = Duration::from_millis(1500);
const FETCH_INTERVAL_SECONDS: f64 = 300.0;
const MAX_JWKS_AGE_SECONDS: f64 = 86_400.0;
const FETCH_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a request waits for the fetch of an unknown key. It is short because other requests may
/// be queued behind this one.
const FETCH_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Issuers {
    store: Store,
    egress: EgressClient,
    cache: EpochCache<TenantId, Vec<Arc<TrustedIssuer>>>,
    /// The tenants that have already waited for a fetch. Each may wait once per
    /// [`FETCH_RETRY_INTERVAL`].
    waited_for: Cache<TenantId, ()>,
}

pub(super) struct TrustedIssuer {
    row: Issuer,
    /// A hash of the registration. Registering the issuer differently changes it, which invalidates
    /// the tokens accepted under the old one.
    pub registration: String,
    pub audience: String,
    keys: Vec<(Option<String>, DecodingKey)>,
}

impl Issuers {
    pub(super) fn new(store: Store, egress: EgressClient, epoch: Epoch) -> Self {
        Self {
            store,
            egress,
            cache: EpochCache::new(epoch, CACHE_TTL),
            waited_for: Cache::builder().time_to_live(FETCH_RETRY_INTERVAL).build(),
        }
    }

    pub(crate) async fn register(
        &self,
        tenant_id: &TenantId,
        name: String,
        definition: NewIssuer,
    ) -> Result<IssuerInfo, CallError> {
        let bad = |field, problem: &str| CallError::for_field(Code::MALFORMED, field, problem);
        check_id("issuer", Some(&definition.issuer))
            .and(check_id("audience", definition.audience.as_deref()))?;
        check_id("jwks_url", definition.jwks_url.as_deref())?;
        let jwks = match (&definition.public_key, &definition.jwks_url) {
            (Some(pem), None) if from_pem(pem).is_some() => None,
            (Some(_), None) => {
                return Err(bad(
                    "public_key",
                    "must be a public key as PEM: RSA of 2048 bits or more, P-256 or Ed25519",
                ));
            }
            (None, Some(url)) => Some(
                fetch(&self.egress, url)
                    .await
                    .map_err(|problem| bad("jwks_url", &problem))?,
            ),
            _ => return Err(bad("public_key", "or `jwks_url` is required, and not both")),
        };
        let row = Issuer {
            tenant_id: tenant_id.clone(),
            name,
            definition,
            jwks,
            seconds_since_fetch: 0.0,
            seconds_since_try: 0.0,
        };
        if !issuers::put(&self.store, &row, MAX_ISSUERS)
            .await
            .map_err(unavailable)?
        {
            return Err(CallError::new(
                Code::TOO_LARGE,
                format!("a tenant may have {MAX_ISSUERS} issuers"),
            ));
        }
        Ok(info(row))
    }

    pub(super) async fn is_registered(
        &self,
        tenant_id: &TenantId,
        registration: &str,
    ) -> Result<bool, StoreError> {
        Ok(self
            .for_tenant(tenant_id)
            .await?
            .iter()
            .any(|issuer| issuer.registration == registration))
    }

    /// Returns the registrations of `iss`, after starting a refresh of any keys that are stale or
    /// lack `kid`.
    pub(super) async fn find(
        &self,
        tenant_id: &TenantId,
        iss: &str,
        kid: Option<&str>,
    ) -> Result<Vec<Arc<TrustedIssuer>>, StoreError> {
        let is_named = |issuer: &TrustedIssuer| issuer.row.definition.issuer == iss;
        for issuer in self.for_tenant(tenant_id).await? {
            let row = &issuer.row;
            let lacks_key = !issuer
                .keys
                .iter()
                .any(|(own, _)| key_id_matches(own.as_deref(), kid));
            let is_due = is_named(&issuer)
                && row.jwks.is_some()
                && (lacks_key || row.seconds_since_fetch > FETCH_INTERVAL_SECONDS);
            if is_due
                && row.seconds_since_try > FETCH_RETRY_INTERVAL.as_secs_f64()
                && issuers::claim_jwks_fetch(&self.store, row, FETCH_RETRY_INTERVAL).await?
            {
                let refreshing = tokio::spawn(refresh(
                    self.store.clone(),
                    self.egress.clone(),
                    row.clone(),
                ));
                if lacks_key
                    && self
                        .waited_for
                        .entry_by_ref(tenant_id)
                        .or_default()
                        .is_fresh()
                {
                    let _ = tokio::time::timeout(FETCH_TIMEOUT, refreshing).await;
                    self.cache.expire_all();
                }
            }
        }
        let mut found = self.for_tenant(tenant_id).await?;
        found.retain(|issuer| is_named(issuer));
        Ok(found)
    }

    async fn for_tenant(
        &self,
        tenant_id: &TenantId,
    ) -> Result<Vec<Arc<TrustedIssuer>>, StoreError> {
        let read = async {
            Ok(issuers::list(&self.store, tenant_id)
                .await?
                .into_iter()
                .map(|row| TrustedIssuer::new(row).into())
                .collect())
        };
        self.cache.get_or_load(tenant_id, read).await
    }
}

impl TrustedIssuer {
    fn new(row: Issuer) -> Self {
        let mut keys: Vec<_> = row
            .definition
            .public_key
            .iter()
            .filter_map(|pem| Some((None, from_pem(pem)?)))
            .collect();
        keys.extend(
            row.jwks
                .iter()
                .filter(|_| row.seconds_since_fetch < MAX_JWKS_AGE_SECONDS)
                .flat_map(|jwks| from_jwks(jwks)),
        );
        let registration = hex::encode(&sha256(&to_bytes(&(&row.name, &row.definition)))[..16]);
        Self {
            registration,
            audience: info(row.clone()).audience,
            keys,
            row,
        }
    }

    pub(super) fn keys_for(
        &self,
        algorithm: Algorithm,
        kid: Option<&str>,
    ) -> impl Iterator<Item = &DecodingKey> {
        let fitting = self
            .keys
            .iter()
            .filter(move |(own, _)| key_id_matches(own.as_deref(), kid))
            .map(|(_, key)| key);
        fitting.filter(move |key| key.family().algorithms().contains(&algorithm))
    }
}

pub(crate) fn info(
    Issuer {
        tenant_id,
        name,
        definition,
        ..
    }: Issuer,
) -> IssuerInfo {
    let NewIssuer {
        issuer,
        audience,
        public_key,
        jwks_url,
    } = definition;
    IssuerInfo {
        name,
        issuer,
        audience: audience.unwrap_or_else(|| format!("{AUDIENCE_PREFIX}{tenant_id}")),
        public_key,
        jwks_url,
    }
}

fn key_id_matches(own: Option<&str>, asked: Option<&str>) -> bool {
    own.zip(asked).is_none_or(|(own, asked)| own == asked)
}

async fn refresh(store: Store, egress: EgressClient, issuer: Issuer) {
    match fetch(
        &egress,
        issuer.definition.jwks_url.as_deref().unwrap_or_default(),
    )
    .await
    {
        Ok(jwks) => drop(issuers::put_jwks(&store, &issuer, &jwks).await),
        Err(problem) => {
            tracing::warn!(
                tenant = issuer.tenant_id.as_str(),
                issuer = issuer.name,
                "the issuer's address {problem}"
            )
        }
    }
}

async fn fetch(egress: &EgressClient, url: &str) -> Result<String, String> {
    let jwks = egress.fetch_document(url).await?;
    if from_jwks(&jwks).is_empty() {
        Err("gave no JWKS with an RSA, P-256 or Ed25519 key".into())
    } else {
        Ok(jwks)
    }
}

/// Judges a key by its size, which is enough to reject a short RSA key or an unsupported curve.
fn is_usable(key: &DecodingKey) -> bool {
    let (DecodingKeyKind::SecretOrDer(bytes)
    | DecodingKeyKind::RsaModulusExponent { n: bytes, .. }) = key.kind();
    match key.family() {
        AlgorithmFamily::Rsa => bytes.len() >= 256,
        AlgorithmFamily::Ec => bytes.len() == 65,
        AlgorithmFamily::Ed => bytes.len() == 32,
        _ => false,
    }
}

fn from_pem(pem: &str) -> Option<DecodingKey> {
    let readers = [
        DecodingKey::from_rsa_pem,
        DecodingKey::from_ec_pem,
        DecodingKey::from_ed_pem,
    ];
    readers
        .iter()
        .find_map(|read| read(pem.as_bytes()).ok().filter(is_usable))
        .filter(|_| !pem.contains("PRIVATE KEY") && !pem.contains('\0'))
}

/// Reads the signing keys of a JWKS, skipping any that cannot be used.
fn from_jwks(jwks: &str) -> Vec<(Option<String>, DecodingKey)> {
    let set: Value = serde_json::from_str(jwks).unwrap_or_default();
    let listed = set["keys"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|key| serde_json::from_value::<Jwk>(key.clone()).ok());
    let signing = listed.filter(|jwk| jwk.common.public_key_use != Some(PublicKeyUse::Encryption));
    let read = signing
        .filter_map(|jwk| Some((jwk.common.key_id.clone(), DecodingKey::from_jwk(&jwk).ok()?)));
    read.filter(|(_, key)| is_usable(key))
        .take(MAX_KEYS)
        .collect()
}
