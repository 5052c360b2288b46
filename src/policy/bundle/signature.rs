//! Verifies `.signatures.json`: one JWT, whose payload has the digest of every other file.

use std::collections::BTreeMap;
use std::io;

use aws_lc_rs::signature::{self as aws, ParsedPublicKey, VerificationAlgorithm};
use aws_lc_rs::{digest, hmac};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::archive::normalize_name;
use super::{BundleError, BundleFiles, FileKind, decode_file, parse_document};
use crate::base::crypto::{from_base64url, hex};
use crate::base::names::excerpt;

#[derive(Debug, thiserror::Error)]
pub enum SignatureError {
    #[error("a key is set, but the bundle has no `.signatures.json`")]
    Unsigned,
    #[error("`.signatures.json` must have exactly one JWT, with a list of `files`")]
    Malformed,
    #[error("the signature's algorithm `{0}` does not match the configured key")]
    Algorithm(String),
    #[error("the signature was not made with the configured key")]
    WrongKey,
    #[error("the signature's scope is `{actual}`, but `bundle_scope` is `{expected}`")]
    Scope { actual: String, expected: String },
    #[error("`{0}` is not covered by the signature")]
    FileNotSigned(String),
    #[error("`{0}` is covered by the signature, but missing")]
    FileMissing(String),
    #[error("`{0}` does not match its digest in the signature")]
    DigestMismatch(String),
    #[error("the digest algorithm `{0}` is not supported; use SHA-256, SHA-384 or SHA-512")]
    DigestAlgorithm(String),
}

pub struct Verifier {
    pub key: BundleKey,
    /// Empty for none.
    pub scope: String,
}

/// The config decides the kind of key, so a signature's `alg` cannot make a public key a secret.
pub enum BundleKey {
    Public(SubjectPublicKeyInfoDer<'static>),
    Secret(String),
}

#[derive(Deserialize)]
struct SignaturesFile {
    signatures: Vec<String>,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
}

#[derive(Deserialize)]
struct Payload {
    files: Vec<SignedFile>,
    #[serde(default)]
    scope: String,
}

#[derive(Deserialize)]
struct SignedFile {
    name: String,
    hash: String,
    algorithm: String,
}

impl BundleKey {
    pub fn from_pem(pem: &str) -> Result<Self, String> {
        let key = SubjectPublicKeyInfoDer::from_pem_slice(pem.as_bytes()).map_err(|_| {
            "expected a PEM `PUBLIC KEY`, as `openssl pkey -in KEY -pubout` writes; for an HMAC secret, set `bundle_secret_file`"
        })?;
        Ok(Self::Public(key))
    }

    pub fn from_secret(secret: String) -> Result<Self, String> {
        (!secret.trim().is_empty()).ok_or("the file is empty")?;
        (!secret.contains("-----BEGIN"))
            .ok_or("this is a PEM key, not a secret; set `bundle_key_file`")?;
        Ok(Self::Secret(secret))
    }

    fn verify(
        &self,
        algorithm: &str,
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), SignatureError> {
        let mismatch = || SignatureError::Algorithm(excerpt(algorithm));
        let is_valid = match self {
            Self::Public(der) => {
                let algorithm = find_signature_algorithm(algorithm).ok_or_else(mismatch)?;
                let key = ParsedPublicKey::new(algorithm, der).map_err(|_| mismatch())?;
                key.verify_sig(message, signature).is_ok()
            }
            Self::Secret(secret) => {
                let algorithm = match algorithm {
                    "HS256" => hmac::HMAC_SHA256,
                    "HS384" => hmac::HMAC_SHA384,
                    "HS512" => hmac::HMAC_SHA512,
                    _ => return Err(mismatch()),
                };
                // `--signing-key` takes a file, with its final newline, or the secret itself.
                [secret, secret.trim()].iter().any(|secret| {
                    hmac::verify(&hmac::Key::new(algorithm, secret.as_bytes()), message, signature)
                        .is_ok()
                })
            }
        };
        is_valid.ok_or(SignatureError::WrongKey)
    }
}

impl Verifier {
    /// On success, each JSON or YAML file holds the very text that was hashed, so that no parser
    /// can read a value from it that was not signed.
    pub(super) fn verify(&self, bundle: &mut BundleFiles) -> Result<(), BundleError> {
        let file = bundle.parse_single(FileKind::Signatures)?.ok_or(SignatureError::Unsigned)?;
        let payload = self.verify_token(&file)?;
        let mut signed_files = index_files(payload.files, bundle)?;
        for (name, bytes) in &mut bundle.contents {
            if FileKind::from_name(name) == FileKind::Signatures {
                continue;
            }
            let signed = signed_files
                .remove(name)
                .ok_or_else(|| SignatureError::FileNotSigned(excerpt(name)))?;
            // OPA hashes `data.yml` as bytes.
            if matches!(FileKind::from_name(name), FileKind::Data | FileKind::Manifest)
                && !name.ends_with(".yml")
            {
                *bytes = canonicalize(name, &decode_file(name, bytes)?)?.into_bytes();
            }
            signed.verify(bytes)?;
        }
        // `opa sign` also lists a directory's hidden files, which are not read.
        let is_skipped = |name: &str| {
            bundle.directory_name.is_some() && FileKind::from_name(name) == FileKind::Ignored
        };
        match signed_files.keys().find(|name| !is_skipped(name)) {
            Some(name) => Err(SignatureError::FileMissing(excerpt(name)).into()),
            None => Ok(()),
        }
    }

    fn verify_token(&self, file: &SignaturesFile) -> Result<Payload, SignatureError> {
        let [token] = &file.signatures[..] else { return Err(SignatureError::Malformed) };
        let (message, signature) = token.rsplit_once('.').ok_or(SignatureError::Malformed)?;
        let (header, payload) = message.split_once('.').ok_or(SignatureError::Malformed)?;
        let signature = from_base64url(signature).ok_or(SignatureError::Malformed)?;
        self.key.verify(&decode_part::<Header>(header)?.alg, message.as_bytes(), &signature)?;
        let payload: Payload = decode_part(payload)?;
        if payload.scope != self.scope {
            return Err(SignatureError::Scope {
                actual: excerpt(&payload.scope),
                expected: self.scope.clone(),
            });
        }
        Ok(payload)
    }
}

impl SignedFile {
    fn verify(&self, bytes: &[u8]) -> Result<(), SignatureError> {
        let algorithm = match self.algorithm.as_str() {
            "SHA-256" => &digest::SHA256,
            "SHA-384" => &digest::SHA384,
            "SHA-512" => &digest::SHA512,
            other => return Err(SignatureError::DigestAlgorithm(excerpt(other))),
        };
        let actual = hex(digest::digest(algorithm, bytes).as_ref().iter().copied());
        actual
            .eq_ignore_ascii_case(&self.hash)
            .ok_or_else(|| SignatureError::DigestMismatch(excerpt(&self.name)))
    }
}

/// Indexes the signed files by their path below the bundle's root.
fn index_files(
    files: Vec<SignedFile>,
    bundle: &BundleFiles,
) -> Result<BTreeMap<String, SignedFile>, BundleError> {
    let prefix = find_directory_prefix(&files, bundle).unwrap_or_default().to_owned();
    let entries = files.into_iter().map(|file| {
        Ok((
            normalize_name(file.name.strip_prefix(&prefix).unwrap_or(&file.name).as_bytes())?,
            file,
        ))
    });
    entries.collect()
}

/// `opa sign --bundle DIRECTORY` starts every name with `DIRECTORY` as it was typed. Only a prefix
/// that ends with the directory's own name counts, so signed data cannot be moved to another path.
fn find_directory_prefix<'a>(files: &'a [SignedFile], bundle: &BundleFiles) -> Option<&'a str> {
    let directory_name = bundle.directory_name.as_deref()?;
    let first_name =
        &files.iter().find(|file| FileKind::from_name(&file.name) == FileKind::Module)?.name;
    if bundle.contents.contains_key(first_name) {
        return None;
    }
    let mut splits = first_name.match_indices('/').map(|(index, _)| first_name.split_at(index + 1));
    let (prefix, _) = splits.find(|(prefix, rest)| {
        prefix.rsplit('/').nth(1) == Some(directory_name) && bundle.contents.contains_key(*rest)
    })?;
    files.iter().all(|file| file.name.starts_with(prefix)).then_some(prefix)
}

fn decode_part<T: DeserializeOwned>(part: &str) -> Result<T, SignatureError> {
    from_base64url(part)
        .and_then(|json| serde_json::from_slice(&json).ok())
        .ok_or(SignatureError::Malformed)
}

fn find_signature_algorithm(name: &str) -> Option<&'static dyn VerificationAlgorithm> {
    Some(match name {
        "RS256" => &aws::RSA_PKCS1_2048_8192_SHA256,
        "RS384" => &aws::RSA_PKCS1_2048_8192_SHA384,
        "RS512" => &aws::RSA_PKCS1_2048_8192_SHA512,
        "PS256" => &aws::RSA_PSS_2048_8192_SHA256,
        "PS384" => &aws::RSA_PSS_2048_8192_SHA384,
        "PS512" => &aws::RSA_PSS_2048_8192_SHA512,
        "ES256" => &aws::ECDSA_P256_SHA256_FIXED,
        "ES384" => &aws::ECDSA_P384_SHA384_FIXED,
        "ES512" => &aws::ECDSA_P521_SHA512_FIXED,
        "EdDSA" => &aws::ED25519,
        _ => return None,
    })
}

/// Returns the text that OPA hashes for a JSON or YAML file: compact JSON with sorted keys, in
/// which numbers keep their digits.
fn canonicalize(name: &str, text: &str) -> Result<String, BundleError> {
    let to_error = |error: serde_json::Error| BundleError::Syntax {
        name: name.to_owned(),
        cause: error.to_string(),
    };
    let converted;
    let json = match serde_json::from_str::<&RawValue>(text) {
        Err(_) if name.ends_with(".yaml") => {
            converted = convert_to_json(&parse_document(name, text)?).map_err(to_error)?;
            &converted
        }
        result => result.map_err(to_error)?,
    };
    let mut output = String::with_capacity(text.len());
    write_canonical(json, MAX_DEPTH, &mut output).map_err(to_error)?;
    Ok(output)
}

/// OPA converts YAML to JSON with Go's encoder, which writes floats as JavaScript does.
fn convert_to_json(document: &serde_json::Value) -> serde_json::Result<Box<RawValue>> {
    struct GoFormatter;
    impl serde_json::ser::Formatter for GoFormatter {
        fn write_f64<W: ?Sized + io::Write>(
            &mut self,
            writer: &mut W,
            value: f64,
        ) -> io::Result<()> {
            writer.write_all(ryu_js::Buffer::new().format(value).as_bytes())
        }
    }
    let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), GoFormatter);
    document.serialize(&mut serializer)?;
    serde_json::from_slice(&serializer.into_inner())
}

fn write_canonical(
    value: &RawValue,
    remaining_depth: usize,
    output: &mut String,
) -> serde_json::Result<()> {
    let text = value.get();
    let remaining_depth = remaining_depth.checked_sub(1).ok_or_else(|| {
        serde_json::Error::custom(format!("more than {MAX_DEPTH} levels of nesting"))
    })?;
    match text.bytes().next() {
        Some(b'{') => {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
            output.push('{');
            for (index, (key, member)) in members.iter().enumerate() {
                output.extend((index > 0).then_some(','));
                write_string(key, output)?;
                output.push(':');
                write_canonical(member, remaining_depth, output)?;
            }
            output.push('}');
        }
        Some(b'[') => {
            output.push('[');
            for (index, item) in serde_json::from_str::<Vec<&RawValue>>(text)?.iter().enumerate() {
                output.extend((index > 0).then_some(','));
                write_canonical(item, remaining_depth, output)?;
            }
            output.push(']');
        }
        Some(b'"') => write_string(&serde_json::from_str::<String>(text)?, output)?,
        _ => output.push_str(text),
    }
    Ok(())
}

/// Go's encoder also escapes the line separator and the paragraph separator.
fn write_string(text: &str, output: &mut String) -> serde_json::Result<()> {
    let quoted = serde_json::to_string(text)?;
    output.push_str(&quoted.replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029"));
    Ok(())
}

const MAX_DEPTH: usize = 128;
