//! A request in the words of the pages. What stays in view at all times is cut to a set length.

use super::text::{reveal, shortened};
use super::view::{Approval, Moment};
use crate::approval::Status;
use crate::base::clock::Time;
use crate::catalog::{Effect, GrantScope};

pub struct Card {
    pub url: String,
    pub status: Status,
    pub state: &'static str,
    pub effect: Effect,
    pub effect_name: &'static str,
    pub caller: String,
    /// What stands between the caller's name and the action.
    pub wants: String,
    pub action: String,
    pub tool: String,
    pub sentence: Option<String>,
    /// The start of the arguments.
    pub preview: Option<String>,
    pub arguments_sha256: String,
    /// When it runs out, or when it was settled.
    pub time: String,
    /// What happens next, or what became of the call.
    pub result: String,
    pub offers_once: bool,
    /// When a grant for the session would end, if one is offered.
    pub offers_session: Option<String>,
    pub session_id: Option<String>,
    /// Names and values, uncut.
    pub facts: Vec<(&'static str, String)>,
}

impl Card {
    pub fn new(approval: &Approval, now: Time) -> Self {
        let Approval { status, caller, session, .. } = approval;
        let brief = |text: &str, length| shortened(&reveal(&shortened(text, length)), length);
        let verb = if *status == Status::Requested { "wants" } else { "asked" };
        let principal = caller.principal().map(|name| format!(", acting for {},", brief(name, 40)));
        let session_ends = session.as_ref().map(|session| session.expires_at.seen_from(now));
        let preview = match &approval.arguments {
            Some(arguments) => brief(arguments.get(), 100),
            None => "(large arguments)".into(),
        };
        Self {
            url: approval.url.clone(),
            status: *status,
            state: approval.state(),
            effect: approval.effect,
            effect_name: match approval.effect {
                Effect::Read => "Reads data",
                Effect::Write => "Changes data",
                Effect::Destructive => "Destructive",
            },
            caller: brief(caller.name(), 40),
            wants: format!("{} {verb} to run", principal.unwrap_or_default()),
            action: brief(&action(approval), 60),
            tool: brief(&approval.tool, 70),
            sentence: approval.sentence.as_deref().map(reveal),
            preview: Some(preview).filter(|preview| preview != "{}"),
            arguments_sha256: approval.arguments_sha256.clone(),
            time: match status {
                Status::Requested | Status::Granted => {
                    format!("Expires {}", approval.expires_at.seen_from(now))
                }
                Status::Expired => Moment(approval.expires_at.0.min(now.unix())).seen_from(now),
                _ => approval.changed_at.seen_from(now),
            },
            result: approval.result(),
            offers_once: approval.offered.contains(&GrantScope::Once),
            offers_session: session_ends
                .filter(|_| approval.offered.contains(&GrantScope::Session)),
            session_id: session.as_ref().map(|session| session.id.clone()),
            facts: facts(approval),
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.status == Status::Requested
    }

    pub fn is_granted(&self) -> bool {
        self.status == Status::Granted
    }
}

/// The operator's title, or `Delete customer` for `acme:crm:delete_customer`.
fn action(approval: &Approval) -> String {
    match (&approval.title, approval.method.as_deref()) {
        (Some(title), _) => title.clone(),
        (None, None | Some("tools/call" | "prompts/get")) => {
            let name =
                approval.tool.rsplit(':').next().unwrap_or_default().replace(['_', '-'], " ");
            let mut letters = name.chars();
            letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
        }
        (None, Some("resources/read")) => "Read resource".into(),
        (None, Some(method)) => method.to_owned(),
    }
}

fn facts(approval: &Approval) -> Vec<(&'static str, String)> {
    let (caller, asked) = (&approval.caller, approval.requested_at.to_string());
    let facts = [
        ("Name", Some(&approval.tool)),
        ("Method", approval.method.as_ref()),
        ("Server", Some(&approval.server)),
        (if caller.agent { "Agent" } else { "Client" }, caller.client.as_ref()),
        ("Subject", Some(&caller.subject)),
        ("Tenant", caller.tenant.as_ref()),
        ("Issuer", Some(&caller.issuer)),
        ("Session", approval.session.as_ref().map(|session| &session.name)),
        ("Asked at", Some(&asked)),
        ("Answered by", approval.answered_by.as_ref()),
        ("Audit id", approval.outcome.as_ref().map(|outcome| &outcome.decision_id)),
        ("Request", Some(&approval.id)),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, reveal(value?)))).collect()
}
