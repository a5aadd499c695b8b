//! How many registries there are, apart from the implicit one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE: AtomicUsize = AtomicUsize::new(0);

/// Counts a registry for as long as it lives.
pub(super) struct Counted(());

impl Counted {
    pub fn new() -> Self {
        LIVE.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Relaxed);
    }
}

#[inline]
pub(super) fn count() -> usize {
    LIVE.load(Relaxed)
}
