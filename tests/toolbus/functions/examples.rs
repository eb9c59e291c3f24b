//! The example projects, and the two packages as an author installs them.

use std::fs;

use serde_json::json;
use toolbus_client::Code;

use super::{CHECKOUT, add, artifact_content, log_of, message_of, start_of, write_files};
use crate::support::{
    MockUpstream, Stack, json_ok, node_command, python_with_wheels, result, stdout_of,
};

#[tokio::test]
async fn the_shop_draws_an_uploaded_sheet_and_refunds_with_a_credential() {
    let payments = MockUpstream::start(|_| json_ok(json!({"id": "r-1"}))).await;
    let stack = payments.stack_builder().start().await;
    let original = format!("{CHECKOUT}/examples/shop");
    let mut copy = tokio::process::Command::new("cp");
    stdout_of(copy.args(["-R", &original]).arg(stack.dir.path())).await;
    let orders = fs::read_to_string(format!("{original}/shop/orders.py")).unwrap();
    let orders = orders.replace(
        "https://payments.example",
        &format!("http://{}", payments.host),
    );
    write_files(&stack, "shop", &[("shop/orders.py", &orders)]);
    assert_eq!(add(&stack, "shop").await.len(), 6);
    stack.command_json(&["tool", "test", "shop"]).await;

    let order = json!({"lines": [{"sku": "POT-1", "quantity": 3}], "speed": "express"});
    let quoted = json!({"goods": "59.97", "shipping": "13.00", "total": "72.97"});
    assert_eq!(result(&stack.call("quote", order).await), quoted);
    let sheet = stack
        .command_json(&["artifact", "put", "shop/sales.csv"])
        .await;
    let chart = stack.call("sales_chart", json!({"sheet": sheet})).await;
    assert!(
        artifact_content(&stack, &result(&chart))
            .await
            .starts_with(b"\x89PNG")
    );
    assert_eq!(
        (chart.artifacts[0].media_type.as_str(), start_of(&chart)),
        ("image/png", "warm")
    );
    let totals = stack.call("sales_totals", json!({"sheet": sheet})).await;
    assert_eq!(result(&totals)["Green tea"], 15);

    let credential =
        json!({"kind": "bearer", "value": "the shop's token", "hosts": [payments.host]});
    stack
        .admin_request("PUT", "/v1/credentials/payments", credential)
        .await;
    let refund = stack
        .call("refund", json!({"order": "A-1", "amount": "4.50"}))
        .await;
    assert_eq!(result(&refund), json!({"refund_id": "r-1"}));
    let seen = payments.take_only_request();
    assert_eq!(seen.header("authorization"), "Bearer the shop's token");
    assert_eq!(seen.json(), json!({"order": "A-1", "amount": "4.50"}));
}

#[tokio::test]
async fn the_timesheets_price_work_and_write_an_invoice() {
    let stack = Stack::start().await;
    let folder = format!("{CHECKOUT}/examples/timesheets");
    assert_eq!(add(&stack, &folder).await, ["price_work", "write_invoice"]);
    stack.command_json(&["tool", "test", &folder]).await;
    let priced = stack
        .call(
            "price_work",
            json!({"entries": [{"role": "designer", "minutes": 20}]}),
        )
        .await;
    assert_eq!(
        (result(&priced), start_of(&priced)),
        (json!({"cents": 3000}), "resident")
    );
    assert_eq!(log_of(&stack, &priced).await, "pricing 1 entries\n");

    let invoice = async |file: &str| {
        let upload = stack
            .command_json(&["artifact", "put", &format!("{folder}/{file}")])
            .await;
        stack
            .call("write_invoice", json!({"timesheet": upload}))
            .await
    };
    assert_eq!(
        artifact_content(&stack, &result(&invoice("timesheet.json").await)).await,
        b"role,minutes,cents\ndesigner,120,18000\nengineer,45,8250\n"
    );
    let refused = invoice("package.json").await;
    assert!(message_of(&refused, Code::TOOL_FAILED).starts_with("The timesheet must be"));
}

#[tokio::test]
async fn pytest_calls_the_shops_functions_with_the_installed_package() {
    let target = tempfile::tempdir().unwrap();
    let wheels = [
        "httpx",
        "matplotlib",
        "pandas",
        "pydantic",
        "pytest",
        "flit-core<4",
    ];
    let mut build = python_with_wheels(&wheels).await;
    let script = "import sys, flit_core.buildapi as backend; backend.build_wheel(sys.argv[1])";
    let program = build.as_std().get_program().to_owned();
    build
        .current_dir(format!("{CHECKOUT}/sdk/python"))
        .args(["-c", script]);
    stdout_of(build.arg(target.path())).await;
    let wheel = fs::read_dir(&target)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();

    let mut pytest = tokio::process::Command::new(program);
    pytest
        .args(["-B", "-m", "pytest", "-p", "no:cacheprovider"])
        .env("PYTHONPATH", wheel);
    stdout_of(pytest.current_dir(format!("{CHECKOUT}/examples/shop"))).await;
}

#[tokio::test]
async fn a_node_test_calls_a_tool_with_the_installed_package() {
    let folder = tempfile::tempdir().unwrap();
    let mut npm = node_command("npm").await;
    npm.args(["install", "--no-audit", "--install-links", "--prefix"])
        .arg(folder.path());
    stdout_of(npm.arg(format!("{CHECKOUT}/sdk/typescript"))).await;
    let test = "import assert from 'node:assert';
import { tool } from 'toolbus';
import { fakeContext } from 'toolbus/testing';
const summarise = tool({ description: 'A.', run: async ({ ref }, context) => {
  const [document] = await context.read({ refs: [ref] });
  await context.progress(50, 'half');
  await context.save({ ref });
  return `${context.user_id}: ${document.text}`;
} });
const context = fakeContext({ user_id: 'u1', library: { a: 'text' } });
assert.equal(await summarise({ ref: 'a' }, context), 'u1: text');
assert.deepEqual([context.progress_reports, context.checkpoints], [[[50, 'half']], [{ ref: 'a' }]]);
await assert.rejects(summarise({ ref: 'b' }, context), { code: 'E3501' });";
    let mut node = node_command("node").await;
    node.args(["--input-type=module", "--eval", test])
        .current_dir(folder.path());
    stdout_of(&mut node).await;
}
