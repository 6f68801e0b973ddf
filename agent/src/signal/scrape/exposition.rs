//! Filters a stream of Prometheus text or OpenMetrics, buffering at most one line.

use std::{collections::HashSet, mem};

use memchr::memchr_iter;

use super::{
    labels::Labels,
    line::{Line, SampleText},
    response::{Format, Series, check_series_limits},
};
use crate::{
    config::{redact::sanitize_text, selector::Metric},
    signal::source::SourceError,
};

const BUCKET_COUNT: usize = 256;
const MAX_LINE_BYTES: usize = 64 << 10;
/// Limits the labels of a kept series. Matching a pool is quadratic in their number.
pub const MAX_LABELS: usize = 64;
/// These three limit the data that is kept only for suggestions.
const MAX_RECORDED_NAMES: usize = 4096;
const MAX_RECORDED_NAME_BYTES: usize = 128;
const MAX_REJECTED_SERIES: usize = 32;

#[derive(Default)]
pub struct Exposition {
    /// The series that match a candidate.
    pub series: Vec<Series>,
    /// Some series that have a candidate's name but fail its matchers.
    pub rejected_series: Vec<Series>,
    /// The candidate names that a `# TYPE` line declares as counters.
    pub counter_names: HashSet<String>,
    /// Some metric names that no candidate has.
    pub other_names: HashSet<String>,
}

pub struct ExpositionParser<'a> {
    /// A hash table of the candidates, indexed by [`hash_name`]. Most lines find an empty bucket.
    candidates: [Vec<&'a Metric>; BUCKET_COUNT],
    /// The start of a line that the previous chunk did not end.
    partial_line: Vec<u8>,
    exposition: Exposition,
    series_bytes: usize,
    /// `None` if names are not recorded.
    last_recorded_name: Option<Vec<u8>>,
    /// OpenMetrics must end with `# EOF`, which makes truncation detectable.
    expects_eof: bool,
}

/// Hashes only the first byte and the length, which is enough to separate most names.
fn hash_name(name: &[u8]) -> usize {
    (usize::from(*name.first().unwrap_or(&0)) * 37 + name.len()) % BUCKET_COUNT
}

impl<'a> ExpositionParser<'a> {
    pub fn new(format: Format, candidates: &'a [Metric], records_names: bool) -> Self {
        let mut buckets = [const { Vec::new() }; _];
        candidates.iter().for_each(|it| buckets[hash_name(it.name.as_bytes())].push(it));
        Self {
            candidates: buckets,
            partial_line: Vec::new(),
            exposition: Exposition::default(),
            series_bytes: 0,
            last_recorded_name: records_names.then(Vec::new),
            expects_eof: format == Format::OpenMetrics,
        }
    }

    pub fn parse_chunk(&mut self, chunk: &[u8]) -> Result<(), SourceError> {
        let mut start = 0;
        for end in memchr_iter(b'\n', chunk) {
            if self.partial_line.is_empty() {
                self.parse_line(&chunk[start..end])?;
            } else {
                let line = [&mem::take(&mut self.partial_line), &chunk[start..end]].concat();
                self.parse_line(&line)?;
            }
            start = end + 1;
        }
        self.partial_line.extend_from_slice(&chunk[start..]);
        check_line_length(&self.partial_line)
    }

    pub fn into_exposition(mut self) -> Result<Exposition, SourceError> {
        self.parse_chunk(b"\n")?;
        if self.expects_eof {
            return Err(SourceError::new_transient(
                "its OpenMetrics lacks `# EOF`; check the endpoint",
            ));
        }
        Ok(self.exposition)
    }

    fn parse_line(&mut self, line: &[u8]) -> Result<(), SourceError> {
        check_line_length(line)?;
        match Line::from_bytes(line) {
            Line::Sample { name, text } => match self.find_candidate_name(name) {
                Some(name) => self.parse_sample(name, &text)?,
                None => self.record_name(name),
            },
            Line::CounterType(name) => {
                let name = self.find_candidate_name(name);
                self.exposition.counter_names.extend(name.map(str::to_owned));
            }
            Line::Eof => self.expects_eof = false,
            Line::Other => {}
        }
        Ok(())
    }

    fn find_candidate_name(&self, name: &[u8]) -> Option<&'a str> {
        self.candidates[hash_name(name)]
            .iter()
            .map(|&it| &*it.name)
            .find(|it| it.as_bytes() == name)
    }

    fn parse_sample(&mut self, name: &str, text: &SampleText) -> Result<(), SourceError> {
        let create_error = |problem: &str| {
            let name = sanitize_text(name);
            SourceError::new_transient(format!("a line of {name} {problem}; check the endpoint"))
        };
        let labels = text.iter_labels().ok_or_else(|| create_error("is malformed"))?;
        let is_match = (self.candidates[hash_name(name.as_bytes())].iter())
            .any(|metric| metric.name == name && labels.match_all(&metric.matchers));
        if !is_match && self.exposition.rejected_series.len() == MAX_REJECTED_SERIES {
            return Ok(());
        }
        let (label_text, value) =
            text.parse_fields().ok_or_else(|| create_error("is malformed"))?;
        if Labels(label_text).nth(MAX_LABELS).is_some() {
            return Err(create_error(&format!("has over {MAX_LABELS} labels")));
        }
        let series = Series::new(name.to_owned(), label_text, (name, label_text), value);
        if !is_match {
            self.exposition.rejected_series.push(series);
            return Ok(());
        }
        // OpenMetrics may list one series at several timestamps, oldest first. The lines of a
        // summary are interleaved, so the previous point can be up to three series back.
        let all_series = &mut self.exposition.series;
        if let Some(previous) = all_series.iter_mut().rev().take(3).find(|it| it.id == series.id) {
            previous.value = value;
            return Ok(());
        }
        self.series_bytes += name.len() + label_text.len();
        all_series.push(series);
        check_series_limits(all_series.len(), self.series_bytes)
    }

    fn record_name(&mut self, name: &[u8]) {
        let names = &mut self.exposition.other_names;
        if let Some(last_name) = &mut self.last_recorded_name
            && last_name != name
            && names.len() < MAX_RECORDED_NAMES
            && name.len() <= MAX_RECORDED_NAME_BYTES
        {
            name.clone_into(last_name);
            names.extend(str::from_utf8(name).map(str::to_owned));
        }
    }
}

fn check_line_length(line: &[u8]) -> Result<(), SourceError> {
    if line.len() <= MAX_LINE_BYTES {
        return Ok(());
    }
    let limit = MAX_LINE_BYTES >> 10;
    Err(SourceError::new_transient(format!(
        "it sent a line of over {limit} KiB; check the URL in --scrape"
    )))
}
