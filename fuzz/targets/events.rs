//! A client sees no hidden tool and loses no other, however the upstream's answer is cut.
//!
//! An input is a body. It is tried as events and as JSON, as the answer to `tools/list` and to a
//! call in a session.

#![no_main]

use std::cell::RefCell;
use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use libfuzzer_sys::fuzz_target;
use serde_json::json;
use serde_json::value::RawValue;
use toolgate::base::clock::{Clock, Time};
use toolgate::gate::{Gate, Verdict};
use toolgate::serve::follow::Follower;
use toolgate_fuzz::{Draft, World, block_on, second_reader};

fuzz_target!(|body: &[u8]| {
    DOOR.with_borrow_mut(|door| {
        block_on(async {
            // The audit file and the tasks' owners would grow without end.
            if let Some(used) = door.take_if(|door| door.uses_left == 0) {
                used.gate.close().await;
            }
            let door = match door {
                Some(door) => door,
                None => door.insert(Door::open().await),
            };
            door.uses_left -= 1;
            for kind in [EVENTS, "application/json"] {
                check(door, &door.list, kind, body).await;
                check(door, &door.call, kind, body).await;
            }
        })
    })
});

async fn check(door: &Door, asked: &Verdict, kind: &str, body: &[u8]) {
    let is_list = asked.id == door.list.id;
    let sent = messages(kind, body, true);
    let is_plain_text = str::from_utf8(body).is_ok_and(|text| !text.starts_with('\u{feff}'));
    let mut seen = door.pass(asked, kind, body, body.len().max(1)).await;
    if seen.iter().any(|message| message.contains("\"cacheScope\"")) {
        // The stream may list a task before it hands it out, and the first pass made it the caller's.
        seen = door.pass(asked, kind, body, body.len().max(1)).await;
    }
    let size = 1 + usize::from(body.last().copied().unwrap_or_default()) % 7;
    assert_eq!(door.pass(asked, kind, body, size).await, seen, "in pieces of {size}");

    let is_refusal = |message: &str| message.contains(asked.id.as_str());
    assert!(seen.len() == sent.len() || seen.last().is_some_and(|last| is_refusal(last)));
    for (seen, sent) in seen.iter().zip(&sent).filter(|(seen, _)| !is_refusal(seen)) {
        let is_tool_result = result(sent, "content").is_some_and(|own| own.starts_with('['));
        // In a call's answer, a message that cannot be read is judged by its first telling member.
        let is_readable = is_plain_text && second_reader::strict(sent.as_bytes()).is_some();
        if !is_list && (is_tool_result || !is_readable) {
            continue;
        }
        let (seen, sent) = (tools(seen), tools(sent));
        let is_visible = |names: &Vec<String>| matches!(&names[..], [only] if ["acme:crm:search", "acme:crm:refund"].contains(&&**only));
        assert_eq!(seen, sent.into_iter().filter(is_visible).collect::<Vec<_>>());
    }
}

/// Every name that each listed tool gives itself.
fn tools(message: &str) -> Vec<Vec<String>> {
    let list = result(message, "tools").and_then(|list| serde_json::from_str(list).ok());
    let names = |item: &RawValue| {
        let members = second_reader::members(item.get()).unwrap_or_default().into_iter();
        let names = members.filter(|(key, _)| key == "name");
        names.map(|(_, name)| serde_json::from_str(name).unwrap_or_default()).collect()
    };
    list.map_or(Vec::new(), |items: Vec<&RawValue>| items.into_iter().map(names).collect())
}

/// Of repeated keys the last counts, as in JavaScript, Python and Go.
fn result<'m>(message: &'m str, name: &str) -> Option<&'m str> {
    ["result", name].into_iter().try_fold(message, |object, name| {
        Some(second_reader::members(object)?.into_iter().rfind(|(key, _)| key == name)?.1)
    })
}

/// What a client reads, by the HTML standard's rules. It also acts on an event that is cut short.
fn messages(kind: &str, body: &[u8], skips_any_mark: bool) -> Vec<String> {
    let text = String::from_utf8_lossy(body);
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    if kind != EVENTS {
        return vec![text.to_owned()];
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (mut messages, mut data) = (Vec::new(), Vec::new());
    for line in text.split('\n').chain([""]) {
        let unmarked = if skips_any_mark { line.trim_start_matches('\u{feff}') } else { line };
        match unmarked.split_once(':').unwrap_or((unmarked, "")) {
            ("data", value) => data.push(value.strip_prefix(' ').unwrap_or(value)),
            _ if line.is_empty() && !data.is_empty() => {
                messages.push(std::mem::take(&mut data).join("\n"));
            }
            _ => {}
        }
    }
    messages
}

struct Door {
    gate: Arc<Gate>,
    list: Verdict,
    call: Verdict,
    uses_left: u32,
    _world: World,
}

impl Door {
    async fn open() -> Self {
        let mut world = World::new();
        world.set("/agents/0", json!({"tools": ["acme:crm:search", "acme:crm:refund"]}));
        // The session id below comes from no response.
        world.set("", json!({"inspect_responses": false}));
        let clock = Clock::manual(Time::from_unix(1_800_000_000));
        let gate = Arc::new(Gate::open(Arc::new(world.snapshot()), clock.clone()).unwrap());
        // Past the time in which a new gate asks for nonces.
        clock.step(100);
        let check =
            async |draft: Draft| gate.check(&draft.wire(&world, clock.now(), None).request()).await;
        let list = check(Draft::agent().rpc("tools/list", json!({}))).await;
        let call = check(Draft::agent().header("mcp-session-id", "session")).await;
        Self { gate, list, call, uses_left: 10_000, _world: world }
    }

    async fn pass(&self, asked: &Verdict, kind: &str, body: &[u8], size: usize) -> Vec<String> {
        let mut follower = Follower::new(Arc::clone(&self.gate), asked.exchange().unwrap());
        let headers = HeaderMap::from_iter([(http::header::CONTENT_TYPE, kind.parse().unwrap())]);
        follower.head(200, &headers).await.unwrap();
        let mut passed = Vec::new();
        let pieces = body.chunks(size).map(|piece| (Bytes::copy_from_slice(piece), false));
        for (piece, is_last) in pieces.chain([(Bytes::new(), true)]) {
            match follower.body(piece, is_last).await {
                Ok(bytes) => passed.extend(bytes),
                Err(denial) => {
                    assert!(passed.is_empty(), "it is too late to refuse");
                    return vec![follower.fail(&denial).body];
                }
            }
        }
        assert_eq!(messages(kind, &passed, false), messages(kind, &passed, true));
        messages(kind, &passed, false)
    }
}

thread_local! {
    static DOOR: RefCell<Option<Door>> = const { RefCell::new(None) };
}

const EVENTS: &str = "text/event-stream";
