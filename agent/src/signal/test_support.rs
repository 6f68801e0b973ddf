//! A scripted server on loopback, and helpers for testing sources against it.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use flate2::{Compression, write::GzEncoder};
use tokio::net::TcpSocket;

use super::{
    sample::Sample,
    sampler::Sampler,
    source::{Dial, SourceError},
};
use crate::config::{SourceSettings, SourceUrl};

pub const TEXT: &str = "text/plain; version=0.0.4";
pub const JSON: &str = "application/json";
/// A body in which detection finds a depth of 7.
pub const DEPTH_7: &str = "hikaricp_connections_pending{pool=\"main\"} 7\n";

pub struct LoopbackDial;

impl Dial for LoopbackDial {
    fn create_socket(&self, peer: SocketAddr) -> io::Result<TcpSocket> {
        assert!(peer.ip().is_loopback());
        if peer.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
    }
}

/// Each of `selectors` is a pair such as `("depth", "jobs_waiting")`.
pub fn create_settings(url: &str, selectors: &[(&str, &str)]) -> SourceSettings {
    let find_selector =
        |flag| selectors.iter().find(|it| it.0 == flag).map(|it| it.1.parse().unwrap());
    SourceSettings {
        url: url
            .parse()
            .map_or_else(|_| SourceUrl::PgBouncer(url.parse().unwrap()), SourceUrl::Scrape),
        credentials_file: None,
        ca_file: None,
        depth_metric: find_selector("depth"),
        wait_metric: find_selector("wait"),
        completed_metric: find_selector("completed"),
    }
}

pub fn create_sampler(settings: SourceSettings) -> Sampler {
    Sampler::new(settings, Arc::new(LoopbackDial)).unwrap()
}

/// Returns the error's message.
#[track_caller]
pub fn assert_error(
    result: Result<Sample, SourceError>,
    is_misconfigured: bool,
    expected: &str,
) -> String {
    let error = result.unwrap_err();
    assert!(error.message.contains(expected), "{error}");
    assert_eq!(error.is_misconfigured(), is_misconfigured, "{error}");
    error.message
}

pub struct MockServer {
    pub port: u16,
    connections: Arc<AtomicUsize>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockServer {
    /// Passes each connection to `handler`, sequentially.
    pub fn with_handler(mut handler: impl FnMut(TcpStream) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let connections = Arc::new(AtomicUsize::new(0));
        let count = connections.clone();
        thread::spawn(move || {
            for stream in listener.incoming().take(16) {
                count.fetch_add(1, SeqCst);
                handler(stream.unwrap());
            }
        });
        Self { port, connections, requests: Arc::default() }
    }

    /// Sends `responses` in order, and closes the connection after one that is HTTP/1.0 or empty.
    pub fn with_responses(responses: Vec<Vec<u8>>) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let request_log = requests.clone();
        let mut responses = responses.into_iter();
        let server = Self::with_handler(move |mut stream| {
            while let Some(request) = read_request(&mut stream) {
                request_log.lock().unwrap().push(request);
                let response = responses.next().unwrap_or_default();
                if stream.write_all(&response).is_err() || !response.starts_with(b"HTTP/1.1") {
                    break;
                }
            }
        });
        Self { requests, ..server }
    }

    pub fn get_url(&self) -> String {
        format!("http://127.0.0.1:{}/metrics", self.port)
    }

    pub fn count_connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    pub fn get_requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

/// Returns the head of the next request, or `None` if the client has closed the connection.
pub fn read_request(stream: impl Read) -> Option<String> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    (!head.is_empty()).then(|| head.join("\n"))
}

pub fn build_response(status: &str, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let head = format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\n\r\n");
    [head.as_bytes(), body.as_ref()].concat()
}

pub fn build_ok_response(content_type: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    build_response("200 OK", &format!("Content-Type: {content_type}\r\n"), body)
}

pub fn compress_gzip(body: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(body.as_ref()).unwrap();
    encoder.finish().unwrap()
}
