//! The pool's metrics, under HikariCP's names.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use connshed_lab::{ExportedMetrics, SampleConfig, secs};

pub struct Metrics {
    exports: ExportedMetrics,
    padding: String,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    queued: u64,
    acquired: u64,
    total_wait: Duration,
    completed: u64,
    gauge_offset: u64,
    cached: Option<(Instant, u64)>,
}

impl Metrics {
    pub fn new(sample: &SampleConfig) -> Self {
        let mut padding = String::new();
        while padding.len() < sample.padding {
            let index = padding.len();
            padding +=
                &format!("http_requests_total{{method=\"GET\",uri=\"/item/{index}\"}} {index}\n");
        }
        Self { exports: sample.exports, padding, counts: Mutex::default() }
    }

    pub fn record_enqueue(&self) {
        self.counts.lock().unwrap().queued += 1;
    }

    pub fn record_acquisition(&self, wait: Duration) {
        let mut counts = self.counts.lock().unwrap();
        counts.acquired += 1;
        counts.total_wait += wait;
    }

    pub fn record_completion(&self) {
        self.counts.lock().unwrap().completed += 1;
    }

    pub fn set_gauge_offset(&self, offset: u64) {
        self.counts.lock().unwrap().gauge_offset = offset;
    }

    pub fn render_page(&self) -> String {
        let mut counts = self.counts.lock().unwrap();
        let pool_metrics = match self.exports {
            ExportedMetrics::GaugeAndWait => {
                format_gauge(counts.count_pending()) + &counts.format_wait_summary()
            }
            ExportedMetrics::Gauge => format_gauge(counts.count_pending()),
            ExportedMetrics::CachedGauge => format_gauge(counts.get_cached_pending_count()),
            ExportedMetrics::Wait => counts.format_wait_summary(),
            ExportedMetrics::None => String::new(),
        };
        let completed = counts.completed;
        drop(counts);
        format!(
            "{}{pool_metrics}# TYPE sample_requests_completed_total counter\n\
             sample_requests_completed_total {completed}\n",
            self.padding
        )
    }
}

impl Counts {
    fn count_pending(&self) -> u64 {
        self.queued.saturating_sub(self.acquired) + self.gauge_offset
    }

    /// Refreshes the value on the first read after one second, as HikariCP's `PoolStats` does.
    fn get_cached_pending_count(&mut self) -> u64 {
        let valid_entry = self.cached.filter(|(read, _)| read.elapsed() < secs(1));
        let entry = valid_entry.unwrap_or((Instant::now(), self.count_pending()));
        self.cached.insert(entry).1
    }

    fn format_wait_summary(&self) -> String {
        format!(
            "# TYPE hikaricp_connections_acquire_seconds summary\n\
             hikaricp_connections_acquire_seconds_count{{pool=\"main\"}} {}\n\
             hikaricp_connections_acquire_seconds_sum{{pool=\"main\"}} {}\n",
            self.acquired,
            self.total_wait.as_secs_f64()
        )
    }
}

fn format_gauge(pending: u64) -> String {
    format!(
        "# TYPE hikaricp_connections_pending gauge\n\
         hikaricp_connections_pending{{pool=\"main\"}} {pending}\n"
    )
}
