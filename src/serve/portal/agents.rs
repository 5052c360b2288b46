//! `/api/agents`: registration in the form of RFC 7591 and RFC 7592.

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::api::{json, read};
use crate::call::Request;
use crate::denial::{Denial, Reason};
use crate::gate::{Agent, Desk, Reply};
use crate::identity::{Registration, State};

pub async fn route(desk: &Desk, request: &Request<'_>, path: &[&str]) -> Result<Reply, Denial> {
    let decoded = |id| percent_decode_str(id).decode_utf8_lossy();
    let done = Reply { status: 204, headers: Vec::new(), body: String::new() };
    match (request.method, path) {
        ("GET", []) => {
            let unasked = |registration: Registration| Agent {
                is_managed: registration.managed().is_some(),
                registration,
                described: Map::new(),
            };
            let all = desk.agents()?.into_iter().map(|own| view(desk, unasked(own)));
            json(200, &json!({"agents": all.collect::<Vec<_>>()}))
        }
        ("POST", []) => json(201, &view(desk, desk.register_agent(metadata(request)?).await?)),
        ("POST", ["release"]) => {
            let Release { client_id, issuer } = read(request.body)?;
            desk.release_agent(&client_id, issuer.as_deref()).await.map(|()| done)
        }
        ("GET", [id]) => json(200, &view(desk, desk.agent(&decoded(id)).await?)),
        ("PUT", [id]) => {
            json(200, &view(desk, desk.update_agent(&decoded(id), metadata(request)?).await?))
        }
        ("DELETE", [id]) => desk.remove_agent(&decoded(id)).await.map(|()| done),
        _ => Err(Reason::RouteUnknown.into()),
    }
}

/// Adds the members that RFC 7591 section 3.2.2 asks for to a problem.
pub fn as_registration_error(mut problem: Reply, denial: &Denial) -> Reply {
    let mut members: Map<String, Value> = serde_json::from_str(&problem.body).unwrap_or_default();
    members.insert("error".into(), denial.reason.code().into());
    members.insert("error_description".into(), denial.to_string().into());
    problem.headers.retain(|(name, _)| *name != "content-type");
    problem.headers.push(("content-type", "application/json".into()));
    Reply { body: Value::from(members).to_string(), ..problem }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Release {
    client_id: String,
    issuer: Option<String>,
}

fn metadata<T: DeserializeOwned>(request: &Request<'_>) -> Result<T, Denial> {
    read(request.body).map_err(|denial| Denial { reason: Reason::InvalidClientMetadata, ..denial })
}

/// The means to manage the client at its issuer stay with the gate.
fn view(desk: &Desk, Agent { registration, described, is_managed }: Agent) -> Map<String, Value> {
    let asked =
        registration.managed().filter(|_| described.is_empty()).map(|own| own.metadata.clone());
    let Registration { client, state } = registration;
    let portal = desk.snapshot.approvals.portal_url.as_deref().unwrap_or_default();
    let uri =
        format!("{portal}/api/agents/{}", Registration::id(&client.issuer, &client.client_id));
    let (terms, state) = match state {
        State::Registered(registered) => (json!(registered.terms), "registered"),
        State::Removed { tenant } => (json!({"tenant": tenant}), "removed"),
        State::Configured => (Value::Null, "removed"),
        State::Released => (Value::Null, "released"),
    };
    let own = json!({"state": state, "registration_client_uri": uri, "managed": is_managed});
    let parts = [json!(asked), described.into(), terms, json!(client), own];
    parts.into_iter().filter_map(|part| Map::deserialize(part).ok()).flatten().collect()
}
