//! `toolbus master-key`. It works on the database directly, so no master key crosses the HTTP API.

use std::process::ExitCode;

use anyhow::Context;
use serde_json::json;
use toolbus_cli_support::options::DirectAccessArgs;
use toolbus_cli_support::output::{Printer, note, say};
use toolbus_infra::crypto::vault::Vault;
use toolbus_infra::postgres::keyring::KeyRotation;

use super::invoke::read_text;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    master: DirectAccessArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Let processes run with a new master key as well as with TOOLBUS_MASTER_KEY
    Add {
        /// Holds 32 bytes in base64, as `openssl rand -base64 32` prints; `-` for stdin
        file: String,
    },
    /// Retire every master key but TOOLBUS_MASTER_KEY, start a new data key, and encrypt the
    /// credentials under it
    Rotate,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let (endpoints, vault) = args.master.endpoints_and_vault()?;
    let mut keyring = KeyRotation::open(&endpoints, &vault).await?;
    match args.action {
        Action::Add { file } => {
            keyring
                .add_master_key(
                    &Vault::new(&read_text(&file)?)
                        .context("the new key must be 32 bytes in base64")?,
                )
                .await?;
            printer.show(&json!({"added": true}), |_| {
                say!(
                    "Both keys work now. Restart each process with the new one, then run \
                     `toolbus master-key rotate` with it."
                );
            })
        }
        Action::Rotate => {
            note!("This takes about ten seconds, and calls go on meanwhile.");
            let (generation, credentials) = keyring.rotate().await?;
            let report = json!({"generation": generation, "credentials": credentials});
            printer.show(&report, |_| {
                say!(
                    "Only this master key works now. Data key {generation} is in use, and holds \
                     {credentials} credentials."
                );
            })
        }
    }
}
