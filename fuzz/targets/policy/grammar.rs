//! Writes Rego and JSON. In a form, `§` and a letter stand for a choice among further forms.

use arbitrary::Unstructured;

pub const POLICY: &str = "package toolgate\n§I\ndefault allow := true\n§H\n§F\n§R\n";
pub const LIBRARY: &str = "package library\nshared := §P\npick(x) := §P\n";
pub const FACT: &str = "§T";
pub const VALUE_OR_NONE: &str = "§N";

pub fn write(form: &str, choices: &mut Unstructured<'_>) -> String {
    expand(form, choices, 7)
}

fn expand(form: &str, choices: &mut Unstructured<'_>, depth_left: u8) -> String {
    let mut parts = form.split('§');
    let mut text = parts.next().unwrap().to_owned();
    for part in parts {
        let (letter, rest) = part.split_at(1);
        let forms = forms(letter);
        // The first form of each kind leads to an end.
        let form = if depth_left == 0 { forms[0] } else { choices.choose(forms).unwrap() };
        text += &expand(form, choices, depth_left.saturating_sub(1));
        text += rest;
    }
    text
}

#[rustfmt::skip]
fn forms(letter: &str) -> &'static [&'static str] {
    match letter {
        // An import, of which `named` is always one.
        "I" => &[
            "import input.arguments as named", "import §A as named", "import input as named",
            "import data.library.shared as named", "import input.arguments.a\nnamed := a",
            "import input.arguments\nnamed := arguments", "import data.library\nnamed := library.shared",
            "named := §P", "import §A as x\nnamed := x", "import §A as v\nnamed := v",
        ],
        // The rule `helper`.
        "H" => &[
            "helper := §P", "helper := §E", "helper.§K := §P", "helper[§Q] := §P", "helper[§P] := §P",
            "helper[k] := x if { x := §P[k] }", "helper contains §P", "helper contains x if { some x in §P }",
            "default helper := 9\nhelper := §P", "helper := §P if §P\nelse := §P if §P\nelse := §P",
            "helper[§P].a contains §P", "helper if { §P == §V }\nhelper if { not §P }",
            "helper := {k: x | some k, x in §P}", "helper := §P if { named := §P; named }",
        ],
        // The function `f`.
        "F" => &[
            "f(x) := x", "f(x) := x.§K", "f(x) := §P[x]", "f(_) := §P", "f({§Q: x}) := x", "f([x, _]) := x",
            "f(named) := named.§K", "default f(_) := 9\nf(x) := x[§Q]", "f(x) := y if { y := §P[x] } else := §P",
            "f(x) if { x == §P }", "f(x) := object.get(x, §Q, §P)",
        ],
        // The verdicts. A message with a value in it shows every difference in that value.
        "R" => &[
            "deny contains [v] if {\n§B\n}", "deny contains [v] if {\n§B\n§S\n}", "deny contains [§E]",
            "allow := false if {\n§B\n§S\n}", "require_approval if {\n§B\n§S\n}", "§R\n§R",
        ],
        // Statements that bind `v`.
        "B" => &[
            "v := §E", "v = §E", "§E = v", "some v in §E", "some v, _ in §E", "some v\n§E[v]", "[v, _] := §E",
            "{§Q: v} := §E", "{§Q: v, §Q: _} = §E", "walk(§E, [_, v])", "x := §E\nv := x.§K",
            "x = §P\ny := x\nv := y[§Q]", "object.get(§E, §Q, 9, v)", "v := §E §W", "v := §E §W §W",
            "named := §A\nv := named.§K", "some named in [§A]\nv := named.§K", "some {§Q: v} in [§E]",
            "v := x.§K\nx = §P", "[v, §P] = [§E, §E]",
        ],
        "W" => &[
            "with §A as §E", "with §A.§K as §E", "with input as §E", "with input as {\"arguments\": §E}",
            "with named as §E", "with named.§K as §E", "with data.library.shared as §E", "with helper as §E",
            "with data.names as §E", "with count as f", "with f as count", "with f as §V",
            "with object.get as §V", "with object.keys as data.library.pick",
        ],
        "S" => &[
            "§E", "not §E", "v == §E", "v != §E", "v > §E", "v in §E", "not v.§K", "not §E == §E", "§S\n§S",
            "§E §W", "not §E §W", "every z in §E { z != §E }", "every k, z in §E { §E[k] == z }", "§Q, v in §E",
            "§E = §E", "print(§E)",
        ],
        "E" => &[
            "§P", "§V", "helper", "helper.§K", "helper[§E]", "f(§E)", "data.library.pick(§E)", "data.library.shared",
            "data.library[\"shared\"].§K", "data.toolgate.helper", "data.library", "data.names[§E]", "§P[§E]",
            "§P[_]", "§P[0]", "§P[_].§K", "[§E, §E]", "[§E][0]", "{§E}", "{§Q: §E}", "{§Q: §E}.§K", "{§P: §E}",
            "[y | y := §E]", "{y | some y in §E}", "{k: y | y := §P[k]}", "[1 | not §P]", "[named | named := §E]",
            "(§E == §E)", "(§E + §E)", "(§E in §E)", "({§E} | {§E})", "count(§E)", "type_name(§E)", "json.marshal(§E)",
            "object.keys(§E)", "object.get(§E, §Q, §E)", "object.get(§E, [§Q, §Q], §E)", "object.get(§E, §E, 9)",
            "object.get(§E, [], 9)", "object.get(§E, [§Q, 0], 9)", "object.get(§E, §Q, {}).§K",
            "object.remove(§E, [§Q])", "object.filter(§E, {§Q})", "object.union(§E, §E)", "json.filter(§E, [\"a/b\"])",
            "object.subset(§E, §E)", "is_object(§E)", "sprintf(\"%v\", [§E])",
        ],
        // A reference with constant keys.
        "P" => &[
            "§A.§K", "§A", "§A[§Q]", "§A.§K.§K", "input.time.hour", "input.tool.op", "input.time", "input.caller",
            "input", "input[\"arguments\"].§K", "input[`arguments`][§Q]", "data.values", "§O", "§O.§K",
        ],
        "O" => &["input.arguments", "named", "data.toolgate.named"],
        "A" => &["input.arguments", "input.arguments.a", "input.arguments.b", "input.caller.claims", "input.caller.claims.a"],
        "K" => &["a", "b", "c"],
        "Q" => &["\"§K\"", "`§K`", "\"\\u0061\"", "\"0\"", "\"a.b\"", "\"arguments\"", "\"\""],
        "V" => &["1", "0", "true", "false", "null", "\"§K\"", "[]", "{}", "[§V, §V]", "{\"§K\": §V}", "{\"a\": §V, \"b\": §V}", "{\"0\": §V, \"a.b\": §V, \"\": §V}"],
        "N" => &["§V", "none"],
        "T" => &["/arguments/§K", "/arguments/§K/§K", "/arguments/a/§K/§K", "/arguments/a.b", "/claims/§K", "/claims/a/§K", "/hour", "/op"],
        _ => unreachable!("{letter}"),
    }
}
