//! What the unit tests of this crate and of `toolbus-core` share.

use proptest::prelude::*;

use super::json::{Json, Tree};

/// Configures a property test with a fixed seed, so that it cannot be flaky.
pub(crate) fn seeded_config(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

pub(crate) fn tree(text: &str) -> Tree {
    text.parse::<Json>().unwrap().tree().unwrap()
}

pub(crate) fn any_tree() -> impl Strategy<Value = Tree> {
    let leaf = prop_oneof![
        Just(Tree::Null),
        any::<bool>().prop_map(Tree::Bool),
        "-?(0|[1-9][0-9]{0,30})(\\.[0-9]{1,25})?([eE][+-]?[0-9]{1,3})?".prop_map(Tree::Number),
        "(?s).{0,8}".prop_map(Tree::String),
    ];
    leaf.prop_recursive(4, 32, 5, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Tree::Array),
            prop::collection::vec(("(?s).{0,4}", inner), 0..5)
                .prop_map(|f| Tree::Object(f.into_iter().collect())),
        ]
    })
}
