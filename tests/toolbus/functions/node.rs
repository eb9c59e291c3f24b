//! Tools in TypeScript and JavaScript.

use futures::future::join_all;
use serde_json::{Value, json};
use toolbus_client::{Code, Request};

use super::{add, artifact_content, call_with_text, log_of, message_of, refusal_of, write_files};
use crate::support::{Stack, code, result};

const UNITS: &str = "export enum Unit { Hours = 'hours', Days = 'days' }
export interface Span { length: number; unit: Unit }
export class Clock { constructor(private readonly hoursADay: number) {}
  hours({ length, unit }: Span): number { return unit === Unit.Days ? length * this.hoursADay : length; } }";
const HOURS: &str = "import { tool } from 'toolbus';
import { z } from 'zod';
import { Clock, Span, Unit } from './units';
export const hours = tool({
  description: 'Counts hours.',
  parameters: z.object({ length: z.number().positive(), unit: z.enum(Unit).default(Unit.Hours) })
    .refine((span) => span.length < 100, { path: ['length'], error: 'is too long' }),
  run: (span: Span, context) => { console.log('counting', span.unit); return [new Clock(24).hours(span), context.tool_id]; },
});";
/// Runs the code that each call gives it.
const EVALUATE: &str = "import * as toolbus from 'toolbus';
import * as fs from 'node:fs';
const state = {};
export async function run({ code, value }, context) { return eval(`(async () => { ${code} })()`); }";

async fn register_evaluator(stack: &Stack, is_resident: bool) {
    let run = json!({"kind": "node", "handler": "main.mjs:run", "resident": is_resident, "files": {"main.mjs": EVALUATE}});
    stack
        .register(json!({"tool_id": "t", "description": "For a test.", "run": run}))
        .await;
}

#[tokio::test]
async fn a_typescript_folder_works_as_it_is() {
    let stack = Stack::start().await;
    for module_type in ["module", "commonjs"] {
        let dependencies = json!({"zod": "^4.2.0", "toolbus": "file:../sdk"});
        let package = json!({"type": module_type, "dependencies": dependencies, "devDependencies": {"absent": "file:x"}});
        let files = [
            ("package.json", &*package.to_string()),
            ("src/units.ts", UNITS),
            ("src/hours.ts", HOURS),
            (
                "src/index.ts",
                "import { tool } from 'toolbus';\nexport * from './hours.js';",
            ),
            (
                "src/hours.test.ts",
                "import { tool } from 'toolbus';\nimport 'vitest';",
            ),
            ("node_modules/zod/index.js", "throw new Error('stale')"),
        ];
        assert_eq!(
            add(&stack, write_files(&stack, "p", &files)).await,
            ["hours"]
        );
        let response = stack
            .call("hours", json!({"length": 3, "unit": "days"}))
            .await;
        assert_eq!(result(&response), json!([72, "hours"]));
        assert_eq!(log_of(&stack, &response).await, "counting days\n");
    }
    assert_eq!(
        result(&stack.call("hours", json!({"length": 1})).await)[0],
        1
    );
    for (parameters, expected) in [
        (json!({"length": 1, "unit": "weeks"}), "parameters/unit: "),
        (json!({"length": 1, "units": "days"}), "'units'"),
        (json!({"length": 100}), "parameters/length: is too long"),
    ] {
        let response = stack.call("hours", parameters).await;
        assert!(
            message_of(&response, Code::SCHEMA_VIOLATION).contains(expected),
            "{response:?}"
        );
    }
    let mut manifest = stack.http.manifest("hours", None).await.unwrap();
    assert!(
        manifest
            .run
            .files_mut()
            .unwrap()
            .keys()
            .all(|name| !name.contains("node_modules"))
    );

    let loose = "import { tool } from 'toolbus';
import { z } from 'zod';
export default tool({ description: 'A.', result: z.object({ at: z.date(), code: z.string() }),
  parameters: z.object({ code: z.string().trim().regex(/^ab$/i) }), run: ({ code }) => ({ at: new Date(0), code }) });";
    add(&stack, write_files(&stack, "p", &[("src/more.ts", loose)])).await;
    let response = stack.call("more", json!({"code": " AB "})).await;
    assert_eq!(
        result(&response),
        json!({"at": "1970-01-01T00:00:00.000Z", "code": "AB"})
    );

    let header = "import { tool } from 'toolbus';\nimport { z } from 'zod';\n";
    for (source, expected) in [
        ("const a: = 1;", "p/src/more.ts:3: "),
        (
            "export const all = [tool({ description: 'A.', run: () => 1 })];",
            "p/src/more.ts:3: this tool cannot be reached",
        ),
        ("import 'left-pad';", "list it under `dependencies`"),
        (
            "\nexport const hours = tool({ description: 'Again.', run: () => 1 });",
            "p/src/more.ts:4: p/src/hours.ts:4 declares a tool called hours too",
        ),
        (
            "export const when = tool({ description: 'A.', parameters: z.object({ at: z.date() }), run: () => 1 });",
            "p/src/more.ts:3: `parameters` cannot be described",
        ),
    ] {
        write_files(
            &stack,
            "p",
            &[("src/more.ts", &format!("{header}{source}"))],
        );
        let printed = refusal_of(&stack, "p").await;
        assert!(printed.contains(expected), "{expected} in {printed}");
    }
    write_files(
        &stack,
        "p",
        &[(
            "package.json",
            "{\n\"dependencies\": {\n\"zod\": \"^404\"}}",
        )],
    );
    assert!(refusal_of(&stack, "p").await.contains("p/package.json:3: "));
}

#[tokio::test]
async fn other_standard_schemas_describe_and_convert_too() {
    let stack = Stack::start().await;
    let source = "import { tool } from 'toolbus';
import { z } from 'zod';
import * as v from 'valibot';
import { type } from 'arktype';
const run = ({ count }) => count * 2;
export const with_zod = tool({ description: 'A.', parameters: z.object({ count: z.number().gt(0).max(5) }), run });
export const with_valibot = tool({ description: 'A.', parameters: v.object({ count: v.pipe(v.number(), v.maxValue(5)) }), run });
export const with_arktype = tool({ description: 'A.', parameters: type({ count: 'number <= 5' }), run });";
    let dependencies = json!({"zod": "^3.25.0", "valibot": "^1", "arktype": "^3"});
    let package = json!({"type": "module", "dependencies": dependencies}).to_string();
    let names = add(
        &stack,
        write_files(
            &stack,
            "p",
            &[("package.json", &package), ("tools.js", source)],
        ),
    )
    .await;
    assert_eq!(names.len(), 3);
    for name in &names {
        let schema = stack
            .http
            .manifest(name, None)
            .await
            .unwrap()
            .parameters_schema;
        assert_eq!(schema["properties"]["count"]["maximum"], 5, "{name}");
        assert_eq!(result(&stack.call(name, json!({"count": 2})).await), 4);
    }
}

#[tokio::test]
async fn values_errors_files_and_the_context_are_the_same_in_a_resident_function() {
    let stack = Stack::start().await;
    for is_resident in [false, true] {
        register_evaluator(&stack, is_resident).await;
        let evaluate = async |code: &str| stack.call("t", json!({"code": code})).await;
        let values = "return [new Map([[1, new Set('a')]]), (function* () { yield 1 })(), new Date(0), \
            { gone: undefined }, Promise.resolve(2), 10n ** 20n]";
        assert_eq!(
            evaluate(values).await.result.unwrap().as_str(),
            r#"[{"1":["a"]},[1],"1970-01-01T00:00:00.000Z",{},2,100000000000000000000]"#
        );
        assert_eq!(
            result(&evaluate("setInterval(() => {}, 1000)").await),
            Value::Null
        );
        for (code, expected) in [
            (
                "return [0 / 0]",
                "the result holds NaN, which has no JSON form",
            ),
            (
                "return { a: new Error('lost') }",
                "the result holds a value of the type Error, which has no JSON form",
            ),
            (
                "throw new toolbus.ToolError('No such order.')",
                "No such order.",
            ),
            (
                "await context.progress(101)",
                "ContextError: E3405: expected a `progress`",
            ),
        ] {
            assert!(
                message_of(&evaluate(code).await, Code::TOOL_FAILED).starts_with(expected),
                "{code}"
            );
        }
        let money = "class Money { unit = 'EUR'; #cents = 5; get cents() { return this.#cents } }";
        let response = evaluate(&format!(
            "{money}; return new (class Price extends Money {{}})"
        ))
        .await;
        assert!(message_of(&response, Code::TOOL_FAILED).contains("a Price that has getters"));
        let response = evaluate("return new (class { unit = 'EUR'; add() {} })").await;
        assert_eq!(result(&response), json!({"unit": "EUR"}));
        let response = evaluate("null.length").await;
        assert!(!message_of(&response, Code::TOOL_FAILED).contains("main.mjs"));
        assert!(log_of(&stack, &response).await.contains("main.mjs:4"));

        for (number, is_exact) in [
            ("0.1", true),
            ("1e21", true),
            ("9007199254740993", false),
            ("1.000000000000000001", false),
            ("1e400", false),
        ] {
            let parameters = format!(r#"{{"code": "return value", "value": {number}}}"#);
            let response = call_with_text(&stack, "t", &parameters).await;
            match is_exact {
                true => assert_eq!(result(&response).as_f64(), number.parse().ok()),
                false => assert!(message_of(&response, Code::SCHEMA_VIOLATION).contains("/value")),
            }
        }
        let request = r#"{"tool_id": "t", "parameters": {"code": "return context.tool_context"},
            "tool_context": {"id": 9007199254740993}}"#;
        let response = stack.send(Request::read(request.as_bytes()).unwrap()).await;
        assert_eq!(
            response.result.unwrap().as_str(),
            r#"{"id":9007199254740993}"#
        );
        let long = "é😀".repeat(200_000);
        assert_eq!(
            result(
                &stack
                    .call("t", json!({"code": "return value", "value": long}))
                    .await
            ),
            long
        );

        let response = evaluate(
            "await Promise.all([context.save({ step: 1 }), context.source({ title: 'A' })]);
            fs.writeFileSync(process.env.TOOLBUS_OUT + '/note.txt', 'beside');
            return new Blob(['png'], { type: 'image/png' })",
        )
        .await;
        let types = Vec::from_iter(
            response
                .artifacts
                .iter()
                .map(|each| each.media_type.as_str()),
        );
        assert_eq!(
            (types, response.sources.len()),
            (vec!["text/plain", "image/png"], 1)
        );
        assert_eq!(artifact_content(&stack, &result(&response)).await, b"png");
    }
}

#[tokio::test]
async fn calls_of_a_resident_function_share_its_memory_and_keep_their_own_logs_and_files() {
    let stack = Stack::start().await;
    register_evaluator(&stack, true).await;
    // No call ends until all four are running in the one process.
    let together = "state.gate ??= Promise.withResolvers();
        if ((state.count = (state.count ?? 0) + 1) === 4) state.gate.resolve();
        await state.gate.promise;
        console.log(value);
        return new File([value], 'own.txt')";
    let names = ["a", "b", "c", "d"];
    let calls = names.map(|name| stack.call("t", json!({"code": together, "value": name})));
    for (name, response) in names.iter().zip(join_all(calls).await) {
        assert_eq!(log_of(&stack, &response).await, format!("{name}\n"));
        let previews = Vec::from_iter(
            response
                .artifacts
                .iter()
                .map(|each| each.preview.as_deref()),
        );
        assert_eq!(previews, [Some(*name)]);
    }
    let stuck = Request {
        resource_limits: serde_json::from_value(json!({"timeout_seconds": 0.5})).unwrap(),
        ..Request::new("t", json!({"code": "while (true);"}))
    };
    assert_eq!(code(&stack.send(stuck).await), Code::TIMEOUT);
    assert_eq!(
        result(&stack.call("t", json!({"code": "return state"})).await),
        json!({})
    );
}
