//! Keeps an issuer's keys current: in the background, and at once for a key not seen before.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use prometheus::IntCounterVec;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::jws::{Algorithm, Jws};
use super::keys::{KeyMark, KeySet};
use super::link::{Link, LinkSettings};
use crate::base::clock::{Time, seconds};
use crate::base::metrics;
use crate::denial::{Denial, Reason};

pub struct KeySource {
    current: ArcSwap<KeySet>,
    usable_until: AtomicI64,
    remote: Option<Remote>,
}

/// Where keys are fetched from. A reload keeps the source whose settings are unchanged.
#[derive(Clone, PartialEq)]
pub struct RemoteSettings {
    /// To the key set, or for discovery to the issuer.
    pub link: LinkSettings,
    pub discover: bool,
    pub refresh: Duration,
    pub max_stale: Duration,
}

struct Remote {
    settings: RemoteSettings,
    link: Link,
    /// Held for the length of a fetch.
    fetching: Arc<Mutex<()>>,
    attempted_at: AtomicI64,
    /// When a caller last made us fetch a key that turned out not to exist.
    misled_at: AtomicI64,
    failing: AtomicBool,
}

impl KeySource {
    pub fn fixed(keys: KeySet) -> Self {
        Self { current: ArcSwap::from_pointee(keys), usable_until: i64::MAX.into(), remote: None }
    }

    pub fn remote(settings: RemoteSettings) -> Result<Self, String> {
        let link = Link::new(settings.link.clone());
        link.check(settings.link.url.as_str())?;
        link.client()?;
        let remote = Remote {
            link,
            settings,
            fetching: Arc::default(),
            attempted_at: 0.into(),
            misled_at: 0.into(),
            failing: false.into(),
        };
        Ok(Self { usable_until: 0.into(), remote: Some(remote), ..Self::fixed(KeySet::default()) })
    }

    pub fn has_settings(&self, settings: &RemoteSettings) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.settings == *settings)
    }

    pub fn is_usable(&self, now: Time) -> bool {
        now.unix() < self.usable_until.load(Ordering::Acquire)
    }

    /// Whether a token that was verified by this key may still be believed.
    pub fn still_vouches(&self, key: KeyMark, now: Time) -> bool {
        self.current.load().has(key) && self.is_usable(now)
    }

    /// For a key that verified a token earlier, perhaps on a replica whose keys are newer.
    pub async fn check_published(self: &Arc<Self>, key: KeyMark, now: Time) -> Result<(), Denial> {
        if let Some(remote) = self.remote.as_ref().filter(|_| !self.still_vouches(key, now)) {
            let turn = Arc::clone(&remote.fetching).lock_owned().await;
            if remote.attempted_at.load(Ordering::Acquire) < now.unix() {
                drop(tokio::spawn(Arc::clone(self).refresh(turn, now)).await);
            }
        }
        self.is_usable(now).ok_or(Reason::KeysUnavailable)?;
        Reason::TokenKeyUnknown.unless(self.still_vouches(key, now))
    }

    /// Verifies a signature, and returns the key that did.
    pub async fn verify(
        self: &Arc<Self>,
        jws: &Jws<'_>,
        id: Option<&str>,
        algorithm: Algorithm,
        now: Time,
    ) -> Result<KeyMark, Denial> {
        let attempt = || {
            let published =
                self.is_usable(now).then(|| self.current.load()).ok_or(Reason::KeysUnavailable)?;
            let mut candidates = published.candidates(id, algorithm).peekable();
            candidates.peek().ok_or(Reason::TokenKeyUnknown)?;
            let signer = candidates.find(|(key, _)| jws.is_signed_by(key));
            signer.map(|(_, mark)| mark).ok_or(Reason::TokenSignatureInvalid)
        };
        let seen = self.current.load_full();
        let (first, remote) = match (attempt(), &self.remote) {
            (Err(reason), Some(remote))
                if !self.is_usable(now) || !id.is_some_and(|id| seen.has_id(id)) =>
            {
                (reason, remote)
            }
            (result, _) => return Ok(result?),
        };

        let refreshed = tokio::time::timeout(WAIT_FOR_FETCH, async {
            let turn = Arc::clone(&remote.fetching).lock_owned().await;
            let throttled =
                (now.unix() - remote.misled_at.load(Ordering::Acquire)).abs() < QUIET_SECONDS;
            // A fetch that was already under way may have been too early for this key.
            if throttled || (!Arc::ptr_eq(&seen, &self.current.load()) && attempt().is_ok()) {
                return None;
            }
            // Throttle first, so that a caller who hangs up cannot skip it.
            remote.misled_at.store(now.unix(), Ordering::Release);
            // The fetch is a task of its own, and ends even if this caller gives up.
            tokio::spawn(Arc::clone(self).refresh(turn, now)).await.ok()
        });
        let timely = refreshed.await;
        let result = if Arc::ptr_eq(&seen, &self.current.load()) { Err(first) } else { attempt() };
        match result {
            Ok(_) if matches!(timely, Ok(Some(_))) => remote.misled_at.store(0, Ordering::Release),
            // While the issuer is out of reach, an unknown key may well be a real one.
            Err(Reason::TokenKeyUnknown)
                if timely.is_err() || remote.failing.load(Ordering::Acquire) =>
            {
                return Err(Reason::KeysUnavailable.into());
            }
            Ok(_) | Err(_) => {}
        }
        Ok(result?)
    }

    /// Starts a background fetch if one is due.
    pub fn refresh_if_due(self: &Arc<Self>, now: Time) {
        let Some(remote) = &self.remote else { return };
        let interval = seconds(remote.settings.refresh);
        let interval = if remote.failing.load(Ordering::Acquire) {
            interval.min(QUIET_SECONDS)
        } else {
            interval
        };
        if (now.unix() - remote.attempted_at.load(Ordering::Acquire)).abs() >= interval
            && let Ok(turn) = Arc::clone(&remote.fetching).try_lock_owned()
        {
            tokio::spawn(Arc::clone(self).refresh(turn, now));
        }
    }

    async fn refresh(self: Arc<Self>, _turn: OwnedMutexGuard<()>, now: Time) {
        let Some(remote) = &self.remote else { return };
        remote.attempted_at.store(now.unix(), Ordering::Release);
        let fetched = remote.fetch().await;
        remote.failing.store(fetched.is_err(), Ordering::Release);
        FETCHES.with_label_values(&[if fetched.is_ok() { "ok" } else { "failed" }]).inc();
        match fetched {
            Ok(keys) => {
                if keys.is_empty() {
                    let issuer = &remote.settings.link.issuer;
                    tracing::warn!(issuer, "the JWKS is empty, so no signature verifies");
                }
                self.current.store(Arc::new(keys));
                self.usable_until
                    .store(now.unix() + seconds(remote.settings.max_stale), Ordering::Release);
            }
            Err(cause) => {
                tracing::warn!(
                    issuer = remote.settings.link.issuer,
                    cause,
                    "cannot fetch keys; the last good set stays"
                );
            }
        }
    }
}

impl Remote {
    async fn fetch(&self) -> Result<KeySet, String> {
        let url = match self.settings.discover {
            true => self.link.endpoint("jwks_uri").await?,
            false => self.settings.link.url.clone(),
        };
        KeySet::parse(&self.link.get(&url).await?, &self.settings.link.issuer)
            .map_err(|cause| format!("{url}: {cause}"))
    }
}

static FETCHES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters("toolgate_key_fetches_total", "Fetches of an issuer's key set.", &["result"])
});

/// Shorter than the ext_authz timeout in the shipped Envoy config.
const WAIT_FOR_FETCH: Duration = Duration::from_millis(1500);
const QUIET_SECONDS: i64 = 5;
