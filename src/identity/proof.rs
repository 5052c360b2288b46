//! The checks of RFC 9449 section 4.3 that need no state. The ledger judges freshness and reuse.

use std::sync::OnceLock;

use aws_lc_rs::signature::ParsedPublicKey;
use url::Url;

use super::claims;
use super::jws::{self, Algorithm, Jws};
use crate::base::clock::{SKEW, Time};
use crate::base::crypto::Digest;
use crate::base::json::Json;
use crate::call::uri;
use crate::denial::{Denial, Reason};

/// What a proof must say to fit this request.
pub struct Expected<'a> {
    pub method: &'a str,
    pub url: &'a str,
    pub token: Option<Digest>,
    pub key: Digest,
}

#[derive(Debug)]
pub struct Proof {
    pub id: String,
    pub issued_at: i64,
    pub nonce: Option<String>,
    not_before: Option<i64>,
    expires: Option<i64>,
}

impl Proof {
    /// `known` keeps the first good header for one token, as clients repeat it in every proof.
    pub fn verify(
        text: &str,
        expected: &Expected<'_>,
        known: &OnceLock<Signer>,
    ) -> Result<Self, Denial> {
        let malformed = |cause| Reason::ProofMalformed.because(cause);
        let jws = Jws::split(text).map_err(malformed)?;
        let new_signer;
        let signer = match known.get().filter(|signer| signer.header == jws.header) {
            Some(signer) => signer,
            None => {
                new_signer = Signer::read(&jws)?;
                &new_signer
            }
        };
        Reason::ProofKeyMismatch.unless(signer.thumbprint == expected.key)?;

        let claims = jws::object(&jws.payload)
            .ok_or_else(|| malformed("its claims are not a JSON object with distinct keys"))?;
        let lacks = |name| {
            Reason::ProofMalformed.because(format!("`{name}` is missing or has the wrong type"))
        };
        let text =
            |name| claims.str_at(name).filter(|text| !text.is_empty()).ok_or_else(|| lacks(name));
        let time = |name| claims::time(&claims, name).map_err(|_| lacks(name));
        // Nothing reads these two, but RFC 7519 gives them types.
        matches!(claims.get("iss"), None | Some(Json::String(_))).ok_or_else(|| lacks("iss"))?;
        matches!(claims.get("aud"), None | Some(Json::String(_) | Json::Array(_)))
            .ok_or_else(|| lacks("aud"))?;
        let proof = Self {
            id: text("jti")?.to_owned(),
            issued_at: time("iat")?.ok_or_else(|| lacks("iat"))?,
            nonce: claims.str_at("nonce").filter(|nonce| !nonce.is_empty()).map(str::to_owned),
            not_before: time("nbf")?,
            expires: time("exp")?,
        };
        Reason::ProofMethodMismatch.unless(text("htm")? == expected.method)?;
        if !same_url(text("htu")?, expected.url) {
            return Err(Reason::ProofUrlMismatch.because(format!(
                "`htu` must be `{}`",
                crate::base::names::excerpt(expected.url)
            )));
        }
        if let Some(token) = expected.token {
            Reason::ProofTokenMismatch
                .unless(Digest::from_base64url(text("ath")?) == Some(token))?;
        }
        Reason::ProofSignatureInvalid.unless(jws.is_signed_by(&signer.key))?;
        known.get_or_init(|| signer.clone());
        Ok(proof)
    }

    /// Whether its own `nbf` and `exp` hold. A nonce stands in for the client's clock here too.
    pub fn is_in_force(&self, now: Time) -> bool {
        self.nonce.is_some()
            || (self.not_before.is_none_or(|start| start <= now.unix() + SKEW)
                && self.expires.is_none_or(|end| now.unix() < end))
    }
}

/// A proof's header, checked and parsed.
#[derive(Clone)]
pub struct Signer {
    header: String,
    key: ParsedPublicKey,
    thumbprint: Digest,
}

impl Signer {
    fn read(jws: &Jws<'_>) -> Result<Self, Denial> {
        let header = jws.read_header().map_err(|cause| Reason::ProofMalformed.because(cause))?;
        Reason::ProofTypeRefused
            .unless(header.str_at("typ").is_some_and(|typ| jws::is_type(typ, "dpop+jwt")))?;
        let algorithm =
            header.str_at("alg").and_then(Algorithm::named).ok_or(Reason::ProofAlgorithmRefused)?;
        let jwk = header.get("jwk").ok_or(Reason::ProofKeyInvalid)?;
        if jws::has_private_part(jwk) {
            return Err(Reason::ProofKeyInvalid
                .because("it holds a private key, which must now be replaced"));
        }
        let stated = jwk.get("alg").map(|name| name.as_str().and_then(Algorithm::named));
        Reason::ProofKeyInvalid.unless(stated.is_none_or(|stated| stated == Some(algorithm)))?;
        let (key, thumbprint) =
            algorithm.public_key(jwk).zip(jws::thumbprint(jwk)).ok_or(Reason::ProofKeyInvalid)?;
        Ok(Self { header: jws.header.to_owned(), key, thumbprint })
    }
}

/// Compares without query or fragment, after the normalization of RFC 3986 section 6.2.
fn same_url(claimed: &str, expected: &str) -> bool {
    let normal = |url: &str| {
        let url = Url::parse(url).ok().filter(|url| !url.authority().contains('@'))?;
        // Decoding each segment alone keeps `%2F` apart from `/`.
        let segments = url.path_segments()?.map(|segment| uri::decode(segment).map(String::from));
        Some((url.origin(), segments.collect::<Option<Vec<_>>>()?))
    };
    claimed == expected || normal(claimed).is_some_and(|claimed| normal(expected) == Some(claimed))
}

#[cfg(test)]
mod tests {
    use super::*;

    // The examples of RFC 9449, sections 4.1 and 7.1.
    const HEADER: &str = "eyJ0eXAiOiJkcG9wK2p3dCIsImFsZyI6IkVTMjU2IiwiandrIjp7Imt0eSI6IkVDIiwieCI6Imw4dEZyaHgtMzR0VjNoUklDUkRZOXpDa0RscEJoRjQyVVFVZldWQVdCRnMiLCJ5IjoiOVZFNGpmX09rX282NHpiVFRsY3VOSmFqSG10NnY5VERWclUwQ2R2R1JEQSIsImNydiI6IlAtMjU2In19";
    const FOR_RESOURCE: &str = "eyJqdGkiOiJlMWozVl9iS2ljOC1MQUVCIiwiaHRtIjoiR0VUIiwiaHR1IjoiaHR0cHM6Ly9yZXNvdXJjZS5leGFtcGxlLm9yZy9wcm90ZWN0ZWRyZXNvdXJjZSIsImlhdCI6MTU2MjI2MjYxOCwiYXRoIjoiZlVIeU8ycjJaM0RaNTNFc05yV0JiMHhXWG9hTnk1OUlpS0NBcWtzbVFFbyJ9.2oW9RP35yRqzhrtNP86L-Ey71EOptxRimPPToA1plemAgR6pxHF8y6-yqyVnmcw6Fy1dqd-jfxSYoMxhAJpLjA";
    const FOR_TOKEN: &str = "eyJqdGkiOiItQndDM0VTYzZhY2MybFRjIiwiaHRtIjoiUE9TVCIsImh0dSI6Imh0dHBzOi8vc2VydmVyLmV4YW1wbGUuY29tL3Rva2VuIiwiaWF0IjoxNTYyMjYyNjE2fQ.2-GxA6T8lP4vfrg8v-FdWP0A0zdrj8igiMLvqRMUvwnQg4PtFLbdLXiOSsX0x7NVY-FNyJK70nfbV37xRZT3Lg";

    fn verify(rest: &str, method: &str, url: &str, token: Option<&str>) -> Result<Proof, Denial> {
        let key = Digest::from_base64url("0ZcOCORZNYy-DWpqq30jZyJGHTN0d2HglBV3uiguA4I").unwrap();
        let expected =
            Expected { method, url, token: token.map(|token| Digest::of(token.as_bytes())), key };
        Proof::verify(&format!("{HEADER}.{rest}"), &expected, &OnceLock::new())
    }

    #[test]
    fn the_rfc_9449_examples_verify() {
        let token = Some("Kz~8mXK1EalYznwH-LC-1fBAo.4Ljp~zsPE_NeO.gxU");
        let proof =
            verify(FOR_RESOURCE, "GET", "https://resource.example.org/protectedresource", token)
                .unwrap();
        assert_eq!((&*proof.id, proof.issued_at), ("e1j3V_bKic8-LAEB", 1562262618));

        let proof = verify(FOR_TOKEN, "POST", "https://server.example.com/token", None).unwrap();
        assert_eq!((&*proof.id, proof.issued_at), ("-BwC3ESc6acc2lTc", 1562262616));
        let without_ath = verify(FOR_TOKEN, "POST", "https://server.example.com/token", token);
        assert_eq!(without_ath.unwrap_err().reason, Reason::ProofMalformed);
    }

    #[test]
    fn urls_compare_in_normal_form() {
        let url = "https://a.test/x/y";
        for same in
            ["HTTPS://A.test:443/x/y", "https://a.test/%78/./z/../y", "https://a.test/x/y?q=1#f"]
        {
            assert!(same_url(same, url), "{same}");
        }
        for other in [
            "http://a.test/x/y",
            "https://a.test:8443/x/y",
            "https://a.test/X/y",
            "https://a.test/x/y/",
            "https://a.test/x%2Fy",
            "https://u@a.test/x/y",
            "/x/y",
        ] {
            assert!(!same_url(other, url), "{other}");
        }
        assert!(same_url("https://a.test", "https://a.test/"));
    }
}
