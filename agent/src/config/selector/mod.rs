//! The values of `--depth-metric`, `--wait-metric` and `--completed-metric`.

mod grammar;

use std::{
    fmt,
    str::FromStr,
    sync::{Arc, OnceLock},
};

use regex_lite::Regex;
use serde_json_path::JsonPath;

use super::redact::{REDACTED, is_secret_label, redact_json_path, sanitize_text};

/// The text of a valid [`Selector`]. Settings store this form, because a parsed selector takes
/// tens of times more memory.
#[derive(Clone, PartialEq)]
pub struct SelectorText(Box<str>);

impl SelectorText {
    pub fn to_selector(&self) -> Selector {
        self.0.parse().expect("SelectorText::from_str validated the text")
    }
}

impl FromStr for SelectorText {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<Selector>().map(|_| Self(text.into()))
    }
}

impl fmt::Debug for SelectorText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Selector({})", self.to_selector())
    }
}

/// A PromQL instant selector or a JSONPath, with an optional aggregation and unit.
///
/// `Display` redacts label values that may be secrets.
#[derive(Clone, PartialEq)]
pub struct Selector {
    pub query: Query,
    pub aggregation: Option<Aggregation>,
    pub unit: Option<TimeUnit>,
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.aggregation {
            Some(Aggregation::Sum) => write!(f, "sum({})", self.query)?,
            Some(Aggregation::Max) => write!(f, "max({})", self.query)?,
            None => write!(f, "{}", self.query)?,
        }
        self.unit.iter().try_for_each(|unit| write!(f, " in {}", unit.symbol))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Aggregation {
    Sum,
    Max,
}

/// Selects series from a response.
#[derive(Clone, PartialEq)]
pub enum Query {
    Metric(Metric),
    /// Matchers without a metric name, which restrict detection.
    Labels(Vec<Matcher>),
    Path(JsonPath),
}

#[derive(Clone, PartialEq)]
pub struct Metric {
    pub name: String,
    pub matchers: Vec<Matcher>,
}

impl Query {
    /// `name` is a metric name or a JSONPath. A JSONPath ignores `matchers`.
    pub fn from_name(name: &str, matchers: &[Matcher]) -> Self {
        match name.starts_with('$').then(|| JsonPath::parse(name)) {
            Some(Ok(path)) => Self::Path(path),
            _ => Self::Metric(Metric { name: name.to_owned(), matchers: matchers.to_vec() }),
        }
    }

    pub fn get_matchers(&self) -> &[Matcher] {
        match self {
            Self::Metric(Metric { matchers, .. }) | Self::Labels(matchers) => matchers,
            Self::Path(_) => &[],
        }
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Path(path) => return f.write_str(&redact_json_path(&path.to_string())),
            Self::Metric(metric) => &metric.name,
            Self::Labels(_) => "",
        };
        let redact_matcher = |matcher: &Matcher| {
            let is_secret = is_secret_label(&matcher.label, &matcher.value);
            sanitize_text(&matcher.format_with(if is_secret { REDACTED } else { &matcher.value }))
        };
        f.write_str(&format_selector(name, self.get_matchers().iter().map(redact_matcher)))
    }
}

/// Formats `name{matchers}`, or `{"name",matchers}` if the name is not an identifier.
pub fn format_selector(name: &str, matchers: impl Iterator<Item = String>) -> String {
    let is_bare = name.chars().all(grammar::is_identifier_char);
    let items: Vec<_> =
        (!is_bare).then(|| quote_string(name)).into_iter().chain(matchers).collect();
    let name = if is_bare { name } else { "" };
    if items.is_empty() { name.to_owned() } else { format!("{name}{{{}}}", items.join(",")) }
}

/// Formats a string literal that is safe on a terminal and inside a shell's single quotes.
pub fn quote_string(text: &str) -> String {
    let escape_char = |character: char| match character {
        '"' | '\\' | '\n' | '\r' | '\t' => character.escape_debug().to_string(),
        _ if character.escape_debug().len() == 1 => character.to_string(),
        ..='\u{ffff}' => format!("\\u{:04x}", u32::from(character)),
        _ => format!("\\U{:08x}", u32::from(character)),
    };
    format!("\"{}\"", text.chars().map(escape_char).collect::<String>())
}

/// A PromQL label matcher: `=`, `!=`, `=~` or `!~`.
#[derive(Clone)]
pub struct Matcher {
    pub label: String,
    pub value: String,
    pub is_negated: bool,
    /// `Some` if `value` is a pattern. It is compiled on first use.
    regex: Option<Arc<OnceLock<Option<Regex>>>>,
}

impl Matcher {
    pub fn from_value(label: &str, value: &str) -> Self {
        Self { label: label.to_owned(), value: value.to_owned(), is_negated: false, regex: None }
    }

    /// An invalid `pattern` matches no value.
    pub fn from_pattern(label: &str, pattern: &str) -> Self {
        Self { regex: Some(Arc::default()), ..Self::from_value(label, pattern) }
    }

    pub fn into_negated(self) -> Self {
        Self { is_negated: !self.is_negated, ..self }
    }

    /// Pass an empty `value` for a label that the series lacks.
    pub fn matches_value(&self, value: &str) -> bool {
        let is_match = match &self.regex {
            Some(regex) => (regex.get_or_init(|| compile_pattern(&self.value)).as_ref())
                .is_some_and(|regex| regex.is_match(value)),
            None => self.value == value,
        };
        is_match != self.is_negated
    }

    /// Formats the label and the operator followed by `value`, without redaction.
    pub fn format_with(&self, value: &str) -> String {
        let operator = match (self.is_negated, self.regex.is_some()) {
            (false, false) => "=",
            (true, false) => "!=",
            (false, true) => "=~",
            (true, true) => "!~",
        };
        let is_bare = !self.label.is_empty() && self.label.chars().all(grammar::is_identifier_char);
        let label = if is_bare { self.label.clone() } else { quote_string(&self.label) };
        format!("{label}{operator}{}", quote_string(value))
    }
}

impl PartialEq for Matcher {
    fn eq(&self, other: &Self) -> bool {
        self.format_with(&self.value) == other.format_with(&other.value)
    }
}

/// As in Prometheus, the pattern is anchored at both ends and `.` matches a line feed.
fn compile_pattern(pattern: &str) -> Option<Regex> {
    // Compiled alone first, because `a)|(b` is valid only inside the added group.
    Regex::new(pattern).ok()?;
    Regex::new(&format!("^(?s:{pattern})$")).ok()
}

/// The unit of a wait metric.
#[derive(Clone, Copy, PartialEq)]
pub struct TimeUnit {
    symbol: &'static str,
    pub per_second: f64,
}

impl TimeUnit {
    fn from_word(word: &str) -> Option<Self> {
        let (symbol, per_second) = match word {
            "s" | "sec" | "secs" | "seconds" => ("s", 1.0),
            "ms" | "msec" | "millis" | "milliseconds" => ("ms", 1e3),
            "us" | "µs" | "usec" | "micros" | "microseconds" => ("us", 1e6),
            "ns" | "nsec" | "nanos" | "nanoseconds" => ("ns", 1e9),
            _ => return None,
        };
        Some(Self { symbol, per_second })
    }

    /// Finds the last unit word in `name`, which a suffix such as `_total` may follow.
    pub fn from_metric_name(name: &str) -> Option<Self> {
        name.rsplit(|c: char| !c.is_alphanumeric()).find_map(Self::from_word)
    }
}
