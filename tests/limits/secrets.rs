//! Secrets, certificates and keys, as people save them.

use serde_json::json;
use toolgate::audit::ChainKey;
use toolgate::base::files::one_secret;
use toolgate::base::tls::{certificates, private_key};

use crate::support::World;
use crate::support::servers::Authority;

/// Each of these leaves a file's meaning as it was.
const HARMLESS: [fn(&str) -> String; 4] = [
    |text| text.replace('\n', "\r\n"),
    |text| text.replace('\n', "  \n"),
    |text| format!("\n{text}\n\n"),
    |text| text.trim_end().into(),
];

#[test]
fn white_space_and_line_ends_change_no_secret_key_or_certificate() {
    let (authority, other) = (Authority::new(), Authority::new());
    let (bundle, key) = (authority.pem() + &other.pem(), authority.issue("a").key_pem);
    let wrapped = format!("{}\n{}\n", "a".repeat(64), "b".repeat(24));
    for save in HARMLESS {
        assert_eq!(one_secret(&save("open sesame\n")).unwrap(), "open sesame");
        assert!(ChainKey::new(&save(&wrapped)) == ChainKey::new(&wrapped));
        assert_eq!(certificates(&save(&bundle)).unwrap(), certificates(&bundle).unwrap());
        assert_eq!(private_key(&save(&key)).unwrap(), private_key(&key).unwrap());
    }
}

#[test]
fn a_certificate_in_openssls_trusted_form_is_not_passed_over() {
    let trusted = Authority::new().pem().replace(" CERTIFICATE", " TRUSTED CERTIFICATE");
    let cause = certificates(&(Authority::new().pem() + &trusted)).unwrap_err();
    assert!(cause.contains("`openssl x509`"), "{cause}");
}

#[test]
fn a_secrets_file_that_holds_more_or_less_is_named_wherever_it_is_used() {
    let client = json!({"client_id": "gate", "client_secret_file": "secret"});
    let webhook = json!({"url": "https://hooks.test", "secret_file": "secret"});
    let portal = |key: &str, value| json!({"portal": {"url": "https://gate.test", key: value}});
    for (place, section) in [
        ("/issuers/0", json!({"introspection": client})),
        ("/issuers/0", json!({"registration": {"token_file": "secret"}})),
        ("", portal("sign_in", json!([client]))),
        ("", portal("webhook", webhook)),
        ("", json!({"store": {"url": "redis://127.0.0.1", "password_file": "secret"}})),
    ] {
        let mut world = World::new();
        world.set(place, section.clone()).set("/listen", json!({"portal": "127.0.0.1:0"}));
        let secret = "x".repeat(32);
        for (text, cause) in
            [(format!("# production\n{secret}\n"), "several lines"), ("\n".into(), "is empty")]
        {
            world.write("secret", text);
            let problems = world.problems();
            assert!(
                problems.contains(cause) && !problems.contains(&secret),
                "{section}: {problems}"
            );
        }
    }
}

#[test]
fn no_certificate_of_a_bundle_is_passed_over_wherever_it_is_used() {
    let (first, second) = (Authority::new(), Authority::new().pem());
    let (server, first) = (first.issue("server"), first.pem());
    let tls = json!({"cert": "server.pem", "key": "server.key", "client_ca": "ca.pem"});
    let upstream = json!({"upstream": "https://up.test", "upstream_tls": {"ca_file": "ca.pem"}});
    for (place, section) in [
        ("/issuers/0", json!({"ca_file": "ca.pem"})),
        ("/servers/0", upstream),
        ("/policy", json!({"rego": null, "opa": "https://opa.test", "opa_ca_file": "ca.pem"})),
        ("", json!({"tls": tls})),
        ("", json!({"store": {"url": "rediss://127.0.0.1", "ca_file": "ca.pem"}})),
    ] {
        let mut world = World::new();
        world.set(place, section.clone());
        world.write("server.pem", &server.pem);
        world.write("server.key", &server.key_pem);
        for (bundle, is_whole) in [
            (format!("{first}# the next one\n{second}"), true),
            (format!("{first}\u{feff}{second}"), false),
            (format!("{first}  {second}"), false),
            (format!("{}{second}", first.trim_end()), false),
        ] {
            world.write("ca.pem", &bundle);
            let problems = world.problems();
            assert_eq!(problems.contains("error"), !is_whole, "{section}: {problems}\n{bundle}");
            assert!(is_whole || problems.contains("must start a line"), "{section}: {problems}");
        }
    }
}
