//! Bundles signed by the real `opa build` and `opa sign`.

use serde_json::json;

use crate::fixtures::*;
use crate::local::{assert_limit, assert_rejected};
use crate::support::{Gateway, World};

/// Returns a config that requires the key `signer`, and the sources of a bundle.
fn create_signed_world(location: &str) -> World {
    let mut world = create_bundle_world(location);
    world.set("/policy", json!({"bundle_key_file": "signer.pem"}));
    write_key_pair(&world, "signer", &rcgen::PKCS_ECDSA_P256_SHA256);
    write_sources(&world, "r1", 50);
    world
}

const SIGNING_FLAGS: &str = "--signing-key signer.key --signing-alg ES256";

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn every_public_key_algorithm_verifies() {
    let world = create_signed_world("bundle.tar.gz");
    let rsa_algorithms = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"];
    for (key_type, algorithms) in [
        (&rcgen::PKCS_RSA_SHA256, &rsa_algorithms[..]),
        (&rcgen::PKCS_ECDSA_P256_SHA256, &["ES256"]),
        (&rcgen::PKCS_ECDSA_P384_SHA384, &["ES384"]),
        (&rcgen::PKCS_ECDSA_P521_SHA512, &["ES512"]),
        (&rcgen::PKCS_ED25519, &["EdDSA"]),
    ] {
        write_key_pair(&world, "signer", key_type);
        for algorithm in algorithms {
            run_opa(
                &world,
                &format!("build -b src --signing-key signer.key --signing-alg {algorithm}"),
            );
            assert_eq!(world.problems(), "", "{algorithm}");
        }
    }
    assert_limit(&Gateway::new(world), 50).await;
}

#[test]
#[ignore = "needs OPA: run tests/run"]
fn hmac_needs_a_secret_file_and_never_accepts_the_public_key() {
    let mut world = create_signed_world("bundle.tar.gz");
    run_opa(&world, "build -b src --signing-key signer.pem --signing-alg HS256");
    assert_rejected(&world, "`HS256` does not match the configured key");

    world.set("/policy", json!({"bundle_key_file": null, "bundle_secret_file": "hmac.txt"}));
    world.write("hmac.txt", "correct-secret\n");
    for key in ["hmac.txt", "correct-secret"] {
        run_opa(&world, &format!("build -b src --signing-key {key} --signing-alg HS512"));
        assert_eq!(world.problems(), "", "{key}");
    }
    run_opa(&world, "build -b src --signing-key other-secret --signing-alg HS512");
    assert_rejected(&world, "not made with the configured key");
}

#[test]
#[ignore = "needs OPA: run tests/run"]
fn data_digest_agrees_with_opa_on_escapes_numbers_and_many_files() {
    let world = create_signed_world("bundle.tar.gz");
    let data = r#"{"z": [1.50, 1e2, -0, 12345678901234567890123], "\uffff": {}, "\ud83d\ude00": [],
        "a": "<&>\u2028\u2029\u007f\u0001\b\f\n\t\"\\\/é", "B": null}"#;
    world.write("src/limits/awkward/data.json", data);
    for index in 0..300 {
        world.write(&format!("src/toolgate/{index}.rego"), format!("package toolgate.p{index}\n"));
    }
    run_opa(&world, &format!("build -b src {SIGNING_FLAGS}"));
    assert_eq!(world.problems(), "");
}

#[test]
#[ignore = "needs OPA: run tests/run"]
fn any_change_to_a_signed_archive_is_rejected() {
    let mut world = create_signed_world("bundle.tar.gz");
    world.write(
        "src/toolgate/extra.rego",
        "package toolgate\ndeny contains \"no\" if input.arguments.x\n",
    );
    run_opa(&world, &format!("build -b src {SIGNING_FLAGS}"));
    let signed = unpack(&std::fs::read(world.path("bundle.tar.gz")).unwrap());
    let find_name = |suffix| &signed.iter().find(|(name, _)| name.ends_with(suffix)).unwrap().0;
    let change = |name: &str, contents: &str| set_entry(signed.clone(), name, contents);
    let remove =
        |suffix| signed.iter().filter(|(name, _)| !name.ends_with(suffix)).cloned().collect();
    for (entries, expected) in [
        (remove(".signatures.json"), "a key is set, but the bundle has no `.signatures.json`"),
        (remove("extra.rego"), "extra.rego` is covered by the signature, but missing"),
        (remove(".manifest"), "`.manifest` is covered by the signature, but missing"),
        (
            change(find_name("extra.rego"), "package toolgate"),
            "extra.rego` does not match its digest",
        ),
        (change("/data.json", r#"{"limits":{"refund":{"max":51}}}"#), "`data.json` does not match"),
        (change("/.manifest", r#"{"revision": "r2"}"#), "`.manifest` does not match"),
        (change("/new.rego", "package toolgate"), "`new.rego` is not covered"),
        (change("/.signatures.json", r#"{"signatures": []}"#), "exactly one JWT"),
        (
            change("/.signatures.json", r#"{"signatures": ["eyJhbGciOiJub25lIn0.e30."]}"#),
            "`none` does not match",
        ),
    ] {
        world.write("bundle.tar.gz", pack(&entries));
        assert_rejected(&world, expected);
    }

    world.write(
        "bundle.tar.gz",
        pack(&change("/data.json", r#"{ "limits": {"refund": {"max": 50}} }"#)),
    );
    assert_eq!(world.problems(), "");
    write_key_pair(&world, "signer", &rcgen::PKCS_ECDSA_P256_SHA256);
    assert_rejected(&world, "not made with the configured key");
    assert_rejected(
        world.set("/policy", json!({"bundle_key_file": "signer.key"})),
        "expected a PEM `PUBLIC KEY`",
    );
    let problems = world.set("/policy", json!({"bundle_key_file": null})).problems();
    assert!(problems.contains("warning: the bundle's signature is not verified"), "{problems}");
}

#[test]
#[ignore = "needs OPA: run tests/run"]
fn scope_must_match() {
    let mut world = create_signed_world("bundle.tar.gz");
    world.write("claims.json", r#"{"scope": "staging"}"#);
    run_opa(&world, &format!("build -b src {SIGNING_FLAGS} --claims-file claims.json"));
    assert_rejected(&world, "scope is `staging`");
    assert_rejected(
        world.set("/policy", json!({"bundle_scope": "production"})),
        "scope is `staging`",
    );
    assert_eq!(world.set("/policy", json!({"bundle_scope": "staging"})).problems(), "");
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn directory_signed_by_opa_sign_verifies_however_its_path_was_typed() {
    let world = create_signed_world("src");
    world.write("src/README.md", "Limits.");
    world.write("src/.gitignore", "*.key");
    world.write(
        "src/limits/other/data.yaml",
        "# A comment.\nb: [1.50, 2, \"no\", 2.0]\na: {x: ~}\n",
    );
    let absolute_path = world.path("src").display().to_string();
    for path in ["src", "./src/", &absolute_path] {
        run_opa(&world, &format!("sign -b {path} -o src {SIGNING_FLAGS}"));
        assert_eq!(world.problems(), "", "{path}");
    }
    let mut command = crate::support::peers::opa();
    command
        .current_dir(world.path("src"))
        .args("sign -b . --signing-key ../signer.key --signing-alg ES256".split(' '));
    crate::support::process::run(&mut command).succeeded();

    let gateway = Gateway::new(world);
    assert_limit(&gateway, 50).await;
    gateway.world.write("src/limits/other/data.yaml", "b: []\n");
    assert_rejected(&gateway.world, "data.yaml` does not match its digest");
}
