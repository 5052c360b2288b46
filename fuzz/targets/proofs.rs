//! A signed proof passes only if RFC 9449 lets it, and none passes once it is changed.
//!
//! An input is a header and claims, on a line each, and is signed here. In it, `$ALG`, `$KEY` and
//! `$ATH` stand for the right values. What follows the claims picks the key and the change.

#![no_main]

#[path = "../../src/identity/proof.rs"]
mod proof;

use std::sync::{LazyLock, OnceLock};

use libfuzzer_sys::fuzz_target;
use percent_encoding::percent_decode_str;
use toolgate::base::clock::Time;
use toolgate::base::crypto::Digest;
use toolgate::base::json::Json;
use toolgate::identity::jws::Algorithm;
use toolgate::identity::signer::Signer;
use toolgate::identity::{claims, jws};
use toolgate::{base, call, denial};
use toolgate_fuzz::{URL, second_reader, split};
use url::Url;

use self::proof::{Expected, Proof};

fuzz_target!(|input: &[u8]| {
    let Some((header, rest)) = split(input, b"\n") else { return };
    let (claims, choices) = split(rest, b"\n").unwrap_or((rest, b""));
    let choice = |index| usize::from(choices.get(index).copied().unwrap_or_default());
    let signer = &SIGNERS[choice(0) % SIGNERS.len()];
    let own = signer.proof_header();
    let fill = |text| {
        String::from_utf8_lossy(text)
            .replace("$ALG", own["alg"].as_str().unwrap())
            .replace("$KEY", own["jwk"].to_string().trim_matches(['{', '}']))
            .replace("$ATH", &Digest::of(TOKEN).to_string())
    };
    let (header, claims) = (fill(header), fill(claims));
    let signed = signer.sign_text(&header, &claims).unwrap();

    let (token, key) = (Some(Digest::of(TOKEN)), signer.thumbprint());
    let expected = Expected { method: "POST", url: URL, token, key };
    let known = OnceLock::new();
    let verify = |text: &str| {
        let proof = Proof::verify(text, &expected, &known).ok();
        proof.filter(|proof| proof.is_in_force(Time::from_unix(NOW)))
    };
    assert!(verify(&String::from_utf8_lossy(input)).is_none(), "it is not signed");
    let read = |proof: Proof| (proof.id, proof.issued_at, proof.nonce);
    let verdict = verify(&signed).map(read);
    if signed.len() <= 32 << 10 {
        assert_eq!(verdict, by_the_rfc(&header, &claims, &own.to_string()));
    }
    if verdict.is_none() {
        return;
    }
    assert_eq!(verify(&signed).map(read), verdict, "with its header remembered");

    let (at, character) = ((choice(1) << 8 | choice(2)) % signed.len(), choice(3) as u8 as char);
    let (before, after) = signed.split_at(at);
    for changed in [
        format!("{before}{character}{}", &after[1..]),
        format!("{before}{character}{after}"),
        format!("{before}{}", &after[1..]),
        format!("{signed}{character}"),
    ] {
        assert!(changed == signed || verify(&changed).is_none(), "{changed}");
    }
});

/// Section 4.3, for a proof whose signature is good, and is made with the header `own`.
fn by_the_rfc(header: &str, claims: &str, own: &str) -> Option<(String, i64, Option<String>)> {
    let [header, claims, own] =
        [header, claims, own].map(|text| second_reader::strict(text.as_bytes()));
    let (header, claims, own) = (header?, claims?, own?);
    let (jwk, typ) = (header.get("jwk")?, header.str_at("typ")?.to_ascii_lowercase());
    let is_own = |name: &Json<'_>| {
        name.as_str().map(|name| if name == "Ed25519" { "EdDSA" } else { name })
            == own.str_at("alg")
    };
    let private = ["d", "p", "q", "dp", "dq", "qi", "oth", "k"];
    let text = |name| claims.str_at(name).filter(|text| !text.is_empty());
    let seconds = |time: &Json<'_>| time.as_f64().filter(|seconds| seconds.abs() < 1e15);
    let issued_at = seconds(claims.get("iat")?)?;
    let time = |name, open| match claims.get(name) {
        Some(time) => seconds(time).map(|own| if text("nonce").is_some() { open } else { own }),
        None => Some(open),
    };
    let url = Url::parse(text("htu")?).ok()?;
    let holds = matches!(&*typ, "dpop+jwt" | "application/dpop+jwt")
        && is_own(header.get("alg")?)
        && jwk.get("alg").is_none_or(is_own)
        && claims.get("iss").is_none_or(|iss| iss.as_str().is_some())
        && claims.get("aud").is_none_or(|aud| matches!(aud, Json::String(_) | Json::Array(_)))
        && time("nbf", f64::MIN)?.floor() <= (NOW + 5) as f64
        && time("exp", f64::MAX)?.floor() > NOW as f64
        && header.get("crit").is_none()
        && own.get("jwk")?.members().iter().all(|(name, value)| jwk.get(name) == Some(value))
        && private.iter().all(|name| jwk.get(name).is_none())
        && text("htm") == Some("POST")
        && text("ath") == Some(&Digest::of(TOKEN).to_string())
        && (url.scheme(), url.authority()) == ("https", "mcp.test")
        && percent_decode_str(url.path()).eq(*b"/mcp");
    holds.then_some((text("jti")?.into(), issued_at.floor() as i64, text("nonce").map(Into::into)))
}

static SIGNERS: LazyLock<[Signer; 4]> = LazyLock::new(|| {
    [Algorithm::Es256, Algorithm::EdDsa, Algorithm::Es384, Algorithm::Ps256]
        .map(|algorithm| Signer::generate(algorithm).unwrap())
});

const NOW: i64 = 1_800_000_000;
const TOKEN: &[u8] = b"token";
