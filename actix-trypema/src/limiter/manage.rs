//! Reading and changing one client, outside any request.

use std::time::Duration;

use super::spend::Limiter;
use crate::{
    error::BackendFailure,
    key::StoredKey,
    limit::{MAX_COUNT, Quota, Rate},
    store::Command,
};

/// A client's standing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// One entry a window, shortest first.
    pub windows: Vec<WindowUsage>,
    /// What is left of a `block_for`.
    pub blocked_for: Option<Duration>,
}

/// A client's standing in one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowUsage {
    /// The window.
    pub window: Duration,
    /// The cost admitted in it.
    pub used: u64,
    /// The limit in force, or `None` where each request brings its own.
    pub limit: Option<u64>,
    /// Whether that limit is the client's own.
    pub overridden: bool,
}

impl Limiter {
    pub async fn usage(&self, key: StoredKey) -> Result<Usage, BackendFailure> {
        let standing = self.counters.get().backend.manage(key, Command::Read).await?;
        let window = |quota: &Quota| WindowUsage {
            window: quota.window.length(),
            used: quota.used,
            limit: quota.limit,
            overridden: quota.is_overridden,
        };
        Ok(Usage {
            windows: standing.quotas.iter().map(window).collect(),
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
            counters.plan.rates.iter().find(|it| it.window.seconds == seconds)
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
