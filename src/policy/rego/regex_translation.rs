//! Rewrites OPA's regular expressions and globs in the syntax of the engine's regex library.

/// In Go, `\d`, `\w`, `\s` and `\b` are ASCII, and a class has no nesting or set operators.
/// Returns `None` for syntax that Go rejects and the library would accept.
pub fn translate_go_regex(pattern: &str) -> Option<String> {
    let mut out = String::with_capacity(pattern.len());
    // Where the items of the open class start in `out`.
    let mut class = None;
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        let rest = characters.as_str();
        match (character, class) {
            ('\\', _) => match characters.next() {
                Some('d') => out += "[0-9]",
                Some('D') => out += "[^0-9]",
                Some('w') => out += "[[:word:]]",
                Some('W') => out += "[[:^word:]]",
                Some('s') => out += r"[\t\n\f\r ]",
                Some('S') => out += r"[^\t\n\f\r ]",
                Some('b') => out += r"(?-u:\b)",
                Some('B') => out += r"(?-u:\B)",
                Some('Q') => {
                    let rest = characters.as_str();
                    let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
                    out.extend(quoted.chars().map(escape));
                    characters = after.chars();
                }
                Some(mark) if mark.is_ascii_punctuation() => out += &escape(mark),
                Some(' ') => out += &escape(' '),
                Some(mark @ ('p' | 'P')) => {
                    let (name, after) = split_class_name(characters.as_str())?;
                    out += &format!("\\{mark}{{{name}}}");
                    characters = after.chars();
                }
                Some('x')
                    if let Some((digits, after)) =
                        rest.strip_prefix("x{").and_then(|rest| rest.split_once('}')) =>
                {
                    out += &escape(char::from_u32(u32::from_str_radix(digits, 16).ok()?)?);
                    characters = after.chars();
                }
                Some(mark) if "afnrtvxAz".contains(mark) => out.extend(['\\', mark]),
                _ => return None,
            },
            ('(', None) if let Some(group) = rest.strip_prefix('?') => {
                let flags = group.trim_start_matches(['i', 'm', 's', 'U', '-']);
                let is_named = group.starts_with("P<") || group.starts_with('<');
                (is_named || flags.starts_with([':', ')'])).then_some(())?;
                out.extend(['(', characters.next()?]);
            }
            ('*' | '+' | '?' | '{', None) => {
                let Some(length) = get_repetition_length(character, rest) else {
                    out += &escape(character);
                    continue;
                };
                let (bounds, after) = rest.split_at(length);
                let is_too_large = |bound: &str| bound.len() > 3 && bound != "1000";
                let (lazy_mark, after) = after.split_at(usize::from(after.starts_with('?')));
                let mut next = after.chars();
                let is_repeated =
                    next.next().and_then(|c| get_repetition_length(c, next.as_str())).is_some();
                (!is_repeated && !bounds.split([',', '}']).any(is_too_large)).then_some(())?;
                out.push(character);
                out.extend([bounds, lazy_mark]);
                characters = after.chars();
            }
            ('[', None) => {
                out.push('[');
                out.extend(rest.starts_with('^').then(|| characters.next()).flatten());
                class = Some(out.len());
            }
            ('[', Some(_))
                if rest.starts_with(':')
                    && let Some((name, after)) = rest.split_once(":]") =>
            {
                out.extend(["[", name, ":]"]);
                characters = after.chars();
            }
            (']', Some(start)) if out.len() > start => {
                out.push(']');
                class = None;
            }
            ('-', Some(start)) if out.len() == start || out.ends_with('-') => out += &escape('-'),
            ('[' | ']' | '&' | '~', Some(_)) => out += &escape(character),
            _ => out.push(character),
        }
    }
    Some(out)
}

/// If `operator` starts a repetition, returns how many bytes of `rest` are its bounds.
fn get_repetition_length(operator: char, rest: &str) -> Option<usize> {
    if operator != '{' {
        return "*+?".contains(operator).then_some(0);
    }
    let bounds = rest.split_once('}')?.0;
    let (minimum, maximum) = bounds.split_once(',').unwrap_or((bounds, ""));
    let is_number = |text: &str| text.parse::<u64>().is_ok_and(|number| number.to_string() == text);
    (is_number(minimum) && (maximum.is_empty() || is_number(maximum))).then_some(bounds.len() + 1)
}

/// Splits the text after `\p` into the name of a category or script, and the rest.
fn split_class_name(text: &str) -> Option<(String, &str)> {
    let (name, rest) = match text.strip_prefix('{') {
        Some(braced) => braced.split_once('}')?,
        None => text.split_at_checked(1)?,
    };
    // For a bare script name, the library also matches the characters of its script extensions.
    let property = if name.len() <= 2 && name != "Yi" { "gc" } else { "sc" };
    Some((format!("{property}={name}"), rest))
}

/// Returns `None` for a malformed glob.
pub fn translate_glob(glob: &str, delimiters: &[char]) -> Option<String> {
    if is_mismatched_by_opa(glob, delimiters) {
        return None;
    }
    let one = match delimiters {
        [] => ".".to_owned(),
        _ => format!("[^{}]", delimiters.iter().copied().map(escape).collect::<String>()),
    };
    let mut out = String::from("(?s)^");
    let mut open_braces = 0_usize;
    let mut characters = glob.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '*' if characters.next_if_eq(&'*').is_some() => out += ".*",
            '*' => out.extend([&one, "*"]),
            '?' => out += &one,
            '\\' => out += &escape(characters.next()?),
            '[' => {
                out += if characters.next_if_eq(&'!').is_some() { "[^" } else { "[" };
                // A class is one range, or a list of characters.
                let items: Vec<char> =
                    std::iter::from_fn(|| characters.next_if(|c| *c != ']')).collect();
                characters.next()?;
                match items[..] {
                    [low, '-', high] if low <= high => {
                        out += &format!("{}-{}]", escape(low), escape(high))
                    }
                    [] => return None,
                    _ if items.contains(&'\\') || items.get(1) == Some(&'-') => return None,
                    _ => out.extend(items.into_iter().map(escape).chain(["]".to_owned()])),
                }
            }
            '{' => {
                open_braces += 1;
                out += "(?:";
            }
            ',' if open_braces > 0 => out.push('|'),
            '}' if open_braces > 0 => {
                open_braces -= 1;
                out.push(')');
            }
            _ => out += &escape(character),
        }
    }
    (open_braces == 0).then(|| out + "$")
}

/// Whether OPA's result for `glob` can differ from the meaning of its syntax.
fn is_mismatched_by_opa(glob: &str, delimiters: &[char]) -> bool {
    let has_mixed_run = ["*?", "?*", "??"].iter().any(|run| glob.contains(run));
    let mut alternatives = glob.split('{').skip(1).filter_map(|rest| rest.split('}').next());
    let is_one_list = glob.starts_with('{') && glob.find('}') == Some(glob.len() - 1);
    let has_empty_alternative = ["{,", ",,", ",}", "{}"].iter().any(|empty| glob.contains(empty));
    glob.contains("***")
        || has_empty_alternative && glob.contains('*')
        || has_mixed_run && delimiters.len() > 1
        || !glob.is_ascii() && glob.contains(['?', '[', '{'])
        || !is_one_list && alternatives.any(|list| list.contains('*'))
}

fn escape(character: char) -> String {
    match character.is_alphanumeric() {
        true => character.into(),
        false => format!(r"\x{{{:x}}}", u32::from(character)),
    }
}
