//! Against a real registry server, `docker-registry`.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use libtest_mimic::{Failed, Trial};
use reqwest::header::{CONTENT_TYPE, LOCATION};
use tempfile::TempDir;
use toolbus_packages::{Cache, DialRule, EnvironmentSpec};

use crate::images::{self, ARCHITECTURE, Item, MediaTypes, OCI, digest, gzip, listing, tar};
use crate::{assert_permanent_error, block_on, install, pin, trials, wait_until};

const DOCKER: MediaTypes = [
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
];

pub fn all() -> Vec<Trial> {
    trials![a_pinned_image_outlives_its_tag_and_its_registry].into()
}

fn a_pinned_image_outlives_its_tag_and_its_registry() -> Result<(), Failed> {
    for media_types in [DOCKER, OCI] {
        let dir = tempfile::tempdir()?;
        let cache = Cache::at(dir.path());
        let registry = Registry::start();
        let name = format!("{}/team/tool", registry.address);
        let tagged = format!("{name}:stable");

        let ours = registry.push_image(media_types, ARCHITECTURE, b"first");
        let other = registry.push_image(media_types, "mips", b"other");
        let index = images::index(
            media_types,
            &[(Some("mips"), &other), (Some(ARCHITECTURE), &ours)],
        );
        registry.push_manifest("stable", media_types[0], &index);
        let pinned = pin(&cache, EnvironmentSpec::Image(&tagged))?;
        assert_eq!(pinned.summary(), [format!("{name}@{}", digest(&ours))]);

        registry.push_manifest(
            "stable",
            media_types[1],
            &registry.push_image(media_types, ARCHITECTURE, b"second"),
        );
        let moved = pin(&cache, EnvironmentSpec::Image(&tagged))?;
        assert_ne!(moved.id(), pinned.id());
        assert_eq!(
            pin(
                &cache,
                EnvironmentSpec::Image(&format!("{tagged}@{}", digest(&index)))
            )?,
            pinned
        );
        assert_permanent_error(
            pin(&cache, EnvironmentSpec::Image(&format!("{name}:missing"))),
            "404",
        );
        assert_permanent_error(
            pin(
                &cache,
                EnvironmentSpec::Image(&format!("{name}@{}", digest(&other))),
            ),
            "is for linux/mips",
        );

        let nowhere: DialRule = Arc::new(|_, _| false);
        assert!(
            block_on(cache.pin_environment(EnvironmentSpec::Image(&tagged), &nowhere))
                .unwrap_err()
                .is_denied()
        );
        assert!(
            block_on(cache.ensure_environment(&pinned, &nowhere))
                .unwrap_err()
                .is_denied()
        );
        assert_eq!(listing(&install(&cache, &pinned)?.path), ["version=first"]);

        drop(registry);
        assert_eq!(
            listing(&block_on(cache.ensure_environment(&pinned, &nowhere))?.path),
            ["version=first"]
        );
    }
    Ok(())
}

struct Registry {
    process: Child,
    address: String,
    dir: TempDir,
}

impl Registry {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = dir.path().join("config.yml");
        let data = dir.path().join("data");
        let storage = format!(
            "storage: {{filesystem: {{rootdirectory: '{}'}}}}",
            data.display()
        );
        fs::write(
            &config,
            format!("version: 0.1\nhttp: {{addr: '127.0.0.1:0'}}\n{storage}\n"),
        )
        .unwrap();
        let mut command = Command::new("docker-registry");
        command
            .arg("serve")
            .arg(config)
            .stdout(Stdio::null())
            .stderr(File::create(dir.path().join("log")).unwrap());
        let process = command
            .spawn()
            .expect("this test needs Debian's package docker-registry");
        let mut registry = Self {
            process,
            address: String::new(),
            dir,
        };
        wait_until(|| {
            let log = fs::read_to_string(registry.dir.path().join("log")).unwrap();
            assert!(registry.process.try_wait().unwrap().is_none(), "{log}");
            let address = log
                .split_once("listening on ")
                .and_then(|(_, rest)| rest.split_once('"'));
            address
                .map(|(address, _)| registry.address = address.to_owned())
                .is_some()
        });
        registry
    }

    /// Returns its manifest.
    fn push_image(&self, media_types: MediaTypes, architecture: &str, version: &[u8]) -> Vec<u8> {
        let lower = gzip(&tar(&[Item::File("gone", b"")]));
        let upper = gzip(&tar(&[
            Item::File(".wh.gone", b""),
            Item::File("version", version),
        ]));
        let config = images::config(architecture);
        for blob in [&config, &lower, &upper] {
            let upload = self.send(|client| client.post(self.url("blobs/uploads/")));
            let url = format!(
                "{}&digest={}",
                upload[LOCATION].to_str().unwrap(),
                digest(blob)
            );
            self.send(|client| client.put(url).body(blob.clone()));
        }
        let manifest = images::manifest(media_types, &config, &[lower, upper]);
        self.push_manifest(&digest(&manifest), media_types[1], &manifest);
        manifest
    }

    fn push_manifest(&self, name: &str, media_type: &str, json: &[u8]) {
        let url = self.url(&format!("manifests/{name}"));
        self.send(|client| {
            client
                .put(url)
                .header(CONTENT_TYPE, media_type)
                .body(json.to_vec())
        });
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}/v2/team/tool/{path}", self.address)
    }

    fn send(
        &self,
        request: impl FnOnce(reqwest::Client) -> reqwest::RequestBuilder,
    ) -> reqwest::header::HeaderMap {
        let request = request(
            reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .build()
                .unwrap(),
        );
        block_on(async { request.send().await?.error_for_status() })
            .unwrap()
            .headers()
            .clone()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
