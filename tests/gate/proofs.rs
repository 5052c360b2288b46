//! A proof works once, and only while it is fresh.

use std::sync::Arc;

use futures_util::future::join_all;
use serde_json::json;
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use crate::support::{Draft, Gateway, World};

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn of_100_racing_uses_of_one_proof_one_passes() {
    let gateway = Arc::new(Gateway::new(World::new()));
    for _ in 0..5 {
        let (wire, start) =
            (gateway.sign(Draft::agent()), Arc::new(tokio::sync::Barrier::new(100)));
        let race = (0..100).map(|_| {
            let (gateway, wire, start) = (Arc::clone(&gateway), wire.clone(), Arc::clone(&start));
            tokio::spawn(async move {
                start.wait().await;
                gateway.send_wire(&wire).await.reason().to_owned()
            })
        });
        let reasons: Vec<_> = join_all(race).await.into_iter().map(Result::unwrap).collect();
        let count = |wanted| reasons.iter().filter(|reason| *reason == wanted).count();
        assert_eq!((count("forwarded"), count("proof_replayed")), (1, 99));
    }
}

#[tokio::test]
async fn a_jti_is_spent_whatever_else_the_proof_says() {
    let gateway = Gateway::new(World::new());
    let proof = || Draft::agent().proof(json!({"jti": "one"}));
    assert_eq!(gateway.reason(proof().tool("acme:crm:export", json!({}))).await, "not_whitelisted");
    assert_eq!(gateway.reason(proof().proof_age(30)).await, "proof_replayed");
    gateway.reload();
    assert_eq!(gateway.reason(proof()).await, "proof_replayed");
}

#[tokio::test]
async fn a_forged_proof_spends_nothing() {
    let gateway = Gateway::new(World::new());
    let proof = || Draft::agent().proof(json!({"jti": "one"}));
    let forged = proof()
        .proved_by(Signer::generate(Algorithm::Es256).unwrap())
        .proof_header(gateway.world.client.proof_header());
    assert_eq!(gateway.reason(forged.clone()).await, "proof_signature_invalid");
    assert_eq!(gateway.reason(proof()).await, "forwarded");

    // The key that is remembered with a known token is verified against all the same.
    let (token, now) =
        (Draft::agent().token(&gateway.world, gateway.clock.now()), gateway.clock.now());
    for (draft, reason) in [(Draft::agent(), "forwarded"), (forged, "proof_signature_invalid")] {
        assert_eq!(
            gateway.send_wire(&draft.wire_with(&token, &gateway.world, now, None)).await.reason(),
            reason
        );
    }
}

#[tokio::test]
async fn a_proof_is_fresh_from_60_seconds_back_to_5_ahead() {
    let gateway = Gateway::new(World::new());
    for (age, reason) in
        [(61, "nonce_required"), (60, "forwarded"), (-5, "forwarded"), (-6, "nonce_required")]
    {
        assert_eq!(
            gateway.reason(Draft::agent().proof_age(age).ignoring_nonces()).await,
            reason,
            "{age}"
        );
    }
}

#[tokio::test]
async fn a_proofs_own_times_hold_unless_a_nonce_stands_in_for_its_clock() {
    let gateway = Gateway::new(World::new());
    let now = gateway.clock.now().unix();
    for (times, reason) in [
        (json!({"nbf": now + 5, "exp": now + 1}), "forwarded"),
        (json!({"exp": now}), "nonce_required"),
        (json!({"nbf": now + 6}), "nonce_required"),
    ] {
        let draft = Draft::agent().proof(times);
        assert_eq!(gateway.reason(draft.clone().ignoring_nonces()).await, reason);
        assert_eq!(gateway.reason(draft).await, "forwarded");
    }
}

#[tokio::test]
async fn a_restart_reopens_no_proof() {
    let gateway = Gateway::new(World::new());
    let challenge = gateway.send(Draft::agent().proof_age(-30).ignoring_nonces()).await;
    let ahead = Draft::agent().proof_age(-30).wire(
        &gateway.world,
        gateway.clock.now(),
        challenge.header("dpop-nonce"),
    );
    let spent = [gateway.sign(Draft::agent()), gateway.sign(Draft::agent().proof_age(-5)), ahead];
    for wire in &spent {
        assert_eq!(gateway.send_wire(wire).await.reason(), "forwarded");
    }

    let (world, clock) = gateway.stop().await;
    // A crash leaves no snapshot.
    std::fs::remove_file(world.path("state/proofs.json")).unwrap();
    let gateway = Gateway::starting(world, clock);
    assert_eq!(
        gateway.reason(Draft::agent()).await,
        "forwarded",
        "a client recovers with the nonce"
    );
    for _ in 0..100 {
        for wire in &spent {
            assert_eq!(gateway.send_wire(wire).await.reason(), "nonce_required");
        }
        gateway.clock.step(1);
    }
    assert_eq!(gateway.reason(Draft::agent().ignoring_nonces()).await, "forwarded");
}

#[tokio::test]
async fn nor_does_a_crash_just_after_a_proof_with_the_clock_then_behind() {
    let mut gateway = Gateway::new(World::new());
    for pauses in [&[0][..], &[0, 1, 1, 1], &[0, 30]] {
        let mut spent = Vec::new();
        for &seconds in pauses {
            gateway.clock.step(seconds);
            spent.push(gateway.sign(Draft::agent()));
            assert_eq!(gateway.send_wire(spent.last().unwrap()).await.reason(), "forwarded");
        }
        let (world, clock) = gateway.stop().await;
        std::fs::remove_file(world.path("state/proofs.json")).unwrap();
        clock.step(-120);
        gateway = Gateway::starting(world, clock);
        gateway.clock.step(120);
        for wire in &spent {
            assert_eq!(gateway.send_wire(wire).await.reason(), "nonce_required");
        }
        gateway.clock.step(10);
    }
}

#[tokio::test]
async fn a_clean_restart_with_the_clock_behind_reopens_no_proof() {
    for seconds_behind in [2, 30, 120] {
        let gateway = Gateway::new(World::new());
        let spent = gateway.sign(Draft::agent());
        assert_eq!(gateway.send_wire(&spent).await.reason(), "forwarded");
        gateway.clock.step(-seconds_behind);
        let gateway = gateway.restart().await;
        for _ in 0..200 {
            assert_eq!(gateway.send_wire(&spent).await.status, 401);
            gateway.clock.step(1);
        }
    }
}

#[tokio::test]
async fn a_proof_whose_date_cannot_be_kept_needs_a_nonce() {
    let gateway = Gateway::new(World::new());
    let mark = gateway.world.path("state/proofs.newest");
    std::fs::create_dir_all(&mark).unwrap();
    assert_eq!(gateway.reason(Draft::agent().ignoring_nonces()).await, "nonce_required");
    assert_eq!(gateway.reason(Draft::agent()).await, "forwarded");
    std::fs::remove_dir(mark).unwrap();
    assert_eq!(gateway.reason(Draft::agent().ignoring_nonces()).await, "forwarded");
}

#[tokio::test]
async fn nonces_can_be_required_and_are_renewed_before_they_lapse() {
    let mut world = World::new();
    world.set("/issuers/0", json!({"require_nonce": true}));
    let gateway = Gateway::new(world);
    let challenge = gateway.send(Draft::agent().ignoring_nonces()).await;
    assert_eq!(
        (challenge.status, challenge.reason(), challenge.all("dpop-nonce").len()),
        (401, "nonce_required", 1)
    );
    assert!(challenge.all("www-authenticate")[1].contains(r#"error="use_dpop_nonce""#));

    let with = |nonce: &str| Draft::agent().proof(json!({"nonce": nonce})).ignoring_nonces();
    let first = challenge.header("dpop-nonce").unwrap();
    let early = gateway.send(with(first)).await;
    assert_eq!((early.reason(), early.header("dpop-nonce")), ("forwarded", None));
    gateway.clock.step(60);
    let late = gateway.send(with(first)).await;
    assert_eq!((late.reason(), late.header("cache-control")), ("forwarded", Some("no-store")));
    gateway.clock.step(1);
    assert_eq!(gateway.reason(with(first)).await, "nonce_required");
    assert_eq!(gateway.reason(with(late.header("dpop-nonce").unwrap())).await, "forwarded");
}

#[tokio::test]
async fn a_full_ledger_refuses_until_its_proofs_are_stale() {
    let gateway = Gateway::new(World::with("proof_capacity: 10"));
    let caller = |number: usize| Draft::agent().claims(json!({"sub": number.to_string()}));
    for _ in 0..8 {
        assert_eq!(gateway.reason(caller(0)).await, "forwarded");
    }
    assert_eq!(gateway.reason(caller(0)).await, "proof_share_exceeded");
    assert_eq!(gateway.reason(caller(1)).await, "forwarded");
    assert_eq!(gateway.reason(caller(2)).await, "forwarded");
    let full = gateway.send(caller(3)).await;
    assert_eq!((full.status, full.reason()), (503, "proof_ledger_full"));
    gateway.clock.step(70);
    assert_eq!(gateway.reason(caller(0)).await, "forwarded");
}

#[tokio::test]
async fn tokens_and_proofs_take_every_algorithm() {
    for name in Algorithm::NAMES {
        let signer = Arc::new(Signer::generate(Algorithm::named(name).unwrap()).unwrap());
        let world = World::new();
        world.write("jwks.json", json!({"keys": [signer.published()]}).to_string());
        let draft =
            Draft::agent().signed_by(Arc::clone(&signer)).token_header(json!({"alg": name}));
        let draft = draft
            .claims(json!({"cnf": {"jkt": signer.thumbprint().to_string()}}))
            .proved_by(signer)
            .proof_header(json!({"alg": name}));
        assert_eq!(Gateway::new(world).reason(draft).await, "forwarded", "{name}");
    }
}

#[tokio::test]
async fn a_good_proof_does_not_vouch_for_the_header_of_the_next() {
    let gateway = Gateway::new(World::new());
    let Gateway { world, clock, .. } = &gateway;
    let token = Draft::agent().token(world, clock.now());
    for (header, reason) in [
        (json!({}), "forwarded"),
        (json!({"typ": "JWT"}), "proof_type_refused"),
        (json!({"jwk": world.issuer.published()}), "proof_key_mismatch"),
    ] {
        let wire = Draft::agent().proof_header(header).wire_with(&token, world, clock.now(), None);
        assert_eq!(gateway.send_wire(&wire).await.reason(), reason);
    }
}
