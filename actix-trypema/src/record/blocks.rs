//! The block of `block_for`, which holds only for limiters with that option, and the manual one.
//!
//! A window may stay full after its block ends. The client is told the later of the two times, and
//! until then no refusal starts another block, so retries never move that time.

use std::time::Duration;

use super::{
    open::OpenRecord,
    outcome::Refusal,
    series::{Kind, SeriesId},
};
use crate::clock::{Nanos, nanos};

const BLOCK: SeriesId = Kind::BLOCK.of(0);
const MANUAL_BLOCK: SeriesId = Kind::MANUAL_BLOCK.of(0);

/// What is left of a client's blocks, and of the wait that it is told.
#[derive(Clone, Copy)]
pub struct Blocked {
    left: Nanos,
    wait: Nanos,
}

impl Blocked {
    pub fn of(open: &OpenRecord<'_>, with_block_for: bool) -> Option<Self> {
        let now = open.now.steady;
        let blocks = [open.live(BLOCK).filter(|_| with_block_for), open.live(MANUAL_BLOCK)];
        let in_force = blocks.into_iter().flatten().filter(|it| it.expires - now > it.amount);
        in_force
            .map(|it| Self { left: it.expires - it.amount - now, wait: it.expires - now })
            .reduce(|a, b| Self { left: a.left.max(b.left), wait: a.wait.max(b.wait) })
    }

    /// The refusal, made to last as long as the blocks do.
    pub fn extend(self, refusal: Refusal) -> Refusal {
        Refusal {
            wait: refusal.wait.max(Some(Duration::from_nanos(self.wait))),
            blocked_for: Some(Duration::from_nanos(self.left)),
            is_provisional: false,
            ..refusal
        }
    }
}

/// For a client that must wait that long for room. Returns whether a block was due.
pub fn start_if_due(open: &mut OpenRecord<'_>, length: Duration, wait: Duration) -> bool {
    let is_due = open.live(BLOCK).is_none();
    if is_due {
        let expires = open.now.steady + nanos(length.max(wait));
        open.put(BLOCK, expires, nanos(wait.saturating_sub(length)));
    }
    is_due
}

pub fn start_manual(open: &mut OpenRecord<'_>, length: Nanos) {
    open.put(MANUAL_BLOCK, open.now.steady + length, 0);
}
