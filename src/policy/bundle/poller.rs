//! Polls a bundle server, and replaces the active policy whenever it has a new, valid bundle.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use http::StatusCode;
use http::header::{ETAG, IF_NONE_MATCH};
use prometheus::{IntCounterVec, IntGauge};
use reqwest::redirect;
use tokio::sync::Mutex;
use url::Url;

use super::stored::{Download, STORED_BUNDLE_FILE};
use super::{Requirements, archive};
use crate::base::crypto::Digest;
use crate::base::http::RotatingClient;
use crate::base::problems::{Problem, Problems};
use crate::base::{http as outbound, metrics};
use crate::policy::config::BuildContext;
use crate::policy::program::{Program, Settings};
use crate::policy::source::PolicySource;
use crate::policy::{Policy, Provider};

pub struct Endpoint {
    client: RotatingClient,
    url: Url,
    token: Option<String>,
    poll_interval: Duration,
}

pub struct Poller {
    endpoint: Endpoint,
    requirements: Requirements,
    settings: Settings,
    stored_path: PathBuf,
    program: ArcSwapOption<Program>,
    /// The archive of `program`. `None` while `program` is left over from an earlier config.
    accepted: ArcSwapOption<Download>,
    /// Held during a poll.
    state: Arc<Mutex<PollState>>,
}

#[derive(Default)]
struct PollState {
    next_poll: Option<Instant>,
    /// The last archive that was rejected and the cause, so that it is not compiled again.
    rejected: Option<(Digest, String)>,
    /// The download that is known to be in `state_dir`.
    stored: Option<Arc<Download>>,
    last_error: Option<String>,
}

#[derive(Clone, Copy)]
enum PollResult {
    Activated,
    Unchanged,
}

impl Endpoint {
    pub fn new(
        url: Url,
        token: Option<&str>,
        ca_pem: Option<&str>,
        poll_interval: Duration,
    ) -> Result<Self, String> {
        let (client_url, ca_pem) = (url.clone(), ca_pem.map(str::to_owned));
        let client = RotatingClient::new(move || {
            let builder = outbound::client(&client_url, ca_pem.as_deref(), DOWNLOAD_TIMEOUT)?;
            let builder = builder.connect_timeout(STALL_TIMEOUT).read_timeout(STALL_TIMEOUT);
            // `Referer` would reveal the query of a presigned URL.
            Ok(builder.redirect(build_redirect_policy(&client_url)).referer(false))
        });
        client.get_client()?;
        let token = token.map(str::trim).filter(|token| !token.is_empty()).map(str::to_owned);
        Ok(Self { client, url, token, poll_interval })
    }

    /// Returns `None` if the server's bundle still has `etag`.
    async fn fetch(
        &self,
        etag: Option<&str>,
        max_bytes: usize,
    ) -> Result<Option<Download>, String> {
        let mut request = self.client.get_client()?.get(self.url.clone());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if let Some(etag) = etag {
            request = request.header(IF_NONE_MATCH, etag);
        }
        let response =
            request.send().await.map_err(|error| outbound::causes(&error.without_url()))?;
        match response.status() {
            StatusCode::NOT_MODIFIED if etag.is_some() => return Ok(None),
            StatusCode::OK => {}
            status => return Err(format!("the server responded with status {status}")),
        }
        let etag =
            response.headers().get(ETAG).and_then(|etag| Some(etag.to_str().ok()?.to_owned()));
        let archive = outbound::body(response, max_bytes).await?;
        Ok(Some(Download { url_digest: self.compute_url_digest(), etag, archive }))
    }

    fn compute_url_digest(&self) -> Digest {
        Digest::of(self.url.as_str().as_bytes())
    }

    /// The URL without its user information and query, which may be credentials.
    fn format_public_url(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path()
    }
}

impl Poller {
    /// Until it has a bundle of its own, the poller keeps the previous config's policy active.
    pub fn new(
        endpoint: Endpoint,
        requirements: Requirements,
        settings: Settings,
        context: &BuildContext<'_>,
    ) -> Self {
        Self {
            endpoint,
            requirements,
            settings,
            stored_path: context.state_dir.join(STORED_BUNDLE_FILE),
            program: context.previous.and_then(Policy::program).into(),
            accepted: ArcSwapOption::empty(),
            state: Arc::default(),
        }
    }

    /// Activates the last good bundle from this URL, after verifying it under the current config.
    pub fn load_copy(&self, context: &BuildContext<'_>) -> Result<(), String> {
        let format_error =
            |cause| format!("the bundle in `{}` is not used: {cause}", self.stored_path.display());
        let in_memory = match context.previous.map(|policy| &policy.provider) {
            Some(Provider::Polled(previous)) => previous.accepted.load_full(),
            _ => None,
        };
        let download = match in_memory {
            Some(download) => Some(download),
            None => Download::read(&self.stored_path)
                .map_err(|error| format_error(error.to_string()))?
                .map(Arc::new),
        };
        match download.filter(|download| download.url_digest == self.endpoint.compute_url_digest())
        {
            Some(download) => self.activate(download).map(drop).map_err(format_error),
            None => Ok(()),
        }
    }

    pub fn program(&self) -> Option<Arc<Program>> {
        self.program.load_full()
    }

    /// Returns the text of the active bundle, if there is one.
    pub fn read_source(&self) -> Result<Option<PolicySource>, String> {
        self.accepted.load_full().map(|download| self.unpack(&download)).transpose()
    }

    pub fn poll_if_due(self: &Arc<Self>) {
        let Ok(mut state) = Arc::clone(&self.state).try_lock_owned() else { return };
        if state.next_poll.is_some_and(|time| Instant::now() < time) {
            return;
        }
        let poller = Arc::clone(self);
        tokio::spawn(async move {
            let result = poller.update(&mut state).await;
            // Only this task is left if a reload has replaced the poller, and it must not store.
            if Arc::strong_count(&poller) == 1 {
                return;
            }
            poller.report(result, &mut state);
            poller.store(&mut state).await;
            let mut interval = poller.endpoint.poll_interval;
            if poller.accepted.load().is_none() {
                interval = interval.min(FIRST_BUNDLE_RETRY_INTERVAL);
            }
            state.next_poll = Some(Instant::now() + interval);
        });
    }

    /// Polls once, without storing or logging.
    pub async fn download(self: &Arc<Self>) -> Result<(), String> {
        let result = self.update(&mut *self.state.lock().await).await;
        result.map(drop).map_err(|cause| {
            format!("cannot load the bundle `{}`: {cause}", self.endpoint.format_public_url())
        })
    }

    async fn update(self: &Arc<Self>, state: &mut PollState) -> Result<PollResult, String> {
        // A rejected bundle's `ETag` is never sent: a file that was still being written may keep it.
        let accepted = self.accepted.load_full();
        let etag = accepted.as_ref().and_then(|accepted| accepted.etag.as_deref());
        let Some(download) =
            self.endpoint.fetch(etag, self.requirements.max_bytes).await?.map(Arc::new)
        else {
            return Ok(PollResult::Unchanged);
        };
        if let Some(accepted) = accepted.filter(|accepted| accepted.archive == download.archive) {
            if accepted.etag != download.etag {
                self.accepted.store(Some(download));
            }
            return Ok(PollResult::Unchanged);
        }
        let (poller, mut rejected) = (Arc::clone(self), state.rejected.take());
        let task = tokio::task::spawn_blocking(move || {
            let digest = Digest::of(&download.archive);
            let result = match rejected.take_if(|(rejected_digest, _)| *rejected_digest == digest) {
                Some((_, cause)) => Err(cause),
                None => poller.activate(download),
            };
            result.map_err(|cause| (digest, cause))
        });
        match task.await.map_err(|error| error.to_string())? {
            Ok(warnings) => {
                warnings.iter().for_each(|problem| tracing::warn!(%problem, "bundle"));
                Ok(PollResult::Activated)
            }
            Err(rejection) => Err(state.rejected.insert(rejection).1.clone()),
        }
    }

    /// Returns the warnings about the policy.
    fn activate(&self, download: Arc<Download>) -> Result<Vec<Problem>, String> {
        let mut problems = Problems::new(self.endpoint.format_public_url().as_ref());
        let program = Program::compile(&self.unpack(&download)?, &self.settings, &mut problems);
        let program =
            program.filter(|_| !problems.has_errors()).ok_or_else(|| problems.to_string())?;
        self.program.store(Some(Arc::new(program)));
        self.accepted.store(Some(download));
        Ok(problems.list().to_vec())
    }

    fn unpack(&self, download: &Download) -> Result<PolicySource, String> {
        let origin = self.endpoint.format_public_url();
        archive::unpack(&download.archive, self.requirements.max_bytes)
            .and_then(|files| {
                files.into_source(origin.as_ref(), self.requirements.verifier.as_ref())
            })
            .map_err(|error| error.to_string())
    }

    /// Logs a failure once, until its cause changes.
    fn report(&self, result: Result<PollResult, String>, state: &mut PollState) {
        let url = self.endpoint.format_public_url();
        let program = self.program();
        let revision = program.as_ref().and_then(|program| program.bundle_revision.as_deref());
        let label = match &result {
            Ok(PollResult::Unchanged) => "unchanged",
            Ok(PollResult::Activated) => {
                tracing::info!(url, revision, "bundle activated");
                "activated"
            }
            Err(cause) => {
                if state.last_error.as_ref() != Some(cause) {
                    let effect = if program.is_some() {
                        "the last good policy stays active"
                    } else {
                        "calls are denied"
                    };
                    tracing::error!(url, cause, revision, "bundle not loaded; {effect}");
                }
                "failed"
            }
        };
        POLLS.with_label_values(&[label]).inc();
        LAST_POLL_OK.set(result.is_ok().into());
        state.last_error = result.err();
    }

    /// Writes the active bundle to `state_dir`. A failed write is retried after the next poll.
    async fn store(&self, state: &mut PollState) {
        let Some(download) = self.accepted.load_full() else { return };
        if state.stored.as_ref().is_some_and(|stored| Arc::ptr_eq(stored, &download)) {
            return;
        }
        let path = self.stored_path.clone();
        let task = tokio::task::spawn_blocking(move || download.write(&path).map(|()| download));
        match task.await.map_err(std::io::Error::from).flatten() {
            Ok(download) => state.stored = Some(download),
            Err(error) => {
                tracing::warn!(%error, path = %self.stored_path.display(), "cannot store the bundle");
            }
        }
    }
}

/// Object stores and release pages redirect. The client drops the token for another origin.
fn build_redirect_policy(url: &Url) -> redirect::Policy {
    let origin = url.origin();
    redirect::Policy::custom(move |attempt| {
        let is_safe = attempt.url().scheme() == "https" || attempt.url().origin() == origin;
        if is_safe && attempt.previous().len() <= MAX_REDIRECTS {
            attempt.follow()
        } else {
            attempt.stop()
        }
    })
}

static POLLS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters(
        "toolgate_policy_bundle_polls_total",
        "Polls of the bundle server.",
        &["result"],
    )
});
static LAST_POLL_OK: LazyLock<IntGauge> = LazyLock::new(|| {
    metrics::gauge(
        "toolgate_policy_bundle_last_poll_ok",
        "0 while the bundle server is unreachable or its bundle is rejected.",
    )
});

const DOWNLOAD_TIMEOUT: Duration = Duration::from_mins(2);
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_BUNDLE_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_REDIRECTS: usize = 5;
