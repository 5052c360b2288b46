//! The `store` section of the config. No message here repeats the URL, which may hold a password.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use url::{Host, Url};

use super::proofs::PROOF_BYTES;
use super::shared::Server;
use crate::base::files::{Files, one_secret};
use crate::base::memory_budget::MemoryLimit;
use crate::base::problems::{Located, Problems};
use crate::base::tls::{certificates, private_key};
use crate::base::values::Span;

/// A Valkey or Redis server that replicas share: its URL, or a mapping that holds one.
pub struct StoreConfig(Box<StoreOptions>);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StoreOptions {
    /// `redis://[[user]:password@]host[:port][/database]`, or `rediss://` for TLS.
    url: Located<String>,
    /// Whether `url` is a node of a Cluster.
    #[serde(default)]
    cluster: bool,
    /// Allows `redis://` off loopback, for a network that a mesh encrypts.
    #[serde(default)]
    allow_plaintext: bool,
    password_file: Option<Located<PathBuf>>,
    /// The roots that the server's certificate must lead to. Default: the system's.
    ca_file: Option<Located<PathBuf>>,
    /// A client certificate chain, leaf first.
    cert: Option<Located<PathBuf>>,
    key: Option<Located<PathBuf>>,
    /// Begins every key, so that separate fleets can use one server. Default: `toolgate`.
    prefix: Option<Located<String>>,
    /// How long a check waits for the store. Default: 250ms.
    timeout: Option<Span>,
}

#[derive(Clone, PartialEq)]
pub struct StoreSettings {
    pub state_dir: PathBuf,
    pub proof_capacity: usize,
    /// Sizes the tables of the embedded store.
    pub memory_limit: MemoryLimit,
    pub(super) server: Option<Server>,
}

const DEFAULT_PROOF_CAPACITY: usize = 2_000_000;

impl StoreSettings {
    /// Uses no network.
    pub fn build(
        shared: Option<&Located<StoreConfig>>,
        state_dir: PathBuf,
        proof_capacity: Option<NonZeroUsize>,
        memory_limit: MemoryLimit,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Self {
        let server = shared.and_then(|shared| {
            let server = shared.0.build(shared.line, files, problems)?;
            problems.check(shared, server.check()).map(|()| server)
        });
        let default_proof_capacity = match shared {
            Some(_) => DEFAULT_PROOF_CAPACITY,
            None => DEFAULT_PROOF_CAPACITY.min(memory_limit.replay_bytes() / PROOF_BYTES),
        };
        let proof_capacity = proof_capacity.map_or(default_proof_capacity, NonZeroUsize::get);
        Self { state_dir, proof_capacity, memory_limit, server }
    }

    pub fn is_shared(&self) -> bool {
        self.server.is_some()
    }
}

impl StoreOptions {
    fn build(&self, line: u64, files: &mut Files, problems: &mut Problems) -> Option<Server> {
        let url = Located { value: (), line: self.url.line.max(line) };
        let mut server = problems.check(&url, parse_url(&self.url))?;
        server.cluster = self.cluster;
        server.timeout = self.timeout.map_or(server.timeout, |span| span.0);
        let has_password = server.password.is_some();
        let uses_tls = self.ca_file.is_some() || self.cert.is_some();
        let faults = [
            (
                !server.tls && !is_loopback(&server.host) && !self.allow_plaintext,
                "anyone on the path to the store could read its password and grant approvals; use `rediss://`, or write `store: {url: ..., allow_plaintext: true}` inside a mesh",
            ),
            (
                self.cluster && server.database != 0,
                "a Cluster takes no database number; remove it from the URL, and set `prefix`",
            ),
            (
                has_password && self.password_file.is_some(),
                "the store has a password in its URL and a `password_file`; keep one",
            ),
            (
                server.user.is_some() && !has_password && self.password_file.is_none(),
                "the store's URL has a user and no password; write `user:password@` or `:password@`, or set `password_file`",
            ),
            (
                uses_tls && !server.tls,
                "the store's `ca_file` and `cert` are for TLS; start its URL with `rediss://`",
            ),
            (
                self.cert.is_some() != self.key.is_some(),
                "the store's `cert` and `key` go together; set both",
            ),
        ];
        let mut sound = true;
        for (_, fault) in faults.into_iter().filter(|&(found, _)| found) {
            problems.error(&url, fault);
            sound = false;
        }
        if let Some(prefix) = &self.prefix {
            let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
            if !(1..=64).contains(&prefix.len()) || !prefix.bytes().all(plain) {
                problems.error(prefix, "`prefix` takes 1 to 64 letters, digits and `-_.:`");
            }
            server.prefix.clone_from(prefix);
        }
        let mut file = |path: &Option<Located<PathBuf>>, check: fn(&str) -> Result<(), String>| {
            let path = path.as_ref()?;
            let resolved = files.resolve(Path::new(&path.value));
            let checked = files.secret(&resolved).and_then(|text| check(&text));
            sound &= problems.check(path, checked).is_some();
            Some(resolved)
        };
        server.password_file = file(&self.password_file, |text| one_secret(text).map(drop));
        server.ca_file = file(&self.ca_file, |pem| certificates(pem).map(drop));
        let cert = file(&self.cert, |pem| certificates(pem).map(drop));
        server.identity = cert.zip(file(&self.key, |pem| private_key(pem).map(drop)));
        sound.then_some(server)
    }
}

/// The URL parser leaves the host of a `redis://` URL as text, even if it is an IPv4 address.
fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn parse_url(text: &str) -> Result<Server, String> {
    let refused = |cause: &str| {
        format!(
            "the store's URL {cause}; write it like `rediss://valkey:6379` or `rediss://user:password@valkey:6379/0`, with the password percent-encoded"
        )
    };
    let url = Url::parse(text).map_err(|error| refused(&format!("cannot be read ({error})")))?;
    let tls = match url.scheme() {
        "redis" | "valkey" => false,
        "rediss" | "valkeys" => true,
        _ => return Err(refused("must start with `redis://` or `rediss://`")),
    };
    let host = match url.host().ok_or_else(|| refused("has no host"))? {
        Host::Ipv6(address) => address.to_string(),
        Host::Domain(name) if name.contains(',') => return Err(refused("takes one host")),
        host => host.to_string(),
    };
    if url.query().is_some() || url.fragment().is_some() {
        return Err(refused("takes no `?` or `#`"));
    }
    let database = match url.path() {
        "" | "/" => Some(0),
        path => path.strip_prefix('/').and_then(|number| number.parse().ok()),
    };
    let decoded = |part: Option<&str>| {
        let part = part.filter(|part| !part.is_empty()).map(percent_decode_str);
        let text = part.map(|part| part.decode_utf8().map(Cow::into_owned));
        text.transpose().map_err(|_| refused("has a user or password that is not UTF-8"))
    };
    Ok(Server {
        host,
        port: url.port().unwrap_or(6379),
        tls,
        cluster: false,
        database: database.ok_or_else(|| refused("has a path that is no database number"))?,
        user: decoded(Some(url.username()))?,
        password: decoded(url.password())?,
        password_file: None,
        ca_file: None,
        identity: None,
        prefix: "toolgate".into(),
        timeout: Duration::from_millis(250),
    })
}

// By hand, since an untagged enum loses the lines and the names of unknown keys.
impl<'de> Deserialize<'de> for StoreConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(UrlOrOptions).map(|options| Self(Box::new(options)))
    }
}

struct UrlOrOptions;

impl<'de> Visitor<'de> for UrlOrOptions {
    type Value = StoreOptions;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a URL such as `rediss://valkey:6379`, or a mapping with `url`")
    }

    fn visit_str<E>(self, url: &str) -> Result<StoreOptions, E> {
        Ok(StoreOptions { url: url.to_owned().into(), ..StoreOptions::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<StoreOptions, A::Error> {
        StoreOptions::deserialize(MapAccessDeserializer::new(map))
    }
}

impl JsonSchema for StoreConfig {
    fn schema_name() -> Cow<'static, str> {
        "StoreConfig".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<StoreOptions>()]})
    }
}
