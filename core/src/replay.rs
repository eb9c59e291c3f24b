//! Names the calls that a tool's code makes, and matches those of a replay with the record.
//!
//! A call's key follows from what is called and from how often the run has called the same before.
//! It does not depend on the order of other calls.

use std::collections::{HashMap, HashSet};

/// A call that an earlier run of the same code has made.
pub struct RecordedCall {
    pub key: String,
    /// It is unrepeatable, and has started or may yet start.
    pub may_act: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// How often this run has made each call, by its digest.
    counts: HashMap<String, u32>,
    recorded: HashSet<String>,
    unmatched_writes: HashSet<String>,
}

impl Ledger {
    pub fn new(record: impl IntoIterator<Item = RecordedCall>) -> Self {
        let mut ledger = Self::default();
        for RecordedCall { key, may_act } in record {
            if may_act {
                ledger.unmatched_writes.insert(key.clone());
            }
            ledger.recorded.insert(key);
        }
        ledger
    }

    /// Notes that the run makes the call with this digest, and returns its key.
    pub fn enter(&mut self, digest: String) -> String {
        let count = self.counts.entry(digest.clone()).or_default();
        let key = format!("{digest}.{count}");
        *count += 1;
        self.unmatched_writes.remove(&key);
        key
    }

    pub fn is_recorded(&self, key: &str) -> bool {
        self.recorded.contains(key)
    }

    /// Whether an earlier run made an unrepeatable call that this one has not come to. A new
    /// unrepeatable call might then be that one again, with other parameters.
    pub fn is_behind(&self) -> bool {
        !self.unmatched_writes.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Runs a program of writes against the record, and stops where a worker would. Returns whether
    /// it came to its end.
    fn run(program: &[u8], record: &mut Vec<String>) -> bool {
        let recorded = |key: &String| RecordedCall {
            key: key.clone(),
            may_act: true,
        };
        let mut ledger = Ledger::new(record.iter().map(recorded));
        for write in program {
            let key = ledger.enter(write.to_string());
            if !ledger.is_recorded(&key) {
                if ledger.is_behind() {
                    return false;
                }
                record.push(key);
            }
        }
        !ledger.is_behind()
    }

    fn program() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(0..4_u8, 0..12)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(500))]

        #[test]
        fn a_program_makes_each_write_once_wherever_it_crashes(
            program in program(),
            crashes in prop::collection::vec(0..12_usize, 0..5),
        ) {
            let mut record = Vec::new();
            for crash in crashes {
                run(&program[..crash.min(program.len())], &mut record);
            }
            prop_assert!(run(&program, &mut record));
            let mut uninterrupted = Vec::new();
            run(&program, &mut uninterrupted);
            prop_assert_eq!(record, uninterrupted);
        }

        #[test]
        fn a_replay_that_differs_makes_no_more_writes_than_one_run_would(
            first in program(),
            second in program(),
        ) {
            let mut record = Vec::new();
            run(&first, &mut record);
            let has_ended = run(&second, &mut record);
            prop_assert_eq!(record.len(), if has_ended { second.len() } else { first.len() });
        }
    }
}
