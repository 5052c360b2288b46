//! The door for those without Envoy: a reverse proxy.

mod headers;
mod location;
mod pool;
mod relay;
mod standing;
mod upload;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderName, HeaderValue, Response};

use self::location::rewrite_locations;
use self::pool::Pool;
use self::relay::Relay;
use self::upload::{Outgoing, Upload};
use super::answer::{Answer, Refusal};
use super::follow::Follower;
use super::front::{self, Body, Door, Visit, respond};
use super::listener::Listener;
use crate::base::memory_budget::{self, Reservation, STREAM_BYTES};
use crate::base::work::to_the_end;
use crate::call::{BodyMode, Header, MAX_BODY_BYTES, Mode, Request, Route, RouteKind, Server};
use crate::config::Upstream;
use crate::denial::{Denial, Reason};
use crate::gate::{Gate, Verdict};

pub(super) struct Proxy {
    gate: Arc<Gate>,
    pool: Arc<Pool>,
}

impl Proxy {
    pub async fn serve(gate: Arc<Gate>, listener: Listener, stop: impl Future) {
        let proxy = Arc::new(Self { gate: Arc::clone(&gate), pool: Arc::default() });
        let sweeping = async {
            loop {
                tokio::time::sleep(Duration::from_millis(500)).await;
                proxy.pool.sweep(gate.snapshot().proxying.limits.upstream_idle_timeout);
            }
        };
        tokio::select! {
            () = front::serve(Arc::clone(&proxy), Arc::clone(&gate), listener, stop) => {}
            () = sweeping => {}
        }
    }

    /// Finds the server, and reads the body if the gate is to judge it.
    async fn take_in(&self, visit: &mut Visit) -> (Option<Arc<Server>>, Result<Bytes, Denial>) {
        let found =
            self.gate.snapshot().servers.find(&visit.line()).ok().map(|Route { server, kind }| {
                (Arc::clone(server), matches!(kind, RouteKind::Guarded { .. }))
            });
        let (server, is_guarded) = found.unzip();
        let body = match (visit.check(), &server) {
            (Err(denial), _) => Err(denial),
            (_, Some(server)) if !server.is_proxied => {
                Err(Reason::ServerUnknown.because("this server has no `upstream`"))
            }
            (_, Some(server)) if is_guarded == Some(true) && server.body == BodyMode::Json => {
                match visit.read(MAX_BODY_BYTES).await {
                    // An observed server gets what the gate cannot hold, as it comes.
                    Err(_) if server.mode == Mode::Observe && !visit.body.is_over() => {
                        Ok(Bytes::new())
                    }
                    read => read,
                }
            }
            _ => Ok(Bytes::new()),
        };
        (server, body)
    }

    async fn refuse(&self, visit: &Visit, denial: Denial) -> Response<Body> {
        let verdict = self.gate.refuse(&visit.request(&[]), denial.clone()).await;
        respond(Refusal::new(&denial, &verdict).reply(None))
    }
}

/// A request that may go upstream. Dropping it records that the client left.
struct Cleared {
    verdict: Verdict,
    relay: Relay,
    /// None if its upstream has left the config since it came.
    outbound: Option<(Arc<Upstream>, Outgoing)>,
    /// For the answer.
    added: Vec<(HeaderName, HeaderValue)>,
    stands: bool,
}

async fn clear(
    gate: Arc<Gate>,
    (visit, body): (Visit, Bytes),
    server: Option<Arc<Server>>,
) -> Result<Cleared, Box<Response<Body>>> {
    let snapshot = gate.snapshot();
    let mut request = visit.request(&body);
    // The proxy itself sends the request where it matched, so that is its pin.
    request.pin = Some(server.as_ref().map_or("", |server| &server.url));
    let verdict = gate.check(&request).await;
    let forward = match Answer::new(&verdict, &request) {
        Answer::Forward(forward) => forward,
        Answer::Respond(reply) => {
            let mut response = respond(reply);
            append_policy_headers(&mut response, &verdict);
            return Err(Box::new(response));
        }
    };

    let follower = verdict.exchange().map(|exchange| Follower::new(gate, exchange));
    let stands = visit.body.is_over() && asks_for_standing_stream(&request);
    let is_unjudged = !visit.body.is_over() || (follower.is_none() && !body.is_empty());
    let relay = Relay::new(follower, Arc::clone(&visit.link), snapshot.proxying.limits);
    let outbound = verdict.server.as_deref().and_then(|server| {
        let (upstream, hops) = (snapshot.proxying.upstream(server)?, snapshot.trusted_hops);
        let mut head =
            headers::outbound(&visit, (server, upstream), &forward, relay.reads_answer(), hops)?;
        // An upstream that leaves a body unread would take it for the next request.
        if is_unjudged {
            head.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Some((Arc::clone(upstream), head))
    });
    let added = (forward.response_headers.iter())
        .filter_map(|&(name, value)| {
            Some((HeaderName::from_static(name), HeaderValue::from_str(value).ok()?))
        })
        .collect();
    drop((forward, request));
    let outbound =
        outbound.map(|(upstream, head)| (upstream, Upload::attach(head, body, visit.body)));
    Ok(Cleared { verdict, relay, outbound, added, stands })
}

impl Door for Proxy {
    async fn answer(&self, mut visit: Visit) -> Response<Body> {
        let (server, body) = match self.take_in(&mut visit).await {
            (server, Ok(body)) => (server, body),
            (_, Err(denial)) => return Box::pin(self.refuse(&visit, denial)).await,
        };
        let reservation = match Reservation::try_new(memory_budget::Pool::Connections, STREAM_BYTES)
        {
            Ok(reservation) => reservation,
            Err(error) => return Box::pin(self.refuse(&visit, error.into())).await,
        };
        // The client may leave just after a grant was spent.
        let cleared = to_the_end(clear(Arc::clone(&self.gate), (visit, body), server)).await;
        let Cleared { verdict, mut relay, outbound, added, stands } = match cleared {
            Ok(cleared) => cleared,
            Err(response) => return *response,
        };
        let opened = async {
            let (upstream, request) = outbound.ok_or_else(|| {
                Reason::UpstreamUnavailable.because("it was just removed from the config")
            })?;
            let mut answer = relay.ask(&self.pool, &upstream, request, stands).await?;
            if let Some(server) = &verdict.server {
                rewrite_locations(answer.headers_mut(), server, &upstream);
            }
            relay.open(answer).await
        };
        let mut response = match opened.await {
            Ok(opened) => relay.pass(opened, stands),
            Err(denial) => {
                relay.fail(&denial);
                respond(Refusal::new(&denial, &verdict).reply(None))
            }
        };
        append_policy_headers(&mut response, &verdict);
        for (name, value) in added {
            response.headers_mut().insert(name, value);
        }
        response.map(|body| body.with_reservation(reservation))
    }
}

fn append_policy_headers(response: &mut Response<Body>, verdict: &Verdict) {
    for (name, value) in verdict.policy_response_headers() {
        if let Ok(value) = HeaderValue::from_str(value) {
            response.headers_mut().append(name, value);
        }
    }
}

/// Whether it is for events that no answer ends.
fn asks_for_standing_stream(request: &Request<'_>) -> bool {
    request.headers.one(Header::McpMethod) == Ok(Some("subscriptions/listen"))
        || (request.method == "GET" && request.accepts_events())
}
