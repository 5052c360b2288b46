//! Keeps argument values, and the secret parts of resource URIs, out of the audit log.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use aws_lc_rs::hmac;
use serde::Deserialize;
use serde_json::json;

use super::ChainKey;
use super::chain::Hasher;
use crate::base::crypto::{Digest, random};
use crate::base::files::write_private;

/// The key of `arguments_hmac`. Without it, a short argument cannot be found by hashing guesses.
pub struct ArgumentsKey(hmac::Key);

#[derive(Debug, thiserror::Error)]
pub enum ArgumentsKeyError {
    #[error("cannot read `{path}`: {source}")]
    Read { path: PathBuf, source: io::Error },
    #[error(
        "`{path}` is not a key file of version {KEY_FILE_VERSION}; restore it, or delete it to generate a new key"
    )]
    Invalid { path: PathBuf },
}

#[derive(Deserialize)]
struct KeyFile {
    version: u32,
    key: String,
}

impl ArgumentsKey {
    /// Derives the key from `chain_key`, which replicas can share, or else reads it from
    /// `state_dir`. Returns `None` if no key has been generated yet.
    pub fn load(
        chain_key: Option<&ChainKey>,
        state_dir: &Path,
    ) -> Result<Option<Self>, ArgumentsKeyError> {
        if chain_key.is_some() {
            return Ok(Some(Self::new(Hasher::new(chain_key).hash(DERIVATION_LABEL))));
        }
        let path = state_dir.join(KEY_FILE_NAME);
        if !path.exists() {
            return Ok(None);
        }
        let bytes = match std::fs::read(&path) {
            Ok(bytes) => bytes,
            Err(source) => return Err(ArgumentsKeyError::Read { path, source }),
        };
        let secret = serde_json::from_slice::<KeyFile>(&bytes)
            .ok()
            .filter(|file| file.version == KEY_FILE_VERSION)
            .and_then(|file| Digest::from_base64url(&file.key))
            .ok_or(ArgumentsKeyError::Invalid { path })?;
        Ok(Some(Self::new(secret)))
    }

    /// Generates a key and saves it in `state_dir`. An unsaved key hides arguments just as well,
    /// so a failed write is only logged.
    pub(super) fn generate(state_dir: &Path) -> Self {
        let secret = Digest(random());
        let contents = json!({"version": KEY_FILE_VERSION, "key": secret.to_string()});
        let path = state_dir.join(KEY_FILE_NAME);
        if let Err(error) = write_private(&path, contents.to_string().as_bytes()) {
            tracing::warn!(
                path = %path.display(),
                cause = %error,
                "cannot save the key of `arguments_hmac`; its values will change at the next start"
            );
        }
        Self::new(secret)
    }

    fn new(secret: Digest) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, &secret.0))
    }

    /// Returns `arguments_hmac` for the SHA-256 of the canonical arguments.
    pub fn sign_digest(&self, arguments_sha256: Digest) -> Digest {
        Digest::from_output(hmac::sign(&self.0, &arguments_sha256.0).as_ref())
    }
}

/// Removes the query, the fragment and any password from `uris`: one URI, or several joined by
/// spaces. A query may contain spaces, so everything after the first one's `?` is removed.
pub fn redact_uris(uris: &str) -> Cow<'_, str> {
    let base = uris.split(['?', '#']).next().unwrap_or_default();
    if !base.contains('@') {
        return base.into();
    }
    let mut parts = base.split("://");
    let first_scheme = parts.next().map(Cow::Borrowed);
    let parts: Vec<_> = first_scheme.into_iter().chain(parts.map(remove_password)).collect();
    parts.join("://").into()
}

fn remove_password(after_scheme: &str) -> Cow<'_, str> {
    let (authority, path) =
        after_scheme.split_at(after_scheme.find('/').unwrap_or(after_scheme.len()));
    let Some((user_info, host)) = authority.rsplit_once('@') else { return after_scheme.into() };
    let user = user_info.split(':').next().unwrap_or_default();
    format!("{user}@{host}{path}").into()
}

const KEY_FILE_NAME: &str = "audit-arguments.key";
const KEY_FILE_VERSION: u32 = 1;
/// Every audit line starts with `{`, so no line's hash equals the derived key.
const DERIVATION_LABEL: &[u8] = b"toolgate arguments_hmac 1";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redaction_removes_query_fragment_and_password() {
        for (uris, expected) in [
            ("acme:crm:search", "acme:crm:search"),
            ("crm://customers/1?key=a b crm://x", "crm://customers/1"),
            ("crm://customers/1#token=a", "crm://customers/1"),
            ("db://ada:p@ss@host:1/a:b@c db://:x@host", "db://ada@host:1/a:b@c db://@host"),
            ("users://ada@example.com/profile", "users://ada@example.com/profile"),
        ] {
            assert_eq!(redact_uris(uris), expected);
        }
    }
}
