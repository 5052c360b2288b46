use std::sync::Arc;

use serde::Serialize;

use super::explain::CallerFlags;
use super::{ConfigFlag, JsonFlag, columns};
use crate::base::Set;
use crate::base::clock::Clock;
use crate::catalog::{ApprovalKind, Effect, Environment, Kind, Tool};

#[derive(clap::Args)]
pub struct Tools {
    #[command(flatten)]
    config: ConfigFlag,
    /// Only what this server offers, under the names that it has there
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    output: JsonFlag,
    #[command(flatten)]
    caller: CallerFlags,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    wire_name: Option<String>,
    kind: Kind,
    effect: Effect,
    scope: Option<&'a str>,
    approval: Option<ApprovalKind>,
    team: Option<&'a str>,
    environment: Option<Environment>,
}

impl Tools {
    pub fn run(self) -> Result<bool, String> {
        let snapshot = self.config.load()?;
        let (access, catalog) = (&snapshot.access, &snapshot.access.catalog);
        let server = self.server.as_deref().map(|url| snapshot.servers.named(url)).transpose()?;
        let offer = server.and_then(|server| catalog.offer(server));
        let mut tools: Vec<Arc<Tool>> = Vec::new();
        if self.caller.is_given() {
            let (caller, mut refusals) = (self.caller.read()?, Vec::new());
            let servers = server.map_or(snapshot.servers.all(), std::slice::from_ref);
            for server in servers {
                match caller.asker().suppose(snapshot, server, Clock::system().now())? {
                    Ok(caller) => tools.extend(access.usable(caller.token(), server).cloned()),
                    Err(denial) => refusals.push(denial),
                }
            }
            if let Some(denial) = refusals.first().filter(|_| refusals.len() == servers.len()) {
                return Err(format!(
                    "this caller is refused with {}: {denial}",
                    denial.reason.code()
                ));
            }
            let mut seen = Set::default();
            tools.retain(|tool| seen.insert(Arc::as_ptr(tool)));
        } else {
            tools.extend(
                catalog
                    .entries(None)
                    .filter(|tool| offer.is_none_or(|offer| offer.has(tool)))
                    .cloned(),
            );
        }

        let rows: Vec<_> = tools
            .iter()
            .map(|tool| Row::new(tool, offer.map(|offer| offer.wire_name(tool))))
            .collect();
        self.output.print(&rows, || {
            let head = ["NAME", "KIND", "EFFECT", "SCOPE", "APPROVAL", "TEAM", "ENVIRONMENT"]
                .map(str::to_owned)
                .to_vec();
            columns(&[head].into_iter().chain(rows.iter().map(Row::cells)).collect::<Vec<_>>())
        });
        Ok(true)
    }
}

impl<'a> Row<'a> {
    fn new(tool: &'a Tool, wire_name: Option<String>) -> Self {
        Self {
            name: &tool.name,
            wire_name,
            kind: tool.kind,
            effect: tool.effect,
            scope: tool.scope.as_deref(),
            approval: tool.approval,
            team: tool.api.as_ref().and_then(|api| api.team.as_deref()),
            environment: tool.api.as_ref().map(|api| api.environment),
        }
    }

    fn cells(&self) -> Vec<String> {
        let cells = [
            self.wire_name.as_deref().or(Some(self.name)),
            Some(self.kind.as_str()),
            Some(self.effect.as_str()),
            self.scope,
            self.approval.map(ApprovalKind::as_str),
            self.team,
            self.environment.map(Environment::as_str),
        ];
        cells.map(|cell| cell.unwrap_or("-").to_owned()).to_vec()
    }
}
