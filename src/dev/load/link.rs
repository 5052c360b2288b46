//! Sends one request of a load, and reads its answer.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use envoy_types::pb::envoy::service::auth::v3::CheckResponse;
use envoy_types::pb::envoy::service::auth::v3::check_response::HttpResponse;
use envoy_types::pb::google::protobuf::value::Kind;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::{TcpStream, UnixStream};

use crate::base::http::causes;
use crate::base::names::excerpt;
use crate::config::Address;
use crate::dev::client::Response;
use crate::serve::listener::Connection;

/// What is being loaded, and what it must answer.
#[derive(Clone)]
pub enum Target {
    /// ext_authz over HTTP/2. Bodies come from [`frame`]. Without `refusal`, each must be allowed.
    ExtAuthz { address: Address, connections: usize, refusal: Option<&'static str> },
    /// JSON posted over HTTP/1.1, one connection for each request in flight.
    Http { address: SocketAddr, path: String, expect: &'static str },
}

/// A check as the body of a gRPC call.
pub fn frame(check: &impl Message) -> Bytes {
    let mut body = vec![0];
    body.put_u32(u32::try_from(check.encoded_len()).unwrap_or(u32::MAX));
    body.extend(check.encode_to_vec());
    body.into()
}

impl Target {
    pub(super) fn check(&self, answer: &[u8]) -> Result<(), String> {
        let holds = |text: &str| memchr::memmem::find(answer, text.as_bytes()).is_some();
        match self {
            Self::Http { expect, .. } => holds(expect)
                .ok_or_else(|| format!("wrong answer: {}", String::from_utf8_lossy(answer))),
            Self::ExtAuthz { refusal, .. } => {
                let status = unframe::<StatusOnly>(answer)?.status;
                let allowed = status.is_none_or(|status| status.code == 0);
                match refusal.map_or(allowed, |reason| !allowed && holds(reason)) {
                    true => Ok(()),
                    false => Err(format!("a call was {}", Answer::read(answer)?)),
                }
            }
        }
    }
}

/// A connection to a target.
pub struct Link(Sender);

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>, String),
    Http2(http2::SendRequest<Full<Bytes>>),
}

type Failure = Box<dyn std::error::Error>;

impl Link {
    pub async fn connect(target: &Target) -> Result<Self, String> {
        let (address, path) = match target {
            Target::ExtAuthz { address, .. } => (address.clone(), None),
            Target::Http { address, path, .. } => (Address::Tcp(*address), Some(path.clone())),
        };
        let sender = Sender::connect(&address, path).await;
        sender.map(Self).map_err(|error| format!("cannot reach {address}: {}", causes(&*error)))
    }

    /// Makes one check of an ext_authz server, and reads all of its answer.
    pub async fn ask(&mut self, body: Bytes) -> Result<Answer, String> {
        let answer = tokio::time::timeout(PATIENCE, self.send(body)).await;
        Answer::read(&answer.map_err(|_| "the server does not answer")??)
    }

    /// Another handle on the same connection, if it can carry several requests at once.
    pub(super) fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.0 else { return None };
        Some(Self(Sender::Http2(sender.clone())))
    }

    pub(super) async fn send(&mut self, body: Bytes) -> Result<Bytes, String> {
        let answer = self.0.send(body).await;
        answer.map_err(|error| format!("a check failed: {}", causes(&*error)))
    }
}

impl Sender {
    async fn connect(address: &Address, path: Option<String>) -> Result<Self, Failure> {
        let stream: Box<dyn Connection> = match address {
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Address::Tcp(address) => {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                Box::new(stream)
            }
        };
        if let Some(path) = path {
            let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            return Ok(Self::Http1(sender, path));
        }
        let (sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self::Http2(sender))
    }

    async fn send(&mut self, body: Bytes) -> Result<Bytes, Failure> {
        let response = match self {
            Self::Http1(sender, path) => {
                let request = http::Request::post(&*path)
                    .header("host", "localhost")
                    .header("content-type", "application/json");
                sender.ready().await?;
                sender.send_request(request.body(Full::new(body))?).await?
            }
            Self::Http2(sender) => {
                let request = http::Request::post(http::Uri::from_static(CHECK_URL))
                    .header("content-type", "application/grpc")
                    .header("te", "trailers");
                sender.send_request(request.body(Full::new(body))?).await?
            }
        };
        Ok(response.into_body().collect().await?.to_bytes())
    }
}

/// What an ext_authz server said.
pub struct Answer {
    pub allowed: bool,
    /// The reason of a refusal that was only recorded.
    pub would_deny: Option<String>,
    /// What the client would get; of an allowed call, only the headers that the gate adds.
    pub response: Response,
}

impl Answer {
    fn read(body: &[u8]) -> Result<Self, String> {
        let answer: CheckResponse = unframe(body)?;
        let (status, options, body) = match answer.http_response {
            Some(HttpResponse::DeniedResponse(denied)) => {
                (denied.status.map_or(403, |status| status.code), denied.headers, denied.body)
            }
            Some(HttpResponse::OkResponse(ok)) => (200, ok.response_headers_to_add, String::new()),
            _ => (200, Vec::new(), String::new()),
        };
        let headers = options.into_iter().filter_map(|option| {
            let header = option.header?;
            Some((header.key.parse().ok()?, header.value.parse().ok()?))
        });
        let status = status.try_into().unwrap_or_default();
        let would_deny =
            answer.dynamic_metadata.and_then(|mut all| all.fields.remove("would_deny"));
        Ok(Self {
            allowed: answer.status.is_none_or(|status| status.code == 0),
            would_deny: match would_deny.and_then(|value| value.kind) {
                Some(Kind::StringValue(reason)) => Some(reason),
                _ => None,
            },
            response: Response { status, headers: headers.collect(), body },
        })
    }
}

impl std::fmt::Display for Answer {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let message = self.response.error().unwrap_or_else(|| excerpt(&self.response.body));
        match (self.allowed, &self.would_deny, self.response.reason()) {
            (true, None, _) => write!(out, "allowed"),
            (true, Some(reason), _) => write!(out, "passed only because {reason} is not enforced"),
            (false, _, Some(reason)) => write!(out, "refused with {reason}: {message}"),
            (false, _, None) => {
                write!(out, "answered by the gate itself, with status {}", self.response.status)
            }
        }
    }
}

fn unframe<M: Message + Default>(body: &[u8]) -> Result<M, String> {
    let message = body.get(5..).and_then(|message| M::decode(message).ok());
    message.ok_or_else(|| "the answer is not that of an ext_authz server".into())
}

/// The one field of a `CheckResponse` that Envoy decides by.
#[derive(Message)]
struct StatusOnly {
    #[prost(message, optional, tag = "1")]
    status: Option<envoy_types::pb::google::rpc::Status>,
}

const CHECK_URL: &str = "http://toolgate/envoy.service.auth.v3.Authorization/Check";
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
