//! Comparisons, lookups, and the builtins that only lowered code calls.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use regorus::Value;

use super::{Builtin, GET, builtin};
use crate::policy::rego::context::with_context;
use crate::policy::rego::ir::{EQUAL, GET_DATA, MEMBER, NOT_EQUAL};
use crate::policy::rego::number::{as_integer, format_spelled, is_float};
use crate::policy::rego::value::{
    self, as_str, count_items, create_object, create_object_checked, create_set, get_type_name,
    iterate_fields, iterate_items,
};

pub const BUILTINS: &[Builtin] = &[
    builtin(EQUAL, 2, |arguments| Some((arguments.first() == arguments.get(1)).into())),
    builtin(NOT_EQUAL, 2, |arguments| Some((arguments.first() != arguments.get(1)).into())),
    builtin("lt", 2, |arguments| Some(compare(arguments)?.is_lt().into())),
    builtin("lte", 2, |arguments| Some(compare(arguments)?.is_le().into())),
    builtin("gt", 2, |arguments| Some(compare(arguments)?.is_gt().into())),
    builtin("gte", 2, |arguments| Some(compare(arguments)?.is_ge().into())),
    builtin(MEMBER, 2, is_member),
    builtin("internal.member_3", 3, has_entry),
    builtin(GET, 2, get_unambiguous),
    builtin(GET_DATA, 2, get_data),
    builtin("internal.to_iterable", 1, |arguments| {
        Some(
            arguments
                .first()
                .filter(|value| count_items(value) > 0)
                .cloned()
                .unwrap_or(Value::Undefined),
        )
    }),
    builtin("internal.to_ordered_items", 1, to_ordered_items),
    builtin("internal.to_ordered_entries", 1, to_ordered_entries),
    builtin("internal.require_collection", 1, |arguments| {
        arguments
            .first()
            .filter(|value| !matches!(value, Value::String(_) | Value::Number(_) | Value::Bool(_)))
            .cloned()
    }),
    // The call itself adds the size of the collection to the work toward the deadline.
    builtin("internal.count_iterations", 1, |arguments| arguments.first().cloned()),
    builtin("internal.to_set", 1, |arguments| {
        Some(create_set(iterate_items(arguments.first()?).cloned()))
    }),
    builtin("internal.to_object", 1, |arguments| {
        let (pairs, _) = arguments.first()?.as_array().ok()?.as_slice().as_chunks();
        create_object_checked(pairs.iter().map(|[key, value]| (key.clone(), value.clone())))
    }),
    builtin("internal.object_from_pairs", 1, |arguments| {
        let pairs = iterate_items(arguments.first()?);
        create_object_checked(pairs.map(|pair| (pair[0].clone(), pair[1].clone())))
    }),
    builtin("internal.has_shape", 3, |arguments| {
        let [value, type_name, count] = arguments else { return None };
        let has_type = Some(get_type_name(value)) == as_str(type_name);
        Some((has_type && Value::from(count_items(value)) == *count).into())
    }),
    builtin("internal.require_defined", 1, |arguments| {
        iterate_items(arguments.first()?).next().cloned()
    }),
    builtin("internal.replace_at", 3, |arguments| {
        let [root, Value::Array(path), replacement] = arguments else { return None };
        Some(replace_at(root, path.as_slice(), replacement))
    }),
    builtin("internal.build_object", 1, build_object),
    builtin("internal.print", 1, print),
    builtin("trace", 1, |arguments| as_str(arguments.first()?).map(|_| true.into())),
];

/// OPA also orders values of different types, which would let `"5" > 100` and `null < 100` hold.
fn compare(arguments: &[Value]) -> Option<Ordering> {
    let [left, right] = arguments else { return None };
    (get_type_name(left) == get_type_name(right)).then(|| value::compare(left, right))
}

fn is_member(arguments: &[Value]) -> Option<Value> {
    Some(match arguments {
        [item, Value::Set(members)] => members.contains(item).into(),
        [item, collection] => iterate_items(collection).any(|other| other == item).into(),
        _ => return None,
    })
}

fn has_entry(arguments: &[Value]) -> Option<Value> {
    let [key, item, collection] = arguments else { return None };
    let is_found = get(collection, key) == *item;
    // For a set, the result depends on the version of OPA.
    (!is_found || !matches!(collection, Value::Set(_))).then(|| is_found.into())
}

pub fn get(collection: &Value, key: &Value) -> Value {
    match collection {
        Value::Array(_) if is_float(key) => Value::Undefined,
        _ => collection[key].clone(),
    }
}

/// OPA evaluates a lookup in a rule by passing the key into the rule's body. If that reads a data
/// file, `1` finds `"1"`. So a lookup fails if only the converted key is present.
fn get_unambiguous(arguments: &[Value]) -> Option<Value> {
    let [collection, key] = arguments else { return None };
    let item = get(collection, key);
    let converted_key = match key {
        _ if item != Value::Undefined || collection.as_array().is_ok() => None,
        Value::Number(_) => format_spelled(key).map(Value::from),
        Value::String(text) => text.parse::<i64>().ok().map(Value::from),
        _ => None,
    };
    converted_key.is_none_or(|converted| collection[&converted] == Value::Undefined).then_some(item)
}

/// OPA addresses data files by a path of strings, so `1` and `"1"` are the same key there.
fn get_data(arguments: &[Value]) -> Option<Value> {
    Some(match arguments {
        [object @ Value::Object(_), key @ Value::Number(_)] => {
            if with_context(|context| context.is_irregular(key)) {
                return None;
            }
            object[format_spelled(key)?.as_str()].clone()
        }
        [array @ Value::Array(_), Value::String(key)] => match key.parse::<i64>() {
            Ok(index) => get(array, &index.into()),
            Err(_) => Value::Undefined,
        },
        [collection, key] => get(collection, key),
        _ => return None,
    })
}

/// A scalar has no items. Fails if regorus would visit the items in another order than OPA.
fn to_ordered_entries(arguments: &[Value]) -> Option<Value> {
    fn is_sorted<'v>(keys: impl Iterator<Item = &'v Value>) -> bool {
        keys.is_sorted_by(|left, right| value::compare(left, right).is_le())
    }
    let collection = arguments.first()?;
    match collection {
        Value::Array(_) => Some(collection.clone()),
        Value::Set(members) => is_sorted(members.iter()).then(|| collection.clone()),
        Value::Object(fields) => is_sorted(fields.keys()).then(|| collection.clone()),
        _ => Some(Value::Undefined),
    }
}

/// Returns an array with the items of a collection, in the order in which OPA visits them.
fn to_ordered_items(arguments: &[Value]) -> Option<Value> {
    let items = match arguments.first()? {
        array @ Value::Array(_) => return Some(array.clone()),
        set @ Value::Set(_) => value::sort_items(set),
        other => value::sort_fields(other).into_iter().map(|(_, field)| field).collect(),
    };
    Some(items.into_iter().cloned().collect::<Vec<_>>().into())
}

fn replace_at(root: &Value, path: &[Value], replacement: &Value) -> Value {
    let Some((key, rest)) = path.split_first() else { return replacement.clone() };
    let child = if root.as_object().is_ok() { &root[key] } else { &Value::Undefined };
    let fields = iterate_fields(root).filter(|(other, _)| *other != key);
    let fields = fields.map(|(key, field)| (key.clone(), field.clone()));
    create_object(fields.chain([(key.clone(), replace_at(child, rest, replacement))]))
}

/// How `[keys, value, kind]` contributes to the object that `internal.build_object` returns.
#[derive(Clone, Copy)]
pub enum EntryKind {
    Value,
    /// A member of the set at `keys`.
    Member,
    /// A set of such members.
    Members,
    /// An object whose fields are merged at `keys`.
    Fields,
    /// The object at `keys` exists, even if it is empty.
    Branch,
    /// The part of the data files that the rules are merged into.
    BaseData,
}

impl EntryKind {
    const ALL: [Self; 6] =
        [Self::Value, Self::Member, Self::Members, Self::Fields, Self::Branch, Self::BaseData];
}

enum Node {
    Leaf(Value),
    Members(BTreeSet<Value>),
    Branch(BTreeMap<Value, Self>),
}

impl Node {
    /// Returns `None` if `new` conflicts with what is at `keys`.
    fn insert(&mut self, keys: &[Value], new: Self) -> Option<()> {
        match (self, keys, new) {
            (Self::Branch(children), [key], new) if !children.contains_key(key) => {
                children.insert(key.clone(), new);
            }
            (Self::Branch(children), [key, rest @ ..], new) => {
                let child = children.entry(key.clone()).or_insert(Self::Branch(BTreeMap::new()));
                child.insert(rest, new)?;
            }
            (Self::Leaf(old), [], Self::Leaf(new)) if *old == new => {}
            (Self::Members(old), [], Self::Members(new)) => old.extend(new),
            (Self::Branch(_), [], Self::Branch(_)) => {}
            _ => return None,
        }
        Some(())
    }

    fn into_value(self, base_data: &Value) -> Value {
        match self {
            Self::Leaf(value) => value,
            Self::Members(members) => members.into(),
            Self::Branch(_) if !matches!(base_data, Value::Object(_) | Value::Undefined) => {
                base_data.clone()
            }
            Self::Branch(children) => {
                let mut fields: BTreeMap<_, _> = iterate_fields(base_data)
                    .map(|(key, field)| (key.clone(), field.clone()))
                    .collect();
                for (key, child) in children {
                    let child = child.into_value(&base_data[&key]);
                    fields.insert(key, child);
                }
                fields.into()
            }
        }
    }
}

fn build_object(arguments: &[Value]) -> Option<Value> {
    let (mut root, mut base_data) = (Node::Branch(BTreeMap::new()), &Value::Undefined);
    for entry in iterate_items(arguments.first()?) {
        let [Value::Array(keys), value, kind] = entry.as_array().ok()?.as_slice() else {
            return None;
        };
        let keys = keys.as_slice();
        match EntryKind::ALL.get(usize::try_from(as_integer(kind)?).ok()?)? {
            EntryKind::Value => root.insert(keys, Node::Leaf(value.clone()))?,
            EntryKind::Member => root.insert(keys, Node::Members([value.clone()].into()))?,
            EntryKind::Members => iterate_items(value)
                .try_for_each(|member| root.insert(keys, Node::Members([member.clone()].into())))?,
            EntryKind::Fields => iterate_fields(value).try_for_each(|(key, field)| {
                root.insert(&[keys, std::slice::from_ref(key)].concat(), Node::Leaf(field.clone()))
            })?,
            EntryKind::Branch => root.insert(keys, Node::Branch(BTreeMap::new()))?,
            EntryKind::BaseData => base_data = value,
        }
    }
    Some(root.into_value(base_data))
}

/// The argument has a list of values for each argument of `print`.
fn print(arguments: &[Value]) -> Option<Value> {
    if tracing::enabled!(tracing::Level::DEBUG) {
        let format_argument = |values| match iterate_items(values).next() {
            Some(Value::String(text)) => text.to_string(),
            Some(other) => value::to_json(other).verbatim(),
            None => "<undefined>".to_owned(),
        };
        let words: Vec<_> = iterate_items(arguments.first()?).map(format_argument).collect();
        with_context(|context| context.printed_lines.push(words.join(" ")));
    }
    Some(true.into())
}
