//! Writes an import as a file for `catalog.include`.

use serde_json::{Value, json};

use super::comments::Comments;
use super::{Hint, Imported};
use crate::base::names::{check_segment, printable};
use crate::catalog::{ApiConfig, Effect};

/// One entry of `catalog.apis`.
pub struct ApiEntry<'a> {
    pub tenant: &'a str,
    pub name: &'a str,
    /// The entry that it replaces, whose team, environment and classification it keeps.
    pub earlier: Option<&'a ApiConfig>,
    pub contents: &'a Imported,
}

impl ApiEntry<'_> {
    pub fn render_json(&self) -> String {
        let text = format!("{:#}", json!([Value::from_iter(self.list_fields())]));
        text.lines().map(|line| printable(line) + "\n").collect()
    }

    /// Values are written as JSON, so a server's text stays text.
    pub fn render_yaml(&self, mut comments: Comments) -> String {
        let mut output = String::new();
        for (index, (key, value)) in self.list_fields().into_iter().enumerate() {
            if key == "tools" && !self.contents.tools.is_empty() {
                comments.write_line(&mut output, &[key], "  tools:");
                self.write_tools(&mut output, &mut comments);
                continue;
            }
            let prefix = if index == 0 { "- " } else { "  " };
            let line = format!("{prefix}{key}: {}", format_value(&value));
            comments.write_line(&mut output, &[key], &line);
        }
        comments.write_remaining(&mut output);
        output
    }

    fn list_fields(&self) -> Vec<(&'static str, Value)> {
        let Imported { tools, resources, prompts, .. } = self.contents;
        let tools = tools.iter().map(|(name, tool)| (name.clone(), json!(tool.config)));
        let fields = [
            ("tenant", json!(self.tenant)),
            ("name", json!(self.name)),
            ("team", json!(self.earlier.and_then(|api| api.team.as_ref()))),
            ("environment", json!(self.earlier.and_then(|api| api.environment))),
            ("classification", json!(self.earlier.and_then(|api| api.classification))),
            ("tools", Value::from_iter(tools)),
            ("resources", json!(resources)),
            ("prompts", json!(prompts)),
        ];
        fields.into_iter().filter(|(_, value)| !value.is_null() && *value != json!([])).collect()
    }

    fn write_tools(&self, output: &mut String, comments: &mut Comments) {
        for (name, tool) in &self.contents.tools {
            let line = format!("    {}:", format_value(&json!(name)));
            comments.write_line(output, &["tools", name], &line);
            if tool.hint == Hint::ReadOnly && tool.config.effect == Some(Effect::Write) {
                comments.mark_read_only(&["tools", name, "effect"]);
            }
            let config = json!(tool.config);
            let mut fields: Vec<_> = config.as_object().into_iter().flatten().collect();
            fields.sort_by_key(|(field, _)| FIELD_ORDER.iter().position(|known| known == field));
            for (field, value) in fields {
                let line = format!("      {field}: {}", format_value(value));
                comments.write_line(output, &["tools", name, field], &line);
            }
        }
    }
}

/// JSON that a YAML parser, a terminal and a reviewer all read alike. A plain word is unquoted.
fn format_value(value: &Value) -> String {
    let is_plain_word = |text: &&str| {
        text.starts_with(|c: char| c.is_ascii_alphabetic())
            && check_segment(text).is_ok()
            && !YAML_KEYWORDS.contains(&&*text.to_lowercase())
    };
    value
        .as_str()
        .filter(is_plain_word)
        .map_or_else(|| printable(&value.to_string()), str::to_owned)
}

const FIELD_ORDER: [&str; 8] = [
    "effect",
    "approval",
    "consent",
    "scope",
    "safe_for_agents",
    "description",
    "route",
    "input_schema",
];
const YAML_KEYWORDS: [&str; 12] =
    ["null", "true", "false", "yes", "no", "on", "off", "y", "n", "nan", "inf", "infinity"];
