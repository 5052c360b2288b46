use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::starter::{CONFIG, Starter, assert_has};

#[test]
fn the_starter_has_no_warning_and_passes_its_tests_with_every_template() {
    let starter = Starter::new();
    let passed = || {
        starter.run("validate --strict").succeeded();
        let report = starter.run("test --json").json();
        assert_eq!(report["failed"], 0, "{report}");
        report["passed"].as_u64().unwrap()
    };
    let before = passed();
    let added = starter.run("init . --template all --json").json();
    assert_eq!(added["written"].as_array().unwrap().len(), 10);
    assert!(passed() > before);
}

#[test]
fn its_keys_are_new_private_and_ignored_by_git() {
    let (starter, other) = (Starter::new(), Starter::new());
    for key in ["dev/issuer.key", "dev/agent.key"] {
        assert_ne!(starter.read(key), other.read(key));
        let mode = fs::metadata(starter.path().join(key)).unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0);
    }
    assert_eq!(starter.read("dev/.gitignore"), "*.key\n");
}

#[test]
fn it_replaces_no_file() {
    let starter = Starter::new();
    assert_has(&starter.run("init .").err, "already has a toolgate.yaml");
    starter.write("envoy.yaml", "mine");
    fs::remove_file(starter.path().join(CONFIG)).unwrap();
    starter.run("init .").succeeded();
    assert_eq!(starter.read("envoy.yaml"), "mine");
}

#[test]
fn the_key_set_always_fits_the_key() {
    let starter = Starter::new();
    let remove =
        |names: [&str; 2]| names.map(|name| fs::remove_file(starter.path().join(name)).unwrap());
    let key_set = starter.read("dev/jwks.json");
    remove([CONFIG, "dev/jwks.json"]);
    starter.run("init .").succeeded();
    assert_eq!(starter.read("dev/jwks.json"), key_set);
    remove([CONFIG, "dev/issuer.key"]);
    assert_has(&starter.run("init .").err, "without its private key");
}
