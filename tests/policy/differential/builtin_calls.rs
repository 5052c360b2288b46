//! Generates calls of every builtin, with ordinary, awkward, mistyped and missing arguments.

use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::KeyPair;
use serde_json::json;

use super::Case;
use super::random::Random;

/// The names of builtins, and the kinds of their arguments.
#[rustfmt::skip]
const SIGNATURES: &[(&str, &str)] = &[
    ("equal neq lt lte gt gte", "any any"),
    ("equal lt gte plus minus mul div rem", "number number"),
    ("lt gt", "string string"),
    ("abs round ceil floor", "number"),
    ("sum product", "numbers"),
    ("format_int", "number base"),
    ("bits.and bits.or bits.xor bits.lsh bits.rsh", "number index"),
    ("bits.negate", "number"),
    ("numbers.range", "index index"),
    ("numbers.range_step", "index index index"),
    ("units.parse units.parse_bytes", "quantity"),
    ("type_name is_null is_boolean is_number is_string is_array is_set is_object count walk json.marshal", "any"),
    ("max min sort array.reverse array.flatten", "array"),
    ("count max min sort sum json.marshal walk", "set"),
    ("array.concat", "array array"),
    ("array.slice", "array index index"),
    ("and or minus object.subset", "set set"),
    ("intersection union", "sets"),
    ("object.get", "object key any"),
    ("object.keys json.marshal walk", "object"),
    ("object.filter object.remove", "object keys"),
    ("object.union object.subset object.filter", "object object"),
    ("object.subset", "array array"),
    ("object.subset", "array set"),
    ("object.union_n", "objects"),
    ("graph.reachable graph.reachable_paths", "graph keys"),
    ("json.filter json.remove", "object paths"),
    ("json.patch", "object patch"),
    ("json.marshal_with_options", "any marshal_options"),
    ("json.is_valid json.unmarshal", "json_text"),
    ("contains startswith endswith trim trim_left trim_right trim_prefix trim_suffix strings.count split indexof indexof_n", "string part"),
    ("lower upper trim_space strings.reverse base64.encode base64url.encode base64url.encode_no_pad hex.encode urlquery.encode glob.quote_meta crypto.sha1 crypto.sha256 json.marshal trace", "string"),
    ("crypto.hmac.sha1 crypto.hmac.sha256 crypto.hmac.sha512 crypto.hmac.equal", "string part"),
    ("replace", "string part part"),
    ("concat", "part strings"),
    ("substring", "string index index"),
    ("strings.any_prefix_match strings.any_suffix_match", "strings strings"),
    ("strings.replace_n", "string_map string"),
    ("sprintf sprintf sprintf", "format operands"),
    ("semver.is_valid", "version"),
    ("semver.compare", "version other_version"),
    ("base64.decode base64.is_valid base64url.decode", "base64"),
    ("hex.decode", "hex"),
    ("urlquery.decode urlquery.decode_object", "query"),
    ("urlquery.encode_object", "string_map"),
    ("uuid.parse", "uuid"),
    ("regex.match regex.split", "regex string"),
    ("regex.is_valid", "regex"),
    ("regex.find_n regex.find_all_string_submatch_n", "regex string index"),
    ("regex.replace", "string regex template"),
    ("glob.match glob.match glob.match glob.match glob.match glob.match", "glob delimiters glob_subject"),
    ("net.cidr_is_valid", "network"),
    ("net.cidr_contains net.cidr_intersects", "network network"),
    ("net.cidr_contains_matches", "networks networks"),
    ("net.cidr_merge", "networks"),
    ("net.cidr_expand", "small_network"),
    ("time.clock time.date time.weekday time.format", "instant"),
    ("time.diff", "instant instant"),
    ("time.add_date", "instant index index index"),
    ("time.parse_rfc3339_ns", "time_text"),
    ("time.parse_ns", "layout rfc3339_text"),
    ("time.parse_ns time.parse_ns", "layout time_text"),
    ("time.parse_rfc3339_ns", "rfc3339_text"),
    ("time.parse_duration_ns", "duration"),
    ("io.jwt.decode", "token"),
    ("io.jwt.decode_verify io.jwt.decode_verify", "token constraints"),
    ("io.jwt.verify_hs256 io.jwt.verify_hs384 io.jwt.verify_hs512", "token secret"),
    ("io.jwt.verify_rs256 io.jwt.verify_rs384 io.jwt.verify_rs512 io.jwt.verify_ps256 io.jwt.verify_ps384 io.jwt.verify_ps512 io.jwt.verify_es256 io.jwt.verify_es384 io.jwt.verify_es512 io.jwt.verify_eddsa", "token public_key"),
    ("io.jwt.encode_sign", "jws_header object jwk"),
    ("io.jwt.encode_sign_raw", "jws_header_text json_text jwk_text"),
];

/// Calls whose result varies, or that pass a computed number on.
#[rustfmt::skip]
const EXPRESSIONS: &[(&str, &str, &str)] = &[
    ("time.now_ns", "time.now_ns() == time.now_ns()", ""),
    ("rand.intn", "rand.intn($0, $1) == rand.intn($0, $1)", "string index"),
    ("uuid.rfc4122", "count(uuid.rfc4122($0))", "string"),
    // OPA keeps the text, and cannot write `.5` or `007` in its response.
    ("to_number", "to_number($0) + 0", "numeric_text"),
    ("plus", "$0 + $1 >= $2", "number number number"),
    ("div", "[$0 / $1 * $1, $0 / $1 == $2, round($0 / $1), sort([$0 / $1, $2])]", "number number number"),
    ("div", "[x | some x in {y | some y in [$0 / $1, $2]}]", "number number number"),
    ("mul", "[json.marshal($0 * $1), sprintf(\"%v %.2f\", [$0 * $1, $0 / 4])]", "number number"),
];

/// Kinds whose values are listed as JSON.
#[rustfmt::skip]
const LISTED_VALUES: &[(&str, &str)] = &[
    ("index", "0 | 1 | 1 | 2 | 3 | 10 | -1 | -3 | 1.0 | 1.5 | 1e1 | 70"),
    ("base", "2 | 8 | 10 | 16 | 3 | 10.0"),
    ("key", r#""a" | "b" | "z" | ["a"] | ["a","b"] | ["a",0] | ["a",1.0] | ["a","0"] | [] | 1"#),
    ("keys", r#"["a"] | ["a","b"] | [] | ["z",1] | {"a":1} | ["c"]"#),
    ("graph", r#"{"a":["b"],"b":["c"],"c":[]} | {"a":["b","c"],"b":[],"c":[]} | {"a":["b"],"b":["a"]} | {"a":["z"]} | {"a":null,"b":["a"]} | {"a":[]}"#),
    ("marshal_options", r#"{} | {"pretty":true} | {"indent":" "} | {"prefix":">"} | {"pretty":false,"indent":" "} | {"a":1}"#),
    ("string_map", r#"{"a":"b","b":"c"} | {"ab":"x","a":"y"} | {"a b":["1","é&"]} | {"a":1} | {} | {"":"x"}"#),
    ("delimiters", r#"[] | null | ["/"] | [":","."] | ["ab"]"#),
    ("instant", r#"0 | 1800000000123456789 | 1801353600000000000 | -1 | 1.5 | 1e18 | 1e30 | 1709164800000000000 | [1800000000000000000,"Europe/Paris"] | [1783000000000000000,"America/New_York"] | [0,""] | [0,"Nowhere"] | [1800000000000000000,"UTC","2006-01-02 15:04 Mon Jan"] | [1800000000000000000,"Asia/Kolkata","RFC822Z"] | [5] | [] | [4102444800000000000,"Europe/Paris"] | [4118000000000000000,"Europe/Paris"]"#),
    ("jws_header", r#"{"alg":"HS256"} | {"alg":"HS512","typ":"JWT"} | {"alg":"none"} | {}"#),
    ("jwk", r#"{"kty":"oct","k":"c2VjcmV0"} | {"kty":"oct","k":"c2VjcmV0MTIz"} | {"kty":"oct"}"#),
];

/// Kinds whose values are strings, with one alternative from each of the parts that ` + ` separates.
#[rustfmt::skip]
const TEXT_VALUES: &[(&str, &str)] = &[
    ("string", " | a | ab | A | é | İΣ | ß | ᾳ | ǅ | 1 |   | \n | <& | \u{a0} | \u{2028} | \u{1} +  | a | b | ,a, | 😀 | . | \" | \\ | ~* +  | a | ba |  "),
    ("part", " | a | a | ab | , |   | é | b"),
    ("numeric_text", " |  |  |  | - |   + 0 | +1 | 1 | 007 | 1.5 | 1.50 | .5 | 5. | 1e3 | 1_0 | 0x10 | 1e999 | NaN | inf | 0.1234567890123456789 | "),
    ("quantity", " |  | - | \" + 1 | 10 | 1.5 | 0.1 | .5 | 1. | 1e3 | 1E-2 | 1.1.1 | 9999999999 |  +  | k | K | m | M | Mi | mi | KiB | kb | GB | b | e | E | Ei | x |  k | i"),
    ("json_text", " |   | \u{feff} + 1 | 1.0 | 1e999 | \"a\" | \"\\ud800\" | {\"a\":1} | {\"a\":1,\"a\":2} | [1,] | [1, null] | nul | 01 | NaN | \"\t\" |  +  |  | \n | x"),
    ("format", " | a  + %v | %v | %s | %d | %q | %5d | %-4s | %05.1f | %.2f | %f | %x | %t | %e | %% | %[1]v | %+d | %5v | %g | %c +  |  |  %v |  %s | %"),
    ("version", " |  | v + 1.0.0 | 1.2.3 | 1.10.0 | 01.0.0 | 1.0 | 1 | a.b.c +  |  | -alpha | -alpha.1 | -1 | -01 | -rc.10 | -rc.2 | +b | - | -a..b"),
    // OPA does not return from comparing two spellings of one prerelease, so these differ from those above.
    ("other_version", " | v + 1.0.0 | 1.2.3 | 1.9.0 +  |  | -beta | -alpha.2 | -2 | -rc.3 | +c"),
    ("base64", " | YQ | YWI | YWJj | YR | w6k | /w | Pz8- | Pz8/ | Y | YW\nJj |   +  |  | = | == | \n"),
    ("hex", " | 61 | 4A | c3a9 | ff | 6 | zz | efbfbd +  | 62"),
    ("query", " | a | a=1 | a+b | %41 | %zz | %ff | = | é +  | & | ; | # +  | a=2 | b | b=%2F="),
    ("uuid", " |  | { | urn:uuid: + 00000000-0000-4000-8000-000000000000 | 3f2504e0-4f89-11d3-9a0c-0305e82c3301 | 3F2504E04F8941D39A0C0305E82C3301 | 3f2504e0-4f89-51d3-ca0c-0305e82c3301 | x +  |  | }"),
    ("regex", " |  | ^ | (?i) | (?s) | (?x) | \\b | (?m)^ + a | . | \\d | \\w | \\W | \\s | \\pL | \\p{Greek} | \\P{Lu} | [a-c] | [^a] | [[:alpha:]] | []a] | [a-\\d] | (a) | (a|b) | (?P<n>a) | (?:a*) | \\. | \\Q.\\E | \\x41 | \\u0041 | \\1 | é | ( | [ | { | \\B +  |  | * | {1,} | +? | ? | *? | ** | {2} | {1,2} | {,2} | {2,1} | {1001} +  |  | $ | b | (b)? | \\z | |"),
    ("template", " | x | $0 | $1 | ${1}x | $1x | $n | $$ | $ | ${ | $01 | $é"),
    ("glob", " |  | a | a/ | é + * | * | ** | ? | [ab] | [!a] | [a-c] | [a-cx] | {a,b} | {a,} | {a*,b} | {*.b,a/*} | \\* | *** | [ | { | ] | } | [] +  |  | a | /b | .b | * | ? | b* | ** | {a,ab}"),
    ("glob_subject", " |  | a | a | a/ | é | * +  | a | b | / | . | é | ab +  |  | a | /b | .b"),
    ("network", "10.0.0.0 | 10.0.0.1 | 10.128.0.0 | 192.168.1.1 | 0.0.0.0 | 010.0.0.1 | :: | ::1 | 2001:db8:: | 2001:db8:8000:: | ::ffff:10.0.0.1 | fe80::1%eth0 | x +  | /0 | /8 | /8 | /9 | /32 | /33 | /08 | /104 | /128 | /+8"),
    ("small_network", "192.0.2.1/30 | 192.0.2.0/32 | 2001:db8::/126 | ::ffff:10.0.0.0/127 | 192.0.2.0 | ::/127"),
    ("layout", "2006-01-02 | 2006-01-02T15:04:05Z07:00 | RFC3339 | 2006-01-02T15:04:05 | 2006-01-02 15:04:05 | 2006-01-02T15:04:05-07:00 | 2006-1-2 | RFC1123 | 2006-01-02 15:04:05 MST"),
    ("time_text", "2027-01-05 | 2027-01-05 | 2028-02-29 | 2027-02-30 | 2027-1-5 | 9999-01-05 | 1969-12-31 +  | T10:00:00 | T10:00:00 |  10:00:00 | t10:00:00 | T23:59:60 | T1:00:00 | T24:00:00 | T10:00:00.5 | T10:00:00,5 | T10:00:00.1234567891 +  | Z | Z | z | +02:00 | +24:00 | +0200 |  UTC |  CET"),
    ("rfc3339_text", "2027-01-05 | 2028-02-29 + T10:00:00 | T23:59:59.5 + Z | +02:00 | -11:30"),
    ("duration", " |  |  | - + +1 | 1 | 1.5 | .5 | 0 | 1. | 99999999999 | 0.0000000001 |  + h | m | s | ms | us | µs | ns | d | w | y |  | H +  |  | 30m |  1s"),
    ("secret", "secret | secret | other | "),
    ("jws_header_text", "{\"alg\":\"HS256\"} | {\"alg\": \"HS384\", \"typ\": \"text\"} | x"),
    ("jwk_text", "{\"kty\":\"oct\",\"k\":\"c2VjcmV0\"}"),
];

const NUMBERS: &str = "0 | 1 | 2 | 3 | -1 | 7 | 10 | 100 | 0.1 | 0.2 | 0.7 | 0.8 | 0.5 | -2.5 | 1.0 | 1.50 | 19.99 | 1e3 | 1e-7 | -0 \
    | -0.0 | 0.30000000000000004 | 0.10000000000000001 | 9007199254740993 | 9223372036854775807 | -9223372036854775808 \
    | 18446744073709551617 | 1e30 | 1234567.5";

struct Generator<'a> {
    random: &'a mut Random,
    /// Each has the PEM of a public key.
    signing_keys: Vec<(Algorithm, EncodingKey, String)>,
}

impl Generator<'_> {
    fn generate_list(&mut self, kind: &str) -> String {
        let items: Vec<_> =
            (0..self.random.next_below(4)).map(|_| self.generate_argument(kind)).collect();
        format!("[{}]", items.join(","))
    }

    fn generate_text(&mut self, parts: &str) -> String {
        let text: String = parts.split(" + ").map(|part| self.random.choose_from(part)).collect();
        json!(text).to_string()
    }

    fn generate_argument(&mut self, kind: &str) -> String {
        if let Some((_, values)) = LISTED_VALUES.iter().find(|(name, _)| *name == kind) {
            return self.random.choose_from(values).to_owned();
        }
        if let Some((_, parts)) = TEXT_VALUES.iter().find(|(name, _)| *name == kind) {
            return self.generate_text(parts);
        }
        match kind {
            "number" if self.random.is_one_in(3) => {
                format!("{}.{}", self.random.next_below(1000), self.random.next_below(1000))
            }
            "number" => self.random.choose_from(NUMBERS).to_owned(),
            "array" | "set" => self.random.generate_array(2),
            "object" => self.random.generate_object(3),
            "numbers" | "strings" | "objects" | "networks" | "paths" | "operands" | "sets" => {
                self.generate_list(kind.strip_suffix('s').unwrap())
            }
            "operand" => {
                let kind = self.random.choose_from("number | string | any");
                self.generate_argument(kind)
            }
            "path" if self.random.is_one_in(4) => self.generate_argument("key"),
            "path" => {
                self.generate_text(" | / + a | b |  +  |  | /a | /0 | /1 | /- | /00 +  |  | /b")
            }
            "patch" => self.generate_list("operation"),
            "operation" => {
                let operation = self
                    .random
                    .choose_from("add | add | remove | replace | move | copy | test | x");
                let [path, from, value] =
                    ["path", "path", "any"].map(|kind| self.generate_argument(kind));
                format!(r#"{{"op":"{operation}","path":{path},"from":{from},"value":{value}}}"#)
            }
            "token" => self.generate_token(),
            "public_key" => {
                json!(self.signing_keys[self.random.next_below(self.signing_keys.len())].2)
                    .to_string()
            }
            "constraints" => {
                let (name, kind) = if self.random.is_one_in(2) {
                    ("secret", "secret")
                } else {
                    ("cert", "public_key")
                };
                let others = self.random.choose_from(r#" |  | ,"iss":"a" | ,"aud":"a" | ,"alg":"HS256" | ,"time":2e18 | ,"time":1000000000000 | ,"x":1"#);
                format!(r#"{{"{name}":{}{others}}}"#, self.generate_argument(kind))
            }
            "any" => self.random.generate_value(2),
            _ => panic!("unknown kind of argument `{kind}`"),
        }
    }

    fn generate_token(&mut self) -> String {
        let claims = self.random.choose_from(r#"{} | {"iss":"a"} | {"aud":["a"]} | {"aud":"b"} | {"exp":1000} | {"exp":4000000000,"nbf":1000} | {"nbf":2000000000} | {"exp":"1"} | [1]"#);
        let claims: serde_json::Value = serde_json::from_str(claims).unwrap();
        let secret = EncodingKey::from_secret(b"secret").unwrap();
        let (algorithm, key) =
            match self.signing_keys.get(self.random.next_below(2 * self.signing_keys.len())) {
                Some((algorithm, key, _)) => (*algorithm, key),
                None => (
                    [Algorithm::HS256, Algorithm::HS384, Algorithm::HS512]
                        [self.random.next_below(3)],
                    &secret,
                ),
            };
        let token = jsonwebtoken::encode(&Header::new(algorithm), &claims, key).unwrap();
        json!(token + self.random.choose_from(" |  |  |  |  |  | A | = | .")).to_string()
    }

    fn generate_case(&mut self, topic: &'static str, expression: &str, kinds: &str) -> Case {
        let mut expression = expression.to_owned();
        for (index, kind) in kinds.split_whitespace().enumerate() {
            let operand = match kind {
                "set" => format!("{{x | some x in input.a{index}}}"),
                "sets" => format!("{{{{x | some x in items}} | some items in input.a{index}}}"),
                _ => format!("input.a{index}"),
            };
            expression = expression.replace(&format!("${index}"), &operand);
        }
        let generate_input = |_| {
            let mut members = Vec::new();
            for (index, kind) in kinds.split_whitespace().enumerate() {
                let kind = if self.random.is_one_in(16) { "any" } else { kind };
                if !self.random.is_one_in(50) {
                    members.push(format!(r#""a{index}":{}"#, self.generate_argument(kind)));
                }
            }
            format!("{{{}}}", members.join(","))
        };
        Case {
            topic,
            rules: format!("result := [x | x := {expression}]"),
            inputs: (0..25).map(generate_input).collect(),
        }
    }
}

fn create_signing_keys() -> Vec<(Algorithm, EncodingKey, String)> {
    let generate = |parameters| KeyPair::generate_for(parameters).unwrap();
    let (p256, p384) =
        (generate(&rcgen::PKCS_ECDSA_P256_SHA256), generate(&rcgen::PKCS_ECDSA_P384_SHA384));
    let ed25519 = generate(&rcgen::PKCS_ED25519);
    let certificate = rcgen::CertificateParams::default().self_signed(&p384).unwrap().pem();
    vec![
        (Algorithm::ES256, EncodingKey::from_ec_der(&p256.serialize_der()), p256.public_key_pem()),
        (Algorithm::ES384, EncodingKey::from_ec_der(&p384.serialize_der()), certificate),
        (
            Algorithm::EdDSA,
            EncodingKey::from_ed_der(&ed25519.serialize_der()),
            ed25519.public_key_pem(),
        ),
    ]
}

pub fn generate_batch(random: &mut Random) -> Vec<Case> {
    let mut generator = Generator { random, signing_keys: create_signing_keys() };
    let mut cases = Vec::new();
    for (names, kinds) in SIGNATURES {
        let operands: Vec<_> =
            (0..kinds.split(' ').count()).map(|index| format!("${index}")).collect();
        for name in names.split(' ') {
            cases.push(generator.generate_case(
                name,
                &format!("{name}({})", operands.join(", ")),
                kinds,
            ));
        }
    }
    cases.extend(
        EXPRESSIONS
            .iter()
            .map(|(name, expression, kinds)| generator.generate_case(name, expression, kinds)),
    );
    cases
}
