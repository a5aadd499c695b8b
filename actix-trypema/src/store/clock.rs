//! A clock for what is checked on every request. It takes half the time of `Instant::now`.

use std::{sync::LazyLock, time::Duration};

static CLOCK: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);

/// Nanoseconds since some time in the past.
#[inline]
pub(super) fn now() -> u64 {
    let clock = &*CLOCK;
    clock.delta_as_nanos(0, clock.raw())
}

#[inline]
pub(super) fn nanos(length: Duration) -> u64 {
    length.as_secs() * 1_000_000_000 + u64::from(length.subsec_nanos())
}
