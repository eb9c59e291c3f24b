//! Measures a run against its limits: from its cgroup's counters, or else by reading the sandbox's own `/proc`.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{Dir, Mode, OFlags, fstatvfs, openat};
use rustix::param::{clock_ticks_per_second, page_size};

use crate::cgroup::{self, Cgroup};
use crate::protocol::{Enforcement, Limit, Limits};
use crate::sys::Reaped;

pub(crate) struct Meter {
    limits: Limits,
    // Declared before `cgroup`, so that the scratch folder's pages are freed before their cgroup is removed.
    views: Option<Views>,
    cgroup: Option<Cgroup>,
    most: Sample,
}

struct Views {
    proc: OwnedFd,
    scratch: OwnedFd,
}

#[derive(Default)]
struct Sample {
    memory_bytes: u64,
    threads: u64,
    cpu: Duration,
}

impl Meter {
    pub(crate) fn new(limits: Limits, cgroup: Option<Cgroup>) -> Self {
        Self { limits, views: None, cgroup, most: Sample::default() }
    }

    pub(crate) fn watch(&mut self, views: Vec<OwnedFd>) {
        let [proc, scratch] = views.try_into().expect("a sandbox that starts shows its /proc and its scratch folder");
        self.views = Some(Views { proc, scratch });
    }

    pub(crate) fn enforcement(&self) -> Enforcement {
        cgroup::enforcement(self.cgroup.is_some())
    }

    /// Under a cgroup the kernel has already refused the excess, and looking only ends the run.
    pub(crate) fn interval(&self) -> Duration {
        Duration::from_millis(if self.cgroup.is_some() { 100 } else { 25 })
    }

    pub(crate) fn breach(&mut self) -> Option<Limit> {
        let breach = match &self.cgroup {
            Some(cgroup) => cgroup.breach(),
            None => {
                self.sample();
                self.most.breach(&self.limits)
            }
        };
        breach.or_else(|| self.views.as_ref()?.scratch_is_full().then_some(Limit::Scratch))
    }

    pub(crate) fn sample(&mut self) {
        let Some(now) = self.views.as_ref().map(|views| views.sample(self.limits.memory_bytes)) else { return };
        self.most = Sample {
            memory_bytes: self.most.memory_bytes.max(now.memory_bytes),
            threads: self.most.threads.max(now.threads),
            cpu: self.most.cpu.max(now.cpu),
        };
    }

    /// Dying takes CPU time too, and a throttled tree would be slow about it.
    pub(crate) fn lift_cpu_limit(&self) {
        if let Some(cgroup) = &self.cgroup {
            cgroup.lift_cpu_limit();
        }
    }

    pub(crate) fn cpu(&self, init: &Reaped) -> Duration {
        self.most.cpu.max(init.cpu)
    }

    pub(crate) fn memory_peak_bytes(&self, init: &Reaped) -> u64 {
        let counted = self.cgroup.as_ref().and_then(Cgroup::memory_peak_bytes);
        counted.unwrap_or(self.most.memory_bytes.max(init.largest_process_bytes))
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
    /// The folder has room for one page more than the limit, so full means over.
    fn scratch_is_full(&self) -> bool {
        fstatvfs(&self.scratch).is_ok_and(|space| space.f_bfree == 0 || space.f_ffree == 0)
    }

    fn sample(&self, memory_limit: u64) -> Sample {
        let entries = Dir::read_from(&self.proc).into_iter().flatten().map_while(Result::ok);
        let pids = entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse::<u32>().ok());
        let all: Vec<_> = pids.filter_map(|pid| Some((pid, Stat::parse(&self.read(pid, "stat")?)?))).collect();
        // Init is not the tool's, but it has the CPU time of the children it reaped.
        let tools = || all.iter().filter(|(pid, _)| *pid != 1);
        let ticks: u64 = all.iter().map(|(_, stat)| stat.ticks).sum();

        let scratch = fstatvfs(&self.scratch).map_or(0, |space| (space.f_blocks - space.f_bfree) * space.f_frsize);
        let mut memory: u64 = tools().map(|(_, stat)| stat.resident_bytes).sum();
        // That sum is cheap, but counts libraries, and counts pages shared after a fork once for each process.
        if memory + scratch > memory_limit {
            memory = tools().map(|(pid, stat)| self.own_share_bytes(*pid, stat)).sum();
        }
        Sample {
            memory_bytes: memory + scratch,
            threads: tools().map(|(_, stat)| stat.threads).sum(),
            cpu: Duration::from_millis(ticks * 1000 / clock_ticks_per_second()),
        }
    }

    fn own_share_bytes(&self, pid: u32, stat: &Stat) -> u64 {
        match self.read(pid, "smaps_rollup") {
            Some(rollup) => {
                let kib = |key| cgroup::counter(&rollup, key).unwrap_or(0);
                (kib("Pss_Anon:") + kib("Pss_Shmem:")) * 1024
            }
            // It has just exited, or it may not be inspected and counts in full.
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
