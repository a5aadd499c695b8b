//! How many registries there are, apart from the implicit one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static SHARED: AtomicUsize = AtomicUsize::new(0);

/// Counts a registry for as long as it lives.
pub(super) struct Counted {
    is_shared: bool,
}

impl Counted {
    pub fn new(is_shared: bool) -> Self {
        LIVE.fetch_add(1, Relaxed);
        SHARED.fetch_add(is_shared.into(), Relaxed);
        Self { is_shared }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Relaxed);
        SHARED.fetch_sub(self.is_shared.into(), Relaxed);
    }
}

pub(super) fn count() -> usize {
    LIVE.load(Relaxed)
}

pub(super) fn any_is_shared() -> bool {
    SHARED.load(Relaxed) > 0
}
