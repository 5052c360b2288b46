//! A small MCP server for the demo to guard, and a check as Envoy makes one.

use envoy_types::pb::envoy::config::core::v3::address::Address as Endpoint;
use envoy_types::pb::envoy::config::core::v3::{HeaderValue, SocketAddress};
use envoy_types::pb::envoy::service::auth::v3::CheckRequest;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method, Request, Response};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use crate::call::MAX_BODY_BYTES;
use crate::serve::listener::Listener;

/// It offers these to everyone, as it knows nothing of callers.
pub const TOOLS: [&str; 7] = [
    "acme:crm:search_customers",
    "acme:crm:export_customers",
    "acme:crm:send_email",
    "acme:crm:set_region",
    "acme:crm:delete_customer",
    "acme:billing:refund",
    "beta:hr:list_salaries",
];

/// Serves until the runtime ends.
pub fn spawn(listener: Listener) {
    tokio::spawn(listener.accept_until(std::future::pending::<()>(), |connection| {
        let connection = TokioIo::new(connection);
        tokio::spawn(http1::Builder::new().serve_connection(connection, service_fn(answer)));
    }));
}

async fn answer(request: Request<Incoming>) -> http::Result<Response<String>> {
    let (head, body) = request.into_parts();
    let empty = |status| Response::builder().status(status).body(String::new());
    if head.method != Method::POST {
        return empty(if head.uri.path() == "/healthz" { 200 } else { 405 });
    }
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.unwrap_or_default();
    let Ok(message) = serde_json::from_slice::<Value>(&body.to_bytes()) else { return empty(400) };
    let Some(id) = message.get("id") else { return empty(202) };
    let answer = match result(&message, &head.headers) {
        Some(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
        None => {
            let error = json!({"code": -32601, "message": "the demo's server only has tools"});
            json!({"jsonrpc": "2.0", "id": id, "error": error})
        }
    };
    Response::builder().header(CONTENT_TYPE, "application/json").body(answer.to_string())
}

fn result(message: &Value, headers: &HeaderMap) -> Option<Value> {
    Some(match message.get("method")?.as_str()? {
        "initialize" => json!({
            "protocolVersion": message.pointer("/params/protocolVersion"), "capabilities": {"tools": {}},
            "serverInfo": {"name": "toolgate-demo", "version": env!("CARGO_PKG_VERSION")},
        }),
        "ping" => json!({}),
        "tools/list" => {
            let tools = TOOLS.map(|name| json!({"name": name, "inputSchema": {"type": "object"}}));
            json!({"resultType": "complete", "ttlMs": 0, "cacheScope": "public", "tools": tools})
        }
        // Every tool tells what it was asked, and who the gate said was asking.
        "tools/call" => {
            let identity =
                headers.iter().filter(|(name, _)| name.as_str().starts_with("x-toolgate-"));
            let identity = Value::from_iter(
                identity.map(|(name, value)| (name.as_str(), value.to_str().ok())),
            );
            let seen =
                json!({"arguments": message.pointer("/params/arguments"), "headers": identity});
            json!({"resultType": "complete", "content": [{"type": "text", "text": "done"}], "structuredContent": seen})
        }
        _ => return None,
    })
}

/// The check that Envoy, set up as in `envoy/envoy.yaml`, makes of a request from loopback.
pub fn check_request(
    method: &str,
    (host, path): (&str, &str),
    headers: &[(&str, &[u8])],
    body: &[u8],
) -> CheckRequest {
    let mut check = CheckRequest::default();
    let attributes = check.attributes.get_or_insert_default();
    let mut loopback = SocketAddress::default();
    loopback.address = "127.0.0.1".into();
    attributes.source.get_or_insert_default().address.get_or_insert_default().address =
        Some(Endpoint::SocketAddress(loopback));
    let http = attributes.request.get_or_insert_default().http.get_or_insert_default();
    (http.method, http.host, http.path, http.raw_body) =
        (method.into(), host.into(), path.into(), body.into());
    let pseudo = [
        (":authority", host.as_bytes()),
        (":path", path.as_bytes()),
        (":method", method.as_bytes()),
    ];
    for &(name, value) in pseudo.iter().chain(headers) {
        let mut header = HeaderValue::default();
        (header.key, header.raw_value) = (name.into(), value.into());
        http.header_map.get_or_insert_default().headers.push(header);
    }
    check
}
