//! `max_clients`: how many clients a namespace tracks one by one.

use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use foldhash::{HashMap, quality::RandomState};

use super::{clock, stripes::Stripes};
use crate::key::StoredKey;

/// In nanoseconds, as all times here are.
const PAUSE_BETWEEN_SWEEPS: u64 = 1_000_000_000;

/// The clients that have counts in the store.
pub(super) struct Ceiling {
    max: usize,
    len: AtomicUsize,
    /// When each client's counts end, by a hash of its key, which takes half the space.
    ends: Stripes<HashMap<u64, u64>>,
    hasher: RandomState,
    next_sweep: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tracked {
    Already,
    Newly,
    /// Unless the store knows the client, it is counted in a shared budget.
    No,
}

impl Ceiling {
    pub fn new(max: usize) -> Self {
        let (len, ends, hasher) = Default::default();
        // The first reading sets the clock up, which is better done now than in a request.
        Self { max, len, ends, hasher, next_sweep: clock::now().into() }
    }

    /// Tracks the client for `lifetime` from now, if there is room.
    #[inline]
    pub fn track(&self, key: &StoredKey, lifetime: Duration) -> Tracked {
        let now = clock::now();
        if self.len.load(Relaxed) >= self.max {
            self.sweep(now);
        }
        let (hash, end) = (self.hasher.hash_one(key), now + clock::nanos(lifetime));
        let mut ends = self.ends.lock(key);
        if let Some(known) = ends.get_mut(&hash) {
            *known = end.max(*known);
            return Tracked::Already;
        }
        if ends.len() == ends.capacity() {
            self.forget_ended(&mut ends, now);
        }
        if self
            .len
            .fetch_update(Relaxed, Relaxed, |len| (len < self.max).then_some(len + 1))
            .is_err()
        {
            return Tracked::No;
        }
        ends.insert(hash, end);
        Tracked::Newly
    }

    /// For a client that was newly tracked, and then never reached the store.
    #[cfg(feature = "redis")]
    pub fn forget(&self, key: &StoredKey) {
        if self.ends.lock(key).remove(&self.hasher.hash_one(key)).is_some() {
            self.len.fetch_sub(1, Relaxed);
        }
    }

    #[cold]
    fn sweep(&self, now: u64) {
        let claim = |next| (now >= next).then_some(now + PAUSE_BETWEEN_SWEEPS);
        if self.next_sweep.fetch_update(Relaxed, Relaxed, claim).is_ok() {
            self.ends.each().for_each(|mut ends| self.forget_ended(&mut ends, now));
        }
    }

    fn forget_ended(&self, ends: &mut HashMap<u64, u64>, now: u64) {
        let before = ends.len();
        ends.retain(|_, end| now <= *end);
        self.len.fetch_sub(before - ends.len(), Relaxed);
        // With room for half as many again, a table is not scanned for each new client.
        ends.shrink_to(ends.len() * 2);
        ends.reserve(ends.len() / 2);
    }
}
