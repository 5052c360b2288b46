//! Tools from OpenAPI documents.

use serde_json::{Value, json};

use crate::billing::{self, DOCUMENT, with_body};
use crate::support::Gateway;
use crate::support::verdicts::{FORWARDED, expect};

#[tokio::test]
async fn a_document_gives_the_same_verdicts_however_it_is_saved() {
    let json = format!("{:#}", serde_saphyr::from_str::<Value>(DOCUMENT).unwrap());
    let newer =
        DOCUMENT.replace("3.0.3", "3.1").replace("string, nullable: true", "[string, 'null']");
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for (name, bytes) in [
        ("billing.yaml", DOCUMENT.into()),
        ("billing.yml", newer.into_bytes()),
        ("billing.yaml", windows(DOCUMENT).into_bytes()),
        ("billing.json", json.clone().into_bytes()),
        ("BILLING.JSON", windows(&json).encode_utf16().flat_map(u16::to_le_bytes).collect()),
    ] {
        let mut world = billing::world();
        world.set("/catalog/apis/0", json!({"openapi": name})).write(name, bytes);
        expect(&Gateway::new(world), billing::verdicts()).await;
    }
}

#[tokio::test]
async fn an_inline_entry_changes_only_the_fields_that_it_gives() {
    let mut world = billing::world();
    world.set("/catalog/apis/0", json!({"tools": {"createInvoice": {"effect": "destructive"}, "delete_invoices_id": {"effect": "write"}}}));
    expect(
        &Gateway::new(world),
        [
            (billing::rest("DELETE /invoices/7"), FORWARDED),
            (with_body("POST /invoices", json!({"amount": 1})), "approval_unavailable"),
            (with_body("POST /invoices", json!({"amount": true})), "argument_mistyped"),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_long_chain_of_references_never_drops_a_type() {
    for (length, number) in [(20, FORWARDED), (200, "argument_mistyped")] {
        let link = |index| json!({"allOf": [{"$ref": format!("#/chain/{index}")}]});
        let mut chain: Vec<_> = (1..=length).map(link).collect();
        chain.push(json!({"properties": {"amount": {"type": "number"}}}));
        let create = json!({"requestBody": {"content": {"application/json": {"schema": link(0)}}}});
        let world = billing::world();
        let document =
            json!({"openapi": "3.1.0", "paths": {"/invoices": {"post": create}}, "chain": chain});
        world.write("billing.yaml", document.to_string());
        let create = |amount| with_body("POST /invoices", json!({"amount": amount}));
        expect(
            &Gateway::new(world),
            [(create(json!(1)), number), (create(json!(true)), "argument_mistyped")],
        )
        .await;
    }
}

#[test]
fn a_fault_is_reported_with_its_file_and_line() {
    for (from, to, place, cause) in [
        ("openapi: 3.0.3", "swagger: '2.0'", "1", "Swagger 2.0"),
        ("openapi: 3.0.3", "openapi: 4.0.0", "1", "not OpenAPI 3.0 or 3.1"),
        ("parameters/PageSize\"", "parameters/Size\"", "4", "points to nothing"),
        ("\"#/components/requestBodies/Invoice\"", "bodies.yaml", "4", "bundle the document"),
        (
            "{name: page_size, in: query, schema: {type: integer}}",
            "{$ref: '#/components/parameters/PageSize'}",
            "4",
            "circle",
        ),
        ("{type: number}", "{type: money}", "4", "\"money\" is not a JSON Schema type"),
        ("voidInvoice", "getInvoice", "33", "another operation is named `getInvoice`"),
        ("  /invoices/export:", "  invoices/export:", "31", "does not start with `/`"),
        ("    delete:", "    get:", "30", "get"),
    ] {
        let world = billing::world();
        world.write("billing.yaml", DOCUMENT.replace(from, to));
        let problems = world.problems();
        let first = problems.lines().next().unwrap_or_default();
        assert!(
            first.starts_with(&format!("billing.yaml:{place}: error")) && first.contains(cause),
            "{to}: {problems}"
        );
    }
}
