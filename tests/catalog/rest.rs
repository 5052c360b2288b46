//! REST servers: method and path name the operation.

use serde_json::json;

use crate::billing::{self, BASE, rest, with_body};
use crate::support::Gateway;
use crate::support::verdicts::{FORWARDED, expect};

#[tokio::test]
async fn the_most_concrete_route_names_the_tool() {
    let gateway = Gateway::new(billing::world());
    for (route, op) in [
        ("GET /invoices", "listInvoices"),
        ("GET /invoices/export", "export_invoices"),
        ("GET /invoices/exports", "getInvoice"),
        ("GET /invoices/a%20b.pdf", "getInvoice"),
        ("POST /invoices/7", "touchInvoice"),
        ("POST /invoices/7:void", "voidInvoice"),
    ] {
        let seen = gateway.send(rest(route)).await;
        assert_eq!(seen.told("x-toolgate-tool"), Some(&*format!("acme:billing:{op}")));
    }
}

#[tokio::test]
async fn an_ending_hides_no_route_that_mixes_a_parameter_with_text() {
    let world = billing::world();
    let more = "paths:
  /files/{name}: {get: {operationId: file}}
  /files/{name}.tar: {get: {operationId: archive}}
  /files/{name}.tar.gz: {get: {operationId: zipped}}
  /files/{name}.tar.tar: {get: {operationId: nested}}
";
    world.write("billing.yaml", billing::DOCUMENT.replace("paths:\n", more));
    let gateway = Gateway::new(world);
    let endings = [".json", ".a.b", ".", "%20"];
    let void = |ending| (rest(&format!("POST /invoices/7:void{ending}")), "path_ambiguous");
    expect(&gateway, endings.map(void)).await;
    expect(&gateway, [(rest("GET /files/a.tar.tar"), "path_ambiguous")]).await;
    for (name, op) in [("a.tart", "file"), ("a.b.tar", "archive"), ("a.tar.gz", "zipped")] {
        let seen = gateway.send(rest(&format!("GET /files/{name}"))).await;
        assert_eq!(seen.told("x-toolgate-tool"), Some(&*format!("acme:billing:{op}")));
    }
}

#[tokio::test]
async fn what_an_upstream_could_read_differently_is_refused() {
    let gateway = Gateway::new(billing::world());
    let paths = [
        "/x/../7",
        "/%2e%2e",
        "/..%3Bx",
        "//7",
        "/a%2Fb",
        "/a%5cb",
        "/a%252F",
        "/7;v=1",
        "/%37",
        "/7%00",
        "/%ff",
        "/7%",
        "/EXPORT",
        "/export.json",
        "/export.csv",
        "/export.csv.gz",
        "/export.",
        "/export%20",
    ];
    expect(&gateway, paths.map(|path| (rest(&format!("GET /invoices{path}")), "path_ambiguous")))
        .await;
    let queries = [
        "page_size=1&page_size=900",
        "other=1&other=2",
        "ids=1&ids=13",
        "page_size[]=900",
        "page.size=900",
        "page+size=900",
        "+page_size=900",
        "a=1;page_size=900",
        "a=%zz",
        "a=%ff",
    ];
    expect(
        &gateway,
        queries.map(|query| (rest(&format!("GET /invoices?{query}")), "query_ambiguous")),
    )
    .await;
    let touch = || rest("POST /invoices/7");
    let headers =
        ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url"];
    expect(&gateway, headers.map(|name| (touch().header(name, "DELETE"), "method_override"))).await;
    expect(
        &gateway,
        [
            (rest("POST /invoices/7?_method=DELETE"), "method_override"),
            (rest("POST /invoices/7?_HttpMethod=DELETE"), "method_override"),
            (touch().body(r#"{"_method": "DELETE"}"#), "method_override"),
            (rest("POST /invoices/7%3Avoid"), "path_ambiguous"),
            (rest("POST /invoices/7:VOID"), "path_ambiguous"),
            (rest("GET /invoices/"), "tool_unknown"),
            (rest("GET s/invoices"), "server_unknown"),
            (rest("GET /invoices?Page_Size=900"), "argument_ambiguous"),
            (with_body("POST /invoices?amount=900", json!({})), "query_ambiguous"),
            (with_body("POST /invoices?other=1", json!({"other": 2})), "query_ambiguous"),
            (touch().body("a=1").header("content-type", "text/plain"), "content_type_unsupported"),
        ],
    )
    .await;
}

#[tokio::test]
async fn an_outsider_cannot_map_the_routes() {
    let gateway = Gateway::new(billing::world());
    let outsider = json!({"client_id": "web", "roles": ["stoa.consumer"], "tenant": "beta"});
    let routes = ["GET /invoices", "GET /absent", "GET /Invoices", "GET /invoices?a=1&a=2"];
    expect(&gateway, routes.map(|route| (rest(route).claims(outsider.clone()), "tool_unknown")))
        .await;
}

#[tokio::test]
async fn an_ignored_body_passes_only_where_nobody_must_judge_it() {
    let upload = |route| rest(route).body("%PDF").header("content-type", "application/pdf");
    let mut world = billing::world();
    world.set("/servers/0", json!({"body": "ignore"}));
    let gateway = Gateway::new(world);
    expect(
        &gateway,
        [
            (upload("POST /invoices"), "body_unjudged"),
            (rest("POST /invoices"), "body_unjudged"),
            (rest("POST /invoices").header("content-length", "0"), FORWARDED),
            (rest("GET /invoices"), FORWARDED),
        ],
    )
    .await;
    gateway
        .world
        .write("policy.rego", "package toolgate\nallow if input.arguments.method != \"PATCH\"");
    gateway.reload();
    expect(
        &gateway,
        [
            (upload("POST /invoices"), FORWARDED),
            (upload("PATCH /invoices/7"), "policy_denied"),
            (upload("DELETE /invoices/7"), "body_unjudged"),
            (rest("DELETE /invoices/7"), "approval_unavailable"),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_refusal_is_a_problem_document() {
    let seen = Gateway::new(billing::world()).send(rest("GET /invoices/13")).await;
    assert_eq!(seen.header("content-type"), Some("application/problem+json"));
    let expected = json!({
        "type": "about:blank", "title": "Forbidden", "status": 403, "detail": "policy refuses this call (id)",
        "reason": "policy_denied", "decision_id": seen.header("x-toolgate-decision-id"),
    });
    assert_eq!((seen.status, seen.json()), (403, expected));
}

#[tokio::test]
async fn a_proof_is_for_one_method_and_path() {
    let proved = |claims| rest("GET /invoices/7?x=1").proof(claims);
    expect(
        &Gateway::new(billing::world()),
        [
            (proved(json!({"htu": format!("{BASE}/invoices/7")})), FORWARDED),
            (proved(json!({"htu": format!("{BASE}/invoices/8")})), "proof_url_mismatch"),
            (proved(json!({"htu": BASE})), "proof_url_mismatch"),
            (proved(json!({"htm": "POST"})), "proof_method_mismatch"),
        ],
    )
    .await;
}

#[tokio::test]
async fn routes_that_cannot_work_are_reported() {
    let with = |route: &str| {
        let mut world = billing::world();
        world.set("/catalog/apis/0", json!({"openapi": null, "tools": {"a": {"route": "get /a/{x}"}, "b": {"route": route}}}));
        world
    };
    for (route, problem) in [
        ("DELET /b", "error: `DELET` is not an HTTP method; did you mean `DELETE`?"),
        ("/b", "error: `/b` is not a method and a path"),
        ("GET b", "error: the path `b` does not start"),
        ("GET /b/*", "warning: the route of `acme:billing:b`"),
        ("POST /b#purge", "warning: the route of `acme:billing:b`"),
        ("GET /a/{y}", "warning: `acme:billing:a` and `acme:billing:b` have the same route"),
    ] {
        let problems = with(route).problems();
        assert!(problems.contains(problem), "{route}: {problems}");
    }
    expect(&Gateway::new(with("GET /a/{y}")), [(rest("GET /a/1"), "path_ambiguous")]).await;
    let crossed = [(rest("GET /a/1"), FORWARDED), (rest("GET /a/b"), "path_ambiguous")];
    expect(&Gateway::new(with("GET /{y}/b")), crossed).await;
    let padded = [(rest("GET /a/b.c"), FORWARDED), (rest("GET /a/b.c%20"), "path_ambiguous")];
    expect(&Gateway::new(with("GET /a/b.c")), padded).await;
}
