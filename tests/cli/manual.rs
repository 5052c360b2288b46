//! The manual agrees with the code.

use std::fs;
use std::path::Path;

use toolgate::denial::Reason;

use crate::schema::schema;
use crate::starter::{CONFIG, Starter, assert_has};

pub const PAGES: [&str; 6] = [
    "README.md",
    "docs/access.md",
    "docs/catalog.md",
    "docs/commands.md",
    "docs/configuration.md",
    "docs/identity.md",
];

pub fn page(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name)).unwrap()
}

pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let opening = format!("```{language}\n");
    page.split(&opening).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

#[test]
fn it_lists_exactly_the_reason_codes_with_their_statuses() {
    let page = page("docs/reasons.md");
    let (_, tables) = page.split_once("## Reason codes").unwrap();
    let rows = tables.lines().filter(|line| line.starts_with("| `"));
    let mut listed: Vec<_> = rows.map(|row| row.split(" | ").take(2).collect::<String>()).collect();
    let row = |reason: &Reason| format!("| `{}`{}", reason.code(), reason.class().status());
    let mut all: Vec<_> = Reason::ALL.iter().map(row).collect();
    listed.sort();
    all.sort();
    assert_eq!(listed, all);
}

#[test]
fn it_names_every_key_of_the_config() {
    let pages = ["configuration", "proxy", "portal", "store"];
    let (page, schema) = (pages.map(|name| page(&format!("docs/{name}.md"))).concat(), schema());
    let sections = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    let keys = sections.filter_map(|section| section["properties"].as_object()).flatten();
    let keys: Vec<_> = keys.map(|(key, _)| format!("`{key}`")).collect();
    assert!(keys.len() > 100);
    let missing: Vec<_> = keys.iter().filter(|key| !page.contains(*key)).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn it_names_every_command() {
    let (page, help) = (page("docs/commands.md"), Starter::new().run("--help").succeeded());
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = commands.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.len() > 10);
    for command in commands.iter().filter(|command| **command != "help") {
        assert_has(&page, &format!("`{command}"));
    }
}

#[test]
fn each_promise_names_tests_that_exist() {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    let folders = fs::read_dir(tests).unwrap().flatten().flat_map(|own| fs::read_dir(own.path()));
    let files = folders.flatten().flatten().map(|file| file.path());
    let sources = files.filter(|file| file.extension().is_some_and(|ending| ending == "rs"));
    let sources: String = sources.map(|file| fs::read_to_string(file).unwrap()).collect();
    let page = page("docs/security.md");
    let (promises, _) = page.split_once("## What is trusted").unwrap();
    let cells = promises.lines().filter_map(|row| row.split_once(" | ")).map(|(_, tests)| tests);
    let mut names: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(names.len() > 40);
    names.retain(|name| !sources.contains(&format!("fn {name}(")));
    assert!(names.is_empty(), "{names:?}");
}

#[test]
fn its_examples_run_as_shown() {
    let (starter, commands) = (Starter::new(), page("docs/commands.md"));
    let session = blocks(&commands, "console").remove(0);
    let (command, shown) = session.strip_prefix("$ toolgate ").unwrap().split_once('\n').unwrap();
    assert_eq!(starter.run(command).out, shown);

    starter.write("table.yaml", blocks(&commands, "yaml").remove(0));
    assert_eq!(starter.run("test table.yaml").succeeded(), "2 passed, 0 failed\n");

    starter.write(CONFIG, blocks(&page("docs/configuration.md"), "yaml").remove(0));
    assert_eq!(starter.verdict("--client indexer --role stoa.agent --tool read_file"), "allow");
}
