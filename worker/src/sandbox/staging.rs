//! What a tool needs on this machine's disk: its files, and its packages or image.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use toolbus_packages::{Environment, PinnedEnvironment};
use toolbus_schemas::manifest::{Files, Program};
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use super::Sandbox;

const BYTES_PER_FILE: usize = 4096;
/// A disk counts as full when its free share is under one part in this many, unless what is free
/// still reaches the amounts below.
const LOW_SPACE_DIVISOR: u64 = 20;
const ENOUGH_FREE_BYTES: u64 = 64 << 20;
const ENOUGH_FREE_INODES: u64 = 1000;

/// A tool that is ready on disk. While this lives, its files stay and its environment is not
/// evicted.
pub struct StagedTool {
    /// Tells this copy from every other, of any tool or version.
    pub(super) id: Uuid,
    pub(super) folder: TempFolder,
    pub(super) environment: Option<Environment>,
    /// The size of the tool's own files.
    pub(crate) bytes: u32,
}

/// A folder that is removed when this is dropped.
pub(crate) struct TempFolder(pub PathBuf);

impl Drop for TempFolder {
    fn drop(&mut self) {
        // Anything that cannot be removed now is removed with the runner's work folder.
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Sandbox {
    pub async fn stage(
        &self,
        program: &Program,
        files: Files,
        pinned: Option<&PinnedEnvironment>,
    ) -> Result<StagedTool, CallError> {
        let folder = self.new_folder()?;
        let written = tokio::task::spawn_blocking(move || {
            folder.write_files(&files).map(|bytes| (folder, bytes))
        });
        let (folder, bytes) = written
            .await
            .map_err(io::Error::other)
            .flatten()
            .map_err(TempFolder::write_error)?;
        let environment = match pinned {
            Some(pinned) => Some(self.environments.install(program, pinned).await?),
            None => None,
        };
        if let Some(modules) = environment
            .as_ref()
            .map(|found| found.path.join("node_modules"))
            .filter(|path| path.is_dir())
        {
            // Node's `import` looks nowhere but in `node_modules`. If the tool brings its own, this
            // fails and that one is kept.
            let _ = std::os::unix::fs::symlink(modules, folder.0.join("node_modules"));
        }
        Ok(StagedTool {
            id: Uuid::new_v4(),
            folder,
            environment,
            bytes,
        })
    }

    /// Returns a message if the disk that holds tools' files and their calls' inputs is nearly
    /// full.
    pub fn scratch_problem(&self) -> Option<String> {
        let disk = rustix::fs::statvfs(self.tiers.runner().ok()?.work_dir()).ok()?;
        let is_low =
            |free: u64, total: u64, enough: u64| free < enough.min(total / LOW_SPACE_DIVISOR);
        let is_full = is_low(
            disk.f_bavail * disk.f_frsize,
            disk.f_blocks * disk.f_frsize,
            ENOUGH_FREE_BYTES,
        ) || is_low(disk.f_favail, disk.f_files, ENOUGH_FREE_INODES);
        is_full.then(|| "the disk of the worker's $TMPDIR is full".to_owned())
    }

    pub(crate) fn new_folder(&self) -> Result<TempFolder, CallError> {
        let path = self
            .tiers
            .runner()?
            .work_dir()
            .join(Uuid::new_v4().to_string());
        fs::create_dir(&path)
            .and_then(|()| TempFolder::make_world_readable(&path))
            .map_err(TempFolder::write_error)?;
        Ok(TempFolder(path))
    }
}

impl StagedTool {
    /// Returns false if the files are gone, as when a cleaner of temporary files has removed them.
    pub(crate) fn is_intact(&self) -> bool {
        self.folder.0.is_dir()
            && self
                .environment
                .iter()
                .all(|environment| environment.path.is_dir())
    }
}

impl TempFolder {
    fn write_files(&self, files: &Files) -> io::Result<u32> {
        let mut total = BYTES_PER_FILE;
        for (name, content) in files {
            let path = self.0.join(name);
            let bytes = content.bytes().map_err(io::Error::other)?;
            path.parent().map(fs::create_dir_all).transpose()?;
            fs::write(&path, &bytes)?;
            path.ancestors()
                .take_while(|each| *each != self.0)
                .try_for_each(Self::make_world_readable)?;
            total += bytes.len() + BYTES_PER_FILE;
        }
        Ok(total as u32)
    }

    /// Sets mode 755 whatever the umask, because the tool may run as another user, and any file may
    /// be its command.
    pub(crate) fn make_world_readable(path: &Path) -> io::Result<()> {
        fs::set_permissions(path, Permissions::from_mode(0o755))
    }

    pub(crate) fn write_error(error: io::Error) -> CallError {
        let message = format!("the worker cannot write the tool's files to its $TMPDIR: {error}");
        // The tool has not started, and another worker or a later moment may have the space.
        CallError {
            retryable: true,
            ..CallError::new(Code::NO_SANDBOX, message)
        }
    }
}
