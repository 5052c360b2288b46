//! The five steps in order. Every door calls [`Gate::check`], so every door gives the same answer.

mod agents;
mod approve;
mod backlog;
mod call;
mod changes;
mod desk;
mod exchange;
mod follow_up;
mod judge;
mod origin;
mod ownership;
mod reauthorize;
mod reply;
mod revocations;
mod stream_monitor;
mod tally;
mod ticket;
mod token_renewal;
mod trail;
mod verdict;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use tokio::sync::{Notify, broadcast};

pub use self::agents::{Agent, Application};
use self::agents::{CredentialSequences, Unpublished};
pub use self::approve::{Form, Prompt};
use self::backlog::Backlog;
pub use self::backlog::Waiting;
pub use self::call::Call;
pub use self::desk::Desk;
pub use self::exchange::{Exchange, Listed};
pub use self::judge::{Context, Grounds, Judgement, Refusal, Step, judge};
pub use self::ownership::Owned;
use self::reauthorize::SavedRequest;
pub use self::revocations::Revoke;
pub use self::stream_monitor::StreamMonitor;
use self::token_renewal::OfferedTokens;
use self::trail::{Decision, Trail};
pub use self::verdict::{Forwarded, Outcome, Pass, Permit, Reply, Verdict};
use crate::approval::Consent;
use crate::audit::Audit;
use crate::base::clock::{Clock, Time};
use crate::call::{Mode, Request, Route, RouteKind, check_unread};
use crate::config::Snapshot;
use crate::denial::{Denial, Reason};
use crate::identity::Audience;
use crate::store::Store;

pub struct Gate {
    snapshot: ArcSwap<Snapshot>,
    store: Store,
    audit: Audit,
    clock: Clock,
    backlog: Backlog,
    opened: broadcast::Sender<Arc<Consent>>,
    unpublished: Unpublished,
    /// Wakes the open streams when another snapshot becomes active.
    reloaded: Notify,
    offered_tokens: OfferedTokens,
    credential_sequences: CredentialSequences,
    /// Held while the work that uses the store is under way.
    upkeep: Arc<tokio::sync::Mutex<()>>,
}

impl Gate {
    pub async fn check(&self, request: &Request<'_>) -> Verdict {
        let snapshot = self.snapshot.load_full();
        let mut trail = Trail::new(&snapshot, request, self.clock.now());
        let steps = async {
            match snapshot.servers.route(request) {
                Err(denial) => Err(denial),
                Ok(route) if route.server.mode == Mode::Observe => {
                    Ok(Decision::observed(self.decide(route, &mut trail).await))
                }
                Ok(route) => self.decide(route, &mut trail).await,
            }
        };
        // A panic would reach Envoy as an error, which `failure_mode_allow` lets through.
        let decision = AssertUnwindSafe(steps).catch_unwind().await;
        let decision = decision.unwrap_or_else(|_| Err(Reason::InternalError.into()));
        let verdict = trail.record(decision, &self.audit).await;
        if let Some(Forwarded { session: Some(session), token, .. }) = verdict.forwarded()
            && self.offered_tokens.insert(session, token)
            && let Some(exchange) = verdict.exchange()
        {
            Box::pin(self.offer_token(exchange)).await;
        }
        verdict
    }

    async fn decide<'a>(
        &self,
        Route { server, kind }: Route<'a, 'a>,
        trail: &mut Trail<'a>,
    ) -> Result<Decision, Denial> {
        let Trail { snapshot, request, now, .. } = *trail;
        trail.server = Some(server);
        let below = match kind {
            RouteKind::Metadata => {
                return Ok(Decision::Metadata(reply::metadata(snapshot, server, request)));
            }
            RouteKind::Public => {
                return check_unread(request).map(|()| Decision::Pass(Pass::Public));
            }
            RouteKind::Guarded { .. } if request.is_preflight() => {
                return check_unread(request).map(|()| Decision::Pass(Pass::Preflight));
            }
            RouteKind::Guarded { below } => below,
        };
        Reason::Overloaded.unless(self.backlog.admits(|| snapshot.identity.recognize(request)))?;

        let audience = Audience::server(server, below);
        let caller = snapshot.identity.identify(request, audience, &self.store, now).await;
        let caller = trail.read_call(caller, (server, below)).await?;
        let (token, call) = (&**caller.token(), trail.call.as_ref().ok_or(Reason::InternalError)?);

        let context = Context { snapshot, server, request, source: trail.source_for_policy(), now };
        let mut judgement = judge(&context, token, call).await.map_err(|refusal| refusal.denial)?;
        if call.state.has_references() {
            let (follow_up, prompt) = (&mut trail.follow_up, &mut trail.prompt);
            let continued =
                Box::pin(self.authorize_follow_up(&context, token, call, follow_up, prompt))
                    .await?;
            judgement.inherit(continued);
        }
        if request.lacks_response_filter
            && server.inspect_responses
            && call.state.awaits.requires_inspection()
        {
            return Err(Reason::ResponseFilterMissing.into());
        }

        let asked = (request, token, call);
        let approval = self.approve(&context, asked, &mut judgement, &mut trail.prompt).await?;
        let approval = trail.follow_up.approval.take().or(approval);
        let origins = std::mem::take(&mut trail.follow_up.origins);
        trail.saved_request = SavedRequest::capture(&context, call, origins).map(Arc::new);
        let answer = reply::listing(&context, token, call);
        Ok(Decision::Judged { caller, judgement, approval, answer })
    }

    /// Records the refusal of a request that a door could not read whole.
    pub async fn refuse(&self, known: &Request<'_>, denial: Denial) -> Verdict {
        let snapshot = self.snapshot.load_full();
        let mut trail = Trail::new(&snapshot, known, self.clock.now());
        trail.server = snapshot.servers.find(known).ok().map(|route| route.server);
        trail.record(Err(denial), &self.audit).await
    }

    /// Must be called inside the runtime that serves checks.
    pub fn open(snapshot: Arc<Snapshot>, clock: Clock) -> Result<Self, String> {
        let settings = &snapshot.settings;
        let gate = Self {
            store: Store::open(
                &settings.store,
                Arc::clone(&snapshot.identity.agents.registry),
                &clock,
            )?,
            audit: Audit::open(&settings.audit, &settings.store.state_dir, clock.clone())?,
            snapshot: ArcSwap::new(Arc::clone(&snapshot)),
            clock,
            backlog: Backlog::new(),
            opened: broadcast::Sender::new(1024),
            unpublished: Unpublished::default(),
            credential_sequences: CredentialSequences::default(),
            reloaded: Notify::new(),
            offered_tokens: OfferedTokens::new(),
            upkeep: Arc::default(),
        };
        gate.install(snapshot).map(|()| gate)
    }

    /// Puts a snapshot in force. Checks under way finish on the one that they began with.
    pub fn install(&self, snapshot: Arc<Snapshot>) -> Result<(), String> {
        self.store.agents.save(snapshot.identity.agents.history())?;
        self.unpublished.add(&snapshot);
        tally::announce(&snapshot);
        self.snapshot.store(snapshot);
        self.reloaded.notify_waiters();
        Ok(())
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// For a door that holds a request back, so that overload shows.
    pub fn note_waiting(&self) -> Waiting {
        self.backlog.note_waiting()
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Starts the background work that is due. To be called a few times a second.
    pub fn maintain(self: &Arc<Self>) {
        let snapshot = self.snapshot.load();
        for issuer in snapshot.identity.issuers.all() {
            issuer.keys.refresh_if_due(self.clock.now());
        }
        snapshot.policy.iter().for_each(|policy| policy.maintain());
        snapshot.approvals.attesters.keys().for_each(|keys| keys.refresh_if_due(self.clock.now()));
        self.store.maintain(self.clock.now());
        if let Ok(turn) = Arc::clone(&self.upkeep).try_lock_owned() {
            let gate = Arc::clone(self);
            tokio::spawn(async move {
                if gate.snapshot().portal.is_some() {
                    gate.expire_consents().await;
                }
                gate.publish_agents().await;
                drop(gate);
                tokio::time::sleep(Duration::from_secs(1)).await;
                drop(turn);
            });
        }
    }

    /// Why no call could pass at the moment, if that is so.
    pub fn readiness(&self) -> Result<(), &'static str> {
        self.audit.is_healthy().ok_or("the audit log cannot be written")?;
        self.store.check_current().map_err(|_| "the store cannot be reached")?;
        let has_policy =
            self.snapshot.load().policy.as_ref().is_none_or(|policy| policy.is_loaded());
        has_policy.ok_or("no policy bundle has been downloaded")?;
        // One issuer's outage must not take the others' callers down with it.
        let snapshot = self.snapshot.load();
        snapshot
            .identity
            .issuers
            .all()
            .iter()
            .any(|issuer| issuer.keys.is_usable(self.clock.now()) || issuer.introspection.is_some())
            .ok_or("no issuer's keys are at hand")
    }

    pub async fn close(&self) {
        self.audit.close().await;
        self.store.close().await;
    }
}
