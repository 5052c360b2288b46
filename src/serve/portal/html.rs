//! A call's arguments as HTML. All of them are shown, as JSON, with hidden characters spelled out.

use super::text::{characters, push_escape};
use crate::base::json::Json;

/// One argument, or all of them. Both parts are safe to put into a page.
pub struct Row {
    pub name: String,
    pub value: String,
    /// The size of a value that gets a box with a scroll bar.
    pub size: Option<String>,
}

#[derive(Default)]
pub struct Arguments {
    pub rows: Vec<Row>,
    pub has_hidden: bool,
}

impl Arguments {
    /// Long values come last, so that they cannot hide a short one.
    pub fn new(text: &str) -> Self {
        let json = Json::parse(text.as_bytes()).unwrap_or(Json::text(text));
        let mut writer =
            Writer { html: String::new(), elements_left: MAX_ELEMENTS, has_hidden: false };
        let members = json.members();
        let fits = members.len() <= MAX_ROWS
            && members.iter().all(|(name, _)| (1..=MAX_NAME_BYTES).contains(&name.len()));
        let mut rows: Vec<_> = match json.is_object() && fits {
            true => members.iter().map(|(name, value)| writer.row(name, value)).collect(),
            false => vec![writer.row("", &json)],
        };
        rows.sort_by_key(|row| row.size.is_some());
        Self { rows, has_hidden: writer.has_hidden }
    }
}

struct Writer {
    html: String,
    /// A browser hangs on millions of elements. Past the last, all but ASCII is spelled out.
    elements_left: usize,
    has_hidden: bool,
}

impl Writer {
    fn row(&mut self, name: &str, value: &Json<'_>) -> Row {
        // Spaces around a name would not show without its quotes.
        self.string(name, name.contains(' '));
        let (name, bytes) = (std::mem::take(&mut self.html), value.verbatim().len());
        self.value(value, (bytes <= MAX_INDENTED_BYTES).then_some(0));
        let value = std::mem::take(&mut self.html);
        let size = match bytes {
            0..=SHORT_BYTES if value.lines().count() <= SHORT_LINES => None,
            0..10_000 => Some(format!("{bytes} bytes")),
            _ => Some(format!("{} kB", bytes / 1000)),
        };
        Row { name, value, size }
    }

    /// With no `depth`, it is written on one line.
    fn value(&mut self, value: &Json<'_>, depth: Option<usize>) {
        let (brackets, entries): (_, Vec<_>) = match value {
            Json::String(text) => return self.string(text, true),
            Json::Array(items) if !items.is_empty() => {
                (['[', ']'], items.iter().map(|item| (None, item)).collect())
            }
            Json::Object(members) if !members.is_empty() => {
                (['{', '}'], members.iter().map(|(name, item)| (Some(name), item)).collect())
            }
            plain => return self.html.push_str(&plain.verbatim()),
        };
        let depth = depth.filter(|_| value.verbatim().len() > ONE_LINE_BYTES);
        let ([open, close], inner) = (brackets, depth.map(|depth| depth + 1));
        for (index, (name, item)) in entries.into_iter().enumerate() {
            self.html.push(if index == 0 { open } else { ',' });
            self.html.extend((index > 0 && inner.is_none()).then_some(' '));
            self.new_line(inner);
            if let Some(name) = name {
                self.string(name, true);
                self.html.push_str(": ");
            }
            self.value(item, inner);
        }
        self.new_line(depth);
        self.html.push(close);
    }

    fn new_line(&mut self, depth: Option<usize>) {
        if let Some(depth) = depth {
            self.html.push('\n');
            self.html.extend(std::iter::repeat_n("  ", depth.min(MAX_INDENT)));
        }
    }

    fn string(&mut self, text: &str, is_quoted: bool) {
        let quote = if is_quoted { "\"" } else { "" };
        // Right-to-left letters would otherwise swap the values around them.
        let is_isolated = !text.is_ascii() && self.take_element();
        self.html.extend([quote, if is_isolated { "<bdi dir=\"ltr\">" } else { "" }]);
        let mut is_marking = false;
        for (character, is_hidden) in characters(text) {
            let usual = usual_escape(character);
            let is_hidden = is_hidden && usual.is_none();
            self.has_hidden |= is_hidden;
            if is_hidden != is_marking && (is_marking || self.take_element()) {
                self.html.push_str(if is_hidden { "<mark>" } else { "</mark>" });
                is_marking = is_hidden;
            }
            match usual {
                Some(escape) => self.html.push_str(escape),
                None if is_hidden || !(is_isolated || character.is_ascii()) => {
                    push_escape(&mut self.html, character);
                }
                None => self.html.push(character),
            }
        }
        self.html.push_str(if is_marking { "</mark>" } else { "" });
        self.html.extend([if is_isolated { "</bdi>" } else { "" }, quote]);
    }

    fn take_element(&mut self) -> bool {
        self.elements_left.checked_sub(1).map(|left| self.elements_left = left).is_some()
    }
}

/// By HTML's rules or by JSON's.
fn usual_escape(character: char) -> Option<&'static str> {
    Some(match character {
        '<' => "&lt;",
        '>' => "&gt;",
        '&' => "&amp;",
        '"' => r#"\""#,
        '\\' => r"\\",
        '\n' => r"\n",
        '\r' => r"\r",
        '\t' => r"\t",
        _ => return None,
    })
}

const ONE_LINE_BYTES: usize = 28;
const MAX_ROWS: usize = 40;
const MAX_NAME_BYTES: usize = 100;
const SHORT_BYTES: usize = 400;
const SHORT_LINES: usize = 12;
const MAX_INDENTED_BYTES: usize = 32 << 10;
const MAX_INDENT: usize = 8;
const MAX_ELEMENTS: usize = 5000;
