//! Whitelists, and what each persona may do.

use std::sync::Arc;

use super::boundary::{Found, Named, unknown};
use super::model::Reach;
use super::{Access, Persona, Use};
use crate::base::values::words;
use crate::catalog::{ApiInfo, ApprovalKind, Effect, Target};
use crate::denial::{Denial, Reason};
use crate::identity::{Agent, Token};

/// Evidence that a whitelist or one persona allows a whole use.
pub struct Entitlement {
    /// None when an agent's whitelist alone decided.
    persona: Option<Arc<Persona>>,
    restrict: Option<Restrict>,
    /// What the persona, the tool and the agent's registration each ask for.
    approvals: [Option<ApprovalKind>; 3],
}

impl Entitlement {
    pub fn persona(&self) -> Option<&Arc<Persona>> {
        self.persona.as_ref()
    }

    pub fn restrict(&self) -> Option<Restrict> {
        self.restrict
    }

    /// One approval must be of all these kinds, so that the strictest holds.
    pub fn approvals(&self) -> impl Iterator<Item = ApprovalKind> + Clone + use<> {
        self.approvals.into_iter().flatten()
    }

    /// The persona, when it is what asks for another person's approval.
    pub fn peer(&self) -> Option<&str> {
        let [by_persona, ..] = self.approvals;
        by_persona.and(self.persona.as_ref()).map(|persona| persona.name.as_str())
    }

    pub fn needs_approval(&self) -> bool {
        self.approvals().next().is_some()
    }
}

words! {
    /// The rows that the upstream may show, from the widest to the narrowest.
    Restrict {
        Tenant = "tenant",
        Team = "team",
        Own = "own",
    }
}

impl Access {
    pub fn entitle(&self, token: &Token, used: &Use<'_>) -> Result<Entitlement, Denial> {
        if token.names_unregistered_agent() {
            return Err(Reason::AgentUnregistered.into());
        }
        token.agents().try_for_each(|agent| check_whitelist(agent, used))?;
        let mut entitlement = match token.acts_alone {
            true => {
                let restrict = unverified(used);
                check_restriction_is_enforced(restrict, used)?;
                Entitlement { persona: None, restrict, approvals: [None; 3] }
            }
            false => self.best_persona(token, used)?,
        };
        let by_effect = token
            .agents()
            .any(|agent| used.tool.effect >= agent.attest)
            .then_some(ApprovalKind::Any);
        let confinement = self.confinement(token);
        // With a target, the tenant boundary has been checked here.
        check_restriction_is_enforced(
            confinement.filter(|_| used.tool.core.target.is_none()),
            used,
        )?;
        entitlement.restrict = entitlement.restrict.max(confinement);
        let [by_persona, ..] = entitlement.approvals;
        entitlement.approvals = [by_persona, used.tool.approval, by_effect];
        Ok(entitlement)
    }

    /// An upstream would show everything to an admin's role, even where the gate holds it back.
    pub fn confinement(&self, token: &Token) -> Option<Restrict> {
        let held_back = token.issuer.tenants.is_some() || token.standing.is_agent();
        (held_back && self.personas(token).any(|persona| persona.admin)).then_some(Restrict::Tenant)
    }

    /// One persona must allow the whole call. Of several that do, the least limited is taken.
    fn best_persona(&self, token: &Token, used: &Use<'_>) -> Result<Entitlement, Denial> {
        // A refusal that a scope would cure is the most useful one, and a bare "no" the least.
        let rank = |verdict: &Result<Entitlement, Denial>| match verdict {
            Ok(entitlement) => (0, entitlement.needs_approval(), entitlement.restrict),
            Err(denial) if denial.reason == Reason::ScopeMissing => (1, false, None),
            Err(denial) => (2, denial.reason == Reason::PersonaForbids, None),
        };
        let verdicts = self.personas(token).map(|persona| self.as_persona(token, persona, used));
        verdicts.min_by_key(rank).unwrap_or_else(|| Err(Reason::PersonaMissing.into()))
    }

    fn as_persona(
        &self,
        token: &Token,
        persona: &Arc<Persona>,
        used: &Use<'_>,
    ) -> Result<Entitlement, Denial> {
        let tool = used.tool;
        let foreign =
            tool.api.as_ref().is_some_and(|api| token.tenant.as_ref() != Some(&api.tenant))
                || used.named.as_ref().is_some_and(|named| named.foreign);
        Reason::PersonaForbids.unless(persona.admin || (token.tenant.is_some() && !foreign))?;
        tool.scope.as_deref().map_or(Ok(()), |scope| self.check_scope(token, persona, scope))?;
        let restrict = match &tool.api {
            Some(api) => self.check_proxied(token, persona, api, used).map(|()| None)?,
            None => self.check_core(token, persona, used)?,
        };
        let restrict = restrict.max(unverified(used).filter(|_| !persona.admin));
        check_restriction_is_enforced(restrict, used)?;
        // Last, since a client that is told to get a scope will log in again for it.
        if let Some(scope) = &tool.scope {
            let in_token = self
                .model
                .scope(scope)
                .map_or_else(|| token.scopes.contains(scope), |known| known.is_in(&token.scopes));
            in_token.ok_or_else(|| Reason::ScopeMissing.because(scope.clone()))?;
        }
        let approval =
            (persona.approve_changes && tool.effect != Effect::Read).then_some(ApprovalKind::Human);
        Ok(Entitlement {
            persona: Some(Arc::clone(persona)),
            restrict,
            approvals: [approval, None, None],
        })
    }

    /// Whether the persona, in the caller's tenant, can hold a scope at all.
    pub(super) fn check_scope(
        &self,
        token: &Token,
        persona: &Persona,
        name: &str,
    ) -> Result<(), Denial> {
        let Some(scope) = self.model.scope(name) else { return Ok(()) };
        Reason::PersonaForbids.unless(persona.scopes.contains(name))?;
        let is_admin = persona.admin && !token.standing.is_agent();
        Reason::TierForbids
            .unless(is_admin || scope.tier <= self.tenant(token.tenant.as_deref()).tier)
    }

    fn check_proxied(
        &self,
        token: &Token,
        persona: &Persona,
        api: &ApiInfo,
        used: &Use<'_>,
    ) -> Result<(), Denial> {
        match persona.proxied {
            Reach::Nothing => return Err(Reason::PersonaForbids.into()),
            Reach::Subscribed => Reason::SubscriptionMissing.unless(self.subscriptions.cover(
                token,
                api,
                Some((used.tool, used.uri)),
            ))?,
            Reach::Team => check_team(token, api.team.as_ref())?,
            Reach::All => {}
        }
        Reason::EnvironmentForbidden.unless(persona.may_act_in(Some(api.environment)))
    }

    fn check_core(
        &self,
        token: &Token,
        persona: &Persona,
        used: &Use<'_>,
    ) -> Result<Option<Restrict>, Denial> {
        let tool = used.tool;
        Reason::PersonaForbids.unless(persona.core != Reach::Nothing)?;
        if tool.effect != Effect::Read && persona.environments.is_some() {
            Reason::PersonaForbids.unless(tool.core.takes_environment)?;
            Reason::EnvironmentForbidden.unless(
                used.named.as_ref().is_none_or(|named| persona.may_act_in(named.environment)),
            )?;
        }
        let scope = tool.scope.as_deref().and_then(|name| self.model.scope(name));
        let unlimited = scope.is_some_and(|scope| scope.tenant_wide)
            || (tool.scope.is_none() && tool.core.target.is_none());
        let restrict = match persona.core {
            Reach::Team if !unlimited => Restrict::Team,
            Reach::Subscribed if !unlimited => Restrict::Own,
            _ => return Ok(None),
        };
        let checked = match (tool.core.target, &used.named) {
            (Some(target), Some(named)) => {
                self.check_target(token, restrict, target, named, used)?
            }
            // A listed entry with a target is usable with some value of it.
            (target, _) => target.is_some(),
        };
        let always = restrict == Restrict::Own && scope.is_some_and(|scope| scope.per_caller);
        Ok((always || !checked).then_some(restrict))
    }

    /// Returns false for a target that the gate does not know, and leaves to the upstream.
    fn check_target(
        &self,
        token: &Token,
        limit: Restrict,
        target: Target,
        named: &Named,
        used: &Use<'_>,
    ) -> Result<bool, Denial> {
        let missing = || Reason::TargetMissing.because(format!("`{target}`"));
        let left_to_upstream =
            || used.upstream_restricts.then_some(false).ok_or_else(|| unknown(target.as_str()));
        match target {
            Target::Team if limit == Restrict::Team => {
                check_team(token, Some(named.team.as_ref().ok_or_else(missing)?))?
            }
            Target::Team => return Err(Reason::PersonaForbids.into()),
            Target::Api => match named.api.as_ref().ok_or_else(missing)? {
                Found::Known(api) if limit == Restrict::Team => {
                    check_team(token, api.team.as_ref())?
                }
                Found::Known(_) if used.tool.core.any_api => {}
                Found::Known(api) => Reason::SubscriptionMissing
                    .unless(self.subscriptions.cover(token, api, None))?,
                Found::Unknown => return left_to_upstream(),
            },
            Target::Subscription => match named.subscription.as_ref().ok_or_else(missing)? {
                Found::Known(held) if limit == Restrict::Team => {
                    check_team(token, held.api.team.as_ref())?
                }
                Found::Known(held) => {
                    Reason::SubscriptionMissing.unless(held.belongs_to(token, used.tool.effect))?
                }
                Found::Unknown => return left_to_upstream(),
            },
        }
        Ok(true)
    }
}

/// Denies a core call whose rows only the upstream can filter, unless it is declared to do so.
fn check_restriction_is_enforced(restrict: Option<Restrict>, used: &Use<'_>) -> Result<(), Denial> {
    let is_core_data = used.tool.api.is_none() && used.tool.core.answer.is_none();
    if restrict.is_some() && is_core_data && !used.upstream_restricts {
        return Err(Reason::RestrictionUnsupported.into());
    }
    Ok(())
}

fn check_whitelist(agent: &Agent, used: &Use<'_>) -> Result<(), Denial> {
    let Use { tool, uri, .. } = *used;
    let named = match (uri, &tool.uris) {
        (Some(uri), _) => agent.named.contains(uri),
        (None, Some(uris)) => agent.named.iter().any(|entry| uris.matches_uri(entry)),
        (None, None) => agent.named.contains(&tool.name),
    };
    if named {
        return Ok(());
    }
    Reason::NotWhitelisted
        .unless(agent.patterns.iter().any(|pattern| tool.is_covered_by(pattern, uri)))?;
    Reason::UnsafeForAgents.unless(tool.safe_for_agents)
}

fn check_team(token: &Token, team: Option<&String>) -> Result<(), Denial> {
    Reason::TeamMismatch.unless(team.is_some_and(|team| token.teams.contains(team)))
}

/// What the gate does not know could be any tenant's, so the upstream must check.
fn unverified(used: &Use<'_>) -> Option<Restrict> {
    let named = used.named.as_ref()?;
    (matches!(named.subscription, Some(Found::Unknown))
        || matches!(named.api, Some(Found::Unknown)))
    .then_some(Restrict::Tenant)
}
