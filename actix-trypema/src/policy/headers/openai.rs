//! The two sets of headers that OpenAI's clients read: one for requests, and one for tokens.

use std::time::Duration;

use actix_web::http::header::{HeaderMap, HeaderName};

use super::values::{number, value};
use crate::{clock::Nanos, record::Quota};

pub(super) static RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
pub(super) static SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
/// Clients sleep for as long as they are told, so past this they are told not to.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(60);

static NAMES: [[HeaderName; 3]; 2] = [
    [
        HeaderName::from_static("x-ratelimit-limit-requests"),
        HeaderName::from_static("x-ratelimit-remaining-requests"),
        HeaderName::from_static("x-ratelimit-reset-requests"),
    ],
    [
        HeaderName::from_static("x-ratelimit-limit-tokens"),
        HeaderName::from_static("x-ratelimit-remaining-tokens"),
        HeaderName::from_static("x-ratelimit-reset-tokens"),
    ],
];

/// What one set says.
#[derive(Clone, Copy)]
pub(crate) struct Set {
    pub is_tokens: bool,
    pub limit: u64,
    pub remaining: u64,
    pub reset: Nanos,
}

impl Set {
    /// The reset is when a bucket is full again, or else when the window next frees something.
    pub fn of(quota: &Quota, is_tokens: bool) -> Option<Self> {
        let others =
            quota.interval().map_or(0, |it| it.saturating_mul(quota.used.saturating_sub(1)));
        let reset = if quota.used == 0 { 0 } else { quota.frees_in.saturating_add(others) };
        Some(Self { is_tokens, limit: quota.limit()?, remaining: quota.remaining(), reset })
    }

    pub fn is_in(self, headers: &HeaderMap) -> bool {
        NAMES[usize::from(self.is_tokens)].iter().any(|name| headers.contains_key(name))
    }

    pub fn remaining_in(self, headers: &HeaderMap) -> Option<u64> {
        headers.get(&NAMES[usize::from(self.is_tokens)][1])?.to_str().ok()?.parse().ok()
    }

    pub fn write(self, headers: &mut HeaderMap) {
        let values = [number(self.limit), number(self.remaining), value(go_duration(self.reset))];
        for (name, value) in NAMES[usize::from(self.is_tokens)].iter().zip(values) {
            headers.insert(name.clone(), value);
        }
    }
}

/// Rounded up, and never 0.
pub(super) fn milliseconds(wait: Duration) -> u64 {
    crate::clock::nanos(wait).div_ceil(1_000_000).max(1)
}

/// As Go writes a duration, to the millisecond: `17ms`, `1.5s`, `6m0s`.
fn go_duration(length: Nanos) -> String {
    let total = length.div_ceil(1_000_000);
    let (hours, minutes) = (total / 3_600_000, total / 60_000 % 60);
    let seconds = format!("{}.{:03}", total / 1000 % 60, total % 1000);
    let seconds = seconds.trim_end_matches('0').trim_end_matches('.');
    match total {
        1..1000 => format!("{total}ms"),
        ..60_000 => format!("{seconds}s"),
        60_000..3_600_000 => format!("{minutes}m{seconds}s"),
        _ => format!("{hours}h{minutes}m{seconds}s"),
    }
}
