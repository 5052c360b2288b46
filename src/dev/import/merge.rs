//! A three-way merge of an import into the file that the operator has edited.
//!
//! The base is what the source offered at the previous import. Whatever differs between the base
//! and the file is the operator's, and is kept. Without a base, the whole file is the operator's.

use std::collections::{BTreeMap, BTreeSet};

use super::comments::Comments;
use super::{Hint, Imported, ImportedTool};
use crate::base::problems::Located;
use crate::catalog::{ApiConfig, ToolConfig};

pub struct Merge<'a> {
    file: &'a ApiConfig,
    comments: &'a Comments,
    base: Option<&'a Imported>,
    /// Where the result differs from the source, or changes a value of the operator's.
    pub notices: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the source now has `{new_name}` at `{route}`, where the file has settings for `{old_name}`; rename or remove that entry, and check the rules that name it"
)]
pub struct RouteConflict {
    route: String,
    old_name: String,
    new_name: String,
}

impl<'a> Merge<'a> {
    pub fn new(file: &'a ApiConfig, comments: &'a Comments, base: Option<&'a Imported>) -> Self {
        Self { file, comments, base, notices: Vec::new() }
    }

    pub fn merge_source(&mut self, source: &Imported) -> Result<Imported, RouteConflict> {
        let (file, base) = (self.file, self.base);
        Ok(Imported {
            tools: self.merge_tools(source)?,
            resources: self.merge_names(
                &file.resources,
                base.map(|base| &base.resources),
                &source.resources,
            ),
            prompts: self.merge_names(
                &file.prompts,
                base.map(|base| &base.prompts),
                &source.prompts,
            ),
            skipped: Vec::new(),
        })
    }

    fn merge_tools(
        &mut self,
        source: &Imported,
    ) -> Result<BTreeMap<String, ImportedTool>, RouteConflict> {
        let mut tools = BTreeMap::new();
        let mut missing_by_route = BTreeMap::new();
        for (name, config) in &self.file.tools.0 {
            let config = config.clone().unwrap_or_default();
            let base = self.base.and_then(|base| base.tools.get(name.as_str()));
            let is_unedited = base.is_some_and(|base| base.config == config)
                && !self.comments.has_tool_comment(name);
            let tool = match source.tools.get(name.as_str()) {
                Some(latest) => self.merge_tool(name, config, base, latest),
                None if is_unedited => {
                    self.notices.push(format!("removed `{name}`, which the source no longer has"));
                    continue;
                }
                None => {
                    self.notices.push(format!("kept `{name}`, which the source does not have"));
                    missing_by_route.extend(config.route.clone().map(|route| (route, name)));
                    ImportedTool { config, hint: Hint::Absent }
                }
            };
            tools.insert(name.value.clone(), tool);
        }
        for (name, latest) in &source.tools {
            if tools.contains_key(name) {
                continue;
            }
            if self.base.is_some_and(|base| base.tools.contains_key(name)) {
                self.report_removed(name);
                continue;
            }
            let conflict = latest
                .config
                .route
                .as_ref()
                .and_then(|route| missing_by_route.get_key_value(route));
            if let Some((route, old_name)) = conflict {
                let (route, old_name) = (route.clone(), old_name.value.clone());
                return Err(RouteConflict { route, old_name, new_name: name.clone() });
            }
            tools.insert(name.clone(), latest.clone());
        }
        Ok(tools)
    }

    fn merge_tool(
        &mut self,
        name: &str,
        mut config: ToolConfig,
        base: Option<&ImportedTool>,
        latest: &ImportedTool,
    ) -> ImportedTool {
        if config == ToolConfig::default() {
            return latest.clone();
        }
        let (source, base_config) = (&latest.config, base.map(|base| &base.config));
        let earlier_route = config.route.clone();
        let conflicts = [
            (
                "description",
                merge_field(
                    &mut config.description,
                    base_config.map(|base| &base.description),
                    &source.description,
                ),
            ),
            (
                "route",
                merge_field(&mut config.route, base_config.map(|base| &base.route), &source.route),
            ),
            (
                "input_schema",
                merge_field(
                    &mut config.input_schema,
                    base_config.map(|base| &base.input_schema),
                    &source.input_schema,
                ),
            ),
        ];
        for (field, _) in conflicts.iter().filter(|(_, has_conflict)| *has_conflict) {
            self.notices
                .push(format!("kept the `{field}` of `{name}`, though the source has another"));
        }

        // An effect never falls. The operator's rises only if the source newly declares more.
        let has_new_hint = base.is_none_or(|base| base.hint != latest.hint);
        let is_unedited = base_config.is_some_and(|base| base.effect == config.effect);
        let may_rise = config.effect.is_none()
            || config.route != earlier_route
            || (has_new_hint && (is_unedited || latest.hint == Hint::Destructive));
        if let Some(effect) = source.effect.filter(|_| source.effect > config.effect) {
            if may_rise {
                config.effect = Some(effect);
                self.notices.push(format!("set the effect of `{name}` to `{effect}`"));
            } else if has_new_hint {
                self.notices.push(format!(
                    "kept the effect of `{name}`, though the source implies `{effect}`"
                ));
            }
        }
        ImportedTool { config, hint: latest.hint }
    }

    /// Merges a list of resources or prompts.
    fn merge_names(
        &mut self,
        listed: &[Located<String>],
        base: Option<&BTreeSet<String>>,
        source: &BTreeSet<String>,
    ) -> BTreeSet<String> {
        let was_imported = |name: &String| base.is_some_and(|base| base.contains(name));
        let mut names: BTreeSet<_> = listed.iter().map(|name| name.value.clone()).collect();
        for name in source {
            if !was_imported(name) {
                names.insert(name.clone());
            } else if !names.contains(name) {
                self.report_removed(name);
            }
        }
        for name in names.extract_if(.., |name| was_imported(name) && !source.contains(name)) {
            self.notices.push(format!("removed `{name}`, which the source no longer has"));
        }
        names
    }

    fn report_removed(&mut self, name: &str) {
        self.notices.push(format!(
            "left out: `{name}`, which was removed from the file; list it there to import it again"
        ));
    }
}

/// Updates `value` to `source` unless the operator wrote it. Returns whether both have changed it.
fn merge_field<T: Clone + PartialEq>(
    value: &mut Option<T>,
    base: Option<&Option<T>>,
    source: &Option<T>,
) -> bool {
    let base = base.unwrap_or(&None);
    if value == base {
        value.clone_from(source);
    }
    value != source && source != base
}
