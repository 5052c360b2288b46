//! Envoy's ext_proc: one stream a request, over which a [`Follower`] sees the answer.
//!
//! Envoy reads a stream that ends well as leave to pass the rest of the answer unseen, and gives
//! no sign when it ignores a change of mode. So no mode is ever asked for, and the stream of a
//! followed call ends only after its answer, or with an error.

use std::sync::Arc;

use bytes::Bytes;
use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::ExternalProcessor;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    HttpHeaders, ProcessingRequest, ProcessingResponse,
};
use futures_util::future::{BoxFuture, FutureExt, OptionFuture};
use futures_util::stream::{self, BoxStream, StreamExt};
use http::StatusCode;
use tokio::sync::watch;
use tonic::{Status, Streaming};

use super::filter_monitor::FilterMonitor;
use super::processing::{self, Checked, Mode};
use crate::base::log;
use crate::base::memory_budget::{Pool, Reservation, STREAM_BYTES};
use crate::call::Protocol;
use crate::denial::{Denial, Reason};
use crate::gate::Gate;
use crate::serve::Phase;
use crate::serve::answer::Refusal;
use crate::serve::backpressure::Backpressure;
use crate::serve::follow::{Follower, Framing};

pub(super) struct Processor {
    pub gate: Arc<Gate>,
    pub filter_monitor: Arc<FilterMonitor>,
    pub phase: watch::Receiver<Phase>,
}

#[tonic::async_trait]
impl ExternalProcessor for Processor {
    type ProcessStream = BoxStream<'static, Result<ProcessingResponse, Status>>;

    async fn process(
        &self,
        request: tonic::Request<Streaming<ProcessingRequest>>,
    ) -> Result<tonic::Response<Self::ProcessStream>, Status> {
        let passage = Passage {
            gate: Arc::clone(&self.gate),
            filter_monitor: Arc::clone(&self.filter_monitor),
            mode: None,
            follower: None,
            framing: None,
            held_head: None,
            lapse: None,
            reservation: Reservation::new(Pool::Connections),
            backpressure: Backpressure::default(),
            done: false,
        };
        let state = (passage, request.into_inner(), self.phase.clone());
        let turns = stream::unfold(state, async |(mut passage, mut messages, mut phase)| {
            if passage.done {
                return None;
            }
            // An answer that is still held has not begun to pass.
            let lapse = passage.lapse.as_mut().filter(|_| passage.held_head.is_none());
            let is_long_lived = passage.framing == Some(Framing::Events)
                && passage.follower.as_ref().is_some_and(Follower::is_long_lived);
            let last_phase = if is_long_lived { Phase::Draining } else { Phase::Closing };
            let turn = tokio::select! {
                biased;
                Some(denial) = OptionFuture::from(lapse) => {
                    let last = passage.follower.as_ref().map(|own| own.last_event(&denial));
                    passage.end(&denial, last.unwrap_or_default().into())
                }
                () = phase.wait_for(|&phase| phase >= last_phase).map(drop) => {
                    passage.end(&Reason::AnswerWithheld.because("the gate is stopping"), Bytes::new())
                }
                message = messages.message() => match message.transpose()? {
                    Ok(message) => Ok(passage.take(message).await),
                    Err(status) => Err(status),
                },
            };
            let (responses, error) = match turn {
                Ok(responses) => (responses, None),
                Err(status) => (into_responses([]), Some(Err(status))),
            };
            passage.done |= error.is_some();
            Some((stream::iter(responses.map(Ok).chain(error)), (passage, messages, phase)))
        });
        Ok(tonic::Response::new(turns.flatten().boxed()))
    }
}

/// One request's way through the filter.
struct Passage {
    gate: Arc<Gate>,
    filter_monitor: Arc<FilterMonitor>,
    /// Envoy tells it in the first message only.
    mode: Option<Mode>,
    follower: Option<Follower>,
    /// Set once the answer's headers have been seen.
    framing: Option<Framing>,
    /// In full duplex, headers wait for their JSON body, so that a refusal can have its own status.
    held_head: Option<ProcessingResponse>,
    /// Set for an answer of no stated length, which must end when its caller is denied.
    lapse: Option<BoxFuture<'static, Denial>>,
    reservation: Reservation,
    backpressure: Backpressure,
    done: bool,
}

/// Lazy, so that a large body is not copied all at once.
type Responses = Box<dyn Iterator<Item = ProcessingResponse> + Send>;

fn into_responses(
    responses: impl IntoIterator<Item = ProcessingResponse, IntoIter: Send + 'static>,
) -> Responses {
    Box::new(responses.into_iter())
}

impl Passage {
    async fn take(&mut self, mut message: ProcessingRequest) -> Responses {
        self.mode = self.mode.or_else(|| Mode::of(&message));
        let response = match message.request.take() {
            Some(Request::RequestHeaders(_)) => match self.start_request(Checked::of(&message)) {
                Ok(responses) => return responses,
                Err(denial) => self.refuse(denial).await,
            },
            Some(Request::ResponseHeaders(head)) => {
                match self.head(Checked::of(&message), &head).await {
                    Ok(responses) => return responses,
                    Err(denial) => self.refuse(denial).await,
                }
            }
            Some(Request::ResponseBody(_)) if self.framing.is_none() => {
                self.refuse(misconfigured("ext_proc's response_header_mode must be SEND")).await
            }
            Some(Request::ResponseBody(body)) => {
                return self.body(body.body.into(), body.end_of_stream).await;
            }
            Some(Request::ResponseTrailers(_)) => return self.trailers().await,
            _ => {
                let cause = "ext_proc must be sent no request's body or trailers";
                self.refuse(misconfigured(cause)).await
            }
        };
        into_responses([response])
    }

    /// Handles the request headers. A request that ext_authz did not allow goes no further.
    fn start_request(&mut self, checked: Option<Checked<'_>>) -> Result<Responses, Denial> {
        let Some(checked) = checked.filter(|checked| checked.is_allowed) else {
            if log::may_repeat() {
                tracing::error!(
                    "ext_proc received a request that toolgate's ext_authz did not allow; add that \
                     filter before it, and its namespace to `forwarding_namespaces`"
                );
            }
            return Err(Reason::CheckMissing.into());
        };
        self.filter_monitor.confirm_stream();
        self.filter_monitor.set_skips_request_headers(false);
        // Envoy goes on only once the stream has ended, so it sends nothing that could be lost.
        let Some(ticket) = checked.ticket else {
            self.done = true;
            return Ok(into_responses([]));
        };
        self.follow(ticket)?;
        Ok(into_responses([processing::request_headers(checked.content_length)]))
    }

    /// Starts at the response headers, because ext_proc was not sent those of the request.
    fn start_at_response(&mut self, checked: Checked<'_>) -> Result<(), Denial> {
        self.filter_monitor.confirm_stream();
        let Some(ticket) = checked.ticket else { return Ok(()) };
        if !checked.is_for_streams_only {
            self.filter_monitor.set_skips_request_headers(true);
        }
        self.follow(ticket)
    }

    fn follow(&mut self, ticket: &str) -> Result<(), Denial> {
        self.follower = Some(Follower::new(Arc::clone(&self.gate), self.gate.redeem(ticket)?));
        self.reservation.try_grow(STREAM_BYTES)?;
        self.mode.map(drop).ok_or_else(|| {
            misconfigured("ext_proc's response_body_mode must be FULL_DUPLEX_STREAMED or STREAMED")
        })
    }

    async fn head(
        &mut self,
        checked: Option<Checked<'_>>,
        head: &HttpHeaders,
    ) -> Result<Responses, Denial> {
        let (status, headers) = processing::head(head);
        if let Some(checked) = checked.filter(|_| self.follower.is_none()) {
            self.start_at_response(checked)?;
            if checked.content_length.is_some() {
                return Ok(into_responses([self.request_retry().await]));
            }
        }
        let Some(follower) = &mut self.follower else {
            // Envoy's own answers come before any check, but none of them is a success with a body.
            if checked.is_none() && (200..300).contains(&status) && !head.end_of_stream {
                return Err(misconfigured("ext_proc must be sent the metadata of ext_authz"));
            }
            // In full duplex Envoy keeps no copy of what it has sent, which must be given back.
            self.done = head.end_of_stream || self.mode != Some(Mode::Duplex);
            self.framing = Some(Framing::Unread);
            return Ok(into_responses([processing::response_headers(false)]));
        };
        self.framing = Some(follower.head(status, &headers).await?);
        if self.framing != Some(Framing::Json) || self.mode == Some(Mode::Duplex) {
            self.lapse = follower.lapse().map(FutureExt::boxed);
        }
        let response = processing::response_headers(follower.exchange().may_list);
        if head.end_of_stream {
            follower.finish();
            self.done = true;
        } else if (self.mode, self.framing) == (Some(Mode::Duplex), Some(Framing::Json)) {
            self.held_head = Some(response);
            return Ok(into_responses([]));
        }
        Ok(into_responses([response]))
    }

    async fn body(&mut self, chunk: Bytes, is_last: bool) -> Responses {
        let is_duplex = self.mode == Some(Mode::Duplex);
        let (passed, is_over) = match &mut self.follower {
            None => (chunk, false),
            Some(follower) => match follower.body(chunk, is_last).await {
                Ok(passed) => (passed, follower.is_over()),
                Err(denial) if self.held_head.is_some() => {
                    return into_responses([self.refuse(denial).await]);
                }
                // The status may have gone out, but no byte of the body, so the error can be that.
                Err(denial) => (follower.fail(&denial).body.into(), true),
            },
        };
        let passed = match self.backpressure.reserve_buffers(passed).await {
            Ok(passed) => passed,
            Err(error) => return into_responses([self.refuse(error.into()).await]),
        };
        // Only in full duplex can the answer be ended before the upstream ends it.
        self.done = is_last || (is_over && is_duplex);
        match is_duplex {
            true if passed.is_empty() && !self.done => into_responses([]),
            true => into_responses(
                self.held_head.take().into_iter().chain(processing::pieces(passed, self.done)),
            ),
            false => into_responses([processing::replacement(passed)]),
        }
    }

    /// With trailers, no piece of the body was marked as the last.
    async fn trailers(&mut self) -> Responses {
        self.done = true;
        let (head, mut pieces) = (self.held_head.take(), None);
        if let Some(follower) = &mut self.follower {
            let rest = match follower.body(Bytes::new(), true).await {
                Ok(rest) if rest.is_empty() || self.mode == Some(Mode::Duplex) => Ok(rest),
                Ok(_) => Err(misconfigured("an answer with trailers needs FULL_DUPLEX_STREAMED")),
                Err(denial) => Err(denial),
            };
            match rest {
                Ok(rest) if rest.is_empty() => {}
                Ok(rest) => pieces = Some(processing::pieces(rest, false)),
                Err(denial) => return into_responses([self.refuse(denial).await]),
            }
        }
        let body = pieces.into_iter().flatten();
        into_responses(head.into_iter().chain(body).chain([processing::response_trailers()]))
    }

    /// Ends an event stream as a server would, for the client to resume it. Any other answer is cut.
    fn end(&mut self, denial: &Denial, last_event: Bytes) -> Result<Responses, Status> {
        self.done = true;
        let reply = self.follower.as_mut().map(|follower| follower.fail(denial));
        match (reply, self.mode, self.framing) {
            (_, Some(Mode::Duplex), Some(Framing::Events)) => {
                Ok(into_responses(processing::pieces(last_event, true)))
            }
            (Some(reply), ..) => Ok(into_responses([processing::immediate(reply)])),
            _ => Err(Status::unavailable(denial.to_string())),
        }
    }

    /// Replaces the response to a request that stayed blocked. A retry will not be blocked, and
    /// clients follow a redirect by themselves.
    async fn request_retry(&mut self) -> ProcessingResponse {
        let denial = Reason::ResponseFilterMissing.because("`request_header_mode` must be `SEND`");
        let Some(follower) = &mut self.follower else { return self.refuse(denial).await };
        self.done = true;
        let mut reply = follower.fail(&denial);
        let server = &follower.exchange().server;
        if server.protocol == Protocol::Mcp {
            reply.status = StatusCode::TEMPORARY_REDIRECT.as_u16();
            reply.headers.push(("location", server.path.clone()));
        }
        processing::immediate(reply)
    }

    /// Envoy sends this in the answer's place, or resets the stream if it is too late for that.
    async fn refuse(&mut self, denial: Denial) -> ProcessingResponse {
        self.done = true;
        processing::immediate(match &mut self.follower {
            Some(follower) => follower.fail(&denial),
            None => {
                Refusal::new(&denial, &self.gate.refuse(&Default::default(), denial.clone()).await)
                    .reply(None)
            }
        })
    }
}

fn misconfigured(cause: &'static str) -> Denial {
    if log::may_repeat() {
        tracing::warn!(cause, "an answer is withheld because of how Envoy is set up");
    }
    Reason::AnswerWithheld.because(cause)
}
