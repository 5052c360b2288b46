//! `toolgate test`.

use serde_json::json;

use crate::starter::{Starter, assert_has};
use crate::support::process::Output;

fn run(starter: &Starter, cases: &[&str], flags: &str) -> Output {
    let cases: String = cases.iter().map(|case| format!("  - {{{case}}}\n")).collect();
    let caller = "caller: {client: support-bot, roles: [stoa.agent]}";
    starter.write("table.yaml", format!("{caller}\ntests:\n{cases}"));
    starter.run(&format!("test table.yaml {flags}"))
}

#[test]
fn a_failed_case_is_named_with_its_line_and_what_it_got() {
    let cases = [
        "tool: 'acme:crm:search_customers', arguments: {page: null}, expect: allow",
        "tool: 'beta:hr:list_salaries', expect: deny",
        "name: mail, tool: 'acme:crm:send_email', expect: allow",
        "tool: 'acme:crm:search_customers', expect: deny",
        "tool: 'acme:crm:send_email', expect: policy_denied",
        "tool: 'acme:crm:send_email', expect: deny, message: no such words",
    ];
    let starter = Starter::new();
    let output = run(&starter, &cases, "");
    assert_eq!(output.code, 1);
    assert_has(&output.out, "table.yaml:5: mail: expected allow, got not_whitelisted");
    assert_has(&output.out, "2 passed, 4 failed");
    let report = run(&starter, &cases, "--json").json();
    assert_eq!([&report["passed"], &report["failed"]], [&json!(2), &json!(4)]);
}

#[test]
fn a_case_that_proves_nothing_is_an_error() {
    let starter = Starter::new();
    for (case, said) in [
        ("tool: 'acme:crm:send_emial', expect: deny", "expect `tool_unknown`"),
        ("tool: 'acme:crm:send_email', expect: not_whitelistd", "did you mean `not_whitelisted`?"),
        ("tool: 'acme:crm:send_email'", "needs the key `expect`"),
        ("tool: 'acme:crm:send_email', expect: deny, message: ", "`message` has no value"),
        ("tool: 'acme:crm:send_email', expect: deny, caller: ", "`caller` has no value"),
        ("expect: deny", "name one of"),
    ] {
        let output = run(&starter, &[case], "");
        assert_eq!(output.code, 1, "{case}");
        assert_has(&output.out, "table.yaml:3: error: ");
        assert_has(&output.out, said);
    }
    starter.write("table.yaml", "tests: []");
    assert_has(&starter.run("test table.yaml").err, "no test was found");
}

#[test]
fn a_shadowed_tenant_is_tested_as_if_enforced() {
    let starter = Starter::edited("", "tenants: {acme: {mode: shadow}}");
    let output = run(&starter, &["tool: 'acme:crm:send_email', expect: not_whitelisted"], "");
    assert_eq!(output.succeeded(), "1 passed, 0 failed\n");
}
