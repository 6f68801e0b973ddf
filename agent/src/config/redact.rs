//! Redacts secrets, and makes untrusted text safe for a log or a terminal.

use std::{error::Error, iter};

/// Printed instead of a value that may be a secret.
pub const REDACTED: &str = "***";
pub const MAX_TEXT_BYTES: usize = 160;
pub const MAX_LIST_ITEMS: usize = 8;

/// Escapes control and invisible characters, and truncates after [`MAX_TEXT_BYTES`].
pub fn sanitize_text(text: &str) -> String {
    let mut output = String::new();
    for character in text.chars() {
        if output.len() >= MAX_TEXT_BYTES {
            output.push('…');
            break;
        }
        match character {
            '"' | '\'' | '\\' => output.push(character),
            _ => output.extend(character.escape_debug()),
        }
    }
    output
}

pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["password", "secret", "token", "dsn"].iter().any(|word| name.contains(word))
}

/// Npgsql names a pool after its connection string, and every common form of those contains
/// `key=value`, `user@host` or `scheme://`. A leading `@` is an npm scope, as in `@acme/pg`.
pub fn is_secret_label(name: &str, value: &str) -> bool {
    is_secret_name(name)
        || value.strip_prefix('@').unwrap_or(value).contains(['=', '@'])
        || value.contains("://")
}

/// Redacts the string literals of a JSONPath if they may be secret. The text from the first quote
/// to the last is treated as one value, so escape sequences cannot affect the result.
pub fn redact_json_path(path: &str) -> String {
    let quotes = ['\'', '"'];
    match path.find(quotes).zip(path.rfind(quotes)).filter(|(first, last)| first < last) {
        Some((first, last)) => {
            let (name, value, rest) = (&path[..=first], &path[first + 1..last], &path[last..]);
            let value = if is_secret_label(name, value) { REDACTED } else { value };
            format!("{name}{}{rest}", sanitize_text(value))
        }
        None => path.to_owned(),
    }
}

/// Joins the first [`MAX_LIST_ITEMS`] items and appends the number omitted.
pub fn format_list(items: impl IntoIterator<Item = String>) -> String {
    let mut items = items.into_iter();
    let list = items.by_ref().take(MAX_LIST_ITEMS).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => list,
        omitted_count => format!("{list} and {omitted_count} more"),
    }
}

/// The sanitized message of the innermost error in a `source` chain.
pub fn format_root_cause(error: &(dyn Error + 'static)) -> String {
    let root = iter::successors(Some(error), |&error| error.source()).last();
    sanitize_text(&root.unwrap_or(error).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_length_is_bounded() {
        assert_eq!(sanitize_text("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
        assert!(sanitize_text(&"\0".repeat(10_000)).len() < 2 * MAX_TEXT_BYTES);
    }

    #[test]
    fn connection_strings_are_secret() {
        for value in ["Host=db;Password=x", "app:x@tcp(db)/shop", "pg://db/shop", "@app:x@db"] {
            assert!(is_secret_label("pool", value), "{value}");
        }
        assert!(is_secret_label("api_token", "abc"));
        assert!(!is_secret_label("pool", "HikariPool-1"));
        assert!(!is_secret_label("otel_scope_name", "@acme/pg"));
    }

    #[test]
    fn connection_strings_in_a_json_path_are_redacted() {
        assert_eq!(redact_json_path("$['pg://app:x@db'].waiting"), "$['***'].waiting");
        assert_eq!(redact_json_path("$[?@.a == 'b' && @.c == 'it\\'s'].n"), "$[?@.a == '***'].n");
        assert_eq!(redact_json_path("$[?@.token == 'abc'].n"), "$[?@.token == '***'].n");
        assert_eq!(redact_json_path("$[?@.name == 'shop'].n"), "$[?@.name == 'shop'].n");
    }
}
