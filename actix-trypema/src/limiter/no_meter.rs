//! The meter without the feature `metrics`: it measures nothing, and costs nothing.
#![expect(clippy::unused_self, reason = "it mirrors the real meter")]

use super::reason::Reason;
use crate::store::{Standing, Store, Terms};

pub(super) struct Meter;

pub(super) struct Waiter;

#[derive(Clone, Copy)]
pub(super) struct Stopwatch;

impl Stopwatch {
    pub fn start() -> Self {
        Self
    }
}

impl Meter {
    pub fn new(_: &Terms, _: &dyn Store) -> Self {
        Self
    }

    pub fn admitted(&self, _: Stopwatch) {}

    #[inline]
    pub fn leased(&self, spend: impl FnOnce() -> Option<Standing>) -> Option<Standing> {
        spend()
    }

    pub fn rejected(&self, _: Reason) {}

    pub fn waiter(&self) -> Waiter {
        Waiter
    }

    pub fn evicted(&self) {}

    pub fn bypassed(&self) {}

    pub fn answered(&self, _: Stopwatch, _: &dyn Store) {}

    pub fn failed(&self, _: &dyn Store) {}
}
