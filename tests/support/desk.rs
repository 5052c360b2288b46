//! People at the portal of a gate in this process. Include it with `#[path]`.

#![allow(dead_code, reason = "each suite uses a part of this")]

use serde_json::{Value, json};
use toolgate::denial::Denial;
use toolgate::gate::Desk;

use crate::support::{Draft, Gateway};

pub const PORTAL: &str = "https://gate.test";

/// `subject` of acme, with a token for the portal from the portal's own client.
pub fn visitor(subject: &str, role: &str) -> Draft {
    let claims = json!({"sub": subject, "client_id": "portal", "aud": PORTAL});
    Draft::person(role).claims(claims).request("GET", "https://gate.test/api")
}

pub async fn try_desk(gateway: &Gateway, visitor: Draft) -> Result<Desk, Denial> {
    let wire = gateway.sign(visitor);
    gateway.gate.desk(&wire.request(), "/api").await.map_err(|refused| refused.denial)
}

pub async fn desk(gateway: &Gateway, visitor: Draft) -> Desk {
    try_desk(gateway, visitor).await.unwrap()
}

/// `ok`, or the refusal's code.
pub fn code<T>(result: Result<T, Denial>) -> &'static str {
    result.map_or_else(|denial| denial.reason.code(), |_| "ok")
}

/// The audit log's lines of one kind.
pub fn changes(gateway: &Gateway, kind: &str) -> Vec<Value> {
    gateway.world.audit().into_iter().filter(|line| line["kind"] == kind).collect()
}
