//! Mistakes in the config: each is named, and none loosens a verdict.

use crate::starter::{BOT, CONFIG, SUPPORT, Starter, assert_has};

const EFFECT: &str = "{effect: destructive}";
const KEYS: &str = "jwks_file: dev/jwks.json";

#[test]
fn each_slip_gets_one_error_with_its_line_and_fix() {
    // What is replaced, by what, a piece of the line to blame, and a piece of the message.
    for (old, new, blamed, said) in [
        ("agents:", "agnets:", "agnets", "did you mean `agents`?"),
        (EFFECT, "{effect: destructve}", "destructve", "did you mean `destructive`?"),
        (EFFECT, "{effect: fatal}", "fatal", "use one of `read`, `write`, `destructive`"),
        (EFFECT, "{effect:destructive}", "effect:des", "put a space after the colon"),
        (EFFECT, "destructive", "delete_customer", "`delete_customer` must hold `key: value`"),
        (EFFECT, "\n        effect: destructive", "effect: des", "`effect` must hold `key: value`"),
        (EFFECT, "\n      effect: destructive", "effect: des", "check its indentation"),
        (EFFECT, "{effect: destructive, effect: read}", "delete_c", "`effect` is given twice"),
        (EFFECT, "{input_schema: {type: object, effect: destructive}}", "delete_c", "move it out"),
        ("", "policy: {}\n", "policy: {}", "`policy` is given twice"),
        ("", "stores: rediss://cache\n", "stores", "did you mean `store`"),
        ("", "---\ntenants: {}\n", "tenants: {}", "a second document"),
        ("", "trusted_hops: -1\n", "trusted_hops", "`trusted_hops` must be a whole number"),
        ("", "proof_capacity: 0\n", "proof_capacity", "`proof_capacity`"),
        ("", "  arguments: yes\n", "arguments", "`arguments` must be `true` or `false`"),
        ("  rego: [policy]", "\trego: [policy]", "rego:", "indent with spaces"),
        ("rego: [policy]", "rego: policy", "rego:", "`rego` must be a list"),
        ("rego: [policy]", "rego: [rules]", "rego:", "cannot read `rules`"),
        ("  - client_id", "    client_id", "client_id: support", "`agents` must be a list"),
        ("team: sales", "team: [sales]", "[sales]", "`team` must be one value"),
        ("client_id: support-bot\n    tenant: acme", "client_id: x", "client_id: x", "`tenant`"),
        (r#"["acme:crm:search_*""#, "[*search", "*search", "quote a value that starts with `*`"),
        (r#"api: "acme:crm""#, r#"api: "acme:cmr""#, "acme:cmr", "did you mean `acme:crm`?"),
        ("127.0.0.1:9191", "9191", "ext_authz:", "such as `127.0.0.1:9191`"),
        (KEYS, "agent_token_ttl: 600", "agent_token_ttl", "like `90s` or `10m`"),
        (KEYS, r"jwks_file: dev\jwks.json", "jwks_file", "write paths with `/`"),
        (KEYS, "jwks_file\u{a0}: dev/jwks.json", "jwks_file", "no-break space"),
    ] {
        let starter = Starter::edited(old, new);
        let errors = starter.errors();
        let [(line, message)] = &errors[..] else { panic!("{new}: {errors:?}") };
        assert_has(message, said);
        assert_eq!(*line, starter.line_of(blamed), "{message}");
    }
}

#[test]
fn a_key_without_a_value_is_not_taken_for_one_left_out() {
    for null in ["", "~", "null", "NULL", "!!null null"] {
        for (old, new, key) in [
            ("effects: [read]", "effects: @ ", "effects"),
            ("effects: [read]", "tools: @ ", "tools"),
            (EFFECT, "{effect: @ }", "effect"),
            (EFFECT, "{effect: read, scope: @ }", "scope"),
            (KEYS, "tenants: @", "tenants"),
            ("team: sales", "classification: @", "classification"),
            ("policy:\n  rego: [policy]", "policy: @", "policy"),
            ("", "  key_file: @\n", "key_file"),
            ("", "personas:\n  tester: {proxied: all, environments: @ }\n", "environments"),
        ] {
            let starter = Starter::edited(old, &new.replace('@', null));
            let errors = starter.errors();
            let [(line, message)] = &errors[..] else { panic!("{new} {null}: {errors:?}") };
            assert_has(message, &format!("`{key}` has no value"));
            assert_has(starter.read(CONFIG).lines().nth(*line as usize - 1).unwrap(), key);
        }
    }
}

#[test]
fn an_empty_string_or_section_lifts_no_limit() {
    for (old, new) in [
        ("effects: [read]", r#"effects: """#),
        ("effects: [read]", r#"effects: "null""#),
        (EFFECT, r#"{effect: ""}"#),
        ("policy:\n  rego: [policy]", r#"policy: """#),
        ("policy:\n  rego: [policy]", "policy: {}"),
        ("rego: [policy]", "rego: []"),
        ("  rego: [policy]", "rego: [policy]"),
        ("policy:\n  rego:", "  policy:\n    rego:"),
    ] {
        assert!(!Starter::edited(old, new).errors().is_empty(), "{new}");
    }
    let starter = Starter::edited("effects: [read]", "effects: []");
    let verdict = starter.verdict(&format!("{SUPPORT} --tool acme:crm:search_customers"));
    assert_eq!(verdict, "subscription_missing");
}

#[test]
fn an_included_file_is_held_to_the_same_rules() {
    let starter = Starter::new();
    starter.write("apis/more.yaml", "- tenant: acme\n  name: more\n  classification:\n");
    assert_has(&starter.run("validate").out, "apis/more.yaml:3: error: `classification` has no");
}

// Were these errors, a reload would keep the grant that the operator has just taken away.
#[test]
fn commenting_out_the_last_grant_takes_it_away() {
    let search = "--tool acme:crm:search_customers";
    let starter = Starter::edited("  - {id: sub-1", "  # - {id: sub-1");
    assert_eq!(starter.verdict(&format!("{SUPPORT} {search}")), "subscription_missing");
    starter.edit("  - client_id: support-bot\n    tenant: acme\n    tools:", "#");
    assert_eq!(starter.verdict(&format!("{BOT} {search}")), "agent_unregistered");
    starter.edit("", "released_agents:\nattesters:\n");
    assert_eq!(starter.verdict(&format!("{BOT} {search}")), "agent_unregistered");
}

#[test]
fn null_is_data_in_a_schema_and_a_bare_tool_is_a_write() {
    let starter = Starter::edited(EFFECT, "{input_schema: {properties: {id: {default: null}}}}");
    starter.edit("search_customers: {effect: read}", "search_customers:");
    let report = starter.explain(&format!("{BOT} --tool acme:crm:search_customers"), &[]);
    assert_has(&report["steps"][1].to_string(), "acme:crm:search_customers (write) is allowed");
}

#[test]
fn a_name_that_looks_like_a_number_keeps_its_spelling() {
    for name in ["00123", "1e3", "0x10", "1.10", "no"] {
        let starter = Starter::edited("client_id: support-bot", &format!("client_id: {name}"));
        let admin = format!("--client {name} --role stoa.admin --tool acme:crm:export_customers");
        assert_eq!(starter.verdict(&admin), "not_whitelisted", "{name}");
    }
}

#[test]
fn one_run_lists_every_error_of_form() {
    let starter = Starter::edited("  admin:", "  porthole:");
    starter.edit("public: [\"GET /healthz\"]", "public: GET /healthz");
    starter.edit("send_email: {effect: write}", "send_email: {efect: wirte, colour: red}");
    starter.edit("client_id: support-bot", "id: support-bot");
    starter.edit("effects: [read]", "effects: ");
    starter.edit("rego: [policy]", "rego: policy");
    starter.edit("", "trusted_hops: many\n");
    let mut lines: Vec<_> = starter.errors().iter().map(|(line, _)| *line).collect();
    let email = starter.line_of("send_email");
    assert_eq!(lines.iter().filter(|&&line| line == email).count(), 3, "{:?}", starter.errors());
    lines.dedup();
    let blamed =
        ["porthole", "public", "send_email", "id: supp", "tenant: acme", "effects", "rego", "many"];
    assert_eq!(lines, blamed.map(|piece| starter.line_of(piece)), "{:?}", starter.errors());
}

#[test]
fn one_run_lists_every_error_of_meaning() {
    let starter = Starter::edited("dev/jwks.json", "missing.json");
    starter.edit("url: http://", "url: ");
    starter.edit(r#"api: "acme:crm""#, r#"api: "acme:gone""#);
    starter.edit("audit:", "audti:");
    let mut lines: Vec<_> = starter.errors().iter().map(|(line, _)| *line).collect();
    lines.sort_unstable();
    assert_eq!(
        lines,
        ["missing.json", "url: localhost", "gone", "audti"].map(|piece| starter.line_of(piece))
    );
}

#[test]
fn a_config_cut_off_or_missing_a_line_never_panics() {
    let starter = Starter::new();
    let config = starter.read(CONFIG);
    let cut = (0..config.len()).step_by(23).map(|end| config[..end].to_owned());
    let holed = config.lines().map(|line| config.replacen(line, "", 1));
    let odd = ["- a", "? [a]\n: b", "a: &a [*a]", "é: {é: [é,", "{a, b}", "${"].map(str::to_owned);
    for text in cut.chain(holed).chain(odd).chain(["[".repeat(5000)]) {
        starter.write(CONFIG, &text);
        let output = starter.run("validate --json");
        let report = output.json();
        assert_eq!(output.code, i32::from(report["valid"] == false), "{text}");
        assert!(output.code == 0 || report["problems"][0].is_object(), "{text}");
    }
}

#[test]
fn a_warning_fails_only_a_strict_run() {
    let starter = Starter::edited("acme:billing:refund", "acme:billing:refnud");
    assert_has(&starter.run("validate").succeeded(), "did you mean `acme:billing:refund`?");
    assert_eq!(starter.run("validate --strict").code, 1);
}
