//! Real agents of four frameworks, each with its framework's offline model.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;

use serde_json::{Value, json};
use tempfile::TempDir;
use toolbus_client::Status;

use super::{PNG, add_chart_tool};
use crate::support::{MockUpstream, Stack, json_ok, merge, partner_script, stdout_of};

const PYDANTIC_AI: &str = "agent_pydantic_ai.py";
const LANGCHAIN: &str = "agent_langchain.py";
const OPENAI_AGENTS: &str = "agent_openai_agents.py";
const AI_SDK: &str = "agent_ai.mjs";

/// What an agent reports for a pause that has nothing for an approver.
const NO_APPROVAL_ID: &str = "";

struct Shop {
    stack: Stack,
    payments: MockUpstream,
    key: String,
}

/// One conversation, which each run continues in a new process. See `agent_script.py`.
struct Conversation<'a> {
    shop: &'a Shop,
    script: &'static str,
    job: Value,
    state: TempDir,
    /// What the model was last told of each step.
    heard: BTreeMap<u64, Value>,
}

#[derive(Debug, PartialEq)]
enum Ending {
    Paused(String),
    Killed,
    Done,
    Failed(String),
}

impl Shop {
    async fn start() -> Self {
        let mut count = 0;
        let payments = MockUpstream::start(move |_| {
            count += 1;
            json_ok(json!({"payment": count}))
        })
        .await;
        let stack = payments.stack_builder().start().await;
        add_chart_tool(&stack).await;
        for (name, requires_approval) in [("refund", true), ("credit", false)] {
            let run = json!({"method": "POST", "body": "${parameters}"});
            let more = json!({"requires_approval": requires_approval});
            let url = format!("{}/{name}", payments.url);
            stack.add_http_tool(name, &url, run, more).await;
        }
        let key = stack.new_key(json!({})).await;
        Self {
            stack,
            payments,
            key,
        }
    }

    fn conversation(&self, script: &'static str, job: Value) -> Conversation<'_> {
        Conversation {
            shop: self,
            script,
            job: merge(json!({"prompt": "Settle this."}), job),
            state: tempfile::tempdir().unwrap(),
            heard: BTreeMap::new(),
        }
    }

    /// Runs one check of a script that plays the approver too.
    async fn run_check(&self, script: &str, check: &str) {
        let approver = self.stack.new_key(json!({"role": "approver"})).await;
        let mut program = partner_script(script).await;
        program.envs(self.stack.client_variables(&self.key));
        stdout_of(program.env("APPROVER_KEY", &approver).arg(check)).await;
    }

    /// The paths of the requests since this was last called.
    fn take_payments(&self) -> Vec<String> {
        let requests = self.payments.take_requests();
        requests.iter().map(|seen| seen.uri.to_string()).collect()
    }
}

impl Conversation<'_> {
    async fn run(&mut self) -> Ending {
        self.run_with(json!({})).await
    }

    async fn run_with(&mut self, more: Value) -> Ending {
        let job = merge(
            self.job.clone(),
            merge(more, json!({"state": self.state.path()})),
        );
        let mut agent = partner_script(self.script).await;
        agent.envs(self.shop.stack.client_variables(&self.shop.key));
        let output = agent.arg(job.to_string()).output().await.unwrap();
        let mut ending = match output.status.signal() {
            Some(libc::SIGKILL) => Ending::Killed,
            _ => Ending::Failed(String::from_utf8_lossy(&output.stderr).into_owned()),
        };
        for line in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
            let line = line.unwrap();
            match (line["step"].as_u64(), line["paused"].as_str()) {
                (Some(step), _) => drop(self.heard.insert(step, line)),
                (_, Some(id)) => ending = Ending::Paused(id.to_owned()),
                _ => ending = Ending::Done,
            }
        }
        ending
    }

    async fn run_until_paused(&mut self) -> String {
        match self.run().await {
            Ending::Paused(id) => id,
            other => panic!("{other:?}"),
        }
    }

    async fn assert_too_late_to_deny(&mut self) {
        let heard = self.heard.clone();
        let ending = self.run_with(json!({"deny": true})).await;
        let says_why = matches!(&ending, Ending::Failed(why) if why.contains("E3151: the call"));
        assert!(says_why, "{}: {ending:?}", self.script);
        assert_eq!(self.heard, heard);
    }

    #[track_caller]
    fn assert_heard(&self, step: u64, text: &str) {
        let heard = &self.heard[&step];
        assert!(heard["text"].as_str().unwrap().contains(text), "{heard}");
        assert_eq!(heard["is_error"], text.starts_with("E3"), "{heard}");
    }
}

fn through_call_tool(tool_id: &str, parameters: Value) -> String {
    json!({"tool_id": tool_id, "parameters": parameters}).to_string()
}

async fn finds_uploads_sees_waits_and_refunds_once(script: &'static str) {
    let shop = Shop::start().await;
    let credit = through_call_tool("credit", json!({"amount": 5}));
    let steps = json!([
        ["search_tools", r#"{"query": "draw sales as a chart"}"#],
        ["call_tool", through_call_tool("chart", json!({}))],
        [
            "call_tool",
            through_call_tool("chart", json!({"sheet": "UPLOAD"}))
        ],
        [
            "call_tool",
            through_call_tool("refund", json!({"amount": 20})),
            "die"
        ],
        ["call_tool", credit, "die"],
        ["call_tool", credit],
    ]);
    let mut agent = shop.conversation(script, json!({"steps": steps, "options": {"search": true}}));

    let approval_id = agent.run_until_paused().await;
    agent.assert_heard(0, r#""tool_id":"chart""#);
    agent.assert_heard(1, "E3401");
    agent.assert_heard(2, "chart.png");
    assert!(agent.heard[&2]["text"].as_str().unwrap().starts_with('2'));
    assert_eq!(agent.heard[&2]["images"], json!([PNG]));
    assert_eq!(shop.payments.request_count(), 0);
    // The other two cannot pause a resumed call, which waits for the approver instead.
    if [PYDANTIC_AI, LANGCHAIN].contains(&script) {
        let too_early = agent.run().await;
        assert_eq!(too_early, Ending::Paused(approval_id.clone()));
    }

    shop.stack.approve(&approval_id).await;
    assert_eq!(agent.run().await, Ending::Killed);
    assert_eq!(shop.take_payments(), ["/refund"]);
    assert_eq!(agent.run().await, Ending::Killed);
    assert_eq!(shop.take_payments(), ["/credit"]);
    assert_eq!(agent.run().await, Ending::Done);
    // The last step repeats the one before it in a new reply, so it is a call of its own.
    assert_eq!(shop.take_payments(), ["/credit"]);
    for (step, payment) in [(3, 1), (4, 2), (5, 3)] {
        agent.assert_heard(step, &format!(r#"{{"payment":{payment}}}"#));
    }
}

#[tokio::test]
async fn a_pydantic_ai_agent_that_is_killed_refunds_once() {
    finds_uploads_sees_waits_and_refunds_once(PYDANTIC_AI).await;
}

#[tokio::test]
async fn a_langchain_agent_that_is_killed_refunds_once() {
    finds_uploads_sees_waits_and_refunds_once(LANGCHAIN).await;
}

#[tokio::test]
async fn an_openai_agent_that_is_killed_refunds_once() {
    finds_uploads_sees_waits_and_refunds_once(OPENAI_AGENTS).await;
}

#[tokio::test]
async fn an_ai_sdk_agent_that_is_killed_refunds_once() {
    finds_uploads_sees_waits_and_refunds_once(AI_SDK).await;
}

#[tokio::test]
async fn with_checkpoints_a_write_is_made_once_although_the_model_gives_new_ids() {
    let shop = Shop::start().await;
    let step = |tool_id| json!(["call_tool", through_call_tool(tool_id, json!({})), "die"]);
    let options = json!({"checkpoint": true, "search": true});
    let job =
        json!({"steps": [step("refund"), step("credit")], "new_ids": true, "options": options});
    for script in [OPENAI_AGENTS, AI_SDK] {
        let mut agent = shop.conversation(script, job.clone());
        shop.stack.approve(&agent.run_until_paused().await).await;
        assert_eq!(agent.run().await, Ending::Killed);
        assert_eq!(agent.run_until_paused().await, NO_APPROVAL_ID);
        assert_eq!(shop.take_payments(), ["/refund"], "{script}");

        assert_eq!(agent.run().await, Ending::Killed);
        agent.assert_too_late_to_deny().await;
        assert_eq!(agent.run().await, Ending::Done);
        agent.assert_heard(1, "payment");
        assert_eq!(shop.take_payments(), ["/credit"], "{script}");
    }
}

#[tokio::test]
async fn no_approver_is_asked_before_a_pause_that_is_not_for_approval() {
    let shop = Shop::start().await;
    for script in [OPENAI_AGENTS, AI_SDK] {
        for job in [
            json!({"pauses_before": ["refund"]}),
            json!({"options": {"checkpoint": true, "pause": false}}),
        ] {
            let mut agent =
                shop.conversation(script, merge(job, json!({"steps": [["refund", "{}"]]})));
            assert_eq!(agent.run_until_paused().await, NO_APPROVAL_ID);
        }
    }
    let waiting = shop.stack.command_json(&["approvals", "list"]).await;
    assert_eq!(waiting["items"], json!([]));
}

#[tokio::test]
async fn a_shortened_history_does_not_get_the_outcome_of_an_earlier_call_with_its_id() {
    let shop = Shop::start().await;
    let steps = json!([["refund", "{}"], ["refund", "{}"]]);
    let mut agent = shop.conversation(AI_SDK, json!({"steps": steps}));
    for _ in 0..2 {
        shop.stack.approve(&agent.run_until_paused().await).await;
    }
    let shortened = json!({"drops_earlier_calls": true, "steps": [["refund", "{}"]]});
    assert_eq!(agent.run_with(shortened).await, Ending::Done);
    agent.assert_heard(0, r#"{"payment":2}"#);
    assert_eq!(shop.take_payments(), ["/refund"; 2]);
}

#[tokio::test]
async fn an_option_that_the_ai_sdk_adapter_cannot_use_is_refused() {
    let shop = Shop::start().await;
    for (options, message) in [
        (json!({"conversationId": "a"}), "no option conversationId"),
        (json!({"conversation": {}}), "must be a string"),
    ] {
        let job = json!({"steps": [], "options": options});
        let ending = shop.conversation(AI_SDK, job).run().await;
        let says_why = matches!(&ending, Ending::Failed(why) if why.contains(message));
        assert!(says_why, "{ending:?}");
    }
}

#[tokio::test]
async fn arguments_arrive_whole_and_another_conversation_makes_its_own_calls() {
    let shop = Shop::start().await;
    // Frameworks keep these names for themselves.
    let reserved = r#"{"config":1,"runtime":2,"callbacks":3,"run_manager":4,"self":5}"#;
    let long = r#"{"id":9007199254740993}"#;
    let steps = json!([["credit", reserved], ["echo", long]]);
    for script in [PYDANTIC_AI, LANGCHAIN, OPENAI_AGENTS, AI_SDK] {
        let has_conversation_ids = [PYDANTIC_AI, LANGCHAIN].contains(&script);
        for name in ["first", "second"] {
            let options = json!({"conversation": format!("{script} {name}")});
            let options = if has_conversation_ids {
                json!({})
            } else {
                options
            };
            let mut agent = shop.conversation(script, json!({"steps": steps, "options": options}));
            assert_eq!(agent.run().await, Ending::Done);
            assert_eq!(shop.payments.take_only_request().body, reserved, "{script}");
            agent.assert_heard(1, if script == AI_SDK { "E3401" } else { long });
        }
    }
}

#[tokio::test]
async fn a_call_that_the_framework_denies_is_cancelled_unless_it_has_already_run() {
    let shop = Shop::start().await;
    for script in [PYDANTIC_AI, OPENAI_AGENTS, AI_SDK] {
        let job =
            |prompt| json!({"steps": [["refund", "{}"]], "prompt": format!("{script} {prompt}")});
        let mut agent = shop.conversation(script, job("in time"));
        let id = agent.run_until_paused().await;
        assert_eq!(agent.run_with(json!({"deny": true})).await, Ending::Done);
        assert_eq!(
            shop.stack.wait_for_outcome(&id).await.status,
            Status::Cancelled
        );

        let mut agent = shop.conversation(script, job("too late"));
        let id = agent.run_until_paused().await;
        shop.stack.approve(&id).await;
        shop.stack.wait_for_outcome(&id).await;
        agent.assert_too_late_to_deny().await;
        // The history has lost what placed the call, which is found all the same.
        let resumed = agent.run_with(json!({"rebuilds_history": true})).await;
        assert_eq!(resumed, Ending::Done);
        agent.assert_heard(0, "payment");
        assert_eq!(shop.take_payments(), ["/refund"]);
    }
}

#[tokio::test]
async fn the_call_after_an_approval_is_not_taken_for_an_earlier_one_with_its_id() {
    let shop = Shop::start().await;
    let steps = json!([["credit", "{}"], ["refund", "{}"], ["credit", "{}"]]);
    let mut agent = shop.conversation(AI_SDK, json!({"steps": steps}));
    shop.stack.approve(&agent.run_until_paused().await).await;
    assert_eq!(agent.run().await, Ending::Done);
    assert_eq!(shop.take_payments(), ["/credit", "/refund", "/credit"]);
}

#[tokio::test]
async fn interrupted_runs_own_nodes_and_nested_agents_repeat_nothing() {
    let shop = Shop::start().await;
    for (check, payments) in [
        ("pydantic_ai", "/refund /credit"),
        ("langgraph", "/credit /credit /credit /refund /credit"),
        ("one_id_for_two_calls", "/credit /credit"),
        ("openai_agents", "/credit /refund"),
        ("always_reject", "/credit /refund /credit"),
    ] {
        shop.run_check("adapter_checks.py", check).await;
        assert_eq!(shop.take_payments().join(" "), payments, "{check}");
    }
}

#[tokio::test]
async fn a_conversation_that_looks_like_an_earlier_one_reads_anew_after_any_pause() {
    let shop = Shop::start().await;
    let read = json!({"side_effects": "read"});
    shop.stack.add_logging_tool("peek", read).await;
    shop.run_check("adapter_checks.py", "twin_conversations")
        .await;
    assert_eq!(shop.take_payments(), ["/credit", "/refund"].repeat(4));
    assert_eq!(shop.stack.effects().len(), 8);
}

#[tokio::test]
async fn a_denied_call_is_cancelled_whatever_becomes_of_the_others_in_its_reply() {
    let shop = Shop::start().await;
    for (script, check) in [
        ("adapter_checks.py", "pydantic_ai_denials"),
        ("adapter_checks.py", "openai_agents_denials"),
        ("adapter_checks.mjs", "generateText"),
        ("adapter_checks.mjs", "streamText"),
    ] {
        shop.run_check(script, check).await;
        assert_eq!(shop.take_payments(), ["/refund"; 2], "{check}");
    }
}
