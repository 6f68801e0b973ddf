//! Reads `SHOW POOLS` from PgBouncer's admin console.

mod limited_reader;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    error::Error,
    io,
    path::PathBuf,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicIsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{TryStreamExt, future::BoxFuture};
use tokio::task::JoinSet;
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage, SimpleQueryRow, error::SqlState};

use self::limited_reader::LimitedReader;
use super::{
    sample::Sample,
    source::{Connector, Dial, SampleSource, SourceError, read_credentials},
};
use crate::config::{
    PgBouncerUrl, SourceSettings, UserInfo,
    redact::{REDACTED, format_list, format_root_cause, sanitize_text},
};

const MAX_RESPONSE_BYTES: isize = 1 << 20;
const NOT_PGBOUNCER: &str = "it is not PgBouncer's admin console; check the port in --pgbouncer";

pub struct PgBouncerSource {
    url: PgBouncerUrl,
    credentials_file: Option<PathBuf>,
    connector: Connector,
    remaining_bytes: Arc<AtomicIsize>,
    idle_session: Option<Session>,
    has_sample: bool,
}

struct Session {
    client: Client,
    /// Owns the socket, and closes it when dropped.
    _connection_task: JoinSet<Result<(), tokio_postgres::Error>>,
}

/// One row of `SHOW POOLS`.
struct Pool {
    database: String,
    waiting_clients: u32,
    longest_wait: Option<Duration>,
}

impl SampleSource for PgBouncerSource {
    fn fetch_sample(&mut self) -> BoxFuture<'_, Result<Sample, SourceError>> {
        Box::pin(async {
            self.remaining_bytes.store(MAX_RESPONSE_BYTES, Relaxed);
            let pools = match self.query_pools().await {
                Err(_) if self.remaining_bytes.load(Relaxed) < 0 => {
                    Err(SourceError::new_transient(format!(
                        "its response exceeds {} MiB; check the port in --pgbouncer",
                        MAX_RESPONSE_BYTES >> 20
                    )))
                }
                result => result,
            }?;
            aggregate_pools(pools, self.url.database.as_deref()).inspect(|_| self.has_sample = true)
        })
    }

    fn describe_selection(&self) -> Option<String> {
        let scope = sanitize_text(self.url.database.as_deref().unwrap_or("all databases"));
        self.has_sample.then(|| format!("PgBouncer: cl_waiting and maxwait of {scope}"))
    }
}

impl PgBouncerSource {
    pub fn new(
        url: &PgBouncerUrl,
        settings: &SourceSettings,
        dial: Arc<dyn Dial>,
    ) -> anyhow::Result<Self> {
        let selectors = [&settings.depth_metric, &settings.wait_metric, &settings.completed_metric];
        anyhow::ensure!(
            selectors.into_iter().all(Option::is_none),
            "metric selectors apply only to --scrape; to restrict --pgbouncer, \
             end its URL with a database name"
        );
        Ok(Self {
            url: url.clone(),
            credentials_file: settings.credentials_file.clone(),
            connector: Connector::new(&url.address, dial),
            remaining_bytes: Arc::default(),
            idle_session: None,
            has_sample: false,
        })
    }

    async fn query_pools(&mut self) -> Result<Vec<Pool>, SourceError> {
        let session = match self.idle_session.take() {
            Some(session) if !session.client.is_closed() => session,
            _ => self.open_session().await?,
        };
        let convert_error = |error: tokio_postgres::Error| match error.code() {
            // PostgreSQL parses POOLS as the name of an unknown setting.
            Some(&SqlState::UNDEFINED_OBJECT) => SourceError::new_misconfigured(NOT_PGBOUNCER),
            _ => SourceError::from_protocol_error(&error),
        };
        // The console supports only the simple query protocol. Rows are streamed, because a decoded
        // message takes many times its wire size.
        let messages = session.client.simple_query_raw("SHOW POOLS").await;
        let mut messages = pin!(messages.map_err(convert_error)?);
        let mut pools = Vec::new();
        while let Some(message) = messages.try_next().await.map_err(convert_error)? {
            if let SimpleQueryMessage::Row(row) = message {
                pools.push(
                    parse_row(&row).ok_or_else(|| SourceError::new_misconfigured(NOT_PGBOUNCER))?,
                );
            }
        }
        self.idle_session = Some(session);
        Ok(pools)
    }

    async fn open_session(&self) -> Result<Session, SourceError> {
        let UserInfo { mut user, mut password } = self.url.user_info.clone();
        if let Some(path) = &self.credentials_file {
            let credentials = read_credentials(path)?;
            (user, password) = (credentials.user.or(user), Some(credentials.secret));
        }
        let mut config = Config::new();
        config.dbname(PgBouncerUrl::CONSOLE_NAME).application_name("connshed");
        config.user(user.as_deref().unwrap_or(PgBouncerUrl::CONSOLE_NAME));
        if let Some(password) = &password {
            config.password(password);
        }
        let (reader, writer) = tokio::io::split(self.connector.open_stream().await?);
        let reader = LimitedReader { reader, remaining_bytes: self.remaining_bytes.clone() };
        let (client, connection) =
            (config.connect_raw(tokio::io::join(reader, writer), NoTls).await)
                .map_err(|error| convert_login_error(&error, &password.unwrap_or_default()))?;
        Ok(Session { client, _connection_task: JoinSet::from_iter([connection]) })
    }
}

fn convert_login_error(error: &tokio_postgres::Error, password: &str) -> SourceError {
    let is_io_error = error.is_closed() || error.source().is_some_and(|it| it.is::<io::Error>());
    let reason = match error.as_db_error() {
        None if is_io_error => return SourceError::from_protocol_error(error),
        None => format_root_cause(error),
        // PostgreSQL has no database with the console's name.
        Some(error) if *error.code() == SqlState::INVALID_CATALOG_NAME => {
            return SourceError::new_misconfigured(NOT_PGBOUNCER);
        }
        Some(error) if password.is_empty() => sanitize_text(error.message()),
        // A server can echo the password.
        Some(error) => sanitize_text(&error.message().replace(password, REDACTED)),
    };
    // PgBouncer uses one SQLSTATE for every login failure, and only this one is temporary.
    if reason.contains("max_client_conn") {
        return SourceError::new_transient(format!("PgBouncer is full ({reason}); check its log"));
    }
    SourceError::new_misconfigured(format!(
        "PgBouncer refused the login ({reason}); put a user from its stats_users, \
         and the password, in --credentials-file"
    ))
}

/// Reads columns by name, because PgBouncer releases insert new ones.
fn parse_row(row: &SimpleQueryRow) -> Option<Pool> {
    let get_text = |column: &str| row.try_get(column).ok()?;
    let get_number = |column| get_text(column)?.parse::<u32>().ok();
    let waiting_clients = get_number("cl_waiting")?;
    // `maxwait_us` is the fractional part of `maxwait`.
    let wait = Duration::from_secs(get_number("maxwait")?.into())
        + Duration::from_micros(get_number("maxwait_us")?.into());
    // Clients that are queued at login count in `cl_waiting`, but PgBouncer reports no wait for them.
    let longest_wait = (waiting_clients == 0 || !wait.is_zero()).then_some(wait);
    Some(Pool { database: get_text("database")?.to_owned(), waiting_clients, longest_wait })
}

/// Sums the waiting clients of `database`, or of all databases, and takes their longest wait.
fn aggregate_pools(pools: Vec<Pool>, database: Option<&str>) -> Result<Sample, SourceError> {
    let (selected, others): (Vec<_>, Vec<_>) = (pools.into_iter())
        .filter(|pool| pool.database != PgBouncerUrl::CONSOLE_NAME)
        .partition(|pool| database.is_none_or(|name| name == pool.database));
    // A pool is created for its first client, so an idle PgBouncer may have none.
    if selected.is_empty() && !others.is_empty() {
        let names: BTreeSet<_> = others.iter().map(|pool| sanitize_text(&pool.database)).collect();
        return Err(SourceError::new_misconfigured(format!(
            "it has no pool for {}, only for {}; \
             correct the name, or wait for that database's first client",
            sanitize_text(database.unwrap_or_default()),
            format_list(names)
        )));
    }
    Ok(Sample {
        depth: Some(selected.iter().fold(0.0, |sum, pool| sum + f64::from(pool.waiting_clients))),
        wait: selected
            .iter()
            .try_fold(Duration::ZERO, |max, pool| Some(max.max(pool.longest_wait?))),
        ..Sample::default()
    })
}
