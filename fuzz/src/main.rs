//! Fuzzes the parser that `FUZZ_PARSER` names. Each must accept or reject any bytes without a
//! panic, and what it accepts must mean the same after it is written and read again.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use toolbus_core::channel::ChannelMessage;
use toolbus_core::expression::{Expression, Template};
use toolbus_core::redaction::sensitive;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::network::{Host, HostRule};
use toolbus_schemas::{Json, Manifest, Request};

type Parser = fn(&[u8]) -> Option<()>;

static PARSER: LazyLock<Parser> = LazyLock::new(|| match std::env::var("FUZZ_PARSER").as_deref() {
    Ok("request") => request,
    Ok("manifest") => manifest,
    Ok("template") => template,
    Ok("schema") => schema,
    Ok("expression") => expression,
    Ok("channel") => channel,
    Ok("proxy") => proxy,
    other => panic!("FUZZ_PARSER names no parser: {other:?}"),
});

static ECHO: LazyLock<Manifest> = LazyLock::new(|| {
    toolbus_core::manifest::read(b"{tool_id: t, description: d, run: {kind: builtin, name: echo}}")
        .unwrap()
});

fuzz_target!(|bytes: &[u8]| {
    PARSER(bytes);
});

fn request(bytes: &[u8]) -> Option<()> {
    let request = Request::read(bytes).ok()?;
    let written = to_bytes(&request);
    let again = Request::read(&to_bytes(&request)).unwrap();
    assert_eq!(
        String::from_utf8(to_bytes(&again)),
        String::from_utf8(written)
    );
    let tree = request.parameters?.tree().ok()?;
    assert_eq!(tree.to_json().tree().unwrap().canonical(), tree.canonical());
    None
}

fn manifest(bytes: &[u8]) -> Option<()> {
    let manifest = toolbus_core::manifest::read(bytes).ok()?;
    assert_eq!(
        toolbus_core::manifest::read(&to_bytes(&manifest))
            .unwrap()
            .canonical_content(),
        manifest.canonical_content()
    );
    let compiled = toolbus_core::manifest::compile(&manifest).ok()?;
    let mut parameters = scope().get("p").clone();
    compiled.parameters.accept(&mut parameters).ok()?;
    compiled.lock_name(&mut parameters).ok().map(drop)
}

fn template(bytes: &[u8]) -> Option<()> {
    Template::compile(str::from_utf8(bytes).ok()?, &["p"])
        .ok()?
        .text(scope())
        .ok()
        .map(drop)
}

/// The input is a schema, a tab and a value. The fast validation path must agree with the full one,
/// and an error report must stay small.
fn schema(bytes: &[u8]) -> Option<()> {
    let (schema, value) = str::from_utf8(bytes).ok()?.split_once('\t')?;
    let value = value.parse::<Json>().ok()?.tree().ok()?;
    let mut manifest = ECHO.clone();
    manifest.parameters_schema = serde_json::from_str(schema).ok()?;
    let check = toolbus_core::manifest::compile(&manifest).ok()?.parameters;
    let mut quickly = value.clone();
    let mut fully = value;
    let accepted = check.accept(&mut fully);
    if let Some(repaired) = check.accept_quickly(&mut quickly) {
        assert_eq!((Ok(repaired), quickly), (accepted.clone(), fully.clone()));
    }
    assert!(
        accepted
            .err()
            .is_none_or(|error| to_bytes(&error).len() < 128 << 10)
    );
    sensitive::pointers(&manifest.parameters_schema, &fully);
    None
}

/// The input is an expression, a tab and the value of `p`. The result must be within the memory
/// budget, and must serialize as JSON.
fn expression(bytes: &[u8]) -> Option<()> {
    let (source, value) = str::from_utf8(bytes).ok()?.split_once('\t')?;
    let scope = Tree::object([("p", value.parse::<Json>().ok()?.tree().ok()?)]);
    let found = Expression::compile(source, &["p"])
        .ok()?
        .value(&scope)
        .ok()?;
    assert!(found.weight() <= (16 << 20) + 16 * scope.weight());
    found.to_json();
    None
}

fn channel(bytes: &[u8]) -> Option<()> {
    let ChannelMessage::Progress(update) = ChannelMessage::read(bytes).ok()? else {
        return None;
    };
    assert!((0.0..=100.0).contains(&update.progress));
    None
}

/// The proxy must connect to the host and port that a URL parser finds, or refuse the request.
fn proxy(bytes: &[u8]) -> Option<()> {
    let uri = http::Uri::try_from(bytes).ok()?;
    let target = HostRule::of_proxied(&uri, uri.scheme().is_none())?;
    assert_eq!(target.to_string().parse(), Ok(target.clone()));
    let scheme = if uri.scheme().is_none() {
        "https"
    } else {
        "http"
    };
    let url = url::Url::parse(&format!("{scheme}://{}", uri.authority()?)).unwrap();
    assert_eq!(
        (Some(target.host), target.port),
        (Host::exact(url.host_str()?), url.port_or_known_default())
    );
    None
}

fn scope() -> &'static Tree {
    static SCOPE: LazyLock<Tree> = LazyLock::new(|| {
        let text = r#"{"p": {
            "a": [{"a": 1, "b": [3, [4]]}, null, -2.5],
            "b": {"a": false},
            "s": "é 7",
            "n": 1e400
        }}"#;
        serde_json::from_str::<Json>(text).unwrap().tree().unwrap()
    });
    &SCOPE
}
