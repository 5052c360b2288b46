//! Merges contracts, OpenAPI files and inline entries into APIs.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::config::{ApiConfig, CatalogConfig};
use super::routes::{self, Routes};
use super::{
    ApiInfo, Classification, Effect, IgnoredFields, Kind, Schema, Tool, ToolConfig, contract,
    openapi,
};
use crate::base::files::Files;
use crate::base::names::{check_scope, check_segment, has_escaped_star};
use crate::base::problems::{Located, Problems};
use crate::base::{Set, yaml};
use crate::call::uri;

pub struct Api {
    pub info: Arc<ApiInfo>,
    /// Tools, then resources, then prompts.
    pub entries: Vec<Arc<Tool>>,
    /// Further wire names, which hold only on a server tied to this API.
    pub(super) wire_names: Vec<(String, Arc<Tool>)>,
    pub(super) routes: Routes,
}

/// An API as a contract or an OpenAPI file describes it.
#[derive(Default)]
pub struct ApiDraft {
    pub classification: Option<Classification>,
    pub deprecated: bool,
    /// A draft contract exposes nothing, whatever the config adds to it.
    pub withheld: bool,
    pub tools: BTreeMap<String, ToolDraft>,
}

#[derive(Default)]
pub struct ToolDraft {
    pub config: ToolConfig,
    /// Methods and path templates.
    pub routes: Vec<(String, String)>,
    pub wire_name: Option<String>,
    /// Of the arguments of an MCP call.
    pub schema: Option<Schema>,
    /// Of `query` and `body` on a REST server.
    pub rest_schema: Option<Schema>,
}

pub(super) fn build_all(
    config: &CatalogConfig,
    files: &mut Files,
    problems: &mut Problems,
) -> Vec<Arc<Api>> {
    let ignored = IgnoredFields(&config.ignore_fields);
    let mut drafts = contract::read_all(&config.contracts, ignored, files, problems);
    let (mut apis, mut seen) = (Vec::new(), Set::default());
    let mut add =
        |config: &ApiConfig, folder: &Path, files: &mut Files, problems: &mut Problems| {
            problems.check(&config.tenant, check_segment(&config.tenant));
            problems.check(&config.name, check_segment(&config.name));
            let key = (config.tenant.value.clone(), config.name.value.clone());
            if !seen.insert(key.clone()) {
                return problems.error(
                    &config.name,
                    format!("`{}:{}` is listed twice; merge the entries", key.0, key.1),
                );
            }
            let mut draft = drafts.remove(&key).unwrap_or_default();
            if let Some(path) = &config.openapi {
                let file = files.resolve(&folder.join(&path.value));
                if let Some(text) = problems.check(path, files.text(&file)) {
                    for (name, tool) in openapi::read(&text, &file, ignored, problems).tools {
                        if draft.tools.insert(name.clone(), tool).is_some() {
                            problems.error(
                                path,
                                format!("a contract also has the tool `{name}`; keep one source"),
                            );
                        }
                    }
                }
            }
            apis.push(draft.finish(key, Some(config), problems));
        };

    for api in &config.apis {
        add(api, Path::new(""), files, problems);
    }
    for path in &config.include {
        let found = problems.check(path, files.expand(path, yaml::is_data_file));
        // Without contracts, a missing file only makes its tools unknown.
        if found.as_ref().is_some_and(Vec::is_empty) && !config.contracts.is_empty() {
            problems.error(path, "this directory has no YAML or JSON file, so nothing restricts the contracts; add one, or remove it from `include`");
        }
        for file in found.unwrap_or_default() {
            let Some(text) = problems.check(path, files.text(&file)) else { continue };
            let folder =
                std::path::absolute(&file).ok().and_then(|file| Some(file.parent()?.to_owned()));
            problems.within(&file, |problems| {
                for api in parse_included_file(&text, &file, problems) {
                    add(&api, folder.as_deref().unwrap_or(Path::new("")), files, problems);
                }
            });
        }
    }
    apis.extend(drafts.into_iter().map(|(key, draft)| draft.finish(key, None, problems)));
    apis.sort_by(|left, right| left.info.full_name.cmp(&right.info.full_name));
    apis.into_iter().map(Arc::new).collect()
}

fn parse_included_file(text: &str, file: &Path, problems: &mut Problems) -> Vec<ApiConfig> {
    match yaml::parse::<Option<Vec<ApiConfig>>>(text, file, problems) {
        Some(Some(apis)) => return apis,
        Some(None) => {
            problems.error_in(file, 0, "the file is empty; restore it, or write `[]` for no APIs")
        }
        None => {}
    }
    Vec::new()
}

impl ApiDraft {
    fn finish(
        mut self,
        (tenant, name): (String, String),
        config: Option<&ApiConfig>,
        problems: &mut Problems,
    ) -> Api {
        let info = Arc::new(ApiInfo {
            full_name: format!("{tenant}:{name}"),
            tenant,
            name,
            team: config.and_then(|config| config.team.clone()),
            environment: config.and_then(|config| config.environment).unwrap_or_default(),
            classification: config
                .and_then(|config| config.classification)
                .max(self.classification),
            deprecated: self.deprecated,
        });
        let mut api =
            Api { info, entries: Vec::new(), wire_names: Vec::new(), routes: Routes::default() };
        if self.withheld {
            return api;
        }
        if let Some(ApiConfig { tools, .. }) = config.filter(|_| !self.tools.is_empty()) {
            for (name, tool) in
                tools.0.iter().filter(|(name, _)| !self.tools.contains_key(&name.value))
            {
                match tools.check_addition(name, self.tools.keys().map(String::as_str)) {
                    // Otherwise a tool that its contract has lost would go on as a plain `write`.
                    Ok(()) if tool.as_ref().is_none_or(|tool| tool.effect.is_none() && tool.route.is_none()) => problems.error(
                        name,
                        format!("the contract has no tool `{name}`; to add one, give its `effect` or `route`"),
                    ),
                    Ok(()) => problems
                        .warn(name, format!("the contract has no tool `{name}`, so this adds one")),
                    Err(message) => problems.error(name, message),
                }
            }
        }
        for (name, tool) in config.iter().flat_map(|config| &config.tools.0) {
            let draft = self.tools.entry(name.value.clone()).or_default();
            problems.check(
                name,
                check_segment(name).and_then(|()| draft.apply(tool.clone().unwrap_or_default())),
            );
        }
        let anywhere = Located::default();
        for (op, draft) in self.tools {
            problems
                .check(config.map_or(&anywhere, |config| &config.name), api.add_tool(&op, draft));
        }
        for resource in config.iter().flat_map(|config| &config.resources) {
            problems.check(resource, check_resource(resource));
            api.entries.push(Arc::new(Tool::plain(
                Kind::Resource,
                resource.value.clone(),
                Some(&api.info),
            )));
        }
        for prompt in config.iter().flat_map(|config| &config.prompts) {
            problems.check(prompt, check_segment(prompt));
            let name = format!("{}:{prompt}", api.info.full_name);
            api.entries.push(Arc::new(Tool::plain(Kind::Prompt, name, Some(&api.info))));
        }
        api
    }
}

impl ToolDraft {
    fn apply(&mut self, inline: ToolConfig) -> Result<(), String> {
        inline.scope.as_deref().map_or(Ok(()), check_scope)?;
        inline.consent.iter().try_for_each(|consent| consent.check())?;
        if let Some(route) = &inline.route {
            self.routes = vec![routes::parse(route)?];
        }
        if let Some(schema) = &inline.input_schema {
            let schema =
                Schema::standalone(schema).map_err(|cause| format!("`input_schema`: {cause}"))?;
            self.rest_schema =
                inline.route.is_some().then(|| schema.clone()).or(self.rest_schema.take());
            self.schema = Some(if inline.route.is_some() { schema.flattened() } else { schema });
        }
        let known = std::mem::take(&mut self.config);
        self.config = ToolConfig {
            effect: inline.effect.or(known.effect),
            approval: inline.approval.or(known.approval),
            consent: inline.consent.or(known.consent),
            scope: inline.scope.or(known.scope),
            safe_for_agents: inline.safe_for_agents.or(known.safe_for_agents),
            description: inline.description.or(known.description),
            ..ToolConfig::default()
        };
        Ok(())
    }

    /// What is stated, or else what the most dangerous method implies.
    pub fn effect(&self) -> Effect {
        let implied = self.routes.iter().map(|(method, _)| Effect::of_method(method)).max();
        self.config.effect.or(implied).unwrap_or_default()
    }
}

impl Api {
    fn add_tool(&mut self, op: &str, draft: ToolDraft) -> Result<(), String> {
        let tool = Arc::new(Tool {
            effect: draft.effect(),
            approval: draft.config.approval,
            consent: draft.config.consent,
            scope: draft.config.scope,
            safe_for_agents: draft.config.safe_for_agents.unwrap_or(true),
            description: draft.config.description,
            schema: draft.schema,
            ..Tool::plain(Kind::Tool, [&self.info.full_name, ":", op].concat(), Some(&self.info))
        });
        self.wire_names.extend(draft.wire_name.map(|name| (name, Arc::clone(&tool))));
        self.entries.push(Arc::clone(&tool));
        let mut routes = draft.routes.iter();
        routes.try_for_each(|(method, path)| {
            self.routes.add(method, path, &tool, draft.rest_schema.clone())
        })
    }
}

pub(super) fn check_resource(pattern: &str) -> Result<(), String> {
    pattern
        .contains("://")
        .ok_or_else(|| format!("`{pattern}` is not a URI such as `crm://customers/*`"))?;
    (!has_escaped_star(pattern))
        .ok_or_else(|| format!("`{pattern}` cannot hold `%2A`; write `*`"))?;
    uri::check_resource(pattern).map_err(|denial| format!("`{pattern}`: {denial}"))
}
