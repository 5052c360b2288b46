//! The parts of the policy input that come from the HTTP request line and headers.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::reads::Reads;
use super::spelling::Spelling;
use crate::base::json::Json;
use crate::base::names::plain_uri;
use crate::call::{Request, Server, header_suffix};
use crate::denial::{Denial, Reason};

/// Returns the decoded path of the request's public URL, which a proxy's rewrite does not change.
pub(super) fn build_public_path(request: &Request<'_>, server: &Server) -> String {
    let relative_path = server.below(request.path()).unwrap_or_default();
    plain_uri([&server.path, relative_path].concat().into()).into_owned()
}

/// Returns the headers that `is_selected` accepts, sorted by name. As in Envoy, the values of a
/// repeated header are joined with commas, or with `; ` for `cookie`.
pub(super) fn join_headers<'a>(
    request: &Request<'a>,
    is_selected: impl Fn(&str) -> bool,
) -> BTreeMap<&'a str, Cow<'a, str>> {
    let mut joined = BTreeMap::<_, Cow<'a, str>>::new();
    for &(name, value) in request.headers.all().iter().filter(|(name, _)| is_selected(name)) {
        let value = String::from_utf8_lossy(value.trim_ascii());
        let separator = if name == "cookie" { "; " } else { "," };
        joined
            .entry(name)
            .and_modify(|previous| previous.to_mut().extend([separator, &value]))
            .or_insert(value);
    }
    joined
}

/// Returns the part of `input.request.headers` that `reads` selects.
pub(super) fn select_headers<'a>(request: &Request<'a>, reads: &Reads) -> Json<'a> {
    let mut headers = join_headers(request, |name| reads.includes(name) && is_exposed(name));
    // HTTP/2 and Envoy send `:authority` instead.
    if reads.includes("host") {
        headers.insert("host", request.host.into());
    }
    to_object(headers)
}

pub(super) fn to_object<'a>(headers: BTreeMap<&'a str, Cow<'a, str>>) -> Json<'a> {
    Json::Object(
        headers.into_iter().map(|(name, value)| (name.into(), Json::String(value))).collect(),
    )
}

/// Returns an error with a hint if `input.request.headers` never has the key `name`.
pub(super) fn check_header_name(name: &str) -> Result<(), String> {
    check_lower_case(name)?;
    if is_credential_header(name) {
        return Err("; credential headers are only in the document of `policy.input: envoy`".into());
    }
    is_exposed(name).ok_or_else(|| "; use `input.caller`, `input.tool` or `input.request`".into())
}

pub(super) fn check_lower_case(header_name: &str) -> Result<(), String> {
    let lower_case = header_name.to_ascii_lowercase();
    (lower_case == header_name)
        .ok_or_else(|| format!("; header names are in lower case: `{lower_case}`"))
}

/// Rejects a request in which the upstream could read another value than the policy does, for a
/// header that the policy names: one that is repeated, or sent with `_` for `-`.
pub(super) fn check_header_ambiguity(
    request: &Request<'_>,
    reads: &Reads,
    spelling: &Spelling,
) -> Result<(), Denial> {
    let is_named =
        |name: &str| reads.keys.contains_key(name) || (reads.whole && spelling.knows(name));
    let mut named = Vec::new();
    for &(name, _) in request.headers.all().iter().filter(|(name, _)| !name.starts_with(':')) {
        if !is_named(name) {
            let normalized = normalize_header_name(name);
            if normalized != name && is_named(&normalized) {
                let detail = format!("`{normalized}` must be spelled with `-`");
                return Err(Reason::HeaderInvalid.because(detail));
            }
            continue;
        }
        if !named.contains(&name) {
            named.push(name);
        } else if !LIST_HEADERS.contains(&name) {
            return Err(Reason::HeaderRepeated.because(name.to_owned()));
        }
    }
    Ok(())
}

/// CGI-style servers read any punctuation in a header name as `-`.
pub(super) fn normalize_header_name(name: &str) -> Cow<'_, str> {
    let is_separator = |character: char| character != '-' && character.is_ascii_punctuation();
    if name.contains(is_separator) { name.replace(is_separator, "-").into() } else { name.into() }
}

/// `name` must be in lower case.
pub fn is_credential_header(name: &str) -> bool {
    CREDENTIAL_HEADERS.contains(&&*normalize_header_name(name))
}

/// Besides credentials, this excludes what differs between frontends, and identity headers that
/// the client can forge and the upstream never receives from it.
fn is_exposed(name: &str) -> bool {
    !name.starts_with(':')
        && !matches!(name, "x-envoy-auth-partial-body" | "x-forwarded-client-cert")
        && header_suffix(name, &["x", "toolgate"]).is_none()
        && !is_credential_header(name)
}

const CREDENTIAL_HEADERS: [&str; 11] = [
    "api-key",
    "authorization",
    "cookie",
    "dpop",
    "proxy-authorization",
    "toolgate-attestation",
    "x-amz-security-token",
    "x-api-key",
    "x-auth-request-access-token",
    "x-auth-token",
    "x-forwarded-access-token",
];

/// Headers whose value is a list, which a client or proxy may split over several lines.
const LIST_HEADERS: [&str; 12] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "baggage",
    "cache-control",
    "cookie",
    "forwarded",
    "if-match",
    "if-none-match",
    "tracestate",
    "via",
    "x-forwarded-for",
];
