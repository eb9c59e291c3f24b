//! Builds ADF from the events of the Markdown parser. Text that Markdown would drop is kept as
//! text, or refused.

use std::collections::HashSet;
use std::ops::Range;

use pulldown_cmark::{
    CodeBlockKind, CowStr, Event, LinkType, OffsetIter, Options, Parser, Tag, TagEnd,
};
use toolbus_schemas::Json;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MIB;

use super::{
    CLOSING_COMMENT, COMMENT_START, MARKS_LINK, MENTION_LINK, NODE_LINK, OPENING_COMMENT_END,
    SELF_CLOSING_COMMENT_END, TEXT_BLOCK_KINDS, bare_node, kind_of, label_of, normalize_all,
    with_attrs,
};

/// Each level of blocks takes two levels of JSON, which may be nested 100 deep.
const MAX_DEPTH: usize = 40;
/// Each piece of text has a copy of its marks, so a short text could make a vast document.
const MAX_MARK_BYTES: usize = 8 * MIB;

/// A block whose end has not been read yet.
struct OpenBlock {
    node: Tree,
    children: Vec<Tree>,
    origin: Origin,
}

#[derive(PartialEq)]
enum Origin {
    Markdown,
    Comment,
    /// The paragraph that ADF wants around the text of a cell, or of an item in a tight list.
    Implied,
}

struct Builder<'a> {
    source: &'a str,
    events: OffsetIter<'a>,
    blocks: Vec<Tree>,
    /// The blocks that are still open, outermost first.
    open: Vec<OpenBlock>,
    /// The marks that each open span adds.
    spans: Vec<Vec<Tree>>,
    mark_bytes: usize,
    is_in_table_head: bool,
    last_cell_end: usize,
    /// The address of the open link, until it has some text.
    unlabelled_link: Option<CowStr<'a>>,
    used_addresses: HashSet<CowStr<'a>>,
}

/// Parses Markdown into the normalized blocks of a document.
pub(super) fn blocks(source: &str) -> Result<Vec<Tree>, String> {
    let mut builder = Builder {
        source,
        events: Parser::new_ext(
            source,
            Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH,
        )
        .into_offset_iter(),
        blocks: Vec::new(),
        open: Vec::new(),
        spans: Vec::new(),
        mark_bytes: 0,
        is_in_table_head: false,
        last_cell_end: 0,
        unlabelled_link: None,
        used_addresses: HashSet::new(),
    };
    while let Some((event, range)) = builder.events.next() {
        let start = range.start;
        builder
            .handle_event(event, range)
            .map_err(|problem| error_at_line(source, start, &problem))?;
    }
    if !builder.open.is_empty() {
        return Err(unclosed_comment_error());
    }
    let mut definitions = builder.events.reference_definitions().iter();
    if let Some((_, unused)) =
        definitions.find(|(_, definition)| !builder.used_addresses.contains(&definition.dest))
    {
        let problem = "`[name]: address` defines a link that nothing uses, and would vanish: \
            begin it with `\\[`";
        return Err(error_at_line(source, unused.span.start, problem));
    }
    Ok(normalize_all(&builder.blocks))
}

impl<'a> Builder<'a> {
    fn handle_event(&mut self, event: Event<'a>, range: Range<usize>) -> Result<(), String> {
        match event {
            Event::Start(tag) => self.start(tag, range),
            Event::End(TagEnd::Emphasis | TagEnd::Strong | TagEnd::Strikethrough) => {
                self.spans.pop();
                Ok(())
            }
            Event::End(TagEnd::Link) => {
                if let Some(address) = self.unlabelled_link.take() {
                    self.add_text(&address, false)?;
                }
                self.spans.pop();
                Ok(())
            }
            Event::End(end) => self.end(end, range),
            Event::Text(text) => self.add_text(&text, false),
            Event::Code(code) => self.add_text(&code, true),
            // A line break in the source is a line break in Jira too, as in the comments of most
            // issue trackers.
            Event::SoftBreak | Event::HardBreak => self.add_inline(bare_node("hardBreak")),
            Event::InlineHtml(html) => self.inline_html(&html),
            Event::Rule => {
                self.add_block(bare_node("rule"));
                Ok(())
            }
            _ => self.add_source(range),
        }
    }

    fn start(&mut self, tag: Tag<'a>, range: Range<usize>) -> Result<(), String> {
        let number = |number: u64| Tree::Number(number.to_string());
        let node = match tag {
            Tag::Emphasis => return self.open_span(vec![bare_node("em")]),
            Tag::Strong => return self.open_span(vec![bare_node("strong")]),
            Tag::Strikethrough => return self.open_span(vec![bare_node("strike")]),
            Tag::Link {
                link_type,
                dest_url,
                title,
                ..
            } => return self.link(link_type, dest_url, &title, range),
            // Jira shows only pictures that were uploaded to it.
            Tag::Image { .. } => {
                self.read_to_end();
                return self.add_source(range);
            }
            Tag::HtmlBlock => {
                let html = self.read_to_end();
                return self.html_block(html.trim());
            }
            Tag::CodeBlock(kind) => {
                let language = if let CodeBlockKind::Fenced(info) = &kind {
                    &**info
                } else {
                    ""
                };
                let mut node = with_attrs("codeBlock", [("language", language.into())]);
                let code = self.read_to_end();
                node.set(
                    "content",
                    Tree::Array(vec![text_node(code.strip_suffix('\n').unwrap_or(&code))]),
                );
                self.add_block(node);
                return Ok(());
            }
            Tag::Heading { level, .. } => with_attrs("heading", [("level", number(level as u64))]),
            Tag::BlockQuote(_) => bare_node("blockquote"),
            Tag::List(Some(first)) => with_attrs("orderedList", [("order", number(first))]),
            Tag::List(None) => bare_node("bulletList"),
            Tag::Item => bare_node("listItem"),
            Tag::Table(_) => bare_node("table"),
            Tag::TableHead | Tag::TableRow => {
                self.is_in_table_head = tag == Tag::TableHead;
                bare_node("tableRow")
            }
            Tag::TableCell => bare_node(if self.is_in_table_head {
                "tableHeader"
            } else {
                "tableCell"
            }),
            _ => bare_node("paragraph"),
        };
        self.open_block(node, Origin::Markdown)
    }

    fn end(&mut self, end: TagEnd, range: Range<usize>) -> Result<(), String> {
        self.close_implied();
        let mut block = self
            .open
            .pop()
            .filter(|block| block.origin == Origin::Markdown)
            .ok_or_else(unclosed_comment_error)?;
        if end == TagEnd::TableCell {
            self.last_cell_end = range.end;
        }
        let rest_of_row = self
            .source
            .get(self.last_cell_end..range.end)
            .filter(|_| end == TagEnd::TableRow);
        if rest_of_row
            .is_some_and(|rest| rest.contains(|it: char| it != '|' && !it.is_whitespace()))
        {
            return Err(
                "a row of a table has more cells than its head: write a `|` within a cell as `\\|`"
                    .to_owned(),
            );
        }
        if block.children.is_empty()
            && matches!(
                end,
                TagEnd::Item | TagEnd::TableCell | TagEnd::BlockQuote(_)
            )
        {
            block.children.push(bare_node("paragraph"));
        }
        block.node.set("content", Tree::Array(block.children));
        self.add_block(block.node);
        Ok(())
    }

    fn link(
        &mut self,
        kind: LinkType,
        address: CowStr<'a>,
        title: &str,
        range: Range<usize>,
    ) -> Result<(), String> {
        self.used_addresses.insert(address.clone());
        if matches!(kind, LinkType::Autolink | LinkType::Email) {
            self.read_to_end();
            // Markdown takes `<std::vector>` for a link too.
            return match address.starts_with("https://") || address.starts_with("http://") {
                true => self.add_inline(with_attrs("inlineCard", [("url", (*address).into())])),
                false => self.add_source(range),
            };
        }
        if let Some(id) = address.strip_prefix(MENTION_LINK) {
            let name = self.read_to_end();
            return self.add_inline(with_attrs(
                "mention",
                [("id", id.into()), ("text", Tree::String(name))],
            ));
        }
        match &*address {
            NODE_LINK => {
                let node = read_json(title)?;
                let label = self.read_to_end();
                if label != label_of(&node) {
                    return Err(
                        "the text of an `adf:node` link differs from its JSON: change both"
                            .to_owned(),
                    );
                }
                self.charge_mark_bytes(title.len())?;
                self.add_inline(node)
            }
            MARKS_LINK => self.open_span(read_json(title)?.items().to_vec()),
            href => {
                self.open_span(vec![with_attrs(
                    "link",
                    [("href", href.into()), ("title", title.into())],
                )])?;
                self.unlabelled_link = Some(address);
                Ok(())
            }
        }
    }

    fn html_block(&mut self, html: &str) -> Result<(), String> {
        self.close_implied();
        if html == CLOSING_COMMENT {
            return self.close_comment();
        }
        let Some(comment) = html.strip_prefix(COMMENT_START) else {
            self.add_lines(html)?;
            self.close_implied();
            return Ok(());
        };
        match comment.strip_suffix(SELF_CLOSING_COMMENT_END) {
            Some(json) => read_json(json).map(|node| self.add_block(node)),
            None => self.open_block(
                read_json(comment.strip_suffix(OPENING_COMMENT_END).unwrap_or(comment))?,
                Origin::Comment,
            ),
        }
    }

    fn inline_html(&mut self, html: &str) -> Result<(), String> {
        if ["<br>", "<br/>", "<br />"].contains(&html) {
            return self.add_inline(bare_node("hardBreak"));
        }
        let Some(comment) = html.strip_prefix(COMMENT_START) else {
            return self.add_lines(html);
        };
        // Before a cell's text, a comment describes the cell.
        let cell = self
            .open
            .last_mut()
            .filter(|block| ["tableCell", "tableHeader"].contains(&kind_of(&block.node)));
        let cell = cell.ok_or("a comment that begins `<!-- adf` must have a line of its own")?;
        cell.node = read_json(
            comment
                .strip_suffix(SELF_CLOSING_COMMENT_END)
                .unwrap_or(comment),
        )?;
        Ok(())
    }

    fn close_comment(&mut self) -> Result<(), String> {
        let block = self
            .open
            .pop()
            .filter(|block| block.origin == Origin::Comment);
        let OpenBlock {
            mut node, children, ..
        } = block.ok_or_else(|| format!("a `{CLOSING_COMMENT}` closes nothing"))?;
        let kind = kind_of(&node);
        let content = match &children[..] {
            // The comment only adds to the block that it encloses.
            [only]
                if kind_of(only) == kind
                    || kind_of(only) == "paragraph" && TEXT_BLOCK_KINDS.contains(&kind) =>
            {
                let attrs = node.get("attrs").fields().chain(only.get("attrs").fields());
                let attrs = attrs
                    .map(|(name, value)| (name.clone(), value.clone()))
                    .collect();
                node.set("attrs", Tree::Object(attrs));
                only.get("content").items().to_vec()
            }
            _ => children,
        };
        node.set("content", Tree::Array(content));
        self.add_block(node);
        Ok(())
    }

    /// Consumes the events up to the end of the element that has just begun, and returns their
    /// text.
    fn read_to_end(&mut self) -> String {
        let mut text = String::new();
        let mut depth = 1;
        while depth > 0
            && let Some((event, _)) = self.events.next()
        {
            match event {
                Event::Start(_) => depth += 1,
                Event::End(_) => depth -= 1,
                Event::Text(part)
                | Event::Code(part)
                | Event::Html(part)
                | Event::InlineHtml(part) => text.push_str(&part),
                _ => text.push(' '),
            }
        }
        text
    }

    fn open_span(&mut self, marks: Vec<Tree>) -> Result<(), String> {
        self.spans.push(marks);
        if self.spans.len() > MAX_DEPTH {
            Err(too_deep_error())
        } else {
            Ok(())
        }
    }

    fn open_block(&mut self, node: Tree, origin: Origin) -> Result<(), String> {
        self.close_implied();
        self.open.push(OpenBlock {
            node,
            children: Vec::new(),
            origin,
        });
        if self.open.len() > MAX_DEPTH {
            Err(too_deep_error())
        } else {
            Ok(())
        }
    }

    fn close_implied(&mut self) {
        if let Some(mut paragraph) = self.open.pop_if(|block| block.origin == Origin::Implied) {
            paragraph
                .node
                .set("content", Tree::Array(paragraph.children));
            self.add_block(paragraph.node);
        }
    }

    fn add_block(&mut self, node: Tree) {
        self.close_implied();
        self.open
            .last_mut()
            .map_or(&mut self.blocks, |parent| &mut parent.children)
            .push(node);
    }

    fn add_inline(&mut self, node: Tree) -> Result<(), String> {
        self.unlabelled_link = None;
        let holds_text = |block: &OpenBlock| {
            block.origin != Origin::Comment && TEXT_BLOCK_KINDS.contains(&kind_of(&block.node))
        };
        if !self.open.last().is_some_and(holds_text) {
            self.open_block(bare_node("paragraph"), Origin::Implied)?;
        }
        self.open
            .last_mut()
            .expect("a block that holds text is open")
            .children
            .push(node);
        Ok(())
    }

    fn add_text(&mut self, text: &str, is_code: bool) -> Result<(), String> {
        let mut marks = Vec::from_iter(is_code.then(|| bare_node("code")));
        for mark in self.spans.iter().flatten() {
            // ADF refuses code that is bold, italic or struck through, and a mark that is there
            // twice.
            let is_emphasis = ["strong", "em", "strike"].contains(&kind_of(mark));
            if !(is_emphasis && (is_code || marks.contains(mark))) {
                marks.push(mark.clone());
            }
        }
        self.charge_mark_bytes(marks.iter().map(|mark| mark.canonical().len()).sum())?;
        let mut node = text_node(text);
        node.set("marks", Tree::Array(marks));
        self.add_inline(node)
    }

    /// Adds a piece of the source as literal text. This keeps Markdown that ADF has no node for.
    fn add_source(&mut self, range: Range<usize>) -> Result<(), String> {
        self.add_lines(&self.source[range])
    }

    fn add_lines(&mut self, text: &str) -> Result<(), String> {
        for (index, line) in text.lines().enumerate() {
            if index > 0 {
                self.add_inline(bare_node("hardBreak"))?;
            }
            self.add_text(line, false)?;
        }
        Ok(())
    }

    fn charge_mark_bytes(&mut self, bytes: usize) -> Result<(), String> {
        self.mark_bytes += bytes;
        if self.mark_bytes > MAX_MARK_BYTES {
            Err("there are too many links and marks".to_owned())
        } else {
            Ok(())
        }
    }
}

fn text_node(text: &str) -> Tree {
    Tree::object([("type", "text".into()), ("text", text.into())])
}

fn read_json(text: &str) -> Result<Tree, String> {
    let tree = text.parse::<Json>().ok().and_then(|json| json.tree().ok());
    tree.ok_or_else(|| "the JSON of an `adf` comment or link is not valid".to_owned())
}

/// The message gives the line number and never quotes the text, which could hold a secret.
fn error_at_line(source: &str, offset: usize, problem: &str) -> String {
    format!(
        "in line {} of the Markdown, {problem}",
        source[..offset].matches('\n').count() + 1
    )
}

fn unclosed_comment_error() -> String {
    format!(
        "a comment that begins `{}` has no `{CLOSING_COMMENT}` after its content",
        COMMENT_START.trim()
    )
}

fn too_deep_error() -> String {
    format!("it is nested more than {MAX_DEPTH} deep")
}
