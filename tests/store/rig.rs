//! Replicas of one store, on a clock that the test moves.

use std::ops::Deref;
use std::sync::Arc;

use serde_json::{Value, json};
use toolgate::base::clock::{Clock, Time};
use toolgate::base::crypto::Digest;
use toolgate::denial::{Denial, Reason};
use toolgate::store::{
    AttestationUse, Edit, Entry, OwnedId, Ownership, ProofUse, Registry, Spend, Store, Text,
};

use crate::support::{World, eventually};
use crate::valkey::Valkey;

pub const FRESH: Spend = Spend::Fresh { renew_nonce: false };
/// Seconds after which a new ledger takes proofs without a nonce, and attestations.
pub const WARM_UP: i64 = 9;
/// Seconds for which a new primary waits for replicas that were connected to the former one.
pub const FAILOVER_SECONDS: i64 = 60;

pub struct Rig {
    pub world: World,
    pub clock: Clock,
    /// None for the embedded store.
    pub servers: Vec<Valkey>,
}

impl Rig {
    pub async fn embedded() -> Self {
        let clock = Clock::manual(Time::from_unix(1_800_000_000));
        Self { world: World::new(), clock, servers: Vec::new() }
    }

    pub async fn single() -> Self {
        Self::on(vec![Valkey::start("").await]).await
    }

    pub async fn cluster() -> Self {
        Self::on(Valkey::cluster().await).await
    }

    pub async fn on(servers: Vec<Valkey>) -> Self {
        let mut rig = Self { servers, ..Self::embedded().await };
        // A busy test machine must not turn into a timeout.
        let (url, cluster) = (rig.servers[0].url(), rig.servers.len() > 1);
        rig.world.set("", json!({"store": {"url": url, "cluster": cluster, "timeout": "10s"}}));
        rig
    }

    pub fn server(&mut self) -> &mut Valkey {
        &mut self.servers[0]
    }

    /// A replica with the `state_dir` of that name. It may not have reached its store yet.
    pub fn open(&self, name: &str) -> Replica {
        let mut settings = self.world.snapshot().settings.store;
        settings.state_dir = self.world.path(name);
        let registry = Arc::new(Registry::open(&settings.state_dir).unwrap());
        let store = Store::open(&settings, registry, &self.clock).unwrap();
        Replica { store: Arc::new(store), clock: self.clock.clone() }
    }

    pub async fn replica(&self, name: &str) -> Replica {
        let replica = self.open(name);
        replica.ready().await;
        replica
    }

    /// Two replicas that are warmed up. The embedded store has only one, so it stands for both.
    pub async fn pair(&self) -> [Replica; 2] {
        let a = self.open("a");
        let b = if self.servers.is_empty() { a.clone() } else { self.open("b") };
        a.ready().await;
        b.ready().await;
        self.clock.step(WARM_UP);
        [a, b]
    }
}

#[derive(Clone)]
pub struct Replica {
    store: Arc<Store>,
    clock: Clock,
}

impl Deref for Replica {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Replica {
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Waits until it is in step with its store, and has met each ledger without adding to any.
    pub async fn ready(&self) {
        eventually("the replica is ready", async || {
            let mut answers = self.check_current().is_ok();
            for key in 0..8 {
                answers &= self.spend(&Proof { key, made: 0, ..self.proof("none") }).await.is_ok();
            }
            let never = AttestationUse { id: digest("none"), issued_at: 0, expires: 0 };
            answers && self.attest(never).await.is_ok() && self.get("none").await.is_ok()
        })
        .await;
    }

    pub fn proof(&self, id: impl ToString) -> Proof {
        let made = self.now().unix();
        Proof { key: 0, id: id.to_string(), made, nonce: None, subject: "bob".into() }
    }

    pub fn with_nonce(&self, proof: Proof) -> Proof {
        Proof { nonce: Some(self.nonce(self.now())), ..proof }
    }

    pub async fn spend(&self, proof: &Proof) -> Result<Spend, Reason> {
        let used = ProofUse {
            key: Digest([proof.key; 32]),
            id: &proof.id,
            issued_at: proof.made,
            nonce: proof.nonce.as_deref(),
            holder: ("issuer", None, &proof.subject),
        };
        reason(self.spend_proof(&used, self.now()).await)
    }

    pub fn attestation(&self, id: &str) -> AttestationUse {
        let issued_at = self.now().unix();
        AttestationUse { id: digest(id), issued_at, expires: issued_at + 300 }
    }

    pub async fn attest(&self, used: AttestationUse) -> Result<bool, Reason> {
        reason(self.spend_attestation(used, self.now()).await)
    }

    pub async fn take(&self, id: &str, owner: &str) -> Result<bool, Reason> {
        let ownership = self.claim(session_id(id), digest(owner), None, self.now()).await;
        reason(ownership).map(|ownership| ownership != Ownership::Foreign)
    }

    pub async fn get_ownership(&self, id: OwnedId, caller: &str) -> Ownership {
        self.use_id(id, digest(caller), self.now()).await.unwrap()
    }

    pub async fn get(&self, key: &str) -> Result<Option<Text>, Reason> {
        reason(self.read([key], self.now()).await).map(|[text]| text)
    }

    pub async fn edit(&self, edits: &[Edit]) -> Result<bool, Reason> {
        reason(self.commit(edits, self.now()).await)
    }

    /// The texts in a list, with spaces between.
    pub async fn listed(&self, name: &str, below: i64, limit: usize) -> String {
        self.list(name, below, limit, self.now()).await.unwrap().join(" ")
    }

    /// The record lives for five minutes.
    pub fn put(&self, key: &str, text: &str, lists: &[(&str, i64)]) -> Edit {
        let lists = lists.iter().map(|&(name, rank)| (name.into(), rank)).collect();
        Edit::Put { key: key.into(), text: text.into(), until: self.now().unix() + 300, lists }
    }

    pub async fn write(&self, key: &str, version: u64, value: Value) -> Result<bool, Reason> {
        reason(self.register(Entry { key: key.into(), version, value }).await)
    }

    pub fn value(&self, key: &str) -> Option<Value> {
        self.registry.get(key).map(|entry| entry.value.clone())
    }

    pub async fn learns(&self, key: &str, value: Value) {
        eventually("the entry arrives", async || self.value(key).as_ref() == Some(&value)).await;
    }
}

#[derive(Clone, Debug)]
pub struct Proof {
    /// Keys 0 to 7 fall to different parts of a Cluster's ledger.
    pub key: u8,
    pub id: String,
    pub made: i64,
    pub nonce: Option<String>,
    pub subject: String,
}

pub fn digest(text: &str) -> Digest {
    Digest::of(text.as_bytes())
}

/// Not unique, so no replica caches its owner.
pub fn session_id(id: &str) -> OwnedId {
    OwnedId { digest: digest(id), is_unique: false, is_replaceable: true }
}

pub fn expect(key: &str, text: Option<&str>) -> Edit {
    Edit::Expect(key.into(), text.map(Text::from))
}

pub fn reason<T>(result: Result<T, Denial>) -> Result<T, Reason> {
    result.map_err(|denial| denial.reason)
}
