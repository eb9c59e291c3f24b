//! Paths in a folder whose contents are untrusted.
//!
//! The kernel is never left to follow a link there. Links are followed here, as if the folder were
//! `/`, so every path that comes out lies inside it. That holds only while nobody else changes the
//! folder.

use std::ffi::OsString;
use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use walkdir::WalkDir;

/// The most that an image, or the packages or the wheels of one tool, may take.
pub(crate) const MAX_BYTES: u64 = 32 << 30;
const MAX_LINKS: usize = 40;
const MAX_DEPTH: usize = 128;
/// Bounds the work for one path, which links full of `..` would otherwise multiply.
const MAX_STEPS: usize = 1024;

/// Returns where `path` leads under `root`, with no link left in it. The path need not exist.
pub(crate) fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let mut ahead: Vec<OsString> = components(path).rev().collect();
    let mut here = root.to_owned();
    let mut depth = 0;
    let mut links = 0;
    let mut taken = 0;
    while let Some(step) = ahead.pop() {
        taken += 1;
        if links > MAX_LINKS || depth >= MAX_DEPTH || taken > MAX_STEPS {
            return Err(io::Error::other(
                "its path is too deep, or has too many links",
            ));
        }
        if step == "/" {
            here = root.to_owned();
            depth = 0;
        } else if step == ".." {
            if depth > 0 {
                here.pop();
                depth -= 1;
            }
        } else {
            here.push(step);
            if symlink_metadata(&here)?.is_some_and(|found| found.is_symlink()) {
                ahead.extend(components(&fs::read_link(&here)?).rev());
                here.pop();
                links += 1;
            } else {
                depth += 1;
            }
        }
    }
    Ok(here)
}

/// Like [`resolve`], but the last name is not followed: what is there may be a link.
pub(crate) fn resolve_no_follow(root: &Path, path: &Path) -> io::Result<PathBuf> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(resolve(root, parent)?.join(name)),
        _ => Err(io::Error::other("it names no file")),
    }
}

fn components(path: &Path) -> impl DoubleEndedIterator<Item = OsString> {
    path.components()
        .filter(|step| *step != Component::CurDir)
        .map(|step| step.as_os_str().to_owned())
}

/// Returns the metadata of `path` itself, without following a link, or `None` if nothing is there.
pub(crate) fn symlink_metadata(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// Removes what is at `path`, if anything, and never what a link points to.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match symlink_metadata(path)? {
        Some(found) if found.is_dir() => fs::remove_dir_all(path),
        Some(_) => fs::remove_file(path),
        None => Ok(()),
    }
}

/// Lets every user read everything and only the owner write, and clears set-uid, set-gid and sticky
/// bits.
pub(crate) fn make_world_readable(root: &Path) -> io::Result<()> {
    for entry in WalkDir::new(root) {
        let entry = entry?;
        if entry.file_type().is_symlink() {
            continue;
        }
        let mode = entry.metadata()?.permissions().mode() & 0o7777;
        let wanted = if entry.file_type().is_dir() || mode & 0o111 != 0 {
            0o755
        } else {
            0o644
        };
        if mode != wanted {
            fs::set_permissions(entry.path(), Permissions::from_mode(wanted))?;
        }
    }
    Ok(())
}
