//! Shortens a result to the size that a client can read, and says so.

use serde_json::json;
use toolbus_schemas::excerpt;
use toolbus_schemas::json::Tree;

use super::present::{ModelContent, text_block};

const PREVIEW_BYTES: usize = 8 * 1024;
/// Room for the blocks that say what was left out.
const NOTICE_BYTES: usize = 8 * 1024;

impl ModelContent {
    /// Leaves out what does not fit in `max_bytes` of JSON, and links to the whole result at `uri`.
    /// The structured result is kept in preference to text, of which a preview remains. Returns
    /// whether anything was left out.
    pub fn shorten(&mut self, max_bytes: usize, uri: &str) -> bool {
        let structured_bytes = self
            .structured
            .as_ref()
            .map_or(0, |json| json.as_str().len());
        if structured_bytes + self.content.iter().map(size).sum::<usize>() <= max_bytes {
            return false;
        }
        let mut room = max_bytes.saturating_sub(NOTICE_BYTES);
        // JSON may need six bytes for one character of the preview.
        if structured_bytes + 7 * PREVIEW_BYTES <= room {
            room -= structured_bytes;
        } else {
            self.structured = None;
        }
        // The smallest blocks get their room first, so that links and notices are never lost.
        let mut by_size: Vec<_> = self.content.iter_mut().collect();
        by_size.sort_by_cached_key(|block| size(block));
        for block in by_size {
            if size(block) > room {
                *block = text_block(&excerpt(&Self::text_of(block), PREVIEW_BYTES));
            }
            match room.checked_sub(size(block)) {
                Some(left) => room = left,
                None => *block = Tree::Null,
            }
        }
        self.content.retain(|block| *block != Tree::Null);
        self.add_text(
            "This reply is too large for a stream of events, so parts of it were cut or left \
             out. The links lead to all of it.",
        );
        self.content.push(Tree::from(&json!({
            "type": "resource_link",
            "uri": uri,
            "name": "result.json",
            "mimeType": "application/json",
        })));
        true
    }
}

/// The size of a block in a list, with its comma.
fn size(block: &Tree) -> usize {
    block.to_json().as_str().len() + 1
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MAX_BYTES: usize = 100_000;

    proptest! {
        #![proptest_config(crate::testing::seeded_config(100))]

        #[test]
        fn a_result_fits_afterwards_and_changes_only_if_it_must(
            lengths in prop::collection::vec(0..40_000_usize, 0..8),
            structured_length in 0..120_000_usize,
            letter in prop::sample::select(&["a", "é", "\u{1}"]),
        ) {
            let texts = lengths.iter().map(|length| letter.repeat(*length));
            let blocks: Vec<_> = (texts.chain(["notice".to_owned()]))
                .map(|text| text_block(&text))
                .collect();
            let mut shown = ModelContent {
                content: blocks.clone(),
                structured: Some(json!({"a": "x".repeat(structured_length)}).into()),
                is_error: false,
            };
            let is_shortened = shown.shorten(MAX_BYTES, "link");
            let structured = shown.structured.as_ref().map_or("", |json| json.as_str());
            let content = Tree::Array(shown.content.clone()).to_json();
            prop_assert!(structured.len() + content.as_str().len() <= MAX_BYTES + 1);
            prop_assert!(shown.content.contains(&text_block("notice")));
            prop_assert_eq!(is_shortened, shown.text().contains("were cut or left out"));
            prop_assert!(is_shortened || shown.content == blocks && !structured.is_empty());
        }
    }
}
