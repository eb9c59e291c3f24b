//! Makes a request from a call's parameters. Each value is escaped for where it lands.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use super::Plan;
use crate::json::Tree;
use crate::manifest::Encoding;
use crate::template::{Shape, Unfilled};
use crate::{CallError, Code};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const URL_BYTES: usize = 32 * 1024;
const FORM_BYTES: usize = 16 * crate::limits::MIB;

#[derive(Clone, Debug)]
pub struct Outgoing {
    pub method: &'static str,
    pub url: Url,
    pub headers: Vec<(String, String)>,
    pub(super) body: Option<(Encoding, Tree)>,
}

/// A body, where a value that is `{"$artifact": ID}` stands for that file.
pub enum Payload<'a> {
    Bytes { media_type: &'static str, bytes: Vec<u8> },
    Raw(&'a Tree),
    Multipart(Vec<(&'a str, &'a Tree)>),
}

impl Plan {
    /// `scope` holds `parameters` and `context`.
    pub fn request(&self, scope: &Tree) -> Result<Outgoing, CallError> {
        let fill = |shape: &Option<Shape>| shape.as_ref().map_or(Ok(Tree::Null), |shape| shape.value(scope));
        let mut url = self.url.text_with(scope, in_url)?;
        let query = form(&fill(&self.query)?, URL_BYTES)?;
        if !query.is_empty() {
            url = format!("{url}{}{query}", if url.contains('?') { '&' } else { '?' });
        }
        let url = Url::parse(&url).ok().filter(|url| url.as_str().len() <= URL_BYTES);
        let url = url.ok_or_else(|| {
            CallError::at(Code::TOO_LARGE, "parameters", format!("make a URL of over {URL_BYTES} bytes"))
        })?;
        let mut headers = Vec::new();
        for (name, value) in fill(&self.headers)?.fields().filter(|(_, value)| **value != Tree::Null) {
            let text = if let Tree::Array(items) = value {
                items.iter().map(Tree::text).collect::<Vec<_>>().join(",")
            } else {
                value.text()
            };
            if text.contains(char::is_control) {
                return Err(Unfilled::Failed(
                    format!("run.headers.{name}"),
                    "a header may hold no control character".into(),
                )
                .into());
            }
            headers.push((name.to_lowercase(), text));
        }
        let body = match (&self.document, fill(&self.body)?) {
            (Some(document), variables) => {
                Some(Tree::object([("query", document.as_str().into()), ("variables", variables)]))
            }
            (None, body) => Some(body).filter(|body| *body != Tree::Null),
        };
        Ok(Outgoing { method: self.method, url, headers, body: body.map(|body| (self.encoding, body)) })
    }
}

impl Outgoing {
    pub fn payload(&self) -> Result<Option<Payload<'_>>, CallError> {
        let Some((encoding, body)) = &self.body else { return Ok(None) };
        Ok(Some(match encoding {
            Encoding::Json => Payload::Bytes { media_type: "application/json", bytes: body.to_json().as_str().into() },
            Encoding::Form => Payload::Bytes {
                media_type: "application/x-www-form-urlencoded",
                bytes: form(body, FORM_BYTES)?.into(),
            },
            Encoding::Raw => Payload::Raw(body),
            Encoding::Multipart => Payload::Multipart(
                body.fields()
                    .flat_map(|(name, field)| repeated(field).iter().map(move |value| (name.as_str(), value)))
                    .collect(),
            ),
        }))
    }

    /// The request that a redirect asks for. Only 307 and 308 repeat a method with its body.
    pub fn redirected(&self, status: u16, url: Url) -> Self {
        if [307, 308].contains(&status) || self.method == "HEAD" {
            return Self { url, ..self.clone() };
        }
        Self {
            method: "GET",
            url,
            headers: self.headers.iter().filter(|(name, _)| name != "content-type").cloned().collect(),
            body: None,
        }
    }

    /// Replaces one field of the query.
    pub fn set_in_query(&mut self, name: &str, value: &str) {
        let is_other =
            |pair: &&str| url::form_urlencoded::parse(pair.as_bytes()).next().is_some_and(|(own, _)| own != name);
        let mut pairs: Vec<_> =
            self.url.query().unwrap_or_default().split('&').filter(is_other).map(str::to_owned).collect();
        pairs.push(format!("{}={}", escape(name), escape(value)));
        self.url.set_query(Some(&pairs.join("&")));
    }
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// In a path a value is one segment, and an array is several.
fn in_url(value: &Tree, before: &str) -> Result<String, &'static str> {
    let (is_path, parts) =
        (!before.contains('?'), repeated(value).iter().map(|part| escape(&part.text())).collect::<Vec<_>>());
    if is_path && (parts.is_empty() || parts.iter().any(|part| ["", ".", ".."].contains(&part.as_str()))) {
        return Err("a part of a path may not be empty, `.` or `..`");
    }
    Ok(parts.join(if is_path { "/" } else { "," }))
}

fn repeated(value: &Tree) -> &[Tree] {
    match value {
        Tree::Null => &[],
        Tree::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

/// An array repeats its name, and an object's fields are `name[field]`. So it can be far larger than `fields`.
fn form(fields: &Tree, most: usize) -> Result<String, CallError> {
    fn add(name: &str, value: &Tree, form: &mut String, most: usize) -> Option<()> {
        let name = crate::excerpt(name, 256);
        repeated(value).iter().enumerate().try_for_each(|(index, item)| {
            let Tree::Object(fields) = item else {
                form.extend([if form.is_empty() { "" } else { "&" }, &escape(&name), "=", &escape(&item.text())]);
                return (form.len() <= most).then_some(());
            };
            let index = if let Tree::Array(_) = value { format!("[{index}]") } else { String::new() };
            fields.iter().try_for_each(|(key, field)| add(&format!("{name}{index}[{key}]"), field, form, most))
        })
    }
    let mut form = String::new();
    let fits = fields.fields().try_for_each(|(name, value)| add(name, value, &mut form, most));
    fits.map(|()| form).ok_or_else(|| {
        CallError::at(Code::TOO_LARGE, "parameters", format!("make a query or a form of over {most} bytes"))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use crate::Manifest;
    use crate::json::Tree;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn a_value_stays_where_it_was_put(text in r"[a./\\?#&=%@:+ \r\n$\{\}é2eE]{0,8}") {
            let run = json!({"kind": "http", "url": "https://a.example/x/${parameters}/y?fixed=${parameters}", "query": {"q": "${parameters}"}});
            let manifest: Manifest = serde_json::from_value(json!({"tool_id": "t", "description": "d", "run": run})).unwrap();
            match manifest.compile().unwrap().plan.unwrap().request(&Tree::object([("parameters", text.as_str().into())])) {
                Err(_) => prop_assert!(["", ".", ".."].contains(&text.as_str())),
                Ok(request) => {
                    let segments = request.url.path_segments().unwrap().map(|part| percent_encoding::percent_decode_str(part).decode_utf8().unwrap());
                    prop_assert_eq!(segments.collect::<Vec<_>>(), ["x", &text, "y"]);
                    prop_assert_eq!(json!(request.url.query_pairs().collect::<Vec<_>>()), json!([["fixed", text], ["q", text]]));
                    prop_assert_eq!(request.url.host_str(), Some("a.example"));
                }
            }
        }
    }
}
