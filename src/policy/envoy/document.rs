//! The plugin's input document: an ext_authz v3 `CheckRequest` as JSON, and the parsed request.
//!
//! It is built from the request view, so it is the same in every frontend. Fields of the
//! `CheckRequest` that only Envoy knows, such as `destination`, are absent.

use std::borrow::Cow;
use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use super::HEADERS_PATH;
use crate::base::json::Json;
use crate::base::names::suggestion;
use crate::call::{Request, header_suffix};
use crate::policy::input::{Field, Input, Section};
use crate::policy::reads::Reads;
use crate::policy::request;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EnvoyField {
    Attributes,
    ParsedPath,
    ParsedQuery,
    ParsedBody,
    TruncatedBody,
    SourcePrincipal,
    Version,
}

impl EnvoyField {
    /// Returns the part of the field that `reads` selects, or `None` if the field is absent.
    pub fn select<'a>(self, input: &Input<'a>, reads: &Reads) -> Option<Json<'a>> {
        let request = input.request;
        let value = match self {
            Self::Attributes => return Some(select_attributes(input, reads)),
            Self::ParsedPath => parse_path(request.path()),
            Self::ParsedQuery => parse_query(request.query()),
            // A body that is read has passed the strict JSON parser, so this fails only if it is empty.
            Self::ParsedBody if input.body_unread => Json::Null,
            Self::ParsedBody => Json::parse(request.body).unwrap_or(Json::Null),
            Self::TruncatedBody => Json::Bool(input.body_unread),
            Self::SourcePrincipal => Json::String(request.peer.identity()?),
            Self::Version => Json::Object(vec![
                ("encoding".into(), Json::text("protojson")),
                ("ext_authz".into(), Json::text("v3")),
            ]),
        };
        Some(reads.retain(value))
    }

    /// Returns an error with a hint if the field never has `path`, a list of keys below it.
    pub fn check_path(self, path: &[String]) -> Result<(), String> {
        match (self, path) {
            (Self::Attributes, _) => check_attribute_path(path),
            (_, []) | (Self::ParsedBody, _) | (Self::ParsedQuery, [_]) => Ok(()),
            (Self::Version, [key]) if key == "encoding" || key == "ext_authz" => Ok(()),
            _ => Err(String::new()),
        }
    }
}

/// The parts of toolgate's own input that a policy reads through the plugin's document.
#[derive(Default)]
pub struct AliasedReads {
    pub mcp_arguments: Option<Reads>,
    pub rest_arguments: Option<Reads>,
    pub responses: Option<Reads>,
    pub headers: Option<Reads>,
}

impl AliasedReads {
    pub fn from_reads(reads: &Reads) -> Self {
        let find_http = |key| reads.find(&["attributes", "request", "http", key]);
        let body = Reads::union([reads.find(&["parsed_body"]), find_http("body")]);
        let find_parameter = |key| body.as_ref()?.find(&["params", key]);
        let rest_parts = [
            ("body", body.clone()),
            ("query", reads.find(&["parsed_query"])),
            ("path", Reads::union([reads.find(&["parsed_path"]), find_http("path")])),
        ];
        Self {
            mcp_arguments: find_parameter("arguments"),
            responses: find_parameter("inputResponses"),
            rest_arguments: Reads::union(rest_parts.map(|(key, part)| {
                Some(Reads { whole: false, keys: [(key.to_owned(), part?)].into() })
            })),
            headers: reads.find(&HEADERS_PATH),
        }
    }
}

fn select_attributes<'a>(input: &Input<'a>, reads: &Reads) -> Json<'a> {
    let Input { request, now, .. } = *input;
    let select_source = |reads: &Reads| {
        reads.select_keys(SOURCE_KEYS, |key, reads| match key {
            "address" => {
                let address = request.peer.address?.to_canonical().to_string();
                let socket = Json::Object(vec![("address".into(), Json::String(address.into()))]);
                Some(reads.retain(Json::Object(vec![("socketAddress".into(), socket)])))
            }
            _ => request.peer.identity().map(Json::String),
        })
    };
    let select_request = |reads: &Reads| {
        reads.select_keys(REQUEST_KEYS, |key, reads| match key {
            "http" => Some(select_http(input, reads)),
            _ => Some(reads.select_keys(TIME_KEYS, |_, _| Some(to_number(now.unix())))),
        })
    };
    reads.select_keys(ATTRIBUTE_KEYS, |key, reads| {
        Some(if key == "source" { select_source(reads) } else { select_request(reads) })
    })
}

/// As in protobuf's JSON mapping, a field with an empty or zero value is absent.
fn select_http<'a>(input: &Input<'a>, reads: &Reads) -> Json<'a> {
    let request = input.request;
    let scheme = if input.server.origin.starts_with("https:") { "https" } else { "http" };
    let body = Some(request.body).filter(|body| !body.is_empty() && !input.body_unread);
    reads.select_keys(HTTP_KEYS, |key, reads| match key {
        "body" => Some(Json::text(str::from_utf8(body?).ok()?)),
        "headers" => Some(select_headers(request, scheme, reads)),
        "host" => Some(Json::text(request.host)),
        "method" => Some(Json::text(request.method)),
        "path" => Some(Json::text(request.target)),
        "scheme" => Some(Json::text(scheme)),
        _ if input.body_unread => Some(to_number(UNKNOWN_SIZE)),
        _ => Some(to_number(body?.len())),
    })
}

fn select_headers<'a>(request: &Request<'a>, scheme: &'a str, reads: &Reads) -> Json<'a> {
    let mut headers =
        request::join_headers(request, |name| reads.includes(name) && is_exposed(name));
    let pseudo_headers = [
        (":authority", request.host),
        (":method", request.method),
        (":path", request.target),
        (":scheme", scheme),
    ];
    let selected = pseudo_headers.into_iter().filter(|(name, _)| reads.includes(name));
    headers.extend(selected.map(|(name, value)| (name, value.into())));
    request::to_object(headers)
}

/// Envoy has `:authority` in place of `host`. Only toolgate may write `x-toolgate-*`.
fn is_exposed(name: &str) -> bool {
    name != "host" && header_suffix(name, &["x", "toolgate"]).is_none()
}

/// The plugin decodes the path before it splits it.
fn parse_path<'a>(path: &str) -> Json<'a> {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let segments = decoded.trim_start_matches('/').split('/');
    Json::Array(segments.map(|segment| Json::String(segment.to_owned().into())).collect())
}

fn parse_query(query: &str) -> Json<'_> {
    let mut parameters = BTreeMap::<Cow<'_, str>, Vec<_>>::new();
    for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
        parameters.entry(key).or_default().push(Json::String(value));
    }
    Json::Object(parameters.into_iter().map(|(key, values)| (key, Json::Array(values))).collect())
}

fn to_number<'a>(number: impl ToString) -> Json<'a> {
    Json::Number(number.to_string().into())
}

fn check_attribute_path(path: &[String]) -> Result<(), String> {
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    for (index, key) in path.iter().enumerate() {
        let known_keys: &[&str] = match path.split_at(index).0 {
            [] => ATTRIBUTE_KEYS,
            ["source"] => SOURCE_KEYS,
            ["source", "address"] => &["socketAddress"],
            ["source", "address", "socketAddress"] => &["address"],
            ["request"] => REQUEST_KEYS,
            ["request", "time"] => TIME_KEYS,
            ["request", "http"] => HTTP_KEYS,
            ["request", "http", "headers"] => {
                request::check_lower_case(key)?;
                is_exposed(key).ok_or("; use `input.caller`, or `:authority` for the host")?;
                continue;
            }
            _ => return Err(String::new()),
        };
        if !known_keys.contains(key) {
            return Err(match suggestion(key, known_keys.iter().copied()) {
                hint if hint.is_empty() => {
                    format!("; there, it sets `{}`", known_keys.join("`, `"))
                }
                hint => hint,
            });
        }
    }
    Ok(())
}

pub const SECTIONS: &[Section] = &[
    ("attributes", &[("", Field::Envoy(EnvoyField::Attributes))]),
    ("parsed_path", &[("", Field::Envoy(EnvoyField::ParsedPath))]),
    ("parsed_query", &[("", Field::Envoy(EnvoyField::ParsedQuery))]),
    ("parsed_body", &[("", Field::Envoy(EnvoyField::ParsedBody))]),
    ("truncated_body", &[("", Field::Envoy(EnvoyField::TruncatedBody))]),
    ("source_principal", &[("", Field::Envoy(EnvoyField::SourcePrincipal))]),
    ("version", &[("", Field::Envoy(EnvoyField::Version))]),
];

const ATTRIBUTE_KEYS: &[&str] = &["request", "source"];
const SOURCE_KEYS: &[&str] = &["address", "principal"];
const REQUEST_KEYS: &[&str] = &["http", "time"];
const TIME_KEYS: &[&str] = &["seconds"];
const HTTP_KEYS: &[&str] = &["body", "headers", "host", "method", "path", "scheme", "size"];
const UNKNOWN_SIZE: i8 = -1;
