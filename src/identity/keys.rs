//! An issuer's published keys. Each is judged alone, so one odd key spoils nothing.

use aws_lc_rs::signature::ParsedPublicKey;
use serde::{Deserialize, Serialize};

use super::jws::{Algorithm, thumbprint};
use crate::base::Set;
use crate::base::crypto::Digest;
use crate::base::json::Json;
use crate::base::names::glob;

#[derive(Default)]
pub struct KeySet {
    keys: Vec<Key>,
    marks: Set<KeyMark>,
}

/// Tells one of an issuer's keys from its others, in any process.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyMark(u64);

/// A key that names no `alg` stands here once for each algorithm that it fits.
struct Key {
    id: Option<String>,
    algorithm: Algorithm,
    mark: KeyMark,
    public: ParsedPublicKey,
}

impl KeySet {
    pub fn parse(bytes: &[u8], issuer: &str) -> Result<Self, String> {
        if bytes.trim_ascii_start().starts_with(b"-----") {
            return Err("this is PEM; save the JSON that the issuer's `jwks_uri` serves".into());
        }
        let document = Json::parse(bytes)
            .map_err(|error| format!("the key set is not valid JSON: {error}"))?;
        let jwks = match document.get("keys") {
            Some(keys) => keys.items(),
            None if document.get("kty").is_some() => std::slice::from_ref(&document),
            None => return Err("the key set has no `keys` list".into()),
        };
        (jwks.len() <= MAX_KEYS)
            .ok_or_else(|| format!("the key set has more than {MAX_KEYS} keys"))?;
        let keys: Vec<_> =
            jwks.iter().filter(|jwk| verifies_for(jwk, issuer)).flat_map(Key::all_of).collect();
        // An empty list withdraws every key. A list of only unusable keys is more likely a fault.
        let is_withdrawal =
            matches!(document.get("keys"), Some(Json::Array(jwks)) if jwks.is_empty());
        (is_withdrawal || !keys.is_empty()).ok_or("the key set has no usable key: one for signatures, of type EC, Ed25519, or RSA with 2048 bits or more")?;
        Ok(Self { marks: keys.iter().map(|key| key.mark).collect(), keys })
    }

    pub fn candidates<'s>(
        &'s self,
        id: Option<&'s str>,
        algorithm: Algorithm,
    ) -> impl Iterator<Item = (&'s ParsedPublicKey, KeyMark)> {
        let fits = move |key: &&Key| {
            key.algorithm == algorithm
                && id.zip(key.id.as_deref()).is_none_or(|(wanted, own)| wanted == own)
        };
        self.keys.iter().filter(fits).take(MAX_TRIED).map(|key| (&key.public, key.mark))
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn has_id(&self, id: &str) -> bool {
        self.keys.iter().any(|key| key.id.as_deref() == Some(id))
    }

    pub fn has(&self, mark: KeyMark) -> bool {
        self.marks.contains(&mark)
    }
}

impl Key {
    fn all_of(jwk: &Json<'_>) -> Vec<Self> {
        let algorithms = Algorithm::NAMES.iter().filter_map(|name| Algorithm::from_word(name));
        let stated = jwk.str_at("alg").map(Algorithm::named);
        let algorithms =
            algorithms.filter(|&algorithm| stated.is_none_or(|stated| stated == Some(algorithm)));
        let key = |algorithm: Algorithm| {
            let (public, id) = (algorithm.public_key(jwk)?, jwk.str_at("kid"));
            let names = [algorithm.as_str(), &thumbprint(jwk)?.to_string(), id.unwrap_or_default()];
            let mark = KeyMark(u64::from_be_bytes(*Digest::of_parts(names).0.first_chunk()?));
            Some(Self { id: id.map(str::to_owned), algorithm, mark, public })
        };
        algorithms.filter_map(key).collect()
    }
}

fn verifies_for(jwk: &Json<'_>, issuer: &str) -> bool {
    let may_verify = |operations: &Json<'_>| {
        operations.items().iter().any(|name| name.as_str() == Some("verify"))
    };
    jwk.str_at("use").is_none_or(|purpose| purpose == "sig")
        && jwk.get("key_ops").is_none_or(may_verify)
        // Entra ID publishes keys for several issuers in one set.
        && jwk.str_at("issuer").is_none_or(|own| glob(&own.replace("{tenantid}", "*"), issuer))
}

const MAX_KEYS: usize = 500;
/// A token without `kid` costs at most this many verifications.
const MAX_TRIED: usize = 8;
