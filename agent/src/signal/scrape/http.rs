//! Fetches one HTTP resource with hyper's client, and streams its decompressed body.

use std::{
    error::Error,
    io, iter,
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use async_compression::tokio::bufread::GzipDecoder;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::{
    Request, Response, StatusCode, Uri,
    body::Incoming,
    header::{self, HeaderName},
};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo},
};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, BufReader};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::ring,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};
use tokio_util::io::StreamReader;
use tower::util::BoxCloneSyncService;

use super::response::Format;
use crate::{
    config::{
        Endpoint, SourceSettings, StreamAddress, UserInfo,
        redact::{format_root_cause, sanitize_text},
    },
    signal::source::{Connector, Credentials, Dial, SourceError, Stream, read_credentials},
};

/// Limits the status line and headers, and the size of one read.
const MAX_BUFFER_BYTES: usize = 64 << 10;
/// Limits the body, both before and after decompression.
pub const MAX_BODY_BYTES: usize = 64 << 20;

pub type BodyReader = Pin<Box<dyn AsyncBufRead + Send>>;
type ConnectService = BoxCloneSyncService<Uri, TokioIo<Box<dyn Stream>>, SourceError>;

impl Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

pub struct HttpClient {
    client: Client<ConnectService, Empty<Bytes>>,
    endpoint: Endpoint,
    credentials_file: Option<PathBuf>,
    last_request_succeeded: bool,
}

impl HttpClient {
    pub fn new(
        endpoint: &Endpoint,
        settings: &SourceSettings,
        dial: Arc<dyn Dial>,
    ) -> anyhow::Result<Self> {
        ensure!(
            settings.credentials_file.is_none() || endpoint.user_info.user.is_none(),
            "both --scrape and --credentials-file give credentials; remove them from the URL"
        );
        let tls = match &endpoint.address {
            StreamAddress::Tcp { host, .. } if endpoint.is_https() => Some((
                create_tls_connector(settings.ca_file.as_deref())?,
                ServerName::try_from(host.clone())
                    .context("the host in --scrape is not a valid TLS server name; correct it")?,
            )),
            _ => None,
        };
        let connector = Arc::new(Connector::new(&endpoint.address, dial));
        let connect = tower::service_fn(move |_| open_connection(connector.clone(), tls.clone()));
        Ok(Self {
            client: Client::builder(TokioExecutor::new())
                .http1_max_buf_size(MAX_BUFFER_BYTES)
                .pool_max_idle_per_host(1)
                .build(ConnectService::new(connect)),
            endpoint: endpoint.clone(),
            credentials_file: settings.credentials_file.clone(),
            last_request_succeeded: false,
        })
    }

    /// `expected` is the format that the selectors require, if there are any.
    pub async fn send_request(
        &mut self,
        expected: Option<Format>,
    ) -> Result<(Format, BodyReader), SourceError> {
        let request = self.build_request(expected)?;
        // The server may close an idle connection while the request is in transit.
        let may_retry = std::mem::take(&mut self.last_request_succeeded);
        let response = match self.client.request(request.clone()).await {
            Err(error) if may_retry && !error.is_connect() => self.client.request(request).await,
            result => result,
        };
        let response = response.map_err(|error| convert_error(&error))?;
        self.last_request_succeeded = true;
        decode_response(response, expected)
    }

    fn build_request(
        &self,
        expected: Option<Format>,
    ) -> Result<Request<Empty<Bytes>>, SourceError> {
        let accept = match expected {
            Some(Format::Json) => "application/json, */*;q=0.1",
            _ => "text/plain;version=0.0.4, application/openmetrics-text;q=0.5, */*;q=0.1",
        };
        let mut request = Request::get(&self.endpoint.uri)
            .header(header::USER_AGENT, concat!("connshed/", env!("CARGO_PKG_VERSION")))
            .header(header::ACCEPT, accept)
            // Compression costs CPU time that an overloaded service lacks.
            .header(header::ACCEPT_ENCODING, "identity, gzip;q=0.5");
        let UserInfo { user, password } = self.endpoint.user_info.clone();
        let credentials = match &self.credentials_file {
            Some(path) => Some(read_credentials(path)?),
            None => {
                user.is_some().then(|| Credentials { user, secret: password.unwrap_or_default() })
            }
        };
        if let Some(Credentials { user, secret }) = credentials {
            let authorization = match user {
                Some(user) => format!("Basic {}", BASE64_STANDARD.encode(user + ":" + &secret)),
                None => format!("Bearer {secret}"),
            };
            request = request.header(header::AUTHORIZATION, authorization);
        }
        request.body(Empty::new()).map_err(|error| convert_error(&error))
    }
}

async fn open_connection(
    connector: Arc<Connector>,
    tls: Option<(TlsConnector, ServerName<'static>)>,
) -> Result<TokioIo<Box<dyn Stream>>, SourceError> {
    let stream = connector.open_stream().await?;
    let Some((tls, server_name)) = tls else { return Ok(TokioIo::new(stream)) };
    match tls.connect(server_name, stream).await {
        Ok(stream) => Ok(TokioIo::new(Box::new(stream))),
        // tokio-rustls reports TLS errors, unlike socket errors, as `InvalidData`.
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            Err(SourceError::new_misconfigured(format!(
                "TLS failed ({}); check the scheme and host name, or give the issuer in --ca-file",
                format_root_cause(&error)
            )))
        }
        Err(error) => Err(SourceError::from_protocol_error(&error)),
    }
}

fn create_tls_connector(ca_file: Option<&Path>) -> anyhow::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let certificates = CertificateDer::pem_file_iter(path).map_err(|error| {
            anyhow!("cannot read {}: {error}; give a PEM file in --ca-file", path.display())
        })?;
        // A PEM error is not reported, because it can quote a private key from the same file.
        roots.add_parsable_certificates(certificates.map_while(Result::ok));
        let path = path.display();
        ensure!(!roots.is_empty(), "{path} has no certificate; give a PEM file in --ca-file");
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let remedy = "install ca-certificates, or give --ca-file";
        ensure!(!roots.is_empty(), "this host trusts no certificate authority; {remedy}");
    }
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds much faster")]
    let config = ClientConfig::builder_with_provider(ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    Ok(Arc::new(config.with_no_client_auth()).into())
}

/// Validates the status and headers, and wraps the body in its size limit and decompressor.
fn decode_response(
    response: Response<Incoming>,
    expected: Option<Format>,
) -> Result<(Format, BodyReader), SourceError> {
    let get_header = |name: HeaderName| {
        let value = response.headers().get(name).map(|value| value.as_bytes());
        String::from_utf8_lossy(value.unwrap_or_default()).into_owned()
    };
    check_status(response.status(), &get_header(header::LOCATION))?;
    let format = Format::from_content_type(&get_header(header::CONTENT_TYPE), expected)?;
    check_body_size(get_header(header::CONTENT_LENGTH).parse().unwrap_or(0))?;
    let encoding = get_header(header::CONTENT_ENCODING).to_ascii_lowercase();
    let body = Limited::new(response.into_body(), MAX_BODY_BYTES).into_data_stream();
    let body = StreamReader::new(body.map_err(|error| io::Error::other(convert_error(&*error))));
    match &*encoding {
        "" | "identity" => Ok((format, Box::pin(body))),
        "gzip" | "x-gzip" => {
            let mut decoder = GzipDecoder::new(body);
            decoder.multiple_members(true);
            Ok((format, Box::pin(BufReader::with_capacity(MAX_BUFFER_BYTES, decoder))))
        }
        _ => Err(SourceError::new_misconfigured(format!(
            "its body is encoded as {}; configure it to send gzip or no encoding",
            sanitize_text(&encoding)
        ))),
    }
}

fn check_status(status: StatusCode, location: &str) -> Result<(), SourceError> {
    let describe_status = |remedy| format!("it returned {status}; check {remedy}");
    Err(SourceError::new_misconfigured(match status.as_u16() {
        200 => return Ok(()),
        408 | 429 | 500.. => {
            return Err(SourceError::new_transient(describe_status("the service's log")));
        }
        401 | 403 => describe_status("--credentials-file, or the token in the URL"),
        300..=399 => format!(
            "it redirects to {}, and redirects are not followed; give the final URL in --scrape",
            // The query is omitted, because it may contain a token.
            location.parse().map_or("another URL".into(), |uri: Uri| sanitize_text(uri.path()))
        ),
        _ => describe_status("the URL in --scrape"),
    }))
}

/// Passes each chunk of `body` to `consume_chunk`, and yields to other tasks after each one.
pub async fn read_body(
    mut body: BodyReader,
    mut consume_chunk: impl FnMut(&[u8]) -> Result<(), SourceError>,
) -> Result<(), SourceError> {
    let mut total_bytes = 0;
    loop {
        let chunk = body.fill_buf().await.map_err(|error| {
            error.downcast().unwrap_or_else(|error| {
                SourceError::new_transient(format!(
                    "its gzip is malformed ({error}); check the endpoint"
                ))
            })
        })?;
        let chunk_bytes = chunk.len();
        if chunk_bytes == 0 {
            return Ok(());
        }
        total_bytes += chunk_bytes;
        check_body_size(total_bytes)?;
        consume_chunk(chunk)?;
        body.consume(chunk_bytes);
        tokio::task::yield_now().await;
    }
}

fn check_body_size(size: usize) -> Result<(), SourceError> {
    if size > MAX_BODY_BYTES { Err(create_body_size_error()) } else { Ok(()) }
}

fn create_body_size_error() -> SourceError {
    let limit = MAX_BODY_BYTES >> 20;
    SourceError::new_transient(format!(
        "its body exceeds {limit} MiB; use an endpoint with fewer metrics"
    ))
}

fn convert_error(error: &(dyn Error + 'static)) -> SourceError {
    let convert_cause = |cause: &(dyn Error + 'static)| {
        if cause.downcast_ref().is_some_and(hyper::Error::is_parse_too_large) {
            let limit = MAX_BUFFER_BYTES >> 10;
            let message = format!("its headers exceed {limit} KiB; check the URL in --scrape");
            return Some(SourceError::new_transient(message));
        }
        cause
            .is::<LengthLimitError>()
            .then(create_body_size_error)
            .or(cause.downcast_ref().cloned())
    };
    let converted = iter::successors(Some(error), |&error| error.source()).find_map(convert_cause);
    converted.unwrap_or_else(|| SourceError::from_protocol_error(error))
}
