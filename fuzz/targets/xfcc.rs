//! `x-forwarded-client-cert` reads as its grammar says, and a client's text never picks the hash.
//!
//! An input is a header.

#![no_main]

use std::sync::{LazyLock, OnceLock};

use libfuzzer_sys::fuzz_target;
use regex::Regex;
use toolgate::base::crypto::hex;
use toolgate::base::json::Json;
use toolgate::call::{Headers, Peer, Request};
use toolgate::identity::XfccTrust;
use toolgate_fuzz::second_reader;

fuzz_target!(|input: &[u8]| {
    let Ok(text) = str::from_utf8(input) else { return assert_eq!(believed(input, 1), None) };
    let elements = grammar(text.trim_ascii()).unwrap_or_default();
    for hops in [1, 2] {
        let first = elements.first().filter(|_| elements.len() == hops);
        assert_eq!(believed(input, hops), first.cloned().flatten());
    }

    // Envoy escapes a subject by RFC 2253, and writes a certificate's other names as they are.
    let subject: String = text
        .chars()
        .flat_map(|own| r#",+"\<>;"#.contains(own).then_some('\\').into_iter().chain([own]))
        .collect();
    let real = "ab".repeat(32);
    let element = format!(r#"By=spiffe://a/b;Hash={real};Subject="CN={subject}""#);
    assert_eq!(believed(element.as_bytes(), 1), Some(real.clone()));
    let gateway = format!(r#"By=spiffe://a/c;Hash={};Subject="";URI={GATEWAY}"#, "cd".repeat(32));
    for (header, hops) in [
        (format!("{element};URI={text}"), 1),
        (format!("{element};DNS={text},{gateway}"), 2),
        // A hop that appends to what the client sent.
        (format!("{text},{element}"), 1),
        (format!("{text},{element},{gateway}"), 2),
    ] {
        assert!(believed(header.as_bytes(), hops).is_none_or(|hash| hash == real), "{header}");
    }
});

fn believed(header: &[u8], hops: usize) -> Option<String> {
    let request = Request {
        headers: Headers::new(vec![("x-forwarded-client-cert", header)]),
        peer: Peer { principal: if hops == 2 { GATEWAY } else { "" }, ..Peer::default() },
        ..Request::default()
    };
    let trust = XfccTrust::new(&["envoy".into(), GATEWAY.into()]);
    trust.client_certificate(&request, &OnceLock::new()).ok().map(|hash| hex(hash.0))
}

/// The hash of each element.
fn grammar(header: &str) -> Option<Vec<Option<String>>> {
    static PAIR: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)^\s*([A-Za-z]*)=(?:"((?:[^"\\]|\\.)*)"|([^;,"]*))([;,]|$)"#).unwrap()
    });
    let hash = |text: &str| {
        let is_hash = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash.then(|| text.to_ascii_lowercase())
    };
    if header.starts_with('[') {
        let element = |element: &Json<'_>| match element.get("hash") {
            Some(text) => hash(text.as_str()?).map(Some),
            None => element.is_object().then_some(None),
        };
        return second_reader::strict(header.as_bytes())?.items().iter().map(element).collect();
    }
    let (mut rest, mut elements) = (header, vec![None]);
    loop {
        let pair = PAIR.captures(rest)?;
        if pair[1].eq_ignore_ascii_case("hash") {
            let value = hash(pair.get(2).or(pair.get(3))?.as_str())?;
            elements.last_mut()?.replace(value).is_none().then_some(())?;
        }
        match &pair[4] {
            "" => return Some(elements),
            "," => elements.push(None),
            _ => {}
        }
        rest = &rest[pair[0].len()..];
    }
}

const GATEWAY: &str = "spiffe://a/gateway";
