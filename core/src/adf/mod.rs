//! Converts between the Atlassian Document Format (ADF), in which Jira keeps rich text, and
//! Markdown.
//!
//! Converting a document to Markdown and back gives the same document. A node that Markdown has no
//! syntax for is kept as JSON, in an HTML comment or in the title of a link. The writer parses each
//! piece back before it accepts it, and falls back on that JSON, so the guarantee also holds for
//! unknown kinds of node.

mod blocks;
mod inline;
mod parse;
#[cfg(test)]
mod tests;

use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MIB;

/// Jira itself takes about 32,000 characters in a field.
const MAX_BYTES: usize = 2 * MIB;

/// Begins a comment that holds a node's JSON.
const COMMENT_START: &str = "<!-- adf ";
/// Ends such a comment when the node's content follows it, up to [`CLOSING_COMMENT`].
const OPENING_COMMENT_END: &str = " -->";
/// Ends such a comment when it holds the whole node.
const SELF_CLOSING_COMMENT_END: &str = " /-->";
const CLOSING_COMMENT: &str = "<!-- /adf -->";
/// The address of a link whose title is an inline node.
const NODE_LINK: &str = "adf:node";
/// The address of a link whose title is the marks of its text.
const MARKS_LINK: &str = "adf:marks";
/// Comes before an account's id in the address of a link.
const MENTION_LINK: &str = "mention:";

/// The blocks whose content is text, and not other blocks.
const TEXT_BLOCK_KINDS: [&str; 5] = [
    "paragraph",
    "heading",
    "taskItem",
    "decisionItem",
    "caption",
];
/// The nodes whose `localId` is optional. Jira's editor makes those ids for its own use.
const KINDS_WITH_OPTIONAL_ID: [&str; 14] = [
    "paragraph",
    "heading",
    "blockquote",
    "codeBlock",
    "rule",
    "bulletList",
    "orderedList",
    "listItem",
    "table",
    "tableRow",
    "tableHeader",
    "tableCell",
    "mention",
    "inlineCard",
];

pub fn to_markdown(document: &Tree) -> Result<String, String> {
    if kind_of(document) != "doc" {
        return Err("it is not an Atlassian document, whose `type` is `doc`".to_owned());
    }
    check_size(document.to_json().as_str())?;
    Ok(blocks::write(content_of(&normalize(document))))
}

pub fn from_markdown(markdown: &str) -> Result<Tree, String> {
    check_size(markdown)?;
    let content = Tree::Array(parse::blocks(markdown)?);
    Ok(Tree::object([
        ("type", "doc".into()),
        ("version", Tree::Number("1".to_owned())),
        ("content", content),
    ]))
}

fn check_size(text: &str) -> Result<(), String> {
    if text.len() > MAX_BYTES {
        Err(format!("the document is over {} MiB", MAX_BYTES / MIB))
    } else {
        Ok(())
    }
}

fn kind_of(node: &Tree) -> &str {
    node.get("type").as_str().unwrap_or_default()
}

fn content_of(node: &Tree) -> &[Tree] {
    node.get("content").items()
}

/// Builds a node or a mark that has nothing but its type.
fn bare_node(kind: &str) -> Tree {
    Tree::object([("type", kind.into())])
}

fn with_attrs<'a>(kind: &str, attrs: impl IntoIterator<Item = (&'a str, Tree)>) -> Tree {
    Tree::object([("type", kind.into()), ("attrs", Tree::object(attrs))])
}

/// The node without its `content`.
fn without_content(node: &Tree) -> Tree {
    let fields = node.fields().filter(|(name, _)| *name != "content");
    Tree::Object(
        fields
            .map(|(name, field)| (name.clone(), field.clone()))
            .collect(),
    )
}

/// Returns the text that represents an inline node in the surrounding text.
fn label_of(node: &Tree) -> &str {
    let mut texts = ["text", "shortName", "url", "alt"]
        .into_iter()
        .filter_map(|name| node.get("attrs").get(name).as_str());
    texts.find(|text| !text.is_empty()).unwrap_or(kind_of(node))
}

/// Gives equivalent nodes one canonical form: default attributes are removed, marks are sorted, and
/// adjacent text is merged.
fn normalize(node: &Tree) -> Tree {
    let Tree::Object(fields) = node else {
        return node.clone();
    };
    let kind = kind_of(node);
    let mut tidied = Tree::object([]);
    for (name, field) in fields {
        let (field, is_needless) = match (name.as_str(), field) {
            ("attrs", Tree::Object(attrs)) => {
                let mut attrs = attrs.clone();
                attrs.retain(|name, value| !is_redundant_attribute(kind, name, value));
                let is_empty = attrs.is_empty();
                (Tree::Object(attrs), is_empty)
            }
            ("marks", Tree::Array(marks)) => {
                let mut sorted: Vec<_> = marks.iter().map(normalize).collect();
                sorted.sort_by(|left, right| kind_of(left).cmp(kind_of(right)));
                (Tree::Array(sorted), marks.is_empty())
            }
            ("content", Tree::Array(children)) => {
                let children = normalize_all(children);
                let is_needless = children.is_empty()
                    && (TEXT_BLOCK_KINDS.contains(&kind) || kind == "codeBlock");
                (Tree::Array(children), is_needless)
            }
            _ => (field.clone(), false),
        };
        if !is_needless {
            tidied.set(name, field);
        }
    }
    tidied
}

fn normalize_all(nodes: &[Tree]) -> Vec<Tree> {
    let mut tidied: Vec<Tree> = Vec::new();
    for node in nodes.iter().map(normalize) {
        let text = node
            .get("text")
            .as_str()
            .filter(|_| kind_of(&node) == "text");
        let before = tidied
            .last_mut()
            .filter(|last| kind_of(last) == "text" && last.get("marks") == node.get("marks"));
        match (text, before.and_then(|last| last.at_mut("/text"))) {
            (Some(""), _) => {}
            (Some(text), Some(Tree::String(before))) => before.push_str(text),
            _ => tidied.push(node),
        }
    }
    tidied
}

fn is_redundant_attribute(kind: &str, attribute: &str, value: &Tree) -> bool {
    match (kind, attribute, value) {
        (_, _, Tree::Null) => KINDS_WITH_OPTIONAL_ID.contains(&kind) || kind == "link",
        (_, "localId", _) => KINDS_WITH_OPTIONAL_ID.contains(&kind),
        ("orderedList", "order", Tree::Number(number))
        | ("tableCell" | "tableHeader", "colspan" | "rowspan", Tree::Number(number)) => {
            number == "1"
        }
        ("table", "isNumberColumnEnabled", Tree::Bool(is_enabled)) => !is_enabled,
        ("table", "layout", Tree::String(layout)) => layout == "default",
        ("codeBlock", "language", Tree::String(text))
        | ("mention", "accessLevel" | "text", Tree::String(text))
        | ("link", "title", Tree::String(text)) => text.is_empty(),
        _ => false,
    }
}
