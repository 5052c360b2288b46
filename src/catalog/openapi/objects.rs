//! Reads path items and operations so that none of their fields is dropped.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::values::Entries;
use crate::catalog::resolve;

pub(super) type Fields<'d> = BTreeMap<&'d str, &'d Value>;

/// Returns the fields of `object` together with those of its `$ref`'s target.
pub(super) fn resolve_fields<'d>(
    document: &'d Value,
    mut object: &'d Value,
) -> Result<Fields<'d>, String> {
    let mut fields = Fields::new();
    for _ in 0..MAX_REFERENCES {
        let entries = object.as_object().ok_or("it must hold `key: value` entries")?;
        for (key, value) in entries.iter().filter(|(key, _)| *key != "$ref") {
            let nearest = *fields.entry(key).or_insert(value);
            if !std::ptr::eq(nearest, value) && !matches!(key.as_str(), "summary" | "description") {
                return Err(format!("`{key}` is both beside a `$ref` and in its target; keep one"));
            }
        }
        let Some(reference) = entries.get("$ref") else { return Ok(fields) };
        object = resolve(document, reference.as_str().ok_or("`$ref` must be a quoted string")?)?;
    }
    Err("its `$ref`s go round in a circle".into())
}

/// Rejects a JSON document that repeats a path, or a method of one. A parser keeps only the last.
pub(super) fn check_unique_keys(json: &str) -> Result<(), String> {
    let sections = parse_unique_entries(json)?;
    for (_, paths) in sections.0.iter().filter(|(key, _)| key.value == "paths") {
        for (_, item) in parse_unique_entries(paths.get())?.0 {
            parse_unique_entries(item.get())?;
        }
    }
    Ok(())
}

/// A value that is not an object has no entries.
fn parse_unique_entries(json: &str) -> Result<Entries<&RawValue>, String> {
    let entries: Entries<&RawValue> = serde_json::from_str(json).unwrap_or_default();
    let mut keys = BTreeSet::new();
    if let Some((key, _)) = entries.0.iter().find(|(key, _)| !keys.insert(key.value.clone())) {
        return Err(format!("`{key}` is given twice; merge the two"));
    }
    Ok(entries)
}

const MAX_REFERENCES: usize = 64;
