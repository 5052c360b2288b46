//! One file becomes one validated, immutable snapshot.

mod file;
mod listen;
mod portal;
mod proxy;
mod reload;
mod trial;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use self::file::ConfigFile;
pub use self::file::json_schema;
pub use self::listen::Address;
pub use self::portal::*;
pub use self::proxy::*;
pub use self::reload::{Reloader, Watcher, load_when_complete};
pub use self::trial::Trial;
use crate::access::{Access, Model, Subscriptions};
use crate::approval::{Approvals, Attesters, Limits};
use crate::audit::{AuditSettings, ChainKey};
use crate::base::files::Files;
use crate::base::memory_budget::MemoryLimit;
use crate::base::problems::Problems;
use crate::base::tls::Clients;
use crate::base::yaml;
use crate::call::Servers;
use crate::catalog::Catalog;
use crate::identity::{Agents, Identity, Issuers, XfccTrust};
use crate::policy::{BuildContext, Policy};
use crate::store::{AgentHistory, Registry, StoreSettings};

/// Everything that a check reads. A reload replaces it whole.
pub struct Snapshot {
    pub revision: String,
    pub settings: Settings,
    pub servers: Servers,
    pub identity: Identity,
    pub access: Access,
    pub policy: Option<Policy>,
    pub approvals: Approvals,
    pub portal: Option<Portal>,
    pub trusted_hops: usize,
    /// The operator has said how many there are, if only that there are none.
    pub hops_are_stated: bool,
    pub audit_arguments: bool,
    pub all_outcomes: bool,
    pub max_call_duration: Duration,
    pub ext_authz_tls: Option<Arc<rustls::ServerConfig>>,
    /// For the proxy and the portal.
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub proxying: Proxying,
}

/// The part of the config that holds until a restart.
#[derive(Clone, PartialEq)]
pub struct Settings {
    pub ext_authz: Address,
    pub admin: Address,
    pub proxy: Option<Address>,
    pub portal: Option<Address>,
    /// On ext_authz, and on the proxy and the portal.
    pub uses_tls: [bool; 2],
    pub drain_delay: Duration,
    pub drain_timeout: Duration,
    pub memory_limit: MemoryLimit,
    pub store: StoreSettings,
    pub audit: AuditSettings,
}

/// The result of a load. There is a snapshot only if no problem is an error.
pub struct Loaded {
    pub snapshot: Option<Snapshot>,
    pub problems: Problems,
    pub files: Files,
}

impl Snapshot {
    /// Uses no network and writes nothing. `previous` lends what a reload must not lose.
    pub fn load(path: &Path, previous: Option<&Self>) -> Loaded {
        Self::load_edited(path, previous, |_| ())
    }

    fn load_edited(
        path: &Path,
        previous: Option<&Self>,
        edit: impl FnOnce(&mut ConfigFile),
    ) -> Loaded {
        let (mut files, mut problems) = (Files::beside(path), Problems::new(path));
        let text = files.secret(path).map_err(|cause| problems.error_in(path, 0, cause)).ok();
        let text = text
            .map(|text| yaml::expand_variables(&text, path, &mut problems))
            .filter(|_| !problems.has_errors());
        text.iter().for_each(|expanded| files.count_in_revision(expanded));
        let mut config = text.and_then(|text| yaml::parse(&text, path, &mut problems));
        if let Some(config) = &mut config {
            edit(config);
        }
        let snapshot =
            config.and_then(|config| Self::build(&config, previous, &mut files, &mut problems));
        Loaded { snapshot: snapshot.filter(|_| !problems.has_errors()), problems, files }
    }

    fn build(
        config: &ConfigFile,
        previous: Option<&Self>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Self> {
        config.check(problems);
        let settings = Settings::build(config, files, problems);
        let servers = Servers::build(
            &config.servers,
            config.routing,
            config.inspect_responses.unwrap_or(true),
            problems,
        );
        let mut catalog = Catalog::build(&config.catalog, &config.aliases, files, problems);
        catalog.offer_on(&servers, &config.servers, problems);
        let model = Model::build(&config.scopes, &config.personas, problems);

        let earlier = previous.map(|previous| &previous.identity);
        let issuers = Issuers::build(
            &config.issuers,
            &model.persona_names(),
            earlier.map(|identity| &identity.issuers),
            files,
            problems,
        );
        let history = match earlier {
            Some(identity) => Ok(identity.agents.history().clone()),
            None => AgentHistory::open(&settings.store.state_dir).map(|history| history.clients()),
        };
        let registry = match earlier {
            Some(identity) => Ok(Arc::clone(&identity.agents.registry)),
            None => Registry::open(&settings.store.state_dir).map(Arc::new),
        };
        let state_dir = config.state_dir.clone().unwrap_or_default();
        let history = problems.check(&state_dir, history).unwrap_or_default();
        let registry = problems.check(&state_dir, registry)?;
        let agents = Agents::build(
            (&config.agents, &config.released_agents),
            (history, registry),
            &issuers,
            &catalog,
            problems,
        );
        let subscriptions =
            Subscriptions::build(&config.subscriptions, &issuers, &catalog, problems);
        let policy_context = BuildContext {
            catalog: &catalog,
            state_dir: &previous.map_or(&settings, |previous| &previous.settings).store.state_dir,
            memory_limit: settings.memory_limit,
            previous: previous.and_then(|previous| previous.policy.as_ref()),
        };
        let policy = config
            .policy
            .as_ref()
            .map(|policy| Policy::build(policy, &policy_context, files, problems));
        let [ext_authz_tls, tls] =
            [(&config.listen.ext_authz_tls, Clients::Envoy), (&config.tls, Clients::Anyone)]
                .map(|(tls, clients)| tls.as_ref().map(|tls| tls.build(clients, files, problems)));
        let proxying =
            Proxying::build((&config.proxy, &config.servers), &settings, files, problems);
        let portal = config.portal.as_ref().and_then(|portal| {
            Portal::build(portal, (&servers, &issuers), &settings, files, problems)
        });
        let lender = previous.map(|previous| &previous.approvals.attesters);
        let approvals = Approvals {
            attesters: Attesters::build(&config.attesters, &issuers, lender, files, problems),
            limits: Limits::build(&config.approvals, problems),
            portal_url: portal.as_ref().map(|portal| portal.url.clone()),
        };
        approvals.warn(&catalog, &agents, problems);
        let access = Access::new(catalog, model, subscriptions, &config.tenants, problems);

        Some(Self {
            revision: files.revision(),
            servers,
            identity: Identity::new(
                issuers,
                agents,
                XfccTrust::new(&config.trust_xfcc),
                config.token_cache_mib,
                settings.memory_limit,
            ),
            settings,
            access,
            // A section that is there but did not load must never count as absent.
            policy: policy.map_or(Some(None), |policy| policy.map(Some))?,
            ext_authz_tls: ext_authz_tls.map_or(Some(None), |tls| tls.map(Some))?,
            tls: tls.map_or(Some(None), |tls| tls.map(Some))?,
            proxying,
            approvals,
            portal,
            all_outcomes: config.audit.all_outcomes,
            max_call_duration: config
                .max_call_duration
                .map_or(Duration::from_hours(1), |span| span.0),
            trusted_hops: config.trusted_hops.unwrap_or(0),
            hops_are_stated: config.trusted_hops.is_some(),
            audit_arguments: config.audit.arguments,
        })
    }
}

/// State that exists beside the config takes precedence over `TOOLGATE_STATE_DIR`, since starting
/// on another directory would forget removed agents and revocations.
fn resolve_state_dir(config: &ConfigFile, files: &Files) -> PathBuf {
    if let Some(configured) = &config.state_dir {
        return files.resolve(configured);
    }
    let beside_config = files.resolve(Path::new("state"));
    match std::env::var_os("TOOLGATE_STATE_DIR") {
        Some(directory) if !directory.is_empty() && !beside_config.exists() => directory.into(),
        _ => beside_config,
    }
}

impl Settings {
    fn build(config: &ConfigFile, files: &mut Files, problems: &mut Problems) -> Self {
        let key = config.audit.key_file.as_ref().and_then(|path| {
            problems.check(
                path,
                files.secret(&files.resolve(path)).and_then(|text| ChainKey::new(&text)),
            )
        });
        let (ext_authz, admin) = config.listen.addresses(files, problems);
        let [proxy, portal] = config.listen.optional(files, problems);
        let state_dir = resolve_state_dir(config, files);
        let memory_limit = config.resolve_memory_limit(problems);
        Self {
            ext_authz,
            admin,
            proxy,
            portal,
            uses_tls: [config.listen.ext_authz_tls.is_some(), config.tls.is_some()],
            drain_delay: config.listen.drain_delay.map(|span| span.0).unwrap_or_default(),
            drain_timeout: config
                .listen
                .drain_timeout
                .map_or(Duration::from_secs(25), |span| span.0),
            memory_limit,
            store: StoreSettings::build(
                config.store.as_ref(),
                state_dir,
                config.proof_capacity,
                memory_limit,
                files,
                problems,
            ),
            audit: AuditSettings {
                file: config.audit.file.as_ref().map(|file| files.resolve(file)),
                key,
                timeout: config.audit.timeout.map_or(Duration::from_millis(500), |span| span.0),
                stranger_rate: config.audit.stranger_rate.unwrap_or(20),
            },
        }
    }
}
