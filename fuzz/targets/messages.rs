//! Strict JSON agrees with a second reader, and a server that folds case reads the gate's call.
//!
//! An input is header lines, an empty line, and a body.

#![no_main]

use libfuzzer_sys::fuzz_target;
use toolgate::base::json::Json;
use toolgate::base::names::plain_uri;
use toolgate::call::mcp::{Action, Message};
use toolgate::call::{Header, Headers, Request};
use toolgate_fuzz::{second_reader, split};

fuzz_target!(|input: &[u8]| {
    let (head, body) = split(input, b"\n\n").unwrap_or((b"", input));
    let envelope = second_reader::strict(body);
    assert_eq!(Json::parse(body).ok(), envelope);

    let head = String::from_utf8_lossy(head);
    let lines = head.lines().filter_map(|line| line.split_once(": "));
    let headers = lines.chain([("content-type", "application/json")]);
    let headers = Headers::new(headers.map(|(name, value)| (name, value.as_bytes())).collect());
    let request = Request { method: "POST", target: "/mcp", headers, body, ..Request::default() };
    let message = Message::read(&request);
    let Ok(action) = &message.action else { return };

    let envelope = envelope.unwrap();
    let text = |path: &[&str]| field(&envelope, path).and_then(Json::as_str);
    let method = text(&["method"]);
    assert_eq!(message.method.as_deref(), method);
    assert_eq!(message.id.as_ref(), method.and(field(&envelope, &["id"])));
    assert_eq!(*action, served(&envelope));

    let named =
        text(&["params", "taskId"]).filter(|_| method.is_some_and(|m| m.starts_with("tasks/")));
    let holder = if method.is_some() { "params" } else { "result" };
    let related = text(&[holder, "_meta", "io.modelcontextprotocol/related-task", "taskId"]);
    let watched = field(&envelope, &["params", "notifications", "taskIds"])
        .filter(|_| method == Some("subscriptions/listen"));
    let watched = watched.into_iter().flat_map(Json::items).filter_map(Json::as_str);
    for task in watched.chain(named).chain(related) {
        assert!(message.state.tasks.iter().any(|own| own == task), "{task} has no owner's check");
    }

    let mirrored = |header| request.headers.one(header).unwrap();
    assert!(mirrored(Header::McpMethod).is_none_or(|mirrored| Some(mirrored) == method));
    if let (Some("tools/call"), Some(name)) = (method, mirrored(Header::McpName)) {
        assert!(name.starts_with("=?base64?") || Some(name) == text(&["params", "name"]));
    }
});

/// What a server would do, if it took keys in any case.
fn served<'a>(envelope: &'a Json<'a>) -> Action<'a> {
    let param = |path: &[&str]| field(field(envelope, &["params"])?, path);
    let text = |path: &[&str]| param(path).unwrap().as_str().unwrap().into();
    let arguments = || match param(&["arguments"]) {
        None | Some(Json::Null) => Json::EMPTY_OBJECT,
        Some(arguments) => arguments.clone(),
    };
    match field(envelope, &["method"]).and_then(Json::as_str).unwrap_or_default() {
        "tools/call" => Action::Tool { name: text(&["name"]), arguments: arguments() },
        "prompts/get" => Action::Prompt { name: text(&["name"]), arguments: arguments() },
        "resources/read" | "resources/subscribe" | "resources/unsubscribe" => {
            Action::Resources(vec![plain_uri(text(&["uri"]))])
        }
        "completion/complete" => match (param(&["ref", "name"]), param(&["ref", "uri"])) {
            (Some(_), None) => {
                Action::Prompt { name: text(&["ref", "name"]), arguments: Json::EMPTY_OBJECT }
            }
            (None, Some(_)) => Action::Resources(vec![plain_uri(text(&["ref", "uri"]))]),
            both => panic!("{both:?}"),
        },
        "subscriptions/listen"
            if let Some(uris @ [_, ..]) =
                param(&["notifications", "resourceSubscriptions"]).map(Json::items) =>
        {
            Action::Resources(
                uris.iter().map(|uri| plain_uri(uri.as_str().unwrap().into())).collect(),
            )
        }
        _ => Action::Housekeeping,
    }
}

/// Prefers a key in another case to the key itself, so that any such key shows as a difference.
fn field<'j, 'a>(value: &'j Json<'a>, path: &[&str]) -> Option<&'j Json<'a>> {
    let fold = |key: &str| {
        key.replace('ſ', "s").replace('\u{212a}', "k").replace(['İ', 'ı'], "i").to_ascii_lowercase()
    };
    path.iter().try_fold(value, |value, name| {
        let alike = value.members().iter().filter(|(key, _)| fold(key) == fold(name));
        alike.max_by_key(|(key, _)| key != name).map(|(_, member)| member)
    })
}
