//! The agents of each issuer, indexed by service account.

use serde::Deserialize;

use super::{Registration, State};
use crate::base::Map;
use crate::store::Registry;

#[derive(Clone, Default)]
pub(super) struct AgentIndex {
    /// Issuer name, then subject, to client id. Each issuer that has an agent has an entry.
    client_ids: Map<String, Map<String, String>>,
}

impl AgentIndex {
    pub fn insert(&mut self, issuer: &str, client_id: &str, subject: Option<&str>) {
        let client_ids = self.client_ids.entry(issuer.to_owned()).or_default();
        client_ids.extend(subject.map(|subject| (subject.to_owned(), client_id.to_owned())));
    }

    /// Adds the agents that were registered or removed through the portal.
    pub fn insert_registry(&mut self, registry: &Registry) {
        let entries = registry.all();
        let entries = entries.iter().filter(|entry| entry.key.starts_with(Registration::PREFIX));
        for Registration { client, state } in
            entries.filter_map(|entry| Registration::deserialize(&entry.value).ok())
        {
            let subject = match &state {
                State::Registered(registered) => registered.terms.subject.as_deref(),
                State::Removed { .. } => None,
                State::Configured | State::Released => continue,
            };
            self.insert(&client.issuer, &client.client_id, subject);
        }
    }

    pub fn has_agents(&self, issuer: &str) -> bool {
        self.client_ids.contains_key(issuer)
    }

    pub fn get_client_id(&self, issuer: &str, subject: &str) -> Option<&str> {
        self.client_ids.get(issuer)?.get(subject).map(String::as_str)
    }
}
