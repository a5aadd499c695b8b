//! How the page writes numbers, times and names.

use std::time::{Duration, SystemTime};

use crate::{Client, WindowUsage};

/// As `12,345`.
pub fn number(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", number(value / 1000), value % 1000),
    }
}

/// Every unit, as `1d 12h`. It reads back as the same length.
pub fn length(length: Duration) -> String {
    units(length.as_secs(), usize::MAX)
}

/// The two largest units, rounded up to a second.
pub fn time_left(left: Duration) -> String {
    units(left.as_secs().saturating_add(u64::from(left.subsec_nanos() > 0)), 2)
}

/// As `for another 5m, until 2027-01-31 09:05:00 UTC`.
pub fn until(left: Duration) -> String {
    const LATEST: Duration = Duration::from_secs(100 * 365 * 86_400);
    let end = humantime::format_rfc3339_seconds(SystemTime::now() + left.min(LATEST)).to_string();
    format!("for another {}, until {}", time_left(left), end.replace('T', " ").replace('Z', " UTC"))
}

fn units(seconds: u64, count: usize) -> String {
    let parts = [
        (seconds / 86_400, "d"),
        (seconds / 3600 % 24, "h"),
        (seconds / 60 % 60, "m"),
        (seconds % 60, "s"),
    ];
    let shown = parts.into_iter().skip_while(|(amount, _)| *amount == 0).take(count);
    let texts =
        shown.filter(|(amount, _)| *amount > 0).map(|(amount, unit)| format!("{amount}{unit}"));
    texts.collect::<Vec<_>>().join(" ")
}

pub fn window_name(window: &WindowUsage) -> String {
    let length = length(window.window);
    match window.refill {
        Some(refill) => format!("Bucket, {} in {length}", number(refill)),
        None if !window.calendar => format!("Last {length}"),
        None if length == "30d" => "This month".into(),
        None if length == "365d" => "This year".into(),
        None => format!("This period of {length}"),
    }
}

pub fn client_query(namespace: &str, client: &Client) -> String {
    format!("namespace={}&client={}", name(namespace), client.key())
}

/// Keeps what a namespace, a range or a stored key is written with. That needs no encoding in a query, and lets no link
/// put a sentence of its own on the page.
pub fn name(text: &str) -> String {
    text.chars().filter(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(*c)).take(80).collect()
}
