//! Exponential backoff delays. The `backoff` crate is unmaintained, so only this module uses it.

use std::time::Duration;

use backoff::ExponentialBackoffBuilder;
use backoff::backoff::Backoff;
use toolbus_schemas::manifest::Retry;

/// The wait before a tool's next try, after `retries` earlier ones. `jitter` is uniform in 0 to 1.
pub fn before_retry(policy: &Retry, retries: u32, jitter: f64) -> Duration {
    let seconds = Duration::from_secs_f64;
    exponential_delay(
        seconds(policy.backoff_base),
        policy.backoff_mult,
        seconds(policy.max_backoff),
        retries,
        jitter,
    )
}

/// The wait before trying a backing service again after `failures` in a row.
pub fn before_reconnect(failures: u32, jitter: f64) -> Duration {
    exponential_delay(
        Duration::from_millis(50),
        2.0,
        Duration::from_secs(1),
        failures,
        jitter,
    )
}

/// The wait before a call that needs a lock or a slot checks again, in case nothing wakes it.
pub fn before_recheck(waits: u32, jitter: f64) -> Duration {
    exponential_delay(
        Duration::from_millis(250),
        2.0,
        Duration::from_secs(15),
        waits,
        jitter,
    )
}

/// Returns a delay within 25% of the plain exponential one, and never above `max`.
fn exponential_delay(
    first: Duration,
    multiplier: f64,
    max: Duration,
    earlier_tries: u32,
    jitter: f64,
) -> Duration {
    let mut delays = ExponentialBackoffBuilder::new()
        .with_initial_interval(first.min(max))
        .with_multiplier(multiplier)
        .with_max_interval(max)
        .with_randomization_factor(0.0)
        .with_max_elapsed_time(None)
        .build();
    let plain = std::iter::from_fn(|| delays.next_backoff())
        .nth(earlier_tries.min(128) as usize)
        .unwrap_or(max);
    let low = plain.mul_f64(0.75);
    let high = plain.mul_f64(1.25).min(max);
    low + high.saturating_sub(low).mul_f64(jitter)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_waits_longer_each_time_up_to_the_cap() {
        let policy = Retry {
            max_retries: 9,
            backoff_base: 1.0,
            backoff_mult: 3.0,
            max_backoff: 20.0,
        };
        let ms = |retries, jitter| before_retry(&policy, retries, jitter).as_millis();
        assert_eq!([ms(0, 0.5), ms(1, 0.5), ms(2, 0.5)], [1000, 3000, 9000]);
        assert_eq!([ms(0, 0.0), ms(0, 1.0)], [750, 1250]);
        assert_eq!([ms(u32::MAX, 0.0), ms(u32::MAX, 1.0)], [15_000, 20_000]);
    }
}
