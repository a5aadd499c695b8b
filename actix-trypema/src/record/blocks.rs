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
use crate::clock::{Nanos, SECOND, nanos};

const BLOCK: SeriesId = Kind::BLOCK.of(0);
const MANUAL_BLOCK: SeriesId = Kind::MANUAL_BLOCK.of(0);
const IN_A_ROW: SeriesId = Kind::BLOCKS_IN_A_ROW.of(0);
/// This long after a block has ended, the next is the first again.
const FORGIVEN_AFTER: Nanos = 86_400 * SECOND;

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
pub fn start_if_due(open: &mut OpenRecord<'_>, lengths: &[Nanos], wait: Duration) -> bool {
    let (Some(last), None) = (lengths.last(), open.live(BLOCK)) else { return false };
    let earlier = open.live(IN_A_ROW).map_or(0, |it| it.amount);
    let length = *usize::try_from(earlier).ok().and_then(|it| lengths.get(it)).unwrap_or(last);
    let (now, wait) = (open.now.steady, nanos(wait));
    open.put(BLOCK, now + length.max(wait), wait.saturating_sub(length));
    if lengths.len() > 1 {
        open.put(IN_A_ROW, now + length + FORGIVEN_AFTER, earlier + 1);
    }
    true
}

pub fn start_manual(open: &mut OpenRecord<'_>, length: Nanos) {
    let earlier = open.live(MANUAL_BLOCK).map_or(0, |it| it.expires);
    open.put(MANUAL_BLOCK, earlier.max(open.now.steady + length), 0);
}

/// Ends both blocks. No other starts during `wait`, the time for which the client's windows stay full. It
/// is `None` for a limiter without `block_for`, whose windows say nothing of that.
pub fn end(open: &mut OpenRecord<'_>, wait: Option<Nanos>) {
    let now = open.now.steady;
    open.record.end(MANUAL_BLOCK);
    match open.live(BLOCK).map(|block| wait.unwrap_or(block.expires - now)) {
        Some(wait @ 1..) => open.put(BLOCK, now + wait, wait),
        _ => open.record.end(BLOCK),
    }
    if let Some(row) = open.live(IN_A_ROW) {
        open.put(IN_A_ROW, row.expires.min(now + FORGIVEN_AFTER), row.amount);
    }
}
