//! Scopes and personas: embedded data that the config can change and add to.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::base::names::{check_scope, glob, suggestion};
use crate::base::problems::{Located, Problems};
use crate::base::values::{Entries, words};
use crate::base::{Map, Set, yaml};
use crate::catalog::Environment;
use crate::identity::AGENT_PERSONA;

/// A scope that personas hold. One that is built in changes only the fields given here.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScopeConfig {
    /// `community` by default.
    tier: Option<Tier>,
    /// Other scopes that come with this one.
    includes: Option<Vec<Located<String>>>,
    /// Team and subscription limits do not apply to its tools.
    tenant_wide: Option<bool>,
    /// Those limited to their subscriptions always see only their own rows.
    per_caller: Option<bool>,
}

/// What a role may do. One that is built in changes only the fields given here.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PersonaConfig {
    /// `*` matches any run of characters.
    scopes: Option<Vec<Located<String>>>,
    /// Whose APIs it may act on with core tools. Default: `team`.
    core: Option<Reach>,
    /// Whose proxied tools it may call. Default: `none`.
    proxied: Option<Reach>,
    /// The only environments in which it may call proxied tools, or change anything with core tools.
    environments: Option<Vec<Environment>>,
    /// Anything but a read needs another person's approval.
    approve_changes: Option<bool>,
    /// It may register agents for its own teams' tools.
    registers_agents: Option<bool>,
    /// It may revoke access within its tenant.
    revokes: Option<bool>,
    /// It crosses tenants, and holds enterprise scopes in every tier.
    admin: Option<bool>,
}

words! {
    #[derive(Default)]
    Tier {
        Community = "community",
        #[default]
        Enterprise = "enterprise",
    }
}

words! {
    Reach {
        Nothing = "none",
        /// APIs that the caller subscribes to.
        Subscribed = "subscribed",
        /// APIs of the caller's teams.
        Team = "team",
        All = "all",
    }
}

pub struct Scope {
    pub tier: Tier,
    pub tenant_wide: bool,
    pub per_caller: bool,
    /// The scopes in a token that give this one: itself, those that include it, and their `:*` forms.
    given_by: Set<String>,
}

pub struct Persona {
    pub name: String,
    pub scopes: Set<String>,
    pub core: Reach,
    pub proxied: Reach,
    pub environments: Option<Vec<Environment>>,
    pub approve_changes: bool,
    pub registers_agents: bool,
    pub revokes: bool,
    pub admin: bool,
}

impl Persona {
    pub fn may_act_in(&self, environment: Option<Environment>) -> bool {
        self.environments
            .as_ref()
            .is_none_or(|own| environment.is_some_and(|environment| own.contains(&environment)))
    }
}

pub struct Model {
    scopes: BTreeMap<String, Scope>,
    /// What each scope in a token gives.
    given: Map<String, Vec<String>>,
    personas: Map<String, Arc<Persona>>,
}

#[derive(Default, Deserialize)]
struct Builtin {
    scopes: Entries<ScopeConfig>,
    personas: Entries<PersonaConfig>,
}

impl Model {
    pub fn build(
        scopes: &Entries<ScopeConfig>,
        personas: &Entries<PersonaConfig>,
        problems: &mut Problems,
    ) -> Self {
        let builtin: Builtin =
            yaml::parse(include_str!("model.yaml"), Path::new("model.yaml"), problems)
                .unwrap_or_default();
        let mut merged = BTreeMap::<&str, ScopeConfig>::new();
        for (name, given) in builtin.scopes.0.iter().chain(&scopes.0) {
            problems.check(name, check_scope(name));
            let known = merged.entry(name).or_default();
            *known = ScopeConfig {
                tier: given.tier.or(known.tier),
                includes: given.includes.clone().or(known.includes.take()),
                tenant_wide: given.tenant_wide.or(known.tenant_wide),
                per_caller: given.per_caller.or(known.per_caller),
            };
        }
        for included in merged.values().flat_map(|config| config.includes.iter().flatten()) {
            if !merged.contains_key(included.as_str()) {
                problems.error(included, unknown_scope(included, merged.keys().copied()));
            }
        }
        let scopes = merged
            .iter()
            .map(|(&name, config)| (name.to_owned(), Scope::build(name, config, &merged)));
        let mut model =
            Self { scopes: scopes.collect(), given: Map::default(), personas: Map::default() };
        for (name, scope) in &model.scopes {
            scope
                .given_by
                .iter()
                .for_each(|giver| model.given.entry(giver.clone()).or_default().push(name.clone()));
        }

        let mut merged = BTreeMap::<&str, PersonaConfig>::new();
        for (name, given) in builtin.personas.0.iter().chain(&personas.0) {
            if name.as_str() == AGENT_PERSONA {
                problems.error(
                    name,
                    "an agent's rights are its whitelist; change its entry in `agents`",
                );
            }
            let names = builtin.personas.0.iter().map(|(name, _)| name.as_str());
            if names.clone().all(|own| own != name.value) {
                problems.check(name, personas.check_addition(name, names));
            }
            let known = merged.entry(name).or_default();
            *known = PersonaConfig {
                scopes: given.scopes.clone().or(known.scopes.take()),
                core: given.core.or(known.core),
                proxied: given.proxied.or(known.proxied),
                environments: given.environments.clone().or(known.environments.take()),
                approve_changes: given.approve_changes.or(known.approve_changes),
                registers_agents: given.registers_agents.or(known.registers_agents),
                revokes: given.revokes.or(known.revokes),
                admin: given.admin.or(known.admin),
            };
        }
        for (name, config) in merged {
            let persona = model.build_persona(name, config, problems);
            model.personas.insert(name.to_owned(), Arc::new(persona));
        }
        model
    }

    fn build_persona(&self, name: &str, config: PersonaConfig, problems: &mut Problems) -> Persona {
        let mut scopes = Set::default();
        for pattern in config.scopes.iter().flatten() {
            if !self.scopes.keys().any(|scope| glob(pattern, scope)) {
                let known = self.scopes.keys().map(String::as_str);
                problems.error(pattern, unknown_scope(pattern, known));
            }
            let held = self
                .scopes
                .iter()
                .filter(|(_, scope)| scope.given_by.iter().any(|giver| glob(pattern, giver)));
            scopes.extend(held.map(|(name, _)| name.clone()));
        }
        Persona {
            name: name.to_owned(),
            scopes,
            core: config.core.unwrap_or(Reach::Team),
            proxied: config.proxied.unwrap_or(Reach::Nothing),
            environments: config.environments,
            approve_changes: config.approve_changes.unwrap_or_default(),
            registers_agents: config.registers_agents.unwrap_or_default(),
            revokes: config.revokes.unwrap_or_default(),
            admin: config.admin.unwrap_or_default(),
        }
    }

    pub fn persona(&self, name: &str) -> Option<&Arc<Persona>> {
        self.personas.get(name)
    }

    pub fn persona_names(&self) -> Vec<&str> {
        self.personas.keys().map(String::as_str).chain([AGENT_PERSONA]).collect()
    }

    /// A scope that is not listed belongs to an API, and needs only to be in the token.
    pub fn scope(&self, name: &str) -> Option<&Scope> {
        self.scopes.get(name)
    }

    /// The model's scopes that one in a token gives. None for a scope that is an API's own.
    pub fn given_by(&self, token_scope: &str) -> Option<&[String]> {
        // An upstream could read a wildcard as some of ours, though it gives none.
        let wildcard =
            || token_scope.contains('*') && self.scopes.keys().any(|name| glob(token_scope, name));
        self.given.get(token_scope).map(Vec::as_slice).or_else(|| wildcard().then_some(&[][..]))
    }
}

impl Scope {
    fn build(name: &str, config: &ScopeConfig, all: &BTreeMap<&str, ScopeConfig>) -> Self {
        let mut givers = vec![name];
        let mut next = 0;
        while let Some(&given) = givers.get(next) {
            let includes = |config: &ScopeConfig| {
                config.includes.iter().flatten().any(|included| included.as_str() == given)
            };
            let more: Vec<_> = all
                .iter()
                .filter(|(name, config)| includes(config) && !givers.contains(name))
                .collect();
            givers.extend(more.into_iter().map(|(name, _)| name));
            next += 1;
        }
        let wildcard =
            |scope: &&str| scope.rsplit_once(':').map(|(family, _)| format!("{family}:*"));
        Self {
            tier: config.tier.unwrap_or(Tier::Community),
            tenant_wide: config.tenant_wide.unwrap_or_default(),
            per_caller: config.per_caller.unwrap_or_default(),
            given_by: givers
                .iter()
                .map(|&giver| giver.to_owned())
                .chain(givers.iter().filter_map(wildcard))
                .collect(),
        }
    }

    pub fn is_in(&self, token_scopes: &[String]) -> bool {
        token_scopes.iter().any(|scope| self.given_by.contains(scope))
    }
}

fn unknown_scope<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    format!("`{name}` is not built in, nor listed under `scopes`{}", suggestion(name, known))
}
