//! Limits the bytes read from a peer, because tokio-postgres buffers a message of any length.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicIsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, ReadBuf};

/// Fails while `remaining_bytes` is negative. Its owner resets the count before each query.
pub struct LimitedReader<R> {
    pub reader: R,
    pub remaining_bytes: Arc<AtomicIsize>,
}

impl<R: AsyncRead + Unpin> AsyncRead for LimitedReader<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.remaining_bytes.load(Relaxed) < 0 {
            return Poll::Ready(Err(io::ErrorKind::QuotaExceeded.into()));
        }
        let initial_length = buffer.filled().len();
        ready!(Pin::new(&mut self.reader).poll_read(context, buffer))?;
        self.remaining_bytes.fetch_sub((buffer.filled().len() - initial_length) as isize, Relaxed);
        Poll::Ready(Ok(()))
    }
}
