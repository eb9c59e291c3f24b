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

pub(crate) struct Meter {
    limits: Limits,
    census: Census,
    began: Instant,
    // Declared before `cgroup`, so that the scratch folder's pages are freed before their cgroup is removed.
    views: Option<Views>,
    cgroup: Option<Cgroup>,
    most: Sample,
    noted_bytes: u64,
}

/// Which of the processes in a run's `/proc` are its own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Census {
    /// Every process of the run's PID namespace.
    Namespace,
    /// A warm parent, without its children, which have namespaces and limits of their own.
    WithoutChildren,
    /// Each of the tool's processes is one host process. Their threads are gVisor's own, and are not counted.
    Gvisor,
    /// The members of this session, whose leader is init, in the host's `/proc`.
    Session(Pid),
}

struct Views {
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

impl Meter {
    pub(crate) fn new(limits: Limits, cgroup: Option<Cgroup>, census: Census) -> Self {
        Self { limits, census, began: Instant::now(), views: None, cgroup, most: Sample::default(), noted_bytes: 0 }
    }

    pub(crate) fn watch(&mut self, views: Vec<OwnedFd>) {
        let [proc, scratch, out] = views.try_into().expect("a sandbox that starts shows three folders");
        self.views = Some(Views { proc, scratch, out });
    }

    pub(crate) fn out_folder(&self) -> Option<BorrowedFd<'_>> {
        self.views.as_ref().map(|views| views.out.as_fd())
    }

    /// Records the usage that init or a warm child reported. A child's memory includes its parent's, so this figure is used only where no cgroup gives a better one.
    pub(crate) fn note(&mut self, cpu: Duration, memory_bytes: u64) {
        self.most.cpu = self.most.cpu.max(cpu);
        self.noted_bytes = self.noted_bytes.max(memory_bytes);
    }

    pub(crate) fn enforcement(&self) -> Enforcement {
        cgroup::enforcement(self.cgroup.is_some())
    }

    /// With a cgroup, polling can be slower: the kernel has already refused the excess, and a poll only ends the run.
    pub(crate) fn interval(&self) -> Duration {
        let is_at_rest = self.census == Census::WithoutChildren && self.began.elapsed() > IMPORT_TIME;
        Duration::from_millis(if is_at_rest {
            2000
        } else if self.cgroup.is_some() {
            100
        } else {
            25
        })
    }

    pub(crate) fn breach(&mut self) -> Option<Limit> {
        let breach = match &self.cgroup {
            Some(cgroup) if self.census == Census::Gvisor => cgroup.breach().or_else(|| {
                self.sample();
                (self.most.threads > self.limits.processes.into()).then_some(Limit::Processes)
            }),
            Some(cgroup) => cgroup.breach(),
            None => {
                self.sample();
                self.most.breach(&self.limits)
            }
        };
        breach.or_else(|| self.views.as_ref()?.scratch_is_full(self.census, &self.limits).then_some(Limit::Scratch))
    }

    pub(crate) fn sample(&mut self) {
        let Some(now) = self.views.as_ref().map(|views| views.sample(self.census, self.limits.memory_bytes)) else {
            return;
        };
        self.most = Sample {
            memory_bytes: self.most.memory_bytes.max(now.memory_bytes),
            threads: self.most.threads.max(now.threads),
            cpu: self.most.cpu.max(now.cpu),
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
        self.most.cpu
    }

    pub(crate) fn memory_peak_bytes(&self) -> u64 {
        let counted = self.cgroup.as_ref().and_then(Cgroup::memory_peak_bytes);
        counted.unwrap_or(self.most.memory_bytes.max(self.noted_bytes))
    }
}

impl Sample {
    fn breach(&self, limits: &Limits) -> Option<Limit> {
        if self.memory_bytes > limits.memory_bytes {
            Some(Limit::Memory)
        } else if self.threads > u64::from(limits.processes) {
            Some(Limit::Processes)
        } else if self.cpu > limits.wall_time.saturating_mul(limits.cpu_millicores) / 1000 {
            Some(Limit::Cpu)
        } else {
            None
        }
    }
}

impl Views {
    /// The scratch file system has room for one page more than the limit, so being full means being over the limit.
    fn scratch_is_full(&self, census: Census, limits: &Limits) -> bool {
        if let Census::Session(_) = census {
            return folder::is_over(self.scratch.as_fd(), limits.scratch_bytes);
        }
        fstatvfs(&self.scratch).is_ok_and(|space| space.f_bfree == 0 || space.f_ffree == 0)
    }

    fn sample(&self, census: Census, memory_limit: u64) -> Sample {
        let entries = Dir::read_from(&self.proc).into_iter().flatten().map_while(Result::ok);
        let pids = entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse::<u32>().ok());
        let pids = pids.filter(|pid| self.counts(census, *pid));
        let init = if let Census::Session(leader) = census { leader.as_raw_pid() as u32 } else { 1 };
        let all: Vec<_> = pids.filter_map(|pid| Some((pid, Stat::parse(&self.read(pid, "stat")?)?))).collect();
        // Init's memory and threads are not the tool's, but its CPU time includes that of the children it reaped.
        let tools = || all.iter().filter(|(pid, _)| *pid != init);
        let ticks: u64 = all.iter().map(|(_, stat)| stat.ticks).sum();

        let in_memory = fstatvfs(&self.scratch).ok().filter(|_| init == 1);
        let scratch = in_memory.map_or(0, |space| (space.f_blocks - space.f_bfree) * space.f_frsize);
        let mut memory: u64 = tools().map(|(_, stat)| stat.resident_bytes).sum();
        // That sum is cheap, but counts libraries, and counts pages shared after a fork once for each process.
        if memory + scratch > memory_limit {
            memory = tools().map(|(pid, stat)| self.own_share_bytes(*pid, stat)).sum();
        }
        Sample {
            memory_bytes: memory + scratch,
            threads: match census {
                Census::Gvisor => (tools().count() as u64).saturating_sub(GVISOR_PROCESSES),
                _ => tools().map(|(_, stat)| stat.threads).sum(),
            },
            cpu: Duration::from_millis(ticks * 1000 / clock_ticks_per_second()),
        }
    }

    fn counts(&self, census: Census, pid: u32) -> bool {
        match census {
            Census::Namespace | Census::Gvisor => true,
            Census::Session(leader) => Pid::from_raw(pid as i32).is_some_and(|pid| session::holds(leader, pid)),
            // A process in an inner namespace has one more id.
            Census::WithoutChildren => self.read(pid, "status").is_some_and(|status| {
                status.lines().any(|line| line.starts_with("NSpid:") && line.split_ascii_whitespace().count() == 2)
            }),
        }
    }

    fn own_share_bytes(&self, pid: u32, stat: &Stat) -> u64 {
        match self.read(pid, "smaps_rollup") {
            Some(rollup) => {
                let kib = |key| cgroup::counter(&rollup, key).unwrap_or(0);
                (kib("Pss_Anon:") + kib("Pss_Shmem:")) * 1024
            }
            // The process has just exited, or else it may not be inspected and its resident memory counts in full.
            None => {
                let still = self.read(pid, "stat").and_then(|text| Stat::parse(&text));
                still.map_or(0, |still| still.resident_bytes.min(stat.resident_bytes))
            }
        }
    }

    fn read(&self, pid: u32, name: &str) -> Option<String> {
        let file = openat(&self.proc, format!("{pid}/{name}"), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        let mut bytes = Vec::with_capacity(1024);
        File::from(file.ok()?).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned()) // A process chooses its own name, which need not be text.
    }
}

/// The fields of `/proc/PID/stat` that matter here.
#[derive(Debug, PartialEq)]
pub(crate) struct Stat {
    pub(crate) parent: u64,
    ticks: u64,
    threads: u64,
    resident_bytes: u64,
}

impl Stat {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (_, after_name) = text.rsplit_once(')')?;
        let fields: Vec<_> = after_name.split_ascii_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok(); // Numbered as in proc_pid_stat(5).
        Some(Self {
            parent: field(4)?,
            ticks: field(14)? + field(15)? + field(16)? + field(17)?,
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
        let line = "7 (a) R 9 9) S 1 7 7 0 -1 4194304 90 0 0 0 10 20 30 40 20 0 3 0 500 8000000 5 0";
        let expected = Stat { parent: 1, ticks: 100, threads: 3, resident_bytes: 5 * page_size() as u64 };
        assert_eq!(Stat::parse(line), Some(expected));
    }
}
