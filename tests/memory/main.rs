//! Under a 256 MiB limit, large loads are served or shed, and ordinary calls pass meanwhile.
//!
//! `--nocapture` prints each load's responses and resident memory.

#[path = "../support/mod.rs"]
mod support;

#[path = "../envoy/reading.rs"]
mod reading;

mod cgroup;
mod deployment;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::Mutex;

use self::deployment::{Deployment, Frontend};
use self::reading::Reading;
use self::support::{Draft, Seen, eventually};

const LIST_BYTES: usize = 10_000_000;
const LARGE_BODY_BYTES: usize = 3_900_000;

/// The tests run one at a time, since each keeps every core busy.
static TEST_LOCK: Mutex<()> = Mutex::const_new(());

/// The requests that one client sends, one after another.
type Client = Vec<Draft>;

fn create_call(tool: &str, arguments: &str) -> Draft {
    Draft::person("stoa.consumer").body(format!(
        r#"{{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{{"name":"acme:crm:{tool}","arguments":{arguments}}}}}"#
    ))
}

fn create_text_call(tool: &str, text_bytes: usize) -> Draft {
    create_call(tool, &format!(r#"{{"query":"{}"}}"#, "x".repeat(text_bytes)))
}

/// `row_count` rows, each nested 50 deep in `open` and `close`.
fn create_nested_call(open: &str, close: &str, row_count: usize) -> Draft {
    let row = [open.repeat(50), close.repeat(50)].join("0");
    create_call("search", &format!(r#"{{"rows":[{}]}}"#, vec![row; row_count].join(",")))
}

fn create_list_request(response_kind: &str) -> Draft {
    Draft::person("stoa.consumer").rpc("tools/list", json!({})).header("x-response", response_kind)
}

fn create_list_and_upload_clients() -> Vec<Client> {
    let lists = ["list", "list-event"].map(|kind| vec![vec![create_list_request(kind); 2]; 10]);
    [lists.concat(), vec![vec![create_text_call("search", LARGE_BODY_BYTES); 2]; 40]].concat()
}

fn create_nested_clients() -> Vec<Client> {
    let objects = vec![create_nested_call(r#"{"a":"#, "}", 13_000)];
    let arrays = vec![create_nested_call("[", "]", 19_000)];
    vec![objects.clone(), objects, arrays.clone(), arrays]
}

/// 640 callers, whose pending requests for consent add up to 640 MB.
fn create_consent_clients() -> Vec<Client> {
    let call = create_text_call("merge", 1_000_000);
    let create_request = |index| call.clone().claims(json!({"sub": format!("user-{index}")}));
    (0..4)
        .map(|client| (0..160).map(|index| create_request(client * 160 + index)).collect())
        .collect()
}

/// `served`, or the reason code of a denial.
fn classify_response(response: Option<Seen>) -> String {
    let response = response.expect("the connection was cut");
    assert!(!response.body.contains("salaries"), "a list passed unfiltered");
    if let Some(reason) = response.header("x-toolgate-reason") {
        return reason.to_owned();
    }
    assert_eq!(response.status, 200, "{response:?}");
    // An event stream reports its error after the status.
    if response.body.contains("overloaded") {
        return "overloaded".to_owned();
    }
    assert!(response.body.trim_end().ends_with('}'), "the response is truncated");
    "served".to_owned()
}

/// Runs `clients` concurrently beside ordinary calls, and counts their responses by class.
async fn run_load(deployment: &Deployment, clients: &[Client]) -> BTreeMap<String, usize> {
    let run_client = async |requests: &Client| {
        let mut classes = Vec::new();
        for request in requests {
            classes.push(classify_response(deployment.send_request(request).await));
        }
        classes
    };
    let send_ordinary_calls = async {
        let call = create_text_call("search", 10);
        loop {
            assert_eq!(classify_response(deployment.send_request(&call).await), "served");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let classes = tokio::select! {
        classes = join_all(clients.iter().map(run_client)) => classes,
        never = send_ordinary_calls => never,
    };
    let mut counts = BTreeMap::new();
    for class in classes.concat() {
        *counts.entry(class).or_default() += 1;
    }
    println!("responses: {counts:?}");
    counts
}

/// Checks the peak, and that resident memory falls to what full caches and `retained_mib` need.
async fn assert_memory_bounded(deployment: &Deployment, retained_mib: usize) {
    let initial_mib = deployment.initial_mib;
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (peak_mib, final_mib) =
        (deployment.read_memory_mib("VmHWM"), deployment.read_memory_mib("VmRSS"));
    println!("RSS in MiB: initial {initial_mib}, peak {peak_mib}, after 3 s {final_mib}");
    // The kernel can reclaim the pages of the executable, which is large when unoptimized.
    assert!(peak_mib - deployment.read_memory_mib("RssFile") < deployment.limit_mib);
    eventually("memory is returned and no reservation leaks", async || {
        deployment.read_memory_mib("VmRSS") < initial_mib + 40 + retained_mib
            && deployment.sidecar.metric("toolgate_memory_reserved_bytes").await < 1e6
    })
    .await;
}

/// Some request must end in the first of `expected_classes`, and every request in one of them.
async fn assert_load_survived(frontend: Frontend, clients: &[Client], expected_classes: &[&str]) {
    let deployment = Deployment::start(frontend, LIST_BYTES).await;
    let counts = run_load(&deployment, clients).await;
    // Pending requests for consent stay.
    let consent_mib = counts.get("approval_required").map_or(0, |_| 16);
    assert_memory_bounded(&deployment, consent_mib).await;
    assert!(counts.contains_key(expected_classes[0]));
    assert!(counts.keys().all(|class| expected_classes.contains(&class.as_str())));
}

/// Makes each function, which takes a [`Frontend`], a test through Envoy and one through the proxy.
macro_rules! test_both_frontends {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            #[ignore = "needs Envoy: run tests/run"]
            async fn through_envoy() {
                let _lock = super::TEST_LOCK.lock().await;
                super::$name(super::Frontend::Envoy).await;
            }

            #[tokio::test]
            async fn through_proxy() {
                let _lock = super::TEST_LOCK.lock().await;
                super::$name(super::Frontend::Proxy).await;
            }
        }
    )*};
}

test_both_frontends!(
    large_lists_and_uploads_are_served_or_shed,
    nested_bodies_are_served_or_shed,
    the_consent_table_is_bounded,
    all_loads_together_are_served_or_shed,
    unread_lists_cannot_exhaust_memory,
    a_single_request_at_a_documented_limit_is_served,
);

async fn large_lists_and_uploads_are_served_or_shed(frontend: Frontend) {
    let clients = create_list_and_upload_clients();
    assert_load_survived(frontend, &clients, &["served", "overloaded"]).await;
}

async fn nested_bodies_are_served_or_shed(frontend: Frontend) {
    assert_load_survived(frontend, &create_nested_clients(), &["served", "overloaded"]).await;
}

async fn the_consent_table_is_bounded(frontend: Frontend) {
    let expected_classes = ["approval_required", "approvals_pending", "store_full"];
    assert_load_survived(frontend, &create_consent_clients(), &expected_classes).await;
}

async fn all_loads_together_are_served_or_shed(frontend: Frontend) {
    let clients =
        [create_list_and_upload_clients(), create_nested_clients(), create_consent_clients()];
    let expected_classes =
        ["served", "overloaded", "approval_required", "approvals_pending", "store_full"];
    assert_load_survived(frontend, &clients.concat(), &expected_classes).await;
}

async fn unread_lists_cannot_exhaust_memory(frontend: Frontend) {
    let deployment = Deployment::start(frontend, LIST_BYTES).await;
    let request = deployment.sign_request(&create_list_request("list"));
    let mut unread_responses = Vec::new();
    for _ in 0..40 {
        unread_responses.push(Reading::open(deployment.address(), &request, false).await);
    }
    let counts = run_load(&deployment, &[vec![create_text_call("search", 10); 20]]).await;
    assert_eq!(counts, [("served".to_owned(), 20)].into());
    drop(unread_responses);
    assert_memory_bounded(&deployment, 0).await;
}

async fn a_single_request_at_a_documented_limit_is_served(frontend: Frontend) {
    // The shipped Envoy file accepts a body of 4 MiB.
    let max_body_bytes = if frontend == Frontend::Envoy { 4 << 20 } else { 8 << 20 };
    let deployment = Deployment::start(frontend, (32 << 20) - 1000).await;
    let requests = vec![
        create_text_call("search", max_body_bytes - 200),
        create_nested_call("[", "]", 19_600),
        create_nested_call(r#"{"a":"#, "}", 13_000),
        create_list_request("list"),
        create_list_request("list-event"),
    ];
    let counts = run_load(&deployment, &[requests]).await;
    assert_eq!(counts, [("served".to_owned(), 5)].into());
    assert_memory_bounded(&deployment, 0).await;
}
