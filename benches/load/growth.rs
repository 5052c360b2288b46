//! Each thing that can be many, at a usual size and at ten times that.

use bytes::Bytes;
use serde_json::{Value, json};
use toolgate::dev::load::{Pace, Progress, frame};
use toolgate::dev::sample::check_request;
use toolgate::dev::signer::{Signer, merged};
use toolgate::identity::jws::Algorithm;

use crate::calls::Calls;
use crate::rounds::closed;
use crate::servers::Server;
use crate::setup::{POLICY, Setup};
use crate::support::URL;
use crate::work::{Work, claims, tool};
use crate::{sized, table};

/// What is counted, its usual number, and what to change to have so many.
type Row = (&'static str, usize, fn(&mut Case, usize));

const ROWS: &[Row] = &[
    ("KiB of text in an argument", 20, text),
    ("Levels of nesting, in each of 100 arguments", 6, nesting),
    ("Keys in the arguments, which policy reads whole", 1000, argument_keys),
    ("Items checked against a schema", 1000, typed_items),
    ("Headers", 90, headers),
    ("Scopes in a token", 100, scopes),
    ("Roles in a token, each with a subscription", 100, roles),
    ("Resources in one request", 100, resources),
    ("Keys in a set; every token is new", 50, keys),
    ("Wildcards in a whitelist, over one API", 100, wildcards),
    ("Servers on one host", 200, servers),
    ("REST routes", 1000, routes),
    ("Endpoints in a contract", 500, contract),
    ("Operations in an OpenAPI file", 500, openapi),
    ("Subscriptions", 1000, subscriptions),
    ("Earlier names of tools", 1000, aliases),
    ("YAML aliases", 1000, yaml_aliases),
    ("Deny rules; no decision is cached", 50, rules),
];

pub async fn measure() {
    table(
        1,
        "How many | Usual | CPU to start, ms | × 10 | Ratio | CPU per check, µs | × 10 | Ratio",
    );
    let work = Work::new();
    for &(name, usual, change) in ROWS {
        let usual = sized(usual, usual.div_ceil(10));
        let [start, check] = cost(&work, usual, change).await;
        let [more_start, more_check] = cost(&work, 10 * usual, change).await;
        let cells = |few: f64, many: f64| format!("{few:.0} | {many:.0} | {:.1}", many / few);
        let (start, check) = (cells(start / 1e3, more_start / 1e3), cells(check, more_check));
        println!("| {name} | {usual} | {start} | {check} |");
    }
}

/// The microseconds of CPU to start, and for one check.
async fn cost(work: &Work, count: usize, change: fn(&mut Case, usize)) -> [f64; 2] {
    let setup = work.setup();
    let mut case = Case {
        config: setup.config.clone(),
        files: Vec::new(),
        keys: vec![work.key(Algorithm::Es256, None).published()],
        claims: claims(&work.issuer, 0),
        tokens: 1,
        path: "/mcp".into(),
        headers: Vec::new(),
        message: json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call"}),
    };
    case.message["params"] = json!({"name": tool(0, 0), "arguments": {"amount": 250}});
    change(&mut case, count);
    let bodies = case.requests(&work.key(Algorithm::Es256, None));
    let Case { config, files, keys, .. } = case;
    let setup = files.into_iter().fold(setup, |setup, (name, text)| setup.file(name, text));
    let setup: Setup = setup.set("", config).file("jwks.json", json!({"keys": keys}).to_string());

    let server = Server::toolgate(work, setup).await;
    let start = server.cpu_micros();
    let pace = closed(CHECKS, 4);
    let pace = Pace { at_most: pace.at_most / 3, ..pace };
    let measured = server.load(Calls::TOKEN, &bodies, pace, &Progress::default()).await;
    [start, (server.cpu_micros() - start) / measured.latencies.len() as f64]
}

/// A config, and a call that it allows.
struct Case {
    config: Value,
    files: Vec<(&'static str, String)>,
    keys: Vec<Value>,
    claims: Value,
    tokens: usize,
    path: String,
    headers: Vec<(String, String)>,
    message: Value,
}

impl Case {
    fn requests(&self, key: &Signer) -> Vec<Bytes> {
        let body = self.message.to_string();
        let request = |number: usize| {
            let claims = merged(self.claims.clone(), json!({"jti": number.to_string()}));
            let token = format!("Bearer {}", key.sign(&key.token_header(), &claims).unwrap());
            let own = [("authorization", &*token), ("content-type", "application/json")];
            let more = self.headers.iter().map(|(name, value)| (&**name, &**value));
            let headers: Vec<_> =
                own.into_iter().chain(more).map(|(name, value)| (name, value.as_bytes())).collect();
            frame(&check_request("POST", ("mcp.test", &self.path), &headers, body.as_bytes()))
        };
        (0..self.tokens).map(request).collect()
    }

    fn add_rules(&mut self, rules: &str) {
        self.files.push(("policy.rego", format!("{POLICY}\n{rules}\n")));
    }

    fn tools(&mut self) -> &mut Value {
        &mut self.config["catalog"]["apis"][0]["tools"]
    }

    fn be_a_consumer(&mut self, roles: impl Iterator<Item = String>) {
        let roles = Value::from_iter(roles.chain(["stoa.consumer".into()]));
        self.claims = merged(self.claims.take(), json!({"client_id": "console", "roles": roles}));
    }
}

fn text(case: &mut Case, kib: usize) {
    case.message["params"]["arguments"]["text"] = "one, a \"line\".\n".repeat(kib << 6).into();
}

fn nesting(case: &mut Case, depth: usize) {
    let nested = (0..depth).fold(json!(0), |inner, _| json!({"next": inner}));
    for key in 0..100 {
        case.message["params"]["arguments"][format!("field{key}")] = nested.clone();
    }
}

fn argument_keys(case: &mut Case, count: usize) {
    case.add_rules(r#"deny contains "empty" if count(input.arguments) == 0"#);
    for key in 0..count {
        case.message["params"]["arguments"][format!("Field{key}")] = key.into();
    }
}

fn typed_items(case: &mut Case, count: usize) {
    case.add_rules(r#"deny contains "empty" if count(input.arguments.items) == 0"#);
    let item = json!({"anyOf": [{"type": "string"}, {"properties": {"id": {"type": "integer"}}}]});
    case.tools()["operation_0"]["input_schema"] = json!({"properties": {"items": {"items": item}}});
    case.message["params"]["arguments"]["items"] = (0..count).map(|id| json!({"id": id})).collect();
}

fn headers(case: &mut Case, count: usize) {
    case.headers.extend((0..count).map(|at| (format!("x-toolgate-{at}"), "forged".into())));
}

fn scopes(case: &mut Case, count: usize) {
    case.claims["scope"] = (0..count).map(|at| format!("app:s{at} ")).collect::<String>().into();
}

fn roles(case: &mut Case, count: usize) {
    let names = || (0..count).map(|at| format!("role{at}"));
    case.be_a_consumer(names());
    let narrow = names().map(|role| json!({"role": role, "api": API, "effects": ["write"]}));
    case.config["subscriptions"] =
        narrow.chain([json!({"role": "stoa.consumer", "api": API})]).collect();
}

fn resources(case: &mut Case, count: usize) {
    case.be_a_consumer(std::iter::empty());
    case.claims["scope"] = "stoa:catalog:read".into();
    case.files.push(("policy.rego", "package toolgate\nallow if input.tool.uri != \"\"".into()));
    let uris = vec!["stoa://apis/api0/versions"; count];
    case.message["method"] = "subscriptions/listen".into();
    case.message["params"] = json!({"notifications": {"resourceSubscriptions": uris}});
}

fn keys(case: &mut Case, count: usize) {
    let others = (1..count).map(|_| Signer::generate(Algorithm::Es256).unwrap().published());
    case.keys.splice(0..0, others);
    case.tokens = CHECKS;
}

fn wildcards(case: &mut Case, count: usize) {
    for at in 0..sized(1000, 100) {
        case.tools()[format!("tool{at}_get")] = json!({"effect": "read"});
    }
    // Spread evenly, since loading searches the API's tools for each.
    let others = (0..count).map(|at| format!("{API}:tool{}_*", at * sized(1000, 100) / count));
    case.config["agents"][0]["tools"] = others.chain([format!("{API}:operation_*")]).collect();
}

fn servers(case: &mut Case, count: usize) {
    let others = (1..count).map(|at| format!("{URL}/{at}")).chain([URL.into()]);
    case.config["servers"] = others.map(|url| json!({"url": url})).collect();
    case.config["routing"] = "host".into();
}

fn routes(case: &mut Case, count: usize) {
    for at in 0..count {
        let route = format!("POST /shop{at}/orders/{{id}}");
        case.tools()[format!("operation_{at}")] = json!({"effect": "read", "route": route});
    }
    case.config["servers"] = json!([{"url": URL, "protocol": "rest", "api": API}]);
    (case.path, case.message) = ("/mcp/shop0/orders/7".into(), json!({"amount": 250}));
}

fn contract(case: &mut Case, count: usize) {
    let endpoint =
        |at| json!({"path": format!("/shop{at}"), "methods": ["POST"], "input_schema": order()});
    let endpoints = Value::from_iter((0..count).map(endpoint));
    let head = json!({"name": "shop", "version": "1.0.0", "tenant_id": "tenant0"});
    let rest = json!({"classification": "H", "status": "published", "endpoints": endpoints});
    case.files.push(("shop.json", merged(head, rest).to_string()));
    case.config["catalog"]["contracts"] = json!(["shop.json"]);
}

fn openapi(case: &mut Case, count: usize) {
    let body = json!({"content": {"application/json": {"schema": {"$ref": "#/components/order"}}}});
    let path = |at| (format!("/shop{at}"), json!({"post": {"requestBody": body}}));
    let paths = Value::from_iter((0..count).map(path));
    let document = json!({"openapi": "3.1.0", "paths": paths, "components": {"order": order()}});
    case.files.push(("shop.json", document.to_string()));
    let api = json!({"tenant": "tenant0", "name": "shop", "openapi": "shop.json"});
    case.files.push(("apis.yaml", json!([api]).to_string()));
    case.config["catalog"]["include"] = json!(["apis.yaml"]);
}

fn order() -> Value {
    json!({"properties": {"amount": {"type": "integer"}, "note": {"type": "string"}}})
}

fn subscriptions(case: &mut Case, count: usize) {
    case.be_a_consumer(std::iter::empty());
    let held =
        |at| json!({"id": format!("s{at}"), "subject": crate::work::subject(at), "api": API});
    case.config["subscriptions"] = (0..count).map(held).collect();
}

fn aliases(case: &mut Case, count: usize) {
    case.config["aliases"] = (0..count).map(|at| (format!("{API}:old_{at}"), tool(0, 0))).collect();
    case.message["params"]["name"] = format!("{API}:old_0").into();
}

fn yaml_aliases(case: &mut Case, count: usize) {
    let uses: String = (0..count).map(|at| format!("team{at}: *usual\n")).collect();
    case.files.push(("teams.yaml", format!("usual: &usual {{limit: 5, hours: [9, 17]}}\n{uses}")));
    case.config["policy"]["data"] = json!(["data.json", "teams.yaml"]);
}

fn rules(case: &mut Case, count: usize) {
    let rule = |at| format!("deny contains \"rule {at}\" if input.arguments.field{at} == {at}\n");
    case.add_rules(&(0..count).map(rule).collect::<String>());
    case.config["policy"]["cache"] = false.into();
}

const API: &str = "tenant0:api0";
const CHECKS: usize = 3000;
