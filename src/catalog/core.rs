//! The platform's core tools, resources and prompts: embedded data that the config can change.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Answer, ApprovalKind, ConsentConfig, CoreRule, Effect, Kind, Target, Tool};
use crate::base::names::{check_scope, check_segment};
use crate::base::problems::{Located, Problems};
use crate::base::values::Entries;
use crate::base::yaml;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CoreConfig {
    /// `false` leaves the built-in entries out, for servers that are not the platform.
    builtin: Option<bool>,
    tools: Entries<CoreEntry>,
    resources: Entries<CoreEntry>,
    prompts: Entries<CoreEntry>,
}

/// One that is built in changes only the fields given here.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CoreEntry {
    /// `false` removes the entry.
    enabled: Option<bool>,
    /// Without one, any persona may use the entry, which must then be a read.
    scope: Option<String>,
    effect: Option<Effect>,
    target: Option<Target>,
    /// Whether it takes an `environment` argument.
    environment: Option<bool>,
    /// Lets those limited to their own subscriptions name any API of the tenant.
    any_api: Option<bool>,
    approval: Option<ApprovalKind>,
    consent: Option<Box<ConsentConfig>>,
    safe_for_agents: Option<bool>,
    answer: Option<Answer>,
    description: Option<String>,
}

#[derive(Default, Deserialize)]
struct Builtin {
    tools: Entries<CoreEntry>,
    resources: Entries<CoreEntry>,
    aliases: Entries<String>,
}

pub(super) struct Core {
    pub entries: Vec<Arc<Tool>>,
    pub aliases: Entries<String>,
}

impl Core {
    pub fn build(config: &CoreConfig, problems: &mut Problems) -> Self {
        let builtin: Builtin = match config.builtin {
            Some(false) => Builtin::default(),
            _ => yaml::parse(include_str!("core.yaml"), Path::new("core.yaml"), problems)
                .unwrap_or_default(),
        };
        let mut entries = BTreeMap::new();
        for (kind, section, configured) in [
            (Kind::Tool, &builtin.tools, false),
            (Kind::Resource, &builtin.resources, false),
            (Kind::Tool, &config.tools, true),
            (Kind::Resource, &config.resources, true),
            (Kind::Prompt, &config.prompts, true),
        ] {
            for (name, entry) in &section.0 {
                let key = (kind, name.value.clone());
                if configured && !entries.contains_key(&key) {
                    let known = builtin.tools.0.iter().chain(&builtin.resources.0);
                    let known = known.map(|(name, _)| name.as_str());
                    let checked = section.check_addition(name, known);
                    problems.check(name, checked.and_then(|()| entry.check_addition(kind, name)));
                }
                let tool = entries.remove(&key).unwrap_or_else(|| {
                    let effect = if kind == Kind::Tool { Effect::default() } else { Effect::Read };
                    Tool { effect, ..Tool::plain(kind, name.value.clone(), None) }
                });
                entry.check(kind, name, problems);
                entries.extend((entry.enabled != Some(false)).then(|| (key, entry.apply(tool))));
            }
        }
        Self { entries: entries.into_values().map(Arc::new).collect(), aliases: builtin.aliases }
    }
}

impl CoreEntry {
    fn check(&self, kind: Kind, name: &Located<String>, problems: &mut Problems) {
        match kind {
            Kind::Resource => problems.check(name, super::api::check_resource(name)),
            Kind::Tool | Kind::Prompt => problems.check(name, check_segment(name)),
        };
        problems.check(name, self.consent.iter().try_for_each(|consent| consent.check()));
        problems.check(name, self.scope.as_deref().map_or(Ok(()), check_scope));
    }

    fn check_addition(&self, kind: Kind, name: &str) -> Result<(), String> {
        (self.enabled != Some(false))
            .ok_or_else(|| format!("`{name}` is not built in, so it cannot be removed"))?;
        let only_reads = self.effect.map_or(kind != Kind::Tool, |effect| effect == Effect::Read);
        (only_reads || self.scope.is_some()).ok_or_else(|| {
            format!("any persona could use `{name}`; give it a `scope`, or `effect: read`")
        })
    }

    fn apply(&self, tool: Tool) -> Tool {
        Tool {
            effect: self.effect.unwrap_or(tool.effect),
            approval: self.approval.or(tool.approval),
            consent: self.consent.clone().or(tool.consent),
            scope: self.scope.clone().or(tool.scope),
            safe_for_agents: self.safe_for_agents.unwrap_or(tool.safe_for_agents),
            description: self.description.clone().or(tool.description),
            core: CoreRule {
                target: self.target.or(tool.core.target),
                takes_environment: self.environment.unwrap_or(tool.core.takes_environment),
                any_api: self.any_api.unwrap_or(tool.core.any_api),
                answer: self.answer.or(tool.core.answer),
            },
            ..tool
        }
    }
}
