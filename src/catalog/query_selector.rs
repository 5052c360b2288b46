//! The query in a route's template, which tells apart operations that share a path, as in
//! `GET /{bucket}?policy` or `POST /?Action=Delete`.

use super::Schema;
use crate::base::names::fold_case;
use crate::call::uri;

#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct QuerySelector {
    conditions: Vec<Condition>,
    /// The template has a `#` suffix that names no query parameter, so no request can select it.
    pub is_opaque: bool,
}

#[derive(PartialEq, PartialOrd, Eq, Ord, Hash)]
struct Condition {
    name: String,
    /// `None` accepts any value.
    value: Option<String>,
}

impl QuerySelector {
    /// Splits `template` into its path and its selector. Some documents write a selector after
    /// `#`, since a path cannot hold `?`; that form counts only if `schema` declares its names.
    pub fn split_template<'t>(template: &'t str, schema: Option<&Schema>) -> (&'t str, Self) {
        // RFC 6570's `{?a,b}` lists optional parameters, which select nothing.
        let template = template.split("{?").next().unwrap_or_default();
        let Some((path, suffix)) = template.split_once(['?', '#']) else {
            return (template, Self::default());
        };
        let pairs = suffix.split(['&', '?', '#']).filter(|pair| !pair.is_empty());
        let mut conditions: Vec<_> = pairs.map(Condition::parse).collect();
        conditions.sort();
        let is_declared = |condition: &Condition| {
            schema.is_some_and(|schema| schema.parameter(&condition.name).is_some())
        };
        if template.contains('#') && !conditions.iter().all(is_declared) {
            return (path, Self { conditions: Vec::new(), is_opaque: true });
        }
        (path, Self { conditions, is_opaque: false })
    }

    pub fn is_empty(&self) -> bool {
        self.conditions.is_empty()
    }

    /// Whether `query` satisfies every condition, with one occurrence and in the exact spelling.
    pub fn matches_exactly(&self, query: &[(String, String)]) -> bool {
        let is_satisfied = |condition: &Condition| {
            let mut pairs = query.iter().filter(|(name, _)| condition.has_similar_name(name));
            let is_exact = pairs.next().is_some_and(|(name, value)| {
                *name == condition.name && condition.value.as_ref().is_none_or(|own| own == value)
            });
            is_exact && pairs.next().is_none()
        };
        !self.is_opaque && self.conditions.iter().all(is_satisfied)
    }

    /// Whether a lenient router could select this route for a request with the parameter `names`.
    /// Values are not compared, since `1`, `True` and `true` may be one value upstream.
    pub fn may_match<'n>(&self, names: impl Iterator<Item = &'n str> + Clone) -> bool {
        let is_named =
            |condition: &Condition| names.clone().any(|name| condition.has_similar_name(name));
        self.conditions.iter().all(is_named)
    }

    /// Whether the two require different values of one parameter.
    pub fn excludes(&self, other: &Self) -> bool {
        self.conditions.iter().any(|own| {
            other.conditions.iter().any(|theirs| {
                let values = own.value.as_deref().zip(theirs.value.as_deref());
                own.name == theirs.name && values.is_some_and(|(a, b)| fold_case(a) != fold_case(b))
            })
        })
    }

    /// Whether every request that satisfies this selector satisfies `other` too.
    pub fn implies(&self, other: &Self) -> bool {
        let is_implied = |theirs: &Condition| {
            self.conditions.iter().any(|own| {
                own.name == theirs.name && (theirs.value.is_none() || own.value == theirs.value)
            })
        };
        !other.is_opaque && other.conditions.iter().all(is_implied)
    }
}

impl Condition {
    fn parse(pair: &str) -> Self {
        let decode = |text| uri::decode(text).unwrap_or(text.into()).into_owned();
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let is_literal = !value.is_empty() && !value.contains('{');
        Self { name: decode(name), value: is_literal.then(|| decode(value)) }
    }

    fn has_similar_name(&self, name: &str) -> bool {
        // PHP reads `.` and a space in a name as `_`, and `a[]` as `a`.
        let normalize = |name: &str| {
            fold_case(name.split('[').next().unwrap_or_default()).replace(['.', ' '], "_")
        };
        name == self.name || normalize(name) == normalize(&self.name)
    }
}
