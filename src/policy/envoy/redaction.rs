//! Keeps the credentials in the plugin's document out of logs, messages and `explain`.

use std::borrow::Cow;

use super::HEADERS_PATH;
use crate::base::json::Json;
use crate::policy::request::is_credential_header;

/// Replaces the value of each credential header in `document`.
pub fn redact_document(document: &mut Json<'_>) {
    let headers = HEADERS_PATH.iter().try_fold(document, |parent, key| match parent {
        Json::Object(members) => {
            members.iter_mut().find(|(name, _)| name == key).map(|(_, value)| value)
        }
        _ => None,
    });
    let Some(Json::Object(headers)) = headers else { return };
    for (_, value) in headers.iter_mut().filter(|(name, _)| is_credential_header(name)) {
        *value = Json::text(REDACTED);
    }
}

/// Replaces every credential of `document` that occurs in `text`. The parts of a credential count
/// too, such as a cookie's value or a JWT's signature, since a policy may have split it.
pub fn redact_credentials<'a>(text: &'a str, document: &Json<'_>) -> Cow<'a, str> {
    let headers = document.at(&HEADERS_PATH).map_or(&[][..], Json::members);
    let credentials = headers.iter().filter(|(name, _)| is_credential_header(name));
    let parts = credentials.filter_map(|(_, value)| value.as_str()).flat_map(|value| {
        value.split([' ', ',', ';', '=', '.', '"']).filter(|part| part.len() >= MIN_PART_BYTES)
    });
    parts.fold(text.into(), |text, part| {
        if text.contains(part) { text.replace(part, REDACTED).into() } else { text }
    })
}

const REDACTED: &str = "[redacted]";
/// Longer than the schemes `Basic`, `Bearer` and `DPoP`.
const MIN_PART_BYTES: usize = 7;
