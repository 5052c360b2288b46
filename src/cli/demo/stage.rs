//! The demo's gate, server and issuer, and those who call them.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

use crate::base::http::parse_url;
use crate::config::{Address, Loaded, Snapshot};
use crate::dev::client::{Client, Credentials};
use crate::dev::issuer::DevIssuer;
use crate::dev::portal::PortalClient;
use crate::dev::sample;
use crate::dev::signer::{Signer, merged};
use crate::dev::starter::{self, AGENT_KEY, CONFIG, ISSUER_KEY};
use crate::identity::AGENT_PERSONA;
use crate::identity::jws::Algorithm;
use crate::serve::Sidecar;
use crate::serve::listener::Listener;

pub struct Stage {
    /// The MCP server's, at the proxy.
    pub url: String,
    issuer: Arc<DevIssuer>,
    agent_key: PathBuf,
}

impl Stage {
    /// Runs the starter's files on free ports, with the proxy and the portal on.
    pub fn start(folder: &Path) -> Result<(Self, Sidecar), String> {
        let bind = || Listener::bind(&Address::Tcp((Ipv4Addr::LOCALHOST, 0).into()));
        let (proxy, portal, upstream, sign_in) = (bind()?, bind()?, bind()?, bind()?);
        let url = format!("http://{}/mcp", proxy.address());
        starter::write(folder, &[])?;
        let issuer = Arc::new(DevIssuer {
            url: format!("http://{}", sign_in.address()),
            key: Signer::read(&folder.join(ISSUER_KEY))?,
            portal_url: format!("http://{}", portal.address()),
            person: json!({"sub": "alice", "client_id": "toolgate-portal", "tenant": "acme"}),
            codes: <_>::default(),
        });
        let edits = [
            (":9191", ":0"),
            (":9192", ":0"),
            ("127.0.0.1:9193", &portal.address().to_string()),
            ("127.0.0.1:3000", &upstream.address().to_string()),
            ("# proxy: 127.0.0.1:8080", &format!("proxy: {}", proxy.address())),
            ("http://localhost:8080/mcp", &url),
            ("https://dev.toolgate.invalid", &issuer.url),
            ("stoa_list_tools]", &format!("\"{DELETE}\", stoa_list_tools]")),
            ("# approvers:", "approvers:"),
            ("# portal:", "portal:"),
            ("\n#   ", "\n  "),
        ];
        let edited =
            |text: String| edits.iter().fold(text, |text, (old, new)| text.replace(old, new));
        let path = folder.join(CONFIG);
        fs::read_to_string(&path)
            .and_then(|text| fs::write(&path, edited(text)))
            .map_err(|error| error.to_string())?;
        let Loaded { snapshot, problems, files } = Snapshot::load(&path, None);
        let snapshot = snapshot.ok_or_else(|| problems.to_string())?;

        sample::spawn(upstream);
        Arc::clone(&issuer).spawn(sign_in);
        let sidecar =
            Sidecar::start_with(path, (snapshot, files), None, [Some(proxy), Some(portal)])?;
        Ok((Self { url, issuer, agent_key: folder.join(AGENT_KEY) }, sidecar))
    }

    pub fn agent(&self) -> Result<Client, String> {
        self.client(self.agent_claims()?, Some(Signer::read(&self.agent_key)?))
    }

    /// Has the agent's token, but not its key.
    pub fn thief(&self) -> Result<Client, String> {
        self.client(self.agent_claims()?, Some(Signer::generate(Algorithm::Es256)?))
    }

    pub fn bob(&self) -> Result<Client, String> {
        let claims = json!({"sub": "bob", "client_id": "editor", "tenant": "acme", "teams": ["support"], "roles": ["stoa.consumer"]});
        self.client(claims, None)
    }

    /// The agent's approver.
    pub fn alice(&self) -> Result<PortalClient, String> {
        let credentials =
            Credentials { token: Some(self.issuer.access_token()?), ..Credentials::default() };
        PortalClient::new(parse_url(&self.issuer.portal_url)?, credentials)
    }

    fn agent_claims(&self) -> Result<Value, String> {
        let key = Signer::read(&self.agent_key)?.thumbprint().to_string();
        let who =
            json!({"sub": "support-bot", "client_id": "support-bot", "roles": [AGENT_PERSONA]});
        Ok(merged(who, json!({"cnf": {"jkt": key}})))
    }

    fn client(&self, claims: Value, proof_key: Option<Signer>) -> Result<Client, String> {
        let token = Some(self.issuer.token(claims, &self.url)?);
        let headers = vec![("toolgate-conversation".into(), "demo".into())];
        Client::new(
            parse_url(&self.url)?,
            Credentials { token, proof_key, headers, ..Credentials::default() },
        )
    }
}

pub const DELETE: &str = "acme:crm:delete_customer";
