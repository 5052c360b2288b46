//! What the gate takes for a path, a query or a resource's URI, other readers take for the same.
//!
//! An input is a method and a target, such as `GET /api/invoices?page=1`. The target is also tried
//! as a URI.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use percent_encoding::percent_decode_str;
use regex::{Regex, RegexBuilder};
use serde_json::{Value, json};
use toolgate::base::json::Json;
use toolgate::base::names::plain_uri;
use toolgate::call::{Request, RouteKind, uri};
use toolgate::config::Snapshot;
use toolgate::gate::Call;
use toolgate_fuzz::World;
use url::Url;

fuzz_target!(|input: &[u8]| {
    let input = String::from_utf8_lossy(input);
    let Some((method, target)) = input.split_once(' ') else { return };
    check_resource(target);
    check_request(&Request { method, host: "api.test", target, ..Request::default() });
});

fn check_resource(text: &str) {
    let Some(below) = text.strip_prefix("file:///srv/").or(text.strip_prefix("crm://customers/"))
    else {
        return;
    };
    if uri::check_resource(text).is_ok() {
        let path = below.split(['?', '#']).next().unwrap();
        let root = if text.starts_with("file:") { "/srv/" } else { "/" };
        assert_eq!(segments(Url::parse(text).unwrap().path()), segments(&[root, path].concat()));
        // Its plain spelling is final, and means the same.
        let plain = plain_uri(text.into());
        assert_eq!(plain_uri(plain.clone()), plain);
        assert!(percent_decode_str(&plain).eq(percent_decode_str(text)));
        // A server may map the whole URI to a file.
        let decoded = percent_decode_str(below).decode_utf8().unwrap();
        assert_eq!(decoded.split(['/', '\\']).count(), below.split('/').count());
        assert!(decoded.split('/').all(|segment| segment != ".."));
    }
}

fn check_request(request: &Request<'_>) {
    let Ok(route) = SNAPSHOT.servers.route(request) else { return };
    let url = Url::parse(&format!("https://api.test{}", request.path())).unwrap();
    let decoded = segments(request.path());
    assert_eq!(segments(url.path()), decoded);
    assert_eq!(segments(&decoded.join("/").replace('%', "%25")), decoded);

    let RouteKind::Guarded { below } = route.kind else { return };
    let call = Call::read(request, route.server, below, &SNAPSHOT.access.catalog);
    if call.fault.is_some() {
        return;
    }
    let (operation, arguments) =
        (call.first_tool().unwrap().op(), call.arguments.as_ref().unwrap());
    let path = segments(below).join("/");
    assert_eq!(arguments.str_at("path"), Some(&*path));
    let pairs = url::form_urlencoded::parse(request.query().as_bytes());
    let pairs = pairs.map(|(key, value)| (key, Json::String(value)));
    assert_eq!(arguments.get("query"), Some(&Json::object(pairs)));

    let (found, parameters) = Router::find(&ROUTERS[0], request.method, &path).unwrap();
    assert_eq!(found, operation);
    let own = call.path_parameters.members().iter().map(|(_, value)| value.as_str());
    assert!(own.zip(parameters).all(|(own, theirs)| own.is_none_or(|own| own == theirs)));

    let trim = |segment| match str::trim_end_matches(segment, [' ', '.']) {
        "" => segment,
        trimmed => trimmed,
    };
    let trimmed = path.split('/').map(trim).collect::<Vec<_>>().join("/");
    // A router that matches before it decodes has no fixed segment beyond ASCII.
    let undecoded = if operation == "receipts" { &path } else { below };
    for (index, router) in ROUTERS.iter().enumerate() {
        for spelling in [undecoded, &path, &trimmed] {
            let found = router.find(request.method, spelling).map(|(found, _)| found);
            assert!(found.is_none_or(|found| found == operation), "router {index} has {found:?}");
        }
    }
}

fn segments(path: &str) -> Vec<String> {
    path.split('/').map(|own| percent_decode_str(own).decode_utf8().unwrap().into()).collect()
}

/// Tries [`ROUTES`] in their order.
struct Router(Vec<Regex>);

impl Router {
    fn new(ignores_case: bool, ending: &str) -> Self {
        let parameter = Regex::new(r"\\\{\w+\\\}").unwrap();
        let pattern = |(_, _, path): &(_, _, &str)| {
            let path = parameter.replace_all(&regex::escape(path), "([^/]*)").into_owned();
            let mut pattern = RegexBuilder::new(&format!("^{path}{ending}$"));
            pattern.case_insensitive(ignores_case).build().unwrap()
        };
        Self(ROUTES.iter().map(pattern).collect())
    }

    fn find<'p>(&self, method: &str, path: &'p str) -> Option<(&'static str, Vec<&'p str>)> {
        let routes = ROUTES.iter().zip(&self.0);
        routes.filter(|((_, own, _), _)| *own == method).find_map(|((name, ..), pattern)| {
            let found = pattern.captures(path)?;
            Some((*name, found.iter().skip(1).map(|part| part.unwrap().as_str()).collect()))
        })
    }
}

/// The exact one first. Rails takes an ending for the format, and older Spring takes several.
static ROUTERS: LazyLock<[Router; 4]> = LazyLock::new(|| {
    [(false, ""), (true, ""), (false, r"(?:\.[^/.]+)?"), (true, r"(?:\.[^/]*)?")]
        .map(|(ignores_case, ending)| Router::new(ignores_case, ending))
});

static SNAPSHOT: LazyLock<Snapshot> = LazyLock::new(|| {
    let mut paths = json!({});
    for (name, method, path) in ROUTES {
        paths[path][method.to_lowercase()] = json!({"operationId": name});
    }
    let world = World::with(CONFIG);
    let document = Value::from_iter([("openapi", "3.1.0".into()), ("paths", paths)]);
    world.write("api.json", document.to_string());
    world.snapshot()
});

/// The most concrete first. Each route's parameters are in the order of the alphabet.
const ROUTES: [(&str, &str, &str); 14] = [
    ("list", "GET", "/invoices"),
    ("export", "GET", "/invoices/export"),
    ("sheet", "GET", "/invoices/book.keys"),
    ("receipts", "GET", "/invoices/reçus"),
    ("get", "GET", "/invoices/{id}"),
    ("void", "POST", "/invoices/{id}:void"),
    ("touch", "POST", "/invoices/{id}"),
    ("own_key", "GET", "/users/me/keys/{key}"),
    ("key", "GET", "/users/{id}/keys/{key}"),
    ("part", "GET", "/users/{id}/{kind}/{part}"),
    ("zipped", "GET", "/files/{name}.tar.gz"),
    ("archive", "GET", "/files/{name}.tar"),
    ("file", "GET", "/files/{name}"),
    ("range", "GET", "/days/{from}-{to}"),
];

const CONFIG: &str = r#"
servers: [{url: "https://api.test/api", api: "acme:billing", protocol: rest}]
catalog: {apis: [{tenant: acme, name: billing, openapi: api.json}]}
agents: []
subscriptions: []
"#;
