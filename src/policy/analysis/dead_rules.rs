//! Finds rules that can never fire, because of a name that nothing defines or reads.

use std::collections::BTreeSet;

use regorus::Value;

use super::input_aliases::{ComparisonKind, InputAliases, InputComparison};
use super::rule_graph::list_dependencies;
use crate::base::Set;
use crate::base::names::{plain_uri, suggestion};
use crate::policy::rego::ir::{Expr, Operation, Program, Rule, RuleId, WithTarget};
use crate::policy::rego::value::{
    as_str, collect_strings, get_address, iterate_fields, iterate_items,
};
use crate::policy::rego::{CompileError, LoweredPolicy, Namespace};

/// The decision rules whose absence allows more calls.
const RESTRICTING_RULES: [&str; 2] = ["deny", "require_approval"];

/// Returns an error for each reference in `rule` to a key that a data file or a constant lacks.
pub fn find_missing_keys(
    rule: &Rule,
    policy: &LoweredPolicy,
    replaced_paths: &[&[String]],
) -> Vec<CompileError> {
    let mut errors = Vec::new();
    rule.visit_exprs(&mut |expr, location| {
        let (root, path) = expr.split_path();
        let Some((key, parent_path)) = path.split_last() else { return };
        let (value, namespace, name) = match root {
            Expr::Data => (&policy.data, policy.namespace.find(parent_path), Vec::new()),
            Expr::Apply(Operation::Rule(id), _)
                if let Some(rule) = policy.program.rules.get(id)
                    && let Some(constant) = rule.get_constant() =>
            {
                (constant, None, rule.path.clone())
            }
            _ => return,
        };
        let full_path = [&name[..], &path].concat();
        let parent = parent_path.iter().fold(value, |parent, key| &parent[key.as_str()]);
        let is_missing = (parent.as_object().is_ok() || namespace.is_some())
            && parent[key.as_str()] == Value::Undefined
            && namespace.is_none_or(|node| !node.children.contains_key(key))
            && !replaced_paths.iter().any(|replaced| {
                full_path.starts_with(replaced) || replaced.starts_with(&full_path)
            });
        if !is_missing {
            return;
        }
        let rule_names =
            namespace.into_iter().flat_map(|node| node.children.keys().map(String::as_str));
        let hint = match suggestion(
            key,
            iterate_fields(parent).filter_map(|(key, _)| as_str(key)).chain(rule_names),
        ) {
            hint if hint.is_empty() => {
                "; add the key, or read an optional one with `object.get`".to_owned()
            }
            hint => hint,
        };
        errors.push(location.error(match name.last() {
            Some(name) => format!("`{name}` has no `{key}`, so this rule could never fire{hint}"),
            None => format!(
                "no data file or package has `data.{}`, so this rule could never fire{hint}",
                path.join(".")
            ),
        }));
    });
    errors
}

/// Returns the paths below `data` that some `with` replaces.
pub fn list_replaced_paths(program: &Program) -> Vec<&[String]> {
    let mut paths = Vec::new();
    for rule in program.rules.values() {
        rule.visit_exprs(&mut |expr, _| {
            let Expr::Apply(Operation::With(targets), _) = expr else { return };
            paths.extend(targets.iter().filter_map(|target| match target {
                WithTarget::Data(path) => Some(&path[..]),
                _ => None,
            }));
        });
    }
    paths
}

/// A rule that looks like a decision rule, but that nothing evaluates.
pub struct UnreadRule {
    pub error: CompileError,
    /// It is in an unrelated package with its own `allow`, which another program may query.
    pub is_separate_policy: bool,
}

/// `reachable` are the rules that the decision rules of `package` need.
pub fn find_unread_rules(
    policy: &LoweredPolicy,
    package: &[String],
    reachable: &Set<RuleId>,
) -> Vec<UnreadRule> {
    let referenced: Set<RuleId> =
        policy.program.rules.values().flat_map(list_dependencies).collect();
    let mut unread = Vec::new();
    for (id, rule) in policy.program.rules.iter().filter(|(id, _)| !reachable.contains(id)) {
        let Some((name, parent)) = rule.path.split_last().filter(|_| rule.parameters.is_empty())
        else {
            continue;
        };
        let hint = suggestion(name, RESTRICTING_RULES);
        let message = if RESTRICTING_RULES.contains(&name.as_str()) {
            let (path, package) = (rule.path.join("."), package.join("."));
            format!(
                "nothing reads `data.{path}`, since toolgate evaluates only `data.{package}`; refer to it from there, or move it there"
            )
        } else if !hint.is_empty() && !referenced.contains(id) {
            format!("toolgate does not read `{name}`, so this rule could never fire{hint}")
        } else {
            continue;
        };
        let has_allow = policy
            .namespace
            .find(parent)
            .is_some_and(|node: &Namespace| node.children.contains_key("allow"));
        let is_separate_policy = has_allow && !parent.starts_with(package);
        unread.push(UnreadRule { error: rule.location.error(message), is_separate_policy });
    }
    unread
}

/// Returns an error for each comparison of a field with a value that the field never has.
pub fn find_impossible_values<'r>(
    rules: impl Iterator<Item = &'r Rule>,
    aliases: &InputAliases,
    tool_names: &BTreeSet<String>,
) -> Vec<CompileError> {
    let (mut errors, mut checked) = (Vec::new(), Set::default());
    for rule in rules {
        rule.visit_exprs(&mut |expr, location| {
            let Some(comparison) = aliases.find_comparison(expr) else { return };
            let field = comparison.path.join(".");
            let address = get_address(comparison.constant);
            if address.is_some_and(|address| !checked.insert((address, field.clone()))) {
                return;
            }
            let message = match field.as_str() {
                "tool.name" => check_tool_names(&comparison, tool_names),
                _ => check_enumeration(&comparison, &field),
            };
            errors.extend(message.map(|message| location.error(message)));
        });
    }
    errors
}

fn check_tool_names(
    comparison: &InputComparison<'_>,
    tool_names: &BTreeSet<String>,
) -> Option<String> {
    let values = comparison.to_value_set();
    // A table may have other keys, such as `default`, and a list may also be used as globs.
    let is_tool_name = |name: &&str| match comparison.kind {
        ComparisonKind::Equal | ComparisonKind::NotEqual => true,
        ComparisonKind::Item => !name.contains('*'),
        ComparisonKind::Key => name.contains(':') && !name.contains('*'),
    };
    let unknown = iterate_items(&values)
        .filter_map(as_str)
        .filter(is_tool_name)
        .find(|name| !tool_names.contains(*name))?;
    let hint = suggestion(unknown, tool_names.iter().take(MAX_SUGGESTED).map(String::as_str));
    Some(format!("the catalog has no tool `{unknown}`, so this comparison never matches{hint}"))
}

fn check_enumeration(comparison: &InputComparison<'_>, field: &str) -> Option<String> {
    let (_, possible) = ENUMERATIONS.iter().find(|(name, _)| *name == field)?;
    let values = comparison.to_value_set();
    let is_possible = |value: &Value| {
        *value == Value::Null || as_str(value).is_some_and(|text| possible.contains(&text))
    };
    let first = iterate_items(&values).next().filter(|_| comparison.kind != ComparisonKind::Key)?;
    (!iterate_items(&values).any(is_possible))
        .then(|| format!("`input.{field}` is never {first}; it is one of: {}", possible.join(", ")))
}

/// Returns a message if the policy or its data has a URI with an escape, which `tool.uri` lacks.
pub fn find_escaped_uri(policy: &LoweredPolicy) -> Option<String> {
    let mut constants = Vec::new();
    for rule in policy.program.rules.values() {
        rule.visit_exprs(&mut |expr, _| constants.extend(expr.as_constant()));
    }
    let in_data =
        collect_strings(vec![&policy.data]).into_iter().filter(|text| text.contains("://"));
    collect_strings(constants).into_iter().chain(in_data).find_map(|uri| {
        let plain = plain_uri((&*uri).into());
        // A format such as `%02d` is not an escape.
        (*plain != *uri && !plain.contains(char::is_control)).then(|| {
            format!("`input.tool.uri` is decoded, so it never holds `{uri}`; write `{plain}`")
        })
    })
}

const MAX_SUGGESTED: usize = 10_000;
const ENUMERATIONS: [(&str, &[&str]); 6] = [
    ("tool.kind", &["tool", "resource", "prompt"]),
    ("tool.effect", &["read", "write", "destructive"]),
    ("tool.environment", &["dev", "staging", "prod"]),
    ("tool.classification", &["H", "VH", "VVH"]),
    ("caller.binding", &["none", "dpop", "mtls", "dpop+mtls"]),
    (
        "time.weekday",
        &["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    ),
];
