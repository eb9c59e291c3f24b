//! Finds or installs a Python for tools that list no packages.

use std::path::{Path, PathBuf};

use toolbus_cli_support::output::note;
use toolbus_packages::{Cache, DEFAULT_PYTHON, Progress};

/// Where a sandbox looks for programs.
const SYSTEM_DIRS: [&str; 3] = ["/usr/local", "/usr", "/"];

fn find(runtime_dirs: &[PathBuf]) -> Option<PathBuf> {
    let dirs = runtime_dirs
        .iter()
        .map(PathBuf::as_path)
        .chain(SYSTEM_DIRS.map(Path::new));
    dirs.map(|dir| dir.join("bin/python3"))
        .find(|python| python.exists())
}

/// Installs Python if none is found, and returns the folder that it was installed in.
pub async fn install_if_missing(runtime_dirs: &[PathBuf]) -> anyhow::Result<Option<PathBuf>> {
    if find(runtime_dirs).is_some() {
        return Ok(None);
    }
    note!("using a Python of our own, since this machine has none");
    Ok(Some(
        Cache::per_user()
            .ensure(&[DEFAULT_PYTHON], Progress::Bar)
            .await?,
    ))
}
