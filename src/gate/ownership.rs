//! Which caller owns a session id or a task id.
//!
//! An id is assigned by the upstream response that issues it, and an id without a known owner is
//! denied. Where responses are not inspected, an id is assigned to the first caller that uses it.

use futures_util::future::try_join_all;

use super::{Exchange, Gate};
use crate::base::clock::Time;
use crate::base::crypto::Digest;
use crate::call::mcp::State;
use crate::call::{Mode, Server};
use crate::denial::{Denial, Reason};
use crate::identity::Token;
use crate::store::{OwnedId, Ownership, Text};

/// A shorter id could be issued twice, by one upstream or by two.
const MIN_UNIQUE_ID_BYTES: usize = 16;

/// The kind of an id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owned {
    Session,
    Task,
    /// A request from the server to the client.
    ServerRequest,
    /// The resumable call streams of one session.
    Stream,
}

impl Owned {
    /// The key of an id on an enforced server.
    pub(super) fn compute_key(self, server: &Server, id: &str) -> OwnedId {
        // Two URLs may lead to one upstream, so a unique id has one owner across all servers.
        let scope = if id.len() < MIN_UNIQUE_ID_BYTES { server.url.as_str() } else { "" };
        self.compute_scoped_key(server, scope, id)
    }

    /// The key of an id that was first used while `server` was observed. Anyone can claim such a
    /// key, so it must not be valid on another server.
    fn compute_observed_key(self, server: &Server, id: &str) -> OwnedId {
        self.compute_scoped_key(server, &server.url, id)
    }

    fn compute_scoped_key(self, server: &Server, scope: &str, id: &str) -> OwnedId {
        OwnedId {
            digest: Digest::of_parts([self.name(), scope, id]),
            is_unique: id.len() >= MIN_UNIQUE_ID_BYTES,
            // Without response inspection, an expired id would go to the next caller that uses it.
            is_replaceable: self != Self::Task && server.inspect_responses,
        }
    }

    const fn name(self) -> &'static str {
        match self {
            Self::Session => "session",
            Self::Task => "task",
            Self::ServerRequest => "request",
            Self::Stream => "stream",
        }
    }
}

impl Gate {
    /// Assigns an `id` from the response of `exchange` to its caller.
    ///
    /// `origin` is returned by [`Gate::check_owner`]. `None` keeps the value that is stored.
    pub async fn claim(
        &self,
        exchange: &Exchange,
        owned: Owned,
        id: &str,
        origin: Option<&str>,
    ) -> Result<(), Denial> {
        let key = owned.compute_key(&exchange.server, id);
        match self.store.claim(key, exchange.token.holder, origin, self.clock.now()).await? {
            Ownership::Owner { .. } => Ok(()),
            Ownership::Foreign | Ownership::Unknown => Err(Reason::AnswerWithheld
                .because(format!("its {} id is another caller's", owned.name()))),
        }
    }

    /// Frees the session of `exchange` if the upstream's `status` for `http_method` ends it.
    pub async fn release_ended_session(&self, exchange: &Exchange, http_method: &str, status: u16) {
        // A server without a GET route responds with 404 while the session is alive.
        let is_ended = matches!((http_method, status), ("DELETE", 200..300 | 404) | ("POST", 404));
        let Exchange { server, token, session: Some(id), .. } = exchange else { return };
        if !is_ended || !server.inspect_responses {
            return;
        }
        let key = Owned::Session.compute_key(server, id);
        let observed_key = Owned::Session.compute_observed_key(server, id);
        // An id that cannot be released expires later, so an error does not affect the response.
        if self.store.release(key, token.holder).await == Ok(false) && observed_key != key {
            drop(self.store.release(observed_key, token.holder).await);
        }
        self.release_session_origins(id, server, token).await;
    }

    /// Denies the request unless the caller owns its session and all its tasks.
    ///
    /// Returns the origin of each of `state.tasks`, in order.
    pub(super) async fn check_owner(
        &self,
        state: &State<'_>,
        (server, token): (&Server, &Token),
        now: Time,
    ) -> Result<Vec<Option<Text>>, Denial> {
        if let Some(id) = state.session {
            match self.get_ownership(Owned::Session, id, server, token, now).await? {
                Ownership::Owner { .. } => {}
                Ownership::Foreign => return Err(Reason::SessionForeign.into()),
                Ownership::Unknown => return Err(Reason::SessionUnknown.into()),
            }
        }
        let check_task = |id| async move {
            match self.get_ownership(Owned::Task, id, server, token, now).await? {
                Ownership::Owner { origin } => Ok(origin),
                Ownership::Foreign => Err(Denial::from(Reason::TaskForeign)),
                Ownership::Unknown => Err(Reason::TaskUnknown.into()),
            }
        };
        let checks: Vec<_> = state.tasks.iter().map(String::as_str).map(check_task).collect();
        try_join_all(checks).await
    }

    /// Resolves an `id` in a request, and claims it if the server's responses are not inspected.
    async fn get_ownership(
        &self,
        owned: Owned,
        id: &str,
        server: &Server,
        token: &Token,
        now: Time,
    ) -> Result<Ownership, Denial> {
        let (key, caller) = (owned.compute_key(server, id), token.holder);
        if server.mode == Mode::Enforce && !server.inspect_responses {
            return self.store.claim(key, caller, None, now).await;
        }
        let ownership = self.store.use_id(key, caller, now).await?;
        if ownership != Ownership::Unknown {
            return Ok(ownership);
        }
        let observed_key = owned.compute_observed_key(server, id);
        match server.mode {
            Mode::Observe => self.store.claim(observed_key, caller, None, now).await,
            Mode::Enforce if observed_key == key => Ok(Ownership::Unknown),
            Mode::Enforce => self.store.use_id(observed_key, caller, now).await,
        }
    }

    /// For each id in a task list, whether the caller owns it. No id is claimed.
    pub(super) async fn owns_tasks(
        &self,
        (server, token): (&Server, &Token),
        ids: &[&str],
    ) -> Result<Vec<bool>, Denial> {
        let keys: Vec<_> =
            ids.iter().map(|id| Owned::Task.compute_key(server, id).digest).collect();
        self.store.owned(&keys, token.holder, self.clock.now()).await
    }
}
