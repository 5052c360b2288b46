//! One request from a client, and the gate's view of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method, Version};
use hyper::body::Incoming;

use super::{Inbound, Link};
use crate::call::{Header, Headers, Peer, PeerCertificate, Request};
use crate::denial::{Denial, Reason};

pub struct Visit {
    /// Without the headers that were meant for this hop alone.
    pub head: Parts,
    pub body: Inbound,
    pub link: Arc<Link>,
}

impl Visit {
    pub(super) fn new(request: http::Request<Incoming>, link: Arc<Link>) -> Self {
        let (mut head, body) = request.into_parts();
        // Before the check, or the gate would judge by a header that the upstream never gets.
        remove_hop_headers(&mut head.headers);
        // Java's client offers this with every plain request, and goes on without it.
        if head.headers.get(UPGRADE).is_some_and(|protocol| protocol == "h2c") {
            head.headers.remove(UPGRADE);
        }
        let body = Inbound::new(body, head.version == Version::HTTP_2, Arc::clone(&link));
        Self { head, body, link }
    }

    /// Refuses a request that the hop before could have read as another.
    pub fn check(&self) -> Result<(), Denial> {
        let Parts { method, uri, headers, .. } = &self.head;
        let ambiguous = |cause: &'static str| Reason::FramingAmbiguous.because(cause);
        Reason::UpgradeRefused.unless(method != Method::CONNECT)?;
        (headers.len() <= MAX_HEADERS)
            .ok_or_else(|| Reason::HeaderInvalid.because("there are more than 100"))?;
        let mut hosts = headers.get_all(HOST).iter();
        match (hosts.next(), hosts.next(), uri.authority()) {
            (_, Some(_), _) => return Err(ambiguous("`Host` is repeated")),
            (None, _, None) => return Err(ambiguous("`Host` is missing")),
            (Some(host), _, Some(target))
                if !host.as_bytes().eq_ignore_ascii_case(target.as_str().as_bytes()) =>
            {
                return Err(ambiguous("`Host` differs from the target's"));
            }
            _ => {}
        }
        let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
        let Some(coding) = codings.next() else { return Ok(()) };
        if !coding.as_bytes().eq_ignore_ascii_case(b"chunked") || codings.next().is_some() {
            return Err(ambiguous("`Transfer-Encoding` is not just `chunked`"));
        }
        (!self.link.framed_twice.load(Relaxed)).ok_or_else(|| ambiguous("both were sent"))
    }

    /// The whole body, if it comes in time, is within `limit`, and there is memory for it.
    pub async fn read(&mut self, limit: usize) -> Result<Bytes, Denial> {
        let Parts { uri, headers, .. } = &self.head;
        let head_bytes = || {
            let lines = headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 128);
            lines.sum::<usize>() + uri.path_and_query().map_or(0, |target| target.as_str().len())
        };
        self.body.gather(limit, head_bytes).await
    }

    pub fn host(&self) -> &str {
        match self.head.uri.authority() {
            Some(authority) => authority.as_str(),
            None => {
                self.head.headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default()
            }
        }
    }

    /// The request without its headers and body, which is enough to route it.
    pub fn line(&self) -> Request<'_> {
        Request {
            method: self.head.method.as_str(),
            host: self.host(),
            target: self.head.uri.path_and_query().map_or("/", |target| target.as_str()),
            ..Request::default()
        }
    }

    /// The gate's view. `body` is what [`Visit::read`] gave, or empty.
    pub fn request<'a>(&'a self, body: &'a [u8]) -> Request<'a> {
        let sent = self.head.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
        let mut all = Vec::with_capacity(self.head.headers.len() + 2);
        // Here no Envoy stands between the client and the gate, so the client wrote it.
        all.extend(sent.filter(|(name, _)| *name != Header::ClientCertificate.name()));
        // As Envoy does. The gate skips one such entry, which must not be a trusted hop's.
        if self.link.address.is_some() {
            all.push(("x-forwarded-for", self.link.address_text.as_bytes()));
        }
        // HTTP/2 need not announce a body.
        if !self.body.is_over() && self.body.length().is_none() {
            all.push((Header::TransferEncoding.name(), b"chunked"));
        }
        let certificate = self.link.certificate.as_deref().map(PeerCertificate::Der);
        Request {
            headers: Headers::new(all),
            body,
            peer: Peer { address: self.link.address, certificate, ..Peer::default() },
            ..self.line()
        }
    }
}

/// RFC 9110 section 7.6.1. Those that frame the message stay, for the caller to check.
pub fn remove_hop_headers(headers: &mut HeaderMap) {
    let is_hop = |name: &&HeaderName| {
        matches!(
            name.as_str(),
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "proxy-authorization"
                | "proxy-authenticate"
                | "te"
                | "trailer"
                | "expect"
                | "http2-settings"
        )
    };
    let named = headers.get_all(CONNECTION).iter();
    let named = named.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    let named = named.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok());
    let doomed: Vec<_> = named
        .filter(|name| ![HOST, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE].contains(name))
        .chain(headers.keys().filter(is_hop).cloned())
        .collect();
    for name in doomed {
        headers.remove(name);
    }
}

/// hyper's own limit for HTTP/1.1.
const MAX_HEADERS: usize = 100;
