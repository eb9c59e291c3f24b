//! Removes what no tool has used for a while. Never touches `prefixes/`, and never waits for a
//! lock.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::cache::{DIR_LOCK_FILE, run_blocking};
use crate::environment_dir::{self, FILES_DIR, IN_USE_FILE};
use crate::{Cache, Error, Result, tree};

/// This is far longer than pinning may take.
const MAX_SCRATCH_AGE: Duration = Duration::from_secs(24 * 60 * 60);

impl Cache {
    /// Removes the tools' environments that nobody has used for `unused_for`, and returns how many.
    /// Unpacked packages that no remaining prefix uses are removed too.
    pub async fn evict(&self, unused_for: Duration) -> Result<usize> {
        let root = self.path().to_owned();
        run_blocking(move || {
            let mut evicted = 0;
            for dir in children(&root.join("environments")).filter(|dir| dir.is_dir()) {
                match evict_environment(&dir, unused_for) {
                    Ok(gone) => evicted += usize::from(gone),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => {
                        let dir = dir.display();
                        tracing::warn!(%error, %dir, "could not evict an environment");
                    }
                }
            }
            remove_abandoned_scratch(&root.join("scratch"));
            remove_unused_packages(&root, unused_for)
                .map_err(Error::file(&root.join("packages")))?;
            Ok(evicted)
        })
        .await
    }
}

fn evict_environment(dir: &Path, unused_for: Duration) -> io::Result<bool> {
    let in_use_file = environment_dir::open_in_use_file(dir)?;
    if !try_lock(&in_use_file)? {
        // The environment is in use. Record that now, since a user that is killed cannot record
        // when it stopped.
        in_use_file.set_modified(SystemTime::now())?;
        return Ok(false);
    }
    if !environment_dir::is_still_linked(&in_use_file, dir)
        || !is_older(&dir.join(IN_USE_FILE), unused_for)
    {
        in_use_file.unlock()?;
        return Ok(false);
    }
    let was_installed = dir.join(FILES_DIR).exists();
    environment_dir::clear(dir)?;
    tree::remove(&dir.join(DIR_LOCK_FILE))?;
    fs::remove_file(dir.join(IN_USE_FILE))?;
    // Fails if somebody has just begun to install it again.
    let _ = fs::remove_dir(dir);
    Ok(was_installed)
}

/// A prefix has hard links to a package's files, or copies, so it stays whole whatever is removed
/// here. Only an install in progress needs the package itself, and that holds the lock.
fn remove_unused_packages(root: &Path, unused_for: Duration) -> io::Result<()> {
    let dir_lock = match File::open(root.join("prefixes").join(DIR_LOCK_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        dir_lock => dir_lock?,
    };
    if !try_lock(&dir_lock)? {
        return Ok(());
    }
    let used: HashSet<OsString> = children(&root.join("environments"))
        .map(|dir| dir.join(FILES_DIR))
        .chain(children(&root.join("prefixes")))
        .flat_map(|prefix| children(&prefix.join("conda-meta")))
        .filter_map(|record| Some(record.file_stem()?.to_owned()))
        .collect();
    // Each package is renamed before it is removed, or half a package under its own name could be
    // mistaken for a whole one.
    let trash = root.join("packages/.evicted");
    tree::remove(&trash)?;
    for package in children(&root.join("packages")).filter(|path| path.is_dir()) {
        if package.file_name().is_some_and(|name| !used.contains(name))
            && is_older(&package, unused_for)
        {
            fs::rename(&package, &trash)?;
            tree::remove(&package.with_added_extension("lock"))?;
            tree::remove(&trash)?;
        }
    }
    Ok(())
}

pub(crate) fn remove_abandoned_scratch(scratch: &Path) {
    for dir in children(scratch).filter(|dir| is_older(dir, MAX_SCRATCH_AGE)) {
        let _ = tree::remove(&dir);
    }
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn is_older(path: &Path, age: Duration) -> bool {
    let modified = fs::symlink_metadata(path).and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().unwrap_or_default() >= age)
}

fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}
