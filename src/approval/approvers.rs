//! Who may answer a request, and in whose inboxes it lies.

use serde::{Deserialize, Serialize};

use super::{Asker, Need};
use crate::access::Access;
use crate::base::crypto::Digest;
use crate::identity::Token;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Approvers {
    /// Subjects of the caller's issuer. With a `peer`, none stands for anyone.
    pub subjects: Vec<String>,
    /// The approver must have this persona or be an admin, and cannot be the caller.
    pub peer: Option<String>,
}

impl Approvers {
    pub(super) fn of(token: &Token, need: &Need) -> Self {
        let listed = token.standing.registration().map(|agent| &agent.approvers[..]);
        Self::new(listed.unwrap_or_default(), &token.subject, need.peer.clone())
    }

    /// `listed` are the agent's own, and `subject` is the caller's.
    pub fn new(listed: &[String], subject: &str, peer: Option<String>) -> Self {
        let own = (listed.is_empty() && peer.is_none()).then(|| subject.to_owned());
        Self { subjects: listed.iter().cloned().chain(own).collect(), peer }
    }

    pub fn include(&self, approver: &Token, asker: &Asker, access: &Access) -> bool {
        // Whoever holds the caller's client could otherwise answer for it.
        let other_client = approver.client.is_some() && approver.client != asker.client;
        let within = match &asker.tenant {
            Some(tenant) => access.reaches(approver, tenant),
            None => access.is_admin(approver),
        };
        let has_persona = (self.peer.as_ref())
            .is_none_or(|persona| approver.personas.contains(persona) || access.is_admin(approver));
        self.name((&approver.issuer.name, &approver.subject), (&asker.issuer, &asker.subject))
            && has_persona
            && within
            && other_client
            && !approver.standing.is_agent()
    }

    /// The part of [`Approvers::include`] that goes by issuer and subject alone.
    pub(super) fn name(&self, approver: (&str, &str), caller: (&str, &str)) -> bool {
        let (issuer, subject) = approver;
        let is_listed = issuer == caller.0 && self.subjects.iter().any(|own| own == subject);
        match self.peer {
            None => is_listed,
            Some(_) => (is_listed || self.subjects.is_empty()) && approver != caller,
        }
    }

    /// The inboxes that hold the request.
    pub(super) fn inboxes(&self, asker: &Asker) -> Vec<String> {
        match &self.subjects[..] {
            [] => vec![peers(asker.tenant.as_deref()), ADMINS.to_owned()],
            subjects => subjects.iter().map(|subject| own(&asker.issuer, subject)).collect(),
        }
    }

    /// The inboxes that may hold something for this approver.
    pub(super) fn inboxes_of(approver: &Token, access: &Access) -> Vec<String> {
        let shared = match access.is_admin(approver) {
            true => Some(ADMINS.to_owned()),
            false => access.has_peers(approver).then(|| peers(approver.tenant.as_deref())),
        };
        [own(&approver.issuer.name, &approver.subject)].into_iter().chain(shared).collect()
    }
}

fn own(issuer: &str, subject: &str) -> String {
    Digest::of_parts([issuer, subject]).to_string()
}

fn peers(tenant: Option<&str>) -> String {
    Digest::of_parts(tenant).to_string()
}

const ADMINS: &str = "admins";
