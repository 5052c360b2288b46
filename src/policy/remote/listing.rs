//! Works out what a remote OPA's rules read, from the syntax trees in `GET /v1/policies`.
//!
//! OPA lists compiled modules, in which imports and rule names are resolved to full paths.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use crate::policy::envoy;
use crate::policy::input::InputFormat;
use crate::policy::program::Settings;
use crate::policy::reads::Reads;
use crate::policy::spelling::Spelling;
use crate::policy::usage::InputUsage;

pub struct Listing {
    /// An error if the policy reads a part of the input that toolgate never sets.
    pub usage: Result<InputUsage, Arc<str>>,
}

/// The config that applies to every listing.
pub struct ListingOptions {
    /// The paths below `data` of the three decision rules.
    entry_rules: [Vec<String>; 3],
    format: InputFormat,
    /// The value of `policy.opa_reads`.
    declared_keys: Option<Vec<String>>,
}

impl ListingOptions {
    pub fn new(settings: &Settings, declared_keys: Option<Vec<String>>) -> Self {
        let entry_rules = [&settings.rule, "deny", "require_approval"]
            .map(|rule| settings.package.split('.').chain([rule]).map(str::to_owned).collect());
        Self { entry_rules, format: settings.format, declared_keys }
    }

    /// Returns what is known without the syntax trees, if `policy.opa_reads` is set.
    pub fn build_declared_listing(&self) -> Option<Listing> {
        let spelling = Spelling::new(self.declared_keys.clone()?, []);
        Some(Listing {
            usage: Ok(InputUsage::for_remote(Reads::everything(), spelling, self.format)),
        })
    }

    /// `modules` is the `result` of the listing.
    pub fn analyze_modules(&self, modules: &[Value]) -> Listing {
        let rules = index_rules(modules);
        let unmocked = References::collect(&rules, &self.entry_rules, Mocks::Skip);
        if let Err(cause) = unmocked.check_input_paths(self.format) {
            return Listing { usage: Err(format!("the policy in OPA is invalid: {cause}").into()) };
        }
        let mut reads = Reads::default();
        let references = References::collect(&rules, &self.entry_rules, Mocks::Follow);
        let assumed = ASSUMED_READS.map(|path| path.split('.').map(str::to_owned).collect());
        for path in assumed.iter().chain(&references.input_paths) {
            reads.at(path).whole = true;
        }
        let (mut keys, mut texts) = (self.declared_keys.clone().unwrap_or_default(), Vec::new());
        if self.declared_keys.is_none() {
            modules.iter().for_each(|module| collect_strings(module, false, &mut keys, &mut texts));
        }
        Listing {
            usage: Ok(InputUsage::for_remote(reads, Spelling::new(keys, texts), self.format)),
        }
    }
}

struct Rule<'a> {
    /// The constant part of the rule's path below `data`.
    path: Vec<String>,
    syntax: &'a Value,
}

/// Whether to follow an expression that has `with input as`.
#[derive(Clone, Copy, PartialEq)]
enum Mocks {
    Follow,
    Skip,
}

/// What the decision rules refer to, directly or through other rules.
#[derive(Default)]
struct References<'a> {
    input_paths: BTreeSet<Vec<String>>,
    strings: BTreeSet<&'a str>,
    data_paths: BTreeSet<Vec<String>>,
    unvisited_data_paths: Vec<Vec<String>>,
}

impl<'a> References<'a> {
    /// `rules` must be sorted by path.
    fn collect(rules: &[Rule<'a>], entry_rules: &[Vec<String>], mocks: Mocks) -> Self {
        let mut references = Self { unvisited_data_paths: entry_rules.to_vec(), ..Self::default() };
        let mut visited = BTreeSet::new();
        while let Some(path) = references.unvisited_data_paths.pop() {
            // A reference reaches the rules at or below its path, and those that contain it.
            let find_from = |prefix| {
                rules.iter().enumerate().skip(rules.partition_point(|rule| &*rule.path < prefix))
            };
            let below = find_from(&path[..]).take_while(|(_, rule)| rule.path.starts_with(&path));
            let prefixes = (0..path.len()).filter_map(|length| path.get(..length));
            let above = prefixes.flat_map(|prefix| {
                find_from(prefix).take_while(move |(_, rule)| rule.path == prefix)
            });
            for (_, rule) in below.chain(above).filter(|(index, _)| visited.insert(*index)) {
                references.visit(rule.syntax, mocks);
            }
        }
        references
    }

    fn visit(&mut self, node: &'a Value, mocks: Mocks) {
        match (node["type"].as_str(), &node["value"], node) {
            (Some("string"), Value::String(text), _) => drop(self.strings.insert(text)),
            (Some("var"), ..) => self.add_reference(std::slice::from_ref(node)),
            (Some("ref"), Value::Array(terms), _) => {
                self.add_reference(terms);
                let is_key = |term: &&Value| term["type"] == "string";
                terms.iter().skip(1).skip_while(is_key).for_each(|term| self.visit(term, mocks));
                terms
                    .first()
                    .filter(|root| root["type"] != "var")
                    .inspect(|root| self.visit(root, mocks));
                // `x := input; x.attributes` has the key in a reference to a local variable.
                if terms
                    .first()
                    .is_some_and(|root| root["value"] != "input" && root["value"] != "data")
                {
                    self.strings.extend(terms.get(1).and_then(|key| key["value"].as_str()));
                }
            }
            (.., Value::Object(_)) if mocks == Mocks::Skip && mocks_input(node) => {}
            (.., Value::Object(members)) => {
                members.values().for_each(|member| self.visit(member, mocks))
            }
            (.., Value::Array(items)) => items.iter().for_each(|item| self.visit(item, mocks)),
            _ => {}
        }
    }

    fn add_reference(&mut self, terms: &[Value]) {
        let Some((root, keys)) = terms.split_first() else { return };
        let path = parse_constant_keys(keys);
        match root["value"].as_str() {
            Some("input") => drop(self.input_paths.insert(path)),
            Some("data") if self.data_paths.insert(path.clone()) => {
                self.unvisited_data_paths.push(path)
            }
            _ => {}
        }
    }

    fn check_input_paths(&self, format: InputFormat) -> Result<(), String> {
        self.input_paths.iter().try_for_each(|path| format.check_path(path))?;
        // As in `object.get(input, "attributes", {})`.
        if self.input_paths.contains(&Vec::new()) {
            let names =
                envoy::SECTIONS.iter().map(|(name, _)| *name).filter(|name| *name != "version");
            for name in names.filter(|name| self.strings.contains(name)) {
                format.check_path(&[name.to_owned()])?;
            }
        }
        Ok(())
    }
}

fn index_rules(modules: &[Value]) -> Vec<Rule<'_>> {
    let mut rules = Vec::new();
    for module in modules.iter().map(|module| &module["ast"]) {
        let package = module
            .pointer("/package/path")
            .and_then(|path| as_items(path).get(1..))
            .map(parse_constant_keys)
            .unwrap_or_default();
        for syntax in as_items(&module["rules"]) {
            let head = &syntax["head"];
            let reference = as_items(&head["ref"]);
            let name = reference.first().map_or(&head["name"], |root| &root["value"]);
            let mut path = package.clone();
            path.extend(name.as_str().map(str::to_owned));
            path.extend(parse_constant_keys(reference.get(1..).unwrap_or_default()));
            rules.push(Rule { path, syntax });
        }
    }
    rules.sort_by(|left, right| left.path.cmp(&right.path));
    rules
}

/// Returns the leading terms that are strings.
fn parse_constant_keys(terms: &[Value]) -> Vec<String> {
    let keys =
        terms.iter().map_while(|term| term["value"].as_str().filter(|_| term["type"] == "string"));
    keys.map(str::to_owned).collect()
}

fn mocks_input(expression: &Value) -> bool {
    let is_input = |with: &Value| {
        let root = with.pointer("/target/value/0/value").or(with.pointer("/target/value"));
        root.is_some_and(|root| root == "input")
    };
    as_items(&expression["with"]).iter().any(is_input)
}

fn as_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Sorts the strings of OPA's syntax tree into keys of references, and the rest.
fn collect_strings(
    node: &Value,
    in_reference: bool,
    keys: &mut Vec<String>,
    texts: &mut Vec<String>,
) {
    let text_at = |pointer| node.pointer(pointer).and_then(Value::as_str);
    match (text_at("/type"), node) {
        (Some("string"), _) => {
            if in_reference { keys } else { texts }.extend(text_at("/value").map(str::to_owned))
        }
        (kind, Value::Object(members)) => {
            // The gate's own fields are not arguments.
            let root = text_at("/value/0/value");
            let fixed = match (root, text_at("/value/1/value")) {
                (Some("input"), Some("caller" | "tool" | "time")) => usize::MAX,
                (Some("input"), _) => 2,
                _ => 0,
            };
            match (kind, members.get("value").and_then(Value::as_array)) {
                (Some("ref"), Some(terms)) => {
                    let open = terms.iter().enumerate().filter(|(index, term)| {
                        *index >= fixed || term.get("type").is_none_or(|kind| kind != "string")
                    });
                    // OPA lists `args.amount` as `data.toolgate.args.amount` when `args` is a rule.
                    open.for_each(|(_, term)| {
                        collect_strings(term, root != Some("data"), keys, texts)
                    });
                }
                _ => {
                    members.values().for_each(|member| collect_strings(member, false, keys, texts))
                }
            }
        }
        (_, Value::Array(items)) => {
            items.iter().for_each(|item| collect_strings(item, false, keys, texts))
        }
        _ => {}
    }
}

/// These are checked and are part of the cache key whatever the listing shows, since the policy
/// may change between two listings.
const ASSUMED_READS: [&str; 7] = [
    "caller",
    "tool",
    "arguments",
    "time",
    "request.server",
    "request.source_ip",
    "request.path_params",
];
