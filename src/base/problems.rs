//! What is wrong with an operator's files, each with its place and likely fix.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize};

use super::names::printable;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub severity: Severity,
    pub file: PathBuf,
    pub line: Option<u64>,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
        };
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let text = format!("{}{line}: {severity}: {}", self.file.display(), self.message);
        formatter.write_str(&printable(&text))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
}

/// Collects problems, so that one run reports all that it can.
#[derive(Debug, Default)]
pub struct Problems {
    /// The file that [`Located`] values come from.
    main_file: PathBuf,
    list: Vec<Problem>,
    hidden: Hidden,
}

impl Problems {
    pub fn new(main_file: &Path) -> Self {
        Self { main_file: main_file.to_owned(), ..Self::default() }
    }

    /// From now on, problems show `${variable}` in place of its value, which may be a secret.
    pub fn hide(&mut self, value: &str, variable: &str) {
        self.hidden.0.insert((Reverse(value.len()), value.to_owned()), format!("${{{variable}}}"));
    }

    pub fn error<T>(&mut self, at: &Located<T>, message: impl Into<String>) {
        self.push(Severity::Error, &self.main_file.clone(), at.line, message.into());
    }

    pub fn warn<T>(&mut self, at: &Located<T>, message: impl Into<String>) {
        self.push(Severity::Warning, &self.main_file.clone(), at.line, message.into());
    }

    pub fn error_in(&mut self, file: &Path, line: u64, message: impl Into<String>) {
        self.push(Severity::Error, file, line, message.into());
    }

    pub fn warn_in(&mut self, file: &Path, line: u64, message: impl Into<String>) {
        self.push(Severity::Warning, file, line, message.into());
    }

    /// Notes the error, if there is one, against the value that caused it.
    pub fn check<T, V>(&mut self, at: &Located<T>, result: Result<V, String>) -> Option<V> {
        result.map_err(|message| self.error(at, message)).ok()
    }

    /// Runs `work` on [`Located`] values that come from another file.
    pub fn within<T>(&mut self, file: &Path, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.main_file, file.to_owned());
        let result = work(self);
        self.main_file = outer;
        result
    }

    pub fn has_errors(&self) -> bool {
        self.list.iter().any(|problem| problem.severity == Severity::Error)
    }

    pub fn list(&self) -> &[Problem] {
        &self.list
    }

    /// Line 0 stands for the file as a whole.
    fn push(&mut self, severity: Severity, file: &Path, line: u64, message: String) {
        let line = (line > 0).then_some(line);
        let problem =
            Problem { severity, file: file.to_owned(), line, message: self.hidden.apply(&message) };
        if self.list.last() != Some(&problem) {
            self.list.push(problem);
        }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.list.iter().map(Problem::to_string).collect();
        formatter.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Problems {}

/// Values, the longest first, and what stands for each.
#[derive(Default)]
struct Hidden(BTreeMap<(Reverse<usize>, String), String>);

impl Hidden {
    /// Replaces whole words only, so that a short value leaves the rest of the message readable.
    fn apply(&self, message: &str) -> String {
        let (mut shown, mut rest) = (String::new(), message);
        while let Some(next) = rest.chars().next() {
            let found = self.0.iter().find_map(|((_, value), name)| {
                let after = rest.strip_prefix(value.as_str())?;
                let in_word = shown.ends_with(char::is_alphanumeric)
                    || after.starts_with(char::is_alphanumeric);
                (!in_word || value.len() >= LONGER_THAN_CHANCE).then_some((name.as_str(), after))
            });
            let (piece, after) = found.unwrap_or(rest.split_at(next.len_utf8()));
            shown.push_str(piece);
            rest = after;
        }
        shown
    }
}

impl fmt::Debug for Hidden {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.0.values()).finish()
    }
}

const LONGER_THAN_CHANCE: usize = 8;

/// A value from a YAML file, with the line it stands on.
#[derive(Clone, Debug, Default)]
pub struct Located<T> {
    pub value: T,
    pub line: u64,
}

impl<T> From<T> for Located<T> {
    fn from(value: T) -> Self {
        Self { value, line: 0 }
    }
}

impl<T> Deref for Located<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: fmt::Display> fmt::Display for Located<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(formatter)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Located<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = serde_saphyr::Spanned::<T>::deserialize(deserializer)?;
        Ok(Self { value: spanned.value, line: spanned.referenced.line() })
    }
}

impl<T: JsonSchema> JsonSchema for Located<T> {
    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}
