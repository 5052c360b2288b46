//! A portal, and an admin who uses it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;
use toolgate::config::Address;
use toolgate::dev::client::Credentials;
use toolgate::dev::issuer::DevIssuer;
use toolgate::dev::portal::PortalClient;
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;
use toolgate::serve::listener::Listener;
use url::{Position, Url};

use crate::calls::{Ask, Calls};
use crate::servers::{Kind, Server};
use crate::setup::Setup;
use crate::support::servers::exchange;
use crate::support::{Seen, Wire};
use crate::work::{DESTRUCTIVE, Work, tool};

pub struct Admin(Arc<DevIssuer>);

impl Admin {
    /// Work whose tokens come from an issuer at which the admin can sign in.
    pub fn with_work() -> (Self, Work) {
        let listener = Listener::bind(&Address::Tcp(([127, 0, 0, 1], 0).into())).unwrap();
        let mut work = Work::new();
        work.issuer = format!("http://{}", listener.address());
        let key = work.key(Algorithm::Rs256, None);
        let issuer = Arc::new(DevIssuer {
            url: work.issuer.clone(),
            key: Signer::from_der(key.der(), Algorithm::Rs256).unwrap(),
            portal_url: PORTAL.into(),
            person: json!({"sub": "root", "client_id": "portal", "tenant": "tenant0", "roles": ["stoa.admin"]}),
            codes: Default::default(),
        });
        Arc::clone(&issuer).spawn(listener);
        (Self(issuer), work)
    }

    pub fn token(&self) -> String {
        self.0.access_token().unwrap()
    }

    pub fn client(&self, server: &Server<'_>) -> PortalClient {
        let via = format!("http://{}", server.portal.unwrap()).parse().ok();
        let credentials = Credentials { token: Some(self.token()), via, ..Credentials::default() };
        PortalClient::new(PORTAL.parse().unwrap(), credentials).unwrap()
    }

    /// Asks for each of so many calls, and grants it for its session.
    pub async fn grant(&self, server: &Server<'_>, count: usize) {
        // A caller may have 20 requests waiting.
        const AT_ONCE: usize = 16;
        let workers = (0..AT_ONCE).map(async |first| {
            let (mut link, mut portal) = (server.link().await, self.client(server));
            for number in (first..count).step_by(AT_ONCE) {
                let (calls, now) = (one_of(count, true), Clock::system().now());
                let asked = link.ask(server.work.body(calls, Kind::Toolgate, number, now)).await;
                let asked = asked.unwrap();
                let id = asked.response.header("x-toolgate-approval");
                let path = ["approvals", id.unwrap_or_else(|| panic!("{asked}")), "grant"];
                let scope = Some(json!({"scope": "session"}));
                portal.send::<Value>(Method::POST, &path, scope).await.unwrap();
            }
        });
        join_all(workers).await;
    }

    pub async fn sign_in(&self, server: &Server<'_>) -> Tab {
        let mut tab = Tab { portal: server.portal.unwrap(), cookies: BTreeMap::new() };
        let onward = |seen: Seen| {
            Url::parse(seen.header("location").unwrap_or_else(|| panic!("{seen:?}"))).unwrap()
        };
        let form = onward(tab.get("/sign-in").await);
        let issuer = form[Position::BeforeHost..Position::AfterPort].parse().unwrap();
        let back = onward(tab.send(issuer, "POST", &form[Position::BeforePath..]).await);
        onward(tab.get(&back[Position::BeforePath..]).await);
        tab
    }
}

/// A browser's cookies. Each request takes a new connection.
pub struct Tab {
    portal: SocketAddr,
    cookies: BTreeMap<String, String>,
}

impl Tab {
    pub async fn get(&mut self, target: &str) -> Seen {
        self.send(self.portal, "GET", target).await
    }

    async fn send(&mut self, address: SocketAddr, method: &str, target: &str) -> Seen {
        let cookies = self.cookies.iter().filter(|(_, value)| !value.is_empty());
        let cookies: Vec<_> = cookies.map(|(name, value)| format!("{name}={value}")).collect();
        let wire = Wire {
            method: method.into(),
            host: "gate.test".into(),
            target: target.into(),
            headers: vec![("cookie".into(), cookies.join("; "))],
            body: Vec::new(),
        };
        let connection = Box::new(TcpStream::connect(address).await.unwrap());
        let seen = exchange(connection, &wire, false).await.unwrap();
        for line in seen.all("set-cookie") {
            let cookie = cookie::Cookie::parse(line).unwrap();
            self.cookies.insert(cookie.name().into(), cookie.value().into());
        }
        seen
    }
}

/// Gives every agent a destructive tool, which the admin may approve.
pub fn with_portal(mut setup: Setup) -> Setup {
    for api in setup.config["catalog"]["apis"].as_array_mut().unwrap() {
        api["tools"][format!("operation_{DESTRUCTIVE}")]["effect"] = "destructive".into();
    }
    for (index, agent) in setup.config["agents"].as_array_mut().unwrap().iter_mut().enumerate() {
        agent["tools"].as_array_mut().unwrap().push(tool(index, DESTRUCTIVE).into());
        agent["approvers"] = json!(["root"]);
    }
    let portal = json!({"url": PORTAL, "sign_in": [{"client_id": "portal"}]});
    setup.set("/listen", json!({"portal": "127.0.0.1:0"})).set("", json!({"portal": portal}))
}

/// So many different calls, each within a conversation.
pub fn one_of(calls: usize, needs_approval: bool) -> Calls {
    let ask = Ask::OneOf { calls, needs_approval };
    Calls { ask, session: Some("toolgate-conversation"), count: 10_000, ..Calls::TOKEN }
}

pub const PORTAL: &str = "https://gate.test";
