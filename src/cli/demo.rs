mod consent;
mod scenes;
mod stage;

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde_json::json;

use self::scenes::{List, Scene};
use self::stage::Stage;
use super::{JsonFlag, note, quoted, say};
use crate::audit::Verifier;
use crate::base::log;
use crate::dev::sample;
use crate::dev::starter::AGENT_KEY;
use crate::serve::portal::view::Approval;
use crate::serve::{Sidecar, Signals};

#[derive(clap::Args)]
pub struct Demo {
    /// Approve the waiting call through the API and exit, non-zero if a call went wrong
    #[arg(long)]
    once: bool,
    /// Keep the config, keys and audit log in this new folder [default: a temporary one]
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    output: JsonFlag,
}

impl Demo {
    pub async fn run(self) -> Result<bool, String> {
        let signals = Signals::take()?;
        let temporary = tempfile::Builder::new()
            .prefix("toolgate-demo-")
            .tempdir()
            .map_err(|error| format!("cannot make a temporary folder: {error}"))?;
        // The printed commands are for another terminal, which may stand in another folder.
        let folder = &std::path::absolute(self.dir.as_deref().unwrap_or(temporary.path()))
            .map_err(|error| format!("`--dir`: {error}"))?;
        let (stage, sidecar) = Stage::start(folder)?;
        let (lists, mut scenes) = (scenes::lists(&stage).await?, scenes::play(&stage).await?);
        let (asked, request) = consent::ask(&stage).await?;
        scenes.push(asked);
        if self.once {
            scenes.extend(consent::approve_by_api(&stage, &request).await?);
        }
        let audit_lines = verify(folder)?;
        let ok = scenes.iter().all(Scene::is_right) && lists.iter().all(List::is_right);
        let report = json!({
            "ok": ok, "url": stage.url, "admin": sidecar.admin.to_string(), "dir": folder,
            "lists": lists, "calls": scenes, "approval_url": request.url, "audit_lines": audit_lines,
        });
        self.output.print(report, || {
            let scenes: String = scenes.iter().map(Scene::text).collect();
            let lists: String = lists.iter().map(List::text).collect();
            format!(
                "An MCP server with {} tools stands behind toolgate's proxy. Two callers list them.\n\n{lists}\
                 Now the agent makes calls.\n\n{scenes}\
                 The audit log has {audit_lines} lines, and its chain is intact.",
                sample::TOOLS.len()
            )
        });
        if self.once || !ok {
            sidecar.drain().await;
            return Ok(ok);
        }
        if !self.output.json {
            say(invitation(folder, &stage.url, &sidecar));
        }
        // Without a log, a bad edit would seem to be ignored.
        log::start(tracing::Level::INFO, false);
        let following = async {
            self.follow(&stage, request).await.unwrap_or_else(|cause| {
                note(format_args!("The agent has stopped waiting: {cause}"));
            });
            std::future::pending().await
        };
        tokio::select! {
            result = sidecar.run(signals) => result.map(|()| true),
            never = following => never,
        }
    }

    /// Shows what a person's answer does to the waiting call.
    async fn follow(&self, stage: &Stage, mut request: Approval) -> Result<(), String> {
        for link in 0..MAX_LINKS {
            if link > 0 {
                (_, request) = consent::ask(stage).await?;
            }
            if !self.output.json {
                say(format_args!(
                    "\nThe agent is waiting to delete a customer. Open this link within 5 minutes, and answer as alice:\n\n{}\n",
                    request.url
                ));
            }
            if let Some(scene) = consent::await_answer(stage, &request).await? {
                if !self.output.json {
                    say(scene.text().trim_end());
                }
                return Ok(());
            }
        }
        Err("nobody answered".into())
    }
}

/// Returns how many lines the audit log has.
fn verify(folder: &Path) -> Result<u64, String> {
    let mut verifier = Verifier::new(None);
    let log = File::open(folder.join("audit.jsonl"))
        .map_err(|error| format!("cannot read the audit log: {error}"))?;
    verifier
        .read(BufReader::new(log))
        .map_err(|broken| format!("line {} of the audit log {}", broken.line, broken.cause))?;
    Ok(verifier.lines)
}

fn invitation(folder: &Path, url: &str, sidecar: &Sidecar) -> String {
    let program = std::env::current_exe().unwrap_or_else(|_| "toolgate".into());
    format!(
        r#"
Still serving {url}, with metrics at http://{}/metrics.
Ctrl-C stops it. In another terminal:

  cd {} && export PATH={}:"$PATH"
  export TOOLGATE_TOKEN=$(toolgate token --client support-bot --role stoa.agent --dpop-key {AGENT_KEY})
  toolgate call {url} acme:billing:refund '{{"amount": 20}}' --dpop-key {AGENT_KEY}
  toolgate explain --client support-bot --role stoa.agent --tool acme:crm:export_customers
  toolgate audit verify audit.jsonl

Edit toolgate.yaml or policy/ there, and the change takes effect at once."#,
        sidecar.admin,
        quoted(folder),
        quoted(program.parent().unwrap_or(Path::new("."))),
    )
}

const MAX_LINKS: usize = 6;
