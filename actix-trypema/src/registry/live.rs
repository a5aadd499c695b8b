//! How many registries there are, apart from the implicit one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static ON_REDIS: AtomicUsize = AtomicUsize::new(0);

/// Counts a registry for as long as it lives.
pub(super) struct Counted {
    is_on_redis: bool,
}

impl Counted {
    pub fn new(is_on_redis: bool) -> Self {
        LIVE.fetch_add(1, Relaxed);
        ON_REDIS.fetch_add(is_on_redis.into(), Relaxed);
        Self { is_on_redis }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Relaxed);
        ON_REDIS.fetch_sub(self.is_on_redis.into(), Relaxed);
    }
}

pub(super) fn count() -> usize {
    LIVE.load(Relaxed)
}

pub(super) fn any_on_redis() -> bool {
    ON_REDIS.load(Relaxed) > 0
}
