//! Makes sure that the bytes which the gate reads are the bytes that the upstream will read.

use super::{Header, Request, uri};
use crate::base::json::{Json, JsonError};
use crate::base::names::{excerpt, is_case_variant};
use crate::denial::{Denial, Reason};

/// Refuses what would let a request turn into another after the check.
pub fn check_framing(request: &Request<'_>) -> Result<(), Denial> {
    request.headers.check_spelling()?;
    Reason::UpgradeRefused.unless(!request.headers.has(Header::Upgrade))?;
    Reason::MethodOverride.unless(!request.headers.has(Header::Override))?;
    // Some load balancers copy the target into this header, which changes nothing.
    let copied = request.headers.one(Header::OriginalUrl);
    Reason::MethodOverride
        .unless(copied.is_ok_and(|url| url.is_none_or(|url| url == request.target)))
}

/// The same for a request that passes unread. Its query's values are the upstream's business.
pub fn check_unread(request: &Request<'_>) -> Result<(), Denial> {
    check_framing(request)?;
    // An upstream that leaves such a body unread would take it for the next request.
    Reason::BodyUnexpected
        .unless(!request.has_body() || !matches!(request.method, "GET" | "HEAD"))?;
    request.query().split(['&', ';']).try_for_each(|pair| {
        uri::query_pairs(pair.split_once('=').map_or(pair, |(key, _)| key)).map(drop)
    })
}

/// The whole body, as strict JSON.
pub(super) fn json<'a>(request: &Request<'a>) -> Result<Json<'a>, Denial> {
    let headers = &request.headers;
    let encoding = headers.one(Header::ContentEncoding)?;
    Reason::EncodingUnsupported
        .unless(encoding.is_none_or(|name| name.eq_ignore_ascii_case("identity")))?;
    Reason::BodyMissing.unless(!request.body.is_empty())?;
    Reason::ContentTypeUnsupported
        .unless(headers.one(Header::ContentType)?.is_some_and(is_json))?;

    // Envoy's flag can say `false` of a body that it cut short, so the length is compared too.
    Reason::BodyIncomplete
        .unless(matches!(headers.one(Header::PartialBody)?, None | Some("false")))?;
    if let Some(length) = headers.one(Header::ContentLength)? {
        let length: usize =
            length.parse().map_err(|_| Reason::HeaderInvalid.because("content-length"))?;
        Reason::BodyIncomplete.unless(length == request.body.len())?;
    }
    if request.body.len() > MAX_BODY_BYTES {
        return Err(Reason::BodyTooLarge.because("more than 8 MiB"));
    }
    Json::parse(request.body).map_err(|error| {
        let reason = match error {
            JsonError::Utf8(_) | JsonError::Syntax(_) | JsonError::Number(_) => Reason::JsonInvalid,
            JsonError::RepeatedKey(_) => Reason::JsonAmbiguous,
            JsonError::TooDeep | JsonError::TooManyValues => Reason::BodyTooLarge,
        };
        reason.because(error.to_string())
    })
}

/// Refuses a key of `object` that a case-folding upstream would take for one of `names`.
pub fn check_case(object: &Json<'_>, names: &[&str], reason: Reason) -> Result<(), Denial> {
    for (key, _) in object.members() {
        if let Some(name) = names.iter().find(|name| is_case_variant(key, name)) {
            return Err(reason.because(format!("`{}` for `{name}`", excerpt(key))));
        }
    }
    Ok(())
}

fn is_json(content_type: &str) -> bool {
    if content_type == "application/json" {
        return true;
    }
    let content_type = content_type.to_ascii_lowercase();
    let mut parts = content_type.split(';').map(str::trim);
    let subtype = parts.next().and_then(|essence| essence.strip_prefix("application/"));
    // A comma joins two headers; `charset` in any other form could name another encoding.
    let harmless = |parameter: &str| {
        !parameter.contains("charset")
            || matches!(parameter, "charset=utf-8" | "charset=\"utf-8\"" | "charset=utf8")
    };
    subtype.is_some_and(|subtype| subtype == "json" || subtype.ends_with("+json"))
        && !content_type.contains(',')
        && !content_type.contains("urlencoded")
        && parts.all(harmless)
}

pub const MAX_BODY_BYTES: usize = 8 << 20;
