//! A client of the portal's JSON API.

use http::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use super::client::{Client, Credentials};
use crate::base::http::is_private;
use crate::base::names::excerpt;
use crate::serve::portal::text::reveal;

pub struct PortalClient {
    url: Url,
    client: Client,
}

impl PortalClient {
    /// `url` is the config's `portal.url`.
    pub fn new(url: Url, credentials: Credentials) -> Result<Self, String> {
        is_private(&url).ok_or("the portal's URL must be https, unless it is on loopback")?;
        Ok(Self { client: Client::new(url.clone(), credentials)?, url })
    }

    pub async fn get<T: DeserializeOwned>(
        &mut self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<T, String> {
        self.exchange(Method::GET, (path, query), None).await
    }

    /// `path` holds the segments after `/api`. A refusal is an error that names its reason.
    pub async fn send<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &[&str],
        body: Option<Value>,
    ) -> Result<T, String> {
        self.exchange(method, (path, &[]), body).await
    }

    async fn exchange<T: DeserializeOwned>(
        &mut self,
        method: Method,
        (path, query): (&[&str], &[(&str, &str)]),
        body: Option<Value>,
    ) -> Result<T, String> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("api").extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        self.client.url = url;
        let response = self.client.send(method, &[], body.map(|body| body.to_string())).await?;
        let message = match (response.error(), response.reason()) {
            (None, _) => match serde_json::from_str(if response.status == 204 {
                "null"
            } else {
                &response.body
            }) {
                Ok(answer) => return Ok(answer),
                Err(error) => format!("`{}` does not answer as a portal does: {error}", self.url),
            },
            (Some(detail), Some(reason)) => format!("{} {reason}: {detail}", response.status),
            (Some(body), None) => {
                format!("{}, not from the portal: {}", response.status, excerpt(&body))
            }
        };
        Err(reveal(&message))
    }
}
