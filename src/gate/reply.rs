//! The answers that the gate writes itself.

use serde_json::{Value, json};

use super::{Call, Context, Reply};
use crate::base::json::Json;
use crate::call::{Request, Server};
use crate::catalog::{Answer, Kind, Tool};
use crate::config::Snapshot;
use crate::identity::Token;
use crate::identity::jws::Algorithm;

/// The server's RFC 9728 document. It is public, so any page may read it.
pub(super) fn metadata(snapshot: &Snapshot, server: &Server, request: &Request<'_>) -> Reply {
    let mut headers = vec![("access-control-allow-origin", "*".to_owned())];
    if request.method == "OPTIONS" {
        headers.extend([
            ("access-control-allow-methods", "GET".into()),
            ("access-control-allow-headers", "*".into()),
        ]);
        return Reply { status: 204, headers, body: String::new() };
    }
    // Clients take the first, so those that speak for this server's own tenant lead.
    let tenant = server.api.as_deref().and_then(|api| api.split(':').next());
    let mut issuers: Vec<_> = snapshot.identity.issuers.all().iter().collect();
    issuers.sort_by_key(|issuer| tenant.is_some_and(|tenant| !issuer.speaks_for(tenant)));
    let scopes = (!server.scopes.is_empty()).then(|| ("scopes_supported", json!(server.scopes)));
    let members = [
        ("resource", json!(server.url)),
        ("authorization_servers", issuers.iter().map(|issuer| issuer.name.as_str()).collect()),
        ("bearer_methods_supported", json!(["header"])),
        ("dpop_signing_alg_values_supported", json!(Algorithm::NAMES)),
        ("tls_client_certificate_bound_access_tokens", json!(true)),
    ];
    headers.extend([
        ("content-type", "application/json".into()),
        ("cache-control", "max-age=300".into()),
    ]);
    Reply {
        status: 200,
        headers,
        body: Value::from_iter(members.into_iter().chain(scopes)).to_string(),
    }
}

/// The tools that the caller may use, for the core entries that ask: only the gate knows them.
pub(super) fn listing(context: &Context<'_>, token: &Token, call: &Call<'_>) -> Option<Reply> {
    let asked = call.first_tool()?;
    let answer = asked.core.answer.filter(|&answer| answer != Answer::Schema)?;
    let method = call
        .method
        .as_deref()
        .filter(|method| matches!(*method, "tools/call" | "resources/read"))?;
    let argument = |key| call.arguments.as_ref()?.get(key);
    let query = argument("query")
        .and_then(Json::as_str)
        .filter(|_| answer == Answer::Search)
        .unwrap_or_default()
        .to_lowercase();
    let words: Vec<_> = query.split_whitespace().take(MAX_WORDS).collect();
    let found = |tool: &Tool| {
        let text = || {
            format!("{} {}", tool.name, tool.description.as_deref().unwrap_or_default())
                .to_lowercase()
        };
        words.is_empty()
            || Some(text()).is_some_and(|text| words.iter().all(|word| text.contains(word)))
    };

    let access = &context.snapshot.access;
    let offer = access.catalog.offer(context.server)?;
    let start = argument("cursor")
        .and_then(Json::as_str)
        .and_then(|cursor| cursor.parse().ok())
        .unwrap_or(0_usize);
    let mut usable = access
        .usable(token, context.server)
        .filter(|tool| tool.kind == Kind::Tool && found(tool))
        .skip(start);
    let describe = |tool: &Tool| {
        let description = tool.description.as_ref().map(|text| ("description", json!(text)));
        Value::from_iter(
            [("name", json!(offer.wire_name(tool))), ("effect", json!(tool.effect))]
                .into_iter()
                .chain(description),
        )
    };
    let page: Value = usable.by_ref().take(PAGE).map(|tool| describe(tool)).collect();
    let next = usable.next().map(|_| ("nextCursor", json!(start.saturating_add(PAGE).to_string())));
    let list = Value::from_iter([("tools", page)].into_iter().chain(next));

    let result = match method {
        "tools/call" => {
            json!({"resultType": "complete", "content": [{"type": "text", "text": list.to_string()}], "structuredContent": list})
        }
        _ => json!({
            "resultType": "complete", "ttlMs": 0, "cacheScope": "private",
            "contents": [{"uri": call.uris.first(), "mimeType": "application/json", "text": list.to_string()}],
        }),
    };
    let body = format!(
        r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#,
        call.id.as_ref().unwrap_or(&Json::Null)
    );
    Some(Reply {
        status: 200,
        headers: vec![
            ("content-type", "application/json".into()),
            ("cache-control", "no-store".into()),
        ],
        body,
    })
}

const PAGE: usize = 1000;
const MAX_WORDS: usize = 16;
