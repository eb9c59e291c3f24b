//! What a process reports when a service or its own machine fails, and what happens to calls
//! meanwhile.

use futures::future::join_all;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};
use toolbus_client::{Code, Request};
use toolbus_devstack::Service;
use toolbus_schemas::topology::REQUEST_KEY;

use crate::support::{
    Node, RESOURCE_LIMITED_LAUNCHER, Stack, blocking, eventually, http_client, result,
};

/// A lease that is long enough for a worker to detect a stall before it must stop its tools.
const LEASE_SECONDS: u32 = 15;

/// Returns the detail and the remedy of each check of `toolbus doctor` that fails.
async fn failing_doctor_checks(stack: &Stack) -> String {
    let report: Value =
        serde_json::from_slice(&stack.command(&["--json", "doctor"]).await.stdout).unwrap();
    let failing = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|check| check["ok"] == false);
    failing
        .map(|check| format!("{} {}\n", check["detail"], check["remedy"]))
        .collect()
}

async fn readiness_status(node: &Node) -> u16 {
    http_client()
        .get(format!("{}/readyz", node.url))
        .send()
        .await
        .unwrap()
        .status()
        .as_u16()
}

#[tokio::test]
async fn a_full_queue_of_events_repeats_no_response_and_is_reported() {
    let stack = Stack::builder().resource_limited().start().await;
    let channel = stack.amqp.channel().await;
    let mut full = FieldTable::default();
    full.insert("x-max-length".into(), 0.into());
    full.insert(
        "x-overflow".into(),
        AMQPValue::LongString("reject-publish".into()),
    );
    let exclusive = QueueDeclareOptions {
        exclusive: true,
        ..Default::default()
    };
    let dashboard = channel
        .queue_declare("".into(), exclusive, full)
        .await
        .unwrap()
        .name()
        .clone();
    let events = stack.topology.events_exchange.as_str().into();
    channel
        .queue_bind(
            dashboard,
            events,
            "tool.#".into(),
            Default::default(),
            FieldTable::default(),
        )
        .await
        .unwrap();

    let inbox = stack.amqp.reply_queue().await;
    let request = json!({"tool_id": "echo", "capability_token": stack.key});
    for _ in 0..5 {
        stack
            .amqp
            .publish(REQUEST_KEY, &request, inbox.reply_properties())
            .await;
    }
    eventually("nothing is left to announce", async || {
        stack
            .count_executions("status IS NOT NULL AND due_at IS NULL")
            .await
            == 5
    })
    .await;
    // A queue keeps its order, so any repeated response arrives before this last message.
    stack
        .amqp
        .publish_to("", &inbox.queue, b"the end", Default::default())
        .await;
    assert_eq!(inbox.messages(6).await[5].1, "the end");
    for node in [&stack.coordinator, &stack.workers[0]] {
        assert!(node.wait_for_failing_check("refuses events").await);
        assert!(
            node.log().contains("refuses events")
                && node.metric("toolbus_events_refused_total").await > 0.0
        );
    }
    assert!(failing_doctor_checks(&stack).await.contains("drop-head"));
}

/// Stalls the database with the `stall` statements until the leases have expired, and then ends the
/// stall with `recovery`. One tool finishes meanwhile and another keeps running. Both calls must
/// succeed.
async fn assert_calls_outlast_stall(
    stack: &Stack,
    stall: &[&str],
    recovery: &[&str],
    expected_text: &str,
) {
    stack.add_gated_tool("ends", json!({})).await;
    let script = r#"echo >> "$DIR/log"; until [ -e "$DIR/later" ]; do sleep 0.05; done; echo 7"#;
    stack.add_shell_tool("lasts", script, json!({})).await;
    let ids =
        join_all(["ends", "lasts"].map(|tool_id| stack.submit(Request::new(tool_id, json!({})))))
            .await;
    stack.wait_for_effects(2).await;
    for statement in stall {
        stack.execute_sql(statement).await;
    }
    stack.workers[0].wait_until_unready(expected_text).await;
    stack.open_gate();
    let (status, _) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/executions",
            json!({"tool_id": "echo"}),
        )
        .await;
    stack.coordinator.wait_until_unready(expected_text).await;
    assert_eq!(status, 503);
    assert_eq!(readiness_status(&stack.coordinator).await, 503);
    assert!(
        stack.coordinator.log().contains(expected_text)
            && failing_doctor_checks(stack).await.contains(expected_text)
    );
    eventually("the leases are over", async || {
        stack
            .count_executions("claim IS NOT NULL AND due_at < now() - interval '2 s'")
            .await
            == 2
    })
    .await;

    for statement in recovery {
        stack.execute_sql(statement).await;
    }
    stack.wait_until_ready().await;
    stack.touch("later");
    assert_eq!(
        [
            result(&stack.wait_for_outcome(&ids[0]).await),
            result(&stack.wait_for_outcome(&ids[1]).await)
        ],
        [json!({}), json!(7)]
    );
    assert_eq!(
        stack
            .coordinator
            .metric("toolbus_leases_reaped_total")
            .await,
        0.0
    );
}

#[tokio::test]
async fn a_frozen_synchronous_standby_fails_readiness_but_no_call() {
    let stack = Stack::builder()
        .resource_limited()
        .own_services()
        .set("TOOLBUS_LEASE_SECONDS", LEASE_SECONDS)
        .start()
        .await;
    let reload = "SELECT pg_reload_conf()";
    let stall = [
        "ALTER SYSTEM SET synchronous_standby_names = 'frozen'",
        reload,
    ];
    let recovery = ["ALTER SYSTEM RESET synchronous_standby_names", reload];
    assert_calls_outlast_stall(&stack, &stall, &recovery, "synchronous standby").await;
}

#[tokio::test]
async fn a_full_database_disk_fails_readiness_but_no_call() {
    let stack = Stack::builder()
        .resource_limited()
        .set("TOOLBUS_LEASE_SECONDS", LEASE_SECONDS)
        .start()
        .await;
    // As on a full disk, rows and tables cannot be added, and a row that stays within its page can
    // be changed.
    let stall = ["
        CREATE FUNCTION no_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE FUNCTION no_table() RETURNS event_trigger \
            LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER no_row BEFORE INSERT OR UPDATE ON executions FOR EACH ROW \
            EXECUTE FUNCTION no_row();
        CREATE EVENT TRIGGER no_table ON ddl_command_start WHEN TAG IN ('CREATE TABLE AS') \
            EXECUTE FUNCTION no_table()"];
    assert_calls_outlast_stall(
        &stack,
        &stall,
        &["DROP FUNCTION no_row, no_table CASCADE"],
        "no disk space",
    )
    .await;
}

#[tokio::test]
async fn without_redis_and_the_broker_a_coordinator_stays_ready_and_admits() {
    let stack = Stack::builder()
        .resource_limited()
        .own_services()
        .start()
        .await;
    let services = stack.services.clone();
    blocking(move || services.flush_queue_names().unwrap()).await;
    let each_service = async |act: fn(&toolbus_devstack::Services, Service)| {
        let services = stack.services.clone();
        blocking(move || {
            [Service::Redis, Service::RabbitMq]
                .into_iter()
                .for_each(|each| act(&services, each))
        })
        .await;
    };
    each_service(|services, service| services.kill(service)).await;
    for check in ["redis:", "publishing:", "requests:"] {
        assert!(
            stack.coordinator.wait_for_failing_check(check).await,
            "{check}"
        );
    }
    stack.workers[0].wait_until_unready("pool default").await;
    assert_eq!(readiness_status(&stack.coordinator).await, 200);
    let id = stack.submit(Request::new("echo", json!({"n": 1}))).await;
    let late = stack.spawn_node_with_launcher(RESOURCE_LIMITED_LAUNCHER, "coordinator", &[]);
    eventually("one that starts now is ready too", async || {
        late.get("/readyz").await.contains(r#""ready":true"#)
    })
    .await;
    each_service(|services, service| services.revive(service).unwrap()).await;
    assert_eq!(result(&stack.wait_for_outcome(&id).await), json!({"n": 1}));
}

/// Asserts that the `unfit` worker reports what it lacks, runs other tools, and fails no sandboxed
/// call while a capable worker is alive.
async fn assert_leaves_calls_to_others(stack: &Stack, unfit: &Node, check: &str) {
    assert!(unfit.wait_for_failing_check(check).await);
    assert!(unfit.log().contains("degraded"));
    assert_eq!(stack.call("echo", json!({})).await.error, None);
    eventually("the operator is told", async || {
        failing_doctor_checks(stack)
            .await
            .contains("runs no sandboxed tool")
    })
    .await;

    // The capable worker is alive but takes nothing, so the unfit one is given each call first.
    let capable = stack
        .add_node("worker", &[("TOOLBUS_LEASE_SECONDS", "300")])
        .await;
    eventually("both are known", async || {
        stack.http.overview(1).await.unwrap().workers.len() == 2
    })
    .await;
    capable.signal(rustix::process::Signal::STOP);
    let has_one_consumer = async || {
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.work_queue("default", false))
            .await
            .1
            == 1
    };
    eventually("the broker has given it up", has_one_consumer).await;
    stack.add_logging_tool("t", json!({})).await;
    let ids = join_all((0..4).map(|n| stack.submit(Request::new("t", json!({"n": n}))))).await;
    eventually("each has been left often", async || {
        stack
            .count_executions("wait = 'sandbox' AND waits > 6")
            .await
            == 4
    })
    .await;
    capable.signal(rustix::process::Signal::CONT);
    for (n, id) in ids.iter().enumerate() {
        let response = stack.wait_for_outcome(id).await;
        assert_eq!((result(&response), response.attempts), (json!({"n": n}), 1));
    }
}

#[tokio::test]
async fn a_worker_that_can_build_no_sandbox_leaves_such_calls_to_others() {
    let stack = Stack::builder().resource_limited().workers(0).start().await;
    let settings = [
        ("TOOLBUS_MIN_ISOLATION", "gvisor"),
        ("TOOLBUS_RUNSC", "no-such-program"),
    ];
    let unfit = stack.spawn_node_with_launcher(RESOURCE_LIMITED_LAUNCHER, "worker", &settings);
    unfit.wait_until_ready().await;
    assert_leaves_calls_to_others(&stack, &unfit, "sandbox: the worker cannot build").await;
    // The capable worker has been killed. Deleting its row stands in for the end of its long lease.
    stack
        .execute_sql("DELETE FROM worker_pools WHERE problem IS NULL")
        .await;
    assert_eq!(
        stack.call("t", json!({})).await.error.unwrap().code,
        Code::NO_SANDBOX
    );
}

#[tokio::test]
async fn a_worker_whose_scratch_disk_is_full_leaves_sandboxed_calls_to_others_until_it_has_space() {
    let stack = Stack::builder().resource_limited().workers(0).start().await;
    let scratch = stack.dir.path().join("scratch");
    std::fs::create_dir(&scratch).unwrap();
    let small_disk_launcher = format!(
        "exec unshare --map-current-user --keep-caps --mount sh -c 'mount -t tmpfs -o size=4m \
         none \"$TMPDIR\" && {RESOURCE_LIMITED_LAUNCHER}' sh \"$@\""
    );
    let unfit = stack.spawn_node_with_launcher(
        &small_disk_launcher,
        "worker",
        &[("TMPDIR", scratch.to_str().unwrap())],
    );
    unfit.wait_until_ready().await;
    let filler = format!(
        "/proc/{}/root{}/filler",
        unfit.process.pid(),
        scratch.display()
    );
    assert!(std::fs::write(&filler, vec![0; 5 << 20]).is_err());
    assert_leaves_calls_to_others(&stack, &unfit, "scratch: the disk").await;
    std::fs::remove_file(filler).unwrap();
    eventually("it has space", async || {
        unfit.get("/readyz").await.contains(r#""scratch":"ok""#)
    })
    .await;
}

#[tokio::test]
async fn a_redis_that_evicts_is_named_and_a_limit_holds_again_after_a_renewal() {
    let stack = Stack::builder()
        .resource_limited()
        .own_services()
        .set("TOOLBUS_LEASE_SECONDS", 6)
        .start()
        .await;
    stack
        .add_gated_tool("t", json!({"max_concurrency": 2}))
        .await;
    let begin = async || stack.submit(Request::new("t", json!({}))).await;
    join_all([begin(), begin()]).await;
    stack.wait_for_effects(2).await;
    let mut redis = stack.redis().await;
    // With a limit of one byte, Redis evicts every key that it has.
    for (name, value) in [
        ("maxmemory-policy", "allkeys-lru"),
        ("maxmemory", "1"),
        ("maxmemory", "100mb"),
    ] {
        redis::cmd("CONFIG")
            .arg("SET")
            .arg(name)
            .arg(value)
            .exec_async(&mut redis)
            .await
            .unwrap();
        if value == "1" {
            eventually("the slots are evicted", async || {
                stack.redis_keys("slots:").await.is_empty()
            })
            .await;
        }
    }
    for node in [&stack.coordinator, &stack.workers[0]] {
        assert!(
            node.wait_for_failing_check("allkeys-lru").await && node.log().contains("allkeys-lru")
        );
    }
    assert!(
        failing_doctor_checks(&stack)
            .await
            .contains("maxmemory-policy noeviction")
    );

    let slots = format!("{}:slots:acme:t", stack.topology.namespace);
    let are_back = async || {
        redis::cmd("ZCARD")
            .arg(&slots)
            .query_async::<u32>(&mut redis)
            .await
            .unwrap()
            == 2
    };
    eventually("a renewal puts the slots back", are_back).await;
    stack
        .wait_until_waiting_for(&begin().await, "max_concurrency")
        .await;
    assert_eq!(stack.effects().len(), 2);
}
