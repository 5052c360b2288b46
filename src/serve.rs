//! The doors, and the life of the process around them.

mod admin;
pub mod answer;
mod backpressure;
mod ext_authz;
pub mod follow;
pub mod front;
pub mod listener;
pub mod portal;
mod proxy;
mod supervisor;
mod webhook;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use self::ext_authz::ExtAuthz;
use self::listener::Listener;
use self::proxy::Proxy;
use self::supervisor::Supervisor;
use crate::base::clock::Clock;
use crate::base::files::Files;
use crate::config::{Address, Reloader, Snapshot, Watcher};
use crate::gate::Gate;

/// A running gate with its listeners.
pub struct Sidecar {
    pub ext_authz: Address,
    pub admin: Address,
    pub proxy: Option<Address>,
    pub portal: Option<Address>,
    health: Arc<Health>,
    watcher: Watcher,
    stop: watch::Sender<()>,
    /// Tasks that a drain waits for.
    frontends: Supervisor,
    /// Tasks that keep running during a drain.
    background_tasks: Supervisor,
}

impl Sidecar {
    /// `pin` is the URL of the one server that every check is for.
    pub fn start(
        path: PathBuf,
        snapshot: Snapshot,
        files: Files,
        pin: Option<String>,
    ) -> Result<Self, String> {
        let bind = |address: &Option<Address>| address.as_ref().map(Listener::bind).transpose();
        let fronts = [bind(&snapshot.settings.proxy)?, bind(&snapshot.settings.portal)?];
        Self::start_with(path, (snapshot, files), pin, fronts)
    }

    /// For a proxy and a portal whose ports had to be known before the config was written.
    pub fn start_with(
        path: PathBuf,
        (snapshot, files): (Snapshot, Files),
        pin: Option<String>,
        [proxy, portal]: [Option<Listener>; 2],
    ) -> Result<Self, String> {
        check_pin(&snapshot, pin.as_deref())?;
        let snapshot = Arc::new(snapshot);
        let (door, admin) = (
            Listener::bind(&snapshot.settings.ext_authz)?,
            Listener::bind(&snapshot.settings.admin)?,
        );
        let [proxy_address, portal_address] =
            [&proxy, &portal].map(|listener| listener.as_ref().map(Listener::address));
        let (ext_authz, admin_address) = (door.address(), admin.address());
        let gate = Arc::new(Gate::open(Arc::clone(&snapshot), Clock::system())?);
        let health = Arc::new(Health { gate: Arc::clone(&gate), draining: false.into() });

        let (stop, mut frontends) = (watch::Sender::new(()), Supervisor::default());
        let stopped = || {
            let mut stop = stop.subscribe();
            async move { stop.changed().await }
        };
        frontends.spawn("webhook sender", webhook::serve(Arc::clone(&gate), stopped()));
        frontends.spawn(
            "ext_authz listener",
            ExtAuthz::new(Arc::clone(&health), pin.clone()).serve(door, stopped()),
        );
        if let Some(listener) = proxy {
            frontends.spawn("proxy listener", Proxy::serve(Arc::clone(&gate), listener, stopped()));
        }
        if let Some(listener) = portal {
            frontends
                .spawn("portal listener", portal::serve(Arc::clone(&gate), listener, stopped()));
        }
        let mut background_tasks = Supervisor::default();
        background_tasks.spawn("maintenance task", run_maintenance(Arc::clone(&gate)));
        background_tasks
            .spawn("admin listener", admin::spawn(admin, Arc::clone(&health))?.map(drop));
        tracing::info!(
            %ext_authz,
            admin = %admin_address,
            proxy = proxy_address.as_ref().map(ToString::to_string),
            portal = portal_address.as_ref().map(ToString::to_string),
            revision = snapshot.revision,
            version = env!("CARGO_PKG_VERSION"),
            "listening"
        );
        let install = move |snapshot: Arc<Snapshot>| {
            check_pin(&snapshot, pin.as_deref()).and_then(|()| gate.install(snapshot))
        };
        let watcher = Reloader { path, files, current: snapshot, install }
            .spawn()
            .map_err(|error| error.to_string())?;
        Ok(Self {
            ext_authz,
            admin: admin_address,
            proxy: proxy_address,
            portal: portal_address,
            health,
            watcher,
            stop,
            frontends,
            background_tasks,
        })
    }

    /// Serves until SIGTERM or SIGINT, and then drains. If a listener or another required task
    /// ends first, it drains and returns an error, so that the process is restarted.
    pub async fn run(mut self, mut signals: Signals) -> Result<(), String> {
        let failed_task = loop {
            tokio::select! {
                _ = signals.hang_up.recv() => self.watcher.reload_now(),
                _ = signals.terminate.recv() => break None,
                _ = signals.interrupt.recv() => break None,
                name = self.frontends.wait_for_exit() => break Some(name),
                name = self.background_tasks.wait_for_exit() => break Some(name),
            }
        };
        let failure = failed_task.map(|name| format!("the {name} stopped unexpectedly"));
        if let Some(cause) = &failure {
            tracing::error!(cause, "shutting down");
        }
        self.drain().await;
        failure.map_or(Ok(()), Err)
    }

    /// Finishes the checks under way, and writes the last of the audit log.
    pub async fn drain(mut self) {
        tracing::info!("draining");
        self.health.draining.store(true, Ordering::Relaxed);
        let settings = self.health.gate.snapshot().settings.clone();
        tokio::time::sleep(settings.drain_delay).await;
        drop(self.stop);
        if tokio::time::timeout(settings.drain_timeout + CLOSE_TIMEOUT, self.frontends.join_all())
            .await
            .is_err()
        {
            tracing::warn!("connections are still open; closing them");
        }
        self.health.gate.close().await;
        tracing::info!("stopped");
    }
}

/// Taken before anything listens, so that an early signal still drains.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Signals {
    pub fn take() -> Result<Self, String> {
        let take = |kind| signal(kind).map_err(|error| format!("cannot handle signals: {error}"));
        // A write past `ulimit -f` would end the process. With a handler it fails, as on a full disk.
        drop(take(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
        Ok(Self {
            terminate: take(SignalKind::terminate())?,
            interrupt: take(SignalKind::interrupt())?,
            hang_up: take(SignalKind::hangup())?,
        })
    }
}

/// The stages of a listener's shutdown, in order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Serving,
    /// Calls in flight may finish. Streams that no result ends are closed.
    Draining,
    /// `drain_timeout` has passed.
    Closing,
}

struct Health {
    gate: Arc<Gate>,
    draining: AtomicBool,
}

impl Health {
    fn readiness(&self) -> Result<(), &'static str> {
        (!self.draining.load(Ordering::Relaxed)).ok_or("draining")?;
        self.gate.readiness()
    }
}

fn check_pin(snapshot: &Snapshot, pin: Option<&str>) -> Result<(), String> {
    pin.map_or(Ok(()), |pin| snapshot.servers.named(pin).map(drop))
}

async fn run_maintenance(gate: Arc<Gate>) {
    loop {
        gate.maintain();
        tokio::time::sleep(MAINTENANCE_INTERVAL).await;
    }
}

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(100);
/// How long the calls that outlast `drain_timeout` get to record their outcome.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
