//! Parses a body of any supported format into series.

use std::{
    borrow::Cow,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

use super::{
    exposition::{Exposition, ExpositionParser},
    json::{self, JsonDocument},
    labels::Labels,
};
use crate::{
    config::{
        redact::sanitize_text,
        selector::{Metric, Query},
    },
    signal::source::SourceError,
};

/// Limits the series kept from one response, and therefore the series that a total tracks.
pub const MAX_SERIES: usize = 10_000;
/// Limits the total length of the names and labels of those series.
const MAX_SERIES_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Prometheus,
    OpenMetrics,
    Json,
}

impl Format {
    /// `expected` is the format that the selectors require, if there are any.
    pub fn from_content_type(header: &str, expected: Option<Self>) -> Result<Self, SourceError> {
        let media_type = header.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let is_json = media_type.ends_with("/json") || media_type.ends_with("+json");
        let expected = match (&*media_type, expected) {
            // Custom endpoints send either format with a generic type or none.
            ("" | "text/plain", _) => return Ok(expected.unwrap_or(Self::Prometheus)),
            ("application/openmetrics-text", None | Some(Self::Prometheus)) => {
                return Ok(Self::OpenMetrics);
            }
            (_, None | Some(Self::Json)) if is_json => return Ok(Self::Json),
            (_, None) => "Prometheus text, OpenMetrics or JSON",
            (_, Some(Self::Json)) => "the JSON that a JSONPath needs",
            (_, Some(_)) => "the Prometheus text or OpenMetrics that a metric selector needs",
        };
        Err(SourceError::new_misconfigured(format!(
            "it sent {}, not {expected}; check the URL in --scrape, and any selectors",
            sanitize_text(&media_type)
        )))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    /// A metric name, or a JSONPath with `*` for each array index.
    pub name: String,
    /// The text between the braces, still escaped.
    pub label_text: String,
    /// Identifies the series across responses.
    pub id: u64,
    pub value: f64,
}

impl Series {
    pub fn new(name: String, label_text: &str, key: impl Hash, value: f64) -> Self {
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        Self { name, label_text: label_text.to_owned(), id, value }
    }

    pub fn iter_labels(&self) -> Labels<'_> {
        Labels(&self.label_text)
    }
}

pub fn check_series_limits(series_count: usize, text_bytes: usize) -> Result<(), SourceError> {
    if series_count <= MAX_SERIES && text_bytes <= MAX_SERIES_BYTES {
        return Ok(());
    }
    Err(SourceError::new_misconfigured(format!(
        "the matching series exceed {MAX_SERIES} or {} MiB; narrow them with a selector",
        MAX_SERIES_BYTES >> 20
    )))
}

/// Accepts a body in chunks that may be split at any byte.
pub enum ResponseParser<'a> {
    Exposition(Box<ExpositionParser<'a>>),
    Json(Vec<u8>),
}

impl<'a> ResponseParser<'a> {
    /// An exposition keeps only the series that match one of `candidates`. With `records_names`,
    /// it also keeps the other metric names, for suggestions.
    pub fn new(format: Format, candidates: &'a [Metric], records_names: bool) -> Self {
        match format {
            Format::Json => Self::Json(Vec::new()),
            _ => {
                Self::Exposition(Box::new(ExpositionParser::new(format, candidates, records_names)))
            }
        }
    }

    pub fn parse_chunk(&mut self, chunk: &[u8]) -> Result<(), SourceError> {
        match self {
            Self::Exposition(parser) => parser.parse_chunk(chunk),
            Self::Json(body) => json::append_chunk(body, chunk),
        }
    }

    pub fn into_response(self) -> Result<Response, SourceError> {
        match self {
            Self::Exposition(parser) => parser.into_exposition().map(Response::Exposition),
            Self::Json(body) => JsonDocument::from_body(&body).map(Response::Json),
        }
    }
}

pub enum Response {
    Exposition(Exposition),
    Json(JsonDocument),
}

impl Response {
    pub fn select_series(&self, query: &Query) -> Result<Vec<Cow<'_, Series>>, SourceError> {
        Ok(match (self, query) {
            (Self::Exposition(exposition), Query::Metric(metric)) => (exposition.series.iter())
                .filter(|it| it.name == metric.name && it.iter_labels().match_all(&metric.matchers))
                .map(Cow::Borrowed)
                .collect(),
            (Self::Json(document), Query::Path(path)) => {
                document.select_series(path)?.into_iter().map(Cow::Owned).collect()
            }
            _ => Vec::new(),
        })
    }

    pub fn has_series(&self, query: &Query) -> bool {
        self.select_series(query).is_ok_and(|series| !series.is_empty())
    }

    /// Whether a `# TYPE` line declares the metric as a counter.
    pub fn is_counter(&self, name: &str) -> bool {
        matches!(self, Self::Exposition(exposition) if exposition.counter_names.contains(name))
    }
}
