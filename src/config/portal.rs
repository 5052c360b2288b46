//! The `portal` section of the config.

mod sign_in;
mod webhook;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use self::sign_in::SignInConfig;
pub use self::sign_in::{AudienceParameter, ClientAuth, Endpoints, SignIn};
pub use self::webhook::Webhook;
use self::webhook::WebhookConfig;
use super::Settings;
use crate::base::files::Files;
use crate::base::http::{check_bare, is_private, parse_url};
use crate::base::problems::{Located, Problems};
use crate::call::Servers;
use crate::identity::Issuers;

/// Where people approve calls, register agents and revoke access.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PortalConfig {
    /// Its public URL, which is also the audience of the tokens that it takes.
    pub(super) url: Located<String>,
    /// How people sign in to the pages: one entry for each issuer. With none, only the API works.
    sign_in: Option<Vec<SignInConfig>>,
    /// Tells approvers that a call is waiting.
    webhook: Option<WebhookConfig>,
}

pub struct Portal {
    /// Without a trailing slash.
    pub url: String,
    pub origin: String,
    /// The path of `url`, which is empty or starts with a slash.
    pub prefix: String,
    pub sign_in: Vec<SignIn>,
    pub webhook: Option<Arc<Webhook>>,
}

impl Portal {
    pub(super) fn build(
        config: &PortalConfig,
        (servers, issuers): (&Servers, &Issuers),
        settings: &Settings,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Self> {
        let at = &config.url;
        let parsed = problems.check(at, parse_url(at))?;
        if !is_private(&parsed) {
            problems.error(at, "the portal's `url` must be https, unless it is on loopback");
        }
        problems.check(at, check_bare(&parsed, "the portal's `url`"));
        // The path goes into cookies, where `;` ends it.
        if parsed.path().contains(';') {
            problems.error(at, "the path of the portal's `url` cannot hold `;`");
        }
        let url = parsed.as_str().trim_end_matches('/').to_owned();
        if servers.named(&url).is_ok() {
            let message = "a server has this URL too, so its callers' tokens would open the portal";
            problems.error(at, message);
        }
        if settings.portal.is_none() && !settings.store.is_shared() {
            let message = "nothing serves the portal, so nobody can answer; set `listen.portal`, such as `127.0.0.1:9193`";
            problems.warn(at, message);
        }

        let mut sign_in = Vec::new();
        for entry in config.sign_in.iter().flatten() {
            let built = entry.build(&url, issuers, &sign_in, files, problems);
            sign_in.extend(built);
        }
        let webhook = config.webhook.as_ref().and_then(|webhook| webhook.build(files, problems));
        Some(Self {
            url,
            origin: parsed.origin().ascii_serialization(),
            prefix: parsed.path().trim_end_matches('/').to_owned(),
            sign_in,
            webhook: webhook.map(Arc::new),
        })
    }

    /// Whether people sign in to the portal through this client.
    pub fn is_own_client(&self, issuer: &str, client_id: &str) -> bool {
        self.sign_in.iter().any(|own| own.issuer.name == issuer && own.client_id == client_id)
    }

    /// The page of a request, or the inbox.
    pub fn link(&self, id: Option<&str>) -> String {
        match id {
            Some(id) => crate::approval::link(&self.url, id),
            None => format!("{}/approvals", self.url),
        }
    }
}
