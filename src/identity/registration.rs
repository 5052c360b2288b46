//! Agents as the registry keeps them.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::agents::{AgentBinding, AttestLevel};
use crate::base::crypto::{Digest, hex};
use crate::store::ClientKey;

#[derive(Clone, Serialize, Deserialize)]
pub struct Registration {
    #[serde(flatten)]
    pub client: ClientKey,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum State {
    Registered(Box<Registered>),
    Removed {
        tenant: String,
    },
    /// Some replica's config has had it. Where the config does not, it counts as removed.
    Configured,
    /// An admin has let people use the client.
    Released,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Registered {
    pub terms: Terms,
    /// The teams whose product owners may manage it. With none, only admins may.
    pub teams: Vec<String>,
    /// What the product owner who registered it held.
    pub scopes: Option<Vec<String>>,
    /// Set when the gate made the client at its issuer.
    pub managed: Option<Managed>,
}

/// What confines an agent. The config's `agents` say the same.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub tenant: String,
    pub tools: Vec<String>,
    pub approvers: Vec<String>,
    pub attest: AttestLevel,
    pub binding: Option<AgentBinding>,
    pub subject: Option<String>,
}

/// The means to read, update and delete a client at its issuer, by RFC 7592.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Managed {
    pub uri: String,
    pub token: String,
    /// What the issuer was last asked for.
    pub metadata: Map<String, Value>,
}

impl Registration {
    pub const PREFIX: &str = "agent:";

    pub fn managed(&self) -> Option<&Managed> {
        let State::Registered(registered) = &self.state else { return None };
        registered.managed.as_ref()
    }

    /// Unlike a client id, which may be a URL, it fits in a path.
    pub fn id(issuer: &str, client_id: &str) -> String {
        hex(Digest::of_parts([issuer, client_id]).0.into_iter().take(16))
    }

    pub fn key(issuer: &str, client_id: &str) -> String {
        [Self::PREFIX, &Self::id(issuer, client_id)].concat()
    }
}
