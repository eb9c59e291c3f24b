//! Makes a request from a call's parameters. Each value is escaped for where it lands.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::{Api, Encoding, Style, Styles};
use toolbus_schemas::{CallError, Code};
use url::Url;

use super::encode::{
    self, Field, MAX_URL_BYTES, RequestLocation, escape, is_artifact, unsendable_error,
};
use super::{ApiPlan, REQUEST_VARIABLES};
use crate::expression::JsonTemplate;

const MAX_PART_NAME_BYTES: usize = 255;
const JSON: &str = "application/json";

#[derive(Clone, Debug)]
pub struct OutgoingRequest {
    pub method: &'static str,
    pub url: Url,
    pub headers: Vec<(String, String)>,
    pub(super) body: Option<(Encoding, Tree)>,
    pub(super) styles: Arc<CompiledStyles>,
}

/// A body, where a value that is `{"$artifact": ID}` stands for that file.
pub enum Payload<'a> {
    Bytes {
        media_type: &'static str,
        bytes: Vec<u8>,
    },
    Raw(&'a Tree),
    Multipart(Vec<Part>),
}

pub struct Part {
    pub name: String,
    pub value: Tree,
    /// When absent, a file has its own media type and text has none.
    pub media_type: Option<String>,
}

/// A manifest's `styles`, checked against the rest of its `run`.
#[derive(Debug)]
pub(super) struct CompiledStyles {
    declared: Styles,
    /// The parameter name and style of each URL expression that has a style, by the expression's
    /// index in the URL.
    url_styles: BTreeMap<usize, (String, Style)>,
    /// The fields that the manifest's `query` names.
    query_names: Vec<String>,
}

impl CompiledStyles {
    pub(super) fn compile(api: &Api) -> Result<Arc<Self>, String> {
        let styles = &api.styles;
        for (field, place, given) in [
            ("path", RequestLocation::Path, &styles.path),
            ("query", RequestLocation::Query, &styles.query),
            ("headers", RequestLocation::Header, &styles.headers),
            ("body", RequestLocation::Form, &styles.body),
        ] {
            if let Some((name, style)) = given.iter().find(|(_, style)| !place.supports(**style)) {
                return Err(format!(
                    "gives `{name}` the style `{style}`, which `{field}` does not take"
                ));
            }
        }
        if !styles.body.is_empty() && matches!(api.encoding, Encoding::Json | Encoding::Raw) {
            return Err("has `body`, which needs a form or a multipart `encoding`".to_owned());
        }
        if styles
            .part_types
            .values()
            .any(|kind| !kind.contains('/') || kind.contains(char::is_control))
        {
            return Err("has an entry in `part_types` that is no media type".to_owned());
        }

        let mut url_styles = BTreeMap::new();
        for (name, style) in &styles.path {
            for spelling in [name.clone(), Value::from(name.as_str()).to_string()] {
                for (start, _) in api
                    .url
                    .match_indices(&format!("${{parameters.{spelling}}}"))
                {
                    let before =
                        JsonTemplate::compile(&api.url[..start].into(), REQUEST_VARIABLES)?;
                    url_styles.insert(before.expressions().len(), (name.clone(), *style));
                }
            }
        }
        let keys = |fields: &Option<Value>| {
            Some(
                fields
                    .as_ref()?
                    .as_object()?
                    .keys()
                    .cloned()
                    .collect::<Vec<_>>(),
            )
        };
        for (field, given, known) in [
            (
                "path",
                &styles.path,
                Some(url_styles.values().map(|(name, _)| name.clone()).collect()),
            ),
            ("query", &styles.query, keys(&api.query)),
            ("headers", &styles.headers, keys(&api.headers)),
            ("body", &styles.body, keys(&api.body)),
        ] {
            let Some(known) = known else { continue };
            let is_wildcard = |name: &str| name == "*" && ["query", "body"].contains(&field);
            if let Some(name) = given
                .keys()
                .find(|name| !is_wildcard(name) && !known.contains(name))
            {
                return Err(format!(
                    "names `{name}` under `{field}`, and the request has no such field"
                ));
            }
        }
        Ok(Arc::new(Self {
            declared: styles.clone(),
            url_styles,
            query_names: keys(&api.query).unwrap_or_default(),
        }))
    }
}

impl ApiPlan {
    /// Builds a call's request. `scope` must hold `parameters` and `context`.
    pub fn request(&self, scope: &Tree) -> Result<OutgoingRequest, CallError> {
        let fill = |shape: &Option<JsonTemplate>| {
            shape
                .as_ref()
                .map_or(Ok(Tree::Null), |shape| shape.value(scope))
        };
        let url = self.filled_url(scope, &fill(&self.query)?)?;
        let mut headers = Vec::new();
        for (name, value) in encode::non_null_fields(&fill(&self.headers)?) {
            let text = header_text(value, self.styles.declared.headers.get(name).copied());
            let text =
                text.map_err(|problem| unsendable_error(&format!("run.headers.{name}"), problem))?;
            headers.extend(text.map(|text| (name.to_lowercase(), text)));
        }
        let body = match (&self.graphql_document, fill(&self.body)?) {
            (Some(document), variables) => Some(Tree::object([
                ("query", document.as_str().into()),
                ("variables", variables),
            ])),
            (None, body) => Some(body).filter(|body| *body != Tree::Null),
        };
        let body = body.map(|body| (self.encoding, body));
        Ok(OutgoingRequest {
            method: self.method,
            url,
            headers,
            body,
            styles: Arc::clone(&self.styles),
        })
    }

    fn filled_url(&self, scope: &Tree, query: &Tree) -> Result<Url, CallError> {
        let too_large = || {
            CallError::for_field(
                Code::TOO_LARGE,
                "parameters",
                format!("make a URL of over {MAX_URL_BYTES} bytes"),
            )
        };
        let written = Cell::new(0);
        let text = self.url.text_with(scope, |value, before| {
            let place = written.replace(written.get() + 1);
            url_text(value, before, self.styles.url_styles.get(&place))
        })?;
        let mut url = Url::parse(&text).map_err(|_| too_large())?;

        let mut reserved = self.styles.query_names.clone();
        reserved.extend(url.query_pairs().map(|(name, _)| name.into_owned()));
        let query = encode::url_encoded(
            query,
            &self.styles.declared.query,
            RequestLocation::Query,
            &reserved,
        )?;
        if !query.is_empty() {
            let fixed = url.query().filter(|fixed| !fixed.is_empty());
            let whole = fixed.map_or_else(|| query.clone(), |fixed| format!("{fixed}&{query}"));
            url.set_query(Some(&whole));
        }
        if url.as_str().len() > MAX_URL_BYTES {
            Err(too_large())
        } else {
            Ok(url)
        }
    }
}

impl OutgoingRequest {
    pub fn payload(&self) -> Result<Option<Payload<'_>>, CallError> {
        let Some((encoding, body)) = &self.body else {
            return Ok(None);
        };
        let holds_file = |field: &Tree| is_artifact(field) || field.items().iter().any(is_artifact);
        Ok(Some(match encoding {
            Encoding::Raw => Payload::Raw(body),
            Encoding::Auto if is_artifact(body) || body.as_str().is_some() => Payload::Raw(body),
            Encoding::Multipart => Payload::Multipart(self.parts(body)?),
            Encoding::Auto if body.fields().any(|(_, field)| holds_file(field)) => {
                Payload::Multipart(self.parts(body)?)
            }
            Encoding::Json | Encoding::Auto => Payload::Bytes {
                media_type: JSON,
                bytes: body.to_json().as_str().into(),
            },
            Encoding::Form => Payload::Bytes {
                media_type: "application/x-www-form-urlencoded",
                bytes: encode::url_encoded(
                    body,
                    &self.styles.declared.body,
                    RequestLocation::Form,
                    &[],
                )?
                .into(),
            },
        }))
    }

    fn parts(&self, body: &Tree) -> Result<Vec<Part>, CallError> {
        let styles = &self.styles.declared;
        let part = |Field { name, value, style }| {
            if name.len() > MAX_PART_NAME_BYTES {
                return Err(unsendable_error(
                    &name,
                    &format!("the name of a part may hold {MAX_PART_NAME_BYTES} bytes"),
                ));
            }
            let is_structured =
                matches!(value, Tree::Array(_) | Tree::Object(_)) && !is_artifact(&value);
            let usual = (is_structured || style == Style::Json).then(|| JSON.to_owned());
            Ok(Part {
                media_type: styles.part_types.get(&name).cloned().or(usual),
                name,
                value,
            })
        };
        encode::fields(body, &styles.body, RequestLocation::Multipart, &[])?
            .into_iter()
            .map(part)
            .collect()
    }

    /// The request that a redirect asks for. Only 307 and 308 repeat a method with its body.
    pub fn redirected(&self, status: u16, url: Url) -> Self {
        if [307, 308].contains(&status) || self.method == "HEAD" {
            return Self {
                url,
                ..self.clone()
            };
        }
        Self {
            method: "GET",
            url,
            headers: self
                .headers
                .iter()
                .filter(|(name, _)| name != "content-type")
                .cloned()
                .collect(),
            body: None,
            styles: Arc::clone(&self.styles),
        }
    }

    /// Replaces one field of the query.
    pub fn set_in_query(&mut self, name: &str, value: &str) {
        let is_other = |pair: &&str| {
            url::form_urlencoded::parse(pair.as_bytes())
                .next()
                .is_some_and(|(own, _)| own != name)
        };
        let mut pairs: Vec<_> = self
            .url
            .query()
            .unwrap_or_default()
            .split('&')
            .filter(is_other)
            .map(str::to_owned)
            .collect();
        pairs.push(format!("{}={}", escape(name), escape(value)));
        self.url.set_query(Some(&pairs.join("&")));
    }
}

/// Formats a value for a URL. In a path, a value is one segment, and a list without a style is
/// several.
fn url_text(
    value: &Tree,
    before: &str,
    styled: Option<&(String, Style)>,
) -> Result<String, &'static str> {
    let is_path = !before.contains('?');
    let segments = match (styled, value) {
        (Some(_), _) if is_path && encode::is_empty(value) => Vec::new(),
        (Some((name, style)), _) => vec![encode::to_styled_text(name, value, *style, escape)?],
        (None, Tree::Array(_)) if !is_path => {
            vec![encode::to_styled_text("", value, Style::Comma, escape)?]
        }
        (None, Tree::Array(items)) if items.contains(&Tree::Null) => {
            return Err("a part of a path may not be null");
        }
        (None, Tree::Array(items)) => items.iter().map(|item| escape(&item.text())).collect(),
        (None, _) => vec![escape(&value.text())],
    };
    if is_path
        && (segments.is_empty()
            || segments
                .iter()
                .any(|segment| ["", ".", ".."].contains(&segment.as_str())))
    {
        return Err("a part of a path may not be empty, `.` or `..`");
    }
    Ok(segments.join("/"))
}

/// Formats a header's value, or returns `None` if it is an empty list or object. Without a style, a
/// list is joined by commas and an object is JSON.
fn header_text(value: &Tree, style: Option<Style>) -> Result<Option<String>, &'static str> {
    let style = style.unwrap_or(if matches!(value, Tree::Object(_)) {
        Style::Json
    } else {
        Style::Comma
    });
    if style != Style::Json && encode::is_empty(value) {
        return Ok(None);
    }
    let text = encode::to_styled_text("", value, style, str::to_owned)?;
    if text.contains(char::is_control) {
        return Err("a header may hold no control character");
    }
    if text.starts_with(' ') || text.ends_with(' ') {
        return Err("a header may not begin or end with a space, which its receiver would remove");
    }
    Ok(Some(text))
}

#[cfg(test)]
mod tests;
