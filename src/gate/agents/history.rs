//! Tells the registry of the config's agents, so that removing one holds on every replica.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::config::Snapshot;
use crate::gate::Gate;
use crate::identity::{Registration, State};
use crate::store::ClientKey;

/// Each client, and whether a config in force has had it as an agent since it was last published.
#[derive(Default)]
pub struct Unpublished(Mutex<BTreeMap<ClientKey, bool>>);

impl Unpublished {
    pub fn add(&self, snapshot: &Snapshot) {
        let (identity, mut clients) = (&snapshot.identity, self.0.lock());
        for client in identity.agents.history() {
            let issuer = identity.issuers.named(&client.issuer);
            let agent =
                issuer.and_then(|issuer| identity.agents.in_config(issuer, &client.client_id));
            *clients.entry(client.clone()).or_default() |= agent.is_some();
        }
    }
}

impl Gate {
    /// What cannot be written now is kept for the next time.
    pub async fn publish_agents(&self) {
        let is_shared = self.snapshot().settings.store.is_shared();
        while self.store.check_current().is_ok() {
            let Some((client, is_agent)) = self.unpublished.0.lock().pop_first() else { return };
            let version =
                match self.registration(&Registration::key(&client.issuer, &client.client_id)) {
                    // An earlier release or registration would come back the moment the agent is removed.
                    Some((
                        Registration { state: State::Released | State::Registered(_), .. },
                        version,
                    )) if is_agent => version,
                    None if is_shared => 0,
                    _ => {
                        tokio::task::coop::consume_budget().await;
                        continue;
                    }
                };
            let registration = Registration { client, state: State::Configured };
            let version = self.version_after(version, is_agent);
            if self.write_registration(&registration, version).await.is_err() {
                *self.unpublished.0.lock().entry(registration.client).or_default() |= is_agent;
                return;
            }
        }
    }
}
