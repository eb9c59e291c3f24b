//! Orders the candidates of a search.

use std::collections::HashMap;

use super::sql::search::matches::{IntentSimilarity, Match};

/// What matching every word of the query adds to a tool's similarity.
const WORD_MATCH_BONUS: f64 = 0.1;
/// The score for matching every word when the tool has no vector. It is about the similarity of a
/// good match.
const WORD_MATCH_SCORE_WITHOUT_VECTOR: f64 = 0.6;
/// The most that learned intents add to a tool's similarity. They never lower it.
const MAX_LEARNED_BONUS: f64 = 0.3;
/// Whatever was learned, the tool whose own text matches best ranks at least this high.
const GUARANTEED_RANK: usize = 3;
/// The score for matching a tool's name, which exceeds any other score.
const NAME_MATCH_SCORE: f64 = 2.0;

/// Returns each tool's id with its score, the best first.
pub(super) fn rank(matches: &[Match], query: &str) -> Vec<(String, f64)> {
    let mut holders: HashMap<&str, f64> = HashMap::new();
    matches
        .iter()
        .flat_map(|each| &each.words)
        .for_each(|word| *holders.entry(word).or_default() += 1.0);
    // A word that few of the candidates have counts for more.
    let worth = |word: &str| (1.0 + matches.len() as f64 / holders[word]).ln();
    let all_words = holders
        .keys()
        .map(|word| worth(word))
        .sum::<f64>()
        .max(f64::MIN_POSITIVE);
    let own = |tool: &Match| {
        let share = tool.words.iter().map(|word| worth(word)).sum::<f64>() / all_words;
        let named =
            NAME_MATCH_SCORE * f64::from(u8::from(tool.is_named) + u8::from(tool.tool_id == query));
        named
            + tool
                .described
                .map_or(WORD_MATCH_SCORE_WITHOUT_VECTOR * share, |described| {
                    described.max(0.0) + WORD_MATCH_BONUS * share
                })
    };
    let mut scored: Vec<_> = matches
        .iter()
        .map(|tool| (tool, own(tool), own(tool) + learned_bonus(tool)))
        .collect();
    scored.sort_by(|a, b| b.2.total_cmp(&a.2).then(a.0.tool_id.cmp(&b.0.tool_id)));
    let best_alone = (0..scored.len())
        .rev()
        .max_by(|a, b| scored[*a].1.total_cmp(&scored[*b].1));
    if let Some(place) = best_alone.filter(|place| *place >= GUARANTEED_RANK) {
        scored[place].2 = scored[GUARANTEED_RANK - 1].2;
        scored[GUARANTEED_RANK - 1..=place].rotate_right(1);
    }
    scored
        .into_iter()
        .map(|(tool, _, score)| (tool.tool_id.clone(), score))
        .collect()
}

/// How much nearer the query is to the sum of the tool's own vector and its weighted intents than
/// to its own alone.
fn learned_bonus(tool: &Match) -> f64 {
    let Some(IntentSimilarity {
        similarity,
        agreement,
        weight,
    }) = tool.learning
    else {
        return 0.0;
    };
    let described = tool.described.unwrap_or(0.0);
    let length = (1.0 + weight * weight + 2.0 * weight * agreement)
        .max(0.01)
        .sqrt();
    ((described + weight * similarity) / length - described.max(0.0)).clamp(0.0, MAX_LEARNED_BONUS)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn any_match() -> impl Strategy<Value = Match> {
        let learning =
            (-1.0..=1.0, -1.0..=1.0, 0.0..=4.0).prop_map(|(similarity, agreement, weight)| {
                IntentSimilarity {
                    similarity,
                    agreement,
                    weight,
                }
            });
        let words = proptest::collection::btree_set("[a-d]", 0..4);
        (
            proptest::option::of(-1.0..=1.0),
            proptest::option::of(learning),
            words,
        )
            .prop_map(|(described, learning, words)| Match {
                described,
                learning,
                words: Vec::from_iter(words),
                ..Match::default()
            })
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn nothing_learned_buries_the_best_match_or_outranks_a_name(
            mut all in proptest::collection::vec(any_match(), 1..30),
        ) {
            all.iter_mut().enumerate().for_each(|(at, each)| each.tool_id = at.to_string());
            let unlearned = all.iter().map(|each| Match { learning: None, ..each.clone() });
            let cold = rank(&Vec::from_iter(unlearned), "q");
            let ranked = rank(&all, "q");
            let is_best = |tool: &String| {
                cold.iter().any(|(each, score)| each == tool && (score - cold[0].1).abs() < 1e-9)
            };
            prop_assert!(ranked.iter().take(GUARANTEED_RANK).any(|(tool, _)| is_best(tool)));
            prop_assert!(ranked.len() == all.len() && ranked.is_sorted_by(|a, b| a.1 >= b.1));
            all[0].is_named = true;
            prop_assert_eq!(&rank(&all, "q")[0].0, "0");
        }
    }
}
