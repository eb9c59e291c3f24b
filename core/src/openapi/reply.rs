//! Infers from an operation's response schemas how the API signals another page, and how it reports
//! a failure with a 2xx status.

use serde_json::{Map, Value, json};

use super::media_type::is_json;
use super::operation::field_expression;
use super::outline::{Applicability, BOOLEAN, LIST, NUMBER, Properties, TEXT};
use super::references::{entries, items};
use super::{ApiDescription, Operation};

// Names are compared in lower case, with nothing but their letters.
/// The objects in which a reply describes its page.
const PAGE_INFO_OBJECTS: &str = "links pages meta metadata responsemetadata pagination paging \
    pageinfo page cursor cursors next";
const CURSOR_FIELDS: &str = "next nextpage nextpageurl nextpageuri nextpagelink nextpagetoken \
    nextpagecursor nexturl nexturi nextlink nextcursor nexttoken nextmarker nextoffset \
    nextrecordsurl continuationtoken odatanextlink";
/// These name a cursor only within an object called `next`.
const CURSOR_FIELDS_IN_NEXT: &str = "href url link after cursor offset";
const HAS_MORE_FIELDS: &str =
    "hasmore hasnext hasnextpage hasmoreresults more moreresults istruncated truncated";
const IS_LAST_FIELDS: &str = "islast islastpage";
const PAGE_NUMBER_FIELDS: &str = "page currentpage";
const PAGE_COUNT_FIELDS: &str = "pages totalpages pagecount lastpage";
const MAX_DEPTH: usize = 2;
const MAX_CURSORS: usize = 4;
/// Detects an HTML page with the status 200, such as a proxy's sign-in page.
const WEB_PAGE_CONDITION: &str =
    "type(body) == 'string' && contains(headers.\"content-type\" || '', 'text/html')";
/// Detects Slack's errors for a token that no longer works.
const REFUSED_TOKEN_CONDITION: &str = "body.ok == `false` && contains(['invalid_auth', \
    'not_authed', 'token_expired', 'token_revoked', 'account_inactive'], body.error || '')";

/// Expressions over a reply that show whether there is another page.
#[derive(Default)]
struct PagingHints {
    cursors: Vec<String>,
    /// The fields that are true where there is more.
    flags: Vec<String>,
    /// Other conditions that hold where there is more.
    conditions: Vec<String>,
}

impl ApiDescription<'_> {
    /// Returns the fields of the manifest's `run` that interpret a reply, such as `error_when` and
    /// `next`.
    pub(super) fn reply_rules(
        &self,
        operation: &Operation,
        parameters: &[Value],
    ) -> Map<String, Value> {
        let takes = |name: &str| parameters.iter().any(|parameter| parameter["name"] == name);
        let success_fields = self.reply_properties(operation, |status| status.starts_with('2'));
        let failure_fields = self.reply_properties(operation, |status| !status.starts_with('2'));
        let mut rules = Map::new();
        let mut hints = PagingHints::default();
        let mut failures = Vec::from_iter(
            self.replies_with_json(operation)
                .then(|| WEB_PAGE_CONDITION.to_owned()),
        );
        if let Some(flag) = self.success_flag(&success_fields, &failure_fields) {
            failures.push(format!("body.{flag} == `false`"));
            rules.insert(
                "error_message".to_owned(),
                "body.error || body.errors".into(),
            );
            if flag == "ok" {
                rules.insert(
                    "credential_refused_when".to_owned(),
                    REFUSED_TOKEN_CONDITION.into(),
                );
            }
            // Slack describes few of its replies, and all that take a cursor give the next one
            // here.
            if flag == "ok" && takes("cursor") {
                hints
                    .cursors
                    .push("body.response_metadata.next_cursor".to_owned());
            }
        }
        if !failures.is_empty() {
            rules.insert("error_when".to_owned(), failures.join(" || ").into());
        }
        if self.holds_list(&success_fields) {
            self.find_paging_hints(&success_fields, "body", "", 0, &mut hints);
        }
        // Stripe and OpenAI continue from the id of the last item.
        let last_id = if success_fields.contains_key("last_id") {
            Some("body.last_id")
        } else {
            (takes("starting_after") && success_fields.contains_key("data"))
                .then_some("body.data[-1].id")
        };
        rules.extend(
            hints
                .expression(last_id)
                .map(|next| ("next".to_owned(), next.into())),
        );
        rules
    }

    /// Whether the operation's successful responses are described as JSON, and never as something
    /// that could be a web page.
    fn replies_with_json(&self, operation: &Operation) -> bool {
        let resolved = |value| self.documents.resolve(value).unwrap_or(&Value::Null);
        let successes = entries(resolved(&operation.definition["responses"]))
            .filter(|(status, _)| status.starts_with('2'));
        let described = successes.flat_map(|(_, response)| entries(&resolved(response)["content"]));
        let produced = items(
            operation
                .definition
                .get("produces")
                .unwrap_or(&self.documents.root["produces"]),
        );
        let media_types: Vec<_> = described
            .map(|(name, _)| name.as_str())
            .chain(produced.iter().filter_map(Value::as_str))
            .collect();
        media_types.iter().any(|name| is_json(name))
            && !media_types
                .iter()
                .any(|name| name.contains('*') || name.contains("html"))
    }

    /// A response that cannot be resolved is ignored, since the request can be made without it.
    fn reply_properties<'a>(
        &'a self,
        operation: &'a Operation,
        is_wanted: fn(&str) -> bool,
    ) -> Properties<'a> {
        let resolved = |value: &'a Value| self.documents.resolve(value).unwrap_or(&Value::Null);
        let mut schemas = Vec::new();
        for (_, response) in entries(resolved(&operation.definition["responses"]))
            .filter(|(status, _)| is_wanted(status))
        {
            let response = resolved(response);
            schemas.extend(response.get("schema"));
            schemas
                .extend(entries(&response["content"]).filter_map(|(_, media)| media.get("schema")));
        }
        self.documents.properties(&schemas, Applicability::Possible)
    }

    /// Returns the field that is false when a call has failed. A field that merely reports a state,
    /// as in a health check, does not count.
    fn success_flag(
        &self,
        success_fields: &Properties,
        failure_fields: &Properties,
    ) -> Option<&'static str> {
        let is_always = |properties: &Properties, name: &str, flag: bool| {
            let parts = self.documents.applicable_schemas(
                properties.get(name).map_or(&[][..], Vec::as_slice),
                Applicability::Possible,
            );
            parts
                .iter()
                .any(|part| part["const"] == flag || part["enum"] == json!([flag]))
        };
        let has_error = success_fields.contains_key("error")
            || (failure_fields.contains_key("ok") && failure_fields.contains_key("error"));
        let is_flag = |name: &&str| {
            is_always(success_fields, name, true) || is_always(failure_fields, name, false)
        };
        ["ok", "success"]
            .into_iter()
            .find(is_flag)
            .or((success_fields.contains_key("ok") && has_error).then_some("ok"))
    }

    /// A field such as `next` says nothing of pages in a reply that holds no list.
    fn holds_list(&self, properties: &Properties) -> bool {
        let is_list = |schemas: &Vec<&Value>| self.documents.allowed_types(schemas) & LIST != 0;
        properties.values().any(|schemas| {
            is_list(schemas)
                || self
                    .documents
                    .properties(schemas, Applicability::Possible)
                    .values()
                    .any(is_list)
        })
    }

    /// `object` is the expression for the object that has these properties, and `container` is that
    /// object's name.
    fn find_paging_hints(
        &self,
        properties: &Properties,
        object: &str,
        container: &str,
        depth: usize,
        hints: &mut PagingHints,
    ) {
        let mut page_number = None;
        let mut page_count = None;
        for (name, schemas) in properties {
            let word: String = name
                .to_lowercase()
                .chars()
                .filter(char::is_ascii_alphabetic)
                .collect();
            let is_among = |words: &str| words.split(' ').any(|known| known == word);
            let types = self.documents.allowed_types(schemas);
            let found = field_expression(object, name);
            let is_cursor = is_among(CURSOR_FIELDS)
                || (container == "next" && is_among(CURSOR_FIELDS_IN_NEXT))
                || (container == "metadata" && word == "continue");
            if is_cursor && types & TEXT != 0 {
                hints.cursors.push(found.clone());
            } else if is_cursor && types & NUMBER != 0 {
                // Some APIs give 0 after the last page, and JMESPath takes 0 for true.
                hints.cursors.push(format!("({found} != `0` && {found})"));
            } else if (is_cursor || is_among(HAS_MORE_FIELDS)) && types & BOOLEAN != 0 {
                hints.flags.push(found.clone());
            } else if is_among(IS_LAST_FIELDS) && types == BOOLEAN {
                hints.conditions.push(format!("{found} == `false`"));
            } else if is_among(PAGE_NUMBER_FIELDS) && types == NUMBER {
                page_number = Some(found.clone());
            } else if is_among(PAGE_COUNT_FIELDS) && types == NUMBER {
                page_count = Some(found.clone());
            }
            if is_among(PAGE_INFO_OBJECTS) && depth < MAX_DEPTH {
                self.find_paging_hints(
                    &self.documents.properties(schemas, Applicability::Possible),
                    &found,
                    &word,
                    depth + 1,
                    hints,
                );
            }
        }
        if let Some((number, count)) = page_number.zip(page_count) {
            hints.conditions.push(format!(
                "(type({number}) == 'number' && type({count}) == 'number' && {number} < {count})"
            ));
        }
    }
}

impl PagingHints {
    /// Builds the `next` expression, which gives the cursor if there is one, and otherwise whether
    /// there is another page.
    fn expression(mut self, last_id: Option<&str>) -> Option<String> {
        self.cursors.dedup();
        let flag = self.flags.first();
        let mut choices = self.cursors;
        choices.truncate(MAX_CURSORS);
        match (flag, last_id) {
            (Some(flag), Some(last_id)) if choices.is_empty() => {
                return Some(format!("{flag} && ({last_id} || `true`)"));
            }
            (Some(flag), _) if !choices.is_empty() => {
                return Some(format!(
                    "{flag} != `false` && ({} || {flag})",
                    choices.join(" || ")
                ));
            }
            (Some(flag), _) => choices.push(flag.clone()),
            (None, _) => choices.extend(self.conditions.into_iter().take(1)),
        }
        (!choices.is_empty()).then(|| choices.join(" || "))
    }
}
