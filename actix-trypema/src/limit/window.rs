use std::time::Duration;

use trypema::{RateLimit, WindowSize};

/// Trypema and Redis's Lua keep limits in floats, and a cost near `u64::MAX` wraps Trypema's
/// counters. Up to here both are exact, so limits and costs saturate here.
pub const MAX_COUNT: u64 = 999_999_999_999_999;

/// The time over which a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Window {
    pub(crate) seconds: u64,
}

impl Window {
    /// Any stretch of this many seconds.
    #[must_use]
    pub const fn sliding(seconds: u64) -> Self {
        Self { seconds }
    }

    pub(crate) fn length(self) -> Duration {
        Duration::from_secs(self.seconds)
    }
}

/// A limit and its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// The window.
    pub window: Window,
    /// `None` where each request brings its own.
    pub limit: Option<u64>,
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
