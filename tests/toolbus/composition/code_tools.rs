//! The built-in tools `run_script` and `python_session`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::future::join_all;
use serde_json::{Value, json};
use toolbus_client::Code;

use super::{approve_next, error_of, may_have_acted, run, run_as, start};
use crate::agents::stock_clients::{CLIENTS, StockClient};
use crate::support::{SHORT_LEASE_SECONDS, Stack, code, merge, result};

/// Switches the code tools on with no package but Python, which is quicker to install.
async fn switch_on_plain_python(stack: &Stack) {
    let flags = ["tenant", "--on", "code", "--code-packages", "python=3.12"];
    stack.command_json(&flags).await;
}

#[tokio::test]
async fn the_code_tools_exist_only_where_the_feature_is_on() {
    let stack = Stack::start().await;
    let listings = async || {
        let plain = stack.admin_request("GET", "/v1/tools", json!({})).await;
        let for_models = stack
            .admin_request("GET", "/v1/tools?format=openai", json!({}))
            .await;
        let found = stack
            .call("search_tools", json!({"query": "run_script"}))
            .await;
        [plain, for_models, result(&found)].map(|list| list.to_string().contains("run_script"))
    };
    assert_eq!(listings().await, [false; 3]);
    for tool_id in ["run_script", "python_session"] {
        let refused = stack.send(run(tool_id, "1")).await;
        assert_eq!(code(&refused), Code::TOOL_NOT_FOUND);
        assert!(error_of(&refused).message.contains("--on code"));
    }
    stack.command_json(&["tenant", "--on", "code"]).await;
    assert_eq!(listings().await, [true; 3]);
}

#[tokio::test]
async fn a_script_finds_describes_and_calls_tools_and_an_error_gives_its_own_line() {
    let stack = start(|builder| builder).await;
    switch_on_plain_python(&stack).await;
    let more = json!({
        "description": "Looks up an order.",
        "parameters_schema": {"properties": {"id": {"type": "integer"}}, "required": ["id"]},
        "result_schema": {"type": "object", "properties": {"total": {"type": "number"}}},
    });
    stack.add_logging_tool("order", more).await;
    let key = stack
        .new_key(json!({"tools": ["run_script", "order", "refund"]}))
        .await;

    let script = "print(tools.describe('order'))\n\
        found = [tool['tool_id'] for tool in tools.search('write order') if tool['tool_id'] in 'write order']\n\
        orders = tools.gather([('order', {'id': n}) for n in range(2)])\n\
        result = [found, orders, tools.refund(id=1)]";
    let (response, ()) = tokio::join!(
        run_as(&stack, &key, "run_script", script),
        approve_next(&stack)
    );
    let answer = result(&response);
    assert_eq!(
        answer["result"],
        json!([["order"], [{"id": 0}, {"id": 1}], {"id": 1}])
    );
    let output = answer["output"].as_str().unwrap();
    assert!(
        output.contains("id: int") && output.contains("total"),
        "{output}"
    );
    assert_eq!(stack.effects().len(), 3);

    let failed = run_as(
        &stack,
        &key,
        "run_script",
        "print('so far')\nx = {}\nx['price']",
    )
    .await;
    let message = &error_of(&failed).message;
    assert!(
        message.contains("KeyError: 'price'\n  line 3: x['price']"),
        "{message}"
    );
    assert!(message.contains("so far") && !may_have_acted(&failed));
    let hidden = run_as(&stack, &key, "run_script", "tools.describe('write')").await;
    assert!(error_of(&hidden).message.contains("E3001"));
    let without = stack.send(run("run_script", "import pandas")).await;
    assert!(error_of(&without).message.contains("ModuleNotFoundError"));
    let unknown = json!({"code_packages": ["no-such-package-anywhere"]});
    let (_, refusal) = stack
        .http_request(&stack.key, "PUT", "/v1/tenant", unknown)
        .await;
    assert_eq!(refusal["error"]["code"], "E3008");
    stack.command_json(&["tenant", "--code-packages"]).await;
    let shown = stack
        .admin_request("GET", "/v1/tools/run_script", json!({}))
        .await;
    assert_eq!(shown["shared"], true);
}

#[tokio::test]
async fn through_the_official_client_a_session_loads_a_sheet_and_charts_it_for_its_owner_alone() {
    let stack = Stack::start().await;
    let other_tenant = stack
        .new_key(json!({"tenant_id": "other", "role": "admin"}))
        .await;
    for admin in [&stack.key, &other_tenant] {
        let change = json!({"features": {"code": true}});
        assert_eq!(
            stack
                .http_request(admin, "PUT", "/v1/tenant", change)
                .await
                .0,
            200
        );
    }
    // The first call installs the packages, for which an MCP client would not wait.
    let installed = stack
        .send(run(
            "run_script",
            "import numpy, openpyxl, pandas\nresult = 1",
        ))
        .await;
    assert_eq!(result(&installed)["result"], 1);
    let key = stack.new_key(json!({"agent_did": "a"})).await;
    let csv = b"month,sales\nMay,3\nJune,4\n".into();
    let sheet = stack
        .http_as(&key)
        .upload(None, "text/csv", csv)
        .await
        .unwrap();

    let mut client = StockClient::start(&stack, &key, CLIENTS[1]).await;
    let load = "import pandas as pd\nsheet = pd.read_csv(files[0])\nint(sheet.sales.sum())";
    let files = [format!("toolbus://artifacts/{}", sheet.id)];
    let loaded = client
        .call("python_session", json!({"code": load, "files": files}))
        .await;
    assert_eq!(loaded["structuredContent"]["result"], 7, "{loaded}");
    let plot = json!({"code": "sheet.plot.bar(x='month');"});
    let chart = client.call("python_session", plot).await;
    let mut blocks = chart["content"].as_array().unwrap().iter();
    let image = blocks
        .find(|block| block["type"] == "image")
        .expect("there is no image");
    let png = BASE64_STANDARD
        .decode(image["data"].as_str().unwrap())
        .unwrap();
    assert!(png.starts_with(b"\x89PNG") && png.len() > 2000);

    let look = "import os\n['sheet' in globals(), os.path.exists('input_1.csv')]";
    let sees = async |key: &str, context: Value| {
        let more = merge(json!({"parameters": {"code": look}}), context);
        result(&stack.call_as(key, "python_session", more).await)["result"].take()
    };
    assert_eq!(sees(&key, json!({})).await, json!([true, true]));
    let named = json!({"agent_did": "a"});
    for (key, context) in [
        (&key, json!({"session_id": "another"})),
        (&stack.key, named.clone()),
        (&other_tenant, named),
    ] {
        assert_eq!(sees(key, context).await, json!([false, false]));
    }
}

#[tokio::test]
async fn a_session_stays_on_its_worker_runs_one_call_at_a_time_and_says_when_it_is_lost() {
    let stack = start(|builder| {
        builder
            .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
            .workers(2)
    })
    .await;
    switch_on_plain_python(&stack).await;
    let evaluate = async |code: &str| stack.send(run("python_session", code)).await;
    let count = "n = globals().get('n', 0) + 1\ntools.echo(n=n)['n']";
    let counted = join_all((0..6).map(|_| evaluate(count))).await;
    let mut counts: Vec<_> = counted
        .iter()
        .map(|each| result(each)["result"].as_u64())
        .collect();
    counts.sort();
    assert_eq!(counts, [1, 2, 3, 4, 5, 6].map(Some));
    let nested = evaluate("tools.run_script(code='tools.python_session(code=\"1\")')").await;
    assert!(error_of(&nested).message.contains("would wait for itself"));
    assert_eq!(code(&evaluate("n = 7\n1 / 0").await), Code::TOOL_FAILED);
    assert_eq!(result(&evaluate("n").await)["result"], 7);

    assert_eq!(
        code(&evaluate("import os\nos._exit(1)").await),
        Code::TOOL_FAILED
    );
    assert_eq!(code(&evaluate("tools.write()").await), Code::SESSION_LOST);
    assert_eq!(result(&evaluate(count).await)["result"], 1);

    for worker in &stack.workers {
        worker.kill().await;
    }
    let _successor = stack.add_node("worker", &[]).await;
    assert_eq!(code(&evaluate("tools.write()").await), Code::SESSION_LOST);
    assert_eq!(result(&evaluate(count).await)["result"], 1);
    assert_eq!(stack.effects(), [""; 0]);
}
