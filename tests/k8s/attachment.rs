//! An install fails if the cluster's gateway would not ask toolgate. Real Helm, and a mock API server.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::manifests::{Manifests, helm, run_helm_template};
use crate::support::process::Output;
use crate::support::servers::Recorder;

const GATEWAY_API: &str = "gateway.networking.k8s.io/v1";
const ENVOY_GATEWAY_API: &str = "gateway.envoyproxy.io/v1alpha1";
const GATEWAY_NAME_LABEL: &str = "gateway.networking.k8s.io/gateway-name";

/// The API version, kind and plural name of what the chart reads or creates, and whether it has a namespace.
const RESOURCES: [(&str, &str, &str, bool); 18] = [
    ("v1", "Namespace", "namespaces", false),
    ("v1", "Pod", "pods", true),
    ("v1", "Secret", "secrets", true),
    ("v1", "Service", "services", true),
    ("v1", "ConfigMap", "configmaps", true),
    ("v1", "ServiceAccount", "serviceaccounts", true),
    ("apps/v1", "StatefulSet", "statefulsets", true),
    ("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", true),
    ("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", true),
    ("networking.istio.io/v1", "DestinationRule", "destinationrules", true),
    ("networking.istio.io/v1alpha3", "EnvoyFilter", "envoyfilters", true),
    ("security.istio.io/v1", "AuthorizationPolicy", "authorizationpolicies", true),
    (GATEWAY_API, "BackendTLSPolicy", "backendtlspolicies", true),
    (GATEWAY_API, "Gateway", "gateways", true),
    (GATEWAY_API, "GatewayClass", "gatewayclasses", false),
    (GATEWAY_API, "HTTPRoute", "httproutes", true),
    (ENVOY_GATEWAY_API, "SecurityPolicy", "securitypolicies", true),
    (ENVOY_GATEWAY_API, "EnvoyExtensionPolicy", "envoyextensionpolicies", true),
];

/// Returns the response to each path that Helm may request, for the namespace `mcp`.
fn build_api_responses(objects: &[Value]) -> BTreeMap<String, Value> {
    let api_versions = BTreeSet::from(RESOURCES.map(|(api_version, ..)| api_version));
    let groups = api_versions.into_iter().filter_map(|api_version| {
        let (group, version) = api_version.split_once('/')?;
        Some(
            json!({"name": group, "versions": [{"groupVersion": api_version, "version": version}]}),
        )
    });
    let mut responses = BTreeMap::from([
        ("/version".to_owned(), json!({"major": "1", "minor": "33", "gitVersion": "v1.33.0"})),
        ("/api".to_owned(), json!({"versions": ["v1"]})),
        ("/apis".to_owned(), json!({"groups": Vec::from_iter(groups)})),
    ]);
    for (api_version, kind, plural, is_namespaced) in RESOURCES {
        let root = format!("/{}/{api_version}", if api_version == "v1" { "api" } else { "apis" });
        let discovery = json!({"groupVersion": api_version, "resources": []});
        let resources = &mut responses.entry(root.clone()).or_insert(discovery)["resources"];
        let resource = json!({"name": plural, "kind": kind, "namespaced": is_namespaced});
        resources.as_array_mut().unwrap().push(resource);

        let mut items: Vec<_> =
            objects.iter().filter(|item| item["kind"] == kind).cloned().collect();
        let path = format!("{root}{}/{plural}", if is_namespaced { "/namespaces/mcp" } else { "" });
        for item in &mut items {
            (item["apiVersion"], item["metadata"]["namespace"]) =
                (json!(api_version), json!("mcp"));
            responses.insert(
                format!("{path}/{}", item["metadata"]["name"].as_str().unwrap()),
                item.clone(),
            );
        }
        let list =
            json!({"apiVersion": api_version, "kind": format!("{kind}List"), "items": items});
        responses.extend([(path, list.clone()), (format!("{root}/{plural}"), list)]);
    }
    responses
}

/// Renders `setup` as an install into a cluster that holds `objects` would.
async fn render_with_cluster(setup: &str, values: &str, objects: &[Value]) -> Output {
    let responses = build_api_responses(objects);
    let server = Recorder::start(move |request| {
        let path = request.target.split('?').next().unwrap();
        let not_found = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "NotFound", "code": 404});
        responses.get(path).map_or((404, not_found.to_string()), |body| (200, body.to_string()))
    })
    .await;
    let flags = [
        "--dry-run=server".to_owned(),
        "--kubeconfig=/dev/null".to_owned(),
        format!("--kube-apiserver=http://{}", server.address),
        "--disable-openapi-validation".to_owned(),
        "--take-ownership".to_owned(),
    ];
    tokio::task::block_in_place(|| run_helm_template(&[setup], values, &flags))
}

fn build_gateway(class: &str) -> Value {
    json!({"kind": "Gateway", "metadata": {"name": "mcp"}, "spec": {"gatewayClassName": class}})
}

fn build_proxy_pod(labels: Value) -> Value {
    json!({"kind": "Pod", "metadata": {"name": "proxy", "labels": labels}, "spec": {"containers": [{"name": "istio-proxy"}]}})
}

/// `objects` must install. With the value at each JSON Pointer replaced, they must fail with its cause.
async fn assert_faults_fail(
    setup: &str,
    values: &str,
    objects: Value,
    faults: &[(&str, Value, &str)],
) {
    render_with_cluster(setup, values, objects.as_array().unwrap()).await.succeeded();
    for (pointer, replacement, cause) in faults {
        let mut objects = objects.clone();
        *objects.pointer_mut(pointer).unwrap() = replacement.clone();
        let output = render_with_cluster(setup, values, objects.as_array().unwrap()).await;
        assert!(output.code != 0 && output.err.contains(cause), "{pointer}: {}", output.err);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm: run tests/run"]
async fn an_istio_gateway_that_would_ignore_the_policy_fails_the_install() {
    let objects =
        json!([build_gateway("istio"), build_proxy_pod(json!({GATEWAY_NAME_LABEL: "mcp"}))]);
    let faults = [
        ("/0/metadata/name", json!("mpc"), "has no Gateway `mcp`"),
        ("/0/spec/gatewayClassName", json!("istio-waypoint"), "does not fit"),
        ("/1/metadata/labels", json!({"istio": "ingressgateway"}), "no Istio gateway pod"),
        ("/1/spec/containers/0/name", json!("nginx"), "no Istio gateway pod"),
    ];
    assert_faults_fail("istio-gateway", "", objects, &faults).await;
    render_with_cluster("istio-gateway", "verifyAttachment: false", &[]).await.succeeded();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm: run tests/run"]
async fn a_classic_istio_gateway_is_selected_by_its_pods_labels() {
    let values = "{gateway: '', gatewayPodLabels: {istio: ingressgateway}}";
    let labels = json!({"istio": "ingressgateway"});
    let faults = [("/0/metadata/labels/istio", json!("other"), "no Istio gateway pod")];
    assert_faults_fail("istio-gateway", values, json!([build_proxy_pod(labels.clone())]), &faults)
        .await;

    let manifests = Manifests::helm(&["istio-gateway"], values);
    let (policy, filter) = (manifests.spec("AuthorizationPolicy"), manifests.spec("EnvoyFilter"));
    assert_eq!(
        [&policy["selector"]["matchLabels"], &filter["workloadSelector"]["labels"]],
        [&labels; 2]
    );
    assert!(policy["targetRefs"].is_null() && filter["targetRefs"].is_null());
    let admits_gateway = |policy: &Value| {
        policy["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"] == labels
    };
    assert!(manifests.all("NetworkPolicy").any(admits_gateway));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm: run tests/run"]
async fn a_waypoint_that_calls_could_bypass_fails_the_install() {
    let objects = json!([
        build_gateway("istio-waypoint"),
        build_proxy_pod(json!({GATEWAY_NAME_LABEL: "mcp"})),
        {"kind": "Pod", "metadata": {
            "name": "files", "labels": {"app.kubernetes.io/name": "files-server"},
            "annotations": {"ambient.istio.io/redirection": "enabled"},
        }},
        {"kind": "Service", "metadata": {"name": "files", "labels": {"istio.io/ingress-use-waypoint": "true"}}},
        {"kind": "Namespace", "metadata": {"name": "mcp", "labels": {"istio.io/use-waypoint": "mcp"}}},
    ]);
    let faults = [
        ("/0/spec/gatewayClassName", json!("istio"), "does not fit"),
        ("/2/metadata/labels", json!({}), "`waypoint.serverPodLabels`"),
        ("/2/metadata/annotations", json!({}), "not in the ambient mesh"),
        ("/3/metadata/labels", json!({}), "istio.io/ingress-use-waypoint=true"),
        ("/4/metadata/labels", json!({}), "no Service has the label"),
    ];
    assert_faults_fail("istio-waypoint", "", objects, &faults).await;

    let manifests = Manifests::helm(&["istio-waypoint"], "waypoint: {openPorts: [9090]}");
    let mut policies = manifests.all("AuthorizationPolicy").map(|policy| &policy["spec"]);
    let expected = json!({
        "selector": {"matchLabels": {"app.kubernetes.io/name": "files-server"}},
        "action": "DENY",
        "rules": [{
            "from": [{"source": {"notPrincipals": ["*/ns/mcp/sa/mcp"]}}],
            "to": [{"operation": {"notPorts": ["9090"]}}],
        }],
    });
    assert!(policies.any(|policy| *policy == expected));
    assert!(
        helm(&["istio-gateway"], "mesh: istio-waypoint").err.contains("`waypoint.serverPodLabels`")
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm: run tests/run"]
async fn a_policy_that_replaces_the_charts_in_envoy_gateway_fails_the_install() {
    let objects = json!([
        build_gateway("eg"),
        {"kind": "GatewayClass", "metadata": {"name": "eg"}, "spec": {"controllerName": "gateway.envoyproxy.io/gatewayclass-controller"}},
        {"kind": "HTTPRoute", "metadata": {"name": "files"}, "spec": {"parentRefs": [{"name": "mcp"}]}},
        {"kind": "SecurityPolicy", "metadata": {"name": "gate-toolgate"}, "spec": {"targetRefs": [{"kind": "Gateway", "name": "mcp"}]}},
        {"kind": "EnvoyExtensionPolicy", "metadata": {"name": "lua"}, "spec": {"mergeType": "JSONMerge", "targetRef": {"kind": "HTTPRoute", "name": "files"}}},
    ]);
    let faults = [
        ("/1/spec/controllerName", json!("istio.io/gateway-controller"), "does not fit"),
        ("/3/metadata/name", json!("cors"), "`mcp/cors` replaces the chart's on the Gateway"),
        ("/4/spec/mergeType", Value::Null, "`mcp/lua` replaces the chart's on the HTTPRoute"),
    ];
    assert_faults_fail("envoy-gateway", "", objects, &faults).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm: run tests/run"]
async fn an_upgrade_keeps_the_generated_certificate() {
    let secret = json!({"kind": "Secret", "metadata": {"name": "gate-toolgate-tls"}, "data": {"tls.key": "ZWFybGllcg=="}});
    let output = render_with_cluster("istio-gateway", "verifyAttachment: false", &[secret]).await;
    assert!(output.succeeded().contains("tls.key: ZWFybGllcg=="));
}
