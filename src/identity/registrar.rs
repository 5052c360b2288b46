//! Makes and manages clients at an issuer, by RFC 7591 and RFC 7592.

use std::path::PathBuf;

use reqwest::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use url::Url;

use super::{Issuer, Link, Managed};
use crate::base::files::Files;
use crate::base::names::printable;
use crate::base::problems::{Located, Problems};
use crate::denial::{Denial, Reason};

/// Lets the portal make agents' clients at this issuer.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistrationConfig {
    /// Default: the `registration_endpoint` in the issuer's metadata.
    endpoint: Option<Located<String>>,
    /// The initial access token, if the issuer wants one.
    token: Option<String>,
    /// A file that holds it.
    token_file: Option<Located<PathBuf>>,
}

pub struct RegistrarSettings {
    endpoint: Option<Url>,
    token: Option<String>,
}

impl RegistrationConfig {
    pub(super) fn build(
        &self,
        link: &Link,
        files: &mut Files,
        problems: &mut Problems,
    ) -> RegistrarSettings {
        RegistrarSettings {
            endpoint: self.endpoint.as_ref().and_then(|url| problems.check(url, link.check(url))),
            token: files.given_secret(self.token.as_deref(), self.token_file.as_ref(), problems),
        }
    }
}

pub struct Registrar<'a> {
    issuer: &'a Issuer,
    link: &'a Link,
}

/// A client as its issuer describes it, without the means to manage it.
pub type Description = Map<String, Value>;

impl<'a> Registrar<'a> {
    pub fn of(issuer: &'a Issuer) -> Result<Self, Denial> {
        let link = issuer.link.as_ref().map_err(|cause| unavailable(issuer, cause))?;
        Ok(Self { issuer, link })
    }

    /// An issuer without RFC 7592 gives no means to manage the client.
    pub async fn create(
        &self,
        metadata: Description,
    ) -> Result<(Description, Option<Managed>), Denial> {
        let RegistrarSettings { endpoint, token } = self.issuer.registrar.as_ref().ok_or_else(|| {
            Reason::InvalidClientMetadata.because(format!(
                "`{}` has no `registration` in the config, so an admin must give an existing `client_id`",
                self.issuer.name
            ))
        })?;
        let endpoint = match endpoint {
            Some(endpoint) => Ok(endpoint.clone()),
            None => self.link.endpoint("registration_endpoint").await,
        };
        let answer = self.send(Method::POST, (endpoint, token.as_deref()), Some(&metadata)).await?;
        let mut described = self.described(answer)?;
        let managed =
            take_means(&mut described).map(|(uri, token)| Managed { uri, token, metadata });
        Ok((described, managed))
    }

    /// The issuer may replace the means at any answer, so `managed` must be stored if it changed.
    /// None if the issuer no longer lets the gate manage the client.
    pub async fn read(&self, managed: &mut Managed) -> Result<Option<Description>, Denial> {
        self.manage(Method::GET, managed, None).await
    }

    /// RFC 7592 section 2.2: an update replaces all, so the rest of what it `holds` is sent back.
    pub async fn update(
        &self,
        managed: &mut Managed,
        mut holds: Description,
        metadata: Description,
    ) -> Result<Option<Description>, Denial> {
        let changes = metadata
            .iter()
            .any(|(key, value)| holds.get(key).or(managed.metadata.get(key)) != Some(value))
            || managed
                .metadata
                .keys()
                .any(|key| holds.contains_key(key) && !metadata.contains_key(key));
        holds.retain(|key, _| {
            !managed.metadata.contains_key(key) && !ISSUED.contains(&key.as_str())
        });
        holds.extend(metadata.clone());
        let described = self.manage(Method::PUT, managed, Some(&holds)).await?;
        match described {
            Some(_) => managed.metadata = metadata,
            None if changes => {
                return Err(unavailable(self.issuer, "it refuses to change this client"));
            }
            None => {}
        }
        Ok(described)
    }

    /// False if the client may be left at the issuer, where no retry would change that.
    pub async fn delete(&self, managed: &Managed) -> Result<bool, Denial> {
        match self.ask(Method::DELETE, managed, None).await? {
            Some((status, _)) if !status.is_success() => {
                Err(unavailable(self.issuer, &format!("status {status}")))
            }
            answer => Ok(answer.is_some()),
        }
    }

    async fn manage(
        &self,
        method: Method,
        managed: &mut Managed,
        body: Option<&Description>,
    ) -> Result<Option<Description>, Denial> {
        let Some(answer) = self.ask(method, managed, body).await? else { return Ok(None) };
        let mut described = self.described(answer)?;
        described.entry(URI).or_insert_with(|| managed.uri.clone().into());
        if let Some(means) = take_means(&mut described) {
            (managed.uri, managed.token) = means;
        }
        Ok(Some(described))
    }

    /// None for RFC 7592's lasting refusals, which must not keep an agent from being confined.
    async fn ask(
        &self,
        method: Method,
        Managed { uri, token, .. }: &Managed,
        body: Option<&Description>,
    ) -> Result<Option<(StatusCode, Vec<u8>)>, Denial> {
        let Ok(url) = self.link.check(uri) else { return Ok(None) };
        let (status, body) = self.send(method, (Ok(url), Some(token)), body).await?;
        Ok((!matches!(status.as_u16(), 401 | 403 | 404 | 405)).then_some((status, body)))
    }

    async fn send(
        &self,
        method: Method,
        (url, token): (Result<Url, String>, Option<&str>),
        body: Option<&Description>,
    ) -> Result<(StatusCode, Vec<u8>), Denial> {
        let sent = async {
            let mut request =
                self.link.client()?.request(method, url?).header("accept", "application/json");
            if let Some(token) = token {
                request = request.bearer_auth(token);
            }
            if let Some(body) = body {
                let body = Value::from(body.clone()).to_string();
                request = request.header("content-type", "application/json").body(body);
            }
            Link::send(request).await
        };
        // The cause may name hosts that are not the applicant's to know.
        sent.await.map_err(|cause| {
            tracing::warn!(
                issuer = self.issuer.name,
                cause,
                "cannot reach the registration endpoint"
            );
            unavailable(self.issuer, "no answer; the gate's log has the cause")
        })
    }

    fn described(&self, (status, body): (StatusCode, Vec<u8>)) -> Result<Description, Denial> {
        let answer: Description = serde_json::from_slice(&body).unwrap_or_default();
        let text = |key| answer.get(key).and_then(Value::as_str).filter(|text| !text.is_empty());
        if status.is_success() && text("client_id").is_some() {
            return Ok(answer);
        }
        let said = text("error_description").or(text("error")).unwrap_or("no client");
        let said = printable(said.get(..said.floor_char_boundary(300)).unwrap_or_default());
        Err(match (status, text("error")) {
            (StatusCode::BAD_REQUEST, Some("invalid_redirect_uri")) => {
                Reason::InvalidRedirectUri.because(format!("the issuer says: {said}"))
            }
            (StatusCode::BAD_REQUEST, _) => {
                Reason::InvalidClientMetadata.because(format!("the issuer says: {said}"))
            }
            _ => unavailable(self.issuer, &format!("status {status}, {said}")),
        })
    }
}

fn take_means(described: &mut Description) -> Option<(String, String)> {
    match (described.remove(URI), described.remove("registration_access_token")) {
        (Some(Value::String(uri)), Some(Value::String(token))) => Some((uri, token)),
        _ => None,
    }
}

fn unavailable(issuer: &Issuer, cause: &str) -> Denial {
    Reason::IssuerUnavailable.because(format!("`{}`: {cause}", issuer.name))
}

const ISSUED: [&str; 3] = ["client_secret", "client_secret_expires_at", "client_id_issued_at"];
const URI: &str = "registration_client_uri";
