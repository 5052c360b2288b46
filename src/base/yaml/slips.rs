//! Slips that would read as a key left out, and so lift the limit that the key names.

use super::outline::{Entry, Shape};

pub(super) fn silent_slip(outer: &[Entry<'_>], entry: &Entry<'_>) -> Option<String> {
    let parent = outer.last()?.key.as_deref();
    match (parent, entry.key.as_deref()) {
        // A schema takes any key, so it would swallow one of its tool's.
        (
            Some("input_schema"),
            Some(key @ ("effect" | "approval" | "scope" | "safe_for_agents")),
        ) => Some(format!("`{key}` stands inside `input_schema`; move it out, to the tool")),
        _ if entry.shape != Shape::Null || may_be_null(outer, entry) => None,
        _ => Some(no_value(&entry.name(outer))),
    }
}

fn may_be_null(outer: &[Entry<'_>], entry: &Entry<'_>) -> bool {
    let keys: Vec<_> = outer.iter().chain([entry]).map(|entry| entry.key.as_deref()).collect();
    let has = |name| keys.contains(&Some(name));
    match keys[..] {
        // A caller's or an API's own data.
        [_, Some("tests" | "caller"), ..] => has("arguments") || has("claims"),
        _ if has("input_schema") => true,
        // A tool that is only named, or a list whose last grant was commented out.
        [.., Some("tools"), Some(_)]
        | [_, Some("agents" | "released_agents" | "subscriptions" | "attesters")] => true,
        _ => false,
    }
}

pub(super) fn no_value(name: &str) -> String {
    format!(
        "{name} has no value; give it one (an empty list is `[]`), indent what belongs below it, or remove it"
    )
}
