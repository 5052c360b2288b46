//! The comments of an earlier import's file, by the key that each belongs to.

use std::collections::BTreeMap;

use crate::base::yaml;

/// `["team"]`, `["tools", name]` or `["tools", name, field]`. Empty for the end of the file.
type KeyPath = Vec<String>;

#[derive(Default)]
pub struct Comments(BTreeMap<KeyPath, KeyComments>);

#[derive(Default)]
struct KeyComments {
    above: Vec<String>,
    inline: Option<String>,
}

impl Comments {
    pub fn parse(text: &str) -> Self {
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        let mut keys = yaml::list_key_paths(text, MAX_KEY_DEPTH);
        keys.sort();
        let mut comments = Self::default();
        for comment in yaml::list_comments(text) {
            if comment.text == READ_ONLY_COMMENT {
                continue;
            }
            let later = keys.partition_point(|(line, _, _)| *line <= comment.line);
            let previous = later.checked_sub(1).and_then(|index| keys.get(index));
            // A comment inside a value that spans lines stays with that value's key.
            let enclosing =
                previous.filter(|(_, _, end)| comment.is_inline || comment.offset < *end);
            let key = enclosing
                .filter(|(_, path, _)| comment.is_inline || is_leaf(path))
                .or(keys.get(later));
            let path = key.map(|(_, path, _)| path.clone()).unwrap_or_default();
            let is_on_key_line = key.is_some_and(|(line, _, _)| *line == comment.line);
            let attached = comments.0.entry(path).or_default();
            if is_on_key_line {
                attached.inline = Some(comment.text);
            } else {
                attached.above.push(comment.text);
            }
        }
        comments
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_tool_comment(&self, name: &str) -> bool {
        let prefix = vec!["tools".to_owned(), name.to_owned()];
        self.0.range(prefix.clone()..).next().is_some_and(|(path, _)| path.starts_with(&prefix))
    }

    /// Appends `line` to `output`, with the comments of `path`, which are removed from `self`.
    pub(super) fn write_line(&mut self, output: &mut String, path: &[&str], line: &str) {
        let path: KeyPath = path.iter().map(|&key| key.to_owned()).collect();
        let KeyComments { above, inline } = self.0.remove(&path).unwrap_or_default();
        let indent = line.strip_suffix(line.trim_start()).unwrap_or_default();
        output.extend(above.iter().map(|comment| format!("{indent}{comment}\n")));
        output.push_str(line);
        output.extend(inline.map(|comment| format!(" {comment}")));
        output.push('\n');
    }

    /// Gives `path` the comment that marks a tool as read-only, unless it has one already.
    pub(super) fn mark_read_only(&mut self, path: &[&str]) {
        let attached = self.0.entry(path.iter().map(|&key| key.to_owned()).collect()).or_default();
        attached.inline.get_or_insert_with(|| READ_ONLY_COMMENT.to_owned());
    }

    /// Appends the comments that no line has taken.
    pub(super) fn write_remaining(self, output: &mut String) {
        let comments = self.0.into_values().flat_map(|key| key.above.into_iter().chain(key.inline));
        output.extend(comments.map(|comment| comment + "\n"));
    }
}

/// Whether the value of `path` is written on one line.
fn is_leaf(path: &[String]) -> bool {
    path.len() == MAX_KEY_DEPTH || path.first().is_some_and(|key| key != "tools")
}

const MAX_KEY_DEPTH: usize = 3;
const READ_ONLY_COMMENT: &str = "# the server says that it only reads";
