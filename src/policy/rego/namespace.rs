//! The tree of packages and rules below `data`.

use std::collections::BTreeMap;

use regorus::Value;

use super::ast::{Module, RuleKind};
use super::ir::{Program, RuleId};
use super::{CompileError, Location};

#[derive(Default)]
pub struct Namespace {
    pub children: BTreeMap<String, Self>,
    pub declaration: Option<Declaration>,
}

pub struct Declaration {
    pub id: RuleId,
    pub kind: RuleKind,
    pub location: Location,
}

impl Namespace {
    /// Declares every rule of `modules`, and adds an error for each conflict.
    pub fn build(
        modules: &[Module],
        data: &Value,
        program: &mut Program,
        errors: &mut Vec<CompileError>,
    ) -> Self {
        let mut root = Self::default();
        for module in modules {
            let package = root.get_or_insert(&module.package);
            for rule in &module.rules {
                let declared =
                    package.get_or_insert(&rule.name).declaration.get_or_insert_with(|| {
                        let (id, location) = (program.reserve_rule_id(), rule.location.clone());
                        Declaration { id, kind: rule.kind, location }
                    });
                let are_objects = matches!(
                    (declared.kind, rule.kind),
                    (RuleKind::Object { .. }, RuleKind::Object { .. })
                );
                if declared.kind != rule.kind && !are_objects {
                    errors.push(rule.location.error(format!(
                        "`{}` conflicts with its definition at {}: all definitions need the same form and number of parameters",
                        rule.name.join("."),
                        declared.location
                    )));
                }
            }
        }
        root.check_conflicts(data, "data", errors);
        root
    }

    pub fn find<S: AsRef<str>>(&self, path: &[S]) -> Option<&Self> {
        path.iter().try_fold(self, |node, key| node.children.get(key.as_ref()))
    }

    /// Returns the location of the first rule at or below this node.
    pub fn find_location(&self) -> Option<&Location> {
        let own = self.declaration.as_ref().map(|declaration| &declaration.location);
        own.or_else(|| self.children.values().find_map(Self::find_location))
    }

    fn get_or_insert(&mut self, path: &[String]) -> &mut Self {
        path.iter().fold(self, |node, key| node.children.entry(key.clone()).or_default())
    }

    fn check_conflicts(&self, data: &Value, path: &str, errors: &mut Vec<CompileError>) {
        if let Some(Declaration { kind, location, .. }) = &self.declaration {
            if !self.children.is_empty() && !matches!(kind, RuleKind::Object { .. }) {
                errors.push(location.error(format!("`{path}` conflicts with the rules below it")));
            }
            if *data != Value::Undefined {
                errors.push(location.error(format!("a data file also defines `{path}`")));
            }
        }
        for (key, child) in &self.children {
            // A value that is not an object conflicts with every rule below it.
            let child_data = if data.as_object().is_ok() { &data[key.as_str()] } else { data };
            child.check_conflicts(child_data, &format!("{path}.{key}"), errors);
        }
    }
}
