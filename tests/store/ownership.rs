//! Cases of the contract for session and task ownership.

use toolgate::denial::Reason;
use toolgate::store::{MAX_ORIGIN_BYTES, OwnedId, Ownership};

use crate::rig::{Rig, digest, reason, session_id};
use crate::support::eventually;

const HOUR: i64 = 3600;

fn task_id(id: &str) -> OwnedId {
    OwnedId { is_replaceable: false, ..session_id(id) }
}

fn owned_with(origin: Option<&str>) -> Ownership {
    Ownership::Owner { origin: origin.map(Into::into) }
}

pub async fn an_origin_is_kept_until_another_replaces_it(rig: Rig) {
    let [a, b] = rig.pair().await;
    let (id, alice) = (OwnedId { is_unique: true, ..task_id("task") }, digest("alice"));
    let longest = "é".repeat(MAX_ORIGIN_BYTES / 2);
    for (origin, expected) in [
        (Some("first\0\n"), "first\0\n"),
        (None, "first\0\n"),
        (Some(""), ""),
        (Some(&longest), &longest),
    ] {
        assert_eq!(a.claim(id, alice, origin, a.now()).await, Ok(owned_with(Some(expected))));
        assert_eq!(b.claim(id, digest("eve"), Some("eve"), b.now()).await, Ok(Ownership::Foreign));
        assert_eq!(b.get_ownership(id, "alice").await, owned_with(Some(expected)));
    }
    let too_long = format!("{longest}x");
    assert_eq!(
        reason(a.claim(id, alice, Some(&too_long), a.now()).await),
        Err(Reason::InternalError)
    );
}

pub async fn only_its_owner_releases_an_id(rig: Rig) {
    let [a, b] = rig.pair().await;
    for is_unique in [false, true] {
        let id = OwnedId { is_unique, ..session_id(&is_unique.to_string()) };
        assert_eq!(a.get_ownership(id, "alice").await, Ownership::Unknown);
        a.claim(id, digest("alice"), None, a.now()).await.unwrap();
        assert_eq!(b.release(id, digest("eve")).await, Ok(false));
        assert_eq!(a.get_ownership(id, "alice").await, owned_with(None));
        assert_eq!(b.release(id, digest("alice")).await, Ok(true));
        assert_eq!(b.get_ownership(id, "alice").await, Ownership::Unknown);
        // Another replica caches a unique id for a second.
        rig.clock.step(is_unique.into());
        assert_eq!(a.get_ownership(id, "alice").await, Ownership::Unknown);
        assert_eq!(b.claim(id, digest("bob"), None, b.now()).await, Ok(owned_with(None)));
        assert_eq!(a.get_ownership(id, "alice").await, Ownership::Foreign);
    }
}

pub async fn abandoned_sessions_of_a_heavy_caller_expire_after_an_hour(rig: Rig) {
    let [a, _] = rig.pair().await;
    // In a Cluster the threshold applies to each part, and the first byte selects the part.
    let create_id = |number: usize| {
        let mut id = session_id(&number.to_string());
        id.digest.0[0] = 0;
        id
    };
    let task = OwnedId { is_replaceable: false, ..create_id(2000) };
    for id in (0..1100).map(create_id).chain([task]) {
        a.claim(id, digest("heavy"), None, a.now()).await.unwrap();
    }
    a.claim(create_id(3000), digest("modest"), None, a.now()).await.unwrap();
    rig.clock.step(HOUR);
    assert_eq!(a.get_ownership(create_id(1098), "heavy").await, owned_with(None));
    rig.clock.step(60);
    assert_eq!(a.get_ownership(create_id(1099), "heavy").await, Ownership::Unknown);
    assert_eq!(a.get_ownership(create_id(1098), "heavy").await, owned_with(None));
    assert_eq!(a.get_ownership(task, "heavy").await, owned_with(None));
    assert_eq!(a.get_ownership(create_id(3000), "modest").await, owned_with(None));
}

pub async fn a_caller_above_its_quota_loses_only_its_least_recently_used_ids(rig: Rig) {
    let [a, _] = rig.pair().await;
    let create_id = |number: usize| {
        let mut id = task_id(&number.to_string());
        id.digest.0[0] = 0;
        id
    };
    let (origin, modest, active) = ("x".repeat(MAX_ORIGIN_BYTES), create_id(0), create_id(1));
    a.claim(modest, digest("modest"), None, a.now()).await.unwrap();
    a.claim(active, digest("heavy"), None, a.now()).await.unwrap();
    // More than a fifth of the largest store.
    for number in 2..6500 {
        a.claim(create_id(number), digest("heavy"), Some(&origin), a.now()).await.unwrap();
        if number % 100 == 0 {
            assert_eq!(a.get_ownership(active, "heavy").await, owned_with(None));
        }
    }
    assert_eq!(a.get_ownership(create_id(2), "heavy").await, Ownership::Unknown);
    assert_eq!(a.get_ownership(create_id(6400), "heavy").await, owned_with(Some(&origin)));
    assert_eq!(a.get_ownership(modest, "modest").await, owned_with(None));
}

#[tokio::test]
async fn the_log_file_is_compacted_and_keeps_origins_and_later_uses() {
    let rig = Rig::embedded().await;
    let (a, alice) = (rig.open("a"), digest("alice"));
    a.claim(task_id("task"), alice, Some("origin"), a.now()).await.unwrap();
    for number in 0..5000 {
        let id = session_id(&number.to_string());
        a.claim(id, alice, None, a.now()).await.unwrap();
        assert_eq!(a.release(id, alice).await, Ok(true));
    }
    rig.clock.step(23 * HOUR);
    a.get_ownership(task_id("task"), "alice").await;
    a.close().await;
    assert!(rig.world.read("a/owners.jsonl").len() < 300 << 10);

    rig.clock.step(23 * HOUR);
    let a = rig.open("a");
    assert_eq!(a.get_ownership(task_id("task"), "alice").await, owned_with(Some("origin")));
}

#[tokio::test]
async fn a_claim_succeeds_while_the_log_file_is_unwritable_and_is_written_later() {
    let rig = Rig::embedded().await;
    let (a, path) = (rig.open("a"), rig.world.path("a/owners.jsonl"));
    std::fs::create_dir(&path).unwrap();
    assert_eq!(a.take("session", "alice").await, Ok(true));
    std::fs::remove_dir(&path).unwrap();
    eventually("the file is written", async || {
        a.maintain(a.now());
        path.exists()
    })
    .await;
    drop(a);
    assert_eq!(rig.open("a").get_ownership(session_id("session"), "eve").await, Ownership::Foreign);
}

#[tokio::test]
async fn only_the_persistent_mac_survives_a_restart() {
    let rig = Rig::embedded().await;
    let [before, after, other] = ["a", "a", "b"].map(|name| {
        let store = rig.open(name);
        (store.persistent_mac("purpose", b"text"), store.mac("purpose", b"text"))
    });
    assert!(before.0 == after.0 && before.0 != other.0 && before.1 != after.1);
}
