//! The `approvals` section of the config.

use std::num::NonZeroUsize;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::base::clock::seconds;
use crate::base::problems::{Located, Problems};
use crate::base::values::Span;

/// The limits of human consent.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalsConfig {
    /// How long a session, and so a `session` grant, lasts. Default: 30m; 2h at most.
    session: Option<Located<Span>>,
    /// How many requests one caller may have waiting. Default: 20; 1000 at most.
    max_pending: Option<Located<NonZeroUsize>>,
    /// How long a call is refused, without asking again, after a no. Default: 10m.
    denied_for: Option<Span>,
}

/// Times are in seconds.
#[derive(Clone, Copy)]
pub struct Limits {
    pub session: i64,
    pub max_pending: usize,
    pub denied_for: i64,
}

impl Limits {
    pub fn build(config: &ApprovalsConfig, problems: &mut Problems) -> Self {
        let allowed = Duration::from_secs(1)..=Duration::from_hours(2);
        if let Some(session) = config.session.as_ref().filter(|span| !allowed.contains(&span.0)) {
            problems.error(session, "a session lasts from 1s to 2h");
        }
        if let Some(count) = config.max_pending.as_ref().filter(|count| count.get() > 1000) {
            problems.error(count, "`max_pending` is 1000 at most");
        }
        Self {
            session: config.session.as_ref().map_or(30 * 60, |span| seconds(span.0)),
            max_pending: config.max_pending.as_ref().map_or(20, |count| count.get()),
            denied_for: config.denied_for.map_or(10 * 60, |span| seconds(span.0).max(1)),
        }
    }
}
