//! Digests, encryption and random bytes, from aws-lc.

use std::fmt;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

/// A SHA-256 or HMAC-SHA-256 value. It prints as unpadded base64url, as JOSE writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_output(digest(&SHA256, bytes).as_ref())
    }

    /// No two lists of parts share a digest, whatever bytes they hold.
    pub fn of_parts<'a>(parts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut joined = Vec::with_capacity(256);
        for part in parts {
            joined.extend((part.len() as u64).to_be_bytes());
            joined.extend_from_slice(part.as_bytes());
        }
        Self::of(&joined)
    }

    /// Takes the output of a 256-bit digest or MAC.
    pub fn from_output(output: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(output);
        Self(bytes)
    }

    pub fn from_base64url(text: &str) -> Option<Self> {
        let mut bytes = [0; 32];
        let length = BASE64_URL_SAFE_NO_PAD.decode_slice(text, &mut bytes).ok()?;
        (length == bytes.len()).then_some(Self(bytes))
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        let digit = |byte: u8| u8::try_from(char::from(byte).to_digit(16)?).ok();
        let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
        let bytes = pairs.iter().map(|&[high, low]| Some(digit(high)? << 4 | digit(low)?));
        Some(Self(bytes.collect::<Option<Vec<u8>>>()?.try_into().ok()?))
    }

    pub fn push_to(&self, text: &mut String) {
        text.push_str(self.encode(&mut [0; 43]));
    }

    /// As text, with no allocation.
    pub fn encode<'b>(&self, buffer: &'b mut [u8; 43]) -> &'b str {
        let encoded = BASE64_URL_SAFE_NO_PAD.encode_slice(self.0, buffer);
        encoded.ok().and_then(|_| str::from_utf8(buffer).ok()).unwrap_or_default()
    }

    /// Twelve hex digits: enough to tell revisions apart.
    pub fn short(&self) -> String {
        hex(self.0.iter().take(6).copied())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.encode(&mut [0; 43]))
    }
}

/// An AES-256-GCM key that encrypts only one plaintext, so that its nonce can be constant.
pub struct SingleUseKey(pub Digest);

impl SingleUseKey {
    /// Returns the ciphertext in base64url. `context` is authenticated, and not included.
    pub fn encrypt(self, plaintext: &[u8], context: &str) -> Option<String> {
        let (key, nonce) = self.expand()?;
        let mut bytes = plaintext.to_vec();
        key.seal_in_place_append_tag(nonce, Aad::from(context), &mut bytes).ok()?;
        Some(base64url(bytes))
    }

    /// Returns `None` if the key, `ciphertext` or `context` differs from that of the encryption.
    pub fn decrypt(self, ciphertext: &str, context: &str) -> Option<Vec<u8>> {
        let (key, nonce) = self.expand()?;
        let mut bytes = from_base64url(ciphertext)?;
        Some(key.open_in_place(nonce, Aad::from(context), &mut bytes).ok()?.to_vec())
    }

    fn expand(self) -> Option<(LessSafeKey, Nonce)> {
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &self.0.0).ok()?);
        Some((key, Nonce::assume_unique_for_key([0; NONCE_LEN])))
    }
}

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

pub fn from_base64url(text: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text).ok()
}

pub fn hex(bytes: impl IntoIterator<Item = u8>) -> String {
    let digits = bytes.into_iter().flat_map(|byte| [byte >> 4, byte]);
    digits.map(|digit| char::from(hex_digit(digit))).collect()
}

/// The digit for the low four bits.
pub const fn hex_digit(bits: u8) -> u8 {
    match bits & 15 {
        digit @ 0..10 => b'0' + digit,
        letter => b'a' + letter - 10,
    }
}

#[expect(clippy::expect_used, reason = "aws-lc aborts by itself when the system has no entropy")]
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system provides randomness");
    bytes
}
