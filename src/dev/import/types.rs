//! Reduces a JSON Schema to what the gate reads of it.

use serde_json::{Map, Value, json};

use crate::catalog::{Schema, check_references, resolve};

/// The keywords that declare types, with each `$ref` kept once under `$defs`.
pub(super) fn types_only(document: &Value, schema: &Value) -> Result<Value, String> {
    let mut references = Vec::new();
    let mut root = reduce(schema, &mut references)?;
    let mut definitions = Map::new();
    while let Some(reference) = references.get(definitions.len()).cloned() {
        let reference_count = references.len();
        let mut reduced = reduce(resolve(document, &reference)?, &mut references)?.into();
        // In some documents every schema leads to every other, so past the limit none may add more.
        if definitions.len() >= MAX_DEFINITIONS && references.len() > reference_count {
            references.truncate(reference_count);
            reduced = build_rejecting_schema();
        }
        definitions.insert(format!("d{}", definitions.len()), reduced);
    }
    root.extend((!definitions.is_empty()).then(|| ("$defs".to_owned(), definitions.into())));
    let root = root.into();
    Schema::standalone(&root).map(|_| root)
}

/// Whether [`types_only`] replaced a definition with one that admits no value.
pub(super) fn is_partial(schema: &Value) -> bool {
    let definitions = schema.get("$defs").and_then(Value::as_object);
    definitions.is_some_and(|all| all.values().any(|schema| *schema == build_rejecting_schema()))
}

fn build_rejecting_schema() -> Value {
    json!({"type": []})
}

fn reduce(schema: &Value, references: &mut Vec<String>) -> Result<Map<String, Value>, String> {
    check_references(schema)?;
    let mut reduced = Map::new();
    for (key, value) in schema.as_object().into_iter().flatten() {
        let mut part = |part| reduce(part, references).map(Value::from);
        let value = match (key.as_str(), value) {
            ("type" | "nullable" | "x-delimiter", _) => value.clone(),
            ("enum" | "const", _) if schema.get("type").is_none() => value.clone(),
            ("patternProperties" | "prefixItems", _) => json!({}),
            ("items" | "additionalProperties", Value::Object(_)) => part(value)?,
            ("allOf" | "anyOf" | "oneOf", Value::Array(parts)) => {
                parts.iter().map(part).collect::<Result<_, _>>()?
            }
            ("properties", Value::Object(members)) if !members.is_empty() => members
                .iter()
                .map(|(name, member)| Ok((name.clone(), part(member)?)))
                .collect::<Result<_, String>>()?,
            ("$ref", Value::String(reference)) => {
                let index = references
                    .iter()
                    .position(|known| known == reference)
                    .unwrap_or(references.len());
                references.extend((index == references.len()).then(|| reference.clone()));
                json!(format!("#/$defs/d{index}"))
            }
            _ => continue,
        };
        reduced.insert(key.clone(), value);
    }
    Ok(reduced)
}

const MAX_DEFINITIONS: usize = 200;
