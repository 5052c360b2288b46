//! An HTTP client that reads a response incrementally.

#![allow(dead_code, reason = "each suite uses a part of this")]

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::support::Wire;

const TIMEOUT: Duration = Duration::from_secs(30);

/// An answer, as far as it has been read.
#[derive(Debug)]
pub struct Reading {
    pub head: http::response::Parts,
    body: Incoming,
    pub text: String,
    pub trailers: Option<http::HeaderMap>,
    pub is_cut: bool,
}

impl Reading {
    /// Sends `wire` and returns at the response headers. On HTTP/2 the request ends with trailers.
    pub async fn open(address: SocketAddr, wire: &Wire, http2: bool) -> Self {
        let connection = TokioIo::new(TcpStream::connect(address).await.unwrap());
        let request = match http2 {
            true => http::Request::builder().uri(format!("http://{}{}", wire.host, wire.target)),
            false => http::Request::builder().uri(&wire.target).header("host", &wire.host),
        };
        let request = request.method(&*wire.method);
        let request =
            wire.headers.iter().fold(request, |all, (name, value)| all.header(name, value));
        let trailers = [("x-last".try_into().unwrap(), "1".try_into().unwrap())];
        let trailers = http2.then(|| Frame::trailers(http::HeaderMap::from_iter(trailers)));
        let frames = [Frame::data(Bytes::from(wire.body.clone()))].into_iter().chain(trailers);
        let frames: Vec<_> = frames.filter(|_| !wire.body.is_empty()).collect();
        let body = match frames.is_empty() {
            true => http_body_util::Empty::new().boxed(),
            false => {
                StreamBody::new(stream::iter(frames.into_iter().map(Ok::<_, Infallible>))).boxed()
            }
        };
        let request = request.body(body).unwrap();
        let response = if http2 {
            let (mut sender, driver) =
                http2::handshake(TokioExecutor::new(), connection).await.unwrap();
            tokio::spawn(driver);
            tokio::time::timeout(TIMEOUT, sender.send_request(request)).await
        } else {
            let (mut sender, driver) = http1::handshake(connection).await.unwrap();
            tokio::spawn(driver);
            tokio::time::timeout(TIMEOUT, sender.send_request(request)).await
        };
        let (head, body) = response.expect("no answer came").unwrap().into_parts();
        Self { head, body, text: String::new(), trailers: None, is_cut: false }
    }

    pub async fn until(&mut self, text: &str) {
        while !self.text.contains(text) {
            assert!(self.advance().await, "it ended before `{text}`: {self:?}");
        }
    }

    pub async fn end(mut self) -> Self {
        while self.advance().await {}
        self
    }

    async fn advance(&mut self) -> bool {
        match tokio::time::timeout(TIMEOUT, self.body.frame()).await.expect("the answer stalled") {
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => self.text += str::from_utf8(&data).unwrap(),
                Err(frame) => self.trailers = frame.into_trailers().ok(),
            },
            Some(Err(_)) => self.is_cut = true,
            None => return false,
        }
        !self.is_cut
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn verdict(&self) -> (u16, &str) {
        (self.head.status.as_u16(), self.header("x-toolgate-reason").unwrap_or_default())
    }

    /// The body, or the data of its last event.
    #[track_caller]
    pub fn message(&self) -> Value {
        let data = self.text.lines().rev().find_map(|line| line.strip_prefix("data: "));
        serde_json::from_str(data.unwrap_or(&self.text)).unwrap_or_else(|_| panic!("{self:?}"))
    }

    #[track_caller]
    pub fn tools(&self) -> Vec<String> {
        let message = self.message();
        let tools = message["result"]["tools"].as_array().unwrap_or_else(|| panic!("{self:?}"));
        tools.iter().map(|tool| tool["name"].as_str().unwrap().to_owned()).collect()
    }
}
