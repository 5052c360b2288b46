//! TLS for a listener and towards an upstream, from PEM files.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use rustls_platform_verifier::BuilderVerifierExt;
use schemars::JsonSchema;
use serde::Deserialize;

use super::crypto::Digest;
use super::files::Files;
use super::problems::{Located, Problems};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    /// The certificate chain, leaf first.
    cert: Located<PathBuf>,
    key: Located<PathBuf>,
    /// The roots that a client's certificate must lead to.
    client_ca: Option<Located<PathBuf>>,
}

/// Who connects to a listener.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clients {
    /// Over HTTP/2, and with a certificate if `client_ca` is set.
    Envoy,
    /// Over either version, with or without a certificate.
    Anyone,
}

impl TlsConfig {
    pub fn build(
        &self,
        clients: Clients,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<Arc<ServerConfig>> {
        let mut read = |path: &PathBuf| files.secret(&files.resolve(path));
        let chain = problems.check(&self.cert, read(&self.cert).and_then(|pem| certificates(&pem)));
        let key = read(&self.key).and_then(|pem| private_key(&pem));
        let key = problems.check(&self.key, key);
        let verifier = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => problems.check(
                path,
                read(path).and_then(|pem| {
                    let verifier = WebPkiClientVerifier::builder_with_provider(
                        roots(&pem)?.into(),
                        provider(),
                    );
                    match clients {
                        Clients::Envoy => verifier,
                        Clients::Anyone => verifier.allow_unauthenticated(),
                    }
                    .build()
                    .map_err(|error| error.to_string())
                }),
            )?,
        };
        let config =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let (chain, key) = (chain?, key?);
        let config = config.and_then(|config| {
            config.with_client_cert_verifier(verifier).with_single_cert(chain, key)
        });
        let mut config = problems.check(&self.key, config.map_err(misfit))?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.alpn_protocols.extend((clients == Clients::Anyone).then(|| b"http/1.1".to_vec()));
        Some(Arc::new(config))
    }
}

/// TLS towards an `https` upstream.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpstreamTls {
    /// The roots that its certificate must lead to. Default: the system's.
    ca_file: Option<Located<PathBuf>>,
    /// The chain that the proxy presents, for mutual TLS.
    cert: Option<Located<PathBuf>>,
    key: Option<Located<PathBuf>>,
    /// The name that its certificate must have. Default: the host of `upstream`.
    server_name: Option<Located<String>>,
}

impl UpstreamTls {
    /// The digest differs whenever a connection made with the result would.
    pub fn build(
        &self,
        (upstream, host): (&Located<String>, &str),
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<(Arc<ClientConfig>, ServerName<'static>, Digest)> {
        let [ca, cert, key] = [&self.ca_file, &self.cert, &self.key].map(|path| {
            let Some(path) = path else { return Some(None) };
            problems.check(path, files.secret(&files.resolve(path))).map(|pem| Some((path, pem)))
        });
        let (ca, cert, key) = (ca?, cert?, key?);
        let name = self.server_name.as_ref().map_or(host, |name| name);
        let [a, b, c] = [&ca, &cert, &key].map(|file| file.as_ref().map_or("", |(_, pem)| pem));
        let digest = Digest::of_parts([name, a, b, c]);
        let name = ServerName::try_from(name.to_owned())
            .map_err(|_| format!("`{name}` is not a DNS name or an IP address"));
        let name = problems.check(self.server_name.as_ref().unwrap_or(upstream), name)?;

        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = problems.check(upstream, builder.map_err(|error| error.to_string()))?;
        let builder = match &ca {
            Some((path, pem)) => builder.with_root_certificates(problems.check(path, roots(pem))?),
            None => problems.check(
                upstream,
                builder.with_platform_verifier().map_err(|error| {
                    format!(
                        "the system's roots cannot be used ({error}); set `upstream_tls.ca_file`"
                    )
                }),
            )?,
        };
        let mut config = match (&cert, &key) {
            (None, None) => builder.with_no_client_auth(),
            (Some((cert_path, cert)), Some((key_path, key))) => {
                let chain = problems.check(cert_path, certificates(cert))?;
                let config = private_key(key)
                    .and_then(|key| builder.with_client_auth_cert(chain, key).map_err(misfit));
                problems.check(key_path, config)?
            }
            (Some((path, _)), None) | (None, Some((path, _))) => {
                problems.error(path, "`cert` and `key` go together");
                return None;
            }
        };
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Some((Arc::new(config), name, digest))
    }
}

fn misfit(error: rustls::Error) -> String {
    format!("this key does not fit the certificate: {error}")
}

fn roots(pem: &str) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    let (usable, _) = roots.add_parsable_certificates(certificates(pem)?);
    (usable > 0).ok_or("no certificate in the file can be read; is it cut short?")?;
    Ok(roots)
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let marked = pem.matches("BEGIN CERTIFICATE-").count();
    match found {
        _ if pem.contains("BEGIN TRUSTED CERTIFICATE-") => {
            Err("a `TRUSTED CERTIFICATE` cannot be read; pass it through `openssl x509`".into())
        }
        _ if marked == 0 => Err("the file holds no PEM certificate".into()),
        // The reader passes in silence over a block whose first line is not as it expects.
        Ok(found) if found.len() == marked => Ok(found),
        _ => Err(format!("a certificate in the file is damaged; {PEM_FORM}")),
    }
}

pub fn private_key(pem: &str) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| {
        let is_foreign = pem.contains("ENCRYPTED") || pem.contains("OPENSSH");
        match pem.contains("PRIVATE KEY-") && !is_foreign {
            true => format!("the private key in the file is damaged; {PEM_FORM}"),
            false => "the file holds no unencrypted PEM private key".into(),
        }
    })
}

const PEM_FORM: &str = "each `-----BEGIN` and `-----END` must start a line of its own, with no \
    indent or byte order mark, and only base64 may stand between them";
