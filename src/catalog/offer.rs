//! What one server offers, by the names that callers send.

use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock};

use prometheus::{IntCounter, IntCounterVec};

use super::{Api, Catalog, Kind, Tool};
use crate::base::problems::Problems;
use crate::base::{Map, Set, metrics};
use crate::call::{Protocol, Server, ServerConfig};

#[derive(Default)]
pub struct Offer {
    /// The one API of a server that is tied to one.
    api: Option<Arc<Api>>,
    separator: String,
    tools: Map<Box<str>, Named>,
    prompts: Map<Box<str>, Named>,
    /// By the longest of URI, scheme and authority, and the empty key that holds no wildcard.
    resources: Map<Box<str>, Vec<Arc<Tool>>>,
}

pub struct Named {
    pub tool: Arc<Tool>,
    /// Counts the uses of an earlier name.
    pub alias_uses: Option<IntCounter>,
}

impl Offer {
    pub(super) fn build(
        catalog: &Catalog,
        server: &Server,
        config: &ServerConfig,
        problems: &mut Problems,
    ) -> Self {
        let mut offer = Self { separator: server.separator.clone(), ..Self::default() };
        let entries: Vec<_> = match &config.api {
            None => catalog.entries(None).collect(),
            Some(name) => {
                let Some(api) = problems
                    .check(name, catalog.api(name).ok_or_else(|| catalog.unknown_api(name)))
                else {
                    return offer;
                };
                offer.api = Some(Arc::clone(api));
                api.entries.iter().collect()
            }
        };
        offer.tools.reserve(entries.len());
        let mut patterns = Set::default();
        for tool in entries {
            match &tool.uris {
                None => {
                    problems.check(&config.url, offer.name(offer.wire_name(tool), tool, None));
                }
                Some(uris) => {
                    if !patterns.insert(uris.as_str()) {
                        let message = format!(
                            "several APIs on this server have `{}`; a caller needs the right to all",
                            tool.name
                        );
                        problems.warn(&config.url, message);
                    }
                    let key = keys(uris.as_str()).find(|key| !key.contains('*'));
                    let key = key.unwrap_or_default().into();
                    offer.resources.entry(key).or_default().push(Arc::clone(tool));
                }
            }
        }
        for (name, tool) in offer.api.clone().iter().flat_map(|api| &api.wire_names) {
            problems.check(&config.url, offer.name(name.clone(), tool, None));
        }
        for (alias, tool) in &catalog.aliases {
            let name = match &offer.api {
                None => Some(alias.replace(':', &offer.separator)),
                Some(_) if !offer.has(tool) => None,
                Some(_) => alias.rsplit(':').next().map(str::to_owned),
            };
            let uses = ALIAS_USES.with_label_values(&[alias]);
            problems
                .check(&config.url, name.map_or(Ok(()), |name| offer.name(name, tool, Some(uses))));
        }
        offer
    }

    pub(super) fn check_fits(
        &self,
        server: &Server,
        config: &ServerConfig,
        problems: &mut Problems,
    ) {
        let Some(api) = self.api.as_ref().filter(|_| server.protocol == Protocol::Rest) else {
            return;
        };
        if api.routes.is_empty() {
            let message = format!(
                "no tool of `{}` has a route; give it `openapi`, a contract, or `route`s",
                api.info.full_name
            );
            problems.warn(&config.url, message);
        }
        for message in api.routes.faults() {
            problems.warn(&config.url, message);
        }
    }

    fn name(
        &mut self,
        name: String,
        tool: &Arc<Tool>,
        alias_uses: Option<IntCounter>,
    ) -> Result<(), String> {
        let table = if tool.kind == Kind::Prompt { &mut self.prompts } else { &mut self.tools };
        match table.entry(name.into()) {
            Entry::Vacant(entry) => {
                entry.insert(Named { tool: Arc::clone(tool), alias_uses });
            }
            Entry::Occupied(entry) if entry.get().tool.name == tool.name => {}
            Entry::Occupied(entry) => {
                let (name, other) = (entry.key(), &entry.get().tool.name);
                return Err(format!(
                    "`{other}` and `{}` are both `{name}` on this server; rename one",
                    tool.name
                ));
            }
        }
        Ok(())
    }

    pub fn api(&self) -> Option<&Arc<Api>> {
        self.api.as_ref()
    }

    pub fn has(&self, tool: &Tool) -> bool {
        self.api
            .as_ref()
            .is_none_or(|own| tool.api.as_ref().is_some_and(|api| Arc::ptr_eq(api, &own.info)))
    }

    /// What callers call a tool or prompt here.
    pub fn wire_name(&self, tool: &Tool) -> String {
        match (&self.api, tool.kind) {
            (None, Kind::Tool | Kind::Prompt) => tool.name.replace(':', &self.separator),
            _ => tool.op().to_owned(),
        }
    }

    pub fn named(&self, kind: Kind, name: &str) -> Option<&Named> {
        if kind == Kind::Prompt { self.prompts.get(name) } else { self.tools.get(name) }
    }

    /// Every entry that covers `uri`. The upstream could serve it as any of them.
    pub fn resources<'o>(&'o self, uri: &str) -> impl Iterator<Item = &'o Arc<Tool>> {
        let near = keys(uri).filter_map(|key| self.resources.get(key)).flatten();
        near.filter(|tool| tool.uris.as_ref().is_some_and(|uris| uris.matches_uri(uri)))
    }

    /// What is offered to one tenant, or to all.
    pub fn entries<'o>(
        &'o self,
        catalog: &'o Catalog,
        tenant: Option<&str>,
    ) -> Box<dyn Iterator<Item = &'o Arc<Tool>> + 'o> {
        match &self.api {
            Some(api) if tenant.is_some_and(|tenant| tenant != api.info.tenant) => {
                Box::new(std::iter::empty())
            }
            Some(api) => Box::new(api.entries.iter()),
            None => Box::new(catalog.entries(tenant)),
        }
    }
}

/// `crm://customers/1`, `crm://customers` and the empty key.
fn keys(uri: &str) -> impl Iterator<Item = &str> {
    let authority = uri.match_indices('/').nth(2).and_then(|(end, _)| uri.get(..end));
    [Some(uri), authority].into_iter().flatten().filter(|key| !key.is_empty()).chain([""])
}

static ALIAS_USES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters(
        "toolgate_alias_uses_total",
        "Calls that used an earlier name of a tool.",
        &["alias"],
    )
});
