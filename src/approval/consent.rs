//! Consent, from the caller's side: use a grant, or ask for one.
//!
//! Each change reads its records, and commits only if they are still the same.

mod answers;

use chrono::SecondsFormat;

pub use self::answers::Decision;
use super::records::{Grantor, Held, Keys, Live, SessionId, Waiting, decode, key, key_text, put};
use super::{
    Approval, Approvers, Asker, Consent, Details, Exact, Given, Limits, Need, Session, Status,
};
use crate::base::clock::Time;
use crate::base::crypto::{Digest, hex, random};
use crate::catalog::{ApprovalKind, GrantScope};
use crate::denial::{Denial, Reason};
use crate::identity::{Revoked, find_revoked};
use crate::store::{Edit, Store, Text};

/// The store's requests and grants at one moment.
#[derive(Clone, Copy)]
pub struct Consents<'a> {
    pub store: &'a Store,
    pub limits: Limits,
    pub now: Time,
}

pub enum Found {
    /// With the request, if this call consumed its grant.
    Granted(Approval, Option<Box<Consent>>),
    /// The id of the request that is waiting.
    Waiting(String),
    Opened(Box<Consent>),
    /// A grant that has just been revoked, since whoever gave it may no longer approve.
    Withdrawn(Box<Consent>),
    /// There is no grant, and nobody was to be asked.
    Nothing,
}

impl Consents<'_> {
    /// With `asks`, a call that has no grant opens a request.
    pub async fn find(&self, call: &Exact<'_>, need: &Need, asks: bool) -> Result<Found, Denial> {
        let mut buffers = [[0; 43]; 3];
        let [holder, exact, conversation] = &mut buffers;
        let (holder, exact) = (call.token.holder.encode(holder), call.digest().encode(exact));
        let conversation =
            Digest::of_parts([holder, call.conversation.unwrap_or_default()]).encode(conversation);
        let read = [(conversation, exact), ("denied-call", exact), ("session", conversation)]
            .map(|(kind, name)| key_text(kind, name));
        let [live_key, denied_key, session_key] = read.each_ref().map(String::as_str);
        for _ in 0..ATTEMPTS {
            let [live_text, session_text, denied] =
                self.store.read([live_key, session_key, denied_key], self.now).await?;
            Reason::ApprovalDenied.unless(denied.is_none())?;
            let open = decode::<SessionId<'_>>(session_text.as_ref())?.map(|session| session.id);
            // Ending a session is one write, which voids all its grants at once.
            let live = decode::<Live>(live_text.as_ref())?.filter(|live| live.session == open);
            if let Some(Live { id, by: Some(by), .. }) = &live
                && !self.still_approves(by, call, need)
            {
                return Ok(Found::Withdrawn(Box::pin(self.withdraw(id)).await?.into()));
            }
            if let Some(Live { id, scope: Some(GrantScope::Session), by, .. }) = live {
                return Ok(Found::Granted(
                    granted(id.to_owned(), by.map(|by| by.subject), false),
                    None,
                ));
            }
            let keys = Keys {
                live: live_key.into(),
                denied: denied_key.into(),
                session: session_key.into(),
                waiting: key("waiting", holder),
            };
            let session = decode::<Session>(session_text.as_ref())?;
            let unchanged = vec![
                Edit::Expect(keys.live.clone(), live_text.clone()),
                Edit::Expect(keys.session.clone(), session_text.clone()),
                Edit::Expect(keys.denied.clone(), None),
            ];
            let found = match (live, asks) {
                (Some(Live { id, scope: None, .. }), _) => Some(Found::Waiting(id.to_owned())),
                (Some(Live { id, .. }), _) => Box::pin(self.consume(id, unchanged)).await?,
                (None, true) => {
                    Box::pin(self.open((call, need), &keys, session, unchanged)).await?
                }
                (None, false) => Some(Found::Nothing),
            };
            if let Some(found) = found {
                return Ok(found);
            }
        }
        Err(contended())
    }

    fn still_approves(&self, by: &Grantor, call: &Exact<'_>, need: &Need) -> bool {
        let is_revoked = |tenant| {
            let name = std::iter::once((Revoked::Subject, by.subject.as_str()));
            find_revoked(&self.store.registry, name, &by.issuer, tenant).is_some()
        };
        let caller = (&*call.token.issuer.name, &*call.token.subject);
        let is_listed = Approvers::of(call.token, need).name((&by.issuer, &by.subject), caller);
        is_listed && !is_revoked(None) && !is_revoked(call.token.tenant.as_deref())
    }

    /// None if something changed meanwhile.
    async fn consume(&self, id: &str, mut edits: Vec<Edit>) -> Result<Option<Found>, Denial> {
        let Some((mut consent, unchanged)) = self.load(id).await? else { return Ok(None) };
        if consent.status != Status::Granted {
            return Ok(None);
        }
        (consent.status, consent.changed_at) = (Status::Consumed, self.now);
        edits.extend([unchanged, Edit::Remove(consent.keys.live.clone()), consent.put()]);
        let approval = granted(consent.id.clone(), consent.answered_by.clone(), true);
        let done = self.store.commit(&edits, self.now).await?;
        Ok(done.then(|| Found::Granted(approval, Some(consent.into()))))
    }

    /// None if something changed meanwhile.
    async fn open(
        &self,
        (call, need): (&Exact<'_>, &Need),
        keys: &Keys,
        session: Option<Session>,
        mut edits: Vec<Edit>,
    ) -> Result<Option<Found>, Denial> {
        let details = Details {
            arguments: call.arguments.to_owned(),
            input_responses: call.input_responses.clone(),
        };
        let name = call.name();
        (name.len() <= MAX_NAME_BYTES)
            .ok_or(Reason::BodyTooLarge.because("its URIs are too long to be approved"))?;
        let session = call.conversation.map(|_| session.unwrap_or_else(|| self.new_session(call)));
        let mut consent = self.new_request((call, need), name, session, keys)?;
        let (id, expires) = (consent.id.clone(), consent.expires);
        let large_bytes = Some(details.count_bytes()).filter(|&bytes| bytes > MAX_INLINE_BYTES);
        let details_edit = large_bytes.map(|_| put(&key("details", &id), &details, expires));
        consent.details = large_bytes.is_none().then_some(details);
        let large_bytes = large_bytes.unwrap_or(0);

        let (mut held, unchanged) = self.held(keys).await?;
        edits.push(unchanged);
        let waiting = held.requests.iter().filter(|request| !request.is_answered).count();
        let previous_large_bytes = held.sum_large_bytes();
        held.add_unanswered(&consent);
        held.requests.push(Waiting { id, expires, large_bytes, is_answered: false });
        if waiting >= self.limits.max_pending
            || (large_bytes > 0
                && previous_large_bytes > 0
                && held.sum_large_bytes() > MAX_LARGE_BYTES)
            || held.sum_record_bytes() > MAX_RECORD_BYTES
        {
            // The count is only believed together with the records read before it.
            let current = self.store.commit(&edits, self.now).await?;
            return Reason::ApprovalsPending.unless(!current).map(|()| None);
        }

        edits.extend(details_edit);
        edits.extend([held.put(keys), consent.put(), consent.put_live()]);
        edits.push(Edit::Reserve {
            added_bytes: edits.iter().map(Edit::count_written_bytes).sum(),
            caller_bytes: held.sum_record_bytes() + held.sum_large_bytes(),
        });
        if let Some(session) = &consent.session {
            edits.push(put(&keys.session, session, session.expires));
            // Whoever may answer the session's latest request may end it.
            edits.push(put(&key("latest", &session.id), &consent.id, session.expires));
        }
        Ok(self.store.commit(&edits, self.now).await?.then(|| Found::Opened(consent.into())))
    }

    fn new_request(
        &self,
        (call, need): (&Exact<'_>, &Need),
        name: String,
        session: Option<Session>,
        keys: &Keys,
    ) -> Result<Consent, Denial> {
        let (token, &(tool, _)) = (call.token, call.uses.first().ok_or(Reason::InternalError)?);
        let terms = tool.consent.as_deref();
        let offered = match (&session, terms.and_then(|terms| terms.scopes.clone())) {
            (None, _) => vec![GrantScope::Once],
            (Some(_), scopes) => scopes.unwrap_or(vec![GrantScope::Once, GrantScope::Session]),
        };
        Ok(Consent {
            id: hex(random::<16>()),
            status: Status::Requested,
            asker: Asker {
                issuer: token.issuer.name.clone(),
                subject: token.subject.clone(),
                client: token.client.clone(),
                tenant: token.tenant.clone(),
                is_agent: token.standing.is_agent(),
                acts_alone: token.acts_alone,
            },
            approvers: Approvers::of(token, need),
            server: call.server.url.clone(),
            method: call.method.map(str::to_owned),
            tool: name,
            effect: tool.effect,
            title: terms.and_then(|terms| terms.title.clone()),
            sentence: terms.and_then(|terms| terms.sentence.clone()),
            arguments_sha256: call.arguments_digest.to_string(),
            details: None,
            offered,
            scope: None,
            requested_at: self.now,
            changed_at: self.now,
            expires: self.shortly(session.as_ref()),
            session,
            answered_by: None,
            grantor: None,
            keys: keys.clone(),
        })
    }

    fn new_session(&self, call: &Exact<'_>) -> Session {
        let agent = call.token.client.as_ref().unwrap_or(&call.token.subject);
        let start = self.now.utc().to_rfc3339_opts(SecondsFormat::Secs, true);
        Session {
            id: hex(random::<16>()),
            name: format!("{agent} since {start}"),
            expires: self.now.unix() + self.limits.session,
        }
    }

    /// When a request, or a `once` grant, that starts now runs out.
    fn shortly(&self, session: Option<&Session>) -> i64 {
        (self.now.unix() + REQUEST_LIFE).min(session.map_or(i64::MAX, |session| session.expires))
    }

    /// The request as it is stored, and the condition that it stays so.
    async fn load(&self, id: &str) -> Result<Option<(Consent, Edit)>, Denial> {
        let (consent, unchanged) = self.record(key("request", id)).await?;
        Ok(consent.map(|consent| (consent, unchanged)))
    }

    async fn held(&self, keys: &Keys) -> Result<(Held, Edit), Denial> {
        let (held, unchanged) = self.record::<Held>(keys.waiting.clone()).await?;
        let (mut held, now) = (held.unwrap_or_default(), self.now.unix());
        held.requests.retain(|request| now < request.expires);
        held.unanswered_bytes.retain(|&deleted_at, _| now < deleted_at);
        if now >= held.day_ends {
            (held.bytes, held.day_ends) = (0, now + 24 * 3600);
        }
        Ok((held, unchanged))
    }

    async fn record<T: serde::de::DeserializeOwned>(
        &self,
        key: Text,
    ) -> Result<(Option<T>, Edit), Denial> {
        let [text] = self.store.read([&key], self.now).await?;
        Ok((decode(text.as_ref())?, Edit::Expect(key, text)))
    }
}

fn granted(id: String, approver: Option<String>, is_spent: bool) -> Approval {
    Approval(Some(Given { kind: ApprovalKind::Consent, id, approver, is_spent }))
}

fn contended() -> Denial {
    Reason::StoreUnavailable.because("too many calls changed one approval at once")
}

/// Seconds for which a request, and then an unused `once` grant, holds.
pub const REQUEST_LIFE: i64 = 300;
/// An attempt fails only when another succeeds, and the cap on requests bounds those.
const ATTEMPTS: usize = 100;
const MAX_INLINE_BYTES: usize = 8 << 10;
/// Each caller's share of the table: in large arguments at one time, and in records.
const MAX_LARGE_BYTES: usize = 8 << 20;
const MAX_RECORD_BYTES: usize = 32 << 20;
const MAX_NAME_BYTES: usize = 8 << 10;
