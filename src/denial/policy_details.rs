//! What a policy decision carries besides allow or deny.

use std::sync::Arc;

use http::HeaderName;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct PolicyDetails {
    /// The revision of the bundle that made the decision.
    pub bundle_revision: Option<Arc<str>>,
    /// `file:line` of the rule that decided.
    pub rule_location: Option<Arc<str>>,
    pub http: HttpChanges,
}

/// The validated parts of an OPA-Envoy result object.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct HttpChanges {
    /// The 4xx status of a denial.
    pub status: Option<u16>,
    /// The body of a denial.
    pub body: Option<DenialBody>,
    /// Each replaces the request header of that name. No value is empty.
    pub set_headers: Vec<(HeaderName, String)>,
    /// Request headers to remove. Shares no name with `set_headers`.
    pub removed_headers: Vec<HeaderName>,
    /// Appended to the denial, or to the upstream's response.
    pub response_headers: Vec<(HeaderName, String)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct DenialBody {
    pub content_type: String,
    pub text: String,
}

impl HttpChanges {
    /// Whether a CGI-style server would read the client's header `name` as another one that is set
    /// or removed, such as `x_user` for `x-user`.
    pub fn is_header_alias(&self, name: &str) -> bool {
        let is_set = self.set_headers.iter().any(|(set, _)| set == name);
        let mut changed = self.set_headers.iter().map(|(set, _)| set).chain(&self.removed_headers);
        let is_same = |(left, right): (u8, u8)| {
            left == right || (left.is_ascii_punctuation() && right.is_ascii_punctuation())
        };
        !is_set
            && changed.any(|other| {
                other != name
                    && other.as_str().len() == name.len()
                    && other.as_str().bytes().zip(name.bytes()).all(is_same)
            })
    }

    /// Approximates the heap memory in use, in bytes.
    pub fn estimate_size(&self) -> usize {
        let pairs = self.set_headers.iter().chain(&self.response_headers);
        let pairs = pairs.map(|(name, value)| name.as_str().len() + value.len());
        let names = self.removed_headers.iter().map(|name| name.as_str().len());
        let headers: usize = pairs.chain(names).map(|length| length + HEADER_OVERHEAD_BYTES).sum();
        headers + self.body.as_ref().map_or(0, |body| body.text.len())
    }
}

const HEADER_OVERHEAD_BYTES: usize = 64;
