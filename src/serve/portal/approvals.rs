//! `/api/approvals` and `/api/sessions`.

use futures_util::future::try_join_all;
use serde::Deserialize;

use super::view::{Approval, Approvals};
use super::{Fields, api, invalid};
use crate::approval::{Consent, Decision, Status};
use crate::base::clock::Time;
use crate::base::names::excerpt;
use crate::catalog::GrantScope;
use crate::denial::{Denial, Reason};
use crate::gate::{Desk, Reply};

pub async fn list(desk: &Desk, query: Fields) -> Result<Reply, Denial> {
    let query = query.only(&["status", "limit", "before"])?;
    let asked = query.all("status").flat_map(|list| list.split(',')).map(|word| {
        Status::from_word(word).ok_or_else(|| {
            let known = Status::ALL.map(Status::as_str).join(", ");
            invalid(format!("`{}` is not a status; use {known}", excerpt(word)))
        })
    });
    let asked = asked.collect::<Result<Vec<_>, _>>()?;
    let mut statuses = Status::ALL.to_vec();
    statuses.retain(|status| asked.is_empty() || asked.contains(status));
    let limit = query.one("limit")?.map_or(Some(50), |text| text.parse().ok());
    let limit = limit.filter(|limit| (1..=200).contains(limit));
    let limit = limit.ok_or_else(|| invalid("`limit` is from 1 to 200"))?;
    api::json(200, &page(desk, &statuses, before(&query)?, limit).await?)
}

pub async fn show(desk: &Desk, id: &str) -> Result<Reply, Denial> {
    api::json(200, &whole(desk, id).await?)
}

pub async fn grant(desk: &Desk, id: &str, body: &[u8]) -> Result<Reply, Denial> {
    #[derive(Deserialize)]
    struct Grant {
        scope: String,
    }
    let Grant { scope } = api::read(body)?;
    decide(desk, id, granting(&scope)?).await
}

pub async fn decide(desk: &Desk, id: &str, decision: Decision) -> Result<Reply, Denial> {
    api::json(200, &changed(desk, desk.decide(id, decision).await?))
}

pub async fn end_session(desk: &Desk, id: &str) -> Result<Reply, Denial> {
    let ended = desk.end_session(id).await?.into_iter();
    let approvals = ended.map(|consent| changed(desk, consent)).collect();
    api::json(200, &Approvals { approvals, next: None })
}

pub fn granting(scope: &str) -> Result<Decision, Denial> {
    let unknown = || Reason::ScopeNotOffered.because(format!("`{}`", excerpt(scope)));
    GrantScope::from_word(scope).map(Decision::Grant).ok_or_else(unknown)
}

pub fn before(query: &Fields) -> Result<Option<Time>, Denial> {
    let before = query.one("before")?.map(serde_json::from_str).transpose();
    before.map_err(|_| invalid("`before` must be the `next` of an earlier page"))
}

pub async fn page(
    desk: &Desk,
    statuses: &[Status],
    before: Option<Time>,
    limit: usize,
) -> Result<Approvals, Denial> {
    let mut found = desk.approvals(statuses, before, limit + 1).await?;
    let has_more = found.len() > limit;
    found.truncate(limit);
    let next = found.last().filter(|_| has_more).map(|last| last.changed_at.micros().to_string());
    let approvals = try_join_all(found.into_iter().map(|consent| with_outcome(desk, consent)));
    Ok(Approvals { approvals: approvals.await?, next })
}

/// With its arguments, however large, for as long as they are kept.
pub async fn whole(desk: &Desk, id: &str) -> Result<Approval, Denial> {
    let mut consent = desk.approval(id).await?;
    consent.details = desk.consents().details(&consent).await?;
    with_outcome(desk, consent).await
}

async fn with_outcome(desk: &Desk, consent: Consent) -> Result<Approval, Denial> {
    let outcome = desk.consents().outcome(&consent).await?;
    Ok(Approval::new(consent, outcome, portal_url(desk)))
}

/// Reads nothing more, so that a change that was made is never reported as a failure.
fn changed(desk: &Desk, consent: Consent) -> Approval {
    Approval::new(consent, None, portal_url(desk))
}

fn portal_url(desk: &Desk) -> &str {
    desk.snapshot.approvals.portal_url.as_deref().unwrap_or_default()
}
