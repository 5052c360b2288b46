//! An HTTP client whose connections have a maximum age.
//!
//! reqwest reuses a busy connection indefinitely, so it would never notice that a host name has
//! moved. Replacing the client replaces its connection pool.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use reqwest::{Client, ClientBuilder};

use super::{MAX_CONNECTION_AGE, causes};

/// Builds its client at first use, and again every [`MAX_CONNECTION_AGE`] while it is in use.
pub struct RotatingClient(Arc<Shared>);

struct Shared {
    configure: Box<dyn Fn() -> Result<ClientBuilder, String> + Send + Sync>,
    /// The client, and when its last replacement started.
    current: Mutex<Option<(Client, Instant)>>,
}

impl RotatingClient {
    pub fn new(
        configure: impl Fn() -> Result<ClientBuilder, String> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Shared { configure: Box::new(configure), current: Mutex::new(None) }))
    }

    /// Returns the current client. If the first build fails, the next call tries again.
    pub fn get_client(&self) -> Result<Client, String> {
        let mut current = self.0.current.lock();
        let (client, rotated_at) = match &mut *current {
            Some(current) => current,
            None => current.insert((self.0.build_client()?, Instant::now())),
        };
        if rotated_at.elapsed() >= MAX_CONNECTION_AGE {
            *rotated_at = Instant::now();
            // Loading the system's root certificates takes tens of milliseconds.
            let shared = Arc::clone(&self.0);
            tokio::task::spawn_blocking(move || shared.replace_client());
        }
        Ok(client.clone())
    }
}

impl Shared {
    fn build_client(&self) -> Result<Client, String> {
        let builder = (self.configure)()?.pool_idle_timeout(MAX_CONNECTION_AGE);
        builder.build().map_err(|error| causes(&error))
    }

    fn replace_client(&self) {
        match self.build_client() {
            Ok(client) => *self.current.lock() = Some((client, Instant::now())),
            Err(cause) => tracing::warn!(cause, "cannot replace an HTTP client; reusing it"),
        }
    }
}
