//! Tools' files on this worker's disk. A folder is written once, and removed when it is neither cached nor in use.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use moka::sync::Cache;
use toolbus_backplane::catalog::Definition;
use toolbus_backplane::store::{Store, tools};
use toolbus_schemas::manifest::Files;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

const DISK_BYTES: u64 = 1 << 30;
const BYTES_PER_FILE: usize = 4096;

pub(crate) struct Folder {
    pub path: PathBuf,
    bytes: u32,
}

impl Drop for Folder {
    fn drop(&mut self) {
        // What is left goes with the runner's folder.
        let _ = fs::remove_dir_all(&self.path);
    }
}

pub(super) struct Folders {
    cache: Cache<Uuid, Arc<Folder>>,
    /// One download at a time, so that a burst of first calls holds one copy in memory.
    fetching: tokio::sync::Mutex<()>,
}

impl Default for Folders {
    fn default() -> Self {
        let cache = Cache::builder().max_capacity(DISK_BYTES).weigher(|_, folder: &Arc<Folder>| folder.bytes).build();
        Self { cache, fetching: tokio::sync::Mutex::default() }
    }
}

impl Folders {
    pub(super) async fn get(&self, store: &Store, parent: &Path, tool: &Definition) -> Result<Arc<Folder>, CallError> {
        // A cleaner of temporary files may have removed it.
        let cached = || self.cache.get(&tool.id).filter(|folder| folder.path.is_dir());
        if let Some(folder) = cached() {
            return Ok(folder);
        }
        let _alone = self.fetching.lock().await;
        if let Some(folder) = cached() {
            return Ok(folder);
        }
        let files = store.persist(|| tools::files(store, tool.id)).await.ok().flatten();
        let files = files.ok_or_else(|| CallError::new(Code::TOOL_REMOVED, "the tool has been removed"))?;
        let path = parent.join(Uuid::new_v4().to_string());
        let written =
            tokio::task::spawn_blocking(move || write(path, &files)).await.map_err(io::Error::other).flatten();
        let folder = Arc::new(written.map_err(|error| {
            CallError::new(
                Code::NO_SANDBOX,
                format!("the worker cannot write the tool's files to its $TMPDIR: {error}"),
            )
        })?);
        self.cache.insert(tool.id, Arc::clone(&folder));
        Ok(folder)
    }
}

/// Modes are set outright, whatever the umask: the tool runs as another user, and any file may be its command.
fn write(path: PathBuf, files: &Files) -> io::Result<Folder> {
    let mut folder = Folder { path, bytes: BYTES_PER_FILE as u32 };
    fs::create_dir(&folder.path)?;
    let open_up = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o755));
    open_up(&folder.path)?;
    for (name, content) in files {
        let (path, bytes) = (folder.path.join(name), content.bytes().map_err(io::Error::other)?);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(&path, &bytes)?;
        path.ancestors().take_while(|each| *each != folder.path).try_for_each(open_up)?;
        folder.bytes += (bytes.len() + BYTES_PER_FILE) as u32;
    }
    Ok(folder)
}
