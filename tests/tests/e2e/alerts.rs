//! Runs the shipped alert rules and dashboard queries on metrics from real agents.

use std::collections::BTreeMap;
use std::time::Instant;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::deployment::get_dist_path;
use crate::scenario::*;
use crate::support::*;

const PAGE_COUNT: usize = 3;
/// The replay is longer than the `for` clause of every alert.
const REPLAY_SECONDS: usize = 12 * 60;

/// A scrape interval in seconds, the target labels, and the name that the `service` label gets.
const SCRAPE_CONFIGS: [(usize, &str, &str); 2] = [
    // Pod annotations.
    (60, r#"job="kubernetes-pods",instance="pod:9478",pod="app-0""#, "service"),
    // A ServiceMonitor without `honorLabels`.
    (15, r#"job="app",instance="pod:9478",pod="app-0",service="app""#, "exported_service"),
];

/// Consecutive scrapes of one agent, each with its time.
struct Recording(Vec<(Instant, Metrics)>);

impl Recording {
    fn record_pages(agent: &Agent) -> Self {
        let fetch_page = |index| {
            thread::sleep(secs(if index == 0 { 0 } else { 1 }));
            (Instant::now(), agent.fetch_metrics())
        };
        Self((0..PAGE_COUNT).map(fetch_page).collect())
    }

    /// Returns each series' values, one for each page.
    fn parse_series(&self) -> BTreeMap<&str, [Option<f64>; PAGE_COUNT]> {
        let mut series = BTreeMap::<_, [_; PAGE_COUNT]>::new();
        for (index, (_, page)) in self.0.iter().enumerate() {
            let samples = page.text.lines().filter(|line| !line.starts_with('#'));
            for (name, value) in samples.filter_map(|line| line.rsplit_once(' ')) {
                series.entry(name).or_default()[index] = Some(value.parse().unwrap());
            }
        }
        series
    }

    /// Repeats the recording at `interval` seconds. Counters rise at their recorded rates.
    fn replay_values(
        &self,
        name: &str,
        values: [Option<f64>; PAGE_COUNT],
        interval: usize,
    ) -> String {
        let is_counter = name.split('{').next().is_some_and(|name| name.ends_with("_total"));
        let mut total = 0.0;
        let samples = (1..PAGE_COUNT).cycle().take(REPLAY_SECONDS / interval + 1).map(|index| {
            match values[index] {
                None => "stale".to_owned(),
                Some(value) if is_counter => {
                    let elapsed = (self.0[index].0 - self.0[index - 1].0).as_secs_f64();
                    total += (value - values[index - 1].unwrap_or(0.0)) / elapsed * interval as f64;
                    total.to_string()
                }
                Some(value) => value.to_string(),
            }
        });
        samples.collect::<Vec<_>>().join(" ")
    }

    /// Asserts that exactly the `expected` alerts fire during the replay, with each scrape config.
    #[track_caller]
    fn assert_alerts(&self, host: &Namespace, expected: &[&str]) {
        let tests = SCRAPE_CONFIGS.map(|(interval, target_labels, service_label)| {
            let input = self.parse_series().into_iter().map(|(series, values)| {
                let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
                let labels = labels.replace("service=", &format!("{service_label}="));
                json!({
                    "series": format!("{name}{{{target_labels},{labels}"),
                    "values": self.replay_values(series, values, interval),
                })
            });
            build_rule_test(interval, input.collect(), expected)
        });
        run_rule_tests(host, &tests);
    }
}

fn build_rule_test(interval: usize, input: Vec<Value>, expected: &[&str]) -> Value {
    let samples: Vec<_> = expected
        .iter()
        .map(|name| json!({"labels": format!("{{alertname=\"{name}\"}}"), "value": 1}))
        .collect();
    json!({
        "interval": format!("{interval}s"),
        "input_series": input,
        "promql_expr_test": [{
            "expr": "count by (alertname) (count_over_time(ALERTS{alertstate=\"firing\"}[1h]))",
            "eval_time": format!("{REPLAY_SECONDS}s"),
            "exp_samples": samples,
        }],
    })
}

#[track_caller]
fn run_rule_tests(host: &Namespace, tests: &[Value]) {
    let rule_file = get_dist_path("monitoring/alerts.yaml");
    let file = json!({"rule_files": [rule_file], "evaluation_interval": "15s", "tests": tests});
    let path = host.write_file("rule-tests.json", file.to_string());
    host.run_script(&format!("promtool test rules {}", quote_argument(path)));
}

/// Records the agent from 3.5 s into `load`, and returns the clients' view of the recorded time.
#[track_caller]
fn assert_alerts_under_load(deployment: &Deployment, load: Load, expected: &[&str]) -> Report {
    let load = load.start_load(&deployment.network.client);
    load.sleep_until(secs(3.5));
    let recording = Recording::record_pages(&deployment.agent);
    let report = load.wait_for_report().select_between(secs(3.5), secs(5.5));
    print_result(&report);
    recording.assert_alerts(&deployment.network.server, expected);
    report
}

const OVERLOAD: [(f64, f64); 2] = [(NORMAL_LOAD_FACTOR, 1.0), (3.0, 5.0)];

fn check_controlled_shedding() {
    let deployment = Deployment::start_sample(SampleConfig::with_pool(4, ms(40)), FIXED_BUDGET);
    let load = deployment.create_load(&OVERLOAD).with_keep_alive(u32::MAX);
    let report = assert_alerts_under_load(&deployment, load, &["ConnshedShedding"]);
    assert_min_goodput(&report, deployment.capacity, "with keep-alive");
}

fn check_https_collapse() {
    let network = TestNetwork::new();
    let options = StackOptions { uses_tls: true, pool_size: 2, service_time: ms(100) };
    let service = Stack::Node.start_with_options(&network.server, options);
    let agent = Agent::protect_port(&service, "--dry-run");
    wait_for_stage(Stage::Ready);
    let deployment =
        Deployment { agent, service, network, capacity: options.get_nominal_capacity() };
    let load = deployment.create_load(&OVERLOAD).with_tls(TlsVersion::V1_3);
    let report = assert_alerts_under_load(&deployment, load, &["ConnshedServiceCollapsing"]);
    assert!(report.get_goodput() < 0.1 * deployment.capacity, "{report}");
}

fn check_long_polls() {
    let deployment = Deployment::start_with_nominal_capacity(Stack::Node, "");
    let polls = Load::new(deployment.service.get_address()).with_path("/long-poll");
    let polls = polls.with_deadline(secs(60)).with_closed_loop(50, secs(6));
    let polls = polls.start_load(&deployment.network.client);
    let load = deployment.create_load(&[(0.2, 6.0)]);
    let report = assert_alerts_under_load(&deployment, load, &[]);
    assert_eq!(report.get_answered_ratio(), 1.0, "{report}");
    drop(polls);
}

fn check_multiplexed_overload() {
    let flags = "--scrape http://127.0.0.1:9080/metrics";
    let deployment = Deployment::start_with_nominal_capacity(Stack::NodeHttp2, flags);
    let load = deployment.create_load(&[(NORMAL_LOAD_FACTOR, 0.5), (2.0, 6.5)]);
    let recording = thread::scope(|scope| {
        let client = &deployment.network.client;
        scope.spawn(|| load.run_with_client(ExternalClient::Http2Multiplexed, client));
        wait_for_condition(&deployment.agent, "multiplexed", secs(10));
        Recording::record_pages(&deployment.agent)
    });
    recording.assert_alerts(&deployment.network.server, &["ConnshedServiceCollapsing"]);
}

fn create_blind_case(condition: &'static str, create_flags: fn(&TestNetwork) -> String) -> Case {
    Case::new(condition, move || {
        let network = TestNetwork::new();
        let service = create_pool_config().start_service(&network.server);
        let agent = Agent::protect_port(&service, &create_flags(&network));
        wait_for_condition(&agent, condition, secs(10));
        let recording = Recording::record_pages(&agent);
        recording.assert_alerts(&network.server, &["ConnshedBlind"]);
        let page = network.server.write_file("metrics", &recording.0[0].1.text);
        network.server.run_script(&format!("promtool check metrics < {}", quote_argument(page)));
    })
}

fn check_down_alert() {
    let build_test = |metric: &str, expected: &[&str]| {
        let labels = SCRAPE_CONFIGS[0].1;
        let input = vec![
            json!({"series": format!("up{{{labels}}}"), "values": "1 1 0x10"}),
            json!({"series": format!("{metric}{{{labels},version=\"1\"}}"), "values": "1 1 stale"}),
        ];
        build_rule_test(60, input, expected)
    };
    let tests =
        [build_test("connshed_build_info", &["ConnshedDown"]), build_test("other_build_info", &[])];
    run_rule_tests(&TestNetwork::new().server, &tests);
}

#[test]
fn exactly_the_expected_alert_fires_for_each_recording() {
    run_cases([
        Case::new("controlled shedding over keep-alive", check_controlled_shedding),
        Case::new("a collapse over HTTPS", check_https_collapse),
        Case::new("healthy long polls", check_long_polls),
        Case::new("overloaded HTTP/2", check_multiplexed_overload),
        create_blind_case("signal-unknown", |_| "--scrape http://127.0.0.1:1/".to_owned()),
        create_blind_case("accounting-unavailable", create_empty_cgroup_root_flag),
        Case::new("a target that is down", check_down_alert),
    ]);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn every_dashboard_query_has_a_result_in_prometheus() {
    let network = TestNetwork::new();
    let host = &network.server;
    let service = SampleConfig::with_pool(4, ms(40)).start_service(host);
    let agent =
        Agent::protect_service(&service, "--completed-metric sample_requests_completed_total");
    let config = "global: {scrape_interval: 500ms}
scrape_configs: [{job_name: pods, static_configs: [{targets: ['127.0.0.1:9478', '127.0.0.1:9479']}]}]";
    let command = format!(
        "prometheus --config.file {} --storage.tsdb.path tsdb --web.listen-address 127.0.0.1:9090",
        quote_argument(host.write_file("prometheus.yaml", config))
    );
    let _prometheus =
        Service::start_process(host, "prometheus", &command, "127.0.0.1:9090".parse().unwrap());
    // The second agent provides a condition and an override.
    let idle_agent = Agent::start_agent(host, "--port 8081 --metrics-listen 127.0.0.1:9479");
    idle_agent.run_command("override open");
    let load = Load::new(service.get_address()).add_phases(100.0, &[(0.5, 1.0), (3.0, 60.0)]);
    let _load = load.start_load(&network.client);
    wait_for_state(&agent, "shedding");

    let dashboard = fs::read(get_dist_path("monitoring/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        let query = query.replace("$service", ".+").replace("$instance", ".+");
        let curl = format!(
            "curl --silent --noproxy '*' --data-urlencode {} http://127.0.0.1:9090/api/v1/query",
            quote_argument(format!("query={query}"))
        );
        wait_until(&format!("{query} has a result"), || {
            let response = host.run_script(&curl);
            response.contains("\"value\":[") && !response.contains("NaN")
        });
    }
}
