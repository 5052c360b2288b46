//! `json.filter`, `json.remove` and `json.patch`.

use std::collections::BTreeMap;

use regorus::Value;

use super::{Builtin, builtin};
use crate::policy::rego::number::as_integer;
use crate::policy::rego::value::{as_sequence, as_str, create_object, create_set, iterate_entries};

pub const BUILTINS: &[Builtin] = &[
    builtin("json.filter", 2, |arguments| select_paths(arguments, true)),
    builtin("json.remove", 2, |arguments| select_paths(arguments, false)),
    builtin("json.patch", 2, |arguments| {
        let [document, Value::Array(operations)] = arguments else { return None };
        operations.iter().try_fold(document.clone(), apply_operation)
    }),
];

/// Parses `"a/b"`, `"/a/b"` or `["a", "b"]`.
fn parse_path(path: &Value) -> Option<Vec<Value>> {
    let keys = match path {
        Value::String(text) if text.is_empty() => Vec::new(),
        Value::String(text) => (text.trim_start_matches('/').split('/'))
            .map(|key| key.replace("~1", "/").replace("~0", "~").into())
            .collect(),
        Value::Array(keys) => keys.to_vec(),
        _ => return None,
    };
    (keys.len() <= MAX_PATH_KEYS).then_some(keys)
}

#[derive(Default)]
struct PathTree {
    is_leaf: bool,
    children: BTreeMap<Value, Self>,
}

fn select_paths(arguments: &[Value], keeps_listed: bool) -> Option<Value> {
    let [object @ Value::Object(_), paths] = arguments else { return None };
    let mut tree = PathTree::default();
    for path in as_sequence(paths)? {
        let keys = parse_path(path)?.into_iter();
        keys.fold(&mut tree, |node, key| node.children.entry(key).or_default()).is_leaf = true;
    }
    Some(select(object, &tree, keeps_listed))
}

fn select(value: &Value, tree: &PathTree, keeps_listed: bool) -> Value {
    let entries = iterate_entries(value).filter_map(|(key, item)| {
        let path_key = if value.as_array().is_ok() { key.to_string().into() } else { key.clone() };
        match tree.children.get(&path_key) {
            Some(child) if !child.is_leaf => Some((key, select(item, child, keeps_listed))),
            child => (child.is_some() == keeps_listed).then(|| (key, item.clone())),
        }
    });
    match value {
        Value::Object(_) => create_object(entries),
        Value::Set(_) => create_set(entries.map(|(_, item)| item)),
        Value::Array(_) => entries.map(|(_, item)| item).collect::<Vec<_>>().into(),
        _ => value.clone(),
    }
}

fn apply_operation(mut document: Value, operation: &Value) -> Option<Value> {
    let fields = operation.as_object().ok()?;
    let get_field = |name: &str| fields.get(&name.into());
    let path = parse_path(get_field("path")?)?;
    let get_source = || parse_path(get_field("from")?);
    let inserted = match as_str(get_field("op")?)? {
        "add" => get_field("value")?.clone(),
        "remove" => return remove(&mut document, &path).map(|_| document),
        "replace" if path.is_empty() => get_field("value")?.clone(),
        "replace" => remove(&mut document, &path).and(get_field("value"))?.clone(),
        "move" => remove(&mut document, &get_source()?)?,
        "copy" => find(&mut document, &get_source()?)?.clone(),
        "test" => return (find(&mut document, &path)? == get_field("value")?).then_some(document),
        _ => return None,
    };
    let Some((key, parent_path)) = path.split_last() else { return Some(inserted) };
    let parent = find(&mut document, parent_path)?;
    match parent {
        Value::Object(_) => drop(parent.as_object_mut().ok()?.insert(key.clone(), inserted)),
        Value::Set(_) if *key == inserted => drop(parent.as_set_mut().ok()?.insert(inserted)),
        Value::Array(items) => {
            let index = if as_str(key) == Some("-") { items.len() } else { parse_index(key)? };
            let (before, after) = items.as_slice().split_at_checked(index)?;
            *parent = [before, &[inserted], after].concat().into();
        }
        _ => return None,
    }
    Some(document)
}

fn parse_index(key: &Value) -> Option<usize> {
    match key {
        Value::String(text) => {
            text.parse().ok().filter(|index: &usize| index.to_string() == **text)
        }
        _ => usize::try_from(as_integer(key)?).ok(),
    }
}

fn find<'v>(document: &'v mut Value, path: &[Value]) -> Option<&'v mut Value> {
    path.iter().try_fold(document, |parent, key| match parent {
        Value::Array(_) => parent.as_array_mut().ok()?.get_mut(parse_index(key)?),
        _ => parent.as_object_mut().ok()?.get_mut(key),
    })
}

fn remove(document: &mut Value, path: &[Value]) -> Option<Value> {
    let (key, parent_path) = path.split_last()?;
    let parent = find(document, parent_path)?;
    match parent {
        Value::Array(items) => {
            let (index, mut items) = (parse_index(key)?, items.to_vec());
            let removed = (index < items.len()).then(|| items.remove(index))?;
            *parent = items.into();
            Some(removed)
        }
        Value::Set(_) => parent.as_set_mut().ok()?.remove(key).then(|| key.clone()),
        _ => parent.as_object_mut().ok()?.remove(key),
    }
}

const MAX_PATH_KEYS: usize = 64;
