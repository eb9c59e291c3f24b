//! Applies one layer to a root. Never writes, links or removes outside it: every path goes through
//! [`tree`]. Owners, extended attributes, devices and pipes are dropped, and of a mode only
//! "executable" is kept.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Component, Path};
use std::time::{Duration, UNIX_EPOCH};

use tar::EntryType;

use super::tarball::{self, Entry, UnpackBudget};
use crate::{Error, Result, tree};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub(super) fn apply(source: impl Read, root: &Path, budget: &mut UnpackBudget) -> Result<()> {
    let mut layer = Layer {
        root,
        written: HashSet::new(),
        hasher: RandomState::new(),
    };
    let mut failed_entry = String::new();
    let applied = tarball::for_each_entry(source, budget, |entry, budget| {
        let name = entry.path()?.into_owned();
        layer
            .add(&name, entry, budget)
            .inspect_err(|_| failed_entry = format!("`{:.200}`: ", name.to_string_lossy()))
    });
    applied.map_err(|error| {
        if is_local_disk_error(&error) {
            Error::file(root)(error)
        } else {
            Error::BadImage(format!("{failed_entry}{error}"))
        }
    })
}

/// Returns whether this machine's disk is at fault, as opposed to an error that the same layer
/// would cause on any disk.
fn is_local_disk_error(error: &io::Error) -> bool {
    use ErrorKind::{
        AlreadyExists, InvalidFilename, IsADirectory, NotADirectory, NotFound, TooManyLinks,
    };
    error.raw_os_error().is_some()
        && !matches!(
            error.kind(),
            AlreadyExists
                | InvalidFilename
                | IsADirectory
                | NotADirectory
                | NotFound
                | TooManyLinks
        )
}

struct Layer<'a> {
    root: &'a Path,
    /// The paths that this layer has written, with the folders above them. They are kept as hashes,
    /// so that long names cost no memory.
    written: HashSet<u64>,
    hasher: RandomState,
}

impl Layer<'_> {
    fn add(&mut self, name: &Path, entry: &mut Entry, budget: &mut UnpackBudget) -> io::Result<()> {
        reject_parent_components(name)?;
        // Only the root itself has no name.
        let (Some(parent), Some(file_name)) = (name.parent(), name.file_name()) else {
            return Ok(());
        };
        if file_name.as_bytes() == OPAQUE {
            let dir = tree::resolve(self.root, parent)?;
            self.make_dirs(&dir, budget)?;
            return self.hide_children(&dir);
        }
        if let Some(hidden) = file_name.as_bytes().strip_prefix(WHITEOUT) {
            if matches!(hidden, b"" | b"." | b"..") {
                return Err(io::Error::other("it is a whiteout that names no file"));
            }
            return self.hide(&tree::resolve(self.root, parent)?.join(OsStr::from_bytes(hidden)));
        }

        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let path = tree::resolve_no_follow(self.root, name)?;
        // Old archives mark a folder only by the end of its name.
        if kind.is_dir() || kind.is_file() && entry.path_bytes().ends_with(b"/") {
            if tree::symlink_metadata(&path)?.is_some_and(|found| !found.is_dir()) {
                fs::remove_file(&path)?;
            }
            return self.make_dirs(&path, budget);
        }
        self.make_dirs(path.parent().unwrap_or(self.root), budget)?;
        // Remove the old file and do not overwrite it: it may be a link, or share its contents with
        // another name.
        tree::remove(&path)?;
        self.written.insert(self.hasher.hash_one(&path));
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                write_file(&path, entry)
            }
            EntryType::Symlink => symlink(target, &path),
            EntryType::Link => {
                reject_parent_components(&target)?;
                let original = tree::resolve_no_follow(self.root, &target)?;
                match tree::symlink_metadata(&original)? {
                    Some(found) if found.is_file() => fs::hard_link(original, &path),
                    Some(found) if found.is_symlink() => symlink(fs::read_link(original)?, &path),
                    _ => Err(io::Error::other(
                        "it is a hard link to something that is not a file of the image",
                    )),
                }
            }
            _ => Ok(()),
        }
    }

    /// `dir` must have no link in it.
    fn make_dirs(&mut self, dir: &Path, budget: &mut UnpackBudget) -> io::Result<()> {
        let chain = || dir.ancestors().take_while(|&above| above != self.root);
        let missing = chain().take_while(|above| !above.is_dir()).count();
        if missing > 0 {
            budget.spend(missing as u64, 0)?;
            fs::create_dir_all(dir)?;
        }
        for above in chain() {
            if !self.written.insert(self.hasher.hash_one(above)) {
                break;
            }
        }
        Ok(())
    }

    /// Removes what lower layers put at `path`. A whiteout never hides this layer's own files,
    /// whichever comes first.
    fn hide(&self, path: &Path) -> io::Result<()> {
        if !self.written.contains(&self.hasher.hash_one(path)) {
            tree::remove(path)
        } else if tree::symlink_metadata(path)?.is_some_and(|found| found.is_dir()) {
            self.hide_children(path)
        } else {
            Ok(())
        }
    }

    fn hide_children(&self, dir: &Path) -> io::Result<()> {
        fs::read_dir(dir)?.try_for_each(|child| self.hide(&child?.path()))
    }
}

fn reject_parent_components(name: &Path) -> io::Result<()> {
    if name.components().any(|step| step == Component::ParentDir) {
        return Err(io::Error::other(
            "a name in a layer may not have `..` in it",
        ));
    }
    Ok(())
}

fn write_file(path: &Path, entry: &mut Entry) -> io::Result<()> {
    let mode = if entry.header().mode().is_ok_and(|mode| mode & 0o111 != 0) {
        0o700
    } else {
        0o600
    };
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path)?;
    let mut writer = BufWriter::with_capacity(64 << 10, file);
    if io::copy(entry, &mut writer)? != entry.size() {
        return Err(io::Error::other("it is cut short"));
    }
    // Keep the modification time: Python treats a `.pyc` file as stale if the time of its source
    // has changed.
    let seconds = entry
        .header()
        .mtime()
        .unwrap_or_default()
        .min(u32::MAX.into());
    writer
        .into_inner()?
        .set_modified(UNIX_EPOCH + Duration::from_secs(seconds))
}
