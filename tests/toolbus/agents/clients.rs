//! The Python and TypeScript clients. The checks themselves are in `tests/partners/sdk_checks.*`.

use serde_json::{Value, json};
use toolbus_devstack::Service;

use super::READ_PATH;
use crate::support::{Stack, WAIT_FOR_GATE, partner_script, stdout_of};

const PYTHON: &str = "sdk_checks.py";
const TYPESCRIPT: &str = "sdk_checks.mjs";

async fn start_with_tools() -> Stack {
    let stack = Stack::start().await;
    let report = r#"call=1; echo '{"progress": 40, "message": "busy"}' >&3;"#;
    let reporting = format!("{report} {WAIT_FOR_GATE}");
    stack
        .add_shell_tool("reporting", &reporting, json!({}))
        .await;
    let shout = r#"tr a-z A-Z < "$file" > "$TOOLBUS_OUT/loud.txt"; echo "\"${file##*.}\"""#;
    let shout = format!("{READ_PATH} {shout}");
    stack.add_shell_tool("shout", &shout, json!({})).await;
    stack
        .add_logging_tool("masked", json!({"mask_results": true}))
        .await;
    stack
        .add_logging_tool("refund", json!({"requires_approval": true}))
        .await;
    stack.add_gated_tool("gated", json!({})).await;
    stack
}

async fn check(stack: &Stack, script: &str, name: &str) -> String {
    let approver = stack.new_key(json!({"role": "approver"})).await;
    let mut command = partner_script(script).await;
    command.envs(stack.client_variables(&stack.key));
    stdout_of(command.env("APPROVER_KEY", approver).arg(name)).await
}

#[tokio::test]
async fn the_python_clients_do_all_that_the_manual_shows() {
    let stack = start_with_tools().await;
    for name in [
        "values_and_errors",
        "later_files_and_approvals",
        "asyncio_in_two_loops",
        "over_the_bus",
    ] {
        check(&stack, PYTHON, name).await;
    }
    assert_eq!(
        stack
            .count_executions("tool_id = 'refund' AND attempts > 0")
            .await,
        1
    );
}

#[tokio::test]
async fn the_typescript_client_does_all_that_the_manual_shows() {
    let stack = start_with_tools().await;
    for name in ["values_and_errors", "later_files_and_approvals"] {
        check(&stack, TYPESCRIPT, name).await;
    }
    assert_eq!(
        stack
            .count_executions("tool_id = 'refund' AND attempts > 0")
            .await,
        1
    );
}

#[tokio::test]
async fn each_client_gets_its_result_once_after_its_coordinator_and_connections_are_lost() {
    let stack = start_with_tools().await;
    let fault = async {
        stack.wait_for_effects(4).await;
        stack.fault_proxy(Service::RabbitMq).cut();
        let successor = stack.kill_and_replace_coordinator().await;
        stack.fault_proxy(Service::RabbitMq).restore();
        stack.open_gate();
        successor
    };
    let (python, typescript, _successor) = tokio::join!(
        check(&stack, PYTHON, "through_a_fault"),
        check(&stack, TYPESCRIPT, "through_a_fault"),
        fault
    );
    let results =
        [python, typescript].map(|text| serde_json::from_str::<Vec<Value>>(&text).unwrap());
    let callers = ["Client", "AsyncClient", "Bus", "TypeScript"];
    assert_eq!(results.concat(), callers.map(|name| json!({"by": name})));
    assert_eq!(stack.effects().len(), 4);
    assert_eq!(stack.count_executions("tool_id = 'gated'").await, 4);
}
