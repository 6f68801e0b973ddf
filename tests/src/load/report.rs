//! Request outcomes as the client observed them, and statistics over time windows.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// The result of a request's last attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
pub enum Outcome {
    /// A complete 2xx response within the deadline.
    Answered,
    /// A 503 response.
    Unavailable,
    /// Any other status, such as a proxy's 502.
    HttpError,
    /// The SYN was answered with a reset.
    Refused,
    /// The connection was reset or closed before a complete response.
    Reset,
    /// The SYN had no reply by the deadline or the connect timeout.
    ConnectTimedOut,
    /// The connection was established, but the response was incomplete at the deadline.
    ResponseTimedOut,
    /// The client cancelled the request before its deadline.
    Cancelled,
    /// The response was not valid in the client's protocol, or had the wrong checksum.
    ProtocolError,
    /// The client had no file descriptor, port, route or pool slot for the request.
    #[default]
    Unsent,
}

impl Outcome {
    /// Whether the request was refused, dropped or answered with a 503. An overflowing accept queue
    /// is indistinguishable from a drop.
    pub fn is_shed(self) -> bool {
        matches!(self, Self::Refused | Self::ConnectTimedOut | Self::Unavailable)
    }

    pub fn is_admitted(self) -> bool {
        matches!(self, Self::Answered | Self::ResponseTimedOut)
    }
}

/// One request. Times are relative to the start of its load.
#[derive(Clone, Copy, Debug, Default)]
pub struct Record {
    pub due: Duration,
    pub started: Duration,
    pub ended: Duration,
    pub outcome: Outcome,
    /// The number of connection attempts: zero on a pooled connection, several with retries.
    pub connections: u16,
    /// The duration of its last TCP handshake.
    pub connect_time: Duration,
}

/// A time window of a load's requests. Its `Display` output suits an assertion message.
///
/// Counts, ratios and latencies cover the requests that are *due* in the window. A ratio over zero
/// requests is NaN, which fails every comparison.
#[derive(Clone)]
pub struct Report {
    records: Arc<[Record]>,
    window: Range<Duration>,
}

impl Report {
    pub(super) fn new(records: Vec<Record>, duration: Duration) -> Self {
        Self {
            records: records.into(),
            // The extra nanosecond includes a burst that is due at exactly `duration`.
            window: Duration::ZERO..duration + Duration::from_nanos(1),
        }
    }

    pub fn select_between(&self, start: Duration, end: Duration) -> Self {
        Self { records: self.records.clone(), window: start..end }
    }

    pub fn select_after(&self, start: Duration) -> Self {
        self.select_between(start, self.window.end)
    }

    pub fn select_before(&self, end: Duration) -> Self {
        self.select_between(self.window.start, end)
    }

    pub fn get_end(&self) -> Duration {
        self.window.end
    }

    /// Combines the requests of two loads that started at the same time, in this report's window.
    pub fn merge_records(&self, other: &Self) -> Self {
        Self {
            records: [&*self.records, &*other.records].concat().into(),
            window: self.window.clone(),
        }
    }

    /// Returns a report of the requests that ended with `outcome`.
    pub fn filter_outcome(&self, outcome: Outcome) -> Self {
        self.filter_records(|record| record.outcome == outcome)
    }

    pub fn filter_records(&self, predicate: impl Fn(&Record) -> bool) -> Self {
        let records = self.records.iter().filter(|record| predicate(record));
        Self { records: records.copied().collect(), window: self.window.clone() }
    }

    /// Returns consecutive complete windows of duration `step`, each with its start time.
    pub fn split_windows(&self, step: Duration) -> impl Iterator<Item = (Duration, Self)> {
        (0..)
            .map(move |index| self.window.start + step * index)
            .take_while(move |&start| start + step <= self.window.end)
            .map(move |start| (start, self.select_between(start, start + step)))
    }

    pub fn iter_records(&self) -> impl Iterator<Item = &Record> {
        let records = self.records.iter();
        records.filter(|record| self.window.contains(&record.due))
    }

    pub fn count_requests(&self) -> usize {
        self.iter_records().count()
    }

    pub fn count_outcome(&self, outcome: Outcome) -> usize {
        self.count_where(|actual| actual == outcome)
    }

    /// Counts connection attempts, which equals the SYNs sent excluding retransmissions.
    pub fn count_connections(&self) -> usize {
        let counts = self.iter_records().map(|record| usize::from(record.connections));
        counts.sum()
    }

    /// Returns the fraction of requests that ended with `outcome`, from 0 to 1.
    pub fn get_outcome_ratio(&self, outcome: Outcome) -> f64 {
        self.count_outcome(outcome) as f64 / self.count_requests() as f64
    }

    pub fn get_answered_ratio(&self) -> f64 {
        self.get_outcome_ratio(Outcome::Answered)
    }

    pub fn get_shed_ratio(&self) -> f64 {
        self.count_where(Outcome::is_shed) as f64 / self.count_requests() as f64
    }

    /// Returns the due time of the first shed request.
    pub fn get_first_shed_time(&self) -> Option<Duration> {
        let shed = self.iter_records().filter(|record| record.outcome.is_shed());
        shed.map(|record| record.due).min()
    }

    /// Returns successful responses a second, by *completion* time, so it cannot exceed capacity.
    pub fn get_goodput(&self) -> f64 {
        self.compute_rate(|record| (record.outcome == Outcome::Answered).then_some(record.ended))
    }

    /// Returns the least-squares slope of the response count over time. Unlike the goodput, it
    /// does not depend on where the window cuts the batches in which a pool completes requests.
    pub fn estimate_throughput(&self) -> f64 {
        let answered = self.records.iter().filter(|record| record.outcome == Outcome::Answered);
        let times = answered.map(|record| record.ended).filter(|time| self.window.contains(time));
        let mut times: Vec<f64> = times.map(|time| time.as_secs_f64()).collect();
        times.sort_by(f64::total_cmp);
        let mean_time = times.iter().sum::<f64>() / times.len() as f64;
        let (mut covariance, mut variance) = (0.0, 0.0);
        for (index, time) in times.iter().enumerate() {
            covariance += index as f64 * (time - mean_time);
            variance += (time - mean_time).powi(2);
        }
        covariance / variance
    }

    /// Counts the requests that were answered in `baseline` and not in this report. Both reports
    /// must come from the same open-loop schedule.
    #[track_caller]
    pub fn count_lost_requests(&self, baseline: &Self) -> usize {
        let sort_outcomes = |report: &Self| {
            let mut outcomes: Vec<_> =
                report.iter_records().map(|record| (record.due, record.outcome)).collect();
            outcomes.sort_unstable();
            outcomes
        };
        let (actual, expected) = (sort_outcomes(self), sort_outcomes(baseline));
        assert_eq!(actual.len(), expected.len(), "the reports have different request counts");
        let pairs = actual.iter().zip(&expected);
        pairs.filter(|(a, b)| b.1 == Outcome::Answered && a.1 != Outcome::Answered).count()
    }

    /// Returns requests a second, by due time.
    pub fn get_scheduled_rate(&self) -> f64 {
        self.compute_rate(|record| Some(record.due))
    }

    /// Returns requests a second that were sent. It is below the scheduled rate if the client was
    /// saturated.
    pub fn get_offered_rate(&self) -> f64 {
        self.compute_rate(|record| (record.outcome != Outcome::Unsent).then_some(record.started))
    }

    /// Returns a quantile of the latency from the due time, over admitted requests. A timed-out
    /// request counts as its deadline. Returns `Duration::MAX` if no request was admitted.
    pub fn get_latency_quantile(&self, quantile: f64) -> Duration {
        let admitted = self.iter_records().filter(|record| record.outcome.is_admitted());
        let mut times: Vec<_> = admitted.map(|record| record.ended - record.due).collect();
        times.sort_unstable();
        let rank = (quantile * times.len() as f64).ceil() as usize;
        let time = times.get(rank.saturating_sub(1));
        time.copied().unwrap_or(Duration::MAX)
    }

    pub fn get_p50(&self) -> Duration {
        self.get_latency_quantile(0.5)
    }

    pub fn get_p99(&self) -> Duration {
        self.get_latency_quantile(0.99)
    }

    fn count_where(&self, predicate: impl Fn(Outcome) -> bool) -> usize {
        let records = self.iter_records();
        records.filter(|record| predicate(record.outcome)).count()
    }

    fn compute_rate(&self, event: impl Fn(&Record) -> Option<Duration>) -> f64 {
        let events = self.records.iter().filter_map(event);
        let count = events.filter(|time| self.window.contains(time)).count();
        count as f64 / (self.window.end - self.window.start).as_secs_f64()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut outcomes = BTreeMap::new();
        for record in self.iter_records() {
            *outcomes.entry(record.outcome).or_insert(0) += 1;
        }
        let (offered, scheduled, goodput) =
            (self.get_offered_rate(), self.get_scheduled_rate(), self.get_goodput());
        write!(f, "{:.1?}: offered {offered:.0}/s of {scheduled:.0}/s, ", self.window)?;
        write!(f, "goodput {goodput:.0}/s, {outcomes:?}")?;
        if self.count_where(Outcome::is_admitted) > 0 {
            write!(f, ", p50 {:.1?}, p99 {:.1?}", self.get_p50(), self.get_p99())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ms, secs};

    #[test]
    fn goodput_uses_completion_time_and_ratios_use_due_time() {
        let create_record = |due, ended, outcome| Record {
            due: ms(due),
            started: ms(due),
            ended: ms(ended),
            outcome,
            connections: 1,
            ..Record::default()
        };
        let records = vec![
            create_record(900, 1100, Outcome::Answered),
            create_record(1200, 1201, Outcome::Refused),
            create_record(1300, 1300, Outcome::Unsent),
        ];
        let report = Report::new(records, secs(2));
        let (first, second) =
            (report.select_before(secs(1)), report.select_between(secs(1), secs(2)));
        assert_eq!((first.get_goodput(), first.get_answered_ratio()), (0.0, 1.0));
        assert_eq!((second.get_goodput(), second.get_shed_ratio()), (1.0, 0.5));
        assert_eq!((second.get_offered_rate(), second.get_scheduled_rate()), (1.0, 2.0));
        assert_eq!((first.get_p99(), second.get_p99()), (ms(200), Duration::MAX));
    }
}
