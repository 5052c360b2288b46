//! Locates comments and keys, so that a file can be rewritten without losing its comments.

use serde_saphyr::granit_parser::{Event, Parser};

use super::outline::walk;

pub struct Comment {
    pub line: u64,
    /// The byte offset of its `#`.
    pub offset: usize,
    /// Whether other text precedes it on its line.
    pub is_inline: bool,
    /// From its `#` to the end of the line.
    pub text: String,
}

/// Lists the comments of valid YAML whose lines end in LF: each starts at a `#` that is outside every scalar.
pub fn list_comments(text: &str) -> Vec<Comment> {
    let events = Parser::new_from_str(text).map_while(Result::ok);
    let scalars = events.filter(|(event, _)| matches!(event, Event::Scalar { .. }));
    let scalars: Vec<_> = scalars.filter_map(|(_, span)| span.byte_range()).collect();
    let is_in_scalar = |offset: usize| {
        let index = scalars.partition_point(|scalar| scalar.end <= offset);
        scalars.get(index).is_some_and(|scalar| scalar.contains(&offset))
    };
    let (mut comments, mut line_start) = (Vec::new(), 0);
    for (line, content) in (1..).zip(text.split_inclusive('\n')) {
        let mut columns = content.match_indices('#').map(|(column, _)| column);
        if let Some(column) = columns.find(|column| !is_in_scalar(line_start + column)) {
            let (before, comment) = content.split_at(column);
            comments.push(Comment {
                line,
                offset: line_start + column,
                is_inline: !before.trim().is_empty(),
                text: comment.trim_end().to_owned(),
            });
        }
        line_start += content.len();
    }
    comments
}

/// Lists each key that is at most `max_depth` keys deep: its line, the keys that lead to it, and
/// the byte offset at which its value ends. List items add nothing to a path.
pub fn list_key_paths(text: &str, max_depth: usize) -> Vec<(u64, Vec<String>, usize)> {
    let mut paths = Vec::new();
    walk(text, |outer, entry| {
        let keys = outer.iter().chain([entry]).filter_map(|entry| entry.key.as_deref());
        if entry.key.is_some() && keys.clone().count() <= max_depth {
            paths.push((entry.line, keys.map(str::to_owned).collect(), entry.bytes.end));
        }
    });
    paths
}
