use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn document(content: &[Value]) -> Tree {
    (&json!({"type": "doc", "version": 1, "content": content})).into()
}

fn node(kind: &str, content: &[Value]) -> Value {
    json!({"type": kind, "content": content})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn marked(text: &str, marks: &[Value]) -> Value {
    json!({"type": "text", "text": text, "marks": marks})
}

fn paragraph(words: &str) -> Value {
    node("paragraph", &[text(words)])
}

fn node_with_paragraph(kind: &str, words: &str) -> Value {
    node(kind, &[paragraph(words)])
}

#[test]
fn usual_documents_are_plain_markdown_in_both_directions() {
    let strong = || json!({"type": "strong"});
    let link = json!({"type": "link", "attrs": {"href": "https://a.example/?a=1&b=2"}});
    let card = json!({"type": "inlineCard", "attrs": {"url": "https://a.example/OPS-1"}});
    let mention =
        json!({"type": "mention", "attrs": {"id": "70121:ab", "text": "@Ana", "accessLevel": ""}});
    let status = json!({"type": "status", "attrs": {"text": "DONE", "color": "green"}});
    let nested = node(
        "listItem",
        &[
            paragraph("20"),
            node("orderedList", &[node_with_paragraph("listItem", "a")]),
        ],
    );
    let table = json!({
        "type": "table",
        "attrs": {"layout": "default", "localId": "1"},
        "content": [
            node("tableRow", &[node_with_paragraph("tableHeader", "a"), node_with_paragraph("tableHeader", "b")]),
            node("tableRow", &[node_with_paragraph("tableCell", "1|2"), node("tableCell", &[node("paragraph", &[])])]),
        ],
    });
    for (block, markdown) in [
        (
            node(
                "bulletList",
                &[node_with_paragraph("listItem", "10"), nested],
            ),
            "- 10\n- 20\n  1. a",
        ),
        (
            json!({
                "type": "orderedList",
                "attrs": {"order": 3},
                "content": [node_with_paragraph("listItem", "c")],
            }),
            "3. c",
        ),
        (
            node(
                "paragraph",
                &[text("one"), json!({"type": "hardBreak"}), card],
            ),
            "one\n<https://a.example/OPS-1>",
        ),
        (
            node("paragraph", &[mention, text(" "), marked("see", &[link])]),
            "[@Ana](mention:70121:ab) [see](https://a.example/?a=1&b=2)",
        ),
        (
            node(
                "paragraph",
                &[
                    marked("a ", &[strong()]),
                    marked("b", &[json!({"type": "em"}), strong()]),
                ],
            ),
            "**a *b***",
        ),
        (
            node("paragraph", &[marked("a`b", &[json!({"type": "code"})])]),
            "``a`b``",
        ),
        (
            paragraph("snake_case, 2 * 3 and List<String>"),
            "snake_case, 2 * 3 and List<String>",
        ),
        (paragraph("1. *not* a list"), r"1\. \*not\* a list"),
        (
            json!({"type": "heading", "attrs": {"level": 2}, "content": [text("Steps")]}),
            "## Steps",
        ),
        (
            json!({
                "type": "codeBlock",
                "attrs": {"language": "sh"},
                "content": [text("a\n\n  b")],
            }),
            "```sh\na\n\n  b\n```",
        ),
        (node_with_paragraph("blockquote", "said"), "> said"),
        (table, "| a | b |\n| --- | --- |\n| 1\\|2 |  |"),
        (
            node("paragraph", &[status]),
            r#"[DONE](adf:node '{"type":"status","attrs":{"text":"DONE","color":"green"}}')"#,
        ),
        (
            node("paragraph", &[marked("a", &[json!({"type": "underline"})])]),
            r#"[a](adf:marks '[{"type":"underline"}]')"#,
        ),
        (
            node_with_paragraph("panel", "Mind"),
            "<!-- adf {\"type\":\"panel\"} -->\n\nMind\n\n<!-- /adf -->",
        ),
        (
            json!({"type": "blockCard", "attrs": {"url": "u"}}),
            r#"<!-- adf {"type":"blockCard","attrs":{"url":"u"}} /-->"#,
        ),
    ] {
        let document = document(&[block]);
        assert_eq!(to_markdown(&document).unwrap(), markdown);
        assert_eq!(
            from_markdown(markdown).unwrap(),
            normalize(&document),
            "{markdown}"
        );
    }
}

#[test]
fn text_that_has_no_node_stays_text() {
    for written in [
        "<div>a</div>",
        "<std::vector> of <b>",
        "![shot](https://a.example/a.png)",
        "<a@b.example>",
    ] {
        assert_eq!(
            from_markdown(written).unwrap(),
            document(&[paragraph(written)])
        );
    }
}

#[test]
fn markdown_that_would_lose_something_is_refused() {
    for (markdown, said) in [
        ("| a |\n| - |\n| b | lost |", "more cells"),
        ("[note]: lost", "nothing uses"),
        (
            "<!-- adf {\"type\":\"panel\"} -->\n\ntext",
            "has no `<!-- /adf -->`",
        ),
        ("<!-- /adf -->", "closes nothing"),
        ("<!-- adf {\"type\" /-->", "not valid"),
        (
            r#"[OPEN](adf:node '{"type":"status","attrs":{"text":"DONE"}}')"#,
            "change both",
        ),
        (&">".repeat(10_000), "nested"),
        (
            &format!("[{}]({})", "a\n".repeat(1000), "u".repeat(20_000)),
            "too many links",
        ),
    ] {
        let error = from_markdown(markdown).unwrap_err();
        assert!(error.contains(said), "{error}");
    }
}

fn any_words() -> impl Strategy<Value = String> {
    let awkward =
        r"([a1é ]|[*_`~\[\]()<>|\\&#!+=.:;'\x22\t\n-]|&amp;|<br>|-->|1\. |https://a\.b){1,6}";
    prop_oneof!["[a-c]{1,3}( [a-c]{1,3})?", awkward]
}

fn any_inline() -> impl Strategy<Value = Value> {
    let marks = vec![
        json!({"type": "strong"}),
        json!({"type": "em"}),
        json!({"type": "strike"}),
        json!({"type": "link", "attrs": {"href": "https://a.example/(a) b?c&amp;d"}}),
        json!({"type": "textColor", "attrs": {"color": "#ff0000"}}),
    ];
    prop_oneof![
        4 => any_words().prop_map(|words| text(&words)),
        3 => (any_words(), prop::sample::subsequence(marks, 1..3))
            .prop_map(|(words, marks)| marked(&words, &marks)),
        1 => any_words().prop_map(|words| marked(&words, &[json!({"type": "code"})])),
        1 => Just(json!({"type": "hardBreak"})),
        1 => any_words().prop_map(|name| json!({
            "type": "mention",
            "attrs": {"id": "1:a", "text": name},
        })),
        1 => any_words().prop_map(|path| json!({
            "type": "inlineCard",
            "attrs": {"url": format!("https://a.b/{path}")},
        })),
        1 => any_words().prop_map(|name| json!({
            "type": "status",
            "attrs": {"text": name, "localId": "7"},
        })),
    ]
}

fn any_text_block(shell: Value) -> impl Strategy<Value = Value> {
    prop::collection::vec(any_inline(), 0..5).prop_map(move |content| with_content(&shell, content))
}

fn with_content(shell: &Value, content: Vec<Value>) -> Value {
    let mut node = shell.clone();
    node["content"] = content.into();
    node
}

fn any_block() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        5 => any_text_block(json!({"type": "paragraph"})),
        1 => any_text_block(json!({
            "type": "paragraph",
            "marks": [{"type": "alignment", "attrs": {"align": "end"}}],
        })),
        1 => any_text_block(json!({"type": "heading", "attrs": {"level": 3}})),
        1 => any_text_block(json!({
            "type": "taskItem",
            "attrs": {"localId": "1", "state": "TODO"},
        })),
        1 => any_words().prop_map(|code| node("codeBlock", &[text(&code)])),
        1 => Just(json!({"type": "rule"})),
        1 => any_words().prop_map(|id| json!({"type": "media", "attrs": {"id": id, "width": 1.5}})),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let holder = |shells: Vec<Value>| {
            let content = prop::collection::vec(inner.clone(), 1..3);
            (prop::sample::select(shells), content)
                .prop_map(|(shell, content)| with_content(&shell, content))
        };
        let items = prop::collection::vec(holder(vec![json!({"type": "listItem"})]), 1..3);
        let lists = vec![
            json!({"type": "bulletList"}),
            json!({"type": "orderedList", "attrs": {"order": 9}}),
        ];
        let cell = holder(vec![
            json!({"type": "tableHeader"}),
            json!({"type": "tableCell", "attrs": {"colwidth": [80]}}),
        ]);
        let row = prop::collection::vec(cell, 1..3).prop_map(|cells| node("tableRow", &cells));
        prop_oneof![
            holder(vec![
                json!({"type": "blockquote"}),
                json!({"type": "expand", "attrs": {"title": "a --> b"}})
            ]),
            (prop::sample::select(lists), items)
                .prop_map(|(shell, items)| with_content(&shell, items)),
            prop::collection::vec(row, 1..3).prop_map(|rows| node("table", &rows)),
        ]
    })
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(200))]

    #[test]
    fn a_document_survives_being_read_and_written_back(
        blocks in prop::collection::vec(any_block(), 0..4),
    ) {
        let document = document(&blocks);
        let markdown = to_markdown(&document).unwrap();
        prop_assert_eq!(from_markdown(&markdown).unwrap(), normalize(&document), "{}", markdown);
    }

    /// Writing every paragraph as JSON, which is the writer's last resort, would pass the
    /// round-trip test above.
    #[test]
    fn any_paragraph_with_text_is_written_as_text(
        content in prop::collection::vec(any_inline(), 1..5),
    ) {
        let markdown = to_markdown(&document(&[node("paragraph", &content)])).unwrap();
        prop_assert!(!markdown.starts_with(COMMENT_START), "{}", markdown);
    }

    #[test]
    fn no_word_of_any_markdown_is_lost(
        markdown in r"(word|[ \n*_`~\[\]()<>|\\#!:-]|\n\n|    |\| - \|\n){0,24}",
    ) {
        if let Ok(document) = from_markdown(&markdown) {
            // The text of a link that is written by reference is there once, and its label twice.
            let is_kept = document.to_json().as_str().matches("word").count()
                >= markdown.matches("word").count();
            prop_assert!(is_kept || markdown.contains("]:"), "{:?}", document);
        }
    }
}
