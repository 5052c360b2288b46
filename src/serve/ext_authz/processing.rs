//! Reads and makes ext_proc's messages.

use bytes::Bytes;
use envoy_types::pb::envoy::config::core::v3::header_value_option::HeaderAppendAction;
use envoy_types::pb::envoy::config::core::v3::{HeaderValue, HeaderValueOption};
use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode;
use envoy_types::pb::envoy::service::ext_proc::v3::body_mutation::Mutation;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    BodyMutation, BodyResponse, CommonResponse, HeaderMutation, HeadersResponse, HttpHeaders,
    ImmediateResponse, ProcessingRequest, ProcessingResponse, StreamedBodyResponse,
    TrailersResponse,
};
use envoy_types::pb::envoy::r#type::v3::HttpStatus;
use envoy_types::pb::google::protobuf::value::Kind;
use http::{HeaderMap, HeaderName};

use super::metadata::{CONTENT_LENGTH, DECISION_ID, INSPECT, REASON, TICKET};
use crate::audit::DecisionId;
use crate::denial::Reason;
use crate::gate::Reply;
use crate::serve::follow::PRIVATE;

/// The ways of sending an answer's body in which all of it is shown, and none has to fit a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Each piece must be answered with the one that replaces it.
    Streamed,
    /// Any number of pieces may be given back, at any time.
    Duplex,
}

impl Mode {
    pub fn of(message: &ProcessingRequest) -> Option<Self> {
        let config = message.protocol_config.as_ref().filter(|_| !message.observability_mode)?;
        match config.response_body_mode() {
            BodySendMode::Streamed => Some(Self::Streamed),
            BodySendMode::FullDuplexStreamed => Some(Self::Duplex),
            _ => None,
        }
    }
}

/// The dynamic metadata that toolgate's ext_authz check returned for the request.
#[derive(Clone, Copy)]
pub(super) struct Checked<'a> {
    pub is_allowed: bool,
    pub ticket: Option<&'a str>,
    /// The ticket is only for a response that turns out to be a stream.
    pub is_for_streams_only: bool,
    /// Set for a blocked request: its original `Content-Length`, which is empty if it had none.
    pub content_length: Option<&'a str>,
}

impl<'a> Checked<'a> {
    /// Returns `None` also for the metadata of another service: OPA returns a `decision_id` too.
    pub fn of(message: &'a ProcessingRequest) -> Option<Self> {
        let fields = &message.metadata_context.as_ref()?.filter_metadata.get(NAMESPACE)?.fields;
        let get_text = |key: &str| match &fields.get(key)?.kind {
            Some(Kind::StringValue(text)) => Some(text.as_str()),
            _ => Some(""),
        };
        DecisionId::read(get_text(DECISION_ID)?)?;
        let reason = get_text(REASON)?;
        let is_allowed = !Reason::ALL.iter().any(|denial| denial.code() == reason);
        Some(Self {
            is_allowed,
            ticket: get_text(TICKET).filter(|_| is_allowed),
            is_for_streams_only: get_text(INSPECT).is_some(),
            content_length: get_text(CONTENT_LENGTH),
        })
    }
}

/// An answer whose status is hidden counts as a success, which is the stricter reading.
pub(super) fn head(head: &HttpHeaders) -> (u16, HeaderMap) {
    let (mut status, mut headers) = (None, HeaderMap::new());
    for HeaderValue { key, value, raw_value, .. } in
        head.headers.iter().flat_map(|map| &map.headers)
    {
        let value = if raw_value.is_empty() { value.as_bytes() } else { raw_value };
        if key == ":status" {
            status = http::StatusCode::from_bytes(value).ok();
        } else if let (Ok(name), Ok(value)) = (HeaderName::try_from(key), value.try_into()) {
            drop(headers.try_append(name, value));
        }
    }
    (status.unwrap_or_default().as_u16(), headers)
}

/// `content_length` is as in [`Checked`].
pub(super) fn request_headers(content_length: Option<&str>) -> ProcessingResponse {
    let mut response = HeadersResponse::default();
    if let Some(length) = content_length {
        let mut mutation = HeaderMutation::default();
        match length {
            "" => mutation.remove_headers.push("content-length".to_owned()),
            _ => mutation = set([("content-length", length.to_owned())]),
        }
        response.response.insert(CommonResponse::default()).header_mutation = Some(mutation);
    }
    wrap(Response::RequestHeaders(response))
}

/// Envoy drops `content-length` itself, in both modes.
pub(super) fn response_headers(is_private: bool) -> ProcessingResponse {
    let (mut response, mut common) = (HeadersResponse::default(), CommonResponse::default());
    if is_private {
        let mut mutation = set([(PRIVATE.0, PRIVATE.1.to_owned())]);
        mutation.remove_headers = vec!["etag".to_owned()];
        common.header_mutation = Some(mutation);
    }
    response.response = Some(common);
    wrap(Response::ResponseHeaders(response))
}

pub(super) fn response_trailers() -> ProcessingResponse {
    wrap(Response::ResponseTrailers(TrailersResponse::default()))
}

/// For [`Mode::Streamed`].
pub(super) fn replacement(bytes: Bytes) -> ProcessingResponse {
    body(Mutation::Body(bytes.into()))
}

/// For [`Mode::Duplex`]. There is at least one. Each is copied from `bytes` only when it is sent.
pub(super) fn pieces(bytes: Bytes, is_last: bool) -> impl Iterator<Item = ProcessingResponse> {
    let count = bytes.len().div_ceil(PIECE_BYTES).max(1);
    (0..count).map(move |index| {
        let mut piece = StreamedBodyResponse::default();
        piece.body = bytes.chunks(PIECE_BYTES).nth(index).unwrap_or_default().to_vec();
        piece.end_of_stream = is_last && index + 1 == count;
        body(Mutation::StreamedResponse(piece))
    })
}

pub(super) fn immediate(reply: Reply) -> ProcessingResponse {
    let (mut response, mut status) = (ImmediateResponse::default(), HttpStatus::default());
    status.code = reply.status.into();
    response.status = Some(status);
    response.headers = Some(set(reply.headers));
    response.body = reply.body.into();
    wrap(Response::ImmediateResponse(response))
}

fn body(mutation: Mutation) -> ProcessingResponse {
    let (mut response, mut common) = (BodyResponse::default(), CommonResponse::default());
    common.body_mutation.insert(BodyMutation::default()).mutation = Some(mutation);
    response.response = Some(common);
    wrap(Response::ResponseBody(response))
}

fn set(headers: impl IntoIterator<Item = (&'static str, String)>) -> HeaderMutation {
    let mut mutation = HeaderMutation::default();
    for (name, value) in headers {
        let (mut option, mut header) = (HeaderValueOption::default(), HeaderValue::default());
        // Unlike ext_authz, this filter reads `raw_value`.
        (header.key, header.raw_value) = (name.to_owned(), value.into());
        option.header = Some(header);
        option.set_append_action(HeaderAppendAction::OverwriteIfExistsOrAdd);
        mutation.set_headers.push(option);
    }
    mutation
}

fn wrap(response: Response) -> ProcessingResponse {
    let mut message = ProcessingResponse::default();
    message.response = Some(response);
    message
}

const NAMESPACE: &str = "envoy.filters.http.ext_authz";
/// The size that Envoy recommends.
const PIECE_BYTES: usize = 64 << 10;
