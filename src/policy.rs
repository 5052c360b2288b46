//! Step 3: does the operator's Rego allow the call? Policy narrows, and never grants.

mod analysis;
mod bundle;
mod cache;
mod compile;
mod config;
mod embedded;
mod entry_points;
mod envoy;
mod input;
mod merged_parameters;
mod outcome;
mod program;
mod query;
mod reads;
mod rego;
mod remote;
mod request;
mod source;
mod spelling;
mod testing;
mod usage;

use std::sync::Arc;

use self::bundle::Poller;
pub use self::bundle::STORED_BUNDLE_FILE;
pub use self::compile::CompileOptions;
pub use self::config::{BuildContext, PolicyConfig};
pub use self::input::{Input, InputFormat};
pub use self::outcome::{Evaluation, Outcome, RuleValues};
use self::program::Program;
pub use self::query::{Query, RegoTestResult, run_tests};
pub use self::rego::EvaluationError;
pub use self::rego::builtins::list_public_names as list_builtin_names;
pub use self::request::is_credential_header;
use self::source::LocalSource;
pub use self::source::{DataFile, PolicySource, SourceFile};
pub use self::testing::RegoTestSelection;
use crate::base::crypto::Digest;
use crate::base::json::Json;
use crate::denial::{Denial, HttpChanges, PolicyDetails, Reason};

pub struct Policy {
    provider: Provider,
    format: InputFormat,
    /// `None` for a bundle URL and for a remote OPA.
    local_source: Option<LocalSource>,
}

enum Provider {
    /// Changes only with the config.
    Fixed(Arc<Program>),
    /// Replaced whenever the bundle server has a new, valid bundle.
    Polled(Arc<Poller>),
}

/// Evidence that policy allows a use, or that there is no policy.
pub struct Clearance {
    requires_approval: bool,
    details: Option<Arc<PolicyDetails>>,
}

impl Clearance {
    pub fn requires_approval(&self) -> bool {
        self.requires_approval
    }

    pub fn details(&self) -> Option<&Arc<PolicyDetails>> {
        self.details.as_ref()
    }

    pub fn has_same_headers(&self, other: &Self) -> bool {
        let no_changes = HttpChanges::default();
        let [own, other] = [self, other]
            .map(|clearance| clearance.details().map_or(&no_changes, |details| &details.http));
        own == other
    }
}

/// Asks the policy, if there is one.
pub async fn clear(policy: Option<&Policy>, input: &Input<'_>) -> Result<Clearance, Denial> {
    let Some(policy) = policy else {
        return Ok(Clearance { requires_approval: false, details: None });
    };
    match policy.decide(input).await? {
        Outcome::Allow { requires_approval, details } => {
            Ok(Clearance { requires_approval, details })
        }
        Outcome::Deny { message, details } => {
            Err(Denial { policy: details, ..Reason::PolicyDenied.because(message.to_string()) })
        }
        Outcome::Failed(_) => Err(Reason::PolicyFailed.into()),
    }
}

impl Policy {
    pub async fn decide(&self, input: &Input<'_>) -> Result<Outcome, Denial> {
        let downloaded;
        let program = match &self.provider {
            Provider::Fixed(program) => program,
            Provider::Polled(poller) => {
                downloaded = poller.program().ok_or_else(|| {
                    Reason::PolicyUnavailable.because("no policy bundle has been downloaded yet")
                })?;
                &downloaded
            }
        };
        program.decide(input).await
    }

    /// Starts the background work that is due. To be called a few times a second.
    pub fn maintain(&self) {
        match &self.provider {
            Provider::Fixed(program) => program.maintain(),
            Provider::Polled(poller) => poller.poll_if_due(),
        }
    }

    /// Downloads the bundle once, if it has a URL, without storing it.
    pub async fn download_bundle(&self) -> Result<(), String> {
        match &self.provider {
            Provider::Fixed(_) => Ok(()),
            Provider::Polled(poller) => poller.download().await,
        }
    }

    /// False until the first bundle is loaded from the bundle server or from `state_dir`.
    pub fn is_loaded(&self) -> bool {
        self.program().is_some()
    }

    /// The revision of the active bundle, if the policy is one.
    pub fn bundle_revision(&self) -> Option<Arc<str>> {
        match &self.provider {
            Provider::Fixed(program) => program.bundle_revision.clone(),
            Provider::Polled(poller) => poller.program()?.bundle_revision.clone(),
        }
    }

    /// A digest of the active modules, data and entry rule, which is the same on every replica.
    /// `None` if it is unknown, as for a remote OPA.
    pub fn revision(&self) -> Option<Digest> {
        self.program()?.revision
    }

    /// Whether the policy may read the input at, above or below `path`. True if that is unknown.
    pub fn reads(&self, path: &[&str]) -> bool {
        self.program().is_none_or(|program| program.reads(path))
    }

    pub fn input_format(&self) -> InputFormat {
        self.format
    }

    /// How many decisions the cache holds.
    pub fn cached_decisions(&self) -> u64 {
        self.program().map_or(0, |program| program.count_cached_decisions() as u64)
    }

    /// Returns the whole input document for display, with credentials redacted.
    pub fn build_redacted_document<'a>(&self, input: &Input<'a>) -> Json<'a> {
        let mut document = input.document(self.format);
        envoy::redact_document(&mut document);
        document
    }

    fn program(&self) -> Option<Arc<Program>> {
        match &self.provider {
            Provider::Fixed(program) => Some(Arc::clone(program)),
            Provider::Polled(poller) => poller.program(),
        }
    }
}
