use crate::testing::{any_tree, tree};
use proptest::prelude::*;
use serde_json::json;

use super::*;

/// What an expression over `p` gives as JSON, or its error. `p.optional` alone may be absent.
fn evaluate_strictly(expression: &str, p: &str) -> Result<String, String> {
    let expect = |path: &Path| {
        if path.names.get(1) == Some(&"optional") {
            PathExpectation::Optional
        } else {
            PathExpectation::Present
        }
    };
    let shape = JsonTemplate::compile(&json!(format!("${{{expression}}}")), &["p"])?;
    let value = shape.value_expecting(&tree(&format!(r#"{{"p": {p}}}"#)), &expect);
    value
        .map(|value| value.to_json().as_str().to_owned())
        .map_err(|why| why.to_string())
}

#[track_caller]
fn assert_table(p: &str, rows: &[(&str, Result<&str, &str>)]) {
    for (expression, expected) in rows {
        match (evaluate_strictly(expression, p), expected) {
            (Ok(value), Ok(expected)) => assert_eq!(value, *expected, "{expression}"),
            (Err(error), Err(part)) => assert!(error.contains(part), "{expression}: {error}"),
            (answer, _) => panic!("{expression} gave {answer:?}"),
        }
    }
}

#[test]
fn values_are_filled_in_once_with_their_digits_and_types() {
    let template = Template::compile("a-${p.id}-${p.tag || '}'}", &["p"]).unwrap();
    assert_eq!(
        template
            .text(&tree(r#"{"p": {"id": 7, "tag": "${x}"}}"#))
            .unwrap(),
        "a-7-${x}"
    );
    assert_eq!(
        template.text(&tree(r#"{"p": {"id": "7"}}"#)).unwrap(),
        "a-7-}"
    );
    assert_eq!(
        template.text(&tree("{}")),
        Err(TemplateError::Missing("p.id".into()))
    );
    assert_eq!(
        Template::compile("echo ${'${'}HOME}", &["p"])
            .unwrap()
            .text(&Tree::Null)
            .unwrap(),
        "echo ${HOME}"
    );
    let shape = JsonTemplate::compile(
        &json!({"n": "${p.n}", "absent": "${p.x}", "none": null, "l": ["${lines(p.t)}"]}),
        &["p"],
    );
    let value = shape
        .unwrap()
        .value(&tree(
            r#"{"p": {"n": 18446744073709551617.10, "t": "a\r\nb"}}"#,
        ))
        .unwrap();
    assert_eq!(
        value.to_json().as_str(),
        r#"{"n":18446744073709551617.10,"none":null,"l":[["a","b"]]}"#
    );
    for refused in [
        "a-${p.",
        "${account}",
        "${length(other)}",
        "${nothing(p)}",
        "${length(p, p)}",
        "${&p}",
    ] {
        assert!(Template::compile(refused, &["p"]).is_err(), "{refused}");
    }
}

#[test]
fn a_null_in_the_data_is_kept_and_nothing_is_left_out() {
    let fields = json!({
        "cleared": "${p.a}",
        "absent": "${p.b}",
        "unset": "${p.a || `null`}",
        "text": "${to_string(p.b)}",
    });
    let value = JsonTemplate::compile(&fields, &["p"])
        .unwrap()
        .value(&tree(r#"{"p": {"a": null}}"#))
        .unwrap();
    assert_eq!(value.to_json().as_str(), r#"{"cleared":null}"#);
}

#[test]
fn an_expected_path_that_finds_nothing_is_an_error_unless_it_has_a_default() {
    assert_table(
        r#"{"id": 7, "none": null, "rows": [{"a": 1}, {"a": 2, "b": "x"}, null]}"#,
        &[
            ("p.di", Err("there is no `di`")),
            ("p.none.id", Err("there is no `id`")),
            ("p.rows[7]", Err("there is no item 7")),
            ("p.id[*]", Err("no list")),
            ("{n: p.di}", Err("`di`")),
            ("[p.id, p.di]", Err("`di`")),
            ("to_string(p.di)", Err("`di`")),
            ("length(p.di)", Err("`di`")),
            ("p.di == 'x'", Err("`di`")),
            ("p.di | @ == 'x'", Err("`di`")),
            ("p.di && 'x'", Err("`di`")),
            ("p.di || p.ID", Err("`ID`")),
            ("p.rows[*].c", Err("`c`")),
            ("p.rows[*].{a: a, c: c}", Err("`c`")),
            ("p.rows[?c == 'x']", Err("`c`")),
            ("p.rows[?a == `1`].b", Err("`b`")),
            ("map(&c, p.rows)", Err("`c`")),
            ("p.none", Ok("null")),
            ("p.di || `0`", Ok("0")),
            ("p.di || `null`", Ok("null")),
            ("not_null(p.di, p.none, p.id)", Ok("7")),
            ("p.di | not_null(@, 'd')", Ok(r#""d""#)),
            ("p.di == `null`", Ok("true")),
            ("!(p.di)", Ok("true")),
            ("p.optional.deep[0]", Ok("null")),
            ("p.rows[*].b", Ok(r#"["x"]"#)),
            ("p.rows[*].c || `[]`", Ok("[]")),
            ("p.rows[?c]", Ok("[]")),
            ("p.rows[?b != 'x'].a", Ok("[1]")),
        ],
    );
}

#[test]
fn only_a_bare_path_may_find_nothing_in_a_condition() {
    let scope = tree(r#"{"p": {"n": 1}}"#);
    let holds = |source| {
        Expression::compile(source, &["p"])
            .unwrap()
            .holds_expecting(&scope, &|_| PathExpectation::Present)
            .ok()
    };
    assert_eq!(
        ["p.x", "p.x && p.x > `0`", "p.x == 'a' || p.n"].map(holds),
        [Some(false), Some(false), Some(true)]
    );
    assert_eq!(
        [
            "p.x == 'a'",
            "p.x > `0`",
            "p.x != 'a'",
            "p.x == 'a' || p.n == `2`"
        ]
        .map(holds),
        [None; 4]
    );
}

#[test]
fn text_is_ordered_with_text_and_never_with_a_number() {
    assert_table(
        r#"{"due": "2031-01-05", "rows": [{"n": "12"}, {"n": "2"}], "cells": ["1", "n/a"]}"#,
        &[
            ("p.due < '2031-02-01'", Ok("true")),
            ("p.rows[0].n > `3`", Err("`to_number`")),
            ("p.rows[?n > `3`]", Err("`to_number`")),
            ("p.rows[?n == `12`]", Err("`to_number`")),
            ("contains(p.cells, `1`)", Err("`to_number`")),
            ("sum(p.rows[*].n)", Err("`to_number`")),
            ("sort(`[1, \"2\"]`)", Err("`to_number`")),
            ("p.rows > `3`", Err("only numbers and text")),
            ("p.due == `3`", Ok("false")),
            ("p.rows[?to_number(n) > `3`].n", Ok(r#"["12"]"#)),
            ("p.cells[*].to_number(@)", Err("spells no number")),
            ("p.cells[?to_number(@) > `0`]", Err("spells no number")),
            ("map(&(to_number(@) || `0`), p.cells)", Ok("[1,0]")),
            ("from_base64('/w==')", Err("UTF-8")),
        ],
    );
}

#[test]
fn every_function_keeps_digits() {
    assert_table(
        r#"{"ids": [1234567890123456790, 1234567890123456789], "prices": [0.10, 0.20], "big": -98765432109876543210.5,
            "rows": [{"id": 1234567890123456790, "n": "b"}, {"id": 1234567890123456789, "n": "a"}]}"#,
        &[
            ("contains(p.ids[1:], p.ids[0])", Ok("false")),
            ("contains(p.prices, `0.1`)", Ok("true")),
            ("p.prices == `[1e-1, 0.2]`", Ok("true")),
            ("p.big < `-98765432109876543210.4`", Ok("true")),
            (
                "`[123456789012345678901234567890.10, \"a\\`b\"]`",
                Ok(r#"[123456789012345678901234567890.10,"a`b"]"#),
            ),
            (
                "sort(p.ids)",
                Ok("[1234567890123456789,1234567890123456790]"),
            ),
            (
                "[min(p.ids), max(p.ids)]",
                Ok("[1234567890123456789,1234567890123456790]"),
            ),
            (
                "[sum(p.prices), avg(p.prices), avg(p.ids)]",
                Ok("[0.30,0.15,1234567890123456789.5]"),
            ),
            (
                "[avg(`[1, 2, 2]`), sum(`[]`), sum(`[1e2, -1e2]`)]",
                Ok("[1.6666666666666667,0,0]"),
            ),
            (
                "[abs(p.big), ceil(p.big)]",
                Ok("[98765432109876543210.5,-98765432109876543210]"),
            ),
            ("floor(p.big)", Ok("-98765432109876543211")),
            ("sort_by(p.rows, &id)[*].n", Ok(r#"["a","b"]"#)),
            (
                "[min_by(p.rows, &n).id, max_by(p.rows, &id).n]",
                Ok(r#"[1234567890123456789,"b"]"#),
            ),
            (
                "sum([to_number('1e999999999'), `1`])",
                Err("over 1000 digits"),
            ),
        ],
    );
}

#[test]
fn what_is_made_from_a_source_is_found_through_any_expression() {
    let fields = json!({
        "copy": "${p.card}",
        "all": "${p}",
        "text": ["-", "no. ${base64(p.card.pin)}"],
        "other": "${p.cards}",
        "picked": "${p.card.{n: pin}}",
        "brand": "${p.card.brand}",
    });
    let parts = JsonTemplate::compile(&fields, &["p"])
        .unwrap()
        .pointers_derived_from(&["/p/card/pin".to_owned()]);
    assert_eq!(parts, ["/all/card/pin", "/copy/pin", "/picked", "/text/1"]);
}

#[test]
fn an_expression_cannot_build_without_bound() {
    let doubling = Expression::compile(&format!("p{}", "|[@,@]".repeat(40)), &["p"]).unwrap();
    let scope = json!({"p": "x".repeat(1 << 20)});
    assert!(
        doubling
            .value(&(&scope).into())
            .unwrap_err()
            .to_string()
            .contains("it builds too much")
    );
    assert!(Expression::compile(&format!("p{}", ".a".repeat(2000)), &["p"]).is_err());
}

/// A whole number of millionths, written as a decimal.
fn decimal(millionths: i128) -> String {
    let sign = if millionths < 0 { "-" } else { "" };
    format!(
        "{sign}{}.{:06}",
        millionths.abs() / 1_000_000,
        millionths.abs() % 1_000_000
    )
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(400))]

    #[test]
    fn any_value_passes_unchanged_through_the_expressions_that_only_move_it(value in any_tree()) {
        let json = value.to_json();
        for expression in [
            "p",
            "[p][0]",
            "{a: p}.a",
            "not_null(p, p)",
            "reverse([p, `1`])[1]",
            "values({a: p})[0]",
            "map(&@, [p])[0]",
            "merge({a: `1`}, {a: p}).a",
            "descendants([{k: p}], 'k')[0]",
            "sort_by([{k: `1`, v: p}], &k)[0].v",
            "max_by([{k: 'a', v: p}, {k: 'b', v: p}], &k).v",
            "min_by([{k: `2`, v: `0`}, {k: `1`, v: p}], &k).v",
            "to_array([p])[0]",
        ] {
            prop_assert_eq!(
                evaluate_strictly(expression, json.as_str()),
                Ok(json.as_str().to_owned()),
                "{}",
                expression
            );
        }
        // The parser itself refuses a number beyond the range of a float.
        let literal = evaluate_strictly(
            &format!("[`{}`][0]", json.as_str().replace('`', "\\`")),
            "1",
        );
        prop_assert_eq!(
            literal.ok(),
            json.parse::<serde_json::Value>()
                .ok()
                .map(|_| json.as_str().to_owned())
        );
    }

    #[test]
    fn text_passes_unchanged_through_the_functions_on_text(text in "(?s).{0,12}") {
        let json = json!(text).to_string();
        for expression in [
            "to_string(p)",
            "from_base64(base64(p))",
            "join('a', split(p, 'a'))",
            "reverse(reverse(p))",
            "max([p])",
        ] {
            prop_assert_eq!(
                evaluate_strictly(expression, &json),
                Ok(json.clone()),
                "{}",
                expression
            );
        }
    }

    #[test]
    fn numbers_are_ordered_and_added_as_integers_are(
        start in -10_i128.pow(30)..10_i128.pow(30),
        offsets in prop::collection::vec(-2_000_000_i128..2_000_000, 2..6),
    ) {
        let mut numbers: Vec<_> = offsets.iter().map(|offset| start + offset).collect();
        let list = |numbers: &[i128]| {
            format!(
                "[{}]",
                Vec::from_iter(numbers.iter().copied().map(decimal)).join(",")
            )
        };
        let p = list(&numbers);
        let gives = |expression| evaluate_strictly(expression, &p).unwrap();
        prop_assert_eq!(gives("p[0] < p[1]"), (numbers[0] < numbers[1]).to_string());
        prop_assert_eq!(
            gives("contains(p[1:], p[0])"),
            numbers[1..].contains(&numbers[0]).to_string()
        );
        prop_assert_eq!(gives("sum(p)"), decimal(numbers.iter().sum()));
        let with_exponent = format!("[{}e-6, {}]", numbers[0], decimal(numbers[1]));
        prop_assert_eq!(
            evaluate_strictly("sum(p)", &with_exponent),
            Ok(decimal(numbers[0] + numbers[1]))
        );
        prop_assert_eq!(
            evaluate_strictly("p[0] < p[1]", &with_exponent),
            Ok((numbers[0] < numbers[1]).to_string())
        );
        prop_assert_eq!(gives("avg([p[0], p[0]]) == p[0]"), "true");
        prop_assert_eq!(gives("to_number(to_string(p[0]))"), decimal(numbers[0]));
        prop_assert_eq!(gives("abs(p[0])"), decimal(numbers[0].abs()));
        prop_assert_eq!(
            gives("floor(p[0])"),
            numbers[0].div_euclid(1_000_000).to_string()
        );
        prop_assert_eq!(
            gives("ceil(p[0])"),
            (-(-numbers[0]).div_euclid(1_000_000)).to_string()
        );
        numbers.sort_unstable();
        prop_assert_eq!(gives("sort(p)"), list(&numbers));
        prop_assert_eq!(
            gives("[min(p), max(p)]"),
            list(&[numbers[0], numbers[numbers.len() - 1]])
        );
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(3000))]

    #[test]
    fn the_library_finds_the_same(
        expression in r"p(\.[abs]|\[-?[0-3]\]|\[\*\]|\[\]|\.\*|\[-?[0-4]?:-?[0-4]?(:-?[12])?\]|\[\?a (<|==|!=|>=) `[12]`\]|\[\?!b\]|\.\{a: a, b: s\}|\.\[a, b\]| \|\| p\.s| && p\.b| \| (length|keys|type|reverse|not_null)\(@\)){0,4}",
    ) {
        let scope = json!({
            "p": {
                "a": [{"a": 1, "b": [3, [4]]}, {"a": 2, "s": ""}, null, [5, 6]],
                "b": {"a": false, "s": "x"},
                "s": "é",
            },
        });
        if let Ok(theirs) = jmespath::compile(&expression) {
            let theirs = theirs.search(&scope).ok().map(|found| json!(found));
            match Expression::compile(&expression, &["p"])
                .unwrap()
                .value(&(&scope).into())
            {
                // The library orders anything, and gives null.
                Err(why) if why.to_string().contains("have an order") => {}
                ours => prop_assert_eq!(
                    ours.ok().map(|found| found.into_approximate()),
                    theirs,
                    "{}",
                    expression
                ),
            }
        }
    }

    #[test]
    fn any_expression_compiles_or_is_refused(
        expression in r"(p|\.a|\[|\]|-?[0-9]{1,12}|:|\*|\||'|`|\{|\}|\(|\)|length|é){0,8}",
    ) {
        if let Ok(template) = Template::compile(&format!("x${{{expression}}}"), &["p"]) {
            let text = template.text(&tree(r#"{"p": {"a": [1, 2]}}"#));
            prop_assert!(text.map_or(true, |text| text.starts_with('x')));
        }
    }
}
