//! A client's bytes on their way to hyper.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Link;
use crate::serve::listener::Connection;

/// It does not announce its vectored writes, so that h2 gathers small frames into one system call.
pub(super) struct Wire {
    connection: Box<dyn Connection>,
    link: Arc<Link>,
    lines: Lines,
}

impl Wire {
    pub fn new(connection: Box<dyn Connection>, link: Arc<Link>) -> Self {
        Self { connection, link, lines: Lines::default() }
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.connection).poll_read(context, buffer))?;
        if self.lines.frame_twice(buffer.filled().get(before..).unwrap_or_default()) {
            self.link.framed_twice.store(true, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write_vectored(context, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_shutdown(context)
    }
}

/// Looks for `Content-Length` beside `Transfer-Encoding`, since hyper drops the first unseen.
///
/// It does not tell heads from bodies. So it misses none, and errs only on an upload that quotes one.
#[derive(Default)]
struct Lines {
    start: [u8; ENCODING.len()],
    length: usize,
    has_length: bool,
    has_encoding: bool,
}

impl Lines {
    fn frame_twice(&mut self, mut bytes: &[u8]) -> bool {
        let mut found = false;
        loop {
            let end = memchr::memchr(b'\n', bytes).unwrap_or(bytes.len());
            let (line, rest) = bytes.split_at(end);
            for (kept, byte) in self.start.iter_mut().skip(self.length).zip(line) {
                *kept = byte.to_ascii_lowercase();
            }
            self.length = (self.length + line.len()).min(ENCODING.len());
            let Some((_, rest)) = rest.split_first() else { return found };
            bytes = rest;
            match self.start.get(..std::mem::take(&mut self.length)).unwrap_or_default() {
                b"" | b"\r" => *self = Self::default(),
                ENCODING => self.has_encoding = true,
                start => self.has_length |= start.starts_with(b"content-length:"),
            }
            found |= self.has_length && self.has_encoding;
        }
    }
}

const ENCODING: &[u8] = b"transfer-encoding:";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_headers_in_one_head_are_found_wherever_the_reads_end() {
        for (text, expected) in [
            ("POST / HTTP/1.1\r\nContent-Length: 1\r\nTRANSFER-ENCODING: chunked\r\n\r\n", true),
            ("POST / HTTP/1.1\nTransfer-Encoding:chunked\na: b\ncontent-length:1\n\n", true),
            (
                "Content-Length: 0\r\n\r\nPOST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n",
                false,
            ),
            ("X-Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", false),
        ] {
            for size in 1..=text.len() {
                let mut lines = Lines::default();
                let found = text.as_bytes().chunks(size).any(|read| lines.frame_twice(read));
                assert_eq!(found, expected, "{text:?} in reads of {size}");
            }
        }
    }
}
