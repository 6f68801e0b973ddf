//! A minimal HTTP/1 client, without chunked encoding. Unlike a client library, it exposes the
//! socket, sends one SYN for each call and never retries.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::{Namespace, secs};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
    headers: Vec<(String, String)>,
}

impl Response {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.iter();
        let (_, value) = headers.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value)
    }

    /// Parses `bytes`, and returns `None` if the response is incomplete. If `is_eof`, an incomplete
    /// response is an error.
    pub(crate) fn parse(bytes: &[u8], is_eof: bool) -> io::Result<Option<Self>> {
        let handle_incomplete = || match is_eof {
            true => Err(ErrorKind::UnexpectedEof.into()),
            false => Ok(None),
        };
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(bytes).map_err(io::Error::other)? else {
            return handle_incomplete();
        };
        let decode_text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let headers = head.headers.iter();
        let mut response = Self {
            status: head.code.unwrap_or_default(),
            headers: headers.map(|h| (h.name.into(), decode_text(h.value))).collect(),
            body: String::new(),
        };
        let is_complete = match response.get_header("content-length") {
            Some(length) => bytes.len() - start >= length.parse().map_err(io::Error::other)?,
            None => is_eof,
        };
        if !is_complete {
            return handle_incomplete();
        }
        response.body = decode_text(&bytes[start..]);
        Ok(Some(response))
    }
}

/// Returns a GET request. Without `keep_alive` it is HTTP/1.0, which rules out a chunked response.
pub(crate) fn format_request(path: &str, keep_alive: bool) -> String {
    let minor = u8::from(keep_alive);
    format!("GET {path} HTTP/1.{minor}\r\nHost: localhost\r\n\r\n")
}

/// One blocking connection.
pub struct Connection(pub TcpStream);

impl Connection {
    fn open(address: SocketAddr) -> io::Result<Self> {
        // The timeout is below the first SYN retransmission, so each call sends one SYN.
        let stream = TcpStream::connect_timeout(&address, secs(0.9))?;
        stream.set_read_timeout(Some(secs(5)))?;
        Ok(Self(stream))
    }

    /// Makes a request and keeps the connection open.
    pub fn http_get(&mut self, path: &str) -> io::Result<Response> {
        self.send_request(&format_request(path, true))
    }

    fn send_request(&mut self, request: &str) -> io::Result<Response> {
        self.0.write_all(request.as_bytes())?;
        let (mut bytes, mut chunk) = (Vec::new(), [0; 1 << 16]);
        loop {
            let count = self.0.read(&mut chunk)?;
            bytes.extend(&chunk[..count]);
            if let Some(response) = Response::parse(&bytes, count == 0)? {
                return Ok(response);
            }
        }
    }
}

impl Namespace {
    /// Connects from this namespace. A reset gives `ConnectionRefused`, and a dropped SYN
    /// `TimedOut`.
    pub fn connect(&self, address: SocketAddr) -> io::Result<Connection> {
        self.run_closure(|| Connection::open(address))
    }

    /// Opens `count` keep-alive connections and makes one request for `/health` on each.
    pub fn open_idle_connections(&self, address: SocketAddr, count: usize) -> Vec<Connection> {
        let open_connection = |_| {
            let mut connection = Connection::open(address)?;
            connection.http_get("/health").map(|_| connection)
        };
        let connections: io::Result<_> =
            self.run_closure(|| (0..count).map(open_connection).collect());
        connections
            .unwrap_or_else(|error| panic!("cannot open {count} connections to {address}: {error}"))
    }

    /// Sends one request from this namespace, on a new connection.
    pub fn http_get(&self, address: SocketAddr, path: &str) -> io::Result<Response> {
        self.connect(address)?.send_request(&format_request(path, false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn response_is_complete_at_content_length_or_eof() {
        let with_length = b"HTTP/1.1 503 Busy\r\nContent-Length: 2\r\n\r\nno";
        let truncated = &with_length[..with_length.len() - 1];
        assert_eq!(Response::parse(with_length, false).unwrap().unwrap().status, 503);
        assert!(Response::parse(truncated, false).unwrap().is_none());
        assert!(Response::parse(truncated, true).is_err());

        let without_length = b"HTTP/1.0 200 OK\r\n\r\nok";
        assert!(Response::parse(without_length, false).unwrap().is_none());
        assert_eq!(Response::parse(without_length, true).unwrap().unwrap().body, "ok");
    }
}
