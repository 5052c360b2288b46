//! Large policies on a cache miss, beside OPA with the same rules.
//!
//! toolgate also verifies the token, checks access and writes the audit line. OPA only evaluates.

use serde_json::{Value, json};

use crate::calls::Calls;
use crate::rounds::{Run, alternate, cpu_micros, median, ranged, rates};
use crate::servers::{Kind, Server};
use crate::setup::Setup;
use crate::table;
use crate::work::Work;

/// In `rules`, `TOOL`, `AMOUNT` and `QUERY` stand for the paths of those values in the input.
struct Shape {
    name: &'static str,
    rules: String,
    data: Value,
    /// How many calls make a round.
    call_count: usize,
}

impl Shape {
    fn new(name: &'static str, rules: String) -> Self {
        Self { name, rules, data: json!({}), call_count: Calls::MISS.count }
    }

    fn create_setup(&self, work: &Work) -> Setup {
        let format_rules = |tool, arguments: &str| {
            let rules =
                self.rules.replace("TOOL", tool).replace("AMOUNT", &format!("{arguments}.amount"));
            rules.replace("QUERY", &format!("{arguments}.query"))
        };
        let own_rules = format_rules("input.tool.name", "input.arguments");
        let opa_rules =
            format_rules("input.parsed_body.params.name", "input.parsed_body.params.arguments");
        let mut setup = (work.setup())
            .set("/policy", json!({"cache": false, "timeout": "10s"}))
            .file("policy.rego", format!("package toolgate\ndefault allow := true\n{own_rules}"))
            .file(
                "opa.rego",
                format!("package envoy.authz\nallow if count(deny) == 0\n{opa_rules}"),
            )
            .file("data.json", self.data.to_string())
            .file("opa.json", self.data.to_string());
        let tools =
            (0..MAX_RULES).map(|index| (format!("operation_{index}"), json!({"effect": "read"})));
        let api = json!({"tenant": "tenant0", "name": "other", "tools": Value::from_iter(tools)});
        setup.config["catalog"]["apis"].as_array_mut().unwrap().push(api);
        setup
    }
}

/// One rule applies to every call, and each of the others to one tool that is never called.
fn format_tool_rules(count: usize, format_body: fn(&str) -> String) -> String {
    let format_rule = |index| {
        let body = format_body(&format!("\"tenant0:other:operation_{index}\""));
        format!("deny contains \"rule {index}\" if {{ {body} }}\n")
    };
    (1..count).map(format_rule).collect::<String>()
        + "deny contains \"limit\" if AMOUNT > 1000000000\n"
}

pub async fn measure_rule_counts() {
    let tool_first = |tool: &str| format!("TOOL == {tool}; AMOUNT > 100");
    let tool_last = |tool: &str| format!("AMOUNT > 100; TOOL in {{{tool}}}");
    let shapes = [
        Shape::new("5 rules", format_tool_rules(5, tool_first)),
        Shape::new("500 rules", format_tool_rules(500, tool_first)),
        Shape::new("2,000 rules", format_tool_rules(MAX_RULES, tool_first)),
        Shape::new("2,000 rules, with `in` last", format_tool_rules(MAX_RULES, tool_last)),
    ];
    let runs = run_shapes(&shapes).await;
    table(
        1,
        "Policy | Checks a second | CPU per check | × five rules (range) | OPA's checks a second | × OPA (range)",
    );
    for (shape, (own, opa)) in shapes.iter().zip(&runs) {
        let ratios =
            own.iter().zip(&runs[0].0).map(|(own, first)| own.cpu_micros / first.cpu_micros);
        println!(
            "| {} | {:.0} | {:.1} µs | {} | {:.0} | {} |",
            shape.name,
            median(rates(own)),
            cpu_micros(own),
            ranged(ratios, 2),
            median(rates(opa)),
            format_speedup(own, opa),
        );
    }
}

pub async fn measure_shapes() {
    let entries =
        (0..100_000).map(|index| json!({"id": format!("entry {index}"), "limit": -1 - index}));
    let entries = json!({"entries": Value::from_iter(entries)});
    let list_patterns = |count, format: fn(usize) -> String| json!({"patterns": Value::from_iter((0..count).map(format))});
    let with_data = |name, body: &str, data: &Value, call_count| Shape {
        data: data.clone(),
        call_count,
        ..Shape::new(name, format!("deny contains \"no\" if {{ {body} }}"))
    };
    let format_chain = |first: &str, link: &str, test: &str| {
        let format_link = |index: usize| {
            link.replace('N', &(index + 1).to_string()).replace('M', &index.to_string())
        };
        format!(
            "{first}\n{}deny contains \"no\" if {test}",
            (0..50).map(format_link).collect::<String>()
        )
    };
    let match_glob = r#"some pattern in data.patterns; glob.match(pattern, [" "], QUERY)"#;
    let match_regex = "some pattern in data.patterns; regex.match(pattern, QUERY)";
    let shapes = [
        with_data(
            "100,000 entries, searched by `==`",
            "some entry in data.entries; entry.id == QUERY",
            &entries,
            8,
        ),
        with_data(
            "100,000 entries, each compared",
            "some entry in data.entries; AMOUNT < entry.limit",
            &entries,
            8,
        ),
        with_data(
            "1,000 globs",
            match_glob,
            &list_patterns(1000, |index| format!("* {{a,b}}{index} ** secret")),
            100,
        ),
        with_data(
            "250 regular expressions",
            match_regex,
            &list_patterns(250, |index| format!(r"\bkey{index}\d+")),
            200,
        ),
        with_data(
            "260 regular expressions",
            match_regex,
            &list_patterns(260, |index| format!(r"\bkey{index}\d+")),
            200,
        ),
        Shape {
            call_count: 1000,
            ..Shape::new(
                "A chain of 50 rules",
                format_chain("r0 := AMOUNT", "rN := rM + 1\n", "r50 < 0"),
            )
        },
        Shape {
            call_count: 1000,
            ..Shape::new(
                "A chain of 50 functions",
                format_chain("f0(x) := x", "fN(x) := fM(x) + 1\n", "f50(AMOUNT) < 0"),
            )
        },
    ];
    table(1, "Policy | toolgate, CPU per check | OPA, CPU per check | × OPA's rate (range)");
    for shape in shapes {
        let [(own, opa)] = &run_shapes(std::slice::from_ref(&shape)).await[..] else { continue };
        let (own_micros, opa_micros) = (cpu_micros(own), cpu_micros(opa));
        println!(
            "| {} | {own_micros:.0} µs | {opa_micros:.0} µs | {} |",
            shape.name,
            format_speedup(own, opa)
        );
    }
}

/// Returns the runs of toolgate and of OPA for each shape.
async fn run_shapes(shapes: &[Shape]) -> Vec<(Vec<Run>, Vec<Run>)> {
    let work = Work::new();
    let mut servers = Vec::new();
    for shape in shapes {
        // Without the decision cache, every call is a miss.
        let calls = Calls {
            name: shape.name,
            count: shape.call_count,
            callers: 4,
            tokens: 4,
            ..Calls::MISS
        };
        for kind in [Kind::Toolgate, Kind::Opa] {
            servers.push((Server::start(kind, &work, shape.create_setup(&work)).await, calls));
        }
    }
    let contenders: Vec<_> = servers.iter().map(|(server, calls)| (server, *calls)).collect();
    let mut runs = alternate(&contenders).await.into_iter();
    std::iter::from_fn(|| runs.next().zip(runs.next())).collect()
}

fn format_speedup(own: &[Run], opa: &[Run]) -> String {
    ranged(rates(own).zip(rates(opa)).map(|(own, opa)| own / opa), 1)
}

const MAX_RULES: usize = 2000;
