//! The `catalog` section of the config.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::core::CoreConfig;
use super::{ApprovalKind, Classification, Effect, Environment, GrantScope};
use crate::base::problems::Located;
use crate::base::values::Entries;

/// The tools, resources and prompts that exist. Anything else is refused.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CatalogConfig {
    /// UAC files or folders.
    pub contracts: Vec<Located<PathBuf>>,
    pub apis: Vec<ApiConfig>,
    /// Files or folders of further `apis` entries, such as `toolgate import` writes.
    pub include: Vec<Located<PathBuf>>,
    /// Fields of contracts and OpenAPI files that look like a restriction, but may be ignored.
    pub ignore_fields: Vec<String>,
    /// Changes and additions to the platform's core tools and resources.
    pub core: CoreConfig,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApiConfig {
    pub tenant: Located<String>,
    pub name: Located<String>,
    pub team: Option<String>,
    pub environment: Option<Environment>,
    pub classification: Option<Classification>,
    /// An OpenAPI 3.0 or 3.1 file, whose operations become tools.
    pub openapi: Option<Located<PathBuf>>,
    /// Tools by name. One that a contract also has changes only the fields given here.
    #[serde(default)]
    pub tools: Entries<Option<ToolConfig>>,
    /// URIs, in which `*` or `{name}` matches within one segment.
    #[serde(default)]
    pub resources: Vec<Located<String>>,
    #[serde(default)]
    pub prompts: Vec<Located<String>>,
}

/// How a person is asked, when a call to the tool needs their consent.
#[derive(Clone, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConsentConfig {
    /// What they may grant. Default: both.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<GrantScope>>,
    /// A few words for the tool, such as `Delete a customer`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// What they should know before they answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sentence: Option<String>,
}

impl ConsentConfig {
    pub(super) fn check(&self) -> Result<(), String> {
        (!self.scopes.as_ref().is_some_and(Vec::is_empty))
            .ok_or("`consent.scopes` must list `once`, `session` or both".into())
    }
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolConfig {
    /// `write` by default, or what the route's method implies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
    /// Makes every caller need an approval of this kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval: Option<ApprovalKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consent: Option<Box<ConsentConfig>>,
    /// A scope that a person's token must hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    /// `false` keeps the tool out of every wildcard in a whitelist.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub safe_for_agents: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// On a REST server, the method and path template, such as `GET /invoices/{id}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<String>,
    /// A JSON Schema of the arguments. With a route, it describes `query` and `body`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_schema: Option<serde_json::Value>,
}
