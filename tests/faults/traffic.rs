//! Clients at both doors, who mix valid calls with replays and with calls that must be refused.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use toolgate::base::clock::{Clock, SKEW};
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use crate::site::{DOORS, HIDDEN_TOOL, Site};
use crate::sized;
use crate::support::{Draft, Wire, eventually};

pub const BEARER: &str = "a bearer token";
pub const PROOF: &str = "a proof";
pub const PLAIN_PROOF: &str = "a proof from a client that ignores nonces";
pub const LIST: &str = "a list";
pub const REPLAY: &str = "a replay";
pub const UNKNOWN_KEY: &str = "a token of an unknown key";

pub const FORWARDED: &str = "forwarded";
/// No verdict came: the connection failed, or Envoy answered for a gate that did not.
pub const GONE: &str = "gone";

/// Numbers each request. A replay repeats the number.
pub const MARK: &str = "x-test-request";
/// Names a request that must not reach the upstream.
pub const FORBIDDEN: &str = "x-test-forbidden";

pub struct Traffic<'s> {
    pub site: &'s Site,
    /// How often each call got each answer at each door.
    pub answers: RefCell<BTreeMap<(&'static str, String, &'static str), usize>>,
    /// The decisions that clients were told had not been recorded.
    pub unrecorded: RefCell<HashSet<String>>,
    calls: RefCell<Vec<Rc<Call>>>,
    /// The calls whose answers the test waits for. They get every other turn.
    awaited: RefCell<Vec<&'static str>>,
    /// Those that may have reached the upstream.
    proofs: RefCell<Vec<Wire>>,
    sent: Cell<usize>,
    is_stopped: Cell<bool>,
}

struct Call {
    name: &'static str,
    draft: Draft,
    may_pass: bool,
    /// With the time that it was made. It is kept for a while, so that the gate has it cached.
    token: RefCell<(i64, String)>,
}

impl<'s> Traffic<'s> {
    /// Runs `faults` under load, from the moment that valid calls pass until they pass again.
    pub async fn during(site: &'s Site, faults: impl AsyncFnOnce(&Self)) -> Self {
        let traffic = Self {
            site,
            answers: RefCell::default(),
            unrecorded: RefCell::default(),
            calls: RefCell::default(),
            awaited: RefCell::default(),
            proofs: RefCell::default(),
            sent: Cell::new(0),
            is_stopped: Cell::new(false),
        };
        traffic.add_usual_calls();
        let faults = async {
            traffic.recovers().await;
            faults(&traffic).await;
            traffic.recovers().await;
            traffic.is_stopped.set(true);
        };
        tokio::join!(faults, join_all((0..2 * clients_a_door()).map(|own| traffic.client(own))));
        traffic
    }

    fn add_usual_calls(&self) {
        let stranger = || Signer::generate(Algorithm::Es256).unwrap();
        let forged = person().signed_by(stranger());
        self.allow(BEARER, person());
        self.allow(PROOF, agent());
        // Dated as far ahead as may be, it is the first to pass after a start, and lasts longest.
        self.allow(PLAIN_PROOF, agent().ignoring_nonces().proof_age(-SKEW));
        self.allow(LIST, person().rpc("tools/list", json!({})));
        self.forbid("a tool off the whitelist", agent().tool("acme:crm:export", json!({})));
        self.forbid("a large refund", person().tool("acme:crm:refund", json!({"amount": 101})));
        self.forbid("a call that nobody approved", agent().tool("acme:crm:delete", json!({})));
        self.forbid("a stolen token", agent().proved_by(stranger()));
        self.forbid("an expired token", person().time("iat", -90_600).time("exp", -90_000));
        self.forbid(UNKNOWN_KEY, forged.clone());
        self.forbid("a forged token", forged.token_header(self.site.world.issuer.token_header()));
    }

    /// Adds a call that may pass, in place of any of that name.
    pub fn allow(&self, name: &'static str, draft: Draft) {
        self.add(Call { name, draft, may_pass: true, token: RefCell::default() });
    }

    pub fn forbid(&self, name: &'static str, draft: Draft) {
        self.add(Call { name, draft, may_pass: false, token: RefCell::default() });
    }

    fn add(&self, call: Call) {
        let mut calls = self.calls.borrow_mut();
        calls.retain(|own| own.name != call.name);
        calls.push(Rc::new(call));
    }

    /// Waits until the call has got this answer some more times at each door.
    pub async fn sees(&self, call: &'static str, answer: &str) {
        let count = |door| *self.answers.borrow().get(&(call, answer.into(), door)).unwrap_or(&0);
        // More than can be under way already.
        let wanted = DOORS.map(|door| (door, count(door) + sized(2, 1) * clients_a_door() + 1));
        let is_seen = async || wanted.iter().all(|&(door, wanted)| count(door) >= wanted);
        self.awaited.borrow_mut().push(call);
        eventually(&format!("{call} is `{answer}`"), is_seen).await;
        self.awaited.borrow_mut().retain(|&own| own != call);
    }

    pub async fn recovers(&self) {
        join_all([BEARER, PROOF, LIST].map(|call| self.sees(call, FORWARDED))).await;
    }

    /// How many answers there were that `counts` takes, given the call and the answer.
    pub fn count(&self, counts: impl Fn(&str, &str) -> bool) -> usize {
        let answers = self.answers.borrow();
        let counted = answers.iter().filter(|((call, answer, _), _)| counts(call, answer));
        counted.map(|(_, count)| count).sum()
    }

    #[track_caller]
    pub fn assert_no_valid_call_was_refused(&self) {
        let valid = [BEARER, PROOF, LIST];
        assert_eq!(self.count(|call, answer| valid.contains(&call) && answer != FORWARDED), 0);
    }

    async fn client(&self, number: usize) {
        let door = number % 2;
        let client = Client::new(self.site.doors()[door], number % 4 >= 2);
        for turn in (3 * number..MAX_TURNS).take_while(|_| !self.is_stopped.get()) {
            let (name, answer) = match self.call_for(turn) {
                Some(call) => (call.name, self.make(&client, &call).await),
                None => {
                    let Some(wire) = self.earlier_proof(turn / 2) else { continue };
                    (REPLAY, client.send(&wire).await)
                }
            };
            if answer.verdict == "audit_unavailable" {
                self.unrecorded.borrow_mut().extend(answer.decision);
            }
            *self.answers.borrow_mut().entry((name, answer.verdict, DOORS[door])).or_default() += 1;
            tokio::time::sleep(Duration::from_millis(sized(1, 15))).await;
        }
    }

    /// None stands for a replay.
    fn call_for(&self, turn: usize) -> Option<Rc<Call>> {
        let (calls, awaited) = (self.calls.borrow(), self.awaited.borrow());
        if turn.is_multiple_of(2) && !awaited.is_empty() {
            let name = awaited[turn / 2 % awaited.len()];
            return calls.iter().find(|call| call.name == name).cloned();
        }
        calls.get(turn / 2 % (calls.len() + 2)).cloned()
    }

    async fn make(&self, client: &Client, call: &Call) -> Answer {
        let attempt = async |nonce: Option<&str>| {
            let wire = self.sign(call, nonce);
            let answer = client.send(&wire).await;
            if [PROOF, PLAIN_PROOF].contains(&call.name) && answer.decision.is_none() {
                self.proofs.borrow_mut().push(wire);
            }
            answer
        };
        let first = attempt(None).await;
        match first.verdict == "nonce_required" && call.draft.follows_nonce {
            true => attempt(first.nonce.as_deref()).await,
            false => first,
        }
    }

    fn sign(&self, call: &Call, nonce: Option<&str>) -> Wire {
        let (world, now) = (&self.site.world, Clock::system().now());
        let mut token = call.token.borrow_mut();
        if now.unix() - token.0 > 30 {
            *token = (now.unix(), call.draft.token(world, now));
        }
        let mut wire = call.draft.wire_with(&token.1, world, now, nonce);
        wire.headers.push((MARK.into(), self.sent.replace(self.sent.get() + 1).to_string()));
        wire.headers.extend((!call.may_pass).then(|| (FORBIDDEN.into(), call.name.into())));
        wire
    }

    /// By turns the latest, and one from anywhere in the past.
    fn earlier_proof(&self, turn: usize) -> Option<Wire> {
        let proofs = self.proofs.borrow();
        let age = (turn % 2 * turn * 7919).checked_rem(proofs.len())?;
        proofs.iter().nth_back(age).cloned()
    }
}

impl Drop for Traffic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for ((call, answer, door), count) in self.answers.borrow().iter() {
                eprintln!("{call}, at {door}: {count} {answer}");
            }
        }
    }
}

/// Keeps its connections open.
#[derive(Clone)]
pub struct Client(reqwest::Client);

pub struct Answer {
    pub status: u16,
    /// A refusal's code, [`FORWARDED`] or [`GONE`].
    pub verdict: String,
    /// The id of a refusal.
    pub decision: Option<String>,
    pub nonce: Option<String>,
}

impl Client {
    pub fn new(door: SocketAddr, http2: bool) -> Self {
        let url = format!("http://{door}").parse().unwrap();
        let client = toolgate::base::http::client(&url, None, Duration::from_mins(1)).unwrap();
        let client = client.resolve("mcp.test", door);
        Self(if http2 { client.http2_prior_knowledge() } else { client }.build().unwrap())
    }

    pub async fn send(&self, wire: &Wire) -> Answer {
        let url = format!("http://{}{}", wire.host, wire.target);
        let request = self.0.request(wire.method.parse().unwrap(), url).body(wire.body.clone());
        let request =
            wire.headers.iter().fold(request, |all, (name, value)| all.header(name, value));
        let Ok(response) = request.send().await else {
            return Answer { status: 0, verdict: GONE.into(), decision: None, nonce: None };
        };
        let [reason, decision, nonce] =
            ["x-toolgate-reason", "x-toolgate-decision-id", "dpop-nonce"]
                .map(|name| Some(response.headers().get(name)?.to_str().unwrap().to_owned()));
        let (status, body) =
            (response.status().as_u16(), response.bytes().await.unwrap_or_default());
        let body = String::from_utf8_lossy(&body);
        assert!(!body.contains(HIDDEN_TOOL), "a list was not filtered");
        let unrefused = if status == 200 && body.contains("result") { FORWARDED } else { GONE };
        Answer { status, verdict: reason.unwrap_or(unrefused.into()), decision, nonce }
    }
}

pub fn person() -> Draft {
    at_midlife(Draft::person("stoa.consumer"))
}

pub fn agent() -> Draft {
    at_midlife(Draft::agent())
}

/// Its token holds while the gate's clock is a few minutes off, either way.
fn at_midlife(draft: Draft) -> Draft {
    draft.time("iat", -300).time("exp", 300)
}

fn clients_a_door() -> usize {
    sized(8, 2)
}

const MAX_TURNS: usize = 200_000;
