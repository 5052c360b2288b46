//! What a request is: which server it is for, and which call its bytes make.

mod body;
pub mod mcp;
mod request;
pub mod rest;
mod servers;
pub mod uri;

pub use self::body::{MAX_BODY_BYTES, check_case, check_framing, check_unread};
pub use self::request::{Header, Headers, Peer, PeerCertificate, Request, header_suffix};
pub use self::servers::{
    BodyMode, Mode, Protocol, Route, RouteKind, Routing, Server, ServerConfig, Servers,
};
