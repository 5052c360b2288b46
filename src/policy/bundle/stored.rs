//! The last good bundle, kept in `state_dir` for a start while the bundle server is down.
//!
//! The file is one line of JSON, followed by the archive as it was downloaded.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::base::crypto::Digest;
use crate::base::files::write_private;

/// A downloaded archive.
pub(super) struct Download {
    /// Identifies the URL, whose query may be a credential.
    pub url_digest: Digest,
    pub etag: Option<String>,
    pub archive: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum StoredBundleError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("its header is corrupt")]
    CorruptHeader,
    #[error("it has format {0}, and this version reads format {FORMAT}")]
    UnknownFormat(u64),
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u64,
    #[serde(default)]
    url_sha256: String,
    #[serde(default)]
    etag: Option<String>,
}

impl Download {
    /// Returns `None` if there is no file.
    pub fn read(path: &Path) -> Result<Option<Self>, StoredBundleError> {
        let mut bytes = match std::fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result?,
        };
        let header_length =
            memchr::memchr(b'\n', &bytes).ok_or(StoredBundleError::CorruptHeader)?;
        let archive = bytes.split_off(header_length + 1);
        let header: Header =
            serde_json::from_slice(&bytes).map_err(|_| StoredBundleError::CorruptHeader)?;
        (header.format == FORMAT).ok_or(StoredBundleError::UnknownFormat(header.format))?;
        let url_digest =
            Digest::from_base64url(&header.url_sha256).ok_or(StoredBundleError::CorruptHeader)?;
        Ok(Some(Self { url_digest, etag: header.etag, archive }))
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        let header = Header {
            format: FORMAT,
            url_sha256: self.url_digest.to_string(),
            etag: self.etag.clone(),
        };
        write_private(path, &[&serde_json::to_vec(&header)?[..], b"\n", &self.archive].concat())
    }
}

pub const STORED_BUNDLE_FILE: &str = "policy.bundle";
const FORMAT: u64 = 1;
