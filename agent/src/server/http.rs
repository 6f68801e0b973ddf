//! `/metrics`, `/healthz` and `/ready`.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{ALLOW, CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text;
use tokio::{net::TcpStream, sync::Mutex, time::timeout};

use super::metrics;
use crate::{
    api::{self, RequestSender, Snapshot},
    sys::{
        self,
        accept_loop::{self, ListenerLimits},
        worker::{Task, Worker},
    },
    units::Timestamp,
};

const LIMITS: ListenerLimits =
    ListenerLimits { max_connections: 128, lifetime: Duration::from_secs(10), cpu_divisor: 4 };
const MAX_REQUEST_BYTES: usize = 8 << 10;
/// A control loop that takes longer than a lease to answer is protecting nothing.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(1);
/// There is no authentication, so a page is cached for this multiple of the time that it took.
const CACHE_TIME_FACTOR: u32 = 20;
const MAX_CACHE_TIME: Duration = Duration::from_millis(250);

#[derive(Clone)]
struct Page {
    snapshot: Arc<Snapshot>,
    metrics: Bytes,
    expires: Timestamp,
}

struct PageCache {
    daemon: RequestSender,
    last: Mutex<Option<Page>>,
}

pub fn start_server(address: SocketAddr, daemon: RequestSender, worker: &Worker) -> Result<Task> {
    let _context = worker.enter();
    let pages = Arc::new(PageCache { daemon, last: Mutex::default() });
    let handle_connection = move |stream: TcpStream| {
        let pages = pages.clone();
        let service = service_fn(move |request| pages.clone().handle_request(request));
        http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service)
    };
    Ok(worker.spawn(accept_loop::serve_connections(
        accept_loop::bind_listener(address, "metrics-listen")?,
        LIMITS,
        handle_connection,
    )))
}

impl PageCache {
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let path = request.uri().path();
        let service = path.strip_prefix("/ready/");
        if service.is_none() && !["/metrics", "/healthz", "/ready"].contains(&path) {
            return Ok(build_response(
                StatusCode::NOT_FOUND,
                "try /metrics, /healthz, /ready or /ready/SERVICE\n",
            ));
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut response = build_response(StatusCode::METHOD_NOT_ALLOWED, "use GET\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return Ok(response);
        }
        let page = timeout(LIVENESS_TIMEOUT, self.get_page()).await.ok().flatten();
        let mut services = page
            .iter()
            .flat_map(|page| &page.snapshot.services)
            .filter(|report| service.is_none_or(|name| name == report.name))
            .peekable();
        Ok(match (path, &page) {
            ("/metrics" | "/healthz", None) => build_response(
                StatusCode::SERVICE_UNAVAILABLE,
                "the control loop does not answer\n",
            ),
            ("/metrics", Some(page)) => build_response(StatusCode::OK, page.metrics.clone()),
            ("/healthz", _) => build_response(StatusCode::OK, "ok\n"),
            (_, Some(_)) if service.is_some() && services.peek().is_none() => {
                build_response(StatusCode::NOT_FOUND, "no such service\n")
            }
            // A stuck agent sheds nothing, and must not remove its service from the load balancer.
            _ if services.all(|report| report.ready) => build_response(StatusCode::OK, "ready\n"),
            _ => build_response(StatusCode::SERVICE_UNAVAILABLE, "shedding\n"),
        })
    }

    async fn get_page(&self) -> Option<Page> {
        let mut last = self.last.lock().await;
        let started = sys::read_clock();
        if last.as_ref().is_none_or(|page| started >= page.expires) {
            let Ok(api::Response::Snapshot(snapshot)) =
                self.daemon.send_request(api::Request::Snapshot).await
            else {
                return None;
            };
            let snapshot = Arc::new(snapshot);
            let metrics = metrics::render_metrics(snapshot.clone()).ok()?.into();
            let expires =
                started + ((sys::read_clock() - started) * CACHE_TIME_FACTOR).min(MAX_CACHE_TIME);
            *last = Some(Page { snapshot, metrics, expires });
        }
        last.clone()
    }
}

fn build_response(status: StatusCode, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(prometheus_text::CONTENT_TYPE));
    response
}
