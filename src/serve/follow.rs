//! Follows the upstream's answer to one call, for the proxy and for ext_proc alike.
//!
//! It filters lists, gives new sessions and tasks to their caller, and records the outcome.

mod events;
mod message;
mod shape;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, Method};

use self::events::{Events, Piece};
use self::message::Message;
use self::shape::Shape;
use super::answer::{Refusal, rpc_error};
use crate::audit::Ending;
use crate::base::json::{Json, ValueCounts};
use crate::base::memory_budget::{BudgetExhausted, Pool, Reservation, SMALL_BODY_BYTES};
use crate::base::work::aside_if_large;
use crate::call::{Header, Protocol};
use crate::denial::{Denial, Reason};
use crate::gate::{Exchange, Gate, Listed, Owned, Reply, StreamMonitor};

/// Records the outcome when it is dropped.
pub struct Follower {
    gate: Arc<Gate>,
    exchange: Exchange,
    reader: Reader,
    /// What cannot be read is withheld, since it may be a list.
    strict: bool,
    /// An answer of a stated length is no stream, however long it takes to read.
    is_stream: bool,
    is_event_stream: bool,
    /// An event id has been seen, so the client can resume the stream.
    is_resumable: bool,
    /// Shared with the [`StreamMonitor`], once there is one.
    is_result_pending: Option<Arc<AtomicBool>>,
    ending: Ending,
    /// For a large message that is not yet whole.
    buffer_reservation: Option<Reservation>,
    /// For parsing and rewriting a large message, until [`Follower::body`] returns.
    filter_reservation: Option<Reservation>,
}

/// How an answer's body is to be handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// It is not changed, so it need not be shown to the follower. Call [`Follower::finish`].
    Unread,
    /// One message, which is held until it is whole or too large to read. Its length may change.
    Json,
    /// Events, each given back as soon as it is whole. The length may change.
    Events,
}

enum Reader {
    Unread,
    Json(BytesMut),
    Events(Events),
    /// The rest is dropped.
    Withheld,
}

impl Reader {
    fn held(&self) -> usize {
        match self {
            Self::Json(held) => held.len(),
            Self::Events(events) => events.held().len(),
            Self::Unread | Self::Withheld => 0,
        }
    }

    fn may_hold_a_list(&self) -> bool {
        match self {
            Self::Json(held) => Shape::of(held) != Shape::Other,
            Self::Events(events) => Shape::of(&events::data(events.held())) != Shape::Other,
            Self::Unread | Self::Withheld => false,
        }
    }
}

/// The headers to set on the answer to a list request. Its `etag` must be removed.
pub const PRIVATE: (&str, &str) = ("cache-control", "private, no-store");

impl Follower {
    pub fn new(gate: Arc<Gate>, exchange: Exchange) -> Self {
        // Until the answer is seen to end, the only way to get here is for the client to leave.
        let ending = Ending { failure: Some(CANCELLED), ..Ending::default() };
        Self {
            gate,
            exchange,
            reader: Reader::Unread,
            strict: false,
            is_stream: false,
            is_event_stream: false,
            is_resumable: false,
            is_result_pending: None,
            ending,
            buffer_reservation: None,
            filter_reservation: None,
        }
    }

    pub fn exchange(&self) -> &Exchange {
        &self.exchange
    }

    /// On an error, send what [`Follower::fail`] gives in the answer's place.
    pub async fn head(&mut self, status: u16, headers: &HeaderMap) -> Result<Framing, Denial> {
        self.ending.status = Some(status);
        self.is_event_stream = is_event_stream(headers);
        self.is_stream = self.is_event_stream || !headers.contains_key(CONTENT_LENGTH);
        if self.exchange.server.protocol != Protocol::Mcp {
            return Ok(Framing::Unread);
        }
        self.gate
            .release_ended_session(&self.exchange, self.exchange.http_method.as_str(), status)
            .await;
        for session in headers.get_all(Header::McpSession.name()) {
            let session = String::from_utf8_lossy(session.as_bytes());
            if !session.is_empty() && self.exchange.session.as_deref() != Some(&session) {
                self.gate.claim(&self.exchange, Owned::Session, &session, None).await?;
            }
        }
        self.strict = self.exchange.may_list && (200..300).contains(&status);
        let mut encodings = headers.get_all(CONTENT_ENCODING).iter();
        let is_plain = encodings.all(|name| name.as_bytes().eq_ignore_ascii_case(b"identity"));
        (is_plain || !self.strict).ok_or(Reason::ListUnreadable.because("it is compressed"))?;
        let framing;
        (self.reader, framing) = match is_plain {
            true if self.is_event_stream => (Reader::Events(Events::default()), Framing::Events),
            true if self.strict || is_of_type(headers, "application/json") => {
                (Reader::Json(BytesMut::new()), Framing::Json)
            }
            _ => (Reader::Unread, Framing::Unread),
        };
        Ok(framing)
    }

    /// Whether the response is a stream that no result ends.
    pub fn is_long_lived(&self) -> bool {
        let is_events = self.is_event_stream || self.exchange.server.protocol == Protocol::Mcp;
        self.exchange.is_subscription || (self.exchange.http_method == Method::GET && is_events)
    }

    /// If the response is a stream: completes with the reason for which it must end.
    pub fn lapse(&mut self) -> Option<impl Future<Output = Denial> + use<>> {
        self.is_stream.then(|| self.start_monitor().wait_for_denial())
    }

    pub fn start_monitor(&mut self) -> StreamMonitor {
        let is_result_pending = Arc::new(AtomicBool::new(!self.is_long_lived()));
        self.is_result_pending = Some(Arc::clone(&is_result_pending));
        StreamMonitor::new(Arc::clone(&self.gate), self.exchange.clone(), is_result_pending)
    }

    /// Takes the next bytes of the body, and gives those that may go to the client now.
    ///
    /// An error comes only with [`Framing::Json`], before any byte has been given back.
    /// An event that is withheld becomes an error event, and [`Follower::is_over`] turns true.
    pub async fn body(&mut self, chunk: Bytes, is_last: bool) -> Result<Bytes, Denial> {
        let limit = self.make_room(chunk.len());
        let passed = match std::mem::replace(&mut self.reader, Reader::Withheld) {
            Reader::Withheld => return Ok(Bytes::new()),
            Reader::Unread => {
                self.reader = Reader::Unread;
                chunk
            }
            Reader::Json(held) => {
                let result = self.json(held, chunk, is_last, limit).await;
                result.inspect_err(|_| {
                    (self.buffer_reservation, self.filter_reservation) = (None, None)
                })?
            }
            Reader::Events(events) => self.events(events, &chunk, is_last, limit).await,
        };
        if is_last {
            self.finish();
        }
        let _filter_reservation = self.filter_reservation.take();
        let Some(reservation) = &mut self.buffer_reservation else { return Ok(passed) };
        reservation.resize(self.reader.held());
        // What is given back takes memory until the client has read it.
        let mut unread = Reservation::new(Pool::Responses);
        unread.resize(passed.len());
        Ok(unread.attach(passed))
    }

    /// Returns how large a message may be to be read, which is less while memory is short.
    fn make_room(&mut self, more: usize) -> usize {
        let held = self.reader.held();
        // A message is looked at once, as it outgrows the lower limit.
        let may_be_list = self.strict
            || held > MAX_HELD_BYTES
            || (held + more > MAX_HELD_BYTES && self.reader.may_hold_a_list());
        let limit = if may_be_list { MAX_LIST_BYTES } else { MAX_HELD_BYTES };
        let wanted = (held + more).min(limit);
        if wanted <= SMALL_BODY_BYTES {
            return limit;
        }
        let reservation = self.buffer_reservation.get_or_insert_with(|| {
            let max_buffered = self.gate.snapshot().proxying.limits.max_buffered;
            // A list cannot pass unread, so lists may also take the quarter that large bodies leave.
            let pool_limit = if self.strict { max_buffered.div_ceil(3) * 4 } else { max_buffered };
            Reservation::new(Pool::Responses).with_pool_limit(pool_limit)
        });
        if reservation.try_grow(wanted).is_ok() { limit } else { SMALL_BODY_BYTES }
    }

    /// Nothing more will be given back, so the door may end the stream.
    pub fn is_over(&self) -> bool {
        matches!(self.reader, Reader::Withheld)
    }

    /// The answer has ended as it should.
    pub fn finish(&mut self) {
        self.ending.failure.take_if(|failure| *failure == CANCELLED);
    }

    /// Records why there is no answer, or no more of it. Returns one to send, if it is not too late.
    pub fn fail(&mut self, denial: &Denial) -> Reply {
        self.reader = Reader::Withheld;
        self.ending.failure = Some(denial.reason.code());
        self.refusal(denial).reply(None)
    }

    /// What to send when the door ends an event stream: the cause, if the call still waits.
    pub fn last_event(&self, denial: &Denial) -> Vec<u8> {
        let is_between_events = match &self.reader {
            Reader::Events(events) => !events.is_passing(),
            _ => false,
        };
        let waits = self.exchange.rpc_id.is_some() && self.ending.failure == Some(CANCELLED);
        if waits && is_between_events { self.error_event(denial) } else { Vec::new() }
    }

    fn error_event(&self, denial: &Denial) -> Vec<u8> {
        format!("data: {}\n\n", rpc_error(&self.refusal(denial))).into()
    }

    fn refusal<'s>(&'s self, denial: &'s Denial) -> Refusal<'s> {
        let Exchange { id, server, rpc_id, .. } = &self.exchange;
        Refusal { denial, id: *id, server: Some(server), rpc_id: rpc_id.as_deref() }
    }

    async fn json(
        &mut self,
        mut held: BytesMut,
        chunk: Bytes,
        is_last: bool,
        limit: usize,
    ) -> Result<Bytes, Denial> {
        let too_large = held.len() + chunk.len() > limit;
        if !is_last && !too_large {
            held.extend_from_slice(&chunk);
            self.reader = Reader::Json(held);
            return Ok(Bytes::new());
        }
        let whole = if held.is_empty() {
            chunk
        } else {
            held.extend_from_slice(&chunk);
            held.freeze()
        };
        let changed =
            if too_large { self.too_large(whole.len(), &whole) } else { self.read(&whole).await }?;
        self.reader = Reader::Unread;
        Ok(changed.map_or(whole, Bytes::from))
    }

    async fn events(
        &mut self,
        mut events: Events,
        chunk: &[u8],
        is_last: bool,
        limit: usize,
    ) -> Bytes {
        let mut passed = Vec::with_capacity(chunk.len());
        for piece in events.push(chunk, is_last, limit) {
            let (Piece::Event(bytes) | Piece::TooLarge(bytes) | Piece::Other(bytes)) = &piece;
            let recorded = self.record_resumability(bytes).await;
            let (bytes, changed) = match piece {
                Piece::Other(bytes) | Piece::Event(bytes) if self.strict && is_json(&bytes) => {
                    (bytes, Err(Reason::ListUnreadable.because("it is JSON, sent as events")))
                }
                Piece::Other(bytes) => (bytes, Ok(None)),
                Piece::TooLarge(bytes) => {
                    let changed = self.too_large(bytes.len(), &events::data(&bytes));
                    (bytes, changed)
                }
                Piece::Event(bytes) => {
                    let changed = self.read(&events::data(&bytes)).await;
                    (bytes, changed)
                }
            };
            match recorded.and(changed) {
                Ok(None) => passed.extend_from_slice(&bytes),
                Ok(Some(data)) => events::rewrite(&bytes, &data, &mut passed),
                Err(denial) => {
                    self.ending.failure = Some(denial.reason.code());
                    passed.extend(self.error_event(&denial));
                    return passed.into();
                }
            }
        }
        self.reader = Reader::Events(events);
        passed.into()
    }

    async fn record_resumability(&mut self, chunk: &[u8]) -> Result<(), Denial> {
        if self.is_resumable || self.exchange.http_method == Method::GET || !events::has_id(chunk) {
            return Ok(());
        }
        self.is_resumable = true;
        self.gate.record_resumable_stream(&self.exchange).await
    }

    /// On an event stream, a server may send the response to another request of the session.
    fn is_own_response(&self, message: &Message<'_>) -> bool {
        let Some(rpc_id) = self.exchange.rpc_id.as_ref().filter(|_| message.is_answer()) else {
            return false;
        };
        let is_own_id = |id: Json<'_>| {
            Json::parse(rpc_id.as_bytes()).is_ok_and(|own| own.canonical() == id.canonical())
        };
        !self.is_event_stream || message.id().is_none_or(is_own_id)
    }

    /// Only what is known to be no list may pass unread.
    fn too_large(&self, length: usize, start: &[u8]) -> Result<Option<String>, Denial> {
        if !self.strict && Shape::of(start) == Shape::Other {
            return Ok(None);
        }
        Reason::Overloaded.unless(length > MAX_LIST_BYTES)?;
        Err(Reason::ListUnreadable.because("it is larger than 32 MiB"))
    }

    /// Reserves an index of the members and items of `message`, and two copies if it may be a list.
    async fn reserve_for_filter(&mut self, message: &[u8]) -> Result<(), BudgetExhausted> {
        self.filter_reservation = None;
        let estimate_bytes = || {
            let may_be_list = self.strict || Shape::of(message) != Shape::Other;
            // A list's items are at depth 3.
            let (max_depth, copy_count) = if may_be_list { (3, 2) } else { (2, 0) };
            let value_count = ValueCounts::count_values(message, max_depth).value_count;
            value_count * INDEX_ENTRY_BYTES + copy_count * message.len()
        };
        let bytes = aside_if_large(message.len(), estimate_bytes).await;
        self.filter_reservation = Some(Reservation::for_evaluation(bytes).await?);
        Ok(())
    }

    /// Returns the message's replacement, if it needs one.
    async fn read(&mut self, bytes: &[u8]) -> Result<Option<String>, Denial> {
        let unreadable = |cause: String| Reason::ListUnreadable.because(cause);
        if bytes.len() > SMALL_BODY_BYTES && Box::pin(self.reserve_for_filter(bytes)).await.is_err()
        {
            return self.too_large(bytes.len(), bytes);
        }
        let is_asked_for = self.strict && self.exchange.rpc_id.is_some();
        let read = || Message::read(bytes).map(|message| (message.lists(is_asked_for), message));
        let (lists, message) = match aside_if_large(bytes.len(), read).await {
            Ok(read) => read,
            Err(cause) if self.strict && !bytes.trim_ascii().is_empty() => {
                return Err(unreadable(cause));
            }
            // Clients read more than the gate does, such as `NaN` or a byte that is not UTF-8.
            Err(cause) if Shape::of(bytes) == Shape::List => return Err(unreadable(cause)),
            Err(_) => return Ok(None),
        };
        let is_own_response = self.is_own_response(&message);
        if is_own_response {
            (self.ending.tool_error, self.ending.rpc_error) =
                (message.tool_error(), message.rpc_error());
            // A client may hang up as soon as it has its answer.
            self.finish();
            self.is_result_pending.iter().for_each(|flag| flag.store(false, Ordering::Relaxed));
        }
        if let Some(task) = message.task() {
            // A resumed stream has no request id, and counts as each call that it may continue.
            let is_own_task = is_own_response || self.exchange.http_method == Method::GET;
            self.gate.record_task(&self.exchange, &task, is_own_task).await?;
        }
        if let Some(id) = message.input_request_id() {
            self.gate.record_server_request(&self.exchange, &id).await?;
        }
        // The server keeps a subscription after the caller has lost the right to its resource.
        if let Some(uri) = message.updated_resource()
            && self.gate.may_see(&self.exchange, Listed::Resources, &[&uri]).await? != [true]
        {
            return Ok(Some(String::new()));
        }
        let mut lists = lists.map_err(unreadable)?;
        if lists.is_empty() {
            return Ok(None);
        }
        for list in &mut lists {
            let kept = self.gate.may_see(&self.exchange, list.of, &list.names()).await?;
            list.keep(&kept);
        }
        Ok(Some(message.with(&lists)))
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.gate.conclude(&self.exchange, self.ending);
    }
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    is_of_type(headers, "text/event-stream")
}

fn is_of_type(headers: &HeaderMap, name: &str) -> bool {
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..name.len()));
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case(name.as_bytes()))
}

/// No field of an event starts so.
fn is_json(line: &[u8]) -> bool {
    matches!(line.trim_ascii_start(), [b'{' | b'[', ..])
}

const CANCELLED: &str = "cancelled";
/// The memory that [`Message`] takes for each value that it indexes.
const INDEX_ENTRY_BYTES: usize = 96;
const MAX_LIST_BYTES: usize = 32 << 20;
/// Of any other answer. One that is larger passes unread.
const MAX_HELD_BYTES: usize = 1 << 20;
