//! What an operator uses: the console, events, metrics, traces, deployments, backups and changes.

mod backup;
mod changes;
#[cfg(feature = "system-tests")]
mod console;
mod deployment;
mod events;
mod metrics;
#[cfg(feature = "system-tests")]
mod monitoring;
mod retention;
mod snapshots;
mod tls;
mod traces;
mod upgrade;

use std::path::{Path, PathBuf};

use tokio::process::Command;

use crate::support::Stack;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// What a program that must succeed prints.
async fn succeeds(command: &mut Command) -> String {
    let output = command.kill_on_drop(true).output().await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{command:?}:\n{printed}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    printed
}

impl Stack {
    /// The URL of a new and empty one.
    async fn another_database(&self) -> String {
        self.execute_sql(&format!("CREATE DATABASE {}_2", self.topology.namespace))
            .await;
        format!("{}_2", self.postgres_url)
    }

    async fn printed(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).await;
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }
}
