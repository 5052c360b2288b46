//! Clients that are slow, many or large.

use futures_util::future::select_all;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::raw::{EVENTS, RESULT, Raw, assert_refusal};
use crate::rig::{Rig, VERSIONS, bob, bobs_stream, file, files};
use crate::support::{Draft, World, eventually};

/// The call with its last byte missing.
fn unfinished(draft: Draft) -> Draft {
    draft.edit(|wire| wire.body.truncate(wire.body.len() - 1))
}

#[tokio::test]
async fn a_slow_request_is_refused_and_a_silent_client_closed() {
    let world = World::with("proxy: {request_timeout: 1s, idle_timeout: 500ms}");
    let (rig, upstream) = Rig::recorded(world).await;
    let mut slow = rig.open(unfinished(bob())).await;
    let mut idle = rig.open(bob()).await;
    let mut headless = Raw::connect(rig.address).await;
    headless.write("POST /mcp HTTP/1.1\r\nhost: mcp").await;
    let mut second = Raw::connect(rig.address).await;
    second.write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;

    assert_refusal(&slow.rest().await, 408, "request_timeout");
    assert!(idle.rest().await.ends_with(RESULT));
    assert_eq!(headless.rest().await, "");
    second.rest().await;
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn an_upload_that_pauses_is_refused_and_cut_upstream() {
    let mut world = files();
    world.set("", json!({"proxy": {"request_timeout": "1s"}}));
    let (rig, upstream) = Rig::played(world).await;
    let mut client = rig.open(unfinished(file("PUT", "/a").body("abc"))).await;
    assert!(upstream.accept().await.rest().await.ends_with("\r\n\r\nab"));
    assert_refusal(&client.message().await, 408, "request_timeout");
    assert_eq!(rig.outcome().await["failure"], "request_timeout");
}

#[tokio::test]
async fn a_quiet_event_stream_outlasts_every_timeout() {
    let world =
        World::with("proxy: {request_timeout: 1s, idle_timeout: 100ms, answer_timeout: 1s}");
    let (rig, upstream) = Rig::played(world).await;
    let mut client = rig.open(bobs_stream()).await;
    let mut stream = upstream.called().await;
    stream.write(EVENTS).await;
    // A silent client is the clock: once it is closed, the timeouts have passed.
    Raw::connect(rig.address).await.rest().await;
    stream.chunk("data: late\n\n").await;
    client.until("data: late").await;
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_back_the_upstream_and_is_closed() {
    let world = World::with("proxy: {request_timeout: 1s, idle_timeout: 500ms}");
    let (rig, upstream) = Rig::played(world).await;
    let _client = rig.open(bobs_stream()).await;
    let mut called = upstream.called().await;
    called.write(EVENTS).await;
    let event = format!("{:x}\r\n: {}\n\n\r\n", 1 << 16, "x".repeat((1 << 16) - 4));
    let mut taken = 0;
    while called.stream.write_all(event.as_bytes()).await.is_ok() {
        taken += event.len();
        // The kernel's buffers on the two connections hold nearly all of this.
        assert!(taken < 96 << 20, "the proxy takes whatever comes");
    }
    assert_eq!(rig.outcome().await["failure"], "cancelled");
}

#[tokio::test]
async fn strangers_bodies_share_one_limit_that_leaves_room_for_calls() {
    let (rig, upstream) = Rig::recorded(World::with("proxy: {max_buffered_mib: 1}")).await;
    let padded = || bob().tool("acme:crm:search", json!({"query": "x".repeat(200 << 10)}));
    let mut strangers = Vec::new();
    for _ in 0..6 {
        strangers.push(rig.open(unfinished(padded().without("authorization"))).await);
    }
    let (first, ..) = select_all(strangers.iter_mut().map(|raw| Box::pin(raw.message()))).await;
    assert_refusal(&first, 503, "overloaded");
    for http2 in VERSIONS {
        assert_eq!(rig.send(bob(), &upstream, http2).await.reason(), "forwarded");
    }
    drop(strangers);
    let passes = async || rig.send(padded(), &upstream, false).await.reason() == "forwarded";
    eventually("the memory is given back", passes).await;
    for _ in 0..6 {
        assert!(passes().await);
    }
}

#[tokio::test]
async fn a_connection_past_the_limit_is_closed() {
    let (rig, _upstream) = Rig::recorded(World::with("proxy: {max_connections: 1}")).await;
    let mut first = rig.open(bob()).await;
    first.message().await;
    assert_eq!(Raw::connect(rig.address).await.rest().await, "");
    assert_eq!(rig.sidecar.metric("toolgate_client_connections_refused_total").await, 1.0);
    drop(first);
    let open = async || rig.sidecar.metric("toolgate_client_connections").await;
    eventually("there is room", async || open().await == 0.0).await;
    assert!(rig.open(bob()).await.message().await.ends_with(RESULT));
}

#[tokio::test]
async fn too_many_headers_are_refused() {
    let (rig, upstream) = Rig::recorded(World::new()).await;
    let draft =
        bob().edit(|wire| wire.headers.extend((0..100).map(|n| (format!("x-{n}"), "1".into()))));
    assert_eq!(rig.send(draft.clone(), &upstream, false).await.status, 431);
    assert_eq!(rig.send(draft, &upstream, true).await.reason(), "header_invalid");
}
