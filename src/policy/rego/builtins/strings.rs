//! String builtins. Indexes and lengths count code points.

use regorus::Value;

use super::{Builtin, as_strings, builtin, delegated};
use crate::policy::rego::number::as_integer;
use crate::policy::rego::value::{as_sequence, as_str};

pub const BUILTINS: &[Builtin] = &[
    builtin("contains", 2, |arguments| apply(arguments, |[text, part]| text.contains(part))),
    builtin("startswith", 2, |arguments| apply(arguments, |[text, part]| text.starts_with(part))),
    builtin("endswith", 2, |arguments| apply(arguments, |[text, part]| text.ends_with(part))),
    builtin("lower", 1, |arguments| apply(arguments, |[text]| to_lowercase(text))),
    builtin("upper", 1, |arguments| apply(arguments, |[text]| to_uppercase(text))),
    builtin("replace", 3, |arguments| {
        // With an empty `old`, OPA splits a character into its bytes.
        let [text, old, new] =
            as_strings(arguments).filter(|[text, old, _]| !old.is_empty() || text.is_ascii())?;
        Some(text.replace(old, new).into())
    }),
    builtin("trim", 2, |arguments| {
        apply(arguments, |[text, cutset]| text.trim_matches(|c| cutset.contains(c)))
    }),
    builtin("trim_left", 2, |arguments| {
        apply(arguments, |[text, cutset]| text.trim_start_matches(|c| cutset.contains(c)))
    }),
    builtin("trim_right", 2, |arguments| {
        apply(arguments, |[text, cutset]| text.trim_end_matches(|c| cutset.contains(c)))
    }),
    builtin("trim_prefix", 2, |arguments| {
        apply(arguments, |[text, prefix]| text.strip_prefix(prefix).unwrap_or(text))
    }),
    builtin("trim_suffix", 2, |arguments| {
        apply(arguments, |[text, suffix]| text.strip_suffix(suffix).unwrap_or(text))
    }),
    builtin("trim_space", 1, |arguments| apply(arguments, |[text]| text.trim())),
    builtin("strings.count", 2, |arguments| {
        apply(arguments, |[text, part]| text.matches(part).count())
    }),
    builtin("strings.reverse", 1, |arguments| {
        apply(arguments, |[text]| text.chars().rev().collect::<String>())
    }),
    builtin("split", 2, |arguments| {
        apply(arguments, |[text, separator]| {
            let parts =
                text.split(separator).filter(|part| !separator.is_empty() || !part.is_empty());
            parts.map(Value::from).collect::<Vec<_>>()
        })
    }),
    builtin("concat", 2, |arguments| {
        let [Value::String(separator), parts] = arguments else { return None };
        Some(as_sequence(parts)?.map(as_str).collect::<Option<Vec<_>>>()?.join(separator).into())
    }),
    builtin("indexof", 2, |arguments| {
        let [text, part] = as_strings(arguments).filter(|[_, part]| !part.is_empty())?;
        Some(text.split_once(part).map_or(-1, |(before, _)| before.chars().count() as i64).into())
    }),
    builtin("indexof_n", 2, |arguments| {
        let [text, part] = as_strings(arguments).filter(|[_, part]| !part.is_empty())?;
        let is_match = |offset| text.get(offset..).is_some_and(|rest: &str| rest.starts_with(part));
        let matches = text.char_indices().enumerate().filter(|(_, (offset, _))| is_match(*offset));
        Some(matches.map(|(index, _)| index.into()).collect::<Vec<Value>>().into())
    }),
    builtin("substring", 3, |arguments| {
        let [Value::String(text), offset, length] = arguments else { return None };
        let offset = usize::try_from(as_integer(offset)?).ok()?;
        let length = usize::try_from(as_integer(length)?).unwrap_or(usize::MAX);
        Some(text.chars().skip(offset).take(length).collect::<String>().into())
    }),
    builtin("strings.any_prefix_match", 2, |arguments| {
        match_any(arguments, |text, prefix| text.starts_with(prefix))
    }),
    builtin("strings.any_suffix_match", 2, |arguments| {
        match_any(arguments, |text, suffix| text.ends_with(suffix))
    }),
    builtin("strings.replace_n", 2, replace_each),
    builtin("semver.is_valid", 1, |arguments| match arguments.first()? {
        Value::String(text) if is_semantic_version(text) => Some(true.into()),
        // OPA accepts some other forms, such as leading zeros.
        Value::String(text) if text.matches('.').count() >= 2 => None,
        _ => Some(false.into()),
    }),
    builtin("semver.compare", 2, |arguments| {
        let versions = as_strings::<2>(arguments)?;
        versions.into_iter().all(is_semantic_version).then_some(())?;
        let versions = versions.map(|text| Value::from(text.strip_prefix('v').unwrap_or(text)));
        delegated::call("semver.compare", &versions)
    }),
];

fn apply<'a, const N: usize, T: Into<Value>>(
    arguments: &'a [Value],
    function: impl FnOnce([&'a str; N]) -> T,
) -> Option<Value> {
    Some(function(as_strings(arguments)?).into())
}

/// Go maps each character to one character, regardless of its context.
fn to_lowercase(text: &str) -> String {
    text.chars().filter_map(|character| character.to_lowercase().next()).collect()
}

fn to_uppercase(text: &str) -> String {
    let to_single = |character: char| match character {
        // Greek letters with a subscript iota have a single-character mapping to title case.
        '\u{1f80}'..='\u{1faf}' => char::from_u32(u32::from(character) | 8),
        '\u{1fb3}' | '\u{1fc3}' | '\u{1ff3}' => char::from_u32(u32::from(character) + 9),
        _ => Some(character.to_uppercase()).filter(|mapped| mapped.len() == 1)?.next(),
    };
    text.chars().map(|character| to_single(character).unwrap_or(character)).collect()
}

fn match_any(arguments: &[Value], is_match: fn(&str, &str) -> bool) -> Option<Value> {
    fn list_strings(value: &Value) -> Option<Vec<&str>> {
        as_str(value)
            .map_or_else(|| as_sequence(value)?.map(as_str).collect(), |text| Some(vec![text]))
    }
    let (texts, affixes) = (list_strings(arguments.first()?)?, list_strings(arguments.get(1)?)?);
    Some(texts.iter().any(|text| affixes.iter().any(|affix| is_match(text, affix))).into())
}

/// Replaces in one pass, so that no replacement is replaced again.
fn replace_each(arguments: &[Value]) -> Option<Value> {
    let [Value::Object(pairs), Value::String(text)] = arguments else { return None };
    let pairs = pairs
        .iter_sorted()
        .map(|(old, new)| as_str(old).filter(|old| !old.is_empty()).zip(as_str(new)));
    let pairs = pairs.collect::<Option<Vec<_>>>()?;
    let (mut output, mut rest) = (String::new(), &**text);
    while !rest.is_empty() {
        let replaced = pairs.iter().find_map(|&(old, new)| Some((new, rest.strip_prefix(old)?)));
        let (piece, after) = replaced.unwrap_or(rest.split_at(rest.ceil_char_boundary(1)));
        output += piece;
        rest = after;
    }
    Some(output.into())
}

/// Whether `text` follows SemVer 2.0 after an optional `v`, with numbers that fit in 63 bits.
fn is_semantic_version(text: &str) -> bool {
    let version = text.strip_prefix('v').unwrap_or(text);
    let mut digit_runs = version.split(|character: char| !character.is_ascii_digit());
    digit_runs.all(|digits| digits.len() < 19)
        && delegated::call("semver.is_valid", &[version.into()]) == Some(true.into())
}
