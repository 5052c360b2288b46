use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;
use toolgate::config::Snapshot;
use toolgate::dev::signer::{Signer, merged};
use toolgate::identity::jws::Algorithm;

pub const ISSUER: &str = "https://idp.test";
pub const URL: &str = "https://mcp.test/mcp";

/// The config that every test starts from.
pub const CONFIG: &str = r#"
listen: {ext_authz: "127.0.0.1:0", admin: "127.0.0.1:0"}
issuers:
  - {issuer: "https://idp.test", jwks_file: jwks.json}
servers:
  - {url: "https://mcp.test/mcp", public: ["GET /healthz"]}
catalog:
  apis:
    - tenant: acme
      name: crm
      team: sales
      tools:
        search: {effect: read}
        export: {effect: read, scope: "crm:export"}
        refund: {effect: write}
        merge: {effect: write, approval: consent}
        delete: {effect: destructive}
      resources: ["crm://customers/*"]
      prompts: [summarize]
    - {tenant: beta, name: hr, tools: {salaries: {effect: read}}}
agents:
  - client_id: bot
    tenant: acme
    tools: ["acme:crm:search", "acme:crm:re*", "acme:crm:del*", "acme:crm:summarize", "crm://customers/1*"]
subscriptions:
  - {id: sub-1, subject: bob, api: "acme:crm"}
policy: {rego: [policy.rego]}
audit: {file: audit.jsonl, stranger_rate: 100000, timeout: 20s}
"#;

const POLICY: &str = r#"package toolgate
default allow := true
deny contains "over the limit" if input.arguments.amount > 100
require_approval if input.arguments.amount == 100
"#;

/// A folder with a config, and the keys of its issuer and of a client.
pub struct World {
    pub dir: TempDir,
    pub issuer: Signer,
    pub client: Signer,
    config: Value,
}

impl World {
    pub fn new() -> Self {
        let key = || Signer::generate(Algorithm::Es256).unwrap();
        let config = serde_saphyr::from_str(CONFIG).unwrap();
        let mut world = Self { dir: TempDir::new().unwrap(), issuer: key(), client: key(), config };
        world.write("jwks.json", json!({"keys": [world.issuer.published()]}).to_string());
        world.write("policy.rego", POLICY);
        // A busy test machine must not turn into a policy timeout.
        world.set("/policy", json!({"timeout": "20s"}));
        world
    }

    /// The same with top-level sections replaced by those in `yaml`. A null section is removed.
    pub fn with(yaml: &str) -> Self {
        let mut world = Self::new();
        world.set("", serde_saphyr::from_str(yaml).unwrap());
        world
    }

    /// Sets members of the object at a JSON Pointer into the config, and removes those that are null.
    pub fn set(&mut self, pointer: &str, changes: Value) -> &mut Self {
        let place = self.config.pointer_mut(pointer).unwrap();
        *place = merged(place.take(), changes);
        self.write("toolgate.yaml", format!("{:#}", self.config));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn snapshot(&self) -> Snapshot {
        let loaded = Snapshot::load(&self.path("toolgate.yaml"), None);
        loaded.snapshot.unwrap_or_else(|| panic!("{}", loaded.problems))
    }

    /// Errors and warnings, one a line, with paths relative to the folder.
    pub fn problems(&self) -> String {
        let problems = Snapshot::load(&self.path("toolgate.yaml"), None).problems;
        problems.to_string().replace(&format!("{}/", self.dir.path().display()), "")
    }

    pub fn audit(&self) -> Vec<Value> {
        self.read("audit.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
