//! The pages. They have no script, and load nothing.

use std::sync::LazyLock;

use askama::Template;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::card::Card;
use super::html::Arguments;
use super::text::{reveal, shortened};
use super::view::{Approval, Approvals};
use crate::approval::Status;
use crate::base::clock::Time;
use crate::base::crypto::Digest;
use crate::denial::{Class, Denial, Reason};
use crate::gate::Reply;

/// What every page has around it.
#[derive(Clone)]
pub struct Frame {
    pub url: String,
    pub now: Time,
    pub viewer: Option<Viewer>,
}

#[derive(Clone)]
pub struct Viewer {
    pub name: Option<String>,
    /// Ties a form to this sign-in.
    pub form_token: String,
    /// The id of the request in view, if any.
    pub about: String,
}

pub struct Link {
    pub label: String,
    pub url: String,
}

/// A part of the inbox.
pub struct Section {
    pub name: &'static str,
    pub statuses: &'static [Status],
    title: &'static str,
    empty: &'static str,
}

#[derive(Template)]
#[template(path = "approval.html")]
struct ApprovalPage {
    frame: Frame,
    card: Card,
    /// None if they are no longer kept.
    arguments: Option<Arguments>,
    responses: Option<Arguments>,
    notice: Option<String>,
}

#[derive(Template)]
#[template(path = "inbox.html")]
struct InboxPage<'a> {
    frame: &'a Frame,
    lists: Vec<List<'a>>,
}

struct List<'a> {
    section: &'a Section,
    cards: Vec<Card>,
    next: Option<&'a str>,
}

#[derive(Template)]
#[template(path = "message.html")]
struct MessagePage<'a> {
    frame: &'a Frame,
    title: &'a str,
    text: &'a str,
    detail: Option<String>,
    links: Vec<Link>,
}

impl Frame {
    /// `refusal` is why an answer to it was not taken.
    pub async fn approval(
        &self,
        approval: Approval,
        refusal: Option<&Denial>,
    ) -> Result<Reply, Denial> {
        let notice = refusal.map(|denial| match denial.reason {
            Reason::ApprovalSettled => {
                format!(
                    "Nothing was changed: this request was already {}.",
                    approval.state().to_lowercase()
                )
            }
            Reason::ApprovalUnknown => {
                format!(
                    "Nothing was changed: {}.",
                    denial.detail.as_deref().unwrap_or("it is gone")
                )
            }
            _ => format!("Nothing was changed: {}.", reveal(&denial.to_string())),
        });
        let frame = self.clone();
        // Megabytes of arguments must not hold up the calls that share this thread.
        let rendering = tokio::task::spawn_blocking(move || {
            let [arguments, responses] = [&approval.arguments, &approval.input_responses]
                .map(|json| json.as_ref().map(|json| Arguments::new(json.get())));
            let card = Card::new(&approval, frame.now);
            page(&ApprovalPage { frame, card, arguments, responses, notice })
        });
        rendering.await.map_err(|_| Reason::InternalError)?
    }

    pub fn inbox(&self, lists: &[(&Section, Approvals)]) -> Result<Reply, Denial> {
        let lists = lists.iter().map(|(section, listed)| List {
            section,
            cards: listed.approvals.iter().map(|approval| Card::new(approval, self.now)).collect(),
            next: listed.next.as_deref(),
        });
        page(&InboxPage { frame: self, lists: lists.collect() })
    }

    pub fn message(&self, title: &str, text: &str, links: Vec<Link>) -> Result<Reply, Denial> {
        page(&MessagePage { frame: self, title, text, detail: None, links })
    }

    pub fn without_sign_in(&self, id: Option<&str>) -> Result<Reply, Denial> {
        let command = id.map_or("list".into(), |id| format!("show {id}"));
        page(&MessagePage {
            frame: self,
            title: "Answer in a terminal",
            text: "Signing in is not set up here; the operator can add it with portal.sign_in. Until then, start with this command:",
            detail: Some(format!("toolgate approvals {command} --portal {}", self.url)),
            links: Vec::new(),
        })
    }

    /// `back` leads to the request that this was about, or to the inbox.
    pub fn refusal(&self, denial: &Denial, back: String) -> Reply {
        let class = denial.reason.class();
        let (title, text, label) = match denial.reason {
            Reason::ApprovalUnknown => (
                "Nothing here for you to answer",
                "The link may be old or incomplete, or meant for another account.",
                "See your approvals",
            ),
            Reason::RouteUnknown => ("No such page", "Check the address.", "See your approvals"),
            Reason::SignInFailed => (
                "Signing in did not work",
                "If it fails again, show the operator what is written below.",
                "Try again",
            ),
            _ if class.challenges() => (
                "Your sign-in has run out",
                "Nothing was changed. Sign in, and then answer again.",
                "Sign in",
            ),
            _ if class == Class::Unavailable => {
                ("Not available just now", "Try again in a moment.", "Try again")
            }
            _ => ("That did not work", "Nothing was changed.", "Go back"),
        };
        let detail = format!("{}: {}", denial.reason.code(), reveal(&denial.to_string()));
        let is_plain = class.challenges() || class == Class::NotFound;
        let links = vec![Link { label: label.into(), url: back }];
        let message =
            MessagePage { frame: self, title, text, detail: (!is_plain).then_some(detail), links };
        html(message.render().unwrap_or_default())
    }

    fn style(&self) -> &'static str {
        STYLE
    }
}

impl Viewer {
    fn shown_name(&self) -> String {
        shortened(&reveal(self.name.as_deref().unwrap_or_default()), 60)
    }
}

fn page(template: &impl Template) -> Result<Reply, Denial> {
    template.render().map(html).map_err(|_| Reason::InternalError.into())
}

fn html(body: String) -> Reply {
    Reply { status: 200, headers: vec![("content-type", "text/html; charset=utf-8".into())], body }
}

pub static SECTIONS: [Section; 3] = [
    Section {
        name: "waiting",
        statuses: &[Status::Requested],
        title: "Waiting for you",
        empty: "Nothing is waiting.",
    },
    Section {
        name: "granted",
        statuses: &[Status::Granted],
        title: "Approved",
        empty: "No approval is in force.",
    },
    Section {
        name: "earlier",
        statuses: &[Status::Consumed, Status::Denied, Status::Revoked, Status::Expired],
        title: "Earlier",
        empty: "Nothing recent.",
    },
];

pub static POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = BASE64_STANDARD.encode(Digest::of(STYLE.as_bytes()).0);
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    )
});

const STYLE: &str = include_str!("templates/style.css");
