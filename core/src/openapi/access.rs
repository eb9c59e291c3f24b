//! Works out an operation's base URL and the credential that it needs.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};
use toolbus_schemas::credential::Kind;
use toolbus_schemas::json::Tree;
use toolbus_schemas::network;
use url::Url;

use super::references::{entries, items};
use super::{ApiDescription, Operation, slug, swagger};

/// What to store under a credential's name: the body of `PUT /v1/credentials/{name}` without its
/// secrets.
#[derive(Debug, Serialize)]
pub struct Credential {
    pub kind: Kind,
    /// The header or the field of the query that carries it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authorize_url: Option<String>,
    /// The OAuth scopes of the imported operations, separated by spaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    pub hosts: BTreeSet<String>,
}

impl Credential {
    fn new(kind: Kind, name: Option<&str>) -> Self {
        let name = name.map(str::to_owned);
        Self {
            kind,
            name,
            token_url: None,
            authorize_url: None,
            scope: None,
            hosts: BTreeSet::new(),
        }
    }

    /// Adds what another operation needs of the same credential.
    pub(super) fn merge(&mut self, other: Self) {
        let scopes: BTreeSet<_> = self
            .scope
            .iter()
            .chain(&other.scope)
            .flat_map(|scope| scope.split(' '))
            .collect();
        self.scope = (!scopes.is_empty()).then(|| Vec::from_iter(scopes).join(" "));
        self.hosts.extend(other.hosts);
    }

    /// Whether a parameter has the same name and location as this credential.
    pub(super) fn is_sent_as(&self, name: &str, place: &str) -> bool {
        match (self.kind, self.name.as_deref()) {
            (Kind::Query, own) => place == "query" && own == Some(name),
            (_, own) => {
                place == "header" && own.unwrap_or("authorization").eq_ignore_ascii_case(name)
            }
        }
    }
}

impl ApiDescription<'_> {
    pub(super) fn base_url(
        &self,
        operation: &Operation,
        notes: &mut BTreeSet<String>,
    ) -> Result<String, String> {
        let servers = self.servers(operation)?;
        let first = servers.first().map(server_url).unwrap_or_default();
        let url = match &self.options.base_url {
            // A relative server is a path on the host that served the description.
            Some(given)
                if first.starts_with('/')
                    && Url::parse(given).is_ok_and(|given| given.path() == "/") =>
            {
                format!("{}{first}", given.trim_end_matches('/'))
            }
            Some(given) => given.clone(),
            None => first,
        };
        let url = url.trim_end_matches('/');
        if url.contains(['{', '}']) || network::origin(url).is_err() {
            return Err("it names no server by a whole URL: give --base-url".to_owned());
        }
        if servers.len() > 1 && self.options.base_url.is_none() {
            notes.insert(format!(
                "{url} is the first of several servers; --base-url chooses another"
            ));
        }
        Ok(url.to_owned())
    }

    fn servers(&self, operation: &Operation) -> Result<Vec<Value>, String> {
        let root = &self.documents.root;
        if self.is_swagger {
            return Ok(vec![swagger::server(root, &operation.definition)]);
        }
        for level in [&operation.definition, operation.path_item, root] {
            let servers = self.documents.resolve_list(&level["servers"], "servers")?;
            if !servers.is_empty() {
                return servers
                    .iter()
                    .map(|server| self.documents.resolve_merged(server, "a server"))
                    .collect();
            }
        }
        Ok(Vec::new())
    }

    /// Returns the name and the requirements of the operation's credential, or `None` if it needs
    /// none.
    pub(super) fn credential(
        &self,
        operation: &Operation,
        parameters: &[Value],
        base_url: &str,
        notes: &mut BTreeSet<String>,
    ) -> Result<Option<(String, Credential)>, String> {
        let root = &self.documents.root;
        let schemes = if self.is_swagger {
            &root["securityDefinitions"]
        } else {
            &root["components"]["securitySchemes"]
        };
        let schemes = self.documents.resolve(schemes)?;
        let stated = operation
            .definition
            .get("security")
            .or(root.get("security"));
        let choices = self
            .documents
            .resolve_list(stated.unwrap_or(&Value::Null), "security")?;
        let mut usable = None;
        let mut problem = None;
        for choice in choices.iter().filter(|choice| **choice != json!({})) {
            match self.credential_for_requirement(choice, schemes, base_url) {
                Ok(found) => usable = usable.or(Some(found)),
                Err(why) => problem = problem.or(Some(why)),
            }
        }
        let needs_header = parameters.iter().any(|parameter| {
            let is_named = parameter["name"]
                .as_str()
                .is_some_and(|name| name.eq_ignore_ascii_case("authorization"));
            is_named && parameter["in"] == "header" && parameter["required"] == true
        });
        let (name, mut credential) = match (&self.options.credential, usable, problem) {
            (Some(given), Some((_, credential)), _) => (given.to_string(), credential),
            (Some(given), None, _) => {
                let defined = entries(schemes).find_map(|(name, _)| {
                    self.credential_for_requirement(&json!({name: []}), schemes, base_url)
                        .ok()
                });
                (
                    given.to_string(),
                    defined.map_or(Credential::new(Kind::Bearer, None), |(_, credential)| {
                        credential
                    }),
                )
            }
            (None, Some((_, credential)), _) if entries(schemes).count() == 1 => {
                (self.prefix.clone(), credential)
            }
            (None, Some((scheme, credential)), _) => (self.credential_name(&scheme), credential),
            (None, None, Some(problem)) if !choices.contains(&json!({})) => return Err(problem),
            (None, None, _) if needs_header => (
                self.credential_name("authorization"),
                Credential::new(Kind::Header, Some("Authorization")),
            ),
            (None, None, _) => {
                if stated.is_none() && entries(schemes).next().is_some() {
                    notes.insert(
                        "no security scheme is applied, so no credential is sent; --credential \
                         adds one"
                            .into(),
                    );
                }
                return Ok(None);
            }
        };
        credential
            .hosts
            .insert(network::origin(base_url)?.to_string());
        Ok(Some((name, credential)))
    }

    fn credential_name(&self, scheme: &str) -> String {
        format!("{}_{}", self.prefix, slug(scheme))
            .chars()
            .take(64)
            .collect()
    }

    /// Returns the scheme's name and the credential for one of an operation's security
    /// requirements.
    fn credential_for_requirement(
        &self,
        requirement: &Value,
        schemes: &Value,
        base_url: &str,
    ) -> Result<(String, Credential), String> {
        let [(name, scopes)] = entries(requirement).collect::<Vec<_>>()[..] else {
            return Err("it needs several credentials at once".to_owned());
        };
        let scheme = schemes
            .get(name)
            .ok_or_else(|| format!("its security scheme `{name}` is not defined"))?;
        let scheme = self.documents.resolve(scheme)?;
        let word = |field: &str| scheme[field].as_str().unwrap_or_default().to_lowercase();
        let credential = match (&*word("type"), &*word("scheme"), &*word("in")) {
            ("http", "bearer", _) | ("openidconnect", ..) => Credential::new(Kind::Bearer, None),
            ("http", "basic", _) | ("basic", ..) => Credential::new(Kind::Basic, None),
            ("apikey", _, "header") => Credential::new(Kind::Header, scheme["name"].as_str()),
            ("apikey", _, "query") => Credential::new(Kind::Query, scheme["name"].as_str()),
            ("oauth2", ..) => oauth_credential(scheme, scopes, base_url),
            _ => {
                return Err(format!(
                    "its security scheme `{name}` is no key in a header or query, Basic, bearer \
                     or OAuth"
                ));
            }
        };
        Ok((name.clone(), credential))
    }
}

/// Returns a server's URL with each variable set to its default. A variable without a default stays
/// in its braces.
fn server_url(server: &Value) -> String {
    let mut url = server["url"].as_str().unwrap_or_default().to_owned();
    for (name, variable) in
        entries(&server["variables"]).filter(|(_, variable)| !variable["default"].is_null())
    {
        url = url.replace(
            &format!("{{{name}}}"),
            &Tree::from(&variable["default"]).text(),
        );
    }
    url
}

/// For an OAuth flow that toolbus cannot run, the user supplies a bearer token.
fn oauth_credential(scheme: &Value, scopes: &Value, base_url: &str) -> Credential {
    let of_swagger =
        (scheme["flow"] == "accessCode" || scheme["flow"] == "application").then_some(scheme);
    let flow = ["authorizationCode", "clientCredentials"]
        .iter()
        .find_map(|flow| scheme["flows"].get(flow));
    let Some(flow) = flow.or(of_swagger) else {
        return Credential::new(Kind::Bearer, None);
    };
    let address = |field: &str| {
        Some(
            Url::parse(&format!("{base_url}/"))
                .ok()?
                .join(flow[field].as_str()?)
                .ok()?
                .into(),
        )
    };
    let scopes: Vec<_> = items(scopes).iter().filter_map(Value::as_str).collect();
    Credential {
        token_url: address("tokenUrl"),
        authorize_url: address("authorizationUrl"),
        scope: (!scopes.is_empty()).then(|| scopes.join(" ")),
        ..Credential::new(Kind::Oauth2, None)
    }
}
