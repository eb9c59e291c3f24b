//! The seeded calls of the faults drill. Each call is resent until the broker confirms it and never
//! after that, so a retry cannot hide a call that the system lost.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use serde_json::json;
use toolbus_client::{Bus, Request};

use super::script_kinds::ScriptKind;
use super::stack::Stack;
use crate::scripts;
use crate::tools::serve_api;

/// A script that appends its parameters to the effects log, and returns them. One call in a hundred
/// is slow, so that some are always running when a fault is injected.
pub(super) const EFFECT_SCRIPT: &str = r#"read -r call
echo "$call" >> "$EFFECTS"
case $call in *00}) sleep 0.5;; esac
echo "$call""#;
/// A script that counts to three, with a checkpoint at each number. It logs a number only after the
/// checkpoint is saved, so a number that is logged twice means a lost checkpoint.
const CHECKPOINT_SCRIPT: &str = r#"read -r call
at=$(sed -n 's/.*"checkpoint":\([0-9]\).*/\1/p' "$TOOLBUS_CONTEXT")
at=${at:-0}
while [ $at -lt 3 ]; do
    echo "{\"checkpoint\":$((at + 1))}" >&3; read -r answer <&3 || exit 1
    case $answer in
        *'"ok":true'*) at=$((at + 1)); echo "{\"saved\":$at,\"call\":$call}" >> "$EFFECTS";;
    esac
    sleep 0.05
done
echo "$call" >> "$EFFECTS"; echo "$call""#;
/// The same as [`EFFECT_SCRIPT`], as a function whose calls run side by side in one process.
const EFFECT_FUNCTION: &str = r#"import asyncio, json, os
log = open(os.environ["EFFECTS"], "ab", buffering=0)
async def run(parameters):
    call = json.dumps(parameters)
    log.write(call.encode() + b"\n")
    await asyncio.sleep(0.5 if call.endswith("00}") else 0)
    return parameters
"#;
const SLOW_API_DELAY: Duration = Duration::from_millis(500);
const TENANTS: [&str; 3] = ["red", "green", "blue"];
const LOCK_COUNT: u32 = 16;
/// One script is sent after every this many calls.
const CALLS_PER_SCRIPT: u32 = 25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CallKind {
    /// The built-in `echo`, which has no side effect to log.
    Echo,
    Repeatable,
    Unrepeatable,
    /// An unrepeatable tool that takes one of a few locks.
    Locked,
    /// An unrepeatable step between two others.
    Workflow,
    /// A repeatable tool that resumes from its last checkpoint.
    Checkpointing,
    /// An unrepeatable POST to an API.
    Api,
    /// An unrepeatable resident function.
    Resident,
    /// A call of `run_script`.
    Script(ScriptKind),
}

pub(super) struct Workload {
    pub kinds: Vec<CallKind>,
    callers: Vec<Bus>,
}

impl Workload {
    pub(super) async fn prepare(
        stack: &Stack,
        calls: u32,
        random: &mut fastrand::Rng,
    ) -> anyhow::Result<Arc<Self>> {
        let command = ["sh", "-c", EFFECT_SCRIPT];
        stack
            .add_tool("repeatable", &command, json!({"idempotent": true}))
            .await?;
        stack.add_tool("unrepeatable", &command, json!({})).await?;
        stack
            .add_tool(
                "locked",
                &command,
                json!({"lock": "account-${parameters.account}"}),
            )
            .await?;
        stack
            .add_tool(
                "checkpointing",
                &["sh", "-c", CHECKPOINT_SCRIPT],
                json!({"idempotent": true}),
            )
            .await?;
        let post = json!({"kind": "http", "url": start_api(stack)?, "body": "${parameters}"});
        stack.register("api", json!({"run": post})).await?;
        let function = json!({
            "kind": "python",
            "handler": "main.py:run",
            "resident": true,
            "files": {"main.py": EFFECT_FUNCTION},
        });
        stack
            .add_sandboxed_tool("resident", json!({"run": function}))
            .await?;
        let mut callers = Vec::new();
        for tenant_id in TENANTS {
            callers.push(stack.create_script_caller(tenant_id).await?);
        }
        let mut kinds = Vec::new();
        for count in 1..=calls {
            kinds.push(draw_call(random));
            if count % CALLS_PER_SCRIPT == 0 {
                kinds.push(CallKind::Script(draw_script(random)));
            }
        }
        Ok(Arc::new(Self { kinds, callers }))
    }

    /// Sends call `number`, using that number as its invocation id.
    pub(super) async fn send(&self, number: usize) {
        let tool_id = format!("{:?}", self.kinds[number]).to_lowercase();
        let request = match self.kinds[number] {
            CallKind::Script(kind) => scripts::request(&kind.code(number)),
            CallKind::Workflow => Request::new(
                tool_id,
                json!({
                    "steps": {
                        "before": {"tool_id": "echo", "parameters": parameters(number)},
                        "act": {"tool_id": "unrepeatable", "parameters": "${steps.before.result}"},
                        "after": {"tool_id": "echo", "parameters": "${steps.act.result}"},
                    },
                    "result": "${steps.after.result}",
                }),
            ),
            _ => Request::new(tool_id, parameters(number)),
        };
        let request = request.with_id(number.to_string());
        while self.callers[number % TENANTS.len()]
            .submit(request.clone())
            .await
            .is_err()
        {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

fn draw_call(random: &mut fastrand::Rng) -> CallKind {
    match random.u8(..100) {
        0..10 => CallKind::Echo,
        10..30 => CallKind::Api,
        30..50 => CallKind::Resident,
        50..57 => CallKind::Workflow,
        57..60 => CallKind::Checkpointing,
        60..77 => CallKind::Repeatable,
        77..97 => CallKind::Unrepeatable,
        _ => CallKind::Locked,
    }
}

fn draw_script(random: &mut fastrand::Rng) -> ScriptKind {
    match random.u8(..100) {
        0..55 => ScriptKind::Straight,
        55..85 => ScriptKind::Sleeping,
        _ => ScriptKind::Diverging,
    }
}

/// Starts an API that does what [`EFFECT_SCRIPT`] does, and returns its URL.
fn start_api(stack: &Stack) -> anyhow::Result<String> {
    let log = File::options()
        .append(true)
        .create(true)
        .open(stack.effects_log())?;
    // The sandboxed tools append to it too, perhaps as another user.
    log.set_permissions(Permissions::from_mode(0o666))?;
    let act = async |State(log): State<Arc<File>>, call: String| {
        let logged = (&*log).write_all(format!("{call}\n").as_bytes());
        if call.ends_with("00}") {
            tokio::time::sleep(SLOW_API_DELAY).await;
        }
        let answer = ([(CONTENT_TYPE, "application/json")], call);
        logged
            .map(|()| answer)
            .map_err(|_| StatusCode::INSUFFICIENT_STORAGE)
    };
    let routes = axum::Router::new().fallback(act).with_state(log.into());
    Ok(format!("http://{}/", serve_api(routes)?))
}

pub(super) fn parameters(number: usize) -> serde_json::Value {
    json!({"account": number as u32 % LOCK_COUNT, "n": number})
}
