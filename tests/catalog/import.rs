//! `toolgate import`, and whether what it writes loads as it should.

use serde_json::{Value, json};
use toolgate::catalog::Effect::{self, Destructive, Read, Write};

use crate::billing::{self, DOCUMENT, admin};
use crate::support::process::{Output, toolgate};
use crate::support::servers::Recorder;
use crate::support::verdicts::{FORWARDED, expect};
use crate::support::{Gateway, World};

const FILE: &str = "apis/billing.yaml";

fn world() -> World {
    let mut world = billing::world();
    world.set("", json!({"catalog": {"include": ["apis"]}}));
    world
}

fn import(world: &World, source: &str) -> Output {
    toolgate(world.dir.path(), &format!("import {source} --api acme:billing -o {FILE}"), &[])
}

/// Imports from a server that has these lists, and sends each one entry a page.
async fn import_lists(world: &World, lists: Value, flags: &str) -> Output {
    let server = Recorder::start(move |wire| {
        let request: Value = serde_json::from_slice(&wire.body).unwrap();
        let key = match request["method"].as_str().unwrap() {
            "resources/templates/list" => "resourceTemplates",
            method => method.trim_end_matches("/list"),
        };
        let page = request["params"]["cursor"].as_str().map_or(0, |cursor| cursor.parse().unwrap());
        let (member, value) = match lists[key].as_array() {
            Some(all) => ("result", json!({key: [all[page]], "nextCursor": all.get(page + 1).map(|_| (page + 1).to_string())})),
            None => ("error", json!({"code": -32601, "message": "no such method"})),
        };
        (200, json!({"jsonrpc": "2.0", "id": request["id"], member: value}).to_string())
    })
    .await;
    tokio::task::block_in_place(|| import(world, &format!("http://{}/mcp {flags}", server.address)))
}

fn effects(world: &World) -> Vec<Effect> {
    let snapshot = world.snapshot();
    snapshot
        .access
        .catalog
        .api("acme:billing")
        .unwrap()
        .entries
        .iter()
        .map(|tool| tool.effect)
        .collect()
}

fn hinted(name: &str, reads: bool, destroys: bool) -> Value {
    json!({"name": name, "annotations": {"readOnlyHint": reads, "destructiveHint": destroys}})
}

#[tokio::test]
async fn an_imported_document_gives_the_verdicts_of_the_document() {
    for flags in ["", "--json"] {
        let world = world();
        import(&world, &format!("billing.yaml {flags}")).succeeded();
        let problems = world.problems();
        assert!(problems.lines().all(|line| line.contains("needs an approval")), "{problems}");
        expect(&Gateway::new(world), billing::verdicts()).await;
    }
}

#[test]
fn importing_again_keeps_the_operators_settings_until_a_route_changes() {
    let world = world();
    import(&world, "billing.yaml").succeeded();
    let edited = world
        .read(FILE)
        .replace(
            "touchInvoice:\n      effect: write",
            "touchInvoice:\n      effect: read\n      approval: consent",
        )
        .replace("  tools:", "  team: finance\n  tools:");
    assert!(edited.contains("consent"));
    world.write(FILE, &edited);
    import(&world, "billing.yaml").succeeded();
    assert_eq!(world.read(FILE), edited);

    world.write(
        "billing.yaml",
        DOCUMENT
            .replace("post: {operationId: touch", "put: {operationId: touch")
            .replace("voidInvoice", "annul"),
    );
    assert!(import(&world, "billing.yaml").err.contains("removed `voidInvoice`"));
    assert!(
        world.read(FILE).contains("touchInvoice:\n      effect: write\n      approval: consent")
    );
}

#[test]
fn a_failed_import_leaves_the_file_alone() {
    let world = world();
    world.write(
        "broken.yaml",
        DOCUMENT.replace("{type: number}", "{$ref: money.yaml}").replace("3.0.3", "2"),
    );
    for (source, name, cause) in [
        ("billing.yaml", "other", "not an earlier import"),
        ("broken.yaml", "billing", "broken.yaml:1"),
    ] {
        let earlier = format!("- {{tenant: acme, name: {name}}}");
        world.write(FILE, &earlier);
        let output = import(&world, source);
        assert!(output.code != 0 && output.err.contains(cause), "{}", output.err);
        assert_eq!(world.read(FILE), earlier);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn hints_make_a_read_only_when_asked_and_no_import_lowers_an_effect() {
    let tools = json!([hinted("a", true, false), hinted("b", false, true), hinted("b", true, false), hinted("c", true, true), {"name": "d"}]);
    for (flags, first) in [("", Write), ("--trust-hints", Read)] {
        let world = world();
        import_lists(&world, json!({"tools": tools}), flags).await.succeeded();
        assert_eq!(effects(&world), [first, Destructive, Destructive, Destructive]);

        let later = json!([{"name": "a"}, hinted("b", true, false), {"name": "c"}, hinted("d", false, true)]);
        import_lists(&world, json!({"tools": later}), "--trust-hints").await.succeeded();
        assert_eq!(effects(&world), [Destructive; 4]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn schemas_resources_and_prompts_come_along_but_never_wider() {
    let schema = json!({"properties": {"amount": {"$ref": "#/$defs/Sum"}}, "$defs": {"Sum": {"type": "number"}}});
    let lists = json!({
        "tools": [{"name": "pay", "inputSchema": schema, "annotations": {"destructiveHint": false}}],
        "resources": [{"uri": "bill://terms"}, {"uri": "bill://terms"}, {"uri": "bill://star/*"}, {"uri": "bill://brace/{a}"}],
        "resourceTemplates": [{"uriTemplate": "bill://invoices/{id}"}, {"uriTemplate": "{a}://{b}"}, {"uriTemplate": "bill://find{?q}"}],
        "prompts": [{"name": "remind"}],
    });
    let mut world = world();
    world.set("", json!({"servers": [{"url": crate::support::URL, "api": "acme:billing"}]}));
    assert_eq!(import_lists(&world, lists, "").await.err.matches("left out").count(), 4);
    assert_eq!(world.problems(), "");
    let read = |uri| admin().rpc("resources/read", json!({"uri": uri}));
    let gateway = Gateway::new(world);
    expect(
        &gateway,
        [
            (admin().tool("pay", json!({"amount": 1})), FORWARDED),
            (admin().tool("pay", json!({"amount": true})), "argument_mistyped"),
            (admin().rpc("prompts/get", json!({"name": "remind"})), FORWARDED),
            (read("bill://terms"), FORWARDED),
            (read("bill://invoices/1"), FORWARDED),
        ],
    )
    .await;
    let unlisted = ["bill://star/1", "bill://brace/1", "other://x", "bill://findings"];
    expect(&gateway, unlisted.map(|uri| (read(uri), "tool_unknown"))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_servers_text_stays_text() {
    let text = "x\"\n      effect: read\n- tenant: beta # ${HOME} \u{1b}[2J \u{202e} \u{ffff}";
    let odd_keys = json!({"properties": {text: {"type": "string"}, "<<": {"type": "string"}, "\u{7f}\u{85}": {}}});
    let mut tools = vec![json!({"name": "a", "description": text, "inputSchema": odd_keys})];
    tools.extend(
        ["null", "No", "1e3", "-", "NaN", ".inf"]
            .map(|name| json!({"name": name, "description": name})),
    );
    let kept = tools.len();
    tools.extend(
        [text, "beta:hr:salaries", "", &"n".repeat(2000)].map(|name| json!({"name": name})),
    );
    tools.push(json!({"name": "b", "inputSchema": {"type": text}}));
    tools.push(json!({"name": "c", "inputSchema": {"$ref": text}}));
    for flags in ["", "--json"] {
        let world = world();
        let output = import_lists(&world, json!({"tools": tools}), flags).await;
        assert_eq!(output.err.matches("left out").count(), tools.len() - kept, "{}", output.err);
        assert_eq!(effects(&world), vec![Destructive; kept]);
        assert_eq!(world.snapshot().access.catalog.tenants().collect::<Vec<_>>(), ["acme"]);
        let shown = world.read(FILE) + &output.err;
        assert!(!shown.contains("${") && !shown.contains(['\u{1b}', '\u{202e}']), "{shown}");
    }
}
