//! One thing that a limit bounds: the cost in a window, or the requests that run at once.

use std::{fmt, ops::Range, time::Duration};

use humantime::format_duration;
use time::UtcDateTime;

/// Trypema and Redis's Lua keep limits in floats, and a cost near `u64::MAX` wraps Trypema's
/// counters. Up to here both are exact, so limits and costs saturate here.
pub const MAX_COUNT: u64 = 999_999_999_999_999;

/// The highest limit on a client's running requests.
pub const MAX_AT_ONCE: u64 = 50_000;

const DAY: u64 = 86_400;

/// What is counted, and how much of it is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// What is counted.
    pub kind: RuleKind,
    /// `None` if each request brings its own limit, or if there is none.
    pub limit: Option<u64>,
}

/// What a [`Rule`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RuleKind {
    /// The cost in any stretch of this many seconds.
    Sliding(u32),
    /// The cost in a period of this many seconds. Periods start at midnight UTC.
    Calendar(u32),
    /// The cost in a calendar month, in UTC.
    Month,
    /// The requests that are running. Each takes one slot, whatever its cost.
    AtOnce,
}

impl Rule {
    /// Puts the shortest window first and `AtOnce` last, which is the order of every list of rules.
    pub(crate) fn sort(rules: &mut [Self]) {
        rules.sort_by_key(|rule| (!rule.kind.is_window(), rule.kind.seconds(), rule.limit));
    }
}

impl RuleKind {
    /// A window too long for this type is far too long to pass the checks of a `Limit`.
    pub(crate) fn sliding(seconds: u64) -> Self {
        Self::Sliding(seconds.try_into().unwrap_or(u32::MAX))
    }

    /// The window's length. A month is known as 30 days, as it is in Trypema, and `AtOnce` as 0.
    #[inline]
    pub(crate) fn seconds(self) -> u32 {
        match self {
            Self::Sliding(seconds) | Self::Calendar(seconds) => seconds,
            Self::Month => 30 * 86_400,
            Self::AtOnce => 0,
        }
    }

    pub(crate) fn length(self) -> Duration {
        Duration::from_secs(self.seconds().into())
    }

    #[inline]
    pub(crate) fn is_window(self) -> bool {
        self != Self::AtOnce
    }

    #[inline]
    pub(crate) fn is_calendar(self) -> bool {
        matches!(self, Self::Calendar(_) | Self::Month)
    }

    /// The calendar window of the same length.
    pub(crate) fn in_utc(self) -> Self {
        match self {
            Self::Sliding(seconds) => Self::Calendar(seconds),
            other => other,
        }
    }

    /// A calendar window must start anew at midnight too.
    pub(crate) fn fits_the_calendar(self) -> bool {
        !matches!(self, Self::Calendar(seconds) if !DAY.is_multiple_of(seconds.into()))
    }

    /// The period of a calendar window that `time` is in, all in Unix seconds.
    pub(crate) fn period(self, time: u64) -> Range<u64> {
        let date = || UtcDateTime::from_unix_timestamp(time.try_into().ok()?).ok();
        let (start, length) = if let Some(date) = (self == Self::Month).then(date).flatten() {
            let days_before = u64::from(date.day()) - 1;
            let days = u64::from(date.month().length(date.year()));
            (time - time % DAY - days_before * DAY, days * DAY)
        } else {
            let length = u64::from(self.seconds());
            (time - time % length, length)
        };
        start..start + length
    }
}

impl fmt::Display for RuleKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // humantime would write 45 days as a month and some.
        let seconds = u64::from(self.seconds());
        let (days, rest) = (seconds / DAY, format_duration(Duration::from_secs(seconds % DAY)));
        let plural = if days == 1 { "" } else { "s" };
        match (self, days, seconds % DAY) {
            (Self::Month, ..) => return f.write_str("month"),
            (Self::AtOnce, ..) => return f.write_str("at once"),
            (_, 0, _) => write!(f, "{rest}")?,
            (_, _, 0) => write!(f, "{days}day{plural}")?,
            _ => write!(f, "{days}day{plural} {rest}")?,
        }
        f.write_str(if self.is_calendar() { " utc" } else { "" })
    }
}

/// A limit that comes with each request is written as `arg`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.kind.is_window() { "/" } else { " " };
        match self.limit {
            Some(limit) => write!(f, "{limit}{separator}{}", self.kind),
            None => write!(f, "arg{separator}{}", self.kind),
        }
    }
}
