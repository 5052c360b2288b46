//! Runs a described call through the gate's own steps, with nothing spent or recorded.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use chrono::DateTime;
use http::HeaderName;
use serde::Serialize;
use serde_json::{Value, json};

use super::remedy::remedy;
use super::who::{Terms, Who};
use crate::base::clock::{Clock, Time};
use crate::base::crypto::Digest;
use crate::base::json::Json;
use crate::call::{Headers, Mode, Peer, Protocol, Request, RouteKind, Server, uri};
use crate::catalog::Kind;
use crate::config::Snapshot;
use crate::denial::{Denial, Reason};
use crate::gate::{Call, Context, Grounds, Judgement, Refusal, Step, judge};
use crate::identity::{Binding, Standing, Supposed, Token, Unverified};

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Call")]
pub struct Question {
    /// The tool, by its full name or as the server has it
    #[arg(long)]
    pub tool: Option<String>,
    /// A resource to read
    #[arg(long, value_name = "URI")]
    pub resource: Option<String>,
    /// A prompt to get
    #[arg(long)]
    pub prompt: Option<String>,
    /// A REST call, such as 'GET /invoices/7?expand=lines', below the server's URL
    #[arg(long)]
    pub request: Option<String>,
    /// The arguments, or the body of a REST call
    #[arg(long, value_name = "JSON")]
    pub arguments: Option<String>,
    /// The server's URL [default: the one that offers the tool]
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
    /// When, such as 2027-01-05T09:00:00Z [default: now]
    #[arg(long)]
    pub time: Option<String>,
    /// [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    pub source_ip: Option<IpAddr>,
    /// A request header, such as 'x-region: eu'; may be repeated
    #[arg(long = "header", value_name = "HEADER")]
    pub headers: Vec<String>,
    /// The client's verified mTLS identity, such as a SPIFFE ID
    #[arg(long, value_name = "ID")]
    pub peer: Option<String>,
    /// The `inputResponses` of an MCP call
    #[arg(long, value_name = "JSON")]
    pub responses: Option<String>,
}

/// Who asks: a description, or the claims of a real token.
#[derive(Clone, Copy)]
pub enum Asker<'a> {
    Described(&'a Who),
    Token(Unverified<'a>),
}

#[derive(Serialize)]
pub struct Report {
    pub server: String,
    /// What really happens: true also when a refusal is only recorded.
    pub allowed: bool,
    /// The code of the refusal, enforced or not.
    pub reason: Option<&'static str>,
    pub message: Option<String>,
    pub steps: Vec<StepReport>,
    /// What change would allow the call.
    pub remedy: Option<String>,
    pub policy_input: Option<Value>,
    /// `file:line` of the policy rule that decided.
    pub policy_rule: Option<String>,
    /// False for a name that no caller could reach, as after a slip of spelling.
    #[serde(skip)]
    pub in_catalog: bool,
}

#[derive(Serialize)]
pub struct StepReport {
    pub step: Step,
    pub passed: bool,
    pub detail: String,
}

impl Asker<'_> {
    pub fn suppose(
        self,
        snapshot: &Snapshot,
        server: &Server,
        now: Time,
    ) -> Result<Result<Supposed, Denial>, String> {
        let who = match self {
            Self::Described(who) => who,
            Self::Token(token) => return Ok(snapshot.identity.suppose(token, server, now)),
        };
        let bound = |kind| {
            [kind, Binding::Both]
                .contains(&who.binding.unwrap_or(Binding::Dpop))
                .then_some(Digest([0; 32]))
        };
        let terms = Terms {
            audience: &server.url,
            now,
            lifetime: None,
            proof_key: bound(Binding::Dpop),
            certificate: bound(Binding::Mtls),
        };
        Ok(snapshot.identity.suppose(
            Unverified::Claims(
                who.claims(&snapshot.identity.issuers, &terms)?.to_string().as_bytes(),
            ),
            server,
            now,
        ))
    }
}

impl Question {
    /// An error means that the question itself is wrong.
    pub async fn rehearse(&self, snapshot: &Snapshot, asker: Asker<'_>) -> Result<Report, String> {
        let now = match &self.time {
            Some(text) => Time::from_unix(
                DateTime::parse_from_rfc3339(text)
                    .map_err(|_| format!("`{text}` is not a time such as 2027-01-05T09:00:00Z"))?
                    .timestamp(),
            ),
            None => Clock::system().now(),
        };
        let server = self.server(snapshot)?;
        let sent = self.sent(snapshot, server)?;
        let relative = sent.request();
        if let Some(report) = routed(snapshot, server, &relative) {
            return Ok(report);
        }
        let source = Some(self.source_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()));
        let extra_headers = self.parse_headers()?;
        let relative_target = if server.protocol == Protocol::Rest { relative.target } else { "" };
        let request = Request {
            host: server.origin.split_once("://").map_or("", |(_, host)| host),
            target: &[&server.seen_path, relative_target].concat(),
            headers: merge_headers(&relative.headers, &extra_headers),
            peer: Peer {
                address: source,
                principal: self.peer.as_deref().unwrap_or_default(),
                certificate: None,
            },
            ..sent.request()
        };
        let call = Call::read(&request, server, relative.path(), &snapshot.access.catalog);

        let context = Context { snapshot, server, request: &request, source, now };
        let caller = asker.suppose(snapshot, server, now)?;
        let judged = match &caller {
            Ok(caller) => judge(&context, caller.token(), &call)
                .await
                .and_then(|judgement| unapproved(&context, caller.token(), &call, judgement)),
            Err(denial) => Err(Step::Identify.refuses()(denial.clone())),
        };
        Ok(report(&context, caller.as_ref().ok().map(|caller| &**caller.token()), &call, judged)
            .await)
    }

    fn parse_headers(&self) -> Result<Vec<(HeaderName, &str)>, String> {
        self.headers
            .iter()
            .map(|line| {
                let header = line.split_once(':').and_then(|(name, value)| {
                    Some((HeaderName::try_from(name.trim()).ok()?, value.trim()))
                });
                header.ok_or_else(|| format!("`{line}` is not a header such as `x-region: eu`"))
            })
            .collect()
    }

    pub(super) fn server<'s>(&self, snapshot: &'s Snapshot) -> Result<&'s Arc<Server>, String> {
        if let Some(url) = &self.server {
            return snapshot.servers.named(url);
        }
        let protocol = if self.request.is_some() { Protocol::Rest } else { Protocol::Mcp };
        let fitting: Vec<_> =
            snapshot.servers.all().iter().filter(|server| server.protocol == protocol).collect();
        let offers = |server: &&&Arc<Server>| {
            let Ok(sent) = self.sent(snapshot, server) else { return false };
            let request = sent.request();
            Call::read(&request, server, request.path(), &snapshot.access.catalog)
                .first_tool()
                .is_some()
        };
        match (&fitting.iter().filter(offers).collect::<Vec<_>>()[..], fitting.first()) {
            ([only], _) => Ok(only),
            ([], Some(first)) => Ok(first),
            ([], None) if protocol == Protocol::Mcp => Err("the config has only REST servers; name the call as a request, such as `GET /invoices`".into()),
            ([], None) => Err("the config has no REST server".into()),
            (several, _) => Err(format!("several servers offer this; name one: {}", several.iter().map(|server| server.url.as_str()).collect::<Vec<_>>().join(", "))),
        }
    }

    pub(super) fn sent(&self, snapshot: &Snapshot, server: &Server) -> Result<Sent, String> {
        let catalog = &snapshot.access.catalog;
        let on_the_wire = |kind, name: &str| {
            let offer = catalog.offer(server).filter(|offer| offer.named(kind, name).is_none());
            let tool = offer.and_then(|offer| {
                offer
                    .entries(catalog, name.split(':').next())
                    .find(|tool| tool.kind == kind && tool.name == name)
            });
            json!(offer.zip(tool).map_or(name.to_owned(), |(offer, tool)| offer.wire_name(tool)))
        };
        let arguments = self.arguments.as_deref().unwrap_or("{}");
        Json::parse(arguments.as_bytes())
            .map_err(|error| format!("the arguments are not valid JSON: {error}"))?;
        let responses = match &self.responses {
            Some(_) if self.tool.is_none() && self.prompt.is_none() => {
                return Err("`responses` requires `tool` or `prompt`".into());
            }
            Some(responses) => {
                Json::parse(responses.as_bytes())
                    .map_err(|error| format!("the responses are not valid JSON: {error}"))?;
                format!(r#","inputResponses":{responses}"#)
            }
            None => String::new(),
        };
        let (method, params) = match (&self.tool, &self.prompt, &self.resource, &self.request, server.protocol) {
            (Some(name), None, None, None, Protocol::Mcp) => ("tools/call", format!(r#"{{"name":{},"arguments":{arguments}{responses}}}"#, on_the_wire(Kind::Tool, name))),
            (None, Some(name), None, None, Protocol::Mcp) => ("prompts/get", format!(r#"{{"name":{},"arguments":{arguments}{responses}}}"#, on_the_wire(Kind::Prompt, name))),
            (None, None, Some(uri), None, Protocol::Mcp) => ("resources/read", json!({"uri": uri}).to_string()),
            (None, None, None, Some(line), Protocol::Rest) => {
                let (method, target) = line.trim().split_once(' ').ok_or("a request is a method and a path, such as `GET /invoices`")?;
                return Ok(Sent::new(method, target.trim(), self.arguments.clone().unwrap_or_default()));
            }
            _ => return Err("name one of `tool`, `resource` and `prompt` for an MCP server, or `request` for a REST server".into()),
        };
        Ok(Sent::new(
            "POST",
            "/",
            format!(r#"{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{params}}}"#),
        ))
    }
}

/// What a client would send, with the target below the server's URL.
pub(super) struct Sent {
    pub method: String,
    pub target: String,
    length: String,
    pub body: String,
}

impl Sent {
    fn new(method: &str, target: &str, body: String) -> Self {
        let length = body.len().to_string();
        Self { method: method.to_uppercase(), target: target.to_owned(), length, body }
    }

    pub fn request(&self) -> Request<'_> {
        Request {
            method: &self.method,
            target: &self.target,
            headers: Headers::new(vec![
                ("content-type", b"application/json"),
                ("content-length", self.length.as_bytes()),
            ]),
            body: self.body.as_bytes(),
            ..Request::default()
        }
    }
}

/// A header in `overrides` replaces the one of the same name in `defaults`.
fn merge_headers<'a>(defaults: &Headers<'a>, overrides: &'a [(HeaderName, &str)]) -> Headers<'a> {
    let is_overridden = |name: &str| overrides.iter().any(|(other, _)| other == name);
    let kept = defaults.all().iter().copied().filter(|(name, _)| !is_overridden(name));
    let added = overrides.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    Headers::new(kept.chain(added).collect())
}

/// Step 4, for a call that brings no attestation and has no grant.
fn unapproved(
    context: &Context<'_>,
    token: &Token,
    call: &Call<'_>,
    mut judgement: Judgement,
) -> Result<Judgement, Refusal> {
    let Some(need) = judgement.grounds.as_ref().ok().and_then(Grounds::need) else {
        return Ok(judgement);
    };
    let denial = context.snapshot.approvals.lacking(&need, &call.exact(token, context.server));
    let refusal = Step::Approve.refuses()(denial);
    match call.first_tool().filter(|_| context.shadows(token, call)) {
        Some(tool) => judgement.shadow(refusal, tool),
        None => return Err(refusal),
    }
    Ok(judgement)
}

/// The verdict on a request that is settled by its path, whoever sends it and in every mode.
fn routed(snapshot: &Snapshot, server: &Server, request: &Request<'_>) -> Option<Report> {
    let whole = Request {
        method: request.method,
        host: server.origin.split_once("://")?.1,
        target: &[&server.path, request.target].concat(),
        pin: Some(&server.url),
        ..Request::default()
    };
    let is_public = server.protocol == Protocol::Rest
        && snapshot
            .servers
            .route(&whole)
            .is_ok_and(|route| matches!(route.kind, RouteKind::Public));
    let denial = uri::check_path(request.path()).err();
    let message = denial.as_ref().map(Denial::to_string);
    let detail = message.clone().or(is_public.then(|| "this route is public".into()))?;
    Some(Report {
        server: server.url.clone(),
        allowed: denial.is_none(),
        reason: denial.as_ref().map(|denial| denial.reason.code()),
        steps: vec![StepReport { step: Step::Identify, passed: denial.is_none(), detail }],
        remedy: message.clone(),
        message,
        policy_input: None,
        policy_rule: None,
        in_catalog: true,
    })
}

async fn report(
    context: &Context<'_>,
    token: Option<&Token>,
    call: &Call<'_>,
    judged: Result<Judgement, Refusal>,
) -> Report {
    let Context { snapshot, server, .. } = *context;
    let allowed = judged.is_ok() || server.mode == Mode::Observe;
    let refusal = judged.and_then(|judgement| judgement.grounds).err();
    let located = token.zip(call.uses().next()).and_then(|(token, entry)| {
        Some((
            token,
            snapshot
                .access
                .locate(token, server, entry, call.arguments.as_ref().unwrap_or(&Json::Null))
                .ok()?,
        ))
    });
    let entitlement =
        located.as_ref().and_then(|(token, used)| snapshot.access.entitle(token, used).ok());
    let input = located.as_ref().zip(entitlement.as_ref()).map(|((token, used), entitlement)| {
        context.input(token, call, used, entitlement.persona().map(|persona| &**persona))
    });
    let outcome = match snapshot.policy.as_ref().zip(input.as_ref()) {
        Some((policy, input)) => policy.decide(input).await.ok(),
        None => None,
    };
    let policy_rule =
        outcome.as_ref().and_then(crate::policy::Outcome::get_rule_location).map(str::to_owned);
    let describe_policy = |step| match (&outcome, &policy_rule) {
        _ if step != Step::Policy => String::new(),
        (Some(crate::policy::Outcome::Failed(cause)), _) => format!(": {cause}"),
        (_, Some(location)) => format!(", by the rule at {location}"),
        _ => String::new(),
    };

    let passed = |step| match step {
        Step::Identify => token.map(describe).unwrap_or_default(),
        Step::Entitle => {
            let by = entitlement
                .as_ref()
                .and_then(|entitlement| entitlement.persona())
                .map(|persona| format!("the persona {}", persona.name));
            let whitelist = token
                .is_some_and(|token| token.standing.is_agent())
                .then(|| "the agent's whitelist".to_owned());
            let tool = call
                .first_tool()
                .map(|tool| format!("{} ({})", tool.name, tool.effect))
                .unwrap_or_default();
            let rows = entitlement
                .as_ref()
                .and_then(|entitlement| entitlement.restrict())
                .map(|rows| format!(", with x-toolgate-restrict: {rows}"));
            format!(
                "{tool} is allowed by {}{}",
                whitelist.into_iter().chain(by).collect::<Vec<_>>().join(" and "),
                rows.unwrap_or_default()
            )
        }
        Step::Policy if snapshot.policy.is_none() => "there is no policy".into(),
        Step::Policy => "`allow` is true, and no `deny` rule fires".into(),
        Step::Approve => "no approval is needed".into(),
    };
    let reached = [Step::Identify, Step::Entitle, Step::Policy, Step::Approve]
        .into_iter()
        .filter(|&step| refusal.as_ref().is_none_or(|refusal| step <= refusal.step));
    let steps = reached.map(|step| match refusal.as_ref().filter(|refusal| refusal.step == step) {
        Some(refusal) => StepReport {
            step,
            passed: false,
            detail: format!("{}{}", refusal.denial, describe_policy(step)),
        },
        None => StepReport { step, passed: true, detail: passed(step) + &describe_policy(step) },
    });
    Report {
        server: server.url.clone(),
        allowed,
        reason: refusal.as_ref().map(|refusal| refusal.denial.reason.code()),
        message: refusal.as_ref().map(|refusal| refusal.denial.to_string()),
        steps: steps.collect(),
        remedy: refusal.as_ref().map(|refusal| {
            remedy(&refusal.denial, context, token, call, located.as_ref().map(|(_, used)| used))
        }),
        policy_rule: policy_rule.clone(),
        policy_input: input.zip(snapshot.policy.as_ref()).and_then(|(input, policy)| {
            serde_json::from_str(&policy.build_redacted_document(&input).verbatim()).ok()
        }),
        in_catalog: call.fault.as_ref().is_none_or(|fault| fault.reason != Reason::ToolUnknown),
    }
}

fn describe(token: &Token) -> String {
    let who = match (&token.standing, &token.client) {
        (Standing::Person, _) | (_, None) => token.subject.clone(),
        (_, Some(client)) if token.acts_alone => format!("the agent {client}"),
        (_, Some(client)) => format!("the agent {client} for {}", token.subject),
    };
    let personas =
        if token.personas.is_empty() { "none".to_owned() } else { token.personas.join(", ") };
    format!(
        "{who}; tenant {}; personas {personas}; binding {}",
        token.tenant.as_deref().unwrap_or("none"),
        token.binding()
    )
}
