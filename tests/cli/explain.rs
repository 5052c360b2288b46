use std::fs;

use serde_json::json;

use crate::starter::{BOT, SUPPORT, Starter, assert_has, each, text};

const SEARCH: &str = "--tool acme:crm:search_customers";

#[test]
fn it_shows_each_step_up_to_the_one_that_decides() {
    let starter = Starter::edited("stoa_list_tools]", "acme:crm:delete_customer]");
    let all = ["identify", "entitle", "policy", "approve"];
    for (call, steps, reason, detail) in [
        (format!("{SEARCH} --binding none"), 1, "token_unbound", "bound"),
        ("--tool acme:crm:send_email".into(), 2, "not_whitelisted", "whitelist"),
        (
            r#"--tool acme:billing:refund --arguments {"amount":9000}"#.into(),
            3,
            "policy_denied",
            "0 to 500",
        ),
        ("--tool acme:crm:delete_customer".into(), 4, "approval_unavailable", "approval"),
    ] {
        let report = starter.explain(&format!("{BOT} {call}"), &[]);
        assert_eq!(report["reason"], reason);
        assert_eq!(each(&report["steps"], "step"), all[..steps]);
        assert_eq!(report["steps"][steps - 1]["passed"], false);
        assert_has(&text(&report["steps"][steps - 1]["detail"]), detail);
    }
    let allowed = starter.run(&format!("explain {SUPPORT} {SEARCH} --input")).succeeded();
    for piece in [r#""tenant": "acme""#, "by the persona stoa.consumer", "verdict: allow"] {
        assert_has(&allowed, piece);
    }
}

#[test]
fn a_suggested_entry_can_be_pasted_in() {
    let one_issuer = "jwks_file: dev/jwks.json";
    let two_issuers = "jwks_file: dev/jwks.json\n    tenants: [acme]\n  - {issuer: other, jwks_file: dev/jwks.json, tenants: [beta]}";
    for issuers in [one_issuer, two_issuers] {
        for (caller, section) in [
            ("--client @new,bot --role stoa.agent", "agents"),
            ("--subject [ada] --role stoa.consumer --tenant acme", "subscriptions"),
        ] {
            let starter = Starter::edited(one_issuer, issuers);
            starter.edit("support-bot", "support-bot\n    issuer: https://dev.toolgate.invalid");
            let call = format!("{caller} --tool acme:crm:send_email");
            let remedy = text(&starter.explain(&call, &[])["remedy"]);
            assert_has(&remedy, &format!("add to `{section}`"));
            let entry = &remedy[remedy.find('{').unwrap()..=remedy.rfind('}').unwrap()];
            starter.edit(&format!("\n{section}:"), &format!("\n{section}:\n  - {entry}"));
            assert_eq!(starter.verdict(&call), "allow", "{remedy}");
        }
    }
}

#[test]
fn a_suggested_change_to_the_config_allows_the_call() {
    let (keys, list) = ("dev/jwks.json", "stoa_list_tools]");
    let no_tenant = format!("--role stoa.consumer --team support {SEARCH}");
    for (call, suggested, changes) in [
        (
            format!("{BOT} --tool acme:crm:send_email"),
            r#"add "acme:crm:send_email" to the `tools` of the agent `support-bot`"#,
            &[(list, r#""acme:crm:send_email"]"#)][..],
        ),
        (
            format!("{BOT} --tool acme:crm:delete_customer"),
            r#"add "acme:crm:delete_customer" to the `tools`"#,
            &[(list, "acme:crm:delete_customer]"), ("effect: destructive", "effect: write")],
        ),
        (
            format!("{BOT} {SEARCH} --binding none"),
            "set `binding: optional` on its agent",
            &[("support-bot", "support-bot\n    binding: optional")],
        ),
        (
            format!("--client support-bot --subject svc {SEARCH}"),
            "set `subject` on the agent `support-bot`",
            &[("support-bot", "support-bot\n    subject: svc")],
        ),
        (no_tenant, "`default_tenant`", &[(keys, "dev/jwks.json\n    default_tenant: acme")]),
    ] {
        let starter = Starter::new();
        assert_has(&text(&starter.explain(&call, &[])["remedy"]), suggested);
        changes.iter().for_each(|(old, new)| starter.edit(old, new));
        assert_eq!(starter.verdict(&call), "allow", "{call}");
    }
}

#[test]
fn a_suggested_change_to_the_caller_allows_the_call() {
    let starter = Starter::new();
    let owner = format!("--role stoa.product_owner --tenant acme {SEARCH}");
    for (call, suggested, more) in [
        (owner, "the team `sales`", "--team sales"),
        (
            format!("{SUPPORT} --tool stoa_list_apis"),
            "`stoa:catalog:read`",
            "--scope stoa:catalog:read",
        ),
        (format!("--tenant acme --team support {SEARCH}"), "stoa.consumer", "--role stoa.consumer"),
    ] {
        assert_has(&text(&starter.explain(&call, &[])["remedy"]), suggested);
        assert_eq!(starter.verdict(&format!("{call} {more}")), "allow");
    }
    let misspelt = starter.explain(&format!("{BOT} --tool acme:crm:serch_customers"), &[]);
    assert_has(&text(&misspelt["remedy"]), "did you mean `acme:crm:search_customers`?");
}

#[test]
fn a_refusal_that_is_not_enforced_shows_as_allowed() {
    for (old, new) in
        [("", "tenants: {acme: {mode: shadow}}"), ("public:", "mode: observe\n    public:")]
    {
        let call = format!("{BOT} --tool acme:crm:send_email");
        let report = Starter::edited(old, new).explain(&call, &[]);
        assert_eq!(
            [&report["allowed"], &report["reason"]],
            [&json!(true), &json!("not_whitelisted")]
        );
    }
}

#[test]
fn a_rest_call_gets_what_the_gate_would_give() {
    let server = "servers:\n  - {url: 'http://localhost/crm', protocol: rest, api: 'acme:crm', mode: observe, public: [GET /crm/status]}";
    let starter = Starter::edited("servers:", server);
    starter.edit("search_customers: {effect: read}", "search_customers: {route: GET /people}");
    for (request, allowed, reason) in [
        ("get /people?name=Ada", true, None),
        ("GET /status", true, None),
        ("POST /people", true, Some("tool_unknown")),
        ("GET /a/../people", false, Some("path_ambiguous")),
    ] {
        let report = starter.explain(BOT, &["--request", request]);
        assert_eq!(
            [&report["allowed"], &report["reason"]],
            [&json!(allowed), &json!(reason)],
            "{request}"
        );
    }
}

#[test]
fn it_takes_a_caller_from_a_token() {
    let starter = Starter::new();
    for (flags, verdict) in [
        ("--dpop-key dev/agent.key", "allow"),
        ("--dpop-key dev/agent.key --ttl 1h", "token_lifetime_too_long"),
        ("--audience https://elsewhere.test", "token_audience_mismatch"),
    ] {
        let token = starter.run(&format!("token {BOT} {flags}")).succeeded();
        assert_eq!(starter.verdict(&format!("{SEARCH} --token {token}")), verdict);
    }
}

#[test]
fn a_wrong_question_is_an_error_and_no_verdict() {
    let starter = Starter::new();
    for (question, said) in [
        (String::new(), "name one of"),
        (format!("{SEARCH} --prompt p"), "name one of"),
        (format!("{SEARCH} --arguments {{"), "not valid JSON"),
        (format!("{SEARCH} --time noon"), "not a time"),
        (format!("{SEARCH} --server http://other.test"), "not in `servers`"),
        (format!("{SEARCH} --token abc"), "not a JWT"),
    ] {
        let output = starter.run(&format!("explain {question}"));
        assert_eq!((output.code, &*output.out), (1, ""));
        assert_has(&output.err, said);
    }
}

#[test]
fn commands_that_only_ask_write_nothing() {
    let starter = Starter::new();
    let files = || fs::read_dir(starter.path()).unwrap().count();
    let before = files();
    for command in [&format!("explain {BOT} {SEARCH}"), "test", "tools", "validate", "token"] {
        starter.run(command).succeeded();
        assert_eq!(files(), before, "{command}");
    }
}
