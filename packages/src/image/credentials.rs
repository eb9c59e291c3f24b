//! Passwords for private registries. Reads only the file that the operator names, and runs no
//! credential helper.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::HeaderValue;
use serde::Deserialize;

use super::reference::canonical_host;
use crate::{Error, Result};

/// The format of Docker's `config.json`.
#[derive(Deserialize)]
struct AuthFile {
    #[serde(default)]
    auths: BTreeMap<String, Login>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

/// Returns the `Authorization` header for `host`, if the operator has given a password for it.
pub(super) async fn for_host(host: &str) -> Result<Option<HeaderValue>> {
    let Some(path) = env::var_os("TOOLBUS_REGISTRY_AUTH_FILE")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
    else {
        return Ok(None);
    };
    let json = tokio::fs::read(&path).await.map_err(Error::file(&path))?;
    // The parser's own message could quote a password.
    let file: AuthFile = serde_json::from_slice(&json).map_err(|_| {
        Error::file(&path)(io::Error::other(
            "it is not in the format of Docker's config.json",
        ))
    })?;
    let mut logins = file
        .auths
        .into_iter()
        .filter(|(key, _)| host_of(key) == host);
    Ok(logins.find_map(
        |(
            _,
            Login {
                auth,
                username,
                password,
            },
        )| {
            let joined = || Some(STANDARD.encode(format!("{}:{}", username?, password?)));
            header(
                "Basic",
                &auth.filter(|auth| !auth.is_empty()).or_else(joined)?,
            )
        },
    ))
}

pub(super) fn header(scheme: &str, secret: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// A key is a host, or an address such as `https://index.docker.io/v1/`.
fn host_of(key: &str) -> String {
    let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
    canonical_host(rest.split_once('/').map_or(rest, |(host, _)| host))
}
