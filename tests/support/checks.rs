//! An ext_authz client, for tests of the binary that need no Envoy.

use envoy_types::pb::envoy::config::core::v3::HeaderValueOption;
use envoy_types::pb::envoy::service::auth::v3::CheckRequest;
use envoy_types::pb::envoy::service::auth::v3::authorization_client::AuthorizationClient;
use envoy_types::pb::envoy::service::auth::v3::check_response::HttpResponse;
use tonic::transport::{Channel, Endpoint};
use toolgate::base::clock::Clock;
use toolgate::dev::sample::check_request;

use super::process::Sidecar;
use super::{Draft, Seen, Wire, World};

pub struct Checks {
    pub channel: Channel,
}

impl Checks {
    pub async fn connect(world: &World, sidecar: &Sidecar) -> Self {
        let address = match sidecar.ext_authz.strip_prefix("unix:") {
            Some(path) => format!("unix://{}", world.path(path).display()),
            None => format!("http://{}", sidecar.ext_authz),
        };
        Self { channel: Endpoint::from_shared(address).unwrap().connect().await.unwrap() }
    }

    pub async fn send(&self, world: &World, draft: Draft) -> Seen {
        draft
            .send(world, Clock::system().now(), async |wire| {
                self.check(message(wire)).await.unwrap()
            })
            .await
    }

    /// Makes valid calls until the gate is gone, and returns their decision ids.
    pub async fn until_gone(&self, world: &World) -> Vec<String> {
        let message =
            message(&Draft::person("stoa.consumer").wire(world, Clock::system().now(), None));
        let mut ids = Vec::new();
        for _ in 0..100_000 {
            let Ok(seen) = self.check(message.clone()).await else { return ids };
            ids.push(seen.told("x-toolgate-decision-id").unwrap().to_owned());
        }
        panic!("the gate did not go");
    }

    pub async fn check(&self, message: CheckRequest) -> Result<Seen, tonic::Status> {
        let response =
            AuthorizationClient::new(self.channel.clone()).check(message).await?.into_inner();
        let pairs = |options: Vec<HeaderValueOption>| {
            options
                .into_iter()
                .filter_map(|option| option.header)
                .map(|header| (header.key, header.value))
                .collect()
        };
        Ok(match (response.status.unwrap().code, response.http_response.unwrap()) {
            (0, HttpResponse::OkResponse(ok)) => {
                Seen { status: 200, upstream: Some(pairs(ok.headers)), ..Seen::default() }
            }
            (1.., HttpResponse::DeniedResponse(denied)) => Seen {
                status: denied.status.unwrap().code as u16,
                headers: pairs(denied.headers),
                body: denied.body,
                upstream: None,
            },
            other => panic!("the status and the response disagree: {other:?}"),
        })
    }
}

fn message(wire: &Wire) -> CheckRequest {
    check_request(
        &wire.method,
        (&wire.host, &wire.target),
        wire.request().headers.all(),
        &wire.body,
    )
}
