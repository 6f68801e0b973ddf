//! Detection with no selector, or with matchers only.

use std::time::Duration;

use super::*;
use crate::signal::sample::Pool;

const TWO_HIKARI_POOLS: &str = r#"
hikaricp_connections_pending{pool="main",} 7.0
hikaricp_connections_pending{pool="reports",} 2.0
hikaricp_connections_acquire_seconds_count{pool="main",} 40.0
hikaricp_connections_acquire_seconds_sum{pool="main",} 1.5
hikaricp_connections_acquire_seconds_count{pool="reports",} 900.0
hikaricp_connections_acquire_seconds_sum{pool="reports",} 60.0
hikaricp_connections_acquire_seconds_max{pool="main",} 30.0
"#;

fn build_go_metrics(max_open: u32) -> String {
    format!(
        "go_sql_in_use_connections{{db_name=\"shop\"}} 9\n\
         go_sql_max_open_connections{{db_name=\"shop\"}} {max_open}\n\
         go_sql_wait_count_total{{db_name=\"shop\"}} 12\n\
         go_sql_wait_duration_seconds_total{{db_name=\"shop\"}} 0.25\n"
    )
}

#[tokio::test]
async fn go_gives_waits_begun_and_a_pool_if_it_has_a_limit() {
    let limited = Sample {
        waited: Some(Duration::from_millis(250)),
        waits_begun: Some(12.0),
        pool: Some(Pool { in_use: 9.0, size: 10.0 }),
        ..Sample::default()
    };
    assert_eq!(fetch_once(&build_go_metrics(10), &[]).await, limited);
    assert_eq!(
        fetch_once(&build_go_metrics(10), &[("wait", "go_sql_wait_duration_seconds")]).await,
        limited
    );
    assert_eq!(fetch_once(&build_go_metrics(0), &[]).await, Sample { pool: None, ..limited });
}

#[tokio::test]
async fn a_selector_adds_the_related_metrics_of_its_pool() {
    let main = Sample {
        depth: Some(7.0),
        waited: Some(Duration::from_millis(1500)),
        waits_ended: Some(40.0),
        ..Sample::default()
    };
    for selector in [
        ("depth", r#"{pool="main"}"#),
        ("wait", r#"{pool!~"rep.*"}"#),
        ("depth", r#"hikaricp_connections_pending{pool="main"}"#),
        ("wait", r#"hikaricp_connections_acquire_seconds{pool="main"}"#),
        ("wait", r#"hikaricp_connections_acquire_seconds_count{pool="main"}"#),
    ] {
        assert_eq!(fetch_once(TWO_HIKARI_POOLS, &[selector]).await, main, "{selector:?}");
    }
    let both = fetch_once(TWO_HIKARI_POOLS, &[("depth", r#"sum({pool=~".+"})"#)]).await;
    assert_eq!((both.depth, both.waits_ended), (Some(9.0), Some(940.0)));
}

#[tokio::test]
async fn each_known_queue_is_found_and_named() {
    for (system, body) in [
        ("HikariCP", DEPTH_7),
        ("OpenTelemetry:", "db_client_connection_pending_requests 7"),
        ("OpenTelemetry (older", "db_client_connections_pending_requests 7"),
        ("Npgsql", "db_client_connection_npgsql_pending_requests 7"),
        ("HAProxy", "haproxy_backend_current_queue{proxy=\"app\"} 7"),
        ("Envoy", "envoy_cluster_upstream_rq_pending_active{cluster_name=\"app\"} 7"),
        (
            "vLLM",
            "vllm:num_requests_waiting{engine=\"0\"} 3\nvllm:num_requests_waiting{engine=\"1\"} 4",
        ),
        (
            "pgbouncer_exporter",
            r#"pgbouncer_pools_client_waiting_connections{database="pgbouncer",user="pgbouncer"} 1
               pgbouncer_pools_client_waiting_connections{database="shop",user="web"} 5
               pgbouncer_pools_client_waiting_connections{database="shop",user="jobs"} 2"#,
        ),
        ("HikariCP (Prometheus", r#"hikaricp_pending_threads{pool="main",} 7.0"#),
        ("R2DBC", r#"r2dbc_pool_pending_connections{name="connectionFactory"} 7.0"#),
        ("Jetty", "jetty_threads_jobs 7.0"),
        ("TGI", "tgi_queue_size 7"),
        ("Triton", r#"nv_inference_pending_request_count{model="resnet",version="1"} 7"#),
        ("SGLang", r#"sglang:num_queue_reqs{model_name="m",tp_rank="0"} 7.0"#),
        ("Puma:", "puma_backlog{index=\"0\"} 3\npuma_backlog{index=\"1\"} 4"),
        (
            "Active Record",
            r#"ruby_active_record_connection_pool_waiting{pid="8",pool_name="primary"} 3
               ruby_active_record_connection_pool_waiting{pid="9",pool_name="primary"} 4"#,
        ),
        ("Puma:", r#"{"backlog": 7, "running": 5}"#),
        (
            "Puma cluster",
            r#"{"worker_status": [{"last_status": {"backlog": 3}}, {"last_status": {}},
                                  {"last_status": {"backlog": 4}}]}"#,
        ),
    ] {
        let mut sampler = create_scraper(&[body], &[]);
        assert_eq!(sampler.describe_selection(), None);
        assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(7.0), "{system}");
        assert!(sampler.describe_selection().unwrap().starts_with(system), "{system}");
    }
}

#[tokio::test]
async fn detected_waits_are_converted_from_their_own_units() {
    let pgx = "pgxpool_acquire_duration_ns 2e9\npgxpool_acquire_count 4\n";
    let otel = "db_client_connections_pending_requests 0\n\
                db_client_connections_wait_time_milliseconds_sum 2000\n\
                db_client_connections_wait_time_milliseconds_count 4\n";
    let hikari = "hikaricp_pending_threads 0\n\
                  hikaricp_connection_acquired_nanos_sum 2.0E9\n\
                  hikaricp_connection_acquired_nanos_count 4.0\n";
    let pgx_seconds = "pgxpool_acquire_duration_seconds_total 2\n";
    let otelpgx = "pgxpool_acquire_duration_nanoseconds_total 2e9\npgxpool_acquires_total 4\n";
    for sample in [
        fetch_once(pgx, &[]).await,
        fetch_once(pgx, &[("wait", "pgxpool_acquire_duration_ns")]).await,
        fetch_once(otel, &[]).await,
        fetch_once(hikari, &[]).await,
        fetch_once(&format!("{pgx_seconds}pgxpool_acquire_count 4"), &[]).await,
        fetch_once(&format!("{pgx_seconds}pgxpool_acquire_count_total 4"), &[]).await,
        fetch_once(otelpgx, &[]).await,
    ] {
        assert_eq!(sample.waited, Some(Duration::from_secs(2)));
        assert_eq!(sample.waits_ended, Some(4.0));
    }
}

#[tokio::test]
async fn a_listen_queue_is_never_read_as_depth() {
    for (body, selector) in [
        (r#"{"listen_queue": 9}"#, "$['listen_queue']"),
        (r#"{"listen_queue": 9, "sockets": [{"queue": 9}]}"#, "$.sockets[0].queue"),
        (r#"{"listen queue": 9}"#, r#"$["listen queue"]"#),
        ("phpfpm_listen_queue{pool=\"www\"} 9", "phpfpm_listen_queue"),
    ] {
        for selectors in [&[][..], &[("depth", selector)]] {
            let mut sampler = create_scraper(&[body], selectors);
            assert_eq!(sampler.fetch_sample().await.unwrap(), Sample::default());
            assert!(
                sampler.describe_selection().unwrap().contains("nothing from its listen queue")
            );
        }
    }
}

#[tokio::test]
async fn a_connection_string_in_a_label_is_never_printed() {
    let pool = |name| {
        format!(
            "db_client_connections_pending_requests{{pool_name=\"Host={name};Password=hunter2\"}} 1\n"
        )
    };
    let both = pool("a") + &pool("b");
    let mut one = create_scraper(&[&pool("a")], &[]);
    one.fetch_sample().await.unwrap();
    let missing = [("depth", r#"{pool_name="c"}"#)];
    assert!(one.describe_selection().unwrap().contains("***"));
    for message in [
        one.describe_selection().unwrap(),
        assert_error(create_scraper(&[&both], &[]).fetch_sample().await, true, "several"),
        assert_error(create_scraper(&[&both], &missing).fetch_sample().await, true, "nearest"),
    ] {
        assert!(!message.contains("Password") && !message.contains("hunter2"), "{message}");
    }
}

#[tokio::test]
async fn the_plan_survives_a_second_pool_and_follows_a_renamed_one() {
    let renamed = "hikaricp_connections_pending{pool=\"new\"} 3\n";
    let mut sampler = create_scraper(&[DEPTH_7, TWO_HIKARI_POOLS, "up 1\n", renamed], &[]);
    assert_eq!(sampler.fetch_sample().await.unwrap().waited, None);
    let later = sampler.fetch_sample().await.unwrap();
    // The count is new, so its initial value is not added.
    assert_eq!((later.depth, later.waits_ended), (Some(7.0), Some(0.0)));
    assert_error(sampler.fetch_sample().await, false, "gone");
    assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(3.0));
}

#[tokio::test]
async fn the_dotnet_queue_length_is_a_gauge_despite_its_counter_type() {
    let name = "dotnet_thread_pool_queue_length_total";
    let [first, second] = [7, 2].map(|value| format!("# TYPE {name} counter\n{name} {value}\n"));
    let mut sampler = create_scraper(&[&first, &second], &[]);
    assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(7.0));
    assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(2.0));
}

#[tokio::test]
async fn a_connection_pool_takes_precedence_even_if_it_appears_later() {
    let jetty = "jetty_threads_jobs 90\n";
    let (one_pool, two_pools) = (format!("{jetty}{DEPTH_7}"), format!("{jetty}{TWO_HIKARI_POOLS}"));
    assert_eq!(fetch_once(&one_pool, &[]).await.depth, Some(7.0));
    assert_eq!(fetch_once(&one_pool, &[("depth", "jetty_threads_jobs")]).await.depth, Some(90.0));
    let mut sampler = create_scraper(&[jetty, &two_pools, &one_pool, jetty], &[]);
    for expected in [90.0, 90.0, 7.0, 90.0] {
        assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(expected));
    }
}

#[tokio::test]
async fn an_endpoint_that_resets_statistics_is_scraped_again_only_with_a_named_metric() {
    let cluster = r#"{"worker_status": [{"last_status": {"backlog": 7, "backlog_max": 9}}]}"#;
    let node = "nodejs_eventloop_lag_p99_seconds 0.5\ndb_client_connection_pending_requests 7";
    for (body, selector) in [
        (r#"{"backlog": 7, "backlog_max": 9}"#, "$.backlog"),
        (cluster, "$.worker_status[*].last_status.backlog"),
        ("puma_backlog 7\npuma_backlog_max 9", "puma_backlog"),
        (node, "db_client_connection_pending_requests"),
    ] {
        let server = start_server(&[body; 3]);
        let mut sampler = create_sampler(create_settings(&server.get_url(), &[]));
        for _ in 0..3 {
            assert_error(
                sampler.fetch_sample().await,
                true,
                &format!("--depth-metric '{selector}'"),
            );
        }
        assert_eq!(server.get_requests().len(), 1);
        let mut sampler = create_scraper(&[body; 2], &[("depth", selector)]);
        for _ in 0..2 {
            assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(7.0));
        }
    }
}

#[tokio::test]
async fn a_response_with_no_known_queue_is_a_misconfiguration() {
    assert_error(create_scraper(&["up 1"], &[]).fetch_sample().await, true, "no known queue");
}
