//! `TOOLGATE_TOKEN` outlives the command that it was exported for, so it goes only to its audience.

use url::Url;

use crate::base::http::{is_loopback, is_same_url, parse_url};
use crate::base::json::Json;
use crate::base::names::printable;
use crate::identity::jws::{self, Jws};

/// The URL that a command is about to send a token to.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    /// An MCP server or the portal, which must be the audience itself.
    Endpoint(&'a str),
    /// A REST operation, which may be below the audience.
    RestPath(&'a str),
}

#[derive(Debug, thiserror::Error)]
pub enum TokenWithheld {
    #[error(
        "TOOLGATE_TOKEN is not sent, since its `aud` does not name `{url}`; if it is for that URL, set TOOLGATE_TOKEN_AUDIENCE or give `--token`"
    )]
    OtherAudience { url: String },
    #[error(
        "TOOLGATE_TOKEN is not sent through `--via {via}`, which is not on loopback; give `--token`"
    )]
    RemoteVia { via: Url },
}

/// Returns `TOOLGATE_TOKEN` if it is set. `via` is the address that is connected to, if it is not
/// the destination's own.
pub fn read_environment_token(
    destination: Destination<'_>,
    via: Option<&Url>,
) -> Result<Option<String>, TokenWithheld> {
    let token = std::env::var("TOOLGATE_TOKEN").unwrap_or_default().trim().to_owned();
    if token.is_empty() {
        return Ok(None);
    }
    let mut audiences = parse_audiences(&token).unwrap_or_default();
    audiences.extend(std::env::var("TOOLGATE_TOKEN_AUDIENCE").ok());
    let (Destination::Endpoint(url) | Destination::RestPath(url)) = destination;
    let url = normalize_url(url).unwrap_or_default();
    let covers_url = |audience: String| {
        let is_below = url.starts_with(&format!("{}/", audience.trim_end_matches('/')));
        is_same_url(&audience, &url)
            || (is_below && matches!(destination, Destination::RestPath(_)))
    };
    if !audiences.iter().filter_map(|audience| normalize_url(audience)).any(covers_url) {
        return Err(TokenWithheld::OtherAudience { url: printable(&url) });
    }
    if let Some(via) = via.filter(|via| !is_loopback(via)) {
        return Err(TokenWithheld::RemoteVia { via: via.clone() });
    }
    Ok(Some(token))
}

/// Returns the unverified `aud` of a JWT, or `None` for an opaque token.
fn parse_audiences(token: &str) -> Option<Vec<String>> {
    let payload = Jws::split(token).ok()?.payload;
    let claims = jws::object(&payload)?;
    let claim = claims.get("aud")?;
    let audiences = claim.items().iter().chain([claim]).filter_map(Json::as_str);
    Some(audiences.map(str::to_owned).collect())
}

/// Returns the origin and path, without a default port or dot segments.
fn normalize_url(text: &str) -> Option<String> {
    let url = parse_url(text).ok()?;
    Some(url.origin().ascii_serialization() + url.path())
}
