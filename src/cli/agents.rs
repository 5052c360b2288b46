use http::Method;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::approvals::Flags;
use super::{cell, columns, note, table};
use crate::dev::signer::merged;
use crate::identity::Registration;

#[derive(clap::Subcommand)]
pub enum Agents {
    /// List the registered and removed agents that you may manage
    List(Flags),
    /// Show one, with what its issuer says of its client
    Show(One),
    /// Make a client at the issuer, or take an existing one, and confine it to some tools
    Register {
        /// An existing client, for an issuer that cannot make one
        #[arg(long)]
        client_id: Option<String>,
        /// [default: your own]
        #[arg(long)]
        issuer: Option<String>,
        #[command(flatten)]
        terms: Terms,
        #[command(flatten)]
        flags: Flags,
    },
    /// Change what is given, and keep the rest
    Update {
        #[command(flatten)]
        terms: Terms,
        #[command(flatten)]
        agent: One,
    },
    /// Remove one, and delete the client that was made for it. Its tokens stay refused.
    Remove(One),
    /// Let people use the client of a removed agent
    Release(One),
}

#[derive(clap::Args)]
pub struct One {
    #[arg(allow_hyphen_values = true)]
    client_id: String,
    /// [default: your own]
    #[arg(long)]
    issuer: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args, Serialize)]
pub struct Terms {
    /// A name for people to know it by
    #[arg(long = "name", value_name = "NAME")]
    client_name: Option<String>,
    /// [default: your own]
    #[arg(long)]
    tenant: Option<String>,
    /// A tool, prompt or resource that it may use, such as 'acme:crm:search_*'; may be repeated
    #[arg(long = "tool", value_name = "NAME")]
    tools: Option<Vec<String>>,
    /// A subject who may approve its calls; may be repeated
    #[arg(long = "approver", value_name = "SUBJECT")]
    approvers: Option<Vec<String>>,
    /// The least effect that needs an approval [default: destructive]
    #[arg(long, value_parser = ["write", "destructive"])]
    attest: Option<String>,
    /// `optional` is for a client that has neither DPoP nor mTLS
    #[arg(long, value_parser = ["required", "optional"])]
    binding: Option<String>,
    /// Its own service account [default: the id of a new client that acts for nobody]
    #[arg(long)]
    subject: Option<String>,
    /// Further RFC 7591 metadata, such as {"redirect_uris": [...]}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    #[serde(skip)]
    metadata: Option<Map<String, Value>>,
}

impl Agents {
    pub async fn run(self) -> Result<bool, String> {
        match self {
            Self::List(flags) => {
                let all: Value = flags.portal.connect()?.get(&[PATH], &[]).await?;
                let rows = all.get(PATH).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
                let keys = ["client_id", "client_name", "state", "tenant", "tools"];
                flags.output.print(&all, || table(&keys, rows));
            }
            Self::Show(agent) => {
                let found = agent.flags.portal.connect()?.get(&[PATH, &agent.id()], &[]).await?;
                agent.flags.show_agent(&found);
            }
            Self::Register { client_id, issuer, terms, flags } => {
                let named = merged(json!({}), json!({"client_id": client_id, "issuer": issuer}));
                let body = Some(terms.over(named));
                let made: Value = flags.portal.connect()?.send(Method::POST, &[PATH], body).await?;
                flags.show_agent(&made);
                if made.get("client_secret").is_some() {
                    note("Give the agent its client_id and client_secret. toolgate keeps no copy.");
                }
            }
            Self::Update { terms, agent } => {
                let (mut portal, path) = (agent.flags.portal.connect()?, [PATH, &agent.id()]);
                let body = terms.over(portal.get(&path, &[]).await?);
                agent.flags.show_agent(&portal.send(Method::PUT, &path, Some(body)).await?);
            }
            Self::Remove(agent) => {
                let mut portal = agent.flags.portal.connect()?;
                portal.send::<()>(Method::DELETE, &[PATH, &agent.id()], None).await?;
                agent.say("removed");
            }
            Self::Release(agent) => {
                let body = json!({"client_id": agent.client_id, "issuer": agent.issuer});
                let mut portal = agent.flags.portal.connect()?;
                portal.send::<()>(Method::POST, &[PATH, "release"], Some(body)).await?;
                agent.say("released");
            }
        }
        Ok(true)
    }
}

impl Terms {
    fn over(&self, base: Value) -> Value {
        merged(merged(base, json!(self.metadata)), merged(json!({}), json!(self)))
    }
}

impl One {
    fn id(&self) -> String {
        let at = |issuer: &String| Registration::id(issuer, &self.client_id);
        self.issuer.as_ref().map_or_else(|| self.client_id.clone(), at)
    }

    fn say(&self, state: &str) {
        let result = json!({"client_id": self.client_id, "state": state});
        self.flags.output.print(result, || format!("`{}` is {state}.", self.client_id));
    }
}

impl Flags {
    fn show_agent(&self, agent: &Value) {
        let members = agent.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let rows: Vec<_> =
            members.map(|(key, value)| vec![cell(&json!(key)), cell(value)]).collect();
        self.output.print(agent, || columns(&rows));
    }
}

const PATH: &str = "agents";
