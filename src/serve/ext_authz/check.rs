//! Translates between ext_authz's messages and the gate's.
//!
//! The field numbers are those of Envoy's `external_auth.proto` and `attribute_context.proto`.

use std::net::IpAddr;

use envoy_types::pb::envoy::config::core::v3::header_value_option::HeaderAppendAction;
use tonic::Code;

use super::filter_monitor::BLOCKED_CONTENT_LENGTH;
use super::metadata::Metadata;
use super::protobuf::{Unreadable, Writer, read, read_at, text};
use crate::base::http::is_same_url;
use crate::call::{Headers, Peer, PeerCertificate, Request};
use crate::denial::{Denial, Reason};
use crate::gate::Verdict;
use crate::serve::answer::Answer;

/// Takes raw headers and bodies, and the joined strings that Istio and Envoy Gateway send.
pub(super) fn request<'a>(message: &'a [u8], pin: Option<&'a str>) -> Result<Request<'a>, Denial> {
    let (mut request, mut headers, mut is_http) =
        (Request::default(), Vec::with_capacity(24), false);
    let mut attribute = |number, field| match number {
        SOURCE => read_peer(field, &mut request.peer),
        REQUEST => read_at(field, &[HTTP], &mut |http| {
            is_http = true;
            read_http(http, &mut request, &mut headers)
        }),
        CONTEXT_EXTENSIONS => read_pair(field).and_then(|(key, value)| {
            request.pin = if key == "server" { Some(text(value)?) } else { request.pin };
            Ok(())
        }),
        _ => Ok(()),
    };
    let is_read = read_at(message, &[ATTRIBUTES], &mut |all| read(all, &mut attribute)).is_ok();
    Reason::CheckInvalid.unless(is_read && is_http)?;
    (headers.len() <= MAX_HEADERS)
        .ok_or_else(|| Reason::HeaderInvalid.because("there are more than 1000"))?;
    (!has_lost_bytes(request.target, &headers))
        .ok_or_else(|| Reason::QueryAmbiguous.because("bytes that are not UTF-8"))?;
    let agrees = pin.zip(request.pin).is_none_or(|(own, routed)| is_same_url(own, routed));
    agrees.ok_or(
        Reason::ServerNotPinned.because("`serve --server` and Envoy name different servers"),
    )?;
    (request.headers, request.pin) = (Headers::new(headers), pin.or(request.pin));
    Ok(request)
}

/// In `path`, Envoy writes `!` for each byte that is not UTF-8. The upstream gets the raw `:path`.
fn has_lost_bytes(target: &str, headers: &[(&str, &[u8])]) -> bool {
    target.contains('!')
        && headers.iter().any(|&(name, raw)| name == ":path" && raw != target.as_bytes())
}

fn read_http<'a>(
    http: &'a [u8],
    request: &mut Request<'a>,
    headers: &mut Vec<(&'a str, &'a [u8])>,
) -> Result<(), Unreadable> {
    let mut header = |pair| {
        read_pair(pair).map(|pair| headers.extend((headers.len() <= MAX_HEADERS).then_some(pair)))
    };
    read(http, |number, field| {
        match number {
            METHOD => request.method = text(field)?,
            PATH => request.target = text(field)?,
            HOST => request.host = text(field)?,
            HEADERS => header(field)?,
            HEADER_MAP => read_at(field, &[1], &mut header)?,
            BODY if request.body.is_empty() => request.body = field,
            RAW_BODY if !field.is_empty() => request.body = field,
            _ => {}
        }
        Ok(())
    })
}

/// A map's entry, or a `HeaderValue`, which may have its value in `raw_value`.
fn read_pair(pair: &[u8]) -> Result<(&str, &[u8]), Unreadable> {
    let (mut key, mut value) = ("", &[][..]);
    read(pair, |number, field| {
        match number {
            KEY => key = text(field)?,
            VALUE if value.is_empty() => value = field,
            RAW_VALUE if !field.is_empty() => value = field,
            _ => {}
        }
        Ok(())
    })?;
    Ok((key, value))
}

fn read_peer<'a>(source: &'a [u8], peer: &mut Peer<'a>) -> Result<(), Unreadable> {
    read(source, |number, field| {
        match number {
            ADDRESS => read_at(field, &SOCKET_ADDRESS, &mut |address| {
                peer.address = text(address)?.parse().ok().map(|own: IpAddr| own.to_canonical());
                Ok(())
            })?,
            PRINCIPAL => peer.principal = text(field)?,
            CERTIFICATE if !field.is_empty() => {
                peer.certificate = Some(PeerCertificate::PercentEncodedPem(text(field)?));
            }
            _ => {}
        }
        Ok(())
    })
}

/// The only place that makes a `CheckResponse`. Envoy goes by `status` alone, and unset means allow.
pub(super) fn respond(
    verdict: &Verdict,
    request: &Request<'_>,
    metadata: &Metadata<'_>,
    out: &mut Writer,
) {
    let answer = Answer::new(verdict, request);
    out.message(STATUS, |status| match answer {
        Answer::Forward(_) => {}
        Answer::Respond(_) => status.number(CODE, Code::PermissionDenied as u64),
    });
    let appended_headers = verdict.policy_response_headers();
    match answer {
        Answer::Forward(forward) => out.message(OK_RESPONSE, |ok| {
            // With `append` unset Envoy overwrites a request's header, but adds to a response's.
            for (name, value) in &forward.set {
                ok.message(SET_HEADERS, |option| write_header(option, name, value));
            }
            for (name, value) in forward.policy_headers {
                ok.message(SET_HEADERS, |option| write_header(option, name.as_str(), value));
            }
            for (name, value) in appended_headers {
                ok.message(RESPONSE_HEADERS, |option| write_header(option, name.as_str(), value));
            }
            if metadata.is_request_blocked() {
                ok.message(SET_HEADERS, |option| {
                    write_header(option, "content-length", BLOCKED_CONTENT_LENGTH)
                });
            }
            forward.remove.iter().for_each(|name| ok.text(HEADERS_TO_REMOVE, name));
            for (name, value) in forward.response_headers {
                ok.message(RESPONSE_HEADERS, |option| {
                    write_header(option, name, value);
                    option.number(APPEND_ACTION, HeaderAppendAction::OverwriteIfExistsOrAdd as u64);
                });
            }
        }),
        Answer::Respond(reply) => out.message(DENIED_RESPONSE, |denied| {
            denied.message(STATUS, |status| status.number(CODE, reply.status.into()));
            for (name, value) in &reply.headers {
                denied.message(SET_HEADERS, |option| write_header(option, name, value));
            }
            for (name, value) in appended_headers {
                denied.message(SET_HEADERS, |option| write_header(option, name.as_str(), value));
            }
            denied.text(DENIED_BODY, &reply.body);
        }),
    }
    out.message(DYNAMIC_METADATA, |out| write_metadata(metadata, out));
}

fn write_header(option: &mut Writer, name: &str, value: &str) {
    option.message(1, |header| {
        header.text(1, name);
        header.text(2, value);
    });
}

fn write_metadata(metadata: &Metadata<'_>, out: &mut Writer) {
    for (key, text) in metadata.entries() {
        out.message(1, |entry| {
            entry.text(1, key);
            entry.message(2, |value| value.text(STRING_VALUE, text));
        });
    }
}

/// Ten times what Envoy takes by default.
const MAX_HEADERS: usize = 1000;

// CheckRequest, AttributeContext and its Request.
const ATTRIBUTES: u32 = 1;
const SOURCE: u32 = 1;
const REQUEST: u32 = 4;
const CONTEXT_EXTENSIONS: u32 = 10;
const HTTP: u32 = 2;
// Peer.
const ADDRESS: u32 = 1;
const SOCKET_ADDRESS: [u32; 2] = [1, 2];
const PRINCIPAL: u32 = 4;
const CERTIFICATE: u32 = 5;
// HttpRequest, and HeaderValue.
const METHOD: u32 = 2;
const HEADERS: u32 = 3;
const PATH: u32 = 4;
const HOST: u32 = 5;
const BODY: u32 = 11;
const RAW_BODY: u32 = 12;
const HEADER_MAP: u32 = 13;
const KEY: u32 = 1;
const VALUE: u32 = 2;
const RAW_VALUE: u32 = 3;
// CheckResponse, and the messages in it.
const STATUS: u8 = 1;
const CODE: u8 = 1;
const DENIED_RESPONSE: u8 = 2;
const OK_RESPONSE: u8 = 3;
const DYNAMIC_METADATA: u8 = 4;
const SET_HEADERS: u8 = 2;
const DENIED_BODY: u8 = 3;
const HEADERS_TO_REMOVE: u8 = 5;
const RESPONSE_HEADERS: u8 = 6;
const APPEND_ACTION: u8 = 3;
const STRING_VALUE: u8 = 3;

#[cfg(test)]
mod tests {
    use envoy_types::pb::envoy::config::core::v3::HeaderValue;
    use envoy_types::pb::envoy::service::auth::v3::CheckRequest;
    use proptest::prelude::*;
    use prost::Message;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(2027),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_reads_what_the_generated_types_write(
            texts in prop::array::uniform7(".{0,150}"),
            headers in prop::collection::vec(("[a-z-]{1,9}", ".{0,200}"), 0..5),
            raw in any::<bool>(),
            cut in 1..200usize,
        ) {
            let [method, host, path, body, principal, pin, unread] = texts.clone();
            let mut check = CheckRequest::default();
            let attributes = check.attributes.get_or_insert_default();
            attributes.source.get_or_insert_default().principal = principal;
            attributes.destination.get_or_insert_default().principal = unread.clone();
            attributes.context_extensions.extend([("server".into(), pin), ("x".into(), unread.clone())]);
            let http = attributes.request.get_or_insert_default().http.get_or_insert_default();
            (http.method, http.host, http.path, http.scheme, http.size) = (method, host, path, unread, -1);
            let mut expected = headers.clone();
            if raw {
                http.raw_body = body.into();
                for (name, value) in headers {
                    let mut header = HeaderValue::default();
                    (header.key, header.raw_value) = (name, value.into());
                    http.header_map.get_or_insert_default().headers.push(header);
                }
            } else {
                (http.body, http.headers) = (body, headers.into_iter().collect());
                expected = http.headers.clone().into_iter().collect();
            }
            let message = check.encode_to_vec();
            let read = request(&message, None).unwrap();
            let body = str::from_utf8(read.body).unwrap();
            let found = [read.method, read.host, read.target, body, read.peer.principal, read.pin.unwrap()];
            prop_assert_eq!(&found[..], &texts[..6]);
            let expected: Vec<_> = expected.iter().map(|(name, value)| (&**name, value.as_bytes())).collect();
            prop_assert_eq!(read.headers.all(), expected);

            let cut_short = request(&message[..message.len().saturating_sub(cut)], None);
            prop_assert_eq!(cut_short.err(), Some(Reason::CheckInvalid.into()));
        }
    }
}
