//! Tokens, redirects and faults, against small servers on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use libtest_mimic::{Failed, Trial};
use toolbus_packages::{Cache, DialRule, EnvironmentSpec, PinnedEnvironment};

use crate::images::{self, ARCHITECTURE, Item, OCI, digest, listing, tar};
use crate::{assert_permanent_error, block_on, install, pin, prefix_from, trials, worker};

pub fn all() -> Vec<Trial> {
    trials![
        the_rule_covers_the_registry_its_token_service_and_redirects,
        a_password_goes_only_to_the_token_service,
        what_a_registry_sends_is_checked,
        references_are_checked_before_anything_is_dialled,
        a_stored_image_keeps_its_meaning,
    ]
    .into()
}

/// A status, headers and a body.
type Reply = (u16, String, Vec<u8>);

struct Server {
    port: u16,
    /// The head of each request.
    seen: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn start(answer: impl Fn(&str) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            port: listener.local_addr().unwrap().port(),
            seen: Arc::default(),
        };
        let seen = Arc::clone(&server.seen);
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = lines
                    .take_while(|line| !line.is_empty())
                    .collect::<Vec<_>>()
                    .join("\n");
                let (status, headers, body) = answer(&head);
                seen.lock().unwrap().push(head);
                let length = body.len();
                let head = format!(
                    "HTTP/1.1 {status} -\r\n{headers}content-length: {length}\r\n\
                     connection: close\r\n\r\n"
                );
                let _ = stream.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        server
    }

    fn saw(&self, text: &str) -> bool {
        self.seen
            .lock()
            .unwrap()
            .iter()
            .any(|head| head.contains(text))
    }

    fn reference(&self) -> String {
        format!("127.0.0.1:{}/team/tool", self.port)
    }
}

/// Serves one image, with `fault` applied to its layer.
fn storage(fault: fn(&mut Vec<u8>)) -> Server {
    let config = images::config(ARCHITECTURE);
    let mut layer = tar(&[Item::File("a", b"1")]);
    let manifest = images::manifest(OCI, &config, std::slice::from_ref(&layer));
    let layer_digest = digest(&layer);
    fault(&mut layer);
    let contents = [
        ("/manifests/".to_owned(), manifest),
        (digest(&config), config),
        (layer_digest, layer),
    ];
    Server::start(
        move |head| match contents.iter().find(|(name, _)| head.contains(name)) {
            Some((_, body)) => (200, String::new(), body.clone()),
            None => (404, String::new(), Vec::new()),
        },
    )
}

/// A registry, the service whose token it wants, and the storage that it redirects to.
fn hub() -> [Server; 3] {
    let tokens = Server::start(|_| (200, String::new(), br#"{"token": "ticket"}"#.to_vec()));
    let storage = storage(|_| {});
    let challenge = format!(
        "www-authenticate: Bearer realm=\"http://127.0.0.1:{}/\",service=\"hub\"\r\n",
        tokens.port
    );
    let location = format!("location: http://127.0.0.1:{}", storage.port);
    let registry = Server::start(move |head| match head.split(' ').nth(1) {
        Some(path) if head.contains("Bearer ticket") => {
            (307, format!("{location}{path}\r\n"), Vec::new())
        }
        _ => (401, challenge.clone(), Vec::new()),
    });
    [registry, tokens, storage]
}

fn the_rule_covers_the_registry_its_token_service_and_redirects() -> Result<(), Failed> {
    let dir = tempfile::tempdir()?;
    let cache = Cache::at(dir.path());
    for refused in 0..3 {
        let servers = hub();
        let reference = servers[0].reference();
        let port = servers[refused].port;
        let rule: DialRule =
            Arc::new(move |host, address| host == "127.0.0.1" && address.port() != port);
        let error =
            block_on(cache.pin_environment(EnvironmentSpec::Image(&reference), &rule)).unwrap_err();
        assert!(
            error.is_denied() && !error.is_transient(),
            "{}",
            error.message_with_causes()
        );
        assert!(!servers[refused].saw(""));

        let pinned = pin(&cache, EnvironmentSpec::Image(&reference))?;
        assert!(
            block_on(cache.ensure_environment(&pinned, &rule))
                .unwrap_err()
                .is_denied()
        );
    }
    Ok(())
}

fn a_password_goes_only_to_the_token_service() -> Result<(), Failed> {
    let dir = tempfile::tempdir()?;
    let cache = Cache::at(dir.path());
    let [registry, tokens, storage] = hub();
    let pinned = pin(&cache, EnvironmentSpec::Image(&registry.reference()))?;
    assert!(
        tokens.saw("/?service=hub&scope=repository%3Ateam%2Ftool%3Apull")
            && !tokens.saw("authorization")
    );

    let file = dir.path().join("config.json");
    let auths = serde_json::json!({"auths": {
        "elsewhere.invalid": {"auth": "d3Jvbmc="},
        format!("http://127.0.0.1:{}/v2/", registry.port): {"username": "me", "password": "pw"},
    }});
    fs::write(&file, auths.to_string())?;
    let root = prefix_from(
        worker(&cache, &pinned)
            .env("TOOLBUS_REGISTRY_AUTH_FILE", file)
            .spawn()?,
    );
    assert_eq!(listing(&root), ["a=1"]);
    assert!(
        tokens.saw("Basic bWU6cHc=") && !registry.saw("Basic") && !storage.saw("authorization")
    );
    Ok(())
}

fn what_a_registry_sends_is_checked() -> Result<(), Failed> {
    let dir = tempfile::tempdir()?;
    let cache = Cache::at(dir.path());
    let fetch = |reference: &str| install(&cache, &pin(&cache, EnvironmentSpec::Image(reference))?);
    assert_permanent_error(
        fetch(&storage(|layer| layer[1536] = b'2').reference()),
        "the registry sent sha256:",
    );
    assert_permanent_error(
        fetch(&storage(|layer| layer.push(0)).reference()),
        "longer than its manifest says",
    );
    assert_permanent_error(
        fetch(&format!("{}@{}", storage(|_| {}).reference(), digest(b""))),
        "the registry sent",
    );

    let always = |status, headers: &str, length| {
        let headers = headers.to_owned();
        fetch(&Server::start(move |_| (status, headers.clone(), vec![b' '; length])).reference())
    };
    assert_permanent_error(always(200, "", 5 << 20), "MiB of JSON");
    assert_permanent_error(always(401, "", 0), "TOOLBUS_REGISTRY_AUTH_FILE");
    // With the dot, it does not count as loopback.
    let plain = format!("location: http://localhost.:{}/\r\n", storage(|_| {}).port);
    assert_permanent_error(always(307, &plain, 0), "without HTTPS");
    for (status, headers) in [(503, ""), (429, ""), (307, "location: /again\r\n")] {
        assert!(
            always(status, headers, 0).unwrap_err().is_transient(),
            "{status}"
        );
    }
    Ok(())
}

fn references_are_checked_before_anything_is_dialled() -> Result<(), Failed> {
    let dir = tempfile::tempdir()?;
    let server = storage(|_| {});
    let base = server.reference();
    for ending in [
        "/../other",
        "/",
        "/Upper",
        ":",
        ":-x",
        ":a?b",
        "#a",
        " ",
        "@sha256:abc",
        "@md5:0",
        "%2f",
    ] {
        assert_permanent_error(
            pin(
                &Cache::at(dir.path()),
                EnvironmentSpec::Image(&format!("{base}{ending}")),
            ),
            "digest",
        );
    }
    for start in ["http://", "me@", "/"] {
        assert_permanent_error(
            pin(
                &Cache::at(dir.path()),
                EnvironmentSpec::Image(&format!("{start}{base}")),
            ),
            "digest",
        );
    }
    assert!(!server.saw(""));
    Ok(())
}

fn a_stored_image_keeps_its_meaning() -> Result<(), Failed> {
    let digest = digest(b"");
    for (short, full) in [
        ("python", "docker.io/library/python"),
        ("team/tool", "docker.io/team/tool"),
        ("index.docker.io/python", "docker.io/library/python"),
        ("localhost/tool", "localhost/tool"),
        ("[::1]:5000/a/b/c", "[::1]:5000/a/b/c"),
    ] {
        let config = serde_json::json!({"platform": "linux/amd64", "env": [["A", "1"]]});
        let json =
            serde_json::json!({"image": {"repository": short, "digest": digest, "config": config}});
        let pinned: PinnedEnvironment = serde_json::from_value(json)?;
        assert_eq!(
            (pinned.summary(), pinned.id()),
            (
                vec![format!("{full}@{digest}")],
                "9e28717a133cb9b62c600292".to_owned()
            )
        );
    }
    Ok(())
}
