//! A cron expression in a time zone, and which of its times fire when a coordinator is late.

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use chrono_tz::Tz;
use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use toolbus_schemas::{CallError, Code, excerpt};

const MAX_CRON_BYTES: usize = 256;
/// A schedule that is further behind than this fires once, and not for each time that it missed.
const MAX_CATCH_UP: TimeDelta = TimeDelta::minutes(1);

pub(super) struct Schedule {
    cron: Cron,
    timezone: Tz,
}

impl Schedule {
    pub(super) fn parse(cron: &str, timezone: Option<&str>) -> Result<Self, CallError> {
        let refuse = |field, problem: String| CallError::for_field(Code::MALFORMED, field, problem);
        if cron.len() > MAX_CRON_BYTES || cron.contains(char::is_control) {
            let problem = format!("must be one line of at most {MAX_CRON_BYTES} bytes");
            return Err(refuse("cron", problem));
        }
        let parser = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let cron = parser.parse(cron).map_err(|error| {
            let problem = format!("is not a cron expression such as `0 9 * * MON-FRI`: {error}");
            refuse("cron", problem)
        })?;
        let timezone = timezone.unwrap_or("UTC");
        let timezone = timezone.parse().map_err(|_| {
            let given = excerpt(timezone, 80);
            let problem = format!("must be an IANA name such as `Europe/Berlin`, not {given:?}");
            refuse("timezone", problem)
        })?;
        Ok(Self { cron, timezone })
    }

    /// Returns `None` if there is no such time, as for the 30th of February.
    pub(super) fn next_after(&self, time: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let next = self.cron.find_next_occurrence(&self.local(time), false);
        Some(next.ok()?.to_utc())
    }

    /// Returns the times to fire for at `now`, given the earliest that has not fired.
    pub(super) fn due_times(
        &self,
        earliest: DateTime<Utc>,
        now: DateTime<Utc>,
    ) -> Vec<DateTime<Utc>> {
        if now - earliest > MAX_CATCH_UP {
            let latest = self.cron.find_previous_occurrence(&self.local(now), true);
            return vec![latest.map_or(earliest, |latest| latest.to_utc().max(earliest))];
        }
        std::iter::successors(Some(earliest), |time| self.next_after(*time))
            .take_while(|time| *time <= now)
            .collect()
    }

    fn local(&self, time: DateTime<Utc>) -> DateTime<Tz> {
        time.trunc_subsecs(0).with_timezone(&self.timezone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> DateTime<Utc> {
        text.parse().unwrap()
    }

    /// Returns the next times in Berlin, each as its day, its time and its offset.
    fn times_in_berlin(cron: &str, after: &str, count: usize) -> Vec<String> {
        let schedule = Schedule::parse(cron, Some("Europe/Berlin")).unwrap();
        std::iter::successors(Some(time(after)), |time| schedule.next_after(*time))
            .skip(1)
            .take(count)
            .map(|time| schedule.local(time).format("%d %R%:::z").to_string())
            .collect()
    }

    #[test]
    fn a_fixed_time_that_the_clocks_skip_fires_when_the_gap_ends() {
        assert_eq!(
            times_in_berlin("30 2 * * *", "2027-03-27T00:00:00Z", 3),
            ["27 02:30+01", "28 03:00+02", "29 02:30+02"]
        );
        assert_eq!(
            times_in_berlin("0,30 2,3 * * *", "2027-03-28T00:00:00Z", 3),
            ["28 03:00+02", "28 03:30+02", "29 02:00+02"]
        );
    }

    #[test]
    fn a_fixed_time_that_the_clocks_repeat_fires_the_first_time() {
        assert_eq!(
            times_in_berlin("30 2 * * *", "2027-10-30T00:00:00Z", 3),
            ["30 02:30+02", "31 02:30+02", "01 02:30+01"]
        );
        assert_eq!(
            times_in_berlin("30 2,14 * * *", "2027-10-31T00:00:00Z", 2),
            ["31 02:30+02", "31 14:30+01"]
        );
    }

    #[test]
    fn an_interval_follows_the_clock_through_both_changes() {
        assert_eq!(
            times_in_berlin("30 * * * *", "2027-03-28T00:00:00Z", 2),
            ["28 01:30+01", "28 03:30+02"]
        );
        assert_eq!(
            times_in_berlin("30 * * * *", "2027-10-31T00:00:00Z", 3),
            ["31 02:30+02", "31 02:30+01", "31 03:30+01"]
        );
    }

    #[test]
    fn a_short_delay_fires_every_time_and_a_long_one_only_the_latest() {
        let schedule = Schedule::parse("*/30 * * * * *", None).unwrap();
        let at = |clock: &&str| time(&format!("2027-01-04T{clock}Z"));
        for (now, expected) in [
            ("08:59:59.9", &[][..]),
            ("09:00:00", &["09:00:00"]),
            ("09:01:00", &["09:00:00", "09:00:30", "09:01:00"]),
            ("09:01:00.5", &["09:01:00"]),
            ("17:45:29.9", &["17:45:00"]),
        ] {
            assert_eq!(
                schedule.due_times(at(&"09:00:00"), at(&now)),
                Vec::from_iter(expected.iter().map(at)),
                "{now}"
            );
        }
    }

    #[test]
    fn downtime_over_a_change_of_the_clocks_fires_a_fixed_time_once() {
        let schedule = Schedule::parse("30 2 * * *", Some("Europe/Berlin")).unwrap();
        for (earliest, now, latest) in [
            ("03-27T01:30", "03-28T09:00", "03-28T01:00"),
            ("10-30T00:30", "10-31T01:10", "10-31T00:30"),
            ("10-30T00:30", "10-31T09:00", "10-31T00:30"),
        ] {
            let [earliest, now, latest] =
                [earliest, now, latest].map(|text| time(&format!("2027-{text}:00Z")));
            assert_eq!(schedule.due_times(earliest, now), [latest]);
            assert!(schedule.next_after(latest).unwrap() - latest > TimeDelta::hours(23));
        }
    }
}
