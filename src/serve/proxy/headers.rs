//! The head of the request that goes upstream.

use bytes::Bytes;
use http::header::{COOKIE, HOST, VIA};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri, Version};

use crate::call::{Server, header_suffix};
use crate::config::Upstream;
use crate::serve::answer::Forward;
use crate::serve::front::Visit;

/// It has no framing yet. `reads_answer` asks for an answer that is not compressed.
pub(super) fn outbound(
    visit: &Visit,
    (server, upstream): (&Server, &Upstream),
    forward: &Forward<'_>,
    reads_answer: bool,
    trusted_hops: usize,
) -> Option<Request<()>> {
    let sent = &visit.head.headers;
    let mut headers = HeaderMap::with_capacity(sent.len() + forward.set.len() + 6);
    headers.insert(HOST, upstream.host.clone());
    for (name, value) in sent {
        let text = name.as_str();
        let is_dropped = matches!(
            text,
            "host" | "content-length" | "transfer-encoding" | "upgrade" | "cookie" | "proxy"
        ) || (reads_answer && text == "accept-encoding")
            || tells_of_client(text)
            || forward.remove.contains(&text);
        if !is_dropped {
            headers.append(name.clone(), value.clone());
        }
    }
    // RFC 9113 section 8.2.3: HTTP/2 may split it, and HTTP/1.1 may not.
    if sent.contains_key(COOKIE) {
        let crumbs: Vec<_> = sent.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        headers.insert(COOKIE, crumbs.join(&b"; "[..]).try_into().ok()?);
    }

    // One allocation holds all the values.
    let set = || {
        forward
            .set
            .iter()
            .map(|(name, value)| (*name, &**value))
            .chain([("x-forwarded-host", visit.host())])
    };
    let mut values = Vec::with_capacity(set().map(|(_, value)| value.len()).sum());
    set().for_each(|(_, value)| values.extend_from_slice(value.as_bytes()));
    let (values, mut span) = (Bytes::from(values), 0..0);
    for (name, value) in set() {
        span = span.end..span.end + value.len();
        let value = HeaderValue::from_maybe_shared(values.slice(span.clone())).ok()?;
        headers.insert(HeaderName::from_static(name), value);
    }
    for (name, value) in forward.policy_headers {
        headers.insert(name, HeaderValue::from_str(value).ok()?);
    }
    let scheme = if server.origin.starts_with("https:") { "https" } else { "http" };
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static(scheme));
    headers.insert(FORWARDED_FOR, forwarded_for(visit, trusted_hops)?);
    let via = match visit.head.version {
        Version::HTTP_2 => "2 toolgate",
        Version::HTTP_10 => "1.0 toolgate",
        _ => "1.1 toolgate",
    };
    headers.append(VIA, HeaderValue::from_static(via));

    let mut request = Request::new(());
    *request.method_mut() = visit.head.method.clone();
    *request.uri_mut() = target(&visit.head.uri, server, upstream)?;
    *request.headers_mut() = headers;
    Some(request)
}

fn target(uri: &Uri, server: &Server, upstream: &Upstream) -> Option<Uri> {
    let (Some(base), Some(below)) = (&upstream.path, server.below(uri.path())) else {
        return uri.path_and_query().cloned().map(Uri::from);
    };
    if below.is_empty() && uri.query().is_none() {
        return Some(base.clone().into());
    }
    let base = if below.is_empty() { base.path() } else { base.path().trim_end_matches('/') };
    let (mark, query) = uri.query().map_or(("", ""), |query| ("?", query));
    [base, below, mark, query].concat().try_into().ok()
}

/// Headers that an upstream believes of a proxy, in any spelling that it might take for them.
fn tells_of_client(name: &str) -> bool {
    matches!(name, "forwarded" | "x-forwarded")
        || header_suffix(name, &["x", "forwarded"]).is_some()
        || [&["x", "real"][..], &["x", "client"], &["true", "client"]]
            .iter()
            .any(|words| header_suffix(name, words) == Some("ip"))
        || header_suffix(name, &["client"]).is_some_and(|rest| rest.starts_with("cert"))
}

/// What the trusted hops wrote, and then the peer. So the first entry is the client.
fn forwarded_for(visit: &Visit, trusted_hops: usize) -> Option<HeaderValue> {
    let peer = &visit.link.address_text;
    if trusted_hops == 0 {
        return Some(peer.clone());
    }
    let lines = visit.head.headers.get_all(FORWARDED_FOR).iter();
    let entries = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    let mut kept: Vec<_> = entries.rev().take(trusted_hops).map(<[u8]>::trim_ascii).collect();
    kept.reverse();
    kept.push(peer.as_bytes());
    kept.join(&b", "[..]).try_into().ok()
}

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
