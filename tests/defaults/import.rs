//! `import` assumes the worst of a tool, and keeps what the operator wrote.

use serde_json::{Value, json};

use crate::deployment::{Deployment, Frontend};
use crate::support::process::{Output, toolgate};
use crate::support::servers::Recorder;
use crate::support::{Draft, World};

const FILE: &str = "apis/files.yaml";

fn build_world() -> World {
    World::with(
        r#"
catalog: {include: [apis]}
agents: [{client_id: bot, tenant: acme, tools: ["acme:files:*"]}]
subscriptions: []
"#,
    )
}

fn import_source(world: &World, source: &str) -> Output {
    toolgate(world.dir.path(), &format!("import {source} --api acme:files -o {FILE}"), &[])
}

/// Imports from an MCP server that answers every list with `lists`, and returns standard error.
async fn import_lists(world: &World, lists: Value) -> String {
    let mut result = json!({"resources": [], "resourceTemplates": [], "prompts": []});
    result.as_object_mut().unwrap().extend(lists.as_object().unwrap().clone());
    let response = json!({"jsonrpc": "2.0", "id": 1, "result": result}).to_string();
    let server = Recorder::start(move |_| (200, response.clone())).await;
    let url = format!("http://{}/mcp", server.address);
    let output = tokio::task::block_in_place(|| import_source(world, &url));
    assert_eq!(output.code, 0, "{}", output.err);
    output.err
}

fn read_entry(world: &World) -> Value {
    serde_saphyr::from_str::<Value>(&world.read(FILE)).unwrap()[0].take()
}

fn describe_tool(name: &str, argument_type: &str) -> Value {
    json!({"name": name, "description": argument_type, "inputSchema": {"properties": {"id": {"type": argument_type}}}})
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Envoy: run tests/run"]
async fn an_imported_tool_without_annotations_needs_an_approval() {
    let cases = [
        (Value::Null, "approval_unavailable"),
        (json!({"title": "Wipe"}), "approval_unavailable"),
        (json!({"readOnlyHint": false}), "approval_unavailable"),
        (json!({"destructiveHint": "false"}), "approval_unavailable"),
        (json!({"destructiveHint": false}), "forwarded"),
        (json!({"readOnlyHint": true}), "forwarded"),
    ];
    for frontend in Frontend::ALL {
        let world = build_world();
        let tools = cases.iter().enumerate().map(|(index, (annotations, _))| {
            json!({"name": format!("tool{index}"), "annotations": annotations})
        });
        import_lists(&world, json!({"tools": Vec::from_iter(tools)})).await;
        let deployment = Deployment::start(world, frontend).await;
        for (index, (annotations, expected)) in cases.iter().enumerate() {
            let call = Draft::agent().tool(&format!("acme:files:tool{index}"), json!({}));
            assert_eq!(deployment.send(call).await.reason(), *expected, "{annotations}");
        }
    }
}

const EDITED: &str = r##"# Reviewed for the audit.
- tenant: acme
  name: files
  team: storage # the owner
  tools:
    # Only ever reads.
    edited:
      effect: read # checked
      approval: consent
      consent: {title: "Costs ${price} # not a comment", scopes: [once]}
      scope: "files:all"
      safe_for_agents: false
      description: |
        By hand,
        # not a comment either
      input_schema:
        # The server accepts more.
        properties: {id: {type: integer, maximum: 9}}
    added: {effect: write, approval: human}
    unedited:
      effect: destructive
      description: string
      input_schema: {properties: {id: {type: string}}}
  resources: ["files://added/*", "files://kept"]
  prompts: [added]
# The end.
"##;

#[tokio::test(flavor = "multi_thread")]
async fn a_second_import_keeps_everything_that_the_operator_wrote() {
    let list_all = |argument_type| {
        let tools =
            ["edited", "removed", "unedited"].map(|name| describe_tool(name, argument_type));
        json!({"tools": tools, "resources": [{"uri": "files://kept"}, {"uri": "files://removed"}]})
    };
    for line_end in ["\n", "\r\n", "\r"] {
        let world = build_world();
        import_lists(&world, list_all("string")).await;
        world.write(FILE, EDITED.replace('\n', line_end));
        let mut expected = read_entry(&world);
        import_lists(&world, list_all("string")).await;
        assert_eq!(read_entry(&world), expected);
        let rewritten = world.read(FILE);
        for text in [
            "# Reviewed for the audit.\n- tenant",
            "team: storage # the owner\n",
            "    # Only ever reads.\n    edited:\n      effect: read # checked\n",
            "      # The server accepts more.\n      input_schema",
            "\n# The end.\n",
        ] {
            assert!(rewritten.contains(text), "{text} not in {rewritten}");
        }
        assert_eq!(rewritten.matches("not a comment").count(), 2, "{rewritten}");
        import_lists(&world, list_all("string")).await;
        assert_eq!(world.read(FILE), rewritten);

        let notices = import_lists(&world, list_all("number")).await;
        expected["tools"]["unedited"]["description"] = json!("number");
        expected["tools"]["unedited"]["input_schema"]["properties"]["id"]["type"] = json!("number");
        assert_eq!(read_entry(&world), expected);
        assert!(notices.contains("kept the `input_schema` of `edited`"), "{notices}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn without_an_import_record_every_value_is_the_operators() {
    let world = build_world();
    world.write(FILE, EDITED);
    let mut expected = read_entry(&world);
    let tools = [
        describe_tool("edited", "number"),
        describe_tool("unedited", "number"),
        json!({"name": "new"}),
    ];
    import_lists(&world, json!({"tools": tools})).await;
    expected["tools"]["new"] = json!({"effect": "destructive"});
    assert_eq!(read_entry(&world), expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_operators_effect_rises_once_when_the_server_declares_the_tool_destructive() {
    let world = build_world();
    let lower_effect = || world.write(FILE, world.read(FILE).replace("destructive", "write"));
    let declared = json!({"tools": [{"name": "wipe", "annotations": {"destructiveHint": true}}]});
    import_lists(&world, json!({"tools": [{"name": "wipe"}]})).await;
    for expected in ["destructive", "write"] {
        lower_effect();
        import_lists(&world, declared.clone()).await;
        assert_eq!(read_entry(&world)["tools"]["wipe"]["effect"], expected);
    }
}

#[test]
fn a_renamed_operation_does_not_lose_its_approval() {
    let world = build_world();
    let document = "{openapi: 3.1.0, paths: {/pay: {post: {operationId: pay}}}}";
    world.write("api.yaml", document);
    import_source(&world, "api.yaml").succeeded();
    let edited = world.read(FILE).replace("effect: write", "effect: write\n      approval: human");
    world.write(FILE, &edited);
    world.write("api.yaml", document.replace("Id: pay", "Id: transfer"));
    let output = import_source(&world, "api.yaml");
    assert!(output.code == 1 && output.err.contains("settings for `pay`"), "{}", output.err);
    assert_eq!(world.read(FILE), edited);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_past_the_definition_limit_is_denied_if_policy_reads_it() {
    let reference = |index: usize| json!({"$ref": format!("#/$defs/{index}")});
    let mut properties =
        Value::from_iter((0..200).map(|index| (format!("a{index}"), reference(index))));
    (properties["order"], properties["plain"]) = (reference(200), reference(201));
    let mut definitions =
        Value::from_iter((0..203).map(|index| (index.to_string(), json!({"type": "number"}))));
    definitions["200"] = json!({"properties": {"amount": reference(202)}});
    let schema = json!({"properties": properties, "$defs": definitions});
    let world = build_world();
    let tool =
        json!({"name": "pay", "inputSchema": schema, "annotations": {"destructiveHint": false}});
    import_lists(&world, json!({"tools": [tool]})).await;
    let policy = r#"package toolgate
allow := true
deny contains "amount" if input.arguments.order.amount == 9
deny contains "plain" if input.arguments.plain == 9
"#;
    world.write("policy.rego", policy);
    let deployment = Deployment::start(world, Frontend::Proxy).await;
    for (arguments, expected) in [
        (json!({"plain": 1}), "forwarded"),
        (json!({"plain": "9"}), "argument_mistyped"),
        (json!({"order": {"amount": "9"}}), "argument_mistyped"),
    ] {
        let call = Draft::agent().tool("acme:files:pay", arguments);
        assert_eq!(deployment.send(call).await.reason(), expected);
    }
}
