//! `/healthz`, `/readyz` and `/metrics`, on a thread of their own so that a scrape delays no check.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::Health;
use super::front::BUFFER_BYTES;
use super::listener::Listener;
use crate::base::metrics;

/// Serves until the returned receiver is dropped. The receiver completes if the listener fails.
pub(super) fn spawn(
    listener: Listener,
    health: Arc<Health>,
) -> Result<oneshot::Receiver<()>, String> {
    let (mut exit_sender, exit_receiver) = oneshot::channel();
    let stopped = async move { exit_sender.closed().await };
    let mut open = VecDeque::<JoinHandle<_>>::new();
    let serving = listener.accept_until(stopped, move |connection| {
        // The oldest makes room, so that idle connections cannot keep a health check out.
        open.retain(|task| !task.is_finished());
        if let Some(oldest) = (open.len() >= MAX_CONNECTIONS).then(|| open.pop_front()).flatten() {
            oldest.abort();
        }
        let health = Arc::clone(&health);
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &health)))
        });
        open.push_back(tokio::spawn(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .max_buf_size(BUFFER_BYTES)
                .serve_connection(TokioIo::new(connection), service),
        ));
    });
    let run = move || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map(|runtime| runtime.block_on(serving))
    };
    std::thread::Builder::new()
        .name("admin".into())
        .spawn(run)
        .map_err(|error| format!("cannot start the admin thread: {error}"))?;
    Ok(exit_receiver)
}

fn answer(path: &str, health: &Health) -> Response<String> {
    let body = match path {
        "/healthz" => Ok("ok\n".to_owned()),
        "/readyz" => health
            .readiness()
            .map(|()| "ready\n".to_owned())
            .map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause.to_owned())),
        "/metrics" => metrics::render()
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        _ => Err((StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics".to_owned())),
    };
    let (status, body) =
        body.map_or_else(|(status, cause)| (status, cause + "\n"), |body| (StatusCode::OK, body));
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}

const MAX_CONNECTIONS: usize = 256;
