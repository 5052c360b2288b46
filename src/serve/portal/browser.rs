//! What a browser can do: sign in and out, look at requests, and answer with a form.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;

use super::jar::Jar;
use super::oidc::{Attempt, Visitor, failed};
use super::pages::{Frame, Link, SECTIONS, Viewer};
use super::sign_ins::{self, MAX_VISIT_SECONDS, Marks};
use super::{Fields, approvals, invalid, note_refusal};
use crate::approval::Decision;
use crate::base::crypto::{hex, random};
use crate::call::{Header, Request};
use crate::config::Portal;
use crate::denial::{Class, Denial, Reason};
use crate::gate::{Desk, Gate, Reply};

pub struct Browser<'a> {
    gate: &'a Arc<Gate>,
    portal: &'a Portal,
    request: &'a Request<'a>,
    jar: Jar<'a>,
    frame: Frame,
    /// The request that this visit is about, to come back to after signing in.
    about: Option<String>,
    subject: Option<String>,
}

impl<'a> Browser<'a> {
    pub fn new(gate: &'a Arc<Gate>, portal: &'a Portal, request: &'a Request<'a>) -> Self {
        let frame = Frame { url: portal.url.clone(), now: gate.now(), viewer: None };
        let jar = Jar::new(gate, portal, request);
        Self { gate, portal, request, jar, frame, about: None, subject: None }
    }

    pub async fn answer(mut self, path: &[&str]) -> Reply {
        let mut reply = match self.route(path).await {
            Ok(reply) => reply,
            Err(denial) => self.refuse(&denial),
        };
        reply.headers.extend(self.jar.changes.into_iter().map(|cookie| ("set-cookie", cookie)));
        reply
    }

    async fn route(&mut self, path: &[&str]) -> Result<Reply, Denial> {
        if let ["approvals", id] = path {
            self.about = request_id(id);
        }
        match (self.request.method, path) {
            ("GET", []) => Ok(redirect(self.portal.link(None))),
            ("GET", ["approvals"]) => self.inbox().await,
            ("GET", ["approvals", id]) => {
                let desk = self.desk().await?;
                self.frame.approval(approvals::whole(&desk, id).await?, None).await
            }
            ("POST", ["approvals", id]) => self.decide(id).await,
            ("POST", ["sessions", id, "end"]) => {
                let desk = self.desk().await?;
                self.form()?;
                desk.end_session(id).await?;
                Ok(redirect(self.portal.link(None)))
            }
            ("GET", ["sign-in"]) => self.sign_in().await,
            ("GET", ["callback"]) => self.callback("").await,
            ("GET", ["callback", name]) => self.callback(name).await,
            ("POST", ["sign-out"]) => self.sign_out().await,
            _ => Err(Reason::RouteUnknown.into()),
        }
    }

    async fn inbox(&mut self) -> Result<Reply, Denial> {
        let (desk, query) = (self.desk().await?, Fields::of_query(self.request));
        let (only, before) = (query.one("show")?, approvals::before(&query)?);
        let mut lists = Vec::new();
        for section in SECTIONS.iter().filter(|own| only.is_none_or(|name| name == own.name)) {
            lists.push((section, approvals::page(&desk, section.statuses, before, LISTED).await?));
        }
        (!lists.is_empty()).ok_or(Reason::RouteUnknown)?;
        self.frame.inbox(&lists)
    }

    async fn decide(&mut self, id: &str) -> Result<Reply, Denial> {
        let (desk, form) = (self.desk().await?, self.form()?);
        let decision = match form.one("answer")?.ok_or_else(|| invalid("`answer` is missing"))? {
            "deny" => Ok(Decision::Deny),
            "revoke" => Ok(Decision::Revoke),
            scope => approvals::granting(scope),
        };
        let stays = form.one("from")?.is_none();
        match async { desk.decide(id, decision?).await }.await {
            Ok(consent) => Ok(redirect(self.portal.link(stays.then_some(&consent.id)))),
            Err(denial) => {
                let page = self.frame.approval(approvals::whole(&desk, id).await?, Some(&denial));
                Ok(self.marked(page.await?, &denial))
            }
        }
    }

    async fn sign_in(&mut self) -> Result<Reply, Denial> {
        let query = Fields::of_query(self.request);
        self.about = query.one("request")?.and_then(request_id);
        let client = match (&self.portal.sign_in[..], query.one("with")?) {
            ([], _) => return self.frame.without_sign_in(self.about.as_deref()),
            ([only], None) => only,
            (all, Some(name)) => {
                all.iter().find(|own| own.name == name).ok_or(Reason::RouteUnknown)?
            }
            (all, None) => {
                let choices = all.iter().map(|client| Link {
                    label: if client.name.is_empty() { &client.issuer.name } else { &client.name }
                        .clone(),
                    url: self.sign_in_url(Some(&client.name)),
                });
                return self.frame.message(
                    "Sign in",
                    "Choose where your account is.",
                    choices.collect(),
                );
            }
        };
        let (attempt, state) = (Attempt::new(client, self.about.clone()), hex(random::<16>()));
        let afresh = self.jar.get::<bool>(SIGNED_OUT).is_some();
        let url = attempt.start((self.portal, client), &state, afresh).await?;
        // Several tabs can be signing in at once, but abandoned attempts must not fill the headers.
        for old in self.jar.names(ATTEMPT).iter().rev().skip(MAX_ATTEMPTS - 1) {
            self.jar.remove(old);
        }
        self.jar.put(&format!("{ATTEMPT}{state}"), &attempt, ATTEMPT_SECONDS)?;
        Ok(redirect(url.into()))
    }

    async fn callback(&mut self, name: &str) -> Result<Reply, Denial> {
        let client = self.portal.sign_in.iter().find(|client| client.name == name);
        let (client, query) = (client.ok_or(Reason::RouteUnknown)?, Fields::of_query(self.request));
        let cookie = format!("{ATTEMPT}{}", query.one("state")?.unwrap_or_default());
        let attempt: Attempt = self.jar.get(&cookie).ok_or_else(|| {
            failed("it began in another browser, or too long ago, or cookies are blocked")
        })?;
        self.jar.remove(&cookie);
        self.about = attempt.request.clone();
        let mut visitor = attempt.finish((self.portal, client), &query, self.gate.now()).await?;
        // Refused here and as a failure, since signing in again would only bring the same token.
        let desk = visitor.desk(self.gate, self.portal).await.map_err(|denial| {
            match denial.reason.class() {
                Class::Unavailable => denial,
                _ => failed(format!("{}: {denial}", denial.reason.code())),
            }
        })?;
        (desk.token().issuer.name == client.issuer.name)
            .ok_or_else(|| failed("the token is another issuer's"))?;
        visitor.marks = Marks::for_sign_in(self.gate, desk.token()).await?;
        let life = desk.token().expires().unix() - self.gate.now().unix();
        self.jar.put(VISITOR, &visitor, life.min(MAX_VISIT_SECONDS))?;
        self.jar.remove(SIGNED_OUT);
        Ok(redirect(self.portal.link(self.about.as_deref())))
    }

    async fn sign_out(&mut self) -> Result<Reply, Denial> {
        let form = match self.visitor() {
            Ok(_) => self.form()?,
            // Its cookie has run out already, but the issuer may still know this browser.
            Err(_) => self.check_origin().map(|()| Fields::parse(self.request.body))?,
        };
        self.about = form.one("request")?.and_then(request_id);
        match self.desk().await {
            Ok(desk) => sign_ins::end_all(self.gate, desk.token()).await?,
            Err(denial) if denial.reason.class() == Class::Unavailable => return Err(denial),
            Err(_) => {}
        }
        self.jar.remove(VISITOR);
        self.jar.put(SIGNED_OUT, &true, MAX_VISIT_SECONDS)?;
        self.frame.viewer = None;
        let again = Link { label: "Sign in".into(), url: self.sign_in_url(None) };
        self.frame.message("Signed out", "You have signed out of toolgate.", vec![again])
    }

    async fn desk(&mut self) -> Result<Desk, Denial> {
        let visitor = self.visitor()?;
        let desk = visitor.desk(self.gate, self.portal).await?;
        visitor.marks.check(self.gate, desk.token()).await?;
        let subject = self.subject.insert(desk.token().subject.clone());
        if let Some(viewer) = &mut self.frame.viewer {
            viewer.name.get_or_insert_with(|| subject.clone());
        }
        Ok(desk)
    }

    fn visitor(&mut self) -> Result<Visitor, Denial> {
        let visitor: Visitor = self.jar.get(VISITOR).ok_or(Reason::TokenMissing)?;
        self.frame.viewer = Some(Viewer {
            name: visitor.name.clone(),
            form_token: self.gate.store().mac("portal-form", visitor.token.as_bytes()).to_string(),
            about: self.about.clone().unwrap_or_default(),
        });
        Ok(visitor)
    }

    /// The fields of a form that one of this visitor's own pages sent.
    fn form(&self) -> Result<Fields, Denial> {
        self.check_origin()?;
        let form = Fields::parse(self.request.body);
        let tokens = self.frame.viewer.as_ref().zip(form.one("form_token")?);
        Reason::RequestForged.unless(tokens.is_some_and(|(viewer, sent)| {
            verify_slices_are_equal(viewer.form_token.as_bytes(), sent.as_bytes()).is_ok()
        }))?;
        Ok(form)
    }

    fn check_origin(&self) -> Result<(), Denial> {
        let origin = self.request.headers.one(Header::Origin)?;
        Reason::RequestForged.unless(origin.is_none_or(|origin| origin == self.portal.origin))
    }

    fn refuse(&mut self, denial: &Denial) -> Reply {
        let needs_sign_in = denial.reason.class().challenges();
        if needs_sign_in {
            self.jar.remove(VISITOR);
            self.frame.viewer = None;
            if self.request.method == "GET" {
                return redirect(self.sign_in_url(None));
            }
        }
        let back = self.about.as_deref().filter(|_| denial.reason != Reason::ApprovalUnknown);
        let page = self.frame.refusal(denial, self.portal.link(back));
        self.marked(page, denial)
    }

    fn marked(&self, mut page: Reply, denial: &Denial) -> Reply {
        let id = note_refusal(self.gate, denial, self.subject.as_deref());
        page.headers.push(("x-toolgate-reason", denial.reason.code().to_owned()));
        page.headers.push(("x-toolgate-decision-id", id.as_str().to_owned()));
        // A 401 would need a challenge, and a page has none to give.
        let class = denial.reason.class();
        Reply { status: if class.challenges() { 403 } else { class.status() }, ..page }
    }

    fn sign_in_url(&self, with: Option<&str>) -> String {
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(self.about.iter().map(|id| ("request", id)))
            .extend_pairs(with.map(|name| ("with", name)))
            .finish();
        format!("{}/sign-in?{query}", self.portal.url).trim_end_matches('?').to_owned()
    }
}

fn request_id(text: &str) -> Option<String> {
    (text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| text.to_owned())
}

fn redirect(url: String) -> Reply {
    Reply { status: 303, headers: vec![("location", url)], body: String::new() }
}

const VISITOR: &str = "visitor";
const ATTEMPT: &str = "attempt-";
const SIGNED_OUT: &str = "signed-out";
const MAX_ATTEMPTS: usize = 5;
const ATTEMPT_SECONDS: i64 = 600;
const LISTED: usize = 25;
