//! Generates policies from every accepted syntax form.
//!
//! In a template, `T` is a term, `C` a term that is often a collection, `S` a statement, `B` a
//! body, and `X` and `Y` are new variables, which later parts can use.

use super::Case;
use super::random::Random;

#[rustfmt::skip]
const COLLECTIONS: &[&str] = &[
    "input.list", "input.list", "input.object", "input.a", "input.object.a", "alias", "data.values",
    "data.users", "data.names", "[T, T]", "{T, T}", "{\"a\": T, \"b\": T}", "{\"a\", \"b\"}", "members",
    "table", "nested", "data.PACKAGE.nested.fixed", "[T | B]", "{T | B}", "{X: T | some X in C}",
    "[X | X := C[_]]", "[[X, Y] | some X, Y in C]", "set()",
];

#[rustfmt::skip]
const TERMS: &[&str] = &[
    "input.a", "input.a", "input.b", "input.c", "input.missing", "input.object.b", "input[\"a\"]",
    "input.list[0]", "input.list[_]", "input.object[_]", "1", "2", "\"a\"", "`b`", "true", "false", "null",
    "1.5", "-1", "C", "C[T]", "C[_]", "C.a", "value", "flag", "data.PACKAGE.value", "identity(T)", "pick(T, T)",
    "(T == T)", "(T != T)", "(T in C)", "(T, T in C)", "count(C)", "(count(C) + 1)", "(count(C) * 0.1)",
    "(count(C) / 3)", "(count(C) < 2)", "is_string(T)", "object.get(input.object, T, T)", "({T} | {T})",
    "({T, 1} & {T})", "({T, 1} - {T})", "data.names[input.a]", "$\"a {input.a} {[input.c]} \\{ {input.b}\"",
];

#[rustfmt::skip]
const STATEMENTS: &[&str] = &[
    "T", "T == T", "T != T", "T = T", "T in C", "type_name(input.a) > type_name(T)", "count(C) >= 1", "X := T", "X := T",
    "X = T", "T = X", "some X; X = T", "some X in C", "some X in C", "some X, Y in C", "some [X, _] in C",
    "some {\"a\": X} in C", "some \"a\", X in C", "C[X]", "Y = C[X]", "[X, Y] := C", "[X, X] = C",
    "[X, T] = [T, Y]", "{\"a\": X, \"b\": Y} := C", "{\"a\": X} = C", "X != 1; X = input.a",
    "count([1 | X == input.b]) > 0; X = input.a", "not T", "not T == T", "not T != T", "not T = T",
    "not T in C", "not pick(T, T)", "not is_string(T)", "not identity(T, T)", "identity(T, X)",
    "every X in C { B }", "every X, Y in C { B }", "walk(C, [X, Y])", "[_, X] := walk(C)",
    "X := T with input.a as T", "flag with input as {\"a\": T}", "X := T with data.names.a as T",
    "X := T with data.PACKAGE.value as T", "X := T with identity as T", "X := T with is_string as is_number",
    "X := T with identity as wrap", "not flag with input.b as T", "some X in C with input.list as [T]",
    "some X in data.users; X.id == input.a", "data.users[X].n = input.b",
    "some X, Y in data.users; Y.n != input.a", "some X in data.users; startswith(X.id, input.kind)", "print(input.missing)", "not { B }",
    "input.kind == \"a\"", "input.kind = \"b\"", "input.kind in {\"a\", \"c\"}", "{\"b\", \"c\"}[input.kind]",
];

/// The alternatives for each helper. One may use only the helpers that precede it.
#[rustfmt::skip]
const HELPERS: &[(&str, &[&str])] = &[
    ("identity", &["identity(x) := x", "identity(x) := y if y := x", "identity(x) := x if x != 1\ndefault identity(_) := 0"]),
    ("value", &[
        "value := T", "value := T if { B }", "default value := [0]\nvalue := T if { B }",
        "value := T if { B } else := T if { B } else := 7", "value := 1 if { B }\nvalue := T if { B }",
    ]),
    ("flag", &[
        "flag if { B }", "default flag := false\nflag if { B }\nflag if { B }", "flag := T in C",
        "default flag := true\nflag := input.a in {\"a\"}", "flag if input.kind == \"a\"\nflag if input.kind == \"b\"",
    ]),
    ("pick", &[
        "pick(x, x) := true", "pick(x, _) := x.a if { true } else := T", "pick(1, y) := y\npick(\"a\", y) := [y]",
        "pick([x, _], y) := [x, y]", "pick({\"a\": x}, _) := x", "pick(x, y) if x in y", "pick(x, y) := x == y",
        "pick(x, y) := T if { x != y; B }",
    ]),
    ("members", &["members contains T if { B }", "members contains T\nmembers contains 1", "members contains X if some X in C"]),
    ("table", &["table[X] := Y if some X, Y in C", "table[T] := T if { B }", "table.a := T\ntable.b := T if { B }", "table[X] if some X in C"]),
    ("nested", &[
        "nested[X].b contains T if some X in C\nnested.fixed.b contains T if { B }",
        "nested[X][Y] := 1 if some X, Y in C\nnested.fixed.a := T", "nested.fixed.a := T\nnested.fixed.b contains T if { B }",
    ]),
];

#[rustfmt::skip]
const RESULTS: &[&str] = &[
    "result := [T | B]", "result contains T if { B }", "result contains T if { B }\nresult contains T if { B }",
    "result if { B }", "result := T", "result := T if { B } else := T", "result := data.PACKAGE.nested[input.kind]",
    "result contains 1 if { S; input.kind == \"a\" }\nresult contains 2 if { \"b\" = input.kind; S }\n\
     result contains 3 if { S; input.kind in [\"a\", \"c\"] }\nresult contains 4 if { input.a == 1; S }\n\
     result contains 5 if { flag; S }\nresult contains 6 if { some X in [\"b\"]; input.kind == X }",
    "default result := false\nresult if { input.kind == \"a\"; input.a }\nresult if { input.b == 1; input.kind == \"b\" }\n\
     result if input.a == \"a\"\nresult if input.c == true",
];

struct Generator<'a> {
    random: &'a mut Random,
    variables: Vec<String>,
    variable_count: usize,
    /// The helpers that are not defined yet.
    unavailable: Vec<&'static str>,
}

impl Generator<'_> {
    fn expand_any(&mut self, templates: &[&str], depth: usize) -> String {
        let is_usable = |template: &&str| {
            !self.unavailable.iter().any(|name| template.contains(name))
                && (depth < 3 || !template.replace("PACKAGE", "").contains(['T', 'C', 'B']))
        };
        let template =
            self.random.choose(&templates.iter().copied().filter(is_usable).collect::<Vec<_>>());
        self.expand(template, depth)
    }

    fn expand(&mut self, template: &str, depth: usize) -> String {
        self.variable_count += 1;
        let names = [format!("x{}", self.variable_count), format!("y{}", self.variable_count)];
        let template = template.replace("PACKAGE", "@");
        let mut parts: Vec<String> = template.chars().map(String::from).collect();
        let outer_count = self.variables.len();
        if template.starts_with("every") {
            parts
                .iter_mut()
                .filter(|part| *part == "C")
                .for_each(|part| *part = self.expand_any(COLLECTIONS, depth + 1));
            self.variables.push(names[0].clone());
        }
        // A body is expanded first, so that the head can use its variables.
        for part in parts
            .iter_mut()
            .filter(|part| *part == "B")
            .take(1)
            .filter(|_| template.matches('B').count() == 1)
        {
            *part = self.expand_body(depth);
        }
        for part in &mut parts {
            let variable_count = self.variables.len();
            *part = match part.as_str() {
                "T" if variable_count > 0 && self.random.is_one_in(2) => {
                    self.variables[self.random.next_below(variable_count)].clone()
                }
                "T" => self.expand_any(TERMS, depth + 1),
                "C" => self.expand_any(COLLECTIONS, depth + 1),
                "S" => self.expand_any(STATEMENTS, depth + 1),
                "B" => self.expand_body(depth),
                "X" => names[0].clone(),
                "Y" => names[1].clone(),
                "@" => "PACKAGE".to_owned(),
                _ => continue,
            };
            self.variables.truncate(variable_count);
        }
        self.variables.truncate(outer_count);
        if STATEMENTS.contains(&&*template.replace('@', "PACKAGE"))
            && !template.starts_with("every")
        {
            self.variables.extend(
                ['X', 'Y']
                    .into_iter()
                    .zip(names)
                    .filter(|(mark, _)| template.contains(*mark))
                    .map(|(_, name)| name),
            );
        }
        parts.concat()
    }

    fn expand_body(&mut self, depth: usize) -> String {
        let statements =
            (0..=self.random.next_below(2)).map(|_| self.expand_any(STATEMENTS, depth + 1));
        statements.collect::<Vec<_>>().join("; ")
    }
}

fn generate_rules(random: &mut Random) -> String {
    let imports = if random.is_one_in(8) { "import future.keywords.not\n" } else { "" };
    let unavailable = HELPERS.iter().map(|(name, _)| *name).collect();
    let mut generator = Generator { random, variables: Vec::new(), variable_count: 0, unavailable };
    let mut helpers = Vec::new();
    for (name, templates) in HELPERS {
        let template = generator.random.choose(templates);
        helpers.push((name, generator.expand(template, 1)));
        generator.unavailable.retain(|other| other != name);
    }
    let template = generator.random.choose(RESULTS);
    let mut rules = generator.expand(template, 0);
    // A helper that is not used could only make OPA reject the module.
    for (name, text) in helpers.into_iter().rev() {
        if rules.contains(name) {
            rules = format!("{text}\n{rules}");
        }
    }
    format!("{imports}import input.object as alias\nwrap(x) := [x]\n{rules}")
}

fn generate_input(random: &mut Random) -> String {
    let kind = random.choose_from(r#""a" | "b" | "c" | "fixed" | 1 | null"#);
    let (list, object) = (random.generate_array(2), random.generate_object(2));
    let scalars = random.generate_object(2);
    let separator = if scalars == "{}" { "" } else { "," };
    format!(r#"{{"kind":{kind},"list":{list},"object":{object}{separator}{}"#, &scalars[1..])
}

pub fn generate_batch(random: &mut Random) -> Vec<Case> {
    let generate_case = |_| Case {
        topic: "forms",
        rules: generate_rules(random),
        inputs: (0..10).map(|_| generate_input(random)).collect(),
    };
    (0..500).map(generate_case).collect()
}
