//! The life of an agent that is registered through the portal.
//!
//! The issuer's half goes first, since a client that nobody has been told of can be taken back.

mod application;
mod credentials;
mod history;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

pub use self::application::Application;
use self::application::acts_for_itself;
pub(super) use self::credentials::CredentialSequences;
pub(super) use self::history::Unpublished;
use super::changes::actor;
use super::{Desk, Gate};
use crate::denial::{Denial, Reason};
use crate::identity::{Description, Issuer, Managed, Registrar, Registration, Standing, State};
use crate::store::{ClientKey, Entry};

/// A registration, and what the issuer said of its client if it was asked.
pub struct Agent {
    pub registration: Registration,
    pub described: Description,
    /// Whether changes reach its client at the issuer.
    pub is_managed: bool,
}

impl Agent {
    fn new(registration: Registration, described: Option<Description>) -> Self {
        let is_managed = described.is_some() && registration.managed().is_some();
        Self { registration, described: described.unwrap_or_default(), is_managed }
    }
}

impl Desk {
    /// The registered and the removed agents that the caller may manage.
    pub fn agents(&self) -> Result<Vec<Registration>, Denial> {
        self.check_registrant()?;
        let entries = self.gate.store.registry.all();
        let entries = entries.iter().filter(|entry| entry.key.starts_with(Registration::PREFIX));
        let mut all: Vec<_> = entries
            .filter_map(|entry| Registration::deserialize(&entry.value).ok())
            .filter(|found| matches!(found.state, State::Registered(_) | State::Removed { .. }))
            .filter(|found| self.may_manage(found))
            .collect();
        all.sort_by(|left, right| left.client.cmp(&right.client));
        Ok(all)
    }

    pub async fn register_agent(&self, mut application: Application) -> Result<Agent, Denial> {
        self.check_registrant()?;
        let issuer = self.issuer_named(application.issuer.as_deref())?;
        let is_existing = application.client_id.is_some();
        (!is_existing || self.is_admin())
            .ok_or(Reason::RoleForbids.because("only an admin registers an existing client"))?;
        let (mut registered, metadata) = application.judge(self, issuer, &Description::new())?;
        let key = |client_id| ClientKey { issuer: issuer.name.clone(), client_id };
        if let Some(client) = application.client_id.map(key) {
            let version = self.vacant(issuer, &client)?;
            (!self.is_portals_client(&client.issuer, &client.client_id)).ok_or(
                Reason::InvalidClientMetadata
                    .because("people reach the portal through this client"),
            )?;
            let registration = Registration { client, state: State::Registered(registered.into()) };
            return self.save(registration, version, "registered", None).await;
        }

        (self.is_admin() || self.agents()?.len() < MAX_AGENTS_OF_A_TEAM)
            .ok_or(Reason::HandoutRefused.because("your teams have 1000 agents; remove some"))?;
        let registrar = Registrar::of(issuer)?;
        let for_itself = acts_for_itself(&metadata);
        let (described, managed) = registrar.create(metadata).await?;
        let client =
            key(described.get("client_id").and_then(|id| id.as_str()).unwrap_or_default().into());
        // Not taken back, since that would delete a client that others depend on.
        if self
            .gate
            .store
            .registry
            .get(&Registration::key(&client.issuer, &client.client_id))
            .is_some()
            || self.standing(issuer, &client).is_agent()
        {
            return Err(Reason::AgentExists.because("the issuer gave the id of a known client"));
        }
        let own_subject = for_itself.then(|| client.client_id.clone());
        registered.terms.subject = registered.terms.subject.or(own_subject);
        registered.managed = managed.clone();
        let registration = Registration { client, state: State::Registered(registered.into()) };
        let client_id = registration.client.client_id.clone();
        let saved = self.save(registration, 0, "registered", Some(described)).await;
        if saved.is_err() {
            let is_undone = match &managed {
                Some(managed) => registrar.delete(managed).await == Ok(true),
                None => false,
            };
            if !is_undone {
                tracing::error!(
                    issuer = issuer.name,
                    client_id,
                    "delete this client at its issuer: it could not be registered, and nobody has its credentials"
                );
            }
        }
        saved
    }

    pub async fn agent(&self, id: &str) -> Result<Agent, Denial> {
        let (registration, _) = self.find_agent(id)?;
        let mut described = None;
        if let Some(mut managed) = registration.managed().cloned() {
            let issuer = self.issuer_named(Some(&registration.client.issuer))?;
            described = Registrar::of(issuer)?.read(&mut managed).await?;
            self.gate.store_credentials(&registration, managed).await;
        }
        // Only a change, which is audited, shows it.
        described.as_mut().map(|described| described.remove("client_secret"));
        Ok(Agent::new(registration, described))
    }

    /// The application replaces the whole registration.
    pub async fn update_agent(
        &self,
        id: &str,
        mut application: Application,
    ) -> Result<Agent, Denial> {
        // First, since the issuer's answer may change the entry.
        let held = self.agent(id).await?;
        let (before, version) = self.find_agent(id)?;
        let (State::Registered(earlier), client) = (&before.state, &before.client) else {
            return Err(Reason::EntryUnknown.because("it has been removed; register it again"));
        };
        let differs =
            |given: &Option<String>, own| given.as_ref().is_some_and(|given| given != own);
        if differs(&application.client_id, &client.client_id)
            || differs(&application.issuer, &client.issuer)
        {
            return Err(
                Reason::InvalidClientMetadata.because("`client_id` and `issuer` cannot change")
            );
        }
        let issuer = self.issuer_named(Some(&client.issuer))?;
        application.terms.tenant = Some(std::mem::take(&mut application.terms.tenant))
            .filter(|tenant| !tenant.is_empty())
            .unwrap_or_else(|| earlier.terms.tenant.clone());
        let (mut registered, metadata) = application.judge(self, issuer, &held.described)?;
        let had_own = earlier.terms.subject.as_ref() == Some(&client.client_id);
        let has_own = had_own || (held.is_managed && acts_for_itself(&metadata));
        registered.terms.subject =
            registered.terms.subject.or(has_own.then(|| client.client_id.clone()));

        let (mut managed, mut described) = (earlier.managed.clone(), None);
        if let Some(managed) = managed.as_mut().filter(|_| held.is_managed) {
            described =
                Registrar::of(issuer)?.update(managed, held.described.clone(), metadata).await?;
        }
        registered.managed = managed.clone();
        let after =
            Registration { client: client.clone(), state: State::Registered(registered.into()) };
        let saved = self.save(after, version, "updated", described).await;
        if let (Err(_), Some(managed), Some(earlier)) = (&saved, managed, &earlier.managed)
            && held.is_managed
        {
            let managed = Managed { metadata: earlier.metadata.clone(), ..managed };
            self.take_back(&Registrar::of(issuer)?, client, managed, held.described).await;
        }
        saved
    }

    /// Returns a client to what the registry says now, which may be another's update that won.
    async fn take_back(
        &self,
        registrar: &Registrar<'_>,
        client: &ClientKey,
        mut managed: Managed,
        held: Description,
    ) {
        let key = Registration::key(&client.issuer, &client.client_id);
        if let Some((current, _)) = self.gate.registration(&key)
            && let Some(Managed { metadata, .. }) = current.managed()
        {
            drop(registrar.update(&mut managed, held, metadata.clone()).await);
            self.gate.store_credentials(&current, managed).await;
        }
    }

    /// Its client stays refused. If only the issuer's half succeeds, doing it again finishes it.
    pub async fn remove_agent(&self, id: &str) -> Result<(), Denial> {
        let (before, version) = self.find_agent(id)?;
        let State::Registered(registered) = &before.state else {
            return Err(Reason::EntryUnknown.because("it has been removed already"));
        };
        let ClientKey { issuer, client_id } = &before.client;
        if let Some(managed) = &registered.managed
            && !Registrar::of(self.issuer_named(Some(issuer))?)?.delete(managed).await?
        {
            tracing::warn!(
                issuer,
                client_id,
                "the issuer did not delete this client; see that it is gone"
            );
        }
        let state = State::Removed { tenant: registered.terms.tenant.clone() };
        let removed = Registration { client: before.client, state };
        self.save(removed, version, "removed", None).await.map(drop)
    }

    /// Lets people use a client that was an agent, in the config or here.
    pub async fn release_agent(&self, client_id: &str, issuer: Option<&str>) -> Result<(), Denial> {
        self.is_admin().ok_or(Reason::RoleForbids.because("only an admin releases a client"))?;
        let issuer = self.issuer_named(issuer)?;
        let client = ClientKey { issuer: issuer.name.clone(), client_id: client_id.to_owned() };
        Reason::EntryUnknown.unless(self.standing(issuer, &client).is_agent())?;
        let version = self.vacant(issuer, &client)?;
        Reason::AuditUnavailable.unless(self.gate.audit.is_healthy())?;
        let released = Registration { client, state: State::Released };
        self.save(released, version, "released", None).await.map(drop)
    }

    /// By the id in its `registration_client_uri`, or by its client id at the caller's issuer.
    fn find_agent(&self, id: &str) -> Result<(Registration, u64), Denial> {
        self.check_registrant()?;
        let own = ClientKey { issuer: self.token().issuer.name.clone(), client_id: id.to_owned() };
        let keys = [[Registration::PREFIX, id].concat(), Registration::key(&own.issuer, id)];
        let found = keys.iter().find_map(|key| self.gate.registration(key));
        let client = found.as_ref().map_or(&own, |(found, _)| &found.client);
        self.check_unconfigured(client)?;
        Ok(found.filter(|(found, _)| self.may_manage(found)).ok_or(Reason::EntryUnknown)?)
    }

    /// The version of a client's entry, if the client is no agent at present.
    fn vacant(&self, issuer: &Issuer, client: &ClientKey) -> Result<u64, Denial> {
        self.check_unconfigured(client)?;
        let known = self.gate.registration(&Registration::key(&client.issuer, &client.client_id));
        let is_taken = matches!(self.standing(issuer, client), Standing::Registered(_))
            || known.as_ref().is_some_and(|(known, _)| !self.may_manage(known));
        Reason::AgentExists.unless(!is_taken).map(|()| known.map_or(0, |(_, version)| version))
    }

    fn check_unconfigured(&self, client: &ClientKey) -> Result<(), Denial> {
        let identity = &self.snapshot.identity;
        let issuer = identity.issuers.named(&client.issuer);
        let agent = issuer.and_then(|issuer| identity.agents.in_config(issuer, &client.client_id));
        match agent {
            Some(agent) if self.snapshot.access.reaches(self.token(), &agent.tenant) => {
                Err(Reason::AgentConfigured.into())
            }
            Some(_) => Err(Reason::EntryUnknown.into()),
            None => Ok(()),
        }
    }

    async fn save(
        &self,
        registration: Registration,
        version: u64,
        status: &str,
        described: Option<Description>,
    ) -> Result<Agent, Denial> {
        let takes_away = matches!(status, "registered" | "removed");
        let version = self.gate.version_after(version, takes_away);
        let written = self.gate.write_registration(&registration, version).await;
        let terms = match &registration.state {
            State::Registered(registered) => Some(&registered.terms),
            _ => None,
        };
        let members = json!({
            "status": status, "issuer": registration.client.issuer,
            "client_id": registration.client.client_id, "terms": terms, "by": actor(self.token()),
        });
        self.gate.record_attempt("agent", members, written.as_ref().err()).await;
        written.map(|()| Agent::new(registration, described))
    }

    fn may_manage(&self, registration: &Registration) -> bool {
        let (token, access) = (self.token(), &self.snapshot.access);
        let (tenant, teams) = match &registration.state {
            State::Registered(registered) => (&registered.terms.tenant, &registered.teams[..]),
            State::Removed { tenant } => (tenant, &[][..]),
            State::Configured | State::Released => return self.is_admin(),
        };
        let is_own = !teams.is_empty() && teams.iter().all(|team| token.teams.contains(team));
        access.reaches(token, tenant)
            && self.issuer_named(Some(&registration.client.issuer)).is_ok()
            && (self.is_admin() || is_own)
    }

    /// A client serves all its issuer's tenants, so only an admin of all may touch another issuer's.
    fn issuer_named(&self, name: Option<&str>) -> Result<&Arc<Issuer>, Denial> {
        let own = &self.token().issuer;
        let name = name.unwrap_or(&own.name);
        (name == own.name || (self.is_admin() && own.tenants.is_none()))
            .ok_or(Reason::RoleForbids.because("that is another issuer than yours"))?;
        let issuer = self.snapshot.identity.issuers.named(name);
        issuer.ok_or(Reason::InvalidClientMetadata.because("`issuer` is not in `issuers`"))
    }

    fn standing(&self, issuer: &Issuer, client: &ClientKey) -> Standing {
        self.snapshot.identity.agents.standing(issuer, &client.client_id)
    }

    fn check_registrant(&self) -> Result<(), Denial> {
        self.snapshot
            .access
            .may_register(self.token())
            .ok_or(Reason::RoleForbids.because("admins and product owners register agents"))
    }

    fn is_admin(&self) -> bool {
        self.snapshot.access.is_admin(self.token())
    }
}

impl Gate {
    fn registration(&self, key: &str) -> Option<(Registration, u64)> {
        let entry = self.store.registry.get(key)?;
        Some((Registration::deserialize(&entry.value).ok()?, entry.version))
    }

    async fn write_registration(
        &self,
        registration: &Registration,
        version: u64,
    ) -> Result<(), Denial> {
        let ClientKey { issuer, client_id } = &registration.client;
        let key = Registration::key(issuer, client_id);
        self.register(Entry { key, version, value: json!(registration) }).await
    }
}

const MAX_AGENTS_OF_A_TEAM: usize = 1000;
