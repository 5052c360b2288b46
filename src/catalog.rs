//! Every tool, resource and prompt that exists, and what each server calls it.

mod api;
mod config;
mod contract;
mod core;
mod offer;
pub mod openapi;
mod query_selector;
mod rest;
mod restriction_fields;
mod routes;
mod schema;
mod tool;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::api::{Api, ApiDraft};
pub use self::config::{ApiConfig, CatalogConfig, ConsentConfig, ToolConfig};
use self::core::Core;
pub use self::offer::{Named, Offer};
pub use self::rest::RestUse;
pub use self::restriction_fields::IgnoredFields;
pub use self::schema::{Schema, check_references, resolve};
pub use self::tool::{
    Answer, ApiInfo, ApprovalKind, Classification, CoreRule, Effect, Environment, GrantScope, Kind,
    Target, Tool,
};
use crate::base::Map;
use crate::base::files::Files;
use crate::base::names::{Pattern, suggestion};
use crate::base::problems::{Located, Problems};
use crate::base::values::Entries;
use crate::call::{Server, ServerConfig, Servers};

pub struct Catalog {
    apis: Map<String, Arc<Api>>,
    by_tenant: BTreeMap<String, Vec<Arc<Api>>>,
    core: Core,
    /// Tools by their full name.
    tools: Map<String, Arc<Tool>>,
    /// Earlier names of tools.
    aliases: BTreeMap<String, Arc<Tool>>,
    /// By the server's index.
    offers: Map<usize, Arc<Offer>>,
}

impl Catalog {
    pub fn build(
        config: &CatalogConfig,
        aliases: &Entries<Located<String>>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Self {
        let core = Core::build(&config.core, problems);
        let apis = api::build_all(config, files, problems);
        let mut by_tenant: BTreeMap<String, Vec<Arc<Api>>> = BTreeMap::new();
        for api in &apis {
            by_tenant.entry(api.info.tenant.clone()).or_default().push(Arc::clone(api));
        }
        let tools = apis.iter().flat_map(|api| &api.entries).chain(&core.entries);
        let tools = tools.filter(|tool| tool.kind == Kind::Tool);
        let mut catalog = Self {
            tools: tools.map(|tool| (tool.name.clone(), Arc::clone(tool))).collect(),
            apis: apis.into_iter().map(|api| (api.info.full_name.clone(), api)).collect(),
            by_tenant,
            core,
            aliases: BTreeMap::new(),
            offers: Map::default(),
        };
        for (alias, target) in catalog.core.aliases.0.clone() {
            // A built-in alias gives way to a tool that the operator has added or removed.
            if let (None, Some(tool)) = (catalog.tools.get(&*alias), catalog.tools.get(&target)) {
                catalog.aliases.insert(alias.value, Arc::clone(tool));
            }
        }
        for (alias, target) in &aliases.0 {
            if let Some(tool) = problems.check(alias, catalog.alias_target(alias, target)) {
                catalog.aliases.insert(alias.value.clone(), tool);
            }
        }
        catalog
    }

    fn alias_target(&self, alias: &str, target: &str) -> Result<Arc<Tool>, String> {
        let tool = self.tools.get(target).ok_or_else(|| self.unknown_tool(target))?;
        (!self.tools.contains_key(alias))
            .ok_or_else(|| format!("`{alias}` is a tool, so it cannot be an alias"))?;
        alias.split(':').try_for_each(crate::base::names::check_segment)?;
        // The body goes upstream unchanged, so the earlier name must not lead into another tenant.
        let tenant = |name| str::split_once(name, ':').map(|(tenant, _)| tenant);
        match tenant(alias).is_none() || tenant(alias) == tenant(target) {
            true => Ok(Arc::clone(tool)),
            false => Err(format!("`{alias}` and `{target}` belong to different tenants")),
        }
    }

    /// Works out the wire names of each server. Servers that offer the same share one table.
    pub fn offer_on(
        &mut self,
        servers: &Servers,
        configs: &[ServerConfig],
        problems: &mut Problems,
    ) {
        let mut built: Map<(Option<&str>, &str), Arc<Offer>> = Map::default();
        for server in servers.all() {
            let Some(config) = configs.get(server.index) else { continue };
            let offer = built.entry((server.api.as_deref(), &server.separator));
            let offer =
                offer.or_insert_with(|| Arc::new(Offer::build(self, server, config, problems)));
            offer.check_fits(server, config, problems);
            self.offers.insert(server.index, Arc::clone(offer));
        }
    }

    pub fn offer(&self, server: &Server) -> Option<&Offer> {
        self.offers.get(&server.index).map(|offer| &**offer)
    }

    pub fn api(&self, full_name: &str) -> Option<&Arc<Api>> {
        self.apis.get(full_name)
    }

    pub fn apis(&self) -> impl Iterator<Item = &Arc<Api>> + Clone {
        self.by_tenant.values().flatten()
    }

    pub fn has_tenant(&self, tenant: &str) -> bool {
        self.by_tenant.contains_key(tenant)
    }

    pub fn tenants(&self) -> impl Iterator<Item = &str> {
        self.by_tenant.keys().map(String::as_str)
    }

    /// A tool by its full name, current or earlier.
    pub fn tool(&self, name: &str) -> Option<&Arc<Tool>> {
        self.tools.get(name).or_else(|| self.aliases.get(name))
    }

    /// Each earlier name of a tool, with its current one.
    pub fn aliases(&self) -> impl Iterator<Item = (&str, &str)> {
        self.aliases.iter().map(|(alias, tool)| (alias.as_str(), tool.name.as_str()))
    }

    /// The core entries and those of one tenant, or of all.
    pub fn entries<'c>(
        &'c self,
        tenant: Option<&str>,
    ) -> impl Iterator<Item = &'c Arc<Tool>> + Clone + use<'c> {
        let own = tenant.and_then(|tenant| self.by_tenant.get(tenant)).into_iter().flatten();
        let all = tenant.is_none().then(|| self.apis()).into_iter().flatten();
        self.core.entries.iter().chain(own.chain(all).flat_map(|api| &api.entries))
    }

    /// Whether a whitelist entry covers anything in `tenant`.
    pub fn covers_any(&self, pattern: &Pattern, tenant: &str) -> bool {
        self.tools.contains_key(pattern.as_str())
            || self.covered_by(pattern, tenant).next().is_some()
    }

    /// The entries of `tenant`, and the core ones, that a whitelist entry covers in whole or in part.
    pub fn covered_by<'c>(
        &'c self,
        pattern: &'c Pattern,
        tenant: &str,
    ) -> impl Iterator<Item = &'c Arc<Tool>> + Clone + use<'c> {
        // Most entries name their API, which spares a scan of the tenant.
        let api = pattern.as_str().rsplit_once(':').and_then(|(api, _)| self.apis.get(api));
        let others = api.is_none().then(|| self.entries(Some(tenant))).into_iter().flatten();
        let near = api.into_iter().flat_map(|api| &api.entries).chain(others);
        near.filter(|tool| tool.may_be_covered_by(pattern))
    }

    pub fn unknown_tool(&self, name: &str) -> String {
        let tenant = name.split(':').next().filter(|tenant| self.has_tenant(tenant));
        let near = self.entries(tenant).take(MAX_SUGGESTED).map(|tool| tool.name.as_str());
        format!("the catalog has no tool `{name}`{}", suggestion(name, near))
    }

    pub fn unknown_api(&self, name: &str) -> String {
        let near = self.apis().take(MAX_SUGGESTED).map(|api| api.info.full_name.as_str());
        format!("the catalog has no API `{name}`{}", suggestion(name, near))
    }
}

/// How many names a "did you mean" looks through, so that many errors stay cheap.
const MAX_SUGGESTED: usize = 2000;
