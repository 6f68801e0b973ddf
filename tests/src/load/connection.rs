//! One client connection, plain or TLS, and the request/response exchanges on it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::{Exchange, Load, Outcome};
use crate::tls::SERVER_NAME;
use crate::{Response, http};

/// The number of writes in which a slow upload sends its body.
const UPLOAD_CHUNK_COUNT: u32 = 8;

pub struct Connection {
    stream: Stream,
    request_count: u32,
    /// Whether the last exchange completed and the server keeps the connection open.
    is_kept_alive: bool,
}

enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl From<io::Error> for Outcome {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidData | ErrorKind::Other => Self::ProtocolError,
            _ => Self::Reset,
        }
    }
}

impl Connection {
    /// Performs the TLS handshake on `stream` if `connector` is set.
    pub async fn new(stream: TcpStream, connector: Option<&TlsConnector>) -> Result<Self, Outcome> {
        let stream = match connector {
            Some(connector) => {
                stream.set_nodelay(true)?;
                let name = SERVER_NAME.try_into().expect("SERVER_NAME is a valid DNS name");
                Stream::Tls(Box::new(connector.connect(name, stream).await?))
            }
            None => Stream::Plain(stream),
        };
        Ok(Self { stream, request_count: 0, is_kept_alive: false })
    }

    pub fn is_reusable(&self, load: &Load) -> bool {
        self.is_kept_alive && self.request_count < load.requests_per_connection
    }

    /// Returns false if the server closed or wrote to this idle connection.
    pub fn is_open(&self) -> bool {
        let socket = match &self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream.get_ref().0,
        };
        socket.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Sends one request of `load`, and returns `Ok` if its response is a success.
    pub async fn send_request(
        &mut self,
        load: &Load,
        random: &mut fastrand::Rng,
    ) -> Result<(), Outcome> {
        self.request_count += 1;
        self.is_kept_alive = false;
        let keep_alive = load.requests_per_connection > 1;
        let mut expected_body = None;
        match &load.exchange {
            Exchange::ConnectOnly => return Ok(()),
            Exchange::Command(command) => return self.send_command(command).await,
            Exchange::Get => {
                self.stream
                    .write_all(http::format_request(&load.path, keep_alive).as_bytes())
                    .await?;
            }
            &Exchange::Post { body_size, upload_time } => {
                let mut body = vec![0; body_size];
                random.fill(&mut body);
                expected_body = Some(crc32fast::hash(&body).to_string());
                let head = format!(
                    "POST {} HTTP/1.{}\r\nHost: localhost\r\nContent-Length: {body_size}\r\n\r\n",
                    load.path,
                    u8::from(keep_alive)
                );
                self.upload_message(&[head.as_bytes(), &body].concat(), upload_time).await?;
            }
        }
        if load.half_close {
            self.stream.shutdown_write().await?;
        }
        let response = self.read_response().await?;
        self.is_kept_alive = response.get_header("connection") != Some("close");
        match response.status {
            200..300 if expected_body.is_some_and(|body| body != response.body) => {
                Err(Outcome::ProtocolError)
            }
            200..300 => Ok(()),
            503 => Err(Outcome::Unavailable),
            _ => Err(Outcome::HttpError),
        }
    }

    async fn upload_message(&mut self, message: &[u8], upload_time: Duration) -> io::Result<()> {
        if upload_time.is_zero() {
            return self.stream.write_all(message).await;
        }
        let chunk_size = message.len().div_ceil(UPLOAD_CHUNK_COUNT as usize);
        for (index, chunk) in message.chunks(chunk_size).enumerate() {
            if index > 0 {
                tokio::time::sleep(upload_time / (UPLOAD_CHUNK_COUNT - 1)).await;
            }
            self.stream.write_all(chunk).await?;
        }
        Ok(())
    }

    async fn read_response(&mut self) -> io::Result<Response> {
        let mut bytes = Vec::with_capacity(512);
        loop {
            let is_eof = self.stream.read_into(&mut bytes).await? == 0;
            if let Some(response) = Response::parse(&bytes, is_eof)? {
                return Ok(response);
            }
        }
    }

    async fn send_command(&mut self, command: &str) -> Result<(), Outcome> {
        self.stream.write_all(format!("{command}\r\n").as_bytes()).await?;
        let mut bytes = Vec::with_capacity(512);
        while !bytes.contains(&b'\n') {
            if self.stream.read_into(&mut bytes).await? == 0 {
                return Err(Outcome::Reset);
            }
        }
        // The RESP type bytes of a simple string, an integer and an array.
        self.is_kept_alive = b"+:*".contains(&bytes[0]);
        self.is_kept_alive.ok_or(Outcome::ProtocolError)
    }
}

impl Stream {
    async fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Plain(stream) => stream.write_all(bytes).await,
            Self::Tls(stream) => {
                stream.write_all(bytes).await?;
                stream.flush().await
            }
        }
    }

    async fn read_into(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        match self {
            Self::Plain(stream) => stream.read_buf(buffer).await,
            // Many servers close without `close_notify`. The HTTP parser detects truncation.
            Self::Tls(stream) => match stream.read_buf(buffer).await {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(0),
                result => result,
            },
        }
    }

    async fn shutdown_write(&mut self) -> io::Result<()> {
        match self {
            Self::Plain(stream) => stream.shutdown().await,
            Self::Tls(stream) => stream.shutdown().await,
        }
    }
}

impl Drop for Stream {
    /// Sends `close_notify`, as TLS libraries do when a client times out or has finished.
    fn drop(&mut self) {
        if let Self::Tls(stream) = self {
            let (socket, session) = stream.get_mut();
            session.send_close_notify();
            // The write fails if the server has already reset the connection.
            let _ = session.write_tls(&mut &*SockRef::from(&*socket));
        }
    }
}
