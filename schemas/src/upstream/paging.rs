//! Follows a list from page to page, up to a cap, and never round in a circle.

use std::collections::HashSet;

use super::reply::unexpected;
use super::{OF_REPLY, Outgoing, Plan};
use crate::json::Tree;
use crate::manifest::{Encoding, Paginate, Paging};
use crate::template::{Expression, Shape, Unfilled};
use crate::{CallError, Code};

const USUAL_PAGES: u32 = 10;
const MOST_PAGES: u32 = 1000;

#[derive(Debug)]
pub(super) struct Pager {
    given: Paginate,
    items: Expression,
    next: Option<Expression>,
    max_items: Option<Shape>,
}

/// What one call has fetched so far.
#[derive(Default)]
pub struct Pages {
    items: Vec<Tree>,
    count: u32,
    followed: HashSet<String>,
}

impl Pager {
    pub(super) fn compile(given: &Paginate) -> Result<Self, String> {
        if given.by != Paging::Link && given.parameter.is_none() || given.by == Paging::Cursor && given.next.is_none() {
            return Err("needs `parameter` and `next` for a cursor, and `parameter` for an offset".into());
        }
        if !(1..=MOST_PAGES).contains(&given.max_pages.unwrap_or(USUAL_PAGES)) {
            return Err(format!("may have a `max_pages` from 1 to {MOST_PAGES}"));
        }
        Ok(Self {
            items: Expression::compile(given.items.as_deref().unwrap_or("body"), OF_REPLY)?,
            next: given.next.as_deref().map(|next| Expression::compile(next, OF_REPLY)).transpose()?,
            max_items: given.max_items.as_ref().map(|most| Shape::compile(most, OF_REPLY)).transpose()?,
            given: given.clone(),
        })
    }

    /// The link, the cursor or the offset of the page after the one in `scope`, which had `count` items.
    fn next(&self, request: &Outgoing, scope: &Tree, count: usize) -> Result<Option<Tree>, Unfilled> {
        let found = self.next.as_ref().map(|next| next.value(scope)).transpose()?;
        let is_something = |next: &Tree| ![Tree::Null, Tree::Bool(false), "".into()].contains(next);
        Ok(match self.given.by {
            Paging::Cursor => found.filter(is_something),
            Paging::Link => found
                .or_else(|| next_link(&scope.get("headers").get("link").text()).map(Into::into))
                .filter(is_something),
            Paging::Offset => {
                let name = self.given.parameter.as_deref().unwrap_or_default();
                let sent = match &request.body {
                    Some((_, body)) if self.given.in_body => Some(body.get(name).text()),
                    _ => request.url.query_pairs().find(|(own, _)| own == name).map(|(_, value)| value.into_owned()),
                };
                let offset = sent.and_then(|sent| sent.parse::<usize>().ok()).unwrap_or(0).saturating_add(count);
                (count > 0 && found.as_ref().is_none_or(is_something)).then(|| Tree::Number(offset.to_string()))
            }
        })
    }

    fn request_for(&self, last: &Outgoing, mut next: Tree) -> Option<Outgoing> {
        let mut request = last.clone();
        if self.given.by == Paging::Link {
            let url = last.url.join(&next.text()).ok()?;
            let Some(name) = &self.given.parameter else { return Some(Outgoing { url, ..request }) };
            next = url.query_pairs().find(|(own, _)| own == name)?.1.as_ref().into();
        }
        let name = self.given.parameter.as_deref()?;
        match self.given.in_body {
            true => request.body.get_or_insert((Encoding::Json, Tree::Null)).1.set(name, next),
            false => request.set_in_query(name, &next.text()),
        }
        Some(request)
    }
}

impl Plan {
    /// Takes in the page in `scope`, and gives the request for the next. After the last, `scope` has `items` and `truncated`.
    pub fn turn_page(
        &self,
        pages: &mut Pages,
        last: &Outgoing,
        scope: &mut Tree,
    ) -> Result<Option<Outgoing>, CallError> {
        let Some(pager) = &self.pager else { return Ok(None) };
        let Tree::Array(items) = pager.items.value(scope).map_err(|why| unexpected(&why))? else {
            return Err(CallError::new(
                Code::UPSTREAM_ERROR,
                "the reply has no list where `paginate.items` looks for one",
            ));
        };
        let next = pager.next(last, scope, items.len()).map_err(|why| unexpected(&why))?;
        let most =
            pager.max_items.as_ref().map(|most| most.value(scope)).transpose().map_err(|why| unexpected(&why))?;
        let most = most.and_then(|most| most.text().parse().ok()).unwrap_or(usize::MAX);
        pages.items.extend(items);
        pages.count += 1;
        let has_room = pages.items.len() < most && pages.count < pager.given.max_pages.unwrap_or(USUAL_PAGES);
        let is_truncated = next.is_some() || pages.items.len() > most;
        let request = next
            .filter(|next| has_room && pages.followed.insert(next.text()))
            .and_then(|next| pager.request_for(last, next));
        if request.is_none() {
            pages.items.truncate(most);
            scope.set("items", Tree::Array(std::mem::take(&mut pages.items)));
            scope.set("truncated", Tree::Bool(is_truncated));
        }
        Ok(request)
    }
}

/// A link's address may itself hold commas and semicolons.
fn next_link(header: &str) -> Option<&str> {
    header.split('<').filter_map(|link| link.split_once('>')).find_map(|(address, about)| {
        let relations = about.split([';', ',']).find_map(|part| part.trim().strip_prefix("rel="))?;
        relations.trim_matches('"').split(' ').any(|relation| relation.eq_ignore_ascii_case("next")).then_some(address)
    })
}
