use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::{ConfigFlag, JsonFlag};
use crate::audit::{ArgumentsKey, ChainKey, Verifier, find_head_file};
use crate::base::crypto::Digest;
use crate::base::files::read_text;
use crate::base::json::Json;
use crate::dev::signer::merged;

#[derive(clap::Subcommand)]
pub enum Audit {
    /// Check the chain, and name its first bad line
    Verify(Verify),
    /// Print the `arguments_hmac` of a call, to search the log for it
    Digest(ArgumentsDigest),
}

impl Audit {
    pub fn run(self) -> Result<bool, String> {
        match self {
            Self::Verify(command) => command.run(),
            Self::Digest(command) => command.run(),
        }
    }
}

#[derive(clap::Args)]
pub struct Verify {
    /// The log, or its rotated files from the oldest on; `-` is standard input
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The `audit.key_file` of a keyed chain
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The `audit-*.head` file that the log must reach [default: the last file's, in the config's `state_dir`]
    #[arg(long, value_name = "FILE")]
    head_file: Option<PathBuf>,
    /// Accept what a crash leaves: a chain with no `stop` line, and lines lost before a `torn` line
    #[arg(long)]
    allow_crashes: bool,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    output: JsonFlag,
}

impl Verify {
    fn run(self) -> Result<bool, String> {
        let key = self.key_file.as_deref().map(|path| ChainKey::new(&read_text(path)?));
        let mut verifier = Verifier::new(key.transpose()?.as_ref());
        // Read before the log, which a running process extends before it updates the record.
        if let Some(head_file) = self.locate_head_file()? {
            verifier.expect_head(&head_file).map_err(|error| describe_error(&head_file, &error))?;
        }
        for path in &self.files {
            let result = if path.as_os_str() == "-" {
                verifier.read(io::stdin().lock())
            } else {
                let file = File::open(path).map_err(|error| describe_error(path, &error))?;
                verifier.read(BufReader::with_capacity(1 << 16, file))
            };
            if let Err(broken) = result {
                let (line, cause) = (broken.line, &broken.cause);
                let report = json!({"intact": false, "file": path, "line": line, "cause": cause});
                self.output
                    .print(report, || format!("{}:{line}: line {line} {cause}", path.display()));
                return Ok(false);
            }
        }
        let losses = verifier.list_losses(self.allow_crashes);
        let causes: Vec<_> = losses.iter().map(ToString::to_string).collect();
        let is_intact = causes.is_empty();
        let cause = (!is_intact).then(|| causes.join("\n"));
        let report = merged(json!(verifier), json!({"intact": is_intact, "cause": cause}));
        self.output.print(report, || cause.unwrap_or_else(|| format_summary(&verifier)));
        Ok(is_intact)
    }

    /// Without a config at `--config`, the one beside the log is used.
    fn locate_head_file(&self) -> Result<Option<PathBuf>, String> {
        if self.head_file.is_some() {
            return Ok(self.head_file.clone());
        }
        let Some(audit_file) = self.files.last().filter(|path| path.is_file()) else {
            return Ok(None);
        };
        let is_default_config = self.config.config == Path::new(DEFAULT_CONFIG);
        let mut config = self.config.config.clone();
        if is_default_config && !config.exists() {
            config = audit_file.with_file_name(DEFAULT_CONFIG);
        }
        if is_default_config && !config.exists() {
            return Ok(None);
        }
        let snapshot = ConfigFlag { config }.load().map_err(|cause| {
            format!(
                "cannot find `state_dir`; give `--head-file`, or the log on standard input: {cause}"
            )
        })?;
        let head_file = find_head_file(audit_file, &snapshot.settings.store.state_dir)
            .map_err(|error| describe_error(audit_file, &error))?;
        let exists = head_file.try_exists().map_err(|error| describe_error(&head_file, &error))?;
        Ok(exists.then_some(head_file))
    }
}

fn format_summary(verifier: &Verifier) -> String {
    let mut text = format!("intact: {} lines", verifier.lines);
    text.extend((verifier.chains > 1).then(|| format!(" in {} chains", verifier.chains)));
    text.extend(verifier.continues.then_some(", going on from an earlier file"));
    if let Some((seq, hash)) = verifier.last_seq.zip(verifier.last_hash.as_ref()) {
        text += &format!("; the last has seq {seq} and hash {hash}");
    }
    if verifier.recorded_seq.is_none() {
        text += "\nno head record was found, so lines cut from the end would not show; give `--config` or `--head-file`";
    }
    text
}

fn describe_error(path: &Path, error: &io::Error) -> String {
    format!("cannot read `{}`: {error}", path.display())
}

#[derive(clap::Args)]
pub struct ArgumentsDigest {
    /// The call's arguments, as JSON
    arguments: String,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    output: JsonFlag,
}

impl ArgumentsDigest {
    fn run(self) -> Result<bool, String> {
        let arguments = Json::parse(self.arguments.as_bytes())
            .map_err(|error| format!("the arguments are not valid JSON: {error}"))?;
        let settings = &self.config.load()?.settings;
        let state_dir = &settings.store.state_dir;
        let key = ArgumentsKey::load(settings.audit.key.as_ref(), state_dir)
            .map_err(|error| error.to_string())?
            .ok_or_else(|| format!("`serve` has generated no key in `{}`", state_dir.display()))?;
        let digest = key.sign_digest(Digest::of(arguments.canonical().as_bytes())).to_string();
        self.output.print(json!({"arguments_hmac": digest}), || digest.clone());
        Ok(true)
    }
}

const DEFAULT_CONFIG: &str = "toolgate.yaml";
