//! Compresses a checkpoint's state, either alone or as a delta against the previous state.

use std::io::{self, Read, Write};

use toolbus_schemas::bridge::MAX_CHECKPOINT_BYTES;

/// The most deltas that may follow a full state, which bounds the work of a restore.
const MAX_DELTAS: i64 = 31;
const COMPRESSION_LEVEL: i32 = 3;

/// Compresses the successive checkpoints of one attempt.
pub struct DeltaChain {
    last_number: i64,
    /// The number of the chain's first checkpoint, and the uncompressed state of its last.
    last: Option<(i64, Vec<u8>)>,
}

/// One checkpoint, ready to store. It is a full state if `number` equals `base`, and otherwise a
/// delta against the checkpoint before it.
pub struct CompressedCheckpoint {
    pub number: i64,
    pub base: i64,
    pub state_bytes: i32,
    pub content: Vec<u8>,
}

impl DeltaChain {
    pub fn new(attempt: i32) -> Self {
        Self {
            last_number: i64::from(attempt) << 32,
            last: None,
        }
    }

    pub fn push(&mut self, state: Vec<u8>) -> io::Result<CompressedCheckpoint> {
        self.last_number += 1;
        let number = self.last_number;
        let (base, before) = self
            .last
            .take()
            .filter(|(base, _)| number - base <= MAX_DELTAS)
            .unwrap_or((number, Vec::new()));
        let mut encoder = zstd::Encoder::with_ref_prefix(Vec::new(), COMPRESSION_LEVEL, &before)?;
        encoder.window_log(
            (before.len() + state.len())
                .next_power_of_two()
                .ilog2()
                .max(10),
        )?;
        encoder.long_distance_matching(!before.is_empty())?;
        encoder.include_checksum(true)?;
        encoder.set_pledged_src_size(Some(state.len() as u64))?;
        encoder.write_all(&state)?;
        let checkpoint = CompressedCheckpoint {
            number,
            base,
            state_bytes: state.len() as i32,
            content: encoder.finish()?,
        };
        self.last = Some((base, state));
        Ok(checkpoint)
    }

    /// Makes the next checkpoint a full state. Call this when the last one may not have been
    /// stored, so that no delta depends on it.
    pub fn restart(&mut self) {
        self.last = None;
    }
}

/// Decompresses `content` against the previous state, `before`, which is empty for a chain's first
/// checkpoint.
pub fn apply(before: &[u8], content: &[u8]) -> io::Result<Vec<u8>> {
    let mut state = Vec::new();
    zstd::Decoder::with_ref_prefix(content, before)?
        .take(MAX_CHECKPOINT_BYTES as u64)
        .read_to_end(&mut state)?;
    Ok(state)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns stored bytes over uncompressed bytes, for random text in which records of `record`
    /// bytes are rewritten, grown and shrunk at random places.
    fn compression_ratio(seed: u64, size: usize, record: usize, steps: usize) -> f64 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut state: Vec<_> = (0..size).map(|_| random.alphanumeric() as u8).collect();
        let mut chain = DeltaChain::new(1);
        let mut restored = Vec::new();
        let mut stored = 0;
        let mut uncompressed = 0;
        for _ in 0..steps {
            for edit in 0..size / 100 / record {
                let at = random.usize(..state.len() - record);
                let length = if edit % 50 == 0 {
                    random.usize(..=2 * record)
                } else {
                    record
                };
                let new: Vec<_> = (0..length).map(|_| random.alphanumeric() as u8).collect();
                state.splice(at..at + record, new);
            }
            let checkpoint = chain.push(state.clone()).unwrap();
            assert!(checkpoint.number - checkpoint.base <= MAX_DELTAS);
            restored = apply(
                if checkpoint.base == checkpoint.number {
                    &[]
                } else {
                    &restored
                },
                &checkpoint.content,
            )
            .unwrap();
            assert!(restored == state, "seed {seed}");
            stored += checkpoint.content.len();
            uncompressed += state.len();
        }
        stored as f64 / uncompressed as f64
    }

    #[test]
    fn ten_megabytes_that_change_by_a_hundredth_take_under_a_tenth_and_restore_exactly() {
        for (seed, record) in [(1, 100), (2, 10_000)] {
            let ratio = compression_ratio(seed, 10_000_000, record, 34);
            println!("records of {record} bytes: {ratio:.3}");
            assert!(ratio < 0.1, "{ratio} with records of {record} bytes");
        }
    }

    #[test]
    fn states_of_any_size_restore_exactly() {
        for seed in 0..100 {
            assert!(
                compression_ratio(seed, fastrand::Rng::with_seed(seed).usize(3..3000), 1, 40) > 0.0
            );
        }
    }
}
