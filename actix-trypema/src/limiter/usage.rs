use std::time::Duration;

use crate::{
    limit::RuleKind,
    record::{Outcome, Quota},
};

/// A client's standing. With the feature `serde` it is `Serialize`, with times in whole seconds:
///
/// ```json
/// {"windows":[{"window_seconds":60,"calendar":false,"used":2,"limit":5,"remaining":3,"overridden":false,
///   "frees_in_seconds":17}],"running":null,"blocked_for_seconds":null,"credit":0}
/// ```
///
/// ```
/// async fn is_blocked(client: &actix_trypema::Client) -> bool {
///     client.usage().await.is_ok_and(|usage| usage.blocked_for.is_some())
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// One entry a window, shortest first.
    pub windows: Vec<WindowUsage>,
    /// How many of its requests are running, where the namespace limits that.
    pub running: Option<u64>,
    /// What is left of a block, be it from `block_for` or [`Client::block`](crate::Client::block).
    #[cfg_attr(
        feature = "serde",
        serde(rename = "blocked_for_seconds", serialize_with = "seconds")
    )]
    pub blocked_for: Option<Duration>,
    /// What is left of its [credit](crate::Client::grant). In a request's
    /// [`RateLimitInfo`](crate::RateLimitInfo), it is read only under a calendar window.
    pub credit: u64,
}

/// A client's standing in one window.
///
/// ```
/// fn is_full(window: &actix_trypema::WindowUsage) -> bool {
///     window.remaining == Some(0)
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct WindowUsage {
    /// The window. A calendar month is given as 30 days, and a year as 365.
    #[cfg_attr(feature = "serde", serde(rename = "window_seconds", serialize_with = "seconds"))]
    pub window: Duration,
    /// Whether the window follows the calendar.
    pub calendar: bool,
    /// The cost admitted in it, with what credit has paid.
    pub used: u64,
    /// For a calendar month, the total of the month before.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub previous: Option<u64>,
    /// The limit in force, or `None` where there is none or each request brings its own. For a token
    /// bucket it is the size, and `used` is how many tokens are missing.
    pub limit: Option<u64>,
    /// What is left of that limit, with the client's credit.
    pub remaining: Option<u64>,
    /// For a token bucket, how many tokens it gains in the window.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub refill: Option<u64>,
    /// Whether that limit is the client's own.
    pub overridden: bool,
    /// Until some of what is used is free again, or `None` if nothing is used.
    #[cfg_attr(feature = "serde", serde(rename = "frees_in_seconds", serialize_with = "seconds"))]
    pub frees_in: Option<Duration>,
}

#[cfg(feature = "serde")]
fn seconds<S: serde::Serializer>(
    length: &(impl Copy + Into<Option<Duration>>),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&(*length).into().map(crate::clock::whole_seconds), serializer)
}

impl Usage {
    pub(crate) fn of(outcome: &Outcome) -> Self {
        let mut usage = Self::default();
        usage.add(outcome);
        usage
    }

    /// Adds what one of the client's limiters says. Those that share the budget each report it.
    pub(crate) fn add(&mut self, outcome: &Outcome) {
        let stored = outcome.details.iter().flat_map(|details| &details.stored);
        for quota in outcome.quotas().iter().chain(stored) {
            if quota.rule.kind.is_window() {
                self.windows.push(WindowUsage::of(quota));
            } else {
                self.running = self.running.max(Some(quota.used));
            }
        }
        self.windows.sort_by_key(|usage| usage.window);
        self.windows.dedup_by_key(|usage| usage.window);
        self.credit = self.credit.max(outcome.details.as_ref().map_or(0, |details| details.credit));
        self.blocked_for = self.blocked_for.max(outcome.refusal().and_then(|it| it.blocked_for));
    }
}

impl WindowUsage {
    fn of(quota: &Quota) -> Self {
        let limit = quota.limit().filter(|_| !quota.rule.is_given || quota.is_overridden);
        Self {
            window: quota.rule.kind.length(),
            calendar: quota.rule.kind.is_calendar(),
            frees_in: quota.frees_in().filter(|_| quota.used > 0),
            used: quota.used,
            previous: matches!(quota.rule.kind, RuleKind::Month(_))
                .then_some(quota.balance.previous),
            limit,
            remaining: limit.map(|_| quota.remaining()),
            refill: quota.refill(),
            overridden: quota.is_overridden,
        }
    }
}
