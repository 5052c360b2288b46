//! Helpers for regorus values, and their conversion from and to JSON.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiter::{Jiter, Peek};
use regorus::Value;
use regorus::value::Object;

use super::number::{self, NumberSpellings};
use crate::base::json::Json;

pub fn as_str(value: &Value) -> Option<&str> {
    if let Value::String(text) = value { Some(text) } else { None }
}

pub fn create_set(members: impl IntoIterator<Item = Value>) -> Value {
    members.into_iter().collect::<BTreeSet<_>>().into()
}

pub fn create_object(fields: impl IntoIterator<Item = (Value, Value)>) -> Value {
    fields.into_iter().collect::<Object>().into()
}

/// Returns `None` if a key has two different values.
pub fn create_object_checked(fields: impl IntoIterator<Item = (Value, Value)>) -> Option<Value> {
    let mut object = BTreeMap::new();
    for (key, value) in fields {
        if *object.entry(key).or_insert_with(|| value.clone()) != value {
            return None;
        }
    }
    Some(object.into())
}

pub fn get_type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Set(_) => "set",
        Value::Object(_) => "object",
        Value::Undefined => "undefined",
    }
}

/// Returns 0 for a scalar.
pub fn count_items(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.len(),
        Value::Set(members) => members.len(),
        Value::Object(fields) => fields.len(),
        _ => 0,
    }
}

/// Iterates over the items of an array or a set, or the values of an object.
pub fn iterate_items(value: &Value) -> impl Iterator<Item = &Value> {
    let items = if let Value::Array(items) = value { Some(items.iter()) } else { None };
    let members = if let Value::Set(members) = value { Some(members.iter_sorted()) } else { None };
    let listed = items.into_iter().flatten().chain(members.into_iter().flatten());
    listed.chain(iterate_fields(value).map(|(_, field)| field))
}

pub fn iterate_fields(value: &Value) -> impl Iterator<Item = (&Value, &Value)> {
    let fields = if let Value::Object(fields) = value { Some(fields.iter_sorted()) } else { None };
    fields.into_iter().flatten()
}

/// Iterates over the keys and items of any collection. The key of a set's member is the member.
pub fn iterate_entries(value: &Value) -> impl Iterator<Item = (Value, &Value)> {
    let mut keys = iterate_fields(value).map(|(key, _)| key.clone());
    iterate_items(value).enumerate().map(move |(index, item)| match value {
        Value::Set(_) => (item.clone(), item),
        _ => (keys.next().unwrap_or_else(|| index.into()), item),
    })
}

/// Returns the items of an array or a set.
pub fn as_sequence(value: &Value) -> Option<impl Iterator<Item = &Value>> {
    matches!(value, Value::Array(_) | Value::Set(_)).then(|| iterate_items(value))
}

/// Identifies the allocation of a collection.
pub fn get_address(value: &Value) -> Option<usize> {
    match value {
        Value::Array(items) => Some(Arc::as_ptr(items).addr()),
        Value::Set(members) => Some(Arc::as_ptr(members).addr()),
        Value::Object(fields) => Some(Arc::as_ptr(fields).addr()),
        _ => None,
    }
}

/// Returns the strings in `pending` at any depth, keys included. A shared collection is read once.
pub fn collect_strings(mut pending: Vec<&Value>) -> Vec<Arc<str>> {
    let (mut strings, mut visited) = (Vec::new(), crate::base::Set::default());
    while let Some(value) = pending.pop() {
        if let Value::String(text) = value {
            strings.push(Arc::clone(text));
        } else if get_address(value).is_some_and(|address| visited.insert(address)) {
            pending.extend(iterate_items(value).chain(iterate_fields(value).map(|(key, _)| key)));
        }
    }
    strings
}

/// OPA's total order, which differs from that of regorus for objects, sets and wide numbers.
pub fn compare(left: &Value, right: &Value) -> Ordering {
    let compare_all = |left: Vec<&Value>, right: Vec<&Value>| {
        let first_difference = left.iter().zip(&right).map(|(left, right)| compare(left, right));
        first_difference
            .into_iter()
            .find(|order| order.is_ne())
            .unwrap_or(left.len().cmp(&right.len()))
    };
    match (left, right) {
        (Value::Number(_), Value::Number(_)) => number::compare(left, right),
        (Value::Array(left), Value::Array(right)) => {
            compare_all(left.iter().collect(), right.iter().collect())
        }
        (Value::Set(_), Value::Set(_)) => compare_all(sort_items(left), sort_items(right)),
        (Value::Object(_), Value::Object(_)) => {
            let flatten = |object| sort_fields(object).into_iter().flat_map(<[&Value; 2]>::from);
            compare_all(flatten(left).collect(), flatten(right).collect())
        }
        (Value::Object(_), Value::Set(_)) => Ordering::Less,
        (Value::Set(_), Value::Object(_)) => Ordering::Greater,
        _ => left.cmp(right),
    }
}

pub fn sort_items(collection: &Value) -> Vec<&Value> {
    let mut items: Vec<_> = iterate_items(collection).collect();
    items.sort_by(|left, right| compare(left, right));
    items
}

pub fn sort_fields(object: &Value) -> Vec<(&Value, &Value)> {
    let mut fields: Vec<_> = iterate_fields(object).collect();
    fields.sort_by(|(left, _), (right, _)| compare(left, right));
    fields
}

/// Returns `None` if `json` has a number that [`number::parse_input_number`] rejects.
pub fn from_json(json: &Json<'_>, spellings: &mut NumberSpellings) -> Option<Value> {
    Some(match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(text) => number::parse_input_number(text, spellings)?,
        Json::String(text) => Value::from(&**text),
        Json::Array(items) => {
            let items = items.iter().map(|item| from_json(item, spellings));
            items.collect::<Option<Vec<_>>>()?.into()
        }
        Json::Object(members) => (members.iter())
            .map(|(key, member)| Some((Value::from(&**key), from_json(member, spellings)?)))
            .collect::<Option<Object>>()?
            .into(),
    })
}

/// A set becomes an array, and a key that is not a string becomes its JSON text.
pub fn to_json(value: &Value) -> Json<'static> {
    match value {
        Value::Null | Value::Undefined => Json::Null,
        Value::Bool(flag) => Json::Bool(*flag),
        Value::Number(_) => Json::Number(number::format_spelled(value).unwrap_or_default().into()),
        Value::String(text) => Json::String(text.to_string().into()),
        Value::Array(items) => Json::Array(items.iter().map(to_json).collect()),
        Value::Set(_) => Json::Array(sort_items(value).into_iter().map(to_json).collect()),
        Value::Object(_) => Json::object(iterate_fields(value).map(|(key, field)| {
            let key = as_str(key).map_or_else(|| to_json(key).verbatim(), str::to_owned);
            (key.into(), to_json(field))
        })),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum JsonValueError {
    #[error("this is not valid JSON: {0}")]
    Syntax(jiter::JiterErrorType),
    #[error("the key `{0}` appears twice in one object")]
    RepeatedKey(String),
    #[error("the number `{0}` is out of the supported range")]
    Number(String),
    #[error("more than {MAX_JSON_DEPTH} levels of nesting")]
    TooDeep,
}

impl From<jiter::JiterError> for JsonValueError {
    fn from(error: jiter::JiterError) -> Self {
        Self::Syntax(error.error_type)
    }
}

/// Parses JSON of any size. An error comes with its byte offset.
pub fn parse_json(
    text: &[u8],
    spellings: &mut NumberSpellings,
) -> Result<Value, (JsonValueError, usize)> {
    let mut tokens = Jiter::new(text);
    let mut parse = || {
        let first = tokens.peek()?;
        let value = parse_json_value(&mut tokens, first, 0, spellings)?;
        tokens.finish()?;
        Ok(value)
    };
    parse().map_err(|error| (error, tokens.current_index()))
}

fn parse_json_value(
    tokens: &mut Jiter<'_>,
    first: Peek,
    depth: usize,
    spellings: &mut NumberSpellings,
) -> Result<Value, JsonValueError> {
    if depth > MAX_JSON_DEPTH {
        return Err(JsonValueError::TooDeep);
    }
    Ok(match first {
        Peek::Null => tokens.known_null().map(|()| Value::Null)?,
        Peek::True | Peek::False => tokens.known_bool(first)?.into(),
        Peek::String => tokens.known_str()?.into(),
        Peek::Array => {
            let (mut items, mut next) = (Vec::new(), tokens.known_array()?);
            while let Some(first) = next {
                items.push(parse_json_value(tokens, first, depth + 1, spellings)?);
                next = tokens.array_step()?;
            }
            items.into()
        }
        Peek::Object => {
            let (mut fields, mut next) = (Object::new(), tokens.known_object()?.map(Value::from));
            while let Some(key) = next {
                if fields.contains_key(&key) {
                    let key = crate::base::names::excerpt(as_str(&key).unwrap_or_default());
                    return Err(JsonValueError::RepeatedKey(key));
                }
                let first = tokens.peek()?;
                fields.insert(key, parse_json_value(tokens, first, depth + 1, spellings)?);
                next = tokens.next_key()?.map(Value::from);
            }
            fields.into()
        }
        _ => {
            let text = String::from_utf8_lossy(tokens.known_number_bytes(first)?);
            number::parse_input_number(&text, spellings)
                .ok_or_else(|| JsonValueError::Number(crate::base::names::excerpt(&text)))?
        }
    })
}

const MAX_JSON_DEPTH: usize = 128;
