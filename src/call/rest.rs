//! Reads a request to a REST server.

use super::{BodyMode, Header, Request, Server, body, uri};
use crate::base::json::Json;
use crate::base::names::fold_case;
use crate::denial::{Denial, Reason};

pub struct RestCall<'a> {
    pub method: &'a str,
    /// The path below the server's URL, undecoded.
    pub path: &'a str,
    pub query: Vec<(String, String)>,
    pub body: Option<Json<'a>>,
    /// A body goes upstream that the gate has not read.
    pub body_unread: bool,
    /// The upstream may take parameters, or `_method`, from that body.
    pub has_unread_parameters: bool,
}

impl<'a> RestCall<'a> {
    pub fn read(request: &Request<'a>, path: &'a str, server: &Server) -> Result<Self, Denial> {
        let mode = server.body;
        let query = uri::query_pairs(request.query())?;
        let body = match mode {
            BodyMode::Json if request.has_body() => Some(body::json(request)?),
            BodyMode::Json | BodyMode::Ignore => None,
        };
        // Laravel and Express's method-override take the method from the body too.
        let overrides =
            |body: &Json<'_>| body.members().iter().any(|(key, _)| fold_case(key) == "_method");
        if body.as_ref().is_some_and(overrides) {
            return Err(Reason::MethodOverride.because("`_method` in the body"));
        }
        // HTTP/2 need not announce a body, and the proxy need not pass an ignored one on.
        let may_have_body = request.has_body()
            || (!matches!(request.method, "GET" | "HEAD" | "DELETE" | "OPTIONS")
                && !request.headers.has(Header::ContentLength));
        let body_unread = mode == BodyMode::Ignore && may_have_body;
        let has_unread_parameters =
            body_unread && server.merges_parameters && may_hold_parameters(request);
        let path = if path.is_empty() { "/" } else { path };
        Ok(Self { method: request.method, path, query, body, body_unread, has_unread_parameters })
    }
}

/// Whether frameworks parse a body of this type into parameters. Rack takes no type for a form.
pub fn may_hold_parameters(request: &Request<'_>) -> bool {
    let Ok(Some(content_type)) = request.headers.one(Header::ContentType) else { return true };
    let content_type = content_type.to_ascii_lowercase();
    content_type.trim().is_empty()
        || ["urlencoded", "multipart", "json"].iter().any(|kind| content_type.contains(kind))
}

pub const MERGE_ADVICE: &str = "if the upstream keeps the query and the body apart, the operator can set `merges_parameters: false`";
