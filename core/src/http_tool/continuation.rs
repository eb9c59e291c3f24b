//! Tells a caller that a result is only part of a list, and how to get the rest.

use toolbus_schemas::json::Tree;

use super::position::without_query_field;

/// Whether the API has more results than were returned, and where they start.
#[derive(Debug, Default, PartialEq)]
pub struct Continuation {
    pub is_truncated: bool,
    /// The link, cursor or offset at which the results continue.
    pub next: Option<Tree>,
}

impl Continuation {
    /// `next` is a link or a cursor, or `true` where all that is known is that there is more.
    pub(super) fn at(next: Tree) -> Self {
        Self {
            is_truncated: true,
            next: Some(next).filter(|next| *next != Tree::Bool(true)),
        }
    }

    /// Removes a field from the query of `next`, if that is a link.
    pub fn strip_from_link(&mut self, name: &str) {
        if let Some(Tree::String(link)) = &mut self.next {
            *link = without_query_field(link, name);
        }
    }

    /// Makes `truncated` and `next` visible to the `result` template.
    pub fn add_to_scope(&self, scope: &mut Tree) {
        scope.set("truncated", Tree::Bool(self.is_truncated));
        if let Some(next) = &self.next {
            scope.set("next", next.clone());
        }
    }
}
