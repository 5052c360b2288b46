//! Which approvals a call needs, and the warning that none can be had.

use serde_json::json;
use toolgate::base::clock::Clock;
use toolgate::base::json::Json;
use toolgate::catalog::ApprovalKind::{Attestation, Human};
use toolgate::identity::Unverified;

use crate::cast::{ADMIN, ALL_SCOPES, SECURITY, world};
use crate::support::{ISSUER, URL};

const SCAN: &str = "stoa_scan_vulnerabilities";

#[test]
fn a_tools_approval_adds_to_the_personas() {
    let mut world = world("{}");
    world.set("/catalog", json!({"core": {"tools": {SCAN: {"approval": "attestation"}}}}));
    let snapshot = world.snapshot();
    let (access, server) = (&snapshot.access, &snapshot.servers.all()[0]);
    for (role, kinds) in [(ADMIN, &[Attestation][..]), (SECURITY, &[Human, Attestation])] {
        let claims = json!({
            "iss": ISSUER, "aud": URL, "sub": "bob", "azp": "web", "tenant": "acme", "roles": [role],
            "scope": ALL_SCOPES, "exp": 4_000_000_000_u64,
        });
        let claims = claims.to_string();
        let claims = Unverified::Claims(claims.as_bytes());
        let caller = snapshot.identity.suppose(claims, server, Clock::system().now()).unwrap();
        let entry = (access.catalog.tool(SCAN).unwrap(), None);
        let used = access.locate(caller.token(), server, entry, &Json::Null).unwrap();
        let entitlement = access.entitle(caller.token(), &used).unwrap();
        assert_eq!(Vec::from_iter(entitlement.approvals()), kinds);
    }
}

#[test]
fn tools_that_need_an_approval_draw_one_warning() {
    let mut world = world("{}");
    world.set("", json!({"agents": null}));
    let rest = "need an approval that nobody can give, so they never pass; set `portal`, or list an attester for it under `attesters`";
    assert_eq!(
        world.problems(),
        format!("toolgate.yaml: warning: calls to `acme:crm:merge` {rest}")
    );
    world.set("/catalog", json!({"core": {"tools": {SCAN: {"approval": "any"}}}}));
    assert_eq!(
        world.problems(),
        format!("toolgate.yaml: warning: calls to `{SCAN}` and 1 more {rest}")
    );
}
