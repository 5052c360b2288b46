//! Finds, at load, the calls that could never get their approval.

use super::Approvals;
use crate::base::problems::{Located, Problems};
use crate::catalog::{ApprovalKind, Catalog, Tool};
use crate::identity::Agents;

impl Approvals {
    /// Warns of calls that nobody could ever approve.
    pub fn warn(&self, catalog: &Catalog, agents: &Agents, problems: &mut Problems) {
        let can = |tool: &Tool, kind| {
            (kind != ApprovalKind::Attestation && self.portal_url.is_some())
                || (kind != ApprovalKind::Consent && self.attesters.cover(&[(tool, None)]))
        };
        let fix = "set `portal`, or list an attester for it under `attesters`";
        let mut stuck =
            catalog.entries(None).filter(|tool| tool.approval.is_some_and(|kind| !can(tool, kind)));
        if let Some(Tool { name, .. }) = stuck.next().map(|tool| &**tool) {
            let others = match stuck.count() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            let message = format!(
                "calls to `{name}`{others} need an approval that nobody can give, so they never pass; {fix}"
            );
            problems.warn(&Located::from(()), message);
        }
        for (client, agent) in agents.configured() {
            let named = agent.named.iter().filter_map(|name| catalog.tool(name));
            let matched = agent.patterns.iter().flat_map(|pattern| {
                catalog.covered_by(pattern, &agent.tenant).filter(|tool| tool.safe_for_agents)
            });
            let is_stuck = |tool: &&std::sync::Arc<Tool>| {
                tool.effect >= agent.attest && !can(tool, ApprovalKind::Any)
            };
            let is_alone = |tool: &&std::sync::Arc<Tool>| {
                (tool.effect >= agent.attest || tool.approval.is_some())
                    && (agent.subject.is_some() && agent.approvers.is_empty())
                    && !self.attesters.cover(&[(tool, None)])
            };
            let tools = named.chain(matched);
            let (tool, fix) = match tools.clone().filter(is_stuck).map(|tool| &tool.name).min() {
                Some(name) => (Some(name), fix),
                None => (
                    tools.filter(is_alone).map(|tool| &tool.name).min(),
                    "its own subject is a service account, so list people under `approvers`",
                ),
            };
            if let Some(tool) = tool {
                let message = format!(
                    "`{client}` needs an approval for `{tool}` that nobody can give, so that call can never pass; {fix}"
                );
                problems.warn(&Located { value: (), line: agent.line }, message);
            }
        }
    }
}
