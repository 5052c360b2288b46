//! Mistakes in the proxy's settings.

use serde_json::json;

use crate::support::servers::Authority;
use crate::support::{URL, World};

#[test]
fn each_mistake_is_named() {
    let tls = |tls| json!({"upstream": "https://localhost", "upstream_tls": tls});
    for (server, cause) in [
        (json!({}), "no server has an `upstream`"),
        (json!({"upstream": "localhost:3000"}), "starts with `https://` or `http://`"),
        (json!({"upstream": "http://localhost/mcp?a=1"}), "no query, fragment or user name"),
        (json!({"upstream": "http://localhost/healthz"}), "would open the `upstream`"),
        (json!({"upstream": "http://localhost", "upstream_host": "a b"}), "is not a host"),
        (json!({"upstream_host": "a"}), "need an `upstream`"),
        (json!({"upstream": "http://localhost", "upstream_tls": {}}), "starts with `https://`"),
        (tls(json!({"ca_file": "jwks.json"})), "no PEM certificate"),
        (tls(json!({"ca_file": "missing.pem"})), "cannot read"),
        (tls(json!({"ca_file": "ca.pem", "cert": "ca.pem"})), "go together"),
        (tls(json!({"ca_file": "ca.pem", "cert": "ca.pem", "key": "other.key"})), "does not fit"),
    ] {
        let (mut world, authority) = (World::new(), Authority::new());
        world.write("ca.pem", authority.pem());
        world.write("other.key", authority.issue("other").key_pem);
        world.set("/listen", json!({"proxy": "127.0.0.1:0"})).set("/servers/0", server);
        assert!(world.problems().contains(cause), "{cause}: {}", world.problems());
    }
}

#[test]
fn several_proxied_servers_need_no_pin_but_a_place_of_their_own() {
    let mut world = World::new();
    let server = |url| json!({"url": url, "upstream": "http://localhost:3000"});
    world.set("", json!({"servers": [server(URL), server("https://mcp.test/b")]}));
    world.set("/listen", json!({"proxy": "127.0.0.1:0"}));
    assert!(!world.problems().contains("pinned"), "{}", world.problems());
    world.set("/servers/1", json!({"match": {"path": "/mcp"}}));
    assert!(world.problems().contains("also match"), "{}", world.problems());
}
