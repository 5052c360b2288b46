//! The command line: one file for each command.

mod agents;
mod approvals;
mod attest;
mod audit;
mod bench;
mod call;
mod demo;
mod environment_token;
mod explain;
mod import;
mod init;
mod revoke;
mod serve;
mod test;
mod token;
mod tools;
mod validate;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde_json::Value;

use crate::config::{Snapshot, json_schema};
use crate::serve::portal::text::reveal;

/// Decides whether an MCP tool call or a REST call may go ahead.
#[derive(Parser)]
#[command(
    name = "toolgate",
    version,
    after_help = "Start with `toolgate demo`, then `toolgate init DIR`."
)]
enum Command {
    /// Start everything with throwaway keys, make real calls, and show each verdict
    Demo(demo::Demo),
    /// Write a working starter: config, policies, tests, an Envoy file and development keys
    Init(init::Init),
    /// Run the sidecar
    Serve(serve::Serve),
    /// Load the config and all that it names, with no network, and list its problems
    Validate(validate::Validate),
    /// Show step by step what a call would get, and what would allow it
    Explain(explain::Explain),
    /// Run tables of calls and expected verdicts
    Test(test::Test),
    /// List the catalog, or what one caller may use
    Tools(tools::Tools),
    /// Turn an OpenAPI file or a running MCP server's lists into catalog entries
    Import(import::Import),
    /// Mint a development token
    Token(token::Token),
    /// Make a call, with DPoP or a client certificate
    Call(call::Call),
    /// See and answer the calls that wait for your approval
    #[command(subcommand)]
    Approvals(approvals::Approvals),
    /// Sign an attestation: a yes for exactly one call
    Attest(attest::Attest),
    /// Register agents, and manage them, through the portal
    #[command(subcommand)]
    Agents(agents::Agents),
    /// Stop an agent, a person, a token or a key at once, through the portal
    Revoke(revoke::Revoke),
    /// Work with audit logs
    #[command(subcommand)]
    Audit(audit::Audit),
    /// Measure how long a check takes, on your config or at a running gate
    Bench(bench::Bench),
    /// Print the JSON Schema of the config, for editors
    Schema,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Exits 0 for yes, 1 for no (a refusal, a failed test, a bad file), and 2 for a wrong command line.
pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Demo(command) => block_on(command.run()),
        Command::Init(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Validate(command) => Ok(command.run()),
        Command::Explain(command) => block_on(command.run()),
        Command::Test(command) => block_on(command.run()),
        Command::Tools(command) => command.run(),
        Command::Import(command) => block_on(command.run()),
        Command::Token(command) => command.run(),
        Command::Call(command) => block_on(command.run()),
        Command::Approvals(command) => block_on(command.run()),
        Command::Attest(command) => command.run(),
        Command::Agents(command) => block_on(command.run()),
        Command::Revoke(command) => block_on(command.run()),
        Command::Audit(command) => command.run(),
        Command::Bench(command) => block_on(command.run()),
        Command::Schema => {
            say(format_args!("{:#}", json_schema().as_value()));
            Ok(true)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "toolgate", &mut script);
            say(String::from_utf8_lossy(&script));
            Ok(true)
        }
    };
    match result.inspect_err(|message| note(format_args!("toolgate: {message}"))) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) | Err(_) => ExitCode::FAILURE,
    }
}

#[derive(clap::Args)]
struct ConfigFlag {
    /// The config file
    #[arg(
        long,
        short,
        value_name = "FILE",
        env = "TOOLGATE_CONFIG",
        default_value = "toolgate.yaml"
    )]
    config: PathBuf,
}

impl ConfigFlag {
    /// Like [`Self::load`], with the policy bundle that its server has now, if it has a URL.
    async fn load_with_bundle(&self) -> Result<&'static Snapshot, String> {
        let snapshot = self.load()?;
        if let Some(policy) = &snapshot.policy
            && let Err(cause) = policy.download_bundle().await
        {
            policy.is_loaded().ok_or_else(|| cause.clone())?;
            eprintln!(
                "warning: using the copy in `state_dir`; {}",
                crate::base::names::printable(&cause)
            );
        }
        Ok(snapshot)
    }

    /// The snapshot is never freed: on a large catalog that would take longer than many commands.
    fn load(&self) -> Result<&'static Snapshot, String> {
        let loaded = Snapshot::load(&self.config, None);
        Ok(Box::leak(Box::new(
            loaded.snapshot.ok_or_else(|| format!("the config has errors\n{}", loaded.problems))?,
        )))
    }
}

#[derive(clap::Args)]
struct JsonFlag {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl JsonFlag {
    fn print(&self, result: impl serde::Serialize, text: impl FnOnce() -> String) {
        match self.json {
            true => say(serde_json::to_string_pretty(&result).unwrap_or_default()),
            false => say(text()),
        }
    }
}

fn block_on(command: impl Future<Output = Result<bool, String>>) -> Result<bool, String> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| error.to_string())?
        .block_on(command)
}

/// Prints a result. A reader that has gone, as `head` does, is no error.
fn say(text: impl std::fmt::Display) {
    drop(writeln!(std::io::stdout(), "{text}"));
}

/// Prints what is about the result, to standard error.
fn note(text: impl std::fmt::Display) {
    drop(writeln!(std::io::stderr(), "{text}"));
}

/// A path as one word of a shell command.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

/// Lines whose cells are padded into columns.
fn columns(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        row.iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A table of some members of each object, under their names.
fn table(keys: &[&str], objects: &[Value]) -> String {
    let head = keys.iter().map(|key| key.to_uppercase()).collect();
    let row =
        |object: &Value| keys.iter().map(|key| object.get(key).map_or("-".into(), cell)).collect();
    columns(&std::iter::once(head).chain(objects.iter().map(row)).collect::<Vec<_>>())
}

/// Another party's value, as text that is safe in a terminal.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => reveal(text),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        other => reveal(&other.to_string()),
    }
}
