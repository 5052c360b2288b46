//! The top level of the config file. Each module owns its own section.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use super::listen::ListenConfig;
use super::portal::PortalConfig;
use super::proxy::ProxyConfig;
use crate::access::{PersonaConfig, ScopeConfig, SubscriptionConfig, TenantConfig};
use crate::approval::{ApprovalsConfig, AttesterConfig};
use crate::audit::AuditConfig;
use crate::base::http::{is_loopback, parse_url};
use crate::base::memory_budget::MemoryLimit;
use crate::base::problems::{Located, Problems};
use crate::base::tls::TlsConfig;
use crate::base::values::{Entries, Span};
use crate::call::{Routing, ServerConfig};
use crate::catalog::CatalogConfig;
use crate::identity::{AgentConfig, IssuerConfig, ReleasedAgent};
use crate::policy::PolicyConfig;
use crate::store::StoreConfig;

/// The issuer in the config that `toolgate init` writes.
const DEVELOPMENT_ISSUER: &str = "https://dev.toolgate.invalid";

/// toolgate's configuration. Paths are relative to this file, and `${VAR}` reads the environment.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "toolgate.yaml")]
pub(super) struct ConfigFile {
    /// Where an editor finds this schema. Not read by toolgate.
    #[serde(rename = "$schema")]
    _schema: Option<String>,
    pub listen: ListenConfig,
    /// TLS for the proxy and the portal. `client_ca` asks for a certificate, without demanding one.
    pub tls: Option<TlsConfig>,
    pub proxy: ProxyConfig,
    pub issuers: Located<Vec<IssuerConfig>>,
    pub servers: Located<Vec<ServerConfig>>,
    /// With several servers, says that Envoy routes on the same host and path.
    pub routing: Option<Routing>,
    /// The proxies before Envoy, or before the proxy door, whose entries in `x-forwarded-for` are believed.
    pub trusted_hops: Option<usize>,
    /// Who may write `x-forwarded-client-cert`: `envoy`, or the mTLS identity of a gateway before it.
    pub trust_xfcc: Vec<String>,
    /// Whether Envoy sends responses to toolgate through ext_proc. Default: true.
    pub inspect_responses: Option<bool>,
    /// How long after its start a call may still stream its result with an expired token. Default: 1h.
    pub max_call_duration: Option<Span>,
    pub catalog: CatalogConfig,
    /// Earlier names of tools, and their current ones.
    pub aliases: Entries<Located<String>>,
    #[serde(deserialize_with = "list")]
    pub agents: Vec<AgentConfig>,
    #[serde(deserialize_with = "list")]
    pub released_agents: Vec<ReleasedAgent>,
    #[serde(deserialize_with = "list")]
    pub subscriptions: Vec<SubscriptionConfig>,
    pub tenants: Entries<TenantConfig>,
    pub scopes: Entries<ScopeConfig>,
    pub personas: Entries<PersonaConfig>,
    pub policy: Option<Located<PolicyConfig>>,
    #[serde(deserialize_with = "list")]
    pub attesters: Vec<AttesterConfig>,
    pub portal: Option<PortalConfig>,
    pub approvals: ApprovalsConfig,
    pub audit: AuditConfig,
    /// Valkey or Redis, for replicas to share. Default: the embedded store.
    pub store: Option<Located<StoreConfig>>,
    /// Where state that must outlive a restart is kept. Default: `state`.
    pub state_dir: Option<Located<PathBuf>>,
    /// The memory that the process may use. Default: the cgroup's limit, or 1024 without one.
    pub memory_limit_mib: Option<Located<usize>>,
    /// Memory for verified tokens. Default: 8, and room for a token of each agent.
    pub token_cache_mib: Option<NonZeroU32>,
    /// How many spent DPoP proofs can be remembered at once. Default: 2000000.
    pub proof_capacity: Option<NonZeroUsize>,
}

impl ConfigFile {
    pub fn resolve_memory_limit(&self, problems: &mut Problems) -> MemoryLimit {
        let Some(mib) = &self.memory_limit_mib else {
            return MemoryLimit::detect(self.proxy.required_memory_bytes());
        };
        if !(64..=1 << 20).contains(&mib.value) {
            problems.error(mib, "`memory_limit_mib` must be between 64 and 1048576");
            return MemoryLimit::default();
        }
        MemoryLimit::from_bytes(mib.value << 20)
    }

    pub fn check(&self, problems: &mut Problems) {
        if self.issuers.is_empty() {
            problems.error(&self.issuers, "`issuers` must list at least one issuer, such as `- issuer: https://idp.example.com`");
        }
        if self.servers.is_empty() {
            problems.error(&self.servers, "`servers` must list at least one server, such as `- url: https://mcp.example.com/mcp`");
        }
        if let (Some(address), None) = (&self.listen.portal, &self.portal) {
            problems
                .error(address, "`listen.portal` needs a `portal` section with its public `url`");
        }
        self.listen.check_encryption(self.tls.is_some(), &self.servers, problems);
        self.check_development_issuer(problems);
        // The proxy routes by host and path itself.
        let all_proxied =
            self.listen.has_proxy() && self.servers.iter().all(|server| server.upstream.is_some());
        if self.servers.len() > 1 && self.routing.is_none() && !all_proxied {
            let message = "with several servers, a check from Envoy is refused unless it is pinned (`serve --server`, or `server` in Envoy's `context_extensions`); or set `routing: host`";
            problems.warn(&self.servers, message);
        }
    }

    /// The development issuer's private key lies beside the config, and signs any claims.
    fn check_development_issuer(&self, problems: &mut Problems) {
        let Some(issuer) = self.issuers.iter().find(|issuer| *issuer.issuer == DEVELOPMENT_ISSUER)
        else {
            return;
        };
        let server_urls = self.servers.iter().map(|server| &server.url);
        let mut urls = server_urls.chain(self.portal.iter().map(|portal| &portal.url));
        if let Some(url) = urls.find(|url| parse_url(url).is_ok_and(|url| !is_loopback(&url))) {
            let message = format!(
                "the development issuer is only for loopback URLs, but `{url}` is not one; replace this entry of `issuers` with your own issuer"
            );
            problems.error(&issuer.issuer, message);
        }
    }
}

/// Commenting out the last entry must take it away, and not fail the reload that was meant to.
fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// The JSON Schema of the config, for editors.
pub fn json_schema() -> Schema {
    let settings = SchemaSettings::draft07();
    let mut schema = settings.into_generator().into_root_schema_for::<ConfigFile>();
    schema.insert("required".into(), json!(["issuers", "servers"]));
    schema
}
