//! Compact JWS and public JWKs over aws-lc, for access tokens and proofs alike.

use aws_lc_rs::signature::{
    self as aws, ParsedPublicKey, RsaPublicKeyComponents, VerificationAlgorithm,
};

use crate::base::crypto::{Digest, from_base64url};
use crate::base::json::Json;
use crate::base::values::words;

/// A JWT cut into its parts. Nothing about it is verified yet.
pub struct Jws<'a> {
    pub header: &'a str,
    pub payload: Vec<u8>,
    signed: &'a str,
    signature: Vec<u8>,
}

impl<'a> Jws<'a> {
    pub fn split(text: &'a str) -> Result<Self, &'static str> {
        (text.len() <= MAX_BYTES).ok_or("longer than 32 KiB")?;
        let parts = text
            .rsplit_once('.')
            .and_then(|(signed, signature)| Some((signed, signed.split_once('.')?, signature)));
        let (signed, (header, payload), signature) = parts.ok_or("it does not have three parts")?;
        let decoded = from_base64url(payload).zip(from_base64url(signature));
        let (payload, signature) = decoded.ok_or("it is not three parts of unpadded base64url")?;
        Ok(Self { header, payload, signed, signature })
    }

    pub fn read_header(&self) -> Result<Json<'static>, &'static str> {
        let bytes = from_base64url(self.header).ok_or("its header is not unpadded base64url")?;
        let header = object(&bytes).ok_or("its header is not a JSON object with distinct keys")?;
        // RFC 7515 section 4.1.11: we know no extension, so any critical one is refused.
        header.get("crit").is_none().ok_or("its header has `crit`")?;
        Ok(header.owned())
    }

    pub fn is_signed_by(&self, key: &ParsedPublicKey) -> bool {
        key.verify_sig(self.signed.as_bytes(), &self.signature).is_ok()
    }
}

/// Whether the text is three parts of which the first is a JSON object, as in a JWT.
pub fn looks_signed(text: &str) -> bool {
    let header = text.split('.').next().and_then(from_base64url).unwrap_or_default();
    text.split('.').count() == 3 && header.trim_ascii_start().starts_with(b"{")
}

pub fn object(bytes: &[u8]) -> Option<Json<'_>> {
    Json::parse(bytes).ok().filter(Json::is_object)
}

/// Whether a `typ` header names the media type `name`, by RFC 7515 section 4.1.9.
pub fn is_type(typ: &str, name: &str) -> bool {
    let typ = typ.to_ascii_lowercase();
    typ.strip_prefix("application/").unwrap_or(&typ) == name
}

words! {
    Algorithm {
        Es256 = "ES256",
        Es384 = "ES384",
        Es512 = "ES512",
        EdDsa = "EdDSA",
        Rs256 = "RS256",
        Rs384 = "RS384",
        Rs512 = "RS512",
        Ps256 = "PS256",
        Ps384 = "PS384",
        Ps512 = "PS512",
    }
}

impl Algorithm {
    /// Every accepted `alg`, as challenges and metadata list them.
    pub const NAMES: [&str; 11] = [
        "ES256", "ES384", "ES512", "EdDSA", "Ed25519", "RS256", "RS384", "RS512", "PS256", "PS384",
        "PS512",
    ];

    pub fn named(name: &str) -> Option<Self> {
        // RFC 9864 gave EdDSA over this curve a name of its own.
        Self::from_word(name).or((name == "Ed25519").then_some(Self::EdDsa))
    }

    /// The `kty` and `crv` of this algorithm's keys.
    pub const fn key_type(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::Es256 => ("EC", Some("P-256")),
            Self::Es384 => ("EC", Some("P-384")),
            Self::Es512 => ("EC", Some("P-521")),
            Self::EdDsa => ("OKP", Some("Ed25519")),
            Self::Rs256 | Self::Rs384 | Self::Rs512 | Self::Ps256 | Self::Ps384 | Self::Ps512 => {
                ("RSA", None)
            }
        }
    }

    /// The key that a JWK describes, if it is a sound one for this algorithm.
    pub fn public_key(self, jwk: &Json<'_>) -> Option<ParsedPublicKey> {
        let (kty, curve) = self.key_type();
        if jwk.str_at("kty")? != kty || curve.is_some_and(|curve| jwk.str_at("crv") != Some(curve))
        {
            return None;
        }
        let bytes = |member| from_base64url(jwk.str_at(member)?.trim_end_matches('='));
        let rsa = |parameters| {
            // Java writes the modulus with a leading zero.
            let unsigned = |member| {
                Some(bytes(member)?.into_iter().skip_while(|&byte| byte == 0).collect::<Vec<_>>())
            };
            let (n, e) = (unsigned("n")?, unsigned("e")?);
            let bits = n.len() * 8 - n.first()?.leading_zeros() as usize;
            (2048..=8192)
                .contains(&bits)
                .then(|| RsaPublicKeyComponents { n, e }.to_parsed_public_key(parameters).ok())?
        };
        let point = |algorithm: &'static dyn VerificationAlgorithm, width| {
            let coordinate = |member| bytes(member).filter(|coordinate| coordinate.len() == width);
            ParsedPublicKey::new(algorithm, [vec![4], coordinate("x")?, coordinate("y")?].concat())
                .ok()
        };
        match self {
            Self::Es256 => point(&aws::ECDSA_P256_SHA256_FIXED, 32),
            Self::Es384 => point(&aws::ECDSA_P384_SHA384_FIXED, 48),
            Self::Es512 => point(&aws::ECDSA_P521_SHA512_FIXED, 66),
            Self::EdDsa => {
                ParsedPublicKey::new(&aws::ED25519, bytes("x").filter(|x| x.len() == 32)?).ok()
            }
            Self::Rs256 => rsa(&aws::RSA_PKCS1_2048_8192_SHA256),
            Self::Rs384 => rsa(&aws::RSA_PKCS1_2048_8192_SHA384),
            Self::Rs512 => rsa(&aws::RSA_PKCS1_2048_8192_SHA512),
            Self::Ps256 => rsa(&aws::RSA_PSS_2048_8192_SHA256),
            Self::Ps384 => rsa(&aws::RSA_PSS_2048_8192_SHA384),
            Self::Ps512 => rsa(&aws::RSA_PSS_2048_8192_SHA512),
        }
    }
}

/// RFC 7638.
pub fn thumbprint(jwk: &Json<'_>) -> Option<Digest> {
    let members: &[&str] = match jwk.str_at("kty")? {
        "EC" => &["crv", "kty", "x", "y"],
        "OKP" => &["crv", "kty", "x"],
        "RSA" => &["e", "kty", "n"],
        _ => return None,
    };
    let members = members.iter().map(|&name| Some((name.into(), Json::text(jwk.str_at(name)?))));
    Some(Digest::of(Json::Object(members.collect::<Option<_>>()?).canonical().as_bytes()))
}

pub fn has_private_part(jwk: &Json<'_>) -> bool {
    ["d", "p", "q", "dp", "dq", "qi", "oth", "k"].iter().any(|member| jwk.get(member).is_some())
}

const MAX_BYTES: usize = 32 << 10;
