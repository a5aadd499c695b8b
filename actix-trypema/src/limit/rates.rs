use trypema::{RateLimit, WindowSize};

use super::rule::{Rule, RuleKind};
use crate::error::{ConfigError, MAX_DURATION, ParseLimitError};

pub(super) const MAX_WINDOWS: usize = 8;

/// One or more windows, each with its limit. A request must fit in all of them.
///
/// It is read from text as people type it, and written so that it reads back.
///
/// ```
/// use actix_trypema::Limit;
///
/// let limit = Limit::per_minute(100).and(Limit::per_day(5000).utc());
/// assert_eq!(limit, "100 per Minute; 5_000/day utc".parse()?);
/// assert_eq!(limit.to_string(), "100/1m, 5000/1day utc");
/// # Ok::<_, actix_trypema::ParseLimitError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Limit {
    /// Shortest first.
    pub(super) rules: Vec<Rule>,
}

impl Limit {
    /// At most `limit` in any second.
    #[must_use]
    pub fn per_second(limit: u64) -> Self {
        Self::new(RuleKind::Sliding(1), limit)
    }

    /// At most `limit` in any minute.
    #[must_use]
    pub fn per_minute(limit: u64) -> Self {
        Self::new(RuleKind::Sliding(60), limit)
    }

    /// At most `limit` in any hour.
    #[must_use]
    pub fn per_hour(limit: u64) -> Self {
        Self::new(RuleKind::Sliding(3600), limit)
    }

    /// At most `limit` in any 24 hours.
    #[must_use]
    pub fn per_day(limit: u64) -> Self {
        Self::new(RuleKind::Sliding(86_400), limit)
    }

    /// At most `limit` in a calendar month, in UTC.
    #[must_use]
    pub fn per_month(limit: u64) -> Self {
        Self::new(RuleKind::Month, limit)
    }

    /// At most `limit` in any window of that length.
    #[must_use]
    pub fn per(limit: u64, window: WindowSize) -> Self {
        Self::new(RuleKind::sliding(window.as_seconds()), limit)
    }

    /// Both limits. Of two over one window, the lower stays.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.rules.extend(other.rules);
        Rule::sort(&mut self.rules);
        self.rules.dedup_by_key(|rule| rule.kind);
        self
    }

    /// Makes its windows calendar ones, so that a day starts anew at midnight UTC. Each must go into
    /// a day a whole number of times.
    #[must_use]
    pub fn utc(mut self) -> Self {
        self.rules.iter_mut().for_each(|rule| rule.kind = rule.kind.in_utc());
        self
    }

    fn new(kind: RuleKind, limit: u64) -> Self {
        Self { rules: vec![Rule { kind, limit: Some(limit) }] }
    }

    /// The first rule that cannot be enforced, and why.
    pub(super) fn fault(&self) -> Option<(usize, &'static str)> {
        let fault = |(index, &Rule { kind, limit }): (usize, &Rule)| {
            let is_repeated =
                self.rules[..index].iter().any(|it| it.kind.seconds() == kind.seconds());
            let reason = match () {
                () if limit == Some(0) => {
                    "a limit of 0 would refuse every request; make it at least 1"
                }
                () if kind.length() > MAX_DURATION => "a window is at most 3650 days",
                () if !kind.fits_the_calendar() => {
                    "a `utc` window must go evenly into a day; write `day utc` or `month`"
                }
                () if is_repeated => {
                    "a window of this length is already limited; remove one of them"
                }
                () if index >= MAX_WINDOWS => "a limit has at most 8 windows",
                () => return None,
            };
            Some((index, reason))
        };
        self.rules.iter().enumerate().find_map(fault)
    }

    pub(crate) fn into_rules(self) -> Result<Vec<Rule>, ConfigError> {
        match self.fault() {
            Some((index, reason)) => {
                Err(ParseLimitError::new(&self.rules[index].to_string(), reason).into())
            }
            None => Ok(self.rules),
        }
    }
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
