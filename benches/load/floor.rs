//! The least that an ext_authz server on tonic and envoy-types can cost.

use std::net::SocketAddr;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair, ParsedPublicKey, Signature};
use envoy_types::pb::envoy::service::auth::v3::authorization_server::{
    Authorization, AuthorizationServer,
};
use envoy_types::pb::envoy::service::auth::v3::{CheckRequest, CheckResponse};
use prost::Message;
use tonic::{Request, Response, Status};

/// Allows everything, after one ES256 verification if `verifies`.
pub async fn serve(address: SocketAddr, verifies: bool) {
    let pair = EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
    let key = ParsedPublicKey::new(&signature::ECDSA_P256_SHA256_FIXED, pair.public_key()).unwrap();
    // One signature, verified over and over, would let the processor learn its branches.
    let signatures = (0..1024).map(|_| pair.sign(&SystemRandom::new(), &SIGNED).unwrap()).collect();
    let mut answer = CheckResponse::decode(&*std::fs::read(ANSWER).unwrap_or_default()).unwrap();
    answer.status.get_or_insert_default();
    let floor = Floor { work: verifies.then_some((key, signatures)), next: 0.into(), answer };
    tonic::transport::Server::builder()
        .add_service(AuthorizationServer::new(floor))
        .serve(address)
        .await
        .unwrap();
}

struct Floor {
    work: Option<(ParsedPublicKey, Vec<Signature>)>,
    next: std::sync::atomic::AtomicUsize,
    answer: CheckResponse,
}

#[tonic::async_trait]
impl Authorization for Floor {
    async fn check(&self, _: Request<CheckRequest>) -> Result<Response<CheckResponse>, Status> {
        if let Some((key, signatures)) = &self.work {
            let index =
                self.next.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % signatures.len();
            key.verify_sig(&SIGNED, signatures[index].as_ref()).unwrap();
        }
        Ok(Response::new(self.answer.clone()))
    }
}

/// If its folder has this file, the floor gives that answer in place of an empty one.
pub const ANSWER: &str = "answer.pb";
const SIGNED: [u8; 400] = [7; 400];
