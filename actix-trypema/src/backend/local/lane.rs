//! One window of one limiter, on Trypema's local provider. Callers hold the key's stripe.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use trypema::{
    HistoryPreservation, RateLimit, RateLimitComparator, RateLimitDecision,
    local::LocalRateLimiterProvider,
};

use crate::{
    Strategy,
    backend::{Quota, Refusal, Verdict, settings::Settings},
};

const ADMITTED: Verdict = Verdict::Admitted { factor: None };

pub(super) struct Lane {
    pub provider: Arc<LocalRateLimiterProvider>,
    pub settings: Settings,
    pub strategy: Strategy,
    /// The limit as written, and its rate, which is then not worked out for each request.
    pub usual: (u64, RateLimit),
    pub sole_limit: Arc<SoleLimit>,
}

impl Lane {
    /// The common case, in one call. Trypema only checks that the count is below the key's stored
    /// limit, which is right for a cost of 1 and a limit that has not changed.
    #[inline]
    pub fn spend(&self, key: &str, quota: &Quota, cost: u64) -> Verdict {
        let may_differ = !self.sole_limit.is(quota.capacity());
        if self.strategy == Strategy::Suppressed {
            return self.spend_suppressed(key, quota, cost, may_differ);
        }
        if cost == 1 && !may_differ {
            let rate = if quota.limit == self.usual.0 { self.usual.1 } else { quota.rate() };
            match self.provider.absolute().inc(key, &rate, 1) {
                RateLimitDecision::Rejected { retry_after, remaining_after_waiting, .. } => {
                    // With no wait left the bucket may have just expired; `get` is more precise.
                    if !retry_after.is_zero() {
                        return refuse(retry_after, remaining_after_waiting);
                    }
                }
                _ => return ADMITTED,
            }
        }
        self.spend_absolute(key, quota, cost, may_differ)
    }

    #[inline(never)]
    fn spend_absolute(&self, key: &str, quota: &Quota, cost: u64, may_differ: bool) -> Verdict {
        let limiter = self.provider.absolute();
        let rate = quota.rate();
        let used = limiter.get(key);
        if used + cost <= quota.capacity() {
            if may_differ {
                limiter.set_rate_limit(key, &rate);
            }
            limiter.inc(key, &rate, cost);
            return ADMITTED;
        }

        // Trypema tells of its oldest bucket only in a refusal, so bring one about.
        limiter.set_rate_limit(key, &Quota { limit: 0, ..*quota }.rate());
        let oldest = limiter.is_allowed(key);
        limiter.set_rate_limit(key, &rate);
        if let RateLimitDecision::Rejected { retry_after, remaining_after_waiting: freed, .. } =
            oldest
            && let room = (quota.capacity() + freed).saturating_sub(used)
            && room >= cost
        {
            return refuse(retry_after, room);
        }
        refuse(self.settings.length(), quota.limit)
    }

    #[inline(never)]
    fn spend_suppressed(&self, key: &str, quota: &Quota, cost: u64, may_differ: bool) -> Verdict {
        let limiter = self.provider.suppressed();
        let shed =
            |factor| Verdict::Refused(Refusal { factor: Some(factor), ..Refusal::default() });
        // Shed requests are counted too, so enough huge ones would wrap the total.
        if cost > u64::from(u32::MAX) && limiter.get(key).total > u64::MAX / 4 {
            return shed(1.0);
        }
        if may_differ {
            limiter.set_rate_limit(key, &quota.rate());
        }
        match limiter.inc(key, &quota.rate(), cost) {
            RateLimitDecision::Suppressed { suppression_factor, is_allowed: false, .. } => {
                shed(suppression_factor)
            }
            RateLimitDecision::Suppressed { suppression_factor, .. } => {
                Verdict::Admitted { factor: Some(suppression_factor) }
            }
            _ => ADMITTED,
        }
    }

    /// The admitted cost in the window. Reading also drops expired buckets.
    pub fn used(&self, key: &str) -> u64 {
        match self.strategy {
            Strategy::Absolute => self.provider.absolute().get(key),
            Strategy::Suppressed => {
                let counts = self.provider.suppressed().get(key);
                counts.total.saturating_sub(counts.total_declined)
            }
        }
    }

    /// [`used`](Self::used), right after an admission.
    pub fn used_after(&self, key: &str, quota: &Quota) -> u64 {
        let used = self.used(key);
        // A read caches the suppression factor, and a 0 from below the limit would let a burst run
        // on to the hard limit. Changing the limit clears that cache.
        if self.strategy == Strategy::Suppressed && used >= quota.capacity() {
            for limit in [0, quota.limit] {
                self.provider.suppressed().set_rate_limit(key, &Quota { limit, ..*quota }.rate());
            }
        }
        used
    }

    pub fn give_back(&self, key: &str, quota: &Quota, cost: u64, age: Duration) {
        // Once the charge may have expired, what would be given back is another request's.
        let window = self.settings.length();
        let bucket = Duration::from_millis(self.settings.bucket().as_milliseconds());
        if self.strategy == Strategy::Suppressed || age + bucket.min(window / 2) >= window {
            return;
        }
        let limiter = self.provider.absolute();
        loop {
            let used = limiter.get(key);
            let outcome = limiter.set_if_preserve_history(
                key,
                &quota.rate(),
                RateLimitComparator::Eq(used),
                used.saturating_sub(cost),
                HistoryPreservation::PreserveOldest,
            );
            // It misses only when a bucket expired between the two calls.
            if outcome.matched {
                return;
            }
        }
    }

    pub fn forget(&self, key: &str) {
        match self.strategy {
            Strategy::Absolute => self.provider.absolute().delete(key),
            Strategy::Suppressed => self.provider.suppressed().delete(key),
        };
    }
}

fn refuse(wait: Duration, room: u64) -> Verdict {
    Verdict::Refused(Refusal {
        wait: Some(wait),
        remaining_after_waiting: Some(room),
        ..Refusal::default()
    })
}

/// A key keeps the first limit that Trypema saw for it, and mending that costs a lookup. While a
/// namespace has only ever had one limit in a window, no key of it needs mending.
#[derive(Default)]
pub(super) struct SoleLimit(AtomicU64);

impl SoleLimit {
    const NONE_YET: u64 = 0;
    const SEVERAL: u64 = u64::MAX;

    #[inline]
    fn is(&self, limit: u64) -> bool {
        let note = |seen| match seen {
            Self::NONE_YET => Some(limit),
            Self::SEVERAL => None,
            _ => (seen != limit).then_some(Self::SEVERAL),
        };
        let (Ok(seen) | Err(seen)) = self.0.fetch_update(Relaxed, Relaxed, note);
        seen == limit || seen == Self::NONE_YET
    }
}
