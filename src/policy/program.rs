//! One version of a policy, with its evaluator and its decision cache.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use prometheus::IntCounter;

use super::cache::{CachedFor, Decisions};
use super::compile::{CompileOptions, Compiled, compile};
use super::embedded::Embedded;
use super::input::{Input, InputFormat};
use super::outcome::{Outcome, OutcomeContext};
use super::remote::Remote;
use super::source::PolicySource;
use super::usage::InputUsage;
use crate::base::crypto::Digest;
use crate::base::problems::Problems;
use crate::base::{log, metrics};
use crate::denial::Denial;

/// The part of the config that applies to every version of a policy.
pub(super) struct Settings {
    pub package: String,
    /// The rule of `package` that allows a call.
    pub rule: String,
    /// The line of the config that names the package.
    pub line: u64,
    pub timeout: Duration,
    pub format: InputFormat,
    pub is_cached: bool,
    /// The full name of each entry of the catalog.
    pub tool_names: BTreeSet<String>,
}

pub(super) struct Program {
    evaluator: Evaluator,
    format: InputFormat,
    /// Keyed by a digest of all that the policy can read, and dropped with the policy.
    cache: Option<Decisions>,
    /// `None` for a remote OPA.
    pub revision: Option<Digest>,
    pub bundle_revision: Option<Arc<str>>,
}

enum Evaluator {
    Embedded(Box<Embedded>, Box<InputUsage>),
    Remote(Arc<Remote>),
}

impl Program {
    /// The result must not be used if `problems` has gained an error.
    pub fn compile(
        source: &PolicySource,
        settings: &Settings,
        problems: &mut Problems,
    ) -> Option<Self> {
        let Settings { package, rule, line, timeout, format, tool_names, .. } = settings;
        let options = CompileOptions {
            package,
            rule,
            line: *line,
            timeout: *timeout,
            format: *format,
            tool_names,
        };
        let Compiled { embedded, reads, spelling, is_pure } = compile(source, &options, problems)?;
        let usage = InputUsage::for_embedded(reads, spelling, *format);
        let evaluator = Evaluator::Embedded(Box::new(embedded), Box::new(usage));
        let lifetime = if is_pure { CachedFor::Revision } else { CachedFor::Never };
        Some(Self {
            revision: Some(Digest::of_parts([
                &**package,
                rule,
                &source.compute_digest().to_string(),
            ])),
            bundle_revision: source.bundle_revision.clone(),
            ..Self::new(evaluator, lifetime, settings)
        })
    }

    pub fn from_remote(remote: Remote, settings: &Settings) -> Self {
        Self::new(Evaluator::Remote(Arc::new(remote)), CachedFor::Time(REMOTE_CACHE_TTL), settings)
    }

    fn new(evaluator: Evaluator, lifetime: CachedFor, settings: &Settings) -> Self {
        LazyLock::force(&LOOKUPS);
        let cache = Decisions::new(if settings.is_cached { lifetime } else { CachedFor::Never });
        Self { evaluator, format: settings.format, cache, revision: None, bundle_revision: None }
    }

    pub async fn decide(&self, input: &Input<'_>) -> Result<Outcome, Denial> {
        let listing;
        let usage = match &self.evaluator {
            Evaluator::Embedded(_, usage) => &**usage,
            Evaluator::Remote(remote) => {
                listing = Box::pin(remote.wait_for_listing()).await?;
                match &listing.usage {
                    Ok(usage) => usage,
                    Err(cause) => return Ok(Outcome::Failed(Arc::clone(cause))),
                }
            }
        };
        let mut document = usage.select(input);
        usage.check(input, &document)?;
        let entry =
            self.cache.as_ref().map(|cache| (cache, Digest::of(document.verbatim().as_bytes())));
        if let Some(outcome) = entry.and_then(|(cache, key)| cache.get(&key)) {
            LOOKUPS.hits.inc();
            return Ok(outcome);
        }
        LOOKUPS.misses.inc();
        let evaluation = match &self.evaluator {
            Evaluator::Embedded(embedded, _) => embedded.evaluate(&document).await?,
            Evaluator::Remote(remote) => {
                // OPA's policy may have changed since it was listed, so it receives every field.
                document = input.document(self.format);
                Box::pin(remote.evaluate(&document)).await?
            }
        };
        let context = OutcomeContext {
            format: self.format,
            bundle_revision: self.bundle_revision.as_ref(),
            document: &document,
        };
        let outcome = Outcome::from_evaluation(evaluation, &context);
        if let Outcome::Failed(cause) = &outcome
            && log::may_repeat()
        {
            tracing::warn!(tool = input.used.tool.name, cause = &**cause, "policy failed");
        }
        if let Some((cache, key)) = entry {
            cache.insert(key, outcome.clone());
        }
        Ok(outcome)
    }

    pub fn maintain(&self) {
        if let Evaluator::Remote(remote) = &self.evaluator {
            remote.refresh_if_due();
        }
    }

    /// Whether the policy may read the input at, above or below `path`.
    pub fn reads(&self, path: &[&str]) -> bool {
        match &self.evaluator {
            // The OPA-Envoy document repeats the request under other paths.
            Evaluator::Embedded(_, usage) if self.format == InputFormat::Toolgate => {
                usage.reads(path)
            }
            Evaluator::Embedded(..) | Evaluator::Remote(_) => true,
        }
    }

    pub fn count_cached_decisions(&self) -> usize {
        self.cache.as_ref().map_or(0, Decisions::count)
    }
}

struct Lookups {
    hits: IntCounter,
    misses: IntCounter,
}

static LOOKUPS: LazyLock<Lookups> = LazyLock::new(|| {
    let all = metrics::counters(
        "toolgate_policy_decisions_total",
        "Policy decisions, by where they came from.",
        &["source"],
    );
    Lookups {
        hits: all.with_label_values(&["cache"]),
        misses: all.with_label_values(&["evaluation"]),
    }
});

const REMOTE_CACHE_TTL: Duration = Duration::from_secs(2);
