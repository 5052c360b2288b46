//! `io.jwt.*`. A nested token (`cty: JWT`) fails, and only HMAC keys can sign.

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{self as aws, ParsedPublicKey, VerificationAlgorithm};
use regorus::Value;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use rustls::server::ParsedCertificate;

use super::encoding::{decode_base64url, unmarshal};
use super::formatting::marshal;
use super::time::get_current_time;
use super::{Builtin, as_strings, builtin};
use crate::base::crypto::{base64url, hex};
use crate::base::json::Json;
use crate::identity::jws::Algorithm;
use crate::policy::rego::number::{self, format_number};
use crate::policy::rego::value::{as_str, iterate_fields, iterate_items};

pub const BUILTINS: &[Builtin] = &[
    builtin("io.jwt.decode", 1, |arguments| {
        let token = Token::parse(as_str(arguments.first()?)?)?;
        let payload = token.parse_payload()?;
        Some(vec![token.header, payload, hex(token.signature).into()].into())
    }),
    builtin("io.jwt.decode_verify", 2, decode_verify),
    builtin("io.jwt.verify_hs256", 2, |arguments| verify_with_secret(arguments, "HS256")),
    builtin("io.jwt.verify_hs384", 2, |arguments| verify_with_secret(arguments, "HS384")),
    builtin("io.jwt.verify_hs512", 2, |arguments| verify_with_secret(arguments, "HS512")),
    builtin("io.jwt.verify_rs256", 2, |arguments| verify_with_keys(arguments, "RS256")),
    builtin("io.jwt.verify_rs384", 2, |arguments| verify_with_keys(arguments, "RS384")),
    builtin("io.jwt.verify_rs512", 2, |arguments| verify_with_keys(arguments, "RS512")),
    builtin("io.jwt.verify_ps256", 2, |arguments| verify_with_keys(arguments, "PS256")),
    builtin("io.jwt.verify_ps384", 2, |arguments| verify_with_keys(arguments, "PS384")),
    builtin("io.jwt.verify_ps512", 2, |arguments| verify_with_keys(arguments, "PS512")),
    builtin("io.jwt.verify_es256", 2, |arguments| verify_with_keys(arguments, "ES256")),
    builtin("io.jwt.verify_es384", 2, |arguments| verify_with_keys(arguments, "ES384")),
    builtin("io.jwt.verify_es512", 2, |arguments| verify_with_keys(arguments, "ES512")),
    builtin("io.jwt.verify_eddsa", 2, |arguments| verify_with_keys(arguments, "EdDSA")),
    builtin("io.jwt.encode_sign", 3, |arguments| {
        let [header, payload @ Value::Object(_), key] = arguments else { return None };
        sign([&marshal(header)?, &marshal(payload)?, &marshal(key)?])
    }),
    builtin("io.jwt.encode_sign_raw", 3, |arguments| sign(as_strings(arguments)?)),
];

struct Token<'a> {
    header: Value,
    encoded_payload: &'a str,
    signing_input: &'a str,
    signature: Vec<u8>,
}

impl<'a> Token<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (signing_input, signature) = text.rsplit_once('.')?;
        let (header, encoded_payload) = signing_input.split_once('.')?;
        let header = parse_object(header)?;
        let is_optional_string = |name| matches!(header[name], Value::String(_) | Value::Undefined);
        let is_supported = !encoded_payload.contains('.')
            && ["alg", "kid", "typ", "cty"].into_iter().all(is_optional_string)
            && ["enc", "crit"].into_iter().all(|name| header[name] == Value::Undefined)
            && !as_str(&header["cty"]).is_some_and(|cty| cty.eq_ignore_ascii_case("JWT"));
        let signature = decode_base64url(signature).filter(|_| is_supported)?;
        Some(Self { header, encoded_payload, signing_input, signature })
    }

    fn parse_payload(&self) -> Option<Value> {
        parse_object(self.encoded_payload)
    }

    fn get_header(&self, name: &str) -> &str {
        as_str(&self.header[name]).unwrap_or_default()
    }

    fn has_valid_mac(&self, secret: &[u8], algorithm: &str) -> bool {
        find_hmac_algorithm(algorithm).is_some_and(|algorithm| {
            let key = hmac::Key::new(algorithm, secret);
            hmac::verify(&key, self.signing_input.as_bytes(), &self.signature).is_ok()
        })
    }

    /// Returns `None` if OPA might accept a signature that cannot be verified here.
    fn has_valid_signature(&self, keys: &[Key<'_>], algorithm: &str) -> Option<bool> {
        let key_id = self.get_header("kid");
        if let Some(key) = keys.iter().find(|key| !key_id.is_empty() && key.get("kid") == key_id) {
            return key.verify(self, algorithm);
        }
        let mut result = Some(false);
        for key in keys.iter().filter(|key| ["", self.get_header("alg")].contains(&key.get("alg")))
        {
            match key.verify(self, algorithm) {
                Some(true) => return Some(true),
                Some(false) => {}
                None => result = None,
            }
        }
        result
    }
}

fn parse_object(encoded: &str) -> Option<Value> {
    unmarshal(&decode_base64url(encoded)?).filter(|value| value.as_object().is_ok())
}

fn find_hmac_algorithm(name: &str) -> Option<hmac::Algorithm> {
    match name {
        "HS256" => Some(hmac::HMAC_SHA256),
        "HS384" => Some(hmac::HMAC_SHA384),
        "HS512" => Some(hmac::HMAC_SHA512),
        _ => None,
    }
}

enum Key<'a> {
    Jwk(Json<'a>),
    /// A DER-encoded SubjectPublicKeyInfo.
    Der(Vec<u8>),
}

impl<'a> Key<'a> {
    /// Parses a PEM certificate, a PEM public key, a JWK or a JWK set.
    fn parse_all(text: &'a str) -> Option<Vec<Self>> {
        if text.contains("-----BEGIN") {
            let is_one_block = text.matches("-----BEGIN").count() == 1
                && text
                    .strip_suffix('\n')
                    .unwrap_or(text)
                    .trim_end_matches('\r')
                    .ends_with("-----");
            let der = match CertificateDer::from_pem_slice(text.as_bytes()) {
                Ok(der) => ParsedCertificate::try_from(&der).ok()?.subject_public_key_info(),
                Err(_) => SubjectPublicKeyInfoDer::from_pem_slice(text.as_bytes()).ok()?,
            };
            return is_one_block.then(|| vec![Self::Der(der.to_vec())]);
        }
        let mut document = Json::parse(text.as_bytes()).ok()?;
        let jwks = match document.take("keys") {
            Some(Json::Array(jwks)) => jwks,
            Some(_) => return None,
            None => vec![document],
        };
        jwks.iter().all(has_key_material).then_some(())?;
        let is_known = |name: &str| {
            name.is_empty()
                || Algorithm::from_word(name).is_some()
                || find_hmac_algorithm(name).is_some()
        };
        Some(jwks.into_iter().map(Self::Jwk).filter(|key| is_known(key.get("alg"))).collect())
    }

    fn get(&self, member: &str) -> &str {
        if let Self::Jwk(jwk) = self { jwk.str_at(member).unwrap_or_default() } else { "" }
    }

    fn parse_for(&self, algorithm: Algorithm) -> Option<ParsedPublicKey> {
        let parameters: &'static dyn VerificationAlgorithm = match algorithm {
            Algorithm::Es256 => &aws::ECDSA_P256_SHA256_FIXED,
            Algorithm::Es384 => &aws::ECDSA_P384_SHA384_FIXED,
            Algorithm::Es512 => &aws::ECDSA_P521_SHA512_FIXED,
            Algorithm::EdDsa => &aws::ED25519,
            Algorithm::Rs256 => &aws::RSA_PKCS1_2048_8192_SHA256,
            Algorithm::Rs384 => &aws::RSA_PKCS1_2048_8192_SHA384,
            Algorithm::Rs512 => &aws::RSA_PKCS1_2048_8192_SHA512,
            Algorithm::Ps256 => &aws::RSA_PSS_2048_8192_SHA256,
            Algorithm::Ps384 => &aws::RSA_PSS_2048_8192_SHA384,
            Algorithm::Ps512 => &aws::RSA_PSS_2048_8192_SHA512,
        };
        match self {
            Self::Jwk(jwk) => algorithm.public_key(jwk),
            Self::Der(der) => ParsedPublicKey::new(parameters, der).ok(),
        }
    }

    /// Returns the `kty` of the key.
    fn find_type(&self) -> Option<&str> {
        if let Self::Jwk(jwk) = self {
            return jwk.str_at("kty");
        }
        [Algorithm::Rs256, Algorithm::Es256, Algorithm::Es384, Algorithm::Es512, Algorithm::EdDsa]
            .into_iter()
            .find(|algorithm| self.parse_for(*algorithm).is_some())
            .map(|algorithm| algorithm.key_type().0)
    }

    fn verify(&self, token: &Token<'_>, algorithm_name: &str) -> Option<bool> {
        // OPA treats a private key differently in each builtin.
        let key_type = self.find_type().filter(|_| self.get("d").is_empty())?;
        let Some(algorithm) = Algorithm::from_word(algorithm_name) else {
            let secret = decode_base64url(self.get("k"))?;
            return Some(key_type == "oct" && token.has_valid_mac(&secret, algorithm_name));
        };
        if key_type != algorithm.key_type().0 {
            return Some(false);
        }
        let key = self.parse_for(algorithm)?;
        if key.verify_sig(token.signing_input.as_bytes(), &token.signature).is_ok() {
            return Some(true);
        }
        // OPA also accepts short RSA keys, any PSS salt length and padded ECDSA integers.
        let is_certain = match (algorithm, token.signature.len()) {
            (Algorithm::Rs256 | Algorithm::Rs384 | Algorithm::Rs512, length) => length >= 256,
            (Algorithm::Es256, 64) | (Algorithm::Es384, 96) | (Algorithm::Es512, 132) => true,
            (algorithm, _) => algorithm == Algorithm::EdDsa,
        };
        is_certain.then_some(false)
    }
}

/// OPA fails if any key of a set is malformed.
fn has_key_material(jwk: &Json<'_>) -> bool {
    let members: &[&str] = match jwk.str_at("kty") {
        Some("RSA") => &["n", "e"],
        Some("EC") => &["x", "y"],
        Some("OKP") => &["x"],
        Some("oct") => &["k"],
        _ => return false,
    };
    let is_encoded = |member: &&str| {
        jwk.str_at(member).and_then(decode_base64url).is_some_and(|bytes| !bytes.is_empty())
    };
    members.iter().all(is_encoded)
}

fn verify_with_secret(arguments: &[Value], algorithm: &str) -> Option<Value> {
    let [token, secret] = as_strings(arguments)?;
    Some(Token::parse(token)?.has_valid_mac(secret.as_bytes(), algorithm).into())
}

fn verify_with_keys(arguments: &[Value], algorithm: &str) -> Option<Value> {
    let [token, keys] = as_strings(arguments)?;
    Some(Token::parse(token)?.has_valid_signature(&Key::parse_all(keys)?, algorithm)?.into())
}

fn decode_verify(arguments: &[Value]) -> Option<Value> {
    let [Value::String(token), constraints @ Value::Object(_)] = arguments else { return None };
    for (name, constraint) in iterate_fields(constraints) {
        match (as_str(name)?, constraint) {
            ("cert" | "secret" | "alg" | "iss" | "aud", Value::String(_)) => {}
            ("time", Value::Number(_)) if number::compare(constraint, &0_i64.into()).is_ge() => {}
            _ => return None,
        }
    }
    let token = Token::parse(token)?;
    let algorithm = token.get_header("alg");
    let get_constraint = |name| as_str(&constraints[name]).unwrap_or_default();
    let is_signed = match (as_str(&constraints["cert"]), get_constraint("secret")) {
        (Some(keys), "") => token.has_valid_signature(&Key::parse_all(keys)?, algorithm)?,
        (None, secret) if !secret.is_empty() => token.has_valid_mac(secret.as_bytes(), algorithm),
        _ => return None,
    };
    if is_signed && ["", algorithm].contains(&get_constraint("alg")) {
        let payload = token.parse_payload()?;
        if satisfies_constraints(&payload, constraints)? {
            return Some(vec![true.into(), token.header, payload].into());
        }
    }
    Some(vec![false.into(), Value::new_object(), Value::new_object()].into())
}

fn satisfies_constraints(payload: &Value, constraints: &Value) -> Option<bool> {
    let [issuer, audience] =
        ["iss", "aud"].map(|name| as_str(&constraints[name]).unwrap_or_default());
    let has_audience = match &payload["aud"] {
        Value::Undefined => audience.is_empty(),
        list @ Value::Array(_) => iterate_items(list).any(|item| as_str(item) == Some(audience)),
        single => as_str(single) == Some(audience),
    };
    if !has_audience || !issuer.is_empty() && as_str(&payload["iss"]) != Some(issuer) {
        return Some(false);
    }
    let nanoseconds = match &constraints["time"] {
        Value::Undefined => get_current_time()?,
        time => time.clone(),
    };
    let now = Value::from(format_number(&nanoseconds)?.parse::<f64>().ok()? / 1e9);
    let is_before = |claim| match &payload[claim] {
        Value::Undefined => Some(None),
        time @ Value::Number(_) => Some(Some(number::compare(&now, time).is_lt())),
        _ => None,
    };
    Some(is_before("exp")? != Some(false) && is_before("nbf")? != Some(true))
}

fn sign([header, payload, key]: [&str; 3]) -> Option<Value> {
    let (header_fields, key) = (unmarshal(header.as_bytes())?, unmarshal(key.as_bytes())?);
    let algorithm = find_hmac_algorithm(as_str(&header_fields["alg"])?)?;
    if as_str(&header_fields["typ"]).is_none_or(|typ| typ == "JWT") {
        unmarshal(payload.as_bytes())?;
    }
    let secret = decode_base64url(as_str(&key["k"]).filter(|_| key["kty"] == "oct".into())?)?;
    let signing_input = format!("{}.{}", base64url(header), base64url(payload));
    let signature = hmac::sign(&hmac::Key::new(algorithm, &secret), signing_input.as_bytes());
    (!secret.is_empty()).then(|| format!("{signing_input}.{}", base64url(signature)).into())
}
