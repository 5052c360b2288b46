//! The canonical form loses nothing of a value, keeps nothing of its spelling, and is RFC 8785's.
//!
//! An input is JSON.

#![no_main]

use libfuzzer_sys::fuzz_target;
use toolgate::base::json::Json;
use toolgate_fuzz::second_reader;

fuzz_target!(|input: &[u8]| {
    let Ok(value) = Json::parse(input) else { return };
    let canonical = value.canonical();

    // If the value can be read back, no other value has this digest.
    let read_back = second_reader::strict(canonical.as_bytes()).unwrap();
    assert_eq!(exact(&read_back), exact(&value));
    assert_eq!(read_back.canonical(), canonical);
    assert_eq!(second_reader::strict(value.verbatim().as_bytes()).unwrap(), value);
    assert_eq!(Json::parse(respelled(&value).as_bytes()).unwrap().canonical(), canonical);

    // The two part only where a double would change a number.
    let rfc = serde_json_canonicalizer::to_string(&doubles(&value)).unwrap();
    if exact(&second_reader::strict(rfc.as_bytes()).unwrap()) == exact(&value) {
        assert_eq!(canonical, rfc);
    }
});

/// The value with each number as its significant digits and a power of ten.
fn exact(value: &Json<'_>) -> Json<'static> {
    match value {
        Json::Number(text) => {
            let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
            let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
            let digits = [whole, fraction].concat();
            let kept = digits.trim_end_matches('0');
            let power = exponent.parse::<isize>().unwrap() + whole.len() as isize;
            let sign = if text.starts_with('-') { "-" } else { "" };
            Json::Number(match kept.trim_start_matches(['-', '0']) {
                "" => "0".into(),
                significant => {
                    format!("{sign}{significant}e{}", power - kept.len() as isize).into()
                }
            })
        }
        Json::Array(items) => Json::Array(items.iter().map(exact).collect()),
        Json::Object(members) => Json::Object(
            members.iter().map(|(key, member)| (key.to_string().into(), exact(member))).collect(),
        ),
        other => other.owned(),
    }
}

/// With members in reverse, every character escaped, and white space.
fn respelled(value: &Json<'_>) -> String {
    let string = |text: &str| {
        let escapes: String = text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect();
        format!("\"{escapes}\"")
    };
    let joined = |parts: Vec<String>| parts.join(" ,\t");
    match value {
        Json::String(text) => string(text),
        Json::Array(items) => format!("[ {}\n]", joined(items.iter().map(respelled).collect())),
        Json::Object(members) => {
            let members = members.iter().rev();
            let members = members.map(|(key, own)| format!("{} : {}", string(key), respelled(own)));
            format!("{{\r{} }}", joined(members.collect()))
        }
        other => other.verbatim(),
    }
}

fn doubles(value: &Json<'_>) -> serde_json::Value {
    match value {
        Json::Null => serde_json::Value::Null,
        Json::Bool(flag) => (*flag).into(),
        Json::Number(digits) => digits.parse::<f64>().unwrap().into(),
        Json::String(text) => (**text).into(),
        Json::Array(items) => items.iter().map(doubles).collect(),
        Json::Object(members) => members.iter().map(|(key, own)| (&**key, doubles(own))).collect(),
    }
}
