//! The sandbox's file system: an empty root in memory, filled, entered and then made read-only.
//!
//! Until [`Root::enter`] the new root is the working folder, and paths in it are written without their first slash.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, Mode, OFlags, open};
use rustix::mount::{MountAttrFlags, MountFlags, OpenTreeFlags, UnmountFlags, mount, mount_bind, open_tree, unmount};
use rustix::param::page_size;
use rustix::process::{chdir, pivot_root};

use super::sources::{Kind, Source};
use crate::command::Layout;
use crate::linux::confine::files::Grant;
use crate::linux::confine::identity::INSIDE;
use crate::linux::host::System;
use crate::linux::sys::{self, Depth};
use crate::protocol::{Role, Spec, Tier};

pub(super) const TOOL: &str = "/tool";
const HOME: &str = "/tmp";
const SCRATCH: &str = "/run/tool/scratch";
const OUT: &str = "/run/tool/out";
const CONTEXT: &str = "/run/tool/context.json";

/// Where the new root is mounted while it is built. Any folder that every host has will do: it is hidden only in this mount namespace, and only after the host's paths have been opened.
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

pub(super) fn layout() -> Layout {
    Layout { home: HOME.into(), scratch: SCRATCH.into(), out: OUT.into(), context: CONTEXT.into() }
}

/// A root that lacks only its `/proc`.
pub(super) struct Site {
    top: OwnedFd,
    devices: OwnedFd,
    /// `$TMPDIR`, `$TOOLBUS_OUT`, `/tmp` and `/dev/shm`: folders of one file system, so that they share one limit.
    temporary: [OwnedFd; 4],
    /// A warm child's context arrives after the root has been made read-only, and is written through this writable copy of its mount.
    context: Option<OwnedFd>,
}

pub(super) struct Root {
    site: Site,
    proc: OwnedFd,
}

impl Site {
    /// Mounts `/proc`. The kernel allows this only while the host's `/proc` is still visible.
    pub(super) fn mount_proc(self, tier: &Tier) -> io::Result<Root> {
        let mut flags = PLAIN | MountFlags::NOEXEC;
        // Under gVisor it stays writable: `runsc` writes its user maps through it, and shows the tool a `/proc` of its own.
        flags.set(MountFlags::RDONLY, !matches!(tier, Tier::Gvisor { .. }));
        mount("proc", "proc", "proc", flags, None)?;
        Ok(Root { site: self, proc: folder("proc")? })
    }
}

impl Root {
    pub(super) fn furnish(system: &System, sources: &[Source], spec: &Spec) -> io::Result<Site> {
        mount("tmpfs", BUILDING_SITE, "tmpfs", PLAIN, c"mode=755")?;
        chdir(BUILDING_SITE)?;
        for folder in ["/dev", "/dev/shm", "/etc", "/proc", "/run", "/run/tool", HOME, TOOL, SCRATCH, OUT] {
            fs::create_dir(&folder[1..])?;
        }
        sources.iter().try_for_each(Source::attach)?;
        for (link, destination) in &system.links {
            symlink(destination, link.strip_prefix("/").map_err(io::Error::other)?)?;
        }
        for (link, destination) in DEVICE_LINKS {
            symlink(destination, link)?;
        }
        let id = if let Tier::Gvisor { .. } = spec.tier { 0 } else { INSIDE };
        fs::write("etc/passwd", format!("tool:x:{id}:{id}::{HOME}:/bin/sh\n"))?;
        fs::write("etc/group", format!("tool:x:{id}:\n"))?;
        let doors =
            spec.doors.iter().filter_map(|door| Some(format!("{} {}\n", door.address.ip(), door.name.as_ref()?)));
        fs::write("etc/hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n".to_owned() + &doors.collect::<String>())?;
        fs::write(&CONTEXT[1..], &spec.context)?;
        let copy = || open_tree(CWD, &CONTEXT[1..], OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC);
        let (context, temporary) =
            ((spec.role == Role::Child).then(copy).transpose()?, mount_scratch(spec.limits.scratch_bytes)?);
        Ok(Site { top: folder(".")?, devices: folder("dev")?, temporary, context })
    }

    pub(super) fn enter(&self) -> io::Result<()> {
        pivot_root(".", ".")?; // Stacks the old root on the new one, from where it can be taken off.
        unmount(".", UnmountFlags::DETACH)?;
        Ok(chdir("/")?)
    }

    pub(super) fn seal(&self) -> io::Result<()> {
        sys::restrict_mount(self.site.top.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, Depth::OneMount)
    }

    /// Returns the descriptors that the supervisor needs: `/proc`, the scratch and output folders, and a warm child's context file.
    pub(super) fn views(&self) -> Vec<BorrowedFd<'_>> {
        [&self.proc].into_iter().chain(&self.site.temporary[..2]).chain(&self.site.context).map(AsFd::as_fd).collect()
    }

    pub(super) fn grants<'a>(&'a self, requested: &'a [Source]) -> Vec<(BorrowedFd<'a>, Grant)> {
        let Site { top, devices, temporary, .. } = &self.site;
        let mut grants = vec![(top.as_fd(), Grant::Read), (devices.as_fd(), Grant::Devices)];
        grants.extend(temporary.iter().map(|folder| (folder.as_fd(), Grant::Everything)));
        let writable = requested.iter().filter(|source| source.kind == Kind::Writable);
        grants.extend(writable.map(|source| (source.tree.as_fd(), Grant::Write)));
        grants
    }
}

fn mount_scratch(limit: u64) -> io::Result<[OwnedFd; 4]> {
    let scratch = &SCRATCH[1..];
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
    let (out, tmp, shm) = (share("out", &OUT[1..])?, share("tmp", "tmp")?, share("shm", "dev/shm")?);
    Ok([share("scratch", scratch)?, out, tmp, shm]) // Last, because it covers the others.
}

fn folder(path: &str) -> io::Result<OwnedFd> {
    Ok(open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
