//! Everything that release 0.1.0 stored is still read. See `fixtures/README.md`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use toolgate::approval::Consents;
use toolgate::base::clock::{Clock, Time};
use toolgate::base::crypto::Digest;
use toolgate::dev::signer::merged;
use toolgate::store::{Entry, ProofUse, Spend};

use crate::support::process::toolgate;
use crate::support::{Draft, Gateway, ISSUER, URL, World, eventually};
use crate::valkey::Valkey;

#[derive(Deserialize)]
struct Recording {
    #[serde(skip)]
    directory: PathBuf,
    stopped_at: i64,
    /// The `iat` of the spent proof and of the spent attestation.
    issued_at: i64,
    proof_thumbprint: String,
    approval_ids: BTreeMap<String, String>,
}

impl Recording {
    fn load(backend: &str) -> Self {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/fixtures/0.1.0");
        let directory = fixtures.join(backend);
        let json = fs::read(directory.join("recording.json")).unwrap();
        Self { directory, ..serde_json::from_slice(&json).unwrap() }
    }

    fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.directory.join(name)).unwrap()
    }

    /// Copies the recorded files. The audit log is rotated, so only its head file links the chain.
    fn create_world(&self) -> World {
        let mut world = World::new();
        let attester = json!({"issuer": "change", "jwks_file": "jwks.json", "tools": ["acme:*:*"]});
        world.set("", json!({"attesters": [attester], "portal": {"url": "https://gate.test"}}));
        world.set("/listen", json!({"portal": "127.0.0.1:0"}));
        world.set("/audit", json!({"key_file": "audit.key"}));
        world.write("audit.key", self.read_file("audit.key"));
        world.write("audit.jsonl.1", self.read_file("audit.jsonl"));
        let audit_path = world.dir.path().canonicalize().unwrap().join("audit.jsonl");
        let path_digest = Digest::of(audit_path.as_os_str().as_encoded_bytes()).short();
        for entry in fs::read_dir(self.directory.join("state")).unwrap().map(Result::unwrap) {
            let mut name = entry.file_name().into_string().unwrap();
            if name.ends_with(".head") {
                name = format!("audit-{path_digest}.head");
            }
            world.write(&format!("state/{name}"), fs::read(entry.path()).unwrap());
        }
        world
    }

    /// Loads the keys with the server's own replication id, as if Valkey had kept running.
    fn load_valkey_keys(&self, valkey: &Valkey) {
        let mut connection = redis::Client::open(valkey.url()).unwrap().get_connection().unwrap();
        for line in self.read_file("valkey.jsonl").lines() {
            let mut arguments: [String; 4] = serde_json::from_str(line).unwrap();
            if arguments[2] == "history" {
                arguments[3] = valkey.info("master_replid");
            }
            let mut command = redis::Cmd::new();
            for argument in &arguments {
                command.arg(percent_decode_str(argument).collect::<Vec<u8>>());
            }
            command.exec(&mut connection).unwrap();
        }
    }

    async fn start_gateway(&self, world: World, time: i64) -> Gateway {
        let gateway = Gateway::starting(world, Clock::manual(Time::from_unix(time)));
        eventually("the gate is ready", async || gateway.gate.readiness().is_ok()).await;
        gateway
    }

    async fn replay_proof(&self, gateway: &Gateway) -> Spend {
        let proof = ProofUse {
            key: Digest::from_base64url(&self.proof_thumbprint).unwrap(),
            id: "proof-1",
            issued_at: self.issued_at,
            nonce: None,
            holder: (ISSUER, Some("bot"), "svc"),
        };
        gateway.gate.store().spend_proof(&proof, gateway.clock.now()).await.unwrap()
    }

    async fn assert_attestation_is_spent(&self, gateway: &Gateway) {
        let signer = &gateway.world.issuer;
        let header = merged(signer.token_header(), json!({"typ": "attestation+jwt"}));
        for (jti, is_forwarded) in [("attestation-1", false), ("attestation-2", true)] {
            let claims = json!({
                "iss": "change", "aud": URL, "sub": "svc", "client_id": "bot", "tenant": "acme",
                "tool": "acme:crm:delete", "arguments_sha256": Digest::of(b"{}").to_string(),
                "jti": jti, "iat": self.issued_at, "exp": self.issued_at + 300,
            });
            let call = Draft::agent()
                .tool("acme:crm:delete", json!({}))
                .header("toolgate-attestation", signer.sign(&header, &claims).unwrap());
            assert_eq!(gateway.send(call).await.upstream.is_some(), is_forwarded, "{jti}");
        }
    }

    async fn assert_registry_is_complete(&self, gateway: &Gateway) {
        let journal = self.read_file("state/registry.jsonl");
        let entries = journal.lines().map(|line| serde_json::from_str::<Entry>(line).unwrap());
        let latest: BTreeMap<_, _> = entries.map(|entry| (entry.key.clone(), entry)).collect();
        assert!(latest.len() >= 7);
        for (key, entry) in latest {
            assert_eq!(gateway.gate.store().registry.get(&key).as_deref(), Some(&entry));
        }
        let person = |claims| Draft::person("stoa.admin").claims(claims);
        let agent = |client_id| Draft::agent().claims(json!({"client_id": client_id}));
        for (draft, expected) in [
            (agent("existing-bot"), "forwarded"),
            (agent("managed-bot").claims(json!({"sub": "managed-bot"})), "forwarded"),
            (agent("removed-bot"), "agent_removed"),
            (agent("retired-bot"), "agent_removed"),
            (person(json!({"client_id": "released-bot"})), "forwarded"),
            (person(json!({"sub": "mallory"})), "caller_revoked"),
            (person(json!({"jti": "token-1"})), "token_revoked"),
            (person(json!({"sub": "carol"})), "forwarded"),
        ] {
            assert_eq!(gateway.reason(draft).await, expected);
        }
    }

    async fn assert_audit_chain_continues(&self, gateway: Gateway) {
        let (world, _) = gateway.stop().await;
        let recorded_line_count = self.read_file("audit.jsonl").lines().count();
        assert_eq!(world.audit()[0]["seq"], recorded_line_count + 1);
        let command = "audit verify audit.jsonl.1 audit.jsonl --key-file audit.key";
        toolgate(world.dir.path(), command, &[]).succeeded();
    }
}

#[tokio::test]
async fn embedded_state_directory_is_read() {
    let recording = Recording::load("embedded");
    // With the clock behind, only `proofs.newest` shows that the proof may be spent.
    let gateway = recording.start_gateway(recording.create_world(), recording.issued_at - 20).await;
    gateway.clock.step(20);
    assert_eq!(recording.replay_proof(&gateway).await, Spend::NeedsNonce);
    recording.assert_attestation_is_spent(&gateway).await;
    recording.assert_registry_is_complete(&gateway).await;
    recording.assert_audit_chain_continues(gateway).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn valkey_keys_are_read() {
    let (recording, valkey) = (Recording::load("shared"), Valkey::start("").await);
    recording.load_valkey_keys(&valkey);
    let mut world = recording.create_world();
    world.set("", json!({"store": {"url": valkey.url(), "timeout": "10s"}}));
    // The registry must come from Valkey, not from the replica's copy.
    fs::remove_file(world.path("state/registry.jsonl")).unwrap();
    let gateway = recording.start_gateway(world, recording.stopped_at).await;

    assert_eq!(recording.replay_proof(&gateway).await, Spend::Replayed);
    recording.assert_attestation_is_spent(&gateway).await;
    recording.assert_registry_is_complete(&gateway).await;
    assert_ownership_is_kept(&gateway).await;
    assert_consent_is_kept(&gateway, &recording.approval_ids).await;
    recording.assert_audit_chain_continues(gateway).await;
}

async fn assert_ownership_is_kept(gateway: &Gateway) {
    let owner = Draft::person("stoa.admin");
    let session_call = owner.clone().header("mcp-session-id", "session-0123456789abcdef");
    let task_call = owner.rpc("tasks/get", json!({"taskId": "task-1"}));
    for (call, denial) in [(session_call, "session_foreign"), (task_call, "task_foreign")] {
        assert_eq!(gateway.reason(call.clone().claims(json!({"sub": "eve"}))).await, denial);
        assert_eq!(gateway.reason(call).await, "forwarded");
    }
}

async fn assert_consent_is_kept(gateway: &Gateway, approval_ids: &BTreeMap<String, String>) {
    let consents = Consents {
        store: gateway.gate.store(),
        limits: gateway.gate.snapshot().approvals.limits,
        now: gateway.clock.now(),
    };
    for (case, status, expected_reasons) in [
        ("requested", "requested", ["approval_required"; 2]),
        ("large", "requested", ["approval_required"; 2]),
        ("once", "granted", ["forwarded", "approval_required"]),
        ("session", "granted", ["forwarded"; 2]),
        ("consumed", "consumed", ["approval_required"; 2]),
        ("denied", "denied", ["approval_denied"; 2]),
        ("revoked", "revoked", ["approval_required"; 2]),
    ] {
        let consent = consents.get(&approval_ids[case]).await.unwrap().unwrap();
        assert_eq!(consent.status.as_str(), status);
        assert_eq!(consents.outcome(&consent).await.unwrap().is_some(), case == "consumed");
        let details = consents.details(&consent).await.unwrap().unwrap();
        let arguments: Value = serde_json::from_str(&details.arguments).unwrap();
        assert_eq!(arguments["case"], case);
        let call = Draft::person("stoa.admin")
            .tool("acme:crm:merge", arguments)
            .header("toolgate-conversation", "chat");
        for expected in expected_reasons {
            let response = gateway.send(call.clone()).await;
            assert_eq!(response.reason(), expected, "{case}");
            if status == "requested" {
                assert_eq!(response.header("x-toolgate-approval"), Some(consent.id.as_str()));
            }
        }
    }
}
