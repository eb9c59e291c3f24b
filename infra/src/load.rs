//! Tells when a process is overloaded. Its writes and events may then wait to be sent together,
//! which saves CPU time and leaves no core idle.

use std::fs::read_to_string;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// With no more calls than this for each core, a call that waited could leave a core idle.
const MAX_CALLS_PER_CORE: usize = 2;
/// More writes than this in one statement save little.
const FULL_BATCH_ITEMS: usize = 48;
/// How long one look at the machine's load is trusted.
const LOAD_LIFETIME: Duration = Duration::from_millis(4);

/// The number of cores that this process may use.
pub static USABLE_CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

pub fn is_overloaded(calls: usize) -> bool {
    calls > MAX_CALLS_PER_CORE * *USABLE_CORES && cores_are_full()
}

/// Returns the rule by which a small batch of writes waits for more: for at most `max_wait`, and
/// only while other calls keep the cores full. `count_calls` includes those in the batch.
pub fn wait_while_overloaded(
    count_calls: impl Fn() -> usize,
    max_wait: Duration,
) -> impl Fn(usize, Duration) -> bool {
    move |items, waited| {
        items < FULL_BATCH_ITEMS
            && waited < max_wait
            && is_overloaded(count_calls().saturating_sub(items))
    }
}

/// Returns whether the whole machine has more runnable tasks than cores. Only Linux reports that.
pub fn cores_are_full() -> bool {
    static LAST: Mutex<Option<(Instant, bool)>> = Mutex::new(None);
    let mut last = LAST.lock();
    last.take_if(|(at, _)| at.elapsed() >= LOAD_LIFETIME);
    let look = || (Instant::now(), read_whether_cores_are_full() == Some(true));
    last.get_or_insert_with(look).1
}

fn read_whether_cores_are_full() -> Option<bool> {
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
        let should_wait = wait_while_overloaded(|| 1, Duration::MAX);
        assert!(!should_wait(1, Duration::ZERO));
    }

    #[test]
    fn linux_reports_whether_its_cores_are_full() {
        assert_eq!(
            read_whether_cores_are_full().is_some(),
            cfg!(target_os = "linux")
        );
    }
}
