//! One run's cgroup, version 1 or 2. It is created with the run's limits, polled for violations,
//! and removed when dropped.

mod location;
mod parent;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

pub(crate) use location::CgroupPaths;
use location::Version;
pub(crate) use parent::ParentCgroup;

use crate::linux::kernel_file;
use crate::protocol::{Enforcement, Limit, Limits};

/// The kernel's default period, so that only the quota needs writing.
const CPU_PERIOD_MICROS: u64 = 100_000;
const CPU_QUOTA_MICROS: std::ops::RangeInclusive<u64> = 1_000..=1 << 40;
const MAX_PIDS: u64 = 1 << 22;
/// How much memory may still be charged to a cgroup that is reused. It is not zero, because the
/// kernel frees a sandbox's own structures a moment after the sandbox has ended.
const MAX_LEFTOVER_BYTES: u64 = 2 << 20;
const REMOVAL_TRIES: u32 = 500;
/// A file of counters has at most a few short lines.
const MAX_COUNTER_FILE_BYTES: usize = 512;

pub(crate) struct Cgroup {
    paths: CgroupPaths,
    /// The limits on memory, CPU and processes that are in force, unless one has been lifted.
    applied: Cell<Option<(u64, u32, u32)>>,
    /// The files that have been read. They stay open, since every poll and every run reads them.
    counter_files: RefCell<BTreeMap<&'static str, File>>,
    join_method: OnceCell<JoinMethod>,
}

/// How a sandbox's first process joins its cgroup. Both methods avoid migrating a whole process,
/// which takes a lock that every fork on the host needs, and waits several milliseconds for it.
pub(crate) enum JoinMethod {
    /// Version 2: the process is created inside this cgroup folder, with `CLONE_INTO_CGROUP`.
    CloneInto(File),
    /// Version 1: the process writes `0` to each of these `tasks` files. The list is empty if the
    /// run has no cgroup.
    TasksFiles(Vec<File>),
}

impl JoinMethod {
    pub(crate) fn clone_target(&self) -> Option<BorrowedFd<'_>> {
        if let Self::CloneInto(folder) = self {
            Some(folder.as_fd())
        } else {
            None
        }
    }

    pub(crate) fn tasks_files(&self) -> &[File] {
        if let Self::TasksFiles(files) = self {
            files
        } else {
            &[]
        }
    }

    /// Joins the cgroup. Call this from the new process.
    pub(crate) fn join(&self) -> io::Result<()> {
        self.tasks_files()
            .iter()
            .try_for_each(|mut tasks| tasks.write_all(b"0"))
    }
}

impl Cgroup {
    pub(crate) fn create(paths: CgroupPaths, limits: &Limits) -> io::Result<Self> {
        let cgroup = Self {
            paths,
            applied: Cell::new(None),
            counter_files: RefCell::default(),
            join_method: OnceCell::new(),
        };
        cgroup.paths.folders().try_for_each(fs::create_dir)?;
        cgroup.apply_limits(limits).map(|()| cgroup)
    }

    /// Prepares the cgroup for another run, after a run that stayed within its limits.
    ///
    /// This is done only on version 1, where a new cgroup costs three folders and the memory peak
    /// can be reset, and only if the last run left almost no memory charged to it.
    pub(crate) fn reuse(self, limits: &Limits) -> Option<Self> {
        let is_clean = self.paths.version == Version::V1
            && self.read_memory_counter("memory.usage_in_bytes")? <= MAX_LEFTOVER_BYTES;
        (is_clean
            && write_setting(&self.paths.memory, "memory.max_usage_in_bytes", 0)
                .and_then(|()| self.apply_limits(limits))
                .is_ok())
        .then_some(self)
    }

    fn apply_limits(&self, limits: &Limits) -> io::Result<()> {
        let wanted = Some((limits.memory_bytes, limits.cpu_millicores, limits.processes));
        if self.applied.take() != wanted {
            self.write_limits(limits)?;
        }
        self.applied.set(wanted);
        Ok(())
    }

    fn write_limits(&self, limits: &Limits) -> io::Result<()> {
        let CgroupPaths {
            version,
            memory,
            pids,
            cpu,
        } = &self.paths;
        let quota = u64::from(limits.cpu_millicores) * CPU_PERIOD_MICROS / 1000;
        let quota = quota.clamp(*CPU_QUOTA_MICROS.start(), *CPU_QUOTA_MICROS.end());
        write_setting(
            pids,
            "pids.max",
            (u64::from(limits.processes) + 1).min(MAX_PIDS),
        )?; // One more, for init.
        match version {
            Version::V2 => {
                write_setting(memory, "memory.max", limits.memory_bytes)?;
                ignore_error_kind(
                    ErrorKind::NotFound,
                    write_setting(memory, "memory.swap.max", 0),
                )?;
                write_setting(cpu, "cpu.max", quota)?;
            }
            Version::V1 => {
                write_setting(memory, "memory.limit_in_bytes", limits.memory_bytes)?;
                write_setting(memory, "memory.memsw.limit_in_bytes", limits.memory_bytes)
                    .or_else(|_| write_setting(memory, "memory.swappiness", 0))?;
                // The kernel refuses a quota above the worker's own, which then applies to the run
                // anyway.
                match write_setting(cpu, "cpu.cfs_quota_us", quota) {
                    Err(error) if error.kind() == ErrorKind::InvalidInput => {
                        write_setting(cpu, "cpu.cfs_quota_us", -1)?
                    }
                    other => other?,
                }
            }
        }
        Ok(())
    }

    pub(crate) fn join_method(&self) -> io::Result<&JoinMethod> {
        if let Some(opened) = self.join_method.get() {
            return Ok(opened);
        }
        let opened = match self.paths.version {
            Version::V2 => JoinMethod::CloneInto(File::open(&self.paths.memory)?),
            Version::V1 => JoinMethod::TasksFiles(self.open_join_files()?),
        };
        Ok(self.join_method.get_or_init(|| opened))
    }

    /// Opens the files through which a running process joins the cgroup, by writing `0` to each.
    pub(crate) fn open_join_files(&self) -> io::Result<Vec<File>> {
        let name = self.by_version("cgroup.procs", "tasks");
        self.paths
            .folders()
            .map(|folder| OpenOptions::new().write(true).open(folder.join(name)))
            .collect()
    }

    /// Returns the limit for which the kernel has killed a process or refused a fork, if any.
    pub(crate) fn exceeded_limit(&self) -> Option<Limit> {
        let happened = |folder: &Path, file, key| {
            self.read_counters(folder, file)
                .is_some_and(|events| parse_counter(&events, key) > Some(0))
        };
        if happened(
            &self.paths.memory,
            self.by_version("memory.events", "memory.oom_control"),
            "oom_kill",
        ) {
            Some(Limit::Memory)
        } else {
            happened(&self.paths.pids, "pids.events", "max").then_some(Limit::Processes)
        }
    }

    /// Returns `None` for version 2 before Linux 5.19, which does not record the peak.
    pub(crate) fn memory_peak_bytes(&self) -> Option<u64> {
        self.read_memory_counter(self.by_version("memory.peak", "memory.max_usage_in_bytes"))
    }

    fn read_memory_counter(&self, name: &'static str) -> Option<u64> {
        let text = self.read_counters(&self.paths.memory, name)?;
        text.trim().parse().ok()
    }

    fn read_counters(&self, folder: &Path, name: &'static str) -> Option<String> {
        let mut files = self.counter_files.borrow_mut();
        let file = match files.entry(name) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(File::open(folder.join(name)).ok()?),
        };
        kernel_file::read_again::<MAX_COUNTER_FILE_BYTES>(file)
    }

    pub(crate) fn lift_cpu_limit(&self) {
        self.applied.set(None);
        let _ = write_setting(
            &self.paths.cpu,
            self.by_version("cpu.max", "cpu.cfs_quota_us"),
            self.by_version("max", "-1"),
        );
    }

    fn by_version(&self, two: &'static str, one: &'static str) -> &'static str {
        match self.paths.version {
            Version::V2 => two,
            Version::V1 => one,
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for folder in self.paths.folders() {
            // A reaped process can stay counted for a moment. A folder that outlasts these tries is
            // removed with the parent cgroup.
            for _ in 0..REMOVAL_TRIES {
                match fs::remove_dir(folder) {
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                    _ => break,
                }
            }
        }
    }
}

pub(crate) fn enforcement(has_cgroup: bool) -> Enforcement {
    if has_cgroup {
        Enforcement::Cgroup
    } else {
        Enforcement::Polled
    }
}

/// Returns the number after `key` in a kernel file that has a key at the start of each line.
pub(crate) fn parse_counter(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

fn write_setting(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let written = OpenOptions::new()
        .write(true)
        .open(folder.join(file))
        .and_then(|mut file| file.write_all(value.to_string().as_bytes()));
    written.map_err(|error| io::Error::new(error.kind(), format!("{file}: {error}")))
}

fn ignore_error_kind(kind: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if error.kind() == kind {
            Ok(())
        } else {
            Err(error)
        }
    })
}
