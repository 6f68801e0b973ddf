//! Parses one line of Prometheus text or OpenMetrics.

use super::labels::{Labels, get_name_length, split_quoted};

pub enum Line<'a> {
    /// Only the name is parsed, which is enough to discard most lines.
    Sample {
        name: &'a [u8],
        text: SampleText<'a>,
    },
    /// `# TYPE name counter`
    CounterType(&'a [u8]),
    /// `# EOF`
    Eof,
    Other,
}

/// The unparsed text after a sample's name.
pub struct SampleText<'a> {
    text: &'a [u8],
    /// The name was quoted inside the braces, as in Prometheus 3's `{"db.pending"}`.
    in_braces: bool,
}

impl<'a> Line<'a> {
    pub fn from_bytes(line: &'a [u8]) -> Self {
        match line.trim_ascii() {
            [] => Self::Other,
            b"# EOF" => Self::Eof,
            [b'#', comment @ ..] => {
                parse_counter_name(comment).map_or(Self::Other, Self::CounterType)
            }
            [b'{', inside @ ..] => Self::parse_quoted_name(inside).unwrap_or(Self::Other),
            line => {
                let (name, text) = line.split_at(get_name_length(line));
                let sample_text = SampleText { text, in_braces: false };
                match text.first() {
                    None | Some(b'{' | b' ' | b'\t') => Self::Sample { name, text: sample_text },
                    Some(_) => Self::Other,
                }
            }
        }
    }

    fn parse_quoted_name(inside: &'a [u8]) -> Option<Self> {
        let (name, rest) = split_quoted(str::from_utf8(inside.trim_ascii_start()).ok()?)?;
        let rest = rest.trim_ascii_start();
        let sample_text =
            SampleText { text: rest.strip_prefix(',').unwrap_or(rest).as_bytes(), in_braces: true };
        let name = name.as_bytes();
        Some(Self::Sample { name, text: sample_text })
    }
}

fn parse_counter_name(comment: &[u8]) -> Option<&[u8]> {
    let declaration = comment.strip_suffix(b"counter")?.trim_ascii();
    match declaration.strip_prefix(b"TYPE")?.trim_ascii_start() {
        [b'"', name @ .., b'"'] | name => Some(name),
    }
}

impl<'a> SampleText<'a> {
    /// Returns the text from the first label on, and whether a closing brace is expected.
    fn skip_open_brace(&self) -> Option<(&'a str, bool)> {
        let text = str::from_utf8(self.text).ok()?.trim_ascii_start();
        Some(match text.strip_prefix('{') {
            Some(inside) if !self.in_braces => (inside, true),
            _ => (text, self.in_braces),
        })
    }

    /// Parses labels lazily, so a failed matcher skips the rest of the line.
    pub fn iter_labels(&self) -> Option<Labels<'a>> {
        self.skip_open_brace().map(|(text, _)| Labels(text))
    }

    /// Returns the label text and the value. A timestamp or exemplar is ignored.
    pub fn parse_fields(&self) -> Option<(&'a str, f64)> {
        let (text, has_braces) = self.skip_open_brace()?;
        let (labels, rest) = if has_braces {
            let rest = Labels(text).into_remainder();
            (&text[..text.len() - rest.len()], rest.strip_prefix('}')?)
        } else {
            ("", text)
        };
        let value = rest.split_ascii_whitespace().next()?.parse().ok()?;
        Some((labels, value))
    }
}
