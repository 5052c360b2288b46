//! The `listen` section of the config.

use std::fmt;
use std::net::{AddrParseError, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::base::files::Files;
use crate::base::http::{is_private, parse_url};
use crate::base::problems::{Located, Problems};
use crate::base::tls::TlsConfig;
use crate::base::values::Span;
use crate::call::ServerConfig;

/// Each address is `IP:PORT` or `unix:PATH`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ListenConfig {
    /// Envoy's ext_authz, and gRPC health. Default: 127.0.0.1:9191.
    ext_authz: Option<Located<String>>,
    /// `/healthz`, `/readyz` and `/metrics`. Default: 127.0.0.1:9192.
    admin: Option<Located<String>>,
    /// The reverse proxy. Off unless set.
    proxy: Option<Located<String>>,
    /// Approvals, agent registration and revocation. Off unless set.
    pub portal: Option<Located<String>>,
    /// TLS for ext_authz. With `client_ca`, Envoy must present a certificate.
    pub ext_authz_tls: Option<TlsConfig>,
    /// Lets `ext_authz` listen off loopback without TLS, for a mesh that adds mTLS.
    ext_authz_allow_http: bool,
    /// Lets `proxy` listen off loopback without TLS for a server whose `url` is plain HTTP.
    proxy_allow_http: bool,
    /// How long calls in flight may take to finish after `drain_delay`. Default: 25s.
    pub drain_timeout: Option<Span>,
    /// How long to go on taking checks after SIGTERM, while reporting not ready.
    pub drain_delay: Option<Span>,
}

impl ListenConfig {
    pub fn addresses(&self, files: &Files, problems: &mut Problems) -> (Address, Address) {
        let mut address = |given: &Option<Located<String>>, port| {
            let parsed =
                given.as_ref().and_then(|text| problems.check(text, Address::parse(text, files)));
            parsed.unwrap_or(Address::Tcp((Ipv4Addr::LOCALHOST, port).into()))
        };
        (address(&self.ext_authz, 9191), address(&self.admin, 9192))
    }

    /// Rejects a listener that would receive tokens from the network in plain text.
    ///
    /// A proxy without TLS is accepted for `https://` servers, where a load balancer terminates TLS.
    pub fn check_encryption(
        &self,
        has_tls: bool,
        servers: &[ServerConfig],
        problems: &mut Problems,
    ) {
        if let Some(address) = self.ext_authz.as_ref().filter(|address| is_off_loopback(address))
            && self.ext_authz_tls.is_none()
            && !self.ext_authz_allow_http
        {
            problems.error(address, "`listen.ext_authz` is not on loopback, so tokens would cross the network unencrypted; set `listen.ext_authz_tls`, or `listen.ext_authz_allow_http: true` inside a mesh");
        }
        let is_plain_http = |server: &&ServerConfig| {
            server.upstream.is_some() && parse_url(&server.url).is_ok_and(|url| !is_private(&url))
        };
        if let Some(address) = self.proxy.as_ref().filter(|address| is_off_loopback(address))
            && !has_tls
            && !self.proxy_allow_http
            && let Some(server) = servers.iter().find(is_plain_http)
        {
            let url = &server.url.value;
            problems.error(address, format!("`listen.proxy` is not on loopback, so tokens for `{url}` would cross the network unencrypted; set `tls` and an `https://` URL, or `listen.proxy_allow_http: true` inside a mesh"));
        }
    }

    pub fn has_proxy(&self) -> bool {
        self.proxy.is_some()
    }

    /// The proxy's and the portal's.
    pub fn optional(&self, files: &Files, problems: &mut Problems) -> [Option<Address>; 2] {
        [&self.proxy, &self.portal].map(|given| {
            given.as_ref().and_then(|text| problems.check(text, Address::parse(text, files)))
        })
    }
}

fn is_off_loopback(address: &str) -> bool {
    parse_socket_address(address).is_ok_and(|address| !address.ip().to_canonical().is_loopback())
}

fn parse_socket_address(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.replacen("localhost:", "127.0.0.1:", 1).parse()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    pub fn parse(text: &str, files: &Files) -> Result<Self, String> {
        match text.strip_prefix("unix:") {
            Some(path) => Ok(Self::Unix(files.resolve(Path::new(path.strip_prefix("//").unwrap_or(path))))),
            None => parse_socket_address(text).map(Self::Tcp).map_err(|_| {
                format!("`{text}` is not an address such as `127.0.0.1:9191`, `0.0.0.0:9191` or `unix:/run/toolgate.sock`")
            }),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(formatter),
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
        }
    }
}
