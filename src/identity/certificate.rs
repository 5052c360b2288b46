//! Finds the thumbprint of the client's certificate, for RFC 8705.

use std::sync::OnceLock;

use percent_encoding::percent_decode_str;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::xfcc;
use crate::base::crypto::Digest;
use crate::call::{Header, PeerCertificate, Request};
use crate::denial::{Denial, Reason};

/// A certificate as Envoy sends it, and its thumbprint.
pub type KnownCertificate = OnceLock<(Box<str>, Digest)>;

/// Whom the operator believes when they write `x-forwarded-client-cert`.
#[derive(Default)]
pub struct XfccTrust {
    /// The Envoy that asks the gate.
    envoy: bool,
    /// The mTLS identities of gateways one hop before it.
    gateways: Vec<String>,
}

impl XfccTrust {
    pub fn new(names: &[String]) -> Self {
        let (envoy, gateways): (Vec<_>, _) =
            names.iter().cloned().partition(|name| name == "envoy");
        Self { envoy: !envoy.is_empty(), gateways }
    }

    /// `known` keeps the first certificate seen with one token, as decoding PEM is slow.
    pub fn client_certificate(
        &self,
        request: &Request<'_>,
        known: &KnownCertificate,
    ) -> Result<Digest, Denial> {
        let from_gateway = self.gateways.iter().any(|gateway| gateway == request.peer.principal)
            && !request.peer.principal.is_empty();
        match request.peer.certificate {
            // The gateway's element comes first, and then Envoy's own about the gateway.
            _ if from_gateway => forwarded(request, 2),
            Some(PeerCertificate::Der(der)) => Ok(Digest::of(der)),
            Some(PeerCertificate::PercentEncodedPem(pem)) => match known.get() {
                Some((text, thumbprint)) if **text == *pem => Ok(*thumbprint),
                _ => {
                    let decoded: Vec<u8> = percent_decode_str(pem).collect();
                    let der = CertificateDer::from_pem_slice(&decoded)
                        .map_err(|_| Reason::CertificateUnreadable)?;
                    let thumbprint = Digest::of(&der);
                    known.get_or_init(|| (pem.into(), thumbprint));
                    Ok(thumbprint)
                }
            },
            None if self.envoy => forwarded(request, 1),
            None if request.headers.has(Header::ClientCertificate) => {
                Err(Reason::CertificateMissing
                    .because("`x-forwarded-client-cert` counts only from those in `trust_xfcc`"))
            }
            None => Err(Reason::CertificateMissing.because(
                "the proxy asks for it only with `tls.client_ca`; Envoy passes it on only with `include_peer_certificate`, or by `trust_xfcc`",
            )),
        }
    }
}

/// The first of exactly `count` elements. Any other count means that someone else wrote one.
fn forwarded(request: &Request<'_>, count: usize) -> Result<Digest, Denial> {
    let header = request
        .headers
        .one(Header::ClientCertificate)
        .map_err(|_| Reason::CertificateUnreadable)?;
    let header = header
        .ok_or_else(|| Reason::CertificateMissing.because("no `x-forwarded-client-cert` came"))?;
    let hashes = xfcc::hashes(header).ok_or(Reason::CertificateUnreadable)?;
    match hashes.first() {
        Some(&Some(hash)) if hashes.len() == count => Ok(hash),
        Some(None) if hashes.len() == count => {
            Err(Reason::CertificateMissing.because("`x-forwarded-client-cert` has no `Hash`"))
        }
        _ => Err(Reason::CertificateMissing.because(format!(
            "`x-forwarded-client-cert` has {} elements where the trusted hops write {count}",
            hashes.len()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::{Headers, Peer};

    // The example of RFC 8705, appendix A.
    const CERTIFICATE: &str = "MIIBBjCBrAIBAjAKBggqhkjOPQQDAjAPMQ0wCwYDVQQDDARtdGxzMB4XDTE4MTAxODEyMzcwOVoXDTIyMDUwMjEyMzcwOVowDzENMAsGA1UEAwwEbXRsczBZMBMGByqGSM49AgEGCCqGSM49AwEHA0IABNcnyxwqV6hY8QnhxxzFQ03C7HKW9OylMbnQZjjJ/Au08/coZwxS7LfA4vOLS9WuneIXhbGGWvsDSb0tH6IxLm8wCgYIKoZIzj0EAwIDSQAwRgIhAP0RC1E+vwJD/D1AGHGzuri+hlV/PpQEKTWUVeORWz83AiEA5x2eXZOVbUlJSGQgjwD5vaUaKlLR50Q2DmFfQj1L+SY=";
    const THUMBPRINT: &str = "A4DtL2JmUMhAsvJj5tKyn64SqzmuXbMrJa0n761y5v0";

    #[test]
    fn the_rfc_8705_example_has_its_thumbprint_by_either_route() {
        let pem = format!(
            "-----BEGIN%20CERTIFICATE-----%0A{}%0A-----END%20CERTIFICATE-----%0A",
            CERTIFICATE.replace('/', "%2F")
        );
        let peer =
            Peer { certificate: Some(PeerCertificate::PercentEncodedPem(&pem)), ..Peer::default() };
        let direct = XfccTrust::default()
            .client_certificate(&Request { peer, ..Request::default() }, &OnceLock::new());
        assert_eq!(direct.unwrap().to_string(), THUMBPRINT);

        let header = b"Hash=0380ed2f626650c840b2f263e6d2b29fae12ab39ae5db32b25ad27efad72e6fd";
        let headers = Headers::new(vec![("x-forwarded-client-cert", header)]);
        let forwarded = XfccTrust::new(&["envoy".into()])
            .client_certificate(&Request { headers, ..Request::default() }, &OnceLock::new());
        assert_eq!(forwarded.unwrap().to_string(), THUMBPRINT);
    }
}
