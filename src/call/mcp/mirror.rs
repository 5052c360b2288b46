//! The headers that mirror a message must agree with it, since something upstream may route on them.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{MODERN, REVISIONS, VERSION_KEY};
use crate::base::json::Json;
use crate::base::names::excerpt;
use crate::call::{Header, Headers, header_suffix};
use crate::denial::{Denial, Reason};

pub(super) fn check(
    headers: &Headers<'_>,
    method: Option<&str>,
    params: &Json<'_>,
) -> Result<(), Denial> {
    let version = headers.one(Header::McpVersion)?;
    let stated = params.at(&["_meta", VERSION_KEY]).and_then(Json::as_str);
    if stated.is_some() && stated != version {
        return Err(mismatch(Header::McpVersion.name()));
    }
    if let Some(version) = version.filter(|version| !REVISIONS.contains(version)) {
        return Err(Reason::VersionUnsupported.because(excerpt(version)));
    }

    let is_request = method.is_some_and(|method| !method.starts_with("notifications/"));
    let required = is_request && version == Some(MODERN);
    let (name, name_required) = match method {
        Some("tools/call" | "prompts/get") => (params.str_at("name"), required),
        Some("resources/read") => (params.str_at("uri"), required),
        _ => (params.str_at("uri").or(params.str_at("taskId")), false),
    };
    match headers.one(Header::McpMethod)? {
        None if !required => {}
        mirrored if mirrored == method => {}
        _ => return Err(mismatch(Header::McpMethod.name())),
    }
    match headers.one(Header::McpName)? {
        None if !name_required => {}
        Some(mirrored) if name.is_some() && decode(mirrored).as_deref() == name => {}
        _ => return Err(mismatch(Header::McpName.name())),
    }

    let arguments = params.get("arguments").unwrap_or(&Json::Null);
    let mirrors = headers.all().iter().filter_map(|(header, value)| {
        Some((header, header_suffix(header, &["mcp", "param"])?, value))
    });
    for (count, (header, parameter, value)) in mirrors.enumerate() {
        (count < MAX_PARAMETERS)
            .ok_or_else(|| Reason::HeaderInvalid.because("more than 32 `Mcp-Param-*` headers"))?;
        let value = str::from_utf8(value).ok().and_then(decode);
        value
            .is_some_and(|value| agrees(arguments, parameter, &value))
            .ok_or_else(|| mismatch(header))?;
    }
    Ok(())
}

/// Only the tool's schema says which argument a header mirrors. So it must equal the argument
/// that shares its name or, when none does, some value among the arguments.
fn agrees(arguments: &Json<'_>, parameter: &str, value: &str) -> bool {
    let wanted: Vec<_> = letters(parameter).collect();
    // Read once: both the header and the count of numbers are a stranger's to choose.
    let number = Json::parse(value.as_bytes()).ok().filter(|json| matches!(json, Json::Number(_)));
    let number = number.map(|number| number.canonical());
    let holds = |argument| holds(argument, value, number.as_deref());
    let mut namesakes = arguments
        .members()
        .iter()
        .filter(|(key, _)| letters(key).eq(wanted.iter().copied()))
        .peekable();
    match namesakes.peek() {
        Some(_) => namesakes.all(|(_, argument)| holds(argument)),
        None => holds(arguments),
    }
}

fn letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(|byte| !byte.is_ascii_punctuation()).map(|byte| byte.to_ascii_lowercase())
}

/// `number` is the canonical form of `value`, if that is a number.
fn holds(argument: &Json<'_>, value: &str, number: Option<&str>) -> bool {
    match argument {
        Json::String(text) => text == value,
        Json::Bool(flag) => value.parse() == Ok(*flag),
        Json::Number(_) => number.is_some_and(|number| number == argument.canonical()),
        Json::Object(members) => members.iter().any(|(_, member)| holds(member, value, number)),
        Json::Null | Json::Array(_) => false,
    }
}

fn decode(value: &str) -> Option<Cow<'_, str>> {
    match value.strip_circumfix("=?base64?", "?=") {
        Some(encoded) => {
            String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok().map(Cow::Owned)
        }
        None => Some(Cow::Borrowed(value)),
    }
}

fn mismatch(header: &str) -> Denial {
    Reason::HeaderMismatch.because(excerpt(header))
}

const MAX_PARAMETERS: usize = 32;

#[cfg(test)]
mod tests {
    #[test]
    fn sentinels_decode_once() {
        for (encoded, text) in [
            ("=?base64?SGVsbG8sIOS4lueVjA==?=", "Hello, 世界"),
            ("=?base64?IHBhZGRlZCA=?=", " padded "),
            ("=?base64?PT9iYXNlNjQ/bGl0ZXJhbD89?=", "=?base64?literal?="),
            ("=?BASE64?YQ==?=", "=?BASE64?YQ==?="),
        ] {
            assert_eq!(super::decode(encoded).unwrap(), text);
        }
        assert_eq!(super::decode("=?base64?not base64?="), None);
    }
}
