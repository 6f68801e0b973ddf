//! The queue metrics of well-known software, in order of precedence.

use Role::*;

/// The field of a sample that a metric fills.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Role {
    Depth,
    /// A gauge of the current wait.
    Wait,
    /// A counter of the total time spent waiting.
    WaitTime,
    WaitsEnded,
    WaitsBegun,
    InUse,
    PoolSize,
    Completed,
    /// Fills no field: the agent reads this queue from the kernel, and must not count it twice.
    AcceptQueue,
}

impl Role {
    pub fn is_total(self) -> bool {
        matches!(self, WaitTime | WaitsEnded | WaitsBegun | Completed)
    }

    pub fn is_queue_length(self) -> bool {
        matches!(self, Depth | AcceptQueue)
    }
}

pub struct CatalogEntry {
    pub system: &'static str,
    /// Metric names or JSONPaths. If several have one role, the first that is present is read.
    pub metrics: &'static [(Role, &'static str)],
    /// Labels whose series are summed into one pool. Any other label distinguishes pools.
    pub shard_labels: &'static [&'static str],
    /// The label and value of a pool that is not the service's.
    pub excluded_pool: Option<(&'static str, &'static str)>,
}

impl CatalogEntry {
    const fn new(system: &'static str, metrics: &'static [(Role, &'static str)]) -> Self {
        Self { system, metrics, shard_labels: &[], excluded_pool: None }
    }

    const fn sum_over(self, shard_labels: &'static [&'static str]) -> Self {
        Self { shard_labels, ..self }
    }
}

/// Returns the entry that lists the metric `name`, and the metric's role.
pub fn find_metric(name: &str) -> Option<(&'static CatalogEntry, Role)> {
    CATALOG.iter().find_map(|entry| Some((entry, entry.metrics.iter().find(|it| it.1 == name)?.0)))
}

/// Statistics that the service resets each time its endpoint is read.
pub const RESET_ON_READ: [&str; 4] = [
    "$.backlog_max",
    "$.worker_status[*].last_status.backlog_max",
    "puma_backlog_max",
    "nodejs_eventloop_lag_p99_seconds",
];

#[rustfmt::skip]
pub static CATALOG: &[CatalogEntry] = &[
    // Connection pools come first, because requests queue there before the threads run out.
    CatalogEntry::new("HikariCP", &[
        (Depth, "hikaricp_connections_pending"),
        (WaitTime, "hikaricp_connections_acquire_seconds_sum"),
        (WaitsEnded, "hikaricp_connections_acquire_seconds_count"),
    ]),
    CatalogEntry::new("HikariCP (Prometheus tracker)", &[
        (Depth, "hikaricp_pending_threads"),
        (WaitTime, "hikaricp_connection_acquired_nanos_sum"),
        (WaitsEnded, "hikaricp_connection_acquired_nanos_count"),
    ]),
    CatalogEntry::new("R2DBC", &[(Depth, "r2dbc_pool_pending_connections")]),
    CatalogEntry::new("Go database/sql", &[
        (WaitTime, "go_sql_wait_duration_seconds_total"),
        (WaitsBegun, "go_sql_wait_count_total"),
        (InUse, "go_sql_in_use_connections"),
        (PoolSize, "go_sql_max_open_connections"),
    ]),
    // Each pgx collector has its own names. Cancelled acquires add no duration, so counting them
    // would lower the mean wait.
    CatalogEntry::new("pgx", &[
        (WaitTime, "pgxpool_acquire_duration_ns"),
        (WaitTime, "pgxpool_acquire_duration_seconds_total"),
        (WaitTime, "pgxpool_acquire_duration_nanoseconds_total"),
        (WaitsEnded, "pgxpool_acquire_count"),
        (WaitsEnded, "pgxpool_acquire_count_total"),
        (WaitsEnded, "pgxpool_acquires_total"),
        (WaitsEnded, "pgxpool_acquire_total"),
        (InUse, "pgxpool_acquired_conns"),
        (InUse, "pgxpool_acquired_connections"),
        (PoolSize, "pgxpool_max_conns"),
        (PoolSize, "pgxpool_max_connections"),
    ]),
    CatalogEntry::new("Active Record", &[(Depth, "ruby_active_record_connection_pool_waiting")])
        .sum_over(&["pid"]),
    CatalogEntry::new("OpenTelemetry", &[
        (Depth, "db_client_connection_pending_requests"),
        (WaitTime, "db_client_connection_wait_time_seconds_sum"),
        (WaitsEnded, "db_client_connection_wait_time_seconds_count"),
    ]),
    CatalogEntry::new("OpenTelemetry (older names)", &[
        (Depth, "db_client_connections_pending_requests"),
        (WaitTime, "db_client_connections_wait_time_milliseconds_sum"),
        (WaitsEnded, "db_client_connections_wait_time_milliseconds_count"),
    ]),
    CatalogEntry::new("Npgsql", &[(Depth, "db_client_connection_npgsql_pending_requests")]),
    CatalogEntry {
        shard_labels: &["user"],
        excluded_pool: Some(("database", "pgbouncer")),
        ..CatalogEntry::new("pgbouncer_exporter", &[
            (Depth, "pgbouncer_pools_client_waiting_connections"),
        ])
    },

    // Request queues.
    CatalogEntry::new("vLLM", &[(Depth, "vllm:num_requests_waiting")]).sum_over(&["engine"]),
    CatalogEntry::new("SGLang", &[(Depth, "sglang:num_queue_reqs")]).sum_over(&["dp_rank"]),
    CatalogEntry::new("TGI", &[(Depth, "tgi_queue_size")]),
    CatalogEntry::new("Triton", &[(Depth, "nv_inference_pending_request_count")])
        .sum_over(&["version"]),
    CatalogEntry::new("HAProxy", &[(Depth, "haproxy_backend_current_queue")]),
    CatalogEntry::new("Envoy", &[(Depth, "envoy_cluster_upstream_rq_pending_active")]),
    CatalogEntry::new("Puma", &[(Depth, "$.backlog"), (Depth, "puma_backlog")])
        .sum_over(&["index", "worker_index"]),
    CatalogEntry::new("Puma cluster", &[(Depth, "$.worker_status[*].last_status.backlog")]),

    // Thread pools, whose queues also hold tasks that are not requests.
    CatalogEntry::new("Jetty", &[(Depth, "jetty_threads_jobs")]),
    // .NET exports this length with the counter type, hence `_total`. It is read as a gauge.
    CatalogEntry::new(".NET thread pool", &[
        (Depth, "dotnet_thread_pool_queue_length_total"),
        (Depth, "dotnet_thread_pool_queue_length"),
    ]),

    // Accept queues.
    CatalogEntry::new("uWSGI", &[
        (AcceptQueue, "$.listen_queue"),
        (AcceptQueue, "$.sockets[*].queue"),
        (AcceptQueue, "uwsgi_listen_queue_length"),
    ]),
    CatalogEntry::new("PHP-FPM", &[
        (AcceptQueue, "$[\"listen queue\"]"),
        (AcceptQueue, "phpfpm_listen_queue"),
    ]),
];
