//! The `proxy` section of the config, and each server's upstream.

use std::num::{NonZeroU16, NonZeroUsize};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use http::uri::{Authority, PathAndQuery};
use rustls::pki_types::ServerName;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Settings;
use crate::base::Map;
use crate::base::crypto::Digest;
use crate::base::files::Files;
use crate::base::http::{MAX_CONNECTION_AGE, check_bare, is_private, parse_url};
use crate::base::memory_budget::CONNECTION_BYTES;
use crate::base::problems::{Located, Problems};
use crate::base::tls::UpstreamTls;
use crate::base::values::Span;
use crate::call::{Protocol, Server, ServerConfig, uri};

/// Limits of the proxy. The first four hold for the portal too, and the first three for ext_authz.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ProxyConfig {
    /// Clients' connections. One more is closed at once. Default: 10000, or fewer under a small memory limit.
    max_connections: Option<NonZeroUsize>,
    /// Memory for request bodies that have yet to be checked or sent, and as much for answers. Default: a quarter of the memory limit, from 48 to 256.
    max_buffered_mib: Option<NonZeroU16>,
    /// For a TLS handshake, a first request, a checked body, and a pause in an upload. Default: 30s.
    request_timeout: Option<Span>,
    /// How long a client may neither send a request nor read its answer. Default: 90s.
    idle_timeout: Option<Span>,
    /// For a connection to an upstream, with its TLS. Default: 5s.
    connect_timeout: Option<Span>,
    /// How long an upstream may be silent, except within an event stream. Default: 5m.
    answer_timeout: Option<Span>,
    /// How long an unused connection to an upstream is kept. Keep it below the upstream's own. Default: 4s.
    upstream_idle_timeout: Option<Span>,
    /// How long a connection to an upstream is reused, before its name is resolved again. Default: 30s.
    upstream_max_age: Option<Span>,
    /// Lets a server with `keep_token` have a plain HTTP `upstream` on another host, for a mesh that adds mTLS.
    upstream_allow_http: bool,
}

impl ProxyConfig {
    /// The smallest memory limit whose defaults are at least the limits that are set here.
    pub fn required_memory_bytes(&self) -> usize {
        let connection_count = self.max_connections.map_or(0, NonZeroUsize::get);
        let connection_bytes = connection_count.saturating_mul(CONNECTION_BYTES);
        connection_bytes.max(self.max_buffered_bytes().unwrap_or(0)).saturating_mul(4)
    }

    fn max_buffered_bytes(&self) -> Option<usize> {
        self.max_buffered_mib.map(|mib| usize::from(mib.get()) << 20)
    }
}

#[derive(Clone, Copy)]
pub struct ProxyLimits {
    pub max_connections: usize,
    /// In bytes.
    pub max_buffered: usize,
    pub request_timeout: Duration,
    pub idle_timeout: Duration,
    pub connect_timeout: Duration,
    pub answer_timeout: Duration,
    pub upstream_idle_timeout: Duration,
    pub upstream_max_age: Duration,
}

pub struct Proxying {
    pub limits: ProxyLimits,
    /// By the server's URL, which holds across a reload as its index does not.
    upstreams: Map<String, Arc<Upstream>>,
}

impl Proxying {
    pub(super) fn build(
        (config, servers): (&ProxyConfig, &[ServerConfig]),
        settings: &Settings,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Self {
        let seconds =
            |span: Option<Span>, default| span.map_or(Duration::from_secs(default), |span| span.0);
        let limits = ProxyLimits {
            max_connections: config
                .max_connections
                .map_or(settings.memory_limit.default_connection_count(), NonZeroUsize::get),
            max_buffered: config
                .max_buffered_bytes()
                .unwrap_or(settings.memory_limit.default_buffer_bytes()),
            request_timeout: seconds(config.request_timeout, 30),
            idle_timeout: seconds(config.idle_timeout, 90),
            connect_timeout: seconds(config.connect_timeout, 5),
            answer_timeout: seconds(config.answer_timeout, 300),
            upstream_idle_timeout: seconds(config.upstream_idle_timeout, 4),
            upstream_max_age: config.upstream_max_age.map_or(MAX_CONNECTION_AGE, |span| span.0),
        };
        let mut upstreams = Map::default();
        for server in servers {
            match &server.upstream {
                Some(text) => {
                    if server.keep_token
                        && settings.proxy.is_some()
                        && !config.upstream_allow_http
                        && parse_url(text).is_ok_and(|url| !is_private(&url))
                    {
                        problems.error(text, "with `keep_token`, tokens would reach this `upstream` unencrypted; use https, or set `proxy.upstream_allow_http: true` inside a mesh");
                    }
                    let upstream = Upstream::build(text, server, files, problems).map(Arc::new);
                    upstreams.extend(server.canonical_url().zip(upstream));
                }
                None if server.upstream_host.is_some() || server.upstream_tls.is_some() => {
                    problems.error(
                        &server.url,
                        "`upstream_host` and `upstream_tls` need an `upstream`",
                    );
                }
                None => {}
            }
        }
        if let Some(server) = servers.first()
            && settings.proxy.is_some()
            && servers.iter().all(|server| server.upstream.is_none())
        {
            problems.warn(&server.url, "`listen.proxy` is set, but no server has an `upstream`, so the proxy refuses every request");
        }
        Self { limits, upstreams }
    }

    pub fn upstream(&self, server: &Server) -> Option<&Arc<Upstream>> {
        self.upstreams.get(&server.url)
    }
}

/// Where the proxy sends a server's requests.
pub struct Upstream {
    /// The same for all upstreams that may share a connection.
    pub key: Digest,
    pub name: String,
    pub port: u16,
    pub tls: Option<(Arc<rustls::ClientConfig>, ServerName<'static>)>,
    pub host: HeaderValue,
    /// What stands in place of the server's path. Without it, paths go on as they came.
    pub path: Option<PathAndQuery>,
}

impl Upstream {
    fn build(
        text: &Located<String>,
        server: &ServerConfig,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Self> {
        let url = problems.check(text, parse_url(text))?;
        problems.check(text, check_bare(&url, "an `upstream`"));
        let path = (url.path() != "/" || text.ends_with('/')).then(|| url.path());
        if let Some(path) = path {
            problems
                .check(text, uri::check_path(path).map_err(|denial| format!("`{path}`: {denial}")));
        }
        // A public route keeps its path, which must not be where the guarded calls go.
        for route in server.public.iter().filter(|_| server.protocol == Protocol::Mcp) {
            if uri::parse_route(route).is_ok_and(|(_, open)| {
                Some(open.trim_end_matches('/')) == path.map(|path| path.trim_end_matches('/'))
            }) {
                problems.error(route, format!("`{route}` would open the `upstream` to everyone"));
            }
        }
        let host = match &server.upstream_host {
            Some(host) => problems.check(host, header(host))?,
            None => problems.check(text, header(url.authority()))?,
        };
        let (name, port) = (url.host_str()?.trim_matches(['[', ']']), url.port_or_known_default()?);
        let (tls, trust) = match (url.scheme(), &server.upstream_tls) {
            ("https", given) => {
                let default = UpstreamTls::default();
                let (tls, name, trust) =
                    given.as_ref().unwrap_or(&default).build((text, name), files, problems)?;
                (Some((tls, name)), trust.to_string())
            }
            (_, None) => (None, String::new()),
            (_, Some(_)) => {
                problems
                    .error(text, "`upstream_tls` needs an `upstream` that starts with `https://`");
                return None;
            }
        };
        let path = path.map(|path| path.parse().map_err(|_| format!("`{path}` is not a path")));
        Some(Self {
            key: Digest::of_parts([name, &port.to_string(), &trust]),
            name: name.to_owned(),
            port,
            tls,
            host,
            path: problems.check(text, path.transpose())?,
        })
    }
}

fn header(host: &str) -> Result<HeaderValue, String> {
    let value = host.parse::<Authority>().ok().and_then(|_| HeaderValue::from_str(host).ok());
    value.ok_or_else(|| format!("`{host}` is not a host such as `localhost:3000`"))
}
