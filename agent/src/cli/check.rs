//! `connshed check`: tests what `run` would need. It observes requests briefly, and sheds nothing.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{print_text, table::format_table};
use crate::{
    api::{ConditionKind, Signal},
    config::{Action, Config, Service, SourceSettings, get_hook_name},
    controller::QueueReading,
    datapath::{self, Datapath, DatapathOptions, MappedRequestStats, Slot, Target},
    signal::{
        accept_queue::select_listeners, dial::Dialer, interpret::Interpreter,
        requests::RequestTotals, sample::Sample, sampler::Sampler,
    },
    sys::{
        self, Namespace, PortLock,
        diag::{Listener, SocketDiag},
    },
    units::format_duration,
};

/// Totals need two samples, and request accounting needs some traffic.
const OBSERVATION_TIME: Duration = Duration::from_millis(500);
/// Fewer requests than this say nothing about the traffic.
const MIN_REQUESTS: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Severity {
    Ok,
    /// Worth knowing, but `run` would protect the service.
    Note,
    Fail,
}

#[derive(Default)]
struct Findings(Vec<(Severity, &'static str, String)>);

impl Findings {
    fn add_finding(&mut self, severity: Severity, topic: &'static str, text: impl ToString) {
        self.0.push((severity, topic, text.to_string()));
    }

    fn require_success<T>(&mut self, topic: &'static str, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.add_finding(Severity::Fail, topic, format!("{error:#}"))).ok()
    }

    fn add_result(&mut self, topic: &'static str, result: Result<String>) -> Option<()> {
        self.require_success(topic, result).map(|text| self.add_finding(Severity::Ok, topic, text))
    }
}

/// One service under test.
struct Check<'a> {
    service: &'a Service,
    findings: Findings,
    namespace: Option<Arc<Namespace>>,
    has_listener: bool,
    requests: Option<MappedRequestStats>,
}

pub fn run_command(config: &Config) -> Result<()> {
    let build_check = |service| Check {
        service,
        findings: Findings::default(),
        namespace: None,
        has_listener: false,
        requests: None,
    };
    let mut checks: Vec<_> =
        config.services.iter().map(|service| build_check(&**service)).collect();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for check in &mut checks {
        if check.check_host().is_some() {
            groups.entry(&check.service.netns).or_default().push(check);
        }
    }
    // Request accounting stays attached until these are dropped.
    let mut datapaths = Vec::new();
    for mut group in groups.into_values() {
        match check_namespace(&mut group, config.agent.cgroup_root.as_deref()) {
            Ok(datapath) => datapaths.push(datapath),
            Err(error) => group.iter_mut().for_each(|check| {
                check.findings.add_finding(Severity::Fail, "namespace", format!("{error:#}"))
            }),
        }
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(join_all(checks.iter_mut().map(Check::observe_service)));

    for Check { service, findings, .. } in &checks {
        let format_row = |(severity, topic, text): &(Severity, &str, String)| {
            [["ok", "note", "FAIL"][*severity as usize], topic, text].map(String::from)
        };
        let rows: Vec<_> = findings.0.iter().map(format_row).collect();
        print_text(&format!("{}\n{}", service.get_name(), format_table("  ", &rows)))?;
    }
    if checks.is_empty() {
        print_text("The file is valid, and has no service.\n")?;
    }
    let findings = checks.iter().flat_map(|check| &check.findings.0);
    let failure_count = findings.filter(|(severity, ..)| *severity == Severity::Fail).count();
    ensure!(
        failure_count == 0,
        "{failure_count} check(s) failed, so `run` would not protect as configured"
    );
    Ok(())
}

/// Checks the listeners and hooks of services that share a namespace, and attaches the accounting.
fn check_namespace(checks: &mut [&mut Check], cgroup_root: Option<&Path>) -> Result<Datapath> {
    let namespace = Arc::new(Namespace::open(checks[0].service.netns.as_deref())?);
    let listeners = SocketDiag::open(&namespace)?.list_listeners(None)?;
    let options = DatapathOptions {
        slot_count: checks.len() as u32,
        log_shed: false,
        cgroup_root,
        responder: None,
    };
    let (mut datapath, maps) = Datapath::load(namespace.clone(), options)?;
    let targets: Vec<_> = checks
        .iter()
        .map(|check| Target {
            service: check.service,
            listeners: select_listeners(&check.service.get_id(), &listeners),
        })
        .collect();
    let faults = datapath.reconcile_hooks(&targets, true);
    datapath.write_routes(
        targets.iter().zip(0..).map(|(target, index)| (target.service, Slot(index))),
    )?;
    for (index, (check, target)) in checks.iter_mut().zip(&targets).enumerate() {
        check.check_listeners(&target.listeners);
        match PortLock::acquire(&namespace, target.service.port) {
            Ok(_) => {
                let accepted = format!(
                    "the kernel accepts the {} program",
                    get_hook_name(target.service.get_hook())
                );
                check.findings.add_result("hook", datapath.check_hooks(target).map(|()| accepted));
            }
            Err(error) => check.findings.add_finding(Severity::Note, "agent", format!("{error:#}")),
        }
        for fault in &faults[index] {
            let (severity, topic) = match fault.kind {
                ConditionKind::PublishedByDnat => (Severity::Fail, "dnat"),
                _ => (Severity::Note, "requests"),
            };
            check.findings.add_finding(severity, topic, &fault.message);
        }
        check.namespace = Some(namespace.clone());
        if faults[index].is_empty() && check.has_listener {
            check.requests = Some(maps.map_request_stats(Slot(index as u32))?);
        }
    }
    Ok(datapath)
}

impl Check<'_> {
    fn check_host(&mut self) -> Option<()> {
        let kernel = datapath::check_kernel(self.service).map(|version| format!("Linux {version}"));
        let privileges =
            datapath::check_capabilities(self.service).map(|()| "sufficient".to_owned());
        let kernel = self.findings.add_result("kernel", kernel);
        self.findings.add_result("privileges", privileges).and(kernel)
    }

    fn check_listeners(&mut self, listeners: &[Listener]) {
        for Listener { local, depth, backlog, .. } in listeners {
            self.findings.add_finding(
                Severity::Ok,
                "listener",
                format!("{local}, with {depth} waiting in a backlog of {backlog}"),
            );
        }
        self.has_listener = !listeners.is_empty();
        if !self.has_listener {
            let text =
                format!("nothing listens on port {}; `run` would wait for it", self.service.port);
            self.findings.add_finding(Severity::Note, "listener", text);
        }
        if self.service.action == Action::Respond {
            let text = "respond speaks plain HTTP/1.1; for TLS, HTTP/2 or another protocol, use auto, refuse or drop";
            self.findings.add_finding(Severity::Note, "action", text);
        }
    }

    async fn observe_service(&mut self) {
        let Some(namespace) = self.namespace.clone() else { return };
        match self.service.get_source_settings() {
            Some(source) => self.check_source(source, namespace).await.unwrap_or_default(),
            None => sleep(OBSERVATION_TIME).await,
        }
        let Some(stats) = &self.requests else { return };
        let (totals, now) = (RequestTotals::load(stats), sys::read_clock().as_nanos() as u64);
        let (completed, in_flight) =
            (totals.count_completed(), stats.count_in_flight_by_age(now).sum::<u64>());
        let latency = totals
            .latencies
            .compute_quantile(0.5)
            .map(|p50| format!(" with a p50 of {}", format_duration(p50)));
        let text = format!(
            "measured: {completed} completed{}, {in_flight} in flight",
            latency.unwrap_or_default()
        );
        self.findings.add_finding(Severity::Ok, "requests", text);
        if totals.multiplexed > totals.started.max(MIN_REQUESTS) {
            let text = "most traffic is HTTP/2 or WebSocket, whose streams can be neither counted nor shed";
            self.findings.add_finding(Severity::Note, "traffic", text);
        } else if totals.reused >= MIN_REQUESTS
            && 2 * totals.reused > totals.started
            && !self.service.delay_requests
        {
            let text = format!(
                "{} of {} requests came on long-lived connections; shedding bounds their pool, and --delay-requests also bounds their latency",
                totals.reused, totals.started
            );
            self.findings.add_finding(Severity::Note, "traffic", text);
        }
    }

    async fn check_source(
        &mut self,
        source: SourceSettings,
        namespace: Arc<Namespace>,
    ) -> Option<()> {
        let findings = &mut self.findings;
        if source.url.get_tcp_port() == Some(self.service.port) {
            let text = "it shares the protected port. The agent's own requests are never shed, but they wait in the service's queue; a separate port is better";
            findings.add_finding(Severity::Note, "source", text);
        }
        let mut sampler = findings
            .require_success("source", Sampler::new(source, Dialer::new(namespace, None)))?;
        let (mut interpreter, mut sample) = (Interpreter::default(), Sample::default());
        for delay in [Duration::ZERO, OBSERVATION_TIME] {
            sleep(delay).await;
            sample = match sampler.fetch_sample().await {
                Ok(sample) => sample,
                Err(error) => {
                    // A service that has not started cannot be expected to respond.
                    let is_fatal = self.has_listener || error.is_misconfigured();
                    findings.add_finding(
                        if is_fatal { Severity::Fail } else { Severity::Note },
                        "source",
                        error,
                    );
                    return None;
                }
            };
            interpreter.add_sample(sys::read_clock(), sample);
        }
        findings.add_finding(Severity::Ok, "source", sampler.describe_selection()?);
        for QueueReading { signal, depth, wait, .. } in interpreter.list_readings() {
            let wait = wait
                .filter(|_| signal == Signal::Wait)
                .map(|wait| ("wait", format!("a wait of {}", format_duration(wait))));
            if let Some((topic, text)) =
                wait.or(depth.map(|depth| ("depth", format!("{depth:.0} waiting"))))
            {
                findings.add_finding(Severity::Ok, topic, text);
            }
        }
        if sample.waited.is_some()
            && interpreter.list_readings().all(|reading| reading.signal != Signal::Wait)
        {
            findings.add_finding(
                Severity::Ok,
                "wait",
                format!("no wait ended in {}", format_duration(OBSERVATION_TIME)),
            );
        }
        if let Some(pool) = sample.pool {
            findings.add_finding(
                Severity::Ok,
                "pool",
                format!("{} of {} in use", pool.in_use, pool.size),
            );
        }
        sample.completed.map(|count| findings.add_finding(Severity::Ok, "completed", count))
    }
}
