//! A client's buckets in one of Trypema's windows. No other module calls Trypema.
//!
//! Trypema checks and adds in separate steps, so callers hold the lock of the client's record.

use std::sync::{Arc, OnceLock};

use trypema::{
    HistoryPreservation::PreserveNewest, RateLimit, RateLimitComparator, RateLimitDecision,
    RateLimiterBuilder, WindowSize, local::LocalRateLimiterProvider,
};

use crate::{
    clock::{Nanos, nanos},
    key::KeyText,
    limit::MAX_COUNT,
    store::settings::Settings,
};

/// A provider for each window in use, as a list that grows without a lock.
#[derive(Default)]
pub(super) struct Providers(OnceLock<Box<(u32, Arc<LocalRateLimiterProvider>, Self)>>);

impl Providers {
    #[inline]
    pub fn get(&self, settings: &Settings, seconds: u32) -> &Arc<LocalRateLimiterProvider> {
        // The table's sweep deletes idle clients, so no provider needs a thread for that.
        let build = || {
            let builder = settings.provider(WindowSize::seconds_or_panic(seconds.into()));
            let provider = builder.cleanup_enabled(false).build();
            Box::new((seconds, provider.expect("the settings were checked"), Self::default()))
        };
        let mut list = self;
        loop {
            let (window, provider, rest) = &**list.0.get_or_init(build);
            if *window == seconds {
                return provider;
            }
            list = rest;
        }
    }
}

pub(super) struct Series<'a> {
    pub provider: &'a LocalRateLimiterProvider,
    pub key: KeyText,
    pub seconds: u32,
}

/// The absolute strategy.
impl Series<'_> {
    /// Reading also drops expired buckets.
    pub fn total(&self) -> u64 {
        self.provider.absolute().get(self.key.as_str())
    }

    /// Starts a bucket with the cost, whatever the limit.
    #[inline]
    pub fn start_bucket(&self, limit: u64, cost: u64) {
        let (limiter, key, rate) = (self.provider.absolute(), self.key.as_str(), self.rate(limit));
        // A key keeps the first limit that Trypema saw for it, which may be lower.
        if limiter.inc(key, &rate, cost) != RateLimitDecision::Allowed {
            limiter.set_rate_limit(key, &RateLimit::max());
            limiter.inc(key, &rate, cost);
            limiter.set_rate_limit(key, &rate);
        }
    }

    /// Adds to the newest bucket unless that has expired, and returns the new total. `total` is the
    /// total as it was last read.
    pub fn add_to_newest(&self, mut total: u64, amount: u64) -> u64 {
        while total > 0 {
            match self.replace_total(total, total + amount) {
                Ok(()) => return total + amount,
                Err(found) => total = found,
            }
        }
        0
    }

    /// Removes the oldest bucket, which holds `amount`. Fails if a bucket has expired since `total`
    /// was read.
    pub fn remove_oldest(&self, total: u64, amount: u64) -> bool {
        self.replace_total(total, total.saturating_sub(amount)).is_ok()
    }

    /// How long until the oldest bucket expires, and what is in it.
    pub fn oldest(&self) -> Option<(Nanos, u64)> {
        // Trypema tells of it only in a refusal, so bring one about.
        let (limiter, key) = (self.provider.absolute(), self.key.as_str());
        let limit = limiter.set_rate_limit(key, &self.rate(0))?;
        let decision = limiter.is_allowed(key);
        limiter.set_rate_limit(key, &limit);
        match decision {
            RateLimitDecision::Rejected {
                retry_after, remaining_after_waiting: amount, ..
            } => (amount > 0).then(|| (nanos(retry_after), amount)),
            _ => None,
        }
    }

    /// A higher total adds to the newest bucket, and a lower one takes from the oldest. The error is
    /// the total that was found in place of `old`.
    fn replace_total(&self, old: u64, new: u64) -> Result<(), u64> {
        let (limiter, key) = (self.provider.absolute(), self.key.as_str());
        // The call below must name a limit, and this is the only way to read the key's own.
        let limit = limiter.set_rate_limit(key, &RateLimit::max()).ok_or(0_u64)?;
        let unchanged = RateLimitComparator::Eq(old);
        let outcome = limiter.set_if_preserve_history(key, &limit, unchanged, new, PreserveNewest);
        if !outcome.matched {
            limiter.set_rate_limit(key, &limit);
            return Err(outcome.previous_total);
        }
        Ok(())
    }

    pub fn delete(&self) {
        self.provider.absolute().delete(self.key.as_str());
    }

    /// Trypema multiplies the rate by the window and cuts the product down, so `123.0 / 60.0` would
    /// admit 122. The margin outweighs the rounding, and stays below one request.
    #[inline]
    #[expect(clippy::cast_precision_loss, reason = "the limit is below 2^53")]
    fn rate(&self, limit: u64) -> RateLimit {
        let margin = (limit as f64 * 2.0 * f64::EPSILON).max(0.001);
        let per_second = (limit as f64 + margin) / f64::from(self.seconds);
        RateLimit::per_second(per_second).unwrap_or(RateLimit::max())
    }
}

/// The suppressed strategy.
impl Series<'_> {
    /// The cost that was not shed.
    pub fn admitted(&self) -> u64 {
        let counts = self.provider.suppressed().get(self.key.as_str());
        counts.total.saturating_sub(counts.total_declined)
    }

    /// Counts the cost without any chance of shedding it. `used` is what was admitted before.
    pub fn admit(&self, limit: u64, used: u64, cost: u64) {
        let (limiter, key) = (self.provider.suppressed(), self.key.as_str());
        // A read caches the suppression factor, and a 0 from below the limit would let a burst run
        // on to the hard limit. Changing the limit, as here, clears that cache.
        let rate = self.rate(if used + cost < limit { limit } else { 2 * MAX_COUNT });
        limiter.set_rate_limit(key, &rate);
        limiter.inc(key, &rate, cost);
    }

    /// Lets Trypema admit or shed a cost that is past the limit. Returns whether it was admitted,
    /// and the share being shed.
    pub fn offer(&self, limit: u64, used: u64, cost: u64) -> (bool, Option<f64>) {
        let (limiter, key, rate) =
            (self.provider.suppressed(), self.key.as_str(), self.rate(limit));
        // Shed requests are counted too, so enough huge ones would wrap the total.
        if cost > u64::from(u32::MAX) && limiter.get(key).total > u64::MAX / 4 {
            return (false, Some(1.0));
        }
        limiter.set_rate_limit(key, &rate);
        let (is_admitted, factor) = match limiter.inc(key, &rate, cost) {
            RateLimitDecision::Suppressed { suppression_factor, is_allowed, .. } => {
                (is_allowed, Some(suppression_factor))
            }
            _ => (true, None),
        };
        // This cost crossed the limit, so the factor of 0 that it saw holds for no other.
        if used < limit {
            limiter.set_rate_limit(key, &RateLimit::max());
        }
        (is_admitted, factor)
    }

    pub fn delete_suppressed(&self) {
        self.provider.suppressed().delete(self.key.as_str());
    }
}

/// The most that the suppressed strategy admits.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_precision_loss,
    clippy::cast_sign_loss,
    reason = "Trypema cuts the hard limit down in the same way"
)]
pub(super) fn hard_limit(settings: &Settings, limit: u64) -> u64 {
    ((limit as f64 + 0.001) * settings.hard_limit_factor.as_multiplier()) as u64
}
