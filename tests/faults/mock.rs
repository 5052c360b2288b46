//! A server that can take its time, and go down and come back at one address.

use std::convert::Infallible;
use std::net::SocketAddr;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};

pub struct Mock(JoinHandle<()>);

impl Mock {
    /// `answer` gets a request's body, and gives a status and a body.
    pub async fn start<F>(
        address: SocketAddr,
        answer: impl Fn(String) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = (u16, String)> + Send,
    {
        let listener = TcpListener::bind(address).await.unwrap();
        let service = service_fn(move |request: http::Request<Incoming>| {
            let answer = answer.clone();
            async move {
                let asked = request.collect().await.unwrap_or_default().to_bytes();
                let (status, body) = answer(String::from_utf8_lossy(&asked).into()).await;
                Ok::<_, Infallible>(http::Response::builder().status(status).body(body).unwrap())
            }
        });
        Self(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let stream = TokioIo::new(stream);
                connections.spawn(http1::Builder::new().serve_connection(stream, service.clone()));
            }
        }))
    }

    /// Closes its port and its connections.
    pub async fn stop(&mut self) {
        self.0.abort();
        drop((&mut self.0).await);
    }
}
