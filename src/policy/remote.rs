//! Asks a running OPA, over its REST API.

mod listing;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::RequestBuilder;
use tokio::sync::{Mutex, Semaphore};
use url::Url;

use self::listing::{Listing, ListingOptions};
use super::program::Settings;
use super::{Evaluation, RuleValues};
use crate::base::http::{self as outbound, RotatingClient};
use crate::base::json::Json;
use crate::denial::{Denial, Reason};

pub struct Remote {
    client: RotatingClient,
    decision_url: Url,
    /// The rule of the package that allows a call.
    rule: String,
    policies_url: Url,
    listing_options: ListingOptions,
    listing: ArcSwapOption<Listing>,
    /// When the policies are to be listed again; held while they are listed.
    next_listing: Arc<Mutex<Option<Instant>>>,
    /// Each question takes a connection, and a slow OPA must not take all descriptors.
    turns: Semaphore,
    timeout: Duration,
}

impl Remote {
    pub fn new(
        url: &str,
        token: Option<&str>,
        ca_pem: Option<&str>,
        declared_keys: Option<Vec<String>>,
        settings: &Settings,
    ) -> Result<Self, String> {
        let (package, timeout) = (&settings.package, settings.timeout);
        let base = url.trim_end_matches('/');
        (!base.contains("/v1/"))
            .ok_or("give OPA's base URL, and name the package in `policy.package`")?;
        // Without the option, OPA takes a builtin's error for `undefined`.
        let decision_url = outbound::parse_url(base).and_then(|_| {
            outbound::parse_url(&format!(
                "{base}/v1/data/{}?strict-builtin-errors=true",
                package.replace('.', "/")
            ))
        })?;
        let mut headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        if let Some(token) = token {
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
                .map_err(|_| "`opa_token` is not a valid header value")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let (client_url, ca_pem) = (decision_url.clone(), ca_pem.map(str::to_owned));
        let client = RotatingClient::new(move || {
            let builder = outbound::client(&client_url, ca_pem.as_deref(), timeout)?;
            Ok(builder.default_headers(headers.clone()).no_proxy())
        });
        client.get_client()?;
        Ok(Self {
            client,
            decision_url,
            rule: settings.rule.clone(),
            policies_url: outbound::parse_url(&format!("{base}/v1/policies"))?,
            listing_options: ListingOptions::new(settings, declared_keys),
            listing: ArcSwapOption::empty(),
            next_listing: Arc::default(),
            turns: Semaphore::new(AT_ONCE),
            timeout,
        })
    }

    pub async fn evaluate(&self, input: &Json<'_>) -> Result<Evaluation, Denial> {
        let client = self.client.get_client().map_err(unavailable)?;
        let request =
            client.post(self.decision_url.clone()).body(format!(r#"{{"input":{input}}}"#));
        let asked = tokio::time::timeout(self.timeout, async {
            let _turn = self.turns.acquire().await;
            send(request).await
        });
        let (status, body) =
            asked.await.unwrap_or_else(|_| Err("no answer in time".into())).map_err(unavailable)?;
        let answer =
            Json::parse(&body).map_err(|error| unavailable(format!("status {status}: {error}")))?;
        let error_code = answer.at(&["errors", "0", "code"]).and_then(Json::as_str);
        match (status, answer.get("result"), error_code) {
            (200, Some(rules), _) => Ok(Evaluation::Values(RuleValues {
                location: None,
                allow: rules.get(&self.rule).map(Json::owned),
                deny: rules.get("deny").map(Json::owned),
                require_approval: rules.get("require_approval").map(Json::owned),
            })),
            (200, None, _) => {
                Err(unavailable(format!("it has no policy at {}", self.decision_url.path())))
            }
            (500, _, Some(code)) if code.starts_with("eval_") && code != "eval_cancel_error" => {
                let place =
                    answer.at(&["errors", "0", "location"]).map(Json::verbatim).unwrap_or_default();
                Ok(Evaluation::Failed(format!("{code} at {place}").into()))
            }
            _ => Err(unavailable(format!("status {status}"))),
        }
    }

    /// Returns what OPA's rules read. No call is evaluated before that is known.
    pub async fn wait_for_listing(self: &Arc<Self>) -> Result<Arc<Listing>, Denial> {
        if self.listing.load().is_none() {
            self.refresh_if_due();
            drop(tokio::time::timeout(self.timeout, self.next_listing.lock()).await);
        }
        self.listing
            .load_full()
            .ok_or_else(|| Reason::PolicyUnavailable.because("OPA's policies could not be listed"))
    }

    pub fn refresh_if_due(self: &Arc<Self>) {
        let Ok(mut next_listing) = Arc::clone(&self.next_listing).try_lock_owned() else { return };
        if next_listing.is_some_and(|time| Instant::now() < time) {
            return;
        }
        let remote = Arc::clone(self);
        tokio::spawn(async move {
            let interval = remote.refresh_listing().await;
            *next_listing = Some(Instant::now() + interval);
        });
    }

    /// Returns the interval until the next attempt.
    async fn refresh_listing(self: &Arc<Self>) -> Duration {
        let error = match self.fetch_listing().await {
            Ok(listing) => {
                if let Err(cause) = &listing.usage {
                    tracing::error!(cause = &**cause, "every call is denied");
                }
                self.listing.store(Some(Arc::new(listing)));
                return LIST_EVERY;
            }
            Err(error) => error,
        };
        if !matches!(error, ListingError::Transport(_))
            && let Some(declared) = self.listing_options.build_declared_listing()
        {
            self.listing.store(Some(Arc::new(declared)));
            let is_forbidden = matches!(error, ListingError::Status(400..500));
            return if is_forbidden { LIST_FORBIDDEN_EVERY } else { LIST_EVERY };
        }
        tracing::warn!(
            cause = %error,
            "cannot list OPA's policies; allow GET /v1/policies, or set `policy.opa_reads`"
        );
        if self.listing.load().is_some() { LIST_EVERY } else { RETRY_AFTER }
    }

    async fn fetch_listing(self: &Arc<Self>) -> Result<Listing, ListingError> {
        let client = self.client.get_client().map_err(ListingError::Transport)?;
        let request = client.get(self.policies_url.clone()).timeout(Duration::from_secs(5));
        let (status, body) = send(request).await.map_err(ListingError::Transport)?;
        (status == 200).ok_or(ListingError::Status(status))?;
        let remote = Arc::clone(self);
        let analysis = tokio::task::spawn_blocking(move || {
            let listing: serde_json::Value = serde_json::from_slice(&body)?;
            let modules = listing.get("result").and_then(serde_json::Value::as_array);
            // An OPA that still waits for its bundle would have every key case pass.
            let modules =
                modules.filter(|modules| !modules.is_empty()).ok_or(ListingError::Empty)?;
            Ok(remote.listing_options.analyze_modules(modules))
        });
        analysis.await?
    }
}

#[derive(Debug, thiserror::Error)]
enum ListingError {
    #[error("{0}")]
    Transport(String),
    #[error("status {0}")]
    Status(u16),
    #[error("OPA has no policies")]
    Empty,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

async fn send(request: RequestBuilder) -> Result<(u16, Vec<u8>), String> {
    let response = request.send().await.map_err(|error| outbound::causes(&error.without_url()))?;
    Ok((response.status().as_u16(), outbound::body(response, MAX_ANSWER_BYTES).await?))
}

fn unavailable(cause: String) -> Denial {
    if crate::base::log::may_repeat() {
        tracing::warn!(cause, "OPA gave no decision");
    }
    Reason::PolicyUnavailable.into()
}

const AT_ONCE: usize = 256;
const LIST_EVERY: Duration = Duration::from_secs(5);
const LIST_FORBIDDEN_EVERY: Duration = Duration::from_mins(1);
const RETRY_AFTER: Duration = Duration::from_millis(200);
const MAX_ANSWER_BYTES: usize = 64 << 20;
