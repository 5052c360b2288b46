//! The plugin's result object, limited to what cannot change the call that was authorized.

use http::{HeaderName, HeaderValue};

use crate::base::json::Json;
use crate::base::names::excerpt;
use crate::denial::{DenialBody, HttpChanges};
use crate::policy::request::{is_credential_header, normalize_header_name};

/// No variant holds a header value or a body, which could come from the caller.
#[derive(Debug, thiserror::Error)]
pub enum ResultError {
    #[error("the result must be a boolean, or an object with a boolean `allowed`")]
    MissingAllowed,
    #[error("`{field}` of the result must be {expected}")]
    WrongType { field: &'static str, expected: &'static str },
    #[error("`{0}` of the result would change the query, which a policy may not do")]
    ChangesQuery(&'static str),
    #[error("`{field}` of the result has the invalid header name `{name}`")]
    InvalidHeaderName { field: &'static str, name: String },
    #[error("`{field}` of the result has an invalid value for `{name}`")]
    InvalidHeaderValue { field: &'static str, name: HeaderName },
    #[error("`{field}` of the result has `{name}`, which a policy may not set or remove")]
    ProtectedHeader { field: &'static str, name: HeaderName },
    #[error("`{0}` of the result exceeds {MAX_HEADERS} headers or {MAX_HEADER_BYTES} bytes")]
    TooManyHeaders(&'static str),
    #[error("`body` of the result exceeds {MAX_BODY_BYTES} bytes")]
    BodyTooLarge,
}

/// Returns `allowed`, and the changes that go with it. As in the plugin, only the fields that
/// apply to that decision are read.
pub fn parse_result(result: &Json<'_>) -> Result<(bool, HttpChanges), ResultError> {
    match result.get("allowed") {
        Some(Json::Bool(true)) => Ok((true, parse_allow(result)?)),
        Some(Json::Bool(false)) => Ok((false, parse_denial(result)?)),
        _ => Err(ResultError::MissingAllowed),
    }
}

fn parse_allow(result: &Json<'_>) -> Result<HttpChanges, ResultError> {
    for field in ["query_parameters_to_set", "query_parameters_to_remove"] {
        if result.get(field).is_some_and(|value| !is_empty_collection(value)) {
            return Err(ResultError::ChangesQuery(field));
        }
    }
    let mut removed_headers = parse_removed_headers(result)?;
    let mut set_headers = Vec::<(HeaderName, String)>::new();
    for (name, value) in parse_headers(result, "headers", None)? {
        match set_headers.iter_mut().find(|(other, _)| *other == name) {
            Some((_, joined)) => joined.extend([",", &value]),
            None => set_headers.push((name, value)),
        }
    }
    // Envoy ignores an empty value, which would let the client's own header through.
    removed_headers
        .extend(set_headers.extract_if(.., |(_, value)| value.is_empty()).map(|(name, _)| name));
    set_headers.retain(|(name, _)| !removed_headers.contains(name));
    let response_headers = parse_headers(result, "response_headers_to_add", None)?;
    Ok(HttpChanges { set_headers, removed_headers, response_headers, ..HttpChanges::default() })
}

fn parse_denial(result: &Json<'_>) -> Result<HttpChanges, ResultError> {
    let status = match result.get("http_status") {
        None => None,
        Some(Json::Number(digits)) => digits.parse().ok().filter(|code| (400..500).contains(code)),
        Some(_) => {
            return Err(ResultError::WrongType { field: "http_status", expected: "a number" });
        }
    };
    let mut response_headers = parse_headers(result, "headers", Some("content-type"))?;
    let content_type = response_headers.extract_if(.., |(name, _)| name == "content-type").last();
    let body = match result.get("body") {
        Some(Json::String(text)) if text.len() > MAX_BODY_BYTES => {
            return Err(ResultError::BodyTooLarge);
        }
        Some(Json::String(text)) if !text.is_empty() => Some(DenialBody {
            content_type: content_type
                .map_or("text/plain; charset=utf-8".into(), |(_, value)| value),
            text: text.to_string(),
        }),
        None | Some(Json::String(_)) => None,
        Some(_) => return Err(ResultError::WrongType { field: "body", expected: "a string" }),
    };
    Ok(HttpChanges { status, body, response_headers, ..HttpChanges::default() })
}

/// The field is an object or an array of objects, whose values are strings or arrays of strings.
/// `exempt_name` is a protected header that this field may have.
fn parse_headers(
    result: &Json<'_>,
    field: &'static str,
    exempt_name: Option<&str>,
) -> Result<Vec<(HeaderName, String)>, ResultError> {
    let wrong_type = || ResultError::WrongType { field, expected: "an object of strings" };
    let (mut headers, mut total_bytes) = (Vec::new(), 0);
    for object in result.get(field).map_or(&[][..], as_list) {
        object.is_object().ok_or_else(wrong_type)?;
        for (name, values) in object.members() {
            let name = parse_header_name(name, field, exempt_name)?;
            for value in as_list(values) {
                let value = value.as_str().ok_or_else(wrong_type)?;
                total_bytes += name.as_str().len() + value.len();
                if headers.len() == MAX_HEADERS || total_bytes > MAX_HEADER_BYTES {
                    return Err(ResultError::TooManyHeaders(field));
                }
                if HeaderValue::from_str(value).is_err() {
                    return Err(ResultError::InvalidHeaderValue { field, name });
                }
                headers.push((name.clone(), value.trim_ascii().to_owned()));
            }
        }
    }
    Ok(headers)
}

fn parse_removed_headers(result: &Json<'_>) -> Result<Vec<HeaderName>, ResultError> {
    let field = "request_headers_to_remove";
    let wrong_type = || ResultError::WrongType { field, expected: "an array of strings" };
    let names = match result.get(field) {
        None => return Ok(Vec::new()),
        Some(Json::Array(names)) if names.len() > MAX_HEADERS => {
            return Err(ResultError::TooManyHeaders(field));
        }
        Some(Json::Array(names)) => names,
        Some(_) => return Err(wrong_type()),
    };
    names
        .iter()
        .map(|name| parse_header_name(name.as_str().ok_or_else(wrong_type)?, field, None))
        .collect()
}

fn parse_header_name(
    name: &str,
    field: &'static str,
    exempt_name: Option<&str>,
) -> Result<HeaderName, ResultError> {
    let name = HeaderName::try_from(name)
        .map_err(|_| ResultError::InvalidHeaderName { field, name: excerpt(name) })?;
    if is_protected(name.as_str()) && exempt_name != Some(name.as_str()) {
        return Err(ResultError::ProtectedHeader { field, name });
    }
    Ok(name)
}

fn is_protected(name: &str) -> bool {
    let name = normalize_header_name(name);
    is_credential_header(&name)
        || PROTECTED_HEADERS.contains(&&*name)
        || PROTECTED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn as_list<'a>(value: &'a Json<'a>) -> &'a [Json<'a>] {
    if let Json::Array(items) = value { items } else { std::slice::from_ref(value) }
}

fn is_empty_collection(value: &Json<'_>) -> bool {
    *value == Json::EMPTY_OBJECT || *value == Json::Array(Vec::new())
}

const PROTECTED_HEADERS: &[&str] = &[
    // The target.
    "forwarded",
    "host",
    "last-event-id",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-uri",
    "x-original-url",
    "x-rewrite-url",
    // The framing, and how a body is read.
    "accept",
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "expect",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    // Credentials in a response.
    "dpop-nonce",
    "set-cookie",
];
const PROTECTED_PREFIXES: [&str; 6] =
    ["mcp-", "proxy", "toolgate-", "x-envoy-", "x-forwarded-", "x-toolgate-"];
const MAX_HEADERS: usize = 32;
const MAX_HEADER_BYTES: usize = 16 << 10;
const MAX_BODY_BYTES: usize = 64 << 10;
