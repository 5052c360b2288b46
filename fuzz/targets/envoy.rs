//! The gate reads and writes Envoy's protobuf as prost does.
//!
//! An input is a `CheckRequest`. It is also tried as the headers of an answer.

#![no_main]
#![expect(dead_code, reason = "only the readers and the writer of these files are called")]

#[path = "../../src/serve/ext_authz/check.rs"]
mod check;
#[path = "../../src/serve/ext_authz/filter_monitor.rs"]
mod filter_monitor;
#[path = "../../src/serve/ext_authz/metadata.rs"]
mod metadata;
#[path = "../../src/serve/ext_authz/processing.rs"]
mod processing;
#[path = "../../src/serve/ext_authz/protobuf.rs"]
mod protobuf;

use std::net::IpAddr;

use envoy_types::pb::envoy::config::core::v3::address::Address;
use envoy_types::pb::envoy::config::core::v3::{HeaderValue, HeaderValueOption};
use envoy_types::pb::envoy::service::auth::v3::CheckRequest;
use envoy_types::pb::envoy::service::ext_proc::v3::HttpHeaders;
use libfuzzer_sys::fuzz_target;
use prost::Message;
use toolgate::call::PeerCertificate;
use toolgate::{audit, base, call, denial, gate, serve, store};

fuzz_target!(|input: &[u8]| {
    check_writer(&String::from_utf8_lossy(input));
    let as_given = check::request(input, None).ok();
    // The gate skips what it has no use for, so it may take a message that prost refuses.
    let Ok(message) = CheckRequest::decode(input) else { return };
    // As Envoy would write it, with no single field twice.
    let written = message.encode_to_vec();
    let own = check::request(&written, None).ok();
    let attributes = message.attributes.unwrap_or_default();
    let Some(http) = attributes.request.and_then(|request| request.http) else {
        return assert!(own.is_none() && as_given.is_none());
    };
    let count = http.headers.len() + http.header_map.as_ref().map_or(0, |map| map.headers.len());
    let Some(own) = own else { return assert!(count > 1000) };
    for own in as_given.iter().chain([&own]) {
        assert_eq!([own.method, own.host, own.target], [&http.method, &http.host, &http.path]);
    }
    assert_eq!(own.body, either(&http.raw_body, &http.body));
    assert_eq!(own.pin, attributes.context_extensions.get("server").map(String::as_str));

    let raw = http.header_map.iter().flat_map(|map| &map.headers);
    let raw: Vec<_> = raw.map(|own| (&*own.key, either(&own.raw_value, &own.value))).collect();
    let joined = http.headers.iter().map(|(name, value)| (&**name, value.as_bytes()));
    assert_eq!(own.headers.all(), joined.chain(raw).collect::<Vec<_>>());

    let source = attributes.source.unwrap_or_default();
    let address = match source.address.and_then(|address| address.address) {
        Some(Address::SocketAddress(socket)) => socket.address.parse::<IpAddr>().ok(),
        _ => None,
    };
    let certificate = match own.peer.certificate {
        Some(PeerCertificate::PercentEncodedPem(text)) => Some(text),
        _ => None,
    };
    assert_eq!(own.peer.address, address.map(|address| address.to_canonical()));
    assert_eq!(own.peer.principal, source.principal);
    assert_eq!(certificate, Some(&*source.certificate).filter(|text| !text.is_empty()));

    let mut head = HttpHeaders::default();
    head.headers = http.header_map;
    check_head(&head);
});

fn either<'a>(raw: &'a [u8], text: &'a str) -> &'a [u8] {
    if raw.is_empty() { text.as_bytes() } else { raw }
}

/// The follower is shown each header that says how to read the body, or whose the session is.
fn check_head(head: &HttpHeaders) {
    let (_, headers) = processing::head(head);
    for name in ["content-type", "content-encoding", "mcp-session-id"] {
        let sent = head.headers.iter().flat_map(|map| &map.headers);
        let sent = sent.filter(|header| header.key.eq_ignore_ascii_case(name));
        // Envoy refuses an answer with control characters in a header.
        let is_legal = |byte: &u8| *byte == b'\t' || !byte.is_ascii_control();
        let sent = sent.map(|header| either(&header.raw_value, &header.value));
        let sent = sent.filter(|value| value.iter().all(is_legal));
        assert!(sent.eq(headers.get_all(name).iter().map(|value| value.as_bytes())), "{name}");
    }
}

fn check_writer(text: &str) {
    let (name, value) = text.split_at(text.floor_char_boundary(text.len() / 3));
    let mut writer = protobuf::Writer(Vec::new());
    writer.message(1, |header| {
        header.text(1, name);
        header.text(2, value);
    });
    writer.number(3, text.len() as u64);

    let (mut option, mut header) = (HeaderValueOption::default(), HeaderValue::default());
    (header.key, header.value) = (name.into(), value.into());
    (option.header, option.append_action) = (Some(header), text.len() as i32);
    assert_eq!(HeaderValueOption::decode(&*writer.0).unwrap(), option);
}
