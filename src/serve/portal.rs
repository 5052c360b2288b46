//! The door for people: a JSON API under `/api`, and pages for a browser.

mod agents;
mod api;
mod approvals;
mod browser;
mod card;
mod html;
mod jar;
mod oidc;
mod pages;
mod revocations;
mod sign_ins;
pub mod text;
pub mod view;

use std::sync::Arc;

use http::Response;

use self::browser::Browser;
use super::front::{self, Body, Door, Visit, respond};
use super::listener::Listener;
use crate::audit::DecisionId;
use crate::base::log;
use crate::base::names::excerpt;
use crate::call::Request;
use crate::denial::{Denial, Reason};
use crate::gate::{Gate, Reply};

pub async fn serve(gate: Arc<Gate>, listener: Listener, stop: impl Future) {
    front::serve(Arc::new(Entrance(Arc::clone(&gate))), gate, listener, stop).await;
}

struct Entrance(Arc<Gate>);

impl Door for Entrance {
    async fn answer(&self, visit: Visit) -> Response<Body> {
        // A task of its own, so that a client that leaves cannot part a change from its audit line.
        let gate = Arc::clone(&self.0);
        let answering = tokio::spawn(async move { enter(&gate, visit).await });
        let reply = answering.await.unwrap_or_else(|_| Err(Reason::InternalError.into()));
        let mut reply = reply.unwrap_or_else(|denial| api::problem(&self.0, &denial, None));
        reply.headers.retain(|(name, _)| *name != "cache-control");
        reply.headers.extend(HEADERS.map(|(name, value)| (name, value.to_owned())));
        reply.headers.push(("content-security-policy", pages::POLICY.clone()));
        respond(reply)
    }
}

async fn enter(gate: &Arc<Gate>, mut visit: Visit) -> Result<Reply, Denial> {
    visit.check()?;
    let body = visit.read(MAX_BODY_BYTES).await?;
    let (request, snapshot) = (visit.request(&body), gate.snapshot());
    let portal = snapshot.portal.as_ref().ok_or(Reason::RouteUnknown)?;
    // A proxy before the portal may or may not have taken the prefix off.
    let below = request.path().strip_prefix(&portal.prefix);
    let below = below.filter(|rest| rest.is_empty() || rest.starts_with('/'));
    let below = below.unwrap_or(request.path());
    let segments: Vec<_> = below.split_terminator('/').skip(1).collect();
    Ok(match &segments[..] {
        ["api", route @ ..] => api::answer(gate, &request, below, route).await,
        route => Browser::new(gate, portal, &request).answer(route).await,
    })
}

/// The path is left out, since it may hold the id of a request.
fn note_refusal(gate: &Gate, denial: &Denial, subject: Option<&str>) -> DecisionId {
    let id = gate.next_id();
    if denial.reason != Reason::RouteUnknown && log::may_repeat() {
        let (reason, detail) = (denial.reason.code(), denial.detail.as_deref());
        let subject = subject.map(excerpt);
        tracing::info!(id = id.as_str(), reason, detail, subject, "the portal refused a request");
    }
    id
}

/// The fields of a query or a form.
pub struct Fields(Vec<(String, String)>);

impl Fields {
    pub fn parse(encoded: &[u8]) -> Self {
        Self(url::form_urlencoded::parse(encoded).into_owned().collect())
    }

    fn of_query(request: &Request<'_>) -> Self {
        Self::parse(request.query().as_bytes())
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn one(&self, name: &str) -> Result<Option<&str>, Denial> {
        let mut values = self.all(name);
        match (values.next(), values.next()) {
            (value, None) => Ok(value),
            _ => Err(invalid(format!("`{name}` is given twice"))),
        }
    }

    /// A misspelled filter must not pass for none.
    fn only(self, known: &[&str]) -> Result<Self, Denial> {
        match self.0.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            Some((name, _)) => {
                Err(invalid(format!("`{}` is not one of `{}`", excerpt(name), known.join("`, `"))))
            }
            None => Ok(self),
        }
    }
}

fn invalid(detail: impl Into<std::borrow::Cow<'static, str>>) -> Denial {
    Reason::RequestInvalid.because(detail)
}

const HEADERS: [(&str, &str); 6] = [
    ("cache-control", "no-store"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    // With `no-referrer`, a browser would send `Origin: null` with the portal's own forms.
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
];
const MAX_BODY_BYTES: usize = 256 << 10;
