//! Consent, from the approver's side: see requests, and change their status.

use std::cmp::Reverse;

use futures_util::future::try_join_all;

use super::{ATTEMPTS, Consents, contended};
use crate::access::Access;
use crate::approval::records::{ANSWERED_KEPT_FOR, DUE, Grantor, Live, decode, inbox, key, put};
use crate::approval::{Approvers, Consent, Details, Outcome, Session, Status};
use crate::base::clock::Time;
use crate::catalog::GrantScope;
use crate::denial::{Denial, Reason};
use crate::identity::Token;
use crate::store::{Edit, Text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Grant(GrantScope),
    Deny,
    Revoke,
}

/// A change of status, and who makes it.
#[derive(Clone, Copy)]
enum Change<'a> {
    Decide(Decision, &'a Token),
    EndSession(&'a Token),
    Withdraw,
    Expire,
}

impl Consents<'_> {
    pub async fn get(&self, id: &str) -> Result<Option<Consent>, Denial> {
        Ok(self.load(id).await?.map(|(consent, _)| consent.seen_at(self.now)))
    }

    /// None once large arguments are no longer kept.
    pub async fn details(&self, consent: &Consent) -> Result<Option<Details>, Denial> {
        match &consent.details {
            Some(details) => Ok(Some(details.clone())),
            None => Ok(self.record(key("details", &consent.id)).await?.0),
        }
    }

    /// None if no door saw one.
    pub async fn outcome(&self, consent: &Consent) -> Result<Option<Outcome>, Denial> {
        match consent.scope {
            Some(_) => Ok(self.record(key("outcome", &consent.id)).await?.0),
            None => Ok(None),
        }
    }

    pub async fn note_outcome(&self, id: &str, outcome: &Outcome) -> Result<(), Denial> {
        let edit = put(&key("outcome", id), outcome, self.now.unix() + ANSWERED_KEPT_FOR);
        self.store.commit(&[edit], self.now).await.map(drop)
    }

    /// The latest requests in the approver's inboxes that `shown` accepts, and changed before `before`.
    pub async fn inbox(
        &self,
        (approver, access): (&Token, &Access),
        statuses: &[Status],
        (before, limit): (Option<Time>, usize),
        shown: impl Fn(&Consent) -> bool,
    ) -> Result<Vec<Consent>, Denial> {
        let shown = |consent: &Consent| statuses.contains(&consent.status) && shown(consent);
        let names = Approvers::inboxes_of(approver, access);
        let lists =
            names.iter().flat_map(|name| statuses.iter().map(|&status| inbox(name, status)));
        let pages = lists.map(|list| self.page(list, before, limit, &shown));
        let mut all: Vec<_> = try_join_all(pages).await?.into_iter().flatten().collect();
        all.sort_by_cached_key(|consent| (Reverse(consent.changed_at), consent.id.clone()));
        all.truncate(limit);
        Ok(all)
    }

    async fn page(
        &self,
        list: Text,
        before: Option<Time>,
        limit: usize,
        shown: &impl Fn(&Consent) -> bool,
    ) -> Result<Vec<Consent>, Denial> {
        let (mut found, mut below) = (Vec::new(), before.map_or(i64::MAX, Time::micros));
        for _ in 0..MAX_PAGES_SKIPPED {
            let page = self.listed(&list, below, limit).await?;
            let is_last = page.len() < limit;
            below = page.last().map_or(below, |consent| consent.changed_at.micros());
            found.extend(page.into_iter().map(|consent| consent.seen_at(self.now)).filter(shown));
            if is_last || found.len() >= limit {
                break;
            }
        }
        Ok(found)
    }

    /// `by` must be one of the request's approvers.
    pub async fn decide(
        &self,
        id: &str,
        decision: Decision,
        by: &Token,
    ) -> Result<Consent, Denial> {
        self.change(id, Change::Decide(decision, by)).await
    }

    pub(super) async fn withdraw(&self, id: &str) -> Result<Consent, Denial> {
        // Another call got there first; this one is told to try again.
        self.change(id, Change::Withdraw).await.map_err(|_| contended())
    }

    /// The latest request of a session that has not ended, and its live ones.
    pub async fn of_session(&self, id: &str) -> Result<Vec<Consent>, Denial> {
        let (latest, _) = self.record::<String>(key("latest", id)).await?;
        let Some(latest) = latest else { return Ok(Vec::new()) };
        let mut requests = self.listed(&key("in", id), i64::MAX, MAX_IN_SESSION).await?;
        requests.extend(self.get(&latest).await?);
        Ok(requests)
    }

    /// Ends the request's session, and returns the requests that this changed.
    pub async fn end_session(&self, of: &Consent, by: &Token) -> Result<Vec<Consent>, Denial> {
        let id = &of.session.as_ref().ok_or(Reason::ApprovalUnknown)?.id;
        let (session, unchanged) = self.record::<Session>(of.keys.session.clone()).await?;
        let mut edits = vec![Edit::Remove(key("latest", id))];
        if session.is_some_and(|session| session.id == *id) {
            edits.extend([unchanged, Edit::Remove(of.keys.session.clone())]);
        }
        // A session's record never changes, so this fails only if it has been ended already.
        self.store.commit(&edits, self.now).await?;
        let live = self.listed(&key("in", id), i64::MAX, MAX_IN_SESSION).await?;
        Ok(self.change_all(&live, Change::EndSession(by)).await)
    }

    /// Writes down the expiry of some of the requests and grants that have run out.
    pub async fn expire(&self) -> Result<Vec<Consent>, Denial> {
        let due = self.listed(DUE, self.now.unix() + 1, EXPIRED_AT_ONCE).await?;
        Ok(self.change_all(&due, Change::Expire).await)
    }

    /// One that cannot be changed now is void all the same, and expires later.
    async fn change_all(&self, requests: &[Consent], change: Change<'_>) -> Vec<Consent> {
        let (mut changed, mut consents) = (Vec::new(), *self);
        for request in requests {
            changed.extend(consents.change(&request.id, change).await);
            // Pages of an inbox are cut by this time, so each change has one of its own.
            consents.now = consents.now.next();
            tokio::task::coop::consume_budget().await;
        }
        changed
    }

    async fn change(&self, id: &str, change: Change<'_>) -> Result<Consent, Denial> {
        for _ in 0..ATTEMPTS {
            let (before, unchanged) = self.load(id).await?.ok_or(Reason::ApprovalUnknown)?;
            let keys = &before.keys;
            let [live] = self.store.read([&keys.live], self.now).await?;
            let is_own = decode::<Live<'_>>(live.as_ref())?.is_some_and(|live| live.id == id);
            let same_live = Edit::Expect(keys.live.clone(), live);
            let (session, same_session) = self.record::<Session>(keys.session.clone()).await?;
            let after = self.changed(&before, session == before.session, change)?;

            let mut edits = vec![unchanged, same_live, same_session, after.put()];
            match after.status {
                Status::Granted => edits.push(after.put_live()),
                // A newer request for the same call may have taken its place.
                _ if is_own => {
                    edits.push(Edit::Remove(keys.live.clone()));
                }
                _ => {}
            }
            if after.status == Status::Denied {
                edits.push(put(&keys.denied, &id, self.now.unix() + self.limits.denied_for));
            }
            if before.status == Status::Requested {
                let (mut held, unchanged) = self.held(keys).await?;
                held.requests.retain_mut(|request| {
                    request.is_answered |= request.id == id;
                    !request.is_answered || request.large_bytes > 0
                });
                if after.answered_by.is_some() {
                    held.mark_answered(&before);
                }
                edits.extend([unchanged, held.put(keys)]);
            }
            if self.store.commit(&edits, self.now).await? {
                return Ok(after);
            }
        }
        Err(contended())
    }

    /// The request after the change, if its status allows that.
    fn changed(
        &self,
        before: &Consent,
        in_session: bool,
        change: Change<'_>,
    ) -> Result<Consent, Denial> {
        let mut after = Consent { changed_at: self.now, ..before.clone() };
        let is_over = before.status.is_live() && self.now.unix() >= before.expires;
        let (status, by) = match (change, before.status) {
            (Change::Expire, _) if is_over => (Status::Expired, None),
            _ if is_over => return Err(settled(Status::Expired)),
            (Change::EndSession(by), Status::Granted) => (Status::Revoked, Some(by)),
            (Change::Withdraw, Status::Granted) => (Status::Revoked, None),
            (Change::EndSession(_), Status::Requested) => (Status::Expired, None),
            (Change::Decide(Decision::Revoke, by), Status::Granted) => (Status::Revoked, Some(by)),
            (Change::Decide(..), Status::Requested) if !in_session => {
                return Err(settled(Status::Expired));
            }
            (Change::Decide(Decision::Deny, by), Status::Requested) => (Status::Denied, Some(by)),
            (Change::Decide(Decision::Grant(scope), by), Status::Requested) => {
                if !before.offered.contains(&scope) {
                    return Err(Reason::ScopeNotOffered.because(format!("`{scope}`")));
                }
                let (issuer, subject) = (by.issuer.name.clone(), by.subject.clone());
                (after.scope, after.grantor) = (Some(scope), Some(Grantor { issuer, subject }));
                after.expires = match (scope, &before.session) {
                    (GrantScope::Session, Some(session)) => session.expires,
                    (_, session) => self.shortly(session.as_ref()),
                };
                (Status::Granted, Some(by))
            }
            (_, status) => return Err(settled(status)),
        };
        after.status = status;
        after.answered_by = by.map(|by| by.subject.clone()).or(after.answered_by);
        Ok(after)
    }

    async fn listed(&self, list: &str, below: i64, limit: usize) -> Result<Vec<Consent>, Denial> {
        let texts = self.store.list(list, below, limit, self.now).await?;
        texts.iter().filter_map(|text| decode(Some(text)).transpose()).collect()
    }
}

fn settled(status: Status) -> Denial {
    Reason::ApprovalSettled.because(format!("its status is `{status}`"))
}

const MAX_PAGES_SKIPPED: usize = 20;
const MAX_IN_SESSION: usize = 100_000;
const EXPIRED_AT_ONCE: usize = 2000;
