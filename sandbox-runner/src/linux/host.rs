//! What every tier knows of the host: which of its paths a tool always sees, and which others it
//! may ask for.
//!
//! A path is opened once, and from then on only the descriptor is used. So the tool gets exactly
//! what was checked, whatever happens to the path meanwhile.

use std::fmt::Display;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Access, CWD, FileType, Mode, OFlags, ResolveFlags, access, fstat, openat2};

use crate::linux::confine::identity::Identity;
use crate::linux::confine::syscalls::SeccompProgram;
use crate::linux::restrictions::HostRestrictions;
use crate::protocol::{Mount, SetupFailure};

/// Each of these is mounted in the sandbox, or recreated there if it is a symbolic link.
const PROGRAM_DIRS: [&str; 7] = [
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32",
];

/// What programs need of `/etc`. The rest stays hidden, because a worker's own settings may be
/// there.
const VISIBLE_ETC_PATHS: [&str; 12] = [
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

pub(crate) const DEVICES: [&str; 5] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
];

/// No host path may be mounted at, above or beneath these.
const RESERVED_PATHS: [&str; 4] = ["/tool", "/run/tool", "/proc", "/dev"];

/// Paths that the sandbox creates for itself, and so does not take from an image.
const NOT_FROM_IMAGES: [&str; 10] = [
    "/dev",
    "/proc",
    "/sys",
    "/run",
    "/tmp",
    "/tool",
    "/etc",
    "/etc/hosts",
    "/etc/passwd",
    "/etc/group",
];
const MAX_IMAGE_ENTRIES: usize = 500;

/// The state that is the same for every run, which the server computes once.
pub(crate) struct Host {
    pub(crate) work_dir: PathBuf,
    pub(crate) identity: Identity,
    pub(crate) restrictions: HostRestrictions,
    pub(crate) system: SystemFiles,
    pub(crate) filter: SeccompProgram,
}

impl Host {
    pub(crate) fn prepare(work_dir: &Path) -> io::Result<Self> {
        Ok(Self {
            work_dir: work_dir.into(),
            identity: Identity::choose(),
            restrictions: HostRestrictions::read(),
            system: SystemFiles::of_host(),
            filter: SeccompProgram::compile(false),
        })
    }
}

/// The programs, libraries and settings that a tool sees.
#[derive(Default)]
pub(crate) struct SystemFiles {
    /// Pairs of a path on the host and the path at which the tool sees it.
    pub(crate) mounts: Vec<(PathBuf, PathBuf)>,
    /// Pairs of a symbolic link and its destination.
    pub(crate) links: Vec<(PathBuf, PathBuf)>,
}

impl SystemFiles {
    fn of_host() -> Self {
        let mut parts = Vec::new();
        let mut links = Vec::new();
        for path in PROGRAM_DIRS.map(PathBuf::from) {
            match fs::read_link(&path) {
                Ok(destination) => links.push((path, destination)),
                Err(_) => parts.push(path),
            }
        }
        parts.extend(VISIBLE_ETC_PATHS.map(PathBuf::from));
        // Distributions keep part of each Java runtime in /etc.
        let settings = fs::read_dir("/etc").into_iter().flatten().flatten();
        let java =
            settings.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java"));
        parts.extend(java.map(|entry| entry.path()));
        Self {
            mounts: parts
                .into_iter()
                .filter(|path| path.exists())
                .map(|path| (path.clone(), path))
                .collect(),
            links,
        }
    }

    /// Lists an image's `/` and `/etc` entry by entry, so that the sandbox can add its own entries
    /// beside them. An empty folder is left out, which lets a mount be made beneath its name.
    pub(crate) fn of_image(image: &Path) -> io::Result<Self> {
        let mut system = Self::default();
        let has_settings = image
            .join("etc")
            .symlink_metadata()
            .is_ok_and(|about| about.is_dir());
        let settings = has_settings
            .then(|| fs::read_dir(image.join("etc")))
            .transpose()?;
        for entry in fs::read_dir(image)?.chain(settings.into_iter().flatten()) {
            let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
            let target = Path::new("/").join(path.strip_prefix(image).map_err(io::Error::other)?);
            if NOT_FROM_IMAGES.iter().any(|own| target == Path::new(own)) {
                continue;
            } else if kind.is_symlink() {
                system.links.push((target, fs::read_link(path)?));
            } else if kind.is_file() || kind.is_dir() && fs::read_dir(&path)?.next().is_some() {
                system.mounts.push((path, target));
            }
            if system.mounts.len() + system.links.len() > MAX_IMAGE_ENTRIES {
                return Err(io::Error::other(format!(
                    "it has over {MAX_IMAGE_ENTRIES} entries in / and /etc"
                )));
            }
        }
        Ok(system)
    }
}

/// Opens what a manifest asks for, if the worker and the mount's own bounds allow it.
pub(crate) fn open_mount(mount: &Mount, allow_paths: &[PathBuf]) -> io::Result<OwnedFd> {
    const NOT_ALLOWED: &str = "it is not beneath a path that this worker allows";
    check_target(&mount.path)?;
    // A tool could replace an allowed path that lies inside another with a link, so only the
    // outermost allowed paths count.
    let is_outermost = |path: &&PathBuf| {
        !allow_paths
            .iter()
            .any(|outer| outer != *path && path.starts_with(outer))
    };
    let outermost = allow_paths.iter().filter(is_outermost);
    let allowed: Vec<_> = outermost
        .filter_map(|path| fs::canonicalize(path).ok())
        .collect();
    let is_beneath =
        |path: &Path, roots: &[PathBuf]| roots.iter().any(|root| path.starts_with(root));

    let opened = match open_path(&mount.path) {
        Ok(opened) => opened,
        Err(error) if is_beneath(&mount.path, allow_paths) => return Err(error),
        // Whether it exists is not the tool's business.
        Err(_) => return Err(io::Error::other(NOT_ALLOWED)),
    };
    let real = real_path(&opened)?;
    if !is_beneath(&real, &allowed) {
        return Err(io::Error::other(NOT_ALLOWED));
    }
    match mount
        .within
        .iter()
        .find(|bound| !fs::canonicalize(bound).is_ok_and(|bound| real.starts_with(bound)))
    {
        Some(bound) => Err(io::Error::other(format!(
            "a link leads it out of {}",
            bound.display()
        ))),
        None => is_folder(&opened).map(|_| opened),
    }
}

pub(crate) fn check_target(path: &Path) -> io::Result<()> {
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other(
            "the path must be absolute and without `..`",
        ));
    }
    match RESERVED_PATHS
        .iter()
        .find(|own| path.starts_with(own) || Path::new(own).starts_with(path))
    {
        Some(own) => Err(io::Error::other(format!(
            "it overlaps the sandbox's own {own}"
        ))),
        None => Ok(()),
    }
}

pub(crate) fn open_path(path: &Path) -> io::Result<OwnedFd> {
    Ok(openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_MAGICLINKS,
    )?)
}

pub(crate) fn real_path(opened: &OwnedFd) -> io::Result<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", opened.as_raw_fd()))
}

/// Returns true for a folder and false for a regular file. Anything else is an error.
pub(crate) fn is_folder(opened: &OwnedFd) -> io::Result<bool> {
    match FileType::from_raw_mode(fstat(opened)?.st_mode) {
        FileType::Directory => Ok(true),
        FileType::RegularFile => Ok(false),
        _ => Err(io::Error::other(
            "it is neither a folder nor a regular file",
        )),
    }
}

/// Checks that the tool can use a mount, which keeps its host permissions. Call this as the tool's
/// user, with no capabilities.
pub(crate) fn check_usable(
    path: &Path,
    is_folder: bool,
    is_writable: bool,
) -> Result<(), SetupFailure> {
    let mut needed = Access::READ_OK;
    needed.set(Access::EXEC_OK, is_folder);
    needed.set(Access::WRITE_OK, is_writable);
    let verb = if is_writable { "write to" } else { "read" };
    access(path, needed).map_err(|error| {
        mount_failure(
            path,
            format_args!("the tool's user (65534 if the worker is root) cannot {verb} it: {error}"),
        )
    })
}

pub(crate) fn mount_failure(path: &Path, reason: impl Display) -> SetupFailure {
    SetupFailure::Mount {
        path: path.into(),
        reason: reason.to_string(),
    }
}
