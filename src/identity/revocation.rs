//! Revocations, as the registry keeps them.

use serde::{Deserialize, Serialize};

use crate::base::clock::Time;
use crate::base::crypto::{Digest, hex};
use crate::base::values::words;
use crate::store::Registry;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    pub kind: Revoked,
    pub value: String,
    /// None for a key that is revoked at every issuer.
    pub issuer: Option<String>,
    /// None stands for all of the issuer's tenants, and for tokens that have none.
    pub tenant: Option<String>,
    pub note: Option<String>,
    /// The subject who made the last change.
    pub by: String,
    pub time: Time,
    pub lifted: bool,
}

words! {
    Revoked {
        /// A client id.
        Agent = "agent",
        Subject = "subject",
        /// A token's `jti`.
        Token = "token",
        /// The thumbprint of a DPoP key or of a client certificate.
        Key = "key",
    }
}

impl Revocation {
    pub const PREFIX: &str = "revocation:";

    /// The same for every revocation of one thing.
    pub fn id(&self) -> String {
        id(self.kind, &self.value, self.issuer.as_deref(), self.tenant.as_deref())
    }
}

/// The kind of the first of these names of an issuer that is revoked in just this tenant, or in all.
pub fn find_revoked<'a>(
    registry: &Registry,
    mut names: impl Iterator<Item = (Revoked, &'a str)>,
    issuer: &str,
    tenant: Option<&str>,
) -> Option<Revoked> {
    let holds = |kind, value: &str, issuer: Option<&str>| {
        let entry = registry.get(&[Revocation::PREFIX, &id(kind, value, issuer, tenant)].concat());
        // An entry that cannot be read is not taken as lifted.
        entry.is_some_and(|entry| entry.value.get("lifted") != Some(&true.into()))
    };
    (registry.generation() > 0).then_some(())?;
    let found = names.find(|&(kind, value)| {
        holds(kind, value, Some(issuer)) || (kind == Revoked::Key && holds(kind, value, None))
    });
    found.map(|(kind, _)| kind)
}

fn id(kind: Revoked, value: &str, issuer: Option<&str>, tenant: Option<&str>) -> String {
    let parts = [kind.as_str(), value, issuer.unwrap_or_default(), tenant.unwrap_or_default()];
    hex(Digest::of_parts(parts).0.into_iter().take(16))
}
