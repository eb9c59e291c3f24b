//! The cgroup that contains all of one runner's runs. It is always created beneath the worker's own
//! cgroup, so whatever limits the worker also limits its tools.
//!
//! A runner keeps its folders locked. An unlocked folder belongs to a dead runner, and the next
//! runner to start or stop removes it. On version 1 each hierarchy's folder has its own lock, since
//! two workers may share a cgroup in one hierarchy and not in another.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::{Pid, getppid};

use super::location::{CgroupPaths, Version};
use super::write_setting;
use crate::linux::usage::ProcessStat;

const RUNS_PREFIX: &str = "toolbus-runs-";
/// Version 2 gives controllers only to the children of a cgroup without processes, so the worker
/// moves into a child cgroup of this name.
const WORKER_LEAF: &str = "toolbus-worker";
const ENABLE_CONTROLLERS: &str = "+memory +pids +cpu";
const DISABLE_CONTROLLERS: &str = "-memory -pids -cpu";

pub(crate) struct ParentCgroup {
    worker: CgroupPaths,
    runs: CgroupPaths,
    locks: Vec<File>,
}

impl ParentCgroup {
    /// Returns `None` unless memory, processes and CPU can all be limited.
    pub(crate) fn create() -> Option<Self> {
        let read = |path| {
            fs::read(path)
                .ok()
                .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        };
        let mut worker =
            CgroupPaths::find(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)?;
        if worker.version == Version::V2 && worker.memory.ends_with(WORKER_LEAF) {
            worker = CgroupPaths::unified(worker.memory.parent()?.into());
        }
        // The name includes the time because runners in different PID namespaces can have the same
        // process id.
        let started = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_nanos();
        let runs = worker.child(&format!("{RUNS_PREFIX}{}-{started:x}", std::process::id()));
        let mut parent = Self {
            worker,
            runs,
            locks: Vec::new(),
        };
        parent.create_and_lock().ok()?;
        Some(parent)
    }

    /// Creates the folders again if something has removed them. If that fails, the next run fails
    /// and reports why.
    pub(crate) fn recreate_if_missing(&mut self) {
        if !self.runs.folders().all(Path::exists) {
            self.locks.clear();
            let _ = self.create_and_lock();
        }
    }

    pub(crate) fn paths_for_run(&self, run: u64) -> CgroupPaths {
        self.runs.child(&run.to_string())
    }

    fn create_and_lock(&mut self) -> io::Result<()> {
        let _lock = self.lock_worker_cgroup()?;
        self.remove_abandoned();
        self.runs.folders().try_for_each(fs::create_dir_all)?;
        if self.worker.version == Version::V2 {
            self.delegate()?;
            write_setting(
                &self.runs.memory,
                "cgroup.subtree_control",
                ENABLE_CONTROLLERS,
            )?;
        }
        self.locks = lock_all(&self.runs)?;
        Ok(())
    }

    /// While this lock is held, no other runner can remove a folder that has been created but not
    /// yet locked.
    fn lock_worker_cgroup(&self) -> io::Result<Vec<File>> {
        lock_all(&self.worker)
    }

    fn delegate(&self) -> io::Result<()> {
        let own = &self.worker.memory;
        match write_setting(own, "cgroup.subtree_control", ENABLE_CONTROLLERS) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            done => return done,
        }
        let members = members(own)?;
        if !members.iter().all(|&pid| belongs_to_worker(pid)) {
            return Err(io::Error::other(
                "the worker shares its cgroup with processes that are not its own",
            ));
        }
        fs::create_dir_all(own.join(WORKER_LEAF))?;
        move_all(&members, &own.join(WORKER_LEAF));
        write_setting(own, "cgroup.subtree_control", ENABLE_CONTROLLERS)
    }

    fn undelegate(&self) -> io::Result<()> {
        let own = &self.worker.memory;
        let leaf = self.worker.memory.join(WORKER_LEAF);
        let members = members(&leaf)?;
        if subfolders(own).all(|folder| folder == leaf) {
            let _ = write_setting(own, "cgroup.subtree_control", DISABLE_CONTROLLERS);
            move_all(&members, own);
            fs::remove_dir(leaf)?;
        }
        Ok(())
    }

    /// Removes the cgroups of dead runners. The kernel refuses to remove a cgroup that has a
    /// process in it, so this can never harm a run.
    fn remove_abandoned(&self) {
        for folder in self.worker.folders().flat_map(subfolders) {
            let Some(name) = folder.file_name().and_then(|name| name.to_str()) else {
                continue;
            };
            let in_use = || File::open(&folder).is_ok_and(|lock| lock.try_lock().is_err());
            if name.starts_with(RUNS_PREFIX) && !in_use() {
                for run in subfolders(&folder) {
                    let _ = fs::remove_dir(run);
                }
                let _ = fs::remove_dir(&folder);
            }
        }
    }
}

impl Drop for ParentCgroup {
    fn drop(&mut self) {
        let _lock = self.lock_worker_cgroup();
        self.locks.clear();
        self.remove_abandoned();
        if self.worker.version == Version::V2 {
            let _ = self.undelegate();
        }
    }
}

fn lock_all(paths: &CgroupPaths) -> io::Result<Vec<File>> {
    paths
        .folders()
        .map(|folder| File::open(folder).and_then(|file| file.lock().map(|()| file)))
        .collect()
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

fn members(cgroup: &Path) -> io::Result<Vec<u64>> {
    Ok(fs::read_to_string(cgroup.join("cgroup.procs"))?
        .lines()
        .filter_map(|line| line.parse().ok())
        .collect())
}

/// Errors are ignored: a process that cannot be moved has either exited or will make the caller's
/// next step fail.
fn move_all(pids: &[u64], cgroup: &Path) {
    for pid in pids {
        let _ = write_setting(cgroup, "cgroup.procs", pid);
    }
}

/// Returns whether `pid` is the worker, descends from it, or has exited.
fn belongs_to_worker(mut pid: u64) -> bool {
    let worker = Pid::as_raw(getppid()) as u64;
    while pid != 0 && pid != worker {
        let Ok(stat) = fs::read(format!("/proc/{pid}/stat")) else {
            return true;
        };
        pid = ProcessStat::parse(&String::from_utf8_lossy(&stat)).map_or(0, |stat| stat.parent_pid);
    }
    pid != 0
}
