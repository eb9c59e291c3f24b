//! Renders ADF blocks as Markdown. A rendering is used only if it parses back to the same node.

use toolbus_schemas::json::Tree;

use super::{
    CLOSING_COMMENT, COMMENT_START, OPENING_COMMENT_END, SELF_CLOSING_COMMENT_END,
    TEXT_BLOCK_KINDS, bare_node, content_of, inline, kind_of, normalize, parse, without_content,
};

struct RenderedBlock {
    markdown: String,
    /// The Markdown of the children alone, from which a list builds its items.
    children_markdown: String,
}

/// Renders a document's blocks, which must already be normalized.
pub(super) fn write(nodes: &[Tree]) -> String {
    let written: Vec<_> = nodes.iter().map(render_block).collect();
    let markdown = join_blocks("doc", nodes, &written);
    if parse::blocks(&markdown).is_ok_and(|read| read == nodes) {
        return markdown;
    }
    nodes
        .iter()
        .map(|node| json_comment(node, SELF_CLOSING_COMMENT_END))
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn render_block(node: &Tree) -> RenderedBlock {
    let kind = kind_of(node);
    let plain = expressible_part(node);
    let content = content_of(node);
    // Whatever Markdown's own syntax leaves out goes in comments around it.
    let complete = |markdown: String| {
        let markdown = if plain == *node {
            markdown
        } else {
            wrap_in_comments(node, &markdown)
        };
        round_trips(&markdown, node).then_some(markdown)
    };
    let without_child_blocks = match kind {
        "paragraph" | "heading" => text_block(&plain),
        "codeBlock" => Some(code_block(node)),
        "rule" => Some("---".to_owned()),
        "table" => table(node),
        _ => None,
    };
    if let Some(whole) = without_child_blocks.and_then(complete) {
        return RenderedBlock {
            markdown: whole,
            children_markdown: String::new(),
        };
    }

    let holds_text = TEXT_BLOCK_KINDS.contains(&kind);
    let children: Vec<_> = content
        .iter()
        .filter(|_| !holds_text)
        .map(render_block)
        .collect();
    let inner = match holds_text {
        true => text_block(&paragraph(content)).unwrap_or_default(),
        false => join_blocks(kind, content, &children),
    };
    let around_child_blocks = match kind {
        "blockquote" => Some(indented(&inner, "> ", "> ")),
        "bulletList" | "orderedList" => Some(list(node, &children)),
        _ => None,
    };
    let in_comments = || {
        Some(wrap_in_comments(node, &inner))
            .filter(|markdown| !inner.is_empty() && round_trips(markdown, node))
    };
    let whole = around_child_blocks
        .and_then(complete)
        .or_else(in_comments)
        .unwrap_or_else(|| json_comment(node, SELF_CLOSING_COMMENT_END));
    RenderedBlock {
        markdown: whole,
        children_markdown: inner,
    }
}

fn round_trips(markdown: &str, node: &Tree) -> bool {
    parse::blocks(markdown).is_ok_and(|read| read == std::slice::from_ref(node))
}

/// Returns the part of a node that Markdown's own syntax can express.
fn expressible_part(node: &Tree) -> Tree {
    let kind = kind_of(node);
    let is_plain = |name: &str| {
        [
            ("heading", "level"),
            ("codeBlock", "language"),
            ("orderedList", "order"),
        ]
        .contains(&(kind, name))
    };
    let attrs: Vec<_> = node
        .get("attrs")
        .fields()
        .filter(|(name, _)| is_plain(name))
        .collect();
    let mut plain = bare_node(kind);
    if !attrs.is_empty() {
        plain.set(
            "attrs",
            Tree::object(
                attrs
                    .into_iter()
                    .map(|(name, value)| (name.as_str(), value.clone())),
            ),
        );
    }
    if *node.get("content") != Tree::Null {
        plain.set("content", node.get("content").clone());
    }
    plain
}

fn join_blocks(parent: &str, nodes: &[Tree], written: &[RenderedBlock]) -> String {
    let mut markdown = String::new();
    let mut previous = None;
    for (
        node,
        RenderedBlock {
            markdown: whole, ..
        },
    ) in nodes.iter().zip(written)
    {
        let kind = kind_of(node);
        let is_list =
            ["bulletList", "orderedList"].contains(&kind) && !whole.starts_with(COMMENT_START);
        let may_interrupt = is_list && (whole.starts_with("- ") || whole.starts_with("1. "));
        markdown.push_str(match previous {
            None => "",
            Some("paragraph") if parent == "listItem" && may_interrupt => "\n",
            Some(_) => "\n\n",
        });
        // Markdown would take two lists in a row for one.
        match is_list && previous == Some(kind) {
            true => markdown.push_str(&wrap_in_comments(node, whole)),
            false => markdown.push_str(whole),
        }
        previous = Some(kind);
    }
    markdown
}

fn paragraph(content: &[Tree]) -> Tree {
    normalize(&Tree::object([
        ("type", "paragraph".into()),
        ("content", Tree::Array(content.to_vec())),
    ]))
}

/// Renders a paragraph or a heading.
fn text_block(node: &Tree) -> Option<String> {
    let prefix = match node.get("attrs").get("level").text().parse() {
        Ok(level @ 1..=6) => format!("{} ", "#".repeat(level)),
        _ => String::new(),
    };
    let spellings = inline::candidate_renderings(content_of(node), !prefix.is_empty());
    spellings
        .map(|text| format!("{prefix}{text}"))
        .find(|markdown| round_trips(markdown, node))
}

fn code_block(node: &Tree) -> String {
    let code: String = content_of(node)
        .iter()
        .filter_map(|text| text.get("text").as_str())
        .collect();
    let fence = "`".repeat(inline::longest_run_of_backticks(&code).max(2) + 1);
    let language = node
        .get("attrs")
        .get("language")
        .as_str()
        .unwrap_or_default();
    format!("{fence}{language}\n{code}\n{fence}")
}

fn list(node: &Tree, items: &[RenderedBlock]) -> String {
    let first: u32 = node.get("attrs").get("order").text().parse().unwrap_or(1);
    let item = |(number, item): (u64, &RenderedBlock)| {
        let marker = if kind_of(node) == "orderedList" {
            format!("{number}. ")
        } else {
            "- ".to_owned()
        };
        indented(&item.children_markdown, &marker, &" ".repeat(marker.len()))
    };
    (u64::from(first)..)
        .zip(items)
        .map(item)
        .collect::<Vec<_>>()
        .join("\n")
}

/// Renders a Markdown table. Returns `None` if a cell holds more than one paragraph.
fn table(node: &Tree) -> Option<String> {
    let mut lines = Vec::new();
    for (index, row) in content_of(node).iter().enumerate() {
        let usual_kind = if index == 0 {
            "tableHeader"
        } else {
            "tableCell"
        };
        let cells = content_of(row)
            .iter()
            .map(|each| cell(each, usual_kind))
            .collect::<Option<Vec<_>>>()?;
        lines.push(format!("| {} |", cells.join(" | ")));
        if index == 0 {
            lines.push(format!("|{}", " --- |".repeat(cells.len())));
        }
    }
    Some(lines.join("\n"))
}

fn cell(node: &Tree, usual_kind: &str) -> Option<String> {
    let [only] = content_of(node) else {
        return None;
    };
    let shell = without_content(node);
    let description = if shell == bare_node(usual_kind) {
        String::new()
    } else {
        json_comment(&shell, SELF_CLOSING_COMMENT_END)
    };
    let reads_back = |text: &String| {
        let read = parse::blocks(&format!("| {text} |\n| --- |")).unwrap_or_default();
        let cell = read
            .first()
            .and_then(|table| content_of(table).first())
            .and_then(|row| content_of(row).first());
        cell.is_some_and(|cell| content_of(cell) == std::slice::from_ref(only))
    };
    let spellings = inline::candidate_renderings(content_of(only), true);
    spellings
        .map(|text| format!("{description}{}", text.replace('|', "\\|")))
        .find(reads_back)
}

fn indented(markdown: &str, first: &str, rest: &str) -> String {
    let line = |(index, line): (usize, &str)| {
        let prefix = if index == 0 { first } else { rest };
        format!(
            "{}{line}",
            if line.is_empty() {
                prefix.trim_end()
            } else {
                prefix
            }
        )
    };
    markdown
        .split('\n')
        .enumerate()
        .map(line)
        .collect::<Vec<_>>()
        .join("\n")
}

fn wrap_in_comments(node: &Tree, markdown: &str) -> String {
    format!(
        "{}\n\n{markdown}\n\n{CLOSING_COMMENT}",
        json_comment(&without_content(node), OPENING_COMMENT_END)
    )
}

fn json_comment(node: &Tree, end: &str) -> String {
    // A `>` could end the comment, and a `|` could end a table cell. JSON has them only within
    // strings, where they can be escaped.
    let json = node
        .to_json()
        .as_str()
        .replace('>', "\\u003e")
        .replace('|', "\\u007c");
    format!("{COMMENT_START}{json}{end}")
}
