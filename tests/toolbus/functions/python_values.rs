//! What a Python function receives and returns, and what its failures look like.

use serde_json::{Value, json};
use toolbus_client::Code;

use super::{
    add, artifact_content, call_with_text, log_of, message_of, refusal_of, start_of, write_files,
};
use crate::support::{Stack, python_stack_builder, result};

const TEMPERATURE: &str = r#"
from enum import Enum
class Scale(Enum):
    CELSIUS = "celsius"
    FAHRENHEIT = "fahrenheit"
def run(degrees: float, scale: Scale = Scale.CELSIUS):
    """Converts a temperature."""
    return degrees * 9 / 5 + 32 if scale is Scale.FAHRENHEIT else degrees
"#;

/// Registers `source` over HTTP, with no packages, as a version that was stored earlier would be.
async fn store(stack: &Stack, source: &str, properties: Value) {
    let run = json!({"kind": "python", "handler": "main.py:run", "files": {"main.py": source}});
    let schema = json!({"properties": properties});
    let manifest = json!({"tool_id": "t", "description": "For a test.", "parameters_schema": schema, "run": run});
    stack.register(manifest).await;
}

/// Registers a function by `tool init` and `tool add`, as the tool `name`.
async fn init_and_add(stack: &Stack, name: &str, source: &str) {
    write_files(stack, name, &[("main.py", source)]);
    stack
        .command_json(&["tool", "init", &format!("{name}/main.py:run")])
        .await;
    add(stack, name).await;
}

#[tokio::test]
async fn an_enum_and_a_decimal_arrive_as_what_they_are_in_a_handler() {
    let stack = python_stack_builder().await.start().await;
    init_and_add(&stack, "convert", TEMPERATURE).await;
    let convert = async |scale| {
        stack
            .call("convert", json!({"degrees": 100, "scale": scale}))
            .await
    };
    assert_eq!(result(&convert("fahrenheit").await), 212.0);
    assert!(message_of(&convert("kelvin").await, Code::SCHEMA_VIOLATION).contains("/scale"));

    // This manifest is written by hand, and names no pydantic.
    let source =
        "from decimal import Decimal\ndef run(price: Decimal, count: int): return price * count";
    let manifest =
        "{tool_id: total, description: Multiplies., run: {kind: python, handler: 'main.py:run'}}";
    add(
        &stack,
        write_files(
            &stack,
            "total",
            &[("main.py", source), ("tool.yaml", manifest)],
        ),
    )
    .await;
    for (price, total) in [
        ("19.99", "59.97"),
        (r#""19.99""#, "59.97"),
        ("1.000000000000000001", "3.000000000000000003"),
        ("562949953421312.12", "1688849860263936.36"),
        ("100.00", "300.00"),
    ] {
        let parameters = format!(r#"{{"price": {price}, "count": 3}}"#);
        assert_eq!(
            result(&call_with_text(&stack, "total", &parameters).await),
            total
        );
    }
    let refused = stack
        .call("total", json!({"price": "dear", "count": 3}))
        .await;
    assert!(!message_of(&refused, Code::SCHEMA_VIOLATION).contains("dear"));
    assert_eq!(
        refused.error.unwrap().details["errors"][0]["pointer"],
        "/price"
    );
}

#[tokio::test]
async fn a_stored_version_runs_as_before_or_fails_with_the_remedy() {
    let stack = python_stack_builder().await.start().await;
    store(&stack, TEMPERATURE, json!({"degrees": {}, "scale": {}})).await;
    let response = stack
        .call("t", json!({"degrees": 100, "scale": "fahrenheit"}))
        .await;
    let message = message_of(&response, Code::TOOL_FAILED);
    assert!(
        message.contains("`scale: ") && message.contains("pip:pydantic"),
        "{message}"
    );

    let plain = "from __future__ import annotations
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, Optional, TypedDict
if TYPE_CHECKING:
    from collections.abc import Sequence
class Tree(TypedDict):
    children: NotRequired[list[Tree]]
    height: NotRequired[float]
def run(a: float, b: Optional[Sequence[Tree]], c: Annotated[Literal['x'] | None, 'Text.'] = None) -> date:
    return [repr(a), b, c, date(2026, 5, 1)]";
    store(&stack, plain, json!({"a": {}, "b": {}, "c": {}})).await;
    let response = stack
        .call("t", json!({"a": 1, "b": [{"children": []}]}))
        .await;
    assert_eq!(
        result(&response),
        json!(["1", [{"children": []}], null, "2026-05-01"])
    );

    let long = r#"{"a": 1, "b": [{"height": 51.507351234567890123}]}"#;
    let response = call_with_text(&stack, "t", long).await;
    assert_eq!(result(&response)[1][0]["height"], 51.50735123456789);

    let hidden = plain.replace("collections.abc import Sequence", "decimal import Decimal");
    store(
        &stack,
        &hidden.replace("a: float", "a: Decimal"),
        json!({"a": {}}),
    )
    .await;
    let response = stack.call("t", json!({"a": 1, "b": null})).await;
    assert!(message_of(&response, Code::TOOL_FAILED).contains("`a` cannot be evaluated"));
}

#[tokio::test]
async fn fields_bounds_and_descriptions_reach_the_schema_and_an_unknown_type_is_named() {
    let stack = python_stack_builder().await.start().await;
    let source = r#"
from dataclasses import dataclass
from datetime import date
from typing import Annotated
from pydantic import BaseModel, Field, SecretStr
@dataclass
class Item:
    price: float
    count: Annotated[int, Field(gt=0)] = 1
class Buyer(BaseModel):
    pin: SecretStr
def run(items: list[Item], day: date, buyer: Buyer | None = None) -> float:
    """Adds up an order.

    Parameters
    ----------
    day : date
        When it
        was placed.
    """
    return sum(item.price * item.count for item in items) + day.day
"#;
    init_and_add(&stack, "order", source).await;
    let manifest = stack.http.manifest("order", None).await.unwrap();
    let properties = &manifest.parameters_schema["properties"];
    assert_eq!(
        properties["items"]["items"]["properties"]["count"],
        json!({"default": 1, "exclusiveMinimum": 0, "type": "integer"})
    );
    assert_eq!(properties["day"]["description"], "When it was placed.");
    assert_eq!(
        properties["buyer"]["anyOf"][0]["properties"]["pin"]["x-sensitive"],
        true
    );
    assert_eq!(manifest.description, "Adds up an order.");
    assert_eq!(manifest.result_schema, Some(json!({"type": "number"})));
    let order = json!({"items": [{"price": 1.5, "count": 3}, {"price": 1}], "day": "2026-05-02"});
    assert_eq!(result(&stack.call("order", order).await), 7.5);
    let order = json!({"items": [], "day": "2026-05-02", "buyer": {}});
    let message = "parameters/buyer/pin: is required";
    assert!(
        message_of(&stack.call("order", order).await, Code::SCHEMA_VIOLATION).ends_with(message)
    );

    let source = "from collections.abc import Callable
from toolbus import tool
class Engine: pass
@tool
def start(name: str, engine: list[Engine]): pass
@tool
def build() -> Engine: pass
@tool
def later(then: Callable[[], int] | None = None): pass
@tool
def many(*names: str): pass";
    write_files(&stack, ".", &[("odd.py", source)]);
    let printed = refusal_of(&stack, "odd.py").await;
    for expected in [
        "odd.py:4: the parameter `engine: list[odd.Engine]` cannot be given as JSON. Use",
        "odd.py:6: the result `odd.Engine`",
        "odd.py:8: the parameter `then: ",
        "odd.py:10: parameters arrive by name",
    ] {
        assert!(printed.contains(expected), "{expected} in {printed}");
    }
}

#[tokio::test]
async fn a_long_number_keeps_its_digits_or_is_refused() {
    let stack = python_stack_builder().await.start().await;
    let source =
        "def run(any=None, ratio: float = 0, limit: float = float('inf')): return [any, ratio]";
    let declared = format!("from toolbus import tool\n@tool(name='declared')\n{source}");
    store(&stack, source, json!({"any": {}, "ratio": {}})).await;
    add(&stack, write_files(&stack, "p", &[("main.py", &declared)])).await;
    for tool_id in ["t", "declared"] {
        for (parameters, pointer) in [
            (r#"{"any": 1.000000000000000001}"#, "/any"),
            (r#"{"any": {"a": [1e400]}}"#, "/any/a/0"),
            (r#"{"any": 1e-400}"#, "/any"),
            (r#"{"ratio": 1e400}"#, "/ratio"),
        ] {
            let response = call_with_text(&stack, tool_id, parameters).await;
            assert!(
                message_of(&response, Code::SCHEMA_VIOLATION).contains(pointer),
                "{response:?}"
            );
        }
        let parameters = r#"{"any": [123456789012345678901234567890, 0.10000000000000001, 1e22],
            "ratio": 3.14159265358979323846}"#;
        let response = call_with_text(&stack, tool_id, parameters).await;
        assert_eq!(
            response.result.unwrap().as_str(),
            "[[123456789012345678901234567890,0.1,1e+22],3.141592653589793]"
        );
    }
}

#[tokio::test]
async fn an_import_means_the_same_in_a_warm_start_as_in_a_cold_one() {
    let warm = python_stack_builder().await.start().await;
    let cold = python_stack_builder()
        .await
        .set("TOOLBUS_WARM_PARENTS", 0)
        .start()
        .await;
    let drawn = "cold: its import draws a random value at main.py:2";
    for (import, value, is_repeated, start) in [
        ("random.seed(42)", "random.random()", true, "warm"),
        (
            "own = random.Random(7); own.random()",
            "own.random()",
            true,
            "warm",
        ),
        (
            "own = random.Random()",
            "[own.random(), random.random()]",
            false,
            "warm",
        ),
        (
            "random.seed(1); random.seed()",
            "random.random()",
            false,
            "warm",
        ),
        (
            "open('/tmp/made', 'w').write('text')",
            "open('/tmp/made').read()",
            true,
            "warm",
        ),
        ("ID = uuid.uuid4()", "ID", false, drawn),
        ("ID = secrets.token_hex()", "ID", false, drawn),
        ("ID = secrets.randbelow(10**18)", "ID", false, drawn),
        ("ID = random.randrange(10**18)", "ID", false, drawn),
        (
            "NOW = datetime.datetime.now()",
            "NOW",
            false,
            "cold: its import reads the clock at main.py:2",
        ),
    ] {
        let source =
            format!("import datetime, random, secrets, uuid\n{import}\ndef run(): return {value}");
        let mut values = Vec::new();
        for stack in [&warm, &cold] {
            store(stack, &source, json!({})).await;
            for _ in 0..2 {
                let response = stack.call("t", json!({})).await;
                assert!(
                    std::ptr::eq(stack, &cold) || start_of(&response) == start,
                    "{import}: {response:?}"
                );
                values.push(result(&response).to_string());
            }
        }
        values.sort();
        values.dedup();
        assert_eq!(values.len(), if is_repeated { 1 } else { 4 }, "{import}");
    }
}

#[tokio::test]
async fn the_annotation_asks_for_the_context() {
    let stack = python_stack_builder().await.start().await;
    init_and_add(
        &stack,
        "answer",
        "def run(question: str, context=''): return f'{question}|{context}'",
    )
    .await;
    let parameters = json!({"question": "q", "context": "a passage"});
    assert_eq!(
        result(&stack.call("answer", parameters).await),
        "q|a passage"
    );
    for (signature, expression, expected) in [
        ("question, context=''", "context", json!("")),
        ("question, context=None", "context", json!(null)),
        ("question, context", "context.tool_id", json!("t")),
        ("question, context: dict", "context.tool_id", json!("t")),
        (
            "call: toolbus.Context, question",
            "call.tool_id",
            json!("t"),
        ),
        (
            "question, *, call: 'toolbus.Context | None' = None",
            "call.attempt",
            json!(1),
        ),
    ] {
        let source = format!("import toolbus\ndef run({signature}): return {expression}");
        store(&stack, &source, json!({"question": {}})).await;
        assert_eq!(
            result(&stack.call("t", json!({"question": "q"})).await),
            expected,
            "{signature}"
        );
    }
}

#[tokio::test]
async fn an_iterable_becomes_a_list_and_bytes_an_artifact() {
    let stack = python_stack_builder().await.start().await;
    for (body, expected) in [
        ("def run(): yield 1; yield 2", json!([1, 2])),
        ("async def run(): yield 1; yield 2", json!([1, 2])),
        ("def run(): return {'a': 1}.keys()", json!(["a"])),
        (
            "def run(): return {'all': map(str, {'a': 1}.values())}",
            json!({"all": ["1"]}),
        ),
    ] {
        store(&stack, body, json!({})).await;
        assert_eq!(result(&stack.call("t", json!({})).await), expected);
    }
    store(&stack, r"def run(): return b'\xff\0'", json!({})).await;
    let response = stack.call("t", json!({})).await;
    assert_eq!(
        artifact_content(&stack, &result(&response)).await,
        b"\xff\0"
    );

    let source = "from toolbus import File
def run():
    files = []
    for text in 'one', 'two', 'one':
        with open('/tmp/a.txt', 'w') as file: file.write(text)
        files.append(File('/tmp/a.txt'))
    return files";
    store(&stack, source, json!({})).await;
    let response = stack.call("t", json!({})).await;
    let files = result(&response);
    assert_eq!((response.artifacts.len(), &files[0]), (2, &files[2]));
    assert_eq!(artifact_content(&stack, &files[1]).await, b"two");
}

#[tokio::test]
async fn a_table_keeps_its_labels_and_matplotlib_starts_warm() {
    let stack = Stack::start().await;
    let source = "
from typing import Any
import matplotlib.pyplot as plt, numpy as np, pandas as pd
from pydantic import BaseModel, field_serializer
from toolbus import tool
np.random.seed(1)
seeded, unseeded = np.random.default_rng(2), np.random.default_rng()
visits = pd.DataFrame({'site': ['x', 'y', 'y'], 'n': [4, 5, 6]})
class Box(BaseModel):
    inside: Any
@tool
def evaluate(code: str):
    return eval(code)
class Sorted(Box):
    in_order = field_serializer('inside')(lambda self, items: sorted(items))";
    let dependencies = "pandas\nmatplotlib\n";
    add(
        &stack,
        write_files(
            &stack,
            "p",
            &[("main.py", source), ("requirements.txt", dependencies)],
        ),
    )
    .await;
    let evaluate = async |code: &str| stack.call("evaluate", json!({"code": code})).await;
    for (code, expected) in [
        (
            "pd.Series([4, 4, 2]).value_counts()",
            json!({"4": 2, "2": 1}),
        ),
        (
            "pd.DataFrame({'n': {2030: 1}})",
            json!([{"index": 2030, "n": 1}]),
        ),
        (
            "visits[visits.n > 5]",
            json!([{"index": 2, "site": "y", "n": 6}]),
        ),
        ("visits.head(1)", json!([{"site": "x", "n": 4}])),
        ("visits.n", json!([4, 5, 6])),
        (
            "visits.groupby('site').sum().tail(1)",
            json!([{"site": "y", "n": 11}]),
        ),
        (
            "visits.groupby('site').agg({'n': ['min', 'max']}).tail(1)",
            json!([{"site": "y", "n.min": 5, "n.max": 6}]),
        ),
        (
            "visits.groupby(['site', 'n']).size().head(1)",
            json!([{"site": "x", "n": 4, "value": 1}]),
        ),
        (
            "visits.set_index('site', drop=False).head(1)",
            json!([{"site": "x", "n": 4}]),
        ),
        ("Box(inside=visits.n)", json!({"inside": [4, 5, 6]})),
        ("Sorted(inside=iter([2, 1]))", json!({"inside": [1, 2]})),
        ("len(plt.subplots()[1].plot([1, 2]))", json!(1)),
    ] {
        let response = evaluate(code).await;
        assert_eq!(
            (result(&response), start_of(&response)),
            (expected, "warm"),
            "{code}"
        );
    }
    for (code, expected) in [
        (
            "pd.concat([visits, visits], axis=1)",
            "two columns called 'site'",
        ),
        ("visits.set_index('site').n", "a label is repeated"),
        (
            "pd.DataFrame([[1, 2]], columns=[1, '1'])",
            "two keys are the same",
        ),
        ("Box(inside=float('inf'))", "infinity"),
        ("Box(inside=[pd.NaT])", "put None in its place"),
        ("Box(inside={1: 'a', '1': 'b'})", "two keys are the same"),
    ] {
        assert!(
            message_of(&evaluate(code).await, Code::TOOL_FAILED).contains(expected),
            "{code}"
        );
    }
    let draw = "[np.random.rand(), seeded.random(), unseeded.random()]";
    let (first, second) = (result(&evaluate(draw).await), result(&evaluate(draw).await));
    assert_eq!(
        [0, 1, 2].map(|index| first[index] == second[index]),
        [true, true, false]
    );

    let response = evaluate("visits['sight']").await;
    assert_eq!(
        message_of(&response, Code::TOOL_FAILED),
        "KeyError: 'sight'"
    );
    assert!(
        log_of(&stack, &response)
            .await
            .contains("line 13, in evaluate")
    );

    let with_clock = format!("{source}\nSINCE = pd.Timestamp.now().normalize()");
    add(
        &stack,
        write_files(&stack, "p", &[("main.py", &with_clock)]),
    )
    .await;
    assert!(start_of(&evaluate("SINCE").await).starts_with("cold: its import reads the clock"));
}

#[tokio::test]
async fn a_tool_error_is_one_line_with_no_retry_and_is_not_held_against_the_tool() {
    let stack = Stack::start().await;
    let source = r#"
from toolbus import ToolError, tool
guarded = dict(side_effects="pure", retry={"max_retries": 1, "backoff_base": 0}, circuit_breaker={"min_calls": 2})
def fail(whose: str):
    raise (ToolError if whose == "caller" else ValueError)("No such\norder.")
@tool(**guarded)
def forked(whose: str): fail(whose)
@tool(**guarded, resident=True)
async def resident(whose: str): fail(whose)
"#;
    add(&stack, write_files(&stack, "p", &[("main.py", source)])).await;
    for tool_id in ["forked", "resident"] {
        let call = async |whose| stack.call(tool_id, json!({"whose": whose})).await;
        for _ in 0..4 {
            let response = call("caller").await;
            assert_eq!(
                (message_of(&response, Code::TOOL_FAILED), response.attempts),
                ("No such order.", 1)
            );
        }
        let response = call("tool").await;
        assert_eq!(
            (message_of(&response, Code::TOOL_FAILED), response.attempts),
            ("ValueError: No such order.", 2)
        );
        assert!(log_of(&stack, &response).await.starts_with("Traceback"));
    }
}
