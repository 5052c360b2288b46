//! `/api/revocations`.

use chrono::SecondsFormat;
use serde_json::{Value, json};

use super::api::{json, read};
use crate::call::Request;
use crate::denial::{Denial, Reason};
use crate::gate::{Desk, Reply};
use crate::identity::Revocation;

pub async fn route(desk: &Desk, request: &Request<'_>, path: &[&str]) -> Result<Reply, Denial> {
    match (request.method, path) {
        ("GET", []) => json(
            200,
            &json!({"revocations": desk.revocations()?.iter().map(view).collect::<Value>()}),
        ),
        ("POST", []) => json(201, &view(&desk.revoke(read(request.body)?).await?)),
        ("DELETE", [id]) => json(200, &view(&desk.lift(id).await?)),
        _ => Err(Reason::RouteUnknown.into()),
    }
}

fn view(revocation: &Revocation) -> Value {
    let Revocation { kind, value, issuer, tenant, note, by, time, lifted } = revocation;
    json!({
        "id": revocation.id(), "kind": kind, "value": value, "issuer": issuer, "tenant": tenant,
        "note": note, "by": by, "time": time.utc().to_rfc3339_opts(SecondsFormat::Secs, true),
        "lifted": lifted,
    })
}
