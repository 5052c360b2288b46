use std::net::IpAddr;
use std::sync::Arc;

use toolgate::base::clock::{Clock, Time};
use toolgate::call::{Peer, PeerCertificate, Request};
use toolgate::config::Snapshot;
use toolgate::gate::Gate;
use toolgate::serve::answer::Answer;

use super::{Draft, Seen, Wire, World};

/// The gate in this process, on a clock that the test moves.
pub struct Gateway {
    pub world: World,
    pub gate: Arc<Gate>,
    pub clock: Clock,
    pub pin: Option<&'static str>,
    pub address: Option<IpAddr>,
    pub principal: &'static str,
    pub certificate: Option<Vec<u8>>,
}

impl Gateway {
    /// It has been up for long enough to take proofs without a nonce. The time is Friday, 08:00 UTC.
    pub fn new(world: World) -> Self {
        let gateway = Self::starting(world, Clock::manual(Time::from_unix(1_800_000_000 - 100)));
        gateway.clock.step(100);
        gateway
    }

    pub fn starting(world: World, clock: Clock) -> Self {
        let gate = Arc::new(Gate::open(Arc::new(world.snapshot()), clock.clone()).unwrap());
        Self {
            world,
            gate,
            clock,
            pin: None,
            address: "192.0.2.1".parse().ok(),
            principal: "",
            certificate: None,
        }
    }

    /// Stops, and hands back the files once another gate can open them.
    pub async fn stop(self) -> (World, Clock) {
        let Self { world, gate, clock, .. } = self;
        gate.close().await;
        drop(gate);
        let unlocked = || {
            std::fs::File::open(world.path("audit.jsonl"))
                .map_or(true, |file| file.try_lock().is_ok())
        };
        super::eventually("the audit file is free", async || unlocked()).await;
        (world, clock)
    }

    pub async fn restart(self) -> Self {
        let (world, clock) = self.stop().await;
        Self::starting(world, clock)
    }

    pub fn reload(&self) {
        let loaded = Snapshot::load(&self.world.path("toolgate.yaml"), Some(&self.gate.snapshot()));
        self.gate
            .install(Arc::new(loaded.snapshot.unwrap_or_else(|| panic!("{}", loaded.problems))))
            .unwrap();
    }

    pub async fn send(&self, draft: Draft) -> Seen {
        draft.send(&self.world, self.clock.now(), async |wire| self.send_wire(wire).await).await
    }

    pub async fn reason(&self, draft: Draft) -> String {
        self.send(draft).await.reason().to_owned()
    }

    pub fn sign(&self, draft: Draft) -> Wire {
        draft.wire(&self.world, self.clock.now(), None)
    }

    pub async fn send_wire(&self, wire: &Wire) -> Seen {
        let request = Request {
            peer: Peer {
                address: self.address,
                principal: self.principal,
                certificate: self.certificate.as_deref().map(PeerCertificate::Der),
            },
            pin: self.pin,
            ..wire.request()
        };
        let verdict = self.gate.check(&request).await;
        let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
        match Answer::new(&verdict, &request) {
            Answer::Respond(reply) => {
                let headers = reply.headers.iter().map(|(name, value)| pair(name, value)).collect();
                Seen { status: reply.status, headers, body: reply.body, upstream: None }
            }
            Answer::Forward(forward) => {
                let mut upstream = wire.headers.clone();
                upstream.retain(|(name, _)| !forward.set.iter().any(|(own, _)| own == name));
                upstream.extend(forward.set.iter().map(|(name, value)| pair(name, value)));
                upstream.retain(|(name, _)| !forward.remove.contains(&name.as_str()));
                let headers = forward
                    .response_headers
                    .iter()
                    .map(|(name, value)| pair(name, value))
                    .collect();
                Seen { status: 200, headers, body: String::new(), upstream: Some(upstream) }
            }
        }
    }
}
