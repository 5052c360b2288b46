//! The borrowed view of a request that every door hands to the gate.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};

use rustls::pki_types::CertificateDer;
use webpki::EndEntityCert;

use crate::denial::{Denial, Reason};

#[derive(Default)]
pub struct Request<'a> {
    pub method: &'a str,
    pub host: &'a str,
    /// Path and query, undecoded.
    pub target: &'a str,
    pub headers: Headers<'a>,
    pub body: &'a [u8],
    pub peer: Peer<'a>,
    /// The URL of the server that the operator says this request reaches.
    pub pin: Option<&'a str>,
    /// The frontend is known not to pass responses to toolgate.
    pub lacks_response_filter: bool,
}

impl<'a> Request<'a> {
    pub fn path(&self) -> &'a str {
        self.target.split_once('?').map_or(self.target, |(path, _)| path)
    }

    pub fn query(&self) -> &'a str {
        self.target.split_once('?').map_or("", |(_, query)| query)
    }

    pub fn is_preflight(&self) -> bool {
        self.method == "OPTIONS"
            && self.headers.has(Header::Origin)
            && self.headers.has(Header::PreflightMethod)
            && !self.has_body()
    }

    pub fn accepts_events(&self) -> bool {
        let mut accepted = self.headers.all().iter().filter(|(name, _)| *name == "accept");
        accepted.any(|(_, kinds)| memchr::memmem::find(kinds, b"text/event-stream").is_some())
    }

    /// Whether a body came, or was announced: a proxy may not have passed it on.
    pub fn has_body(&self) -> bool {
        !self.body.is_empty()
            || self.headers.has(Header::TransferEncoding)
            || !matches!(self.headers.one(Header::ContentLength), Ok(None | Some("0")))
    }

    /// The client's address, when `trusted_hops` proxies stand between it and the door's peer.
    pub fn source(&self, trusted_hops: usize) -> Option<IpAddr> {
        let Some(hops_behind_peer) = trusted_hops.checked_sub(1) else { return self.peer.address };
        self.behind_peer().nth(hops_behind_peer)?
    }

    /// The entries of `x-forwarded-for`, the nearest first. None stands for one that is no address.
    pub fn behind_peer(&self) -> impl Iterator<Item = Option<IpAddr>> {
        let lines = self.headers.all().iter().filter(|(name, _)| *name == "x-forwarded-for");
        let entries = lines.flat_map(|(_, value)| value.split(|&byte| byte == b','));
        let mut nearest_first = entries.rev().map(parse_address).peekable();
        // Envoy appends its own peer when `use_remote_address` is on.
        nearest_first.next_if(|entry| entry.is_some() && *entry == self.peer.address);
        nearest_first
    }

    /// The trace id of a valid W3C `traceparent`.
    pub fn trace_id(&self) -> Option<&'a str> {
        let id = self.headers.one(Header::Traceparent).ok()??.split('-').nth(1)?;
        (id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
    }
}

fn parse_address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?.trim();
    let address = text.parse().or_else(|_| text.parse().map(|socket: SocketAddr| socket.ip()));
    address.ok().map(|address| address.to_canonical())
}

/// What follows `words` in a header's name, as `subject` follows `x` and `toolgate`.
pub fn header_suffix<'a>(name: &'a str, words: &[&str]) -> Option<&'a str> {
    words.iter().try_fold(name, |rest, word| rest.strip_prefix(word)?.strip_prefix(is_separator))
}

/// CGI-style servers read `_` in a header's name as `-`, and some read all punctuation so.
fn is_separator(character: char) -> bool {
    character.is_ascii_punctuation()
}

/// The other end of the connection that the request came over.
#[derive(Default)]
pub struct Peer<'a> {
    pub address: Option<IpAddr>,
    /// Its mTLS identity, such as a SPIFFE id.
    pub principal: &'a str,
    pub certificate: Option<PeerCertificate<'a>>,
}

impl<'a> Peer<'a> {
    /// The verified mTLS identity: the principal that Envoy reports, or else the first URI name
    /// or DNS name in the certificate that the proxy verified. Each call parses that certificate.
    pub fn identity(&self) -> Option<Cow<'a, str>> {
        if !self.principal.is_empty() {
            return Some(self.principal.into());
        }
        let Some(PeerCertificate::Der(der)) = self.certificate else { return None };
        let der = CertificateDer::from(der);
        let certificate = EndEntityCert::try_from(&der).ok()?;
        let name = certificate.valid_uri_names().chain(certificate.valid_dns_names()).next()?;
        Some(name.to_owned().into())
    }
}

#[derive(Clone, Copy)]
pub enum PeerCertificate<'a> {
    Der(&'a [u8]),
    /// As Envoy sends it.
    PercentEncodedPem(&'a str),
}

/// All of a request's headers, with those that the gate reads found in one pass.
#[derive(Default)]
pub struct Headers<'a> {
    all: Vec<(&'a str, &'a [u8])>,
    known: [Slot<'a>; Header::COUNT],
    disguised: Option<Header>,
}

impl<'a> Headers<'a> {
    /// Names must be in lower case.
    pub fn new(all: Vec<(&'a str, &'a [u8])>) -> Self {
        let mut headers = Self::default();
        for &(name, value) in &all {
            if let Some(header) = Header::named(name) {
                let Some(slot) = headers.known.get_mut(header as usize) else { continue };
                *slot = if matches!(slot, Slot::Absent) { Slot::One(value) } else { Slot::Several };
            } else if name.contains(|c| c != '-' && is_separator(c)) {
                let folded = name.replace(is_separator, "-");
                headers.disguised = headers.disguised.or(Header::named(&folded));
            }
        }
        Self { all, ..headers }
    }

    pub fn all(&self) -> &[(&'a str, &'a [u8])] {
        &self.all
    }

    pub fn has(&self, header: Header) -> bool {
        !matches!(self.slot(header), Slot::Absent)
    }

    pub fn one(&self, header: Header) -> Result<Option<&'a str>, Denial> {
        match self.slot(header) {
            Slot::Absent => Ok(None),
            Slot::One(value) => match str::from_utf8(value) {
                Ok(text) => Ok(Some(text.trim_ascii())),
                Err(_) => Err(Reason::HeaderInvalid.because(header.name())),
            },
            Slot::Several => Err(Reason::HeaderRepeated.because(header.name())),
        }
    }

    /// Refuses `mcp_name` for `mcp-name` and the like, which CGI-style servers take for one header.
    pub fn check_spelling(&self) -> Result<(), Denial> {
        let disguised = self.disguised.map(Header::name);
        disguised.map_or(Ok(()), |name| {
            Err(Reason::HeaderInvalid.because(format!("`{name}` must be spelled with `-`")))
        })
    }

    fn slot(&self, header: Header) -> Slot<'a> {
        self.known.get(header as usize).copied().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Default)]
enum Slot<'a> {
    #[default]
    Absent,
    One(&'a [u8]),
    Several,
}

macro_rules! headers {
    ($($variant:ident = $name:literal $(| $other:literal)*,)+) => {
        /// The headers that the gate reads.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Header {
            $($variant,)+
        }

        impl Header {
            const COUNT: usize = [$($name,)+].len();

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            fn named(name: &str) -> Option<Self> {
                match name {
                    $($name $(| $other)* => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

headers! {
    Authorization = "authorization",
    Dpop = "dpop",
    ClientCertificate = "x-forwarded-client-cert",
    ContentType = "content-type",
    ContentLength = "content-length",
    ContentEncoding = "content-encoding",
    TransferEncoding = "transfer-encoding",
    PartialBody = "x-envoy-auth-partial-body",
    Upgrade = "upgrade",
    Override = "x-http-method-override" | "x-http-method" | "x-method-override" | "x-rewrite-url",
    OriginalUrl = "x-original-url",
    Origin = "origin",
    PreflightMethod = "access-control-request-method",
    McpVersion = "mcp-protocol-version",
    McpMethod = "mcp-method",
    McpName = "mcp-name",
    McpSession = "mcp-session-id",
    LastEventId = "last-event-id",
    Attestation = "toolgate-attestation",
    Conversation = "toolgate-conversation",
    Traceparent = "traceparent",
}
