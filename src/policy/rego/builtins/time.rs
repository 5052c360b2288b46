//! `time.*`.

use chrono::{DateTime, Datelike, Months, TimeDelta};
use regorus::Value;

use super::{Builtin, as_strings, builtin, delegated, memoize};
use crate::policy::rego::number::as_integer;
use crate::policy::rego::value::as_str;

pub const BUILTINS: &[Builtin] = &[
    builtin("time.now_ns", 0, |_| get_current_time()),
    builtin("time.clock", 1, |arguments| call_with_instants("time.clock", arguments)),
    builtin("time.date", 1, |arguments| call_with_instants("time.date", arguments)),
    builtin("time.weekday", 1, |arguments| call_with_instants("time.weekday", arguments)),
    builtin("time.format", 1, |arguments| call_with_instants("time.format", arguments)),
    builtin("time.diff", 2, |arguments| {
        // Across a change of offset in the first time's zone, regorus differs from OPA.
        let zone = arguments.first()?.as_array().ok().and_then(|instant| instant.get(1));
        zone.is_none_or(|zone| matches!(as_str(zone), Some("" | "UTC"))).then_some(())?;
        call_with_instants("time.diff", arguments)
    }),
    builtin("time.add_date", 4, add_date),
    builtin("time.parse_rfc3339_ns", 1, |arguments| parse_rfc3339(as_str(arguments.first()?)?)),
    builtin("time.parse_ns", 2, |arguments| match as_strings(arguments)? {
        ["RFC3339" | "RFC3339Nano" | "2006-01-02T15:04:05Z07:00", text] => parse_rfc3339(text),
        [layout, text] => parse_with_layout(layout, text),
    }),
    builtin("time.parse_duration_ns", 1, |arguments| {
        // regorus panics on a number without a unit.
        let [text] = as_strings(arguments)?;
        (text.ends_with(char::is_alphabetic) || text.trim_start_matches(['-', '+']) == "0")
            .then_some(())?;
        delegated::call("time.parse_duration_ns", arguments)
    }),
];

pub fn get_current_time() -> Option<Value> {
    memoize("time.now_ns", &[], || delegated::call("time.now_ns", &[]))
}

/// Each argument is nanoseconds, or an array of those, a zone and a layout.
fn call_with_instants(name: &str, arguments: &[Value]) -> Option<Value> {
    // OPA also accepts `1.7e18` and `1700000000.0`.
    let normalize = |argument: &Value| match argument {
        Value::Array(items) => {
            let (instant, rest) = items.as_slice().split_first()?;
            // The time zone rules of the engine end with the year 2099.
            instant.as_i64().ok().filter(|instant| *instant < YEAR_2100_NS || rest.is_empty())?;
            Some([&[instant.as_i64().ok()?.into()], rest].concat().into())
        }
        instant => Some(Value::from(instant.as_i64().ok()?)),
    };
    delegated::call(name, &arguments.iter().map(normalize).collect::<Option<Vec<_>>>()?)
}

fn parse_with_layout(layout: &str, text: &str) -> Option<Value> {
    let named = NAMED_LAYOUTS.iter().find(|(name, _)| *name == layout);
    let layout = named.map_or(layout, |(_, layout)| layout);
    // regorus ignores text after the last field, unless the layout ends with a literal.
    let arguments = [layout, text].map(|part| Value::from(format!("{part}\0")));
    let instant = delegated::call("time.parse_ns", &arguments)?;
    // It also accepts a leap second and fields of another width, so `text` must be formatted as
    // the layout would format it.
    let has_same_format = |layout: String| {
        let operand = vec![instant.clone(), "UTC".into(), layout.into()].into();
        let formatted = delegated::call("time.format", &[operand]);
        formatted.as_ref().and_then(as_str).is_some_and(|formatted| {
            formatted.chars().map(get_character_class).eq(text.chars().map(get_character_class))
        })
    };
    let is_strict = !text.contains(":60")
        && [layout.to_owned(), layout.replace("Z07", "-07")].into_iter().any(has_same_format);
    is_strict.then_some(instant)
}

const fn get_character_class(character: char) -> char {
    match character {
        '0'..='9' => '0',
        'a'..='z' | 'A'..='Z' => 'a',
        '+' => '-',
        other => other,
    }
}

fn parse_rfc3339(text: &str) -> Option<Value> {
    // chrono also accepts lowercase letters, a space, a Unicode minus and a leap second.
    let is_strict = text.is_ascii() && text.get(10..11) == Some("T") && !text.ends_with('z');
    let time = DateTime::parse_from_rfc3339(text).ok().filter(|_| is_strict)?;
    time.timestamp_nanos_opt().filter(|_| text.get(17..19) != Some("60")).map(Value::from)
}

/// As in Go, days past the end of a month continue in the next month.
fn add_date(arguments: &[Value]) -> Option<Value> {
    let [instant, years, months, days] = arguments else { return None };
    let time = DateTime::from_timestamp_nanos(instant.as_i64().ok()?);
    let months = as_integer(years)?.checked_mul(12)?.checked_add(as_integer(months)?)?;
    let (first, step) = (time.with_day(1)?, Months::new(months.unsigned_abs().try_into().ok()?));
    let first =
        if months < 0 { first.checked_sub_months(step) } else { first.checked_add_months(step) };
    let days = TimeDelta::try_days(as_integer(days)?.checked_add(time.day0().into())?)?;
    Some(first?.checked_add_signed(days)?.timestamp_nanos_opt()?.into())
}

const YEAR_2100_NS: i64 = 4_102_444_800_000_000_000;
const NAMED_LAYOUTS: [(&str, &str); 8] = [
    ("ANSIC", "Mon Jan _2 15:04:05 2006"),
    ("UnixDate", "Mon Jan _2 15:04:05 MST 2006"),
    ("RubyDate", "Mon Jan 02 15:04:05 -0700 2006"),
    ("RFC822", "02 Jan 06 15:04 MST"),
    ("RFC822Z", "02 Jan 06 15:04 -0700"),
    ("RFC850", "Monday, 02-Jan-06 15:04:05 MST"),
    ("RFC1123", "Mon, 02 Jan 2006 15:04:05 MST"),
    ("RFC1123Z", "Mon, 02 Jan 2006 15:04:05 -0700"),
];
