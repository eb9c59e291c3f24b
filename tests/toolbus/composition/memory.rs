//! The memory of a session, and who owns it.

use serde_json::{Value, json};

use super::{evaluator, mint, run, start};
use crate::support::{Stack, eventually, merge, result};

async fn stack() -> Stack {
    let stack = start(|builder| builder).await;
    let mount = json!([{"path": stack.effects.path(), "mode": "rw"}]);
    let more = json!({"permissions": {"memory": true, "filesystem": mount}, "lease_seconds": 600});
    stack.register(evaluator("t", more)).await;
    stack
}

async fn evaluate(stack: &Stack, key: &str, context: Value, code: &str) -> Value {
    let more = merge(json!({"parameters": {"code": code}}), context);
    result(&stack.call_as(key, "t", more).await)
}

/// Returns the code with which the worker refuses `statement`.
fn refusal(statement: &str) -> String {
    format!("try: {statement}\nexcept context.Error as error: result = error.code")
}

#[tokio::test]
async fn an_owner_is_the_bound_agent_and_verified_user_or_else_the_key() {
    let stack = stack().await;
    let manifest = stack
        .admin_request("GET", "/v1/tools/t/manifest", json!({}))
        .await;
    let other_admin = json!({"tenant_id": "other", "role": "admin"});
    let other_admin = stack.new_key(other_admin).await;
    let (status, _) = stack
        .http_request(&other_admin, "POST", "/v1/tools", manifest)
        .await;
    assert_eq!(status, 201);
    let bound = json!({"agent_did": "a", "user_id": "u"});
    let owner = stack.new_key(bound.clone()).await;
    let session = json!({"session_id": "s"});
    evaluate(&stack, &owner, session.clone(), "memory.set('k', 'plum')").await;

    let get = "result = memory.get('k')";
    let twin = stack.new_key(bound.clone()).await;
    let own_token = mint(&stack, &owner, json!({})).await;
    for key in [&owner, &twin, &own_token] {
        assert_eq!(evaluate(&stack, key, session.clone(), get).await, "plum");
    }
    let unbound = stack.new_key(json!({})).await;
    let acts_for_users = stack.new_key(json!({"act_for_users": true})).await;
    let named = merge(session.clone(), bound.clone());
    for (key, context) in [
        (owner.clone(), json!({"session_id": "another"})),
        (owner.clone(), json!({})),
        (unbound.clone(), named.clone()),
        (stack.key.clone(), named.clone()),
        (
            stack.new_key(json!({"agent_did": "a"})).await,
            named.clone(),
        ),
        (
            mint(&stack, &acts_for_users, bound.clone()).await,
            named.clone(),
        ),
        (
            stack
                .new_key(merge(bound, json!({"tenant_id": "other"})))
                .await,
            named.clone(),
        ),
    ] {
        assert_eq!(evaluate(&stack, &key, context, get).await, Value::Null);
    }
    // What an unbound key stores is its own, whomever it names.
    evaluate(&stack, &unbound, named, "memory.set('k', 'pear')").await;
    assert_eq!(
        evaluate(&stack, &unbound, session.clone(), get).await,
        "pear"
    );
    assert_eq!(evaluate(&stack, &owner, session, get).await, "plum");

    let query = "SELECT count(*) FROM session_memory WHERE position('plum'::bytea IN content) > 0";
    let in_the_clear = sqlx::query_scalar(query);
    let count: i64 = in_the_clear
        .fetch_one(&mut stack.database().await)
        .await
        .unwrap();
    assert_eq!(count, 0);
}

#[tokio::test]
async fn memory_is_bounded_expires_and_needs_its_permission() {
    let stack = stack().await;
    let own = async |code: &str| evaluate(&stack, &stack.key, json!({}), code).await;
    let code = "memory.set('a', None)\nmemory.set('b', 2 ** 70)\nmemory.set('c', 1)\n\
        memory.delete('c')\nresult = [memory.get('a', 7), memory.get('b') == 2 ** 70, memory.get('c', 7)]";
    assert_eq!(own(code).await, json!([null, true, 7]));
    own("memory.set('a', 1, expires_in_seconds=0.2)").await;
    eventually("the value expires", async || {
        own("result = memory.get('a')").await.is_null()
    })
    .await;
    assert_eq!(
        own(&refusal("memory.set('a', 'x' * 300_000)")).await,
        "E3404"
    );
    assert_eq!(own(&refusal("memory.get('')")).await, "E3405");
    let fill = "INSERT INTO session_memory
        SELECT scope, int4send(n), tenant_id, content, expires_at
        FROM session_memory, generate_series(1, 999) n WHERE expires_at > now()";
    stack.execute_sql(fill).await;
    assert_eq!(own(&refusal("memory.set('new', 1)")).await, "E3404");
    assert_eq!(own(&refusal("memory.set('b', 1)")).await, Value::Null);

    stack.register(evaluator("without", json!({}))).await;
    let refused = stack
        .send(run("without", &refusal("memory.get('b')")))
        .await;
    assert_eq!(result(&refused), "E3209");
}

#[tokio::test]
async fn an_attempt_that_has_lost_its_lease_neither_reads_nor_writes() {
    let stack = stack().await;
    let folder = stack.effects.path();
    let code = format!(
        "memory.set('k', 'held')\nlog = open({:?}, 'a', 1)\nprint('ready', file=log)\n\
         while not os.path.exists({:?}): time.sleep(0.02)\n\
         for act in [lambda: memory.set('k', 'lost'), lambda: memory.get('k'), lambda: memory.delete('k')]:\n \
         try: act()\n except context.Error as error: print(error.code, file=log)",
        folder.join("log"),
        folder.join("gate"),
    );
    stack.submit(run("t", &code)).await;
    stack.wait_for_effects(1).await;
    stack
        .execute_sql("UPDATE executions SET revision = revision + 1")
        .await;
    stack.open_gate();
    stack.wait_for_effects(4).await;
    assert_eq!(stack.effects()[1..], ["E3209"; 3]);
    let kept = stack.send(run("t", "result = memory.get('k')")).await;
    assert_eq!(result(&kept), "held");
}

#[tokio::test]
async fn a_resident_tool_that_calls_tools_has_a_process_for_each_owner() {
    let stack = start(|builder| builder).await;
    let mut manifest = evaluator("t", json!({}));
    manifest["run"]["resident"] = true.into();
    stack.register(manifest).await;
    let other = stack.new_key(json!({})).await;
    let code = "result = call('echo', {'process': PROCESS})";
    let first = evaluate(&stack, &stack.key, json!({}), code).await;
    assert_ne!(evaluate(&stack, &other, json!({}), code).await, first);
    assert_eq!(evaluate(&stack, &stack.key, json!({}), code).await, first);
}
