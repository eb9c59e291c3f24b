//! `toolbus dead`. It reads the dead-letter queue directly from the broker, and needs the master
//! key to decrypt the messages.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use toolbus_cli_support::options::DirectAccessArgs;
use toolbus_cli_support::output::{Printer, format_time, note, print_table, say};
use toolbus_core::redaction::masking;
use toolbus_infra::amqp::dead_letters::{DeadLetter, DeadLetterReader};
use toolbus_infra::amqp::{Broker, BrokerConnection, Publisher};
use toolbus_infra::health::Health;
use toolbus_infra::postgres::keyring::KeyRotation;
use toolbus_schemas::excerpt;
use uuid::Uuid;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    master: DirectAccessArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the messages, oldest first
    List {
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Print one message, with its keys hidden
    Show {
        id: Uuid,
        /// Print the keys too, to make a copy that can be fixed and replayed
        #[arg(long)]
        reveal: bool,
    },
    /// Publish messages again, with their reply addresses, and remove them
    Replay {
        #[command(flatten)]
        selector: MessageSelector,
        /// Publish this file's content in place of the message's own
        #[arg(long, conflicts_with = "all")]
        body: Option<PathBuf>,
    },
    /// Remove messages
    Drop(MessageSelector),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct MessageSelector {
    id: Option<Uuid>,
    #[arg(long)]
    all: bool,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let (endpoints, vault) = args.master.endpoints_and_vault()?;
    if let Err(error) = KeyRotation::open(&endpoints, &vault).await {
        note!(
            "warning: what was sealed after a rotation of the master key cannot be opened: {error}"
        );
    }
    let broker = Broker::new(&endpoints)?;
    let link = BrokerConnection::open(&broker, "dead queue").await?;
    let reader = DeadLetterReader::new(&link, broker.topology(), vault).await?;
    let outcome = match args.action {
        Action::List { limit } => list(reader, limit, printer).await,
        Action::Show { id, reveal } => show(reader, id, reveal, printer).await,
        Action::Drop(selector) => {
            remove(reader, &selector, async |_| Ok(()), "dropped", printer).await
        }
        Action::Replay { selector, body } => {
            let body = body
                .map(|path| {
                    std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
                })
                .transpose()?;
            let publisher = Publisher::default();
            let _connection = tokio::spawn(publisher.clone().run_connection_loop(
                broker.clone(),
                Health::default().required_check("publishing"),
            ));
            tokio::time::timeout(
                std::time::Duration::from_secs(15),
                publisher.until_connected(),
            )
            .await?;
            let replay = async |letter: DeadLetter| {
                let letter = DeadLetter {
                    body: body.clone().unwrap_or(letter.body),
                    ..letter
                };
                let is_taken = publisher
                    .publish_mandatory(&[], &[letter.to_replay_message(broker.topology())])
                    .await?;
                ensure!(
                    is_taken,
                    "the broker did not take {}, which stays in the dead queue",
                    letter.id
                );
                Ok(())
            };
            remove(reader, &selector, replay, "replayed", printer).await
        }
    };
    link.close().await;
    outcome
}

async fn list(
    mut reader: DeadLetterReader,
    limit: usize,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let mut letters = Vec::new();
    let mut undecryptable = 0;
    while letters.len() < limit
        && let Some(entry) = reader.next().await?
    {
        match entry.letter {
            Some(letter) => letters.push(DeadLetter {
                body: Vec::new(),
                ..letter
            }),
            None => undecryptable += 1,
        }
    }
    if undecryptable > 0 {
        note!("warning: this master key does not open {undecryptable} of the messages");
    }
    printer.show(&json!({"items": letters}), |_| {
        let row = |letter: &DeadLetter| {
            let reason = excerpt(&letter.error.to_string(), 100).into_owned();
            [
                letter.id.to_string(),
                format_time(letter.died_at),
                letter.bytes.to_string(),
                reason,
            ]
        };
        print_table(["ID", "TIME", "BYTES", "REASON"], letters.iter().map(row));
    })
}

async fn show(
    mut reader: DeadLetterReader,
    id: Uuid,
    reveal: bool,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    while let Some(entry) = reader.next().await? {
        let Some(letter) = entry.letter.filter(|letter| letter.id == id) else {
            continue;
        };
        let body = String::from_utf8_lossy(&letter.body);
        let body = if reveal {
            body.into_owned()
        } else {
            masking::mask_api_keys(&body)
        };
        let mut shown = json!(letter);
        shown["body"] = json!(body);
        return printer.show(&shown, |_| {
            note!(
                "{} on {}\n{}",
                format_time(letter.died_at),
                letter.routing_key,
                letter.error
            );
            say!("{body}");
        });
    }
    anyhow::bail!("the dead queue holds no message {id}")
}

async fn remove(
    mut reader: DeadLetterReader,
    selector: &MessageSelector,
    before_removal: impl AsyncFn(DeadLetter) -> anyhow::Result<()>,
    verb: &str,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let mut count = 0;
    while (selector.all || count == 0)
        && let Some(mut entry) = reader.next().await?
    {
        if let Some(letter) = entry
            .letter
            .take()
            .filter(|letter| selector.all || selector.id == Some(letter.id))
        {
            before_removal(letter).await?;
            entry.remove().await?;
            count += 1;
        }
    }
    ensure!(
        selector.all || count > 0,
        "the dead queue holds no message {}",
        selector.id.unwrap_or_default()
    );
    printer.show(&json!({verb: count}), |_| say!("{verb} {count}"))
}
