//! Capability tokens: verifies an issuer's, and mints and verifies those made from a key.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolbus_core::resource_limits::check_within;
use toolbus_infra::crypto::vault::{MAX_TOKEN_LIFETIME_SECONDS, Vault, sha256};
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::{MintedToken, NewToken};
use toolbus_schemas::capability::{CapabilityClaims, ToolRule};
use toolbus_schemas::limits::MAX_TOKEN_BYTES;
use toolbus_schemas::request::is_misspelling;
use toolbus_schemas::resources::{Bounds, Limits, Scope};
use toolbus_schemas::{AgentContext, CallError, Code, TenantId, check_id, excerpt};
use uuid::Uuid;

use super::Bearer;
use super::issuers::{AUDIENCE_PREFIX, Issuers};

const OWN_ISSUER: &str = "toolbus";
const DEFAULT_LIFETIME_SECONDS: u32 = 900;
const MINTED_PREFIX: &str = "minted-";
/// The optional claims that confine a token, which a misspelling would leave wider than its issuer
/// meant.
const CONFINING_CLAIMS: [&str; 3] = ["project_id", "limits", "permissions"];

pub(super) struct VerifiedToken {
    pub tenant_id: TenantId,
    /// The key that the token was minted from. `None` for an issuer's token.
    pub key_id: Option<Uuid>,
    pub token: CapabilityClaims,
}

/// The claims of a token. Unknown claims are ignored, unless one looks like a misspelling of one of
/// [`CONFINING_CLAIMS`].
#[derive(Serialize, Deserialize)]
struct Claims {
    iss: String,
    aud: Value,
    sub: String,
    exp: serde_json::Number,
    jti: Option<String>,
    tenant_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    project_id: Option<String>,
    tools: Vec<ToolRule>,
    #[serde(default)]
    limits: Limits,
    #[serde(default)]
    permissions: Scope,
    /// Trusted only in a token that toolbus minted.
    key_id: Option<Value>,
}

/// Verifies a token's signature and claims. The caller must still check expiry and revocation.
pub(super) async fn verify(
    vault: &Vault,
    issuers: &Issuers,
    text: &str,
) -> Result<Result<VerifiedToken, CallError>, StoreError> {
    let (header, tenant_id, claims) = match decode_unverified(text) {
        Ok(read) => read,
        Err(error) => return Ok(Err(error)),
    };
    let signed_by = match header.alg {
        Algorithm::HS256 => {
            let secret = header
                .kid
                .and_then(|kid| vault.verifying_key(kid.parse().ok()?));
            let key = secret.and_then(|secret| DecodingKey::from_secret(&secret).ok());
            check_signature(
                text,
                header.alg,
                key.iter(),
                &format!("{AUDIENCE_PREFIX}{tenant_id}"),
            )
            .map(|()| None)
        }
        Algorithm::RS256 | Algorithm::ES256 | Algorithm::EdDSA => {
            let mut verdict = Err(untrusted_signature());
            for issuer in issuers
                .find(&tenant_id, &claims.iss, header.kid.as_deref())
                .await?
            {
                let keys = issuer.keys_for(header.alg, header.kid.as_deref());
                verdict = verdict.or_else(|_| {
                    check_signature(text, header.alg, keys, &issuer.audience)
                        .map(|()| Some(issuer.registration.clone()))
                });
            }
            verdict
        }
        _ => Err(invalid_token("must be signed with RS256, ES256 or EdDSA")),
    };
    Ok(signed_by.and_then(|issuer| claims.into_verified(text, tenant_id, issuer)))
}

/// Returns the header, the tenant id and the claims. None of them can be trusted until the
/// signature has been checked.
fn decode_unverified(text: &str) -> Result<(Header, TenantId, Claims), CallError> {
    if text.len() > MAX_TOKEN_BYTES {
        return Err(invalid_token(format!("is over {MAX_TOKEN_BYTES} bytes")));
    }
    let read = jsonwebtoken::dangerous::insecure_decode::<Value>(text)
        .map_err(|_| invalid_token("is not a key or a signed JWT"))?;
    check_spelling(&read.claims)?;
    let claims: Claims = serde_path_to_error::deserialize(read.claims).map_err(|error| {
        invalid_token(format!(
            "has a wrong claim: {}",
            excerpt(&error.to_string(), 200)
        ))
    })?;
    let audiences = claims
        .aud
        .as_array()
        .map_or(std::slice::from_ref(&claims.aud), Vec::as_slice);
    let addressed = audiences
        .iter()
        .find_map(|audience| audience.as_str()?.strip_prefix(AUDIENCE_PREFIX));
    let tenant_id = claims
        .tenant_id
        .as_deref()
        .or(addressed)
        .and_then(|id| id.parse().ok());
    let tenant_id = tenant_id.ok_or_else(|| {
        invalid_token("needs the claim `tenant_id`, or the audience `toolbus:TENANT`")
    })?;
    if read.header.crit.is_some() {
        return Err(invalid_token(
            "has a `crit` header, which is not understood",
        ));
    }
    Ok((read.header, tenant_id, claims))
}

fn check_spelling(claims: &Value) -> Result<(), CallError> {
    let Some(claims) = claims.as_object() else {
        return Ok(());
    };
    for meant in CONFINING_CLAIMS
        .into_iter()
        .filter(|name| !claims.contains_key(*name))
    {
        if let Some(typed) = claims.keys().find(|typed| is_misspelling(typed, meant)) {
            return Err(invalid_token(format!(
                "has the claim {typed:?}, which would be ignored: call it `{meant}`"
            )));
        }
    }
    Ok(())
}

fn check_signature<'a>(
    text: &str,
    algorithm: Algorithm,
    keys: impl Iterator<Item = &'a DecodingKey>,
    audience: &str,
) -> Result<(), CallError> {
    let mut validation = Validation::new(algorithm);
    validation.set_audience(&[audience]);
    validation.set_required_spec_claims(&["aud"]);
    validation.validate_exp = false;
    validation.validate_nbf = true;
    for key in keys {
        match jsonwebtoken::decode::<serde::de::IgnoredAny>(text, key, &validation)
            .map_err(|error| error.into_kind())
        {
            Ok(_) => return Ok(()),
            Err(ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_)) => {
                return Err(invalid_token(format!(
                    "is not meant for the audience `{audience}`"
                )));
            }
            Err(ErrorKind::ImmatureSignature) => return Err(invalid_token("is not valid yet")),
            Err(_) => {}
        }
    }
    Err(untrusted_signature())
}

impl Claims {
    fn into_verified(
        self,
        text: &str,
        tenant_id: TenantId,
        issuer: Option<String>,
    ) -> Result<VerifiedToken, CallError> {
        let Self {
            sub,
            exp,
            jti,
            user_id,
            project_id,
            tools,
            limits,
            permissions,
            key_id,
            ..
        } = self;
        let bounds = Bounds {
            limits,
            permissions,
        };
        let ids = [
            ("jti", &jti),
            ("user_id", &user_id),
            ("project_id", &project_id),
        ];
        check_id("sub", Some(&sub))
            .and(
                ids.into_iter()
                    .try_for_each(|(claim, id)| check_id(claim, id.as_deref())),
            )
            .and(check_bounds(&bounds))
            .map_err(|error| invalid_token(format!("has a wrong claim: {}", error.message)))?;
        let expires_at = exp
            .as_f64()
            .and_then(|seconds| DateTime::from_timestamp(seconds as i64, 0));
        let expires_at = expires_at.ok_or_else(|| invalid_token("has an `exp` that is no time"))?;
        let key_id = match issuer {
            Some(_) => None,
            None => Some(
                key_id
                    .and_then(|id| id.as_str()?.parse().ok())
                    .ok_or_else(untrusted_signature)?,
            ),
        };
        // The id leaves out the signature, because a signature can be rewritten into another valid
        // one.
        let signed = text.rsplit_once('.').map_or(text, |(signed, _)| signed);
        let id = jti.unwrap_or_else(|| hex::encode(&sha256(signed.as_bytes())[..16]));
        let token = CapabilityClaims {
            id,
            issuer,
            expires_at,
            agent_did: sub,
            user_id,
            project_id,
            tools,
            bounds,
        };
        Ok(VerifiedToken {
            tenant_id,
            key_id,
            token,
        })
    }
}

/// Mints a token that allows no more than its key. The token is also checked against the key at
/// every use.
pub(crate) fn mint(
    vault: &Vault,
    bearer: &Arc<Bearer>,
    new: NewToken,
) -> Result<MintedToken, CallError> {
    let forbid = |field, problem: &str| CallError::for_field(Code::NOT_ALLOWED, field, problem);
    let (Some(key), None) = (&bearer.key, &bearer.token) else {
        return Err(CallError::new(
            Code::NOT_ALLOWED,
            "only a key can mint a token",
        ));
    };
    let NewToken {
        agent_did,
        user_id,
        project_id,
        tools,
        expires_in_seconds,
        limits,
        permissions,
    } = new;
    let bounds = Bounds {
        limits,
        permissions,
    };
    let seconds = expires_in_seconds.unwrap_or(DEFAULT_LIFETIME_SECONDS);
    let ids = [
        ("agent_did", &agent_did),
        ("user_id", &user_id),
        ("project_id", &project_id),
    ];
    ids.into_iter()
        .try_for_each(|(field, id)| check_id(field, id.as_deref()))?;
    check_bounds(&bounds).and_then(|()| check_within(&bounds, &key.bounds))?;
    if !(1..=MAX_TOKEN_LIFETIME_SECONDS).contains(&seconds) {
        return Err(CallError::for_field(
            Code::MALFORMED,
            "expires_in_seconds",
            format!("must be from 1 to {MAX_TOKEN_LIFETIME_SECONDS}"),
        ));
    }
    let caller = bearer.to_caller(&AgentContext {
        agent_did,
        user_id,
        project_id,
        ..AgentContext::default()
    });
    let caller = caller.map_err(|error| CallError {
        code: Code::NOT_ALLOWED,
        ..error
    })?;
    if caller.user_id.as_deref() != caller.verified_user() {
        return Err(forbid("user_id", "needs a key with `act_for_users`"));
    }
    let own_tools = key
        .tools
        .clone()
        .unwrap_or_else(|| "*".parse().into_iter().collect());
    if let Some(wider) = tools
        .iter()
        .flatten()
        .find(|rule| !own_tools.iter().any(|own| own.covers(rule)))
    {
        return Err(forbid(
            "tools",
            &format!("holds {wider}, which is not among the key's tools"),
        ));
    }
    let asked = Utc::now().timestamp() + i64::from(seconds);
    let id = minted_id(vault, &key.tenant_id, Uuid::now_v7());
    let exp = key.expires_at.map_or(asked, |at| at.timestamp().min(asked));
    let agent_did = caller.agent_did.unwrap_or_else(|| format!("token:{id}"));
    let claims = Claims {
        iss: OWN_ISSUER.to_owned(),
        aud: format!("{AUDIENCE_PREFIX}{}", key.tenant_id).into(),
        sub: agent_did.clone(),
        exp: exp.into(),
        jti: Some(id.clone()),
        tenant_id: Some(key.tenant_id.to_string()),
        user_id: caller.user_id,
        project_id: caller.project_id,
        tools: tools.unwrap_or(own_tools),
        limits: bounds.limits,
        permissions: bounds.permissions,
        key_id: Some(key.id.to_string().into()),
    };
    let (generation, secret) = vault.signing_key();
    let header = Header {
        kid: Some(generation.to_string()),
        ..Header::new(Algorithm::HS256)
    };
    let token = EncodingKey::from_secret(&secret)
        .and_then(|key| jsonwebtoken::encode(&header, &claims, &key))
        .ok();
    let token = token
        .filter(|token| token.len() <= MAX_TOKEN_BYTES)
        .ok_or_else(|| {
            CallError::new(
                Code::TOO_LARGE,
                format!("the token would be over {MAX_TOKEN_BYTES} bytes: list fewer tools"),
            )
        })?;
    Ok(MintedToken {
        id,
        token,
        agent_did,
        expires_at: DateTime::from_timestamp(exp, 0).unwrap_or_default(),
    })
}

/// Minted tokens are not stored, so the id carries a keyed checksum that reveals a mistyped one.
fn minted_id(vault: &Vault, tenant_id: &TenantId, unique: Uuid) -> String {
    let checksum = vault.hash("token id", &[tenant_id.as_bytes(), unique.as_bytes()]);
    format!(
        "{MINTED_PREFIX}{}{}",
        unique.simple(),
        hex::encode(&checksum[..4])
    )
}

/// Whether this tenant has minted a token with `id`. `None` where the id does not have the form of
/// a minted one.
pub(crate) fn was_minted(vault: &Vault, tenant_id: &TenantId, id: &str) -> Option<bool> {
    let digits = id.strip_prefix(MINTED_PREFIX)?;
    let unique = digits
        .get(..uuid::fmt::Simple::LENGTH)
        .and_then(|digits| digits.parse().ok());
    Some(unique.is_some_and(|unique| minted_id(vault, tenant_id, unique) == id))
}

fn check_bounds(bounds: &Bounds) -> Result<(), CallError> {
    bounds
        .limits
        .check(Code::MALFORMED)
        .and_then(|()| bounds.permissions.check(Code::MALFORMED))
}

/// The error is the same for an unknown tenant, issuer or key, so that it tells a stranger nothing.
fn untrusted_signature() -> CallError {
    invalid_token("is not signed by an issuer that its tenant has registered")
}

fn invalid_token(problem: impl std::fmt::Display) -> CallError {
    CallError::new(Code::INVALID_TOKEN, format!("the token {problem}"))
}
