//! Reads TOML keys and values one token at a time.
//!
//! `toml` builds the tokens, events and tree of a whole document, which take over 100 times the size
//! of the text. This uses the same lexer and decoders, and stores nothing but the current token.

use toml_parser::{
    Raw, Source, Span,
    decoder::ScalarKind,
    lexer::{Lexer, TokenKind},
};

use super::entries::MAX_LIST_VALUES;

pub struct ParseError {
    /// The byte offset in the file.
    pub offset: usize,
    pub message: String,
}

impl ParseError {
    pub fn new(offset: usize, message: impl Into<String>) -> Self {
        Self { offset, message: message.into() }
    }
}

pub type ParseResult<T> = Result<T, ParseError>;

pub struct TomlReader<'a> {
    source: Source<'a>,
    lexer: Lexer<'a>,
    /// The current token, which is never whitespace or a comment.
    pub kind: TokenKind,
    span: Span,
    /// The number of open arrays and inline tables. Inside one, a newline is whitespace.
    nesting_depth: usize,
}

impl<'a> TomlReader<'a> {
    /// The reader starts on an empty newline token.
    pub fn new(text: &'a str) -> Self {
        let source = Source::new(text);
        let (kind, span) = (TokenKind::Newline, Span::default());
        Self { source, lexer: source.lex(), kind, span, nesting_depth: 0 }
    }

    pub fn get_offset(&self) -> usize {
        self.span.start()
    }

    /// Consumes the current token if it is of this `kind`.
    pub fn accept_token(&mut self, kind: TokenKind) -> ParseResult<bool> {
        if self.kind == kind { self.advance_token().map(|()| true) } else { Ok(false) }
    }

    pub fn expect_token(&mut self, kind: TokenKind) -> ParseResult<()> {
        if self.accept_token(kind)? { Ok(()) } else { Err(self.create_error(kind.description())) }
    }

    pub fn read_key(&mut self) -> ParseResult<String> {
        let mut key = String::new();
        decode_raw(self.read_raw("a key")?, |raw, error| raw.decode_key(&mut key, error))?;
        Ok(key)
    }

    /// Reads a scalar or an array of scalars, as text.
    pub fn read_values(&mut self, key: &str) -> ParseResult<Vec<String>> {
        if self.kind != TokenKind::LeftSquareBracket {
            return Ok(vec![self.read_scalar(key)?]);
        }
        let (offset, mut values) = (self.get_offset(), Vec::new());
        self.read_list(TokenKind::RightSquareBracket, |reader| {
            if values.len() == MAX_LIST_VALUES {
                let message = format!("{key} exceeds the limit of {MAX_LIST_VALUES} values");
                return Err(ParseError::new(offset, message));
            }
            reader.read_scalar(key).map(|value| values.push(value))
        })?;
        Ok(values)
    }

    /// Reads an array or inline table, from the current token, which opens it, to `close`.
    pub fn read_list(
        &mut self,
        close: TokenKind,
        mut read_item: impl FnMut(&mut Self) -> ParseResult<()>,
    ) -> ParseResult<()> {
        self.nesting_depth += 1;
        self.advance_token()?;
        while self.kind != close {
            read_item(self)?;
            if self.kind != close && !self.accept_token(TokenKind::Comma)? {
                return Err(self.create_error(&format!("`,` or {}", close.description())));
            }
        }
        self.nesting_depth -= 1;
        self.advance_token()
    }

    fn read_scalar(&mut self, key: &str) -> ParseResult<String> {
        let expected = format!("a string, a number, a boolean or a list of those for {key}");
        let (offset, mut text) = (self.get_offset(), String::new());
        let raw = self.read_raw(&expected)?;
        match decode_raw(raw, |raw, error| raw.decode_scalar(&mut text, error))? {
            ScalarKind::Integer(radix) => i64::from_str_radix(&text, radix.value())
                .map(|number| number.to_string())
                .map_err(|error| ParseError::new(offset, format!("bad value for {key}: {error}"))),
            ScalarKind::DateTime => Err(ParseError::new(offset, format!("expected {expected}"))),
            _ => Ok(text),
        }
    }

    /// Consumes a quoted string, or a run of unquoted tokens such as the three in `0.5`.
    fn read_raw(&mut self, expected: &str) -> ParseResult<Raw<'a>> {
        let is_unquoted = |kind| matches!(kind, TokenKind::Atom | TokenKind::Dot);
        let (mut span, encoding) = (self.span, self.kind.encoding());
        if encoding.is_none() && !is_unquoted(self.kind) {
            return Err(self.create_error(expected));
        }
        self.advance_token()?;
        while encoding.is_none() && is_unquoted(self.kind) {
            span = span.append(self.span);
            self.advance_token()?;
        }
        Ok(Raw::new_unchecked(&self.source.input()[span.start()..span.end()], encoding, span))
    }

    fn advance_token(&mut self) -> ParseResult<()> {
        for token in &mut self.lexer {
            (self.kind, self.span) = (token.kind(), token.span());
            match (self.kind, self.source.get(token)) {
                (TokenKind::Whitespace, _) => {}
                (TokenKind::Comment, Some(raw)) => {
                    decode_raw(raw, |raw, error| raw.decode_comment(error))?;
                }
                (TokenKind::Newline, Some(raw)) => {
                    decode_raw(raw, |raw, error| raw.decode_newline(error))?;
                    if self.nesting_depth == 0 {
                        break;
                    }
                }
                _ => break,
            }
        }
        Ok(())
    }

    fn create_error(&self, expected: &str) -> ParseError {
        ParseError::new(self.get_offset(), format!("expected {expected}"))
    }
}

/// Runs one of `toml_parser`'s decoders and converts the first error that it reports.
fn decode_raw<'a, T>(
    raw: Raw<'a>,
    decode: impl FnOnce(Raw<'a>, &mut Option<toml_parser::ParseError>) -> T,
) -> ParseResult<T> {
    let mut first_error = None;
    let output = decode(raw, &mut first_error);
    first_error.map_or(Ok(output), |error| {
        let span = error.unexpected().or(error.context()).unwrap_or_default();
        Err(ParseError::new(span.start(), error.description()))
    })
}
