//! How many bytes a backend's records take, over all of its namespaces.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::record::{Entry, Kind, Older, Record, Series};

/// With what the allocator keeps aside, this comes to about 400 MB.
const DEFAULT_BOUND: usize = 360_000_000;
/// A client in its table, with the room that the table keeps free.
const CLIENT: usize = 84;
/// A key in Trypema's table, and each place in its list of buckets.
const TRYPEMA_KEY: usize = 214;
const TRYPEMA_BUCKET: usize = 32;

#[derive(Default)]
pub(super) struct Memory(AtomicUsize);

impl Memory {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn replace(&self, before: u32, after: u32) {
        self.0.fetch_add((after as usize).wrapping_sub(before as usize), Relaxed);
    }

    pub fn is_over_default_bound(&self) -> bool {
        self.bytes() > DEFAULT_BOUND
    }

    /// A window takes four times as much in Trypema as in a ledger. So past a quarter of the bound, new
    /// ones stay in their ledgers, and no client is forgotten for Trypema's sake.
    pub fn has_room_in_trypema(&self) -> bool {
        self.bytes() < DEFAULT_BOUND / 4
    }
}

/// The bytes that a client takes, in Trypema too.
#[inline(always)]
pub(super) fn weigh(record: &Record) -> u32 {
    let [inline, spilled] = record.allocations();
    let own = (CLIENT + allocation(inline) + allocation(spilled)) as u64;
    (own + record.sum(|series| weigh_series(series) as u64)).try_into().unwrap_or(u32::MAX)
}

#[inline(always)]
fn weigh_series(series: &Series) -> usize {
    let (own, buckets) = match series.older.as_deref() {
        None if series.is_archived => return in_trypema(0),
        None => (0, 0),
        Some(Older::Archived(summary)) => {
            (allocation(size_of::<Older>()), summary.longest as usize)
        }
        Some(Older::Ledger(ledger)) => {
            let entries = list(ledger.entries.capacity(), size_of::<Entry>());
            // Trypema has the load too, in buckets that are half as wide.
            (allocation(size_of::<Older>()) + entries, 2 * ledger.entries.capacity())
        }
    };
    if !series.is_archived && series.kind != Kind::OFFERED {
        return own;
    }
    own + in_trypema(buckets)
}

fn in_trypema(closed_buckets: usize) -> usize {
    TRYPEMA_KEY + list((closed_buckets + 1).next_power_of_two().max(4), TRYPEMA_BUCKET)
}

/// A list starts with room for four, and doubles. What it has outgrown counts too, as that leaves holes in
/// the heap which are too small for other lists that grow.
fn list(capacity: usize, item: usize) -> usize {
    allocation((2 * capacity).saturating_sub(4) * item)
}

fn allocation(size: usize) -> usize {
    if size == 0 { 0 } else { (size + 8).next_multiple_of(16) }
}
