//! The files of toolgate and of OPA. Only the listeners and `binding` differ from the defaults.

use std::fmt::Write;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use toolgate::dev::signer::merged;
use toolgate::identity::jws::Algorithm;

use crate::sized;
use crate::support::URL;
use crate::work::{AGENTS_A_TENANT, Work, tenant, tool};

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Small,
    Large,
}

impl Size {
    /// Tenants, APIs for each tenant, and tools for each API.
    fn shape(self) -> (usize, usize, usize) {
        if self == Self::Small { (10, 1, 10) } else { (sized(1000, 100), 5, 20) }
    }

    pub fn agents(self) -> usize {
        self.shape().0 * AGENTS_A_TENANT
    }

    pub fn describe(self) -> String {
        let (tenants, apis, tools) = self.shape();
        format!("{} tools, {} agents, {tenants} tenants", tenants * apis * tools, self.agents())
    }
}

pub struct Setup {
    pub config: Value,
    pub workers: usize,
    folder: TempDir,
}

impl Setup {
    pub fn new(work: &Work, size: Size) -> Self {
        let (tenants, apis, tools) = size.shape();
        let tools = (0..tools).map(|tool| (format!("operation_{tool}"), json!({"effect": "read"})));
        let tools = Value::from_iter(tools);
        let apis = (0..tenants * apis).map(|index| {
            let (tenant, name) =
                (format!("tenant{}", index / apis), format!("api{}", index % apis));
            json!({"tenant": tenant, "name": name, "tools": tools})
        });
        let whitelist = |agent| (0..5).map(move |index| tool(agent, index));
        let agents = (0..size.agents()).map(|agent| {
            let tools = Value::from_iter(whitelist(agent));
            json!({"client_id": format!("agent-{agent}"), "tenant": tenant(agent), "tools": tools})
        });
        let config = json!({
            "listen": {"ext_authz": "127.0.0.1:0", "admin": "127.0.0.1:0"},
            "issuers": [{"issuer": work.issuer, "jwks_file": "jwks.json", "binding": "optional"}],
            "servers": [{"url": URL}],
            "policy": {"rego": ["policy.rego"], "data": ["data.json"]},
            "audit": {"file": "audit.jsonl"},
            "catalog": {"apis": Value::from_iter(apis)},
            "agents": Value::from_iter(agents),
        });
        let whitelists = Value::from_iter((0..size.agents()).map(|agent| {
            (format!("agent-{agent}"), Value::from_iter(whitelist(agent).map(|tool| (tool, true))))
        }));
        let jwks = work.key_set([Algorithm::Rs256]);
        let limits =
            Value::from_iter((0..tenants).map(|tenant| (format!("tenant{tenant}"), 1_000_000_000)));
        let data =
            json!({"sensitivity": {"api0": "internal", "payroll": "restricted"}, "limits": limits});

        Self { config, workers: 1, folder: TempDir::new().unwrap() }
            .file("policy.rego", POLICY)
            .file("data.json", data.to_string())
            .file("opa.rego", include_str!("../opa.rego"))
            .file("opa.json", merged(data, json!({"jwks": jwks, "agents": whitelists})).to_string())
            .file("jwks.json", jwks)
    }

    /// Sets members of the object at a JSON Pointer into the config, and removes those that are null.
    pub fn set(mut self, pointer: &str, changes: Value) -> Self {
        let place = self.config.pointer_mut(pointer).unwrap();
        *place = merged(place.take(), changes);
        self
    }

    pub fn file(self, name: &str, text: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.path().join(name), text).unwrap();
        self
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The config as a person would lay it out: a line for each tool and each agent.
    pub fn yaml(&self) -> String {
        let mut text = merged(self.config.clone(), json!({"catalog": null, "agents": null}))
            .as_object()
            .unwrap()
            .iter()
            .map(|(key, value)| format!("{key}: {value}\n"))
            .collect::<String>();
        text.push_str("catalog:\n");
        let catalog = self.config["catalog"].as_object().unwrap();
        for (key, value) in catalog.iter().filter(|(key, _)| *key != "apis") {
            writeln!(text, "  {key}: {value}").unwrap();
        }
        text.push_str("  apis:\n");
        for api in self.config["catalog"]["apis"].as_array().unwrap() {
            let (tenant, name) = (&api["tenant"], &api["name"]);
            writeln!(text, "    - tenant: {tenant}\n      name: {name}\n      tools:").unwrap();
            for (name, tool) in api["tools"].as_object().unwrap() {
                writeln!(text, "        {name}: {tool}").unwrap();
            }
        }
        text.push_str("agents:\n");
        let agents = self.config["agents"].as_array().unwrap();
        text + &agents.iter().map(|agent| format!("  - {agent}\n")).collect::<String>()
    }

    pub fn save(self) -> Self {
        let text = self.yaml();
        self.file("toolgate.yaml", text)
    }
}

pub const POLICY: &str = include_str!("../toolgate.rego");
