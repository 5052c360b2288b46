//! A proof gets the same verdict from oauth4webapi, save where docs/identity.md says otherwise.

use std::collections::BTreeSet;

use proptest::prelude::*;
use serde_json::{Value, json};
use toolgate::base::crypto::{Digest, base64url, from_base64url};
use toolgate::base::json::Json;
use toolgate::dev::signer::{Signer, merged, proof_claims};
use toolgate::identity::jws::{self, Algorithm};

use self::Change::{Claims, ClaimsText, Compact, Header, HeaderText, Key, Signature};
use crate::support::node::node;
use crate::support::{Draft, Gateway, ISSUER, URL, Wire, World};
use crate::{ask, samples};

#[tokio::test]
#[ignore = "needs Node: run tests/run"]
async fn a_proof_gets_the_verdict_that_oauth4webapi_gives() {
    let gateway = Gateway::new(World::new());
    let rsa = Signer::generate(Algorithm::Rs256).unwrap();
    let signers = Algorithm::NAMES.map(|name| {
        let algorithm = Algorithm::named(name).unwrap();
        let shared = Signer::from_der(rsa.der(), algorithm);
        (name, shared.unwrap_or_else(|| Signer::generate(algorithm).unwrap()))
    });
    let kinds = [(None, agreed()), (Some(false), stricter()), (Some(true), more_lenient())];
    let changes: Vec<_> =
        kinds.iter().flat_map(|(own, all)| all.iter().map(move |change| (*own, change))).collect();

    // Each change alone under each algorithm, and then several at once.
    let alone = (0..changes.len())
        .flat_map(|change| (0..signers.len()).map(move |key| (key, vec![change])));
    let several = (0..signers.len(), prop::collection::vec(0..changes.len(), 2..4));
    let cases: Vec<_> = alone.chain(samples(600, several)).collect();
    let wires = cases.iter().map(|(key, picked)| {
        let picked: Vec<_> = picked.iter().map(|&index| changes[index].1).collect();
        request(&gateway, &signers[*key], &picked)
    });
    let wires: Vec<_> = wires.collect();
    let setting =
        json!({"issuer": ISSUER, "key": gateway.world.issuer.published(), "url": URL, "now": NOW});
    let lines: Vec<_> = wires.iter().map(|wire| json!(wire.headers).to_string()).collect();
    let opinions = ask(node("verify_proofs.ts").arg(setting.to_string()), &lines);

    let (mut wrong, mut shown, mut counts) = (Vec::new(), BTreeSet::new(), [[0; 2]; 2]);
    for (((key, picked), wire), opinion) in cases.iter().zip(&wires).zip(opinions) {
        let seen = gateway.send_wire(wire).await;
        let (own, theirs) = (seen.reason() == "forwarded", opinion == "valid");
        counts[usize::from(own)][usize::from(theirs)] += 1;
        if own == theirs {
            continue;
        }
        if !picked.iter().any(|&index| changes[index].0 == Some(own)) {
            let picked: Vec<_> = picked.iter().map(|&index| (index, changes[index].1)).collect();
            wrong.push(format!("{} {picked:?}: {} and {opinion}", signers[*key].0, seen.reason()));
        }
        shown.extend(picked.first().filter(|_| picked.len() == 1).copied());
    }
    let listed = changes.iter().enumerate().filter(|(_, (own, _))| own.is_some());
    let stale = listed.filter(|(index, _)| !shown.contains(index));
    wrong.extend(stale.map(|(index, (_, change))| format!("{index}: they agree on {change:?}")));
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    let [[refused, stricter], [lenient, taken]] = counts;
    println!(
        "both take {taken} and refuse {refused}; only the gate takes {lenient} and refuses {stricter}"
    );
    assert!(taken > 200 && refused > 200, "the proofs show too little");
}

#[derive(Debug)]
enum Change {
    Header(Value),
    /// The token is bound to the key as it is after the change.
    Key(fn(&Value) -> Value),
    Claims(Value),
    /// Goes before the other members.
    HeaderText(&'static str),
    ClaimsText(fn(String) -> String),
    Signature(fn(&mut Vec<u8>)),
    Compact(fn(String) -> String),
}

fn agreed() -> Vec<Change> {
    let each = |change: fn(Value) -> Change, name: &str, values: Value| -> Vec<_> {
        values.as_array().unwrap().iter().map(|value| change(json!({name: value}))).collect()
    };
    let urls = json!([
        null,
        1,
        [URL],
        "",
        "/mcp",
        "HTTPS://MCP.test:443/mcp",
        "https://mcp.test/mcp?a=1#b",
        "https://mcp.test/x/../mcp",
        "https://mcp.test/x/%2e%2e/mcp",
        " https:\\\\mcp.test\\m\tcp",
        "https://ｍcp.test/mcp",
        "https://mcp.test/mcp/",
        "https://mcp.test//mcp",
        "https://mcp.test/MCP",
        "http://mcp.test/mcp",
        "https://mcp.test:8443/mcp",
        "https://mcp.test./mcp",
        "https://u@mcp.test/mcp",
        "https://:p@mcp.test/mcp",
        "https://mcp.test.other.test/mcp",
        "https://mcp.test/mcp;a",
        "blob:https://mcp.test/mcp",
    ]);
    let times = json!([
        null,
        "1800000000",
        [NOW],
        0,
        -1,
        1e300,
        NOW - 301,
        NOW + 301,
        NOW - 60,
        NOW + 5,
        NOW as f64 + 0.5
    ]);
    let listed = [
        each(
            Header,
            "typ",
            json!([
                null,
                1,
                "JWT",
                "at+jwt",
                "DPoP+JWT",
                "application/dpop+jwt",
                "dpop+jwt ",
                "text/dpop+jwt"
            ]),
        ),
        each(
            Header,
            "alg",
            json!([
                null, 1, "none", "HS256", "es256", "ES256", "ES256K", "EdDSA", "RS256", "PS512"
            ]),
        ),
        each(Header, "jwk", json!([null, "key", [], {}])),
        each(Header, "crit", json!([[], ["exp"], false])),
        each(Header, "kid", json!(["a", 1])),
        each(Header, "b64", json!([false])),
        each(Claims, "jti", json!([null, 1, ["a"]])),
        each(Claims, "htm", json!([null, "post", "GET", "POST ", ["POST"]])),
        each(Claims, "htu", urls),
        each(Claims, "iat", times),
        each(Claims, "ath", json!([null, "", 1, Digest::of(b"another token").to_string()])),
        each(Claims, "exp", json!([NOW + 1, NOW - 31, 0, "soon"])),
        each(Claims, "nbf", json!([NOW + 5, NOW + 31, "now"])),
        each(Claims, "iss", json!(["bot", 1])),
        each(Claims, "aud", json!([URL, [URL], 1])),
        each(Claims, "nonce", json!(["", 1])),
        each(Claims, "HTM", json!(["GET"])),
    ];
    let written = [
        Key(|_| json!({"kid": "a", "use": "enc", "key_ops": ["sign"], "ext": false})),
        Key(|_| json!({"d": base64url([1; 32])})),
        Key(|_| json!({"alg": "RS384"})),
        Key(|_| json!({"alg": "ES384"})),
        Key(|_| json!({"kty": "oct"})),
        Key(|_| json!({"crv": "P-384"})),
        Key(|_| json!({"crv": "X25519"})),
        Key(|_| json!({"x": null, "n": null})),
        Key(|_| json!({"y": base64url([1; 32]), "e": "Aw"})),
        Key(|key| numbers(key, |text| format!("{text}="))),
        Key(|key| numbers(key, |text| text[4..].to_owned())),
        HeaderText(" \r\n\t"),
        HeaderText(r#""crit":null,"#),
        HeaderText(","),
        ClaimsText(|text| text.replace("htm", "\\u0068tm").replace('/', "\\/")),
        ClaimsText(|text| text.replace(":1800000000", ":18e8")),
        ClaimsText(|text| text.replace("\"ath\":\"", "\"ath\":\" ")),
        ClaimsText(|text| text.replacen('{', r#"{"exp":null,"#, 1)),
        ClaimsText(|text| format!("[{text}]")),
        ClaimsText(|text| text + "{}"),
        Signature(Vec::clear),
        Signature(|bytes| bytes.fill(0)),
        Signature(|bytes| bytes.push(0)),
        Signature(|bytes| bytes.insert(0, 0)),
        Signature(|bytes| bytes.iter_mut().take(1).for_each(|byte| *byte ^= 1)),
        Compact(|text| text + "."),
        Compact(|text| text + ".."),
        Compact(|text| text.replacen('.', "", 1)),
        Compact(|text| text.replace('-', "+").replace('_', "/")),
        Compact(|text| format!("{text}, {text}")),
    ];
    listed.into_iter().flatten().chain(written).collect()
}

/// The gate refuses these, and oauth4webapi takes them.
fn stricter() -> Vec<Change> {
    vec![
        Claims(json!({"iat": NOW - 61})),
        Claims(json!({"iat": NOW + 6})),
        Claims(json!({"exp": NOW})),
        Claims(json!({"nbf": NOW + 6})),
        Claims(json!({"nonce": "made up"})),
        Claims(json!({"jti": ""})),
        Key(|_| json!({"k": "AA", "p": "AA"})),
        Key(|key| numbers(key, |text| format!("AAAA{text}"))),
        HeaderText(r#""alg":"none","#),
        ClaimsText(|text| text.replacen('{', r#"{"htm":"GET","#, 1)),
        ClaimsText(|text| text.replacen('{', r#"{"a":"\ud800","#, 1)),
        ClaimsText(|text| text.replacen('{', r#"{"a":1e999,"#, 1)),
        ClaimsText(|text| format!("\u{feff}{text}")),
        Claims(json!({"a": "a".repeat(32 << 10)})),
        Compact(|text| text + "=="),
        Compact(|text| format!("{} {}", &text[..text.len() - 4], &text[text.len() - 4..])),
    ]
}

/// RFC 9449 asks for the normal form of RFC 3986, which has no needless escapes.
fn more_lenient() -> Vec<Change> {
    vec![Claims(json!({"htu": "https://mcp.test/%6dcp"}))]
}

/// Changes the first number of a key of any type.
fn numbers(key: &Value, change: fn(&str) -> String) -> Value {
    let present = ["x", "n"].into_iter().filter_map(|name| Some((name, key[name].as_str()?)));
    present.map(|(name, text)| (name, change(text))).collect()
}

fn request(gateway: &Gateway, (alg, signer): &(&str, Signer), changes: &[&Change]) -> Wire {
    let (world, now) = (&gateway.world, gateway.clock.now());
    let key =
        changes.iter().fold(signer.proof_header()["jwk"].take(), |key, change| match change {
            Key(change) => merged(key.clone(), change(&key)),
            _ => key,
        });
    let thumbprint = jws::thumbprint(&Json::parse(key.to_string().as_bytes()).unwrap());
    let bound = json!({"jkt": thumbprint.unwrap_or(signer.thumbprint()).to_string()});
    let draft = Draft::agent().claims(json!({"jti": "token", "cnf": bound}));
    let token = draft.token(world, now);

    let mut header = json!({"typ": "dpop+jwt", "alg": alg, "jwk": key});
    let mut claims = proof_claims("POST", URL, &token, None, now);
    for change in changes {
        match change {
            Header(members) => header = merged(header, members.clone()),
            Claims(members) => claims = merged(claims, members.clone()),
            _ => {}
        }
    }
    let (mut header, mut claims) = (header.to_string(), claims.to_string());
    for change in changes {
        match change {
            HeaderText(text) => header.insert_str(1, text),
            ClaimsText(change) => claims = change(claims),
            _ => {}
        }
    }
    let signed = signer.sign_text(&header, &claims).unwrap();
    let (signed, signature) = signed.rsplit_once('.').unwrap();
    let mut signature = from_base64url(signature).unwrap();
    for change in changes {
        if let Signature(change) = change {
            change(&mut signature);
        }
    }
    let proof = format!("{signed}.{}", base64url(signature));
    let proof = changes.iter().fold(proof, |proof, change| match change {
        Compact(change) => change(proof),
        _ => proof,
    });
    draft.header("dpop", proof).wire_with(&token, world, now, None)
}

const NOW: i64 = 1_800_000_000;
