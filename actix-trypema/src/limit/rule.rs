//! One thing that a limit bounds: the cost in a window or a bucket, or the requests that run at once.

use std::{fmt, mem::Discriminant, ops::Range, time::Duration};

use humantime::format_duration;

use super::calendar::Anchor;
use crate::{
    clock::{Nanos, SECOND},
    error::MAX_DURATION,
};

/// Trypema and Redis's Lua keep limits in floats, and a cost near `u64::MAX` wraps Trypema's
/// counters. Up to here both are exact, so limits and costs saturate here.
pub const MAX_COUNT: u64 = 999_999_999_999_999;

/// The highest limit on a client's running requests.
pub const MAX_AT_ONCE: u64 = 50_000;

const DAY: u32 = 86_400;
pub(super) const WEEK: u32 = 7 * DAY;

/// What is counted, and how much of it is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// What is counted.
    pub kind: RuleKind,
    /// `None` if it is counted without a limit. For a bucket, it is what refills in the window.
    pub limit: Option<u64>,
    /// Whether each request brings the limit, which is `None` until then.
    pub is_given: bool,
}

/// What a [`Rule`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RuleKind {
    /// The cost in any stretch of this many seconds.
    Sliding(u32),
    /// The cost in a period of this many seconds.
    Calendar(u32, Anchor),
    /// The cost in a calendar month.
    Month(Anchor),
    /// The cost in a calendar year.
    Year(Anchor),
    /// The tokens that a bucket lacks: its window in seconds, and how many it holds.
    Bucket(u32, u64),
    /// The requests that are running. Each takes one slot, whatever its cost.
    AtOnce,
}

impl Rule {
    /// Stands in where there is no rule. It takes no slot, and refuses nothing.
    pub(crate) const NONE: Self = Self::new(RuleKind::AtOnce, None);

    pub(crate) const fn new(kind: RuleKind, limit: Option<u64>) -> Self {
        Self { kind, limit, is_given: false }
    }

    /// Puts the shortest window first and `AtOnce` last, which is the order of every list of rules.
    pub(crate) fn sort(rules: &mut [Self]) {
        let limit = |rule: &Self| rule.limit.unwrap_or(u64::MAX);
        rules.sort_by_key(|rule| (!rule.kind.is_window(), rule.kind.seconds(), limit(rule)));
    }

    /// `under`, with `over` in place of its constant rules. Windows replace windows, and slots replace
    /// slots. No rules at all replace everything.
    pub(crate) fn overlay(under: &[Self], over: &[Self]) -> Vec<Self> {
        let is_replaced = |rule: &Self| {
            let is_alike = |it: &Self| it.kind.is_window() == rule.kind.is_window();
            over.is_empty() || (!rule.is_given && over.iter().any(is_alike))
        };
        let mut rules: Vec<_> =
            under.iter().filter(|it| !is_replaced(it)).chain(over).copied().collect();
        Self::sort(&mut rules);
        rules
    }

    /// With the limit that a request has brought. A bucket without one is counted as a window.
    pub(crate) fn given(self, limit: Option<u64>) -> Self {
        match (self.kind, limit) {
            (RuleKind::Bucket(seconds, _), None) => Self::new(RuleKind::Sliding(seconds), None),
            (kind, limit) => Self::new(kind, limit),
        }
    }

    /// The most that can be spent at once, which is the limit that is advertised.
    pub(crate) fn size(self) -> Option<u64> {
        match (self.kind, self.limit) {
            (RuleKind::Bucket(_, burst), Some(1..)) => Some(burst),
            (_, limit) => limit,
        }
    }

    /// Whether it refuses every request, among these rules. A month or a year of 0 is a prepaid balance,
    /// if it is the calendar window that takes credit.
    pub(crate) fn refuses_all(self, rules: &[Self]) -> bool {
        let is_longer =
            |it: &Self| it.kind.is_calendar() && it.kind.seconds() > self.kind.seconds();
        self.limit == Some(0) && (!self.kind.is_in_months() || rules.iter().any(is_longer))
    }

    /// Why it cannot be enforced, whatever other rules there are. A limit of 0 can be.
    pub(crate) fn fault(self) -> Option<&'static str> {
        Some(match (self.kind, self.limit) {
            (kind, _) if kind.length() > MAX_DURATION => "a window is at most 3650 days",
            (RuleKind::AtOnce, Some(limit)) if limit > MAX_AT_ONCE => {
                "at most 50,000 can run at once"
            }
            (RuleKind::Calendar(seconds, Anchor { start: None, .. }), _)
                if !DAY.is_multiple_of(seconds) && seconds != WEEK =>
            {
                "a calendar window must go evenly into a day, or be a week, a month or a year; or \
                 give its start with `from`"
            }
            (RuleKind::Bucket(_, 0), _) => {
                "a burst of 0 would refuse every request; make it at least 1"
            }
            (RuleKind::Bucket(..), None) if !self.is_given => "a bucket needs a rate to refill at",
            (RuleKind::Bucket(seconds, burst), Some(rate @ 1..)) => {
                let (length, interval) = (u64::from(seconds) * SECOND, interval(seconds, rate));
                if Duration::from_nanos(interval.saturating_mul(burst)) > MAX_DURATION {
                    "the bucket would take more than 3650 days to fill; lower the burst"
                } else if interval < 100 && !length.is_multiple_of(rate) {
                    "a bucket refills in whole nanoseconds, which is too coarse for this rate; count \
                     in larger units"
                } else {
                    return None;
                }
            }
            _ => return None,
        })
    }
}

/// The time in which a bucket gains one token, cut down as the governor crate does.
pub fn interval(seconds: u32, rate: u64) -> Nanos {
    (u64::from(seconds) * SECOND / rate.max(1)).max(1)
}

impl RuleKind {
    /// A window too long for this type is far too long to pass the checks of a `Limit`.
    pub(crate) fn sliding(seconds: u64) -> Self {
        Self::Sliding(seconds.try_into().unwrap_or(u32::MAX))
    }

    /// The window's length. A month is known as 30 days, as it is in Trypema, a year as 365, and
    /// `AtOnce` as 0.
    pub(crate) fn seconds(self) -> u32 {
        match self {
            Self::Sliding(seconds) | Self::Calendar(seconds, _) | Self::Bucket(seconds, _) => {
                seconds
            }
            Self::Month(_) => 30 * DAY,
            Self::Year(_) => 365 * DAY,
            Self::AtOnce => 0,
        }
    }

    pub(crate) fn length(self) -> Duration {
        Duration::from_secs(self.seconds().into())
    }

    /// Equal for rules that share a client's count.
    pub(crate) fn count(self) -> (Discriminant<Self>, u32) {
        (std::mem::discriminant(&self), self.seconds())
    }

    /// Whether it bounds a cost over time, as a bucket does too.
    pub(crate) fn is_window(self) -> bool {
        !matches!(self, Self::AtOnce)
    }

    pub(crate) fn is_calendar(self) -> bool {
        matches!(self, Self::Calendar(..) | Self::Month(_) | Self::Year(_))
    }

    /// Whether it is a month or a year, whose days depend on the calendar.
    pub(crate) fn is_in_months(self) -> bool {
        matches!(self, Self::Month(_) | Self::Year(_))
    }

    pub(crate) fn is_bucket(self) -> bool {
        matches!(self, Self::Bucket(..))
    }

    /// The calendar window of the same length, with its anchor changed.
    pub(super) fn anchored(self, change: impl Fn(Anchor) -> Anchor) -> Self {
        match self {
            Self::Sliding(seconds) => Self::Calendar(seconds, change(Anchor::UTC)),
            Self::Calendar(seconds, anchor) => Self::Calendar(seconds, change(anchor)),
            Self::Month(anchor) => Self::Month(change(anchor)),
            Self::Year(anchor) => Self::Year(change(anchor)),
            other => other,
        }
    }

    /// The period of a calendar window that `time` is in, all in Unix seconds.
    pub(crate) fn period(self, time: u64) -> Range<u64> {
        match self {
            Self::Month(anchor) => anchor.months(1, time),
            Self::Year(anchor) => anchor.months(12, time),
            Self::Calendar(seconds, anchor) => anchor.period(seconds, time),
            _ => time..time + u64::from(self.seconds()),
        }
    }
}

impl fmt::Display for RuleKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // humantime would write 45 days as a month and some.
        let (days, rest) = (self.seconds() / DAY, self.seconds() % DAY);
        let (time, plural) =
            (format_duration(Duration::from_secs(rest.into())), if days == 1 { "" } else { "s" });
        match (self, days, rest) {
            (Self::Month(anchor), ..) => return write!(f, "month{anchor}"),
            (Self::Year(anchor), ..) => return write!(f, "year{anchor}"),
            (Self::AtOnce, ..) => return f.write_str("at once"),
            (_, 0, _) => write!(f, "{time}")?,
            (_, _, 0) => write!(f, "{days}day{plural}")?,
            _ => write!(f, "{days}day{plural} {time}")?,
        }
        match *self {
            Self::Calendar(_, Anchor::UTC) => f.write_str(" utc"),
            Self::Calendar(_, anchor) => anchor.fmt(f),
            Self::Bucket(_, burst) => write!(f, " burst {burst}"),
            _ => Ok(()),
        }
    }
}

/// A limit that comes with each request is written as `arg`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.kind.is_window() { "/" } else { " " };
        match self.limit {
            Some(limit) => write!(f, "{limit}{separator}{}", self.kind),
            None if self.is_given => write!(f, "arg{separator}{}", self.kind),
            None => write!(f, "unlimited{separator}{}", self.kind),
        }
    }
}
