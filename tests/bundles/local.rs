//! Bundles in a file or a directory.

use serde_json::json;
use tar::EntryType;

use crate::fixtures::*;
use crate::support::{Gateway, World};

pub async fn assert_limit(gateway: &Gateway, max_amount: u32) {
    assert_eq!(gateway.reason(build_refund_of(max_amount)).await, "forwarded");
    assert_eq!(gateway.reason(build_refund_of(max_amount + 1)).await, "policy_denied");
}

#[track_caller]
pub fn assert_rejected(world: &World, expected: &str) {
    let problems = world.problems();
    assert!(
        problems.contains("error: ") && problems.contains(expected),
        "expected `{expected}` in: {problems}"
    );
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn bundle_built_by_opa_decides_and_its_revision_is_audited() {
    for flags in [
        "-b src",
        "-b src -r r1 -O1 -e toolgate/allow -e toolgate/deny",
        "-b src -r r1",
        "src -r r1",
    ] {
        let world = create_bundle_world("bundle.tar.gz");
        write_sources(&world, "r1", 50);
        run_opa(&world, &format!("build {flags}"));
        assert_eq!(world.problems(), "", "{flags}");
        let gateway = Gateway::new(world);
        assert_limit(&gateway, 50).await;
        assert_eq!(
            gateway.reason(build_refund_of(1).without("authorization")).await,
            "token_missing"
        );
        let (world, _) = gateway.stop().await;
        let decisions = world.audit().into_iter().filter(|line| line["decision"].is_string());
        let revisions: Vec<_> = decisions.map(|line| line["bundle_revision"].clone()).collect();
        assert_eq!(revisions, ["r1"; 3], "{flags}");
    }
}

#[test]
#[ignore = "needs OPA: run tests/run"]
fn bundle_without_data_or_with_wasm_loads() {
    let world = create_bundle_world("bundle.tar.gz");
    world.write(
        "src/main.rego",
        "# METADATA\n# entrypoint: true\npackage toolgate\n\nimport rego.v1\n\nallow := true\n",
    );
    for flags in ["-b src", "-b src -t plan", "-b src -t wasm"] {
        run_opa(&world, &format!("build {flags}"));
        assert_eq!(world.problems(), "", "{flags}");
    }
}

#[tokio::test]
async fn directory_mounts_nested_data_and_reloads() {
    let world = create_bundle_world("src");
    write_sources(&world, "r1", 50);
    world.write("src/README.md", [0xff, 0xfe, 0xfd]);
    world.write("src/toolgate/main_test.rego", "package toolgate\ntest_nothing if false\n");
    let gateway = Gateway::new(world);
    assert_limit(&gateway, 50).await;

    std::fs::remove_file(gateway.world.path("src/limits/refund/data.json")).unwrap();
    gateway.world.write("src/limits/data.yaml", "\u{feff}refund:\r\n  max: 70\r\n");
    gateway.reload();
    assert_limit(&gateway, 70).await;
}

#[tokio::test]
async fn archive_written_by_tar_loads_without_a_manifest() {
    let world = create_bundle_world("bundle.tar.gz");
    let entries = vec![
        ("./main.rego".into(), LIMIT_POLICY.into()),
        ("./._main.rego".into(), vec![0, 5, 22, 7]),
        ("./limits/refund/max/data.json".into(), "50".into()),
    ];
    let directory = build_header("./limits/", 0, EntryType::Directory);
    world.write(
        "bundle.tar.gz",
        pack_with(&entries, |builder| builder.append(&directory, &[][..]).unwrap()),
    );
    let gateway = Gateway::new(world);
    assert_limit(&gateway, 50).await;
    let revision = gateway.gate.snapshot().policy.as_ref().unwrap().bundle_revision();
    assert_eq!(revision.unwrap().len(), 12);
}

#[test]
fn archive_truncated_at_any_length_is_rejected() {
    let (world, archive) = (create_bundle_world("bundle.tar.gz"), pack(&build_entries("r1", 50)));
    for length in (2..archive.len()).step_by(7).chain(archive.len() - 9..archive.len()) {
        world.write("bundle.tar.gz", &archive[..length]);
        assert_rejected(&world, "truncated or corrupt");
    }
}

#[test]
fn invalid_archive_is_rejected_with_the_cause() {
    let world = create_bundle_world("bundle.tar.gz");
    assert_rejected(&world, "cannot read `bundle.tar.gz`");
    let valid = || build_entries("r1", 50);
    let pack_entry = |name, contents: &str| pack(&set_entry(valid(), name, contents));
    let pack_header = |name, size, kind| {
        pack_with(&valid(), |builder| {
            builder.append(&build_header(name, size, kind), &[][..]).unwrap()
        })
    };
    let mut flipped = pack(&valid());
    let checksum_index = flipped.len() - 8;
    flipped[checksum_index] ^= 1;
    for (archive, expected) in [
        (Vec::new(), "expected a gzip-compressed tar archive"),
        ("<html>Sign in</html>".into(), "expected a gzip-compressed tar archive"),
        (flipped, "truncated or corrupt"),
        (
            pack_entry("../other.rego", "package toolgate"),
            "`../other.rego` is outside the bundle's root",
        ),
        (pack_entry("/a/../../data.json", "{}"), "outside the bundle's root"),
        (pack_entry("..\\other.rego", "package toolgate"), "outside the bundle's root"),
        (pack_header("link.rego", 0, EntryType::Symlink), "`link.rego` is not a regular file"),
        (pack_header("link.rego", 0, EntryType::Link), "`link.rego` is not a regular file"),
        (pack_header("large", 1 << 40, EntryType::Regular), "the unpacked size exceeds"),
        (pack_header("short.rego", 1 << 20, EntryType::Regular), "truncated or corrupt"),
        (pack_entry("./main.rego", "package toolgate"), "`main.rego` occurs more than once"),
        (pack_entry("/a/.manifest", "{}"), "`.manifest` occurs more than once"),
        (pack_entry("/.manifest", "{"), "`.manifest` cannot be parsed"),
        (pack_entry("/.manifest", r#"{"roots": ["a", "b", "a/b"]}"#), "`a` and `a/b` overlap"),
        (
            pack_entry("/.manifest", r#"{"roots": ["limits", "tool"]}"#),
            "`main.rego` defines `data.toolgate`",
        ),
        (
            pack_entry("/.manifest", r#"{"roots": ["limits/other", "toolgate"]}"#),
            "defines `data.limits.refund`",
        ),
        (pack_entry("/other/data.yaml", "a: 1"), "`other/data.yaml` defines `data.other`"),
        (pack_entry("/patch.json", "{}"), "`patch.json` is not supported"),
        (pack_entry("/main.rego", "package toolgate\nallow if {"), "bundle.tar.gz/main.rego:"),
        (pack(&valid()[..2].to_vec()), "no `.rego` file"),
    ] {
        world.write("bundle.tar.gz", archive);
        assert_rejected(&world, expected);
    }
}

#[test]
fn archive_that_is_oversized_only_in_total_is_rejected() {
    let mut world = create_bundle_world("bundle.tar.gz");
    world.set("", json!({"memory_limit_mib": 64}));
    let entries = (0..9).map(|index| (format!("padding-{index}"), vec![0; 1 << 20]));
    world.write("bundle.tar.gz", pack(&entries.chain(build_entries("r1", 50)).collect()));
    assert_rejected(&world, "the unpacked size exceeds 8 MiB");
}

#[test]
fn conflicting_or_ineffective_keys_are_errors() {
    for (changes, expected) in [
        (json!({"rego": ["policy.rego"]}), "needs either"),
        (json!({"data": ["data.json"]}), "needs either"),
        (json!({"opa": "http://127.0.0.1:1"}), "needs either"),
        (
            json!({"bundle": null, "rego": ["policy.rego"], "bundle_key_file": "a"}),
            "require `bundle`",
        ),
        (json!({"bundle_key_file": "a", "bundle_secret_file": "b"}), "not both"),
        (json!({"bundle_scope": "write"}), "`bundle_scope` requires"),
        (json!({"bundle": "oci://registry.test/policy"}), "must start with `https://`"),
        (json!({"bundle": "http://bundles.test/b.tar.gz"}), "`bundle_allow_http: true`"),
    ] {
        assert_rejected(create_bundle_world("src").set("/policy", changes), expected);
    }
}
