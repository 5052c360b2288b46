//! The guarded servers, and which of them a request is for.

use std::borrow::Cow;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Request, uri};
use crate::base::Map;
use crate::base::http::{check_bare, is_same_url, parse_url};
use crate::base::names::excerpt;
use crate::base::problems::{Located, Problems};
use crate::base::tls::UpstreamTls;
use crate::base::values::words;
use crate::denial::{Denial, Reason};

/// An MCP server or REST API that the gate guards.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerConfig {
    /// The public URL: DPoP `htu`, default audience and RFC 9728 resource.
    pub url: Located<String>,
    /// Where the proxy sends its requests. A path here stands in place of the URL's.
    pub upstream: Option<Located<String>>,
    /// The `Host` that the upstream gets. Default: that of `upstream`.
    pub upstream_host: Option<Located<String>>,
    pub upstream_tls: Option<UpstreamTls>,
    /// `tenant:api`, for a server that offers this API alone, under its own tool names.
    pub api: Option<Located<String>>,
    #[serde(default)]
    pub protocol: Protocol,
    #[serde(default)]
    pub body: BodyMode,
    /// `false` states that a REST upstream never takes a query parameter or `_method` from the body,
    /// nor a body's field from the query. Default: true.
    pub merges_parameters: Option<bool>,
    /// What joins tenant, API and operation in a tool's name on the wire: `:` (default) or `__`.
    pub separator: Option<Located<String>>,
    /// Exact routes on this host that need no token, such as `GET /healthz`.
    #[serde(default)]
    pub public: Vec<Located<String>>,
    /// Leaves the credentials on the request, for an upstream that checks them too.
    #[serde(default)]
    pub keep_token: bool,
    #[serde(default)]
    pub mode: Mode,
    /// 200 answers refused MCP requests with a JSON-RPC error, for clients that die on a 403.
    pub refusal_status: Option<Located<u16>>,
    /// The upstream honours `x-toolgate-restrict`, so core calls that depend on it may pass.
    #[serde(default)]
    pub upstream_restricts: bool,
    /// Whether Envoy sends its responses to toolgate through ext_proc. Default: the top-level key.
    pub inspect_responses: Option<bool>,
    /// The scopes that clients should ask for, given in challenges and metadata.
    #[serde(default)]
    pub scopes: Vec<Located<String>>,
    /// How requests look at the gate, when an earlier hop rewrites them.
    #[serde(rename = "match")]
    pub seen_as: Option<MatchConfig>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MatchConfig {
    /// Further values of `Host`, with the port if the header has one.
    #[serde(default)]
    pub hosts: Vec<String>,
    /// The path that stands in place of the URL's.
    pub path: Option<Located<String>>,
}

words! {
    #[derive(Default)]
    Protocol {
        #[default]
        Mcp = "mcp",
        /// Method and path below the URL name the operation.
        Rest = "rest",
    }
}

words! {
    #[derive(Default)]
    BodyMode {
        /// A body, if there is one, must be JSON.
        #[default]
        Json = "json",
        /// Bodies pass unread, as for uploads.
        Ignore = "ignore",
    }
}

words! {
    #[derive(Default)]
    Mode {
        #[default]
        Enforce = "enforce",
        /// Every request passes, and what would have been refused is recorded.
        Observe = "observe",
    }
}

words! {
    Routing {
        /// Envoy routes on the same host and path that the gate matches.
        Host = "host",
    }
}

pub struct Server {
    /// Its place in the config, by which other modules find their part for it.
    pub index: usize,
    pub url: String,
    pub origin: String,
    /// The URL's path. A REST server's has no trailing slash.
    pub path: String,
    pub metadata_url: String,
    pub api: Option<String>,
    pub protocol: Protocol,
    pub body: BodyMode,
    pub merges_parameters: bool,
    pub separator: String,
    pub keep_token: bool,
    pub mode: Mode,
    pub refusal_status: u16,
    pub upstream_restricts: bool,
    pub inspect_responses: bool,
    pub scopes: Vec<String>,
    /// It has an `upstream`.
    pub is_proxied: bool,
    hosts: Vec<String>,
    /// The path as it reaches the gate.
    pub seen_path: String,
    metadata_path: String,
    public: Vec<(String, String)>,
}

impl Server {
    fn build(
        index: usize,
        config: &ServerConfig,
        inspect_responses: bool,
        problems: &mut Problems,
    ) -> Option<Self> {
        let url = problems.check(&config.url, parse_url(&config.url))?;
        problems.check(&config.url, check_bare(&url, "a server's URL"));
        let mut checked_path = |at: &Located<String>, path: &str| {
            problems
                .check(at, uri::check_path(path).map_err(|denial| format!("`{path}`: {denial}")));
            match config.protocol {
                Protocol::Mcp => path.to_owned(),
                Protocol::Rest => path.trim_end_matches('/').to_owned(),
            }
        };
        let path = checked_path(&config.url, url.path());
        let seen_path = match config.seen_as.as_ref().and_then(|seen| seen.path.as_ref()) {
            Some(seen) => checked_path(seen, seen),
            None => path.clone(),
        };
        let mut hosts = vec![url.authority().to_owned()];
        hosts.extend(
            url.port_or_known_default()
                .map(|port| format!("{}:{port}", url.host_str().unwrap_or_default())),
        );
        hosts.extend(
            config
                .seen_as
                .iter()
                .flat_map(|seen| &seen.hosts)
                .map(|host| host.to_ascii_lowercase()),
        );
        hosts.sort();
        hosts.dedup();

        config.check_options(problems);
        let origin = url.origin().ascii_serialization();
        let metadata_path = [METADATA_PATH, if path == "/" { "" } else { &path }].concat();
        Some(Self {
            index,
            url: config.canonical_url()?,
            metadata_url: [origin.as_str(), &metadata_path].concat(),
            origin,
            path,
            api: config.api.as_ref().map(|api| api.value.clone()),
            protocol: config.protocol,
            body: config.body,
            merges_parameters: config.merges_parameters.unwrap_or(true),
            separator: config.separator.as_ref().map_or(":", |separator| separator).to_owned(),
            keep_token: config.keep_token,
            mode: config.mode,
            refusal_status: config.refusal_status.as_ref().map_or(403, |status| status.value),
            upstream_restricts: config.upstream_restricts,
            inspect_responses: config.inspect_responses.unwrap_or(inspect_responses),
            scopes: config.scopes.iter().map(|scope| scope.value.clone()).collect(),
            is_proxied: config.upstream.is_some(),
            hosts,
            seen_path,
            metadata_path,
            public: config
                .public
                .iter()
                .filter_map(|route| problems.check(route, uri::parse_route(route)))
                .collect(),
        })
    }

    /// Whether `url` names this server, with or without a trailing slash.
    pub fn is_named(&self, url: &str) -> bool {
        is_same_url(url, &self.url)
    }

    /// The part of `path` below this server, if it is this server's.
    pub fn below<'a>(&self, path: &'a str) -> Option<&'a str> {
        let rest = path.strip_prefix(&self.seen_path)?;
        (rest.is_empty() || (self.protocol == Protocol::Rest && rest.starts_with('/')))
            .then_some(rest)
    }
}

impl ServerConfig {
    /// What [`Server::url`] will be.
    pub fn canonical_url(&self) -> Option<String> {
        let url = parse_url(&self.url).ok()?;
        let is_bare = url.path() == "/" && !self.url.ends_with('/');
        let path = match self.protocol {
            Protocol::Mcp if !is_bare => url.path(),
            Protocol::Mcp | Protocol::Rest => url.path().trim_end_matches('/'),
        };
        Some(url.origin().ascii_serialization() + path)
    }

    fn check_options(&self, problems: &mut Problems) {
        match (self.protocol, &self.api, self.body) {
            (Protocol::Rest, None, _) => {
                problems.error(&self.url, "a `rest` server needs `api: tenant:api`")
            }
            (Protocol::Mcp, _, BodyMode::Ignore) => {
                problems.error(
                    &self.url,
                    "`body: ignore` is for `rest` servers; an MCP call is its body",
                );
            }
            _ => {}
        }
        if let Some(separator) =
            self.separator.as_ref().filter(|text| !matches!(text.as_str(), ":" | "__"))
        {
            problems.error(separator, "`separator` is \":\" or \"__\"");
        }
        if let Some(status) =
            self.refusal_status.as_ref().filter(|status| !matches!(status.value, 200 | 403))
        {
            problems.error(status, "`refusal_status` is 403 or 200");
        }
        for scope in &self.scopes {
            problems.check(scope, crate::base::names::check_scope(scope));
        }
    }
}

pub struct Servers {
    all: Vec<Arc<Server>>,
    /// Longest path first.
    by_host: Map<String, Vec<Arc<Server>>>,
    needs_pin: bool,
}

impl Servers {
    pub fn build(
        configs: &[ServerConfig],
        routing: Option<Routing>,
        inspect_responses: bool,
        problems: &mut Problems,
    ) -> Self {
        let built = configs.iter().enumerate().filter_map(|(index, config)| {
            Server::build(index, config, inspect_responses, problems)
        });
        let all: Vec<_> = built.map(Arc::new).collect();
        let mut by_host: Map<String, Vec<Arc<Server>>> = Map::default();
        for server in &all {
            for host in &server.hosts {
                by_host.entry(host.clone()).or_default().push(Arc::clone(server));
            }
        }
        for neighbours in by_host.values_mut() {
            neighbours.sort_by_key(|server| std::cmp::Reverse(server.seen_path.len()));
        }
        let servers = Self { needs_pin: all.len() > 1 && routing.is_none(), all, by_host };
        for server in &servers.all {
            configs
                .get(server.index)
                .inspect(|config| servers.check_overlap(server, config, problems));
        }
        servers
    }

    fn check_overlap(&self, server: &Server, config: &ServerConfig, problems: &mut Problems) {
        for other in server.hosts.iter().filter_map(|host| self.by_host.get(host)).flatten() {
            // A pin can tell two servers in one place apart, but the proxy cannot.
            let is_routed = !self.needs_pin || server.is_proxied || other.is_proxied;
            let same_place = other.seen_path == server.seen_path && is_routed;
            if other.index < server.index && (same_place || other.is_named(&server.url)) {
                problems.error(
                    &config.url,
                    format!("requests for this server also match `{}`", other.url),
                );
            }
            let guarded = other.index != server.index || server.protocol == Protocol::Mcp;
            for (route, (_, path)) in config.public.iter().zip(&server.public) {
                // A server that lies inside a REST server's path keeps what is below its own.
                let inner = other.index != server.index
                    && server.below(path).is_some()
                    && server.seen_path.len() > other.seen_path.len();
                if guarded && !inner && other.below(path).is_some() {
                    problems
                        .error(route, format!("`{route}` would open `{}` to everyone", other.url));
                }
            }
        }
    }

    pub fn all(&self) -> &[Arc<Server>] {
        &self.all
    }

    pub fn named(&self, url: &str) -> Result<&Arc<Server>, String> {
        let urls = || {
            self.all
                .iter()
                .take(10)
                .map(|server| server.url.as_str())
                .collect::<Vec<_>>()
                .join(", ")
        };
        self.all
            .iter()
            .find(|server| server.is_named(url))
            .ok_or_else(|| format!("`{url}` is not in `servers`, which has {}", urls()))
    }

    pub fn route<'s, 'a>(&'s self, request: &Request<'a>) -> Result<Route<'s, 'a>, Denial> {
        uri::check_path(request.path())?;
        Reason::ServerNotPinned.unless(!self.needs_pin || request.pin.is_some())?;
        self.find(request)
    }

    /// The match alone, for a door that itself sends the request to the server that matches.
    pub fn find<'s, 'a>(&'s self, request: &Request<'a>) -> Result<Route<'s, 'a>, Denial> {
        let path = request.path();
        let host = match request.host.bytes().any(|byte| byte.is_ascii_uppercase()) {
            true => Cow::Owned(request.host.to_ascii_lowercase()),
            false => Cow::Borrowed(request.host),
        };
        let on_host = self.by_host.get(&*host).map_or(&[][..], Vec::as_slice);
        let candidates =
            on_host.iter().filter(|server| request.pin.is_none_or(|pin| server.is_named(pin)));
        let found = |server, kind| Ok(Route { server, kind });

        if path.starts_with(METADATA_PATH) && matches!(request.method, "GET" | "OPTIONS") {
            // Clients fall back to the root form, which is unambiguous for a host's only server.
            let alone = path == METADATA_PATH && candidates.clone().count() == 1;
            if let Some(server) =
                candidates.clone().find(|server| alone || server.metadata_path == path)
            {
                return found(server, RouteKind::Metadata);
            }
        }
        for server in candidates.clone() {
            let opens = |(method, route): &(String, String)| {
                route == path && (method == request.method || request.is_preflight())
            };
            if server.public.iter().any(opens) {
                return found(server, RouteKind::Public);
            }
            if let Some(below) = server.below(path) {
                return found(server, RouteKind::Guarded { below });
            }
        }
        Err(Reason::ServerUnknown.because(excerpt(&format!("{host}{path}"))))
    }
}

pub struct Route<'s, 'a> {
    pub server: &'s Arc<Server>,
    pub kind: RouteKind<'a>,
}

#[derive(Clone, Copy)]
pub enum RouteKind<'a> {
    Guarded { below: &'a str },
    Public,
    Metadata,
}

const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";
