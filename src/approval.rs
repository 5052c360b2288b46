//! Step 4: has a call that needs a yes got one that is tied to exactly this call?

mod approvers;
mod attestation;
mod config;
mod consent;
mod records;
mod stuck;

pub use self::approvers::Approvers;
pub use self::attestation::{ATTESTATION_TYPE, AttesterConfig, Attesters, MAX_ATTESTATION_LIFE};
pub use self::config::{ApprovalsConfig, Limits};
pub use self::consent::{Consents, Decision, Found, REQUEST_LIFE};
pub use self::records::{Asker, Consent, Details, Outcome, Session, Status};
use crate::access::Entitlement;
use crate::base::crypto::Digest;
use crate::base::json::Json;
use crate::call::Server;
use crate::catalog::{ApprovalKind, Tool};
use crate::denial::{Denial, Reason};
use crate::identity::Token;
use crate::policy::Clearance;

/// The ways in which this config lets a call be approved.
pub struct Approvals {
    pub attesters: Attesters,
    pub limits: Limits,
    /// Where people answer, without a trailing slash.
    pub portal_url: Option<String>,
}

/// Evidence that a call needs no approval, or has one.
pub struct Approval(Option<Given>);

pub struct Given {
    pub kind: ApprovalKind,
    /// The request's id, or the attestation's `jti`.
    pub id: String,
    pub approver: Option<String>,
    /// It allowed this call and no other.
    pub is_spent: bool,
}

impl Approval {
    /// Gives the need back, if there is one.
    pub fn unneeded(need: Option<Need>) -> Result<Self, Need> {
        need.map_or(Ok(Self(None)), Err)
    }

    pub fn given(&self) -> Option<&Given> {
        self.0.as_ref()
    }
}

/// What kind of yes a call needs. Of several demands, the strictest holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Need {
    pub takes_consent: bool,
    pub takes_attestation: bool,
    /// An attestation must name an approver other than the caller.
    pub names_approver: bool,
    /// The caller's persona, when it asks for the yes of another who has it.
    pub peer: Option<String>,
}

impl Need {
    pub fn of<'a>(
        uses: impl Iterator<Item = &'a (Entitlement, Clearance)> + Clone,
    ) -> Option<Self> {
        let kinds = uses.clone().flat_map(|(entitlement, clearance)| {
            entitlement
                .approvals()
                .chain(clearance.requires_approval().then_some(ApprovalKind::Any))
        });
        let has = |kind| kinds.clone().any(|own| own == kind);
        kinds.clone().next()?;
        Some(Self {
            takes_consent: !has(ApprovalKind::Attestation),
            takes_attestation: !has(ApprovalKind::Consent),
            names_approver: has(ApprovalKind::Human),
            peer: uses.filter_map(|(entitlement, _)| entitlement.peer()).next().map(str::to_owned),
        })
    }
}

/// Everything that a yes is tied to.
pub struct Exact<'a> {
    pub token: &'a Token,
    pub server: &'a Server,
    /// The MCP method. A REST call's is in its arguments.
    pub method: Option<&'a str>,
    /// Each entry that it uses, with its URI.
    pub uses: Vec<(&'a Tool, Option<&'a str>)>,
    /// In canonical form.
    pub arguments: &'a str,
    pub arguments_digest: Digest,
    /// In canonical form, without the answer to the gate's own prompt.
    pub input_responses: Option<String>,
    pub conversation: Option<&'a str>,
}

impl Exact<'_> {
    /// A tool's or prompt's full name, or the URIs joined by spaces.
    pub fn name(&self) -> String {
        let names = self.uses.iter().map(|(tool, uri)| uri.unwrap_or(&tool.name));
        let mut names: Vec<_> = names.collect();
        names.dedup();
        names.join(" ")
    }

    /// What is left of a call's `inputResponses` once the gate's own is taken out.
    pub fn upstream_responses(all: Option<&Json<'_>>) -> Option<String> {
        let mut others = all?.borrowed();
        others.take(PROMPT_KEY);
        (others != Json::EMPTY_OBJECT && others != Json::Null).then(|| others.canonical())
    }

    fn digest(&self) -> Digest {
        Digest::of_parts([
            self.token.holder.encode(&mut [0; 43]),
            &self.server.url,
            self.method.unwrap_or_default(),
            &self.name(),
            self.arguments_digest.encode(&mut [0; 43]),
            self.input_responses.as_deref().unwrap_or_default(),
        ])
    }
}

impl Approvals {
    /// The refusal of a call that has no approval yet: what it could get, or what is missing.
    pub fn lacking(&self, need: &Need, call: &Exact<'_>) -> Denial {
        let attested = need.takes_attestation && self.attesters.cover(&call.uses);
        match (need.takes_consent, self.portal_url.is_some(), attested) {
            (true, true, _) => Reason::ApprovalRequired.into(),
            (_, _, true) => Reason::AttestationRequired
                .because(format!("its `arguments_sha256` is `{}`", call.arguments_digest)),
            (true, false, false) => {
                Reason::ApprovalUnavailable.because("no `portal` is configured")
            }
            (false, _, false) => {
                Reason::ApprovalUnavailable.because("none of `attesters` covers this tool")
            }
        }
    }
}

/// The page on which a request is answered.
pub fn link(portal_url: &str, id: &str) -> String {
    format!("{portal_url}/approvals/{id}")
}

/// The gate's own key in `inputRequests` and `inputResponses`.
pub const PROMPT_KEY: &str = "toolgate-approval";
