//! The key behind nonces and the other MACs of a store.

use std::path::Path;
use std::{fs, io};

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use crate::base::clock::Time;
use crate::base::crypto::{Digest, base64url, random};
use crate::base::files::write_private;

pub(super) struct Secret {
    /// As replicas share it. An older secret sorts before a newer one.
    pub text: String,
    key: hmac::Key,
}

impl Secret {
    pub fn generate(now: Time) -> Self {
        Self::from_text(format!("{:020}.{}", now.micros(), base64url(random::<32>())))
    }

    /// Reads the secret at `path`, or else generates one and writes it there. A replaced secret
    /// only makes earlier MACs invalid.
    pub fn load_or_create(path: &Path, now: Time) -> Self {
        if let Ok(bytes) = fs::read(path)
            && let Ok(SecretFile { version: FORMAT_VERSION, key }) = serde_json::from_slice(&bytes)
        {
            return Self::from_text(key);
        }
        let secret = Self::generate(now);
        let stored = SecretFile { version: FORMAT_VERSION, key: secret.text.clone() };
        let json = serde_json::to_vec(&stored).map_err(io::Error::from);
        if let Err(error) = json.and_then(|json| write_private(path, &json)) {
            tracing::warn!(path = %path.display(), cause = %error, "cannot write the store's key");
        }
        secret
    }

    pub fn from_text(text: String) -> Self {
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, text.as_bytes()), text }
    }

    pub fn mac(&self, purpose: &str, message: &[u8]) -> Digest {
        let mut mac = hmac::Context::with_key(&self.key);
        [purpose.as_bytes(), b"\0", message].into_iter().for_each(|part| mac.update(part));
        Digest::from_output(mac.sign().as_ref())
    }
}

#[derive(Serialize, Deserialize)]
struct SecretFile {
    version: u32,
    key: String,
}

const FORMAT_VERSION: u32 = 1;
