use std::assert_matches;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;

fn canonical(text: &str) -> String {
    Json::parse(text.as_bytes()).unwrap().canonical()
}

#[test]
fn numbers_follow_rfc_8785() {
    for (written, expected) in [
        ("4.50", "4.5"),
        ("1.0", "1"),
        ("-0.0", "0"),
        ("-0", "0"),
        ("1e21", "1e+21"),
        ("1E20", "100000000000000000000"),
        ("1e-7", "1e-7"),
        ("2e-3", "0.002"),
        ("333333333.3333333", "333333333.3333333"),
        ("9007199254740992", "9007199254740992"),
    ] {
        assert_eq!(canonical(written), expected);
    }
}

#[test]
fn a_number_that_a_double_would_change_keeps_its_digits() {
    for written in [
        "9007199254740993",
        "340282366920938463463374607431768211455",
        "0.10000000000000001",
        "1e-400",
    ] {
        assert_eq!(canonical(written), written);
    }
}

#[test]
fn keys_sort_by_utf16_and_strings_take_the_fewest_escapes() {
    assert_eq!(
        canonical(r#"{"\ufb33":1, "\ud83d\ude00":2, "a\/":"\u000a\u001f\u00e9\"", "":[ ]}"#),
        "{\"\":[],\"a/\":\"\\n\\u001fé\\\"\",\"\u{1f600}\":2,\"\u{fb33}\":1}"
    );
}

#[test]
fn text_that_readers_disagree_on_is_refused() {
    let error = |text: &[u8]| Json::parse(text).unwrap_err();
    assert_matches!(error(br#"{"a":1,"b":2,"\u0061":3}"#), JsonError::RepeatedKey(key) if key == "a");
    assert_matches!(error(br#"[{"x":{"a":1,"a":1}}]"#), JsonError::RepeatedKey(_));
    assert_matches!(error(b"\"\xff\""), JsonError::Utf8(1));
    for number in ["1e400", "0e99999999", &"9".repeat(200)] {
        assert_matches!(error(number.as_bytes()), JsonError::Number(_));
    }
    for text in
        ["", "{} {}", "\u{feff}{}", r#""\ud800""#, "[1,]", "NaN", "-Infinity", "01", "1.", "\"\n\""]
    {
        assert_matches!(error(text.as_bytes()), JsonError::Syntax(_), "{text}");
    }
}

#[test]
fn limits_hold_from_both_sides() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(Json::parse(nested(MAX_DEPTH).as_bytes()).is_ok());
    assert_eq!(Json::parse(nested(MAX_DEPTH + 1).as_bytes()), Err(JsonError::TooDeep));
    let flat = |values: usize| format!("[{}0]", "0,".repeat(values - 2));
    assert!(Json::parse(flat(MAX_VALUES).as_bytes()).is_ok());
    assert_eq!(Json::parse(flat(MAX_VALUES + 1).as_bytes()), Err(JsonError::TooManyValues));
}

fn values() -> impl Strategy<Value = Value> {
    let text = || prop::collection::vec(any::<char>(), 0..40).prop_map(String::from_iter);
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 24, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
            prop::collection::vec((text(), inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn another_reader_sees_the_same_value(value in values()) {
        let pretty = serde_json::to_string_pretty(&value).unwrap();
        let parsed = Json::parse(pretty.as_bytes()).unwrap();
        prop_assert_eq!(serde_json::from_str::<Value>(&parsed.verbatim()).unwrap(), value);
        prop_assert_eq!(canonical(&parsed.canonical()), parsed.canonical());
    }

    #[test]
    fn key_order_is_that_of_utf16(left in any::<[char; 3]>(), right in any::<[char; 3]>()) {
        let (left, right) = (String::from_iter(left), String::from_iter(right));
        prop_assert_eq!(utf16_order(&left, &right), left.encode_utf16().cmp(right.encode_utf16()));
    }
}
