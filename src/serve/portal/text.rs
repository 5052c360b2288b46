//! A caller's text as a person must see it: with nothing hidden, and nothing reordered.

use std::fmt::Write;

use icu_properties::props::{
    BinaryProperty, DefaultIgnorableCodePoint, EnumeratedProperty, GeneralCategory,
    GeneralCategoryGroup,
};

/// Writes each hidden character as JSON's `\uXXXX`, so that JSON keeps its meaning.
pub fn reveal(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for (character, is_hidden) in characters(text) {
        if is_hidden { push_escape(&mut shown, character) } else { shown.push(character) }
    }
    shown
}

/// The start of a text, with a sign that there is more.
pub fn shortened(text: &str, length: usize) -> String {
    match text.char_indices().nth(length).and_then(|(at, _)| text.get(..at)) {
        Some(start) => format!("{start}…"),
        None => text.to_owned(),
    }
}

/// Each character, and whether it is invisible, changes direction, or piles up over its neighbours.
pub(super) fn characters(text: &str) -> impl Iterator<Item = (char, bool)> {
    text.chars().scan(0_usize, |marks, character| {
        if character.is_ascii() {
            *marks = 0;
            return Some((character, character.is_ascii_control()));
        }
        let category = GeneralCategory::for_char(character);
        *marks = if GeneralCategoryGroup::Mark.contains(category) { *marks + 1 } else { 0 };
        let is_hidden = *marks > MAX_MARKS_IN_A_ROW
            || GeneralCategoryGroup::Other.contains(category)
            || GeneralCategoryGroup::Separator.contains(category)
            || DefaultIgnorableCodePoint::for_char(character)
            || BLANK_SYMBOLS.contains(&character);
        Some((character, is_hidden))
    })
}

pub(super) fn push_escape(out: &mut String, character: char) {
    for unit in character.encode_utf16(&mut [0; 2]) {
        write!(out, "\\u{unit:04x}").unwrap_or(());
    }
}

const MAX_MARKS_IN_A_ROW: usize = 3;
/// The empty Braille cell, the stand-in for an object, and the null notehead.
const BLANK_SYMBOLS: [char; 3] = ['\u{2800}', '\u{fffc}', '\u{1d159}'];
