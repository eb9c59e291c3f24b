//! The sandbox's file system: an empty root in memory, filled, entered and then made read-only.
//!
//! Until [`Root::enter`] the new root is the working folder, and paths in it are written without their first slash.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;

use rustix::fs::{Mode, OFlags, open};
use rustix::mount::{MountAttrFlags, MountFlags, UnmountFlags, mount, mount_bind, unmount};
use rustix::param::page_size;
use rustix::process::{chdir, pivot_root};

use super::identity::INSIDE;
use super::sources::{Kind, Source, System};
use crate::command::Layout;
use crate::confine::files::Grant;
use crate::protocol::Spec;
use crate::sys::{self, Depth};

pub(super) const TOOL: &str = "/tool";
pub(super) const LAYOUT: Layout =
    Layout { home: "/tmp", scratch: "/run/tool/scratch", context: "/run/tool/context.json" };
/// Nothing of the host is mounted at, above or beneath these.
pub(super) const RESERVED: [&str; 4] = [TOOL, "/run/tool", "/proc", "/dev"];

/// Any folder that every host has will do: it is covered only in this namespace, after the sources are open.
const BUILDING_SITE: &str = "/dev";
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const MAX_SCRATCH_BYTES: u64 = 1 << 44;
const SPARE_INODES: u64 = 1024;

const DEVICE_LINKS: [(&str, &str); 4] = [
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
];

pub(super) struct Root {
    top: OwnedFd,
    devices: OwnedFd,
    /// `$TMPDIR`, `/tmp` and `/dev/shm`: three folders of one file system, so that they share one limit.
    temporary: [OwnedFd; 3],
}

impl Root {
    pub(super) fn build(system: &System, sources: &[Source], spec: &Spec) -> io::Result<Self> {
        mount("tmpfs", BUILDING_SITE, "tmpfs", PLAIN, c"mode=755")?;
        chdir(BUILDING_SITE)?;
        for folder in ["dev", "dev/shm", "etc", "proc", "run", "run/tool", "tmp", &TOOL[1..], &LAYOUT.scratch[1..]] {
            fs::create_dir(folder)?;
        }
        sources.iter().try_for_each(Source::attach)?;
        for (link, destination) in &system.links {
            symlink(destination, link.strip_prefix("/").map_err(io::Error::other)?)?;
        }
        for (link, destination) in DEVICE_LINKS {
            symlink(destination, link)?;
        }
        fs::write("etc/passwd", format!("tool:x:{INSIDE}:{INSIDE}::{}:/bin/sh\n", LAYOUT.home))?;
        fs::write("etc/group", format!("tool:x:{INSIDE}:\n"))?;
        fs::write("etc/hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n")?;
        fs::write(&LAYOUT.context[1..], &spec.context)?;
        Ok(Self { top: folder(".")?, devices: folder("dev")?, temporary: mount_scratch(spec.limits.scratch_bytes)? })
    }

    /// The kernel allows this only while the host's `/proc` is still in view.
    pub(super) fn mount_proc(&self) -> io::Result<OwnedFd> {
        mount("proc", "proc", "proc", PLAIN | MountFlags::NOEXEC | MountFlags::RDONLY, None)?;
        folder("proc")
    }

    pub(super) fn enter(&self) -> io::Result<()> {
        pivot_root(".", ".")?; // Stacks the old root on the new one, from where it can be taken off.
        unmount(".", UnmountFlags::DETACH)?;
        Ok(chdir("/")?)
    }

    pub(super) fn seal(&self) -> io::Result<()> {
        sys::restrict_mount(self.top.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, Depth::OneMount)
    }

    pub(super) fn scratch(&self) -> BorrowedFd<'_> {
        self.temporary[0].as_fd()
    }

    pub(super) fn grants<'a>(&'a self, requested: &'a [Source]) -> Vec<(BorrowedFd<'a>, Grant)> {
        let mut grants = vec![(self.top.as_fd(), Grant::Read), (self.devices.as_fd(), Grant::Devices)];
        grants.extend(self.temporary.iter().map(|folder| (folder.as_fd(), Grant::Everything)));
        let writable = requested.iter().filter(|source| source.kind == Kind::Writable);
        grants.extend(writable.map(|source| (source.tree.as_fd(), Grant::Write)));
        grants
    }
}

fn mount_scratch(limit: u64) -> io::Result<[OwnedFd; 3]> {
    let scratch = &LAYOUT.scratch[1..];
    // One page more than the limit: a tool may use all of its limit, and a size of 0 would mean no limit at all.
    let pages = limit.min(MAX_SCRATCH_BYTES).div_ceil(page_size() as u64) + 1;
    let options = CString::new(format!("nr_blocks={pages},nr_inodes={}", pages + SPARE_INODES))?;
    mount("tmpfs", scratch, "tmpfs", PLAIN, options.as_c_str())?;
    let share = |name, target| {
        let part = format!("{scratch}/{name}");
        fs::create_dir(&part)?;
        mount_bind(&part, target)?;
        folder(target)
    };
    let (tmp, shm) = (share("tmp", "tmp")?, share("shm", "dev/shm")?);
    Ok([share("scratch", scratch)?, tmp, shm]) // Last, because it covers the other two.
}

fn folder(path: &str) -> io::Result<OwnedFd> {
    Ok(open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
