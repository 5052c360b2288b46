//! A tree of the paths that a policy can read.

use std::collections::BTreeMap;

use crate::base::json::Json;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reads {
    /// Anything below here may be read.
    pub whole: bool,
    pub keys: BTreeMap<String, Self>,
}

impl Reads {
    pub fn everything() -> Self {
        Self { whole: true, keys: BTreeMap::new() }
    }

    /// The node at `path`, made if need be.
    pub fn at(&mut self, path: &[String]) -> &mut Self {
        path.iter().fold(self, |node, key| node.keys.entry(key.clone()).or_default())
    }

    pub fn includes(&self, key: &str) -> bool {
        self.whole || self.keys.contains_key(key)
    }

    /// Returns what is read at and below `path`, or `None` if nothing is.
    pub fn find(&self, path: &[&str]) -> Option<Self> {
        let (mut node, mut whole) = (self, self.whole);
        for key in path {
            let Some(child) = node.keys.get(*key) else { return whole.then(Self::everything) };
            (node, whole) = (child, whole || child.whole);
        }
        Some(Self { whole, keys: node.keys.clone() })
    }

    /// Returns what any of `parts` reads, or `None` if all are `None`.
    pub fn union(parts: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        parts.into_iter().flatten().reduce(|mut merged, part| {
            merged.merge(part);
            merged
        })
    }

    fn merge(&mut self, other: Self) {
        self.whole |= other.whole;
        for (key, child) in other.keys {
            self.keys.entry(key).or_default().merge(child);
        }
    }

    /// Builds an object of the `keys` that can be read. `build_value` is called for those alone.
    pub fn select_keys<'v>(
        &self,
        keys: &[&'static str],
        build_value: impl Fn(&str, &Self) -> Option<Json<'v>>,
    ) -> Json<'v> {
        let members = keys.iter().filter_map(|&key| {
            let child = if self.whole { self } else { self.keys.get(key)? };
            Some((key.into(), build_value(key, child)?))
        });
        Json::Object(members.collect())
    }

    /// Like [`Self::select`], for an owned value.
    pub fn retain<'v>(&self, value: Json<'v>) -> Json<'v> {
        match value {
            Json::Object(members) if !self.whole => {
                let retained = members.into_iter().filter_map(|(key, member)| {
                    let child = self.keys.get(&*key)?;
                    Some((key, child.retain(member)))
                });
                Json::Object(retained.collect())
            }
            other => other,
        }
    }

    /// The parts of `value` that can be read. Objects on the way are kept, even if left empty.
    pub fn select<'v>(&self, value: &'v Json<'_>) -> Json<'v> {
        if self.whole || !value.is_object() {
            return value.borrowed();
        }
        let members = value.members().iter();
        Json::Object(
            members
                .filter_map(|(key, member)| {
                    Some(((&**key).into(), self.keys.get(&**key)?.select(member)))
                })
                .collect(),
        )
    }
}
