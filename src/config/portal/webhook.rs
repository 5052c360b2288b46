//! Where the portal announces waiting calls.

use std::path::PathBuf;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use crate::base::files::Files;
use crate::base::http::{self, RotatingClient};
use crate::base::problems::{Located, Problems};
use crate::base::tls::certificates;

/// A signed POST for each new request for consent.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WebhookConfig {
    url: Located<String>,
    /// The signing key: text, or `whsec_` and base64. 24 bytes at least.
    secret: Option<String>,
    /// A file that holds the secret.
    secret_file: Option<Located<PathBuf>>,
    /// Sends arguments of up to 8 KiB too.
    #[serde(default)]
    arguments: bool,
    /// The roots to trust when calling it, in place of the system's.
    ca_file: Option<Located<PathBuf>>,
    /// Lets `url` be plain HTTP on another host, for a mesh that adds mTLS.
    #[serde(default)]
    allow_http: bool,
}

pub struct Webhook {
    /// Its path may be a secret, so it is never shown.
    pub url: Url,
    pub key: hmac::Key,
    pub arguments: bool,
    client: RotatingClient,
}

impl Webhook {
    /// Made at its first use, which loads the system's roots.
    pub fn client(&self) -> Result<reqwest::Client, String> {
        self.client.get_client()
    }
}

impl WebhookConfig {
    pub(super) fn build(&self, files: &mut Files, problems: &mut Problems) -> Option<Webhook> {
        let url = problems.check(&self.url, self.url().map_err(str::to_owned));
        if self.secret.is_none() && self.secret_file.is_none() {
            problems.error(&self.url, "give the webhook a `secret` or a `secret_file`");
        }
        let secret =
            files.given_secret(self.secret.as_deref(), self.secret_file.as_ref(), problems);
        let key =
            secret.and_then(|text| problems.check(&self.url, key(&text).map_err(str::to_owned)));
        let ca_pem = self.ca_file.as_ref().and_then(|path| {
            let pem = files.text(&files.resolve(path));
            problems.check(path, pem.and_then(|pem| certificates(&pem).map(|_| pem)))
        });
        let url = url?;
        let client_url = url.clone();
        let client = RotatingClient::new(move || {
            http::client(&client_url, ca_pem.as_deref(), Duration::from_secs(10))
        });
        Some(Webhook { url, key: key?, arguments: self.arguments, client })
    }

    fn url(&self) -> Result<Url, &'static str> {
        let url = http::parse_url(&self.url)
            .map_err(|_| "the webhook's `url` is not a URL that starts with `https://`")?;
        (http::is_private(&url) || self.allow_http)
            .ok_or("the webhook's `url` must be https; or set `allow_http: true` inside a mesh")?;
        Ok(url)
    }
}

fn key(text: &str) -> Result<hmac::Key, &'static str> {
    let bytes = match text.strip_prefix("whsec_") {
        Some(encoded) => {
            BASE64_STANDARD.decode(encoded).map_err(|_| "what follows `whsec_` is not base64")?
        }
        None => text.into(),
    };
    (bytes.len() >= 24).ok_or(
        "the webhook's secret is shorter than 24 bytes; make one with `openssl rand -hex 32`",
    )?;
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}
