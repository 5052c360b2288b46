//! Both ends of a connection as plain bytes, for what no well-behaved peer would do.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::support::Wire;

/// An upstream whose every byte the test writes.
pub struct Puppet(TcpListener);

impl Puppet {
    pub async fn start() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub async fn accept(&self) -> Raw {
        Raw::new(timeout(PATIENCE, self.0.accept()).await.expect("a connection").unwrap().0)
    }

    /// The next connection, with its first request read.
    pub async fn called(&self) -> Raw {
        let mut upstream = self.accept().await;
        upstream.message().await;
        upstream
    }

    pub fn is_undisturbed(&self) -> bool {
        futures_util::FutureExt::now_or_never(self.0.accept()).is_none()
    }
}

pub struct Raw {
    pub stream: TcpStream,
    unread: String,
}

impl Raw {
    fn new(stream: TcpStream) -> Self {
        Self { stream, unread: String::new() }
    }

    pub async fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).await.unwrap())
    }

    pub async fn write(&mut self, text: impl AsRef<[u8]>) {
        self.stream.write_all(text.as_ref()).await.unwrap();
    }

    pub async fn chunk(&mut self, text: &str) {
        self.write(format!("{:x}\r\n{text}\r\n", text.len())).await;
    }

    pub async fn request(&mut self, wire: &Wire) {
        let Wire { method, target, host, headers, body } = wire;
        let lines: String =
            headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("{method} {target} HTTP/1.1\r\nhost: {host}\r\n{lines}\r\n");
        self.write([head.as_bytes(), body].concat()).await;
    }

    /// Answers with JSON.
    pub async fn answer(&mut self, headers: &str, body: &str) {
        let length = body.len();
        self.write(format!("{JSON}{headers}content-length: {length}\r\n\r\n{body}")).await;
    }

    /// All up to the end of the first `mark`.
    pub async fn until(&mut self, mark: &str) -> String {
        loop {
            if let Some(start) = self.unread.find(mark) {
                return self.unread.drain(..start + mark.len()).collect();
            }
            assert!(self.fill().await, "closed before {mark:?}, after {:?}", self.unread);
        }
    }

    /// A head, and a body of the length that it states.
    pub async fn message(&mut self) -> String {
        let head = self.until("\r\n\r\n").await;
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let length = length.map_or(0, |length| length.parse().unwrap());
        while self.unread.len() < length {
            assert!(self.fill().await, "closed within the body of {head}");
        }
        head + self.unread.drain(..length).as_str()
    }

    /// All up to the peer's hanging up.
    pub async fn rest(&mut self) -> String {
        while self.fill().await {}
        std::mem::take(&mut self.unread)
    }

    async fn fill(&mut self) -> bool {
        let mut bytes = vec![0; 64 << 10];
        let read = timeout(PATIENCE, self.stream.read(&mut bytes)).await;
        let count = read.unwrap_or_else(|_| panic!("silence after {:?}", self.unread)).unwrap_or(0);
        self.unread += &String::from_utf8_lossy(&bytes[..count]);
        count > 0
    }
}

#[track_caller]
pub fn assert_refusal(message: &str, status: u16, reason: &str) {
    assert!(message.starts_with(&format!("HTTP/1.1 {status} ")), "{message}");
    assert!(message.contains(&format!("x-toolgate-reason: {reason}\r\n")), "{message}");
}

pub const JSON: &str = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n";
pub const EVENTS: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
pub const LAST_CHUNK: &str = "0\r\n\r\n";
pub const RESULT: &str = r#"{"jsonrpc":"2.0","id":7,"result":{}}"#;
const PATIENCE: Duration = Duration::from_secs(30);
