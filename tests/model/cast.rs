//! The tenants, APIs and callers that the topics share.

use serde_json::{Value, json};

use crate::support::{Draft, Gateway, Seen, World};

pub const ADMIN: &str = "stoa.admin";
pub const OWNER: &str = "stoa.product_owner";
pub const DEVELOPER: &str = "stoa.developer";
pub const CONSUMER: &str = "stoa.consumer";
pub const SECURITY: &str = "stoa.security";
pub const AGENT: &str = "stoa.agent";

pub const ALL_SCOPES: &str = "stoa:platform:read stoa:platform:write stoa:catalog:read \
    stoa:catalog:write stoa:subscriptions:read stoa:subscriptions:write stoa:metrics:read \
    stoa:logs:functional stoa:logs:technical stoa:logs:full stoa:security:read stoa:security:write";

/// Bob and his team `sales` are at home in acme. Beta has a team and a subscriber of the same names.
const CONFIG: &str = r#"
catalog:
  apis:
    - tenant: acme
      name: crm
      team: sales
      tools:
        search: {effect: read, description: Finds a customer}
        export: {effect: read, scope: "crm:export"}
        refund: {effect: write}
        dump: {effect: read, safe_for_agents: false}
        merge: {effect: write, approval: consent}
      resources: ["crm://customers/*"]
      prompts: [summarize]
    - {tenant: acme, name: lab, team: sales, environment: dev, tools: {run: }}
    - {tenant: acme, name: stage, team: sales, environment: staging, tools: {run: }}
    - {tenant: acme, name: pay, team: finance, environment: dev, tools: {list: {effect: read}, send: }}
    - {tenant: acme, name: orphan, environment: dev, tools: {run: }}
    - tenant: beta
      name: hr
      team: sales
      environment: dev
      tools: {salaries: {effect: read}}
      resources: ["hr://staff/*"]
      prompts: [review]
agents:
  - {client_id: bot, tenant: acme, tools: ["acme:crm:search"]}
subscriptions:
  - {id: sub-1, subject: bob, api: "acme:crm"}
  - {id: sub-2, subject: eve, api: "acme:pay"}
  - {id: sub-3, subject: bob, api: "beta:hr"}
"#;

/// The shared config, with top-level sections replaced by those in `yaml`.
pub fn world(yaml: &str) -> World {
    let mut world = World::with(CONFIG);
    world.set("", serde_saphyr::from_str(yaml).unwrap());
    world
}

pub fn gateway(yaml: &str) -> Gateway {
    Gateway::new(world(yaml))
}

/// The same as [`gateway`], for a server that honours `x-toolgate-restrict`.
pub fn build_restricting_gateway(yaml: &str) -> Gateway {
    let mut world = world(yaml);
    world.set("/servers/0", json!({"upstream_restricts": true}));
    Gateway::new(world)
}

/// The shared config with one object in it changed.
pub fn changed(pointer: &str, changes: Value) -> Gateway {
    let mut world = world("{}");
    world.set(pointer, changes);
    Gateway::new(world)
}

/// Bob of acme's team `sales`, whose token has every scope.
pub fn bob(role: &str) -> Draft {
    Draft::person(role).claims(json!({"teams": ["sales"], "scope": ALL_SCOPES}))
}

impl Draft {
    pub fn call(self, name: &str) -> Self {
        self.tool(name, json!({}))
    }

    pub fn read(self, uri: &str) -> Self {
        self.rpc("resources/read", json!({"uri": uri}))
    }

    pub fn prompt(self, name: &str) -> Self {
        self.rpc("prompts/get", json!({"name": name}))
    }

    pub fn ping(self) -> Self {
        self.rpc("ping", json!({}))
    }

    /// Reading, subscribing, listening and completing.
    pub fn each_use_of(self, uri: &str) -> [Self; 4] {
        let listen = json!({"notifications": {"resourceSubscriptions": [uri]}});
        let complete = json!({"ref": {"type": "ref/resource", "uri": uri}});
        [
            self.clone().read(uri),
            self.clone().rpc("resources/subscribe", json!({"uri": uri})),
            self.clone().rpc("subscriptions/listen", listen),
            self.rpc("completion/complete", complete),
        ]
    }
}

/// The names in a list that the gate answered.
pub fn listed(seen: &Seen) -> Vec<String> {
    assert_eq!(seen.reason(), "answered", "{}", seen.body);
    let result = &seen.json()["result"];
    let text = result.pointer("/content/0/text").or(result.pointer("/contents/0/text"));
    let list: Value = serde_json::from_str(text.unwrap().as_str().unwrap()).unwrap();
    let tools = list["tools"].as_array().unwrap().iter();
    tools.map(|tool| tool["name"].as_str().unwrap().to_owned()).collect()
}

/// A core tool, without its `stoa_`, on one API.
pub fn on_api(caller: Draft, tool: &str, api: &str) -> Draft {
    caller.tool(&format!("stoa_{tool}"), json!({"api_id": api}))
}

pub fn on_subscription(caller: Draft, tool: &str, id: &str) -> Draft {
    caller.tool(&format!("stoa_{tool}"), json!({"subscription_id": id}))
}
