//! Who may register agents and revoke access, and how far.

use std::sync::Arc;

use super::{Access, Use};
use crate::base::names::{Pattern, excerpt};
use crate::catalog::Tool;
use crate::denial::{Denial, Reason};
use crate::identity::Token;

impl Access {
    pub fn may_register(&self, token: &Token) -> bool {
        self.personas(token).any(|persona| persona.admin || persona.registers_agents)
    }

    /// None stands for all of the issuer's tenants, or for every issuer.
    pub fn may_revoke(&self, token: &Token, issuer: Option<&str>, tenant: Option<&str>) -> bool {
        match tenant {
            Some(tenant) => {
                self.personas(token).any(|persona| persona.admin || persona.revokes)
                    && self.reaches(token, tenant)
            }
            None => {
                self.is_admin(token)
                    && (token.issuer.tenants.is_none() || issuer == Some(&token.issuer.name))
            }
        }
    }

    /// Checks that the caller holds all that a whitelist entry covers, now and as its API grows.
    /// Returns the teams that own it, or none for an admin.
    pub fn hand_out(
        &self,
        token: &Token,
        tenant: &str,
        entry: &str,
    ) -> Result<Vec<String>, Denial> {
        let pattern = Pattern::new(self.catalog.tool(entry).map_or(entry, |tool| &tool.name));
        let covered: Vec<_> = self.catalog.covered_by(&pattern, tenant).collect();
        let within =
            covered.iter().filter_map(|tool| tool.api.as_ref()).all(|api| api.tenant == tenant);
        let entry = excerpt(entry);
        if covered.is_empty() || !within {
            let cause = format!("`{entry}` matches nothing in the catalog of `{tenant}`");
            return Err(Reason::InvalidClientMetadata.because(cause));
        }
        if self.is_admin(token) {
            return Ok(Vec::new());
        }
        let refused = |cause| Reason::HandoutRefused.because(format!("`{entry}` {cause}"));
        let (separator, fixed) = if pattern.is_uri() { ('/', 3) } else { (':', 2) };
        (!pattern.as_str().split(separator).take(fixed).any(|part| part.contains('*')))
            .ok_or_else(|| refused("has a wildcard that could cover another team's API"))?;
        let is_inside = |tool: &&Arc<Tool>| {
            tool.uris.as_ref().is_none_or(|uris| uris.matches_uri(pattern.as_str()))
        };
        covered
            .iter()
            .any(is_inside)
            .ok_or_else(|| refused("is wider than any one of your resources"))?;
        let team_of = |tool| {
            let used = Use { tool, uri: None, named: None, upstream_restricts: false };
            let team = used.api().and_then(|api| api.team.clone());
            let team = team.filter(|team| token.teams.contains(team));
            let team = team.ok_or_else(|| refused("is not a tool of one of your teams"))?;
            let held = self.entitle(token, &used);
            held.map(|_| team)
                .map_err(|denial| Reason::HandoutRefused.because(format!("`{entry}`: {denial}")))
        };
        covered.into_iter().map(team_of).collect()
    }
}
