use std::{
    fmt,
    ops::Range,
    time::{Duration, SystemTime},
};

use humantime::format_duration;
use time::UtcDateTime;
use trypema::{RateLimit, WindowSize};

/// Trypema and Redis's Lua keep limits in floats, and a cost near `u64::MAX` wraps Trypema's
/// counters. Up to here both are exact, so limits and costs saturate here.
pub const MAX_COUNT: u64 = 999_999_999_999_999;

/// Each slot is an entry of its client's record in Redis, which counts entries in 16 bits.
pub const MAX_CONCURRENT: u64 = 50_000;
const DAY: u64 = 86_400;

/// The time over which a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Window {
    /// A month is known as 30 days, as it is in Trypema.
    pub(crate) seconds: u64,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Kind {
    Sliding,
    Calendar,
    Month,
    /// Not a time at all: the requests that are running.
    Concurrent,
}

impl Window {
    /// A calendar month in UTC.
    pub const MONTH: Self = Self { seconds: 30 * DAY, kind: Kind::Month };

    /// What a limit on concurrency counts over. It sorts after every other window.
    pub const CONCURRENT: Self = Self { seconds: u64::MAX, kind: Kind::Concurrent };

    /// Any stretch of this many seconds.
    #[must_use]
    pub const fn sliding(seconds: u64) -> Self {
        Self { seconds, kind: Kind::Sliding }
    }

    /// One that starts anew each time this many seconds have passed since midnight UTC.
    #[must_use]
    pub const fn calendar(seconds: u64) -> Self {
        Self { seconds, kind: Kind::Calendar }
    }

    pub(crate) fn length(self) -> Duration {
        Duration::from_secs(if self.is_concurrent() { 0 } else { self.seconds })
    }

    #[inline]
    pub(crate) fn is_concurrent(self) -> bool {
        self.kind == Kind::Concurrent
    }

    /// The most that it ever spans.
    pub(crate) fn longest(self) -> Duration {
        if self == Self::MONTH { Duration::from_secs(31 * DAY) } else { self.length() }
    }

    #[inline]
    pub(crate) fn is_calendar(self) -> bool {
        matches!(self.kind, Kind::Calendar | Kind::Month)
    }

    /// A calendar window must start at midnight too.
    pub(crate) fn fits_the_calendar(self) -> bool {
        self.kind != Kind::Calendar || DAY.is_multiple_of(self.seconds)
    }

    /// Of a calendar window: the period that `time` is in, all in Unix seconds.
    pub(crate) fn period(self, time: u64) -> Range<u64> {
        let date =
            i64::try_from(time).ok().and_then(|time| UtcDateTime::from_unix_timestamp(time).ok());
        let (start, length) = match date.filter(|_| self == Self::MONTH) {
            Some(date) => {
                let days_before = u64::from(date.day()) - 1;
                (
                    time - time % DAY - days_before * DAY,
                    u64::from(date.month().length(date.year())) * DAY,
                )
            }
            None => (time - time % self.seconds, self.seconds),
        };
        start..start + length
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // humantime would write 45 days as a month and some.
        let (days, rest) =
            (self.seconds / DAY, format_duration(Duration::from_secs(self.seconds % DAY)));
        let plural = if days == 1 { "" } else { "s" };
        match (days, self.seconds % DAY) {
            _ if *self == Self::MONTH => return f.write_str("month"),
            (0, _) => write!(f, "{rest}")?,
            (_, 0) => write!(f, "{days}day{plural}")?,
            _ => write!(f, "{days}day{plural} {rest}")?,
        }
        f.write_str(if self.is_calendar() { " utc" } else { "" })
    }
}

/// Rounded up.
pub fn whole_seconds(length: Duration) -> u64 {
    length.as_secs().saturating_add(u64::from(length.subsec_nanos() > 0))
}

/// The time since 1970.
pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A limit and its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// The window.
    pub window: Window,
    /// `None` where each request brings its own.
    pub limit: Option<u64>,
}

/// The whole requests that `rate` allows in `window`, undoing the rounding of its division.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_precision_loss,
    clippy::cast_sign_loss,
    reason = "a rate is positive, and the cast saturates"
)]
pub fn limit_of(rate: RateLimit, window: WindowSize) -> u64 {
    let product = rate.as_per_second() * window.as_seconds() as f64;
    let nearest = product.round();
    let is_whole = (product - nearest).abs() <= nearest * 4.0 * f64::EPSILON;
    (if is_whole { nearest } else { product }) as u64
}
