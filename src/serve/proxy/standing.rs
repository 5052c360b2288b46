//! The answer to a request for a stream that may stand idle for hours.
//!
//! hyper's client holds 26 KiB of buffers for as long as it has a connection. So here it reads only
//! the head, and the body is read with no buffer at all. The connection is never used again.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::serve::listener::Connection;

/// Gives hyper the bytes up to the end of the final head, and keeps the rest.
pub(super) struct HeadOnly {
    source: Source,
    /// Of the current head, and of its current line, without line ends.
    head_length: usize,
    line_length: usize,
    is_interim: bool,
    is_done: bool,
}

impl HeadOnly {
    pub fn new(connection: Box<dyn Connection>) -> Self {
        let source = Source { connection, unread: Bytes::new() };
        Self { source, head_length: 0, line_length: 0, is_interim: false, is_done: false }
    }

    /// A body that is not chunked and has no `length` ends with the connection.
    pub fn into_body(self, length: Option<u64>, is_chunked: bool) -> Standing {
        let Source { connection, unread } = self.source;
        // A copy, so that the head's bytes are freed.
        let source = Source { connection, unread: Bytes::copy_from_slice(&unread) };
        let stage = match length {
            Some(length) => Stage::Rest(length),
            None if is_chunked => Stage::Size(None),
            None => Stage::UntilClosed,
        };
        Standing { source, stage }
    }
}

impl AsyncRead for HeadOnly {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.is_done {
            return Poll::Pending;
        }
        ready!(self.source.poll_fill(context))?;
        while !self.is_done
            && buffer.remaining() > 0
            && let Ok(byte) = self.source.unread.try_get_u8()
        {
            buffer.put_slice(&[byte]);
            match byte {
                b'\r' => {}
                b'\n' if self.line_length == 0 && self.head_length > 0 => {
                    (self.is_done, self.head_length) = (!self.is_interim, 0);
                }
                b'\n' => self.line_length = 0,
                _ => {
                    if self.head_length == "HTTP/1.1 ".len() {
                        self.is_interim = byte == b'1';
                    }
                    self.head_length += 1;
                    self.line_length += 1;
                }
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for HeadOnly {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.source.connection).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.source.connection).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

pub(super) struct Standing {
    source: Source,
    stage: Stage,
}

/// What the next byte is, by RFC 9112 section 7.1.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Size(Option<u64>),
    /// What follows a chunk's size on its line.
    Extension(u64),
    Chunk(u64),
    ChunkEnd,
    Rest(u64),
    UntilClosed,
}

impl Standing {
    pub fn length(&self) -> Option<u64> {
        if let Stage::Rest(length) = self.stage { Some(length) } else { None }
    }

    /// The next piece, and whether it is the last.
    pub async fn next(&mut self) -> io::Result<(Bytes, bool)> {
        let malformed = || io::Error::other("a chunk is malformed");
        while self.stage != Stage::Rest(0) {
            poll_fn(|context| self.source.poll_fill(context)).await?;
            let unread = &mut self.source.unread;
            self.stage = match (self.stage, unread.first().copied()) {
                (Stage::UntilClosed, next) => return Ok((std::mem::take(unread), next.is_none())),
                (_, None) => return Err(io::ErrorKind::UnexpectedEof.into()),
                (Stage::Chunk(left) | Stage::Rest(left), _) => {
                    let piece = unread.split_to(left.min(unread.len() as u64) as usize);
                    self.stage = match (self.stage, left - piece.len() as u64) {
                        (Stage::Rest(_), left) => Stage::Rest(left),
                        (_, 0) => Stage::ChunkEnd,
                        (_, left) => Stage::Chunk(left),
                    };
                    return Ok((piece, self.stage == Stage::Rest(0)));
                }
                (Stage::Size(size), Some(byte))
                    if let Some(digit) = char::from(byte).to_digit(16) =>
                {
                    let shifted = size.unwrap_or(0).checked_mul(16).ok_or_else(malformed)?;
                    Stage::Size(Some(shifted + u64::from(digit)))
                }
                (Stage::Size(Some(size)), Some(b'\r' | b';' | b' ' | b'\t')) => {
                    Stage::Extension(size)
                }
                (Stage::Extension(0), Some(b'\n')) => Stage::Rest(0),
                (Stage::Extension(size), Some(b'\n')) => Stage::Chunk(size),
                (Stage::Extension(_), _) | (Stage::ChunkEnd, Some(b'\r')) => self.stage,
                (Stage::ChunkEnd, Some(b'\n')) => Stage::Size(None),
                (Stage::Size(_) | Stage::ChunkEnd, _) => return Err(malformed()),
            };
            unread.advance(1);
        }
        Ok((Bytes::new(), true))
    }
}

struct Source {
    connection: Box<dyn Connection>,
    unread: Bytes,
}

impl Source {
    /// Leaves nothing unread only at the end of the connection.
    fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            self.unread = Bytes::new();
            let mut room = [MaybeUninit::uninit(); 16 << 10];
            let mut room = ReadBuf::uninit(&mut room);
            ready!(Pin::new(&mut self.connection).poll_read(context, &mut room))?;
            self.unread = Bytes::copy_from_slice(room.filled());
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// The bytes come in reads of `size`.
    async fn read(text: &'static str, size: usize) -> Option<String> {
        let (mut far, near) = tokio::io::duplex(size);
        tokio::spawn(async move { far.write_all(text.as_bytes()).await });
        let (mut body, mut all) = (HeadOnly::new(Box::new(near)).into_body(None, true), Vec::new());
        loop {
            let (piece, is_last) = body.next().await.ok()?;
            all.extend(piece);
            if is_last {
                return String::from_utf8(all).ok();
            }
        }
    }

    #[tokio::test]
    async fn chunks_are_read_wherever_the_reads_end() {
        for (text, expected) in [
            ("2\r\n\r\n\r\n0A;a=b\r\n0123456789\r\n0\r\nx: y\r\n\r\n", Some("\r\n0123456789")),
            ("1\r\na\r\n", None),
            ("1\r\nab\r\n0\r\n\r\n", None),
            ("\r\n0\r\n\r\n", None),
            ("10000000000000000\r\n\r\n0\r\n\r\n", None),
        ] {
            for size in 1..=text.len() {
                assert_eq!(read(text, size).await.as_deref(), expected, "{text:?} by {size}");
            }
        }
    }
}
