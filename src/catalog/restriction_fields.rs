//! Detects fields of a contract or an OpenAPI file that look like a restriction and are not read.

use serde_json::Value;

use crate::base::names::{closest, excerpt};

/// `catalog.ignore_fields`: the fields that the operator has accepted as having no effect.
#[derive(Clone, Copy)]
pub struct IgnoredFields<'a>(pub &'a [String]);

#[derive(Debug, thiserror::Error)]
#[error(
    "toolgate does not read `{field}`, so it would restrict nothing; {advice}, or list it in `catalog.ignore_fields` (for `import`, `--ignore-field`)"
)]
pub(super) struct UnreadField {
    field: String,
    advice: String,
}

impl IgnoredFields<'_> {
    pub(super) fn contains(self, field: &str) -> bool {
        self.0.iter().any(|ignored| ignored == field)
    }

    /// Rejects each of the unread `fields` that is a misspelling of one of `known_fields`, or is
    /// named as a restriction is. `advice` says where a restriction belongs.
    pub(super) fn check_fields<'f>(
        self,
        fields: impl IntoIterator<Item = (&'f str, &'f Value)>,
        known_fields: &[&str],
        advice: &str,
    ) -> Result<(), UnreadField> {
        for (field, value) in fields {
            if self.contains(field) || known_fields.contains(&field) {
                continue;
            }
            let is_extension = field.starts_with("x-");
            let is_restriction =
                is_restriction_name(field) || has_restriction_field(value, MAX_NESTING);
            if is_restriction
                || (!is_extension && closest(field, known_fields.iter().copied()).is_some())
            {
                return Err(UnreadField::new(field, known_fields, advice));
            }
        }
        Ok(())
    }
}

impl UnreadField {
    pub(super) fn new(field: &str, known_fields: &[&str], advice: &str) -> Self {
        let advice = match closest(field, known_fields.iter().copied()) {
            Some(known) => format!("did you mean `{known}`? Rename it"),
            None => advice.to_owned(),
        };
        Self { field: excerpt(field), advice }
    }
}

pub(super) fn is_restriction_name(field: &str) -> bool {
    let name = normalize_name(field.trim_start_matches("x-"));
    RESTRICTION_NAMES.contains(&name.as_str())
        || name.starts_with("llm")
        || RESTRICTION_STEMS.iter().any(|stem| name.contains(stem))
}

/// Whether `value` is an object with a restriction in it, as in `x-agent: {safe_for_agents: false}`.
/// Names such as `approved` are not matched here, since an extension may hold example data.
fn has_restriction_field(value: &Value, depth: usize) -> bool {
    depth > 0
        && value.as_object().into_iter().flatten().any(|(field, value)| {
            let name = normalize_name(field);
            NESTED_STEMS.iter().any(|stem| name.contains(stem))
                || has_restriction_field(value, depth - 1)
        })
}

fn normalize_name(field: &str) -> String {
    field.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// Deeper objects are schemas or examples.
const MAX_NESTING: usize = 2;
/// Whole names, among them the keys that a tool has in the config.
const RESTRICTION_NAMES: [&str; 5] = ["effect", "scope", "classification", "hitl", "dangerous"];
const RESTRICTION_STEMS: [&str; 15] = [
    "approv",
    "consent",
    "confirm",
    "humanin",
    "humanonly",
    "humanreview",
    "needshuman",
    "requireshuman",
    "attestation",
    "sideeffect",
    "destructive",
    "foragents",
    "agentsafe",
    "consequential",
    "toolgate",
];
const NESTED_STEMS: [&str; 8] = [
    "humanapproval",
    "requiresapproval",
    "requireapproval",
    "approvalrequired",
    "requiresconfirmation",
    "sideeffects",
    "safeforagents",
    "destructivehint",
];
