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

use crate::support::{CHECKOUT, Stack, stdout_of};

fn repository_path(path: &str) -> PathBuf {
    Path::new(CHECKOUT).join(path)
}

impl Stack {
    /// Creates an empty database, and returns its URL.
    async fn create_database(&self) -> String {
        self.execute_sql(&format!("CREATE DATABASE {}_2", self.topology.namespace))
            .await;
        format!("{}_2", self.postgres_url)
    }

    async fn command_stdout(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).await;
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }
}
