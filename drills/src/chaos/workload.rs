//! The seeded calls of the faults drill. Each call is resent until the broker confirms it and never
//! after that, so a retry cannot hide a call that the system lost.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use toolbus_client::{Bus, Request};

use super::stack::Stack;

/// A script that appends its parameters to the effects log, and returns them. One call in a hundred
/// is slow, so that some are always running when a fault is injected.
const EFFECT_SCRIPT: &str = r#"read -r call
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
const TENANTS: [&str; 3] = ["red", "green", "blue"];
const LOCK_COUNT: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CallKind {
    /// The built-in `echo`, whose calls travel in batches. It has no side effect to log.
    Echo,
    Repeatable,
    Unrepeatable,
    /// An unrepeatable tool that takes one of a few locks.
    Locked,
    /// An unrepeatable step between two others.
    Workflow,
    /// A repeatable tool that resumes from its last checkpoint.
    Checkpointing,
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
        let mut callers = Vec::new();
        for tenant_id in TENANTS {
            callers.push(stack.bus(&stack.create_tenant(tenant_id).await?)?);
        }
        let draw = |_| match random.u8(..100) {
            0..40 => CallKind::Echo,
            40..47 => CallKind::Workflow,
            47..50 => CallKind::Checkpointing,
            50..72 => CallKind::Repeatable,
            72..97 => CallKind::Unrepeatable,
            _ => CallKind::Locked,
        };
        Ok(Arc::new(Self {
            kinds: (0..calls).map(draw).collect(),
            callers,
        }))
    }

    /// Sends call `number`, using that number as its invocation id.
    pub(super) async fn send(&self, number: usize) {
        let tool_id = format!("{:?}", self.kinds[number]).to_lowercase();
        let given = match self.kinds[number] {
            CallKind::Workflow => json!({
                "steps": {
                    "before": {"tool_id": "echo", "parameters": parameters(number)},
                    "act": {"tool_id": "unrepeatable", "parameters": "${steps.before.result}"},
                    "after": {"tool_id": "echo", "parameters": "${steps.act.result}"},
                },
                "result": "${steps.after.result}",
            }),
            _ => parameters(number),
        };
        let request = Request::new(tool_id, given).with_id(number.to_string());
        while self.callers[number % TENANTS.len()]
            .submit(request.clone())
            .await
            .is_err()
        {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

pub(super) fn parameters(number: usize) -> serde_json::Value {
    json!({"account": number as u32 % LOCK_COUNT, "n": number})
}
