//! Reads UAC contracts. Other fields are ignored, unless they look like a restriction.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::api::ToolDraft;
use super::restriction_fields::{UnreadField, is_restriction_name};
use super::{
    ApiDraft, ApprovalKind, Classification, Effect, IgnoredFields, Schema, ToolConfig, routes,
};
use crate::base::files::Files;
use crate::base::names::check_segment;
use crate::base::problems::{Located, Problems};
use crate::base::{Map, yaml};

/// Drafts by tenant and name.
pub(super) fn read_all(
    paths: &[Located<PathBuf>],
    ignored: IgnoredFields<'_>,
    files: &mut Files,
    problems: &mut Problems,
) -> BTreeMap<(String, String), ApiDraft> {
    let mut drafts = BTreeMap::<_, ApiDraft>::new();
    let mut sources = Map::default();
    for path in paths {
        let found = problems.check(path, files.expand(path, yaml::is_data_file));
        if found.as_ref().is_some_and(Vec::is_empty) {
            problems.error(
                path,
                "this directory has no contract; add one, or remove it from `contracts`",
            );
        }
        for file in found.unwrap_or_default() {
            let Some(text) = problems.check(path, files.text(&file)) else { continue };
            let Some((key, draft)) =
                problems.within(&file, |problems| read(&text, &file, ignored, problems))
            else {
                continue;
            };
            // The draft of a next version may lie beside the published one.
            if !draft.withheld
                && let Some(other) = sources.insert(key.clone(), file.clone())
            {
                problems.error_in(
                    &file,
                    0,
                    format!("`{}` also publishes `{}:{}`; keep one", other.display(), key.0, key.1),
                );
            }
            if !draft.withheld || !drafts.contains_key(&key) {
                drafts.insert(key, draft);
            }
        }
    }
    drafts
}

fn read(
    text: &str,
    file: &Path,
    ignored: IgnoredFields<'_>,
    problems: &mut Problems,
) -> Option<((String, String), ApiDraft)> {
    let contract: Contract = yaml::parse_either(text, file, problems)?;
    // Read again untyped, for the fields that `Contract` does not have.
    let document: Value = yaml::parse_either(text, file, problems)?;
    let build = |contract: &Contract, problems: &mut Problems| {
        check_unread_fields(contract, &document, ignored, yaml::is_json(file), problems);
        build(contract, problems)
    };
    // The fast JSON reader keeps no lines, so a faulty file is read again by the one that does.
    let mut unplaced = Problems::default();
    let draft = build(&contract, &mut unplaced);
    if unplaced.has_errors() {
        let placed = yaml::parse(text, file, &mut unplaced);
        build(placed.as_ref().unwrap_or(&contract), problems);
    }
    Some(((contract.tenant_id.value, contract.name.value), draft))
}

fn build(contract: &Contract, problems: &mut Problems) -> ApiDraft {
    problems.check(&contract.tenant_id, check_segment(&contract.tenant_id));
    problems.check(&contract.name, check_segment(&contract.name));
    let mut draft = ApiDraft {
        classification: Some(contract.classification),
        deprecated: contract.status == Status::Deprecated,
        withheld: contract.status == Status::Draft,
        tools: BTreeMap::new(),
    };
    if contract.endpoints.is_empty() && !draft.withheld {
        problems.error(&contract.name, "`endpoints` is empty; list one, or set `status: draft`");
    }
    for endpoint in &contract.endpoints {
        let Some((name, tool)) = problems.check(&endpoint.path, endpoint.tool()) else { continue };
        if draft.tools.insert(name.clone(), tool).is_some() {
            problems.error(
                &endpoint.path,
                format!("two endpoints are named `{name}`; give each its own `operation_id`"),
            );
        }
    }
    draft
}

fn check_unread_fields(
    contract: &Contract,
    document: &Value,
    ignored: IgnoredFields<'_>,
    is_json: bool,
    problems: &mut Problems,
) {
    let checked = ignored.check_fields(list_fields(document), &CONTRACT_FIELDS, ADVICE);
    problems.check(&contract.name, checked.map_err(|error| error.to_string()));
    if !ignored.contains("required_policies") {
        problems.check(&contract.name, check_required_policies(contract, document));
    }
    let endpoints = document.get("endpoints").and_then(Value::as_array).into_iter().flatten();
    for (endpoint, fields) in contract.endpoints.iter().zip(endpoints) {
        problems.check(&endpoint.path, check_endpoint_fields(fields, ignored, is_json));
    }
}

/// `required_policies` is derived from `classification`, and must demand no more than that does.
fn check_required_policies(contract: &Contract, document: &Value) -> Result<(), String> {
    let policies = document.get("required_policies").and_then(Value::as_array);
    for policy in policies.into_iter().flatten().filter_map(Value::as_str) {
        let advice = match policy {
            "mtls" if contract.classification == Classification::High => "set `classification: VH`",
            _ if is_restriction_name(policy) => ADVICE,
            _ => continue,
        };
        return Err(format!(
            "`{policy}` in `required_policies` would not be enforced; {advice}, or list `required_policies` in `catalog.ignore_fields`"
        ));
    }
    Ok(())
}

fn check_endpoint_fields(
    endpoint: &Value,
    ignored: IgnoredFields<'_>,
    is_json: bool,
) -> Result<(), String> {
    let checked = ignored.check_fields(list_fields(endpoint), &ENDPOINT_FIELDS, ADVICE);
    checked.map_err(|error| error.to_string())?;
    let Some(llm) = endpoint.get("llm") else { return Ok(()) };
    // JSON exporters write `null` for an absent value. In YAML it is what a truncated file leaves.
    if llm.is_null() && !is_json {
        return Err("`llm` has no value; give it one, or remove it".into());
    }
    for (field, value) in list_fields(llm) {
        // The contract's schema admits no other field here.
        if !LLM_FIELDS.contains(&field) && !ignored.contains(field) {
            return Err(UnreadField::new(field, &LLM_FIELDS, ADVICE).to_string());
        }
        if value.is_null() && is_restriction_name(field) {
            return Err(format!("`llm.{field}` has no value; give it one, or remove it"));
        }
    }
    Ok(())
}

fn list_fields(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    object.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

#[derive(Deserialize)]
struct Contract {
    name: Located<String>,
    tenant_id: Located<String>,
    classification: Classification,
    status: Status,
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Status {
    Draft,
    Published,
    Deprecated,
}

#[derive(Deserialize)]
struct Endpoint {
    path: Located<String>,
    methods: Vec<String>,
    operation_id: Option<String>,
    input_schema: Option<Value>,
    llm: Option<Llm>,
}

#[derive(Default, Deserialize)]
struct Llm {
    summary: Option<String>,
    tool_name: Option<String>,
    side_effects: Option<SideEffects>,
    safe_for_agents: Option<bool>,
    requires_human_approval: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SideEffects {
    None,
    Read,
    Write,
    Destructive,
}

impl Endpoint {
    fn tool(&self) -> Result<(String, ToolDraft), String> {
        let first_method = self.methods.first().ok_or("the endpoint has no method")?;
        let name = match self.operation_id.as_deref().filter(|id| !id.is_empty()) {
            Some(id) => id.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_"),
            None => name_of_route(first_method, &self.path),
        };
        let none = Llm::default();
        let llm = self.llm.as_ref().unwrap_or(&none);
        llm.tool_name.as_deref().map_or(Ok(()), check_segment)?;
        let schema = self.input_schema.as_ref().map(Schema::standalone).transpose();
        let schema = schema.map_err(|cause| format!("`input_schema`: {cause}"))?;
        let config = ToolConfig {
            effect: llm.side_effects.map(|effects| match effects {
                SideEffects::None | SideEffects::Read => Effect::Read,
                SideEffects::Write => Effect::Write,
                SideEffects::Destructive => Effect::Destructive,
            }),
            approval: (llm.requires_human_approval == Some(true)).then_some(ApprovalKind::Human),
            safe_for_agents: llm.safe_for_agents,
            description: llm.summary.clone(),
            ..ToolConfig::default()
        };
        let routes = self.methods.iter().map(|method| {
            let method = method.to_ascii_uppercase();
            routes::check(&method, &self.path).map(|()| (method, self.path.value.clone()))
        });
        let rest_schema = schema.as_ref().map(Schema::as_query_and_body);
        Ok((
            name,
            ToolDraft {
                config,
                routes: routes.collect::<Result<_, _>>()?,
                wire_name: llm.tool_name.clone(),
                schema,
                rest_schema,
            },
        ))
    }
}

/// GET `/a/{id}` gives `get_a_id`.
pub(super) fn name_of_route(method: &str, path: &str) -> String {
    let route = format!("{method}/{path}").to_lowercase().replace(['{', '}'], "");
    let segments: Vec<_> = route.split('/').filter(|segment| !segment.is_empty()).collect();
    segments.join("_").replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

const CONTRACT_FIELDS: [&str; 3] = ["classification", "endpoints", "required_policies"];
const ENDPOINT_FIELDS: [&str; 4] = ["operation_id", "input_schema", "output_schema", "llm"];
const LLM_FIELDS: [&str; 7] = [
    "summary",
    "intent",
    "tool_name",
    "side_effects",
    "safe_for_agents",
    "requires_human_approval",
    "examples",
];
const ADVICE: &str =
    "use an endpoint's `llm.requires_human_approval`, `llm.side_effects` or `llm.safe_for_agents`";
