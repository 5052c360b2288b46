//! Types, aggregates, arrays, sets, objects and graphs.

use std::collections::{BTreeMap, BTreeSet};

use regorus::Value;

use super::operators::get;
use super::{Builtin, builtin, delegated};
use crate::policy::rego::number::as_integer;
use crate::policy::rego::value::{
    as_sequence, compare, count_items, create_object, create_set, get_type_name, iterate_entries,
    iterate_fields, sort_items,
};

pub const BUILTINS: &[Builtin] = &[
    builtin("type_name", 1, |arguments| Some(get_type_name(arguments.first()?).into())),
    builtin("is_null", 1, |arguments| has_type(arguments, "null")),
    builtin("is_boolean", 1, |arguments| has_type(arguments, "boolean")),
    builtin("is_number", 1, |arguments| has_type(arguments, "number")),
    builtin("is_string", 1, |arguments| has_type(arguments, "string")),
    builtin("is_array", 1, |arguments| has_type(arguments, "array")),
    builtin("is_set", 1, |arguments| has_type(arguments, "set")),
    builtin("is_object", 1, |arguments| has_type(arguments, "object")),
    builtin("count", 1, |arguments| match arguments.first()? {
        Value::String(text) => Some(text.chars().count().into()),
        Value::Null | Value::Bool(_) | Value::Number(_) => None,
        collection => Some(count_items(collection).into()),
    }),
    builtin("max", 1, |arguments| {
        let largest = as_sequence(arguments.first()?)?.max_by(|left, right| compare(left, right));
        Some(largest.cloned().unwrap_or(Value::Undefined))
    }),
    builtin("min", 1, |arguments| {
        // The result for a set that has null depends on the version of OPA.
        if arguments.first()?.as_set().is_ok_and(|set| set.len() > 1 && set.contains(&Value::Null))
        {
            return None;
        }
        // As in OPA, the last of several equal items is returned.
        let smallest = as_sequence(arguments.first()?)?.max_by(|left, right| compare(right, left));
        Some(smallest.cloned().unwrap_or(Value::Undefined))
    }),
    builtin("sort", 1, |arguments| {
        let collection = arguments.first().filter(|value| as_sequence(value).is_some())?;
        Some(sort_items(collection).into_iter().cloned().collect::<Vec<_>>().into())
    }),
    builtin("array.concat", 2, |arguments| delegated::call("array.concat", arguments)),
    builtin("array.reverse", 1, |arguments| delegated::call("array.reverse", arguments)),
    builtin("array.slice", 3, |arguments| {
        let [Value::Array(items), start, stop] = arguments else { return None };
        let clamp = |index| Some(as_integer(index)?.clamp(0, items.len() as i64) as usize);
        Some(items.as_slice().get(clamp(start)?..clamp(stop)?).unwrap_or_default().to_vec().into())
    }),
    builtin("array.flatten", 1, |arguments| {
        let items = arguments.first()?.as_array().ok()?.iter().flat_map(|item| match item {
            Value::Array(inner) => inner.as_slice(),
            _ => std::slice::from_ref(item),
        });
        Some(items.cloned().collect::<Vec<_>>().into())
    }),
    builtin("and", 2, |arguments| {
        let [Value::Set(left), Value::Set(right)] = arguments else { return None };
        Some(left.intersection(right).into_value())
    }),
    builtin("or", 2, |arguments| {
        let [Value::Set(left), Value::Set(right)] = arguments else { return None };
        Some(left.union(right).into_value())
    }),
    builtin("intersection", 1, |arguments| delegated::call("intersection", arguments)),
    builtin("union", 1, |arguments| delegated::call("union", arguments)),
    builtin("object.get", 3, get_or_default),
    builtin("object.keys", 1, |arguments| {
        Some(create_set(arguments.first()?.as_object().ok()?.keys().cloned()))
    }),
    builtin("object.filter", 2, |arguments| select_keys(arguments, true)),
    builtin("object.remove", 2, |arguments| select_keys(arguments, false)),
    builtin("object.union", 2, merge_objects),
    builtin("object.union_n", 1, |arguments| {
        merge_objects(arguments.first()?.as_array().ok()?.as_slice())
    }),
    builtin("object.subset", 2, |arguments| match arguments {
        [Value::Array(items), Value::Set(members)] => {
            // OPA counts a repeated item each time.
            let match_count = items.iter().filter(|item| members.contains(item)).count();
            let is_subset = members.iter().all(|member| items.contains(member));
            (is_subset == (match_count >= members.len()) && !members.is_empty())
                .then(|| is_subset.into())
        }
        [whole, part] => is_subset(whole, part).map(Value::from),
        _ => None,
    }),
    builtin("walk", 1, |arguments| {
        let mut pairs = Vec::new();
        walk(arguments.first()?, &mut Vec::new(), &mut pairs);
        Some(pairs.into())
    }),
    builtin("graph.reachable", 2, find_reachable),
    builtin("graph.reachable_paths", 2, find_reachable_paths),
];

fn has_type(arguments: &[Value], type_name: &str) -> Option<Value> {
    Some((get_type_name(arguments.first()?) == type_name).into())
}

fn get_or_default(arguments: &[Value]) -> Option<Value> {
    let [object @ Value::Object(_), key, default] = arguments else { return None };
    let found = match key {
        Value::Array(path) => path.iter().fold(object.clone(), |parent, key| get(&parent, key)),
        key => get(object, key),
    };
    Some(if found == Value::Undefined { default.clone() } else { found })
}

fn select_keys(arguments: &[Value], keeps_listed: bool) -> Option<Value> {
    let [object @ Value::Object(_), keys] = arguments else { return None };
    let listed: BTreeSet<_> = match keys {
        Value::Object(fields) => fields.keys().collect(),
        _ => as_sequence(keys)?.collect(),
    };
    let fields = iterate_fields(object).filter(|(key, _)| listed.contains(key) == keeps_listed);
    Some(create_object(fields.map(|(key, field)| (key.clone(), field.clone()))))
}

/// Merges nested objects too. For any other pair of values, the later one is kept.
fn merge_objects(objects: &[Value]) -> Option<Value> {
    let mut merged = BTreeMap::<Value, Value>::new();
    for object in objects {
        for (key, field) in object.as_object().ok()?.iter() {
            let nested =
                merged.get(key).and_then(|old| merge_objects(&[old.clone(), field.clone()]));
            merged.insert(key.clone(), nested.unwrap_or_else(|| field.clone()));
        }
    }
    Some(merged.into())
}

/// Returns `None` unless both are collections of one type.
fn is_subset(whole: &Value, part: &Value) -> Option<bool> {
    Some(match (whole, part) {
        (Value::Set(whole), Value::Set(part)) => part.is_subset(whole),
        (Value::Array(whole), Value::Array(part)) => {
            part.is_empty()
                || whole.as_slice().windows(part.len()).any(|run| run == part.as_slice())
        }
        (Value::Object(_), Value::Object(part)) => part.iter().all(|(key, field)| {
            whole[key] == *field || is_subset(&whole[key], field) == Some(true)
        }),
        _ => return None,
    })
}

fn walk(value: &Value, path: &mut Vec<Value>, pairs: &mut Vec<Value>) {
    pairs.push(vec![path.clone().into(), value.clone()].into());
    let mut entries: Vec<_> = iterate_entries(value).collect();
    entries.sort_by(|(left, _), (right, _)| compare(left, right));
    for (key, item) in entries {
        path.push(key);
        walk(item, path, pairs);
        path.pop();
    }
}

fn find_reachable(arguments: &[Value]) -> Option<Value> {
    let [Value::Object(graph), initial] = arguments else { return None };
    let (mut pending, mut reached) = (as_sequence(initial)?.collect::<Vec<_>>(), BTreeSet::new());
    while let Some(node) = pending.pop() {
        if let Some(edges) = graph.get(node)
            && reached.insert(node.clone())
        {
            pending.extend(as_sequence(edges).into_iter().flatten());
        }
    }
    Some(reached.into())
}

/// OPA's result depends on its traversal order unless the paths from each root form a tree.
fn find_reachable_paths(arguments: &[Value]) -> Option<Value> {
    let [Value::Object(graph), initial] = arguments else { return None };
    let mut paths = BTreeSet::new();
    for root in as_sequence(initial)?.filter(|root| graph.contains_key(root)) {
        let (mut pending, mut visited) = (vec![vec![root.clone()]], BTreeSet::from([root]));
        while let Some(path) = pending.pop() {
            let edges: Vec<_> =
                as_sequence(graph.get(path.last()?)?).into_iter().flatten().collect();
            // A path ends at a node with no edges, and before a node that is not in the graph.
            if edges.is_empty() || edges.iter().any(|next| !graph.contains_key(next)) {
                paths.insert(Value::from(path.clone()));
            }
            for next in edges.into_iter().filter(|next| graph.contains_key(next)) {
                visited.insert(next).then_some(())?;
                pending.push([&path[..], std::slice::from_ref(next)].concat());
            }
        }
    }
    Some(paths.into())
}
