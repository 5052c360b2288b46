//! Asks an issuer what an opaque token stands for, by RFC 7662.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use prometheus::IntCounterVec;
use quick_cache::sync::Cache;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{OnceCell, Semaphore};
use url::{Url, form_urlencoded};

use super::{Link, jws};
use crate::base::clock::{Time, seconds};
use crate::base::crypto::Digest;
use crate::base::files::Files;
use crate::base::json::Json;
use crate::base::problems::{Located, Problems};
use crate::base::values::Span;
use crate::base::{http, log, metrics};
use crate::denial::{Denial, Reason};

/// Takes this issuer's opaque tokens too, by asking it about each.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IntrospectionConfig {
    /// The gate's own client at the issuer.
    pub(super) client_id: Located<String>,
    client_secret: Option<String>,
    /// A file that holds the secret.
    client_secret_file: Option<Located<PathBuf>>,
    /// Default: the `introspection_endpoint` in the issuer's metadata.
    endpoint: Option<Located<String>>,
    /// How its tokens begin. Needed with several issuers; `""` if no other has opaque tokens.
    pub(super) prefix: Option<String>,
    /// How long an answer is believed. Default: 30s.
    cache: Option<Span>,
}

pub struct Introspection {
    pub(super) prefix: String,
    /// In seconds.
    pub(super) believed_for: i64,
    credentials: [String; 2],
    endpoint: OnceCell<Url>,
    /// One question for each token and second, whatever the answer and however many ask.
    asked: Cache<(Digest, i64), Arc<Question>>,
    /// For new tokens, and for those that were active before, whom strangers cannot crowd out.
    turns: [Semaphore; 2],
}

type Question = OnceCell<Result<String, Denial>>;

impl IntrospectionConfig {
    pub(super) fn build(
        &self,
        link: &Link,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Introspection {
        let (given, file) = (self.client_secret.as_deref(), self.client_secret_file.as_ref());
        if given.is_none() && file.is_none() {
            problems.error(&self.client_id, "give `client_secret` or `client_secret_file`");
        }
        let secret = files.given_secret(given, file, problems).unwrap_or_default();
        let endpoint = self.endpoint.as_ref().and_then(|url| problems.check(url, link.check(url)));
        Introspection {
            prefix: self.prefix.clone().unwrap_or_default(),
            believed_for: self.cache.map_or(30, |span| seconds(span.0)),
            credentials: [self.client_id.value.clone(), secret],
            endpoint: OnceCell::new_with(endpoint),
            asked: Cache::new(QUESTIONS_KEPT),
            turns: [AT_ONCE; 2].map(Semaphore::new),
        }
    }
}

impl Introspection {
    /// The claims of an active access token.
    pub(super) async fn claims(
        &self,
        link: &Link,
        (token, digest): (&str, Digest),
        was_active: bool,
        now: Time,
    ) -> Result<String, Denial> {
        (token.len() <= MAX_TOKEN_BYTES)
            .ok_or(Reason::TokenMalformed.because("longer than 8 KiB"))?;
        let issuer = &link.settings.issuer;
        let ask = async || {
            let answer = tokio::time::timeout(WAIT, self.ask(link, token, was_active)).await;
            let answer = answer.unwrap_or(Err("no answer in time".into()));
            let claims = answer.and_then(|answer| access_claims(&answer, issuer));
            let result = match &claims {
                Ok(Ok(_)) => "active",
                Ok(Err(_)) => "refused",
                Err(_) => "failed",
            };
            QUESTIONS.with_label_values(&[result]).inc();
            claims.unwrap_or_else(|cause| {
                if log::may_repeat() {
                    tracing::warn!(issuer, cause, "cannot introspect a token");
                }
                Err(Reason::IssuerUnavailable.because(format!("`{issuer}`")))
            })
        };
        let Ok(question) =
            self.asked.get_or_insert_with(&(digest, now.unix()), || Ok::<_, !>(Arc::default()));
        question.get_or_init(ask).await.clone()
    }

    async fn ask(&self, link: &Link, token: &str, was_active: bool) -> Result<Vec<u8>, String> {
        let [new, known] = &self.turns;
        let _turn = if was_active { known } else { new }.acquire().await;
        let endpoint = self.endpoint.get_or_try_init(|| link.endpoint("introspection_endpoint"));
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("token", token), ("token_type_hint", "access_token")])
            .finish();
        let [client, secret] = &self.credentials;
        let request = link.client()?.post(endpoint.await?.clone());
        let request = http::as_client(request, client, secret)
            .header("accept", "application/json")
            .header("content-type", "application/x-www-form-urlencoded");
        match Link::send(request.body(form)).await? {
            (status, _) if !status.is_success() => Err(format!("status {status}")),
            (_, body) if body.len() > MAX_ANSWER_BYTES => Err("more than 32 KiB".into()),
            (_, body) => Ok(body),
        }
    }
}

/// The outer error is for an answer that says nothing about the token.
fn access_claims(answer: &[u8], issuer: &str) -> Result<Result<String, Denial>, String> {
    let mut claims = jws::object(answer).ok_or("the answer is not a JSON object")?;
    match claims.take("active") {
        Some(Json::Bool(true)) => {}
        Some(Json::Bool(false)) => return Ok(Err(Reason::TokenInactive.into())),
        _ => return Err("the answer's `active` is not true or false".into()),
    }
    let own = Json::text(issuer);
    (claims.take("iss").is_none_or(|named| named == own))
        .ok_or("the answer is another issuer's")?;
    // Issuers call a refresh token active too.
    let is_bound = claims.at(&["cnf", "jkt"]).is_some();
    match claims.str_at("token_type").map(str::to_ascii_lowercase).as_deref() {
        None | Some("bearer" | "access_token") => {}
        Some("dpop") if is_bound => {}
        Some("dpop") => return Ok(Err(Reason::TokenClaimMissing.because("`cnf.jkt`"))),
        Some(_) => return Ok(Err(Reason::TokenTypeRefused.into())),
    }
    // RFC 9068 section 2.2: a client that acts for nobody is its own subject. One that acts for a
    // `username` is not, or all of its users would be one caller.
    let acts_for_nobody = claims.str_at("username").is_none_or(str::is_empty);
    let client = claims.get("client_id").filter(|_| acts_for_nobody).cloned();
    let subject = claims.take("sub").or(client);
    let added =
        subject.map(|subject| ("sub".into(), subject)).into_iter().chain([("iss".into(), own)]);
    Ok(Ok(Json::object(claims.members().iter().cloned().chain(added)).verbatim()))
}

static QUESTIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters(
        "toolgate_introspections_total",
        "Questions to an issuer about an opaque token.",
        &["result"],
    )
});

/// Shorter than the ext_authz timeout in the shipped Envoy config.
const WAIT: Duration = Duration::from_millis(1500);
const QUESTIONS_KEPT: usize = 2000;
const AT_ONCE: usize = 64;
const MAX_TOKEN_BYTES: usize = 8 << 10;
const MAX_ANSWER_BYTES: usize = 32 << 10;
