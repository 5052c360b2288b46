//! Compatibility with policies written for the OPA-Envoy plugin.

mod document;
mod redaction;
mod result;

pub(super) use self::document::{AliasedReads, EnvoyField, SECTIONS};
pub(super) use self::redaction::{redact_credentials, redact_document};
pub(super) use self::result::parse_result;

/// The path of the request headers in the input.
const HEADERS_PATH: [&str; 4] = ["attributes", "request", "http", "headers"];
