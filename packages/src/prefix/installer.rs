//! Runs `uv` or `npm` within limits of time and size. It inherits only this process's proxy,
//! certificate and index variables.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{env, io};

use tokio::io::AsyncReadExt;
use tokio::process::Command;
use walkdir::WalkDir;

use crate::cache::run_blocking;
use crate::{Error, Result, tree};

pub(super) const RESOLVE_TIMEOUT: Duration = Duration::from_secs(300);
pub(super) const UNPACK_TIMEOUT: Duration = Duration::from_secs(20 * 60);
const SIZE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const MAX_MESSAGE_BYTES: u64 = 16 << 10;
const INHERITED_VARIABLES: &[&str] = &[
    "ALL_PROXY",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
    "all_proxy",
    "https_proxy",
    "http_proxy",
    "no_proxy",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_REGISTRY",
    "npm_config_registry",
];
/// The errors of npm that a retry would only repeat.
const NPM_PERMANENT_ERRORS: [&str; 6] = [
    "code E404",
    "code ETARGET",
    "code ERESOLVE",
    "code EALLOW",
    "code EBADPLATFORM",
    "code EUNSUPPORTEDPROTOCOL",
];

/// Builds an installer's command, to run in `dir`. The caller must set the installer's cache to
/// `dir/cache`.
pub(super) fn command(program: impl AsRef<OsStr>, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .current_dir(dir)
        .env_clear()
        .env("HOME", dir)
        .env("TMPDIR", dir);
    command.envs(
        INHERITED_VARIABLES
            .iter()
            .filter_map(|name| Some((name, env::var_os(name)?))),
    );
    command
}

pub(super) async fn run(
    mut command: Command,
    dir: &Path,
    timeout: Duration,
    wrap_error: fn(Box<dyn std::error::Error + Send + Sync>) -> Error,
) -> Result<()> {
    command
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| wrap_error(error.into()))?;
    let ended = async {
        let mut message = Vec::new();
        if let Some(mut stderr) = child.stderr.take() {
            (&mut stderr)
                .take(MAX_MESSAGE_BYTES)
                .read_to_end(&mut message)
                .await?;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await?;
        }
        io::Result::Ok((
            child.wait().await?,
            String::from_utf8_lossy(&message).trim().to_owned(),
        ))
    };
    let error = tokio::select! {
        ended = ended => match ended {
            Ok((status, _)) if status.success() => return Ok(()),
            Ok((_, message)) if message.contains("No solution found") => Error::NoWheels(message),
            Ok((_, message)) if is_permanent_npm_error(&message) => Error::NoNpmPackages(message),
            Ok((status, message)) => {
                wrap_error(format!("the installer ended with {status}: {message}").into())
            }
            Err(error) => wrap_error(error.into()),
        },
        () = tokio::time::sleep(timeout) => {
            wrap_error(format!("the installer took more than {} s", timeout.as_secs()).into())
        }
        () = until_cache_too_large(dir) => {
            Error::Unsatisfiable(format!("they come to more than {} GiB", tree::MAX_BYTES >> 30))
        }
    };
    let _ = child.kill().await;
    Err(error)
}

fn is_permanent_npm_error(message: &str) -> bool {
    NPM_PERMANENT_ERRORS
        .iter()
        .any(|code| message.contains(code))
}

/// Returns once the installer's cache is over the size limit. Measuring the cache is enough, since
/// the installed files are links to its files, or copies.
async fn until_cache_too_large(dir: &Path) {
    loop {
        tokio::time::sleep(SIZE_CHECK_INTERVAL).await;
        let files = WalkDir::new(dir.join("cache"));
        let size = run_blocking(|| {
            let sizes = files
                .into_iter()
                .flatten()
                .filter_map(|file| Some(file.metadata().ok()?.len()));
            Ok(sizes.fold(0, u64::saturating_add))
        });
        if size.await.is_ok_and(|size| size > tree::MAX_BYTES) {
            return;
        }
    }
}
