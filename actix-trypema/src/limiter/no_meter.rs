//! The meter without the feature `metrics`: it measures nothing, and costs nothing.
#![expect(clippy::unused_self, reason = "it mirrors the real meter")]

use super::reason::Reason;
use crate::{record::Terms, store::Store};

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

    pub fn admitted(&self, _: Stopwatch, _: bool, _: &dyn Store) {}

    pub fn admitted_by_policy(&self) {}

    pub fn rejected(&self, _: Reason) {}

    pub fn waiter(&self) -> Waiter {
        Waiter
    }

    pub fn bypassed(&self) {}

    pub fn answered(&self, _: Stopwatch, _: bool, _: &dyn Store) {}

    pub fn failed(&self, _: &dyn Store) {}
}
