//! Who subscribes to which API.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::base::Map;
use crate::base::names::Pattern;
use crate::base::problems::{Located, Problems};
use crate::catalog::{ApiInfo, Catalog, Effect, Tool};
use crate::identity::{Issuers, Token};

/// Lets a subject, a team, a role or a client use an API as a consumer.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubscriptionConfig {
    /// What core tools call it in `subscription_id`.
    id: Option<Located<String>>,
    /// `tenant:api`.
    api: Located<String>,
    subject: Option<String>,
    team: Option<String>,
    role: Option<String>,
    client: Option<String>,
    /// Needed for a subject or a client when there are several issuers.
    issuer: Option<String>,
    /// Narrows it to tools with these effects.
    effects: Option<Vec<Effect>>,
    /// Narrows it to these tools, prompts and resources. `*` matches within one segment.
    tools: Option<Vec<Located<String>>>,
}

pub struct Subscription {
    pub api: Arc<ApiInfo>,
    holder: Holder,
    name: String,
    issuer: Option<usize>,
    effects: Option<Vec<Effect>>,
    tools: Option<Vec<Pattern>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Holder {
    Subject,
    Team,
    Role,
    Client,
}

impl Holder {
    const ALL: [Self; 4] = [Self::Subject, Self::Team, Self::Role, Self::Client];

    fn names(self, token: &Token) -> &[String] {
        match self {
            Self::Subject => std::slice::from_ref(&token.subject),
            Self::Team => &token.teams,
            Self::Role => &token.roles,
            Self::Client => token.client.as_slice(),
        }
    }
}

impl Subscription {
    /// Everyone with a role or a client shares its subscription, so no one of them may change it.
    pub fn belongs_to(&self, token: &Token, effect: Effect) -> bool {
        let shared = matches!(self.holder, Holder::Role | Holder::Client);
        self.is_held_by(token) && (effect == Effect::Read || !shared)
    }

    fn is_held_by(&self, token: &Token) -> bool {
        let by_persona = self.holder == Holder::Role && token.personas.contains(&self.name);
        self.takes_issuer_of(token) && (by_persona || self.holder.names(token).contains(&self.name))
    }

    fn takes_issuer_of(&self, token: &Token) -> bool {
        self.issuer.is_none_or(|issuer| issuer == token.issuer.index)
    }

    fn covers(&self, tool: &Tool, uri: Option<&str>) -> bool {
        self.effects.as_ref().is_none_or(|effects| effects.contains(&tool.effect))
            && self
                .tools
                .as_ref()
                .is_none_or(|tools| tools.iter().any(|pattern| tool.is_covered_by(pattern, uri)))
    }
}

#[derive(Default)]
pub struct Subscriptions {
    by_id: Map<String, Arc<Subscription>>,
    /// By API, then by the holder's name.
    by_api: Map<String, Map<String, Vec<Arc<Subscription>>>>,
}

impl Subscriptions {
    pub fn build(
        configs: &[SubscriptionConfig],
        issuers: &Issuers,
        catalog: &Catalog,
        problems: &mut Problems,
    ) -> Self {
        let mut all = Self::default();
        for config in configs {
            let built = config.build(issuers, catalog, problems);
            let Some(subscription) = problems.check(&config.api, built).map(Arc::new) else {
                continue;
            };
            if let Some(id) = &config.id
                && all.by_id.insert(id.value.clone(), Arc::clone(&subscription)).is_some()
            {
                problems.error(id, format!("two subscriptions have the id `{id}`"));
            }
            let of_api = all.by_api.entry(config.api.value.clone()).or_default();
            of_api.entry(subscription.name.clone()).or_default().push(subscription);
        }
        all
    }

    pub fn with_id(&self, id: &str) -> Option<&Arc<Subscription>> {
        self.by_id.get(id)
    }

    /// Whether the caller subscribes to `api`, and for `used` if that is given.
    pub fn cover(&self, token: &Token, api: &ApiInfo, used: Option<(&Tool, Option<&str>)>) -> bool {
        let listed = self.by_api.get(&api.full_name).is_some_and(|of_api| {
            let lists = Holder::ALL.into_iter().map(|holder| (holder, holder.names(token)));
            let mut held =
                lists.chain([(Holder::Role, &token.personas[..])]).flat_map(|(holder, names)| {
                    let named = names.iter().filter_map(|name| of_api.get(name)).flatten();
                    named.filter(move |held| held.holder == holder && held.takes_issuer_of(token))
                });
            held.any(|held| used.is_none_or(|(tool, uri)| held.covers(tool, uri)))
        });
        listed || token.subscriptions.contains(&api.full_name)
    }
}

impl SubscriptionConfig {
    fn build(
        &self,
        issuers: &Issuers,
        catalog: &Catalog,
        problems: &mut Problems,
    ) -> Result<Subscription, String> {
        let api = catalog.api(&self.api).ok_or_else(|| catalog.unknown_api(&self.api))?;
        let given =
            Holder::ALL.into_iter().zip([&self.subject, &self.team, &self.role, &self.client]);
        let given: Vec<_> =
            given.filter_map(|(holder, name)| Some((holder, name.clone()?))).collect();
        let Ok([(holder, name)]) = <[_; 1]>::try_from(given) else {
            return Err(
                "a subscription names exactly one of `subject`, `team`, `role` and `client`".into(),
            );
        };
        let issuer = match (holder, self.issuer.as_deref()) {
            (Holder::Team | Holder::Role, None) => None,
            (_, issuer) => Some(issuers.of_entry(issuer)?.index),
        };
        let mut pattern = |entry: &Located<String>| {
            let full = if entry.contains(':') {
                entry.value.clone()
            } else {
                format!("{}:{entry}", self.api)
            };
            let pattern = Pattern::new(catalog.tool(&full).map_or(&full, |tool| &tool.name));
            if !api.entries.iter().any(|tool| tool.may_be_covered_by(&pattern)) {
                problems.warn(entry, format!("`{entry}` matches nothing in `{}`", self.api));
            }
            pattern
        };
        Ok(Subscription {
            api: Arc::clone(&api.info),
            holder,
            name,
            issuer,
            effects: self.effects.clone(),
            tools: self.tools.as_ref().map(|tools| tools.iter().map(&mut pattern).collect()),
        })
    }
}
