//! Which server a request belongs to, and where it came from.

use proptest::prelude::*;
use serde_json::json;

use crate::support::{Draft, Gateway, URL, World, seeded};

const CRM: &str = "https://crm.test/mcp";

fn two_servers() -> World {
    World::with(
        "servers: [{url: 'https://mcp.test/mcp', public: ['GET /healthz']}, {url: 'https://crm.test/mcp', api: 'acme:crm'}]",
    )
}

#[tokio::test]
async fn a_public_get_cannot_carry_another_request() {
    let gateway = Gateway::new(World::new());
    let public = Draft::agent().request("GET", "https://mcp.test/healthz").without("authorization");
    assert_eq!(gateway.reason(public.clone()).await, "forwarded");
    assert_eq!(gateway.reason(public.body("POST /mcp HTTP/1.1")).await, "body_unexpected");
}

#[tokio::test]
async fn several_servers_need_a_pin_or_host_routing() {
    let on_crm = || Draft::agent().to(CRM).tool("search", json!({}));
    let mut gateway = Gateway::new(two_servers());
    assert_eq!(gateway.reason(on_crm()).await, "server_not_pinned");
    gateway.pin = Some(CRM);
    assert_eq!(gateway.send(on_crm()).await.told("x-toolgate-tool"), Some("acme:crm:search"));
    // A sidecar would hand these to the CRM too.
    assert_eq!(gateway.reason(Draft::agent()).await, "server_unknown");
    assert_eq!(
        gateway.reason(Draft::agent().request("GET", "https://mcp.test/healthz")).await,
        "server_unknown"
    );
    gateway.pin = Some("https://typo.test/mcp");
    assert_eq!(gateway.reason(on_crm()).await, "server_unknown");

    gateway.pin = None;
    gateway.world.set("", json!({"routing": "host"}));
    gateway.reload();
    assert_eq!(
        [gateway.reason(on_crm()).await, gateway.reason(Draft::agent()).await],
        ["forwarded"; 2]
    );
}

#[tokio::test]
async fn a_rewritten_request_is_matched_as_it_arrives_and_proved_as_it_was_sent() {
    let gateway = Gateway::new(World::with(
        "servers: [{url: 'https://mcp.test/mcp', match: {hosts: ['Inner:8080'], path: /rpc}}]",
    ));
    let rewritten = |draft: Draft| {
        draft.edit(|wire| (wire.host, wire.target) = ("inner:8080".into(), "/rpc".into()))
    };
    assert_eq!(gateway.reason(rewritten(Draft::agent())).await, "forwarded");
    assert_eq!(
        gateway
            .reason(rewritten(Draft::agent().proof(json!({"htu": "http://inner:8080/rpc"}))))
            .await,
        "proof_url_mismatch"
    );
    assert_eq!(gateway.reason(Draft::agent()).await, "server_unknown");
}

#[tokio::test]
async fn no_match_and_an_ambiguous_path_are_refused_in_every_mode() {
    for mode in ["enforce", "observe"] {
        let mut world = World::new();
        world.set("/servers/0", json!({"mode": mode}));
        let gateway = Gateway::new(world);
        for path in [
            "/healthz/../mcp",
            "//mcp",
            "/%6dcp",
            "/mcp%2f",
            "/mcp/.",
            "/mcp#x",
            "/a\\..\\mcp",
            "mcp",
            "/mcp%",
        ] {
            assert_eq!(
                gateway.reason(Draft::agent().edit(move |wire| wire.target = path.into())).await,
                "path_ambiguous",
                "{path}"
            );
        }
        assert_eq!(
            gateway.reason(Draft::agent().edit(|wire| wire.target = "/MCP".into())).await,
            "server_unknown"
        );
    }
}

#[test]
fn a_public_route_cannot_open_a_server() {
    assert!(
        World::with("servers: [{url: 'https://mcp.test/mcp', public: ['POST /mcp']}]")
            .problems()
            .contains("would open")
    );
    let neighbours = "{routing: host, servers: [{url: 'https://a.test/one', public: ['GET /two']}, {url: 'https://a.test/two'}]}";
    assert!(World::with(neighbours).problems().contains("would open `https://a.test/two`"));
}

#[tokio::test]
async fn only_trusted_hops_speak_for_the_clients_address() {
    for (hops, forwarded_for, source) in [
        (0, "203.0.113.9", Some("192.0.2.1")),
        (1, "198.51.100.6, 203.0.113.9", Some("203.0.113.9")),
        (1, "198.51.100.6, 203.0.113.9,192.0.2.1", Some("203.0.113.9")),
        (2, "198.51.100.6, [2001:db8::1]:443, 203.0.113.9", Some("2001:db8::1")),
        (2, "203.0.113.9", None),
        (1, "unknown", None),
    ] {
        let gateway = Gateway::new(World::with(&format!("trusted_hops: {hops}")));
        gateway.send(Draft::agent().header("x-forwarded-for", forwarded_for)).await;
        assert_eq!(gateway.world.audit()[0]["source_ip"].as_str(), source, "{forwarded_for}");
    }
}

#[test]
fn no_damage_to_a_forbidden_call_gets_it_through_or_panics() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let gateway = runtime.block_on(async { Gateway::new(World::new()) });
    let pieces = prop::sample::select(vec![
        "", "\"", "\\", ",", ":", ".", "%", "/", "{", "}", "[", "\0", " ", "é", "=", "\\u0000",
        "..", "?",
    ]);
    proptest!(seeded(600), |(part in 0..5usize, edits in prop::collection::vec((any::<prop::sample::Index>(), 0..3usize, pieces), 1..4))| {
        let mut wire = gateway.sign(Draft::agent().to(URL).tool("beta:hr:salaries", json!({"a": [1, {"b": "c"}]})).without("content-length"));
        let mut body = String::from_utf8(wire.body.clone()).unwrap();
        let text = match part {
            0 => &mut wire.target,
            1 | 2 => &mut wire.headers[part - 1].1,
            _ => &mut body,
        };
        for (index, removed, piece) in edits {
            let start = text.floor_char_boundary(index.index(text.len() + 1));
            text.replace_range(start..text.floor_char_boundary(start + removed), piece);
        }
        wire.body = body.into();
        let seen = runtime.block_on(gateway.send_wire(&wire));
        prop_assert!(seen.upstream.is_none() && seen.json().is_object(), "{wire:?}");
    });
}
