//! Strict JSON: text that any two readers take for the same value.
//!
//! Repeated keys, trailing data, lone surrogates and numbers beyond a double's range are refused.
//! Strings borrow from the input, and numbers keep their digits.

mod canonical;
mod size;

use std::borrow::Cow;
use std::cmp::Ordering;

use jiter::{Jiter, JiterError, Peek};

pub use self::canonical::push_string;
pub use self::size::{ValueCounts, estimate_request_bytes};
use super::names::excerpt;

#[derive(Clone, Debug, PartialEq)]
pub enum Json<'a> {
    Null,
    Bool(bool),
    Number(Cow<'a, str>),
    String(Cow<'a, str>),
    Array(Vec<Self>),
    /// Once parsed, members are in the order of RFC 8785.
    Object(Vec<(Cow<'a, str>, Self)>),
}

impl<'a> Json<'a> {
    pub const EMPTY_OBJECT: Self = Self::Object(Vec::new());

    pub fn parse(bytes: &'a [u8]) -> Result<Self, JsonError> {
        let text = str::from_utf8(bytes).map_err(|error| JsonError::Utf8(error.valid_up_to()))?;
        let mut parser = Parser { text, tokens: Jiter::new(bytes), values_left: MAX_VALUES };
        let first = parser.tokens.peek()?;
        let value = parser.value(first, MAX_DEPTH)?;
        parser.tokens.finish()?;
        Ok(value)
    }

    pub fn text(text: &'a str) -> Self {
        Self::String(Cow::Borrowed(text))
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.members().iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// Removes a member and returns its value.
    pub fn take(&mut self, key: &str) -> Option<Self> {
        let Self::Object(members) = self else { return None };
        let index = members.iter().position(|(name, _)| name == key)?;
        Some(members.remove(index).1)
    }

    /// Follows keys through objects and indexes through arrays.
    pub fn at(&self, path: &[impl AsRef<str>]) -> Option<&Self> {
        path.iter().try_fold(self, |value, step| match value {
            Self::Array(items) => items.get(step.as_ref().parse::<usize>().ok()?),
            _ => value.get(step.as_ref()),
        })
    }

    /// An object's members; none for any other value.
    pub fn members(&self) -> &[(Cow<'a, str>, Self)] {
        match self {
            Self::Object(members) => members,
            _ => &[],
        }
    }

    /// An array's items; none for any other value.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::Array(items) => items,
            _ => &[],
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Number(digits) => digits.parse().ok(),
            _ => None,
        }
    }

    pub fn str_at(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }

    pub fn is_object(&self) -> bool {
        matches!(self, Self::Object(_))
    }

    /// The same value, borrowing its text from `self`.
    pub fn borrowed(&self) -> Json<'_> {
        self.map_text(&|text| Cow::Borrowed(text))
    }

    pub fn owned(&self) -> Json<'static> {
        self.map_text(&|text| Cow::Owned(text.to_owned()))
    }

    fn map_text<'s, 'b>(&'s self, convert: &impl Fn(&'s str) -> Cow<'b, str>) -> Json<'b> {
        match self {
            Self::Null => Json::Null,
            Self::Bool(flag) => Json::Bool(*flag),
            Self::Number(digits) => Json::Number(convert(digits)),
            Self::String(text) => Json::String(convert(text)),
            Self::Array(items) => {
                Json::Array(items.iter().map(|item| item.map_text(convert)).collect())
            }
            Self::Object(members) => Json::Object(
                members.iter().map(|(key, item)| (convert(key), item.map_text(convert))).collect(),
            ),
        }
    }

    /// Builds an object from members with distinct keys, in any order.
    pub fn object(members: impl IntoIterator<Item = (Cow<'a, str>, Self)>) -> Self {
        let mut members: Vec<_> = members.into_iter().collect();
        members.sort_unstable_by(|(left, _), (right, _)| utf16_order(left, right));
        Self::Object(members)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum JsonError {
    #[error("invalid UTF-8 at byte {0}")]
    Utf8(usize),
    #[error("{0}")]
    Syntax(String),
    #[error("the key `{0}` appears twice in one object")]
    RepeatedKey(String),
    #[error("the number `{0}` is beyond what JSON readers agree on")]
    Number(String),
    #[error("more than {MAX_DEPTH} levels of nesting")]
    TooDeep,
    #[error("more than {MAX_VALUES} values")]
    TooManyValues,
}

impl From<JiterError> for JsonError {
    fn from(error: JiterError) -> Self {
        Self::Syntax(format!("{} at byte {}", error.error_type, error.index))
    }
}

struct Parser<'a> {
    text: &'a str,
    tokens: Jiter<'a>,
    values_left: usize,
}

impl<'a> Parser<'a> {
    fn value(&mut self, first: Peek, depth_left: usize) -> Result<Json<'a>, JsonError> {
        self.values_left = self.values_left.checked_sub(1).ok_or(JsonError::TooManyValues)?;
        Ok(match first {
            Peek::Null => self.tokens.known_null().map(|()| Json::Null)?,
            Peek::True | Peek::False => Json::Bool(self.tokens.known_bool(first)?),
            Peek::String => Json::String(borrow(self.text, self.tokens.known_str()?)),
            Peek::Array => self.array(depth_left.checked_sub(1).ok_or(JsonError::TooDeep)?)?,
            Peek::Object => self.object(depth_left.checked_sub(1).ok_or(JsonError::TooDeep)?)?,
            _ => self.number(first)?,
        })
    }

    fn array(&mut self, depth_left: usize) -> Result<Json<'a>, JsonError> {
        let mut items = Vec::new();
        let mut next = self.tokens.known_array()?;
        while let Some(first) = next {
            items.push(self.value(first, depth_left)?);
            next = self.tokens.array_step()?;
        }
        Ok(Json::Array(self.remove_spare_capacity(items)))
    }

    fn object(&mut self, depth_left: usize) -> Result<Json<'a>, JsonError> {
        let mut members = Vec::new();
        let mut next = self.tokens.known_object()?.map(|key| borrow(self.text, key));
        while let Some(key) = next {
            let first = self.tokens.peek()?;
            members.push((key, self.value(first, depth_left)?));
            next = self.tokens.next_key()?.map(|key| borrow(self.text, key));
        }
        let object = Json::object(self.remove_spare_capacity(members));
        match object.members().array_windows().find(|[(left, _), (right, _)]| left == right) {
            Some([(key, _), _]) => Err(JsonError::RepeatedKey(excerpt(key))),
            None => Ok(object),
        }
    }

    /// A vector of one item has capacity for four, which would quadruple a deeply nested tree.
    /// `shrink_to_fit` is not enough, since the allocator keeps a block that is half full.
    fn remove_spare_capacity<T>(&self, mut items: Vec<T>) -> Vec<T> {
        if self.text.len() < MIN_RESERVED_TEXT_BYTES || items.len() == items.capacity() {
            return items;
        }
        let mut exact_items = Vec::with_capacity(items.len());
        exact_items.append(&mut items);
        exact_items
    }

    fn number(&mut self, first: Peek) -> Result<Json<'a>, JsonError> {
        let length = self.tokens.known_number_bytes(first)?.len();
        let end = self.tokens.current_index();
        let digits = self.text.get(end.saturating_sub(length)..end).unwrap_or_default();
        let exponent = digits.bytes().rposition(|byte| byte | 0x20 == b'e');
        let in_range = digits.len() <= MAX_NUMBER_LENGTH
            && exponent.is_none_or(|at| {
                length - at <= "e-0308".len() && digits.parse().is_ok_and(f64::is_finite)
            });
        in_range.ok_or_else(|| JsonError::Number(excerpt(digits)))?;
        Ok(Json::Number(Cow::Borrowed(digits)))
    }
}

/// A string without escapes is a slice of the input; one with escapes is in the parser's buffer.
fn borrow<'a>(text: &'a str, part: &str) -> Cow<'a, str> {
    match text.substr_range(part).and_then(|range| text.get(range)) {
        Some(slice) => Cow::Borrowed(slice),
        None => Cow::Owned(part.to_owned()),
    }
}

fn utf16_order(left: &str, right: &str) -> Ordering {
    match left.bytes().zip(right.bytes()).find(|(left, right)| left != right) {
        None => left.len().cmp(&right.len()),
        // UTF-8 and UTF-16 disagree only between U+E000..U+FFFF and the planes above.
        Some((0xEE.., 0xEE..)) => left.encode_utf16().cmp(right.encode_utf16()),
        Some((left, right)) => left.cmp(&right),
    }
}

pub const MAX_DEPTH: usize = 64;
pub const MAX_VALUES: usize = 1_000_000;
/// A shorter text is parsed without a memory reservation.
pub const MIN_RESERVED_TEXT_BYTES: usize = 4 << 10;
const MAX_NUMBER_LENGTH: usize = 128;

#[cfg(test)]
mod tests;
