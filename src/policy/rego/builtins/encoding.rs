//! Base64, hex, URL queries, JSON text and UUIDs. Decoding fails unless the result is UTF-8.

use std::collections::BTreeMap;

use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, BASE64_URL_SAFE_NO_PAD};
use base64::{Engine, alphabet};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use regorus::Value;

use super::{Builtin, as_strings, builtin, delegated, memoize};
use crate::base::crypto::hex;
use crate::policy::rego::context::with_context;
use crate::policy::rego::value::{as_sequence, as_str, create_object, parse_json};

pub const BUILTINS: &[Builtin] = &[
    builtin("base64.encode", 1, |arguments| encode(arguments, |text| BASE64_STANDARD.encode(text))),
    builtin("base64.decode", 1, |arguments| decode(arguments, decode_base64)),
    builtin("base64.is_valid", 1, |arguments| {
        Some(as_str(arguments.first()?).and_then(decode_base64).is_some().into())
    }),
    builtin("base64url.encode", 1, |arguments| {
        encode(arguments, |text| BASE64_URL_SAFE.encode(text))
    }),
    builtin("base64url.encode_no_pad", 1, |arguments| {
        encode(arguments, |text| BASE64_URL_SAFE_NO_PAD.encode(text))
    }),
    builtin("base64url.decode", 1, |arguments| decode(arguments, decode_base64url)),
    builtin("hex.encode", 1, |arguments| encode(arguments, |text| hex(text.bytes()))),
    builtin("hex.decode", 1, |arguments| {
        delegated::call("hex.decode", arguments).filter(is_lossless)
    }),
    builtin("urlquery.encode", 1, |arguments| encode(arguments, escape_query)),
    builtin("urlquery.decode", 1, |arguments| decode(arguments, unescape_query)),
    builtin("urlquery.encode_object", 1, encode_query),
    builtin("urlquery.decode_object", 1, decode_query),
    builtin("json.unmarshal", 1, |arguments| unmarshal(as_str(arguments.first()?)?.as_bytes())),
    builtin("json.is_valid", 1, |arguments| {
        let Some(text) = as_str(arguments.first()?) else { return Some(false.into()) };
        let is_valid = serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
        // Go rejects deeper nesting.
        (!is_valid
            || text.matches(['[', '{']).count() <= 10_000
            || unmarshal(text.as_bytes()).is_some())
        .then(|| is_valid.into())
    }),
    builtin("uuid.rfc4122", 1, |arguments| {
        memoize("uuid.rfc4122", arguments, || delegated::call("uuid.rfc4122", arguments))
    }),
    builtin("uuid.parse", 1, |arguments| {
        let [text] = as_strings(arguments)?;
        let result = delegated::call_partial("uuid.parse", arguments)?;
        // OPA ignores the first and last of 38 bytes, and the case of `urn:uuid:`. It derives the
        // time of other versions differently.
        let is_exact = match &result {
            Value::Undefined => !matches!(text.len(), 38 | 45),
            _ => matches!(result["version"].as_i64(), Ok(3..=5)),
        };
        is_exact.then_some(result)
    }),
];

fn encode(arguments: &[Value], encoder: fn(&str) -> String) -> Option<Value> {
    Some(encoder(as_str(arguments.first()?)?).into())
}

fn decode(arguments: &[Value], decoder: fn(&str) -> Option<Vec<u8>>) -> Option<Value> {
    Some(String::from_utf8(decoder(as_str(arguments.first()?)?)?).ok()?.into())
}

fn is_lossless(decoded: &Value) -> bool {
    as_str(decoded).is_some_and(|text| !text.contains(char::REPLACEMENT_CHARACTER))
}

pub fn unmarshal(text: &[u8]) -> Option<Value> {
    with_context(|context| parse_json(text, &mut context.spellings).ok())
}

/// Go ignores line breaks and nonzero trailing bits.
const GO_DECODING: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);

fn decode_base64(text: &str) -> Option<Vec<u8>> {
    const ENGINE: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, GO_DECODING);
    ENGINE.decode(text.replace(['\r', '\n'], "")).ok()
}

pub fn decode_base64url(text: &str) -> Option<Vec<u8>> {
    const ENGINE: GeneralPurpose = GeneralPurpose::new(&alphabet::URL_SAFE, GO_DECODING);
    let padding = if text.ends_with('=') { 0 } else { text.len().wrapping_neg() % 4 };
    ENGINE.decode(text.replace(['\r', '\n'], "") + &"=".repeat(padding)).ok()
}

fn escape_query(text: &str) -> String {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b' ');
    utf8_percent_encode(text, ESCAPED).to_string().replace(' ', "+")
}

fn unescape_query(text: &str) -> Option<Vec<u8>> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let is_valid = text.split('%').skip(1).all(is_escape);
    is_valid.then(|| percent_decode_str(&text.replace('+', " ")).collect())
}

fn encode_query(arguments: &[Value]) -> Option<Value> {
    let mut pairs = Vec::new();
    for (key, field) in arguments.first()?.as_object().ok()?.iter_sorted() {
        let key = escape_query(as_str(key)?);
        let values = as_sequence(field).map_or_else(|| vec![field], Iterator::collect);
        for value in values {
            pairs.push(format!("{key}={}", escape_query(as_str(value)?)));
        }
    }
    Some(pairs.join("&").into())
}

fn decode_query(arguments: &[Value]) -> Option<Value> {
    // Go rejects a semicolon, and more parameters than this.
    let [query] = as_strings(arguments)
        .filter(|[query]| !query.contains(';') && query.matches('&').count() < 10_000)?;
    let unescape = |text| Some(Value::from(String::from_utf8(unescape_query(text)?).ok()?));
    let mut parameters = BTreeMap::<Value, Vec<Value>>::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        parameters.entry(unescape(key)?).or_default().push(unescape(value)?);
    }
    Some(create_object(parameters.into_iter().map(|(key, values)| (key, values.into()))))
}
