use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ConfigFlag, JsonFlag};
use crate::base::files::{Files, read_text};
use crate::base::names::suggestion;
use crate::base::problems::{Located, Problems};
use crate::base::yaml;
use crate::config::Snapshot;
use crate::denial::Reason;
use crate::dev::rehearsal::{Asker, Question, Report};
use crate::dev::who::Who;
use crate::policy::{RegoTestResult, RegoTestSelection};

#[derive(clap::Args)]
pub struct Test {
    /// Tables and Rego tests, or directories of them [default: tests/ beside the config, and the policy's *_test.rego]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    output: JsonFlag,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    /// For the cases that name none.
    caller: Option<Who>,
    tests: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: Option<String>,
    caller: Option<Who>,
    server: Option<String>,
    tool: Option<String>,
    resource: Option<String>,
    prompt: Option<String>,
    request: Option<String>,
    arguments: Option<Value>,
    time: Option<String>,
    source_ip: Option<IpAddr>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    peer: Option<String>,
    responses: Option<Value>,
    expect: Located<String>,
    /// Text that the refusal must hold.
    message: Option<String>,
}

#[derive(Serialize)]
struct Outcome {
    file: PathBuf,
    line: u64,
    name: String,
    passed: bool,
    expected: String,
    got: String,
}

impl Test {
    pub async fn run(self) -> Result<bool, String> {
        let snapshot = self.config.load_with_bundle().await?;
        let (rego_files, table_files): (Vec<_>, _) =
            self.list_files()?.into_iter().partition(|file| {
                file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("rego"))
            });
        let (mut results, mut problems) = (Vec::new(), Problems::default());
        for file in table_files {
            let Some(table) = yaml::parse::<Table>(&read_text(&file)?, &file, &mut problems) else {
                continue;
            };
            for case in &table.tests {
                match case.run(snapshot, table.caller.as_ref(), &file).await {
                    Ok(result) => results.push(result),
                    Err(cause) => problems.error_in(&file, case.expect.line, cause),
                }
            }
        }
        let selection =
            RegoTestSelection { files: rego_files, includes_policy_tests: self.paths.is_empty() };
        if let Some(policy) = &snapshot.policy {
            let rego_results =
                policy.run_rego_tests(&self.config.config, &selection, &mut problems)?;
            results.extend(rego_results.into_iter().map(Outcome::from));
        } else if let Some(file) = selection.files.first() {
            problems.warn_in(file, 0, "not run, since the config has no `policy`");
        }
        (!results.is_empty() || problems.has_errors())
            .ok_or_else(|| format!("{problems}\nno test was found").trim_start().to_owned())?;

        let failed: Vec<_> = results.iter().filter(|result| !result.passed).collect();
        let passed = results.len() - failed.len();
        self.output.print(json!({"passed": passed, "failed": failed.len(), "problems": problems.list(), "tests": results}), || {
            let line = |result: &&Outcome| format!("{}:{}: {}: expected {}, got {}\n", result.file.display(), result.line, result.name, result.expected, result.got);
            let problems: String = problems.list().iter().map(|problem| format!("{problem}\n")).collect();
            format!("{problems}{}{passed} passed, {} failed", failed.iter().map(line).collect::<String>(), failed.len())
        });
        Ok(failed.is_empty() && !problems.has_errors())
    }

    fn list_files(&self) -> Result<Vec<PathBuf>, String> {
        let default_path = self.config.config.with_file_name("tests");
        let default_path =
            Some(&default_path).filter(|path| self.paths.is_empty() && path.exists());
        let is_test = |name: &str| yaml::is_data_file(name) || name.ends_with(".rego");
        let mut files = Vec::new();
        for path in self.paths.iter().chain(default_path) {
            files.extend(Files::beside(Path::new("")).expand(path, is_test)?);
        }
        Ok(files)
    }
}

impl From<RegoTestResult> for Outcome {
    fn from(RegoTestResult { file, line, name, failure }: RegoTestResult) -> Self {
        let (passed, expected) = (failure.is_none(), "true".to_owned());
        Self {
            file,
            line,
            name,
            passed,
            got: failure.unwrap_or_else(|| expected.clone()),
            expected,
        }
    }
}

impl Case {
    async fn run(
        &self,
        snapshot: &Snapshot,
        default_caller: Option<&Who>,
        file: &Path,
    ) -> Result<Outcome, String> {
        let expect = self.expect.as_str();
        let known = || Reason::ALL.iter().map(|reason| reason.code()).chain(["allow", "deny"]);
        known().any(|word| word == expect).ok_or_else(|| {
            format!("`{expect}` is not allow, deny or a reason code{}", suggestion(expect, known()))
        })?;
        let caller = self
            .caller
            .as_ref()
            .or(default_caller)
            .ok_or("neither this case nor its table has a `caller`")?;
        let question = Question {
            tool: self.tool.clone(),
            resource: self.resource.clone(),
            prompt: self.prompt.clone(),
            request: self.request.clone(),
            arguments: self.arguments.as_ref().map(Value::to_string),
            server: self.server.clone(),
            time: self.time.clone(),
            source_ip: self.source_ip,
            headers: self.headers.iter().map(|(name, value)| format!("{name}: {value}")).collect(),
            peer: self.peer.clone(),
            responses: self.responses.as_ref().map(Value::to_string),
        };
        // Rules are tested as if enforced, so that a table proves a rollout before it ends.
        let Report { reason, message, in_catalog, .. } =
            question.rehearse(snapshot, Asker::Described(caller)).await?;
        // Any misspelt name is refused, so such a case would pass and prove nothing.
        (in_catalog || expect != "deny").ok_or(
            "the server offers nothing by this name; correct it, or expect `tool_unknown`",
        )?;
        let fits = reason.unwrap_or("allow") == expect || (expect == "deny" && reason.is_some());
        let message = message.unwrap_or_default();
        let subject = [&self.name, &self.tool, &self.resource, &self.prompt, &self.request]
            .into_iter()
            .flatten()
            .next();
        Ok(Outcome {
            file: file.to_owned(),
            line: self.expect.line,
            name: subject.cloned().unwrap_or_default(),
            passed: fits && self.message.as_ref().is_none_or(|wanted| message.contains(wanted)),
            expected: self
                .message
                .as_ref()
                .map_or(expect.to_owned(), |wanted| format!("{expect} saying `{wanted}`")),
            got: reason.map_or("allow".to_owned(), |reason| format!("{reason}: {message}")),
        })
    }
}
