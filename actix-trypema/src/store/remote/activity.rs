//! Whether a store is in use. One that is not is left in peace, as hosts bill by the command.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

/// For how long after its last use a store is polled, and its connections are tested.
pub const AWAKE_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Activity {
    was_used: AtomicBool,
    is_asleep: AtomicBool,
}

impl Activity {
    pub fn note_use(&self) {
        // Threads would contend for a flag that each of them writes.
        if !self.was_used.load(Relaxed) {
            self.was_used.store(true, Relaxed);
        }
    }

    /// Whether it has been used since this was last called.
    pub(super) fn take_use(&self) -> bool {
        self.was_used.swap(false, Relaxed)
    }

    /// While it is, this process's copy of the controls may be outdated.
    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(Relaxed)
    }

    pub fn set_asleep(&self, is_asleep: bool) {
        self.is_asleep.store(is_asleep, Relaxed);
    }
}
