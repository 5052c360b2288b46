//! Reads the operations of an OpenAPI 3.0 or 3.1 document.

mod objects;

use std::cell::LazyCell;
use std::path::Path;

use serde_json::{Map, Value, json};

use self::objects::{Fields, check_unique_keys, resolve_fields};

use super::api::ToolDraft;
use super::contract::name_of_route;
use super::routes::{self, METHODS};
use super::schema::{Compiler, follow};
use super::{ApiDraft, IgnoredFields, ToolConfig};
use crate::base::names::check_segment;
use crate::base::problems::Problems;
use crate::base::yaml;

/// One operation, with its schemas still as the document has them.
pub struct Operation<'d> {
    pub name: String,
    pub method: String,
    pub path: &'d str,
    pub summary: Option<&'d str>,
    /// A JSON Schema of `params`, `query` and `body`. Its `$ref`s point into the document.
    pub schema: Value,
}

pub(super) fn read(
    text: &str,
    file: &Path,
    ignored: IgnoredFields<'_>,
    problems: &mut Problems,
) -> ApiDraft {
    let mut draft = ApiDraft::default();
    let Some(document) = yaml::parse_either(text, file, problems) else { return draft };
    let mut compiler = Compiler::new(&document);
    let (mut compiled, lines) = (Vec::new(), LazyCell::new(|| yaml::lines_of_keys(text, "paths")));
    for operation in operations(&document, text, file, ignored, problems) {
        match compiler.add(&operation.schema) {
            Ok(root) => compiled.push((operation, root)),
            Err(cause) => {
                problems.error_in(file, line_of(&lines, operation.path), operation.blame(&cause))
            }
        }
    }
    let shapes = compiler.finish();
    for (operation, root) in compiled {
        let schema = shapes.schema(root);
        let tool = ToolDraft {
            config: ToolConfig {
                description: operation.summary.map(str::to_owned),
                ..ToolConfig::default()
            },
            routes: vec![(operation.method, operation.path.to_owned())],
            wire_name: None,
            schema: Some(schema.flattened()),
            rest_schema: Some(schema),
        };
        draft.tools.insert(operation.name, tool);
    }
    draft
}

/// The document's operations, each under a name of its own.
pub fn operations<'d>(
    document: &'d Value,
    text: &str,
    file: &Path,
    ignored: IgnoredFields<'_>,
    problems: &mut Problems,
) -> Vec<Operation<'d>> {
    // YAML reads `openapi: 3.0` as a number.
    let version = document.get("openapi").map(|version| version.to_string().replace('"', ""));
    if !version.is_some_and(|version| version.starts_with("3.0") || version.starts_with("3.1")) {
        let message = match document.get("swagger") {
            Some(_) => "this is Swagger 2.0; convert it to OpenAPI 3",
            None => "this is not OpenAPI 3.0 or 3.1; it needs a line such as `openapi: 3.1.0`",
        };
        problems.error_in(file, 1, message);
        return Vec::new();
    }
    // The YAML parser rejects a repeated key itself.
    if yaml::is_json(file)
        && let Err(cause) = check_unique_keys(text)
    {
        problems.error_in(file, 0, cause);
    }
    let extensions = document
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| (key.as_str(), value))
        .filter(|(key, _)| key.starts_with("x-"));
    if let Err(error) = ignored.check_fields(extensions, &[EXTRA_PATHS], ADVICE) {
        problems.error_in(file, 0, error.to_string());
    }
    let (mut found, mut names) = (Vec::new(), crate::base::Set::default());
    let lines = LazyCell::new(|| yaml::lines_of_keys(text, "paths"));
    let mut room = Room(Some(weight(document) + MAX_REPEATED_BYTES));
    let paths = ["paths", EXTRA_PATHS]
        .into_iter()
        .filter_map(|key| document.get(key)?.as_object())
        .flatten();
    for (path, item) in paths.filter(|(path, _)| !path.starts_with("x-")) {
        let mut report = |cause: String| problems.error_in(file, line_of(&lines, path), cause);
        let Ok(item) = read_path_item(document, item, ignored)
            .map_err(|cause| report(format!("`{path}`: {cause}")))
        else {
            continue;
        };
        for (method, operation) in METHODS
            .iter()
            .filter_map(|method| Some((method, *item.get(method.to_lowercase().as_str())?)))
        {
            let operation =
                read_operation_fields(document, operation, ignored).and_then(|fields| {
                    Operation::read((document, &mut room), &item, &fields, method, path)
                });
            match operation {
                Ok(operation) if names.insert(operation.name.clone()) => found.push(operation),
                Ok(operation) => report(
                    operation.blame(&format!("another operation is named `{}`", operation.name)),
                ),
                Err(cause) => report(format!("{method} {path}: {cause}")),
            }
            if room.0.is_none() {
                return Vec::new();
            }
        }
    }
    if found.is_empty() && !problems.has_errors() {
        problems.error_in(file, 0, "the document has no operation under `paths`");
    }
    found
}

/// An operation that is skipped could be called under another route's name, so nothing is skipped.
fn read_path_item<'d>(
    document: &'d Value,
    item: &'d Value,
    ignored: IgnoredFields<'_>,
) -> Result<Fields<'d>, String> {
    let fields = resolve_fields(document, item)?;
    let is_method = |key: &str| METHODS.iter().any(|method| method.to_lowercase() == key);
    let others =
        || fields.iter().map(|(&key, &value)| (key, value)).filter(|(key, _)| !is_method(key));
    ignored.check_fields(others(), &PATH_ITEM_FIELDS, ADVICE).map_err(|error| error.to_string())?;
    let is_known = |key: &str| {
        PATH_ITEM_FIELDS.contains(&key)
            || ignored.contains(key)
            || (key.starts_with("x-") && key != ANY_METHOD)
    };
    if let Some((key, _)) = others().find(|(key, _)| !is_known(key)) {
        return Err(format!(
            "`{key}` is not an HTTP method in lower case; correct it, or list it in `catalog.ignore_fields`"
        ));
    }
    Ok(fields)
}

fn read_operation_fields<'d>(
    document: &'d Value,
    operation: &'d Value,
    ignored: IgnoredFields<'_>,
) -> Result<Fields<'d>, String> {
    let fields = resolve_fields(document, operation)?;
    let all = fields.iter().map(|(&key, &value)| (key, value));
    ignored.check_fields(all, &OPERATION_FIELDS, ADVICE).map_err(|error| error.to_string())?;
    if fields.get("operationId").is_some_and(|id| !id.is_string()) {
        return Err("`operationId` must be a string".into());
    }
    Ok(fields)
}

impl<'d> Operation<'d> {
    fn read(
        (document, room): (&'d Value, &mut Room),
        item: &Fields<'d>,
        operation: &Fields<'d>,
        method: &str,
        path: &'d str,
    ) -> Result<Self, String> {
        routes::check(method, path)?;
        let (mut params, mut query) = (Map::new(), Map::new());
        let mut parameters = Vec::new();
        for list in [item, operation].into_iter().filter_map(|owner| owner.get("parameters")) {
            let list = follow(document, list)?;
            if !list.is_null() {
                parameters.extend(list.as_array().ok_or("`parameters` must be a list")?);
            }
        }
        for parameter in parameters {
            let parameter = follow(document, parameter)?;
            room.take(parameter.get("schema").unwrap_or(&Value::Null))?;
            let field = |key| parameter.get(key).and_then(Value::as_str);
            let place = match field("in") {
                Some("query") => &mut query,
                Some("path") => &mut params,
                _ => continue,
            };
            let schema = parameter.get("schema").cloned().unwrap_or(json!({}));
            let explode = parameter.get("explode").and_then(Value::as_bool);
            let delimiter = match (field("style"), explode) {
                (_, Some(true)) => None,
                (Some("spaceDelimited"), _) => Some(" "),
                (Some("pipeDelimited"), _) => Some("|"),
                (_, explode) => explode.map(|_| ","),
            };
            let schema = match delimiter {
                Some(delimiter) => json!({"allOf": [schema], "x-delimiter": delimiter}),
                None => schema,
            };
            place.insert(field("name").ok_or("a parameter has no `name`")?.to_owned(), schema);
        }

        let mut properties = Map::new();
        for (key, fields) in [("params", params), ("query", query)] {
            properties.extend(
                (!fields.is_empty()).then(|| (key.to_owned(), json!({"properties": fields}))),
            );
        }
        if let Some(body) = operation.get("requestBody") {
            let content = follow(document, body)?.get("content").unwrap_or(&Value::Null);
            let content = follow(document, content)?.as_object();
            // The caller picks the media type, so a body may have the types of any that can be JSON.
            let is_json = |kind: &str| kind.to_lowercase().contains("json") || kind.ends_with("/*");
            let media = content.into_iter().flatten().filter(|(kind, _)| is_json(kind));
            let mut schemas = Vec::new();
            for (_, media) in media {
                schemas.extend(follow(document, media)?.get("schema"));
            }
            schemas.iter().try_for_each(|schema| room.take(schema))?;
            schemas.dedup();
            properties.extend(match schemas[..] {
                [] => None,
                [only] => Some(("body".to_owned(), only.clone())),
                _ => Some(("body".to_owned(), json!({"anyOf": schemas}))),
            });
        }

        // A character that a tool name cannot hold, such as a space or a colon, becomes `_`.
        let unusable = |c: char| check_segment(c.encode_utf8(&mut [0; 4])).is_err();
        // An id in another script would leave only those, so the route names the tool instead.
        let id = operation.get("operationId").and_then(|id| id.as_str());
        let id = id.filter(|id| id.contains(|c: char| c.is_ascii_alphanumeric()));
        Ok(Self {
            name: id.map_or_else(|| name_of_route(method, path), |id| id.replace(unusable, "_")),
            method: method.to_owned(),
            path,
            summary: operation.get("summary").and_then(|summary| summary.as_str()),
            schema: json!({"type": "object", "properties": properties}),
        })
    }

    fn blame(&self, cause: &str) -> String {
        format!("{} {}: {cause}", self.method, self.path)
    }
}

/// How much more may be copied into operations. One `$ref` can stand for much, many times over.
struct Room(Option<usize>);

impl Room {
    fn take(&mut self, schema: &Value) -> Result<(), &'static str> {
        self.0 = self.0.and_then(|left| left.checked_sub(weight(schema)));
        self.0.map(drop).ok_or(
            "shared parameters, bodies and paths repeat too much; move their schemas to `components/schemas`",
        )
    }
}

/// About the memory that a value takes.
fn weight(value: &Value) -> usize {
    match value {
        Value::String(text) => 64 + text.len(),
        Value::Array(items) => 64 + items.iter().map(weight).sum::<usize>(),
        Value::Object(members) => {
            640 + members.iter().map(|(key, member)| key.len() + weight(member)).sum::<usize>()
        }
        _ => 64,
    }
}

fn line_of(lines: &crate::base::Map<String, u64>, path: &str) -> u64 {
    lines.get(path).copied().unwrap_or_default()
}

/// Where Azure's documents keep the operations whose path has a query.
const EXTRA_PATHS: &str = "x-ms-paths";
/// An extension that is an operation.
const ANY_METHOD: &str = "x-amazon-apigateway-any-method";
const PATH_ITEM_FIELDS: [&str; 4] = ["summary", "description", "servers", "parameters"];
const OPERATION_FIELDS: [&str; 3] = ["operationId", "parameters", "requestBody"];
const ADVICE: &str = "set `approval`, `effect`, `scope` or `safe_for_agents` on the tool in the catalog and remove it";
const MAX_REPEATED_BYTES: usize = 128 << 20;
