//! A position in a paged list: how it is written as `next`, and how it is parsed when a caller
//! sends it back.

use toolbus_schemas::json::Tree;
use url::form_urlencoded;

const SKIP_MARKER: &str = "#toolbus-skip=";
/// Follows the skip count if the cursor is a JSON value other than a string.
const JSON_CURSOR_SUFFIX: &str = "-json";
const SIGNATURE_MARKER: &str = "#toolbus-signature=";

/// Computes a keyed hash of two URLs: that of a call's first request, and a link that the request
/// led to.
pub type SignLink<'a> = &'a (dyn Fn(&str, &str) -> String + Sync);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct PagePosition {
    /// The page's link, cursor or offset. Null for a first page that is asked for without one.
    pub cursor: Tree,
    /// How many items after `cursor` have already been returned. An API has no cursor for the
    /// middle of a page.
    pub skip: usize,
}

impl PagePosition {
    pub(super) fn read(given: Tree) -> Self {
        let marked = given
            .as_str()
            .and_then(|text| text.rsplit_once(SKIP_MARKER))
            .and_then(|(cursor, count)| {
                Some(match count.strip_suffix(JSON_CURSOR_SUFFIX) {
                    Some(count) => Self {
                        cursor: cursor.parse::<toolbus_schemas::Json>().ok()?.tree().ok()?,
                        skip: count.parse().ok()?,
                    },
                    None if cursor.is_empty() => Self {
                        cursor: Tree::Null,
                        skip: count.parse().ok()?,
                    },
                    None => Self {
                        cursor: cursor.into(),
                        skip: count.parse().ok()?,
                    },
                })
            });
        marked.unwrap_or(Self {
            cursor: given,
            skip: 0,
        })
    }

    /// Writes the position as `next`. At the start of a page, that is the API's own cursor. Returns
    /// `None` for the start of the list.
    pub(super) fn write(&self) -> Option<Tree> {
        let skip = self.skip;
        Some(match &self.cursor {
            Tree::Null if skip == 0 => return None,
            Tree::Null => Tree::String(format!("{SKIP_MARKER}{skip}")),
            Tree::String(cursor) if skip > 0 || cursor.contains(SKIP_MARKER) => {
                Tree::String(format!("{cursor}{SKIP_MARKER}{skip}"))
            }
            cursor if skip > 0 => Tree::String(format!(
                "{}{SKIP_MARKER}{skip}{JSON_CURSOR_SUFFIX}",
                cursor.text()
            )),
            cursor => cursor.clone(),
        })
    }
}

/// Appends a signature. A link that a caller sends back is requested with the tool's credential, so
/// a caller must not be able to forge one.
pub(super) fn sign_link(link: &str, first_url: &str, sign: SignLink) -> String {
    format!("{link}{SIGNATURE_MARKER}{}", sign(first_url, link))
}

/// Returns the link without its signature, if it was signed for a call whose first request had this
/// URL.
pub(super) fn verify_link<'a>(given: &'a str, first_url: &str, sign: SignLink) -> Option<&'a str> {
    let (link, signature) = given.rsplit_once(SIGNATURE_MARKER)?;
    // Hashes of the two signatures are compared, so that the timing reveals nothing about the
    // correct one.
    (sign("", signature) == sign("", &sign(first_url, link))).then_some(link)
}

/// Removes a field from a link's query, and leaves the rest exactly as it is written.
pub(super) fn without_query_field(link: &str, name: &str) -> String {
    let (address, fragment) = link.split_at(link.find('#').unwrap_or(link.len()));
    let Some((path, query)) = address.split_once('?') else {
        return link.to_owned();
    };
    let is_other =
        |pair: &&str| form_urlencoded::parse(pair.as_bytes()).all(|(own, _)| own != name);
    let kept: Vec<_> = query.split('&').filter(is_other).collect();
    format!(
        "{path}{}{}{fragment}",
        if kept.is_empty() { "" } else { "?" },
        kept.join("&")
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::any_tree;

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn a_position_is_read_as_it_was_written(
            cursor in prop_oneof![
                any_tree(),
                "a?(#toolbus-skip=1(-json)?)+".prop_map(Tree::String),
            ],
            skip in 0..3_usize,
        ) {
            prop_assume!(cursor != "".into());
            let position = PagePosition { cursor, skip };
            prop_assert_eq!(PagePosition::read(position.write().unwrap_or(Tree::Null)), position);
        }
    }
}
