//! Follows a list from page to page, up to a limit, and never in a cycle. If it stops early it says
//! so, with a `next` from which a later call can fetch the rest.

#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hasher};

use jmespath::ast::Ast;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::{Encoding, Paginate, Paging};
use toolbus_schemas::{CallError, Code};
use url::Url;

use super::body_usage::BodyUsage;
use super::position::{self, PagePosition, SignLink, without_query_field};
use super::reply::{body_summary, is_truthy, next_link, unexpected_reply_error};
use super::{ApiPlan, Continuation, OutgoingRequest, REQUEST_VARIABLES};
use crate::expression::{Expression, JsonTemplate, TemplateError};

const DEFAULT_MAX_PAGES: u32 = 10;
const MAX_PAGES: u32 = 1000;
const PAGE_VARIABLES: &[&str] = &[
    "body",
    "status",
    "headers",
    "parameters",
    "context",
    "cursor",
];

/// A manifest's `paginate`, compiled.
#[derive(Debug)]
pub(super) struct PagingPlan {
    settings: Paginate,
    items: Expression,
    items_body_usage: BodyUsage,
    rows: Option<Expression>,
    next: Option<Expression>,
    start: Option<Expression>,
    incomplete_when: Option<Expression>,
    max_items: Option<JsonTemplate>,
}

/// The items that one call has fetched so far, and its position in the list.
pub struct Paginator<'a> {
    plan: &'a ApiPlan,
    pager: &'a PagingPlan,
    sign: SignLink<'a>,
    /// The address of the request that the parameters make.
    first_url: String,
    /// A query field that holds a secret, and must be removed from every link.
    secret_field: Option<String>,
    items: Vec<Tree>,
    page_count: u32,
    /// The position of the first item that is not in `items`. It is `None` once paging cannot
    /// continue.
    position: Option<PagePosition>,
    /// Set where the API has items that `position` does not lead to.
    is_incomplete: bool,
    followed_cursors: HashSet<String>,
    last_page_hash: Option<u64>,
}

/// What follows a page.
enum NextPage {
    End,
    Page(Tree),
    /// There is more, and no way to ask for it.
    Unreachable,
}

impl PagingPlan {
    pub(super) fn compile(given: &Paginate) -> Result<Self, String> {
        if given.by != Paging::Link && given.parameter.is_none()
            || given.by == Paging::Cursor && given.next.is_none()
        {
            return Err(
                "needs `parameter` and `next` for a cursor, and `parameter` for an offset".into(),
            );
        }
        if given.start.is_some() && given.parameter.is_some() {
            return Err(
                "takes no `start` beside `parameter`: put the cursor in that field of the request"
                    .into(),
            );
        }
        if given.rows.is_some() && given.by != Paging::Offset {
            return Err("takes `rows` only for an offset".into());
        }
        if !(1..=MAX_PAGES).contains(&given.max_pages.unwrap_or(DEFAULT_MAX_PAGES)) {
            return Err(format!("may have a `max_pages` from 1 to {MAX_PAGES}"));
        }
        let optional = |source: &Option<String>, names| {
            source
                .as_deref()
                .map(|it| Expression::compile(it, names))
                .transpose()
        };
        let items = Expression::compile(given.items.as_deref().unwrap_or("body"), PAGE_VARIABLES)?;
        Ok(Self {
            items_body_usage: BodyUsage::of([&items]),
            items,
            rows: optional(&given.rows, PAGE_VARIABLES)?,
            next: optional(&given.next, PAGE_VARIABLES)?,
            start: optional(&given.start, REQUEST_VARIABLES)?,
            incomplete_when: optional(&given.incomplete_when, PAGE_VARIABLES)?,
            max_items: given
                .max_items
                .as_ref()
                .map(|limit| JsonTemplate::compile(limit, PAGE_VARIABLES))
                .transpose()?,
            settings: given.clone(),
        })
    }

    /// Whether the pages must be JSON: `items` looks inside the body, or takes the body itself for
    /// the list.
    pub(super) fn expects_json(&self) -> bool {
        self.items_body_usage.looks_inside() || matches!(self.items.syntax(), Ast::Field { .. })
    }

    /// Returns the value of the request's field `name`, or null.
    fn cursor_in(&self, request: &OutgoingRequest, name: &str) -> Tree {
        match &request.body {
            Some((_, body)) if self.settings.in_body => body.get(name).clone(),
            _ => query_field(&request.url, name).unwrap_or(Tree::Null),
        }
    }

    /// Makes `request` ask for the page at `cursor`. Returns `None` if the cursor must be a link
    /// and is not a valid one.
    fn set_cursor(&self, request: &mut OutgoingRequest, cursor: &Tree) -> Option<()> {
        match (&self.settings.parameter, cursor) {
            (None, link) => request.url = Url::parse(link.as_str()?).ok()?,
            (Some(name), Tree::Null) if self.settings.in_body => {
                if let Some((_, Tree::Object(fields))) = &mut request.body {
                    fields.shift_remove(name);
                }
            }
            (Some(name), Tree::Null) => {
                request.url = Url::parse(&without_query_field(request.url.as_str(), name)).ok()?;
            }
            (Some(name), cursor) if self.settings.in_body => {
                request
                    .body
                    .get_or_insert((Encoding::Json, Tree::Null))
                    .1
                    .set(name, cursor.clone());
            }
            (Some(name), cursor) => request.set_in_query(name, &cursor.text()),
        }
        Some(())
    }

    /// Returns how many rows of the page in `scope` count towards the offset, and whether those
    /// rows are exactly `items`.
    fn count_rows(&self, scope: &Tree, items: &[Tree]) -> Result<(usize, bool), CallError> {
        let declared = self
            .rows
            .as_ref()
            .map(|rows| rows.value(scope))
            .transpose()
            .map_err(|why| unexpected_reply_error(&why))?;
        let rows = match &declared {
            Some(Tree::Array(rows)) => Some(&rows[..]),
            Some(_) => None,
            None => self.items_body_usage.source_list(scope.get("body")),
        };
        match rows {
            Some(rows) => Ok((rows.len(), rows == items)),
            // This happens when the last page omits the list and `items` has an empty list as its
            // default.
            None if items.is_empty() && !self.items_body_usage.finds_any(scope.get("body")) => {
                Ok((0, true))
            }
            None => Err(CallError::new(
                Code::UPSTREAM_ERROR,
                "it is not clear which rows of the reply the offset counts: `paginate.rows` must \
                 find that list",
            )),
        }
    }

    fn max_items(&self, scope: &Tree) -> Result<usize, CallError> {
        let given = self
            .max_items
            .as_ref()
            .map(|limit| limit.value(scope))
            .transpose()?;
        let Some(limit) = given.filter(|limit| *limit != Tree::Null) else {
            return Ok(usize::MAX);
        };
        whole_number(&limit, "run.paginate.max_items")
    }
}

impl ApiPlan {
    /// Returns `None` for a tool that has no `paginate`. If the parameters hold an earlier call's
    /// `next`, `request` is changed to ask for that page.
    pub fn start_paging<'a>(
        &'a self,
        request: &mut OutgoingRequest,
        scope: &Tree,
        sign: SignLink<'a>,
    ) -> Result<Option<Paginator<'a>>, CallError> {
        let Some(pager) = &self.pager else {
            return Ok(None);
        };
        let first_url = request.url.to_string();
        let unknown = || {
            let problem =
                "it must be the `next` that this tool gave for the same parameters, unchanged";
            CallError::from(TemplateError::Failed(
                pager.settings.start.clone().unwrap_or_default(),
                problem.to_owned(),
            ))
        };
        let start = pager
            .start
            .as_ref()
            .map(|start| start.value(scope))
            .transpose()?
            .filter(is_truthy);
        let given = match (&pager.settings.parameter, start) {
            (Some(name), _) => pager.cursor_in(request, name),
            (None, Some(start)) => position::verify_link(&start.text(), &first_url, sign)
                .ok_or_else(unknown)?
                .into(),
            (None, None) => first_url.as_str().into(),
        };
        let position = PagePosition::read(given.clone());
        if position.cursor != given || pager.settings.parameter.is_none() {
            pager
                .set_cursor(request, &position.cursor)
                .ok_or_else(unknown)?;
        }
        if pager.settings.by == Paging::Offset {
            offset_of(&position.cursor)?;
        }
        Ok(Some(Paginator {
            plan: self,
            pager,
            sign,
            first_url,
            secret_field: None,
            items: Vec::new(),
            page_count: 0,
            followed_cursors: HashSet::from([position.cursor.text()]),
            position: Some(position),
            is_incomplete: false,
            last_page_hash: None,
        }))
    }
}

impl Paginator<'_> {
    /// Removes this query field from each link that is followed or returned.
    pub fn strip_from_links(&mut self, name: &str) {
        self.secret_field = Some(name.to_owned());
    }

    /// Adds the page in `scope`, which is the reply to `last`. Returns the request for the next
    /// page, if one should be fetched.
    pub fn add_page(
        &mut self,
        last: &OutgoingRequest,
        redirected_to: Option<&Url>,
        scope: &mut Tree,
    ) -> Result<Option<OutgoingRequest>, CallError> {
        let pager = self.pager;
        let Some(PagePosition { cursor, skip }) = self.position.take() else {
            return Ok(None);
        };
        scope.set("cursor", cursor.clone());
        let Tree::Array(page) = pager
            .items
            .value(scope)
            .map_err(|why| unexpected_reply_error(&why))?
        else {
            let what = "answered with no list where `paginate.items` looks for one";
            return Err(self.plan.failure(
                scope,
                Code::UPSTREAM_ERROR,
                what,
                body_summary(scope.get("body")),
            ));
        };
        let is_incomplete = pager
            .incomplete_when
            .as_ref()
            .map_or(Ok(false), |when| when.holds(scope));
        self.is_incomplete |= is_incomplete.map_err(|why| unexpected_reply_error(&why))?;
        let (after, items_are_rows) = match pager.settings.by {
            Paging::Offset => self.next_page_by_offset(scope, &cursor, &page)?,
            Paging::Cursor | Paging::Link => (
                self.next_page_by_cursor(scope, redirected_to.unwrap_or(&last.url))?,
                false,
            ),
        };
        let is_cycle =
            matches!(&after, NextPage::Page(next) if !self.followed_cursors.insert(next.text()));
        // An API that ignores the parameter gives the same page again.
        if self.repeats_last_page(&page)
            && (is_cycle || items_are_records(pager.settings.by, &page))
        {
            self.is_incomplete = true;
            self.position = (!is_cycle).then_some(PagePosition { cursor, skip });
            return Ok(None);
        }

        let max_items = pager.max_items(scope)?;
        let room = max_items.saturating_sub(self.items.len());
        let page_length = page.len();
        self.items.extend(page.into_iter().skip(skip).take(room));
        self.page_count += 1;
        let given = skip.saturating_add(room);
        if given < page_length {
            self.position = Some(match items_are_rows {
                true => PagePosition {
                    cursor: offset_after(&cursor, given)?,
                    skip: 0,
                },
                false => PagePosition {
                    cursor,
                    skip: given,
                },
            });
            return Ok(None);
        }
        let mut request = last.clone();
        match after {
            NextPage::End => self.is_incomplete |= self.plan.declared_next(scope)?.is_some(),
            // A feed that has been read to its end may answer with nothing but the cursor that it
            // was given.
            NextPage::Page(next) if is_cycle => {
                self.is_incomplete |= page_length > 0 || next.text() != cursor.text()
            }
            NextPage::Page(next) if pager.set_cursor(&mut request, &next).is_some() => {
                self.position = Some(PagePosition {
                    cursor: next,
                    skip: skip.saturating_sub(page_length),
                });
            }
            NextPage::Page(_) | NextPage::Unreachable => self.is_incomplete = true,
        }
        let has_room = self.items.len() < max_items
            && self.page_count < pager.settings.max_pages.unwrap_or(DEFAULT_MAX_PAGES);
        Ok((has_room && self.position.is_some()).then_some(request))
    }

    /// Puts the `items` of all pages in `scope`. It may be called while there are pages left.
    pub fn finish(self, scope: &mut Tree) -> Continuation {
        scope.set("items", Tree::Array(self.items));
        let mut next = self.position.as_ref().and_then(PagePosition::write);
        if let (Some(Tree::String(link)), Some(_)) = (&mut next, &self.pager.start) {
            *link = position::sign_link(link, &self.first_url, self.sign);
        }
        Continuation {
            is_truncated: self.is_incomplete || self.position.is_some(),
            next,
        }
    }

    /// Returns the next page, and whether this page's items are the rows that the offset counts.
    fn next_page_by_offset(
        &self,
        scope: &Tree,
        offset: &Tree,
        page: &[Tree],
    ) -> Result<(NextPage, bool), CallError> {
        let (rows, items_are_rows) = self.pager.count_rows(scope, page)?;
        let after = match self
            .evaluate_next(scope)?
            .map(|has_more| is_truthy(&has_more))
        {
            Some(false) => NextPage::End,
            Some(true) if rows == 0 => NextPage::Unreachable,
            None if rows == 0 => NextPage::End,
            Some(true) | None => NextPage::Page(offset_after(offset, rows)?),
        };
        Ok((after, items_are_rows))
    }

    /// `base` is the URL that answered, against which a relative link is resolved.
    fn next_page_by_cursor(&self, scope: &Tree, base: &Url) -> Result<NextPage, CallError> {
        let found = self
            .evaluate_next(scope)?
            .or_else(|| next_link(scope.get("headers")).map(Tree::from));
        let Some(next) = found.filter(is_truthy) else {
            return Ok(NextPage::End);
        };
        if next == Tree::Bool(true) {
            return Ok(NextPage::Unreachable);
        }
        if self.pager.settings.by == Paging::Cursor {
            return Ok(NextPage::Page(next));
        }
        let cursor = base.join(&next.text()).ok().and_then(|link| {
            match (&self.pager.settings.parameter, &self.secret_field) {
                (Some(name), _) => query_field(&link, name),
                (None, Some(secret)) => {
                    Some(Tree::String(without_query_field(link.as_str(), secret)))
                }
                (None, None) => Some(link.as_str().into()),
            }
        });
        Ok(cursor.map_or(NextPage::Unreachable, NextPage::Page))
    }

    fn evaluate_next(&self, scope: &Tree) -> Result<Option<Tree>, CallError> {
        self.pager
            .next
            .as_ref()
            .map(|next| next.value(scope))
            .transpose()
            .map_err(|why| unexpected_reply_error(&why))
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

/// An offset never repeats, so only a repeated page can show that the API ignored it. That is
/// trusted only for objects, since plain values may well repeat.
fn items_are_records(by: Paging, page: &[Tree]) -> bool {
    by == Paging::Offset && page.iter().all(|item| matches!(item, Tree::Object(_)))
}

fn query_field(url: &Url, name: &str) -> Option<Tree> {
    url.query_pairs()
        .find(|(own, _)| own == name)
        .map(|(_, value)| value.as_ref().into())
}

fn offset_of(cursor: &Tree) -> Result<usize, CallError> {
    if is_truthy(cursor) {
        whole_number(cursor, "run.paginate.parameter")
    } else {
        Ok(0)
    }
}

fn offset_after(cursor: &Tree, rows: usize) -> Result<Tree, CallError> {
    Ok(Tree::Number(
        offset_of(cursor)?.saturating_add(rows).to_string(),
    ))
}

fn whole_number(value: &Tree, field: &str) -> Result<usize, CallError> {
    let text = value.text();
    let digits = text
        .split_once('.')
        .filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
    digits
        .map_or(&*text, |(whole, _)| whole)
        .parse()
        .map_err(|_| {
            TemplateError::Failed(
                field.to_owned(),
                format!(
                    "{} is not a whole number",
                    toolbus_schemas::excerpt(&text, 64)
                ),
            )
            .into()
        })
}
