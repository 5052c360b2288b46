//! Random sequences of calls, answers and clock steps, against a model of the manual's rules.

use std::collections::HashMap;

use proptest::prelude::*;
use serde_json::json;
use toolgate::approval::{Decision, Status};

use crate::desk::code;
use crate::support::{Gateway, seeded};
use crate::{ASKED, ONCE, SESSION, alice, delete, in_chat, world};

#[derive(Clone, Copy, Debug, PartialEq)]
struct Call {
    caller: u8,
    argument: u8,
    /// 0 is none.
    conversation: u8,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Call(Call),
    /// Counts back from the latest request.
    Repeat(usize),
    Decide(usize, Decision),
    End(usize),
    Wait(i64),
    Sweep,
}

struct Request {
    id: String,
    call: Call,
    status: Status,
    repeats: bool,
    expires: i64,
    /// Its index among the sessions.
    session: Option<usize>,
}

#[derive(Default)]
struct Model {
    now: i64,
    requests: Vec<Request>,
    /// Caller, conversation and end.
    sessions: Vec<(u8, u8, i64)>,
    refused_until: HashMap<(u8, u8), i64>,
}

const MAX_PENDING: usize = 3;
const SESSION_LIFE: i64 = 700;

impl Model {
    fn wait(&mut self, seconds: i64) {
        self.now += seconds;
        let due =
            self.requests.iter_mut().filter(|own| own.status.is_live() && own.expires <= self.now);
        due.for_each(|request| request.status = Status::Expired);
    }

    fn shortly(&self, session: Option<usize>) -> i64 {
        (self.now + 300).min(session.map_or(i64::MAX, |index| self.sessions[index].2))
    }

    /// The verdict, and the request that the caller is told of. `id` is for a new one.
    fn call(&mut self, call: Call, id: Option<&str>) -> (&'static str, Option<String>) {
        if self.refused_until.get(&(call.caller, call.argument)).is_some_and(|&end| self.now < end)
        {
            return ("approval_denied", None);
        }
        match self.requests.iter_mut().find(|own| own.call == call && own.status.is_live()) {
            Some(request) if request.status == Status::Requested => {
                return (ASKED, Some(request.id.clone()));
            }
            Some(request) => {
                if !request.repeats {
                    request.status = Status::Consumed;
                }
                return ("forwarded", None);
            }
            None => {}
        }
        let waits =
            |own: &&Request| own.call.caller == call.caller && own.status == Status::Requested;
        if self.requests.iter().filter(waits).count() >= MAX_PENDING {
            return ("approvals_pending", None);
        }
        let session = (call.conversation > 0).then(|| {
            let own = (call.caller, call.conversation);
            let open = self
                .sessions
                .iter()
                .position(|&(who, name, end)| (who, name) == own && self.now < end);
            open.unwrap_or_else(|| {
                self.sessions.push((own.0, own.1, self.now + SESSION_LIFE));
                self.sessions.len() - 1
            })
        });
        let id =
            id.filter(|id| self.requests.iter().all(|own| own.id != *id)).unwrap_or("a new id");
        let (status, expires) = (Status::Requested, self.shortly(session));
        self.requests.push(Request {
            id: id.into(),
            call,
            status,
            repeats: false,
            expires,
            session,
        });
        (ASKED, Some(id.into()))
    }

    fn decide(&mut self, index: usize, decision: Decision) -> &'static str {
        let Request { call, status, session, .. } = self.requests[index];
        let (status, expires) = match (status, decision, session) {
            (Status::Requested, ONCE, _) => (Status::Granted, self.shortly(session)),
            (Status::Requested, SESSION, Some(session)) => {
                (Status::Granted, self.sessions[session].2)
            }
            (Status::Requested, SESSION, None) => return "scope_not_offered",
            (Status::Requested, Decision::Deny, _) => {
                self.refused_until.insert((call.caller, call.argument), self.now + 600);
                (Status::Denied, 0)
            }
            (Status::Granted, Decision::Revoke, _) => (Status::Revoked, 0),
            _ => return "approval_settled",
        };
        let request = &mut self.requests[index];
        (request.status, request.expires, request.repeats) = (status, expires, decision == SESSION);
        "ok"
    }

    fn end(&mut self, session: usize) -> &'static str {
        if self.sessions[session].2 <= self.now {
            return "approval_unknown";
        }
        self.sessions[session].2 = self.now;
        for request in self.requests.iter_mut().filter(|own| own.session == Some(session)) {
            request.status = match request.status {
                Status::Granted => Status::Revoked,
                Status::Requested => Status::Expired,
                other => other,
            };
        }
        "ok"
    }
}

/// Returns how many calls passed.
async fn play(steps: Vec<Step>) -> usize {
    let mut world = world();
    let limits = json!({"max_pending": MAX_PENDING, "session": format!("{SESSION_LIFE}s")});
    world.set("", json!({"approvals": limits, "policy": null}));
    let gateway = Gateway::new(world);
    let (desk, mut model, mut passed) = (alice(&gateway).await, Model::default(), 0);
    for step in steps {
        let back = |count: usize| model.requests.len().checked_sub(count + 1);
        let call = match step {
            Step::Call(call) => Some(call),
            Step::Repeat(count) => back(count).map(|index| model.requests[index].call),
            Step::Decide(count, decision) if let Some(index) = back(count) => {
                let answer = desk.decide(&model.requests[index].id, decision).await;
                assert_eq!(code(answer), model.decide(index, decision));
                None
            }
            Step::End(count) if let Some(index) = back(count) => {
                let request = desk.approval(&model.requests[index].id).await.unwrap();
                if let Some(session) = model.requests[index].session {
                    let ended = desk.end_session(&request.session.unwrap().id).await;
                    assert_eq!(code(ended), model.end(session));
                }
                None
            }
            // An unanswered request is forgotten after an hour, which the model leaves out.
            Step::Wait(seconds) if model.now + seconds < 3600 => {
                gateway.clock.step(seconds);
                model.wait(seconds);
                None
            }
            _ => {
                gateway.gate.expire_consents().await;
                gateway.gate.store().maintain(gateway.clock.now());
                None
            }
        };
        if let Some(call) = call {
            let draft = delete(json!({"id": call.argument})).claims(json!({"sub": call.caller}));
            let name = ["", "a", "b"][usize::from(call.conversation)];
            let seen = gateway.send(in_chat(draft, name)).await;
            let id = seen.header("x-toolgate-approval");
            assert_eq!((seen.reason(), id.map(str::to_owned)), model.call(call, id));
            passed += usize::from(seen.upstream.is_some());
        }
        let listed = desk.approvals(&Status::ALL, None, 100).await.unwrap();
        let listed: HashMap<_, _> = listed.iter().map(|own| (&own.id, own.status)).collect();
        assert_eq!(listed, model.requests.iter().map(|own| (&own.id, own.status)).collect());
    }
    passed
}

#[test]
fn no_call_passes_without_a_live_matching_grant_and_no_once_grant_passes_twice() {
    let call = (0..2u8, 0..3u8, 0..3u8).prop_map(|(caller, argument, conversation)| Call {
        caller,
        argument,
        conversation,
    });
    let decisions = vec![ONCE, ONCE, SESSION, SESSION, SESSION, Decision::Deny, Decision::Revoke];
    let step = prop_oneof![
        4 => call.prop_map(Step::Call),
        5 => (0..3usize).prop_map(Step::Repeat),
        6 => (0..3usize, prop::sample::select(decisions)).prop_map(|(count, how)| Step::Decide(count, how)),
        1 => (0..3usize).prop_map(Step::End),
        2 => prop::sample::select(vec![1, 99, 100, 299, 300, 400]).prop_map(Step::Wait),
        1 => Just(Step::Sweep),
    ];
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let passed = std::cell::Cell::new(0);
    proptest!(seeded(64), |(steps in prop::collection::vec(step, 60))| {
        passed.set(passed.get() + runtime.block_on(play(steps)));
    });
    assert!(passed.get() > 100, "only {} calls passed", passed.get());
}
