//! Runs coordinators and workers as child processes, for `dev`, `bench` and `chaos`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use toolbus_client::Http;
use toolbus_devstack::{Cache, Config, Port, Progress, Services, SupervisedProcess, Urls};
use toolbus_schemas::api::{NewKey, Role};

use crate::dev_folder::Variables;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const LOG_LINES_SHOWN: usize = 10;

pub async fn start_services(
    dir: &Path,
    remove_on_exit: bool,
    restart_on_crash: bool,
) -> anyhow::Result<Services> {
    let config = Config {
        dir: dir.to_owned(),
        launcher: std::env::current_exe()?,
        cache: Cache::per_user(),
        progress: Progress::Bar,
        remove_on_exit,
        restart_on_crash,
    };
    Ok(tokio::task::spawn_blocking(|| Services::start(config)).await??)
}

pub fn url_variables(urls: &Urls) -> Variables {
    let pairs = [
        ("AMQP_URL", &urls.amqp),
        ("POSTGRES_URL", &urls.postgres),
        ("REDIS_URL", &urls.redis),
    ];
    pairs
        .into_iter()
        .map(|(name, url)| (name.to_owned(), url.clone()))
        .collect()
}

/// A coordinator or worker that runs as a child process. It is killed when this is dropped.
pub struct ChildNode {
    pub name: String,
    pub url: String,
    pub process: SupervisedProcess,
    arguments: Vec<String>,
    variables: Vec<(String, String)>,
    executable: PathBuf,
    log: PathBuf,
    _port: Option<Port>,
}

impl ChildNode {
    /// Starts `toolbus ROLE`. Without `listen` it gets a free loopback port.
    pub fn start(
        role: &str,
        name: String,
        listen: Option<String>,
        variables: &Variables,
        dir: &Path,
    ) -> anyhow::Result<Self> {
        let port = if listen.is_none() {
            Some(Port::reserve()?)
        } else {
            None
        };
        let listen = listen
            .unwrap_or_else(|| format!("127.0.0.1:{}", port.as_ref().map_or(0, Port::number)));
        let url = format!(
            "http://{}",
            listen
                .replace("0.0.0.0", "127.0.0.1")
                .replace("[::]", "[::1]")
        );
        let arguments = vec![role.to_owned(), "--listen".to_owned(), listen];
        let variables = Vec::from_iter(variables.clone());
        let executable = std::env::current_exe()?;
        let log = dir.join("logs").join(format!("{name}.log"));
        std::fs::create_dir_all(dir.join("logs"))?;
        let process =
            SupervisedProcess::spawn(&executable, &executable, &arguments, &variables, &log)?;
        Ok(Self {
            name,
            url,
            process,
            arguments,
            variables,
            executable,
            log,
            _port: port,
        })
    }

    /// Kills the process if it is still running, and starts it again with the same arguments.
    pub fn restart(&mut self) -> anyhow::Result<()> {
        self.process.stop(Duration::ZERO);
        self.process = SupervisedProcess::spawn(
            &self.executable,
            &self.executable,
            &self.arguments,
            &self.variables,
            &self.log,
        )?;
        Ok(())
    }

    pub async fn wait_until_ready(&self) -> anyhow::Result<()> {
        let http = Http::new(&self.url, "")?;
        let began = Instant::now();
        loop {
            let readiness = http.readiness().await;
            if self.process.try_wait().is_some() {
                bail!(
                    "the {} stopped. The end of {}:\n{}",
                    self.name,
                    self.log.display(),
                    self.log_tail()
                );
            }
            match readiness {
                Ok(readiness) if readiness.ready => return Ok(()),
                Ok(readiness) if began.elapsed() > START_TIMEOUT => {
                    bail!("the {} is not ready: {:#?}", self.name, readiness.checks)
                }
                Err(error) if began.elapsed() > START_TIMEOUT => {
                    return Err(error).context(self.name.clone());
                }
                _ => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    fn log_tail(&self) -> String {
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
    }
}

/// Creates an admin key for the tenant, and the tenant itself if it is new.
pub async fn new_admin_key(operator: &Http, tenant_id: &str) -> anyhow::Result<String> {
    let tenant_id = Some(tenant_id.parse().map_err(anyhow::Error::msg)?);
    let new = NewKey {
        tenant_id,
        role: Role::Admin,
        agent_did: None,
        project_id: None,
        user_id: None,
        act_for_users: false,
        tools: None,
        expires_in_seconds: None,
        limits: None,
        permissions: None,
    };
    operator
        .create_key(&new)
        .await?
        .key
        .context("the coordinator gave no key")
}
