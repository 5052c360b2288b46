//! The `store` section, and that no message shows its password.

use std::net::TcpListener;

use serde_json::json;

use crate::support::process::toolgate;
use crate::support::servers::Authority;
use crate::support::{CONFIG, World};

fn problems(world: &World, store: &str) -> String {
    world.write("toolgate.yaml", format!("{CONFIG}store: {store}\n"));
    world.problems()
}

fn with_files() -> World {
    let (world, authority) = (World::new(), Authority::new());
    let client = authority.issue("client");
    world.write("ca.pem", authority.pem());
    world.write("client.pem", client.pem);
    world.write("client.key", client.key_pem);
    world.write("password", "hunter2\n");
    world.write("empty", "\n");
    world
}

#[test]
fn a_url_or_a_mapping_is_taken() {
    let world = with_files();
    let plain = problems(&World::new(), "rediss://valkey:6379");
    assert!(!plain.contains("error") && !plain.contains("store"), "{plain}");
    for store in [
        "valkeys://valkey",
        "valkey://localhost",
        "redis://127.0.0.2",
        "redis://[::1]",
        "rediss://me:hunter2%2F@[::1]:1/15",
        "{url: 'redis://me@valkey', allow_plaintext: true, password_file: password, cluster: true, prefix: 'a:b', timeout: 1s}",
        "{url: 'rediss://valkey', ca_file: ca.pem, cert: client.pem, key: client.key}",
    ] {
        assert_eq!(problems(&world, store), plain, "{store}");
        assert!(world.snapshot().settings.store.is_shared());
    }
    assert!(!World::new().snapshot().settings.store.is_shared());
}

#[test]
fn a_slip_is_named_with_its_line_and_without_the_password() {
    let world = with_files();
    for (store, cause) in [
        ("''", "cannot be read"),
        ("", "has no value"),
        ("valkey:6379", "write it like `rediss://valkey:6379`"),
        ("hunter2:x@valkey:6379", "must start with `redis://`"),
        ("http://:hunter2@valkey", "must start with `redis://`"),
        ("redis://:hunter2/x@valkey", "percent-encoded"),
        ("redis://me:1/hunter2@valkey", "no database number"),
        ("redis://:hunter2@valkey:99999", "invalid port"),
        ("redis://:hunter2@", "cannot be read"),
        ("redis://hunter2@valkey", "a user and no password"),
        ("redis://valkey?password=hunter2", "takes no `?`"),
        ("rediss://valkey#insecure", "takes no `?`"),
        ("redis://:hunter2@valkey", "allow_plaintext: true"),
        ("{url: 'valkey://10.0.0.1', cluster: true}", "allow_plaintext: true"),
        ("redis://127.0.0.1.example.com", "allow_plaintext: true"),
        ("redis://a,b", "takes one host"),
        ("['redis://:hunter2@valkey']", "a URL such as"),
        ("{url: ['redis://:hunter2@valkey']}", "`url`"),
        ("{cluster: true}", "`url`"),
        ("{url: 'redis://:hunter2@valkey', clustre: true}", "`cluster`"),
        ("{url: 'redis://valkey', password: hunter2}", "unknown key `password`"),
        ("{url: 'redis://:hunter2@valkey', password_file: password}", "keep one"),
        ("{url: 'redis://valkey', password_file: empty}", "is empty"),
        ("{url: 'redis://valkey', password_file: absent}", "cannot read"),
        ("{url: 'redis://valkey/1', cluster: true}", "takes no database"),
        ("{url: 'redis://valkey', prefix: '{a}'}", "`prefix` takes"),
        ("{url: 'redis://valkey', timeout: 0s}", "not a duration"),
        ("{url: 'redis://valkey', ca_file: ca.pem}", "`rediss://`"),
        ("{url: 'rediss://valkey', ca_file: password}", "no PEM certificate"),
        ("{url: 'rediss://valkey', cert: client.pem}", "set both"),
        ("{url: 'rediss://valkey', cert: client.pem, key: password}", "private key"),
    ] {
        let problems = problems(&world, store);
        let place = format!("toolgate.yaml:{}: error", CONFIG.lines().count() + 1);
        let is_named = |line: &str| line.starts_with(&place) && line.contains(cause);
        assert!(problems.lines().any(is_named), "{store}: {problems}");
        assert!(!problems.contains("hunter2"), "{problems}");
    }
}

#[test]
fn validate_does_not_connect() {
    let (mut world, listener) = (World::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    world.set("", json!({"store": format!("redis://:hunter2@{}", listener.local_addr().unwrap())}));
    for flags in ["validate", "validate --json"] {
        let output = toolgate(world.dir.path(), flags, &[]);
        assert!(!output.err.contains("hunter2") && !output.succeeded().contains("hunter2"));
    }
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}
