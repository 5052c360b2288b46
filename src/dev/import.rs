//! Turns an OpenAPI document or an MCP server's lists into an entry of the catalog.

mod comments;
mod merge;
mod render;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::comments::Comments;
pub use self::merge::Merge;
pub use self::render::ApiEntry;
use self::types::{is_partial, types_only};
use super::client::Client;
use crate::base::names::{check_segment, cut, printable};
use crate::base::problems::Problems;
use crate::base::yaml;
use crate::call::uri;
use crate::catalog::{Effect, IgnoredFields, ToolConfig, openapi};

#[derive(Default, Deserialize, Serialize)]
pub struct Imported {
    tools: BTreeMap<String, ImportedTool>,
    resources: BTreeSet<String>,
    prompts: BTreeSet<String>,
    /// What was left out, and why.
    #[serde(skip)]
    pub skipped: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
struct ImportedTool {
    config: ToolConfig,
    hint: Hint,
}

/// What a tool's annotations say of its effect.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Hint {
    Absent,
    ReadOnly,
    NotDestructive,
    Destructive,
}

impl Hint {
    fn from_tool(tool: &Value) -> Self {
        let get_hint = |name| tool.get("annotations")?.get(name)?.as_bool();
        match (get_hint("destructiveHint"), get_hint("readOnlyHint")) {
            (Some(true), _) => Self::Destructive,
            (_, Some(true)) => Self::ReadOnly,
            (Some(false), _) => Self::NotDestructive,
            (None, _) => Self::Absent,
        }
    }

    /// In MCP, `destructiveHint` is true by default.
    const fn to_effect(self, trust_hints: bool) -> Effect {
        match self {
            Self::ReadOnly if trust_hints => Effect::Read,
            Self::ReadOnly | Self::NotDestructive => Effect::Write,
            Self::Absent | Self::Destructive => Effect::Destructive,
        }
    }
}

impl Imported {
    pub fn from_openapi(
        text: &str,
        file: &Path,
        ignored: IgnoredFields<'_>,
        problems: &mut Problems,
    ) -> Self {
        let mut imported = Self::default();
        let Some(document) = yaml::parse_either(text, file, problems) else { return imported };
        for operation in openapi::operations(&document, text, file, ignored, problems) {
            let route = format!("{} {}", operation.method, operation.path);
            let schema = types_only(&document, &operation.schema);
            // An operation that is left out could be called under another route's name.
            let Ok(schema) =
                schema.map_err(|cause| problems.error_in(file, 0, format!("{route}: {cause}")))
            else {
                continue;
            };
            let config = ToolConfig {
                effect: Some(Effect::of_method(&operation.method)),
                description: operation.summary.map(one_line),
                route: Some(route),
                input_schema: schema.get("properties").is_some().then_some(schema),
                ..ToolConfig::default()
            };
            imported.add_tool(operation.name, ImportedTool { config, hint: Hint::Absent });
        }
        imported
    }

    /// A tool is a `read` only if the server says so and `trust_hints` is set.
    pub async fn from_server(
        client: &mut Client,
        api: &str,
        trust_hints: bool,
    ) -> Result<Self, String> {
        let mut imported = Self::default();
        for tool in
            list(client, "tools/list", "tools").await?.ok_or("the server does not list tools")?
        {
            let Some(name) = imported.name(&tool, api) else { continue };
            let hint = Hint::from_tool(&tool);
            let schema =
                tool.get("inputSchema").map(|schema| types_only(schema, schema)).transpose();
            let Ok(input_schema) =
                schema.map_err(|cause| imported.skip(&format!("the tool `{name}`: {cause}")))
            else {
                continue;
            };
            let description = tool.get("description").and_then(Value::as_str).map(one_line);
            let config = ToolConfig {
                effect: Some(hint.to_effect(trust_hints)),
                description,
                input_schema,
                ..ToolConfig::default()
            };
            imported.add_tool(name, ImportedTool { config, hint });
        }
        for (method, key, member) in [
            ("resources/list", "resources", "uri"),
            ("resources/templates/list", "resourceTemplates", "uriTemplate"),
        ] {
            for resource in list(client, method, key).await?.unwrap_or_default() {
                let text = resource.get(member).and_then(Value::as_str).unwrap_or_default();
                imported.add_resource(text, member == "uriTemplate");
            }
        }
        for prompt in list(client, "prompts/list", "prompts").await?.unwrap_or_default() {
            let name = imported.name(&prompt, api);
            imported.prompts.extend(name);
        }
        Ok(imported)
    }

    fn name(&mut self, entry: &Value, api: &str) -> Option<String> {
        let name = entry.get("name").and_then(Value::as_str).unwrap_or_default();
        let own = name.strip_prefix(api).and_then(|rest| rest.strip_prefix(':')).unwrap_or(name);
        let short = (own.len() <= MAX_NAME_BYTES).ok_or_else(|| format!("too long a name: {own}"));
        short.and(check_segment(own)).map_err(|cause| self.skip(&cause)).ok()?;
        Some(own.to_owned())
    }

    fn skip(&mut self, cause: &str) {
        self.skipped.push(printable(&break_variables(&one_line(cause))));
    }

    /// Of two tools with one name, the server could run either, so the more dangerous is kept.
    fn add_tool(&mut self, name: String, mut tool: ImportedTool) {
        let config = serde_json::from_str(&break_variables(&json!(tool.config).to_string()));
        tool.config = config.unwrap_or(tool.config);
        if tool.config.input_schema.as_ref().is_some_and(is_partial) {
            self.skip(&format!(
                "the deepest types of `{name}`; a call is refused if policy reads such a value"
            ));
        }
        if self.tools.get(&name).is_none_or(|known| known.config.effect < tool.config.effect) {
            self.tools.insert(name, tool);
        }
    }

    /// Takes only a URI or template that covers here no more than it does for the server.
    fn add_resource(&mut self, text: &str, is_template: bool) {
        let simple = |parameter: &str| {
            is_template
                && parameter.starts_with(|c: char| c.is_ascii_alphanumeric() || "_+".contains(c))
        };
        let exact = text.split_once("://").is_some_and(|(scheme, rest)| {
            !scheme.contains('{') && rest.split('{').skip(1).all(simple)
        });
        if exact && !text.contains(['*', '$']) && uri::check_resource(text).is_ok() {
            self.resources.insert(text.to_owned());
        } else {
            self.skip(&format!("a resource that is not a plain URI or template: {text}"));
        }
    }

    pub fn counts(&self) -> String {
        format!(
            "{} tools, {} resources and {} prompts",
            self.tools.len(),
            self.resources.len(),
            self.prompts.len()
        )
    }
}

/// Every page of one list, or None if the server does not have the method.
async fn list(client: &mut Client, method: &str, key: &str) -> Result<Option<Vec<Value>>, String> {
    let (mut entries, mut params) = (Vec::new(), json!({}));
    for _ in 0..MAX_PAGES {
        let response = client.rpc(method, params).await?;
        let message = response.json().unwrap_or_default();
        match response.error() {
            Some(_)
                if response.reason().is_none()
                    && message.pointer("/error/code") == Some(&json!(-32601)) =>
            {
                return Ok(None);
            }
            Some(error) => {
                return Err(format!(
                    "{method} failed with status {}: {}",
                    response.status,
                    one_line(&error)
                ));
            }
            None => {}
        }
        let page = message.get("result").and_then(|result| result.get(key)?.as_array());
        entries.extend_from_slice(page.ok_or_else(|| {
            format!("the answer to {method} has no `{key}`; is this an MCP server's URL?")
        })?);
        match message.pointer("/result/nextCursor").filter(|cursor| cursor.is_string()) {
            Some(cursor) => params = json!({"cursor": cursor}),
            None => return Ok(Some(entries)),
        }
    }
    Err(format!("{method} has more than {MAX_PAGES} pages"))
}

fn one_line(text: &str) -> String {
    let words: Vec<_> = text
        .split(|c: char| c.is_whitespace() || c.is_control())
        .filter(|word| !word.is_empty())
        .collect();
    cut(&words.join(" ")).to_owned()
}

/// Pasted into the config, `${NAME}` would read the operator's environment.
fn break_variables(text: &str) -> String {
    text.replace("${", "$ {")
}

const MAX_PAGES: usize = 1000;
/// YAML takes no longer key than 1024 characters.
const MAX_NAME_BYTES: usize = 512;
