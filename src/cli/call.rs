use std::path::PathBuf;

use http::Method;
use serde_json::{Value, json};
use url::Url;

use super::environment_token::{Destination, read_environment_token};
use super::{JsonFlag, note, say};
use crate::base::files::read_text;
use crate::base::http::parse_url;
use crate::dev::client::{Client, Credentials};
use crate::dev::signer::Signer;

#[derive(clap::Args)]
pub struct Call {
    /// An MCP server's public URL, or that of a REST call
    #[arg(value_parser = parse_url)]
    url: Url,
    /// The MCP tool to call [default: list the tools]
    tool: Option<String>,
    /// Its arguments, as a JSON object
    arguments: Option<String>,
    /// Call another MCP method, such as resources/read
    #[arg(long, conflicts_with = "tool")]
    method: Option<String>,
    /// That method's params
    #[arg(long, value_name = "JSON", requires = "method")]
    params: Option<String>,
    /// Make a REST call with this HTTP method
    #[arg(long, short = 'X', value_name = "METHOD", conflicts_with_all = ["tool", "method"])]
    request: Option<Method>,
    /// The body of a REST call
    #[arg(long, short, requires = "request")]
    data: Option<String>,
    #[command(flatten)]
    output: JsonFlag,
    #[command(flatten)]
    credentials: CredentialFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Credentials")]
pub struct CredentialFlags {
    /// The access token [default: TOOLGATE_TOKEN, if the URL is its audience]
    #[arg(long)]
    token: Option<String>,
    /// Sign a DPoP proof with this key
    #[arg(long, value_name = "FILE")]
    dpop_key: Option<PathBuf>,
    /// Present this client certificate
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// The certificate's key [default: in the same file]
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Trust only these roots
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Connect here, such as http://127.0.0.1:8080, while Host and the proof name the public URL
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    via: Option<Url>,
    /// A further header, as 'name: value'
    #[arg(long = "header", short = 'H', value_name = "HEADER")]
    headers: Vec<String>,
}

impl CredentialFlags {
    /// Reads the credentials for `destination`. A token in the environment that has another
    /// audience is left out, with a message on standard error.
    pub fn read(&self, destination: Destination<'_>) -> Result<Credentials, String> {
        let token = self.token.clone().or_else(|| {
            read_environment_token(destination, self.via.as_ref()).map_err(note).ok()?
        });
        let identity =
            self.cert.iter().chain(&self.key).map(|path| read_text(path).map(|pem| pem + "\n"));
        let header = |line: &String| {
            let (name, value) = line.split_once(':').ok_or("write a header as 'name: value'")?;
            Ok::<_, String>((name.trim().to_owned(), value.trim().to_owned()))
        };
        Ok(Credentials {
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            proof_key: self.dpop_key.as_deref().map(Signer::read).transpose()?,
            identity_pem: Some(identity.collect::<Result<String, _>>()?)
                .filter(|pem| !pem.is_empty()),
            ca_pem: self.ca.as_deref().map(read_text).transpose()?,
            via: self.via.clone(),
            headers: self.headers.iter().map(header).collect::<Result<_, _>>()?,
        })
    }
}

impl Call {
    pub async fn run(self) -> Result<bool, String> {
        let given = self.arguments.as_deref().or(self.params.as_deref()).unwrap_or("{}");
        let given: Value = serde_json::from_str(given)
            .map_err(|error| format!("`{given}` is not valid JSON: {error}"))?;
        let destination = match self.request {
            Some(_) => Destination::RestPath(self.url.as_str()),
            None => Destination::Endpoint(self.url.as_str()),
        };
        let credentials = self.credentials.read(destination)?;
        let mut client = Client::new(self.url, credentials)?;
        let response = match (self.request, self.tool) {
            (Some(method), _) => client.send(method, &[], self.data).await?,
            (None, Some(tool)) => {
                client.rpc("tools/call", json!({"name": tool, "arguments": given})).await?
            }
            (None, None) => {
                client.rpc(self.method.as_deref().unwrap_or("tools/list"), given).await?
            }
        };
        client.close().await;

        let body = response.json();
        // A call that waits for an approval is answered so too.
        let has_failed = response.reason().is_some()
            || body.as_ref().and_then(|body| body.pointer("/result/isError")) == Some(&json!(true));
        match (self.output.json, response.error()) {
            (true, _) => say(
                json!({"status": response.status, "reason": response.reason(), "body": body.unwrap_or(json!(response.body))}),
            ),
            (false, Some(error)) => note(format_args!(
                "{} {}: {error}",
                response.status,
                response.reason().unwrap_or("from the proxy or the server, not from the gate")
            )),
            (false, None) => match &body {
                Some(body) => say(format_args!(
                    "{:#}",
                    body.get("result").filter(|_| body.get("jsonrpc").is_some()).unwrap_or(body)
                )),
                None => say(&response.body),
            },
        }
        Ok(response.error().is_none() && !has_failed)
    }
}
