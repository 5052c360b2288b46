//! Where each entry of a YAML text stands, so that an error can name its key and be stepped over.

use std::borrow::Cow;
use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

/// A `key: value` pair, an item of a list, or the whole document.
pub(super) struct Entry<'t> {
    pub key: Option<Cow<'t, str>>,
    pub line: u64,
    pub shape: Shape,
    /// From its key to the end of its value.
    pub bytes: Range<usize>,
    pub value_start: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    Null,
    Scalar,
    List,
    Mapping,
}

/// Visits each entry, with those that it lies in, once it ends. A syntax error ends the walk.
pub(super) fn walk<'t>(text: &'t str, mut visit: impl FnMut(&[Entry<'t>], &Entry<'t>)) {
    let (mut open, mut key, mut end) = (Vec::<Entry<'t>>::new(), None, 0);
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let (bytes, line) = (span.byte_range().unwrap_or_default(), span.start.line() as u64);
        let (shape, value) = match event {
            Event::Scalar { value, style, tag, .. } => {
                let null = match tag {
                    Some(tag) => tag.to_string().ends_with("null"),
                    None => matches!(style, ScalarStyle::Plain { .. }) && is_null(&value),
                };
                (if null { Shape::Null } else { Shape::Scalar }, value)
            }
            Event::Alias { .. } => (Shape::Scalar, Cow::default()),
            Event::SequenceStart { .. } => (Shape::List, Cow::default()),
            Event::MappingStart { .. } => (Shape::Mapping, Cow::default()),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                // A block has no closing bracket, and ends with its last value.
                if text.get(bytes.clone()).is_some_and(|close| close.starts_with([']', '}'])) {
                    end = bytes.start + 1;
                }
                let Some(mut entry) = open.pop() else { return };
                entry.bytes.end = end;
                visit(&open, &entry);
                continue;
            }
            _ => continue,
        };
        let is_scalar = matches!(shape, Shape::Null | Shape::Scalar);
        let in_mapping = open.last().is_some_and(|parent| parent.shape == Shape::Mapping);
        end = if is_scalar { end.max(bytes.end) } else { end };
        if in_mapping && is_scalar && key.is_none() {
            key = Some((value, line, bytes.start));
            continue;
        }
        let (key, line, start) =
            key.take().map_or((None, line, bytes.start), |(key, line, at)| (Some(key), line, at));
        let entry = Entry { key, line, shape, bytes: start..end, value_start: bytes.start };
        if is_scalar { visit(&open, &entry) } else { open.push(entry) }
    }
}

pub(super) fn is_null(plain: &str) -> bool {
    matches!(plain, "" | "~") || plain.eq_ignore_ascii_case("null")
}

impl Entry<'_> {
    /// How a message refers to it.
    pub fn name(&self, outer: &[Self]) -> String {
        match (&self.key, outer.last().map(|parent| &parent.key)) {
            (Some(key), _) => format!("`{key}`"),
            (None, Some(Some(list))) => format!("an item of `{list}`"),
            (None, Some(None)) => "this item".into(),
            (None, None) => "the file".into(),
        }
    }

    /// The text with spaces in place of this entry, so that every other keeps its line.
    pub fn blanked(&self, text: &str) -> Option<String> {
        let (before, after) = (text.get(..self.bytes.start)?, text.get(self.bytes.end..)?);
        let dash = before.trim_end().strip_suffix('-').filter(|_| self.key.is_none());
        let (before, after) = (dash.unwrap_or(before), after.strip_prefix(':').unwrap_or(after));
        let after = after.trim_start().strip_prefix(',').unwrap_or(after);
        let gone = text.get(before.len()..text.len() - after.len())?;
        Some([before, &gone.replace(|c| !matches!(c, '\n' | '\r'), " "), after].concat())
    }
}
