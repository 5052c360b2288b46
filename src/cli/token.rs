use std::path::{Path, PathBuf};

use serde_json::json;

use super::{ConfigFlag, JsonFlag, note};
use crate::base::clock::{Clock, seconds};
use crate::base::crypto::{Digest, base64url, random};
use crate::base::files::{read_text, write_private};
use crate::base::tls::certificates;
use crate::base::values::Span;
use crate::dev::signer::{Signer, merged};
use crate::dev::starter::ISSUER_KEY;
use crate::dev::who::{Terms, Who};
use crate::identity::jws::Algorithm;

#[derive(clap::Args)]
pub struct Token {
    #[command(flatten)]
    config: ConfigFlag,
    /// The issuer's private key [default: dev/issuer.key beside the config]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Bind the token to this DPoP key, which is made if the file is missing
    #[arg(long, value_name = "FILE")]
    dpop_key: Option<PathBuf>,
    /// Bind the token to this client certificate
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// [default: the URL of the config's first server]
    #[arg(long, visible_alias = "server", value_name = "URL")]
    audience: Option<String>,
    /// How long it lives [default: 10m]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Span>,
    #[command(flatten)]
    output: JsonFlag,
    #[command(flatten)]
    who: Who,
}

impl Token {
    pub fn run(self) -> Result<bool, String> {
        let snapshot = self.config.load()?;
        let issuer = Signer::read(
            &self.key.clone().unwrap_or_else(|| self.config.config.with_file_name(ISSUER_KEY)),
        )
        .map_err(|cause| {
            format!("{cause}; `toolgate init` makes a development key, and `--key` names another")
        })?;
        let first_server = snapshot.servers.all().first().map(|server| server.url.as_str());
        let terms = Terms {
            audience: self.audience.as_deref().or(first_server).unwrap_or_default(),
            now: Clock::system().now(),
            lifetime: self.ttl.map(|span| seconds(span.0)),
            proof_key: self
                .dpop_key
                .as_deref()
                .map(own_key)
                .transpose()?
                .map(|key| key.thumbprint()),
            certificate: self.cert.as_deref().map(certificate).transpose()?,
        };
        let id = json!({"jti": base64url(random::<12>())});
        let claims = merged(id, self.who.claims(&snapshot.identity.issuers, &terms)?);
        let token = issuer.sign(&issuer.token_header(), &claims)?;
        let token_type = if terms.proof_key.is_some() { "DPoP" } else { "Bearer" };
        self.output.print(
            json!({"access_token": token, "token_type": token_type, "claims": claims}),
            || token.clone(),
        );
        Ok(true)
    }
}

/// Makes the key if its file is missing.
pub(super) fn own_key(path: &Path) -> Result<Signer, String> {
    if !path.exists() {
        let pem = Signer::generate(Algorithm::Es256)?.pem();
        write_private(path, pem.as_bytes())
            .map_err(|error| format!("cannot write `{}`: {error}", path.display()))?;
        note(format_args!("made a new key in {}", path.display()));
    }
    Signer::read(path)
}

pub(super) fn certificate(path: &Path) -> Result<Digest, String> {
    let chain = certificates(&read_text(path)?)
        .map_err(|cause| format!("`{}`: {cause}", path.display()))?;
    Ok(Digest::of(chain.first().map_or(&[], |leaf| leaf)))
}
