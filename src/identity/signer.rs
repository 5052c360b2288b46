//! A private key that signs tokens and proofs.

use std::path::Path;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self as aws, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use aws_lc_rs::{error::Unspecified, rsa};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::base::clock::Time;
use crate::base::crypto::{Digest, base64url, random};
use crate::base::files::read_text;
use crate::base::json::Json;
use crate::base::tls::private_key;
use crate::identity::jws::{self, Algorithm};

pub struct Signer {
    algorithm: Algorithm,
    pair: Pair,
    der: Vec<u8>,
    jwk: Value,
    thumbprint: Digest,
}

enum Pair {
    Ecdsa(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
    Rsa(RsaKeyPair, &'static dyn aws::RsaEncoding),
}

impl Signer {
    pub fn generate(algorithm: Algorithm) -> Result<Self, String> {
        let der = match (curve(algorithm), algorithm) {
            (Some(curve), _) => EcdsaKeyPair::generate(curve)
                .and_then(|pair| Ok(pair.to_pkcs8v1()?.as_ref().to_vec())),
            (None, Algorithm::EdDsa) => {
                Ed25519KeyPair::generate().and_then(|pair| Ok(pair.to_pkcs8v1()?.as_ref().to_vec()))
            }
            (None, _) => RsaKeyPair::generate(rsa::KeySize::Rsa2048)
                .and_then(|pair| Ok(pair.as_der()?.as_ref().to_vec())),
        };
        der.ok()
            .and_then(|der| Self::from_der(&der, algorithm))
            .ok_or("cannot generate a key".into())
    }

    /// Reads a PEM key. An RSA key signs with RS256.
    pub fn read(path: &Path) -> Result<Self, String> {
        let key = private_key(&read_text(path)?)
            .map_err(|cause| format!("`{}`: {cause}", path.display()))?;
        let mut algorithms = Algorithm::NAMES.iter().filter_map(|name| Algorithm::from_word(name));
        let signer = algorithms.find_map(|algorithm| Self::from_der(key.secret_der(), algorithm));
        signer.ok_or_else(|| {
            format!("`{}` is not a P-256, P-384, P-521, Ed25519 or RSA key", path.display())
        })
    }

    pub fn from_der(der: &[u8], algorithm: Algorithm) -> Option<Self> {
        let rsa = |encoding| {
            Some(Pair::Rsa(
                RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der)).ok()?,
                encoding,
            ))
        };
        let pair = match algorithm {
            Algorithm::Es256 | Algorithm::Es384 | Algorithm::Es512 => {
                Pair::Ecdsa(EcdsaKeyPair::from_private_key_der(curve(algorithm)?, der).ok()?)
            }
            Algorithm::EdDsa => Pair::Ed25519(Ed25519KeyPair::from_pkcs8(der).ok()?),
            Algorithm::Rs256 => rsa(&aws::RSA_PKCS1_SHA256)?,
            Algorithm::Rs384 => rsa(&aws::RSA_PKCS1_SHA384)?,
            Algorithm::Rs512 => rsa(&aws::RSA_PKCS1_SHA512)?,
            Algorithm::Ps256 => rsa(&aws::RSA_PSS_SHA256)?,
            Algorithm::Ps384 => rsa(&aws::RSA_PSS_SHA384)?,
            Algorithm::Ps512 => rsa(&aws::RSA_PSS_SHA512)?,
        };
        let (kty, crv) = algorithm.key_type();
        let jwk = match &pair {
            Pair::Ecdsa(pair) => {
                let point = pair.public_key().as_ref().get(1..)?;
                let (x, y) = point.split_at(point.len() / 2);
                json!({"kty": kty, "crv": crv, "x": base64url(x), "y": base64url(y)})
            }
            Pair::Ed25519(pair) => {
                json!({"kty": kty, "crv": crv, "x": base64url(pair.public_key())})
            }
            Pair::Rsa(pair, _) => {
                let parts = rsa::PublicKeyComponents::<Vec<u8>>::from(pair.public_key());
                json!({"kty": kty, "n": base64url(parts.n), "e": base64url(parts.e)})
            }
        };
        let thumbprint = jws::thumbprint(&Json::parse(jwk.to_string().as_bytes()).ok()?)?;
        Some(Self { algorithm, pair, der: der.to_vec(), jwk, thumbprint })
    }

    /// The PKCS #8 form of a generated key.
    pub fn pem(&self) -> String {
        let encoded = BASE64_STANDARD.encode(&self.der);
        let lines: Vec<_> = encoded.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        format!("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n", lines.join("\n"))
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    pub fn thumbprint(&self) -> Digest {
        self.thumbprint
    }

    /// The key as an issuer's key set lists it.
    pub fn published(&self) -> Value {
        merged(
            self.jwk.clone(),
            json!({"kid": self.thumbprint.to_string(), "alg": self.algorithm, "use": "sig"}),
        )
    }

    pub fn token_header(&self) -> Value {
        json!({"typ": "at+jwt", "alg": self.algorithm, "kid": self.thumbprint.to_string()})
    }

    pub fn proof_header(&self) -> Value {
        json!({"typ": "dpop+jwt", "alg": self.algorithm, "jwk": self.jwk})
    }

    pub fn sign(&self, header: &Value, claims: &Value) -> Result<String, String> {
        self.sign_text(&header.to_string(), &claims.to_string())
    }

    /// Signs the two parts as they are written, well-formed or not.
    pub fn sign_text(&self, header: &str, claims: &str) -> Result<String, String> {
        let signed = format!("{}.{}", base64url(header), base64url(claims));
        let signature = self.signature(signed.as_bytes()).map_err(|Unspecified| "cannot sign")?;
        Ok(format!("{signed}.{}", base64url(signature)))
    }

    fn signature(&self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        match &self.pair {
            Pair::Ecdsa(pair) => Ok(pair.sign(&SystemRandom::new(), message)?.as_ref().to_vec()),
            Pair::Ed25519(pair) => Ok(pair.try_sign(message)?.as_ref().to_vec()),
            Pair::Rsa(pair, encoding) => {
                let mut signature = vec![0; pair.public_modulus_len()];
                pair.sign(*encoding, &SystemRandom::new(), message, &mut signature)
                    .map(|()| signature)
            }
        }
    }
}

/// The claims of a fresh DPoP proof.
pub fn proof_claims(method: &str, url: &str, token: &str, nonce: Option<&str>, now: Time) -> Value {
    let claims = json!({
        "jti": base64url(random::<16>()), "htm": method, "htu": url, "iat": now.unix(),
        "ath": Digest::of(token.as_bytes()).to_string(),
    });
    merged(claims, json!({"nonce": nonce}))
}

/// `base` with the members of `changes` set, and those that are null there removed.
pub fn merged(mut base: Value, changes: Value) -> Value {
    if let (Value::Object(base), Value::Object(changes)) = (&mut base, changes) {
        for (key, value) in changes {
            drop(if value.is_null() { base.remove(&key) } else { base.insert(key, value) });
        }
    }
    base
}

fn curve(algorithm: Algorithm) -> Option<&'static aws::EcdsaSigningAlgorithm> {
    match algorithm {
        Algorithm::Es256 => Some(&aws::ECDSA_P256_SHA256_FIXED_SIGNING),
        Algorithm::Es384 => Some(&aws::ECDSA_P384_SHA384_FIXED_SIGNING),
        Algorithm::Es512 => Some(&aws::ECDSA_P521_SHA512_FIXED_SIGNING),
        _ => None,
    }
}
