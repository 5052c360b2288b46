//! Starts a connection's requests a few at a time when many come at once.
//!
//! A connection is read again only after the tasks before it have run. If it started all that it
//! read, it would never get ahead of them, and a backlog would grow unseen in Envoy's buffers.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use hyper::rt::Executor;
use parking_lot::Mutex;

use super::MAX_STREAMS;
use crate::gate::{Gate, Waiting};

#[derive(Clone)]
pub(super) struct Intake(Arc<Mutex<Turn>>);

struct Turn {
    gate: Arc<Gate>,
    started: usize,
    held: VecDeque<(BoxFuture<'static, ()>, Waiting)>,
}

impl Intake {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self(Arc::new(Mutex::new(Turn { gate, started: 0, held: VecDeque::new() })))
    }

    /// Runs the connection that has this as its executor.
    pub async fn run<T>(self, connection: impl Future<Output = T>) -> T {
        let mut connection = pin!(connection);
        poll_fn(|context| {
            let polled = connection.as_mut().poll(context);
            let Turn { started, held, .. } = &mut *self.0.lock();
            // Streams that were reset do not count against the connection's limit.
            let excess = held.len().saturating_sub(MAX_STREAMS as usize);
            let due = WHILE_BEHIND.saturating_sub(std::mem::take(started)).max(excess);
            let due = if polled.is_ready() { held.len() } else { due.min(held.len()) };
            held.drain(..due).for_each(|(request, _)| drop(tokio::spawn(request)));
            if !held.is_empty() {
                context.waker().wake_by_ref();
            }
            polled
        })
        .await
    }
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Intake {
    fn execute(&self, request: F) {
        let Turn { gate, started, held } = &mut *self.0.lock();
        if held.is_empty() && *started < AT_ONCE {
            *started += 1;
            tokio::spawn(request);
        } else {
            held.push_back((Box::pin(request), gate.note_waiting()));
        }
    }
}

/// Both are fewer than a full socket holds.
const AT_ONCE: usize = 64;
const WHILE_BEHIND: usize = 32;
