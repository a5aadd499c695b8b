//! A token bucket, as the time at which it is full again. That is the generic cell rate algorithm.

use crate::{
    clock::{Nanos, nanos},
    error::MAX_DURATION,
};

#[derive(Clone, Copy, Default)]
pub(super) struct Bucket {
    pub full_at: Nanos,
    /// In which it gains one token.
    pub interval: Nanos,
}

impl Bucket {
    /// The tokens that it lacks. One that has partly refilled is still missing.
    #[inline]
    pub fn missing(self, now: Nanos) -> u64 {
        self.full_at.saturating_sub(now).div_ceil(self.interval.max(1))
    }

    /// Until it has gained that many more tokens.
    pub fn time_to_gain(self, now: Nanos, tokens: u64) -> Nanos {
        let until_full = i128::from(self.full_at.saturating_sub(now));
        let beyond =
            (i128::from(tokens) - i128::from(self.missing(now))) * i128::from(self.interval);
        Nanos::try_from(until_full + beyond).unwrap_or(Nanos::MAX).min(nanos(MAX_DURATION))
    }

    /// It lacks as many tokens as before, and refills at the new pace.
    #[inline]
    pub fn set_interval(&mut self, now: Nanos, interval: Nanos) {
        if interval != self.interval && self.full_at > now {
            let scaled =
                u128::from(self.full_at - now) * u128::from(interval) / u128::from(self.interval);
            self.full_at =
                now + Nanos::try_from(scaled).unwrap_or(Nanos::MAX).min(nanos(MAX_DURATION));
        }
        self.interval = interval;
    }

    /// Whether or not it has them.
    #[inline]
    pub fn take(&mut self, now: Nanos, tokens: u64) {
        let owed =
            self.full_at.saturating_sub(now).saturating_add(tokens.saturating_mul(self.interval));
        self.full_at = now + owed.min(nanos(MAX_DURATION));
    }

    pub fn put_back(&mut self, tokens: u64) {
        self.full_at = self.full_at.saturating_sub(tokens.saturating_mul(self.interval));
    }
}
