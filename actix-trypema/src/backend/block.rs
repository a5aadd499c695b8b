use std::time::Duration;

use super::{Charge, Refusal};

/// What is left of a `block_for`.
///
/// The window may stay full after the block ends. The client is told the later of the two times,
/// and until then no refusal starts another block, so retries never move that time.
#[derive(Clone, Copy)]
pub(super) struct Block {
    /// Until the time that the client was told.
    pub wait: Duration,
    /// The last part of the wait, in which only the windows refuse.
    pub tail: Duration,
}

impl Block {
    pub fn after(refusal: &Refusal, charge: &Charge, length: Duration) -> Self {
        // Suppression names no wait, but a whole window without admissions always ends it.
        let window = Duration::from_secs(charge.quotas()[refusal.quota].window);
        let tail = refusal.wait.unwrap_or(window).saturating_sub(length);
        Self { wait: length + tail, tail }
    }

    /// For how much longer every request is refused.
    pub fn left(self) -> Option<Duration> {
        self.wait.checked_sub(self.tail).filter(|left| !left.is_zero())
    }

    pub fn extend(self, refusal: Refusal) -> Refusal {
        Refusal { wait: refusal.wait.max(Some(self.wait)), ..refusal }
    }
}
