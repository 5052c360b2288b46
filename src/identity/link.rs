//! Outbound requests to an issuer or attester, and the discovery of its endpoints.

use std::time::Duration;

use url::Url;

use crate::base::http::{self, RotatingClient};
use crate::base::json::Json;

#[derive(Clone, PartialEq)]
pub struct LinkSettings {
    pub issuer: String,
    /// The issuer's own URL, or the only one that will be asked.
    pub url: Url,
    pub ca_pem: Option<String>,
    pub allow_http: bool,
}

pub struct Link {
    pub settings: LinkSettings,
    client: RotatingClient,
}

impl Link {
    pub fn new(settings: LinkSettings) -> Self {
        let LinkSettings { url, ca_pem, .. } = settings.clone();
        let client = RotatingClient::new(move || http::client(&url, ca_pem.as_deref(), TIMEOUT));
        Self { settings, client }
    }

    pub fn client(&self) -> Result<reqwest::Client, String> {
        self.client.get_client()
    }

    /// A URL that is safe to send secrets to, and to take keys from.
    pub fn check(&self, text: &str) -> Result<Url, String> {
        let (url, LinkSettings { url: own, allow_http, .. }) =
            (http::parse_url(text)?, &self.settings);
        let is_local = http::is_loopback(&url) && http::is_loopback(own);
        (url.scheme() == "https" || *allow_http || is_local).ok_or_else(|| {
            format!("anyone on the path to `{url}` could swap the keys or read the secrets; use https, or set `allow_http: true` inside a mesh")
        })?;
        Ok(url)
    }

    /// A URL from the issuer's metadata, such as its `jwks_uri`. It is fetched each time.
    pub async fn endpoint(&self, name: &str) -> Result<Url, String> {
        let LinkSettings { issuer, url, .. } = &self.settings;
        let (origin, path) = (url.origin().ascii_serialization(), url.path().trim_end_matches('/'));
        let mut places = vec![
            format!("{origin}{path}/.well-known/openid-configuration"),
            format!("{origin}/.well-known/oauth-authorization-server{path}"),
        ];
        places.extend(
            (!path.is_empty()).then(|| format!("{origin}/.well-known/openid-configuration{path}")),
        );
        let mut failures = Vec::new();
        for place in places {
            let found = self.get(&self.check(&place)?).await.and_then(|body| {
                let metadata = Json::parse(&body).map_err(|error| format!("{place}: {error}"))?;
                // RFC 8414 section 3.3.
                (metadata.str_at("issuer") == Some(issuer))
                    .ok_or_else(|| format!("{place}: its `issuer` is not exactly `{issuer}`"))?;
                self.check(metadata.str_at(name).ok_or_else(|| format!("{place}: no `{name}`"))?)
            });
            match found {
                Ok(url) => return Ok(url),
                Err(cause) => failures.push(cause),
            }
        }
        Err(failures.join("; "))
    }

    pub async fn get(&self, url: &Url) -> Result<Vec<u8>, String> {
        match Self::send(self.client()?.get(url.clone())).await? {
            (status, body) if status.is_success() => Ok(body),
            (status, _) => Err(format!("{url}: status {status}")),
        }
    }

    pub async fn send(
        request: reqwest::RequestBuilder,
    ) -> Result<(reqwest::StatusCode, Vec<u8>), String> {
        let response = request.send().await.map_err(|error| http::causes(&error))?;
        let (status, url) = (response.status(), response.url().clone());
        let body = http::body(response, MAX_DOCUMENT_BYTES).await;
        Ok((status, body.map_err(|cause| format!("{url}: {cause}"))?))
    }
}

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
