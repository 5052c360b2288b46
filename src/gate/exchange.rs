//! What the gate does for a call after its verdict, while a door sees the answer.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::Gate;
use super::call::SavedCall;
use super::reauthorize::SavedRequest;
use crate::approval::Outcome;
use crate::audit::{DecisionId, Ending};
use crate::base::clock::Time;
use crate::base::json::Json;
use crate::base::names::plain_uri;
use crate::call::{Server, uri};
use crate::catalog::{Kind, Tool};
use crate::denial::{Denial, Reason};
use crate::identity::Token;

/// An identified call that has gone upstream.
#[derive(Clone)]
pub struct Exchange {
    pub id: DecisionId,
    pub server: Arc<Server>,
    pub token: Arc<Token>,
    pub began: Time,
    pub http_method: http::Method,
    /// It is `subscriptions/listen`, whose stream no result ends.
    pub is_subscription: bool,
    pub rpc_id: Option<String>,
    /// The session that the request named, which is known to be the caller's.
    pub session: Option<String>,
    /// The answer is, or may replay, a list.
    pub may_list: bool,
    /// The consent request that allowed it.
    pub consent: Option<String>,
    /// `None` for a protocol message that makes and continues no call.
    pub(super) saved_request: Option<Arc<SavedRequest>>,
}

impl Exchange {
    pub(super) fn calls(&self) -> &[SavedCall] {
        self.saved_request.as_ref().map_or(&[], |saved| &saved.calls)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listed {
    Tools,
    Prompts,
    Resources,
    Templates,
    Tasks,
}

impl Gate {
    /// For each name in a list, whether step 2 would let the caller use it.
    pub async fn may_see(
        &self,
        Exchange { server, token, .. }: &Exchange,
        listed: Listed,
        names: &[&str],
    ) -> Result<Vec<bool>, Denial> {
        if listed == Listed::Tasks {
            return self.owns_tasks((server, token), names).await;
        }
        let snapshot = self.snapshot();
        let access = &snapshot.access;
        // A reload may have moved the server.
        let server = snapshot.servers.named(&server.url).map_err(|_| Reason::ServerUnknown)?;
        let offer = access.catalog.offer(server).ok_or(Reason::ServerUnknown)?;
        let named = |kind, name: &str| {
            offer.named(kind, name).is_some_and(|named| access.may_use(token, server, &named.tool))
        };
        let all = |uri: &str, may_use: &dyn Fn(&Arc<Tool>) -> bool| {
            let mut entries = offer.resources(uri).peekable();
            entries.peek().is_some() && entries.all(may_use)
        };
        let may_read = |tool: &Arc<Tool>, uri: &str| {
            access.locate(token, server, (tool, Some(uri)), &Json::Null).is_ok_and(|used| {
                access.entitle(token, &used).is_ok() || access.shadows(token, tool)
            })
        };
        let may_see = |&name: &&'_ str| match listed {
            Listed::Tools => named(Kind::Tool, name),
            Listed::Prompts => named(Kind::Prompt, name),
            Listed::Resources => {
                let plain = plain_uri(name.into());
                uri::check_resource(name).is_ok() && all(&plain, &|tool| may_read(tool, &plain))
            }
            Listed::Templates => {
                all(&plain_uri(name.into()), &|tool| access.may_use(token, server, tool))
            }
            Listed::Tasks => false,
        };
        Ok(names.iter().map(may_see).collect())
    }

    /// Records what became of the call.
    pub fn conclude(self: &Arc<Self>, exchange: &Exchange, ending: Ending) {
        let now = self.clock.now();
        self.audit.record_outcome(now, exchange.id, ending, now.since(exchange.began));
        let (Some(id), Ok(runtime)) = (exchange.consent.clone(), Handle::try_current()) else {
            return;
        };
        let Ending { status, tool_error, rpc_error, failure } = ending;
        let outcome = Outcome {
            time: now,
            decision_id: exchange.id.as_str().to_owned(),
            status,
            tool_error,
            rpc_error,
            failure: failure.map(str::to_owned),
        };
        let gate = Arc::clone(self);
        runtime.spawn(
            async move { gate.consents(&gate.snapshot()).note_outcome(&id, &outcome).await },
        );
    }
}
