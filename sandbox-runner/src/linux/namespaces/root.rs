//! The sandbox's file system: an empty root in memory, filled, entered and then made read-only.
//!
//! Until [`Root::enter`] the new root is the working folder, and paths in it are written without
//! their first slash.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, Mode, OFlags, open};
use rustix::mount::{
    MountAttrFlags, MountFlags, OpenTreeFlags, UnmountFlags, mount, mount_bind, open_tree, unmount,
};
use rustix::param::page_size;
use rustix::process::{chdir, pivot_root};

use super::layout::{CONTEXT_FILE, HOME_DIR, OUT_DIR, SCRATCH_DIR, TOOL_DIR};
use super::mounts::{DetachedMount, MountKind};
use crate::linux::confine::files::PathAccess;
use crate::linux::confine::identity::SANDBOX_USER_ID;
use crate::linux::host::SystemFiles;
use crate::linux::sys::{self, MountScope};
use crate::protocol::{Role, Spec, Tier};

/// Where the new root is mounted while it is built. Any folder that every host has will do: it is
/// hidden only in this mount namespace, and only after the host's paths have been opened.
const STAGING_DIR: &str = "/dev";
const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const MAX_SCRATCH_BYTES: u64 = 1 << 44;
const SPARE_INODES: u64 = 1024;

const DEVICE_LINKS: [(&str, &str); 4] = [
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
];

/// A root that lacks only its `/proc`.
pub(super) struct PartialRoot {
    top: OwnedFd,
    devices: OwnedFd,
    /// `$TMPDIR`, `$TOOLBUS_OUT`, `/tmp` and `/dev/shm`: folders of one file system, so that they
    /// share one limit.
    temporary: [OwnedFd; 4],
    /// A warm child's context arrives after the root has been made read-only, and is written
    /// through this writable copy of its mount.
    context: Option<OwnedFd>,
}

pub(super) struct Root {
    partial: PartialRoot,
    proc: OwnedFd,
}

impl PartialRoot {
    /// Mounts `/proc`. The kernel allows this only while the host's `/proc` is still visible.
    pub(super) fn mount_proc(self, tier: &Tier) -> io::Result<Root> {
        let mut flags = NOSUID_NODEV | MountFlags::NOEXEC;
        // Under gVisor it stays writable: `runsc` writes its user maps through it, and shows the
        // tool a `/proc` of its own.
        flags.set(MountFlags::RDONLY, !matches!(tier, Tier::Gvisor { .. }));
        mount("proc", "proc", "proc", flags, None)?;
        Ok(Root {
            partial: self,
            proc: open_folder("proc")?,
        })
    }
}

impl Root {
    pub(super) fn populate(
        system: &SystemFiles,
        sources: &[DetachedMount],
        spec: &Spec,
    ) -> io::Result<PartialRoot> {
        mount("tmpfs", STAGING_DIR, "tmpfs", NOSUID_NODEV, c"mode=755")?;
        chdir(STAGING_DIR)?;
        for folder in [
            "/dev",
            "/dev/shm",
            "/etc",
            "/proc",
            "/run",
            "/run/tool",
            HOME_DIR,
            TOOL_DIR,
            SCRATCH_DIR,
            OUT_DIR,
        ] {
            fs::create_dir(&folder[1..])?;
        }
        sources.iter().try_for_each(DetachedMount::attach)?;
        for (link, destination) in &system.links {
            symlink(
                destination,
                link.strip_prefix("/").map_err(io::Error::other)?,
            )?;
        }
        for (link, destination) in DEVICE_LINKS {
            symlink(destination, link)?;
        }
        let id = if let Tier::Gvisor { .. } = spec.tier {
            0
        } else {
            SANDBOX_USER_ID
        };
        fs::write(
            "etc/passwd",
            format!("tool:x:{id}:{id}::{HOME_DIR}:/bin/sh\n"),
        )?;
        fs::write("etc/group", format!("tool:x:{id}:\n"))?;
        let host_entries = spec.doors.iter().filter_map(|forward| {
            Some(format!(
                "{} {}\n",
                forward.address.ip(),
                forward.name.as_ref()?
            ))
        });
        fs::write(
            "etc/hosts",
            "127.0.0.1 localhost sandbox\n::1 localhost\n".to_owned()
                + &host_entries.collect::<String>(),
        )?;
        fs::write(&CONTEXT_FILE[1..], &spec.context)?;
        let copy = || {
            open_tree(
                CWD,
                &CONTEXT_FILE[1..],
                OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
            )
        };
        let context = (spec.role == Role::Child).then(copy).transpose()?;
        let temporary = mount_scratch(spec.limits.scratch_bytes)?;
        Ok(PartialRoot {
            top: open_folder(".")?,
            devices: open_folder("dev")?,
            temporary,
            context,
        })
    }

    pub(super) fn enter(&self) -> io::Result<()> {
        // Stacks the old root on the new one, from where it can be taken off.
        pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        Ok(chdir("/")?)
    }

    pub(super) fn make_read_only(&self) -> io::Result<()> {
        sys::restrict_mount(
            self.partial.top.as_fd(),
            MountAttrFlags::MOUNT_ATTR_RDONLY,
            MountScope::OneMount,
        )
    }

    /// Returns the descriptors that the supervisor needs: `/proc`, the scratch and output folders,
    /// and a warm child's context file.
    pub(super) fn supervisor_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        [&self.proc]
            .into_iter()
            .chain(&self.partial.temporary[..2])
            .chain(&self.partial.context)
            .map(AsFd::as_fd)
            .collect()
    }

    pub(super) fn grants<'a>(
        &'a self,
        requested: &'a [DetachedMount],
    ) -> Vec<(BorrowedFd<'a>, PathAccess)> {
        let PartialRoot {
            top,
            devices,
            temporary,
            ..
        } = &self.partial;
        let mut grants = vec![
            (top.as_fd(), PathAccess::Read),
            (devices.as_fd(), PathAccess::Devices),
        ];
        grants.extend(
            temporary
                .iter()
                .map(|folder| (folder.as_fd(), PathAccess::Everything)),
        );
        let writable = requested
            .iter()
            .filter(|source| source.kind == MountKind::Writable);
        grants.extend(writable.map(|source| (source.tree.as_fd(), PathAccess::Write)));
        grants
    }
}

fn mount_scratch(limit: u64) -> io::Result<[OwnedFd; 4]> {
    let scratch = &SCRATCH_DIR[1..];
    // One page more than the limit: a tool may use all of its limit, and a size of 0 would mean no
    // limit at all.
    let pages = limit.min(MAX_SCRATCH_BYTES).div_ceil(page_size() as u64) + 1;
    let options = CString::new(format!(
        "nr_blocks={pages},nr_inodes={}",
        pages + SPARE_INODES
    ))?;
    mount("tmpfs", scratch, "tmpfs", NOSUID_NODEV, options.as_c_str())?;
    let share = |name, target| {
        let part = format!("{scratch}/{name}");
        fs::create_dir(&part)?;
        mount_bind(&part, target)?;
        open_folder(target)
    };
    let out = share("out", &OUT_DIR[1..])?;
    let tmp = share("tmp", "tmp")?;
    let shm = share("shm", "dev/shm")?;
    Ok([share("scratch", scratch)?, out, tmp, shm]) // Last, because it covers the others.
}

fn open_folder(path: &str) -> io::Result<OwnedFd> {
    Ok(open(
        path,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}
