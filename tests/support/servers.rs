//! Small HTTP servers and a client, on loopback.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, SanType};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use toolgate::base::crypto::Digest;
use toolgate::serve::listener::Connection;

use super::{Seen, Wire};

/// Keeps every request that it gets.
pub struct Recorder {
    pub address: SocketAddr,
    pub requests: Arc<Mutex<Vec<Wire>>>,
}

impl Recorder {
    pub async fn start(answer: impl Fn(&Wire) -> (u16, String) + Send + Sync + 'static) -> Self {
        Self::start_with(None, answer).await
    }

    pub async fn start_with(
        tls: Option<&Certificate>,
        answer: impl Fn(&Wire) -> (u16, String) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let recorder = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let (requests, answer) = (Arc::clone(&recorder.requests), Arc::new(answer));
        let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let (requests, answer) = (Arc::clone(&requests), Arc::clone(&answer));
            async move {
                let (head, body) = request.into_parts();
                let body =
                    body.collect().await.map(|body| body.to_bytes().to_vec()).unwrap_or_default();
                let wire = Wire {
                    method: head.method.to_string(),
                    host: String::new(),
                    target: head.uri.to_string(),
                    headers: pairs(&head.headers),
                    body,
                };
                let (status, body) = answer(&wire);
                requests.lock().unwrap().push(wire);
                Ok::<_, Infallible>(
                    http::Response::builder()
                        .status(status)
                        .header("content-type", "application/json")
                        .body(body)
                        .unwrap(),
                )
            }
        });
        let tls = tls.map(|certificate| {
            let config = rustls::ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()
                .unwrap();
            let (chain, key) = certificate.parts();
            TlsAcceptor::from(Arc::new(
                config.with_no_client_auth().with_single_cert(chain, key).unwrap(),
            ))
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (service, tls) = (service.clone(), tls.clone());
                tokio::spawn(async move {
                    let stream: Box<dyn Connection> = match tls {
                        Some(tls) => Box::new(tls.accept(stream).await?),
                        None => Box::new(stream),
                    };
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(stream), service)
                        .await
                });
            }
        });
        recorder
    }

    pub fn count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub async fn get(address: SocketAddr, path: &str) -> Result<Seen, Failure> {
    let wire = Wire {
        method: "GET".into(),
        host: "localhost".into(),
        target: path.into(),
        headers: Vec::new(),
        body: Vec::new(),
    };
    exchange(Box::new(TcpStream::connect(address).await?), &wire, false).await
}

/// Sends a request exactly as it is given, over HTTP/1.1 or HTTP/2.
pub async fn exchange(
    connection: Box<dyn Connection>,
    wire: &Wire,
    http2: bool,
) -> Result<Seen, Failure> {
    let request = match http2 {
        true => http::Request::builder().uri(format!("https://{}{}", wire.host, wire.target)),
        false => http::Request::builder().uri(&wire.target).header("host", &wire.host),
    };
    let request = wire
        .headers
        .iter()
        .fold(request.method(&*wire.method), |request, (name, value)| request.header(name, value));
    let request = request.body(Full::new(Bytes::from(wire.body.clone())))?;
    let response = if http2 {
        let (mut sender, driver) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(connection))
                .await?;
        tokio::spawn(driver);
        sender.send_request(request).await?
    } else {
        let (mut sender, driver) =
            hyper::client::conn::http1::handshake(TokioIo::new(connection)).await?;
        tokio::spawn(driver);
        sender.send_request(request).await?
    };
    let (head, body) = response.into_parts();
    let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
    Ok(Seen { status: head.status.as_u16(), headers: pairs(&head.headers), body, upstream: None })
}

fn pairs(headers: &http::HeaderMap) -> Vec<(String, String)> {
    headers
        .iter()
        .map(|(name, value)| {
            (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned())
        })
        .collect()
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

pub struct Certificate {
    pub pem: String,
    pub key_pem: String,
    pub thumbprint: Digest,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        Self(
            CertifiedIssuer::self_signed(
                params,
                KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(),
            )
            .unwrap(),
        )
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Valid for `localhost` and 127.0.0.1, with the identity `spiffe://test/NAME`.
    pub fn issue(&self, name: &str) -> Certificate {
        let mut params = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
        params
            .subject_alt_names
            .push(SanType::URI(format!("spiffe://test/{name}").try_into().unwrap()));
        // A subject that would fool a reader of x-forwarded-client-cert that splits it.
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, format!(r#"{name}, "B";Hash=zz"#));
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let certificate = params.signed_by(&key, &self.0).unwrap();
        Certificate {
            pem: certificate.pem(),
            key_pem: key.serialize_pem(),
            thumbprint: Digest::of(certificate.der()),
        }
    }

    pub async fn connect(
        &self,
        address: SocketAddr,
        client: Option<&Certificate>,
        protocol: &str,
    ) -> Result<Box<dyn Connection>, Failure> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.0.der().clone())?;
        let config = rustls::ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config = match client.map(Certificate::parts) {
            Some((chain, key)) => config.with_client_auth_cert(chain, key)?,
            None => config.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.into()];
        let stream = TcpStream::connect(address).await?;
        Ok(Box::new(
            TlsConnector::from(Arc::new(config)).connect("localhost".try_into()?, stream).await?,
        ))
    }
}

impl Certificate {
    fn parts(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (
            vec![CertificateDer::from_pem_slice(self.pem.as_bytes()).unwrap()],
            PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes()).unwrap(),
        )
    }
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}
