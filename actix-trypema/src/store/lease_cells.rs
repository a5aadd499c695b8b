//! The part of a lease that requests spend from, without a lock.

use std::sync::{
    Arc, OnceLock,
    atomic::{
        AtomicU64,
        Ordering::{AcqRel, Acquire, Relaxed, Release},
    },
};

use super::clock;
use crate::{key::StoredKey, limit::Standing};

/// How many clients of a namespace can have a lease at once. A power of two.
const CELLS: usize = 4096;
/// A cell's state is what is left, under a count of the leases that it has held.
pub(super) const MAX_LEASE: u64 = (1 << 40) - 1;

/// A cell for each range of keys, made when the first lease is granted.
#[derive(Default)]
pub(super) struct Cells(OnceLock<Box<[Cell; CELLS]>>);

/// Its other fields are written only while nothing is left, and each emptying changes the state for
/// good. So a request that takes from the state that it first read has read one lease's fields.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Cell {
    state: AtomicU64,
    owner: [AtomicU64; 3],
    expires: AtomicU64,
    /// The limit with the least left, and what is left of that beyond the lease.
    limit: AtomicU64,
    beyond: AtomicU64,
}

/// Whose lease it is: a client, under the limits that a number stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner([u64; 3]);

/// One limiter's view of its namespace's leases.
#[derive(Clone)]
pub struct LeaseReader {
    pub(super) cells: Arc<Cells>,
    pub(super) terms: u32,
}

impl LeaseReader {
    /// Spends `cost` from the client's lease, if it has one under the limiter's written limits.
    #[inline]
    pub fn spend(&self, key: &StoredKey, cost: u64) -> Option<Standing> {
        self.cells.get(key)?.spend(Owner::new(key, self.terms), cost).map(|(standing, _)| standing)
    }
}

impl Owner {
    #[inline]
    pub fn new(key: &StoredKey, terms: u32) -> Self {
        let [high, low, kind] = key.words();
        Self([high, low, kind << 32 | u64::from(terms)])
    }
}

impl Cells {
    /// A cell's keys are all in one stripe, whose lock its writers hold.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the top few bits are kept")]
    pub fn index(key: &StoredKey) -> usize {
        (key.spread() >> (64 - CELLS.ilog2())) as usize
    }

    #[inline]
    pub fn get(&self, key: &StoredKey) -> Option<&Cell> {
        self.0.get().map(|cells| &cells[Self::index(key)])
    }

    pub fn get_or_make(&self, key: &StoredKey) -> &Cell {
        let make = || {
            let cells: Box<[Cell]> = (0..CELLS).map(|_| Cell::default()).collect();
            cells.try_into().unwrap_or_else(|_| unreachable!("there are `CELLS` of them"))
        };
        &self.0.get_or_init(make)[Self::index(key)]
    }
}

impl Cell {
    /// Returns the client's standing, and what is left of the lease.
    #[inline]
    pub fn spend(&self, owner: Owner, cost: u64) -> Option<(Standing, u64)> {
        let mut state = self.state.load(Acquire);
        let lease = state & !MAX_LEASE;
        let is_ours = self.owner.iter().zip(owner.0).all(|(word, ours)| word.load(Relaxed) == ours);
        if !is_ours || state & MAX_LEASE == 0 || clock::now() >= self.expires.load(Relaxed) {
            return None;
        }
        let (limit, beyond) = (self.limit.load(Relaxed), self.beyond.load(Relaxed));
        loop {
            let left =
                (state & MAX_LEASE).checked_sub(cost).filter(|_| state & !MAX_LEASE == lease)?;
            match self.state.compare_exchange_weak(state, state - cost, AcqRel, Relaxed) {
                Ok(_) => return Some((Standing { limit, remaining: beyond + left }, left)),
                Err(actual) => state = actual,
            }
        }
    }

    pub fn left(&self) -> u64 {
        self.state.load(Relaxed) & MAX_LEASE
    }

    /// Ends the lease, and returns what was left of it.
    pub fn empty(&self) -> u64 {
        let next = (self.state.load(Relaxed) | MAX_LEASE).wrapping_add(1);
        self.state.swap(next, AcqRel) & MAX_LEASE
    }

    /// The cell must be empty. In `standing`, all of the lease is used.
    pub fn fill(&self, owner: Owner, amount: u64, expires: u64, standing: Standing) {
        self.owner.iter().zip(owner.0).for_each(|(word, ours)| word.store(ours, Relaxed));
        self.expires.store(expires, Relaxed);
        self.limit.store(standing.limit, Relaxed);
        self.beyond.store(standing.remaining, Relaxed);
        self.state.fetch_add(amount, Release);
    }
}
