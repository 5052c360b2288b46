//! Names: which are valid, how patterns match them, and when two differ by case alone.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// Checks one part of `<tenant>:<api>:<op>`.
pub fn check_segment(name: &str) -> Result<(), String> {
    let valid = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.' | '/');
    match name.chars().find(|&c| !valid(c)) {
        Some(bad) => {
            let name = printable(name);
            Err(format!("`{name}` holds {bad:?}; use ASCII letters, digits, `_`, `-`, `.` and `/`"))
        }
        None if name.is_empty() => Err("a name cannot be empty".into()),
        None => Ok(()),
    }
}

/// Checks a scope by RFC 6749 section 3.3, which also keeps it safe inside a challenge.
pub fn check_scope(scope: &str) -> Result<(), String> {
    let valid = |byte: u8| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\');
    (!scope.is_empty() && scope.bytes().all(valid))
        .ok_or_else(|| format!("`{scope}` is not one scope; it cannot hold spaces or quotes"))
}

/// A tool name or resource URI in which `*` matches within one segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(Box<str>);

impl Pattern {
    pub fn new(text: &str) -> Self {
        Self(if text.contains("://") && !has_escaped_star(text) {
            plain_uri(text.into()).into()
        } else {
            text.into()
        })
    }

    /// Reads `{name}` as `*`.
    pub fn from_template(template: &str) -> Self {
        let mut parts = template.split('{');
        let first = parts.next().unwrap_or_default();
        let rest = parts
            .flat_map(|part| part.split_once('}').map_or(["{", part], |(_, after)| ["*", after]));
        Self::new(&std::iter::once(first).chain(rest).collect::<String>())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn has_wildcard(&self) -> bool {
        self.0.contains('*')
    }

    pub fn is_uri(&self) -> bool {
        self.0.contains("://")
    }

    pub fn matches_name(&self, name: &str) -> bool {
        self.matches(name, &[':'])
    }

    /// `*` stops at `?` and `#` too, or `secret#.txt` would pass for `*.txt`.
    pub fn matches_uri(&self, uri: &str) -> bool {
        self.matches(uri, &['/', '?', '#'])
    }

    /// Whether some URI matches both.
    pub fn shares_uri_with(&self, other: &Self) -> bool {
        const SEPARATORS: &[char] = &['/', '?', '#'];
        let fits = |(own, theirs): (&str, &str)| match (own.split_once('*'), theirs.split_once('*'))
        {
            (None, _) => glob(theirs, own),
            (_, None) => glob(own, theirs),
            // Whatever lies between the first and the last `*` of one fits into a `*` of the other.
            (Some((start, _)), Some((their_start, _))) => {
                let [end, their_end] =
                    [own, theirs].map(|text| text.rsplit('*').next().unwrap_or_default());
                (start.starts_with(their_start) || their_start.starts_with(start))
                    && (end.ends_with(their_end) || their_end.ends_with(end))
            }
        };
        self.0.matches(SEPARATORS).eq(other.0.matches(SEPARATORS))
            && self.0.split(SEPARATORS).zip(other.0.split(SEPARATORS)).all(fits)
    }

    fn matches(&self, text: &str, separators: &[char]) -> bool {
        let mut segments = text.split_inclusive(separators);
        let body = |segment: &'_ str| segment.strip_suffix(separators).map(str::len);
        self.0.split_inclusive(separators).all(|pattern| {
            segments.next().is_some_and(|segment| {
                body(pattern).is_some() == body(segment).is_some() && glob(pattern, segment)
            })
        }) && segments.next().is_none()
    }
}

/// Whether `text` matches `pattern`, in which `*` stands for any run of characters.
pub fn glob(pattern: &str, text: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    text.strip_circumfix(prefix, suffix).is_some_and(|inner| {
        let mut parts = middle.split('*');
        parts.try_fold(inner, |inner, part| Some(inner.split_once(part)?.1)).is_some()
    })
}

/// The one spelling of a URI: decoded, but for the escapes of what would divide it anew.
pub fn plain_uri(uri: Cow<'_, str>) -> Cow<'_, str> {
    if !uri.contains('%') {
        return uri;
    }
    let (place, query) = uri.split_at(uri.find('?').unwrap_or(uri.len()));
    let place = decode_but(place, &["25", "3F", "23"]);
    let query = decode_but(query, &["25", "23", "26", "3D", "2B", "3B"]);
    place.zip(query).map_or(uri, |(place, query)| (place + &query).into())
}

fn decode_but(text: &str, kept: &[&str]) -> Option<String> {
    let mut parts = text.split('%');
    let start = parts.next();
    let escapes = parts.flat_map(|part| {
        let guarded = kept.iter().find_map(|&kept| {
            let (digits, after) = part.split_at_checked(2)?;
            digits.eq_ignore_ascii_case(kept).then_some(["%25", kept, after])
        });
        guarded.unwrap_or(["%", part, ""])
    });
    let guarded: String = start.into_iter().chain(escapes).collect();
    percent_decode_str(&guarded).decode_utf8().ok().map(Cow::into_owned)
}

/// Decoded, it would be a wildcard.
pub fn has_escaped_star(pattern: &str) -> bool {
    pattern.contains("%2A") || pattern.contains("%2a")
}

/// The spelling that all case variants share, by the rules of Go, Java and .NET together.
pub fn fold_case(key: &str) -> Cow<'_, str> {
    if key.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return Cow::Borrowed(key);
    }
    folded(key).collect()
}

fn folded(key: &str) -> impl Iterator<Item = char> {
    let upper = key.chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase);
    // Lower-casing `İ` leaves a combining dot that Java's comparison ignores.
    upper.flat_map(char::to_lowercase).filter(|&c| c != '\u{307}')
}

/// Whether a reader that folds case would take `key` for `name`, though they differ.
pub fn is_case_variant(key: &str, name: &str) -> bool {
    // Most pairs differ in their first letter.
    let starts_apart = matches!(
        (key.as_bytes(), name.as_bytes()),
        ([own @ ..0x80, ..], [other @ ..0x80, ..]) if !own.eq_ignore_ascii_case(other)
    );
    !starts_apart
        && key != name
        && match key.is_ascii() && name.is_ascii() {
            true => key.eq_ignore_ascii_case(name),
            false => folded(key).eq(folded(name)),
        }
}

/// Enough of a caller's text to recognize it in a record.
pub fn cut(text: &str) -> &str {
    text.get(..text.floor_char_boundary(EXCERPT_BYTES)).unwrap_or_default()
}

/// The same for a message, which shows where it was cut.
pub fn excerpt(text: &str) -> String {
    [cut(text), if text.len() > EXCERPT_BYTES { "…" } else { "" }].concat()
}

/// Escapes what could end a line, drive a terminal or reorder what a reader sees.
pub fn printable(text: &str) -> String {
    let unprintable = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
            || matches!(c, '\u{feff}' | '\u{fffe}' | '\u{ffff}')
    };
    text.chars()
        .map(|c| if unprintable(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() })
        .collect()
}

/// The known name that `given` is most likely a slip for.
pub fn closest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&given, &name.to_lowercase());
    let near = known.into_iter().filter(|name| name.len().abs_diff(given.len()) <= 3);
    let (distance, name) = near.map(|name| (distance(name), name)).min()?;
    (distance <= (given.len() / 3).clamp(1, 3)).then_some(name)
}

/// `; did you mean ...?`, or nothing when no known name is close.
pub fn suggestion<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    closest(given, known).map(|name| format!("; did you mean `{name}`?")).unwrap_or_default()
}

const EXCERPT_BYTES: usize = 200;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stays_within_one_segment() {
        let name = |pattern, text| Pattern::new(pattern).matches_name(text);
        assert!(name("acme:crm:search_*", "acme:crm:search_customers"));
        assert!(name("acme:*:*_a*b", "acme:crm:x_a_b"));
        assert!(!name("acme:*", "acme:crm:search"));
        assert!(!name("*", "acme:"));
        assert!(!name("acme:crm:ab*ba", "acme:crm:aba"));
        assert!(!name("acme:crm:search_*", "acme:crm:research_x"));

        let uri = |pattern, text| Pattern::new(pattern).matches_uri(text);
        assert!(uri("crm://customers/*", "crm://customers/a:1"));
        assert!(!uri("crm://customers/*", "crm://customers/1/cards"));
        assert!(!uri("crm://customers/*", "crm://customers/1?"));
        assert!(!uri("crm://*/a", "crm://x?a"));
        assert!(!uri("file:///*.txt", "file:///secret#.txt"));
    }

    #[test]
    fn a_uri_has_one_plain_spelling() {
        for (written, plain) in [
            ("a://b/%7ec%40d%20caf%C3%A9", "a://b/~c@d café"),
            ("a://b/%3f%3F%23%2a%25", "a://b/%3F%3F%23*%25"),
            ("a://b/%26?q=%40%26c%3dd%2B", "a://b/&?q=@%26c%3Dd%2B"),
            ("a://b/%ff%40", "a://b/%ff%40"),
        ] {
            assert_eq!([written, plain].map(|uri| plain_uri(uri.into())), [plain; 2]);
        }
    }

    #[test]
    fn a_bad_name_is_shown_as_text() {
        let message = check_segment("a\u{1b}[2J\n").unwrap_err();
        assert!(message.starts_with(r"`a\u001b[2J\u000a` holds '\u{1b}'"), "{message}");
    }

    #[test]
    fn case_variants_include_unicode_look_alikes() {
        for (key, name) in [
            ("Amount", "amount"),
            ("paramſ", "params"),
            ("\u{212a}ind", "kind"),
            ("İd", "id"),
            ("ıd", "id"),
        ] {
            assert!(is_case_variant(key, name), "{key}");
        }
        assert!(!is_case_variant("amount", "amount"));
        assert!(!is_case_variant("amounts", "amount"));
    }
}
