//! Replaces a credential's placeholder with its value, but only in the header or query parameter
//! that the credential declares.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use memchr::memmem;
use toolbus_core::credential::{Credential, is_secure_transport};
use toolbus_schemas::credential::{CredentialUse, Kind};
use toolbus_schemas::{CallError, Code};

/// A credential that one call may use.
#[derive(Clone)]
pub struct CallCredential {
    pub declared: CredentialUse,
    pub credential: Credential,
}

impl CallCredential {
    /// Fails if the credential would travel to `url` unencrypted, and does not allow that.
    pub fn check_transport(&self, url: &url::Url) -> Result<(), CallError> {
        if is_secure_transport(url) || self.credential.allow_http {
            return Ok(());
        }
        let message = format!(
            "the credential `{}` goes only over HTTPS, unless it has `allow_http`",
            self.declared.name()
        );
        Err(CallError::new(Code::CREDENTIAL_DENIED, message))
    }

    /// Puts the credential in place of its placeholder. Returns whether the request had that
    /// placeholder.
    pub(super) fn inject_credential(&self, request: &mut Parts) -> bool {
        if self.credential.kind == Kind::Query {
            self.inject_into_query(request)
        } else {
            self.inject_into_header(request)
        }
        .is_some()
    }

    /// The whole header is replaced, so the tool cannot wrap the value in anything.
    fn inject_into_header(&self, request: &mut Parts) -> Option<()> {
        let name = HeaderName::try_from(&self.credential.place).ok()?;
        let placeholder = self.declared.placeholder();
        let given = request.headers.get(&name)?.as_bytes();
        let decoded = given
            .split_at_checked("Basic ".len())
            .and_then(|(_, encoded)| BASE64_STANDARD.decode(encoded).ok());
        [given, decoded.as_deref().unwrap_or_default()]
            .into_iter()
            .find_map(|text| memmem::find(text, placeholder.as_bytes()))?;
        let mut value = HeaderValue::try_from(self.credential.wire_value()).ok()?;
        value.set_sensitive(true);
        request.headers.insert(name, value).map(drop)
    }

    fn inject_into_query(&self, request: &mut Parts) -> Option<()> {
        let has_placeholder = |pair: &&mut String| {
            let mut read = url::form_urlencoded::parse(pair.as_bytes());
            read.next().is_some_and(|(name, value)| {
                name == self.credential.place && value == self.declared.placeholder()
            })
        };
        let mut pairs: Vec<_> = request.uri.query()?.split('&').map(str::to_owned).collect();
        let pair = pairs.iter_mut().find(has_placeholder)?;
        *pair = format!(
            "{}={}",
            pair.split_once('=')?.0,
            self.credential.wire_value()
        );
        request.uri = format!("{}?{}", request.uri.path(), pairs.join("&"))
            .parse()
            .ok()?;
        Some(())
    }
}
