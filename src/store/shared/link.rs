//! The connection to the shared store, kept up in the background so that no check waits for one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::RwLock;
use prometheus::{Histogram, IntCounterVec};
use redis::{Cmd, FromRedisValue, RedisError};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::server::{Connection, Server};
use crate::base::http::MAX_CONNECTION_AGE;
use crate::base::metrics;
use crate::denial::{Denial, Reason};

pub(super) struct Link {
    pub server: Server,
    /// Told of a new connection, and of a loss of data: either is a reason to look at every ledger.
    pub renewed: Notify,
    connection: RwLock<Option<Connection>>,
    suspect: Notify,
    is_failover_possible: AtomicBool,
}

/// But for `NoScript` and `OutOfMemory`, the call may have taken effect.
#[derive(Clone, Debug, thiserror::Error)]
pub(in crate::store) enum Failure {
    #[error("not connected")]
    Disconnected,
    #[error("no answer in time")]
    Late,
    #[error("the script is not loaded")]
    NoScript,
    #[error("out of memory")]
    OutOfMemory,
    #[error("{0}")]
    Other(String),
}

impl Link {
    pub fn new(server: Server) -> Self {
        for cause in ["disconnected", "timeout", "error"] {
            FAILURES.with_label_values(&[cause]);
        }
        let (renewed, suspect) = (Notify::new(), Notify::new());
        Self {
            server,
            renewed,
            connection: RwLock::default(),
            suspect,
            is_failover_possible: false.into(),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.connection.read().is_some()
    }

    /// Connects anew whenever background work fails, which also follows a name to its new primary.
    pub async fn keep(self: Arc<Self>) {
        let mut outage = Outage::new("cannot connect to the store");
        loop {
            let connected = self.server.connect().await.map_err(Failure::Other);
            match outage.log(&self.server, connected) {
                Some(connection) => {
                    *self.connection.write() = Some(connection);
                    self.renewed.notify_one();
                    self.refresh_until_suspect().await;
                }
                // The node in the URL may be the only one that is down, and this knows the others.
                None if self.server.cluster && self.is_connected() => self.suspect.notified().await,
                None => *self.connection.write() = None,
            }
            sleep(RETRY_EVERY).await;
        }
    }

    pub fn set_failover_possible(&self, is_possible: bool) {
        self.is_failover_possible.store(is_possible, Ordering::Relaxed);
    }

    /// Replaces a working connection periodically, since the server's name may lead to a new
    /// primary while the former one still accepts writes. Returns when background work fails.
    async fn refresh_until_suspect(&self) {
        if self.server.cluster {
            // A Cluster's client follows the topology by itself.
            return self.suspect.notified().await;
        }
        let mut connected_at = Instant::now();
        while timeout(REFRESH_INTERVAL, self.suspect.notified()).await.is_err() {
            let is_due = connected_at.elapsed() >= MAX_CONNECTION_AGE
                || self.is_failover_possible.load(Ordering::Relaxed);
            if is_due && let Ok(connection) = self.server.connect().await {
                *self.connection.write() = Some(connection);
                self.renewed.notify_one();
                connected_at = Instant::now();
            }
        }
    }

    pub async fn call<T: FromRedisValue>(
        &self,
        command: &Cmd,
        deadline: Instant,
    ) -> Result<T, Failure> {
        let (connection, began) = (self.connection.read().clone(), Instant::now());
        let answer = match connection {
            None => Err(Failure::Disconnected),
            Some(_) if began >= deadline => Err(Failure::Late),
            Some(mut connection) => {
                let answer = timeout_at(deadline, connection.query(command)).await;
                LATENCY.observe(began.elapsed().as_secs_f64());
                answer.map_or(Err(Failure::Late), |answer| {
                    answer.map_err(|error| self.failure(&error))
                })
            }
        };
        answer.inspect_err(|failure| {
            let cause = match failure {
                Failure::NoScript | Failure::OutOfMemory => return,
                Failure::Disconnected => "disconnected",
                Failure::Late => "timeout",
                Failure::Other(_) => "error",
            };
            FAILURES.with_label_values(&[cause]).inc();
        })
    }

    fn failure(&self, error: &RedisError) -> Failure {
        match error.code() {
            Some("NOSCRIPT") => Failure::NoScript,
            Some("OOM") => Failure::OutOfMemory,
            Some("MOVED") if !self.server.cluster => {
                Failure::Other("it is a Cluster; set `cluster: true`".into())
            }
            _ => Failure::Other(error.to_string()),
        }
    }
}

impl From<Failure> for Denial {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::OutOfMemory => Reason::StoreFull.because("the shared store is out of memory"),
            Failure::Late => Reason::StoreUnavailable.because("the shared store was too slow"),
            _ => Reason::StoreUnavailable.because("the shared store cannot be reached"),
        }
    }
}

/// Logs the failures of a repeated task now and then, and their end once.
pub(super) struct Outage {
    message: &'static str,
    logged: Option<Instant>,
}

impl Outage {
    pub fn new(message: &'static str) -> Self {
        Self { message, logged: None }
    }

    /// After a failure the link connects anew.
    pub fn note<T>(&mut self, link: &Link, result: Result<T, Failure>) -> Option<T> {
        match &result {
            // The link is at it already, and logs the cause.
            Err(Failure::Disconnected) => return None,
            Err(_) => link.suspect.notify_one(),
            Ok(_) => {}
        }
        self.log(&link.server, result)
    }

    pub fn log<T>(&mut self, store: &Server, result: Result<T, Failure>) -> Option<T> {
        match &result {
            Ok(_) if self.logged.take().is_some() => {
                tracing::info!(%store, after = self.message, "recovered");
            }
            Err(cause) if self.logged.is_none_or(|logged| logged.elapsed() > LOG_EVERY) => {
                tracing::error!(%store, %cause, "{}", self.message);
                self.logged = Some(Instant::now());
            }
            _ => {}
        }
        result.ok()
    }
}

static LATENCY: LazyLock<Histogram> = LazyLock::new(|| {
    metrics::latency("toolgate_store_call_seconds", "Round trips to the shared store.")
});
static FAILURES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Calls to the shared store that failed.";
    metrics::counters("toolgate_store_failures_total", help, &["cause"])
});

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_millis(200);
const LOG_EVERY: Duration = Duration::from_secs(30);
