//! The values of `--scrape` and `--pgbouncer`. Parse errors are constants, and `Display` and
//! `Debug` redact the user, the password and query values, so neither can print a secret.

use std::{fmt, path::PathBuf, str::FromStr};

use hyper::Uri;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio_postgres::config::Host;

use super::redact::{REDACTED, sanitize_text};

const INVALID_ENDPOINT: &str =
    "expected http://host:port/path, https://host:port/path or unix:/path/to.sock:/path";
const INVALID_PGBOUNCER: &str = "expected postgres://user@host:6432, optionally followed by \
                                 /database, or a socket directory such as /run/postgresql";
const INVALID_PORT: &str = "the port must be a number from 1 to 65535";

/// The address of a TCP or Unix stream socket.
#[derive(Clone, PartialEq)]
pub enum StreamAddress {
    /// An IPv6 `host` has no brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Unix(PathBuf),
}

impl fmt::Display for StreamAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&sanitize_text(&match self {
            Self::Tcp { host, port } if host.contains(':') => format!("[{host}]:{port}"),
            Self::Tcp { host, port } => format!("{host}:{port}"),
            Self::Unix(path) => path.display().to_string(),
        }))
    }
}

/// The percent-decoded `user:password@` of a URL.
#[derive(Clone, Default, PartialEq)]
pub struct UserInfo {
    pub user: Option<String>,
    pub password: Option<String>,
}

impl UserInfo {
    /// Splits the text after `scheme://` into the user info, `host:port`, and the path and query.
    /// The URL parsers never receive the user info, so a password may contain `@` or a space.
    fn split_url(text: &str) -> Result<(Self, &str, &str), &'static str> {
        let (authority, target) = text.split_at(text.find(['/', '?']).unwrap_or(text.len()));
        // Otherwise part of a password would be parsed, and printed, as the host or the path.
        if target.contains('@') || text.contains('#') {
            return Err("the URL has an unescaped @, #, / or ?; in a password or token, \
                        write them as %40, %23, %2F and %3F");
        }
        let (user_info, host_port) = authority.rsplit_once('@').unwrap_or(("", authority));
        let mut fields = user_info.splitn(2, ':').filter(|_| !user_info.is_empty());
        let (user, password) = (fields.next(), fields.next());
        let user_info = Self { user: user.map(decode_text), password: password.map(decode_text) };
        Ok((user_info, host_port, target))
    }

    fn format_redacted(&self) -> String {
        if *self == Self::default() { String::new() } else { format!("{REDACTED}@") }
    }
}

fn decode_text(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// An HTTP resource over TCP, TLS or a Unix socket.
#[derive(Clone, PartialEq)]
pub struct Endpoint {
    pub address: StreamAddress,
    /// The request URI, without user info. Its host is `localhost` for a Unix socket.
    pub uri: Uri,
    pub user_info: UserInfo,
}

impl Endpoint {
    pub fn is_https(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }

    fn parse_tcp(scheme: &str, text: &str, default_port: u16) -> Result<Self, &'static str> {
        let (user_info, host_port, target) = UserInfo::split_url(text)?;
        let uri = parse_uri(scheme, host_port, target)?;
        let host = uri.host().filter(|host| !host.is_empty()).ok_or(INVALID_ENDPOINT)?;
        let port = if host == host_port { Some(default_port) } else { uri.port_u16() };
        let address = StreamAddress::Tcp {
            host: decode_text(host.trim_matches(['[', ']'])),
            port: port.filter(|&port| port != 0).ok_or(INVALID_PORT)?,
        };
        Ok(Self { address, uri, user_info })
    }

    /// Parses nginx's `unix:SOCKET:TARGET`, and the `unix://` prefix that Puma uses.
    fn parse_unix(text: &str) -> Result<Self, &'static str> {
        let text = text.strip_prefix("//").unwrap_or(text);
        let (socket, target) = text.split_once(':').unwrap_or((text, "/metrics"));
        if !socket.starts_with('/') || socket.contains('?') || !target.starts_with('/') {
            return Err(INVALID_ENDPOINT);
        }
        let uri = parse_uri("http", "localhost", target)?;
        Ok(Self { address: StreamAddress::Unix(socket.into()), uri, user_info: <_>::default() })
    }
}

fn parse_uri(scheme: &str, host_port: &str, target: &str) -> Result<Uri, &'static str> {
    let slash = if target.starts_with('/') { "" } else { "/" };
    format!("{scheme}://{host_port}{slash}{target}").parse().map_err(|_| {
        "the URL is invalid; its host must be a name, an IPv4 address or an IPv6 address in \
         brackets, and a space in its path needs a % escape"
    })
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.trim().split_once(':').ok_or(INVALID_ENDPOINT)?;
        match (&*scheme.to_ascii_lowercase(), rest.strip_prefix("//")) {
            ("http", Some(rest)) => Self::parse_tcp("http", rest, 80),
            ("https", Some(rest)) => Self::parse_tcp("https", rest, 443),
            ("unix", _) => Self::parse_unix(rest),
            _ => Err(INVALID_ENDPOINT),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.address, self.uri.scheme().zip(self.uri.authority())) {
            (StreamAddress::Tcp { .. }, Some((scheme, host_port))) => {
                write!(f, "{scheme}://{}{host_port}", self.user_info.format_redacted())?;
            }
            (socket, _) => write!(f, "unix:{socket}:")?,
        }
        f.write_str(self.uri.path())?;
        for (index, item) in self.uri.query().iter().flat_map(|query| query.split('&')).enumerate()
        {
            // An item without a key may be a token, and trailing `=` may be base64 padding.
            let key = item.trim_end_matches('=').split_inclusive('=').next();
            let key = key.filter(|key| key.ends_with('=')).unwrap_or_default();
            write!(f, "{}{key}{REDACTED}", if index == 0 { '?' } else { '&' })?;
        }
        Ok(())
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({self})")
    }
}

/// The address of PgBouncer's admin console, and the database whose pools are read.
#[derive(Clone, PartialEq)]
pub struct PgBouncerUrl {
    pub address: StreamAddress,
    pub user_info: UserInfo,
    /// `None` selects every database.
    pub database: Option<String>,
}

impl PgBouncerUrl {
    /// The name of the admin console's database, and of its built-in user.
    pub const CONSOLE_NAME: &str = "pgbouncer";

    /// Rejects the libpq parameters that would be ignored, and returns those that are used.
    fn filter_parameters(query: &str) -> Result<String, &'static str> {
        let filter_parameter = |item: &str| match item.split_once('=').unwrap_or((item, "")) {
            (key @ ("host" | "port" | "user" | "password" | "dbname"), value) => {
                Ok(format!("{key}={value}&"))
            }
            ("", "") | ("sslmode", "disable" | "allow" | "prefer") => Ok(String::new()),
            ("sslmode", _) => {
                Err("TLS to PgBouncer is not supported; use its Unix socket, or remove sslmode")
            }
            _ => Err("the supported parameters are host, port, user, password, dbname and sslmode"),
        };
        query.split('&').map(filter_parameter).collect()
    }
}

impl FromStr for PgBouncerUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (text, query) = text.split_at(text.find('?').unwrap_or(text.len()));
        let url = match text.split_once("://") {
            Some(("postgres" | "postgresql", rest)) => format!("{rest}{query}"),
            None if text.starts_with('/') => {
                format!("{}{query}", utf8_percent_encode(text, NON_ALPHANUMERIC))
            }
            _ => return Err(INVALID_PGBOUNCER),
        };
        let (user_info, host_port, target) = UserInfo::split_url(&url)?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        // tokio-postgres would default to PostgreSQL's port, and split the host at commas.
        let has_port = host_port.contains(':') && !host_port.ends_with(']');
        let host_port = host_port.replace(',', "%2C") + if has_port { "" } else { ":6432" };
        let (path, query) = (path.trim_matches('/'), Self::filter_parameters(query)?);
        let config: tokio_postgres::Config = format!("postgres://{host_port}/{path}?{query}")
            .parse()
            .map_err(|_| INVALID_PGBOUNCER)?;

        let port = *config.get_ports().last().filter(|&&port| port != 0).ok_or(INVALID_PORT)?;
        let is_socket = |name: &str| name.starts_with(".s.PGSQL.");
        let address = match config.get_hosts().last().cloned() {
            Some(Host::Tcp(host)) if !host.is_empty() => StreamAddress::Tcp { host, port },
            Some(Host::Unix(path)) => match path.file_name().and_then(|name| name.to_str()) {
                Some(name) if is_socket(name) => StreamAddress::Unix(path),
                _ => StreamAddress::Unix(path.join(format!(".s.PGSQL.{port}"))),
            },
            _ => return Err(INVALID_PGBOUNCER),
        };
        let password = config.get_password().map(|bytes| String::from_utf8_lossy(bytes).into());
        let user_info = UserInfo {
            user: config.get_user().map(str::to_owned).or(user_info.user),
            password: password.or(user_info.password),
        };
        let database = config.get_dbname().filter(|name| !["", Self::CONSOLE_NAME].contains(name));
        Ok(Self { address, user_info, database: database.map(str::to_owned) })
    }
}

impl fmt::Display for PgBouncerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, separator) = match self.address {
            StreamAddress::Unix(_) => (String::new(), "?dbname="),
            _ => (format!("postgres://{}", self.user_info.format_redacted()), "/"),
        };
        write!(f, "{prefix}{}", self.address)?;
        self.database.iter().try_for_each(|name| write!(f, "{separator}{}", sanitize_text(name)))
    }
}

impl fmt::Debug for PgBouncerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PgBouncerUrl({self})")
    }
}
