//! Parses the labels of a sample line without copying them.

use std::borrow::Cow;

use memchr::{memchr, memchr2};

use crate::config::selector::Matcher;

/// Yields unescaped names and values from the text after the opening brace, and stops at the first
/// token that is not a label.
#[derive(Clone)]
pub struct Labels<'a>(pub &'a str);

impl<'a> Labels<'a> {
    /// Returns the text after the last label, which starts with `}` in a well-formed line.
    pub fn into_remainder(mut self) -> &'a str {
        while self.parse_raw_label().is_some() {}
        self.0.trim_ascii_start()
    }

    pub fn match_all(&self, matchers: &[Matcher]) -> bool {
        matchers.iter().all(|matcher| {
            let label = self.clone().find(|(name, _)| *name == matcher.label);
            matcher.matches_value(&label.unwrap_or_default().1)
        })
    }

    fn parse_raw_label(&mut self) -> Option<(&'a str, &'a str)> {
        let text = self.0.trim_ascii_start();
        let (name, rest) = match text.as_bytes().first()? {
            b'"' => split_quoted(text)?,
            _ => text.split_at(get_name_length(text.as_bytes())),
        };
        let rest = rest.trim_ascii_start().strip_prefix('=')?;
        let (value, rest) = split_quoted(rest.trim_ascii_start())?;
        let rest = rest.trim_ascii_start();
        self.0 = rest.strip_prefix(',').unwrap_or(rest);
        Some((name, value))
    }
}

impl<'a> Iterator for Labels<'a> {
    type Item = (Cow<'a, str>, Cow<'a, str>);

    fn next(&mut self) -> Option<Self::Item> {
        let (name, value) = self.parse_raw_label()?;
        Some((unescape_text(name), unescape_text(value)))
    }
}

/// Returns the length of the unquoted metric or label name at the start of `text`.
pub fn get_name_length(text: &[u8]) -> usize {
    const IS_NAME_BYTE: [bool; 256] = {
        let mut table = [false; 256];
        let mut byte = 0u8;
        while byte < 128 {
            table[byte as usize] = byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b':');
            byte += 1;
        }
        table
    };
    let end = text.iter().position(|&byte| !IS_NAME_BYTE[usize::from(byte)]);
    end.unwrap_or(text.len())
}

/// Splits `text` into the still-escaped content of its leading string literal and the remainder.
pub fn split_quoted(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('"')?;
    let mut index = 0;
    loop {
        index += memchr2(b'"', b'\\', text.as_bytes().get(index..)?)?;
        if text.as_bytes()[index] == b'"' {
            return Some((&text[..index], &text[index + 1..]));
        }
        index += 2;
    }
}

/// Both formats define `\n`, `\"` and `\\`. Any other backslash is literal.
pub fn unescape_text(text: &str) -> Cow<'_, str> {
    if memchr(b'\\', text.as_bytes()).is_none() {
        return Cow::Borrowed(text);
    }
    let mut output = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let escaped = chars.next_if(|next| c == '\\' && matches!(next, 'n' | '"' | '\\'));
        output.push(match escaped {
            Some('n') => '\n',
            other => other.unwrap_or(c),
        });
    }
    Cow::Owned(output)
}
