use http::Method;
use serde_json::json;
use url::Url;

use super::call::CredentialFlags;
use super::environment_token::Destination;
use super::{ConfigFlag, JsonFlag, columns, note};
use crate::base::clock::Clock;
use crate::base::http::parse_url;
use crate::dev::portal::PortalClient;
use crate::serve::portal::text::{reveal, shortened};
use crate::serve::portal::view::{self, Approval};

#[derive(clap::Subcommand)]
pub enum Approvals {
    /// List what is waiting and what is granted
    List {
        /// Any of requested, granted, consumed, denied, revoked and expired
        #[arg(long, value_name = "LIST", default_value = "requested,granted")]
        status: String,
        /// List every status
        #[arg(long, conflicts_with = "status")]
        all: bool,
        /// The most to list, latest first
        #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..))]
        limit: u16,
        #[command(flatten)]
        flags: Flags,
    },
    /// Show one request, with all its arguments
    Show(One),
    /// Approve a waiting call
    Grant {
        /// `session` allows repeats of the same call
        #[arg(long, default_value = "once", value_parser = ["once", "session"])]
        scope: String,
        #[command(flatten)]
        request: One,
    },
    /// Refuse a waiting call
    Deny(One),
    /// Withdraw a grant
    Revoke(One),
    /// End a session, and revoke all its grants
    EndSession {
        /// The session's id, which `show` prints
        id: String,
        #[command(flatten)]
        flags: Flags,
    },
}

#[derive(clap::Args)]
pub struct One {
    /// The request's id, or its link
    id: String,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    pub(super) output: JsonFlag,
    #[command(flatten)]
    pub portal: PortalFlags,
}

/// How a command reaches the portal.
#[derive(clap::Args)]
pub struct PortalFlags {
    /// The portal's URL [default: `portal.url` of the config]
    #[arg(long, value_name = "URL", env = "TOOLGATE_PORTAL", value_parser = parse_url)]
    portal: Option<Url>,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    credentials: CredentialFlags,
}

impl PortalFlags {
    pub fn connect(&self) -> Result<PortalClient, String> {
        let unknown = "name the portal with `--portal URL`, or give a config that has `portal`";
        let url = match &self.portal {
            Some(url) => url.clone(),
            None if !self.config.config.exists() => return Err(unknown.into()),
            None => parse_url(&self.config.load()?.portal.as_ref().ok_or(unknown)?.url)?,
        };
        let credentials = self.credentials.read(Destination::Endpoint(url.as_str()))?;
        credentials.token.as_ref().ok_or_else(|| {
            let audience = url.as_str().trim_end_matches('/');
            format!("give a person's token for the audience `{audience}`, with `--token` or TOOLGATE_TOKEN")
        })?;
        PortalClient::new(url, credentials)
    }
}

impl Approvals {
    pub async fn run(self) -> Result<bool, String> {
        match self {
            Self::List { status, all, limit, flags } => {
                let listed = list(&flags.portal, (!all).then_some(&status), limit.into()).await?;
                flags.output.print(&listed, || table(&listed.approvals, "Nothing to list."));
                if listed.next.is_some() {
                    note("There are more; raise `--limit` to see them.");
                }
            }
            Self::Show(request) => request.send(None, None).await?,
            Self::Grant { scope, request } => request.send(Some("grant"), Some(&scope)).await?,
            Self::Deny(request) => request.send(Some("deny"), None).await?,
            Self::Revoke(request) => request.send(Some("revoke"), None).await?,
            Self::EndSession { id, flags } => {
                let mut portal = flags.portal.connect()?;
                let ended: view::Approvals =
                    portal.send(Method::DELETE, &["sessions", &id], None).await?;
                flags.output.print(&ended, || {
                    format!(
                        "The session has ended.\n{}",
                        table(&ended.approvals, "It had no grants.")
                    )
                });
            }
        }
        Ok(true)
    }
}

impl One {
    async fn send(&self, answer: Option<&str>, scope: Option<&str>) -> Result<(), String> {
        // Only the id is taken from a link: an agent wrote it, so its host must not get the token.
        let id = self.id.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        (!id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .ok_or_else(|| format!("`{}` is not a request's id or link", reveal(&self.id)))?;
        let mut portal = self.flags.portal.connect()?;
        let body = scope.map(|scope| json!({"scope": scope}));
        let approval: Approval = match answer {
            Some(answer) => portal.send(Method::POST, &["approvals", id, answer], body).await?,
            None => portal.get(&["approvals", id], &[]).await?,
        };
        self.flags.output.print(&approval, || card(&approval, answer.is_none()));
        Ok(())
    }
}

async fn list(
    flags: &PortalFlags,
    status: Option<&str>,
    limit: usize,
) -> Result<view::Approvals, String> {
    let mut portal = flags.connect()?;
    let mut all = view::Approvals { approvals: Vec::new(), next: None };
    loop {
        let wanted = (limit - all.approvals.len()).min(200).to_string();
        let mut query = vec![("limit", wanted.as_str())];
        query.extend(status.map(|status| ("status", status)));
        query.extend(all.next.as_deref().map(|next| ("before", next)));
        let page: view::Approvals = portal.get(&["approvals"], &query).await?;
        let is_last = page.next.is_none() || page.approvals.is_empty();
        all.approvals.extend(page.approvals);
        all.next = page.next;
        if is_last || all.approvals.len() >= limit {
            return Ok(all);
        }
    }
}

fn table(approvals: &[Approval], empty: &str) -> String {
    if approvals.is_empty() {
        return empty.to_owned();
    }
    let now = Clock::system().now();
    let row = |approval: &Approval| {
        let cells = [
            approval.id.as_str(),
            approval.status.as_str(),
            &approval.requested_at.seen_from(now),
            approval.caller.name(),
            approval.effect.as_str(),
            &approval.tool,
            approval.arguments.as_ref().map_or("(large)", |arguments| arguments.get()),
        ];
        cells.map(|cell| reveal(&shortened(cell, 60))).to_vec()
    };
    let head = ["ID", "STATUS", "ASKED", "CALLER", "EFFECT", "TOOL", "ARGUMENTS"];
    let head = head.map(str::to_owned).to_vec();
    columns(&[head].into_iter().chain(approvals.iter().map(row)).collect::<Vec<_>>())
}

/// The arguments come first, so that long ones cannot scroll the rest off the screen.
fn card(approval: &Approval, with_result: bool) -> String {
    let (now, caller) = (Clock::system().now(), &approval.caller);
    let principal = caller.principal().map(|name| format!(", for {name}")).unwrap_or_default();
    let offered: Vec<_> = approval.offered.iter().map(|scope| scope.as_str()).collect();
    let [arguments, responses] = [&approval.arguments, &approval.input_responses]
        .map(|json| json.as_ref().map(|json| json.get().to_owned()));
    let lines = [
        ("arguments", arguments.or_else(|| Some(format!("SHA-256 {}", approval.arguments_sha256)))),
        ("answers", responses),
        ("tool", Some(format!("{} ({})", approval.tool, approval.effect))),
        ("about", approval.sentence.clone().or(approval.title.clone())),
        ("caller", Some(format!("{}{principal}", caller.name()))),
        ("server", Some(approval.server.clone())),
        ("session", approval.session.as_ref().map(|own| format!("{} ({})", own.id, own.name))),
        ("offered", approval.scope.is_none().then(|| offered.join(", "))),
        ("expires", approval.status.is_live().then(|| approval.expires_at.seen_from(now))),
        ("status", Some(approval.state().to_owned())),
        ("result", with_result.then(|| approval.result())),
    ];
    let line =
        |(name, value): (&str, Option<String>)| Some(format!("{name:11}{}", reveal(&value?)));
    lines.into_iter().filter_map(line).collect::<Vec<_>>().join("\n")
}
