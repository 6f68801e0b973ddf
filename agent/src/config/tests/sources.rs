//! Parsing and redaction of URLs and selectors.

use proptest::prelude::*;

use crate::{
    config::{
        Endpoint, PgBouncerUrl, SourceUrl,
        selector::{Matcher, Query, Selector, format_selector},
    },
    test_support::{create_proptest_config, generate_text},
};

#[test]
fn an_endpoint_is_displayed_without_secrets() {
    for (text, expected, port) in [
        ("http://app", "http://app/", Some(80)),
        ("HTTPS://[::1]/m", "https://[::1]/m", Some(443)),
        ("http://u:p@ss@app:9/m?token=x&y", "http://***@app:9/m?token=***&***", Some(9)),
        ("http://app:8080?c2VjcmV0==", "http://app:8080/?***", Some(8080)),
        ("http://u:é [x]@[fe80::1%25lo]:9", "http://***@[fe80::1%25lo]:9/", Some(9)),
        ("unix:/run/a.sock", "unix:/run/a.sock:/metrics", None),
        ("unix:///run/a.sock:/stats?token=x", "unix:/run/a.sock:/stats?token=***", None),
    ] {
        let endpoint: Endpoint = text.parse().unwrap();
        assert_eq!(format!("{endpoint:?}"), format!("Endpoint({expected})"));
        assert_eq!(SourceUrl::Scrape(endpoint).get_tcp_port(), port);
    }
}

#[test]
fn pgbouncer_is_displayed_without_secrets() {
    for (text, expected) in [
        ("postgres://db", "postgres://db:6432"),
        ("postgresql://u:p@db:5/pgbouncer?sslmode=disable", "postgres://***@db:5"),
        ("postgres://db/shop?password=p", "postgres://***@db:6432/shop"),
        ("postgres://db:5432?sslmode=allow", "postgres://db:5432"),
        ("postgres://u:p@ss@[::1]/shop/", "postgres://***@[::1]:6432/shop"),
        ("postgres://db?port=7&user=u", "postgres://***@db:7"),
        ("postgres://u@/shop?host=/run/pg", "/run/pg/.s.PGSQL.6432?dbname=shop"),
        ("/run/a b,c:d?port=7", "/run/a b,c:d/.s.PGSQL.7"),
        ("/run/pg", "/run/pg/.s.PGSQL.6432"),
        ("/run/pg/.s.PGSQL.7?dbname=shop", "/run/pg/.s.PGSQL.7?dbname=shop"),
        ("postgres:///shop?host=/run/pg&port=7", "/run/pg/.s.PGSQL.7?dbname=shop"),
        ("postgres://u:p@%2Frun%2Fpg:7", "/run/pg/.s.PGSQL.7"),
    ] {
        let pgbouncer: PgBouncerUrl = text.parse().unwrap();
        assert_eq!(format!("{pgbouncer:?}"), format!("PgBouncerUrl({expected})"));
    }
}

#[test]
fn invalid_values_are_rejected() {
    for text in [
        "",
        "app:9100/metrics",
        "ftp://app",
        "http://",
        "http://app:0",
        "http://app:99999",
        "http://u:12/3@app/",
        "http://app/a b",
        "http://::1/",
        "unix:a.sock",
        "unix:/a?token=x",
    ] {
        assert!(text.parse::<Endpoint>().is_err(), "{text}");
    }
    for text in [
        "",
        "db:6432",
        "postgres://",
        "postgres://db?sslmode=require",
        "/run?x=1",
        "postgres://db:0",
        "postgres://a:1,b:2",
    ] {
        assert!(text.parse::<PgBouncerUrl>().is_err(), "{text}");
    }
    for text in [
        "",
        "{}",
        "a{",
        "a{b}",
        "a{b=c}",
        "a{b='c' d='e'}",
        "a{b=~'('}",
        "a{b=~'a)|(b'}",
        "a b",
        "rate(a[1m])",
        "sum(a) by (b)",
        "a in hours",
        "$.[",
        "a{__name__='b'}",
        r"a{b='\d'}",
    ] {
        assert!(text.parse::<Selector>().is_err(), "{text}");
    }
}

const URL_TOKENS: &[&str] =
    &["a", "1", ":", "/", "@", "?", "#", "=", "&", "[", "]", "%", "%2F", "é"];
const SELECTOR_TOKENS: &[&str] = &[
    "a",
    "a{b=\"c\"}",
    "{",
    "}",
    "b=~\"",
    "b!=\"",
    "\"",
    "\"}",
    "\\\\",
    "'",
    ",",
    "sum(",
    "max(",
    ")",
    " in ",
    "ms",
    "$",
    ".a",
    "[*]",
    "__name__",
];

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn a_selector_is_displayed_on_one_line(text in generate_text(SELECTOR_TOKENS, 6)) {
        let output = text.parse::<Selector>().map_or_else(str::to_owned, |it| it.to_string());
        prop_assert!(!output.contains('\n'), "{output}");
    }

    #[test]
    fn a_formatted_selector_parses_to_the_same_query(
        name in generate_text(SELECTOR_TOKENS, 3),
        label in generate_text(SELECTOR_TOKENS, 3),
        value in generate_text(SELECTOR_TOKENS, 6),
    ) {
        let (name, matcher) = (format!("m{name}"), Matcher::from_value(&(label + "l"), &value));
        let text = format_selector(&name, [matcher.format_with(&value)].into_iter());
        let query = text.parse::<Selector>().unwrap().query;
        prop_assert!(query == Query::from_name(&name, &[matcher]), "{text}");
        prop_assert!(!text.contains(|c: char| c == '\'' || c.is_control()), "{text}");
    }

    #[test]
    fn a_password_is_never_displayed(
        prefix in generate_text(URL_TOKENS, 4),
        suffix in generate_text(URL_TOKENS, 4),
        target in generate_text(URL_TOKENS, 4),
    ) {
        let rest = format!("://ops:{prefix}hunter2{suffix}@app{target}");
        let endpoint = format!("http{rest}").parse::<Endpoint>();
        let pgbouncer = format!("postgres{rest}").parse::<PgBouncerUrl>();
        let output = format!("{endpoint:?} {pgbouncer:?}");
        prop_assert!(!output.contains("hunter2"), "{output}");
    }
}
