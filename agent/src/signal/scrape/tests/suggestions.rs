//! Every selector that an error suggests must work when it is pasted into a shell.

use std::collections::BTreeSet;

use proptest::{collection::btree_set, prelude::*};

use super::*;
use crate::{
    config::selector::Selector,
    signal::scrape::{
        detect::detect_pool,
        response::{Format, ResponseParser},
        selectors::{MetricSelectors, PoolFilter},
    },
    test_support::{create_proptest_config, generate_text},
};

/// Builds one pool for each label set. The pool at `index` has the depth 2^`index`, so a sum
/// identifies its terms.
fn build_pools(label_sets: &[impl AsRef<str>]) -> String {
    let lines = label_sets.iter().enumerate().map(|(index, labels)| {
        format!("db_client_connection_pending_requests{{{}}} {}\n", labels.as_ref(), 1 << index)
    });
    lines.collect()
}

/// Extracts the single-quoted words after the failed selector, as a shell does.
fn extract_selectors(message: &str) -> Vec<&str> {
    let suggestions = message.split("matches nothing").last().unwrap();
    suggestions.split('\'').skip(1).step_by(2).collect()
}

/// Returns the depth that each suggested selector reads.
async fn follow_suggestions(body: &str, selectors: &[(&str, &str)], expected: &str) -> Vec<u32> {
    let message =
        assert_error(create_scraper(&[body], selectors).fetch_sample().await, true, expected);
    assert!(!message.contains("hunter2") && !message.contains(char::is_control), "{message}");
    let mut depths = Vec::new();
    for selector in extract_selectors(&message) {
        depths.push(fetch_once(body, &[("depth", selector)]).await.depth.unwrap() as u32);
    }
    depths.sort();
    depths
}

#[tokio::test]
async fn each_suggested_selector_reads_exactly_one_pool() {
    let long_labels = ["a", "b"].map(|suffix| format!("pool=\"{}{suffix}\"", "x".repeat(500)));
    for label_sets in [
        [r#"otel_scope_name="@acme/pg",pool="a""#, r#"otel_scope_name="@acme/pg",pool="b""#],
        [r#"otel_scope_name="@acme/pg""#, r#"otel_scope_name="@acme/redis""#],
        [r#"p="Password=hunter2;Database=shop""#, r#"p="Password=hunter2;Database=shop2""#],
        [r#"p="pg://app:hunter2@db/shop""#, r#"p="pg://app:hunter2@db/wiki?password=hunter2""#],
        [r#"api_token="hunter2",pool="it's""#, r#"api_token="hunter2",pool="\"\\\n""#],
        [r#"pool="a""#, r#"pool="a",role="replica""#],
        [r#""pool.name"="a""#, r#""pool.name"="b""#],
        [&long_labels[0], &long_labels[1]],
    ] {
        let depths = follow_suggestions(&build_pools(&label_sets), &[], "several pools (2)").await;
        assert_eq!(depths, [1, 2], "{label_sets:?}");
    }
}

#[tokio::test]
async fn a_suggestion_excludes_the_pools_that_a_matcher_rejected() {
    let body = build_pools(&[r#"app="x",p="a""#, r#"app="x",p="b""#, r#"app="y",p="a""#]);
    assert_eq!(follow_suggestions(&body, &[("depth", "{app='x'}")], "several").await, [1, 2]);
}

#[tokio::test]
async fn pools_that_differ_only_in_a_secret_are_suggested_as_a_sum() {
    let body = build_pools(&[r#"token="hunter2""#, r#"token="hunter22""#]);
    assert_eq!(follow_suggestions(&body, &[], "sum them").await, [3]);
}

#[tokio::test]
async fn a_pool_that_exports_only_its_wait_is_suggested_by_that_metric() {
    let name = "hikaricp_connections_acquire_seconds_sum";
    let body = format!("{name}{{pool=\"a\"}} 1\n{name}{{pool=\"b\"}} 2\n");
    let message =
        assert_error(create_scraper(&[&body], &[]).fetch_sample().await, true, "--wait-metric");
    let sample = fetch_once(&body, &[("wait", extract_selectors(&message)[1])]).await;
    assert_eq!(sample.waited.unwrap().as_secs(), 2);
}

#[tokio::test]
async fn a_selector_that_matches_nothing_gets_working_alternatives() {
    for (body, selector) in [
        ("jobs_waiting 7\nup 1", "job_waiting"),
        (r#"{"jobs.waiting"} 7"#, "jobs_waiting"),
        (r#"jobs{queue="web",dsn="hunter2",scope="@acme/pg"} 7"#, r#"jobs{queue="wbe"}"#),
        (r#"{"pool": {"backlog": 7}}"#, "$.pool.backlg"),
        (r#"{"1st": {"it's \"backlog\"": 7}}"#, r#"$["1st"]["its backlog"]"#),
    ] {
        assert_eq!(follow_suggestions(body, &[("depth", selector)], "nearest").await, [7]);
    }
}

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn a_suggested_selector_matches_one_pool_for_any_label_values(
        values in btree_set(
            generate_text(&["a", "'", "\"", "\\", "\n", "@", "Host=", ";", ".*", " in s"], 5),
            2..4,
        ),
    ) {
        let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> = values.iter().map(|it| format!("p=\"{}\"", escape(it))).collect();
        let settings = create_settings("http://localhost", &[]);
        let candidates = MetricSelectors::new(&settings).unwrap().list_candidates();
        let mut parser = ResponseParser::new(Format::Prometheus, &candidates, false);
        parser.parse_chunk(build_pools(&labels).as_bytes()).unwrap();
        let response = parser.into_response().unwrap();
        let message = detect_pool(&PoolFilter::default(), &response).err().unwrap().message;
        let expected_count = if message.contains("sum them") { values.len() } else { 1 };
        let mut series_ids = BTreeSet::new();
        for selector in extract_selectors(&message) {
            let series = response.select_series(&selector.parse::<Selector>().unwrap().query).unwrap();
            prop_assert_eq!(series.len(), expected_count, "{}", message);
            prop_assert!(series_ids.insert(series[0].id), "{}", message);
        }
        prop_assert!(!series_ids.is_empty());
    }
}
