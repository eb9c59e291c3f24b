//! What a tool needs on this machine's disk: its files, and its packages or image.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use toolbus_packages::{Environment, PinnedEnvironment};
use toolbus_schemas::manifest::{Files, Language, Program};
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use super::{Sandbox, host};

const BYTES_PER_FILE: usize = 4096;
/// A disk counts as full when its free share is under one part in this many, unless what is free
/// still reaches the amounts below.
const LOW_SPACE_DIVISOR: u64 = 20;
const ENOUGH_FREE_BYTES: u64 = 64 << 20;
const ENOUGH_FREE_INODES: u64 = 1000;

/// A version of a tool that is ready on disk.
pub struct StagedTool {
    /// Tells this copy from every other, of any tool or version.
    pub(super) id: Uuid,
    pub(crate) bundle: Arc<StagedBundle>,
}

/// Files and an environment, which the tools of a project share. While this lives, the files stay
/// and the environment is not evicted.
pub struct StagedBundle {
    pub(super) folder: TempFolder,
    /// The host of a `python` or `node` tool, and its language.
    pub(super) host: Option<(TempFolder, Language)>,
    pub(super) environment: Option<Environment>,
    /// The size of the files.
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
        mut files: Files,
        pinned: Option<&PinnedEnvironment>,
    ) -> Result<Arc<StagedBundle>, CallError> {
        if program
            .handler()
            .is_some_and(|handler| handler.language == Language::Node)
        {
            host::add_node_sdk(&mut files);
        }
        let (folder, mut bytes) = self.write_folder(files).await?;
        let mut host = None;
        if let Some(handler) = program.handler() {
            let (host_folder, host_bytes) =
                self.write_folder(host::files(handler.language)).await?;
            host = Some((host_folder, handler.language));
            bytes += host_bytes;
        }
        let environment = match pinned {
            Some(pinned) => Some(self.environments.install(program, pinned).await?),
            None => None,
        };
        let bundle = StagedBundle {
            folder,
            host,
            environment,
            bytes,
        };
        bundle
            .link_node_modules()
            .map_err(TempFolder::write_error)?;
        Ok(bundle.into())
    }

    async fn write_folder(&self, files: Files) -> Result<(TempFolder, u32), CallError> {
        let folder = self.new_folder()?;
        let written = tokio::task::spawn_blocking(move || {
            folder.write_files(&files).map(|bytes| (folder, bytes))
        });
        written
            .await
            .map_err(io::Error::other)
            .flatten()
            .map_err(TempFolder::write_error)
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

impl From<Arc<StagedBundle>> for StagedTool {
    fn from(bundle: Arc<StagedBundle>) -> Self {
        let id = Uuid::new_v4();
        Self { id, bundle }
    }
}

impl StagedBundle {
    /// Returns false if the files are gone, as when a cleaner of temporary files has removed them.
    pub(crate) fn is_intact(&self) -> bool {
        self.folder.0.is_dir()
            && self.host.iter().all(|(folder, _)| folder.0.is_dir())
            && self
                .environment
                .iter()
                .all(|environment| environment.path.is_dir())
    }

    /// Returns the command that runs one of the host's modules. It is empty if there is no host.
    pub fn host_command(&self, module: &str, settings: &Value) -> Vec<String> {
        let command = |(folder, language): &(TempFolder, Language)| {
            host::command(&folder.0, *language, module, settings)
        };
        self.host.as_ref().map(command).unwrap_or_default()
    }

    /// Node's `import` looks nowhere but in `node_modules`. A package that the tool brings in its
    /// own files is kept.
    fn link_node_modules(&self) -> io::Result<()> {
        let own = self.folder.0.join("node_modules");
        let installed = (self.environment.as_ref())
            .map(|environment| environment.path.join("node_modules"))
            .filter(|path| path.is_dir());
        let Some((_, Language::Node)) = &self.host else {
            return installed.map_or(Ok(()), |installed| link_unless_taken(&installed, &own));
        };
        for package in installed
            .map(fs::read_dir)
            .transpose()?
            .into_iter()
            .flatten()
        {
            let package = package?;
            link_unless_taken(&package.path(), &own.join(package.file_name()))?;
        }
        Ok(())
    }
}

fn link_unless_taken(target: &Path, link: &Path) -> io::Result<()> {
    match std::os::unix::fs::symlink(target, link) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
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
