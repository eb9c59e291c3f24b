use crate::testing::any_tree;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::http_tool::Reply;
use crate::http_tool::testing::plan;

fn sign(first_url: &str, link: &str) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(format!("{first_url} {link}").as_bytes());
    hasher.finish().to_string()
}

/// One call, given `cursor`. `api` makes the body of the page at the `at` of a request's query or
/// body.
fn call(
    plan: &ApiPlan,
    cursor: Option<Tree>,
    api: impl Fn(usize) -> Tree,
) -> Result<(Vec<Tree>, Continuation), CallError> {
    let mut scope = Tree::object([(
        "parameters",
        Tree::object(cursor.map(|cursor| ("cursor", cursor))),
    )]);
    let mut request = plan.request(&scope)?;
    let mut pages = plan.start_paging(&mut request, &scope, &sign)?.unwrap();
    loop {
        let at = Some(pages.pager.cursor_in(&request, "at")).filter(|at| *at != Tree::Null);
        let body = api(at.map_or(0, |at| at.text().parse().unwrap()));
        Reply {
            status: 200,
            headers: Tree::object([]),
            body,
        }
        .add_to_scope(&mut scope);
        match pages.add_page(&request, None, &mut scope)? {
            Some(next) => request = next,
            None => break,
        }
    }
    let remainder = pages.finish(&mut scope);
    Ok((scope.get("items").items().to_vec(), remainder))
}

fn page_of(rows: &[Tree], at: usize, size: usize) -> Tree {
    let mut page = Tree::object([(
        "rows",
        Tree::Array(rows.iter().skip(at).take(size).cloned().collect()),
    )]);
    if at + size < rows.len() {
        page.set("next", Tree::Number((at + size).to_string()));
        page.set("link", Tree::String(format!("/other?at={}", at + size)));
    }
    page
}

fn offset_plan(paginate: Value) -> ApiPlan {
    let mut whole = json!({"by": "offset", "parameter": "at"});
    whole
        .as_object_mut()
        .unwrap()
        .extend(paginate.as_object().unwrap().clone());
    plan(json!({"query": {"at": "${parameters.cursor}"}, "paginate": whole}))
}

fn ways_to_page() -> Vec<Value> {
    let carried = json!({"at": "${parameters.cursor}"});
    vec![
        json!({"query": carried, "paginate": {"by": "offset", "parameter": "at"}}),
        json!({
            "body": carried,
            "paginate": {"by": "offset", "parameter": "at", "in_body": true, "next": "body.next"},
        }),
        json!({
            "query": carried,
            "paginate": {"by": "cursor", "parameter": "at", "next": "body.next"},
        }),
        json!({
            "body": carried,
            "paginate": {"by": "cursor", "parameter": "at", "in_body": true, "next": "body.next"},
        }),
        json!({
            "query": carried,
            "paginate": {"by": "link", "parameter": "at", "next": "body.link"},
        }),
        json!({"paginate": {"by": "link", "next": "body.link", "start": "parameters.cursor"}}),
    ]
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(400))]

    #[test]
    fn following_next_gives_each_row_once_and_unchanged(
        values in prop::collection::vec((any_tree(), any::<bool>()), 0..12),
        mut run in prop::sample::select(ways_to_page()),
        is_filtered in any::<bool>(),
        (size, max_items, max_pages) in (1..5_usize, 1..6_usize, 1..4_usize),
    ) {
        let row = |(id, (value, is_active)): (usize, (Tree, bool))| {
            Tree::object([
                ("id", Tree::Number(id.to_string())),
                ("value", value),
                ("active", Tree::Bool(is_active)),
            ])
        };
        let mut rows: Vec<_> = values.into_iter().enumerate().map(row).collect();
        run["paginate"]["items"] = json!(if is_filtered {
            "body.rows[?active]"
        } else {
            "body.rows"
        });
        run["paginate"]["max_items"] = json!(max_items);
        run["paginate"]["max_pages"] = json!(max_pages);
        let plan = plan(run);

        let mut joined = Vec::new();
        let mut cursor = None;
        for calls in 1.. {
            let (items, remainder) = call(&plan, cursor, |at| page_of(&rows, at, size)).unwrap();
            prop_assert!(items.len() <= max_items && calls < 40);
            prop_assert_eq!(remainder.is_truncated, remainder.next.is_some());
            joined.extend(items);
            cursor = remainder.next;
            if cursor.is_none() {
                break;
            }
        }
        rows.retain(|row| !is_filtered || *row.get("active") == Tree::Bool(true));
        prop_assert_eq!(joined, rows);
    }
}

#[test]
fn an_offset_counts_the_rows_that_the_api_sent() {
    let rows: Vec<_> = (0..7)
        .map(|id| Tree::from(&json!({"id": id, "active": id == 0 || id > 3, "tags": [id]})))
        .collect();
    for (paginate, expected) in [
        (
            json!({"items": "body.rows[?active].id"}),
            Ok(json!([0, 4, 5, 6])),
        ),
        (
            json!({"items": "body.rows | [?active] | [].id", "rows": "body.rows"}),
            Ok(json!([0, 4, 5, 6])),
        ),
        (
            json!({"items": "map(&id, body.rows[?active])"}),
            Ok(json!([0, 4, 5, 6])),
        ),
        (
            json!({"items": "body.rows[?active].tags[]", "rows": "body.rows"}),
            Ok(json!([0, 4, 5, 6])),
        ),
        (
            json!({"items": "body.rows[?active].tags[]"}),
            Err(Code::UPSTREAM_ERROR),
        ),
        (json!({"items": "body.other"}), Err(Code::UPSTREAM_ERROR)),
        (
            json!({"items": "body.rows", "max_items": "some"}),
            Err(Code::SCHEMA_VIOLATION),
        ),
    ] {
        let called = call(&offset_plan(paginate.clone()), None, |at| {
            page_of(&rows, at, 2)
        });
        let items = called
            .map(|(items, _)| Tree::Array(items))
            .map_err(|error| error.code);
        assert_eq!(
            items,
            expected.map(|items| Tree::from(&items)),
            "{paginate}"
        );
    }
}

#[test]
fn an_api_that_ignores_the_parameter_gives_its_page_once() {
    let page = Tree::from(&json!({"rows": [{"id": 1}], "next": 1}));
    let by_cursor = json!({"by": "cursor", "next": "body.next", "items": "body.rows"});
    for paginate in [json!({"items": "body.rows"}), by_cursor] {
        let (items, remainder) = call(&offset_plan(paginate), None, |_| page.clone()).unwrap();
        assert_eq!((items.len(), remainder.is_truncated), (1, true));
    }
}

#[test]
fn a_list_that_cannot_be_followed_to_its_end_is_truncated() {
    let by_cursor = json!({
        "by": "cursor",
        "next": "body.next",
        "items": "body.rows",
        "incomplete_when": "body.partial",
    });
    let by_link = json!({"by": "link", "next": "body.next", "items": "body.rows"});
    for (paginate, second_page, is_truncated) in [
        (&by_cursor, json!({"rows": [2]}), false),
        (&by_cursor, json!({"rows": [], "next": 1}), false),
        (&by_cursor, json!({"rows": [2], "next": 1}), true),
        (&by_cursor, json!({"rows": [2], "next": true}), true),
        (&by_cursor, json!({"rows": [2], "partial": true}), true),
        (&by_link, json!({"rows": [2], "next": "?other=2"}), true),
    ] {
        let first_page = json!({
            "rows": [1],
            "next": if *paginate == by_link { json!("?at=1") } else { json!(1) },
        });
        let api = |at| Tree::from(if at == 0 { &first_page } else { &second_page });
        let (_, remainder) = call(&offset_plan(paginate.clone()), None, api).unwrap();
        assert_eq!(
            remainder,
            Continuation {
                is_truncated,
                next: None
            },
            "{second_page}"
        );
    }
}

#[test]
fn only_a_link_that_the_same_request_led_to_goes_back_in() {
    let paginate = json!({
        "by": "link",
        "items": "body.rows",
        "next": "body.link",
        "start": "parameters.cursor",
        "max_pages": 1,
    });
    let own = plan(json!({"paginate": paginate}));
    let other = plan(json!({"query": {"state": "closed"}, "paginate": paginate}));
    let api = |at| page_of(&[Tree::Null, Tree::Bool(true)], at, 1);
    let next = call(&own, None, api).unwrap().1.next.unwrap().text();
    assert!(next.starts_with("https://a.example/other?at=1#"), "{next}");
    assert_eq!(
        call(&own, Some(next.as_str().into()), api).unwrap().0,
        [Tree::Bool(true)]
    );
    for (plan, given) in [
        (&other, &*next),
        (&own, &next.replace("other", "keys")),
        (&own, "https://a.example/keys"),
    ] {
        assert_eq!(
            call(plan, Some(given.into()), api).unwrap_err().code,
            Code::SCHEMA_VIOLATION,
            "{given}"
        );
    }
}
