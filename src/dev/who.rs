//! A caller described by flags or in a test table, and the claims that its token would have.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::signer::merged;
use crate::base::clock::Time;
use crate::base::crypto::Digest;
use crate::identity::{Binding, Issuers};

#[derive(Clone, Default, PartialEq, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(next_help_heading = "Caller")]
pub struct Who {
    /// The token's issuer [default: the first in the config]
    #[arg(long)]
    pub issuer: Option<String>,
    /// [default: the client, or `someone`]
    #[arg(long)]
    pub subject: Option<String>,
    /// The OAuth client, such as an agent's `client_id` [default: toolgate-cli]
    #[arg(long)]
    pub client: Option<String>,
    /// The party that acts for the subject, as `sub` in the RFC 8693 `act` claim
    #[arg(long, value_name = "ID")]
    pub actor: Option<String>,
    #[arg(long)]
    pub tenant: Option<String>,
    /// Such as stoa.agent or stoa.consumer; may be repeated
    #[arg(long = "role", value_name = "ROLE", value_delimiter = ',')]
    pub roles: Vec<String>,
    #[arg(long = "team", value_name = "TEAM", value_delimiter = ',')]
    pub teams: Vec<String>,
    #[arg(long = "scope", value_name = "SCOPE", value_delimiter = ',')]
    pub scopes: Vec<String>,
    /// Further claims, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<BTreeMap<String, Value>>(text))]
    pub claims: Option<BTreeMap<String, Value>>,
    /// What its token is bound to. Commands take this in flags of their own.
    #[arg(skip)]
    pub binding: Option<Binding>,
}

/// The parts of a token that do not describe the caller.
pub struct Terms<'a> {
    pub audience: &'a str,
    pub now: Time,
    /// Seconds. Default: 10 minutes, or the issuer's limit for agents if that is less.
    pub lifetime: Option<i64>,
    pub proof_key: Option<Digest>,
    pub certificate: Option<Digest>,
}

impl Who {
    /// Puts each fact where this issuer's tokens keep it.
    pub fn claims(&self, issuers: &Issuers, terms: &Terms<'_>) -> Result<Value, String> {
        let issuer = match &self.issuer {
            Some(name) => issuers.of_entry(Some(name))?,
            None => issuers.all().first().ok_or("the config has no issuer")?,
        };
        let lifetime = terms.lifetime.unwrap_or(issuer.agent_token_ttl.min(600));
        let now = terms.now.unix();
        let mut claims =
            json!({"iss": issuer.name, "aud": terms.audience, "iat": now, "exp": now + lifetime});
        let list = |items: &[String]| (!items.is_empty()).then(|| json!(items));
        let thumbprint = |digest: Option<Digest>| digest.map(|digest| json!(digest.to_string()));
        let cnf = |name: &str| ["cnf".to_owned(), name.to_owned()];
        let paths = &issuer.claims;
        for (path, value) in [
            (
                paths.subject.path(),
                Some(json!(
                    self.subject.as_deref().or(self.client.as_deref()).unwrap_or("someone")
                )),
            ),
            (paths.client.path(), Some(json!(self.client.as_deref().unwrap_or(DEFAULT_CLIENT)))),
            (paths.tenant.path(), self.tenant.as_ref().map(|tenant| json!(tenant))),
            (paths.roles.path(), list(&self.roles)),
            (paths.teams.path(), list(&self.teams)),
            (paths.scopes.path(), (!self.scopes.is_empty()).then(|| json!(self.scopes.join(" ")))),
            (&["act".to_owned()], self.actor.as_ref().map(|actor| json!({"sub": actor}))),
            (&cnf("jkt"), thumbprint(terms.proof_key)),
            (&cnf("x5t#S256"), thumbprint(terms.certificate)),
        ] {
            let Some(value) = value else { continue };
            let slot = path.iter().try_fold(&mut claims, |parent, key| {
                Some(parent.as_object_mut()?.entry(key).or_insert(Map::new().into()))
            });
            *slot.ok_or_else(|| format!("`/{}` lies inside another claim", path.join("/")))? =
                value;
        }
        Ok(merged(claims, json!(self.claims)))
    }
}

const DEFAULT_CLIENT: &str = "toolgate-cli";
