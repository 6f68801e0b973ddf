//! Reads `--credentials-file`.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
};

use anyhow::{Result, ensure};

use super::SourceError;

const MAX_FILE_BYTES: usize = 16 << 10;

/// Implements neither `Debug` nor `Display`, so it cannot be formatted into a message.
#[derive(PartialEq)]
pub struct Credentials {
    pub user: Option<String>,
    /// A password, or a bearer token if there is no `user`.
    pub secret: String,
}

pub fn read_credentials(path: &Path) -> Result<Credentials, SourceError> {
    read_file(path).and_then(|text| parse_credentials(&text)).map_err(|error| {
        SourceError::new_misconfigured(format!(
            "cannot use {} as --credentials-file: {error}; \
             expected one line with user:password or a bearer token",
            path.display()
        ))
    })
}

fn read_file(path: &Path) -> Result<String> {
    // Opening a FIFO would block the thread, and a FIFO cannot be read twice.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    let mut text = String::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_string(&mut text)?;
    ensure!(text.len() <= MAX_FILE_BYTES, "it exceeds {} KiB", MAX_FILE_BYTES >> 10);
    Ok(text)
}

fn parse_credentials(text: &str) -> Result<Credentials> {
    let line = text.trim_start_matches('\u{feff}').trim();
    ensure!(!line.is_empty(), "it is empty");
    ensure!(!line.contains(['\r', '\n']), "it has more than one line");
    ensure!(!line.contains(char::is_control), "it has a control character");
    let (user, secret) = match (line.strip_prefix("Bearer "), line.split_once(':')) {
        (Some(token), _) => (None, token.trim()),
        (None, Some((user, password))) => (Some(user.to_owned()), password),
        (None, None) => (None, line),
    };
    Ok(Credentials { user, secret: secret.to_owned() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::test_support::{create_proptest_config, generate_text};

    #[test]
    fn whitespace_and_a_byte_order_mark_are_ignored() {
        for (text, user, secret) in [
            ("ops:a:b c", Some("ops"), "a:b c"),
            ("\u{feff}ops:a:b c\r\n", Some("ops"), "a:b c"),
            ("\n\nops:a:b c \n\n", Some("ops"), "a:b c"),
            ("abc\n", None, "abc"),
            ("Bearer a:b\n", None, "a:b"),
        ] {
            let credentials = parse_credentials(text).unwrap();
            assert_eq!((credentials.user.as_deref(), &*credentials.secret), (user, secret));
        }
    }

    #[test]
    fn an_invalid_file_is_rejected_with_the_cause() {
        let directory = tempfile::tempdir().unwrap();
        let get_error = |path: &Path| read_credentials(path).err().unwrap().message;
        for (content, expected) in [
            (&b" \r\n"[..], "it is empty"),
            (b"ops\nsecret", "more than one line"),
            (b"\xff\xfeo\0", "UTF-8"),
            (&[b'a'; MAX_FILE_BYTES + 1], "exceeds 16 KiB"),
        ] {
            let path = directory.path().join("credentials");
            fs::write(&path, content).unwrap();
            assert!(get_error(&path).contains(expected), "{}", get_error(&path));
        }
        assert!(get_error(directory.path()).contains("not a regular file"));
    }

    proptest! {
        #![proptest_config(create_proptest_config())]

        #[test]
        fn credentials_cannot_inject_a_header(
            text in generate_text(&["a", ":", "\r", "\n", " ", "\u{feff}", "Bearer "], 6),
        ) {
            if let Ok(Credentials { user, secret }) = parse_credentials(&text) {
                prop_assert!(!(user.unwrap_or_default() + &secret).contains(char::is_control));
            }
        }
    }
}
