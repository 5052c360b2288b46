//! Records which calls an MCP task, server request or resumable stream belongs to.

use serde::{Deserialize, Serialize};

use super::call::SavedCall;
use super::{Exchange, Gate, Owned};
use crate::base::clock::Time;
use crate::base::json::Json;
use crate::call::Server;
use crate::call::mcp::{Continuation, State};
use crate::denial::{Denial, Reason};
use crate::identity::Token;
use crate::store::{MAX_ORIGIN_BYTES, Ownership, Text};

const FORMAT_VERSION: u32 = 1;
// A session's origin lists these flags. The caller's quota can evict the other records of a session
// that stays in use, and the flags tell such a record from one that never existed.
const HAS_SERVER_REQUESTS: &str = "has-server-requests";
const HAS_RESUMABLE_STREAMS: &str = "has-resumable-streams";

/// The stored form of the calls that an id belongs to.
#[derive(Serialize, Deserialize)]
struct Origin {
    version: u32,
    calls: Vec<SavedCall>,
}

impl Origin {
    /// Omits arguments if needed. Returns `None` if `calls` is empty or still does not fit.
    fn encode(calls: &[SavedCall]) -> Option<String> {
        let mut origin = Self { version: FORMAT_VERSION, calls: calls.to_vec() };
        let serialize = |origin: &Self| {
            let text = serde_json::to_string(origin).ok()?;
            (!origin.calls.is_empty() && text.len() <= MAX_ORIGIN_BYTES).then_some(text)
        };
        serialize(&origin).or_else(|| {
            origin.calls.iter_mut().for_each(SavedCall::omit_arguments);
            serialize(&origin)
        })
    }

    fn decode(text: &str) -> Result<Vec<SavedCall>, Denial> {
        match serde_json::from_str(text) {
            Ok(Self { version: FORMAT_VERSION, calls }) => Ok(calls),
            Ok(_) | Err(_) => {
                Err(Reason::StoreUnavailable.because("an origin record has an unknown format"))
            }
        }
    }
}

impl Gate {
    /// Assigns a task in the response of `exchange` to its caller. `is_own_task` is false in
    /// the response to another request, whose call is not known.
    pub async fn record_task(
        &self,
        exchange: &Exchange,
        task_id: &str,
        is_own_task: bool,
    ) -> Result<(), Denial> {
        let origin = Origin::encode(exchange.calls()).filter(|_| is_own_task);
        self.claim(exchange, Owned::Task, task_id, origin.as_deref()).await
    }

    /// Records a request that the server sends to the client on the response of `exchange`.
    pub async fn record_server_request(
        &self,
        exchange: &Exchange,
        id: &Json<'_>,
    ) -> Result<(), Denial> {
        let (session, origin) = (exchange.session.as_deref(), Origin::encode(exchange.calls()));
        if origin.is_some() {
            let any_request = build_scoped_id(&exchange.token, session, "");
            self.claim(exchange, Owned::ServerRequest, &any_request, None).await?;
            self.add_session_flag(exchange, HAS_SERVER_REQUESTS).await?;
        }
        let scoped_id = build_scoped_id(&exchange.token, session, &id.canonical());
        self.claim(exchange, Owned::ServerRequest, &scoped_id, origin.as_deref()).await
    }

    /// Records that the client can resume the response of `exchange` with `Last-Event-ID`.
    ///
    /// Event ids are opaque, so a resumed stream counts as each such call of its session.
    pub async fn record_resumable_stream(&self, exchange: &Exchange) -> Result<(), Denial> {
        let Exchange { server, token, session, .. } = exchange;
        let scoped_id = build_scoped_id(token, session.as_deref(), "");
        let stored = self.find_origin(Owned::Stream, &scoped_id, server, token).await?;
        let mut calls = stored.unwrap_or_default();
        let stored_count = calls.len();
        for call in exchange.calls() {
            if !calls.iter().any(|stored| stored.has_same_target(call)) {
                calls.push(call.clone());
            }
        }
        let Some(origin) = Origin::encode(&calls).filter(|_| calls.len() > stored_count) else {
            return Ok(());
        };
        self.claim(exchange, Owned::Stream, &scoped_id, Some(&origin)).await?;
        self.add_session_flag(exchange, HAS_RESUMABLE_STREAMS).await
    }

    /// Checks that the caller owns the ids in `state`, and returns the calls that they belong to.
    pub(super) async fn find_origins(
        &self,
        state: &State<'_>,
        server: &Server,
        token: &Token,
        now: Time,
    ) -> Result<Vec<SavedCall>, Denial> {
        let task_origins = self.check_owner(state, (server, token), now).await?;
        // Whoever owns a task may always stop it.
        if state.continuation == Some(Continuation::Cancellation) {
            return Ok(Vec::new());
        }
        let mut calls = Vec::new();
        for origin in task_origins {
            match origin {
                Some(origin) => calls.extend(Origin::decode(&origin)?),
                None if state.input_responses.is_some() && server.inspect_responses => {
                    return Err(
                        Reason::TaskUnknown.because("the call that created it is not known")
                    );
                }
                None => {}
            }
        }
        let find = async |kind, id: &str| {
            self.find_origin(kind, &build_scoped_id(token, state.session, id), server, token).await
        };
        match &state.continuation {
            Some(Continuation::Resumption) => match find(Owned::Stream, "").await? {
                Some(origins) => calls.extend(origins),
                None if self
                    .get_session_flags(state.session, server, token)
                    .await?
                    .contains(HAS_RESUMABLE_STREAMS) =>
                {
                    return Err(
                        Reason::SessionUnknown.because("its streams can no longer be resumed")
                    );
                }
                None => {}
            },
            Some(Continuation::Response { id }) => match find(Owned::ServerRequest, id).await? {
                Some(origins) => calls.extend(origins),
                // Servers coerce ids, so `"1"` would otherwise answer request `1` unchecked.
                None if self.has_server_requests(state.session, server, token).await? => {
                    return Err(
                        Reason::MessageInvalid.because("`id` matches no request of the server")
                    );
                }
                None => {}
            },
            Some(Continuation::Cancellation) | None => {}
        }
        Ok(calls)
    }

    /// Frees the records of a `session` that has ended.
    pub(super) async fn release_session_origins(
        &self,
        session: &str,
        server: &Server,
        token: &Token,
    ) {
        let scoped_id = build_scoped_id(token, Some(session), "");
        let release =
            |kind: Owned| self.store.release(kind.compute_key(server, &scoped_id), token.holder);
        // A record that cannot be released expires later.
        drop(tokio::join!(release(Owned::Stream), release(Owned::ServerRequest)));
    }

    /// Whether a call of this caller has sent a request to the client in `session`.
    async fn has_server_requests(
        &self,
        session: Option<&str>,
        server: &Server,
        token: &Token,
    ) -> Result<bool, Denial> {
        let any_request = build_scoped_id(token, session, "");
        if self.find_origin(Owned::ServerRequest, &any_request, server, token).await?.is_some() {
            return Ok(true);
        }
        Ok(self.get_session_flags(session, server, token).await?.contains(HAS_SERVER_REQUESTS))
    }

    async fn add_session_flag(&self, exchange: &Exchange, flag: &str) -> Result<(), Denial> {
        let Exchange { server, token, session: Some(session), .. } = exchange else {
            return Ok(());
        };
        let flags = self.get_session_flags(Some(session), server, token).await?;
        if flags.contains(flag) {
            return Ok(());
        }
        self.claim(exchange, Owned::Session, session, Some(&format!("{flags} {flag}"))).await
    }

    async fn get_session_flags(
        &self,
        session: Option<&str>,
        server: &Server,
        token: &Token,
    ) -> Result<Text, Denial> {
        let Some(session) = session else { return Ok(Text::default()) };
        let key = Owned::Session.compute_key(server, session);
        match self.store.use_id(key, token.holder, self.now()).await? {
            Ownership::Owner { origin } => Ok(origin.unwrap_or_default()),
            Ownership::Foreign | Ownership::Unknown => Ok(Text::default()),
        }
    }

    /// Returns `None` if `id` was never recorded, and no calls if it belongs to none.
    async fn find_origin(
        &self,
        kind: Owned,
        id: &str,
        server: &Server,
        token: &Token,
    ) -> Result<Option<Vec<SavedCall>>, Denial> {
        match self.store.use_id(kind.compute_key(server, id), token.holder, self.now()).await? {
            Ownership::Owner { origin } => {
                origin.map_or(Ok(Vec::new()), |origin| Origin::decode(&origin)).map(Some)
            }
            Ownership::Foreign | Ownership::Unknown => Ok(None),
        }
    }
}

/// Server request ids repeat between sessions, and between callers of a server without sessions.
fn build_scoped_id(token: &Token, session: Option<&str>, id: &str) -> String {
    format!("{} {} {id}", token.holder, session.unwrap_or_default())
}
