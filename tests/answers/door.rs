//! The least that a door does: check a call, and show a follower the answer.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};
use toolgate::base::clock::Clock;
use toolgate::gate::{Gate, Verdict};
use toolgate::serve::follow::Follower;

use crate::support::{Draft, Gateway, World, eventually};

pub const JSON: &str = "application/json";
pub const EVENTS: &str = "text/event-stream; charset=utf-8";

pub struct Door {
    pub world: World,
    pub gate: Arc<Gate>,
    pub clock: Clock,
}

/// What the upstream sends.
#[derive(Clone)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// The size of the pieces in which it arrives.
    pub piece: usize,
}

impl Answer {
    pub fn new(kind: &str, body: impl Into<Vec<u8>>) -> Self {
        let headers = vec![("content-type", kind.to_owned())];
        Self { status: 200, headers, body: body.into(), piece: 16 << 10 }
    }

    /// One message, as a JSON body or as an event.
    pub fn of(kind: &str, message: &str) -> Self {
        match kind {
            EVENTS => Self::new(kind, format!("event: message\nid: 9\ndata: {message}\n\n")),
            _ => Self::new(kind, message),
        }
    }

    pub fn result(kind: &str, result: Value) -> Self {
        Self::of(kind, &json!({"jsonrpc": "2.0", "id": 7, "result": result}).to_string())
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.to_owned()));
        self
    }
}

/// What the client gets.
#[derive(Debug)]
pub struct Passed(pub String);

impl Passed {
    /// The body, or the data of its last event.
    #[track_caller]
    pub fn message(&self) -> Value {
        let data = self.0.lines().rev().find_map(|line| line.strip_prefix("data: "));
        serde_json::from_str(data.unwrap_or(&self.0)).unwrap_or_else(|_| panic!("{self:?}"))
    }

    /// Why it was withheld, or `passed`.
    pub fn reason(&self) -> String {
        self.message()["error"]["data"]["reason"].as_str().unwrap_or("passed").to_owned()
    }

    #[track_caller]
    pub fn names(&self, list: &str, key: &str) -> Vec<String> {
        let message = self.message();
        let items = message["result"][list].as_array().unwrap_or_else(|| panic!("{self:?}"));
        items.iter().map(|item| item[key].as_str().unwrap().to_owned()).collect()
    }
}

impl Door {
    pub fn new(world: World) -> Self {
        let Gateway { world, gate, clock, .. } = Gateway::new(world);
        Self { world, gate, clock }
    }

    pub async fn check(&self, draft: Draft) -> Verdict {
        self.gate.check(&draft.wire(&self.world, self.clock.now(), None).request()).await
    }

    pub async fn reason(&self, draft: Draft) -> &'static str {
        self.check(draft).await.summary.reason
    }

    /// By way of a ticket, as behind Envoy, so that nothing is lost in one.
    pub async fn follow(&self, draft: Draft) -> Follower {
        let verdict = self.check(draft).await;
        let exchange = verdict.exchange().unwrap_or_else(|| panic!("{}", verdict.summary.reason));
        let exchange = self.gate.redeem(&self.gate.ticket(&exchange)).unwrap();
        Follower::new(Arc::clone(&self.gate), exchange)
    }

    pub async fn pass(&self, draft: Draft, answer: Answer) -> Passed {
        let mut follower = self.follow(draft).await;
        let headers = answer.headers.iter();
        let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let mut passed = Vec::new();
        let passing = async {
            follower.head(answer.status, &headers.collect()).await?;
            for piece in answer.body.chunks(answer.piece) {
                passed.extend(follower.body(Bytes::copy_from_slice(piece), false).await?);
            }
            follower.body(Bytes::new(), true).await.map(|rest| passed.extend(rest))
        };
        if let Err(denial) = passing.await {
            assert!(passed.is_empty(), "it is too late to refuse");
            return Passed(follower.fail(&denial).body);
        }
        Passed(String::from_utf8(passed).unwrap())
    }

    /// The outcome line of the last decision.
    pub async fn outcome(&self) -> Value {
        let last = || {
            let text = self.world.read("audit.jsonl");
            let lines = text.lines().filter_map(|line| line.parse::<Value>().ok());
            let lines: Vec<_> = lines.collect();
            let id = &lines.iter().rfind(|line| line["decision"].is_string())?["id"];
            lines.iter().find(|line| line["kind"] == "outcome" && line["id"] == *id).cloned()
        };
        eventually("the outcome is recorded", async || last().is_some()).await;
        last().unwrap()
    }
}

/// A list's items, each with nothing but its name.
pub fn items<'a>(key: &str, names: impl IntoIterator<Item = &'a str>) -> Value {
    names.into_iter().map(|name| json!({key: name})).collect()
}

impl Draft {
    pub fn ask(self, method: &str) -> Self {
        self.rpc(method, json!({}))
    }
}
