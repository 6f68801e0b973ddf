use crate::config::*;
use anyhow::Result;

const EXAMPLE: &str = include_str!("../../../dist/connshed.toml");

/// The example, with its services switched on.
fn example() -> String {
    let is_disabled = |rest: &&str| rest.starts_with(|c: char| c == '[' || c.is_ascii_lowercase());
    EXAMPLE
        .lines()
        .map(|line| format!("{}\n", line.strip_prefix('#').filter(is_disabled).unwrap_or(line)))
        .collect()
}

fn parse(text: &str) -> Result<Config> {
    Config::parse(text, &Entries::default())
}

#[test]
fn the_example_protects_nothing_until_it_is_edited() {
    assert_eq!(
        (parse(EXAMPLE).unwrap().services.len(), parse(&example()).unwrap().services.len()),
        (0, 2)
    );
    assert_eq!(*parse(EXAMPLE).unwrap().agent, *parse("").unwrap().agent);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = example();
    let saved = [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        text.replace(" = ", "\t=").replace('\n', "  \n\n  "),
        text.replace('"', "'").trim_end().to_owned(),
    ];
    for variant in saved {
        assert_eq!(parse(&variant).unwrap().to_toml(), parse(&text).unwrap().to_toml());
    }
}

#[test]
fn what_is_printed_reads_back_as_the_same_settings() {
    let config = parse(&(example() + "depth-metric = 'jobs{queue=\"a\\\\b\"}'\nmin-rate = 0.5\n[[service]]\nport = 1\nname = \"007\"")).unwrap();
    let again = parse(&config.to_toml()).unwrap();
    assert!(config.services.iter().zip(&again.services).all(|(one, other)| **one == **other));
    assert_eq!(again.to_toml(), config.to_toml());
}

#[test]
fn a_fault_is_reported_with_its_place_and_its_remedy() {
    let service = |line: &str| format!("[[service]]\nport = 80\n{line}\n");
    for (text, expected) in [
        (service("max_wait = \"1s\""), "3:1: unknown key \"max_wait\"; did you mean \"max-wait\"?"),
        (service("max-wait = 250"), "3:12: bad value for max-wait: write a duration with its unit"),
        (
            service("action = \"reject\""),
            "3:10: bad value for action: use one of drop, refuse, respond",
        ),
        (service("max-rate = [1, 2]"), "3:12: max-rate takes one value"),
        (service("max-rate = nan"), "3:12: bad value for max-rate"),
        (service("exempt = [\"10.0.0.0/33\"]"), "3:10: bad value for exempt"),
        (service("class = [\"a=60%:::1\", \"b=40%:::2\"]"), "3:9: the classes reserve 100%"),
        (service("socket = \"/s\""), "3:1: socket is a top-level key"),
        (service("port = 81"), "3:1: duplicate key"),
        (service("") + &service(""), "port 80 is listed twice"),
        ("port = 80".to_owned(), "1:1: port belongs to a service"),
        ("[service]\nport = 80".to_owned(), "in double brackets"),
        ("[[services]]\nport = 80".to_owned(), "did you mean \"service\"?"),
        ("\n[[service]]\nname = \"a\"".to_owned(), "2:1: a service needs a port"),
        ((1..=513).map(|port| format!("[[service]]\nport = {port}\n")).collect(), "limit of 512"),
    ] {
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_damaged_file_is_refused_or_read_and_never_panics() {
    let text = parse(&example()).unwrap().to_toml();
    let pieces = [
        "\n",
        "\"",
        "=",
        "[",
        "]",
        "-",
        "0",
        "9999999999999999999999",
        "%",
        ":",
        "/",
        "é",
        "\u{1b}",
        ",",
        "1e309",
        "#",
    ];
    for seed in 0..400 {
        let (mut random, mut damaged) = (fastrand::Rng::with_seed(seed), text.clone());
        let at = random.usize(..text.len() - 3);
        damaged.replace_range(at..at + random.usize(..3), pieces[random.usize(..pieces.len())]);
        match parse(&damaged) {
            Ok(config) => assert_eq!(parse(&config.to_toml()).unwrap().to_toml(), config.to_toml()),
            Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        }
    }
}
