//! Steps 2 and 3. They spend and record nothing, so `explain` runs them just as a door does.

use std::net::IpAddr;
use std::sync::Arc;

use super::Call;
use crate::access::{Access, Admission, Entitlement, Persona, Restrict, Use};
use crate::approval::Need;
use crate::base::clock::Time;
use crate::base::json::Json;
use crate::base::values::words;
use crate::call::{Request, Server};
use crate::catalog::Tool;
use crate::config::Snapshot;
use crate::denial::{Class, Denial, PolicyDetails, Reason};
use crate::identity::Token;
use crate::policy::{self, Clearance, Input};

pub struct Context<'a> {
    pub snapshot: &'a Snapshot,
    pub server: &'a Server,
    pub request: &'a Request<'a>,
    pub source: Option<IpAddr>,
    pub now: Time,
}

pub struct Judgement {
    /// The evidence, or the refusal that a shadowed tenant does not enforce.
    pub grounds: Result<Grounds, Refusal>,
    pub persona: Option<Arc<Persona>>,
    pub restrict: Option<Restrict>,
}

impl Judgement {
    /// Adds the restriction and the shadowed denial of the call that a request continues.
    pub(super) fn inherit(&mut self, continued: Option<Self>) {
        let Some(continued) = continued else { return };
        self.persona = self.persona.take().or(continued.persona);
        self.restrict = self.restrict.max(continued.restrict);
        if continued.grounds.is_err() && matches!(self.grounds, Ok(Grounds::Housekeeping(_))) {
            self.grounds = continued.grounds;
        }
    }

    /// Lets the call go on in spite of a refusal.
    pub fn shadow(&mut self, refusal: Refusal, tool: &Tool) {
        self.grounds = Err(refusal);
        // The tenant boundary holds in every mode, and only the upstream knows whose a row is.
        self.restrict = self.restrict.max(tool.api.is_none().then_some(Restrict::Tenant));
    }
}

/// The evidence of steps 2 and 3.
pub enum Grounds {
    Housekeeping(Admission),
    /// For each entry that the call uses.
    Uses(Vec<(Entitlement, Clearance)>),
}

impl Grounds {
    /// Those of the first use. [`judge`] checks that all uses have the same header changes.
    pub fn policy_details(&self) -> Option<&Arc<PolicyDetails>> {
        let Self::Uses(uses) = self else { return None };
        uses.first()?.1.details()
    }

    pub fn need(&self) -> Option<Need> {
        match self {
            Self::Housekeeping(_) => None,
            Self::Uses(uses) => Need::of(uses.iter()),
        }
    }
}

pub struct Refusal {
    pub step: Step,
    pub denial: Denial,
}

words! {
    Step {
        Identify = "identify",
        Entitle = "entitle",
        Policy = "policy",
        Approve = "approve",
    }
}

impl Step {
    pub fn refuses(self) -> impl Fn(Denial) -> Refusal {
        move |denial| Refusal { step: self, denial }
    }
}

pub async fn judge(
    context: &Context<'_>,
    token: &Token,
    call: &Call<'_>,
) -> Result<Judgement, Refusal> {
    let access = &context.snapshot.access;
    if let Some(fault) = &call.fault {
        return Err(Step::Entitle.refuses()(access.disclose(token, context.server, fault)));
    }
    if call.first_tool().is_none() {
        return evaluate_protocol_message(access, context.server, token);
    }

    // All boundaries come first, so another tenant's entry fails just where an unknown one does.
    let arguments = call.arguments.as_ref().unwrap_or(&Json::Null);
    let uses = call.uses().map(|entry| access.locate(token, context.server, entry, arguments));
    let uses = uses.collect::<Result<Vec<_>, _>>().map_err(Step::Entitle.refuses())?;
    let mut judgement = Judgement {
        grounds: Ok(Grounds::Uses(Vec::with_capacity(uses.len()))),
        persona: None,
        restrict: access.confinement(token),
    };
    let mut needs_enforced_approval = false;
    for used in uses {
        let judged = judge_use(context, token, call, &used, &mut judgement).await;
        needs_enforced_approval |=
            Need::of(judged.iter()).is_some() && !access.shadows(token, used.tool);
        match (judged, &mut judgement.grounds) {
            (Ok(evidence), Ok(Grounds::Uses(all))) => all.push(evidence),
            (Ok(_), _) => {}
            (Err(refusal), _)
                if refusal.denial.reason.class() != Class::Malformed
                    && access.shadows(token, used.tool) =>
            {
                judgement.shadow(refusal, used.tool);
            }
            (Err(refusal), _) => return Err(refusal),
        }
    }
    // One shadowed entry must not carry past step 4 another that is enforced and needs an approval.
    match judgement.grounds {
        Err(refusal) if needs_enforced_approval => Err(refusal),
        _ => Ok(judgement),
    }
}

async fn judge_use(
    context: &Context<'_>,
    token: &Token,
    call: &Call<'_>,
    used: &Use<'_>,
    judgement: &mut Judgement,
) -> Result<(Entitlement, Clearance), Refusal> {
    let entitlement =
        context.snapshot.access.entitle(token, used).map_err(Step::Entitle.refuses())?;
    judgement.restrict = judgement.restrict.max(entitlement.restrict());
    judgement.persona = judgement.persona.take().or_else(|| entitlement.persona().cloned());

    let input = context.input(token, call, used, entitlement.persona().map(|persona| &**persona));
    let policy = context.snapshot.policy.as_ref().filter(|_| !call.skips_policy);
    let clearance = policy::clear(policy, &input).await.map_err(Step::Policy.refuses())?;
    if let Ok(Grounds::Uses(earlier)) = &judgement.grounds
        && earlier.first().is_some_and(|(_, first)| !first.has_same_headers(&clearance))
    {
        let detail = "the policy gives different headers for the resources of one request";
        return Err(Step::Policy.refuses()(Reason::PolicyFailed.because(detail)));
    }
    // Nobody can say yes to a body that they cannot be shown.
    let needs_approval = entitlement.needs_approval() || clearance.requires_approval();
    Reason::BodyUnjudged
        .unless(!(call.body_unread && needs_approval))
        .map_err(Step::Approve.refuses())?;
    Ok((entitlement, clearance))
}

/// Evaluates a message that uses no catalog entry.
pub(super) fn evaluate_protocol_message(
    access: &Access,
    server: &Server,
    token: &Token,
) -> Result<Judgement, Refusal> {
    match access.admit(token, server).map(Grounds::Housekeeping).map_err(Step::Entitle.refuses()) {
        Err(refusal) if !access.shadows_server(token, server) => Err(refusal),
        grounds => Ok(Judgement { grounds, persona: None, restrict: access.confinement(token) }),
    }
}

impl Context<'_> {
    /// Whether the want of an approval would only be recorded.
    pub fn shadows(&self, token: &Token, call: &Call<'_>) -> bool {
        call.uses().all(|(tool, _)| self.snapshot.access.shadows(token, tool))
    }

    /// What policy is told of one use.
    pub fn input<'a>(
        &'a self,
        token: &'a Token,
        call: &'a Call<'a>,
        used: &'a Use<'a>,
        persona: Option<&'a Persona>,
    ) -> Input<'a> {
        static NO_ARGUMENTS: Json<'static> = Json::EMPTY_OBJECT;
        Input {
            access: &self.snapshot.access,
            token,
            persona,
            used,
            arguments: call.arguments.as_ref().unwrap_or(&NO_ARGUMENTS),
            path_parameters: &call.path_parameters,
            schema: call.schema,
            body_unread: call.body_unread,
            responses: call.state.input_responses.as_ref(),
            request: self.request,
            server: self.server,
            source: self.source,
            now: self.now,
        }
    }
}
