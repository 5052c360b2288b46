//! Where the config says that an issuer's or attester's keys are.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::key_source::{KeySource, RemoteSettings};
use super::keys::KeySet;
use super::link::LinkSettings;
use crate::base::files::Files;
use crate::base::http::parse_url;
use crate::base::problems::{Located, Problems};
use crate::base::tls::certificates;
use crate::base::values::Span;

pub struct KeyPlace<'a> {
    pub issuer: &'a Located<String>,
    pub file: Option<&'a Located<PathBuf>>,
    pub uri: Option<&'a Located<String>>,
    pub ca_file: Option<&'a Located<PathBuf>>,
    pub allow_http: bool,
    pub refresh: Option<Span>,
    pub max_stale: Option<Span>,
}

impl KeyPlace<'_> {
    /// `earlier` is kept, with its keys, if nothing about it has changed. After an error it has none.
    pub fn source(
        &self,
        earlier: Option<&Arc<KeySource>>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Arc<KeySource> {
        let source = match self.file {
            Some(path) => self.fixed(path, files, problems),
            None => self.remote(earlier, files, problems),
        };
        source.unwrap_or_else(|| Arc::new(KeySource::fixed(KeySet::default())))
    }

    pub(super) fn link(
        &self,
        url: &str,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Result<LinkSettings, String> {
        Ok(LinkSettings {
            issuer: self.issuer.value.clone(),
            url: parse_url(url)?,
            ca_pem: self.ca_file.and_then(|path| {
                let pem = read(path, files, problems)?;
                problems.check(path, certificates(&pem)).map(|_| pem)
            }),
            allow_http: self.allow_http,
        })
    }

    fn fixed(
        &self,
        path: &Located<PathBuf>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Arc<KeySource>> {
        self.uri.inspect(|uri| problems.error(uri, "give `jwks_file` or `jwks_uri`, not both"));
        let keys = KeySet::parse(read(path, files, problems)?.as_bytes(), self.issuer);
        let keys = keys.map_err(|cause| format!("`{}`: {cause}", path.display()));
        let keys = problems.check(path, keys)?;
        if keys.is_empty() {
            let message = format!("`{}` lists no key, so no signature verifies", path.display());
            problems.warn(path, message);
        }
        Some(Arc::new(KeySource::fixed(keys)))
    }

    fn remote(
        &self,
        earlier: Option<&Arc<KeySource>>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Arc<KeySource>> {
        let place = self.uri.unwrap_or(self.issuer);
        let link = self.link(place, files, problems);
        let settings = RemoteSettings {
            link: problems.check(place, link)?,
            discover: self.uri.is_none(),
            refresh: self.refresh.map_or(Duration::from_mins(5), |span| span.0),
            max_stale: self.max_stale.map_or(Duration::from_hours(6), |span| span.0),
        };
        if settings.refresh < Duration::from_secs(1) || settings.max_stale <= settings.refresh {
            problems.error(
                place,
                "`jwks_refresh` must be 1s or more, and `jwks_max_stale` longer than it",
            );
        }
        match earlier.filter(|keys| keys.has_settings(&settings)) {
            Some(keys) => Some(Arc::clone(keys)),
            None => problems.check(place, KeySource::remote(settings)).map(Arc::new),
        }
    }
}

fn read(path: &Located<PathBuf>, files: &mut Files, problems: &mut Problems) -> Option<String> {
    problems.check(path, files.text(&files.resolve(path)))
}
