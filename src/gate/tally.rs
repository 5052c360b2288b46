//! The gate's metrics.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use prometheus::{Histogram, IntCounter, IntCounterVec, IntGaugeVec};

use super::Call;
use crate::audit::Summary;
use crate::base::{Map, metrics};
use crate::call::Mode;
use crate::config::Snapshot;
use crate::denial::Reason;

pub(super) fn count(summary: Summary, identified: Option<&Call<'_>>, duration: Duration) {
    let metrics = &*METRICS;
    let resolve = || metrics.decisions.with_label_values(&[summary.decision(), summary.reason]);
    match metrics.by_reason.get(summary.reason) {
        Some(handle) => handle.get_or_init(resolve).inc(),
        None => resolve().inc(),
    }
    metrics.duration.observe(duration.as_secs_f64());
    if let Some(reason) = summary.would_deny {
        metrics.would_deny.with_label_values(&[summary.reason, reason.code()]).inc();
    }
    if let Some(call) = identified {
        call.alias_uses.inspect(|uses| uses.inc());
        if let Some(api) =
            call.first_tool().and_then(|tool| tool.api.as_ref()).filter(|api| api.deprecated)
        {
            metrics.deprecated.with_label_values(&[&api.full_name]).inc();
        }
    }
}

/// Shows the revision in force, and each server and tenant that it does not enforce.
pub(super) fn announce(snapshot: &Snapshot) {
    let metrics = &*METRICS;
    metrics.decisions.with_label_values(&["allow", ALLOWED]);
    metrics.revision.reset();
    metrics.revision.with_label_values(&[&snapshot.revision]).set(1);
    metrics.unenforced.reset();
    for server in snapshot.servers.all().iter().filter(|server| server.mode == Mode::Observe) {
        tracing::warn!(server = server.url, "not enforced: this server is only observed");
        metrics.unenforced.with_label_values(&["observe", &server.url]).set(1);
    }
    for tenant in snapshot.access.shadowed_tenants() {
        tracing::warn!(tenant, "not enforced: this tenant is shadowed");
        metrics.unenforced.with_label_values(&["shadow", tenant]).set(1);
    }
}

struct Metrics {
    decisions: IntCounterVec,
    /// Handles, each resolved at its first use.
    by_reason: Map<&'static str, OnceLock<IntCounter>>,
    would_deny: IntCounterVec,
    deprecated: IntCounterVec,
    duration: Histogram,
    unenforced: IntGaugeVec,
    revision: IntGaugeVec,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    decisions: metrics::counters(
        "toolgate_decisions_total",
        "Decisions, by what really happened.",
        &["decision", "reason"],
    ),
    by_reason: Reason::ALL
        .iter()
        .map(|reason| reason.code())
        .chain([ALLOWED])
        .map(|code| (code, OnceLock::new()))
        .collect(),
    would_deny: metrics::counters(
        "toolgate_would_deny_total",
        "Refusals that were not enforced.",
        &["mode", "reason"],
    ),
    deprecated: metrics::counters(
        "toolgate_deprecated_uses_total",
        "Calls to the tools of a deprecated contract.",
        &["api"],
    ),
    duration: metrics::latency(
        "toolgate_check_duration_seconds",
        "Time from a request to its recorded verdict.",
    ),
    unenforced: metrics::gauges(
        "toolgate_unenforced",
        "1 for each observed server and shadowed tenant.",
        &["mode", "name"],
    ),
    revision: metrics::gauges(
        "toolgate_config_info",
        "1 for the config revision in force.",
        &["revision"],
    ),
});

pub(super) const ALLOWED: &str = "allowed";
