//! The meter without the feature `metrics`: it measures nothing, and costs nothing.
#![expect(clippy::unused_self, reason = "it mirrors the real meter")]

use crate::store::{Store, Terms};

pub(super) struct Meter;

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

    pub fn decided(&self, _: bool) {}

    pub fn evicted(&self) {}

    pub fn bypassed(&self) {}

    pub fn answered(&self, _: Stopwatch, _: &dyn Store) {}

    pub fn failed(&self, _: &dyn Store) {}
}
