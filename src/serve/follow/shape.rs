//! Tells a list from other messages by its start, where the whole cannot be read.

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};

use super::is_json;
use super::message::LISTS;

#[derive(Debug, PartialEq)]
pub(super) enum Shape {
    List,
    Other,
    /// The text ends before any member that tells.
    Unknown,
}

impl Shape {
    pub fn of(start: &[u8]) -> Self {
        let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start);
        let names = |key| memchr::memmem::find(start, format!("\"{key}\"").as_bytes()).is_some();
        match Self::of_envelope(&mut Jiter::new(start).with_allow_inf_nan()) {
            Ok(shape) => shape,
            Err(error) if is_cut_short(&error) => Self::Unknown,
            // Clients read more than this does, such as a batch.
            Err(_) if LISTS.iter().any(|(key, ..)| names(key)) => Self::List,
            Err(_) if is_json(start) => Self::Unknown,
            Err(_) => Self::Other,
        }
    }

    fn of_envelope(tokens: &mut Jiter<'_>) -> Result<Self, JiterError> {
        let mut next = tokens.next_object()?.map(str::to_owned);
        while let Some(key) = next {
            match (&*key, tokens.peek()?) {
                ("result", _) => return Self::of_result(tokens),
                ("params" | "error", Peek::Object) => break,
                _ => tokens.next_skip()?,
            }
            next = tokens.next_key()?.map(str::to_owned);
        }
        Ok(Self::Other)
    }

    fn of_result(tokens: &mut Jiter<'_>) -> Result<Self, JiterError> {
        let mut next = tokens.next_object()?;
        while let Some(key) = next.filter(|key| !OTHER_RESULTS.contains(key)) {
            if LISTS.iter().any(|(list, ..)| *list == key) {
                return Ok(Self::List);
            }
            tokens.next_skip()?;
            next = tokens.next_key()?;
        }
        Ok(Self::Other)
    }
}

fn is_cut_short(error: &JiterError) -> bool {
    matches!(
        error.error_type,
        JiterErrorType::JsonError(
            JsonErrorType::EofWhileParsingList
                | JsonErrorType::EofWhileParsingObject
                | JsonErrorType::EofWhileParsingString
                | JsonErrorType::EofWhileParsingValue
        )
    )
}

/// Members of a tool's result, a resource, a prompt, a task, or a request for input.
const OTHER_RESULTS: [&str; 7] =
    ["content", "structuredContent", "contents", "messages", "taskId", "task", "inputRequests"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_start_of_a_list_passes_for_another_message() {
        let meta = r#"{"content": ["é\u00e9\ud83d\ude00", -1.5e3, true, null, NaN, -Infinity]}"#;
        let list = format!(r#"{{"error":null, "id":12, "result":{{"_meta":{meta},"tool\u0073":"#);
        for length in 0..list.len() {
            let start = &list.as_bytes()[..length];
            assert_eq!(Shape::of(start), Shape::Unknown, "{}", String::from_utf8_lossy(start));
        }
        assert_eq!(Shape::of(list.as_bytes()), Shape::List);
        for odd in ["\u{feff}{", "[{", "{'"] {
            assert_eq!(Shape::of(odd.as_bytes()), Shape::Unknown, "{odd}");
        }
    }

    #[test]
    fn what_another_message_holds_does_not_make_it_a_list() {
        for start in [
            r#"{"result":{"_meta":{"tools":[]},"content":["#,
            r#"{"result":{"structuredContent":{"tools":["#,
            r#"{"method":"sampling/createMessage","params":{"tools":["#,
            r#"{"error":{"data":{"tools":["#,
            r#"{"result":{"taskId":"1","result":{"tools":["#,
            "<html>",
        ] {
            assert_eq!(Shape::of(start.as_bytes()), Shape::Other, "{start}");
        }
    }
}
