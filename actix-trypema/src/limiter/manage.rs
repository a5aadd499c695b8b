//! Reading and changing one client, outside any request.

use std::time::Duration;

use super::spend::Limiter;
use crate::{
    error::BackendFailure,
    key::StoredKey,
    limit::{MAX_COUNT, Quota, Rate},
    store::Command,
};

/// A client's standing. With the feature `serde` it is `Serialize`, with times in whole seconds:
///
/// ```json
/// {"windows":[{"window_seconds":60,"calendar":false,"used":2,"limit":5,"overridden":false,
///   "frees_in_seconds":17}],"running":null,"blocked_for_seconds":null}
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
    /// What is left of a `block_for`.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "blocked_for_seconds", serialize_with = "seconds")
    )]
    pub blocked_for: Option<Duration>,
}

/// A client's standing in one window.
///
/// ```
/// fn left(window: &actix_trypema::WindowUsage) -> Option<u64> {
///     window.limit.map(|limit| limit.saturating_sub(window.used))
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct WindowUsage {
    /// The window. A calendar month is given as 30 days.
    #[cfg_attr(feature = "serde", serde(rename = "window_seconds", serialize_with = "seconds"))]
    pub window: Duration,
    /// Whether the window follows the calendar in UTC.
    pub calendar: bool,
    /// The cost admitted in it.
    pub used: u64,
    /// The limit in force, or `None` where each request brings its own.
    pub limit: Option<u64>,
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
    serde::Serialize::serialize(&(*length).into().map(crate::limit::whole_seconds), serializer)
}

impl Limiter {
    pub async fn usage(&self, key: StoredKey) -> Result<Usage, BackendFailure> {
        let standing = self.counters.get().backend.manage(key, Command::Read).await?;
        let window = |quota: &Quota| WindowUsage {
            window: quota.window.length(),
            calendar: quota.window.is_calendar(),
            frees_in: quota.frees_in.filter(|_| quota.used > 0),
            used: quota.used,
            limit: quota.limit,
            overridden: quota.is_overridden,
        };
        let (slots, rates): (Vec<&Quota>, Vec<&Quota>) =
            standing.quotas.iter().partition(|it| it.window.is_concurrent());
        Ok(Usage {
            windows: rates.into_iter().map(window).collect(),
            running: slots.first().map(|slots| slots.used),
            blocked_for: standing.refusal().and_then(|refusal| refusal.blocked_for),
        })
    }

    pub async fn reset(&self, key: StoredKey) -> Result<(), BackendFailure> {
        let counters = self.counters.get();
        for counter in counters.fallback.iter().chain([&counters.backend]) {
            counter.manage(key, Command::Reset).await?;
        }
        Ok(())
    }

    /// Returns whether the limiter has a window of that length.
    pub async fn set_override(
        &self,
        key: StoredKey,
        seconds: u64,
        limit: u64,
    ) -> Result<bool, BackendFailure> {
        let counters = self.counters.get();
        let Some(&Rate { window, .. }) =
            counters.plan.timed_rates().find(|it| it.window.seconds == seconds)
        else {
            return Ok(false);
        };
        let command = Command::Override { window, limit: limit.min(MAX_COUNT) };
        counters.backend.manage(key, command).await.map(|_| true)
    }

    pub async fn clear_overrides(&self, key: StoredKey) -> Result<(), BackendFailure> {
        self.counters.get().backend.manage(key, Command::ClearOverrides).await.map(drop)
    }
}
