//! A client and an upstream on bare HTTP/1.1. They share a core, so they must cost less than a door.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::time::Instant;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::future::join_all;
use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use toolgate::dev::load::{Measured, Pace};

pub fn request(lines: impl IntoIterator<Item = (impl AsRef<str>, String)>, body: &[u8]) -> Bytes {
    let lines = lines.into_iter().map(|(name, value)| format!("{}: {value}\r\n", name.as_ref()));
    let head = format!("POST /mcp HTTP/1.1\r\nhost: mcp.test\r\n{}\r\n", lines.collect::<String>());
    [head.as_bytes(), body].concat().into()
}

/// Answers each POST with `json`, and each GET with one event of a stream that stays open.
pub fn upstream(json: &str) -> SocketAddr {
    let head = "HTTP/1.1 200 OK\r\ncontent-type: application/json";
    start_upstream(format!("{head}\r\ncontent-length: {}\r\n\r\n{json}", json.len()))
}

/// Like [`upstream`], but sends `json` as the only event of a stream, as the MCP SDKs do by default.
pub fn start_streaming_upstream(json: &str) -> SocketAddr {
    start_upstream(build_stream_start(&format!("data: {json}\n\n")) + "0\r\n\r\n")
}

fn build_stream_start(event: &str) -> String {
    let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked";
    format!("{head}\r\n\r\n{:x}\r\n{event}\r\n", event.len())
}

fn start_upstream(post_response: String) -> SocketAddr {
    let answers = [post_response, build_stream_start(EVENT)].map(Bytes::from);
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (mut peer, answers) =
                (Peer::new(listener.accept().await.unwrap().0), answers.clone());
            tokio::spawn(async move {
                while let Some((head, _)) = peer.message().await {
                    let answer = &answers[usize::from(head.starts_with(b"GET"))];
                    peer.stream.write_all(answer).await.unwrap();
                }
            });
        }
    });
    address
}

/// Sends the requests round and round, each as soon as an earlier one is answered.
pub async fn load(
    address: SocketAddr,
    requests: &[Bytes],
    Pace { count, in_flight, at_most, .. }: Pace,
    is_right: impl Fn(&[u8]) -> bool,
) -> Measured {
    let mut peers = Vec::new();
    for _ in 0..in_flight {
        peers.push(Peer::connect(address).await);
    }
    let (next, latencies, started) = (Cell::new(0), RefCell::new(Vec::new()), Instant::now());
    join_all(peers.into_iter().map(async |mut peer| {
        while next.get() < count && started.elapsed() < at_most {
            let request = &requests[next.replace(next.get() + 1) % requests.len()];
            let sent = Instant::now();
            let (head, body) = peer.ask(request).await;
            latencies.borrow_mut().push(sent.elapsed());
            assert!(
                head.starts_with(b"HTTP/1.1 200 ") && is_right(&body),
                "{head:?} {:?}",
                body[..body.len().min(500)].escape_ascii().to_string()
            );
        }
    }))
    .await;
    let mut measured = Measured::default();
    measured.add(Measured { elapsed: started.elapsed(), latencies: latencies.into_inner() });
    measured
}

pub struct Peer {
    stream: TcpStream,
    unread: BytesMut,
}

impl Peer {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).await.unwrap())
    }

    /// The head and the body of the answer.
    pub async fn ask(&mut self, request: &[u8]) -> (BytesMut, BytesMut) {
        self.stream.write_all(request).await.unwrap();
        self.message().await.expect("an answer")
    }

    fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        Self { stream, unread: BytesMut::new() }
    }

    /// A head and its body. Both doors write header names in lower case.
    async fn message(&mut self) -> Option<(BytesMut, BytesMut)> {
        let head = self.through(b"\r\n\r\n").await?;
        if let Some(at) = memmem::find(&head, LENGTH) {
            let body = self.take(number(&head[at + LENGTH.len()..], 10)).await?;
            return Some((head, body));
        }
        let mut body = BytesMut::new();
        while memmem::find(&head, b"transfer-encoding").is_some() {
            let length = number(&self.through(b"\r\n").await?, 16);
            body.extend_from_slice(&self.take(length + 2).await?[..length]);
            if length == 0 {
                break;
            }
        }
        Some((head, body))
    }

    async fn through(&mut self, mark: &[u8]) -> Option<BytesMut> {
        loop {
            match memmem::find(&self.unread, mark) {
                Some(at) => return self.take(at + mark.len()).await,
                None => self.fill(2048).await?,
            }
        }
    }

    async fn take(&mut self, length: usize) -> Option<BytesMut> {
        while self.unread.remaining() < length {
            self.fill(length - self.unread.len()).await?;
        }
        Some(self.unread.split_to(length))
    }

    async fn fill(&mut self, room: usize) -> Option<()> {
        self.unread.reserve(room);
        self.stream.read_buf(&mut self.unread).await.ok().filter(|&count| count > 0).map(drop)
    }
}

fn number(text: &[u8], radix: u32) -> usize {
    let digits = text.iter().map_while(|&byte| char::from(byte).to_digit(radix));
    digits.fold(0, |number, digit| number * radix as usize + digit as usize)
}

pub const EVENT: &str = "id: 1\ndata:\n\n";
const LENGTH: &[u8] = b"\ncontent-length: ";
