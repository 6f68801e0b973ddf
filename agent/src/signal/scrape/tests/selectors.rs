//! Selectors that name a metric.

use std::time::Duration;

use super::*;

const JOBS: &str = r#"
jobs_waiting{queue="web",zone="a"} 1
jobs_waiting{queue="web-slow",zone="b"} 2
jobs_waiting{queue="mail"} 4
jobs_waiting_max 100
jobs_done_total 30
"#;

#[tokio::test]
async fn matchers_have_promql_semantics() {
    for (selector, depth) in [
        (r#"jobs_waiting{queue="web"}"#, 1.0),
        (r#"jobs_waiting{queue!='web'}"#, 6.0),
        (r#"jobs_waiting{queue=~"web|mail"}"#, 5.0),
        (r"jobs_waiting{queue!~`web-\w+`, zone='a',}", 1.0),
        (r#"jobs_waiting{zone=""}"#, 4.0),
        (r#"{__name__="jobs_waiting",zone="b"}"#, 2.0),
        ("jobs_waiting", 7.0),
        ("sum (jobs_waiting{})", 7.0),
        ("max(jobs_waiting)", 4.0),
    ] {
        assert_eq!(fetch_once(JOBS, &[("depth", selector)]).await.depth, Some(depth), "{selector}");
    }
}

#[tokio::test]
async fn a_wait_may_be_a_gauge_a_counter_or_a_pair() {
    let body = "oldest_ms{q=\"a\"} 2000\noldest_ms{q=\"b\"} 5\nlag 2e6\n\
                # TYPE blocked_seconds counter\nblocked_seconds 2\nidle_seconds_total 2\n\
                wait_seconds{quantile=\"0.9\"} 2\nwait_seconds_sum 2\nwait_seconds_count 8\n";
    let two = Some(Duration::from_secs(2));
    let gauge = Sample { wait: two, ..Sample::default() };
    let counter = Sample { waited: two, ..Sample::default() };
    let pair = Sample { waits_ended: Some(8.0), ..counter };
    for (selector, sample) in [
        ("oldest_ms", gauge),
        ("max(lag) in us", gauge),
        (r#"wait_seconds{quantile="0.9"}"#, gauge),
        ("blocked_seconds", counter),
        ("idle_seconds", counter),
        ("idle_seconds_total", counter),
        ("wait_seconds", pair),
        ("wait_seconds_sum", pair),
        ("wait_seconds_count", pair),
    ] {
        assert_eq!(fetch_once(body, &[("wait", selector)]).await, sample, "{selector}");
    }
    assert_error(create_scraper(&[body], &[("wait", "lag")]).fetch_sample().await, true, "no unit");
    let mut sampler = create_scraper(&[body], &[("wait", "max(wait_seconds)")]);
    assert_error(sampler.fetch_sample().await, true, "running total");
}

#[tokio::test]
async fn unknown_values_are_none_and_never_zero() {
    for value in ["NaN", "-1", "+Inf", "1e300"] {
        let body = format!("q {value}\nw_seconds {value}\ndone {value}\n");
        let selectors = [("depth", "q"), ("wait", "w_seconds"), ("completed", "done")];
        assert_eq!(fetch_once(&body, &selectors).await, Sample::default(), "{value}");
    }
    assert_eq!(fetch_once(r#"{"q": null}"#, &[("depth", "$.q")]).await.depth, None);
}

#[tokio::test]
async fn a_total_is_monotonic_across_a_restart() {
    let bodies = ["q 0\ndone 100", "q 0\ndone 3", "q 0", "q 0\ndone 50", "q 0\ndone 55"];
    let mut sampler = create_scraper(&bodies, &[("depth", "q"), ("completed", "done")]);
    for expected in [Some(100.0), Some(100.0), None, Some(100.0), Some(105.0)] {
        assert_eq!(sampler.fetch_sample().await.unwrap().completed, expected);
    }
}

#[tokio::test]
async fn json_is_read_by_path() {
    let body = r#"{"queues": [{"name": "web", "size": 3, "age": 20, "done": 1},
                              {"name": "mail", "size": "4", "age": 50, "done": 2}]}"#;
    let selectors = [
        ("depth", "$.queues[?@.name == 'mail'].size"),
        ("wait", "max($.queues[*].age) in ms"),
        ("completed", "$..done"),
    ];
    let expected = Sample {
        depth: Some(4.0),
        wait: Some(Duration::from_millis(50)),
        completed: Some(3.0),
        ..Sample::default()
    };
    assert_eq!(fetch_once(body, &selectors).await, expected);
}

#[test]
fn conflicting_settings_are_rejected_at_startup() {
    let empty = tempfile::NamedTempFile::new().unwrap();
    let file = || Some(empty.path().to_owned());
    let http = |selectors| create_settings("http://localhost/", selectors);
    for (settings, expected) in [
        (http(&[("depth", "a"), ("wait", "$.b")]), "one kind of selector"),
        (http(&[("depth", "a in ms")]), "only to --wait-metric"),
        (http(&[("completed", "{a='b'}")]), "never detected"),
        (create_settings("postgres://localhost", &[("depth", "a")]), "only to --scrape"),
        (SourceSettings { ca_file: file(), ..http(&[]) }, "only to an https://"),
        (
            SourceSettings { ca_file: file(), ..create_settings("https://localhost/", &[]) },
            "no certificate",
        ),
        (SourceSettings { credentials_file: file(), ..http(&[]) }, "it is empty"),
    ] {
        let error = Sampler::new(settings, Arc::new(LoopbackDial)).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
