//! Makes a call's result from its last reply, and says whether the API has more than that holds.

use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::Kind;
use toolbus_schemas::{CallError, Code, Json};

use super::reply::{body_summary, is_truthy, next_link, status_of, unexpected_reply_error};
use super::{ApiPlan, BodyFormat, Continuation};

impl ApiPlan {
    /// Works out whether more results follow the single reply in `scope`.
    pub fn continuation(&self, scope: &Tree) -> Result<Continuation, CallError> {
        let declared = self.declared_next(scope)?;
        let linked = next_link(scope.get("headers")).map(Tree::from);
        if let Some(next) = declared
            .clone()
            .filter(|next| *next != Tree::Bool(true))
            .or(linked)
            .or(declared)
        {
            return Ok(Continuation::at(next));
        }
        let mut cursors = Vec::new();
        if self.kind == Kind::Graphql && self.next.is_none() {
            collect_end_cursors(scope.get("body").get("data"), &mut cursors);
        }
        Ok(match cursors[..] {
            [] => Continuation {
                is_truncated: status_of(scope) == Some(206),
                next: None,
            },
            [cursor] if is_truthy(cursor) => Continuation::at(cursor.clone()),
            _ => Continuation::at(Tree::Bool(true)),
        })
    }

    /// Evaluates `run.next`. Returns `None` if it is absent or says that there are no more results.
    pub(super) fn declared_next(&self, scope: &Tree) -> Result<Option<Tree>, CallError> {
        let found = self
            .next
            .as_ref()
            .map(|next| next.value(scope))
            .transpose()
            .map_err(|why| unexpected_reply_error(&why))?;
        Ok(found.filter(is_truthy))
    }

    /// Builds the call's result. `format` is the format of the body in `scope`.
    pub fn result(&self, scope: &Tree, format: BodyFormat) -> Result<Json, CallError> {
        let body = scope.get("body");
        let refuse =
            |what: &str| Err(self.failure(scope, Code::UPSTREAM_ERROR, what, body_summary(body)));
        let Some(shape) = &self.result else {
            return Ok(match self.kind {
                _ if self.pager.is_some() => {
                    Tree::object(["items", "truncated"].map(|name| (name, scope.get(name).clone())))
                        .to_json()
                }
                Kind::Graphql => body.get("data").to_json(),
                Kind::Http if format == BodyFormat::BrokenJson => {
                    return refuse("declared its reply to be JSON, and it is not");
                }
                _ => body.to_json(),
            });
        };
        let reads = &self.result_body_usage;
        // A paginated result is built from `items`, which the paginator has already found.
        let finds_nothing = self.pager.is_none() && reads.looks_inside() && !reads.finds_any(body);
        match format {
            BodyFormat::Text | BodyFormat::BrokenJson | BodyFormat::File if finds_nothing => {
                return refuse("answered with something other than the JSON that `result` reads");
            }
            // Any other status may well come without a body.
            BodyFormat::Empty
                if status_of(scope) == Some(200)
                    && reads.looks_inside()
                    && !reads.has_defaults() =>
            {
                return refuse(
                    "answered with an empty body, and not with the JSON that `result` reads",
                );
            }
            BodyFormat::Json if finds_nothing && !reads.has_defaults() => {
                return refuse("answered with JSON that has nothing of what `result` reads");
            }
            _ => {}
        }
        Ok(shape
            .value(scope)
            .map_err(|why| unexpected_reply_error(&why))?
            .to_json())
    }
}

/// Collects the `endCursor` of each GraphQL connection whose `pageInfo` says that it has another
/// page.
fn collect_end_cursors<'a>(data: &'a Tree, cursors: &mut Vec<&'a Tree>) {
    let page_info = data.get("pageInfo");
    if *page_info.get("hasNextPage") == Tree::Bool(true) {
        cursors.push(page_info.get("endCursor"));
    }
    for part in data
        .items()
        .iter()
        .chain(data.fields().map(|(_, field)| field))
    {
        collect_end_cursors(part, cursors);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::http_tool::testing::{plan, scope_with};

    #[test]
    fn a_reply_that_is_not_what_the_result_reads_is_no_answer() {
        let page = json!("<html><title>Sign in</title></html>");
        let file = json!({"$artifact": "id", "bytes": 3});
        for (result, status, body, format, expected) in [
            (
                json!("body.items[].title"),
                200,
                &page,
                BodyFormat::Text,
                None,
            ),
            (json!("body[].title"), 200, &page, BodyFormat::Text, None),
            (
                json!("{id: body.id, status: status}"),
                200,
                &page,
                BodyFormat::Text,
                None,
            ),
            (json!("body.{id: id}"), 200, &page, BodyFormat::Text, None),
            (
                json!({"id": "${body.id}"}),
                200,
                &page,
                BodyFormat::Text,
                None,
            ),
            (
                json!("body.items || `[]`"),
                200,
                &page,
                BodyFormat::Text,
                None,
            ),
            (json!("body.items"), 200, &file, BodyFormat::File, None),
            (
                json!("body.items"),
                200,
                &json!(null),
                BodyFormat::Empty,
                None,
            ),
            (
                json!("body.items[].title"),
                200,
                &json!({"error": "no"}),
                BodyFormat::Json,
                None,
            ),
            (
                json!("body[].title"),
                200,
                &json!({"error": "no"}),
                BodyFormat::Json,
                None,
            ),
            (
                json!("body.user.{id: id, name: name}"),
                200,
                &json!({"user": {"error": "no"}}),
                BodyFormat::Json,
                None,
            ),
            (
                json!("{n: body.count || `0`, all: body.items}"),
                200,
                &json!({"error": "no"}),
                BodyFormat::Json,
                None,
            ),
            (
                json!("body.items || body.rows"),
                200,
                &json!({"error": "no"}),
                BodyFormat::Json,
                None,
            ),
            (
                json!(null),
                200,
                &json!("{\"cut"),
                BodyFormat::BrokenJson,
                None,
            ),
            (
                json!("body"),
                200,
                &json!("OK"),
                BodyFormat::BrokenJson,
                Some(json!("OK")),
            ),
            (
                json!("body.message || body"),
                200,
                &page,
                BodyFormat::Text,
                Some(page.clone()),
            ),
            (
                json!("body | lines(@)"),
                200,
                &json!("a\nb"),
                BodyFormat::Text,
                Some(json!(["a", "b"])),
            ),
            (
                json!("status"),
                200,
                &page,
                BodyFormat::Text,
                Some(json!(200)),
            ),
            (
                json!("body.bytes"),
                200,
                &file,
                BodyFormat::File,
                Some(json!(3)),
            ),
            (
                json!("body.id"),
                204,
                &json!(null),
                BodyFormat::Empty,
                Some(json!(null)),
            ),
            (
                json!("body.items || `[]`"),
                200,
                &json!({}),
                BodyFormat::Json,
                Some(json!([])),
            ),
            (
                json!("body.user.name"),
                200,
                &json!({"user": null}),
                BodyFormat::Json,
                Some(json!(null)),
            ),
            (
                json!("body.items[0].id"),
                200,
                &json!({"items": []}),
                BodyFormat::Json,
                Some(json!(null)),
            ),
        ] {
            let made = plan(json!({"result": result})).result(&scope_with(status, body), format);
            let made = made
                .map(|json| json.parse().unwrap())
                .map_err(|error| error.code);
            assert_eq!(
                made,
                expected.ok_or(Code::UPSTREAM_ERROR),
                "{result} of {body}"
            );
        }
    }

    #[test]
    fn a_single_reply_says_whether_there_is_more() {
        let declared = json!({"next": "body.next"});
        let graphql = json!({"kind": "graphql", "query": "{ a }"});
        let open = json!({"pageInfo": {"hasNextPage": true, "endCursor": "c"}});
        for (run, status, body, is_truncated, next) in [
            (&declared, 200, json!({"next": "c"}), true, Some(json!("c"))),
            (&declared, 200, json!({"next": 0}), true, Some(json!(0))),
            (&declared, 200, json!({"next": true}), true, None),
            (&declared, 200, json!({"next": false}), false, None),
            (&declared, 200, json!({"next": ""}), false, None),
            (&declared, 200, json!({"next": {}}), false, None),
            (&declared, 200, json!({}), false, None),
            (&json!({}), 206, json!([1]), true, None),
            (
                &graphql,
                200,
                json!({"data": {"a": open}}),
                true,
                Some(json!("c")),
            ),
            (
                &graphql,
                200,
                json!({"data": {"a": [open, open]}}),
                true,
                None,
            ),
            (
                &graphql,
                200,
                json!({"data": {"a": {"pageInfo": {"hasNextPage": false}}}}),
                false,
                None,
            ),
        ] {
            let remainder = plan(run.clone())
                .continuation(&scope_with(status, &body))
                .unwrap();
            assert_eq!(
                remainder,
                Continuation {
                    is_truncated,
                    next: next.as_ref().map(Tree::from)
                },
                "{body}"
            );
        }
    }
}
