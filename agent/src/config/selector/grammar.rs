//! Parses a selector. Errors are constants, so they cannot repeat a secret.

use std::str::FromStr;

use serde_json_path::JsonPath;
use winnow::{
    Parser,
    combinator::{alt, delimited, opt, preceded, repeat, separated, terminated},
    error::EmptyError,
    token::{none_of, one_of, take, take_till, take_while},
};

use super::{Aggregation, Matcher, Metric, Query, Selector, TimeUnit, compile_pattern};

const INVALID_SELECTOR: &str = "expected name{label=\"value\"} or a JSONPath such as $.backlog, \
     optionally inside sum() or max(), optionally followed by a unit such as `in ms`";
const INVALID_MATCHER: &str = "a label matcher is a name, one of = != =~ !~, and a quoted value \
     with each backslash doubled, as in {pool=\"main\"}; \
     put the whole selector in single quotes so that the shell does not change it";

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, unit) = match text.trim().rsplit_once(" in ") {
            // If anything but one word follows, the " in " is part of a string literal.
            Some((rest, word)) if word.trim().chars().all(char::is_alphabetic) => {
                let unit = TimeUnit::from_word(word.trim());
                (rest.trim_end(), Some(unit.ok_or("the unit after `in` must be s, ms, us or ns")?))
            }
            _ => (text.trim(), None),
        };
        let call = text.strip_suffix(')').and_then(|call| call.split_once('('));
        let (text, aggregation) = match call.map(|(name, body)| (name.trim_end(), body.trim())) {
            Some(("sum", body)) => (body, Some(Aggregation::Sum)),
            Some(("max", body)) => (body, Some(Aggregation::Max)),
            _ => (text, None),
        };
        let query = if text.starts_with('$') {
            let error = "the JSONPath is invalid; expected a path such as $.workers[*].backlog";
            Query::Path(JsonPath::parse(text).or(Err(error))?)
        } else {
            parse_query(text)?
        };
        Ok(Self { query, aggregation, unit })
    }
}

fn parse_query(text: &str) -> Result<Query, &'static str> {
    let items = terminated(separated(1.., parse_item, match_token(",")), opt(match_token(",")));
    let braces = delimited(match_token("{"), opt(items), match_token("}"));
    let error = if text.contains('{') { INVALID_MATCHER } else { INVALID_SELECTOR };
    let (name, items) = (opt(parse_identifier), opt(braces)).parse(text).or(Err(error))?;
    let items: Vec<Matcher> = items.flatten().unwrap_or_default();
    if items.iter().any(|item| item.regex.is_some() && compile_pattern(&item.value).is_none()) {
        return Err("the pattern after =~ or !~ is not a valid regular expression");
    }
    let (names, matchers): (Vec<_>, _) = items.into_iter().partition(|it| it.label == "__name__");
    if names.iter().any(|name| name.is_negated || name.regex.is_some()) {
        return Err("__name__ supports only the = operator; name one metric");
    }
    let mut names = name.into_iter().chain(names.into_iter().map(|matcher| matcher.value));
    match (names.next(), names.next()) {
        (_, Some(_)) => Err("a selector can name only one metric"),
        (Some(name), _) => Ok(Query::Metric(Metric { name, matchers })),
        (None, _) if matchers.is_empty() => Err(INVALID_SELECTOR),
        (None, _) => Ok(Query::Labels(matchers)),
    }
}

/// Parses a matcher, or a quoted metric name, which is short for `__name__="name"`.
fn parse_item(input: &mut &str) -> Result<Matcher, EmptyError> {
    let operator = preceded(skip_whitespace, alt(("=~", "!~", "!=", "=")));
    let matcher = (alt((parse_identifier, parse_string)), operator, parse_string);
    let matcher = matcher.map(|(label, operator, value): (String, &str, String)| {
        let create =
            if operator.ends_with('~') { Matcher::from_pattern } else { Matcher::from_value };
        Matcher { is_negated: operator.starts_with('!'), ..create(&label, &value) }
    });
    alt((matcher, parse_string.map(|name| Matcher::from_value("__name__", &name))))
        .parse_next(input)
}

pub fn is_identifier_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | ':')
}

fn parse_identifier(input: &mut &str) -> Result<String, EmptyError> {
    preceded(skip_whitespace, take_while(1.., is_identifier_char)).output_into().parse_next(input)
}

/// Parses any of PromQL's three string literals. Backticks have no escape sequences.
fn parse_string(input: &mut &str) -> Result<String, EmptyError> {
    let quote = preceded(skip_whitespace, one_of(['"', '\'', '`'])).parse_next(input)?;
    if quote == '`' {
        return terminated(take_till(0.., '`'), '`').output_into().parse_next(input);
    }
    let code_point = |digit_count: usize| {
        take(digit_count).verify_map(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?))
    };
    let escape = alt((
        one_of(['\\', '"', '\'']),
        'n'.value('\n'),
        'r'.value('\r'),
        't'.value('\t'),
        preceded('u', code_point(4)),
        preceded('U', code_point(8)),
    ));
    let character = alt((preceded('\\', escape), none_of([quote, '\\'])));
    terminated(repeat(0.., character), quote).parse_next(input)
}

fn match_token<'a>(token: &'static str) -> impl Parser<&'a str, &'a str, EmptyError> {
    preceded(skip_whitespace, token)
}

fn skip_whitespace(input: &mut &str) -> Result<(), EmptyError> {
    take_while(0.., char::is_whitespace).void().parse_next(input)
}
