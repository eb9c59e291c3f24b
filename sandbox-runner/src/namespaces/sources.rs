//! The parts of the host that a sandbox is shown.
//!
//! Each is opened once, and from then on only the descriptor is used: what was checked is what gets mounted,
//! whatever happens to the path meanwhile.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Access, CWD, FileType, Mode, OFlags, ResolveFlags, access, fstat, openat2};
use rustix::mount::{MountAttrFlags, MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::root::{RESERVED, TOOL};
use crate::protocol::{Mount, SetupFailure, Spec};
use crate::sys::{self, Depth};

/// Each is mounted, or copied if it is a link.
const PROGRAMS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// What programs need of `/etc`. The rest stays hidden, because a worker's own settings may be there.
const SETTINGS: [&str; 12] = [
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/openssl.cnf",
    "/etc/ca-certificates/extracted",
    "/etc/pki/ca-trust/extracted",
    "/etc/pki/tls/certs",
    "/etc/crypto-policies",
    "/etc/fonts",
    "/etc/mime.types",
    "/etc/protocols",
];

const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// What this host has of the lists above.
pub(super) struct System {
    mounted: Vec<PathBuf>,
    pub(super) links: Vec<(PathBuf, PathBuf)>,
}

/// A copy of a part of the host's tree, restricted but not yet attached anywhere.
pub(super) struct Source {
    pub(super) target: PathBuf,
    pub(super) tree: OwnedFd,
    pub(super) kind: Kind,
    is_folder: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    ReadOnly,
    Writable,
    Device,
}

impl System {
    pub(super) fn find() -> Self {
        let (mut mounted, mut links) = (Vec::new(), Vec::new());
        for path in PROGRAMS.map(PathBuf::from) {
            match fs::read_link(&path) {
                Ok(destination) => links.push((path, destination)),
                Err(_) => mounted.push(path),
            }
        }
        mounted.extend(SETTINGS.map(PathBuf::from));
        // Distributions keep part of each Java runtime in /etc.
        let settings = fs::read_dir("/etc").into_iter().flatten().flatten();
        let java = settings.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java"));
        mounted.extend(java.map(|entry| entry.path()));
        mounted.retain(|path| path.exists());
        Self { mounted, links }
    }

    pub(super) fn open(&self) -> io::Result<Vec<Source>> {
        let files = self.mounted.iter().map(|path| (path.as_path(), Kind::ReadOnly));
        let devices = DEVICES.iter().map(|path| (Path::new(path), Kind::Device));
        let opened = files.chain(devices).map(|(path, kind)| Source::copy(&locate(path)?, path, kind));
        // A package may have been removed since the runner started.
        opened.filter(|source| !matches!(source, Err(error) if error.kind() == io::ErrorKind::NotFound)).collect()
    }
}

/// The tool's files, its runtimes and its mounts, in the order in which to attach them.
pub(super) fn open_requested(spec: &Spec) -> Result<Vec<Source>, SetupFailure> {
    let read_only = |path, target| Source::copy(&locate(path)?, target, Kind::ReadOnly);
    let mut sources = Vec::new();
    if let Some(files) = &spec.files_dir {
        sources.push(read_only(files, Path::new(TOOL)).map_err(|error| failure(files, error))?);
    }
    for runtime in &spec.runtime_dirs {
        let source = check_target(runtime).and_then(|()| read_only(runtime, runtime));
        sources.push(source.map_err(|error| failure(runtime, error))?);
    }
    for mount in &spec.mounts {
        sources.push(open_mount(mount, &spec.allow_paths).map_err(|error| failure(&mount.path, error))?);
    }
    // Parents before children; of two at one path, the read-only one ends up on top.
    sources.sort_by_cached_key(|source| (source.target.clone(), source.kind == Kind::ReadOnly));
    Ok(sources)
}

fn open_mount(mount: &Mount, allow_paths: &[PathBuf]) -> io::Result<Source> {
    const NOT_ALLOWED: &str = "it is not beneath a path that this worker allows";
    check_target(&mount.path)?;
    // A tool could swap an allowed path that lies inside another for a link, so only the outermost count.
    let is_outermost = |path: &&PathBuf| !allow_paths.iter().any(|outer| outer != *path && path.starts_with(outer));
    let outermost = allow_paths.iter().filter(is_outermost);
    let allowed: Vec<_> = outermost.filter_map(|path| fs::canonicalize(path).ok()).collect();
    let is_beneath = |path: &Path, roots: &[PathBuf]| roots.iter().any(|root| path.starts_with(root));

    let located = match locate(&mount.path) {
        Ok(located) => located,
        Err(error) if is_beneath(&mount.path, allow_paths) => return Err(error),
        Err(_) => return Err(io::Error::other(NOT_ALLOWED)), // Whether it exists is not the tool's business.
    };
    if !is_beneath(&fs::read_link(format!("/proc/self/fd/{}", located.as_raw_fd()))?, &allowed) {
        return Err(io::Error::other(NOT_ALLOWED));
    }
    Source::copy(&located, &mount.path, if mount.writable { Kind::Writable } else { Kind::ReadOnly })
}

fn check_target(path: &Path) -> io::Result<()> {
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other("the path must be absolute and without `..`"));
    }
    match RESERVED.iter().find(|own| path.starts_with(own) || Path::new(own).starts_with(path)) {
        Some(own) => Err(io::Error::other(format!("it overlaps the sandbox's own {own}"))),
        None => Ok(()),
    }
}

fn locate(path: &Path) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?)
}

fn failure(path: &Path, reason: impl Display) -> SetupFailure {
    SetupFailure::Mount { path: path.into(), reason: reason.to_string() }
}

impl Source {
    fn copy(located: &OwnedFd, target: &Path, kind: Kind) -> io::Result<Self> {
        let file_type = FileType::from_raw_mode(fstat(located)?.st_mode);
        if kind != Kind::Device && !file_type.is_dir() && !file_type.is_file() {
            return Err(io::Error::other("it is neither a folder nor a regular file"));
        }
        let how = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH
            | OpenTreeFlags::AT_RECURSIVE;
        let tree = open_tree(located, "", how)?;
        let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID;
        attributes.set(MountAttrFlags::MOUNT_ATTR_NODEV, kind != Kind::Device);
        attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, kind != Kind::Writable);
        sys::restrict_mount(tree.as_fd(), attributes, Depth::WholeTree)?;
        Ok(Self { target: target.into(), tree, kind, is_folder: file_type.is_dir() })
    }

    /// Attaches it beneath the working folder, which is the new root. A target that a manifest chose must wait until
    /// the old root is gone, so that no link on the way to it can lead outside.
    pub(super) fn attach(&self) -> io::Result<()> {
        let target = self.target.strip_prefix("/").map_err(io::Error::other)?;
        if self.is_folder {
            fs::create_dir_all(target)?;
        } else if !target.exists() {
            target.parent().map(fs::create_dir_all).transpose()?;
            File::create_new(target)?;
        }
        let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        Ok(move_mount(&self.tree, "", CWD, target, how)?)
    }

    /// Mounts keep their host permissions. Call this as the tool's user, with no capabilities.
    pub(super) fn check_usable(&self) -> Result<(), SetupFailure> {
        let mut needed = Access::READ_OK;
        needed.set(Access::EXEC_OK, self.is_folder);
        needed.set(Access::WRITE_OK, self.kind == Kind::Writable);
        let verb = if self.kind == Kind::Writable { "write to" } else { "read" };
        access(&self.target, needed).map_err(|error| {
            self.unusable(format_args!("the tool's user (65534 if the worker is root) cannot {verb} it: {error}"))
        })
    }

    pub(super) fn unusable(&self, reason: impl Display) -> SetupFailure {
        failure(&self.target, reason)
    }
}
