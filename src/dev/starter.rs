//! A working folder of config, policies, tests and development keys.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::signer::Signer;
use crate::base::files::write_private;
use crate::config::json_schema;
use crate::identity::jws::Algorithm;

pub const CONFIG: &str = "toolgate.yaml";
pub const ISSUER_KEY: &str = "dev/issuer.key";
const KEY_SET: &str = "dev/jwks.json";
pub const AGENT_KEY: &str = "dev/agent.key";

pub struct Template {
    pub name: &'static str,
    policy: &'static str,
    tests: &'static str,
}

macro_rules! template {
    ($name:literal) => {
        Template {
            name: $name,
            policy: include_str!(concat!("starter/policy/", $name, ".rego")),
            tests: include_str!(concat!("starter/tests/", $name, ".yaml")),
        }
    };
}

/// The first is in every starter.
pub const TEMPLATES: [Template; 6] = [
    template!("amount-limit"),
    template!("working-hours"),
    template!("data-sensitivity"),
    template!("production-freeze"),
    template!("source-networks"),
    template!("argument-allow-list"),
];

/// Writes the starter, or only `templates` into a folder that has a config. No file is replaced.
pub fn write(folder: &Path, templates: &[&Template]) -> Result<Vec<PathBuf>, String> {
    let mut files: Vec<(String, String)> = Vec::new();
    let mut templates = templates.to_vec();
    let main = template!("main");
    if !folder.join(CONFIG).exists() {
        let issuer = issuer_key(folder)?;
        let fixed = [
            (CONFIG, include_str!("starter/toolgate.yaml").to_owned()),
            ("toolgate.schema.json", format!("{:#}\n", json_schema().as_value())),
            ("envoy.yaml", include_str!("../../envoy/envoy.yaml").to_owned()),
            ("apis/billing.yaml", include_str!("starter/apis/billing.yaml").to_owned()),
            (".gitignore", "audit.jsonl*\nstate/\n".to_owned()),
            // Beside the keys, since the folder may have a `.gitignore` of its own already.
            ("dev/.gitignore", "*.key\n".to_owned()),
            (KEY_SET, format!("{:#}\n", json!({"keys": [issuer.published()]}))),
            (ISSUER_KEY, issuer.pem()),
            (AGENT_KEY, Signer::generate(Algorithm::Es256)?.pem()),
        ];
        files.extend(fixed.map(|(name, text)| (name.to_owned(), text)));
        templates.splice(0..0, [&main].into_iter().chain(TEMPLATES.first()));
    } else if templates.is_empty() {
        return Err(format!(
            "`{}` already has a {CONFIG}; choose another folder, or add to it with `init --template`",
            folder.display()
        ));
    }
    for template in templates {
        files.push((format!("policy/{}.rego", template.name), template.policy.to_owned()));
        files.push((format!("tests/{}.yaml", template.name), template.tests.to_owned()));
    }

    let mut written = Vec::new();
    for (name, text) in files {
        let path = folder.join(&name);
        let result = match path.exists() {
            true => continue,
            false if name.ends_with(".key") => write_private(&path, text.as_bytes()),
            false => path
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(&path, text)),
        };
        result.map_err(|error| format!("cannot write `{}`: {error}", path.display()))?;
        written.push(path);
    }
    Ok(written)
}

/// No file is replaced, so the key and its key set must agree with whichever is there already.
fn issuer_key(folder: &Path) -> Result<Signer, String> {
    match (folder.join(ISSUER_KEY), folder.join(KEY_SET)) {
        (key, _) if key.exists() => Signer::read(&key),
        (_, set) if set.exists() => {
            Err(format!("`{}` is there without its private key; move it away", set.display()))
        }
        _ => Signer::generate(Algorithm::Es256),
    }
}
