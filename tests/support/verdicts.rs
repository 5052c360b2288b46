//! Checks a table of calls, and reports every row that differs.

use super::{Draft, Gateway, Seen};

pub const FORWARDED: &str = "forwarded";

/// The reason, and for a forwarded call any `x-toolgate-restrict`, as in `forwarded own`.
pub fn verdict(seen: &Seen) -> String {
    let restrict = seen.upstream.as_ref().and_then(|_| seen.told("x-toolgate-restrict"));
    [seen.reason()].into_iter().chain(restrict).collect::<Vec<_>>().join(" ")
}

pub async fn expect<'a>(gateway: &Gateway, rows: impl IntoIterator<Item = (Draft, &'a str)>) {
    let mut wrong = Vec::new();
    for (row, (draft, expected)) in rows.into_iter().enumerate() {
        let call =
            format!("{} {} {}", draft.method, draft.url, String::from_utf8_lossy(&draft.body));
        let got = verdict(&gateway.send(draft).await);
        if got != expected {
            wrong.push(format!("row {row}: `{got}`, not `{expected}`, for {call}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// The value of one series, such as `name{label="x"}`. All tests of a process share the metrics.
pub fn metric(series: &str) -> u64 {
    let metrics = toolgate::base::metrics::render().unwrap();
    let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
    value.unwrap_or(0)
}
