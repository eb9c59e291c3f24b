//! Counts processes by reading `/proc`.

use std::fs::{read_dir, read_to_string};

/// Counts the processes of this name on the whole machine, so that an orphan is found too.
pub(super) fn count_named(name: &str) -> std::io::Result<usize> {
    let names = read_dir("/proc")?
        .flatten()
        .filter_map(|process| read_to_string(process.path().join("comm")).ok());
    Ok(names.filter(|each| each.trim_end() == name).count())
}

pub(super) fn count_descendants(pid: u32) -> usize {
    // A process that has just ended has no folder any more.
    let Ok(threads) = read_dir(format!("/proc/{pid}/task")) else {
        return 0;
    };
    let lists: Vec<_> = threads
        .flatten()
        .filter_map(|thread| read_to_string(thread.path().join("children")).ok())
        .collect();
    lists
        .iter()
        .flat_map(|list| list.split_whitespace())
        .filter_map(|child| child.parse().ok())
        .map(|child| 1 + count_descendants(child))
        .sum()
}
