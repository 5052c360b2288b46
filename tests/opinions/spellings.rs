//! MCP requests, spelled in the ways that JSON readers are known to differ on.

use proptest::prelude::*;
use proptest::sample::{Index, select};

type Text = BoxedStrategy<String>;

pub fn message() -> impl Strategy<Value = Vec<u8>> {
    let task = object(vec![("status", value())]);
    let arguments = object(vec![("amount", number()), ("kind", value()), ("task", task)]);
    let params = object(vec![
        ("name", string(&["acme:crm:search", "acme:crm:refund", "acme:crm:summarize"])),
        ("uri", string(&["crm://customers/1", "crm://customers/é😀"])),
        ("arguments", prop_oneof![20 => arguments, 1 => Just("null".to_owned())].boxed()),
    ]);
    let envelope = object(vec![
        ("jsonrpc", string(&["2.0"])),
        ("id", prop_oneof![number(), string(TEXTS)].boxed()),
        ("method", string(&["tools/call", "tools/call", "prompts/get", "resources/read", "ping"])),
        ("params", params),
    ]);
    (envelope, 0..80, any::<Index>(), select(STRAY)).prop_map(|(text, damage, at, stray)| {
        let (before, after) = text.as_bytes().split_at(at.index(text.len()));
        match damage {
            0 => [b"\xef\xbb\xbf", before, after].concat(),
            1 => [before, after, br#"{"method":"tools/list"}"#].concat(),
            2 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            3 => [before, after, stray].concat(),
            4..8 => [before, stray, after].concat(),
            _ => text.into(),
        }
    })
}

/// Now and then a member is missing, comes twice, or has a key in another case.
fn object(members: Vec<(&'static str, Text)>) -> Text {
    let member = |(key, value): (&'static str, Text)| {
        let with = |key: Text| {
            (key, space(), value.clone(), space())
                .prop_map(|(key, gap, value, end)| format!("{key}{gap}:{gap}{value}{end}"))
                .boxed()
        };
        let own = with(escaped(key.into()));
        let variant = with(case_variant(key).prop_flat_map(escaped).boxed());
        prop_oneof![
            120 => own.clone().prop_map(|member| vec![member]),
            2 => Just(Vec::new()),
            1 => prop::collection::vec(own.clone(), 2),
            2 => variant.clone().prop_map(|member| vec![member]),
            2 => (own, variant).prop_map(|(own, variant)| vec![own, variant]),
        ]
    };
    let members: Vec<_> = members.into_iter().map(member).collect();
    (members.prop_map(|members| members.concat()).prop_shuffle(), space())
        .prop_map(|(members, gap)| format!("{{{gap}{}}}", members.join(",")))
        .boxed()
}

fn case_variant(key: &str) -> impl Strategy<Value = String> + use<> {
    let mut variants = vec![key.to_uppercase(), key[..1].to_uppercase() + &key[1..]];
    let alike = [('s', "ſ"), ('k', "\u{212a}"), ('i', "İ"), ('i', "ı"), ('a', "ａ"), ('t', "t\0")];
    variants.extend(alike.map(|(plain, other)| key.replace(plain, other)));
    variants.retain(|variant| variant != key);
    select(variants)
}

fn value() -> Text {
    let word = select(&["null", "true", "false", "[]", "{}"][..]).prop_map(str::to_owned);
    let half_a_pair = select(&[r#""\ud800""#, r#""\udc00\ud800""#, r#""secret\udfff""#][..]);
    let leaf = prop_oneof![
        10 => string(TEXTS), 6 => number(), 3 => word, 1 => half_a_pair.prop_map(str::to_owned),
    ];
    let list = prop::collection::vec(leaf.clone(), 1..3);
    let list = list.prop_map(|items| format!("[{}]", items.join(",")));
    prop_oneof![6 => leaf.clone(), 1 => list, 1 => object(vec![("__proto__", leaf.boxed())])]
        .boxed()
}

fn number() -> Text {
    prop_oneof![
        20 => "-?(0|[1-9][0-9]?)",
        4 => "-(0|[1-9][0-9]{0,24})(\\.[0-9]{1,24})?([eE][-+]?[0-9]{1,3})?",
        5 => select(NUMBERS).prop_map(str::to_owned),
    ]
    .boxed()
}

fn string(texts: &'static [&'static str]) -> Text {
    select(texts).prop_flat_map(|text| escaped(text.into())).boxed()
}

/// A JSON string, with some of its characters as escapes.
fn escaped(text: String) -> Text {
    let spell = |(character, way): (char, u8)| {
        let units = character.encode_utf16(&mut [0; 2]).to_vec().into_iter();
        match (character, way) {
            (_, 0) => units.map(|unit| format!("\\u{unit:04x}")).collect(),
            (_, 1) => units.map(|unit| format!("\\u{unit:04X}")).collect(),
            ('/', 2..8) => "\\/".to_owned(),
            _ => {
                serde_json::to_string(&character).unwrap().strip_circumfix('"', '"').unwrap().into()
            }
        }
    };
    prop::collection::vec(0..20_u8, text.chars().count())
        .prop_map(move |ways| {
            format!("\"{}\"", text.chars().zip(ways).map(spell).collect::<String>())
        })
        .boxed()
}

fn space() -> impl Strategy<Value = &'static str> {
    select(&["", "", "", "", " ", "\t", "\r\n", "\n "][..])
}

#[rustfmt::skip]
const TEXTS: &[&str] = &[
    "a", "", "secret", "secret\0", "ſecret", "é", "e\u{301}", "😀", "\u{2028}\u{85}", "\u{feff}a",
    "\u{fffd}\u{ffff}", "\"\\/\u{8}\u{c}\n\r\t\u{7f}", "\\u0041", "<&>", "1",
];

#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "-0", "-0.0", "1.0", "1e2", "1E+2", "10000e-2", "0e999", "1e-400", "5e-324", "1e308", "1e400",
    "100.00000000000000001", "99.99999999999999999", "9007199254740993", "-9007199254740993",
    "18446744073709551616", "-9223372036854775809", "4294967297", "01", "+1", "1.", ".5", "0x10",
    "1_0", "NaN", "-Infinity", "١",
];

/// White space of other languages, comments, and bytes that are not UTF-8.
#[rustfmt::skip]
const STRAY: &[&[u8]] = &[
    b"\0", b"\x0b", b"\x0c", b"\xc2\xa0", b"\xe2\x80\xa8", b"\xef\xbb\xbf", b"/**/", b"//\n", b",", b"\\",
    b"\xff", b"\xc0\xa2", b"\xed\xa0\x80", b"\xe2\x80",
];
