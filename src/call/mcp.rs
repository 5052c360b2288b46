//! Reads a request to an MCP server as exactly one message, for every revision.

mod mirror;
mod state;

use std::borrow::Cow;

use self::state::session;
pub use self::state::{Awaits, Continuation, State};
use super::body::{self, check_case};
use super::{Header, Request, uri};
use crate::base::json::Json;
use crate::base::names::{excerpt, plain_uri};
use crate::denial::{Denial, Reason};

/// A message, or why it is none. The id is kept either way, for the refusal to echo.
pub struct Message<'a> {
    pub id: Option<Json<'a>>,
    pub method: Option<Cow<'a, str>>,
    pub action: Result<Action<'a>, Denial>,
    pub state: State<'a>,
}

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    /// Keeps the protocol going, and uses no tool, resource or prompt.
    Housekeeping,
    Tool {
        name: Cow<'a, str>,
        arguments: Json<'a>,
    },
    Prompt {
        name: Cow<'a, str>,
        arguments: Json<'a>,
    },
    Resources(Vec<Cow<'a, str>>),
}

impl<'a> Message<'a> {
    pub fn read(request: &Request<'a>) -> Self {
        let mut message = Self {
            id: None,
            method: None,
            action: Ok(Action::Housekeeping),
            state: State::default(),
        };
        message.action = message.action_of(request);
        message
    }

    fn action_of(&mut self, request: &Request<'a>) -> Result<Action<'a>, Denial> {
        uri::query_pairs(request.query())?;
        self.state.session = session(request)?;
        match request.method {
            "POST" => {}
            "GET" | "DELETE" => {
                Reason::BodyUnexpected.unless(!request.has_body())?;
                mirror::check(&request.headers, None, &Json::Null)?;
                let is_resumption = request.headers.has(Header::LastEventId);
                self.state.continuation = is_resumption.then_some(Continuation::Resumption);
                self.state.awaits = match request.method {
                    // A stream that is resumed replays the answers that the client missed.
                    _ if is_resumption => Awaits::List,
                    "GET" => Awaits::Stream,
                    // The status says whether the session has ended.
                    _ => Awaits::Anything,
                };
                return Ok(Action::Housekeeping);
            }
            _ => return Err(Reason::HttpMethodRefused.into()),
        }

        let mut envelope = body::json(request)?;
        let invalid = |cause| Reason::MessageInvalid.because(cause);
        Reason::BatchUnsupported.unless(!matches!(envelope, Json::Array(_)))?;
        let id = envelope.take("id");
        self.id = id.clone().filter(is_id);
        check_case(&envelope, ENVELOPE_KEYS, Reason::JsonAmbiguous)?;
        (envelope.str_at("jsonrpc") == Some("2.0"))
            .ok_or_else(|| invalid("`jsonrpc` must be \"2.0\""))?;

        let answers = ["result", "error"].iter().filter(|key| envelope.get(key).is_some()).count();
        let method = match (envelope.take("method"), answers) {
            (Some(Json::String(method)), 0) => self.method.insert(method),
            // An error that answers an unreadable request has no id.
            (None, 1) if self.id.is_some() || envelope.get("error").is_some() => {
                if let (Some(id), Some(result)) = (self.id.take(), envelope.take("result")) {
                    self.state.read_response(&id, result)?;
                }
                mirror::check(&request.headers, None, &Json::Null)?;
                return Ok(Action::Housekeeping);
            }
            _ => {
                return Err(invalid("it needs one of a string `method`, a `result` or an `error`"));
            }
        };
        match (method.starts_with("notifications/"), &id, &self.id) {
            (true, None, _) | (false, _, Some(_)) => {}
            (true, Some(_), _) => return Err(invalid("a notification has no `id`")),
            (false, _, None) => {
                return Err(invalid(
                    "a request needs an `id`: an integer, or a string of up to 1 KiB",
                ));
            }
        }

        let mut params = object_or_empty(envelope.take("params"), "`params` must be an object")?;
        check_case(&params, PARAMS_KEYS, Reason::JsonAmbiguous)?;
        mirror::check(&request.headers, Some(method), &params)?;
        self.state.read(method, &mut params)?;
        action(method, params)
    }
}

fn action<'a>(method: &str, mut params: Json<'a>) -> Result<Action<'a>, Denial> {
    let arguments = |params: &mut Json<'a>| {
        object_or_empty(params.take("arguments"), "`arguments` must be an object")
    };
    match method {
        "tools/call" => Ok(Action::Tool {
            name: text(&mut params, "name")?,
            arguments: arguments(&mut params)?,
        }),
        "prompts/get" => Ok(Action::Prompt {
            name: text(&mut params, "name")?,
            arguments: arguments(&mut params)?,
        }),
        "resources/read" | "resources/subscribe" | "resources/unsubscribe" => {
            resources(vec![text(&mut params, "uri")?])
        }
        "completion/complete" => completion(params.take("ref").unwrap_or(Json::Null)),
        "subscriptions/listen" => listen(object_or_empty(
            params.take("notifications"),
            "`notifications` must be an object",
        )?),
        "initialize"
        | "server/discover"
        | "ping"
        | "tools/list"
        | "resources/list"
        | "resources/templates/list"
        | "prompts/list"
        | "logging/setLevel"
        | "tasks/get"
        | "tasks/result"
        | "tasks/update"
        | "tasks/cancel"
        | "tasks/list"
        | "notifications/initialized"
        | "notifications/cancelled"
        | "notifications/progress"
        | "notifications/roots/list_changed"
        | "notifications/tasks/status" => Ok(Action::Housekeeping),
        _ => Err(Reason::MethodUnknown.because(format!("`{}`", excerpt(method)))),
    }
}

fn completion(mut reference: Json<'_>) -> Result<Action<'_>, Denial> {
    check_case(&reference, &["type", "name", "uri"], Reason::JsonAmbiguous)?;
    match (reference.str_at("type"), reference.get("name"), reference.get("uri")) {
        (Some("ref/prompt"), _, None) => Ok(Action::Prompt {
            name: text(&mut reference, "name")?,
            arguments: Json::EMPTY_OBJECT,
        }),
        (Some("ref/resource"), None, _) => resources(vec![text(&mut reference, "uri")?]),
        _ => Err(Reason::ParamsInvalid.because("`ref` must name one prompt or one resource")),
    }
}

fn listen(mut filter: Json<'_>) -> Result<Action<'_>, Denial> {
    check_case(&filter, &["resourceSubscriptions", "taskIds"], Reason::JsonAmbiguous)?;
    let invalid =
        || Reason::ParamsInvalid.because("`resourceSubscriptions` must list at most 1000 URIs");
    match filter.take("resourceSubscriptions") {
        None | Some(Json::Null) => Ok(Action::Housekeeping),
        Some(Json::Array(uris)) if uris.len() <= MAX_SUBSCRIPTIONS => {
            resources(uris.into_iter().map(string).collect::<Option<_>>().ok_or_else(invalid)?)
        }
        Some(_) => Err(invalid()),
    }
}

fn resources(uris: Vec<Cow<'_, str>>) -> Result<Action<'_>, Denial> {
    uris.iter().try_for_each(|resource| uri::check_resource(resource))?;
    let uris: Vec<_> = uris.into_iter().map(plain_uri).collect();
    Ok(if uris.is_empty() { Action::Housekeeping } else { Action::Resources(uris) })
}

fn text<'a>(object: &mut Json<'a>, key: &str) -> Result<Cow<'a, str>, Denial> {
    let value = object.take(key).and_then(string);
    value.ok_or_else(|| Reason::ParamsInvalid.because(format!("`{key}` must be a string")))
}

fn string(value: Json<'_>) -> Option<Cow<'_, str>> {
    if let Json::String(text) = value { Some(text) } else { None }
}

fn object_or_empty<'a>(value: Option<Json<'a>>, cause: &'static str) -> Result<Json<'a>, Denial> {
    match value {
        None | Some(Json::Null) => Ok(Json::EMPTY_OBJECT),
        Some(object @ Json::Object(_)) => Ok(object),
        Some(_) => Err(Reason::ParamsInvalid.because(cause)),
    }
}

fn is_id(id: &Json<'_>) -> bool {
    match id {
        Json::String(text) => text.len() <= MAX_ID_BYTES,
        _ => id.as_f64().is_some_and(|number| number.fract() == 0.0),
    }
}

/// The revisions whose messages the gate can read, newest first.
pub const REVISIONS: [&str; 4] = [MODERN, "2025-11-25", "2025-06-18", "2025-03-26"];
/// The first revision with no handshake, and with mirrored headers.
pub const MODERN: &str = "2026-07-28";
pub const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";

const ENVELOPE_KEYS: &[&str] = &["jsonrpc", "id", "method", "params", "result", "error"];
const PARAMS_KEYS: &[&str] = &[
    "name",
    "arguments",
    "uri",
    "ref",
    "notifications",
    "taskId",
    "task",
    "inputResponses",
    "_meta",
];
const MAX_ID_BYTES: usize = 1024;
const MAX_SUBSCRIPTIONS: usize = 1000;
