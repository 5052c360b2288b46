//! A folder that `toolgate init` wrote, to edit and to run commands in.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::process::{Output, toolgate};

pub const CONFIG: &str = "toolgate.yaml";
pub const BOT: &str = "--client support-bot --role stoa.agent";
pub const SUPPORT: &str = "--role stoa.consumer --tenant acme --team support";

pub struct Starter(TempDir);

impl Starter {
    pub fn new() -> Self {
        let starter = Self(TempDir::new().unwrap());
        starter.run("init .").succeeded();
        starter
    }

    /// With `old` replaced by `new` in the config.
    #[track_caller]
    pub fn edited(old: &str, new: &str) -> Self {
        let starter = Self::new();
        starter.edit(old, new);
        starter
    }

    /// An empty `old` stands for the end of the config.
    #[track_caller]
    pub fn edit(&self, old: &str, new: &str) {
        let text = self.read(CONFIG);
        assert!(text.contains(old), "the config has no `{old}`");
        self.write(CONFIG, if old.is_empty() { text + new } else { text.replacen(old, new, 1) });
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path().join(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path().join(name), contents).unwrap();
    }

    pub fn run(&self, words: &str) -> Output {
        toolgate(self.path(), words, &[])
    }

    /// The report of `explain`, whose exit code must agree with it.
    #[track_caller]
    pub fn explain(&self, words: &str, more: &[&str]) -> Value {
        let output = toolgate(self.path(), &format!("explain --json {words}"), more);
        let report = output.json();
        assert_eq!(output.code, i32::from(report["allowed"] == false), "{report}");
        report
    }

    /// The reason code, or `allow`.
    #[track_caller]
    pub fn verdict(&self, words: &str) -> String {
        self.explain(words, &[])["reason"].as_str().unwrap_or("allow").to_owned()
    }

    /// The line and the message of each error, from a `validate` that must fail.
    #[track_caller]
    pub fn errors(&self) -> Vec<(u64, String)> {
        let output = self.run("validate --json");
        assert_eq!(output.code, 1, "{}{}", output.out, output.err);
        let report = output.json();
        let problems = report["problems"].as_array().unwrap().iter();
        problems
            .filter(|problem| problem["severity"] == "error")
            .map(|error| (error["line"].as_u64().unwrap_or(0), text(&error["message"])))
            .collect()
    }

    /// The last line of the config that holds `piece`.
    #[track_caller]
    pub fn line_of(&self, piece: &str) -> u64 {
        let config = self.read(CONFIG);
        config[..config.rfind(piece).unwrap()].matches('\n').count() as u64 + 1
    }
}

#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}

/// One member of each object in a list.
#[track_caller]
pub fn each(list: &Value, member: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|item| text(&item[member])).collect()
}

#[track_caller]
pub fn assert_has(whole: &str, piece: &str) {
    assert!(whole.contains(piece), "`{piece}` is not in:\n{whole}");
}
