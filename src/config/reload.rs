//! Watches every file that the config names, and loads them again when one changes.
//!
//! It polls, since a watch on an inode goes quiet when Kubernetes swaps a ConfigMap's symlink.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use prometheus::{IntCounterVec, IntGauge};

use super::{Loaded, Snapshot};
use crate::base::files::{Files, PendingWrite, WriteDetector};
use crate::base::metrics;
use crate::base::problems::{Problems, Severity};

pub struct Reloader<F> {
    pub path: PathBuf,
    pub files: Files,
    pub current: Arc<Snapshot>,
    /// Puts a snapshot in force, or says why it cannot be.
    pub install: F,
}

/// Stops the watching when dropped.
pub struct Watcher(mpsc::Sender<()>);

impl Watcher {
    pub fn reload_now(&self) {
        self.0.send(()).unwrap_or(());
    }
}

/// Why the files on disk are not the config in force.
#[derive(Debug, thiserror::Error)]
enum ReloadError {
    #[error(transparent)]
    PendingWrite(#[from] PendingWrite),
    #[error("a file changed while it was being read")]
    ChangedWhileLoading,
    #[error("a file cannot be read")]
    Unreadable(Problems),
    #[error("it has errors")]
    Invalid(Problems),
    #[error("the loader panicked")]
    Panicked,
    #[error("{0}")]
    Install(String),
}

impl ReloadError {
    /// How long to wait before another attempt, unless a file changes first.
    fn retry_delay(&self) -> Duration {
        match self {
            Self::PendingWrite(_) | Self::ChangedWhileLoading => Duration::ZERO,
            Self::Unreadable(_) | Self::Install(_) => Duration::from_secs(1),
            Self::Invalid(_) | Self::Panicked => REMINDER_INTERVAL,
        }
    }

    /// Whether this is a normal step of saving a file, which is reported only if it lasts.
    fn is_in_progress(&self) -> bool {
        self.retry_delay().is_zero()
    }
}

/// Consecutive failed attempts.
struct Failure {
    started_at: Instant,
    retry_at: Instant,
    logged_at: Option<Instant>,
}

/// Loads the config at start-up, after waiting for any of its files that is being written.
pub fn load_when_complete(path: &Path) -> Result<Loaded, String> {
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    let mut loaded = Snapshot::load(path, None);
    let mut detector = WriteDetector::new(&loaded.files);
    let mut has_logged = false;
    loop {
        let error = match check_complete(&mut detector, &loaded.files) {
            Ok(()) => return Ok(loaded),
            Err(error) => error,
        };
        if Instant::now() >= deadline {
            return Err(format!(
                "the config is still incomplete after {STARTUP_TIMEOUT:?}: {error}"
            ));
        }
        if !std::mem::replace(&mut has_logged, true) {
            tracing::warn!(cause = %error, "waiting for the config to be complete");
        }
        std::thread::sleep(POLL_EVERY);
        if loaded.files.changed() {
            detector.read_events();
            loaded = Snapshot::load(path, None);
        }
    }
}

/// The order matters: a writer that finishes between the two checks has changed its file.
fn check_complete(detector: &mut WriteDetector, files: &Files) -> Result<(), ReloadError> {
    detector.check_files(files)?;
    if files.changed() {
        return Err(ReloadError::ChangedWhileLoading);
    }
    Ok(())
}

fn log_problems(problems: &Problems) {
    for problem in problems.list() {
        match problem.severity {
            Severity::Error => tracing::error!(%problem, "config"),
            Severity::Warning => tracing::warn!(%problem, "config"),
        }
    }
}

impl<F: Fn(Arc<Snapshot>) -> Result<(), String> + Send + 'static> Reloader<F> {
    /// Loads on a thread of its own, so that no check waits for it.
    pub fn spawn(self) -> std::io::Result<Watcher> {
        LAST_OK.set(1);
        let (watcher, requests) = mpsc::channel();
        let detector = WriteDetector::new(&self.files);
        std::thread::Builder::new()
            .name("reload".into())
            .spawn(move || self.run(&requests, detector))?;
        Ok(Watcher(watcher))
    }

    fn run(mut self, requests: &mpsc::Receiver<()>, mut detector: WriteDetector) {
        let mut failure = None::<Failure>;
        // Set from an edit until its result is reported, however many attempts that takes.
        let mut is_unreported = false;
        loop {
            let is_requested = match requests.recv_timeout(POLL_EVERY) {
                Ok(()) => true,
                Err(mpsc::RecvTimeoutError::Timeout) => false,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            };
            detector.read_events();
            let is_edited = is_requested || self.files.changed();
            if !is_edited
                && failure.as_ref().is_none_or(|failure| Instant::now() < failure.retry_at)
            {
                continue;
            }
            is_unreported |= is_edited;
            let Err(error) = self.reload(&mut detector) else {
                LAST_OK.set(1);
                RELOADS.with_label_values(&["ok"]).inc();
                tracing::info!(revision = self.current.revision, "config reloaded");
                (failure, is_unreported) = (None, false);
                continue;
            };
            let now = Instant::now();
            let failure =
                failure.get_or_insert(Failure { started_at: now, retry_at: now, logged_at: None });
            failure.retry_at = now + error.retry_delay();
            if error.is_in_progress() && now - failure.started_at < WRITE_GRACE_PERIOD {
                continue;
            }
            let is_new_result = !error.is_in_progress() && std::mem::take(&mut is_unreported);
            if is_new_result || failure.logged_at.is_none_or(|time| now - time >= REMINDER_INTERVAL)
            {
                failure.logged_at = Some(now);
                self.report_failure(&error);
            }
        }
    }

    fn report_failure(&self, error: &ReloadError) {
        if let ReloadError::Unreadable(problems) | ReloadError::Invalid(problems) = error {
            log_problems(problems);
        }
        tracing::error!(
            cause = %error,
            revision = self.current.revision,
            "config not reloaded; the last good one stays in force"
        );
        LAST_OK.set(0);
        RELOADS.with_label_values(&["failed"]).inc();
    }

    fn reload(&mut self, detector: &mut WriteDetector) -> Result<(), ReloadError> {
        let load = AssertUnwindSafe(|| Snapshot::load(&self.path, Some(&self.current)));
        let Loaded { snapshot, problems, files } =
            catch_unwind(load).map_err(|_| ReloadError::Panicked)?;
        self.files = files;
        // A writer may close the file between its parts.
        std::thread::sleep(SETTLE);
        check_complete(detector, &self.files)?;
        let Some(snapshot) = snapshot else {
            if self.files.has_read_error() {
                return Err(ReloadError::Unreadable(problems));
            }
            return Err(ReloadError::Invalid(problems));
        };
        self.install(snapshot).map_err(ReloadError::Install)?;
        log_problems(&problems);
        Ok(())
    }

    fn install(&mut self, mut snapshot: Snapshot) -> Result<(), String> {
        if snapshot.settings.uses_tls != self.current.settings.uses_tls {
            return Err("turning `tls` or `ext_authz_tls` on or off needs a restart".into());
        }
        if snapshot.settings != self.current.settings {
            tracing::warn!(
                "changes to `listen`, `audit`, `store`, `state_dir`, `memory_limit_mib` and `proof_capacity` take effect at the next start"
            );
            snapshot.settings = self.current.settings.clone();
        }
        let snapshot = Arc::new(snapshot);
        (self.install)(Arc::clone(&snapshot))?;
        let old = std::mem::replace(&mut self.current, snapshot);
        // Freeing a large catalog takes a while, which must not fall to the last check that used it.
        for _ in (0..100).take_while(|_| Arc::strong_count(&old) > 1) {
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

static RELOADS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters(
        "toolgate_config_reloads_total",
        "Attempts to reload the config.",
        &["result"],
    )
});
static LAST_OK: LazyLock<IntGauge> = LazyLock::new(|| {
    metrics::gauge(
        "toolgate_config_last_reload_ok",
        "0 while the files on disk are not the config in force.",
    )
});

const POLL_EVERY: Duration = Duration::from_millis(250);
/// How long a write may be in progress before the reload is reported as failed.
const WRITE_GRACE_PERIOD: Duration = Duration::from_secs(3);
/// How often a failure that persists is logged again.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);
const SETTLE: Duration = Duration::from_millis(150);
