//! The meter without the feature `metrics`: it measures nothing, and costs nothing.
#![expect(clippy::unused_self, reason = "it mirrors the real meter")]

use super::{Policy, conclude::Tally};
use crate::backend::Counter;

pub(super) struct Meter;

#[derive(Clone, Copy)]
pub(super) struct Stopwatch;

impl Stopwatch {
    pub fn start() -> Self {
        Self
    }
}

impl Meter {
    pub fn new(_: &Policy) -> Self {
        Self
    }

    pub fn tally(&self, _: Tally) {}

    pub fn answered(&self, _: Stopwatch, _: &dyn Counter) {}

    pub fn failed(&self, _: &dyn Counter) {}
}
