//! Selects the definitions of a rule that can apply to an input.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use regorus::Value;

use super::ir::{Definition, Guard};
use super::value::{count_items, iterate_items};

/// A rule with fewer guarded definitions is faster without an index.
pub const MIN_INDEXED_DEFINITIONS: usize = 4;

pub struct RuleIndex {
    /// The input paths that the guards test.
    paths: Vec<PathIndex>,
    candidates: Vec<Candidate>,
    /// The candidates that are in no `PathIndex`.
    unindexed: Vec<usize>,
}

struct PathIndex {
    keys: Vec<Value>,
    /// The candidates for which this is the most selective path, by expected value.
    by_value: BTreeMap<Value, Vec<usize>>,
    /// The same candidates, with one value for each type that they expect.
    by_type: Vec<(Value, Vec<usize>)>,
}

struct Candidate {
    /// The name of the emitted rule.
    name: Value,
    /// Each is an index into `paths`, with the set of expected values.
    guards: Vec<(usize, Value)>,
}

impl RuleIndex {
    pub fn new(definitions: &[(String, &Definition)]) -> Self {
        let mut distinct_values = BTreeMap::<&[String], BTreeSet<&Value>>::new();
        for guard in definitions.iter().flat_map(|(_, definition)| &definition.guards) {
            let values = iterate_items(&guard.values).take(MAX_INDEXED_VALUES);
            distinct_values.entry(&guard.path).or_default().extend(values);
        }
        let path_indexes: BTreeMap<&[String], usize> =
            distinct_values.keys().copied().zip(0..).collect();
        let get_path_index =
            |guard: &Guard| path_indexes.get(&guard.path[..]).copied().unwrap_or_default();
        let mut index = Self {
            paths: distinct_values.keys().map(|path| PathIndex::new(path)).collect(),
            candidates: Vec::new(),
            unindexed: Vec::new(),
        };
        for (candidate_index, (name, definition)) in definitions.iter().enumerate() {
            let most_selective = (definition.guards.iter())
                .filter(|guard| count_items(&guard.values) <= MAX_INDEXED_VALUES)
                .max_by_key(|guard| {
                    let total = distinct_values.get(&guard.path[..]).map_or(0, BTreeSet::len);
                    total / count_items(&guard.values).max(1)
                });
            match most_selective.map(|guard| (guard, index.paths.get_mut(get_path_index(guard)))) {
                Some((guard, Some(path))) => path.insert(&guard.values, candidate_index),
                _ => index.unindexed.push(candidate_index),
            }
            let guards = definition.guards.iter();
            let guards =
                guards.map(|guard| (get_path_index(guard), guard.values.clone())).collect();
            index.candidates.push(Candidate { name: name.as_str().into(), guards });
        }
        index
    }

    /// Returns the names of the definitions whose guards `input` satisfies, in source order.
    pub fn select(&self, input: &Value) -> Vec<Value> {
        let values: Vec<&Value> = (self.paths.iter())
            .map(|path| path.keys.iter().fold(input, |parent, key| &parent[key]))
            .collect();
        let mut selected = self.unindexed.clone();
        for (path, value) in self.paths.iter().zip(&values) {
            selected.extend(path.by_value.get(value).into_iter().flatten());
            let mistyped = path.by_type.iter().filter(|(expected, _)| is_mistyped(value, expected));
            selected.extend(mistyped.flat_map(|(_, candidates)| candidates));
        }
        selected.sort_unstable();
        let is_satisfied = |(path_index, expected): &(usize, Value)| {
            values.get(*path_index).zip(expected.as_set().ok()).is_none_or(|(value, expected)| {
                expected.contains(value)
                    || expected.first().is_some_and(|first| is_mistyped(value, first))
            })
        };
        (selected.into_iter().filter_map(|index| self.candidates.get(index)))
            .filter(|candidate| candidate.guards.iter().all(is_satisfied))
            .map(|candidate| candidate.name.clone())
            .collect()
    }
}

impl PathIndex {
    fn new(path: &[String]) -> Self {
        let keys = path.iter().map(|key| key.as_str().into()).collect();
        Self { keys, by_value: BTreeMap::new(), by_type: Vec::new() }
    }

    fn insert(&mut self, values: &Value, candidate_index: usize) {
        for value in iterate_items(values) {
            self.by_value.entry(value.clone()).or_default().push(candidate_index);
        }
        let Some(first) = iterate_items(values).next() else { return };
        match self.by_type.iter_mut().find(|(sample, _)| !is_mistyped(first, sample)) {
            Some((_, candidates)) => candidates.push(candidate_index),
            None => self.by_type.push((first.clone(), vec![candidate_index])),
        }
    }
}

/// A value of another type selects the definition, so that its argument type check runs.
fn is_mistyped(value: &Value, expected: &Value) -> bool {
    !matches!(value, Value::Null | Value::Undefined)
        && discriminant(value) != discriminant(expected)
}

/// A guard with more values is tested for each input, and not copied into the index.
const MAX_INDEXED_VALUES: usize = 1000;
