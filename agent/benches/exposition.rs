//! Measures the CPU time of a scrape: `cargo bench -p connshed --bench exposition`.
//!
//! Bodies are generated as they are sent, so they do not count towards the peak memory.

use std::{
    fs,
    io::{self, BufRead, BufReader, BufWriter, Write},
    net::{SocketAddr, TcpListener},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Error, Result, ensure};
use connshed::{
    config::{SourceSettings, SourceUrl},
    signal::{sampler::Sampler, source::Dial},
};
use rustix::time::{ClockId, clock_gettime};
use tokio::net::TcpSocket;

const SCRAPE_COUNT: usize = 21;
const BUDGET_PER_MB: Duration = Duration::from_millis(2);
const POOL_LINE: &str = "hikaricp_connections_pending{pool=\"main\"} 7\n";

struct Case {
    name: &'static str,
    /// Formats the nth line that no selector matches.
    format_line: fn(usize) -> String,
    depth: Option<&'static str>,
}

const CASES: [Case; 5] = [
    Case { name: "histograms, detected", format_line: format_histogram, depth: None },
    Case {
        name: "histograms, by name",
        format_line: format_histogram,
        depth: Some("hikaricp_connections_pending"),
    },
    Case { name: "many names, detected", format_line: format_gauge, depth: None },
    Case {
        name: "many names, by name",
        format_line: format_gauge,
        depth: Some("hikaricp_connections_pending"),
    },
    Case {
        name: "one name, by label",
        format_line: format_other_pool,
        depth: Some("{pool=\"main\"}"),
    },
];

fn format_histogram(n: usize) -> String {
    let (route, bucket) = (n / 16, n % 16);
    format!(
        "http_request_seconds_bucket{{method=\"GET\",uri=\"/api/{route}\",le=\"0.{bucket}\"}} {n}\n"
    )
}

fn format_gauge(n: usize) -> String {
    let name = format!("envoy_cluster_upstream_stat_{n}");
    format!("# HELP {name} A gauge.\n# TYPE {name} gauge\n{name} {n}\n")
}

/// The worst case: the labels of every line have to be read.
fn format_other_pool(n: usize) -> String {
    format!("hikaricp_connections_pending{{application=\"shop\",pool=\"tenant-{n}\"}} 0\n")
}

struct LoopbackDial;

impl Dial for LoopbackDial {
    fn create_socket(&self, _: SocketAddr) -> io::Result<TcpSocket> {
        TcpSocket::new_v4()
    }
}

fn serve_bodies(
    listener: TcpListener,
    format_line: fn(usize) -> String,
    size: usize,
) -> io::Result<()> {
    for stream in listener.incoming().take(SCRAPE_COUNT) {
        let stream = stream?;
        let request = BufReader::new(&stream).lines().map_while(Result::ok);
        request.take_while(|line| !line.is_empty()).for_each(drop);
        let mut out = BufWriter::with_capacity(64 << 10, &stream);
        out.write_all(b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n")?;
        let mut sent = 0;
        for line in (0..).map(format_line) {
            out.write_all(line.as_bytes())?;
            sent += line.len();
            if sent >= size {
                break;
            }
        }
        out.write_all(POOL_LINE.as_bytes())?;
        out.flush()?;
    }
    Ok(())
}

/// Returns the thread CPU time of the first scrape, which builds the plan, and the median of the rest.
async fn measure_case(case: &Case, size: usize) -> Result<(Duration, Duration)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let settings = SourceSettings {
        url: SourceUrl::Scrape(
            format!("http://{}/", listener.local_addr()?).parse().map_err(Error::msg)?,
        ),
        credentials_file: None,
        ca_file: None,
        depth_metric: case.depth.map(str::parse).transpose().map_err(Error::msg)?,
        wait_metric: None,
        completed_metric: None,
    };
    let format_line = case.format_line;
    thread::spawn(move || serve_bodies(listener, format_line, size));
    let mut sampler = Sampler::new(settings, Arc::new(LoopbackDial))?;
    let mut times = Vec::new();
    for _ in 0..SCRAPE_COUNT {
        let start = clock_gettime(ClockId::ThreadCPUTime);
        ensure!(sampler.fetch_sample().await?.depth == Some(7.0), "expected a depth of 7");
        times.push(Duration::try_from(clock_gettime(ClockId::ThreadCPUTime) - start)?);
    }
    let first = times.remove(0);
    times.sort();
    Ok((first, times[times.len() / 2]))
}

fn read_peak_memory() -> Result<String> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    Ok(peak.context("no VmHWM")?.trim().to_owned())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    println!("   body  case                      first    median    budget  peak resident");
    for megabytes in [1.5, 15.0] {
        for case in &CASES {
            let (first, median) = measure_case(case, (megabytes * 1e6) as usize).await?;
            let (budget, peak) = (BUDGET_PER_MB.mul_f64(megabytes), read_peak_memory()?);
            let name = case.name;
            println!(
                "{megabytes:>4} MB  {name:<21} {first:>9.2?} {median:>9.2?} {budget:>9.0?}  {peak}"
            );
        }
    }
    Ok(())
}
