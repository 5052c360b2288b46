//! A config as a benchmark may run it: the same decisions, with none of the operator's files or ports.

use std::net::Ipv4Addr;
use std::path::Path;

use super::{Address, Loaded, Snapshot};

pub struct Trial<'a> {
    /// Takes the audit log and the state.
    pub folder: &'a Path,
    /// A key set that stands in for every issuer's.
    pub keys: Option<&'a Path>,
    /// False evaluates policy for every call.
    pub caches: bool,
}

impl Trial<'_> {
    /// `state_dir` is the config's own, from which agents and revocations are copied.
    pub fn load(&self, path: &Path, state_dir: &Path) -> Result<Snapshot, String> {
        for name in ["agents.json", "registry.jsonl", crate::policy::STORED_BUNDLE_FILE] {
            let from = state_dir.join(name);
            if from.exists() {
                std::fs::copy(&from, self.folder.join(name))
                    .map_err(|error| format!("cannot copy `{}`: {error}", from.display()))?;
            }
        }
        let Loaded { snapshot, problems, .. } = Snapshot::load_edited(path, None, |config| {
            config.store = None;
            config.state_dir = Some(self.folder.to_owned().into());
            config.audit.file = Some(self.folder.join("audit.jsonl"));
            if let Some(keys) = self.keys {
                for issuer in &mut config.issuers.value {
                    (issuer.jwks_file, issuer.jwks_uri) = (Some(keys.to_owned().into()), None);
                }
            }
            if let Some(policy) = config.policy.as_mut().filter(|_| !self.caches) {
                policy.value.cache = Some(false);
            }
        });
        let mut snapshot = snapshot.ok_or_else(|| format!("the config has errors\n{problems}"))?;
        let any_port = Address::Tcp((Ipv4Addr::LOCALHOST, 0).into());
        let settings = &mut snapshot.settings;
        (settings.ext_authz, settings.admin) = (any_port.clone(), any_port);
        (settings.proxy, settings.portal) = (None, None);
        (settings.uses_tls, settings.drain_delay) = Default::default();
        settings.drain_timeout = std::time::Duration::from_secs(1);
        (snapshot.ext_authz_tls, snapshot.tls) = (None, None);
        // Nobody is asked for consent, so no webhook is called.
        (snapshot.portal, snapshot.approvals.portal_url) = (None, None);
        Ok(snapshot)
    }
}
