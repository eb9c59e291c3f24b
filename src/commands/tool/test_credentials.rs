//! The credentials that `toolbus tool test` is given in place of stored ones.

use std::collections::HashMap;

use anyhow::{Context, bail};
use toolbus_core::credential::{Credential, missing_error};
use toolbus_schemas::credential::{CredentialUse, Kind, NewCredential};
use toolbus_schemas::network::HostRule;
use toolbus_schemas::{CallError, Manifest};
use toolbus_worker::sandbox::CallCredential;

use crate::commands::credential::read_secret;
use crate::tool_source::describe::CredentialHosts;

/// Each credential by its name. One that names no host may go to any host of its tool.
pub struct TestCredentials(HashMap<String, NewCredential>);

impl TestCredentials {
    pub fn read(options: &[String]) -> anyhow::Result<Self> {
        let mut credentials = HashMap::new();
        for option in options {
            // The text is not repeated in an error, since it may be the secret itself.
            let (selector, file) = option
                .split_once('=')
                .context("--credential takes NAME=FILE")?;
            let (selector, host) = selector
                .split_once('@')
                .map_or((selector, None), |(selector, host)| (selector, Some(host)));
            let (name, kind, place) = match selector.split(':').collect::<Vec<_>>()[..] {
                [name] => (name, Kind::Bearer, None),
                [name, kind, place] => (
                    name,
                    kind.parse().map_err(anyhow::Error::msg)?,
                    Some(place.to_owned()),
                ),
                _ => bail!("--credential takes NAME=FILE or NAME:KIND:PLACE=FILE"),
            };
            let is_readable = file == "-" || std::fs::exists(file).unwrap_or(false);
            anyhow::ensure!(
                is_readable,
                "--credential {name} must name a file that holds the value"
            );
            let new = NewCredential {
                kind,
                hosts: host.map(str::to_owned).into_iter().collect(),
                username: place.clone().filter(|_| kind == Kind::Basic),
                name: place.filter(|_| kind != Kind::Basic),
                value: Some(read_secret(file)?),
                ..serde_json::from_value(serde_json::json!({"kind": kind, "hosts": []}))?
            };
            credentials.insert(name.to_owned(), new);
        }
        Ok(Self(credentials))
    }

    pub fn hosts(&self) -> CredentialHosts {
        let with_hosts = self.0.iter().filter(|(_, new)| !new.hosts.is_empty());
        let rules = |new: &NewCredential| {
            new.hosts
                .iter()
                .flat_map(|host| host.parse::<HostRule>())
                .collect()
        };
        with_hosts
            .map(|(name, new)| (name.clone(), rules(new)))
            .collect()
    }

    /// Fails unless every credential that the tool uses was given.
    pub fn for_tool(&self, manifest: &Manifest) -> Result<Vec<CallCredential>, CallError> {
        let for_call = |declared: &CredentialUse| {
            let name = declared.name();
            let mut new = self.0.get(name).cloned().ok_or_else(|| CallError {
                message: format!(
                    "the tool uses the credential `{name}`: give it with --credential {name}=FILE"
                ),
                ..missing_error(name)
            })?;
            if new.hosts.is_empty() {
                // A credential needs a host, even for a tool that can reach none.
                let own = manifest.permissions.network.iter().map(HostRule::to_string);
                new.hosts = own.chain(["localhost".to_owned()]).collect();
            }
            let credential = Credential::try_from(new)?;
            credential.check_use(declared, manifest)?;
            let declared = declared.clone();
            Ok(CallCredential {
                declared,
                credential,
            })
        };
        manifest
            .permissions
            .credentials
            .iter()
            .map(for_call)
            .collect()
    }
}
