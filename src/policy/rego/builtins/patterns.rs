//! Regular expressions and globs, and the cache of their compiled forms.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use quick_cache::sync::Cache;
use regex::{Match, Regex, RegexBuilder};
use regorus::Value;

use super::{Builtin, as_strings, builtin};
use crate::base::Map;
use crate::policy::rego::context::with_context;
use crate::policy::rego::number::as_integer;
use crate::policy::rego::regex_translation::{translate_glob, translate_go_regex};
use crate::policy::rego::value::as_str;

pub const BUILTINS: &[Builtin] = &[
    builtin("regex.match", 2, |arguments| {
        let [pattern, text] = as_strings(arguments)?;
        Some(get_regex(pattern)?.is_match(text).into())
    }),
    builtin("regex.is_valid", 1, is_valid_regex),
    builtin("regex.split", 2, split),
    builtin("regex.find_n", 3, |arguments| {
        let (regex, text, limit) = parse_search(arguments)?;
        let matches = regex.find_iter(text).take(limit).map(|found| found.as_str().into());
        Some(matches.collect::<Vec<Value>>().into())
    }),
    builtin("regex.find_all_string_submatch_n", 3, |arguments| {
        let (regex, text, limit) = parse_search(arguments)?;
        let to_value = |group: Option<Match<'_>>| group.map_or("", |group| group.as_str()).into();
        let matches = regex.captures_iter(text).take(limit);
        let matches =
            matches.map(|groups| groups.iter().map(to_value).collect::<Vec<Value>>().into());
        Some(matches.collect::<Vec<Value>>().into())
    }),
    builtin("regex.replace", 3, |arguments| {
        let [text, pattern, template] = as_strings(arguments)?;
        template.split('$').skip(1).all(is_portable_reference).then_some(())?;
        Some(get_regex(pattern)?.replace_all(text, template).into_owned().into())
    }),
    builtin("glob.match", 3, match_glob),
    builtin("glob.quote_meta", 1, |arguments| {
        let quote = |c| GLOB_METACHARACTERS.contains(&c).then_some('\\').into_iter().chain([c]);
        Some(as_str(arguments.first()?)?.chars().flat_map(quote).collect::<String>().into())
    }),
];

/// Returns the index of the argument that is a pattern, if the builtin has one.
pub fn find_pattern_argument(name: &str) -> Option<usize> {
    (name.starts_with("regex.") || name == "glob.match")
        .then(|| usize::from(name == "regex.replace"))
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Syntax {
    Regex,
    Glob { delimiters: Vec<char> },
}

/// `None` for an invalid pattern.
type Compiled = Option<Arc<Regex>>;

pub struct PatternCache {
    /// A slot for each string of the policy and its data that may be a pattern. None is evicted.
    known: Map<Arc<str>, OnceLock<(Syntax, Compiled)>>,
    /// Patterns that are assembled during evaluation, or that come from a caller.
    computed: Cache<(Syntax, String), Compiled>,
}

impl Default for PatternCache {
    fn default() -> Self {
        Self::new([])
    }
}

impl PatternCache {
    pub fn new(known_patterns: impl IntoIterator<Item = Arc<str>>) -> Self {
        let known: Map<_, _> =
            known_patterns.into_iter().map(|text| (text, OnceLock::new())).collect();
        let capacity = known.len().clamp(MIN_COMPUTED_PATTERNS, MAX_COMPUTED_PATTERNS);
        Self { known, computed: Cache::new(capacity) }
    }

    fn get(&self, pattern: &str, syntax: Syntax) -> Compiled {
        if let Some(slot) = self.known.get(pattern) {
            let (compiled_syntax, compiled) = slot.get_or_init(|| {
                // This happens once for the policy, so it does not count against one call.
                let started = Instant::now();
                let compiled = compile(pattern, &syntax, MAX_KNOWN_REGEX_BYTES);
                with_context(|context| {
                    context
                        .deadline
                        .iter_mut()
                        .for_each(|deadline| deadline.extend(started.elapsed()));
                });
                (syntax.clone(), compiled)
            });
            if *compiled_syntax == syntax {
                return compiled.clone();
            }
        }
        let key = (syntax, pattern.to_owned());
        self.computed.get(&key).unwrap_or_else(|| {
            let compiled = compile(pattern, &key.0, MAX_COMPUTED_REGEX_BYTES);
            if pattern.len() <= MAX_CACHED_PATTERN_BYTES {
                self.computed.insert(key, compiled.clone());
            }
            compiled
        })
    }
}

fn compile(pattern: &str, syntax: &Syntax, size_limit: usize) -> Compiled {
    let translated = match syntax {
        Syntax::Regex => translate_go_regex(pattern)?,
        Syntax::Glob { delimiters } => translate_glob(pattern, delimiters)?,
    };
    let mut builder = RegexBuilder::new(&translated);
    builder
        .size_limit(size_limit)
        .dfa_size_limit(size_limit.min(1 << 20))
        .build()
        .ok()
        .map(Arc::new)
}

fn get_compiled(pattern: &str, syntax: Syntax) -> Compiled {
    match with_context(|context| context.shared.clone()) {
        Some(shared) => shared.patterns.get(pattern, syntax),
        None => compile(pattern, &syntax, MAX_KNOWN_REGEX_BYTES),
    }
}

pub fn get_regex(pattern: &str) -> Compiled {
    get_compiled(pattern, Syntax::Regex)
}

fn is_valid_regex(arguments: &[Value]) -> Option<Value> {
    let Some(pattern) = as_str(arguments.first()?) else { return Some(false.into()) };
    if get_regex(pattern).is_some() {
        return Some(true.into());
    }
    // Go accepts some patterns with these that do not compile here.
    (!pattern.contains(['{', '\\', '?', '-']) && pattern.len() <= 100).then(|| false.into())
}

fn parse_search(arguments: &[Value]) -> Option<(Arc<Regex>, &str, usize)> {
    let [Value::String(pattern), Value::String(text), limit] = arguments else { return None };
    Some((get_regex(pattern)?, text, usize::try_from(as_integer(limit)?).unwrap_or(usize::MAX)))
}

/// Unlike `Regex::split`, Go adds no empty part for an empty match at either end.
fn split(arguments: &[Value]) -> Option<Value> {
    let [pattern, text] = as_strings(arguments)?;
    let regex = get_regex(pattern)?;
    if text.is_empty() && !pattern.is_empty() {
        return Some(vec![Value::from("")].into());
    }
    let (mut parts, mut part_start, mut last_match_start) = (Vec::<Value>::new(), 0, 0);
    for found in regex.find_iter(text) {
        if found.end() != 0 {
            parts.push(text.get(part_start..found.start())?.into());
        }
        (part_start, last_match_start) = (found.end(), found.start());
    }
    if last_match_start != text.len() {
        parts.push(text.get(part_start..)?.into());
    }
    Some(parts.into())
}

/// Whether Go and the regex crate expand `$` followed by `rest` in the same way.
fn is_portable_reference(rest: &str) -> bool {
    let is_name = |character: char| character.is_alphanumeric() || character == '_';
    let name = match rest.strip_prefix('{').map(|rest| rest.split_once('}')) {
        Some(Some((name, _))) if !name.is_empty() && name.chars().all(is_name) => name,
        Some(_) => return false,
        None => rest.split(|character| !is_name(character)).next().unwrap_or_default(),
    };
    name.is_ascii() && (name == "0" || !name.starts_with('0'))
}

fn match_glob(arguments: &[Value]) -> Option<Value> {
    let [Value::String(glob), delimiters, Value::String(text)] = arguments else { return None };
    let delimiters: Vec<char> = match delimiters {
        Value::Null => Vec::new(),
        Value::Array(items) if items.is_empty() => vec!['.'],
        Value::Array(items) => {
            items.iter().map(|item| as_str(item)?.parse().ok()).collect::<Option<_>>()?
        }
        _ => return None,
    };
    let Some(first) = glob.find(GLOB_METACHARACTERS) else { return Some((glob == text).into()) };
    let last = glob.rfind(GLOB_METACHARACTERS)?;
    let (prefix, middle, suffix) =
        (glob.get(..first)?, glob.get(first..=last)?, glob.get(last + 1..)?);
    // Only wildcards cannot be malformed, so the literal ends decide without compiling the glob.
    if !middle.contains(['\\', '[', ']', '{', '}']) {
        let has_ends = text.starts_with(prefix) && text.ends_with(suffix);
        // OPA lets the two ends overlap here, so `a/**/b` matches `a/b`.
        if !has_ends || middle == "**" || middle == "*" && delimiters.is_empty() {
            return Some(has_ends.into());
        }
        if middle == "*" {
            let between = text.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
            return Some(between.is_some_and(|between| !between.contains(&delimiters[..])).into());
        }
    }
    // OPA counts bytes for some sequences of single-character matchers.
    if !text.is_ascii() && glob.len() > 1 && middle.contains(['?', '[']) {
        return None;
    }
    Some(get_compiled(glob, Syntax::Glob { delimiters })?.is_match(text).into())
}

const GLOB_METACHARACTERS: [char; 7] = ['*', '?', '\\', '[', ']', '{', '}'];
const MAX_KNOWN_REGEX_BYTES: usize = 10 << 20;
const MAX_COMPUTED_REGEX_BYTES: usize = 100 << 10;
const MAX_CACHED_PATTERN_BYTES: usize = 4096;
const MIN_COMPUTED_PATTERNS: usize = 256;
const MAX_COMPUTED_PATTERNS: usize = 4096;
