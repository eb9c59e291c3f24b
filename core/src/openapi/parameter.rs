//! Turns a parameter of an operation into a parameter of its tool, and a field of its request.

use serde_json::Value;
use toolbus_schemas::manifest::Style;

use super::media_type::is_json;
use super::operation::{ManifestDraft, parameter_expression};
use super::outline::{LIST, OBJECT};
use super::references::entries;
use super::schema::ValuePosition;
use crate::http_tool::RESERVED_HEADERS;

/// OpenAPI says that a parameter with one of these names is ignored.
const IGNORED_HEADERS: [&str; 3] = ["accept", "content-type", "authorization"];

impl ManifestDraft<'_> {
    pub(super) fn add_parameter(&mut self, parameter: &Value, path: &str) -> Result<(), String> {
        let name = parameter["name"]
            .as_str()
            .ok_or("a parameter has no `name`")?;
        let place = parameter["in"]
            .as_str()
            .ok_or_else(|| format!("the parameter `{name}` has no `in`"))?;
        let is_required = parameter["required"] == true || place == "path";
        let is_among = |names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
        let is_left_out = match place {
            "cookie" if is_required => return Err(format!("it needs the cookie `{name}`")),
            "cookie" => true,
            "header" => is_among(&IGNORED_HEADERS) || is_among(&RESERVED_HEADERS),
            "path" => !path.contains(&format!("{{{name}}}")),
            "query" => false,
            _ => {
                return Err(format!(
                    "the parameter `{name}` is in `{place}`, which is not supported"
                ));
            }
        };
        if is_left_out {
            self.notes
                .insert(format!("the {place} parameter `{name}` is left out"));
            return Ok(());
        }

        let content = entries(&parameter["content"]).next();
        let source = &content.map_or(parameter, |(_, media)| media)["schema"];
        let may_be_structured = self.documents.allowed_types(&[source]) & (LIST | OBJECT) != 0;
        let style = match content {
            Some((media_type, _)) if is_json(media_type) => Some(Style::Json),
            Some((media_type, _)) if may_be_structured && !source.is_null() => {
                return Err(format!(
                    "the parameter `{name}` is written as {media_type}, which is not supported"
                ));
            }
            Some(_) => None,
            None => {
                let style = style_of(parameter, place)
                    .map_err(|why| format!("the parameter `{name}` {why}"))?;
                let marks_scalars = matches!(
                    style,
                    Style::Label | Style::LabelExploded | Style::Matrix | Style::MatrixExploded
                );
                (may_be_structured || marks_scalars).then_some(style)
            }
        };
        let schema = self.schemas.convert(source, ValuePosition::Data)?;
        let own_name = self.add_property(name, schema, parameter, is_required);
        let found = parameter_expression(&own_name);
        let template = format!("${{{found}}}");
        match place {
            "path" if parameter["x-multi-segment"] == true => {
                self.segments.insert(
                    name.to_owned(),
                    format!("${{split(to_string({found}), '/')}}"),
                );
            }
            "path" => {
                self.segments.insert(name.to_owned(), template);
                self.styles
                    .path
                    .extend(style.map(|style| (own_name, style)));
            }
            "header" => {
                self.headers.insert(name.to_owned(), template.into());
                self.styles
                    .headers
                    .extend(style.map(|style| (name.to_owned(), style)));
            }
            _ => {
                self.query.insert(name.to_owned(), template.into());
                self.styles
                    .query
                    .extend(style.map(|style| (name.to_owned(), style)));
            }
        }
        Ok(())
    }
}

/// Converts OpenAPI's `style` and `explode` to a manifest's style. For a form field, `place` is
/// `query`.
pub(super) fn style_of(source: &Value, place: &str) -> Result<Style, String> {
    let style =
        source["style"]
            .as_str()
            .unwrap_or(if place == "query" { "form" } else { "simple" });
    let explodes = source["explode"].as_bool().unwrap_or(style == "form");
    Ok(match (place, style, explodes) {
        ("query", "deepObject", _) => Style::DeepObject,
        ("query", "form" | "spaceDelimited" | "pipeDelimited", true) => Style::Explode,
        (_, "form" | "simple", false) => Style::Comma,
        (_, "spaceDelimited", _) => Style::Space,
        (_, "pipeDelimited", _) => Style::Pipe,
        ("path" | "query", "tabDelimited", _) => Style::Tab,
        ("path" | "header", "simple", true) => Style::Pairs,
        ("path", "label", false) => Style::Label,
        ("path", "label", true) => Style::LabelExploded,
        ("path", "matrix", false) => Style::Matrix,
        ("path", "matrix", true) => Style::MatrixExploded,
        _ => {
            return Err(format!(
                "has the style `{style}`, which a {place} does not take"
            ));
        }
    })
}
