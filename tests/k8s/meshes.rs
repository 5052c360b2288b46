//! The meshes' settings, put into real Envoy's filters as each control plane's source puts them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;
use toolgate::dev::signer::merged;

use crate::manifests::{Manifests, items};
use crate::support::peers::Envoy;
use crate::support::process::Sidecar;
use crate::support::servers::{Recorder, exchange};
use crate::support::{Draft, Wire, World};

const AUTHZ: &str = "envoy.filters.http.ext_authz";
const TYPES: &str = "type.googleapis.com/envoy.extensions.filters.http";

/// The cluster's name, and the filters.
fn istio(manifests: &Manifests) -> (String, [Value; 2]) {
    let mut policies = manifests.all("AuthorizationPolicy").map(|policy| &policy["spec"]);
    let policy = policies.find(|policy| policy["action"] == "CUSTOM").unwrap();
    let mesh = manifests.file("mesh");
    let provider = &mesh["extensionProviders"][0];
    assert_eq!((&policy["provider"]["name"], &policy["rules"]), (&provider["name"], &json!([{}])));
    let grpc = &provider["envoyExtAuthzGrpc"];
    let host = grpc["service"].as_str().unwrap().strip_prefix("mcp/").unwrap();
    let entries = manifests
        .all("ServiceEntry")
        .map(|entry| entry["spec"]["hosts"][0].as_str().unwrap().to_owned());
    let services = manifests.all("Service").map(|service| {
        format!("{}.mcp.svc.cluster.local", service["metadata"]["name"].as_str().unwrap())
    });
    assert!(entries.chain(services).any(|known| known == host));

    let cluster = format!("outbound|{}||{host}", grpc["port"]);
    let built = json!({
        "grpc_service": {"envoy_grpc": {"cluster_name": cluster, "authority": host}, "timeout": grpc["timeout"]},
        "failure_mode_allow": grpc["failOpen"],
        "status_on_error": {"code": grpc["statusOnError"].as_str().unwrap().parse::<u16>().unwrap()},
        "with_request_body": grpc["includeRequestBodyInCheck"],
    });
    let patches = items(&manifests.spec("EnvoyFilter")["configPatches"]);
    let [merge, insert] = ["MERGE", "INSERT_AFTER"].map(|operation| {
        let patch = patches.iter().find(|patch| patch["patch"]["operation"] == operation).unwrap();
        assert_eq!(patch["match"]["listener"]["filterChain"]["filter"]["subFilter"]["name"], AUTHZ);
        patch["patch"]["value"].clone()
    });
    let authz =
        json!({"name": AUTHZ, "typed_config": merged(built, merge["typed_config"].clone())});
    (cluster, [authz, insert])
}

fn envoy_gateway(manifests: &Manifests) -> (String, [Value; 2]) {
    let auth = &manifests.spec("SecurityPolicy")["extAuth"];
    let process = &manifests.spec("EnvoyExtensionPolicy")["extProc"][0];
    assert_eq!(auth["grpc"]["backendRefs"], json!([{"name": "gate-toolgate", "port": 9191}]));
    assert_eq!(auth["grpc"]["backendRefs"], process["backendRefs"]);
    assert_eq!(auth["bodyToExtAuth"]["packAsBytes"], true);
    let modes = json!({"request": {}, "response": {"body": "FullDuplexStreamed"}});
    assert_eq!(process["processingMode"], modes);
    let service =
        |timeout: &Value| json!({"envoy_grpc": {"cluster_name": "backend"}, "timeout": timeout});
    let authz = json!({"name": format!("{AUTHZ}/securitypolicy/mcp/gate-toolgate"), "typed_config": {
        "@type": format!("{TYPES}.ext_authz.v3.ExtAuthz"),
        "grpc_service": service(&auth["timeout"]),
        "failure_mode_allow": auth["failOpen"],
        "status_on_error": {"code": auth["statusOnError"]},
        "with_request_body": auth["bodyToExtAuth"],
    }});
    let process = json!({"name": "envoy.filters.http.ext_proc/policy/0", "typed_config": {
        "@type": format!("{TYPES}.ext_proc.v3.ExternalProcessor"),
        "grpc_service": service(&json!("10s")),
        "failure_mode_allow": process["failOpen"],
        "status_on_error": {"code": process["statusOnError"]},
        "message_timeout": process["messageTimeout"],
        "processing_mode": {
            "request_header_mode": "SEND", "response_header_mode": "SEND",
            "response_body_mode": "FULL_DUPLEX_STREAMED", "response_trailer_mode": "SEND",
        },
        "metadata_options": {"forwarding_namespaces": {"untyped": process["metadata"]["accessibleNamespaces"]}},
    }});
    ("backend".into(), [authz, process])
}

/// Gives toolgate the chart's certificate, and returns the transport socket that the chart's
/// DestinationRule or BackendTLSPolicy gives Envoy's cluster.
fn configure_tls(manifests: &Manifests, world: &mut World) -> Value {
    let secret = manifests.all("Secret").next().unwrap();
    for (name, contents) in secret["data"].as_object().unwrap() {
        world.write(name, BASE64_STANDARD.decode(contents.as_str().unwrap()).unwrap());
    }
    world.set("/listen", json!({"ext_authz_tls": {"cert": "tls.crt", "key": "tls.key"}}));
    let (secret_name, sni, san) = if manifests.all("DestinationRule").next().is_some() {
        let settings = &manifests.spec("DestinationRule")["trafficPolicy"]["portLevelSettings"][0];
        let tls = &settings["tls"];
        assert_eq!((&settings["port"]["number"], &tls["mode"]), (&json!(9191), &json!("SIMPLE")));
        (&tls["credentialName"], &tls["sni"], &tls["subjectAltNames"][0])
    } else {
        let validation = &manifests.spec("BackendTLSPolicy")["validation"];
        (
            &validation["caCertificateRefs"][0]["name"],
            &validation["hostname"],
            &validation["hostname"],
        )
    };
    assert_eq!(secret_name, &secret["metadata"]["name"]);
    json!({"name": "envoy.transport_sockets.tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
        "sni": sni,
        "common_tls_context": {"validation_context": {
            "trusted_ca": {"filename": world.path("ca.crt")},
            "match_typed_subject_alt_names": [{"san_type": "DNS", "matcher": {"exact": san}}],
        }},
    }})
}

#[tokio::test]
#[ignore = "needs helm and Envoy: run tests/run"]
async fn each_meshs_filters_judge_bodies_filter_lists_and_fail_closed() {
    let list = json!({"id": 7, "result": {"tools": [{"name": "acme:crm:search"}, {"name": "beta:hr:salaries"}]}});
    let upstream = Recorder::start(move |_| (200, list.to_string())).await;
    for setup in ["istio-sidecar", "istio-gateway", "istio-waypoint", "envoy-gateway"] {
        let translate = if setup == "envoy-gateway" { envoy_gateway } else { istio };
        let manifests = Manifests::helm(&[setup], "");
        let (cluster, filters) = translate(&manifests);
        let mut world = World::new();
        let transport_socket =
            (setup != "istio-sidecar").then(|| configure_tls(&manifests, &mut world));
        let sidecar = Sidecar::start(&world, &[]).await;
        let shipped = Envoy::config(&sidecar.ext_authz, upstream.address, &[]);
        let shipped = Envoy::with_filters(&shipped, |own| drop(own.splice(..2, filters)));
        let mut config: Value = shipped.parse().unwrap();
        config["static_resources"]["clusters"][0]["transport_socket"] = json!(transport_socket);
        // An unoptimized gate on a busy machine can be slow.
        let config = config
            .to_string()
            .replace(r#""toolgate""#, &format!("{cluster:?}"))
            .replace(r#""2s""#, r#""30s""#);
        let envoy = Envoy::start(world.dir.path(), "envoy", &config).await;
        let door = async |wire: &Wire| {
            let connection = TcpStream::connect(envoy.address).await.unwrap();
            exchange(Box::new(connection), wire, false).await.unwrap()
        };
        let send = async |draft: Draft| draft.send(&world, Clock::system().now(), door).await;

        let refund = |amount| {
            Draft::agent()
                .tool("acme:crm:refund", json!({"amount": amount, "note": "x".repeat(1 << 20)}))
        };
        assert_eq!(send(refund(1)).await.status, 200, "{setup}");
        assert_eq!(send(refund(500)).await.reason(), "policy_denied", "{setup}");
        let listed = send(Draft::agent().rpc("tools/list", json!({}))).await.json();
        assert_eq!(listed["result"]["tools"], json!([{"name": "acme:crm:search"}]), "{setup}");

        drop(sidecar);
        let before = upstream.count();
        assert_eq!((send(Draft::agent()).await.status, upstream.count()), (503, before), "{setup}");
    }
}
