//! Writes the text of a paragraph, with its marks, links, mentions and breaks, as Markdown.

use toolbus_schemas::json::Tree;

use super::{MARKS_LINK, MENTION_LINK, NODE_LINK, bare_node, kind_of, label_of, with_attrs};

/// The marks that Markdown opens and closes around text, outermost first.
const SPANS: [(&str, &str); 4] = [
    ("link", "["),
    ("strong", "**"),
    ("em", "*"),
    ("strike", "~~"),
];

#[derive(Clone, Copy)]
struct Style {
    /// Whether characters that could be syntax are escaped. Most text reads better without.
    escapes: bool,
    syntax: Syntax,
}

/// Says where Markdown's own syntax is used. Elsewhere, the node's JSON goes in the title of a
/// link.
#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    Everywhere,
    /// Everywhere except for emphasis that begins or ends with a space or punctuation, which
    /// Markdown may not recognise.
    AroundWords,
    Nowhere,
}

/// Returns ways to render `nodes`, from the most readable to the most reliable. The caller takes
/// the first that parses back to the same nodes.
pub(super) fn candidate_renderings(
    nodes: &[Tree],
    is_one_line: bool,
) -> impl Iterator<Item = String> {
    let styles = [
        Style {
            escapes: false,
            syntax: Syntax::Everywhere,
        },
        Style {
            escapes: true,
            syntax: Syntax::Everywhere,
        },
        Style {
            escapes: false,
            syntax: Syntax::AroundWords,
        },
        Style {
            escapes: true,
            syntax: Syntax::AroundWords,
        },
        Style {
            escapes: true,
            syntax: Syntax::Nowhere,
        },
    ];
    styles
        .into_iter()
        .map(move |style| write(nodes, is_one_line, style))
}

fn write(nodes: &[Tree], is_one_line: bool, style: Style) -> String {
    let mut markdown = String::new();
    let mut open: Vec<&Tree> = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let next = nodes.get(index + 1);
        let marks = node.get("marks").items();
        let text = node
            .get("text")
            .as_str()
            .filter(|_| kind_of(node) == "text");
        let has_syntax = text.is_some_and(|text| has_syntax_for(text, marks, style.syntax));
        change_spans(
            &mut markdown,
            &mut open,
            if has_syntax { marks } else { &[] },
        );
        let starts_line = markdown.is_empty() || markdown.ends_with('\n');
        let piece = match text {
            Some(text) if !has_syntax => titled_link(text, MARKS_LINK, node.get("marks")),
            Some(text) if marks.contains(&bare_node("code")) => code_span(text),
            // At the start of a line a tag could open a block of HTML, which would run on into the
            // next paragraph.
            Some(text) if style.escapes || starts_line && text.trim_start().starts_with('<') => {
                escaped(
                    text,
                    starts_line,
                    next.is_none_or(|next| kind_of(next) == "hardBreak"),
                )
            }
            Some(text) => text.to_owned(),
            None if style.syntax == Syntax::Nowhere => titled_link(label_of(node), NODE_LINK, node),
            None if *node == bare_node("hardBreak") => {
                let is_between_lines = !is_one_line && !starts_line && next.is_some();
                if is_between_lines { "\n" } else { "<br>" }.to_owned()
            }
            None => render_non_text_node(node),
        };
        markdown.push_str(&piece);
    }
    change_spans(&mut markdown, &mut open, &[]);
    markdown
}

fn has_syntax_for(text: &str, marks: &[Tree], syntax: Syntax) -> bool {
    let is_link = |mark: &Tree| {
        kind_of(mark) == "link"
            && mark
                .get("attrs")
                .fields()
                .all(|(name, _)| name == "href" || name == "title")
    };
    let is_emphasis = |mark: &Tree| ["strong", "em", "strike"].map(bare_node).contains(mark);
    let are_known = marks
        .iter()
        .all(|mark| is_link(mark) || is_emphasis(mark) || *mark == bare_node("code"));
    let is_a_word =
        text.starts_with(char::is_alphanumeric) && text.ends_with(char::is_alphanumeric);
    match syntax {
        Syntax::Everywhere => are_known,
        Syntax::AroundWords => are_known && (is_a_word || !marks.iter().any(is_emphasis)),
        Syntax::Nowhere => marks.is_empty(),
    }
}

/// Closes the spans that are not among `marks`, and opens those that are missing.
fn change_spans<'a>(markdown: &mut String, open: &mut Vec<&'a Tree>, marks: &'a [Tree]) {
    let kept = open.iter().take_while(|mark| marks.contains(mark)).count();
    for mark in open.drain(kept..).rev() {
        match SPANS.iter().find(|(kind, _)| *kind == kind_of(mark)) {
            Some(("link", _)) | None => {
                let attribute = |name| mark.get("attrs").get(name).as_str();
                markdown.push_str(&link_end(
                    attribute("href").unwrap_or_default(),
                    attribute("title"),
                ));
            }
            Some((_, delimiter)) => markdown.push_str(delimiter),
        }
    }
    for (kind, delimiter) in SPANS {
        if let Some(mark) = marks
            .iter()
            .find(|mark| kind_of(mark) == kind && !open.contains(mark))
        {
            markdown.push_str(delimiter);
            open.push(mark);
        }
    }
}

/// Renders an inline node that is not text, such as a mention or a card.
fn render_non_text_node(node: &Tree) -> String {
    let attrs = node.get("attrs");
    let id = attrs.get("id");
    let name = attrs.get("text");
    let url = attrs.get("url");
    if *node == with_attrs("inlineCard", [("url", url.clone())]) {
        return format!("<{}>", url.text());
    }
    let named = [("id", id.clone()), ("text", name.clone())]
        .into_iter()
        .filter(|(_, value)| *value != Tree::Null);
    if *node == with_attrs("mention", named) {
        let label = escaped(name.as_str().unwrap_or_default(), false, false);
        return format!(
            "[{label}{}",
            link_end(&format!("{MENTION_LINK}{}", id.text()), None)
        );
    }
    titled_link(label_of(node), NODE_LINK, node)
}

fn titled_link(label: &str, address: &str, json: &Tree) -> String {
    format!(
        "[{}{}",
        escaped(label, false, false),
        link_end(address, Some(json.to_json().as_str()))
    )
}

/// Returns the `](address 'title')` that follows the text of a link.
fn link_end(address: &str, title: Option<&str>) -> String {
    let address = match address.contains(' ') {
        true => format!("<{}>", with_backslashes(address, "\\<>")),
        false => with_backslashes(address, "\\<()"),
    };
    match title {
        Some(title) => format!("]({address} '{}')", with_backslashes(title, "\\'")),
        None => format!("]({address})"),
    }
}

/// Puts a backslash before each of `special`, and before an `&` that could begin an entity.
fn with_backslashes(text: &str, special: &str) -> String {
    let mut written = String::new();
    for (at, character) in text.char_indices() {
        let after_name = || {
            text[at + 1..].trim_start_matches(|it: char| it.is_ascii_alphanumeric() || it == '#')
        };
        if special.contains(character) || character == '&' && after_name().starts_with(';') {
            written.push('\\');
        }
        written.push(character);
    }
    written
}

fn escaped(text: &str, starts_line: bool, ends_line: bool) -> String {
    let text = with_backslashes(text, "\\`*_[]<~");
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let mut written = String::new();
    for (at, character) in text.char_indices() {
        let is_first = starts_line && at == 0;
        let is_last = at + character.len_utf8() == text.len();
        // Markdown drops white space at the ends of a line.
        if matches!(character, '\n' | '\r')
            || character.is_whitespace() && (is_first || is_last && ends_line)
        {
            written.push_str(&format!("&#{};", u32::from(character)));
            continue;
        }
        let begins_a_block = is_first && "#>+-=|:".contains(character);
        let follows_a_list_number =
            starts_line && at == digits && digits > 0 && ".)".contains(character);
        // A final `!` would turn a following link into an image, and a final `#` would close a
        // heading.
        let joins_what_follows = is_last && "!#".contains(character);
        if begins_a_block || follows_a_list_number || joins_what_follows {
            written.push('\\');
        }
        written.push(character);
    }
    written
}

fn code_span(code: &str) -> String {
    let fence = "`".repeat(longest_run_of_backticks(code) + 1);
    let needs_padding =
        (code.starts_with(['`', ' ']) || code.ends_with(['`', ' '])) && !code.trim().is_empty();
    let padding = if needs_padding { " " } else { "" };
    format!("{fence}{padding}{code}{padding}{fence}")
}

pub(super) fn longest_run_of_backticks(text: &str) -> usize {
    text.split(|character| character != '`')
        .map(str::len)
        .max()
        .unwrap_or(0)
}
