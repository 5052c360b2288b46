//! Reads data files. Each has the value that it has in OPA, or is rejected with the line.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;
use regorus::Value;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::number::NumberSpellings;
use super::value::{as_str, create_object, iterate_fields, parse_json};
use crate::base::names::excerpt;
use crate::base::problems::Problems;
use crate::base::yaml;
use crate::policy::source::DataFile;

/// Returns the merged documents.
pub fn read_data_files(
    files: &[DataFile],
    spellings: &mut NumberSpellings,
    problems: &mut Problems,
) -> Option<Value> {
    let (mut merged, mut is_complete) = (Value::new_object(), true);
    for file in files {
        let document = match yaml::is_json(&file.path) {
            true => read_json(file, &file.text, spellings, problems),
            false => read_yaml(file, spellings, problems),
        };
        let Some(document) = document else {
            is_complete = false;
            continue;
        };
        let mount = |inner, key: &String| create_object([(key.as_str().into(), inner)]);
        let document = file.mount.iter().rfold(document, mount);
        let result = match document {
            Value::Object(_) => merge(&merged, &document, "data").map_err(|path| {
                format!(
                    "`{}` cannot be merged: an earlier file gives `{path}` another value",
                    file.path.display()
                )
            }),
            _ => Err("data must be an object, since it is merged at the root of `data`".to_owned()),
        };
        match result {
            Ok(value) => merged = value,
            Err(message) => {
                problems.error_in(&file.path, 1, message);
                is_complete = false;
            }
        }
    }
    is_complete.then_some(merged)
}

/// Returns the path of a conflict as the error.
fn merge(old: &Value, new: &Value, path: &str) -> Result<Value, String> {
    if old.as_object().is_err() || new.as_object().is_err() {
        return if old == new { Ok(new.clone()) } else { Err(path.to_owned()) };
    }
    let mut fields: BTreeMap<_, _> =
        iterate_fields(old).map(|(key, field)| (key.clone(), field.clone())).collect();
    for (key, field) in iterate_fields(new) {
        let field = match fields.get(key) {
            Some(existing) => {
                merge(existing, field, &format!("{path}.{}", as_str(key).unwrap_or_default()))?
            }
            None => field.clone(),
        };
        fields.insert(key.clone(), field);
    }
    Ok(fields.into())
}

fn read_json(
    file: &DataFile,
    text: &str,
    spellings: &mut NumberSpellings,
    problems: &mut Problems,
) -> Option<Value> {
    let parsed = parse_json(text.as_bytes(), spellings).map_err(|(error, offset)| {
        let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        problems.error_in(&file.path, line as u64, error.to_string());
    });
    parsed.ok()
}

/// OPA converts YAML to JSON, and does so by the rules of YAML 1.1.
fn read_yaml(
    file: &DataFile,
    spellings: &mut NumberSpellings,
    problems: &mut Problems,
) -> Option<Value> {
    let mut is_unambiguous = true;
    // `parse_either` reports syntax errors.
    for (event, span) in Parser::new_from_str(&file.text).map_while(Result::ok) {
        let message = match event {
            Event::Scalar { tag: Some(_), .. } => {
                "YAML tags are not supported in data; to write a string, use quotes".to_owned()
            }
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. }
                if is_ambiguous(&value) =>
            {
                format!(
                    "YAML 1.1, which OPA reads, and YAML 1.2 disagree on `{0}`; write `true`, `false`, a plain decimal number, or `\"{0}\"`",
                    excerpt(&value)
                )
            }
            _ => continue,
        };
        problems.error_in(&file.path, span.start.line() as u64, message);
        is_unambiguous = false;
    }
    is_unambiguous.then_some(())?;
    let mut document: serde_json::Value = yaml::parse_either(&file.text, &file.path, problems)?;
    convert_whole_floats(&mut document);
    read_json(file, &document.to_string(), spellings, problems)
}

/// Whether a plain scalar has different values in different YAML readers.
fn is_ambiguous(text: &str) -> bool {
    static PATTERNS: LazyLock<Option<[Regex; 2]>> = LazyLock::new(|| {
        let special = r"(?i-u)^(y|n|yes|no|on|off|true|false|null|[-+]?\.(inf|nan)|[-+]?(0[xob][0-9a-f_]+|[0-9_]*\.?[0-9][0-9_]*\.?(e[-+]?[0-9]+)?))$";
        let portable = r"^(true|True|TRUE|false|False|FALSE|null|Null|NULL|0x[0-9a-fA-F]{1,15}|0o[0-7]{1,20}|[-+]?(0|[1-9](_?[0-9]){0,17}|[1-8][0-9]{18})|[-+]?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?)$";
        Some([Regex::new(special).ok()?, Regex::new(portable).ok()?])
    });
    PATTERNS
        .as_ref()
        .is_none_or(|[special, portable]| special.is_match(text) && !portable.is_match(text))
}

/// OPA reads the YAML number `1.0` as `1`.
fn convert_whole_floats(value: &mut serde_json::Value) {
    match value {
        serde_json::Value::Array(items) => items.iter_mut().for_each(convert_whole_floats),
        serde_json::Value::Object(fields) => fields.values_mut().for_each(convert_whole_floats),
        serde_json::Value::Number(number) if number.is_f64() => {
            if let Some(integer) =
                number.as_f64().and_then(|float| float.to_string().parse::<i64>().ok())
            {
                *value = integer.into();
            }
        }
        _ => {}
    }
}
