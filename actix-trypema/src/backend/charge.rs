//! What is asked of a backend, and what it answers.

use std::time::Duration;

use trypema::{RateLimit, WindowSize};

use crate::stored_key::StoredKey;

/// The four `per_*` options, and `limit` with `window`.
pub const MAX_WINDOWS: usize = 5;

/// Trypema and Redis's Lua keep limits in floats, and a cost near `u64::MAX` wraps Trypema's
/// counters. Up to here both are exact, so limits and costs saturate here.
const MAX_COUNT: u64 = 999_999_999_999_999;

/// One request's claim on its client's budget.
#[derive(Clone, Copy)]
pub struct Charge {
    pub(crate) key: StoredKey,
    pub(crate) cost: u64,
    /// Whether an admission must fill in [`Quota::used`], which costs a read.
    pub(crate) wants_usage: bool,
    quotas: [Quota; MAX_WINDOWS],
    windows: u8,
}

impl Charge {
    pub(crate) fn new(key: StoredKey, quotas: &[Quota]) -> Self {
        let mut charge =
            Self { key, cost: 0, wants_usage: false, quotas: Default::default(), windows: 0 };
        for (slot, quota) in charge.quotas.iter_mut().zip(quotas) {
            *slot = *quota;
            charge.windows += 1;
        }
        charge
    }

    pub(crate) fn quotas(&self) -> &[Quota] {
        &self.quotas[..usize::from(self.windows)]
    }

    pub(crate) fn quotas_mut(&mut self) -> &mut [Quota] {
        self.parts().1
    }

    pub(crate) fn parts(&mut self) -> (&StoredKey, &mut [Quota]) {
        (&self.key, &mut self.quotas[..usize::from(self.windows)])
    }

    /// The cost, as backends count it.
    pub(super) fn amount(&self) -> u64 {
        self.cost.min(MAX_COUNT)
    }

    /// The one quota to show where there is room for only one.
    pub(crate) fn lowest(&self) -> &Quota {
        let lowest = self.quotas().iter().min_by_key(|quota| (quota.limit, quota.remaining()));
        lowest.unwrap_or(&self.quotas[0])
    }
}

/// A client's limit in one window.
#[derive(Clone, Copy, Default)]
pub struct Quota {
    /// In seconds.
    pub window: u64,
    pub limit: u64,
    pub used: u64,
}

impl Quota {
    pub(crate) fn remaining(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    /// The limit, as backends and Structured Field integers hold it.
    pub(crate) fn capacity(&self) -> u64 {
        self.limit.min(MAX_COUNT)
    }

    /// Trypema multiplies the rate by the window and cuts the product down, so `123.0 / 60.0` would
    /// admit 122. The margin outweighs the rounding, and stays below one request.
    #[expect(clippy::cast_precision_loss, reason = "both are below 2^53")]
    pub(super) fn rate(&self) -> RateLimit {
        let capacity = self.capacity() as f64;
        let margin = (capacity * 2.0 * f64::EPSILON).max(0.001);
        RateLimit::per_second((capacity + margin) / self.window as f64).unwrap_or(RateLimit::max())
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

#[derive(Clone, Copy)]
pub enum Verdict {
    /// The factor is set once the suppressed strategy is past its limit.
    Admitted {
        factor: Option<f64>,
    },
    Refused(Refusal),
}

#[derive(Clone, Copy, Default)]
pub struct Refusal {
    /// Which of the charge's quotas refused.
    pub quota: usize,
    /// After this long, that quota admits the same cost.
    pub wait: Option<Duration>,
    pub remaining_after_waiting: Option<u64>,
    pub factor: Option<f64>,
}
