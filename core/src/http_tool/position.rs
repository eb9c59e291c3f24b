//! A position in a paged list: how it is written as `next`, and how it is parsed when a caller sends it back.

use toolbus_schemas::json::Tree;
use url::form_urlencoded;

const SKIP: &str = "#toolbus-skip=";
/// Follows the skip count if the cursor is a JSON value other than a string.
const AS_JSON: &str = "-json";
const SIGNATURE: &str = "#toolbus-signature=";

/// Computes a keyed hash of two URLs: that of a call's first request, and a link that the request led to.
pub type SignLink<'a> = &'a (dyn Fn(&str, &str) -> String + Sync);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Position {
    /// The page's link, cursor or offset. Null for a first page that is asked for without one.
    pub cursor: Tree,
    /// How many items after `cursor` have already been returned. An API has no cursor for the middle of a page.
    pub skip: usize,
}

impl Position {
    pub(super) fn read(given: Tree) -> Self {
        let marked = given.as_str().and_then(|text| text.rsplit_once(SKIP)).and_then(|(cursor, count)| {
            Some(match count.strip_suffix(AS_JSON) {
                Some(count) => Self {
                    cursor: cursor.parse::<toolbus_schemas::Json>().ok()?.tree().ok()?,
                    skip: count.parse().ok()?,
                },
                None if cursor.is_empty() => Self { cursor: Tree::Null, skip: count.parse().ok()? },
                None => Self { cursor: cursor.into(), skip: count.parse().ok()? },
            })
        });
        marked.unwrap_or(Self { cursor: given, skip: 0 })
    }

    /// Writes the position as `next`. At the start of a page, that is the API's own cursor. Returns `None` for the start of the list.
    pub(super) fn write(&self) -> Option<Tree> {
        let skip = self.skip;
        Some(match &self.cursor {
            Tree::Null if skip == 0 => return None,
            Tree::Null => Tree::String(format!("{SKIP}{skip}")),
            Tree::String(cursor) if skip > 0 || cursor.contains(SKIP) => Tree::String(format!("{cursor}{SKIP}{skip}")),
            cursor if skip > 0 => Tree::String(format!("{}{SKIP}{skip}{AS_JSON}", cursor.text())),
            cursor => cursor.clone(),
        })
    }
}

/// Appends a signature. A link that a caller sends back is requested with the tool's credential, so a caller must not be able to forge one.
pub(super) fn signed(link: &str, first_url: &str, sign: SignLink) -> String {
    format!("{link}{SIGNATURE}{}", sign(first_url, link))
}

/// Returns the link without its signature, if it was signed for a call whose first request had this URL.
pub(super) fn verified<'a>(given: &'a str, first_url: &str, sign: SignLink) -> Option<&'a str> {
    let (link, signature) = given.rsplit_once(SIGNATURE)?;
    // Hashes of the two signatures are compared, so that the timing reveals nothing about the correct one.
    (sign("", signature) == sign("", &sign(first_url, link))).then_some(link)
}

/// Removes a field from a link's query, and leaves the rest exactly as it is written.
pub(super) fn without_query_field(link: &str, name: &str) -> String {
    let (address, fragment) = link.split_at(link.find('#').unwrap_or(link.len()));
    let Some((path, query)) = address.split_once('?') else { return link.to_owned() };
    let is_other = |pair: &&str| form_urlencoded::parse(pair.as_bytes()).all(|(own, _)| own != name);
    let kept: Vec<_> = query.split('&').filter(is_other).collect();
    format!("{path}{}{}{fragment}", if kept.is_empty() { "" } else { "?" }, kept.join("&"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::any_tree;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn a_position_is_read_as_it_was_written(
            cursor in prop_oneof![any_tree(), "a?(#toolbus-skip=1(-json)?)+".prop_map(Tree::String)],
            skip in 0..3_usize,
        ) {
            prop_assume!(cursor != "".into());
            let position = Position { cursor, skip };
            prop_assert_eq!(Position::read(position.write().unwrap_or(Tree::Null)), position);
        }
    }
}
