//! A minimal HTTP/1 server protocol, without request bodies or pipelining.

use std::io;

use crate::App;

/// The maximum request size in bytes.
pub const MAX_REQUEST_SIZE: usize = 1024;

pub struct Request {
    pub route: Route,
    pub keep_alive: bool,
}

#[derive(PartialEq)]
pub enum Route {
    Cached,
    Health,
    Metrics,
    Work,
}

impl Request {
    /// Parses `bytes`, and returns `None` if the request is incomplete.
    pub fn parse(bytes: &[u8]) -> io::Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Request::new(&mut headers);
        if head.parse(bytes).map_err(io::Error::other)?.is_partial() {
            return Ok(None);
        }
        let mut headers = head.headers.iter();
        let connection = headers.find(|header| header.name.eq_ignore_ascii_case("connection"));
        Ok(Some(Self {
            route: match head.path {
                Some("/cached") => Route::Cached,
                Some("/health") => Route::Health,
                Some("/metrics") => Route::Metrics,
                _ => Route::Work,
            },
            keep_alive: connection.map_or(head.version == Some(1), |header| {
                header.value.eq_ignore_ascii_case(b"keep-alive")
            }),
        }))
    }

    pub fn needs_worker(&self) -> bool {
        self.route == Route::Work
    }

    pub fn format_response(&self, app: &App) -> String {
        let body = match self.route {
            Route::Metrics => app.metrics.render_page(),
            Route::Cached | Route::Health | Route::Work => "ok\n".into(),
        };
        let connection = if self.keep_alive { "keep-alive" } else { "close" };
        format!(
            "HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\
             Content-Length: {}\r\nConnection: {connection}\r\n\r\n{body}",
            body.len()
        )
    }
}
