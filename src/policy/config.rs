//! The `policy` section of the config.

use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::bundle::{BundleKey, Endpoint, Poller, Requirements, Verifier};
use super::input::InputFormat;
use super::program::{Program, Settings};
use super::remote::Remote;
use super::source::LocalSource;
use super::{Policy, Provider};
use crate::base::files::Files;
use crate::base::http::{is_private, parse_url};
use crate::base::memory_budget::MemoryLimit;
use crate::base::problems::{Located, Problems};
use crate::base::values::Span;
use crate::catalog::Catalog;

/// Business rules in Rego v1, run in the gate or by an OPA.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyConfig {
    /// `.rego` files or folders. In a folder, `*_test.rego` is left out.
    #[serde(default)]
    rego: Vec<Located<PathBuf>>,
    /// JSON or YAML files, merged at the root of `data`.
    #[serde(default)]
    data: Vec<Located<PathBuf>>,
    /// An OPA bundle, in place of `rego` and `data`: a `.tar.gz` file, a directory or a URL.
    bundle: Option<Located<String>>,
    /// A PEM public key. The bundle must have a valid signature by it.
    bundle_key_file: Option<Located<PathBuf>>,
    /// An HMAC secret, in place of `bundle_key_file`.
    bundle_secret_file: Option<Located<PathBuf>>,
    /// The `scope` that the bundle's signature must have.
    bundle_scope: Option<String>,
    /// A bearer token for the bundle server.
    bundle_token: Option<String>,
    /// The roots to trust for the bundle server, in place of the system's.
    bundle_ca_file: Option<Located<PathBuf>>,
    /// Allows plain HTTP to a bundle server that is not on loopback.
    #[serde(default)]
    bundle_allow_http: bool,
    /// How often the bundle server is asked for a new bundle. Default: 5s.
    bundle_poll_interval: Option<Span>,
    /// `envoy` adds the OPA-Envoy plugin's input document, and accepts its result object.
    #[serde(default)]
    input: InputFormat,
    /// The package that defines `allow`. Default: `toolgate`, or `envoy.authz` with `input: envoy`.
    package: Option<Located<String>>,
    /// The rule that allows a call. Default: `allow`.
    rule: Option<Located<String>>,
    /// The base URL of a running OPA, to ask in place of `rego`.
    opa: Option<Located<String>>,
    /// A bearer token for that OPA.
    opa_token: Option<String>,
    /// The roots to trust for that OPA, in place of the system's.
    opa_ca_file: Option<Located<PathBuf>>,
    /// Allows plain HTTP to an OPA that is not on loopback, as inside a mesh.
    #[serde(default)]
    opa_allow_http: bool,
    /// The keys that the OPA's rules read, if the gate may not list its policies to find out.
    opa_reads: Option<Vec<String>>,
    /// The longest that one evaluation may take. Default: 100ms.
    timeout: Option<Span>,
    /// `false` evaluates every call.
    pub cache: Option<bool>,
}

/// What a policy needs from outside its section of the config.
pub struct BuildContext<'a> {
    pub catalog: &'a Catalog,
    pub state_dir: &'a Path,
    pub memory_limit: MemoryLimit,
    /// The policy that is active during a reload.
    pub previous: Option<&'a Policy>,
}

impl Policy {
    /// Uses no network and writes nothing.
    pub fn build(
        config: &Located<PolicyConfig>,
        context: &BuildContext<'_>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Self> {
        problems.check(config, config.check_keys())?;
        let settings = config.build_settings(config.line, context.catalog, problems);
        let mut local_source = None;
        let provider = match (&config.opa, &config.bundle) {
            (Some(url), _) => {
                Provider::Fixed(config.build_remote(url, &settings, files, problems)?.into())
            }
            (None, Some(url)) if config.has_bundle_url() => {
                let endpoint = config.build_endpoint(url, files, problems)?;
                let requirements = Requirements::new(
                    config.build_verifier(files, problems)?,
                    context.memory_limit,
                );
                let poller = Poller::new(endpoint, requirements, settings, context);
                if let Err(cause) = poller.load_copy(context) {
                    problems.warn(url, cause);
                }
                Provider::Polled(poller.into())
            }
            (None, _) => {
                let location = config.build_local_source(context.memory_limit, files, problems)?;
                let source = local_source.insert(location).read(files, problems)?;
                Provider::Fixed(Program::compile(&source, &settings, problems)?.into())
            }
        };
        Some(Self { provider, format: config.input, local_source })
    }
}

impl PolicyConfig {
    fn has_bundle_url(&self) -> bool {
        self.bundle.as_ref().is_some_and(|location| location.contains("://"))
    }

    /// Rejects a key that would have no effect, such as a signing key with no bundle to verify.
    fn check_keys(&self) -> Result<(), String> {
        let sources = [!self.rego.is_empty(), self.bundle.is_some(), self.opa.is_some()];
        if sources.iter().filter(|is_set| **is_set).count() != 1
            || (self.rego.is_empty() && !self.data.is_empty())
        {
            return Err("`policy` needs either `rego` (with `data`), `bundle` or `opa`".into());
        }
        let has_key = self.bundle_key_file.is_some() || self.bundle_secret_file.is_some();
        if has_key && self.bundle.is_none() {
            return Err("`bundle_key_file` and `bundle_secret_file` require `bundle`".into());
        }
        if self.bundle_key_file.is_some() && self.bundle_secret_file.is_some() {
            return Err("set `bundle_key_file` or `bundle_secret_file`, not both".into());
        }
        if self.bundle_scope.is_some() && !has_key {
            return Err("`bundle_scope` requires `bundle_key_file` or `bundle_secret_file`".into());
        }
        Ok(())
    }

    fn build_settings(
        &self,
        section_line: u64,
        catalog: &Catalog,
        problems: &mut Problems,
    ) -> Settings {
        let package = match (&self.package, self.input) {
            (Some(name), _) => name.strip_prefix("data.").unwrap_or(name),
            (None, InputFormat::Toolgate) => "toolgate",
            (None, InputFormat::Envoy) => "envoy.authz",
        };
        if let Some(rule) = &self.rule {
            let is_name = !rule.is_empty()
                && rule.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if !is_name || matches!(rule.as_str(), "deny" | "require_approval") {
                problems.error(
                    rule,
                    "`rule` must name the rule of `package` that allows a call, such as `result`",
                );
            }
        }
        Settings {
            package: package.to_owned(),
            rule: self.rule.as_ref().map_or("allow", |rule| rule).to_owned(),
            line: self.package.as_ref().map_or(section_line, |name| name.line),
            timeout: self.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0),
            format: self.input,
            is_cached: self.cache != Some(false),
            tool_names: catalog.entries(None).map(|tool| tool.name.clone()).collect(),
        }
    }

    fn build_local_source(
        &self,
        memory_limit: MemoryLimit,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<LocalSource> {
        Some(match self.bundle.clone() {
            None => {
                LocalSource::Files { rego_paths: self.rego.clone(), data_paths: self.data.clone() }
            }
            Some(location) => {
                let requirements =
                    Requirements::new(self.build_verifier(files, problems)?, memory_limit);
                LocalSource::Bundle { location, requirements }
            }
        })
    }

    /// Returns `Some(None)` if no key is set, and `None` if the key cannot be read.
    fn build_verifier(
        &self,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Option<Verifier>> {
        let key = match (&self.bundle_key_file, &self.bundle_secret_file) {
            (Some(path), _) => {
                let pem = files.text(&files.resolve(path));
                problems.check(path, pem.and_then(|pem| BundleKey::from_pem(&pem)))?
            }
            (None, Some(path)) => {
                let secret = files.secret(&files.resolve(path));
                problems.check(path, secret.and_then(BundleKey::from_secret))?
            }
            (None, None) => return Some(None),
        };
        Some(Some(Verifier { key, scope: self.bundle_scope.clone().unwrap_or_default() }))
    }

    fn build_endpoint(
        &self,
        location: &Located<String>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Endpoint> {
        // The query of a presigned URL is a credential, so the message does not repeat the URL.
        let url = parse_url(location)
            .map_err(|_| "a bundle URL must start with `https://` or `http://`".into());
        let url = problems.check(location, url)?;
        if !is_private(&url) && !self.bundle_allow_http {
            problems.error(location, "plain HTTP lets anyone on the network path replace this bundle; use https, or set `bundle_allow_http: true` inside a mesh");
        }
        let ca_pem = read_optional_file(self.bundle_ca_file.as_ref(), files, problems);
        let interval = self.bundle_poll_interval.map_or(DEFAULT_POLL_INTERVAL, |span| span.0);
        problems.check(
            location,
            Endpoint::new(url, self.bundle_token.as_deref(), ca_pem.as_deref(), interval),
        )
    }

    fn build_remote(
        &self,
        url: &Located<String>,
        settings: &Settings,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Program> {
        if parse_url(url).is_ok_and(|url| !is_private(&url)) && !self.opa_allow_http {
            problems.error(url, "anyone on the path to this OPA could read the calls and forge its answers; use https, or set `opa_allow_http: true` inside a mesh");
        }
        let ca_pem = read_optional_file(self.opa_ca_file.as_ref(), files, problems);
        let token = self.opa_token.as_deref();
        let remote = Remote::new(url, token, ca_pem.as_deref(), self.opa_reads.clone(), settings);
        Some(Program::from_remote(problems.check(url, remote)?, settings))
    }
}

fn read_optional_file(
    path: Option<&Located<PathBuf>>,
    files: &mut Files,
    problems: &mut Problems,
) -> Option<String> {
    let path = path?;
    problems.check(path, files.text(&files.resolve(path)))
}

const DEFAULT_TIMEOUT: Duration = Duration::from_millis(100);
const DEFAULT_POLL_INTERVAL: Duration = Duration::from_secs(5);
