//! Rewrites a `Location` that points at the upstream, which clients must neither learn nor call.

use http::HeaderMap;
use http::header::{CONTENT_LOCATION, LOCATION};

use crate::call::Server;
use crate::config::Upstream;

/// Replaces the upstream's origin and base path with those of `server`.
pub(super) fn rewrite_locations(headers: &mut HeaderMap, server: &Server, upstream: &Upstream) {
    for name in [LOCATION, CONTENT_LOCATION] {
        let Some(value) = headers.get_mut(name) else { continue };
        let location = value.to_str().ok().and_then(|text| map_location(text, server, upstream));
        if let Some(rewritten) = location.and_then(|location| location.try_into().ok()) {
            *value = rewritten;
        }
    }
}

/// Returns `None` if `location` is on another host, or is relative to the request's path.
fn map_location(location: &str, server: &Server, upstream: &Upstream) -> Option<String> {
    let network_path =
        ["http://", "https://", "//"].into_iter().find_map(|prefix| location.strip_prefix(prefix));
    let Some(network_path) = network_path else {
        return map_path(location, server, upstream).filter(|path| !path.starts_with("//"));
    };
    let authority_length = network_path.find(['/', '?', '#']).unwrap_or(network_path.len());
    let (authority, target) = network_path.split_at(authority_length);
    let is_upstream = authority.as_bytes().eq_ignore_ascii_case(upstream.host.as_bytes());
    // With the public host as `upstream_host`, the upstream may already write public URLs.
    let is_public = server.origin.split_once("://").is_some_and(|(_, own)| own == authority);
    if !is_upstream || is_public {
        return None;
    }
    Some([&server.origin, map_path(target, server, upstream).as_deref().unwrap_or(target)].concat())
}

/// Returns `None` if `target` is not below the upstream's base path.
fn map_path(target: &str, server: &Server, upstream: &Upstream) -> Option<String> {
    let base = upstream.path.as_ref()?.path().trim_end_matches('/');
    let suffix = target.strip_prefix(base).filter(|_| target.starts_with('/'))?;
    let is_below = suffix.is_empty() || suffix.starts_with(['/', '?', '#']);
    let public_base =
        if suffix.starts_with('/') { server.path.trim_end_matches('/') } else { &server.path };
    is_below.then(|| [public_base, suffix].concat())
}
