//! Estimates the memory that a JSON text needs, without parsing it.

use super::{Json, MAX_VALUES};

/// Upper bounds on the number of values in a JSON text. Invalid text is counted too.
#[derive(Debug, Default, PartialEq)]
pub struct ValueCounts {
    pub value_count: usize,
    /// The values that are members of an object.
    pub member_count: usize,
}

impl ValueCounts {
    /// Counts the values that are nested in at most `max_depth` arrays and objects.
    pub fn count_values(text: &[u8], max_depth: usize) -> Self {
        let mut counts = Self { value_count: 1, member_count: 0 };
        let (mut index, mut depth) = (0, 0_usize);
        while let Some(&byte) = text.get(index) {
            index += 1;
            match byte {
                b'"' => index = find_string_end(text, index),
                b'[' | b'{' => {
                    depth += 1;
                    counts.value_count += usize::from(depth <= max_depth);
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => counts.value_count += usize::from(depth <= max_depth),
                b':' => counts.member_count += usize::from(depth <= max_depth),
                _ => {}
            }
        }
        counts
    }
}

/// The memory needed to authorize a request whose body is `text`: the parsed tree, the copy of it
/// that policy selects, and the text unescaped, canonicalized, serialized and audited.
pub fn estimate_request_bytes(text: &[u8]) -> usize {
    let ValueCounts { value_count, member_count } = ValueCounts::count_values(text, usize::MAX);
    let tree_bytes = value_count.min(MAX_VALUES) * size_of::<Json<'_>>()
        + member_count.min(MAX_VALUES) * size_of::<String>();
    // The allocator rounds each allocation up by about an eighth.
    2 * (tree_bytes + tree_bytes / 8) + 4 * text.len()
}

/// The index after the closing quote of the string whose content starts at `index`.
fn find_string_end(text: &[u8], mut index: usize) -> usize {
    while let Some(offset) = text.get(index..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        index += offset;
        if text.get(index) == Some(&b'"') {
            return index + 1;
        }
        index += 2;
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_exclude_strings_and_deeper_values() {
        let text = br#"{"a": "x,[{:\",\\", "b": [1, 2, {"c": 3}]}"#;
        let count = |max_depth| ValueCounts::count_values(text, max_depth);
        assert_eq!(count(usize::MAX), ValueCounts { value_count: 7, member_count: 3 });
        assert_eq!(count(1), ValueCounts { value_count: 3, member_count: 2 });
        assert_eq!(ValueCounts::count_values(br#"["\"#, 1).value_count, 2);
    }
}
