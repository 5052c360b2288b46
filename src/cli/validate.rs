use serde_json::json;

use super::{ConfigFlag, JsonFlag};
use crate::config::{Loaded, Snapshot};

#[derive(clap::Args)]
pub struct Validate {
    #[command(flatten)]
    config: ConfigFlag,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    output: JsonFlag,
}

impl Validate {
    pub fn run(self) -> bool {
        let Loaded { snapshot, problems, .. } = Snapshot::load(&self.config.config, None);
        let valid = snapshot.is_some() && (!self.strict || problems.list().is_empty());
        let summary = snapshot.as_ref().map(|snapshot| {
            let catalog = &snapshot.access.catalog;
            let entries: usize = catalog.apis().map(|api| api.entries.len()).sum();
            json!({
                "issuers": snapshot.identity.issuers.all().len(), "servers": snapshot.servers.all().len(),
                "apis": catalog.apis().count(), "entries": entries, "agents": snapshot.identity.agents.configured().count(),
            })
        });
        let revision = snapshot.as_ref().map(|snapshot| &snapshot.revision);
        self.output.print(json!({"valid": valid, "revision": revision, "counts": summary, "problems": problems.list()}), || {
            let counts = summary.iter().filter_map(|counts| counts.as_object()).flatten().map(|(name, count)| format!("{name} {count}"));
            let verdict = match valid {
                true => format!("is valid ({})", counts.collect::<Vec<_>>().join(", ")),
                false => "is not valid".to_owned(),
            };
            format!("{problems}\n{} {verdict}", self.config.config.display()).trim_start().to_owned()
        });
        std::mem::forget(snapshot);
        valid
    }
}
