//! The portal as an OpenID Connect client of one issuer.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use url::Url;

use crate::base::files::Files;
use crate::base::problems::{Located, Problems};
use crate::base::values::words;
use crate::identity::{BindingRule, Issuer, Issuers, Link};

/// The portal's client at an issuer. Its redirect URI is `URL/callback`, or `URL/callback/NAME`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SignInConfig {
    /// One of `issuers`. With only one, it may be left out.
    issuer: Option<Located<String>>,
    /// Tells several entries apart, on the sign-in page and in their redirect URIs.
    name: Option<Located<String>>,
    /// A client for the portal alone: a request cannot be answered through the client that made it.
    client_id: Located<String>,
    /// A public client has none.
    client_secret: Option<String>,
    /// A file that holds the secret.
    client_secret_file: Option<Located<PathBuf>>,
    #[serde(default)]
    client_auth: ClientAuth,
    /// Default: `[openid, profile]`.
    scopes: Option<Vec<String>>,
    #[serde(default)]
    audience_parameter: AudienceParameter,
    /// Asks for a token that is bound by DPoP. Default: if the issuer has `binding: all`.
    dpop: Option<Located<bool>>,
    /// Default: found by discovery.
    authorization_endpoint: Option<Located<String>>,
    /// Default: found by discovery.
    token_endpoint: Option<Located<String>>,
}

words! {
    /// Where the client's secret goes.
    #[derive(Default)]
    ClientAuth {
        /// In the `Authorization` header.
        #[default]
        Basic = "basic",
        /// In the form.
        Post = "post",
    }
}

words! {
    /// The parameter that asks for the portal's URL as the token's audience.
    #[derive(Default)]
    AudienceParameter {
        /// RFC 8707.
        #[default]
        Resource = "resource",
        Audience = "audience",
        /// The issuer derives it from the client or from a scope.
        Neither = "none",
    }
}

pub struct SignIn {
    pub issuer: Arc<Issuer>,
    /// Empty if it has none.
    pub name: String,
    pub redirect_uri: String,
    pub client_id: String,
    pub secret: Option<(ClientAuth, String)>,
    pub scopes: Vec<String>,
    pub audience_parameter: AudienceParameter,
    pub dpop: bool,
    configured: [Option<Url>; 2],
    /// Until when it is believed. Anyone can start a sign-in, which must not cost the issuer a fetch.
    discovered: Mutex<Option<(Instant, Result<Endpoints, String>)>>,
}

#[derive(Clone)]
pub struct Endpoints {
    pub authorization: Url,
    pub token: Url,
}

impl SignIn {
    pub fn link(&self) -> Result<&Link, String> {
        self.issuer.link.as_ref().map_err(String::clone)
    }

    pub async fn endpoints(&self) -> Result<Endpoints, String> {
        let mut known = self.discovered.lock().await;
        if let Some((_, found)) = known.as_ref().filter(|(until, _)| Instant::now() < *until) {
            return found.clone();
        }
        let found = self.discover().await;
        let life = if found.is_ok() { Duration::from_mins(5) } else { Duration::from_secs(2) };
        *known = Some((Instant::now() + life, found.clone()));
        found
    }

    async fn discover(&self) -> Result<Endpoints, String> {
        let [authorization, token] = &self.configured;
        Ok(Endpoints {
            authorization: self.endpoint(authorization, "authorization_endpoint").await?,
            token: self.endpoint(token, "token_endpoint").await?,
        })
    }

    async fn endpoint(&self, configured: &Option<Url>, name: &str) -> Result<Url, String> {
        match configured {
            Some(url) => Ok(url.clone()),
            None => self.link()?.endpoint(name).await,
        }
    }
}

impl SignInConfig {
    pub(super) fn build(
        &self,
        portal_url: &str,
        issuers: &Issuers,
        earlier: &[SignIn],
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<SignIn> {
        let named = issuers.of_entry(self.issuer.as_deref().map(String::as_str));
        let issuer = problems.check(self.issuer.as_ref().unwrap_or(&self.client_id), named)?;
        let link = problems.check(&self.client_id, issuer.link.as_ref().map_err(String::clone))?;
        let configured = [&self.authorization_endpoint, &self.token_endpoint]
            .map(|text| text.as_ref().and_then(|text| problems.check(text, link.check(text))));
        if self.authorization_endpoint.is_none() || self.token_endpoint.is_none() {
            problems.check(&self.client_id, link.check(&issuer.name));
        }

        let name = self.name.as_deref().cloned().unwrap_or_default();
        let at = self.name.as_ref().unwrap_or(&self.client_id);
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
            problems.error(at, "a `name` has only letters, digits, `-` and `_`");
        }
        // RFC 9700 section 4.4.2: the redirect URI then tells which issuer a code came from.
        if earlier.iter().any(|other| other.name == name) {
            problems.error(at, "each entry of `sign_in` needs a `name` of its own");
        }
        let needs_binding = issuer.binding == BindingRule::All;
        if let Some(dpop) = self.dpop.as_ref().filter(|dpop| needs_binding && !dpop.value) {
            problems.error(
                dpop,
                "the issuer has `binding: all`, so nobody could sign in without `dpop`",
            );
        }
        let (given, file) = (self.client_secret.as_deref(), self.client_secret_file.as_ref());
        let secret = files.given_secret(given, file, problems);
        if secret.as_ref().is_some_and(String::is_empty) {
            problems
                .error(&self.client_id, "its secret is empty; leave it out for a public client");
        }
        Some(SignIn {
            issuer: Arc::clone(issuer),
            redirect_uri: format!("{portal_url}/callback/{name}").trim_end_matches('/').to_owned(),
            name,
            client_id: self.client_id.value.clone(),
            secret: secret.map(|secret| (self.client_auth, secret)),
            scopes: self.scopes.clone().unwrap_or_else(|| vec!["openid".into(), "profile".into()]),
            audience_parameter: self.audience_parameter,
            dpop: self.dpop.as_ref().map_or(needs_binding, |dpop| dpop.value),
            configured,
            discovered: Mutex::default(),
        })
    }
}
