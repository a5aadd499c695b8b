use std::time::SystemTime;

use smallvec::SmallVec;
use trypema::{RateLimit, WindowSize};

use super::{
    calendar::Anchor,
    rule::{Rule, RuleKind, WEEK},
    zone::Zone,
};
use crate::error::{ConfigError, ParseLimitError};

pub(super) const MAX_WINDOWS: usize = 8;

/// Windows or a token bucket, each with its limit, and how many requests may run at once. A request must fit in all of them.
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
    pub(super) rules: SmallVec<[Rule; 2]>,
    /// Why a method could not do what it was asked. It is reported where the limit is used.
    pub(super) mistake: Option<&'static str>,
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

    /// At most `limit` in any seven days. As a calendar window, a week starts on Monday.
    #[must_use]
    pub fn per_week(limit: u64) -> Self {
        Self::new(RuleKind::Sliding(WEEK), limit)
    }

    /// At most `limit` in a calendar month, in UTC.
    #[must_use]
    pub fn per_month(limit: u64) -> Self {
        Self::new(RuleKind::Month(Anchor::UTC), limit)
    }

    /// At most `limit` in a calendar year, in UTC.
    #[must_use]
    pub fn per_year(limit: u64) -> Self {
        Self::new(RuleKind::Year(Anchor::UTC), limit)
    }

    /// At most `limit` in any window of that length.
    #[must_use]
    pub fn per(limit: u64, window: WindowSize) -> Self {
        Self::new(RuleKind::sliding(window.as_seconds()), limit)
    }

    /// At most `limit` of a client's requests at the same time.
    #[must_use]
    pub fn at_once(limit: u64) -> Self {
        Self::new(RuleKind::AtOnce, limit)
    }

    /// Nothing is limited or counted.
    #[must_use]
    pub fn unlimited() -> Self {
        Self { rules: SmallVec::new(), mistake: None }
    }

    /// Both limits. Of two over one window, the lower stays.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.rules.extend(other.rules);
        Rule::sort(&mut self.rules);
        self.rules.dedup_by_key(|rule| rule.kind);
        self.mistake = self.mistake.or(other.mistake);
        self
    }

    /// Makes the shortest window a token bucket. It starts with `size` tokens, holds at most that many,
    /// and refills steadily at the window's rate. That window must not be a calendar one.
    #[must_use]
    pub fn burst(mut self, size: u64) -> Self {
        match self.rules.first_mut().map(|rule| &mut rule.kind) {
            Some(kind @ (RuleKind::Sliding(_) | RuleKind::Bucket(..))) => {
                *kind = RuleKind::Bucket(kind.seconds(), size);
            }
            _ => {
                self.mistake = Some(
                    "a burst needs a rate that does not follow the calendar, as in `300/minute burst 50`",
                );
            }
        }
        self
    }

    /// Makes its windows calendar ones, so that a day starts anew at midnight UTC. Each must be a week,
    /// a month or a year, or go into a day a whole number of times. A bucket stays as it is.
    #[must_use]
    pub fn utc(self) -> Self {
        self.anchored(|anchor| Anchor { zone: Zone::UTC, ..anchor })
    }

    /// As [`utc`](Self::utc), in a zone such as `Europe/Berlin` and through its clock changes.
    ///
    /// Needs the feature `time-zones`.
    ///
    /// # Errors
    ///
    /// If no zone has that name.
    #[cfg(feature = "time-zones")]
    pub fn in_zone(self, name: &str) -> Result<Self, ParseLimitError> {
        let zone = Zone::named(name.trim()).map_err(|reason| ParseLimitError::new(name, reason))?;
        Ok(self.anchored(|anchor| Anchor { zone, ..anchor }))
    }

    /// Makes its windows calendar ones that turn on the anniversaries of `start`, to the second. A month
    /// that lacks its day turns on its last: from 31 January, on 28 February and then on 31 March.
    #[must_use]
    pub fn starting(mut self, start: SystemTime) -> Self {
        let since = start.duration_since(SystemTime::UNIX_EPOCH).ok();
        let start = since.and_then(|since| since.as_secs().try_into().ok());
        if start.is_none() {
            self.mistake = Some("a start must be between 1970 and 2105");
        }
        self.anchored(|anchor| Anchor { start, ..anchor })
    }

    pub(super) fn anchored(mut self, change: impl Fn(Anchor) -> Anchor) -> Self {
        self.rules.iter_mut().for_each(|rule| rule.kind = rule.kind.anchored(&change));
        self
    }

    fn new(kind: RuleKind, limit: u64) -> Self {
        Self::of(Rule::new(kind, Some(limit)))
    }

    pub(super) fn of(rule: Rule) -> Self {
        Self { rules: smallvec::smallvec![rule], mistake: None }
    }

    /// The first rule that cannot be enforced, and why.
    pub(super) fn fault(&self, allows_zero: bool) -> Option<(usize, &'static str)> {
        let fault = |(index, rule): (usize, &Rule)| {
            let is_repeated =
                self.rules[..index].iter().any(|it| it.kind.seconds() == rule.kind.seconds());
            let reason = match () {
                () if rule.refuses_all(&self.rules) && !allows_zero => {
                    "a limit of 0 would refuse every request; make it at least 1"
                }
                () if is_repeated => {
                    "a window of this length is already limited; remove one of them"
                }
                () if index >= MAX_WINDOWS => "a limit has at most 8 parts",
                () => rule.fault()?,
            };
            Some((index, reason))
        };
        self.mistake
            .map(|reason| (0, reason))
            .or_else(|| self.rules.iter().enumerate().find_map(fault))
    }

    /// Its rules, if they can be enforced. A limit that comes with a request may be 0, and then refuses.
    pub(crate) fn checked(&self, allows_zero: bool) -> Result<&[Rule], ConfigError> {
        let Some((index, reason)) = self.fault(allows_zero) else { return Ok(&self.rules) };
        let part = self.rules.get(index).map_or_else(|| self.to_string(), Rule::to_string);
        Err(ParseLimitError::new(&part, reason).into())
    }

    /// For a limit that has been checked.
    pub(crate) fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub(crate) fn into_rules(self) -> Result<Vec<Rule>, ConfigError> {
        self.checked(false).map(<[Rule]>::to_vec)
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
