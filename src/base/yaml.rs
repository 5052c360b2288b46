//! Reads YAML (and so JSON) into typed values, with errors that name the line and the likely fix.

mod comments;
mod outline;
mod slips;
mod variables;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{Error, Options, UserMessageFormatter};

pub use self::comments::{Comment, list_comments, list_key_paths};
use self::outline::{Shape, walk};
use self::slips::{no_value, silent_slip};
pub use self::variables::expand_variables;
use super::Map;
use super::names::closest;
use super::problems::Problems;

/// Reads a file that people write. After a slip of spelling it gives an error and a value too.
pub fn parse<T: DeserializeOwned>(text: &str, file: &Path, problems: &mut Problems) -> Option<T> {
    let (value, mut errors) = read(text);
    let blamed: Vec<_> = errors.iter().map(|&(line, _)| line).collect();
    walk(text, |outer, entry| {
        let slip = silent_slip(outer, entry).filter(|_| !blamed.contains(&entry.line));
        errors.extend(slip.map(|message| (entry.line, message)));
    });
    report((value, errors), file, problems)
}

/// Each with its line.
type Errors = Vec<(u64, String)>;

fn report<T>(
    (value, mut errors): (Option<T>, Errors),
    file: &Path,
    problems: &mut Problems,
) -> Option<T> {
    errors.sort_by_key(|&(line, _)| line);
    errors.into_iter().for_each(|(line, message)| problems.error_in(file, line, message));
    value
}

/// Reads on past each error, with the slip mended or its entry left out, to find them all in one run.
fn read<T: DeserializeOwned>(text: &str) -> (Option<T>, Errors) {
    let (mut mended, mut errors, mut left_out) = (None, Errors::new(), Vec::new());
    for _ in 0..MAX_ERRORS {
        let text = mended.as_deref().unwrap_or(text);
        let error = match serde_saphyr::from_str_with_options(text, options()) {
            Ok(value) => return (left_out.is_empty().then_some(value), errors),
            Err(error) => error,
        };
        let line = error.location().map_or(0, |location| location.line());
        let offset = error.location().and_then(|location| location.span().byte_offset());
        let offset = offset.and_then(|offset| usize::try_from(offset).ok());
        let error = error.original_error();
        // Reading on would only reach the limit again.
        if let Some(cause) = excess(error) {
            errors.push((line, cause.into()));
            break;
        }
        let culprit = offset.and_then(|offset| Culprit::find(text, offset, error));
        let follows_from_another = !left_out.is_empty()
            && match error {
                Error::SerdeMissingField { field, .. } => left_out.contains(&format!("`{field}`")),
                _ => culprit.as_ref().is_none_or(|culprit| culprit.is_null),
            };
        if !follows_from_another {
            errors.push((line, describe(error, culprit.as_ref()) + look_alike(text, line)));
        }
        mended = offset.and_then(|offset| respelled(text, offset, error)).or_else(|| {
            let Culprit { name, without, .. } = culprit?;
            left_out.push(name);
            without
        });
        if mended.is_none() {
            break;
        }
    }
    (None, errors)
}

fn excess(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => "this nests more than 128 deep",
        Error::Budget { .. }
        | Error::AliasReplayLimitExceeded { .. }
        | Error::AliasReplayStackDepthExceeded { .. } => {
            "the file holds too much once its aliases are written out; use fewer, or split it"
        }
        _ => return None,
    })
}

/// The innermost entry that an error is about.
struct Culprit {
    name: String,
    is_null: bool,
    /// The text without it.
    without: Option<String>,
}

impl Culprit {
    fn find(text: &str, offset: usize, error: &Error) -> Option<Self> {
        let mut found = None;
        walk(text, |outer, entry| {
            let fits = match error {
                Error::ExternalMessage { .. } | Error::UnknownAnchor { .. } => false,
                Error::SerdeMissingField { .. } => {
                    matches!(entry.shape, Shape::Mapping | Shape::Null)
                        && entry.value_start <= offset
                }
                // A mapping starts where its first key does, but it is not that key's fault.
                Error::Unexpected { .. } => entry.value_start <= offset,
                _ => entry.bytes.start <= offset,
            };
            if found.is_none() && fits && offset <= entry.bytes.end.max(entry.value_start) {
                found = Some(Self {
                    name: entry.name(outer),
                    is_null: entry.shape == Shape::Null,
                    without: entry.blanked(text).filter(|_| !outer.is_empty()),
                });
            }
        });
        found
    }
}

/// Whether it is a key or a value, what was written, and what could have been.
fn unknown_word(error: &Error) -> Option<(&str, &str, &[&str])> {
    match error {
        Error::SerdeUnknownField { field, expected, .. } => Some(("key", field, expected)),
        Error::SerdeUnknownVariant { variant, expected, .. } => Some(("value", variant, expected)),
        _ => None,
    }
}

fn respelled(text: &str, offset: usize, error: &Error) -> Option<String> {
    let (_, given, known) = unknown_word(error)?;
    let (before, after) = text.split_at_checked(offset)?;
    let (quote, after) =
        after.split_at_checked(after.len() - after.trim_start_matches(['"', '\'']).len())?;
    let meant = closest(given, known.iter().copied()).filter(|_| given.trim() == given)?;
    Some([before, quote, meant, after.strip_prefix(given)?].concat())
}

/// What looks right on this line, but is not YAML.
fn look_alike(text: &str, line: u64) -> &'static str {
    match (1..).zip(text.lines()).find(|&(number, _)| number == line) {
        Some((_, line)) if line.contains('\u{a0}') => "; this line holds a no-break space",
        Some((_, line)) if line.trim_start().starts_with("//") => "; a comment starts with `#`",
        _ => "",
    }
}

fn describe(error: &Error, culprit: Option<&Culprit>) -> String {
    if let Some((noun, given, known)) = unknown_word(error) {
        let glued = given.split_once(':').is_some_and(|(key, _)| known.contains(&key));
        let hint = match closest(given, known.iter().copied()) {
            _ if glued => "put a space after the colon".into(),
            Some(meant) => format!("did you mean `{meant}`?"),
            None if noun == "key" => {
                format!("check its indentation, or use one of `{}`", known.join("`, `"))
            }
            None => format!("use one of `{}`", known.join("`, `")),
        };
        return format!("unknown {noun} `{given}`; {hint}");
    }
    let message = error.render_with_formatter(&UserMessageFormatter);
    let first_line = message.lines().next().unwrap_or_default();
    let cause = first_line.rsplit_once(" at line ").map_or(first_line, |(cause, _)| cause);
    let name = culprit.map_or("this", |culprit| &culprit.name);
    match error {
        Error::SerdeMissingField { field, .. } => format!("{name} needs the key `{field}`"),
        Error::DuplicateMappingKey { .. } => format!("{name} is given twice; merge the two"),
        Error::MultipleDocuments { .. } => {
            "this is a second document; remove the `---` that starts it".into()
        }
        _ if culprit.is_some_and(|culprit| culprit.is_null) => no_value(name),
        Error::Unexpected { expected: "mapping start", .. } => {
            format!("{name} must hold `key: value` entries, indented below it or inside `{{...}}`")
        }
        Error::Unexpected { expected: "sequence start", .. } => {
            format!("{name} must be a list; write `[a, b]`, or start each item with `- `")
        }
        Error::Unexpected { .. } => format!("{name} must be one value, not a list or a mapping"),
        Error::InvalidBooleanStrict { .. } => format!("{name} must be `true` or `false`, unquoted"),
        Error::InvalidScalar { ty, .. } if ty.starts_with('u') => {
            format!("{name} must be a whole number within its range, unquoted")
        }
        Error::Eof { .. } => "the file is empty, or cut short".into(),
        Error::UnknownAnchor { .. } => format!("{cause}; quote a value that starts with `*`"),
        _ if cause.contains("tab") && culprit.is_none() => format!("{cause}; indent with spaces"),
        Error::ExternalMessage { .. } => format!("{cause}; check indentation, quotes and brackets"),
        _ if culprit.is_some() => format!("{name}: {cause}"),
        _ => cause.to_owned(),
    }
}

/// Reads a file that programs write, where JSON is common and large and its own parser much faster.
pub fn parse_either<T: DeserializeOwned>(
    text: &str,
    file: &Path,
    problems: &mut Problems,
) -> Option<T> {
    if !is_json(file) {
        return report(read(text), file, problems);
    }
    let parsed = serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        let kind = if error.is_data() { "" } else { "this is not valid JSON: " };
        problems.error_in(
            file,
            error.line() as u64,
            format!("{kind}{cause}, at column {}", error.column()),
        );
    });
    parsed.ok()
}

/// The line of each key in a top-level `section`.
pub fn lines_of_keys(text: &str, section: &str) -> Map<String, u64> {
    let mut lines = Map::default();
    walk(text, |outer, entry| {
        if matches!(outer, [_, parent] if parent.key.as_deref() == Some(section)) {
            lines.extend(entry.key.as_deref().map(|key| (key.to_owned(), entry.line)));
        }
    });
    lines
}

/// Whether a lower-case file name is that of YAML or JSON.
pub fn is_data_file(name: &str) -> bool {
    [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending))
}

pub fn is_json(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

fn options() -> Options {
    serde_saphyr::options! {
        // A snippet could show a secret that came from the environment.
        with_snippet: false,
        strict_booleans: true,
        reject_unsupported_tags: true,
        budget: serde_saphyr::budget! {
            max_events: 20_000_000,
            max_nodes: 10_000_000,
            max_depth: 128,
            max_total_scalar_bytes: 128 << 20,
            max_aliases: 1_000_000,
            max_merge_keys: 1_000_000,
            enforce_alias_anchor_ratio: false,
        },
    }
}

const MAX_ERRORS: usize = 50;
