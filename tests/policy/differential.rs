//! Generated policies and inputs have the value that they have in OPA, or fail.
//!
//! `TOOLGATE_DIFFERENTIAL_BATCHES` and `TOOLGATE_DIFFERENTIAL_SEED` select a longer or another run.

mod builtin_calls;
mod forms;
mod random;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use toolgate::base::json::Json;
use toolgate::base::problems::Problems;
use toolgate::policy::{DataFile, PolicySource, Query, SourceFile, list_builtin_names};

use self::random::Random;
use crate::support::peers::{self, Opa};

const DATA: &str = r#"{"names": {"a": "a", "b": "b", "1": "one"}, "values": [1, "a", true, 1.5],
"users": [{"id": "a", "n": 1}, {"id": "b", "n": 2}, {"id": "a", "n": 3}, {"id": 1, "n": 4},
{"id": null}, {"n": 5}, {"id": [1]}, {"id": true, "n": 1}, 7]}"#;

/// A package whose rule `result` is evaluated for each of `inputs`.
pub struct Case {
    /// What the case covers: the name of a builtin, or `forms`.
    topic: &'static str,
    /// `PACKAGE` stands for the name of the package.
    rules: String,
    inputs: Vec<String>,
}

#[derive(Debug, Default)]
struct Counts {
    same_value: usize,
    both_undefined: usize,
    both_failed: usize,
    /// OPA has a result, and the embedded engine fails, which denies.
    only_embedded_failed: usize,
    /// OPA loads the policy, and the embedded engine does not.
    only_embedded_rejected: usize,
}

#[derive(Default)]
struct Report {
    counts: BTreeMap<&'static str, Counts>,
    wrong: Vec<String>,
    stricter: Vec<String>,
}

#[derive(Debug, PartialEq)]
enum Answer {
    Value(String),
    Undefined,
    Failed,
}

/// Returns JSON text in which equal numbers have equal digits.
fn normalize(json: &Json<'_>) -> String {
    let join = |parts: Vec<String>| parts.join(",");
    match json {
        Json::Number(text) => {
            let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
            let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
            let digits = format!("{}{fraction}", whole.trim_start_matches('-'));
            let significant = digits.trim_end_matches('0');
            let zero_count = (digits.len() - significant.len()) as i32;
            let exponent = exponent.parse::<i32>().unwrap() + zero_count - fraction.len() as i32;
            match significant.trim_start_matches('0') {
                "" => "0".to_owned(),
                digits => {
                    format!("{}{digits}e{exponent}", &whole[..usize::from(whole.starts_with('-'))])
                }
            }
        }
        Json::Array(items) => format!("[{}]", join(items.iter().map(normalize).collect())),
        Json::Object(members) => {
            let members =
                members.iter().map(|(key, member)| format!("{key:?}:{}", normalize(member)));
            format!("{{{}}}", join(members.collect()))
        }
        _ => json.verbatim(),
    }
}

fn format_module(index: usize, case: &Case) -> String {
    format!("package PACKAGE\n{}\n", case.rules).replace("PACKAGE", &format!("p{index}"))
}

/// Deletes the modules that OPA does not compile, as for a type error.
fn remove_invalid_modules(directory: &Path) {
    loop {
        let mut command = peers::opa();
        command
            .args(["check", "--format=json", "--max-errors=0", "modules"])
            .current_dir(directory);
        let output = command.output().unwrap();
        if output.status.success() {
            return;
        }
        let report: serde_json::Value =
            serde_json::from_slice(&[output.stdout, output.stderr].concat()).unwrap();
        let errors = report["errors"].as_array().unwrap().iter();
        let files: BTreeSet<_> =
            errors.filter_map(|error| error["location"]["file"].as_str()).collect();
        assert!(!files.is_empty(), "{report}");
        files.into_iter().for_each(|file| std::fs::remove_file(directory.join(file)).unwrap());
    }
}

/// Returns `None` if the result has a number that is too large to parse.
async fn ask_opa(client: &reqwest::Client, url: &str, input: &str) -> Option<Answer> {
    let response = client.post(url).body(format!(r#"{{"input": {input}}}"#)).send().await;
    assert!(!response.as_ref().is_err_and(reqwest::Error::is_timeout), "OPA hangs: {url} {input}");
    // OPA closes the connection if a builtin panics.
    let Some(response) = response.ok().filter(|response| response.status().is_success()) else {
        return Some(Answer::Failed);
    };
    let body = response.bytes().await.unwrap();
    Some(
        Json::parse(&body)
            .ok()?
            .get("result")
            .map_or(Answer::Undefined, |value| Answer::Value(normalize(value))),
    )
}

async fn run_batch(cases: &[Case], report: &mut Report) {
    let directory = tempfile::tempdir().unwrap();
    let get_path = |index| directory.path().join(format!("modules/{index}.rego"));
    std::fs::create_dir(directory.path().join("modules")).unwrap();
    std::fs::write(directory.path().join("data.json"), DATA).unwrap();
    for (index, case) in cases.iter().enumerate() {
        std::fs::write(get_path(index), format_module(index, case)).unwrap();
    }
    remove_invalid_modules(directory.path());
    let opa = Opa::start(peers::opa(), directory.path(), &["modules", "data.json"]).await;
    let client =
        reqwest::Client::builder().no_proxy().timeout(Duration::from_mins(1)).build().unwrap();
    for (index, case) in cases.iter().enumerate().filter(|(index, _)| get_path(*index).exists()) {
        let text = format_module(index, case);
        let source = PolicySource {
            modules: vec![SourceFile::new("policy.rego".into(), &text)],
            data: vec![DataFile { path: "data.json".into(), text: DATA.into(), mount: Vec::new() }],
            ..PolicySource::default()
        };
        let counts = report.counts.entry(case.topic).or_default();
        let mut problems = Problems::new(Path::new("toolgate.yaml"));
        let Some(query) = Query::compile(&source, &format!("p{index}.result"), &mut problems)
        else {
            counts.only_embedded_rejected += case.inputs.len();
            report.stricter.push(format!("{text}{:?}", problems.list()));
            continue;
        };
        let url =
            format!("http://{}/v1/data/p{index}/result?strict-builtin-errors=true", opa.address);
        for input in &case.inputs {
            let Some(expected) = ask_opa(&client, &url, input).await else { continue };
            let result = query.evaluate(Some(&Json::parse(input.as_bytes()).unwrap()));
            let describe =
                || format!("{text}input: {input}\nOPA: {expected:?}\nembedded: {result:?}");
            match (&result, &expected) {
                (Err(_), Answer::Failed) => counts.both_failed += 1,
                (Err(_), _) => {
                    counts.only_embedded_failed += 1;
                    report.stricter.push(describe());
                }
                (Ok(None), Answer::Undefined) => counts.both_undefined += 1,
                (Ok(Some(value)), Answer::Value(expected)) if normalize(value) == *expected => {
                    counts.same_value += 1
                }
                // The keys `1` and `"1"` of one object have no distinct JSON form.
                (Ok(Some(value)), _) if Json::parse(value.verbatim().as_bytes()).is_err() => {}
                _ => report.wrong.push(describe()),
            }
        }
    }
}

async fn compare_with_opa(generate_batch: fn(&mut Random) -> Vec<Case>) -> Report {
    let read_variable = |name| std::env::var(name).map_or(1, |value| value.parse().unwrap());
    let mut random = Random::new(read_variable("TOOLGATE_DIFFERENTIAL_SEED"));
    let mut report = Report::default();
    for _ in 0..read_variable("TOOLGATE_DIFFERENTIAL_BATCHES") {
        run_batch(&generate_batch(&mut random), &mut report).await;
    }
    report.stricter.iter().for_each(|case| println!("stricter than OPA: {case}\n"));
    report.wrong.iter().for_each(|case| println!("wrong: {case}\n"));
    let sum = |count: fn(&Counts) -> usize| report.counts.values().map(count).sum::<usize>();
    let total = Counts {
        same_value: sum(|counts| counts.same_value),
        both_undefined: sum(|counts| counts.both_undefined),
        both_failed: sum(|counts| counts.both_failed),
        only_embedded_failed: sum(|counts| counts.only_embedded_failed),
        only_embedded_rejected: sum(|counts| counts.only_embedded_rejected),
    };
    println!("total: {total:?}, wrong: {}", report.wrong.len());
    assert_eq!(report.wrong.len(), 0, "{}", report.wrong[0]);
    // An engine that always fails would never be wrong.
    assert!(
        (total.only_embedded_failed + total.only_embedded_rejected) * 4 < total.same_value,
        "{total:?}"
    );
    report
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn generated_forms_agree_with_opa() {
    let report = compare_with_opa(forms::generate_batch).await;
    assert!(report.counts["forms"].same_value > 1000, "{:?}", report.counts);
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn generated_builtin_calls_agree_with_opa() {
    let report = compare_with_opa(builtin_calls::generate_batch).await;
    for name in list_builtin_names() {
        let counts = report.counts.get(name);
        assert!(counts.is_some_and(|counts| counts.same_value > 0), "`{name}`: {counts:?}");
    }
}
