//! Resolves host names and opens connections.

use std::{
    io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    sync::Arc,
    thread,
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpSocket, UnixStream},
    sync::{Mutex, oneshot},
};

use super::SourceError;
use crate::config::StreamAddress;

/// The operating system calls behind a TCP connection.
pub trait Dial: Send + Sync + 'static {
    /// Creates a socket that the caller will connect to `peer`.
    fn create_socket(&self, peer: SocketAddr) -> io::Result<TcpSocket>;

    /// May block indefinitely.
    fn resolve_host(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok((host, port).to_socket_addrs()?.collect())
    }
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Connector {
    address: StreamAddress,
    dial: Arc<dyn Dial>,
    pending_lookup: Mutex<Option<oneshot::Receiver<io::Result<Vec<SocketAddr>>>>>,
}

impl Connector {
    pub fn new(address: &StreamAddress, dial: Arc<dyn Dial>) -> Self {
        Self { address: address.clone(), dial, pending_lookup: Mutex::default() }
    }

    pub async fn open_stream(&self) -> Result<Box<dyn Stream>, SourceError> {
        let stream = match &self.address {
            StreamAddress::Tcp { host, port } => self.connect_tcp(host, *port).await,
            StreamAddress::Unix(path) => {
                UnixStream::connect(path).await.map(|stream| Box::new(stream) as _)
            }
        };
        stream.map_err(|error| {
            SourceError::new_transient(format!(
                "{error}; check that the service is listening there"
            ))
        })
    }

    /// Tries each address in order: `localhost` has two, and many services listen on only one.
    async fn connect_tcp(&self, host: &str, port: u16) -> io::Result<Box<dyn Stream>> {
        let mut last_error = io::Error::other("the host has no address");
        for peer in self.resolve_host(host, port).await? {
            match async { self.dial.create_socket(peer)?.connect(peer).await }.await {
                Ok(stream) => return stream.set_nodelay(true).map(|()| Box::new(stream) as _),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }

    /// `getaddrinfo` cannot be cancelled, so it runs on a dedicated thread instead of the runtime's
    /// shared blocking pool. After a timeout, the next call waits for the same lookup, which limits
    /// each source to one thread.
    async fn resolve_host(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok(vec![SocketAddr::new(ip, port)]);
        }
        let mut pending_lookup = self.pending_lookup.lock().await;
        let receiver = match &mut *pending_lookup {
            Some(receiver) => receiver,
            vacant => {
                let (sender, receiver) = oneshot::channel();
                let (dial, host) = (self.dial.clone(), host.to_owned());
                let resolver = thread::Builder::new().name("resolver".to_owned());
                resolver.spawn(move || sender.send(dial.resolve_host(&host, port)))?;
                vacant.insert(receiver)
            }
        };
        let result = receiver.await;
        *pending_lookup = None;
        result.map_err(io::Error::other)?
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::{
            RwLock,
            atomic::{AtomicUsize, Ordering::SeqCst},
        },
        time::Duration,
    };

    use futures_util::FutureExt;
    use tokio::{runtime, task::spawn_blocking, time::timeout};

    use super::*;
    use crate::signal::{sampler::Sampler, test_support::*};

    /// Resolves every name to loopback. `hung.test` blocks while `lock` is held for writing.
    #[derive(Default)]
    struct MockResolver {
        lock: RwLock<()>,
        hung_lookup_count: AtomicUsize,
    }

    impl Dial for MockResolver {
        fn create_socket(&self, peer: SocketAddr) -> io::Result<TcpSocket> {
            LoopbackDial.create_socket(peer)
        }

        fn resolve_host(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
            if host == "hung.test" {
                self.hung_lookup_count.fetch_add(1, SeqCst);
                drop(self.lock.read());
            }
            Ok(vec![([127, 0, 0, 1], port).into()])
        }
    }

    #[test]
    fn hung_lookups_use_one_thread_per_source_and_block_no_other_work() {
        const HUNG_SOURCE_COUNT: usize = 12;
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(1)
            .build()
            .unwrap();
        let resolver = Arc::new(MockResolver::default());
        let server = MockServer::with_responses(vec![build_ok_response(TEXT, DEPTH_7); 2]);
        let create_sampler = |host| {
            let settings = create_settings(&format!("http://{host}:{}/", server.port), &[]);
            Sampler::new(settings, resolver.clone()).unwrap()
        };
        let mut hung = [(); HUNG_SOURCE_COUNT].map(|()| create_sampler("hung.test"));
        let write_guard = resolver.lock.write().unwrap();
        runtime.block_on(async {
            // Dropping a pending fetch is what the timeout does.
            for _ in 0..5 {
                assert!(hung.iter_mut().all(|it| it.fetch_sample().now_or_never().is_none()));
            }
            let sample = create_sampler("healthy.test").fetch_sample().await.unwrap();
            assert_eq!(sample.depth, Some(7.0));
            timeout(Duration::from_secs(10), spawn_blocking(|| ())).await.unwrap().unwrap();
        });
        drop(write_guard);
        assert_eq!(runtime.block_on(hung[0].fetch_sample()).unwrap().depth, Some(7.0));
        let lookup_count = resolver.hung_lookup_count.load(SeqCst);
        assert!((1..=HUNG_SOURCE_COUNT).contains(&lookup_count), "{lookup_count}");
    }
}
