//! Measures, reads and removes folders that a tool has written to. Their contents are untrusted, so
//! nothing here follows a symbolic link or relies on a depth, a mode or a size.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, chmodat, openat, renameat, statat, unlinkat,
};
use rustix::io::Errno;

use crate::NOBODY;
use crate::command::ToolPaths;
use crate::protocol::{Limit, MAX_OUT_FILES, OutFile, Report, RunEnd, Spec};

const MAX_DEPTH: u32 = 64;
/// Every file counts as at least this size, so that a size limit also bounds the number of files.
const MIN_BYTES_PER_FILE: u64 = 4096;

/// A run's context file and scratch space on the host's disk, for the tiers that have no root file
/// system of their own.
pub(crate) struct RunFolder {
    pub(crate) path: PathBuf,
}

impl RunFolder {
    pub(crate) fn create(
        work_dir: &Path,
        spec: &Spec,
        is_owned_by_nobody: bool,
    ) -> io::Result<Self> {
        let folder = Self {
            path: tempfile::Builder::new()
                .prefix("run-")
                .rand_bytes(22)
                .tempdir_in(work_dir)?
                .keep(),
        };
        let ToolPaths {
            home,
            scratch,
            out,
            context,
            ..
        } = folder.tool_paths();
        fs::write(&context, &spec.context)?;
        fs::set_permissions(&context, Permissions::from_mode(0o644))?;
        fs::set_permissions(&folder.path, Permissions::from_mode(0o755))?;
        for writable in [folder.writable(), home, scratch, out] {
            fs::create_dir(&writable)?;
            fs::set_permissions(&writable, Permissions::from_mode(0o755))?;
            if is_owned_by_nobody {
                chown(&writable, Some(NOBODY), Some(NOBODY))?;
            }
        }
        Ok(folder)
    }

    /// Returns the folder that contains the tool's home, scratch and output folders.
    pub(crate) fn writable(&self) -> PathBuf {
        self.path.join("rw")
    }

    pub(crate) fn tool_paths(&self) -> ToolPaths {
        let [home, scratch, out] = ["home", "tmp", "out"].map(|name| self.writable().join(name));
        ToolPaths {
            moved_host: None,
            home,
            scratch,
            out,
            context: self.path.join("context.json"),
        }
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // Anything that cannot be removed now is removed with the runner's work folder.
        let _ = remove(&self.path);
    }
}

pub(crate) fn open(parent: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    openat(
        parent,
        name,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

/// Returns whether a folder, which may still be changing, holds more than `limit` bytes. A folder
/// that cannot be measured counts as over the limit.
pub(crate) fn exceeds_size(folder: BorrowedFd, limit: u64) -> bool {
    fn subtract_sizes(folder: BorrowedFd, room: &mut u64, depth: u32) -> Option<()> {
        for (name, stat) in entries(folder).ok()? {
            *room = room.checked_sub(
                (stat.st_blocks as u64 * 512)
                    .max(stat.st_size as u64)
                    .max(MIN_BYTES_PER_FILE),
            )?;
            match has_type(&stat, FileType::Directory).then(|| open(folder, &name)) {
                None | Some(Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => {}
                Some(inner) => subtract_sizes(inner.ok()?.as_fd(), room, depth.checked_sub(1)?)?,
            }
        }
        Some(())
    }
    // The home, scratch and output folders themselves do not count against the tool.
    subtract_sizes(
        folder,
        &mut limit.saturating_add(3 * MIN_BYTES_PER_FILE),
        MAX_DEPTH,
    )
    .is_none()
}

/// Adds to a report the files that a successful tool has left in `out`. Call this once the tool's
/// processes are gone.
pub(crate) fn add_out_files(report: &mut Report, out: BorrowedFd, limit_bytes: u64) {
    if report.end == RunEnd::Exited(0) {
        match read_files(out, limit_bytes) {
            Ok(files) => report.out_files = files,
            Err(_) => report.end = RunEnd::OverLimit(Limit::OutFiles),
        }
    }
}

/// Reads the regular files beneath a folder that nothing writes to any more, sorted by name. Fails
/// if they exceed `limit` bytes or [`MAX_OUT_FILES`].
fn read_files(folder: BorrowedFd, limit: u64) -> io::Result<Vec<OutFile>> {
    fn read(
        folder: BorrowedFd,
        prefix: &str,
        files: &mut Vec<OutFile>,
        room: &mut u64,
    ) -> io::Result<()> {
        let too_large = || io::Error::from(io::ErrorKind::FileTooLarge);
        for (name, stat) in entries(folder)? {
            let relative_path = format!("{prefix}{}", name.to_string_lossy());
            if relative_path.len() > 255 {
                return Err(too_large());
            } else if has_type(&stat, FileType::Directory) {
                read(
                    open_entry(folder, &name)?.as_fd(),
                    &format!("{relative_path}/"),
                    files,
                    room,
                )?;
            } else if has_type(&stat, FileType::RegularFile) {
                let left = room
                    .checked_sub(stat.st_size as u64)
                    .filter(|_| files.len() < MAX_OUT_FILES);
                *room = left.ok_or_else(too_large)?;
                let mut content = Vec::new();
                File::from(open_entry(folder, &name)?)
                    .take(stat.st_size as u64)
                    .read_to_end(&mut content)?;
                files.push(OutFile {
                    name: relative_path,
                    content,
                });
            }
        }
        Ok(())
    }
    let mut files = Vec::new();
    read(folder, "", &mut files, &mut { limit })?;
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}

/// Removes a folder that nothing writes to any more. Each subfolder is moved to the top before it
/// is emptied, so any depth takes three descriptors.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    let top = open(CWD, path)?;
    let mut lifted = 0_u64;
    while let names = entries(top.as_fd())?.collect::<Vec<_>>()
        && !names.is_empty()
    {
        for (name, stat) in names {
            if !has_type(&stat, FileType::Directory) {
                unlinkat(&top, &name, AtFlags::empty())?;
                continue;
            }
            let _ = chmodat(&top, &name, Mode::RWXU, AtFlags::empty());
            let folder = open(&top, &name)?;
            for (inner, stat) in entries(folder.as_fd())?.collect::<Vec<_>>() {
                if has_type(&stat, FileType::Directory) {
                    lifted += 1;
                    let _ = chmodat(&folder, &inner, Mode::RWXU, AtFlags::empty());
                    renameat(&folder, &inner, &top, format!("lifted-{lifted}"))?;
                } else {
                    unlinkat(&folder, &inner, AtFlags::empty())?;
                }
            }
            unlinkat(&top, &name, AtFlags::REMOVEDIR)?;
        }
    }
    fs::remove_dir(path)
}

fn open_entry(folder: BorrowedFd, name: &CString) -> rustix::io::Result<OwnedFd> {
    openat(
        folder,
        name,
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

fn entries(folder: BorrowedFd) -> io::Result<impl Iterator<Item = (CString, Stat)>> {
    let names = Dir::read_from(folder)?
        .map_while(Result::ok)
        .map(|entry| entry.file_name().to_owned());
    let names = names.filter(|name| ![c".", c".."].contains(&name.as_c_str()));
    Ok(names.filter_map(move |name| {
        statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW)
            .ok()
            .map(|stat| (name, stat))
    }))
}

fn has_type(stat: &Stat, kind: FileType) -> bool {
    FileType::from_raw_mode(stat.st_mode) == kind
}
