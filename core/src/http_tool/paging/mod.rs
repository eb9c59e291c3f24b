//! Follows a list from page to page, up to a limit, and never in a cycle. If it stops early it says so, with a `next` from which a later call can fetch the rest.

#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hasher};

use jmespath::ast::Ast;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::{Encoding, Paginate, Paging};
use toolbus_schemas::{CallError, Code};
use url::Url;

use super::body_use::BodyUse;
use super::position::{self, Position, SignLink, without_query_field};
use super::reply::{gist, is_something, next_link, unexpected};
use super::{OF_REQUEST, Outgoing, Plan, Remainder};
use crate::expression::{Expression, Shape, Unfilled};

const DEFAULT_PAGES: u32 = 10;
const MAX_PAGES: u32 = 1000;
const OF_PAGE: &[&str] = &["body", "status", "headers", "parameters", "context", "cursor"];

/// A manifest's `paginate`, compiled.
#[derive(Debug)]
pub(super) struct Pager {
    given: Paginate,
    items: Expression,
    items_use: BodyUse,
    rows: Option<Expression>,
    next: Option<Expression>,
    start: Option<Expression>,
    incomplete_when: Option<Expression>,
    max_items: Option<Shape>,
}

/// The items that one call has fetched so far, and its position in the list.
pub struct Pages<'a> {
    plan: &'a Plan,
    pager: &'a Pager,
    sign: SignLink<'a>,
    /// The address of the request that the parameters make.
    first_url: String,
    /// A query field that holds a secret, and must be removed from every link.
    secret_field: Option<String>,
    items: Vec<Tree>,
    count: u32,
    /// The position of the first item that is not in `items`. It is `None` once paging cannot continue.
    position: Option<Position>,
    /// Set where the API has items that `position` does not lead to.
    is_incomplete: bool,
    followed: HashSet<String>,
    last_page_hash: Option<u64>,
}

/// What follows a page.
enum After {
    End,
    Page(Tree),
    /// There is more, and no way to ask for it.
    Unreachable,
}

impl Pager {
    pub(super) fn compile(given: &Paginate) -> Result<Self, String> {
        if given.by != Paging::Link && given.parameter.is_none() || given.by == Paging::Cursor && given.next.is_none() {
            return Err("needs `parameter` and `next` for a cursor, and `parameter` for an offset".into());
        }
        if given.start.is_some() && given.parameter.is_some() {
            return Err("takes no `start` beside `parameter`: put the cursor in that field of the request".into());
        }
        if given.rows.is_some() && given.by != Paging::Offset {
            return Err("takes `rows` only for an offset".into());
        }
        if !(1..=MAX_PAGES).contains(&given.max_pages.unwrap_or(DEFAULT_PAGES)) {
            return Err(format!("may have a `max_pages` from 1 to {MAX_PAGES}"));
        }
        let optional =
            |source: &Option<String>, names| source.as_deref().map(|it| Expression::compile(it, names)).transpose();
        let items = Expression::compile(given.items.as_deref().unwrap_or("body"), OF_PAGE)?;
        Ok(Self {
            items_use: BodyUse::of([&items]),
            items,
            rows: optional(&given.rows, OF_PAGE)?,
            next: optional(&given.next, OF_PAGE)?,
            start: optional(&given.start, OF_REQUEST)?,
            incomplete_when: optional(&given.incomplete_when, OF_PAGE)?,
            max_items: given.max_items.as_ref().map(|most| Shape::compile(most, OF_PAGE)).transpose()?,
            given: given.clone(),
        })
    }

    /// Whether the pages must be JSON: `items` looks inside the body, or takes the body itself for the list.
    pub(super) fn expects_json(&self) -> bool {
        self.items_use.looks_inside() || matches!(self.items.syntax(), Ast::Field { .. })
    }

    /// Returns the value of the request's field `name`, or null.
    fn cursor_in(&self, request: &Outgoing, name: &str) -> Tree {
        match &request.body {
            Some((_, body)) if self.given.in_body => body.get(name).clone(),
            _ => query_field(&request.url, name).unwrap_or(Tree::Null),
        }
    }

    /// Makes `request` ask for the page at `cursor`. Returns `None` if the cursor must be a link and is not a valid one.
    fn aim(&self, request: &mut Outgoing, cursor: &Tree) -> Option<()> {
        match (&self.given.parameter, cursor) {
            (None, link) => request.url = Url::parse(link.as_str()?).ok()?,
            (Some(name), Tree::Null) if self.given.in_body => {
                if let Some((_, Tree::Object(fields))) = &mut request.body {
                    fields.shift_remove(name);
                }
            }
            (Some(name), Tree::Null) => {
                request.url = Url::parse(&without_query_field(request.url.as_str(), name)).ok()?;
            }
            (Some(name), cursor) if self.given.in_body => {
                request.body.get_or_insert((Encoding::Json, Tree::Null)).1.set(name, cursor.clone());
            }
            (Some(name), cursor) => request.set_in_query(name, &cursor.text()),
        }
        Some(())
    }

    /// Returns how many rows of the page in `scope` count towards the offset, and whether those rows are exactly `items`.
    fn count_rows(&self, scope: &Tree, items: &[Tree]) -> Result<(usize, bool), CallError> {
        let declared = self.rows.as_ref().map(|rows| rows.value(scope)).transpose().map_err(|why| unexpected(&why))?;
        let rows = match &declared {
            Some(Tree::Array(rows)) => Some(&rows[..]),
            Some(_) => None,
            None => self.items_use.source_list(scope.get("body")),
        };
        match rows {
            Some(rows) => Ok((rows.len(), rows == items)),
            // This happens when the last page omits the list and `items` has an empty list as its default.
            None if items.is_empty() && !self.items_use.finds_any(scope.get("body")) => Ok((0, true)),
            None => Err(CallError::new(
                Code::UPSTREAM_ERROR,
                "it is not clear which rows of the reply the offset counts: `paginate.rows` must find that list",
            )),
        }
    }

    fn max_items(&self, scope: &Tree) -> Result<usize, CallError> {
        let given = self.max_items.as_ref().map(|most| most.value(scope)).transpose()?;
        let Some(most) = given.filter(|most| *most != Tree::Null) else { return Ok(usize::MAX) };
        whole_number(&most, "run.paginate.max_items")
    }
}

impl Plan {
    /// Returns `None` for a tool that has no `paginate`. If the parameters hold an earlier call's `next`, `request` is changed to ask for that page.
    pub fn pages<'a>(
        &'a self,
        request: &mut Outgoing,
        scope: &Tree,
        sign: SignLink<'a>,
    ) -> Result<Option<Pages<'a>>, CallError> {
        let Some(pager) = &self.pager else { return Ok(None) };
        let first_url = request.url.to_string();
        let unknown = || {
            let problem = "it must be the `next` that this tool gave for the same parameters, unchanged";
            CallError::from(Unfilled::Failed(pager.given.start.clone().unwrap_or_default(), problem.to_owned()))
        };
        let start = pager.start.as_ref().map(|start| start.value(scope)).transpose()?.filter(is_something);
        let given = match (&pager.given.parameter, start) {
            (Some(name), _) => pager.cursor_in(request, name),
            (None, Some(start)) => position::verified(&start.text(), &first_url, sign).ok_or_else(unknown)?.into(),
            (None, None) => first_url.as_str().into(),
        };
        let position = Position::read(given.clone());
        if position.cursor != given || pager.given.parameter.is_none() {
            pager.aim(request, &position.cursor).ok_or_else(unknown)?;
        }
        if pager.given.by == Paging::Offset {
            offset_of(&position.cursor)?;
        }
        Ok(Some(Pages {
            plan: self,
            pager,
            sign,
            first_url,
            secret_field: None,
            items: Vec::new(),
            count: 0,
            followed: HashSet::from([position.cursor.text()]),
            position: Some(position),
            is_incomplete: false,
            last_page_hash: None,
        }))
    }
}

impl Pages<'_> {
    /// Removes this query field from each link that is followed or returned.
    pub fn leave_out_of_links(&mut self, name: &str) {
        self.secret_field = Some(name.to_owned());
    }

    /// Adds the page in `scope`, which is the reply to `last`. Returns the request for the next page, if one should be fetched.
    pub fn turn(
        &mut self,
        last: &Outgoing,
        redirected_to: Option<&Url>,
        scope: &mut Tree,
    ) -> Result<Option<Outgoing>, CallError> {
        let pager = self.pager;
        let Some(Position { cursor, skip }) = self.position.take() else { return Ok(None) };
        scope.set("cursor", cursor.clone());
        let Tree::Array(page) = pager.items.value(scope).map_err(|why| unexpected(&why))? else {
            let what = "answered with no list where `paginate.items` looks for one";
            return Err(self.plan.failure(scope, Code::UPSTREAM_ERROR, what, gist(scope.get("body"))));
        };
        let is_incomplete = pager.incomplete_when.as_ref().map_or(Ok(false), |when| when.holds(scope));
        self.is_incomplete |= is_incomplete.map_err(|why| unexpected(&why))?;
        let (after, items_are_rows) = match pager.given.by {
            Paging::Offset => self.after_offset(scope, &cursor, &page)?,
            Paging::Cursor | Paging::Link => (self.after_cursor(scope, redirected_to.unwrap_or(&last.url))?, false),
        };
        let goes_round = matches!(&after, After::Page(next) if !self.followed.insert(next.text()));
        // An API that ignores the parameter gives the same page again.
        if self.repeats_last_page(&page) && (goes_round || items_are_records(pager.given.by, &page)) {
            self.is_incomplete = true;
            self.position = (!goes_round).then_some(Position { cursor, skip });
            return Ok(None);
        }

        let max_items = pager.max_items(scope)?;
        let room = max_items.saturating_sub(self.items.len());
        let page_length = page.len();
        self.items.extend(page.into_iter().skip(skip).take(room));
        self.count += 1;
        let given = skip.saturating_add(room);
        if given < page_length {
            self.position = Some(match items_are_rows {
                true => Position { cursor: offset_after(&cursor, given)?, skip: 0 },
                false => Position { cursor, skip: given },
            });
            return Ok(None);
        }
        let mut request = last.clone();
        match after {
            After::End => self.is_incomplete |= self.plan.declared_next(scope)?.is_some(),
            // A feed that has been read to its end may answer with nothing but the cursor that it was given.
            After::Page(next) if goes_round => self.is_incomplete |= page_length > 0 || next.text() != cursor.text(),
            After::Page(next) if pager.aim(&mut request, &next).is_some() => {
                self.position = Some(Position { cursor: next, skip: skip.saturating_sub(page_length) });
            }
            After::Page(_) | After::Unreachable => self.is_incomplete = true,
        }
        let has_room = self.items.len() < max_items && self.count < pager.given.max_pages.unwrap_or(DEFAULT_PAGES);
        Ok((has_room && self.position.is_some()).then_some(request))
    }

    /// Puts the `items` of all pages in `scope`. It may be called while there are pages left.
    pub fn finish(self, scope: &mut Tree) -> Remainder {
        scope.set("items", Tree::Array(self.items));
        let mut next = self.position.as_ref().and_then(Position::write);
        if let (Some(Tree::String(link)), Some(_)) = (&mut next, &self.pager.start) {
            *link = position::signed(link, &self.first_url, self.sign);
        }
        Remainder { is_truncated: self.is_incomplete || self.position.is_some(), next }
    }

    /// Returns the next page, and whether this page's items are the rows that the offset counts.
    fn after_offset(&self, scope: &Tree, offset: &Tree, page: &[Tree]) -> Result<(After, bool), CallError> {
        let (rows, items_are_rows) = self.pager.count_rows(scope, page)?;
        let after = match self.found_next(scope)?.map(|has_more| is_something(&has_more)) {
            Some(false) => After::End,
            Some(true) if rows == 0 => After::Unreachable,
            None if rows == 0 => After::End,
            Some(true) | None => After::Page(offset_after(offset, rows)?),
        };
        Ok((after, items_are_rows))
    }

    /// `base` is the URL that answered, against which a relative link is resolved.
    fn after_cursor(&self, scope: &Tree, base: &Url) -> Result<After, CallError> {
        let found = self.found_next(scope)?.or_else(|| next_link(scope.get("headers")).map(Tree::from));
        let Some(next) = found.filter(is_something) else { return Ok(After::End) };
        if next == Tree::Bool(true) {
            return Ok(After::Unreachable);
        }
        if self.pager.given.by == Paging::Cursor {
            return Ok(After::Page(next));
        }
        let cursor =
            base.join(&next.text()).ok().and_then(|link| match (&self.pager.given.parameter, &self.secret_field) {
                (Some(name), _) => query_field(&link, name),
                (None, Some(secret)) => Some(Tree::String(without_query_field(link.as_str(), secret))),
                (None, None) => Some(link.as_str().into()),
            });
        Ok(cursor.map_or(After::Unreachable, After::Page))
    }

    fn found_next(&self, scope: &Tree) -> Result<Option<Tree>, CallError> {
        self.pager.next.as_ref().map(|next| next.value(scope)).transpose().map_err(|why| unexpected(&why))
    }

    fn repeats_last_page(&mut self, page: &[Tree]) -> bool {
        let mut hasher = DefaultHasher::new();
        for item in page {
            hasher.write(&item.canonical());
            hasher.write_u8(b'\n');
        }
        let hash = Some(hasher.finish());
        std::mem::replace(&mut self.last_page_hash, hash) == hash && !page.is_empty()
    }
}

/// An offset never repeats, so only a repeated page can show that the API ignored it. That is trusted only for objects, since plain values may well repeat.
fn items_are_records(by: Paging, page: &[Tree]) -> bool {
    by == Paging::Offset && page.iter().all(|item| matches!(item, Tree::Object(_)))
}

fn query_field(url: &Url, name: &str) -> Option<Tree> {
    url.query_pairs().find(|(own, _)| own == name).map(|(_, value)| value.as_ref().into())
}

fn offset_of(cursor: &Tree) -> Result<usize, CallError> {
    if is_something(cursor) { whole_number(cursor, "run.paginate.parameter") } else { Ok(0) }
}

fn offset_after(cursor: &Tree, rows: usize) -> Result<Tree, CallError> {
    Ok(Tree::Number(offset_of(cursor)?.saturating_add(rows).to_string()))
}

fn whole_number(value: &Tree, field: &str) -> Result<usize, CallError> {
    let text = value.text();
    let digits = text.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
    digits.map_or(&*text, |(whole, _)| whole).parse().map_err(|_| {
        Unfilled::Failed(field.to_owned(), format!("{} is not a whole number", toolbus_schemas::excerpt(&text, 64)))
            .into()
    })
}
