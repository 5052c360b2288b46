//! Envoy before an upstream that the test drives, and a client that reads answers as they come.

use serde_json::{Value, json};
use toolgate::base::clock::Clock;

pub use crate::reading::Reading;
use crate::stack::Stack;
use crate::support::peers::{Envoy, replaced};
use crate::support::servers::Recorder;
use crate::support::{Draft, World, eventually};
use crate::upstream::Upstream;

/// How ext_proc is set up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Shipped,
    /// As Envoy Gateway sets it up: no matcher, and a timeout that must not end a stream.
    Unmatched,
    /// No matcher, and no request headers, so toolgate first hears of a call from its answer.
    Late,
    /// The same, with `STREAMED` and no trailers.
    Streamed,
}

impl Filter {
    pub const ALL: [Self; 4] = [Self::Shipped, Self::Unmatched, Self::Late, Self::Streamed];

    fn apply(self, config: String) -> String {
        Envoy::with_filters(&config, |filters| {
            if self != Self::Shipped {
                filters.remove(2);
                filters[1] = filters[1]["typed_config"]["extension_config"].take();
            }
            let own = &mut filters[1]["typed_config"];
            match self {
                Self::Shipped => {}
                Self::Unmatched => own["grpc_service"]["timeout"] = json!("1s"),
                Self::Late => own["processing_mode"]["request_header_mode"] = json!("SKIP"),
                Self::Streamed => {
                    own["processing_mode"] =
                        json!({"request_header_mode": "SKIP", "response_body_mode": "STREAMED"});
                }
            }
        })
    }
}

pub struct Rig {
    pub stack: Stack,
    pub upstream: Upstream,
    /// On both sides of Envoy.
    pub http2: bool,
    setup_outcome_count: usize,
}

impl Rig {
    pub async fn start(filter: Filter, http2: bool) -> Self {
        let mut rig = Self::start_with(World::new(), http2, |config| filter.apply(config)).await;
        // toolgate learns from the first followed response that ext_proc gets no request headers.
        if matches!(filter, Filter::Late | Filter::Streamed) {
            rig.upstream.will_send(&[], "");
            rig.send(Draft::person("stoa.consumer").rpc("initialize", json!({}))).await;
            rig.outcome(1).await;
            rig.setup_outcome_count = 1;
        }
        rig
    }

    pub async fn start_with(world: World, http2: bool, edit: impl Fn(String) -> String) -> Self {
        let (upstream, unused) = (Upstream::start().await, Recorder::start(|_| panic!()).await);
        let stack = Stack::start_before(upstream.address, unused, world, &[], |config| {
            let options = json!({"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
                "@type": "type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions",
                "use_downstream_protocol_config": {"http_protocol_options": {}, "http2_protocol_options": {}},
            }});
            let own = "connect_timeout: 5s";
            let both = format!("{own}\n      typed_extension_protocol_options: {options}");
            edit(replaced(&config, own, &both))
        })
        .await;
        Self { stack, upstream, http2, setup_outcome_count: 0 }
    }

    pub async fn open(&self, draft: Draft) -> Reading {
        let wire = draft.wire(&self.stack.world, Clock::system().now(), None);
        Reading::open(self.stack.envoy.address, &wire, self.http2).await
    }

    pub async fn send(&self, draft: Draft) -> Reading {
        self.open(draft).await.end().await
    }

    /// The `count`th outcome line, once it is written.
    pub async fn outcome(&self, count: usize) -> Value {
        eventually("the outcome is recorded", async || self.outcomes().len() >= count).await;
        self.outcomes().swap_remove(count - 1)
    }

    pub fn outcomes(&self) -> Vec<Value> {
        let outcomes =
            self.stack.world.audit().into_iter().filter(|line| line["kind"] == "outcome");
        outcomes.skip(self.setup_outcome_count).collect()
    }

    /// How many streams Envoy has opened to ext_proc.
    pub async fn streams(&self) -> u64 {
        let admin = self.stack.world.read("envoy.admin").parse().unwrap();
        let path = "/stats?filter=ext_proc.streams_started";
        let stats = crate::support::servers::get(admin, path).await.unwrap().body;
        stats.split_whitespace().last().unwrap().parse().unwrap()
    }
}
