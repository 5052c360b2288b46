//! The official Python client, which has no DPoP, with a certificate-bound token.

use serde_json::{Value, json};

use crate::site::{Door, Site, Upstream, python};
use crate::support::World;
use crate::support::oauth::{AuthorizationServer, Bound};
use crate::support::process::{run, toolgate};
use crate::support::servers::Authority;

through_both_doors!(with_a_certificate_it_gets_a_token_and_outlives_a_refusal);

async fn with_a_certificate_it_gets_a_token_and_outlives_a_refusal(door: Door) {
    let (mut world, authority) = (World::new(), Authority::new());
    let config = json!({"clients": [{
        "client_id": "bot",
        "tls_client_certificate_bound_access_tokens": true,
        "claims": {"tenant": "acme", "roles": ["stoa.agent"]},
    }]});
    let server = AuthorizationServer::start_tls(world.dir.path(), config, &authority).await;
    let issuer = &server.issuer;
    world.set("/issuers/0", json!({"issuer": issuer, "jwks_file": null, "ca_file": "clients.pem"}));
    let upstream = Upstream::crm(&mut world).await;
    let site = Site::start(door, world, upstream.address, Some(&authority)).await;
    let (own, other) = (authority.issue("bot"), authority.issue("other"));
    site.world.write("bot.pem", format!("{}{}", own.pem, own.key_pem));

    for (mode, handshake) in [("legacy", "initialize"), ("auto", "server/discover")] {
        let mut client = python("mcp_client.py");
        client.current_dir(site.world.dir.path());
        client.args([&site.url, "search", "export", "search", "--mode", mode, "--issuer", issuer]);
        client.args("--client bot --ca clients.pem --identity bot.pem".split(' '));
        assert_eq!(
            run(&mut client).succeeded().lines().collect::<Vec<_>>(),
            [
                "search",
                "found Ada",
                "error: this is not on the agent's whitelist; ask an operator to add it",
                "found Ada"
            ]
        );
        assert!(site.audited("allow", "method").contains(&json!(handshake)));
    }
    assert_eq!(site.refusals(), ["not_whitelisted"; 2]);
    let mut bindings = site.audited("allow", "binding");
    bindings.retain(Value::is_string);
    bindings.dedup();
    assert_eq!(bindings, ["mtls"]);

    // A token that leaks is useless without that certificate.
    let leaked = server.token("bot", &site.url, Bound::Certificate(&own)).await;
    site.world.write("other.pem", other.pem);
    site.world.write("other.key", other.key_pem);
    for (flags, reason) in
        [("", "certificate_missing"), ("--cert other.pem --key other.key", "certificate_mismatch")]
    {
        let call = format!("call {} search --json --ca clients.pem {flags} --token", site.url);
        assert_eq!(toolgate(site.world.dir.path(), &call, &[&leaked]).json()["reason"], reason);
    }
}
