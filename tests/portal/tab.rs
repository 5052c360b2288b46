//! A browser without a screen, and an issuer whose answers the test writes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use toolgate::dev::signer::merged;
use url::Url;

use crate::site::{Site, alice, world};
use crate::support::servers::Recorder;
use crate::support::{Draft, Seen, Wire, World};

pub struct Issuer {
    pub server: Recorder,
    pub url: String,
    /// The status and body of the token endpoint.
    pub answer: Arc<Mutex<(u16, Value)>>,
}

impl Issuer {
    /// `sign_in` changes the portal's entry for it.
    pub async fn start(sign_in: Value) -> (Self, World) {
        let answer = Arc::new(Mutex::new((500, Value::Null)));
        let given = Arc::clone(&answer);
        let server = Recorder::start(move |wire| {
            let (url, (status, body)) =
                (format!("http://{}", wire.header("host")), &*given.lock().unwrap());
            let metadata = json!({"issuer": url, "authorization_endpoint": format!("{url}/auth?realm=a"), "token_endpoint": format!("{url}/token")});
            match wire.target.as_str() {
                "/token" => (*status, body.to_string()),
                _ => (200, metadata.to_string()),
            }
        });
        let (server, mut world) = (server.await, world());
        let url = format!("http://{}", server.address);
        world.set("/issuers/0", json!({"issuer": url}));
        world.set("/portal", json!({"sign_in": [merged(json!({"client_id": "portal"}), sign_in)]}));
        (Self { server, url, answer }, world)
    }

    /// The same draft, with a token of this issuer.
    pub fn own(&self, draft: Draft) -> Draft {
        draft.claims(json!({"iss": self.url}))
    }

    pub fn last_request(&self) -> Wire {
        self.server.requests.lock().unwrap().last().unwrap().clone()
    }
}

pub struct Tab<'a> {
    pub site: &'a Site,
    pub issuer: &'a Issuer,
    pub cookies: BTreeMap<String, String>,
}

pub type Query = BTreeMap<String, String>;

pub fn fields(encoded: impl AsRef<[u8]>) -> Query {
    url::form_urlencoded::parse(encoded.as_ref()).into_owned().collect()
}

impl<'a> Tab<'a> {
    pub fn new(site: &'a Site, issuer: &'a Issuer) -> Self {
        Self { site, issuer, cookies: BTreeMap::new() }
    }

    pub async fn of_alice(site: &'a Site, issuer: &'a Issuer) -> Self {
        let mut tab = Self::new(site, issuer);
        assert_eq!(tab.sign_in(alice()).await.status, 303);
        tab
    }

    pub async fn sign_in(&mut self, who: Draft) -> Seen {
        let asked = self.begin("/sign-in").await;
        self.prepare(&asked, who, json!({}));
        self.come_back(&asked, "code=c").await
    }

    /// Follows redirects up to the issuer, and gives the query that the issuer would get.
    pub async fn begin(&mut self, path: &str) -> Query {
        let mut url = self.site.url() + path;
        while let Some(path) = url.strip_prefix(&self.site.url()) {
            let seen = self.get(path).await;
            url = seen.header("location").unwrap_or_else(|| panic!("{seen:?}")).to_owned();
        }
        fields(Url::parse(&url).unwrap().query().unwrap())
    }

    /// Has the issuer answer with `who`'s token, and an ID token with these changes.
    pub fn prepare(&self, asked: &Query, who: Draft, changes: Value) {
        let (world, now) = (&self.site.gateway.world, self.site.gateway.clock.now());
        let claims = json!({"iss": self.issuer.url, "aud": "portal", "exp": now.unix() + 60, "nonce": asked.get("nonce"), "email": "alice@acme.test"});
        let id_token = world.issuer.sign(&json!({"alg": "ES256"}), &merged(claims, changes));
        let token = self.issuer.own(who).token(world, now);
        let tokens =
            json!({"token_type": "Bearer", "access_token": token, "id_token": id_token.unwrap()});
        *self.issuer.answer.lock().unwrap() = (200, tokens);
    }

    pub async fn come_back(&mut self, asked: &Query, answer: &str) -> Seen {
        let path = asked["redirect_uri"].strip_prefix(&self.site.url()).unwrap();
        self.get(&format!("{path}?state={}&{answer}", asked["state"])).await
    }

    pub async fn get(&mut self, path: &str) -> Seen {
        self.send("GET", path, &[], "").await
    }

    pub async fn form_token(&mut self) -> String {
        let page = self.get("/approvals").await.body;
        let (_, rest) = page.split_once(r#"name="form_token" value=""#).unwrap();
        rest.split('"').next().unwrap().to_owned()
    }

    /// Sends a form as the portal's own page would.
    pub async fn submit(&mut self, path: &str, form: &str) -> Seen {
        let form = format!("form_token={}&{form}", self.form_token().await);
        self.send("POST", path, &[("origin", "https://gate.test")], &form).await
    }

    pub async fn send(
        &mut self,
        method: &str,
        path: &str,
        more: &[(&str, &str)],
        body: &str,
    ) -> Seen {
        let cookies: Vec<_> =
            self.cookies.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let mut headers = vec![("cookie".to_owned(), cookies.join("; "))];
        headers.extend(more.iter().map(|&(name, value)| (name.into(), value.into())));
        let target = self.site.url().replace("https://gate.test", "") + path;
        let wire = Wire {
            method: method.into(),
            host: "gate.test".into(),
            target,
            headers,
            body: body.into(),
        };
        let seen = self.site.send(&wire).await;
        for line in seen.all("set-cookie") {
            assert!(line.len() < 4096, "a browser would drop this cookie");
            let cookie = cookie::Cookie::parse(line).unwrap();
            match cookie.max_age().unwrap().is_zero() {
                true => self.cookies.remove(cookie.name()),
                false => self.cookies.insert(cookie.name().into(), cookie.value().into()),
            };
        }
        seen
    }
}
