//! A gate in this process, with its portal on a loopback port.

use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::config::Address;
use toolgate::serve::listener::Listener;
use toolgate::serve::portal;

use crate::desk::{PORTAL, visitor};
use crate::support::servers::exchange;
use crate::support::{Draft, Gateway, Seen, Wire, World};

pub struct Site {
    pub gateway: Gateway,
    pub address: SocketAddr,
}

/// The agent `bot` has the approver `alice`.
pub fn world() -> World {
    let mut world = World::new();
    world.set("", json!({"portal": {"url": PORTAL}}));
    world.set("/listen", json!({"portal": "127.0.0.1:0"}));
    world.set("/agents/0", json!({"approvers": ["alice"]}));
    world
}

pub fn listener() -> (Listener, SocketAddr) {
    let listener = Listener::bind(&Address::Tcp(([127, 0, 0, 1], 0).into())).unwrap();
    let address = listener.address().to_string().parse().unwrap();
    (listener, address)
}

pub fn alice() -> Draft {
    visitor("alice", "stoa.consumer")
}

/// The agent's destructive call, within a conversation.
pub fn delete(arguments: Value) -> Draft {
    Draft::agent().tool("acme:crm:delete", arguments).header("toolgate-conversation", "chat")
}

impl Site {
    pub fn new(world: World) -> Self {
        Self::on(Gateway::new(world), listener())
    }

    pub fn on(gateway: Gateway, (listener, address): (Listener, SocketAddr)) -> Self {
        let forever = std::future::pending::<()>();
        tokio::spawn(portal::serve(Arc::clone(&gateway.gate), listener, forever));
        Self { gateway, address }
    }

    pub fn url(&self) -> String {
        self.gateway.gate.snapshot().portal.as_ref().unwrap().url.clone()
    }

    /// Makes a call that must wait, a second after the last, and returns its request's id.
    pub async fn ask(&self, call: Draft) -> String {
        self.gateway.clock.step(1);
        let seen = self.gateway.send(call).await;
        assert_eq!(seen.reason(), "approval_required", "{}", seen.body);
        seen.header("x-toolgate-approval").unwrap().to_owned()
    }

    /// `line` is a method, a path below `/api`, and perhaps a body.
    pub async fn api(&self, who: Draft, line: &str) -> Seen {
        let mut words = line.splitn(3, ' ');
        let (method, path) = (words.next().unwrap(), words.next().unwrap());
        let draft = who.request(method, &format!("{}/api{path}", self.url()));
        let Gateway { world, clock, .. } = &self.gateway;
        let draft = draft.body(words.next().unwrap_or_default());
        draft.send(world, clock.now(), async |wire| self.send(wire).await).await
    }

    pub async fn status(&self, id: &str) -> Value {
        self.api(alice(), &format!("GET /approvals/{id}")).await.json()["status"].clone()
    }

    pub async fn send(&self, wire: &Wire) -> Seen {
        let connection = TcpStream::connect(self.address).await.unwrap();
        exchange(Box::new(connection), wire, false).await.unwrap()
    }
}
