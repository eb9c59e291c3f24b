//! Clones the parts of the host's file tree that a sandbox sees, ready to be mounted in its root.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::layout::{HOST_DIR, RUNSC, TOOL_DIR};
use crate::linux::host::{
    self, DEVICES, SystemFiles, check_target, mount_failure, open_mount, open_path,
};
use crate::linux::sys::{self, MountScope};
use crate::protocol::{SetupFailure, Spec, Tier};

/// A clone of a part of the host's file tree, restricted but not yet attached anywhere.
pub(super) struct DetachedMount {
    pub(super) target: PathBuf,
    pub(super) tree: OwnedFd,
    pub(super) kind: MountKind,
    is_folder: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MountKind {
    ReadOnly,
    Writable,
    Device,
}

pub(super) fn open_system(system: &SystemFiles, tier: &Tier) -> io::Result<Vec<DetachedMount>> {
    let runsc = if let Tier::Gvisor { runsc } = tier {
        Some((runsc.as_path(), Path::new(RUNSC)))
    } else {
        None
    };
    let parts = system
        .mounts
        .iter()
        .map(|(path, target)| (path.as_path(), target.as_path()))
        .chain(runsc);
    let devices = DEVICES
        .iter()
        .map(|path| (Path::new(path), Path::new(path), MountKind::Device));
    let all = parts
        .map(|(path, target)| (path, target, MountKind::ReadOnly))
        .chain(devices);
    let opened =
        all.map(|(path, target, kind)| DetachedMount::clone_tree(&open_path(path)?, target, kind));
    // A package may have been removed since the runner started.
    opened
        .filter(|source| !matches!(source, Err(error) if error.kind() == io::ErrorKind::NotFound))
        .collect()
}

/// Clones the tool's files, runtimes, inputs and mounts, in the order in which they must be
/// attached.
pub(super) fn open_requested(spec: &Spec) -> Result<Vec<DetachedMount>, SetupFailure> {
    let read_only =
        |path, target| DetachedMount::clone_tree(&open_path(path)?, target, MountKind::ReadOnly);
    let mut sources = Vec::new();
    for (folder, target) in [(&spec.files_dir, TOOL_DIR), (&spec.host_dir, HOST_DIR)] {
        if let Some(folder) = folder {
            let source = read_only(folder, Path::new(target));
            sources.push(source.map_err(|error| mount_failure(folder, error))?);
        }
    }
    for folder in spec.runtime_dirs.iter().chain(&spec.inputs_dir) {
        let source = check_target(folder).and_then(|()| read_only(folder, folder));
        sources.push(source.map_err(|error| mount_failure(folder, error))?);
    }
    for mount in &spec.mounts {
        let kind = if mount.writable {
            MountKind::Writable
        } else {
            MountKind::ReadOnly
        };
        let source = open_mount(mount, &spec.allow_paths)
            .and_then(|found| DetachedMount::clone_tree(&found, &mount.path, kind));
        sources.push(source.map_err(|error| mount_failure(&mount.path, error))?);
    }
    // Parents come before children. Of two mounts at one path, the read-only one ends up on top.
    sources
        .sort_by_cached_key(|source| (source.target.clone(), source.kind == MountKind::ReadOnly));
    Ok(sources)
}

impl DetachedMount {
    fn clone_tree(opened: &OwnedFd, target: &Path, kind: MountKind) -> io::Result<Self> {
        let is_folder = kind != MountKind::Device && host::is_folder(opened)?;
        let how = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH
            | OpenTreeFlags::AT_RECURSIVE;
        let tree = open_tree(opened, "", how)?;
        let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID;
        attributes.set(MountAttrFlags::MOUNT_ATTR_NODEV, kind != MountKind::Device);
        attributes.set(
            MountAttrFlags::MOUNT_ATTR_RDONLY,
            kind != MountKind::Writable,
        );
        sys::restrict_mount(tree.as_fd(), attributes, MountScope::WholeTree)?;
        Ok(Self {
            target: target.into(),
            tree,
            kind,
            is_folder,
        })
    }

    /// Attaches the mount beneath the working folder, which is the new root. A target that a
    /// manifest chose must wait until the old root is gone, so that no link on the way to it can
    /// lead outside.
    pub(super) fn attach(&self) -> io::Result<()> {
        let target = self.target.strip_prefix("/").map_err(io::Error::other)?;
        if self.is_folder {
            fs::create_dir_all(target)?;
        } else {
            create_file_mount_point(target)?;
        }
        let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        Ok(move_mount(&self.tree, "", CWD, target, how)?)
    }

    pub(super) fn check_usable(&self) -> Result<(), SetupFailure> {
        host::check_usable(
            &self.target,
            self.is_folder,
            self.kind == MountKind::Writable,
        )
    }
}

/// Creates an empty file unless one is there. Its folder usually exists, so that is tried first.
fn create_file_mount_point(path: &Path) -> io::Result<()> {
    let create = || mknodat(CWD, path, FileType::RegularFile, Mode::RUSR, 0);
    match create() {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(Errno::NOENT) => {
            path.parent().map(fs::create_dir_all).transpose()?;
            Ok(create()?)
        }
        Err(error) => Err(error.into()),
    }
}
