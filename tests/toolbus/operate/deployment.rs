//! The deployment files. Each is checked by its validator, and Compose's settings are run as plain
//! processes.

use std::cell::Cell;

use futures::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;
use toolbus_devstack::{Cache, Progress};

use super::{repository_path, stdout_of};
use crate::support::{Stack, assert_success, eventually, python_with_wheels};

/// Returns the Compose file as Compose reads it, with every profile.
async fn compose(dir: &std::path::Path) -> Value {
    let prefix = Cache::per_user()
        .ensure(&["docker-compose"], Progress::Silent)
        .await
        .unwrap();
    std::fs::write(
        dir.join("env"),
        stdout_of(&mut Command::new(repository_path("deploy/make-env.sh"))).await,
    )
    .unwrap();
    let mut command = Command::new(prefix.join("bin/docker-compose"));
    command
        .env_clear()
        .arg("--env-file")
        .arg(dir.join("env"))
        .arg("--file")
        .arg(repository_path("docker-compose.yml"));
    serde_json::from_str(
        &stdout_of(command.args(["--profile", "*", "config", "--format", "json"])).await,
    )
    .unwrap()
}

#[tokio::test]
async fn the_release_workflow_passes_actionlint() {
    let prefix = Cache::per_user()
        .ensure(&["actionlint"], Progress::Silent)
        .await
        .unwrap();
    let workflow = repository_path(".github/workflows/release.yml");
    stdout_of(Command::new(prefix.join("bin/actionlint")).arg(workflow)).await;
}

#[tokio::test]
async fn the_kubernetes_manifests_build_and_match_their_schemas() {
    let dir = tempfile::tempdir().unwrap();
    let prefix = Cache::per_user()
        .ensure(&["kustomize"], Progress::Silent)
        .await
        .unwrap();
    let built = stdout_of(
        Command::new(prefix.join("bin/kustomize"))
            .arg("build")
            .arg(repository_path("deploy/kubernetes")),
    )
    .await;
    let (custom, usual): (Vec<_>, Vec<_>) = built
        .split("\n---\n")
        .partition(|object| object.contains("keda.sh/"));
    assert_eq!((custom.len(), usual.len()), (2, 9));
    std::fs::write(dir.path().join("all.yaml"), usual.join("\n---\n")).unwrap();
    let validate = "import sys, yaml, kubernetes_validate as k; \
        [k.validate(each, '1.33', True) for each in yaml.safe_load_all(open(sys.argv[1]))]";
    stdout_of(
        python_with_wheels(&["kubernetes-validate==1.37.0"])
            .await
            .args(["-c", validate])
            .arg(dir.path().join("all.yaml")),
    )
    .await;
}

#[tokio::test]
async fn several_coordinators_migrate_an_empty_database_at_once() {
    let stack = Stack::builder().workers(0).start().await;
    let url = stack.create_database().await;
    let namespace = format!("{}-2", stack.topology.namespace);
    let all = [(); 4].map(|()| {
        stack.spawn_node(
            "coordinator",
            &[("POSTGRES_URL", &url), ("TOOLBUS_NAMESPACE", &namespace)],
        )
    });
    for coordinator in &all {
        coordinator.wait_until_ready().await;
        assert!(
            !["\"ERROR\"", "already exists", "from a backup"]
                .iter()
                .any(|word| coordinator.log().contains(word))
        );
    }
}

#[tokio::test]
async fn composes_workers_go_from_2_to_20_and_back_under_load_within_a_default_postgresql() {
    let stack = Stack::builder().workers(0).start().await;
    let file = compose(stack.dir.path()).await;
    assert!(
        file["services"]
            .as_object()
            .unwrap()
            .values()
            .all(|service| service["privileged"].is_null())
    );
    assert!(file["services"]["postgres"]["command"].is_null());
    stack
        .add_shell_tool(
            "works",
            &format!("{} sleep 0.3; echo 1", crate::support::LOG_CALL),
            json!({}),
        )
        .await;
    stack.coordinator.kill().await;
    // The default allows 100 connections, and keeps 3 of them for superusers.
    let name = &stack.topology.namespace;
    stack
        .execute_sql(&format!(
            "CREATE ROLE {name} LOGIN PASSWORD 'p' CONNECTION LIMIT 97 \
             IN ROLE pg_read_all_data, pg_write_all_data;
        GRANT CREATE ON SCHEMA public TO {name}"
        ))
        .await;
    let url = format!(
        "postgres://{name}:p@{}",
        stack.postgres_url.split_once('@').unwrap().1
    );
    let start = |role: &str| {
        let service = &file["services"][role];
        assert_eq!(
            service["command"],
            json!([role, "--listen", "0.0.0.0:7070"])
        );
        let grace: u32 = service["stop_grace_period"]
            .as_str()
            .unwrap()
            .trim_end_matches('s')
            .parse()
            .unwrap();
        assert!(
            grace
                >= 10
                    + service["environment"]["TOOLBUS_DRAIN_SECONDS"]
                        .as_str()
                        .unwrap()
                        .parse::<u32>()
                        .unwrap()
        );
        let own = service["environment"]
            .as_object()
            .unwrap()
            .iter()
            .filter(|(name, _)| !stack.env.contains_key(*name));
        let settings: Vec<_> = own
            .map(|(name, value)| (name.as_str(), value.as_str().unwrap()))
            .chain([("POSTGRES_URL", &*url)])
            .collect();
        stack.spawn_node(role, &settings)
    };
    let mut nodes = vec![start("coordinator"), start("worker"), start("worker")];
    let is_over = Cell::new(false);
    let calls = Cell::new(0);
    let caller = async |number: usize| {
        while !is_over.get() {
            assert_success(&stack.call("works", json!({"caller": number})).await);
            calls.set(calls.get() + 1);
        }
    };
    let more_calls = async || {
        let so_far = calls.get();
        eventually("more calls end", async || calls.get() > so_far + 60).await;
    };
    let scale = async {
        more_calls().await;
        nodes.extend((2..20).map(|_| start("worker")));
        join_all(nodes.iter().map(|node| node.wait_until_ready())).await;
        more_calls().await;
        assert_eq!(
            toolbus_client::Http::new(&nodes[0].url, &stack.key)
                .unwrap()
                .overview(1)
                .await
                .unwrap()
                .workers
                .len(),
            20
        );
        nodes[3..].iter().for_each(|node| node.signal(Signal::TERM));
        assert!(
            join_all(nodes[3..].iter().map(|node| node.wait_for_exit()))
                .await
                .iter()
                .all(|status| status.success())
        );
        more_calls().await;
        is_over.set(true);
    };
    tokio::join!(join_all((0..24).map(caller)), scale);
    assert_eq!(stack.effects().len(), calls.get());
    assert!(
        nodes
            .iter()
            .all(|node| !node.log().contains("too many connections"))
    );
    nodes[1..3]
        .iter()
        .for_each(|node| node.signal(Signal::TERM));
    eventually("the pool is seen empty", async || {
        nodes[0].metric("toolbus_pool_workers").await == 0.0
    })
    .await;
}
