//! An upstream whose next answer the test writes, piece by piece, over HTTP/1.1 or HTTP/2.

#![allow(dead_code, reason = "each suite uses a part of this")]

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::Shared;
use futures_util::{FutureExt, stream};
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

pub const JSON: &str = "application/json";
pub const EVENTS: &str = "text/event-stream";

pub struct Upstream {
    pub address: SocketAddr,
    next: Arc<Mutex<Option<http::Response<Content>>>>,
    request_count: Arc<AtomicUsize>,
}

type HeaderRelease = Shared<oneshot::Receiver<()>>;

enum Content {
    Whole(Bytes),
    Pieces(mpsc::UnboundedReceiver<Frame<Bytes>>),
}

/// The answer ends when this is dropped.
pub struct Writer(mpsc::UnboundedSender<Frame<Bytes>>);

impl Writer {
    pub fn write(&self, text: &str) -> &Self {
        drop(self.0.send(Frame::data(text.to_owned().into())));
        self
    }

    pub fn trailer(self) {
        let trailers = [("x-trailer".try_into().unwrap(), "kept".try_into().unwrap())];
        drop(self.0.send(Frame::trailers(http::HeaderMap::from_iter(trailers))));
    }

    /// Envoy has hung up.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

impl Upstream {
    /// A request for which no response was prepared fails.
    pub async fn start() -> Self {
        Self::start_with_default(None).await
    }

    /// `default_body` is the JSON response to each request for which none was prepared.
    pub async fn start_with_default(default_body: Option<&'static str>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let upstream = Self { address, next: Arc::default(), request_count: Arc::default() };
        let (next, request_count) = (upstream.next.clone(), upstream.request_count.clone());
        let service = service_fn(move |request: http::Request<Incoming>| {
            request_count.fetch_add(1, Ordering::Relaxed);
            let prepared = next.lock().unwrap().take();
            let answer = prepared.unwrap_or_else(|| {
                let body = Content::Whole(default_body.expect("no call was expected").into());
                http::Response::builder().header("content-type", JSON).body(body).unwrap()
            });
            let release = answer.extensions().get::<HeaderRelease>().cloned();
            async move {
                drop(request.collect().await);
                if let Some(release) = release {
                    release.await.unwrap_err();
                }
                Ok::<_, Infallible>(answer.map(|content| match content {
                    Content::Whole(bytes) => Either::Left(Full::new(bytes)),
                    Content::Pieces(mut frames) => {
                        Either::Right(StreamBody::new(stream::poll_fn(move |context| {
                            frames.poll_recv(context).map(|frame| frame.map(Ok::<_, Infallible>))
                        })))
                    }
                }))
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let (server, service) = (auto::Builder::new(TokioExecutor::new()), service.clone());
                tokio::spawn(async move {
                    server.serve_connection(TokioIo::new(stream), service).await
                });
            }
        });
        upstream
    }

    /// The next answer, which has a `content-length`.
    pub fn will_send(&self, headers: &[(&str, &str)], body: impl Into<Bytes>) {
        self.prepare(headers, Content::Whole(body.into()));
    }

    pub fn will_stream(&self, kind: &str) -> Writer {
        let (writer, frames) = mpsc::unbounded_channel();
        self.prepare(&[("content-type", kind)], Content::Pieces(frames));
        Writer(writer)
    }

    /// Sets the status of the prepared response.
    pub fn set_status(&self, status: u16) {
        *self.next.lock().unwrap().as_mut().unwrap().status_mut() = status.try_into().unwrap();
    }

    /// Delays the prepared response's headers until the returned value is dropped.
    pub fn delay_headers(&self) -> oneshot::Sender<()> {
        let (sender, receiver) = oneshot::channel();
        self.next.lock().unwrap().as_mut().unwrap().extensions_mut().insert(receiver.shared());
        sender
    }

    pub fn request_count(&self) -> usize {
        self.request_count.load(Ordering::Relaxed)
    }

    pub fn was_asked(&self) -> bool {
        self.next.lock().unwrap().is_none()
    }

    fn prepare(&self, headers: &[(&str, &str)], content: Content) {
        let answer = http::Response::builder();
        let answer =
            headers.iter().fold(answer, |answer, &(name, value)| answer.header(name, value));
        *self.next.lock().unwrap() = Some(answer.body(content).unwrap());
    }
}
