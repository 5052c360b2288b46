//! The call that is measured, with its caller's credentials.

use std::net::{IpAddr, Ipv4Addr};

use bytes::Bytes;
use envoy_types::pb::envoy::config::core::v3::address::Address as Endpoint;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::base::clock::Clock;
use crate::call::{Headers, Peer, PeerCertificate, Protocol, Request};
use crate::config::Snapshot;
use crate::dev::load::frame;
use crate::dev::rehearsal::{Question, Sent};
use crate::dev::sample::check_request;
use crate::dev::signer::{Signer, proof_claims};

/// A token, and what it is bound to.
pub struct Holder {
    pub token: String,
    pub proof_key: Option<Signer>,
    pub certificate_pem: Option<String>,
}

pub struct Specimen {
    pub server: String,
    origin: String,
    /// What a proof names.
    url: String,
    /// Its target is the whole one, and not the part below the server's URL.
    sent: Sent,
    source: IpAddr,
    token: String,
    proof_key: Option<Signer>,
    /// Percent-encoded, as Envoy sends it.
    certificate: Option<String>,
}

pub(super) type Lines = Vec<(&'static str, String)>;

impl Specimen {
    /// `holder` is given the URL of the server that the call is for.
    pub fn new(
        question: &Question,
        snapshot: &Snapshot,
        holder: impl FnOnce(&str) -> Result<Holder, String>,
    ) -> Result<Self, String> {
        if !question.headers.is_empty() || question.peer.is_some() {
            return Err("`--header` and `--peer` apply only to `explain`".into());
        }
        let server = question.server(snapshot)?;
        let mut sent = question.sent(snapshot, server)?;
        if server.protocol == Protocol::Mcp {
            sent.target.clear();
        }
        let url = [&server.origin, &server.path, sent.request().path()].concat();
        sent.target.insert_str(0, &server.seen_path);
        let Holder { token, proof_key, certificate_pem } = holder(&server.url)?;
        let encode = |pem: String| utf8_percent_encode(&pem, NON_ALPHANUMERIC).to_string();
        Ok(Self {
            server: server.url.clone(),
            origin: server.origin.clone(),
            url,
            sent,
            source: question.source_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            token,
            proof_key,
            certificate: certificate_pem.map(encode),
        })
    }

    pub fn has_proof(&self) -> bool {
        self.proof_key.is_some()
    }

    /// With a fresh proof, if the token needs one.
    pub(super) fn headers(&self, nonce: Option<&str>) -> Result<Lines, String> {
        let Self { sent, token, url, .. } = self;
        let scheme = if self.has_proof() { "DPoP" } else { "Bearer" };
        let mut headers = vec![
            ("authorization", format!("{scheme} {token}")),
            ("content-type", "application/json".into()),
            ("content-length", sent.body.len().to_string()),
        ];
        if let Some(key) = &self.proof_key {
            let claims = proof_claims(&sent.method, url, token, nonce, Clock::system().now());
            headers.push(("dpop", key.sign(&key.proof_header(), &claims)?));
        }
        Ok(headers)
    }

    /// As the gate sees it.
    pub(super) fn request<'a>(&'a self, headers: &'a Lines) -> Request<'a> {
        let headers = headers.iter().map(|(name, value)| (*name, value.as_bytes()));
        let certificate = self.certificate.as_deref().map(PeerCertificate::PercentEncodedPem);
        Request {
            host: self.origin.split_once("://").map_or("", |(_, host)| host),
            headers: Headers::new(headers.collect()),
            peer: Peer { address: Some(self.source), principal: "", certificate },
            pin: Some(&self.server),
            ..self.sent.request()
        }
    }

    /// As Envoy sends it.
    pub(super) fn check(&self, nonce: Option<&str>) -> Result<Bytes, String> {
        let headers = self.headers(nonce)?;
        let Request { method, host, target, headers, body, .. } = self.request(&headers);
        let mut check = check_request(method, (host, target), headers.all(), body);
        let attributes = check.attributes.get_or_insert_default();
        attributes.context_extensions.insert("server".into(), self.server.clone());
        let source = attributes.source.get_or_insert_default();
        source.certificate = self.certificate.clone().unwrap_or_default();
        if let Some(Endpoint::SocketAddress(socket)) =
            &mut source.address.get_or_insert_default().address
        {
            socket.address = self.source.to_string();
        }
        Ok(frame(&check))
    }
}
