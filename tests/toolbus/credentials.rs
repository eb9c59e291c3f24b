//! How a credential travels from the database to an API without the tool ever holding it.

use serde_json::{Value, json};
use toolbus_client::Code;
use toolbus_infra::crypto::vault::new_master_key;

use crate::support::{
    Stack, TlsEchoServer, assert_success, client_tools_prefix, code, eventually, merge, result,
};

const SECRET_VALUE: &str = "real-value-1";

async fn start(vendor: &TlsEchoServer) -> Stack {
    vendor
        .stack_builder()
        .set(
            "TOOLBUS_RUNTIME_DIRS",
            client_tools_prefix().await.display(),
        )
        .start()
        .await
}

async fn put_credential(stack: &Stack, more: Value) {
    stack
        .admin_request(
            "PUT",
            "/v1/credentials/api",
            merge(
                json!({"kind": "bearer", "value": SECRET_VALUE, "hosts": ["localhost"]}),
                more,
            ),
        )
        .await;
}

/// Registers a tool that runs `script`, with the placeholder in `$KEY` and the vendor's address in
/// `$AT`.
async fn add_tool(stack: &Stack, vendor: &TlsEchoServer, script: &str, more: Value) {
    let network = json!([
        {"host": "localhost", "port": vendor.port},
        {"host": "127.0.0.1", "port": vendor.port},
    ]);
    let env = json!({"AT": format!("localhost:{}", vendor.port), "PORT": vendor.port.to_string()});
    let usual = json!({
        "permissions": {"network": network, "credentials": [{"name": "api", "env": "KEY"}]},
        "run": {"kind": "process", "command": ["sh", "-c", script], "output": "text", "env": env},
    });
    stack.add_shell_tool("t", "", merge(usual, more)).await;
}

const FETCH_WITH_KEY: &str = r#"curl -sSf -H "Authorization: Bearer $KEY" "https://$AT/""#;

#[tokio::test]
async fn curl_python_and_node_send_a_placeholder_and_the_vendor_gets_the_value() {
    let vendor = TlsEchoServer::start();
    let stack = start(&vendor).await;
    put_credential(&stack, json!({})).await;
    let python = "import os, urllib.request as web; \
        headers = {'Authorization': 'Bearer ' + os.environ['KEY']}; \
        print(web.urlopen(web.Request('https://' + os.environ['AT'], \
        headers=headers)).read().decode())";
    let node = "fetch('https://' + process.env.AT, {headers: {authorization: 'Bearer ' + \
        process.env.KEY}}) \
        .then(answer => answer.text()).then(console.log)";
    for script in [
        &format!(r#"{FETCH_WITH_KEY} "https://$AT/again" -i -H 'Host: another.example'"#),
        &format!("{FETCH_WITH_KEY} --noproxy '*'"),
        &FETCH_WITH_KEY.replace("https", "http"),
        &format!("{} --proxytunnel", FETCH_WITH_KEY.replace("https", "http")),
        &format!(r#"python3 -c "{python}""#),
        &format!(r#"node -e "{node}""#),
    ] {
        // The text is reversed, so only the proxy can have removed the value.
        add_tool(
            &stack,
            &vendor,
            &format!("{{ {script}; env; }} | python3 -c 'print(open(0).read()[::-1])'"),
            json!({}),
        )
        .await;
        let seen: String = result(&stack.call("t", json!({})).await)
            .as_str()
            .unwrap()
            .chars()
            .rev()
            .collect();
        assert!(
            !seen.contains(SECRET_VALUE)
                && seen.contains("Bearer ************")
                && seen.contains("KEY=toolbus.api.placeholder"),
            "{script}: {seen}"
        );
        let got = vendor.take_request_heads();
        assert!(
            got.contains(&format!("authorization: bearer {SECRET_VALUE}\n"))
                && !got.contains("another.example"),
            "{script}: {got}"
        );
    }
    let handler = format!(
        "def run(parameters):\n    {}",
        python.replace("print(", "return (")
    );
    let env = json!({"AT": format!("localhost:{}", vendor.port)});
    add_tool(
        &stack,
        &vendor,
        "",
        json!({
            "run": {
                "kind": "python",
                "handler": "main.py:run",
                "files": {"main.py": handler},
                "env": env,
            },
        }),
    )
    .await;
    let warm = stack.call("t", json!({})).await;
    assert_success(&warm);
    assert_eq!(warm.execution_metadata.start.as_deref(), Some("warm"));
    assert!(vendor.take_request_heads().contains(SECRET_VALUE));
}

#[tokio::test]
async fn a_value_goes_only_to_its_place_at_its_hosts() {
    let vendor = TlsEchoServer::start();
    let stack = start(&vendor).await;
    let everywhere = concat!(
        r#"curl -sSf -H "X-Key: $KEY" -H "X-Other: $KEY" -u "me:$KEY" "#,
        r#""https://$AT/$KEY?other=$KEY&key=$KEY""#
    );
    add_tool(&stack, &vendor, everywhere, json!({})).await;
    assert_eq!(
        code(&stack.call("t", json!({})).await),
        Code::CREDENTIAL_MISSING
    );
    for (kind, expected) in [
        (
            json!({"kind": "header", "name": "X-Key"}),
            "x-key: real-value-1\n",
        ),
        (
            json!({"kind": "query", "name": "key"}),
            "placeholder&key=real-value-1 ",
        ),
        (
            json!({"kind": "basic", "username": "svc"}),
            "authorization: basic c3zjonjlywwtdmfsdwutmq==\n",
        ),
    ] {
        put_credential(&stack, kind).await;
        let seen = result(&stack.call("t", json!({})).await).to_string();
        let got = vendor.take_request_heads();
        assert!(
            got.contains(expected) && !got.replace(expected, "").contains(SECRET_VALUE),
            "{got}"
        );
        assert!(
            seen.contains("****") && !seen.to_lowercase().contains(expected.trim()),
            "{seen}"
        );
    }
    put_credential(&stack, json!({})).await;
    add_tool(
        &stack,
        &vendor,
        &FETCH_WITH_KEY.replace("$AT", "127.0.0.1:$PORT"),
        json!({}),
    )
    .await;
    assert!(
        result(&stack.call("t", json!({})).await)
            .to_string()
            .contains("Bearer toolbus.api.placeholder")
    );
    assert!(!vendor.take_request_heads().contains(SECRET_VALUE));
    add_tool(
        &stack,
        &vendor,
        &FETCH_WITH_KEY.replace("$AT/", "$AT/gzip"),
        json!({}),
    )
    .await;
    assert!(
        stack
            .call("t", json!({}))
            .await
            .error
            .unwrap()
            .message
            .contains("502")
    );

    let untrusted = TlsEchoServer::start();
    stack.workers[0].kill().await;
    let _worker = stack
        .add_node(
            "worker",
            &[(
                "TOOLBUS_ALLOW_PRIVATE",
                &format!("127.0.0.1:{}", untrusted.port),
            )],
        )
        .await;
    add_tool(&stack, &untrusted, FETCH_WITH_KEY, json!({})).await;
    assert_eq!(code(&stack.call("t", json!({})).await), Code::TOOL_FAILED);
    assert_eq!(untrusted.take_request_heads(), String::new());
    put_credential(&stack, json!({"hosts": ["api.example"]})).await;
    assert_eq!(
        code(&stack.call("t", json!({})).await),
        Code::CREDENTIAL_DENIED
    );
}

#[tokio::test]
async fn the_proxy_overwrites_a_short_value_only_as_it_travels_and_the_call_says_so() {
    let vendor = TlsEchoServer::start();
    let stack = start(&vendor).await;
    put_credential(
        &stack,
        json!({"kind": "basic", "username": "svc", "value": "admin"}),
    )
    .await;
    for (option, is_masked) in [(r#"-u "me:$KEY""#, true), ("", false)] {
        add_tool(
            &stack,
            &vendor,
            &format!(r#"curl -sSf {option} -H "X-Is: is_admin" "https://$AT/""#),
            json!({}),
        )
        .await;
        let response = stack.call("t", json!({})).await;
        let seen = result(&response).to_string();
        assert!(
            seen.contains("is_admin") && !seen.contains("c3ZjOmFkbWlu"),
            "{seen}"
        );
        assert_eq!(seen.contains("Basic ************"), is_masked);
        assert_eq!(response.execution_metadata.masked, is_masked);
    }
}

#[tokio::test]
async fn a_users_credential_is_for_that_user_alone_and_so_is_its_cached_result() {
    let vendor = TlsEchoServer::start();
    let stack = start(&vendor).await;
    add_tool(
        &stack,
        &vendor,
        FETCH_WITH_KEY,
        json!({"side_effects": "read", "cache": {"scope": "tenant"}}),
    )
    .await;
    put_credential(&stack, json!({})).await;
    std::fs::write(stack.dir.path().join("value"), "of-the-user\r\n").unwrap();
    stack
        .command_json(&[
            "credential",
            "set",
            "api",
            "--host",
            "localhost",
            "--user",
            "u7",
            "--file",
            "value",
        ])
        .await;
    let acting = stack.new_key(json!({"act_for_users": true})).await;
    for (key, user, sent) in [
        (&acting, "u7", Some("of-the-user\n")),
        (&stack.key, "u7", Some(SECRET_VALUE)),
        (&acting, "u8", None),
    ] {
        let response = stack.call_as(key, "t", json!({"user_id": user})).await;
        let got = vendor.take_request_heads();
        assert!(
            sent.map_or(response.cached, |sent| got.contains(sent)),
            "{user}: {got}"
        );
    }
    let listed = stack
        .command_json(&["credential", "list"])
        .await
        .to_string();
    assert!(
        listed.contains("u7") && !listed.contains(SECRET_VALUE) && !listed.contains("of-the-user")
    );
    stack
        .execute_sql("UPDATE credentials SET user_id = 'u8' WHERE user_id = 'u7'")
        .await;
    stack.command_json(&["credential", "remove", "api"]).await;
    assert_eq!(
        code(&stack.call_as(&acting, "t", json!({"user_id": "u8"})).await),
        Code::CREDENTIAL_MISSING,
        "a moved row does not open"
    );
}

#[tokio::test]
async fn the_master_key_rotates_while_calls_go_on() {
    let vendor = TlsEchoServer::start();
    let mut stack = start(&vendor).await;
    put_credential(&stack, json!({})).await;
    let trigger = json!({"tool_id": "echo", "cron": "0 0 29 2 *"});
    stack.admin_request("PUT", "/v1/triggers/t", trigger).await;
    add_tool(
        &stack,
        &vendor,
        FETCH_WITH_KEY,
        json!({"side_effects": "read"}),
    )
    .await;
    let token = stack
        .http
        .mint_token(&Default::default())
        .await
        .unwrap()
        .token;
    let first = stack
        .call_as(&token, "t", json!({"invocation_id": "first"}))
        .await;
    let old = stack.env["TOOLBUS_MASTER_KEY"].clone();
    let new = new_master_key();
    std::fs::write(stack.dir.path().join("new"), format!("{new}\n")).unwrap();
    stack.command_json(&["master-key", "add", "new"]).await;
    assert!(
        !stack
            .command(&["master-key", "rotate"])
            .await
            .status
            .success(),
        "it would end the new key"
    );
    stack.env.insert("TOOLBUS_MASTER_KEY".into(), new);

    let mut calls = 0;
    let mut replacements = Vec::new();
    let keep_calling = async {
        loop {
            assert_success(&stack.call_as(&token, "t", json!({})).await);
            calls += 1;
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    };
    let rotate = async {
        replacements.extend([
            stack.add_node("coordinator", &[]).await,
            stack.add_node("worker", &[]).await,
        ]);
        assert!(
            !stack
                .command(&["master-key", "rotate"])
                .await
                .status
                .success(),
            "the old key is still in use"
        );
        for node in [&stack.coordinator, &stack.workers[0]] {
            node.signal(rustix::process::Signal::TERM);
            node.wait_for_exit().await;
        }
        eventually("it rotates", async || {
            stack
                .command(&["master-key", "rotate"])
                .await
                .status
                .success()
        })
        .await;
    };
    tokio::select! {
        () = rotate => {}
        () = keep_calling => {}
    }
    assert!(calls > 0 && vendor.take_request_heads().matches(SECRET_VALUE).count() > calls);
    assert_eq!(
        stack
            .call_as(&token, "t", json!({"invocation_id": "first"}))
            .await
            .result,
        first.result
    );
    assert!(
        toolbus_client::Http::new(&replacements[0].url, &stack.key)
            .unwrap()
            .verify_audit(None)
            .await
            .unwrap()
            .ok
    );
    assert!(
        !stack
            .spawn_node("worker", &[("TOOLBUS_MASTER_KEY", &old)])
            .wait_for_exit()
            .await
            .success()
    );
    let generation =
        "SELECT least(get_byte(c.sealed, 2), get_byte(t.sealed, 2)) FROM credentials c, triggers t";
    assert_eq!(
        sqlx::query_scalar::<_, i32>(generation)
            .fetch_one(&mut stack.database().await)
            .await
            .unwrap(),
        1
    );
}
