//! What each step costs on its own, with no socket.

#[path = "../tests/support/mod.rs"]
mod support;

use criterion::{Criterion, criterion_group, criterion_main};
use support::{Draft, World};
use toolgate::base::clock::Clock;
use toolgate::dev::bench::{Holder, Part, Scratch, Specimen, Stopwatch};
use toolgate::dev::rehearsal::Question;
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn steps(criterion: &mut Criterion) {
    let world = World::new();
    let (path, snapshot) = (world.path("toolgate.yaml"), world.snapshot());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _inside = runtime.enter();
    let question = Question {
        tool: Some("acme:crm:refund".into()),
        arguments: Some(r#"{"amount": 5}"#.into()),
        ..Question::default()
    };
    for (name, has_proof, caches, parts) in [
        ("known token", false, true, &Part::ALL[..]),
        ("fresh proof", true, true, &[Part::Identify]),
        ("no cache", false, false, &[Part::Judge]),
    ] {
        let draft = if has_proof { Draft::agent() } else { Draft::person("stoa.consumer") };
        let holder = Holder {
            token: draft.token(&world, Clock::system().now()),
            proof_key: Signer::from_der(world.client.der(), Algorithm::Es256).filter(|_| has_proof),
            certificate_pem: None,
        };
        let specimen = Specimen::new(&question, &snapshot, |_| Ok(holder)).unwrap();
        let scratch = Scratch::load((&path, &snapshot), None, caches).unwrap();
        let stopwatch = Stopwatch::new(scratch, &specimen).unwrap();
        for &part in parts {
            criterion.bench_function(&format!("{name}: {part}"), |bencher| {
                bencher.iter_custom(|count| runtime.block_on(stopwatch.time(part, count)).unwrap());
            });
        }
    }
}

criterion_group!(benches, steps);
criterion_main!(benches);
