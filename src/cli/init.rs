use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use serde_json::json;

use super::{JsonFlag, quoted};
use crate::dev::starter::{self, AGENT_KEY, TEMPLATES};

#[derive(clap::Args)]
pub struct Init {
    /// The folder to write to. No file in it is replaced.
    dir: PathBuf,
    /// A policy template to add, with its tests; may be repeated
    #[arg(long = "template", value_name = "NAME", value_delimiter = ',',
        value_parser = PossibleValuesParser::new(TEMPLATES.iter().map(|template| template.name).chain(["all"])))]
    templates: Vec<String>,
    #[command(flatten)]
    output: JsonFlag,
}

impl Init {
    pub fn run(self) -> Result<bool, String> {
        let chosen = TEMPLATES.iter().filter(|template| {
            self.templates.iter().any(|name| name == template.name || name == "all")
        });
        let written = starter::write(&self.dir, &chosen.collect::<Vec<_>>())?;
        self.output.print(json!({"written": written}), || {
            let files: String = written.iter().map(|file| format!("wrote {}\n", file.display())).collect();
            format!(
                "{files}
Next:
  cd {}
  toolgate test
  toolgate explain --client support-bot --role stoa.agent --tool acme:crm:export_customers
  toolgate serve            # and beside it `envoy -c envoy.yaml`, with your server on port 3000
  export TOOLGATE_TOKEN=$(toolgate token --client support-bot --role stoa.agent --dpop-key {AGENT_KEY})
  toolgate call http://localhost:8080/mcp stoa_list_tools --dpop-key {AGENT_KEY}",
                quoted(&self.dir)
            )
        });
        Ok(true)
    }
}
