//! Reads a process's CPU time, memory and open descriptors from `/proc`.

use anyhow::Context;

pub(super) fn cpu_seconds(pid: u32) -> anyhow::Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat
        .rsplit_once(')')
        .context("no stat")?
        .1
        .split_whitespace();
    let ticks = fields
        .skip(11)
        .take(2)
        .map(str::parse::<f64>)
        .sum::<Result<f64, _>>()?;
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
}

/// Reads one memory field of `/proc/PID/status`, such as `VmRSS:`, in megabytes.
pub(super) fn memory_mb(pid: u32, field: &str) -> anyhow::Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kibibytes = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next())
        .context("no status")?;
    Ok(kibibytes.parse::<f64>()? * 1024.0 / 1e6)
}

pub(super) fn open_descriptors(pid: u32) -> anyhow::Result<f64> {
    Ok(std::fs::read_dir(format!("/proc/{pid}/fd"))?.count() as f64)
}

/// Returns the process's resident memory plus its children's private memory, in megabytes.
pub(super) fn memory_mb_with_children(pid: u32) -> anyhow::Result<f64> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let lists: Vec<_> = threads
        .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    let children = lists
        .iter()
        .flat_map(|list| list.split_whitespace())
        .filter_map(|child| child.parse().ok());
    // Between fork and exec a child reports its parent's memory, so it is not counted yet.
    let has_started = |child: &u32| {
        std::fs::read(format!("/proc/{child}/cmdline"))
            .is_ok_and(|line| line.starts_with(b"toolbus\0"))
    };
    let of_children: f64 = children
        .filter(has_started)
        .filter_map(|child| memory_mb(child, "RssAnon:").ok())
        .sum();
    Ok(memory_mb(pid, "VmRSS:")? + of_children)
}
