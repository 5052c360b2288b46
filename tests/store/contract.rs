//! What every kind of store must do. Each case runs against each kind.

use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;
use toolgate::denial::Reason;
use toolgate::store::{Edit, Spend, Text};

use crate::ownership::{
    a_caller_above_its_quota_loses_only_its_least_recently_used_ids,
    abandoned_sessions_of_a_heavy_caller_expire_after_an_hour,
    an_origin_is_kept_until_another_replaces_it, only_its_owner_releases_an_id,
};
use crate::rig::{FRESH, Proof, Rig, digest, expect};
use crate::support::{eventually, seeded};

macro_rules! contract {
    ($($case:ident,)+) => {
        contract!(@ embedded: $(#[tokio::test] $case)+);
        contract!(@ single: $(#[tokio::test] #[ignore = "needs Valkey: run tests/run"] $case)+);
        contract!(@ cluster: $(#[tokio::test] #[ignore = "needs Valkey: run tests/run"] $case)+);
    };
    (@ $kind:ident: $($(#[$attribute:meta])+ $case:ident)+) => {
        mod $kind {
            $($(#[$attribute])+ async fn $case() {
                super::$case(super::Rig::$kind().await).await;
            })+
        }
    };
}

contract! {
    a_proof_is_spent_once,
    a_proof_is_fresh_by_its_time_or_its_nonce,
    a_full_ledger_refuses_and_holds_a_caller_to_a_share,
    a_clock_that_steps_back_reopens_no_proof,
    an_id_belongs_to_its_first_caller_until_it_is_idle,
    an_origin_is_kept_until_another_replaces_it,
    only_its_owner_releases_an_id,
    abandoned_sessions_of_a_heavy_caller_expire_after_an_hour,
    a_caller_above_its_quota_loses_only_its_least_recently_used_ids,
    the_reserve_admits_only_callers_that_have_little_in_the_table,
    an_attestation_is_spent_once,
    a_record_changes_only_from_what_was_expected,
    the_table_answers_as_the_embedded_one_does,
    an_entry_is_written_once_for_each_version,
}

fn count<T: PartialEq>(results: &[T], wanted: T) -> usize {
    results.iter().filter(|&result| *result == wanted).count()
}

async fn a_proof_is_spent_once(rig: Rig) {
    let pair @ [a, b] = &rig.pair().await;
    for key in 0..8 {
        let proof = Proof { key, ..a.proof("same id") };
        let results = join_all((0..600).map(|n| pair[n % 2].spend(&proof))).await;
        assert_eq!((count(&results, Ok(FRESH)), count(&results, Ok(Spend::Replayed))), (1, 599));
    }
    // In one batch, each gets its own answer.
    let ids = ["1", "same id", "2", "1", "\0{*}\r\n"].map(|id| b.proof(id));
    let results = join_all(ids.iter().map(|proof| b.spend(proof))).await;
    assert_eq!(results, [FRESH, Spend::Replayed, FRESH, Spend::Replayed, FRESH].map(Ok));
    rig.clock.step(60);
    assert_eq!(a.spend(&ids[0]).await, Ok(Spend::Replayed));
    assert_eq!(a.spend(&a.proof("1")).await, Ok(Spend::Replayed));
}

async fn a_proof_is_fresh_by_its_time_or_its_nonce(rig: Rig) {
    let [a, b] = rig.pair().await;
    let before_the_ledger = Proof { made: a.now().unix() - 10, ..a.proof("early") };
    assert_eq!(a.spend(&before_the_ledger).await, Ok(Spend::NeedsNonce));
    rig.clock.step(100);
    for (age, wanted) in
        [(61, Spend::NeedsNonce), (60, FRESH), (-5, FRESH), (-6, Spend::NeedsNonce)]
    {
        let proof = Proof { made: a.now().unix() - age, ..a.proof(age) };
        assert_eq!(a.spend(&proof).await, Ok(wanted), "{age}");
    }
    let nonce = a.nonce(a.now());
    let proof = |key, id: &str, nonce: &str| Proof {
        key,
        made: i64::MIN,
        nonce: Some(nonce.into()),
        ..a.proof(id)
    };
    for key in 0..8 {
        assert_eq!(b.spend(&proof(key, "new", &nonce)).await, Ok(FRESH));
    }
    let foreign = Rig::embedded().await.open("other").nonce(a.now());
    for wrong in ["", "!", &nonce[4..], &format!("B{}", &nonce[1..]), &foreign] {
        assert_eq!(b.spend(&proof(0, "wrong", wrong)).await, Ok(Spend::NeedsNonce), "{wrong}");
    }
    rig.clock.step(60);
    assert_eq!(b.spend(&proof(0, "late", &nonce)).await, Ok(Spend::Fresh { renew_nonce: true }));
    rig.clock.step(1);
    assert_eq!(b.spend(&proof(0, "too late", &nonce)).await, Ok(Spend::NeedsNonce));
    assert_eq!(a.mac("purpose", b"text"), b.mac("purpose", b"text"));
    assert_ne!(a.mac("purpose", b"text"), b.mac("another", b"text"));
}

async fn a_full_ledger_refuses_and_holds_a_caller_to_a_share(mut rig: Rig) {
    rig.world.set("", json!({"proof_capacity": 1000}));
    let [a, b] = rig.pair().await;
    let greedy: Vec<_> = (0..1000).map(|n| a.proof(n)).collect();
    let results = join_all(greedy.iter().map(|proof| a.spend(proof))).await;
    assert_eq!((count(&results, Ok(FRESH)), count(&results, Ok(Spend::OverShare))), (800, 200));
    let modest = |n: usize| Proof { subject: n.to_string(), ..b.proof(format!("modest {n}")) };
    for n in 0..200 {
        assert_eq!(b.spend(&modest(n)).await, Ok(FRESH));
    }
    assert_eq!(b.spend(&modest(200)).await, Ok(Spend::Full));
    assert_eq!(b.spend(&modest(0)).await, Ok(Spend::Replayed));
    rig.clock.step(70);
    eventually("there is room", async || b.spend(&b.proof("later")).await == Ok(FRESH)).await;
}

async fn a_clock_that_steps_back_reopens_no_proof(rig: Rig) {
    let [a, b] = rig.pair().await;
    let spent = [a.proof("plain"), a.with_nonce(a.proof("with a nonce"))];
    for proof in &spent {
        assert_eq!(a.spend(proof).await, Ok(FRESH));
    }
    rig.clock.step(500);
    eventually("they are swept", async || a.spend(&spent[0]).await == Ok(Spend::NeedsNonce)).await;
    rig.clock.step(-500);
    for proof in spent.iter().chain(&spent) {
        assert_eq!(b.spend(proof).await, Ok(Spend::NeedsNonce));
    }
    assert_eq!(a.spend(&b.with_nonce(b.proof("new"))).await, Ok(FRESH));
}

async fn an_id_belongs_to_its_first_caller_until_it_is_idle(rig: Rig) {
    const HOUR: i64 = 3600;
    let pair @ [a, b] = &rig.pair().await;
    let owners: Vec<_> = (0..50).map(|n| n.to_string()).collect();
    let racing = owners.iter().enumerate().map(|(n, owner)| pair[n % 2].take("raced", owner));
    let results = join_all(racing).await;
    assert_eq!((count(&results, Ok(true)), count(&results, Ok(false))), (1, 49));

    for id in owners.iter().step_by(3) {
        assert_eq!(a.take(id, "alice").await, Ok(true));
    }
    assert_eq!(a.take("1", "bob").await, Ok(true));
    let ids: Vec<_> = (0..2500).map(|n| digest(&(n % 50).to_string())).collect();
    let alices: Vec<_> = (0..2500).map(|n| n % 50 % 3 == 0).collect();
    assert_eq!(b.owned(&ids, digest("alice"), b.now()).await.unwrap(), alices);
    assert_eq!(b.take("2", "bob").await, Ok(true), "asking claims nothing");
    assert_eq!(a.take("0", "bob").await, Ok(false));

    rig.clock.step(23 * HOUR);
    assert_eq!(b.take("3", "bob").await, Ok(false));
    assert_eq!(a.take("0", "alice").await, Ok(true));
    let later = toolgate::base::clock::Time::from_unix(a.now().unix() + 2 * HOUR);
    let is_kept = async || b.owned(&ids[..1], digest("alice"), later).await.unwrap() == [true];
    eventually("the use is noted", is_kept).await;
    rig.clock.step(2 * HOUR);
    assert_eq!((b.take("0", "bob").await, b.take("3", "bob").await), (Ok(false), Ok(true)));
    assert_eq!(a.take("3", "alice").await, Ok(false));
}

async fn an_attestation_is_spent_once(rig: Rig) {
    let pair @ [a, b] = &rig.pair().await;
    let used = a.attestation("1");
    let results = join_all((0..100).map(|n| pair[n % 2].attest(used))).await;
    assert_eq!((count(&results, Ok(true)), count(&results, Ok(false))), (1, 99));
    assert_eq!(b.attest(b.attestation("2")).await, Ok(true));
    for step in [300, 1000, -1300] {
        rig.clock.step(step);
        assert_eq!(b.attest(used).await, Ok(false));
    }
}

async fn a_record_changes_only_from_what_was_expected(rig: Rig) {
    let pair @ [a, b] = &rig.pair().await;
    let grant = [expect("grant", None), a.put("grant", "granted", &[("inbox", 1)])];
    assert_eq!((a.edit(&grant).await, b.edit(&grant).await), (Ok(true), Ok(false)));
    let spend = [a.put("grant", "consumed", &[]), expect("grant", Some("granted"))];
    let results = join_all((0..100).map(|n| pair[n % 2].edit(&spend))).await;
    assert_eq!((count(&results, Ok(true)), count(&results, Ok(false))), (1, 99));
    assert_eq!(b.listed("inbox", i64::MAX, 10).await, "");

    let many = (0..1200).map(|n| a.put(&n.to_string(), &n.to_string(), &[("all", (1 << 53) - n)]));
    assert_eq!(a.edit(&many.collect::<Vec<_>>()).await, Ok(true));
    let listed = b.list("all", 1 << 53, usize::MAX, b.now()).await.unwrap();
    assert_eq!(listed, (1..1200).map(|n| Text::from(n.to_string())).collect::<Vec<_>>());
    rig.clock.step(299);
    assert_eq!(b.get("grant").await, Ok(Some("consumed".into())));
    rig.clock.step(1);
    assert_eq!(b.get("grant").await, Ok(None));
    assert_eq!(b.listed("all", i64::MAX, 10).await, "");
}

async fn the_reserve_admits_only_callers_that_have_little_in_the_table(rig: Rig) {
    const HALF_OF_LARGEST_TABLE: usize = 256 << 20;
    let [a, _] = rig.pair().await;
    for (key, added_bytes, caller_bytes, expected) in [
        ("first half", 1, usize::MAX, Ok(true)),
        ("light caller", HALF_OF_LARGEST_TABLE, 10_000, Ok(true)),
        ("heavy caller", HALF_OF_LARGEST_TABLE, 8 << 20, Err(Reason::StoreFull)),
    ] {
        let edits = [a.put(key, "requested", &[]), Edit::Reserve { added_bytes, caller_bytes }];
        assert_eq!(a.edit(&edits).await, expected, "{key}");
        assert_eq!(a.get(key).await.unwrap().is_some(), expected.is_ok());
    }
}

async fn the_table_answers_as_the_embedded_one_does(rig: Rig) {
    const NAMES: [&str; 4] = ["", "a", "a:b", "é\0{x}"];
    let pair = rig.pair().await;
    let model = Rig { clock: rig.clock.clone(), ..Rig::embedded().await }.open("model");
    let name = || prop::sample::select(&NAMES[..]);
    let lists = prop::collection::vec((name(), -2..3_i64), 0..3);
    let edit = (0..6, name(), name(), -1..6_i64, lists);
    let steps = (prop::collection::vec(edit, 0..4), 0..2_i64, name(), -2..4_i64, 0..4_usize);
    let mut runner = TestRunner::new(seeded(1));
    for round in 0..400 {
        let (edits, step, list, below, limit) = steps.new_tree(&mut runner).unwrap().current();
        rig.clock.step(step);
        let (store, now) = (&pair[round % 2], rig.clock.now());
        store.maintain(now);
        let edits = edits.into_iter().map(|(kind, key, text, life, lists)| match kind {
            0 => expect(key, (life > 1).then_some(text)),
            1 => Edit::Remove(key.into()),
            _ => Edit::Put {
                key: key.into(),
                text: text.into(),
                until: now.unix() + life,
                lists: lists.into_iter().map(|(name, rank)| (name.into(), rank)).collect(),
            },
        });
        let edits: Vec<_> = edits.collect();
        assert_eq!(store.edit(&edits).await, model.edit(&edits).await, "{round}");
        assert_eq!(store.read(NAMES, now).await.unwrap(), model.read(NAMES, now).await.unwrap());
        assert_eq!(
            store.list(list, below, limit, now).await.unwrap(),
            model.list(list, below, limit, now).await.unwrap()
        );
    }
}

async fn an_entry_is_written_once_for_each_version(rig: Rig) {
    let pair @ [a, b] = &rig.pair().await;
    let generation = b.registry.generation();
    let results = join_all((0..20).map(|n| pair[n % 2].write("", 1, json!(n)))).await;
    assert_eq!((count(&results, Ok(true)), count(&results, Ok(false))), (1, 19));
    let winner = results.iter().position(|&written| written == Ok(true));
    assert_eq!([a.value(""), b.value("")], [Some(json!(winner)), Some(json!(winner))]);
    assert_ne!(b.registry.generation(), generation);

    let value = json!({"id": u64::MAX, "part": 0.1, "text": "é\0"});
    assert_eq!(a.write("", 3, value.clone()).await, Ok(true));
    assert_eq!(a.value(""), Some(value.clone()));
    assert_eq!(b.write("", 2, json!("behind")).await, Ok(false));
    assert_eq!(b.value(""), Some(value));
    // Versions may be times.
    for version in [1, 1_800_000_000_000, 1_800_000_000_001, (1 << 53) - 1] {
        assert_eq!(b.write("another", version, json!(version)).await, Ok(true));
        assert_eq!(a.write("another", version, json!("too late")).await, Ok(false));
    }
    assert_eq!(b.write("third", 1, json!(1)).await, Ok(true));
    a.learns("third", json!(1)).await;
}
