//! `python` tools: imported once, and forked for each call.

use std::collections::HashSet;

use futures::future::join_all;
use rustix::fs::{CWD, Mode};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::time::timeout;
use toolbus_client::{Code, Request, Response, Status};

use crate::support::{
    Stack, TEST_TIMEOUT, code_or_status, eventually, merge, python_prefix, result,
};

async fn start() -> Stack {
    Stack::builder()
        .set("TOOLBUS_RUNTIME_DIRS", python_prefix().await.display())
        .start()
        .await
}

async fn register(stack: &Stack, source: &str, run: Value, more: Value) {
    let usual = json!({
        "kind": "python",
        "handler": "main.py:run",
        "files": {"main.py": source},
        "env": {"DIR": stack.effects.path()},
    });
    stack
        .add_shell_tool("t", "", merge(json!({"run": merge(usual, run)}), more))
        .await;
}

/// Registers a tool whose parameter `code` is Python to run. It has no mounts, so its sandboxes can
/// be built in advance.
async fn register_without_mounts(stack: &Stack, source: &str, memory_mb: u32) {
    let manifest = json!({
        "tool_id": "t",
        "description": "For a test.",
        "run": {"kind": "python", "handler": "main.py:run", "files": {"main.py": source}},
        "limits": {"memory_mb": memory_mb, "timeout_seconds": 300},
        "parameters_schema": {"properties": {"code": {}}},
    });
    stack.register(manifest).await;
}

/// Returns how many runs have reused `resource`. A run is counted before its call is answered.
async fn reuse_count(stack: &Stack, resource: &str) -> u64 {
    let series = format!(r#"toolbus_sandbox_reuses_total{{resource="{resource}"}}"#);
    stack.workers[0].metric(&series).await as u64
}

fn started(response: &Response) -> &str {
    response
        .execution_metadata
        .start
        .as_deref()
        .unwrap_or_default()
}

#[tokio::test]
async fn each_child_has_its_own_memory_scratch_processes_and_seed() {
    let stack = start().await;
    let source = "import multiprocessing, os, random
print('imported', file=open(os.environ['DIR'] + '/log', 'a'))
seen, generator = [], random.Random()
def run(parameters):
    print('to the log')
    seen.append(parameters)
    scratch = os.listdir(os.environ['TMPDIR'])
    open(os.environ['TMPDIR'] + '/left', 'w').close()
    pids = sorted(filter(str.isdigit, os.listdir('/proc')))
    status = dict(line.split(':\\t') for line in open('/proc/self/status').read().splitlines())
    with multiprocessing.Pool(2) as pool: total = sum(pool.map(abs, [-1, -2]))
    own = [len(seen), scratch, pids, int(status['CapPrm'], 16), os.getsid(0), total]
    return {'own': own, 'random': [random.random(), generator.random()]}";
    register(&stack, source, json!({}), json!({})).await;
    let mut numbers = HashSet::new();
    for response in join_all((0..8).map(|n| stack.call("t", json!({"n": n})))).await {
        let found = result(&response);
        assert_eq!(
            (started(&response), &found["own"]),
            ("warm", &json!([1, [], ["1", "2"], 0, 2, 3]))
        );
        numbers.extend(
            found["random"]
                .as_array()
                .unwrap()
                .iter()
                .map(ToString::to_string),
        );
        let log = stack
            .http
            .execution(response.invocation_id.as_ref().unwrap())
            .await
            .unwrap()
            .history
            .log;
        assert_eq!(log.as_deref(), Some("to the log\n"));
    }
    assert_eq!((numbers.len(), stack.effects().len()), (16, 1));
    assert_eq!(reuse_count(&stack, "warm_parent").await, 8);
}

#[tokio::test]
async fn a_tool_may_have_its_own_random_module() {
    let stack = start().await;
    let source = "class Random: face = 4
die = Random()
def run(): return die.face";
    register(
        &stack,
        "",
        json!({"handler": "random.py:run", "files": {"random.py": source}}),
        json!({}),
    )
    .await;
    let response = stack.call("t", json!({})).await;
    assert_eq!((result(&response), started(&response)), (json!(4), "warm"));
}

#[tokio::test]
async fn a_child_is_asked_to_stop_before_it_is_killed() {
    let stack = start().await;
    // The tool reports through a named pipe, since a write to a busy disk could outlast the grace.
    let pipe_path = stack.effects.path().join("pipe");
    rustix::fs::mkfifoat(CWD, &pipe_path, Mode::empty()).unwrap();
    rustix::fs::chmod(&pipe_path, Mode::from_raw_mode(0o666)).unwrap();
    let receiver = pipe::OpenOptions::new().open_receiver(&pipe_path).unwrap();
    let mut notes = BufReader::new(receiver).lines();
    let source = r"import os, signal, time
def run():
    pipe = os.open(os.environ['DIR'] + '/pipe', os.O_WRONLY)
    signal.signal(signal.SIGTERM, lambda *_: os.write(pipe, b'asked\n'))
    os.write(pipe, b'running\n')
    while True: time.sleep(0.01)";
    let limits = json!({"limits": {"timeout_seconds": 300}});
    register(&stack, source, json!({}), limits).await;
    let mut next_note = async || {
        let line = timeout(TEST_TIMEOUT, notes.next_line()).await;
        line.unwrap().unwrap()
    };

    let id = stack.submit(Request::new("t", json!({}))).await;
    assert_eq!(next_note().await.as_deref(), Some("running"));
    stack.http.cancel(&id).await.unwrap();

    assert_eq!(next_note().await.as_deref(), Some("asked"));
    assert_eq!(
        code_or_status(&stack.wait_for_outcome(&id).await),
        Err(Code::CANCELLED)
    );
}

#[tokio::test]
async fn a_child_that_fails_or_is_stopped_leaves_its_parent_warm() {
    let stack = start().await;
    let source = "import os, sys, time
def run(code): exec(code)";
    let more = json!({
        "limits": {"memory_mb": 100, "processes": 8, "scratch_mb": 1, "timeout_seconds": 300},
        "parameters_schema": {"properties": {"code": {}}},
    });
    register(&stack, source, json!({}), more).await;
    for (line, expected, said) in [
        (
            "raise KeyError('lost')",
            Code::TOOL_FAILED,
            "KeyError: 'lost'",
        ),
        ("sys.exit('no good')", Code::TOOL_FAILED, "no good"),
        ("os.kill(0, 9)", Code::SIGNALLED, "signal 9"),
        (
            "held = b'x' * (400 << 20); time.sleep(60)",
            Code::RESOURCE_LIMIT,
            "memory_mb",
        ),
        (
            "[os.fork() or time.sleep(60) for _ in range(20)]; time.sleep(60)",
            Code::RESOURCE_LIMIT,
            "processes",
        ),
        (
            "open('/tmp/a', 'wb').write(bytes(9 << 20))",
            Code::RESOURCE_LIMIT,
            "scratch_mb",
        ),
        (
            "import ctypes; c = ctypes.CDLL(None, use_errno=True); c.syscall(467); \
             sys.exit(os.strerror(ctypes.get_errno()))",
            Code::TOOL_FAILED,
            "not implemented",
        ),
        ("open('/tool/main.py', 'w')", Code::TOOL_FAILED, "Read-only"),
    ] {
        let response = stack.call("t", json!({"code": line})).await;
        assert_eq!(
            (code_or_status(&response), started(&response)),
            (Err(expected), "warm"),
            "{response:?}"
        );
        assert!(
            response.error.as_ref().unwrap().message.contains(said),
            "{response:?}"
        );
    }
    let waits = "print(file=open(os.environ['DIR'] + '/log', 'a')); time.sleep(600)";
    let id = stack
        .submit(Request::new("t", json!({"code": waits})))
        .await;
    stack.wait_for_effects(1).await;
    stack.http.cancel(&id).await.unwrap();
    assert_eq!(
        code_or_status(&stack.wait_for_outcome(&id).await),
        Err(Code::CANCELLED)
    );
    let unclosed =
        "sys.file = open(os.environ['TOOLBUS_OUT'] + '/a', 'w'); sys.file.write('whole')";
    assert_eq!(
        stack.call("t", json!({"code": unclosed})).await.artifacts[0].bytes,
        5
    );
    let misfit = stack.call("t", json!({"other": 1})).await;
    assert_eq!(code_or_status(&misfit), Err(Code::SCHEMA_VIOLATION));
}

#[tokio::test]
async fn a_sandbox_that_was_built_ahead_has_its_own_calls_context_limits_and_end() {
    let stack = start().await;
    let source = "import os, time
def run(code, context):
    exec(code)
    writes = os.access(os.environ['TOOLBUS_CONTEXT'], os.W_OK)
    return {'id': context.invocation_id, 'left': os.listdir('/tmp'), 'writes': writes}";
    register_without_mounts(&stack, source, 400).await;
    let call = async |code: &str, limits: Value| {
        let request = json!({"parameters": {"code": code}, "resource_limits": limits});
        stack.call_as(&stack.key, "t", request).await
    };

    // The worker orders a spare sandbox before it answers a call, so the next call always finds
    // one.
    for spares_used in [0, 1] {
        let response = call("", json!({})).await;
        assert_eq!(
            result(&response)["id"].as_str(),
            response.invocation_id.as_deref()
        );
        assert_eq!(result(&response)["writes"], false);
        assert_eq!(reuse_count(&stack, "spare_sandbox").await, spares_used);
    }

    let leaves = "open('/tmp/a', 'w')
open(os.environ['TOOLBUS_OUT'] + '/a', 'w').write('whole')
os.fork() or time.sleep(600)";
    assert_eq!(call(leaves, json!({})).await.artifacts[0].bytes, 5);
    assert_eq!(result(&call("", json!({})).await)["left"], json!([]));
    assert_eq!(reuse_count(&stack, "spare_sandbox").await, 3);

    for (line, limits, expected) in [
        (
            "held = b'x' * (200 << 20); time.sleep(60)",
            json!({"memory_mb": 100}),
            Err(Code::RESOURCE_LIMIT),
        ),
        (
            "time.sleep(60)",
            json!({"timeout_seconds": 0.5}),
            Err(Code::TIMEOUT),
        ),
        ("held = b'x' * (200 << 20)", json!({}), Ok(Status::Success)),
        ("os._exit(3)", json!({}), Err(Code::TOOL_FAILED)),
        ("raise SystemExit(3)", json!({}), Err(Code::TOOL_FAILED)),
    ] {
        assert_eq!(
            code_or_status(&call(line, limits).await),
            expected,
            "{line}"
        );
    }
}

#[tokio::test]
async fn children_that_share_a_supervisor_find_an_unused_network_and_keep_their_limits() {
    let stack = start().await;
    let source = "import socket, time
SO_NETNS_COOKIE = 71
def run(code):
    counts = open('/proc/net/dev').read().split('lo:')[1].split()[:16]
    exec(code)
    with socket.socket() as probe: cookie = probe.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8)
    return {'counts': sum(map(int, counts)), 'network': cookie.hex()}";
    register_without_mounts(&stack, source, 100).await;

    // Returns the id of a call's network namespace, and whether the runner reported it as reused.
    let mut seen = HashSet::new();
    let mut network = async |code: &str| {
        let before = reuse_count(&stack, "network_namespace").await;
        let response = stack.call("t", json!({"code": code})).await;
        assert_eq!(started(&response), "warm");
        assert_eq!(result(&response)["counts"], 0);
        let id = result(&response)["network"].to_string();
        let was_reused = reuse_count(&stack, "network_namespace").await > before;
        assert_eq!(was_reused, !seen.insert(id.clone()));
        (id, was_reused)
    };
    let send_packets = "server = socket.create_server(('127.0.0.1', 0))
socket.create_connection(server.getsockname())";

    // A child reuses a namespace only if a supervisor happens to be idle when its sandbox is built.
    // So wait for the case that matters: a reused namespace in which packets were then sent.
    let mut used = HashSet::new();
    eventually("a call has sent packets in a reused network", async || {
        for _ in 0..4 {
            assert!(!used.contains(&network("").await.0));
        }
        let (id, was_reused) = network(send_packets).await;
        assert!(used.insert(id));
        was_reused
    })
    .await;
    for _ in 0..8 {
        assert!(used.insert(network(send_packets).await.0));
    }
    for _ in 0..8 {
        assert!(!used.contains(&network("").await.0));
    }

    let hold_400_mb = "held = b'x' * (400 << 20); time.sleep(60)";
    let response = stack.call("t", json!({"code": hold_400_mb})).await;
    assert_eq!(code_or_status(&response), Err(Code::RESOURCE_LIMIT));
}

#[tokio::test]
async fn an_import_that_leaves_something_behind_means_cold_starts() {
    let stack = start().await;
    for (import, why) in [
        (
            "import threading, time; \
             threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
            "threads",
        ),
        ("file = open(__file__)", "open files"),
        ("import mmap; shared = mmap.mmap(-1, 10)", "shared memory"),
        (
            "open('/tmp/made', 'w').write('a' * 2**21)",
            "more scratch files than can be copied",
        ),
    ] {
        register(
            &stack,
            &format!("{import}\nasync def run(): return 1"),
            json!({}),
            json!({}),
        )
        .await;
        let response = stack.call("t", json!({})).await;
        assert_eq!(
            (result(&response), started(&response)),
            (json!(1), format!("cold: its import leaves {why}").as_str())
        );
    }
    register(&stack, "import absent", json!({}), json!({})).await;
    assert!(
        stack
            .call("t", json!({}))
            .await
            .error
            .unwrap()
            .message
            .contains("No module named 'absent'")
    );
}

#[tokio::test]
async fn a_parent_that_has_died_is_replaced() {
    let stack = start().await;
    let source = "import os, signal
gate = os.environ['DIR'] + '/gate'
def exit_at_gate(*_):
    if os.path.exists(gate):
        os.remove(gate)
        os._exit(1)
signal.signal(signal.SIGALRM, exit_at_gate)
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
def run(): return 1";
    register(&stack, source, json!({}), json!({})).await;
    assert_eq!(started(&stack.call("t", json!({})).await), "warm");
    stack.open_gate();
    eventually("a call finds it gone", async || {
        started(&stack.call("t", json!({})).await) == "cold: its parent had ended"
    })
    .await;
    let response = stack.call("t", json!({})).await;
    assert_eq!((result(&response), started(&response)), (json!(1), "warm"));
}

#[tokio::test]
async fn packages_are_installed_outside_the_timeout_and_their_values_serialise() {
    let stack = Stack::start().await;
    let source = "import numpy, os, pandas, six
generator = numpy.random.default_rng()
def run():
    table = pandas.DataFrame({'a': [1.5, None], 'at': pandas.to_datetime(['2020-01-02', None])})
    return {'values': [numpy.arange(2), numpy.float32(0.5), numpy.bool_(1), table, table['a'],
        table.groupby('a').size(), {numpy.int64(1): numpy.nan},
        os.access(numpy.__path__[0], os.W_OK)],
        'random': [generator.random(), numpy.random.rand()]}";
    register(
        &stack,
        source,
        json!({"packages": ["python=3.12", "pandas", "pip:six"]}),
        json!({}),
    )
    .await;
    let call = async || {
        stack
            .bus
            .invoke(
                Request::new("t", json!({})),
                std::time::Duration::from_secs(900),
            )
            .await
            .unwrap()
    };
    let first = call().await;
    let second = call().await;
    let table = json!([{"a": 1.5, "at": "2020-01-02T00:00:00"}, {"a": null, "at": null}]);
    assert_eq!(
        result(&first)["values"],
        json!([[0, 1], 0.5, true, table, [1.5, null], {"1.5": 1}, {"1": null}, false])
    );
    assert_eq!((started(&first), first.attempts), ("warm", 1));
    assert!(
        (0..2).all(|index| result(&first)["random"][index] != result(&second)["random"][index])
    );

    let unknown =
        json!({"kind": "process", "command": ["true"], "packages": ["no-such-package-anywhere"]});
    let (status, body) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/tools",
            stack.shell_manifest("u", "", json!({"run": unknown})),
        )
        .await;
    assert_eq!(
        (status, &body["error"]["details"]["field"]),
        (422, &json!("run.packages"))
    );
}
