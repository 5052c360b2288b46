//! The trusted issuers, and the `issuers` section of the config.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::claims::{ClaimPaths, ClaimsConfig};
use super::introspection::{Introspection, IntrospectionConfig};
use super::registrar::{RegistrarSettings, RegistrationConfig};
use super::{KeyPlace, KeySource, Link};
use crate::base::clock::seconds;
use crate::base::files::Files;
use crate::base::names::suggestion;
use crate::base::problems::{Located, Problems};
use crate::base::values::{Entries, Span, words};
use crate::base::{Map, Set};

/// An authorization server whose access tokens are believed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IssuerConfig {
    /// The exact `iss` of its tokens.
    pub issuer: Located<String>,
    /// A file with its key set. With neither this nor `jwks_uri`, keys are found by discovery.
    pub jwks_file: Option<Located<PathBuf>>,
    pub jwks_uri: Option<Located<String>>,
    /// How often keys are fetched. Default: 5m.
    pub jwks_refresh: Option<Span>,
    /// How long the last good keys outlive an outage. Default: 6h.
    pub jwks_max_stale: Option<Span>,
    /// The roots to trust when calling it, in place of the system's.
    pub ca_file: Option<Located<PathBuf>>,
    /// Lets keys come over plain HTTP from another host, for a mesh that adds mTLS.
    #[serde(default)]
    pub allow_http: bool,
    /// Values of `aud` to accept besides the server's URL.
    #[serde(default)]
    pub audiences: Vec<String>,
    /// The tenants that it may speak for. A lone issuer may leave this out; `["*"]` is all.
    pub tenants: Option<Vec<String>>,
    #[serde(default)]
    pub binding: BindingRule,
    /// Makes every DPoP proof carry a nonce from the gate.
    #[serde(default)]
    pub require_nonce: bool,
    /// Denies tokens that name no client. Default: true if the issuer has agents.
    pub require_client: Option<bool>,
    /// The longest life of an agent's token. Default: 10m.
    pub agent_token_ttl: Option<Span>,
    #[serde(default)]
    pub claims: ClaimsConfig,
    /// Other names for personas.
    #[serde(default)]
    pub roles: Entries<Located<String>>,
    pub introspection: Option<IntrospectionConfig>,
    pub registration: Option<RegistrationConfig>,
    /// The tenant of tokens that name none.
    pub default_tenant: Option<Located<String>>,
    /// The persona of tokens that name none.
    pub default_persona: Option<Located<String>>,
}

words! {
    /// Who needs a token that is bound by DPoP or a certificate.
    #[derive(Default)]
    BindingRule {
        All = "all",
        #[default]
        Agents = "agents",
        Optional = "optional",
    }
}

pub struct Issuer {
    pub index: usize,
    pub name: String,
    pub keys: Arc<KeySource>,
    /// An error if its name is no URL.
    pub link: Result<Link, String>,
    pub introspection: Option<Introspection>,
    pub registrar: Option<RegistrarSettings>,
    /// None stands for every tenant.
    pub tenants: Option<Set<String>>,
    pub binding: BindingRule,
    pub require_nonce: bool,
    pub require_client: Option<bool>,
    pub audiences: Vec<String>,
    pub agent_token_ttl: i64,
    pub claims: ClaimPaths,
    /// The persona that each role stands for.
    pub personas: Map<String, String>,
    pub default_tenant: Option<String>,
    pub default_persona: Option<String>,
}

impl Issuer {
    pub fn speaks_for(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|tenants| tenants.contains(tenant))
    }
}

#[derive(Default)]
pub struct Issuers {
    all: Vec<Arc<Issuer>>,
    by_name: Map<String, usize>,
}

impl Issuers {
    /// `previous` lends the keys that it has already fetched.
    pub fn build(
        configs: &[IssuerConfig],
        personas: &[&str],
        previous: Option<&Self>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Self {
        let mut issuers = Self::default();
        for (index, config) in configs.iter().enumerate() {
            if issuers.by_name.insert(config.issuer.value.clone(), index).is_some() {
                problems.error(&config.issuer, format!("`{}` is listed twice", config.issuer));
            }
            if configs.len() > 1 && config.tenants.is_none() {
                problems.error(
                    &config.issuer,
                    "with several issuers, each lists the `tenants` it may speak for",
                );
            }
            // A token sent to the wrong issuer would be that issuer's to use.
            let mut others = configs
                .iter()
                .take(index)
                .filter_map(|other| other.introspection.as_ref()?.prefix.as_ref());
            if let Some(own) = config.introspection.as_ref().filter(|_| configs.len() > 1) {
                let message = match &own.prefix {
                    None => Some("this issuer would be shown the others' opaque tokens; give the `prefix` of its own, or `prefix: \"\"` if the others have none"),
                    Some(own) => others.any(|other| other.starts_with(own) || own.starts_with(other)).then_some("several issuers have opaque tokens, so each needs a `prefix` that tells its tokens from the others'"),
                };
                message.inspect(|&message| problems.error(&own.client_id, message));
            }
            let earlier = previous
                .and_then(|previous| previous.named(&config.issuer))
                .map(|issuer| &issuer.keys);
            let keys = config.key_place().source(earlier, files, problems);
            issuers.all.push(Arc::new(config.build(index, keys, personas, files, problems)));
        }
        issuers
    }

    pub fn all(&self) -> &[Arc<Issuer>] {
        &self.all
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Issuer>> {
        self.all.get(*self.by_name.get(name)?)
    }

    /// The issuer to ask about a token that is no JWT.
    pub(super) fn of_opaque(&self, token: &str) -> Option<&Arc<Issuer>> {
        let fits = |asked: &Introspection| token.starts_with(&asked.prefix);
        self.all.iter().find(|issuer| issuer.introspection.as_ref().is_some_and(fits))
    }

    /// The issuer that an entry names, or the only one.
    pub fn of_entry(&self, name: Option<&str>) -> Result<&Arc<Issuer>, String> {
        let known = || self.all.iter().map(|issuer| issuer.name.as_str());
        match (name, &self.all[..]) {
            (Some(name), _) => self.named(name).ok_or_else(|| {
                format!("`{name}` is not in `issuers`{}", suggestion(name, known()))
            }),
            (None, [only]) => Ok(only),
            (None, _) => {
                Err("with several issuers, a subject or a client needs its `issuer` too".into())
            }
        }
    }
}

impl IssuerConfig {
    fn build(
        &self,
        index: usize,
        keys: Arc<KeySource>,
        personas: &[&str],
        files: &mut Files,
        problems: &mut Problems,
    ) -> Issuer {
        for persona in self.roles.0.iter().map(|(_, persona)| persona).chain(&self.default_persona)
        {
            if !personas.contains(&persona.as_str()) {
                let hint = suggestion(persona, personas.iter().copied());
                problems.error(persona, format!("there is no persona `{persona}`{hint}"));
            }
        }
        let own_names = personas.iter().map(|&persona| (persona.to_owned(), persona.to_owned()));
        let other_names =
            self.roles.0.iter().map(|(role, persona)| (role.value.clone(), persona.value.clone()));
        let tenants =
            self.tenants.as_ref().filter(|tenants| !tenants.iter().any(|tenant| tenant == "*"));
        let link = self.key_place().link(&self.issuer, files, problems).map(Link::new);
        let is_called = self.introspection.is_some() || self.registration.is_some();
        let called = is_called
            .then(|| problems.check(&self.issuer, link.as_ref().map_err(String::clone)))
            .flatten();
        let issuer = Issuer {
            introspection: self
                .introspection
                .as_ref()
                .zip(called)
                .map(|(config, link)| config.build(link, files, problems)),
            registrar: self
                .registration
                .as_ref()
                .zip(called)
                .map(|(config, link)| config.build(link, files, problems)),
            index,
            name: self.issuer.value.clone(),
            keys,
            link,
            tenants: tenants.map(|tenants| tenants.iter().cloned().collect()),
            binding: self.binding,
            require_nonce: self.require_nonce,
            require_client: self.require_client,
            audiences: self.audiences.clone(),
            agent_token_ttl: seconds(
                self.agent_token_ttl.map_or(Duration::from_mins(10), |span| span.0),
            ),
            claims: ClaimPaths::build(&self.claims, problems),
            personas: own_names.chain(other_names).collect(),
            default_tenant: self.default_tenant.as_ref().map(|tenant| tenant.value.clone()),
            default_persona: self.default_persona.as_ref().map(|persona| persona.value.clone()),
        };
        if let Some(tenant) =
            self.default_tenant.as_ref().filter(|tenant| !issuer.speaks_for(tenant))
        {
            problems.error(tenant, format!("`{tenant}` is not among this issuer's `tenants`"));
        }
        issuer
    }

    fn key_place(&self) -> KeyPlace<'_> {
        KeyPlace {
            issuer: &self.issuer,
            file: self.jwks_file.as_ref(),
            uri: self.jwks_uri.as_ref(),
            ca_file: self.ca_file.as_ref(),
            allow_http: self.allow_http,
            refresh: self.jwks_refresh,
            max_stale: self.jwks_max_stale,
        }
    }
}
