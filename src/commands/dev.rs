//! `toolbus dev`: the whole product on one machine, with nothing installed by hand.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use rustix::process::Signal;
use toolbus_cli_support::dev_folder::{self, Variables};
use toolbus_cli_support::fleet::{self, ChildNode};
use toolbus_cli_support::options::{DEFAULT_LISTEN, ServiceArgs};
use toolbus_cli_support::output::{note, say};
use toolbus_client::Http;
use toolbus_devstack::Services;
use toolbus_infra::crypto::vault;
use toolbus_schemas::api::{Feature, TenantChange};
use toolbus_schemas::manifest::Isolation;
use toolbus_worker::sandbox::{Sandbox, SandboxConfig};

use super::serve;
use crate::embedded::EXAMPLES;
use crate::settings::SandboxArgs;
use crate::tool_source::describe::{CredentialHosts, describe_project};
use crate::tool_source::project::Project;
use crate::tool_source::sandbox::LocalSandbox;

const TENANT: &str = "dev";
/// The version that each tool in `tools/examples` has.
const EXAMPLES_VERSION: &str = "1.2.0";
const EXAMPLE_NAMES: [&str; 4] = ["csv_parser", "fail", "sleep", "text_stats"];
const DRAIN_SECONDS: &str = "3";
const STOP_GRACE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(
    after_help = "Every other TOOLBUS_* variable is passed on to the coordinator and the workers."
)]
pub struct Args {
    /// Where the data is kept [default: ~/.local/share/toolbus/dev]
    #[arg(long, env = "TOOLBUS_DIR")]
    dir: Option<PathBuf>,
    /// The HTTP address [default: 127.0.0.1:7070, or a free port if that is taken]
    #[arg(long, env = "TOOLBUS_LISTEN")]
    listen: Option<String>,
    #[arg(long, env = "TOOLBUS_WORKERS", default_value_t = 2)]
    workers: u8,
    #[command(flatten)]
    services: ServiceArgs,
    #[command(flatten)]
    sandbox: SandboxArgs,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let dir = std::path::absolute(args.dir.clone().unwrap_or_else(dev_folder::default_dir))?;
    let made = std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&dir);
    made.with_context(|| format!("cannot make {}", dir.display()))?;
    let mut saved = dev_folder::read_variables(&dir.join("keys"))?;
    let (services, mut env) = use_or_start_services(&args.services, &dir, &mut saved).await?;
    let listen = listen_address(args.listen.as_deref())?;
    for (name, generate) in [
        ("TOOLBUS_ADMIN_KEY", vault::new_api_key as fn() -> String),
        ("TOOLBUS_MASTER_KEY", vault::new_master_key),
    ] {
        let key = std::env::var(name).unwrap_or_else(|_| {
            saved
                .entry(name.to_owned())
                .or_insert_with(generate)
                .clone()
        });
        env.insert(name.to_owned(), key);
    }
    dev_folder::write_variables(&dir.join("keys"), &saved)?;

    let child_env = child_environment(&args.sandbox.for_development().await?, &env);
    let mut nodes = vec![ChildNode::start(
        "coordinator",
        "coordinator".to_owned(),
        listen,
        &child_env,
        &dir,
    )?];
    nodes[0].wait_until_ready().await?;
    for number in 1..=args.workers {
        nodes.push(ChildNode::start(
            "worker",
            format!("worker-{number}"),
            None,
            &child_env,
            &dir,
        )?);
    }
    let url = nodes[0].url.clone();
    let key = tenant_key(&url, &env["TOOLBUS_ADMIN_KEY"], saved.get("TOOLBUS_KEY")).await?;
    saved.insert("TOOLBUS_KEY".to_owned(), key.clone());
    dev_folder::write_variables(&dir.join("keys"), &saved)?;
    switch_on_code(&Http::new(&url, &key)?).await?;
    if let Err(error) = register_examples(&Http::new(&url, &key)?, &args.sandbox).await {
        note!("warning: the example tools are not registered: {error:#}");
    }
    if let Err(error) = Sandbox::start(&std::env::current_exe()?, args.sandbox.config())
        .tiers
        .choose(None)
    {
        note!("warning: sandboxed tools will be refused with {error}");
    }
    for worker in &nodes[1..] {
        worker.wait_until_ready().await?;
    }
    if let Some(services) = services.as_ref().filter(|_| !dir.join("env").exists()) {
        // Without this flush, the broker would lose its newly declared queues if it were killed
        // now.
        tokio::task::block_in_place(|| services.flush_queue_names())?;
    }
    let link = Http::new(&url, &key)?
        .sign_in_link(Some(env["TOOLBUS_ADMIN_KEY"].clone()))
        .await?
        .url;
    env.extend([
        ("TOOLBUS_URL".to_owned(), url.clone()),
        ("TOOLBUS_KEY".to_owned(), key),
    ]);
    dev_folder::write_variables(&dir.join("env"), &env)?;

    let stop = serve::cancel_on_signal()?;
    print_welcome(&url, &link, &dir, args.dir.is_some())?;
    stop.run_until_cancelled(run_restart_loop(&mut nodes)).await;
    note!("stopping");
    tokio::task::spawn_blocking(move || {
        for node in &nodes {
            _ = node.process.signal(Signal::TERM);
        }
        for node in &nodes {
            _ = node.process.wait(STOP_GRACE);
        }
        drop((nodes, services));
    })
    .await?;
    Ok(ExitCode::SUCCESS)
}

/// Uses the user's services if all three URLs are set, and otherwise starts private ones. Also
/// returns the variables that point to them.
async fn use_or_start_services(
    args: &ServiceArgs,
    dir: &Path,
    saved: &mut Variables,
) -> anyhow::Result<(Option<Services>, Variables)> {
    let named = [
        ("AMQP_URL", &args.amqp_url),
        ("POSTGRES_URL", &args.postgres_url),
        ("REDIS_URL", &args.redis_url),
    ];
    let mut env = defined_variables(named);
    // In a shell that has sourced this folder's `env` file, the URLs point to the private services,
    // which still have to be started.
    let urls_are_private =
        args.amqp_url.is_some() && args.amqp_url.as_ref() == saved.get("PRIVATE_AMQP_URL");
    let mut private = None;
    if env.len() < named.len() || urls_are_private {
        if !env.is_empty() && !urls_are_private {
            note!(
                "warning: using private services, since only some of AMQP_URL, POSTGRES_URL and \
                 REDIS_URL are set"
            );
        }
        note!(
            "starting RabbitMQ, PostgreSQL and Redis in {}",
            dir.display()
        );
        env = fleet::url_variables(
            private
                .insert(fleet::start_services(dir, false, true).await?)
                .urls(),
        );
        saved.insert("PRIVATE_AMQP_URL".to_owned(), env["AMQP_URL"].clone());
    }
    env.extend(defined_variables([
        ("TOOLBUS_NAMESPACE", &args.namespace),
        ("TOOLBUS_REQUESTS_EXCHANGE", &args.requests_exchange),
        ("TOOLBUS_RESPONSES_EXCHANGE", &args.responses_exchange),
        ("TOOLBUS_EVENTS_EXCHANGE", &args.events_exchange),
    ]));
    Ok((private, env))
}

fn defined_variables<const N: usize>(variables: [(&str, &Option<String>); N]) -> Variables {
    variables
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value.clone()?)))
        .collect()
}

/// Chooses the coordinator's address. Returns `None`, meaning any free port, if the default address
/// is taken.
fn listen_address(asked: Option<&str>) -> anyhow::Result<Option<String>> {
    match (
        std::net::TcpListener::bind(asked.unwrap_or(DEFAULT_LISTEN)),
        asked,
    ) {
        (Ok(listener), _) => Ok(Some(listener.local_addr()?.to_string())),
        (Err(error), Some(asked)) => {
            Err(error).with_context(|| format!("cannot listen on {asked}"))
        }
        (Err(_), None) => Ok(None),
    }
}

/// Builds the environment of the coordinator and the workers.
fn child_environment(sandbox: &SandboxArgs, env: &Variables) -> Variables {
    let defaults = [
        ("TOOLBUS_DEFAULT_TENANT", TENANT),
        ("TOOLBUS_DRAIN_SECONDS", DRAIN_SECONDS),
    ];
    let mut variables: Variables = defaults
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    let own = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    variables
        .extend(own.filter(|(name, _)| name.starts_with("TOOLBUS_") || name.starts_with("AWS_")));
    variables.extend(env.clone());
    variables.extend(sandbox.variables());
    variables
}

/// Returns the key from the previous start, or a new one if that key has been revoked or belongs to
/// another database.
async fn tenant_key(url: &str, admin_key: &str, saved: Option<&String>) -> anyhow::Result<String> {
    match saved {
        Some(key) if Http::new(url, key)?.tool("echo", None).await.is_ok() => Ok(key.clone()),
        _ => fleet::new_admin_key(&Http::new(url, admin_key)?, TENANT).await,
    }
}

/// Switches the feature `code` on, unless the user has switched it off.
async fn switch_on_code(http: &Http) -> anyhow::Result<()> {
    let settings = http.tenant_settings().await?;
    if !settings.features.contains_key(&Feature::Code) {
        let change = TenantChange {
            features: Some(Some([(Feature::Code, Some(true))].into())),
            ..TenantChange::default()
        };
        http.change_tenant_settings(&change).await?;
    }
    Ok(())
}

/// Registers the bundled examples. A tool that the user has registered or removed under an
/// example's name is left alone.
async fn register_examples(http: &Http, sandbox: &SandboxArgs) -> anyhow::Result<()> {
    let mut missing = Vec::new();
    for name in EXAMPLE_NAMES {
        if http.tool(name, Some(EXAMPLES_VERSION)).await.is_err() {
            missing.push(name);
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    EXAMPLES.extract(folder.path())?;
    let project = Project::at(folder.path())?.context("they declare no tool")?;
    // This code is ours, so it may be imported on a machine that has no sandbox.
    let mut sandbox = LocalSandbox::new(SandboxConfig {
        min_isolation: Isolation::None,
        ..sandbox.config()
    });
    let mut bundle = describe_project(&mut sandbox, &project, &CredentialHosts::new())
        .await?
        .bundle;
    bundle
        .tools
        .retain(|tool| missing.contains(&tool.tool_id.as_str()));
    http.register_bundle(&bundle).await?;
    Ok(())
}

/// Gives this program a path in `dir`, and returns it. Its own path may be in a cache, as under
/// `uvx`, or in a build folder, and must not end up in anybody's settings.
fn keep_executable(dir: &Path) -> std::io::Result<PathBuf> {
    let own = std::env::current_exe()?;
    let folder = dir.join("bin");
    std::fs::create_dir_all(&folder)?;
    // An MCP client may be running the earlier copy, which can be replaced but not written to.
    let staging = tempfile::tempdir_in(&folder)?;
    let fresh = staging.path().join("toolbus");
    if std::fs::hard_link(&own, &fresh).is_err() {
        std::fs::copy(&own, &fresh)?;
    }
    let kept = folder.join("toolbus");
    std::fs::rename(fresh, &kept)?;
    Ok(kept)
}

fn print_welcome(url: &str, link: &str, dir: &Path, is_chosen_dir: bool) -> anyhow::Result<()> {
    let shell = |path: &Path| dev_folder::shell_quote(&path.to_string_lossy());
    let executable = keep_executable(dir).context("cannot put toolbus in the folder of `dev`")?;
    let mut setup = format!(
        "  alias toolbus={}\n",
        dev_folder::shell_quote(&shell(&executable))
    );
    if is_chosen_dir {
        setup.push_str(&format!("  export TOOLBUS_DIR={}\n", shell(dir)));
    }
    let snippet = serde_json::json!({
        "mcpServers": {
            "toolbus": {
                "command": executable.to_string_lossy(),
                "args": ["mcp", "serve", "--dir", dir.to_string_lossy()],
            },
        },
    });
    say!(
        "ready at {url}\n\n\
         This link signs in to the console once, and `toolbus console` prints another:\n  \
         {link}\n\n\
         Try, in another terminal:\n\
         {setup}  toolbus invoke csv_parser text=$'name,city\\nAda,London'\n  \
         toolbus tool list\n  \
         toolbus tool init my_tool && toolbus tool add my_tool\n\n\
         To give these tools to an MCP client, paste this into its settings, or point it at \
         {url}/mcp with a key:\n  \
         {snippet}\n\n\
         Addresses and keys are in {}, and logs in {}.\n\
         Ctrl-C stops everything and keeps the data.",
        dir.join("env").display(),
        dir.join("logs").display(),
    );
    Ok(())
}

async fn run_restart_loop(nodes: &mut [ChildNode]) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        for node in &mut *nodes {
            if let Some(status) = node.process.try_wait() {
                note!("the {} ended ({status}); starting it again", node.name);
                node.restart()
                    .unwrap_or_else(|error| note!("warning: {error:#}"));
            }
        }
    }
}
