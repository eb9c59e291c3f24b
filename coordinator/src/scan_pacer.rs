//! Keeps the loops that poll PostgreSQL cheap while it holds many old versions of rows, as it does
//! during a long `pg_dump`. A scan from the start of an index walks all of them, so such full scans
//! become rare, and the passes between them look only at what is recent.

use std::time::{Duration, Instant};

/// The pause after a full scan is this many times as long as the scan.
const PAUSE_FACTOR: u32 = 50;
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// A row is dated by the start of the statement that writes it, and is seen only after its commit.
/// One that takes longer than this is left to the next full scan.
const COMMIT_MARGIN: Duration = Duration::from_secs(1);

/// Says when a full scan is affordable again.
#[derive(Default)]
pub(crate) struct ScanPacer {
    last_duration: Duration,
    paused_until: Option<Instant>,
}

impl ScanPacer {
    pub(crate) fn is_due(&self, now: Instant) -> bool {
        self.paused_until.is_none_or(|until| now >= until)
    }

    /// Records a full scan. One slow scan may have met a stall, so only two in a row cause a long
    /// pause.
    pub(crate) fn record(&mut self, began: Instant, ended: Instant) {
        let duration = ended - began;
        let typical = duration.min(std::mem::replace(&mut self.last_duration, duration));
        self.paused_until = Some(ended + (typical * PAUSE_FACTOR).min(MAX_PAUSE));
    }
}

/// Paces a loop that takes rows in the order of the times at which they are due.
#[derive(Default)]
pub(crate) struct DueScans {
    pacer: ScanPacer,
    /// The start of the last pass that left no due row behind.
    drained_at: Option<Instant>,
}

pub(crate) struct DueScan {
    began: Instant,
    /// The scan may skip the rows that have been due for longer than this. `None` for a full scan.
    pub lookback: Option<Duration>,
}

impl DueScans {
    pub(crate) fn begin(&self, now: Instant) -> DueScan {
        let drained_at = self.drained_at.filter(|_| !self.pacer.is_due(now));
        DueScan {
            began: now,
            lookback: drained_at.map(|at| now - at + COMMIT_MARGIN),
        }
    }

    pub(crate) fn finish(&mut self, scan: DueScan, is_drained: bool, now: Instant) {
        if is_drained {
            self.drained_at = Some(scan.began);
        }
        match scan.lookback {
            None if is_drained => self.pacer.record(scan.began, now),
            // The rows that this scan left behind may be of any age.
            None => self.drained_at = None,
            Some(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOW: Duration = Duration::from_millis(100);

    /// Makes one slow pass, and returns how far it looked back.
    fn pass(scans: &mut DueScans, now: &mut Instant, is_drained: bool) -> Option<Duration> {
        let scan = scans.begin(*now);
        let lookback = scan.lookback;
        *now += SLOW;
        scans.finish(scan, is_drained, *now);
        lookback
    }

    #[test]
    fn two_slow_scans_cause_a_pause_in_which_no_recent_row_is_skipped() {
        let mut scans = DueScans::default();
        let now = &mut Instant::now();
        assert_eq!(pass(&mut scans, now, true), None);
        assert_eq!(pass(&mut scans, now, true), None);
        assert_eq!(pass(&mut scans, now, false), Some(SLOW + COMMIT_MARGIN));
        assert_eq!(pass(&mut scans, now, true), Some(2 * SLOW + COMMIT_MARGIN));

        *now += SLOW * PAUSE_FACTOR;
        assert_eq!(pass(&mut scans, now, false), None);
        assert_eq!(
            pass(&mut scans, now, true),
            None,
            "it goes on until drained"
        );
    }
}
