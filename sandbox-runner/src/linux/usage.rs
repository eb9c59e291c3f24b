//! Measures a run against its limits: from its cgroup's counters, or else by reading `/proc`.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{Dir, Mode, OFlags, fstatvfs, openat};
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::Pid;

use crate::folder;
use crate::linux::cgroup::{self, Cgroup};
use crate::linux::landlock::session;
use crate::linux::namespaces::GVISOR_PROCESSES;
use crate::protocol::{Enforcement, Limit, Limits};

/// After this long, a warm parent is assumed to have finished its import, and is polled less often.
const IMPORT_TIME: Duration = Duration::from_secs(30);

pub(crate) struct UsageMeter {
    limits: Limits,
    scope: ProcessScope,
    began: Instant,
    // Declared before `cgroup`, so that the scratch folder's pages are freed before their cgroup is
    // removed.
    folders: Option<SandboxFolders>,
    cgroup: Option<Cgroup>,
    peak: Sample,
    reported_memory_bytes: u64,
}

/// Which of the processes in a run's `/proc` are its own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProcessScope {
    /// Every process of the run's PID namespace.
    Namespace,
    /// A warm parent, without its children, which have namespaces and limits of their own.
    WithoutChildren,
    /// Each of the tool's processes is one host process. Their threads are gVisor's own, and are
    /// not counted.
    Gvisor,
    /// The members of this session, whose leader is init, in the host's `/proc`.
    Session(Pid),
}

struct SandboxFolders {
    proc: OwnedFd,
    scratch: OwnedFd,
    out: OwnedFd,
}

#[derive(Default)]
struct Sample {
    memory_bytes: u64,
    threads: u64,
    cpu: Duration,
}

impl UsageMeter {
    pub(crate) fn new(limits: Limits, cgroup: Option<Cgroup>, scope: ProcessScope) -> Self {
        Self {
            limits,
            scope,
            began: Instant::now(),
            folders: None,
            cgroup,
            peak: Sample::default(),
            reported_memory_bytes: 0,
        }
    }

    pub(crate) fn watch(&mut self, folders: Vec<OwnedFd>) {
        let [proc, scratch, out] = folders
            .try_into()
            .expect("a sandbox that starts shows three folders");
        self.folders = Some(SandboxFolders { proc, scratch, out });
    }

    pub(crate) fn out_folder(&self) -> Option<BorrowedFd<'_>> {
        self.folders.as_ref().map(|folders| folders.out.as_fd())
    }

    /// Records the usage that init or a warm child reported. A child's memory includes its
    /// parent's, so this figure is used only where no cgroup gives a better one.
    pub(crate) fn record_reported_usage(&mut self, cpu: Duration, memory_bytes: u64) {
        self.peak.cpu = self.peak.cpu.max(cpu);
        self.reported_memory_bytes = self.reported_memory_bytes.max(memory_bytes);
    }

    pub(crate) fn enforcement(&self) -> Enforcement {
        cgroup::enforcement(self.cgroup.is_some())
    }

    /// With a cgroup, polling can be slower: the kernel has already refused the excess, and a poll
    /// only ends the run.
    pub(crate) fn poll_interval(&self) -> Duration {
        let is_at_rest =
            self.scope == ProcessScope::WithoutChildren && self.began.elapsed() > IMPORT_TIME;
        Duration::from_millis(if is_at_rest {
            2000
        } else if self.cgroup.is_some() {
            100
        } else {
            25
        })
    }

    pub(crate) fn exceeded_limit(&mut self) -> Option<Limit> {
        let exceeded_limit = match &self.cgroup {
            Some(cgroup) if self.scope == ProcessScope::Gvisor => {
                cgroup.exceeded_limit().or_else(|| {
                    self.sample();
                    (self.peak.threads > self.limits.processes.into()).then_some(Limit::Processes)
                })
            }
            Some(cgroup) => cgroup.exceeded_limit(),
            None => {
                self.sample();
                self.peak.exceeded_limit(&self.limits, self.began.elapsed())
            }
        };
        exceeded_limit.or_else(|| {
            self.folders
                .as_ref()?
                .scratch_is_full(self.scope, &self.limits)
                .then_some(Limit::Scratch)
        })
    }

    pub(crate) fn sample(&mut self) {
        let Some(now) = self
            .folders
            .as_ref()
            .map(|folders| folders.sample(self.scope, self.limits.memory_bytes))
        else {
            return;
        };
        self.peak = Sample {
            memory_bytes: self.peak.memory_bytes.max(now.memory_bytes),
            threads: self.peak.threads.max(now.threads),
            cpu: self.peak.cpu.max(now.cpu),
        };
    }

    /// Exiting takes CPU time too, so throttled processes would be slow to die.
    pub(crate) fn lift_cpu_limit(&self) {
        if let Some(cgroup) = &self.cgroup {
            cgroup.lift_cpu_limit();
        }
    }

    pub(crate) fn into_cgroup(self) -> Option<Cgroup> {
        self.cgroup
    }

    pub(crate) fn cpu(&self) -> Duration {
        self.peak.cpu
    }

    pub(crate) fn memory_peak_bytes(&self) -> u64 {
        let counted = self.cgroup.as_ref().and_then(Cgroup::memory_peak_bytes);
        counted.unwrap_or(self.peak.memory_bytes.max(self.reported_memory_bytes))
    }
}

impl Sample {
    fn exceeded_limit(&self, limits: &Limits, elapsed: Duration) -> Option<Limit> {
        let budgeted_time = limits
            .cpu_head_start
            .map_or(limits.wall_time, |head_start| elapsed + head_start);
        if self.memory_bytes > limits.memory_bytes {
            Some(Limit::Memory)
        } else if self.threads > u64::from(limits.processes) {
            Some(Limit::Processes)
        } else if self.cpu > budgeted_time.saturating_mul(limits.cpu_millicores) / 1000 {
            Some(Limit::Cpu)
        } else {
            None
        }
    }
}

impl SandboxFolders {
    /// The scratch file system has room for one page more than the limit, so being full means being
    /// over the limit.
    fn scratch_is_full(&self, scope: ProcessScope, limits: &Limits) -> bool {
        if let ProcessScope::Session(_) = scope {
            return folder::exceeds_size(self.scratch.as_fd(), limits.scratch_bytes);
        }
        fstatvfs(&self.scratch).is_ok_and(|space| space.f_bfree == 0 || space.f_ffree == 0)
    }

    fn sample(&self, scope: ProcessScope, memory_limit: u64) -> Sample {
        let entries = Dir::read_from(&self.proc)
            .into_iter()
            .flatten()
            .map_while(Result::ok);
        let pids = entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse::<u32>().ok());
        let pids = pids.filter(|pid| self.is_in_scope(scope, *pid));
        let init = if let ProcessScope::Session(leader) = scope {
            leader.as_raw_pid() as u32
        } else {
            1
        };
        let all: Vec<_> = pids
            .filter_map(|pid| Some((pid, ProcessStat::parse(&self.read_proc_file(pid, "stat")?)?)))
            .collect();
        // Init's memory and threads are not the tool's, but its CPU time includes that of the
        // children it reaped.
        let tools = || all.iter().filter(|(pid, _)| *pid != init);
        let ticks: u64 = all.iter().map(|(_, stat)| stat.cpu_ticks).sum();

        let in_memory = fstatvfs(&self.scratch).ok().filter(|_| init == 1);
        let scratch =
            in_memory.map_or(0, |space| (space.f_blocks - space.f_bfree) * space.f_frsize);
        let mut memory: u64 = tools().map(|(_, stat)| stat.resident_bytes).sum();
        // That sum is cheap, but counts libraries, and counts pages shared after a fork once for
        // each process.
        if memory + scratch > memory_limit {
            memory = tools()
                .map(|(pid, stat)| self.proportional_memory_bytes(*pid, stat))
                .sum();
        }
        Sample {
            memory_bytes: memory + scratch,
            threads: match scope {
                ProcessScope::Gvisor => (tools().count() as u64).saturating_sub(GVISOR_PROCESSES),
                _ => tools().map(|(_, stat)| stat.threads).sum(),
            },
            cpu: Duration::from_millis(ticks * 1000 / clock_ticks_per_second()),
        }
    }

    fn is_in_scope(&self, scope: ProcessScope, pid: u32) -> bool {
        match scope {
            ProcessScope::Namespace | ProcessScope::Gvisor => true,
            ProcessScope::Session(leader) => {
                Pid::from_raw(pid as i32).is_some_and(|pid| session::contains(leader, pid))
            }
            // A process in an inner namespace has one more id.
            ProcessScope::WithoutChildren => {
                self.read_proc_file(pid, "status").is_some_and(|status| {
                    status.lines().any(|line| {
                        line.starts_with("NSpid:") && line.split_ascii_whitespace().count() == 2
                    })
                })
            }
        }
    }

    fn proportional_memory_bytes(&self, pid: u32, stat: &ProcessStat) -> u64 {
        match self.read_proc_file(pid, "smaps_rollup") {
            Some(rollup) => {
                let kib = |key| cgroup::parse_counter(&rollup, key).unwrap_or(0);
                (kib("Pss_Anon:") + kib("Pss_Shmem:")) * 1024
            }
            // The process has just exited, or else it may not be inspected and its resident memory
            // counts in full.
            None => {
                let still = self
                    .read_proc_file(pid, "stat")
                    .and_then(|text| ProcessStat::parse(&text));
                still.map_or(0, |still| still.resident_bytes.min(stat.resident_bytes))
            }
        }
    }

    fn read_proc_file(&self, pid: u32, name: &str) -> Option<String> {
        let file = openat(
            &self.proc,
            format!("{pid}/{name}"),
            OFlags::RDONLY | OFlags::CLOEXEC,
            Mode::empty(),
        );
        let mut bytes = Vec::with_capacity(1024);
        File::from(file.ok()?).read_to_end(&mut bytes).ok()?;
        // A process chooses its own name, which need not be text.
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Counts the threads of a PID namespace from within it, without those of its first process.
pub(crate) fn threads_beside_init() -> u64 {
    let is_tool = |name: &str| name.parse::<u32>().is_ok_and(|pid| pid != 1);
    std::fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_name().to_str().is_some_and(is_tool))
        .filter_map(|entry| std::fs::read(entry.path().join("stat")).ok())
        .filter_map(|stat| ProcessStat::parse(&String::from_utf8_lossy(&stat)))
        .map(|stat| stat.threads)
        .sum()
}

/// The fields of `/proc/PID/stat` that matter here.
#[derive(Debug, PartialEq)]
pub(crate) struct ProcessStat {
    pub(crate) parent_pid: u64,
    cpu_ticks: u64,
    threads: u64,
    resident_bytes: u64,
}

impl ProcessStat {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (_, after_name) = text.rsplit_once(')')?;
        let fields: Vec<_> = after_name.split_ascii_whitespace().collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            parent_pid: field(4)?,
            cpu_ticks: field(14)? + field(15)? + field(16)? + field(17)?,
            threads: field(20)?,
            resident_bytes: field(24)? * page_size() as u64,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_fields() {
        let line =
            "7 (a) R 9 9) S 1 7 7 0 -1 4194304 90 0 0 0 10 20 30 40 20 0 3 0 500 8000000 5 0";
        let expected = ProcessStat {
            parent_pid: 1,
            cpu_ticks: 100,
            threads: 3,
            resident_bytes: 5 * page_size() as u64,
        };
        assert_eq!(ProcessStat::parse(line), Some(expected));
    }
}
