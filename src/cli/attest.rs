use std::path::PathBuf;

use serde_json::json;

use super::{JsonFlag, say};
use crate::approval::{ATTESTATION_TYPE, MAX_ATTESTATION_LIFE};
use crate::base::clock::{Clock, seconds};
use crate::base::crypto::{Digest, base64url, random};
use crate::base::json::Json;
use crate::base::values::Span;
use crate::dev::signer::{Signer, merged};

#[derive(clap::Args)]
pub struct Attest {
    /// The attester's private key, in PEM
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Only print the key set for the gate's `attesters`. The key is made if the file is missing.
    #[arg(long, conflicts_with = "Attested")]
    jwks: bool,
    #[command(flatten)]
    output: JsonFlag,
    #[command(flatten)]
    attested: Option<Attested>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Call")]
struct Attested {
    /// The attester's `issuer` in the gate's config
    #[arg(long, required = false, required_unless_present = "jwks")]
    attester: String,
    /// The server's public URL
    #[arg(long, value_name = "URL", required = false, required_unless_present = "jwks")]
    server: String,
    /// The tool's full name, `tenant:api:op`, or a resource's URI
    #[arg(long, required = false, required_unless_present = "jwks")]
    tool: String,
    /// The arguments; of a REST call, {"method", "path", "query", "body"} [default: {}]
    #[arg(long, value_name = "JSON", value_parser = digest_of)]
    arguments: Option<Digest>,
    /// Their digest, as the refusal gives it
    #[arg(long, value_name = "DIGEST", conflicts_with = "arguments", allow_hyphen_values = true,
        value_parser = |text: &str| Digest::from_base64url(text).ok_or("not a SHA-256 digest in base64url"))]
    arguments_sha256: Option<Digest>,
    /// The call's `inputResponses`, if it has any
    #[arg(long, value_name = "JSON", value_parser = digest_of)]
    input_responses: Option<Digest>,
    /// The caller's subject [default: the client]
    #[arg(long, required_unless_present_any = ["client", "jwks"])]
    subject: Option<String>,
    /// The caller's OAuth client
    #[arg(long)]
    client: Option<String>,
    /// The caller's tenant [default: that of the tool's full name]
    #[arg(long)]
    tenant: Option<String>,
    /// The issuer of the caller's token, for a gate that has several
    #[arg(long)]
    issuer: Option<String>,
    /// The person who said yes
    #[arg(long)]
    approver: Option<String>,
    /// How long it lives [default and limit: 5m]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Span>,
}

impl Attest {
    pub fn run(self) -> Result<bool, String> {
        let Some(call) = self.attested else {
            say(format_args!(
                "{:#}",
                json!({"keys": [super::token::own_key(&self.key)?.published()]})
            ));
            return Ok(true);
        };
        let signer = Signer::read(&self.key)?;
        let life = call.ttl.map_or(MAX_ATTESTATION_LIFE, |span| seconds(span.0));
        (1..=MAX_ATTESTATION_LIFE).contains(&life).ok_or("`--ttl` is from 1s to 5m")?;
        let owner = call.tool.split_once(':').filter(|_| !call.tool.contains("://"));
        let arguments = call.arguments.or(call.arguments_sha256).unwrap_or(Digest::of(b"{}"));
        let now = Clock::system().now().unix();
        let claims = json!({
            "iss": call.attester, "aud": call.server, "jti": base64url(random::<16>()),
            "iat": now, "exp": now + life,
            "sub": call.subject.as_ref().or(call.client.as_ref()), "sub_iss": call.issuer,
            "client_id": call.client,
            "tenant": call.tenant.as_deref().or(owner.map(|(tenant, _)| tenant)),
            "tool": call.tool, "arguments_sha256": arguments.to_string(),
            "input_responses_sha256": call.input_responses.map(|digest| digest.to_string()),
            "approver": call.approver,
        });
        let claims = merged(json!({}), claims);
        let header = merged(signer.token_header(), json!({"typ": ATTESTATION_TYPE}));
        let attestation = signer.sign(&header, &claims)?;
        self.output
            .print(json!({"attestation": attestation, "claims": claims}), || attestation.clone());
        Ok(true)
    }
}

fn digest_of(text: &str) -> Result<Digest, String> {
    let json = Json::parse(text.as_bytes()).map_err(|error| format!("not valid JSON: {error}"))?;
    json.is_object().ok_or("not a JSON object")?;
    Ok(Digest::of(json.canonical().as_bytes()))
}
