//! JSON as serde_json reads it, with every repeated key and every digit kept.

use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;
use toolgate::base::json::{Json, MAX_DEPTH};

/// What the gate should make of these bytes: the value, unless readers could disagree on it.
pub fn strict(bytes: &[u8]) -> Option<Json<'_>> {
    value(serde_json::from_slice::<&RawValue>(bytes).ok()?.get(), MAX_DEPTH)
}

fn value(text: &str, depth_left: usize) -> Option<Json<'_>> {
    Some(match text.as_bytes()[0] {
        b'n' => Json::Null,
        b't' | b'f' => Json::Bool(text == "true"),
        b'"' => Json::String(serde_json::from_str::<String>(text).ok()?.into()),
        b'[' => {
            let depth_left = depth_left.checked_sub(1)?;
            let items = serde_json::from_str::<Vec<&RawValue>>(text).ok()?.into_iter();
            Json::Array(items.map(|item| value(item.get(), depth_left)).collect::<Option<_>>()?)
        }
        b'{' => {
            let depth_left = depth_left.checked_sub(1)?;
            let mut members = members(text)?;
            members.sort_by_cached_key(|(key, _)| key.encode_utf16().collect::<Vec<_>>());
            members.array_windows().all(|[left, right]| left.0 != right.0).then_some(())?;
            let member = |(key, text): (String, _)| Some((key.into(), value(text, depth_left)?));
            Json::Object(members.into_iter().map(member).collect::<Option<_>>()?)
        }
        _ => {
            let exponent = text.split_once(['e', 'E']).map_or("", |(_, exponent)| exponent);
            let is_finite = text.parse().is_ok_and(f64::is_finite);
            (text.len() <= 128 && exponent.len() <= 5 && is_finite).then_some(())?;
            Json::Number(text.into())
        }
    })
}

/// An object's members in their order, each value as its text.
pub fn members(text: &str) -> Option<Vec<(String, &str)>> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let members = reader.deserialize_map(Members).ok()?;
    reader.end().ok().map(|()| members)
}

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de str)>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            members.push((key, value.get()));
        }
        Ok(members)
    }
}
