//! Tells when a worker is overloaded. Its writes and events may then wait to be sent together,
//! which saves CPU time and leaves no core idle.

use std::fs::read_to_string;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use toolbus_infra::leases::Leases;

/// With no more calls than this for each core, a call that waited could leave a core idle.
const MAX_CALLS_PER_CORE: usize = 2;
/// More writes than this in one commit save little.
const FULL_BATCH_ITEMS: usize = 12;

/// The number of cores that this process may use.
pub(crate) static USABLE_CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

pub(crate) fn is_overloaded(running_calls: usize) -> bool {
    running_calls > MAX_CALLS_PER_CORE * *USABLE_CORES && cores_are_full() == Some(true)
}

/// Returns the rule by which a small batch of writes waits for more: for at most `max_wait`, and
/// only while the calls that are not in the batch overload the worker.
pub(crate) fn wait_while_overloaded(
    leases: &Arc<Leases>,
    max_wait: Duration,
) -> impl Fn(usize, Duration) -> bool + use<> {
    let leases = Arc::clone(leases);
    move |items, waited| {
        items < FULL_BATCH_ITEMS
            && waited < max_wait
            && is_overloaded(leases.count().saturating_sub(items))
    }
}

/// Returns whether the whole machine has more runnable tasks than cores at this moment. Only Linux
/// reports that.
pub(crate) fn cores_are_full() -> Option<bool> {
    static CORES: LazyLock<Option<usize>> = LazyLock::new(|| {
        Some(
            read_to_string("/proc/stat")
                .ok()?
                .lines()
                .skip(1)
                .filter(|line| line.starts_with("cpu"))
                .count(),
        )
    });
    let runnable: usize = read_to_string("/proc/loadavg")
        .ok()?
        .split([' ', '/'])
        .nth(3)?
        .parse()
        .ok()?;
    Some(runnable > (*CORES)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_call_never_waits_for_others() {
        let should_wait = wait_while_overloaded(&Arc::default(), Duration::MAX);
        assert!(!should_wait(1, Duration::ZERO));
    }

    #[test]
    fn linux_reports_whether_its_cores_are_full() {
        assert_eq!(cores_are_full().is_some(), cfg!(target_os = "linux"));
    }
}
