//! Sends many answers with one system call.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A socket with no vectored writes. Given those, h2 makes a system call for each answer of
/// 256 bytes or more; without them it gathers answers of up to 1 KiB into one write.
pub(super) struct Gathering<T> {
    socket: T,
    /// What was read of it before, and is to be read again.
    unread: &'static [u8],
    has_waited: bool,
}

impl<T> Gathering<T> {
    pub fn new(socket: T, unread: &'static [u8]) -> Self {
        Self { socket, unread, has_waited: false }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Gathering<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.socket).poll_read(context, buffer);
        }
        Pin::new(&mut self.unread).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Gathering<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        // tokio runs the connection straight after the first answer wakes it. Going to the back of
        // the queue lets the other answers that are ready join that one.
        self.has_waited = !self.has_waited;
        if self.has_waited && bytes.len() < GATHERED_BYTES {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.has_waited = false;
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

/// Half of what h2 can buffer.
pub(super) const GATHERED_BYTES: usize = 8 << 10;
