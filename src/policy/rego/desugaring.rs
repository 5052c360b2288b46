//! Rewrites two forms that the parser of regorus lacks. Every token keeps its line.
//!
//! - `$"a {x}"` becomes a call of [`TEMPLATE_STRING`] with `"a "` and the set of values of `x`.
//! - With `import future.keywords.not`, `not { a; b }` becomes `not [true | a; b][0]`.

use std::borrow::Cow;

use super::builtins::TEMPLATE_STRING;

/// Returns `source` unchanged if it is malformed, so that the parser reports the error.
pub fn desugar(source: &str) -> Cow<'_, str> {
    if !["$\"", "$`", NOT_IMPORT].iter().any(|marker| source.contains(marker)) {
        return source.into();
    }
    let mut scanner = Scanner { rest: source, has_not_import: false };
    scanner.read_code(0).filter(|_| scanner.rest.is_empty()).map_or(source.into(), Cow::Owned)
}

struct Scanner<'a> {
    rest: &'a str,
    has_not_import: bool,
}

impl<'a> Scanner<'a> {
    fn take(&mut self, length: usize) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_at_checked(length)?;
        self.rest = rest;
        Some(taken)
    }

    /// Reads up to an unmatched `}` or the end of the source.
    fn read_code(&mut self, depth: usize) -> Option<String> {
        let mut output = String::new();
        while let Some(character) = self.rest.chars().next().filter(|character| *character != '}') {
            match character {
                '#' => output += self.take(self.rest.find('\n').unwrap_or(self.rest.len()))?,
                '"' | '`' => output += self.take(find_string_length(self.rest, character)?)?,
                '$' => output += &self.read_template(depth)?,
                '{' => {
                    let is_negated = self.has_not_import
                        && ends_with_word(output.trim_end_matches([' ', '\t']), "not");
                    let body = self.read_braces(depth)?;
                    let next = self.rest.trim_start_matches([' ', '\t']);
                    let ends_statement = next.is_empty()
                        || next.starts_with(['\n', ';', '#', '}', ']'])
                        || next.starts_with("with ")
                        || next.starts_with("else");
                    output += &if is_negated && ends_statement {
                        format!(" [true | {body}][0]")
                    } else {
                        format!("{{{body}}}")
                    };
                }
                _ => {
                    self.has_not_import |= self.rest.starts_with(NOT_IMPORT);
                    output += self.take(character.len_utf8())?;
                }
            }
        }
        Some(output)
    }

    /// Reads `{ code }`, and returns the code.
    fn read_braces(&mut self, depth: usize) -> Option<String> {
        self.take(1).filter(|_| depth < MAX_DEPTH)?;
        let code = self.read_code(depth + 1)?;
        self.take(1).map(|_| code)
    }

    fn read_template(&mut self, depth: usize) -> Option<String> {
        let quote = self.take(2)?.strip_prefix('$').filter(|quote| matches!(*quote, "\"" | "`"))?;
        let mut output = format!("{TEMPLATE_STRING}([{quote}");
        while !self.rest.starts_with(quote) {
            if self.rest.starts_with('{') {
                let expression = self.read_braces(depth)?;
                output += &format!("{quote}, {{{VARIABLE} | {VARIABLE} := {expression}}}, {quote}");
                continue;
            }
            if self.rest.starts_with("\\{") {
                self.take(1)?;
            } else if self.rest.starts_with('\\') && quote == "\"" {
                output += self.take(1)?;
            }
            output += self.take(self.rest.chars().next()?.len_utf8())?;
        }
        Some(output + self.take(1)? + "])")
    }
}

/// Returns the length of the string literal that starts `text`, with its quotes.
fn find_string_length(text: &str, quote: char) -> Option<usize> {
    let mut characters = text.char_indices().skip(1);
    loop {
        match characters.next()? {
            (offset, character) if character == quote => return Some(offset + 1),
            (_, '\\') if quote == '"' => characters.next(),
            _ => None,
        };
    }
}

fn ends_with_word(text: &str, word: &str) -> bool {
    let is_in_name =
        |character: char| character.is_alphanumeric() || matches!(character, '_' | '.');
    text.strip_suffix(word).is_some_and(|before| !before.ends_with(is_in_name))
}

const NOT_IMPORT: &str = "future.keywords.not";
const VARIABLE: &str = "__template_value__";
const MAX_DEPTH: usize = 64;
