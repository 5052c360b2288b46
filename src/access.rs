//! Step 2: may this caller use this tool?
//!
//! [`Access::locate`] draws the tenant boundary, which holds in every mode. [`Access::entitle`]
//! then applies personas and whitelists, which a tenant's rollout may shadow.

mod boundary;
mod delegation;
mod model;
mod rights;
mod subscriptions;

use std::sync::Arc;

use quick_cache::sync::Cache;
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::boundary::Use;
pub use self::model::{Model, Persona, PersonaConfig, ScopeConfig, Tier};
pub use self::rights::{Entitlement, Restrict};
pub use self::subscriptions::{SubscriptionConfig, Subscriptions};
use crate::base::Map;
use crate::base::crypto::Digest;
use crate::base::names::suggestion;
use crate::base::problems::Problems;
use crate::base::values::{Entries, words};
use crate::call::Server;
use crate::catalog::{Catalog, Effect, Tool};
use crate::denial::{Denial, Reason};
use crate::identity::Token;

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TenantConfig {
    pub mode: TenantMode,
    pub tier: Tier,
}

words! {
    #[derive(Default)]
    TenantMode {
        #[default]
        Enforce = "enforce",
        /// What persona, whitelist, policy or approval would stop goes through, and is recorded.
        Shadow = "shadow",
    }
}

pub struct Access {
    pub catalog: Catalog,
    model: Model,
    subscriptions: Subscriptions,
    tenants: Map<String, TenantConfig>,
    /// Whether a token may use anything on a server. Finding out can take a scan of its tenant.
    admitted: Cache<(Digest, u64, usize), bool>,
}

/// Evidence that the caller may use something on this server, and so may keep its protocol going.
pub struct Admission(());

impl Access {
    pub fn new(
        catalog: Catalog,
        model: Model,
        subscriptions: Subscriptions,
        tenants: &Entries<TenantConfig>,
        problems: &mut Problems,
    ) -> Self {
        for (name, _) in tenants.0.iter().filter(|(name, _)| !catalog.has_tenant(name)) {
            let hint = suggestion(name, catalog.tenants());
            if !hint.is_empty() {
                problems.warn(name, format!("no API belongs to the tenant `{name}`{hint}"));
            }
        }
        let tenants =
            tenants.0.iter().map(|(name, config)| (name.value.clone(), *config)).collect();
        Self { catalog, model, subscriptions, tenants, admitted: Cache::new(ADMISSIONS_CACHED) }
    }

    pub fn admit(&self, token: &Token, server: &Server) -> Result<Admission, Denial> {
        self.check_member(token)?;
        Reason::AgentUnregistered.unless(!token.names_unregistered_agent())?;
        Reason::PersonaMissing.unless(token.acts_alone || self.personas(token).next().is_some())?;
        // A caller who lacks only a scope must get far enough to be asked for it.
        let within_reach = |verdict: Result<_, Denial>| {
            verdict.map_or_else(|denial| denial.reason == Reason::ScopeMissing, |_| true)
        };
        let key = (token.claims_digest, token.registry_generation, server.index);
        let any = self.admitted.get(&key).unwrap_or_else(|| {
            let mut offered = self.offered(token, server);
            let any =
                offered.any(|tool| within_reach(self.entitle(token, &Use::listed(tool, server))));
            self.admitted.insert(key, any);
            any
        });
        any.then_some(Admission(())).ok_or(Reason::NothingAllowed.into())
    }

    /// What step 2 lets the caller use on this server, given fitting arguments.
    pub fn usable<'s>(
        &'s self,
        token: &'s Token,
        server: &'s Server,
    ) -> impl Iterator<Item = &'s Arc<Tool>> {
        self.offered(token, server).filter(move |tool| self.may_use(token, server, tool))
    }

    pub fn may_use(&self, token: &Token, server: &Server, tool: &Arc<Tool>) -> bool {
        let listed = Use::listed(tool, server);
        self.check_tool(token, tool).is_ok()
            && (self.entitle(token, &listed).is_ok() || self.shadows(token, tool))
    }

    /// What the server offers within the caller's tenant boundary.
    fn offered<'s>(
        &'s self,
        token: &'s Token,
        server: &Server,
    ) -> impl Iterator<Item = &'s Arc<Tool>> {
        let tenant = if self.is_admin(token) {
            None
        } else {
            Some(token.tenant.as_deref().unwrap_or_default())
        };
        let offer = self.catalog.offer(server).filter(|_| self.check_member(token).is_ok());
        let entries = offer.into_iter().flat_map(move |offer| offer.entries(&self.catalog, tenant));
        entries.filter(|tool| tool.api.as_ref().is_none_or(|api| self.reaches(token, &api.tenant)))
    }

    /// Whether refusals of this tool are only recorded. A core tool follows the caller's tenant.
    pub fn shadows(&self, token: &Token, tool: &Tool) -> bool {
        let tenant = match &tool.api {
            Some(api) => Some(api.tenant.as_str()),
            None => token.tenant.as_deref().filter(|_| tool.effect == Effect::Read),
        };
        self.tenant(tenant).mode == TenantMode::Shadow
    }

    /// Whether the caller's tenant is shadowed and has something on this server.
    pub fn shadows_server(&self, token: &Token, server: &Server) -> bool {
        self.tenant(token.tenant.as_deref()).mode == TenantMode::Shadow
            && self.offered(token, server).next().is_some()
    }

    /// The personas that can use a tool, given the right team, subscription and arguments.
    pub fn personas_for(&self, tool: &Tool) -> Vec<&str> {
        let fits = |persona: &Persona| {
            let reach = if tool.api.is_some() { persona.proxied } else { persona.core };
            let holds =
                |name: &String| self.model.scope(name).is_none() || persona.scopes.contains(name);
            let changes_anywhere =
                tool.api.is_none() && tool.effect != Effect::Read && !tool.core.takes_environment;
            reach != model::Reach::Nothing
                && tool.scope.iter().all(holds)
                && !(changes_anywhere && persona.environments.is_some())
        };
        let mut names = self.model.persona_names();
        names.retain(|name| self.model.persona(name).is_some_and(|persona| fits(persona)));
        names.sort_unstable();
        names
    }

    pub fn shadowed_tenants(&self) -> impl Iterator<Item = &str> {
        self.tenants
            .iter()
            .filter(|(_, config)| config.mode == TenantMode::Shadow)
            .map(|(name, _)| name.as_str())
    }

    /// The scopes that both the token and the persona hold, or any of its personas if none is given.
    pub fn effective_scopes<'s>(
        &'s self,
        token: &'s Token,
        persona: Option<&Persona>,
    ) -> Vec<&'s str> {
        if token.scopes.is_empty() {
            return Vec::new();
        }
        let holds = |name: &str| match persona {
            Some(persona) => self.check_scope(token, persona, name).is_ok(),
            None if token.acts_alone => self
                .model
                .scope(name)
                .is_some_and(|scope| scope.tier <= self.tenant(token.tenant.as_deref()).tier),
            None => {
                self.personas(token).any(|persona| self.check_scope(token, persona, name).is_ok())
            }
        };
        let (mut held, mut others) = (Vec::new(), Vec::new());
        for scope in &token.scopes {
            match self.model.given_by(scope) {
                Some(given) => {
                    held.extend(given.iter().map(String::as_str).filter(|name| holds(name)))
                }
                None => others.push(scope.as_str()),
            }
        }
        held.sort_unstable();
        held.dedup();
        others.splice(0..0, held);
        others
    }

    fn tenant(&self, name: Option<&str>) -> TenantConfig {
        name.and_then(|name| self.tenants.get(name)).copied().unwrap_or_default()
    }

    /// The caller's personas as a person.
    fn personas<'s>(&'s self, token: &'s Token) -> impl Iterator<Item = &'s Arc<Persona>> {
        token.personas.iter().filter_map(|name| self.model.persona(name))
    }

    /// Whether the caller has a persona whose members approve each other's changes.
    pub fn has_peers(&self, token: &Token) -> bool {
        self.personas(token).any(|persona| persona.approve_changes)
    }

    /// No role lifts an agent's limits.
    pub fn is_admin(&self, token: &Token) -> bool {
        !token.standing.is_agent() && self.personas(token).any(|persona| persona.admin)
    }
}

const ADMISSIONS_CACHED: usize = 10_000;
