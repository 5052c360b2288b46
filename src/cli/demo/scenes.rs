//! The demo's lists and calls, and what each should get.

use serde::Serialize;
use serde_json::{Value, json};

use super::stage::{DELETE, Stage};
use crate::denial::Reason;
use crate::dev::client::{Client, Response};

#[derive(Serialize)]
pub struct Scene {
    title: &'static str,
    status: u16,
    reason: String,
    expected: &'static str,
    pub why: String,
}

#[derive(Serialize)]
pub struct List {
    caller: &'static str,
    tools: Vec<String>,
    expected: &'static [&'static str],
}

pub async fn lists(stage: &Stage) -> Result<[List; 2], String> {
    const SEARCH: &str = "acme:crm:search_customers";
    let (agents, bobs) =
        (&[SEARCH, DELETE, "acme:billing:refund"], &[SEARCH, "acme:crm:export_customers"]);
    Ok([
        List::new(stage.agent()?, "the agent support-bot", agents).await?,
        List::new(stage.bob()?, "bob, of the team support", bobs).await?,
    ])
}

pub async fn play(stage: &Stage) -> Result<Vec<Scene>, String> {
    let (mut agent, mut thief) = (stage.agent()?, stage.thief()?);
    let search = "acme:crm:search_customers";
    Ok(vec![
        Scene::new(
            "An allowed call: acme:crm:search_customers",
            call(&mut agent, search, json!({"query": "Ada"})).await?,
            None,
        ),
        Scene::new(
            "A stolen token, with a proof from the thief's own key",
            call(&mut thief, search, json!({})).await?,
            Some(Reason::ProofKeyMismatch),
        ),
        Scene::new(
            "A replayed proof: the first call, sent again",
            agent.replay().await?,
            Some(Reason::ProofReplayed),
        ),
        Scene::new(
            "A tool off the whitelist: acme:crm:export_customers",
            call(&mut agent, "acme:crm:export_customers", json!({})).await?,
            Some(Reason::NotWhitelisted),
        ),
        Scene::new(
            "Another tenant's tool: beta:hr:list_salaries",
            call(&mut agent, "beta:hr:list_salaries", json!({})).await?,
            Some(Reason::ToolUnknown),
        ),
        Scene::new(
            "A policy refusal: acme:billing:refund of 9000",
            call(&mut agent, "acme:billing:refund", json!({"amount": 9000})).await?,
            Some(Reason::PolicyDenied),
        ),
    ])
}

pub async fn call(client: &mut Client, tool: &str, arguments: Value) -> Result<Response, String> {
    client.rpc("tools/call", json!({"name": tool, "arguments": arguments})).await
}

impl List {
    async fn new(
        mut client: Client,
        caller: &'static str,
        expected: &'static [&'static str],
    ) -> Result<Self, String> {
        let answer = client.rpc("tools/list", json!({})).await?.json().unwrap_or_default();
        let tools = answer.pointer("/result/tools").and_then(Value::as_array).into_iter().flatten();
        let tools = tools.filter_map(|tool| Some(tool.get("name")?.as_str()?.to_owned())).collect();
        Ok(Self { caller, tools, expected })
    }

    pub fn is_right(&self) -> bool {
        self.tools == self.expected
    }

    pub fn text(&self) -> String {
        let surprise = surprise(self.is_right(), &self.expected.join(", "));
        format!("tools/list for {}\n  {}{surprise}\n\n", self.caller, self.tools.join(", "))
    }
}

fn surprise(is_right: bool, expected: &str) -> String {
    if is_right { String::new() } else { format!("  WRONG: expected {expected}") }
}

impl Scene {
    pub fn new(title: &'static str, response: Response, expected: Option<Reason>) -> Self {
        let message = response.json().unwrap_or_default();
        let seen = |name: &str| {
            message
                .pointer(&format!("/result/structuredContent/headers/x-toolgate-{name}"))
                .and_then(Value::as_str)
                .unwrap_or("none")
        };
        let allowed = || {
            format!(
                "the server was told: client {}, tenant {}, persona {}",
                seen("client"),
                seen("tenant"),
                seen("persona")
            )
        };
        Self {
            title,
            status: response.status,
            reason: response
                .reason()
                .unwrap_or(if response.error().is_some() { "error" } else { "allowed" })
                .to_owned(),
            expected: expected.map_or("allowed", Reason::code),
            why: response.error().unwrap_or_else(allowed),
        }
    }

    pub fn is_right(&self) -> bool {
        self.reason == self.expected
    }

    pub fn text(&self) -> String {
        let surprise = surprise(self.is_right(), self.expected);
        format!("{}\n  {} {}{surprise}\n  {}\n\n", self.title, self.status, self.reason, self.why)
    }
}
