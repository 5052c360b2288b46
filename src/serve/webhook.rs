//! Announces each new request for consent, signed as Standard Webhooks are. No call waits for it.

use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use prometheus::IntCounterVec;
use serde::Serialize;
use tokio::sync::Semaphore;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::JoinSet;

use super::portal::view::{Approval, Moment};
use crate::approval::Consent;
use crate::audit::redact_uris;
use crate::base::{http, log, metrics};
use crate::config::Webhook;
use crate::gate::Gate;

/// Listens from this call on, so that it misses no request while its task is starting.
pub fn serve(gate: Arc<Gate>, stop: impl Future) -> impl Future<Output = ()> {
    let mut opened = gate.requests_opened();
    async move {
        let (mut stop, mut deliveries) = (pin!(stop), JoinSet::new());
        let turns = Arc::new(Semaphore::new(MAX_AT_ONCE));
        loop {
            let received = tokio::select! {
                biased;
                Some(_) = deliveries.join_next() => continue,
                received = opened.recv() => received,
                _ = &mut stop => break,
            };
            match received {
                Ok(consent) => match Delivery::new(&gate, &consent) {
                    Some(_) if deliveries.len() >= MAX_WAITING => dropped(1),
                    Some(delivery) => drop(deliveries.spawn(delivery.run(Arc::clone(&turns)))),
                    None => {}
                },
                Err(RecvError::Lagged(count)) => dropped(count),
                Err(RecvError::Closed) => break,
            }
        }
        let finishing = async { while deliveries.join_next().await.is_some() {} };
        if tokio::time::timeout(FINISH_WITHIN, finishing).await.is_err() {
            dropped(deliveries.len() as u64);
        }
    }
}

#[derive(Serialize)]
struct Event<'a> {
    r#type: &'static str,
    timestamp: Moment,
    /// Subjects of the caller's issuer.
    approvers: &'a [String],
    approver_persona: Option<&'a str>,
    data: Approval,
}

struct Delivery {
    gate: Arc<Gate>,
    webhook: Arc<Webhook>,
    id: String,
    body: String,
}

enum Failure {
    Passing(String),
    Final(String),
}

impl Delivery {
    fn new(gate: &Arc<Gate>, consent: &Consent) -> Option<Self> {
        let snapshot = gate.snapshot();
        let portal = snapshot.portal.as_ref()?;
        let webhook = portal.webhook.clone()?;
        let mut shown = consent.clone();
        if !webhook.arguments {
            // A short argument can be recovered from its plain digest.
            shown.arguments_sha256.clear();
            shown.details = None;
            shown.tool = redact_uris(&consent.tool).into_owned();
        }
        let event = Event {
            r#type: "approval.requested",
            timestamp: Moment(consent.requested_at.unix()),
            approvers: &consent.approvers.subjects,
            approver_persona: consent.approvers.peer.as_deref(),
            data: Approval::new(shown, None, &portal.url),
        };
        let body = serde_json::to_string(&event).ok()?;
        Some(Self { gate: Arc::clone(gate), webhook, id: consent.id.clone(), body })
    }

    async fn run(self, turns: Arc<Semaphore>) {
        let mut pauses = PAUSES.into_iter();
        let cause = loop {
            let turn = turns.acquire().await;
            let attempt = self.attempt().await;
            drop(turn);
            match (attempt, pauses.next()) {
                (Ok(()), _) => return DELIVERIES.with_label_values(&["delivered"]).inc(),
                (Err(Failure::Passing(_)), Some(seconds)) => {
                    tokio::time::sleep(Duration::from_secs(seconds)).await;
                }
                (Err(Failure::Passing(cause) | Failure::Final(cause)), _) => break cause,
            }
        };
        DELIVERIES.with_label_values(&["failed"]).inc();
        if log::may_repeat() {
            tracing::warn!(cause, "the webhook could not be delivered");
        }
    }

    async fn attempt(&self) -> Result<(), Failure> {
        let Self { gate, webhook, id, body } = self;
        let own = Arc::clone(webhook);
        let client = tokio::task::spawn_blocking(move || own.client()).await;
        let client = client.unwrap_or_else(|error| Err(error.to_string()));
        let now = gate.now().unix();
        let signature = hmac::sign(&webhook.key, format!("{id}.{now}.{body}").as_bytes());
        let request = client
            .map_err(Failure::Final)?
            .post(webhook.url.clone())
            .header("content-type", "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", now)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
            .body(body.clone());
        let response = request.send().await;
        let response =
            response.map_err(|error| Failure::Passing(http::causes(&error.without_url())))?;
        match response.status().as_u16() {
            200..300 => Ok(()),
            status @ (408 | 429 | 500..) => Err(Failure::Passing(format!("status {status}"))),
            status => Err(Failure::Final(format!("status {status}"))),
        }
    }
}

fn dropped(count: u64) {
    DELIVERIES.with_label_values(&["dropped"]).inc_by(count);
    if log::may_repeat() {
        tracing::warn!(count, "webhooks were dropped before they could be delivered");
    }
}

static DELIVERIES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters(
        "toolgate_webhooks_total",
        "Announcements of waiting calls that were delivered, failed or were dropped.",
        &["result"],
    )
});

/// Seconds between attempts. They end well before the request does.
const PAUSES: [u64; 4] = [1, 4, 15, 45];
const MAX_AT_ONCE: usize = 16;
const MAX_WAITING: usize = 1000;
const FINISH_WITHIN: Duration = Duration::from_secs(2);
