//! Listeners: encryption off loopback, failures, and the log messages that peers cause.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::process::{Sidecar, toolgate};
use crate::support::servers::Authority;
use crate::support::{Draft, World, eventually};

/// Runs `validate`, which binds nothing, and returns its output if the config is invalid.
fn get_load_error(world: &World) -> Option<String> {
    let output = toolgate(world.dir.path(), "validate", &[]);
    (output.code != 0).then(|| output.out + &output.err)
}

/// Writes a server certificate, and returns a TLS section that names it.
fn write_certificate(world: &World) -> Value {
    let certificate = Authority::new().issue("localhost");
    world.write("server.pem", certificate.pem);
    world.write("server.key", certificate.key_pem);
    json!({"cert": "server.pem", "key": "server.key"})
}

#[test]
fn ext_authz_off_loopback_needs_tls_or_an_opt_out() {
    for address in ["0.0.0.0:9191", "[::]:9191", "192.0.2.7:9191"] {
        let mut world = World::new();
        world.set("/listen", json!({"ext_authz": address}));
        assert!(get_load_error(&world).unwrap().contains("`listen.ext_authz_allow_http: true`"));
        world.set("/listen", json!({"ext_authz_allow_http": true}));
        assert_eq!(get_load_error(&world), None);
        let tls = write_certificate(&world);
        world.set("/listen", json!({"ext_authz_allow_http": null, "ext_authz_tls": tls}));
        assert_eq!(get_load_error(&world), None);
    }
    for address in ["localhost:9191", "127.0.0.2:9191", "[::1]:9191", "unix:gate.sock"] {
        let mut world = World::new();
        world.set("/listen", json!({"ext_authz": address}));
        assert_eq!(get_load_error(&world), None, "{address}");
    }
}

#[test]
fn proxy_off_loopback_needs_an_https_url_or_an_opt_out() {
    let mut world = World::new();
    world.set("/listen", json!({"proxy": "0.0.0.0:8080"}));
    for url in ["https://mcp.test/mcp", "http://localhost:8080/mcp"] {
        world.set("/servers/0", json!({"url": url, "upstream": "http://app.test:3000"}));
        assert_eq!(get_load_error(&world), None, "{url}");
    }
    world.set("/servers/0", json!({"url": "http://mcp.test/mcp"}));
    assert!(get_load_error(&world).unwrap().contains("`listen.proxy_allow_http: true`"));
    world.set("/listen", json!({"proxy_allow_http": true}));
    assert_eq!(get_load_error(&world), None);
}

#[test]
fn keep_token_needs_an_encrypted_upstream_or_an_opt_out() {
    let mut world = World::new();
    world.set("/listen", json!({"proxy": "127.0.0.1:8080"}));
    world.set("/servers/0", json!({"keep_token": true, "upstream": "http://127.0.0.1:3000"}));
    assert_eq!(get_load_error(&world), None);
    world.set("/servers/0", json!({"upstream": "http://app.test:3000"}));
    assert!(get_load_error(&world).unwrap().contains("`proxy.upstream_allow_http: true`"));
    world.set("", json!({"proxy": {"upstream_allow_http": true}}));
    assert_eq!(get_load_error(&world), None);
}

#[tokio::test]
async fn failed_handshakes_do_not_suppress_other_warnings() {
    let mut world = World::new();
    let tls = write_certificate(&world);
    world.set("/listen", json!({"proxy": "127.0.0.1:0"})).set("", json!({"tls": tls}));
    let sidecar = Sidecar::start(&world, &[]).await;
    let send_invalid_bytes = async |address: SocketAddr| {
        let mut socket = TcpStream::connect(address).await.unwrap();
        socket.write_all(&[b'x'; 64]).await.unwrap();
        drop(socket.read_to_end(&mut Vec::new()).await);
    };
    for _ in 0..5 {
        for _ in 0..20 {
            send_invalid_bytes(sidecar.proxy.unwrap()).await;
        }
        send_invalid_bytes(sidecar.ext_authz.parse().unwrap()).await;
    }
    let count_warnings = || world.read("toolgate.err").matches("is not HTTP/2").count();
    eventually("every warning is logged", async || count_warnings() == 5).await;
}

/// Shuts down the listening socket of the test's own child process, so that `accept` fails.
fn break_listener(sidecar: &Sidecar, address: SocketAddr) {
    let process = pidfd_open(Pid::from_child(&sidecar.process.0), PidfdFlags::empty()).unwrap();
    let duplicate = |number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok();
    let mut sockets =
        (3..128).filter_map(duplicate).map(<std::net::TcpStream as From<OwnedFd>>::from);
    let listener = sockets.find(|socket| {
        socket.local_addr().is_ok_and(|local| local == address) && socket.peer_addr().is_err()
    });
    listener.unwrap().shutdown(std::net::Shutdown::Read).unwrap();
}

#[tokio::test]
async fn a_failed_listener_makes_the_process_unready_and_then_exit() {
    for name in ["ext_authz", "proxy", "portal"] {
        let mut world = enable_portal(World::new());
        world.set("/listen", json!({"drain_delay": "5s"}));
        let mut deployment = Deployment::start(world, Frontend::Proxy).await;
        assert_eq!(deployment.send(Draft::agent()).await.reason(), "forwarded");
        let sidecar = &mut deployment.sidecar;
        let address = match name {
            "ext_authz" => sidecar.ext_authz.parse().ok(),
            "proxy" => sidecar.proxy,
            _ => sidecar.portal,
        };
        break_listener(sidecar, address.unwrap());
        eventually("it is not ready", async || sidecar.get("/readyz").await.0 == 503).await;
        assert!(!sidecar.process.exit().await.success());
        assert!(deployment.read_log().contains(&format!("the {name} listener stopped")));
    }
}
