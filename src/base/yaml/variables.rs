//! `${NAME}` and `${NAME:-default}` in a YAML text.

use std::path::Path;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::outline::is_null;
use crate::base::json::push_string;
use crate::base::problems::Problems;

/// What a variable inserts stays one scalar, and is kept out of every later problem.
pub fn expand_variables(text: &str, file: &Path, problems: &mut Problems) -> String {
    if !text.contains("${") {
        return text.to_owned();
    }
    let masked = mask(text);
    let (mut expanded, mut copied) = (String::new(), 0);
    for parsed in Parser::new_from_str(&masked) {
        // `parse` reports the syntax error, with more to say about it.
        let Ok((event, span)) = parsed else { break };
        let Event::Scalar { value, style, .. } = event else { continue };
        let Some(range) = span.byte_range().filter(|_| value.contains('$')) else { continue };
        let (value, line) = (unmask(&value), span.start.line() as u64);
        let value = match style {
            _ if !value.contains("${") => continue,
            ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. } => {
                Err("variables do not work in a `|` or `>` block; use a quoted string".into())
            }
            _ => substitute(&value, problems),
        };
        let Ok(value) = value.map_err(|cause| problems.error_in(file, line, cause)) else {
            continue;
        };
        expanded.push_str(masked.get(copied..range.start).unwrap_or_default());
        // A bare word can still be the number or the boolean that its key takes.
        let word = !is_null(&value) && value.bytes().all(|byte| byte.is_ascii_alphanumeric());
        match word && matches!(style, ScalarStyle::Plain { .. }) {
            true => expanded.push_str(&value),
            false => push_string(&mut expanded, &value),
        }
        copied = range.end;
    }
    unmask(&(expanded + masked.get(copied..).unwrap_or_default()))
}

/// Hides the braces of each variable, which would end an unquoted value inside `{...}` or `[...]`.
fn mask(text: &str) -> String {
    let mut pieces = text.split("${");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |masked, piece| {
        let is_variable = |inside: &str| {
            let name = inside.split_once(":-").map_or(inside, |(name, _)| name);
            !inside.contains('\n') && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match piece.split_once('}').filter(|(inside, _)| is_variable(inside)) {
            Some((inside, after)) => masked + "$" + OPEN + inside + CLOSE + after,
            None => masked + "${" + piece,
        }
    })
}

fn unmask(text: &str) -> String {
    text.replace(OPEN, "{").replace(CLOSE, "}")
}

fn substitute(text: &str, problems: &mut Problems) -> Result<String, String> {
    let (mut out, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (inside, after) =
            after.split_once('}').ok_or("`${` has no `}`; write `$${` for the text itself")?;
        let (name, default) =
            inside.split_once(":-").map_or((inside, None), |(name, text)| (name, Some(text)));
        // An empty one is as good as unset: an agent with no `client_id` would confine nobody.
        let set = std::env::var(name).ok().filter(|value| !value.is_empty());
        set.iter().for_each(|value| problems.hide(value, name));
        let value = set.as_deref().or(default).ok_or_else(|| {
            format!("the environment variable `{name}` is not set, or is empty; set it, or write `${{{name}:-default}}`")
        })?;
        out.extend([before, value]);
        rest = after;
    }
    Ok(out + rest)
}

// Noncharacters, which Unicode keeps for a program's own use.
const OPEN: &str = "\u{fdd0}";
const CLOSE: &str = "\u{fdd1}";
