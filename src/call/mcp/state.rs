//! The sessions and tasks that a message names, and what its answer may hold.

use crate::base::json::Json;
use crate::call::body::check_case;
use crate::call::{Header, Request};
use crate::denial::{Denial, Reason};

/// What ties a message to earlier and later ones.
#[derive(Default)]
pub struct State<'a> {
    pub session: Option<&'a str>,
    pub tasks: Vec<String>,
    pub awaits: Awaits,
    /// Its answers to what the server, or the gate, asked about an earlier attempt.
    pub input_responses: Option<Json<'a>>,
    pub continuation: Option<Continuation>,
    /// It can be answered with a link for a person to open.
    pub takes_links: bool,
}

/// How a message relates to an earlier call, besides the tasks that it names.
#[derive(Debug, PartialEq, Eq)]
pub enum Continuation {
    /// It stops a call or a task.
    Cancellation,
    /// It resumes a stream with `Last-Event-ID`.
    Resumption,
    /// It is a non-empty result for the server's request with this canonical JSON `id`.
    Response { id: String },
}

/// What the answer may hold, that the gate needs to see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Awaits {
    #[default]
    Nothing,
    /// The id of a new session or task, or the answer to another request of its session.
    Anything,
    /// A long-lived stream, which must end with its token.
    Stream,
    List,
}

impl Awaits {
    /// Whether the response leaks data unless it is inspected.
    pub const fn requires_inspection(self) -> bool {
        matches!(self, Self::Stream | Self::List)
    }
}

impl<'a> State<'a> {
    pub(super) fn read(&mut self, method: &str, params: &mut Json<'a>) -> Result<(), Denial> {
        let declares = |path: &[&str]| {
            params.at(&["_meta", CAPABILITIES_KEY]).and_then(|all| all.at(path)).is_some()
        };
        self.takes_links = declares(&["elicitation", "url"]);
        self.awaits = match method {
            _ if method.ends_with("/list") => Awaits::List,
            "subscriptions/listen" => Awaits::Stream,
            "initialize" => Awaits::Anything,
            _ if method.starts_with("tasks/") => Awaits::Anything,
            // With the extension, a server may answer with a task unasked.
            _ if params.get("task").is_some() || declares(&["extensions", TASKS]) => {
                Awaits::Anything
            }
            // Servers pick the stream for an answer by its id, which a client can use twice.
            _ if self.session.is_some() && !method.starts_with("notifications/") => {
                Awaits::Anything
            }
            _ => Awaits::Nothing,
        };
        let named = match method {
            "subscriptions/listen" => params.at(&["notifications", "taskIds"]),
            _ if method.starts_with("tasks/") => params.get("taskId"),
            _ => None,
        };
        let named = match named {
            None | Some(Json::Null) => &[],
            Some(Json::Array(ids)) if method == "subscriptions/listen" => &ids[..],
            Some(id) => std::slice::from_ref(id),
        };
        (named.len() <= MAX_TASKS)
            .ok_or_else(|| Reason::ParamsInvalid.because("more than 100 tasks"))?;
        self.tasks = named.iter().map(task_id).collect::<Result<_, _>>()?;
        self.tasks.extend(related_task(Some(params))?);
        self.input_responses = params.take("inputResponses");
        if matches!(method, "tasks/cancel" | "notifications/cancelled") {
            self.continuation = Some(Continuation::Cancellation);
        }
        Ok(())
    }

    /// Reads the client's `result` for the server's request `id`.
    pub(super) fn read_response(&mut self, id: &Json<'_>, result: Json<'a>) -> Result<(), Denial> {
        self.tasks.extend(related_task(Some(&result))?);
        // The reply to a ping carries no input.
        if result != Json::EMPTY_OBJECT {
            self.continuation = Some(Continuation::Response { id: id.canonical() });
            let key = id.as_str().map_or_else(|| id.canonical(), str::to_owned);
            self.input_responses = Some(Json::Object(vec![(key.into(), result)]));
        }
        Ok(())
    }

    /// Whether it names a session, a task or an earlier call.
    pub fn has_references(&self) -> bool {
        self.session.is_some() || !self.tasks.is_empty() || self.continuation.is_some()
    }
}

pub(super) fn session<'a>(request: &Request<'a>) -> Result<Option<&'a str>, Denial> {
    let session = request.headers.one(Header::McpSession)?.filter(|id| !id.is_empty());
    // Envoy may have joined two headers with a comma, of which the upstream would take one.
    match session.map(str::as_bytes) {
        Some(id) if id.contains(&b',') => Err(Reason::HeaderRepeated.because("mcp-session-id")),
        Some(id) if !id.iter().all(u8::is_ascii_graphic) => {
            Err(Reason::HeaderInvalid.because("mcp-session-id"))
        }
        _ => Ok(session),
    }
}

/// The task that a request's `params`, or an answer's `result`, says that it is part of.
fn related_task(holder: Option<&Json<'_>>) -> Result<Option<String>, Denial> {
    let mut value = holder;
    for key in ["_meta", RELATED_TASK, "taskId"] {
        let Some(object) = value else { return Ok(None) };
        check_case(object, &[key], Reason::JsonAmbiguous)?;
        value = object.get(key);
    }
    value.map(task_id).transpose()
}

fn task_id(value: &Json<'_>) -> Result<String, Denial> {
    let id = value.as_str().map(str::to_owned);
    id.ok_or_else(|| Reason::ParamsInvalid.because("a task's id must be a string"))
}

const CAPABILITIES_KEY: &str = "io.modelcontextprotocol/clientCapabilities";
const TASKS: &str = "io.modelcontextprotocol/tasks";
const RELATED_TASK: &str = "io.modelcontextprotocol/related-task";
const MAX_TASKS: usize = 100;
