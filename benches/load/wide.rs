//! Each feature and each algorithm, beside the plain call.

use serde_json::{Value, json};
use toolgate::dev::load::Progress;
use toolgate::dev::signer::merged;
use toolgate::identity::jws::Algorithm;

use crate::calls::{Ask, Bound, Calls};
use crate::rounds::{compare, open, quantiles};
use crate::servers::{Kind, Server};
use crate::setup::{POLICY, Setup};
use crate::support::ISSUER;
use crate::support::peers::{self, Opa, replaced};
use crate::support::servers::Recorder;
use crate::work::{AGENTS_A_TENANT, Work, claims};
use crate::{sized, table};

const PLAIN: Calls = Calls { name: "`token`", count: 6000, ..Calls::TOKEN };
const MISS: Calls = Calls { name: "`miss`", count: 3000, ..Calls::MISS };

/// OPA and the issuer run on the load's core, and their CPU is not counted.
pub async fn features() {
    let work = Work::new();
    let start = async |setup| Server::toolgate(&work, setup).await;
    let plain = start(work.setup()).await;
    // The load has checks alone, so no response issues its session ids.
    let crowded = start(work.setup().set("", json!({"inspect_responses": false}))).await;
    let unix = start(work.setup().set("/listen", json!({"ext_authz": "unix:gate.sock"}))).await;
    let mut pair = work.setup();
    pair.workers = 2;
    let (pair, rest) = (start(pair).await, start(rest(work.setup())).await);
    let large = start(large_policy(work.setup())).await;

    let opa = Opa::start(peers::opa(), plain.setup.path(), &["policy.rego", "data.json"]).await;
    let policy = json!({"opa": format!("http://{}", opa.address), "timeout": "10s"});
    let remote = start(work.setup().set("", json!({"policy": policy}))).await;

    let issuer = Recorder::start(|wire| {
        let agent = str::from_utf8(&wire.body).unwrap().split('-').nth(1).unwrap();
        let claims = claims(ISSUER, agent.parse().unwrap());
        (200, merged(claims, json!({"active": true})).to_string())
    });
    let endpoint = format!("http://{}/introspect", issuer.await.address);
    let asks = json!({"client_id": "gate", "client_secret": "secret", "endpoint": endpoint});
    let opaque =
        start(work.setup().set("/issuers/0", json!({"introspection": asks, "allow_http": true})))
            .await;
    let unsigned = Calls { name: "Opaque token, known", signed: None, ..PLAIN };

    // RS256 would take a minute to sign them.
    let keys = work.key_set([Algorithm::Es256]);
    let many = start(work.setup().file("jwks.json", keys)).await;
    let (tokens, signed) = (sized(100_000, 3000), Some(Algorithm::Es256));
    let live =
        Calls { name: format!("{tokens} live ES256 tokens").leak(), tokens, signed, ..PLAIN };

    let (callers, session) = (AGENTS_A_TENANT, Some("mcp-session-id"));
    // A remote decision is cached by all the arguments.
    let repeated = Ask::OneOf { calls: 100, needs_approval: false };
    compare(&[
        (&plain, PLAIN),
        (&unix, PLAIN.named("Over a Unix socket")),
        (&pair, PLAIN.named("Two workers, two connections")),
        (&rest, Calls { name: "REST", ask: Ask::Rest, callers, ..PLAIN }),
        (&crowded, Calls { name: "A core tool, by a person", ask: Ask::Core, ..PLAIN }),
        (&crowded, Calls { name: "A session header", session, ..PLAIN }),
        (&crowded, Calls { name: "8 kB token", groups: 140, count: 3000, ..PLAIN }),
        (&crowded, Calls { name: "60 headers", more_headers: 48, count: 3000, ..PLAIN }),
        (&many, live),
        (&opaque, unsigned),
        (&opaque, Calls { name: "Opaque token, new", new_token: true, count: 1000, ..unsigned }),
        (&plain, MISS),
        (&pair, MISS.named("Two workers, `miss`")),
        (&large, PLAIN.named("500 rules and 10 MB of data, cached")),
        (&large, Calls { name: "500 rules and 10 MB of data, `miss`", count: 200, ..MISS }),
        (&remote, Calls { name: "Remote OPA, 100 calls repeated", ask: repeated, ..PLAIN }),
        (&remote, Calls { name: "Remote OPA, `miss`", count: 600, ..MISS }),
    ])
    .await;
}

fn rest(mut setup: Setup) -> Setup {
    for (name, tool) in setup.config["catalog"]["apis"][0]["tools"].as_object_mut().unwrap() {
        tool["route"] = format!("POST /orders/{{id}}/{name}").into();
    }
    setup
        .set("/servers/0", json!({"protocol": "rest", "api": "tenant0:api0"}))
        .file("policy.rego", replaced(POLICY, "arguments.amount", "arguments.body.amount"))
}

/// One rule in ten is about the API that is called.
fn large_policy(setup: Setup) -> Setup {
    let rules = (0..500).map(|rule| {
        let (api, limit) = (rule % 10, format!("data.accounts[\"account-{rule}\"].limit"));
        format!("deny contains \"rule {rule}\" if {{\n\tinput.tool.api == \"api{api}\"\n\tinput.arguments.amount > {limit}\n}}\n")
    });
    let accounts = (0..sized(100_000, 10_000)).map(|index| {
        let owner = format!("owner-{index}@customers.example.com");
        let account = json!({"limit": 1_000_000_000, "region": "eu-west", "owner": owner});
        (format!("account-{index}"), account)
    });
    setup
        .set("/policy", json!({"data": ["data.json", "accounts.json"], "timeout": "10s"}))
        .file("accounts.json", json!({"accounts": Value::from_iter(accounts)}).to_string())
        .file("policy.rego", POLICY.to_owned() + &rules.collect::<String>())
}

pub async fn algorithms() {
    let all = || Algorithm::NAMES.iter().filter_map(|name| Algorithm::from_word(name));
    let work = Work::new();
    let server = Server::toolgate(&work, work.setup().file("jwks.json", work.key_set(all()))).await;
    // Signing with RSA takes far longer than checking, and is most of this part's time.
    let few = Calls { count: 250, ..PLAIN };
    let tokens = all().map(|algorithm| {
        let name = format!("New {algorithm} token").leak();
        Calls { name, new_token: true, signed: Some(algorithm), ..few }
    });
    let proofs = all().map(|algorithm| {
        let name = format!("Known token, {algorithm} proof").leak();
        Calls { name, bound: Bound::Proof(algorithm), ..few }
    });
    let rows = [PLAIN].into_iter().chain(tokens).chain(proofs).map(|calls| (&server, calls));
    compare(&rows.collect::<Vec<_>>()).await;
}

/// Ordinary checks at a steady rate, while another connection sends dear ones.
pub async fn neighbours() {
    const SLOW: &str = "deny contains \"slow\" if {\n\tinput.arguments.amount < 0\n\tsome a in data.rows\n\tsome b in data.rows\n\ta + b == input.arguments.amount\n}\n";
    let work = Work::new();
    let setup = work
        .setup()
        .set("/policy", json!({"data": ["data.json", "rows.json"], "timeout": "10s"}))
        .file("rows.json", json!({"rows": Value::from_iter(0..sized(150, 30))}).to_string())
        .file("policy.rego", [POLICY, SLOW].concat());
    let server = Server::toolgate(&work, setup).await;
    let body =
        |name, records| Calls { name, ask: Ask::Body { bytes: 1_000_000, records }, ..PLAIN };
    let slow = Calls { name: "a slow policy", ask: Ask::Slow, ..PLAIN };
    let (steady, rare) = (open(sized(1000.0, 200.0), 2.0), open(10.0, 2.0));
    let head = format!("{} a second of | Beside 10 a second of", steady.rate.unwrap());
    table(2, &format!("{head} | p50 | p99 | p99.9 | The neighbour's p50"));
    server.saturate(PLAIN).await;
    for (calls, neighbour) in [
        (PLAIN, None),
        (PLAIN, Some(slow)),
        (PLAIN, Some(body("1 MB of text", false))),
        (PLAIN, Some(body("1 MB of records", true))),
        (MISS, None),
        (MISS, Some(slow)),
    ] {
        let dear = neighbour.map(|calls| (calls, work.bodies(calls, Kind::Toolgate, rare.count)));
        let (own, progress) =
            (work.bodies(calls, Kind::Toolgate, steady.count), Progress::default());
        let beside = async {
            let Some((calls, bodies)) = &dear else { return String::new() };
            format!("{:.0} µs", server.load(*calls, bodies, rare, &progress).await.micros(0.5))
        };
        let (measured, beside) = tokio::join!(server.load(calls, &own, steady, &progress), beside);
        let name = neighbour.map_or("nothing", |calls| calls.name);
        println!("| {} | {name} | {} | {beside} |", calls.name, quantiles(&measured));
    }
}
