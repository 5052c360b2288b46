//! `toolgate schema`, and the configs that must fit it.

use serde_json::{Value, json};

use crate::manual::{PAGES, blocks, page};
use crate::starter::{CONFIG, Starter};

pub fn schema() -> Value {
    Starter::new().run("schema").json()
}

/// The part of JSON Schema that gives this one its shape.
fn fits(value: &Value, schema: &Value, root: &Value) -> bool {
    let Some(keywords) = schema.as_object() else { return schema == true };
    let list = |rule: &Value| rule.as_array().cloned().unwrap_or_else(|| vec![rule.clone()]);
    let members = || value.as_object().into_iter().flatten();
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    keywords.iter().all(|(keyword, rule)| match keyword.as_str() {
        "$ref" => fits(value, root.pointer(&rule.as_str().unwrap()[1..]).unwrap(), root),
        "type" => list(rule).contains(&json!(kind)),
        "enum" | "const" => list(rule).contains(value),
        "allOf" => list(rule).iter().all(|schema| fits(value, schema, root)),
        "anyOf" | "oneOf" => list(rule).iter().any(|schema| fits(value, schema, root)),
        "items" => value.as_array().into_iter().flatten().all(|item| fits(item, rule, root)),
        "required" => list(rule).iter().all(|key| members().any(|(own, _)| key == own)),
        "additionalProperties" => members()
            .all(|(key, member)| fits(member, schema["properties"].get(key).unwrap_or(rule), root)),
        _ => true,
    })
}

fn config_fits(yaml: &str, schema: &Value) -> bool {
    fits(&serde_saphyr::from_str(yaml).unwrap(), schema, schema)
}

#[test]
fn the_starter_fits_and_a_slip_does_not() {
    let (starter, schema) = (Starter::new(), schema());
    assert_eq!(starter.read("toolgate.schema.json"), format!("{schema:#}\n"));
    let config = starter.read(CONFIG);
    assert!(config_fits(&config, &schema));
    for (old, new) in [
        ("agents:", "agnets:"),
        ("effect: write", "effect: wirte"),
        ("- client_id: support-bot", "- subject: svc"),
        ("rego: [policy]", "rego: policy"),
    ] {
        assert!(!config_fits(&config.replace(old, new), &schema), "{new}");
    }
    assert!(!config_fits("issuers: []", &schema));
}

#[test]
fn the_examples_in_the_manual_fit() {
    let mut schema = schema();
    schema["required"] = json!([]);
    let examples = PAGES.iter().flat_map(|name| blocks(&page(name), "yaml"));
    let examples: Vec<_> = examples.filter(|example| !example.contains("\ntests:")).collect();
    assert!(examples.len() >= 10);
    examples.iter().for_each(|example| assert!(config_fits(example, &schema), "{example}"));
}
