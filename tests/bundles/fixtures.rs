//! Bundles built by the real `opa` or by hand, and a server for them.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rcgen::{KeyPair, SignatureAlgorithm};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use toolgate::base::crypto::Digest;

use crate::create_world;
use crate::support::process::run;
use crate::support::{Draft, World, peers};

pub const LIMIT_POLICY: &str = r#"package toolgate

default allow := true

deny contains "over the limit" if input.arguments.amount > data.limits.refund.max
"#;

/// Returns a config for the bundle at `location`.
pub fn create_bundle_world(location: &str) -> World {
    let mut world = create_world("");
    world.set("/policy", json!({"rego": null, "bundle": location}));
    world
}

pub fn build_refund_of(amount: u32) -> Draft {
    Draft::person("stoa.consumer").tool("acme:crm:refund", json!({"amount": amount}))
}

/// Writes the directory `src`, whose policy denies refunds over `max_amount`.
pub fn write_sources(world: &World, revision: &str, max_amount: u32) {
    let manifest = json!({"revision": revision, "roots": ["toolgate", "limits"]});
    world.write("src/.manifest", manifest.to_string());
    world.write("src/toolgate/main.rego", LIMIT_POLICY);
    world.write("src/limits/refund/data.json", json!({"max": max_amount}).to_string());
}

/// Runs `opa` in the config's directory. `arguments` is split at spaces.
#[track_caller]
pub fn run_opa(world: &World, arguments: &str) {
    run(peers::opa().current_dir(world.dir.path()).args(arguments.split_whitespace())).succeeded();
}

/// Writes `NAME.key` and `NAME.pem`.
pub fn write_key_pair(world: &World, name: &str, algorithm: &'static SignatureAlgorithm) {
    let key_pair = KeyPair::generate_for(algorithm).unwrap();
    world.write(&format!("{name}.key"), key_pair.serialize_pem());
    world.write(&format!("{name}.pem"), key_pair.public_key_pem());
}

pub type Entries = Vec<(String, Vec<u8>)>;

/// The entries of an unsigned bundle whose policy denies refunds over `max_amount`.
pub fn build_entries(revision: &str, max_amount: u32) -> Entries {
    let to_bytes = |value: Value| value.to_string().into_bytes();
    vec![
        (
            "/.manifest".into(),
            to_bytes(json!({"revision": revision, "roots": ["toolgate", "limits"]})),
        ),
        ("/data.json".into(), to_bytes(json!({"limits": {"refund": {"max": max_amount}}}))),
        ("/main.rego".into(), LIMIT_POLICY.into()),
    ]
}

/// Replaces the entry `name`, or adds it.
pub fn set_entry(mut entries: Entries, name: &str, contents: impl Into<Vec<u8>>) -> Entries {
    entries.retain(|(other, _)| other != name);
    entries.push((name.to_owned(), contents.into()));
    entries
}

/// Writes `name` into the header unchecked, since `tar` itself rejects `/` and `..`.
pub fn build_header(name: &str, size: u64, kind: tar::EntryType) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_size(size);
    header.set_entry_type(kind);
    header.set_cksum();
    header
}

pub fn pack(entries: &Entries) -> Vec<u8> {
    pack_with(entries, |_| ())
}

pub fn pack_with(
    entries: &Entries,
    append: impl FnOnce(&mut tar::Builder<GzEncoder<Vec<u8>>>),
) -> Vec<u8> {
    let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, contents) in entries {
        let header = build_header(name, contents.len() as u64, tar::EntryType::Regular);
        builder.append(&header, &contents[..]).unwrap();
    }
    append(&mut builder);
    builder.into_inner().unwrap().finish().unwrap()
}

pub fn unpack(archive: &[u8]) -> Entries {
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(archive));
    let entries = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut contents) = (entry.unwrap(), Vec::new());
        std::io::copy(&mut entry, &mut contents).unwrap();
        (entry.path().unwrap().display().to_string(), contents)
    });
    entries.collect()
}

/// Serves one bundle with an `ETag`, and redirects `/moved` to it.
pub struct BundleServer {
    pub address: SocketAddr,
    pub state: Arc<Mutex<ServerState>>,
}

#[derive(Default)]
pub struct ServerState {
    /// `None` gives 503.
    pub archive: Option<Vec<u8>>,
    /// Default: a digest of the archive.
    pub etag: Option<&'static str>,
    pub statuses: Vec<u16>,
    pub authorization: Option<String>,
    pub referer: Option<String>,
}

impl BundleServer {
    pub async fn start(archive: Option<Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state = Arc::new(Mutex::new(ServerState { archive, ..ServerState::default() }));
        let server = Self { address: listener.local_addr().unwrap(), state: Arc::clone(&state) };
        let service = service_fn(move |request| {
            let response = state.lock().unwrap().respond(&request);
            async { Ok::<_, Infallible>(response) }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let builder = hyper::server::conn::http1::Builder::new();
                tokio::spawn(builder.serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        server
    }

    pub fn publish(&self, archive: Option<Vec<u8>>) {
        self.state.lock().unwrap().archive = archive;
    }

    pub fn count_responses(&self, status: u16) -> usize {
        self.state.lock().unwrap().statuses.iter().filter(|other| **other == status).count()
    }
}

impl ServerState {
    fn respond(&mut self, request: &http::Request<Incoming>) -> http::Response<Full<Bytes>> {
        let get_header =
            |name| request.headers().get(name).map(|value| value.to_str().unwrap().to_owned());
        (self.authorization, self.referer) = (get_header("authorization"), get_header("referer"));
        let archive = self.archive.clone().unwrap_or_default();
        let etag = format!("\"{}\"", self.etag.map_or(Digest::of(&archive).short(), str::to_owned));
        let (status, body) = match &self.archive {
            _ if request.uri().path() == "/moved" => (302, Vec::new()),
            None => (503, Vec::new()),
            Some(_) if get_header("if-none-match").as_ref() == Some(&etag) => (304, Vec::new()),
            Some(_) => (200, archive),
        };
        self.statuses.push(status);
        let response = http::Response::builder().status(status).header("etag", etag);
        response.header("location", "/bundle.tar.gz").body(body.into()).unwrap()
    }
}
