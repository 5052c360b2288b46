//! Writes JSON in the form of RFC 8785, except that no number loses a digit.

use std::fmt;

use super::Json;

impl Json<'_> {
    pub fn canonical(&self) -> String {
        self.canonical_of_about(128)
    }

    /// The same, without the copies that growing a large text takes.
    pub fn canonical_of_about(&self, bytes: usize) -> String {
        let mut text = String::with_capacity(bytes);
        self.push_to(&mut text, push_canonical_number);
        text
    }

    /// Compact JSON with numbers exactly as they were written.
    pub fn verbatim(&self) -> String {
        let mut text = String::with_capacity(128);
        self.push_to(&mut text, String::push_str);
        text
    }

    fn push_to(&self, out: &mut String, push_number: fn(&mut String, &str)) {
        match self {
            Self::Null => out.push_str("null"),
            Self::Bool(flag) => out.push_str(if *flag { "true" } else { "false" }),
            Self::Number(digits) => push_number(out, digits),
            Self::String(text) => push_string(out, text),
            Self::Array(items) => {
                out.push('[');
                for (index, item) in items.iter().enumerate() {
                    out.extend((index > 0).then_some(','));
                    item.push_to(out, push_number);
                }
                out.push(']');
            }
            Self::Object(members) => {
                out.push('{');
                for (index, (key, value)) in members.iter().enumerate() {
                    out.extend((index > 0).then_some(','));
                    push_string(out, key);
                    out.push(':');
                    value.push_to(out, push_number);
                }
                out.push('}');
            }
        }
    }
}

impl fmt::Display for Json<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.verbatim())
    }
}

/// Appends a JSON string with the fewest escapes.
pub fn push_string(out: &mut String, text: &str) {
    out.push('"');
    let mut rest = text;
    while let Some((plain, escaped)) = next_escape(rest).and_then(|at| rest.split_at_checked(at)) {
        out.push_str(plain);
        let mut characters = escaped.chars();
        match characters.next() {
            Some('"') => out.push_str("\\\""),
            Some('\\') => out.push_str("\\\\"),
            Some('\n') => out.push_str("\\n"),
            Some('\r') => out.push_str("\\r"),
            Some('\t') => out.push_str("\\t"),
            Some('\u{8}') => out.push_str("\\b"),
            Some('\u{c}') => out.push_str("\\f"),
            Some(control) => out.push_str(&format!("\\u{:04x}", u32::from(control))),
            None => {}
        }
        rest = characters.as_str();
    }
    out.push_str(rest);
    out.push('"');
}

fn next_escape(text: &str) -> Option<usize> {
    let escaped = |byte: u8| (byte < 0x20) | (byte == b'"') | (byte == b'\\');
    // Whole blocks are tested without a branch for each byte, which the compiler vectorizes.
    let (blocks, _) = text.as_bytes().as_chunks::<16>();
    let clean = |block: &&[u8; 16]| !block.iter().fold(false, |any, &byte| any | escaped(byte));
    let skipped = blocks.iter().take_while(clean).count() * 16;
    Some(skipped + text.as_bytes().get(skipped..)?.iter().position(|&byte| escaped(byte))?)
}

fn push_canonical_number(out: &mut String, digits: &str) {
    let magnitude = digits.strip_prefix('-').unwrap_or(digits);
    if magnitude.len() <= 15 && digits != "-0" && magnitude.bytes().all(|b| b.is_ascii_digit()) {
        return out.push_str(digits);
    }
    let mut buffer = ryu_js::Buffer::new();
    let shortest = buffer.format(digits.parse::<f64>().unwrap_or(f64::NAN));
    // Two ids that differ past a double's precision must never share a digest.
    out.push_str(if significant(shortest).eq(significant(digits)) { shortest } else { digits });
}

/// The digits of a number without its leading and trailing zeros.
fn significant(number: &str) -> impl Iterator<Item = u8> {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.trim_matches(['-', '0', '.']).bytes().filter(|&byte| byte != b'.')
}
