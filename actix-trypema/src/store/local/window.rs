//! One window of one limiter. Only this module calls Trypema. Callers hold the key's stripe.

use std::{sync::Arc, time::Duration};

use trypema::{
    HistoryPreservation, RateLimit, RateLimitComparator, RateLimitDecision,
    local::LocalRateLimiterProvider,
};

use crate::{
    key::KeyText,
    limit::{MAX_COUNT, Quota, Strategy},
};

pub(super) struct LocalWindow {
    pub provider: Arc<LocalRateLimiterProvider>,
    pub strategy: Strategy,
    pub hard_limit_factor: f64,
    pub lease_lifetime: Duration,
}

impl LocalWindow {
    /// The admitted cost in the window. Reading also drops expired buckets.
    #[inline]
    pub fn used(&self, key: &KeyText) -> u64 {
        match self.strategy {
            Strategy::Absolute => self.provider.absolute().get(key.as_str()),
            Strategy::Suppressed => {
                let counts = self.provider.suppressed().get(key.as_str());
                counts.total.saturating_sub(counts.total_declined)
            }
        }
    }

    /// Counts the cost, whatever the limit.
    #[inline]
    pub fn add(&self, key: &KeyText, quota: &Quota, cost: u64) {
        let rate = rate(quota, quota.capacity());
        if self.strategy == Strategy::Suppressed {
            return self.add_suppressed(key, quota, cost);
        }
        // A key keeps the first limit that Trypema saw for it, which may be lower.
        let limiter = self.provider.absolute();
        if limiter.inc(key.as_str(), &rate, cost) != RateLimitDecision::Allowed {
            limiter.set_rate_limit(key.as_str(), &RateLimit::max());
            limiter.inc(key.as_str(), &rate, cost);
            limiter.set_rate_limit(key.as_str(), &rate);
        }
    }

    #[inline(never)]
    fn add_suppressed(&self, key: &KeyText, quota: &Quota, cost: u64) {
        let limiter = self.provider.suppressed();
        let is_within = quota.used + cost < quota.capacity();
        // A read caches the suppression factor, and a 0 from below the limit would let a burst run
        // on to the hard limit. Changing the limit, as here, clears that cache.
        let rate = rate(quota, if is_within { quota.capacity() } else { 2 * MAX_COUNT });
        limiter.set_rate_limit(key.as_str(), &rate);
        limiter.inc(key.as_str(), &rate, cost);
    }

    /// Lets Trypema admit or shed a cost that is past the limit. Returns whether it was admitted,
    /// and the share being shed.
    pub fn offer(&self, key: &KeyText, quota: &Quota, cost: u64) -> (bool, Option<f64>) {
        let (limiter, rate) = (self.provider.suppressed(), rate(quota, quota.capacity()));
        // Shed requests are counted too, so enough huge ones would wrap the total.
        if cost > u64::from(u32::MAX) && limiter.get(key.as_str()).total > u64::MAX / 4 {
            return (false, Some(1.0));
        }
        limiter.set_rate_limit(key.as_str(), &rate);
        let (is_allowed, factor) = match limiter.inc(key.as_str(), &rate, cost) {
            RateLimitDecision::Suppressed { suppression_factor, is_allowed, .. } => {
                (is_allowed, Some(suppression_factor))
            }
            _ => (true, None),
        };
        // This cost crossed the limit, so the factor of 0 that it saw holds for no other.
        if quota.used < quota.capacity() {
            limiter.set_rate_limit(key.as_str(), &RateLimit::max());
        }
        (is_allowed, factor)
    }

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_precision_loss,
        clippy::cast_sign_loss,
        reason = "Trypema cuts the hard limit down in the same way"
    )]
    pub fn hard_limit(&self, quota: &Quota) -> u64 {
        let per_second = rate(quota, quota.capacity()).as_per_second();
        (per_second * self.hard_limit_factor * quota.window.seconds as f64) as u64
    }

    /// How long until the oldest bucket expires, and what is in it.
    pub fn oldest(&self, key: &KeyText, quota: &Quota) -> Option<(Duration, u64)> {
        if self.strategy == Strategy::Suppressed || quota.window.is_calendar() {
            return None;
        }
        // Trypema tells of it only in a refusal, so bring one about.
        let limiter = self.provider.absolute();
        let before = limiter.set_rate_limit(key.as_str(), &rate(quota, 0))?;
        let decision = limiter.is_allowed(key.as_str());
        limiter.set_rate_limit(key.as_str(), &before);
        match decision {
            RateLimitDecision::Rejected { retry_after, remaining_after_waiting, .. } => {
                Some((retry_after, remaining_after_waiting))
            }
            _ => None,
        }
    }

    /// Takes `amount` out of the client's newest bucket.
    pub fn take_back(&self, key: &KeyText, quota: &Quota, amount: u64) {
        let (limiter, rate) = (self.provider.absolute(), rate(quota, quota.capacity()));
        loop {
            let used = limiter.get(key.as_str());
            let (unchanged, rest) = (RateLimitComparator::Eq(used), used.saturating_sub(amount));
            let keep = HistoryPreservation::PreserveOldest;
            // It misses only when a bucket expired between the two calls.
            if limiter.set_if_preserve_history(key.as_str(), &rate, unchanged, rest, keep).matched {
                return;
            }
        }
    }

    pub fn forget(&self, key: &KeyText) {
        match self.strategy {
            Strategy::Absolute => self.provider.absolute().delete(key.as_str()),
            Strategy::Suppressed => self.provider.suppressed().delete(key.as_str()),
        };
    }
}

/// Trypema multiplies the rate by the window and cuts the product down, so `123.0 / 60.0` would
/// admit 122. The margin outweighs the rounding, and stays below one request.
#[inline]
#[expect(clippy::cast_precision_loss, reason = "both are below 2^53")]
fn rate(quota: &Quota, limit: u64) -> RateLimit {
    let margin = (limit as f64 * 2.0 * f64::EPSILON).max(0.001);
    let per_second = (limit as f64 + margin) / quota.window.seconds as f64;
    RateLimit::per_second(per_second).unwrap_or(RateLimit::max())
}
