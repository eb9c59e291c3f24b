//! Paged APIs. A list that is cut short says so, and says where it continues.

use axum::response::Response as HttpResponse;
use serde_json::{Value, json};
use toolbus_client::{Code, Response};

use crate::support::{MockUpstream, RecordedRequest, code, http_response, json_ok, merge, result};

/// Serves seven rows, three to a page, of which the even ones are active. Its links repeat the
/// request's `key`.
fn serve_rows(seen: &RecordedRequest) -> HttpResponse {
    let query = seen.query();
    let at: usize = query["at"].as_str().map_or(0, |at| at.parse().unwrap());
    let rows: Vec<_> = (at..7)
        .take(3)
        .map(|id| json!({"id": id, "active": id % 2 == 0}))
        .collect();
    let next = Some(at + 3)
        .filter(|next| *next < 7)
        .map(|next| next.to_string());
    let key = query["key"]
        .as_str()
        .map(|key| format!("&key={key}"))
        .unwrap_or_default();
    let link = next
        .as_ref()
        .map(|next| format!(r#"<?at={next}{key}>; rel="next""#))
        .unwrap_or_default();
    http_response(
        200,
        &[("link", &link)],
        axum::Json(json!({"rows": rows, "next": next})),
    )
}

/// Returns the response's result, `truncated` and `next`.
fn outcome(response: &Response) -> (Value, bool, Value) {
    let metadata = &response.execution_metadata;
    (result(response), metadata.truncated, json!(metadata.next))
}

fn by_cursor() -> Value {
    json!({
        "query": {"at": "${parameters.cursor}"},
        "paginate": {"by": "cursor", "items": "body.rows", "next": "body.next", "parameter": "at"},
        "result": "items[].id",
    })
}

#[tokio::test]
async fn a_cut_list_is_flagged_whatever_its_result_and_next_leads_to_each_row_once() {
    let api = MockUpstream::start(serve_rows).await;
    let stack = api.stack_builder().start().await;
    let tool = async |run| {
        stack
            .add_http_tool("t", &api.url, run, json!({"side_effects": "read"}))
            .await
    };
    stack
        .put_api_credential(
            &api.host,
            json!({"kind": "query", "name": "key", "value": "the-key-123"}),
        )
        .await;

    tool(merge(
        by_cursor(),
        json!({
            "paginate": {
                "by": "cursor",
                "items": "body.rows",
                "next": "body.next",
                "parameter": "at",
                "max_pages": 2,
            },
        }),
    ))
    .await;
    assert_eq!(
        outcome(&stack.call("t", json!({})).await),
        (json!([0, 1, 2, 3, 4, 5]), true, json!("6"))
    );
    assert_eq!(
        outcome(&stack.call("t", json!({"cursor": "6"})).await),
        (json!([6]), false, json!(null))
    );

    tool(json!({"result": "body.rows[].id", "credential": "api"})).await;
    assert_eq!(
        outcome(&stack.call("t", json!({})).await),
        (json!([0, 1, 2]), true, json!("?at=3"))
    );
    tool(json!({"result": "body.rows[].id", "next": "body.next"})).await;
    assert_eq!(
        outcome(&stack.call("t", json!({})).await),
        (json!([0, 1, 2]), true, json!("3"))
    );

    for paginate in [
        json!({"by": "offset", "parameter": "at"}),
        json!({"by": "cursor", "parameter": "at", "next": "body.next"}),
        json!({"by": "link", "start": "parameters.cursor"}),
    ] {
        let query = if paginate["by"] == "link" {
            json!({})
        } else {
            json!({"at": "${parameters.cursor}"})
        };
        let paginate = merge(
            paginate,
            json!({"items": "body.rows[?active]", "max_items": 1}),
        );
        tool(json!({
            "query": query,
            "paginate": paginate,
            "result": "items[].id",
            "credential": "api",
        }))
        .await;
        let mut joined = Vec::new();
        let mut parameters = json!({});
        for _ in 0..6 {
            let (ids, is_truncated, next) = outcome(&stack.call("t", parameters).await);
            joined.extend(ids.as_array().unwrap().clone());
            assert!(!next.to_string().contains("the-key-123"), "{next}");
            if !is_truncated {
                break;
            }
            parameters = json!({"cursor": next});
        }
        assert_eq!(joined, [0, 2, 4, 6], "{paginate}");
    }
    api.take_requests();
    let made_up = stack
        .call("t", json!({"cursor": format!("{}/keys", api.url)}))
        .await;
    assert_eq!(code(&made_up), Code::SCHEMA_VIOLATION);
    assert_eq!(api.request_count(), 0);
}

#[tokio::test]
async fn a_limit_on_a_later_page_keeps_the_pages_so_far_and_any_other_failure_fails_the_call() {
    let api = MockUpstream::start(serve_rows).await;
    let stack = api.stack_builder().start().await;
    let read = || json!({"side_effects": "read"});
    let run = merge(
        by_cursor(),
        json!({"rate_limit_bucket": "lists", "result": "{ids: items[].id, status: status}"}),
    );
    stack.add_http_tool("list", &api.url, run, read()).await;
    stack
        .add_http_tool(
            "same",
            &api.url,
            json!({"rate_limit_bucket": "lists"}),
            read(),
        )
        .await;
    stack
        .add_http_tool(
            "other",
            &api.url,
            json!({"rate_limit_bucket": "other"}),
            read(),
        )
        .await;
    stack
        .add_http_tool("usual", &api.url, json!({}), read())
        .await;
    let fail_later = |failure: fn() -> HttpResponse| {
        api.answer_with(move |seen| {
            if seen.query()["at"] == "6" {
                failure()
            } else {
                serve_rows(seen)
            }
        });
    };

    fail_later(|| http_response(500, &[], ()));
    assert_eq!(
        code(&stack.call("list", json!({})).await),
        Code::UPSTREAM_ERROR
    );
    fail_later(|| json_ok(json!({"error": "no"})));
    assert_eq!(
        code(&stack.call("list", json!({})).await),
        Code::UPSTREAM_ERROR
    );

    fail_later(|| http_response(429, &[("retry-after", "3000")], ()));
    let so_far = json!({"ids": [0, 1, 2, 3, 4, 5], "status": 200});
    assert_eq!(
        outcome(&stack.call("list", json!({})).await),
        (so_far, true, json!("6"))
    );
    assert_eq!(
        code(&stack.call("same", json!({})).await),
        Code::RATE_LIMITED
    );
    for tool_id in ["other", "usual"] {
        result(&stack.call(tool_id, json!({})).await);
    }
}
