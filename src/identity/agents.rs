//! Registered agents, and the `agents` section of the config.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::agent_index::AgentIndex;
use super::{Issuer, Issuers, Registration, State, Terms};
use crate::base::names::{Pattern, check_segment, plain_uri, suggestion};
use crate::base::problems::{Located, Problems};
use crate::base::values::words;
use crate::base::{Map, Set};
use crate::catalog::{Catalog, Effect};
use crate::store::{ClientKey, Registry};

/// An OAuth client that is an AI agent, confined to a list of tools.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AgentConfig {
    pub client_id: Located<String>,
    /// Needed when there are several issuers.
    pub issuer: Option<String>,
    pub tenant: Located<String>,
    /// Tool names, prompt names and resource URIs. `*` matches within one segment.
    #[serde(default)]
    pub tools: Vec<Located<String>>,
    /// The subjects who may approve its calls. Default: the token's subject.
    #[serde(default)]
    pub approvers: Vec<String>,
    #[serde(default)]
    pub attest: AttestLevel,
    /// Overrides the issuer's rule.
    pub binding: Option<AgentBinding>,
    /// Its own service account, for issuers whose tokens carry no roles.
    pub subject: Option<String>,
}

/// A client that was once an agent, and may now be used by people.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReleasedAgent {
    pub client_id: Located<String>,
    /// Needed when there are several issuers.
    pub issuer: Option<String>,
}

words! {
    /// The least effect at which an agent's calls need an approval.
    #[derive(Default)]
    AttestLevel {
        Write = "write",
        #[default]
        Destructive = "destructive",
    }
}

impl AttestLevel {
    const fn effect(self) -> Effect {
        match self {
            Self::Write => Effect::Write,
            Self::Destructive => Effect::Destructive,
        }
    }
}

words! {
    AgentBinding {
        Required = "required",
        /// For a client that has neither DPoP nor mTLS.
        Optional = "optional",
    }
}

pub struct Agent {
    pub tenant: String,
    pub subject: Option<String>,
    /// The least effect that needs an approval.
    pub attest: Effect,
    pub needs_binding: Option<bool>,
    pub approvers: Vec<String>,
    /// The most that its own tokens may hold, where a product owner registered it.
    pub scopes: Option<Vec<String>>,
    /// Of its entry in the config, if it has one.
    pub line: u64,
    /// The whitelist's entries without a wildcard.
    pub named: Set<String>,
    pub patterns: Vec<Pattern>,
}

impl Agent {
    fn new(terms: Terms, aliases: &Map<String, String>) -> Self {
        let Terms { tenant, tools, approvers, attest, binding, subject } = terms;
        let entries = tools.iter().map(|entry| aliases.get(entry).unwrap_or(entry));
        let (patterns, named): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.contains('*'));
        Self {
            tenant,
            subject,
            attest: attest.effect(),
            needs_binding: binding.map(|binding| binding == AgentBinding::Required),
            approvers,
            scopes: None,
            line: 0,
            named: named.into_iter().map(|entry| plain_uri(entry.into()).into()).collect(),
            patterns: patterns.into_iter().map(|entry| Pattern::new(entry)).collect(),
        }
    }
}

#[derive(Clone)]
pub enum Standing {
    Person,
    Registered(Arc<Agent>),
    /// Has the agents' role, but no registration.
    Unregistered,
    Removed,
}

impl Standing {
    pub fn is_agent(&self) -> bool {
        !matches!(self, Self::Person)
    }

    pub fn registration(&self) -> Option<&Agent> {
        if let Self::Registered(agent) = self { Some(agent) } else { None }
    }
}

pub struct Agents {
    /// By the issuer's index, then the client id.
    by_client: Map<usize, Map<String, Standing>>,
    history: BTreeSet<ClientKey>,
    released: BTreeSet<ClientKey>,
    /// The current name of each tool that had another.
    aliases: Map<String, String>,
    pub registry: Arc<Registry>,
    config_index: AgentIndex,
    /// `config_index` with the registry's agents, and the registry's generation.
    cached_index: Mutex<Option<(u64, Arc<AgentIndex>)>>,
}

impl Agents {
    /// `history` holds every client that has been an agent.
    pub fn build(
        (configs, released): (&[AgentConfig], &[ReleasedAgent]),
        (mut history, registry): (BTreeSet<ClientKey>, Arc<Registry>),
        issuers: &Issuers,
        catalog: &Catalog,
        problems: &mut Problems,
    ) -> Self {
        let key = |issuer: &Issuer, client_id: &str| ClientKey {
            issuer: issuer.name.clone(),
            client_id: client_id.to_owned(),
        };
        let aliases = catalog.aliases().map(|(alias, name)| (alias.into(), name.into())).collect();
        let mut releases = BTreeSet::new();
        for entry in released {
            if let Some(issuer) =
                problems.check(&entry.client_id, issuers.of_entry(entry.issuer.as_deref()))
            {
                releases.insert(key(issuer, &entry.client_id));
            }
        }
        history.retain(|client| !releases.contains(client));
        let mut by_client: Map<usize, Map<String, Standing>> = Map::default();
        let mut config_index = AgentIndex::default();
        for known in &history {
            config_index.insert(&known.issuer, &known.client_id, None);
            if let Some(issuer) = issuers.named(&known.issuer) {
                by_client
                    .entry(issuer.index)
                    .or_default()
                    .insert(known.client_id.clone(), Standing::Removed);
            }
        }
        for config in configs {
            let id = &config.client_id;
            let Some(issuer) = problems.check(id, issuers.of_entry(config.issuer.as_deref()))
            else {
                continue;
            };
            let agent = Agent::new(config.terms(issuer, catalog, problems), &aliases);
            let agent = Standing::Registered(Arc::new(Agent { line: id.line, ..agent }));
            if let Some(Standing::Registered(_)) =
                by_client.entry(issuer.index).or_default().insert(id.value.clone(), agent)
            {
                problems.error(id, format!("the agent `{id}` is listed twice; merge the entries"));
            }
            // A release left standing would make the agent a person the moment it is removed.
            if releases.contains(&key(issuer, id)) {
                problems.error(
                    id,
                    format!("`{id}` is in `released_agents` too; take it out of one list"),
                );
            }
            history.insert(key(issuer, id));
            config_index.insert(&issuer.name, id, config.subject.as_deref());
        }
        Self {
            by_client,
            history,
            released: releases,
            aliases,
            registry,
            config_index,
            cached_index: Mutex::default(),
        }
    }

    pub fn standing(&self, issuer: &Issuer, client: &str) -> Standing {
        self.find_client(issuer, client).unwrap_or(Standing::Person)
    }

    /// Whether a token of `issuer` that names no client must be denied: it could be an agent's.
    pub fn requires_client(&self, issuer: &Issuer) -> bool {
        let has_agents = || issuer.registrar.is_some() || self.index().has_agents(&issuer.name);
        issuer.require_client.unwrap_or_else(has_agents)
    }

    /// Returns the agent whose service account is `subject`.
    pub(super) fn find_client_id_by_subject(
        &self,
        issuer: &Issuer,
        subject: &str,
    ) -> Option<String> {
        self.index().get_client_id(&issuer.name, subject).map(str::to_owned)
    }

    /// Built on first use after each change of the registry. Most tokens never need it.
    fn index(&self) -> Arc<AgentIndex> {
        let generation = self.registry.generation();
        let mut cached = self.cached_index.lock();
        if let Some((_, index)) = cached.as_ref().filter(|(built_at, _)| *built_at == generation) {
            return Arc::clone(index);
        }
        let mut index = self.config_index.clone();
        index.insert_registry(&self.registry);
        Arc::clone(&cached.insert((generation, Arc::new(index))).1)
    }

    /// Returns `None` for a client that is no agent. The config's agents outrank the registry,
    /// which outranks this replica's own history.
    pub(super) fn find_client(&self, issuer: &Issuer, client: &str) -> Option<Standing> {
        let own = self.by_client.get(&issuer.index).and_then(|clients| clients.get(client));
        let entry = match own {
            Some(Standing::Registered(_)) => None,
            _ => self.registry.get(&Registration::key(&issuer.name, client)),
        };
        let Some(entry) = entry else { return own.cloned() };
        match Registration::deserialize(&entry.value) {
            Ok(Registration { state: State::Registered(registered), .. }) => {
                let agent = Agent::new(registered.terms, &self.aliases);
                Some(Standing::Registered(Arc::new(Agent { scopes: registered.scopes, ..agent })))
            }
            Ok(Registration { state: State::Released, .. }) => None,
            Ok(Registration { state: State::Configured, client })
                if self.released.contains(&client) =>
            {
                None
            }
            Ok(_) | Err(_) => Some(Standing::Removed),
        }
    }

    pub fn in_config(&self, issuer: &Issuer, client: &str) -> Option<&Agent> {
        self.by_client.get(&issuer.index)?.get(client)?.registration()
    }

    /// The config's agents, each with its client id.
    pub fn configured(&self) -> impl Iterator<Item = (&str, &Agent)> {
        let all = self.by_client.values().flatten();
        all.filter_map(|(client, standing)| Some((client.as_str(), standing.registration()?)))
    }

    /// What the store must remember once this config is in force.
    pub fn history(&self) -> &BTreeSet<ClientKey> {
        &self.history
    }
}

impl AgentConfig {
    fn terms(&self, issuer: &Issuer, catalog: &Catalog, problems: &mut Problems) -> Terms {
        let tenant = &self.tenant;
        problems.check(tenant, check_segment(tenant));
        if self.client_id.is_empty() || self.client_id.trim() != *self.client_id {
            problems.error(
                &self.client_id,
                "a `client_id` that is empty or has outer spaces would confine nobody",
            );
        }
        if !issuer.speaks_for(tenant) {
            problems.error(tenant, format!("`{}` may not speak for the tenant `{tenant}`; add it to the issuer's `tenants`", issuer.name));
        }
        for entry in &self.tools {
            let pattern = Pattern::new(catalog.tool(entry).map_or(entry, |tool| &tool.name));
            self.check_entry(entry, &pattern, catalog, problems);
        }
        Terms {
            tenant: tenant.value.clone(),
            tools: self.tools.iter().map(|entry| entry.value.clone()).collect(),
            approvers: self.approvers.clone(),
            attest: self.attest,
            binding: self.binding,
            subject: self.subject.clone(),
        }
    }

    fn check_entry(
        &self,
        entry: &Located<String>,
        pattern: &Pattern,
        catalog: &Catalog,
        problems: &mut Problems,
    ) {
        let tenant = self.tenant.as_str();
        let owner = entry.split_once(':').map(|(owner, _)| owner).filter(|_| !pattern.is_uri());
        if owner.is_some_and(|owner| !crate::base::names::glob(owner, tenant)) {
            let hint = suggestion(tenant, owner);
            problems.warn(entry, format!("`{entry}` lies outside the agent's tenant `{tenant}`, so it can never pass{hint}"));
        } else if !catalog.covers_any(pattern, tenant) {
            let cause = match pattern.has_wildcard() || pattern.is_uri() {
                true => format!(
                    "`{entry}` matches nothing in the catalog; `*` stays within one segment, as in `{tenant}:*:*`"
                ),
                false => catalog.unknown_tool(entry),
            };
            problems.warn(entry, cause);
        }
    }
}
