//! `max_clients`: how many clients a namespace tracks one by one.

use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use foldhash::{HashMap, quality::RandomState};
use smallvec::SmallVec;

use super::{clock, stripes::Stripes};
use crate::key::StoredKey;

/// In nanoseconds, as all times here are.
const PAUSE_BETWEEN_SWEEPS: u64 = 1_000_000_000;
const RENEWALS: usize = 16;

/// The clients that have counts in the store.
pub(super) struct Ceiling {
    max: usize,
    len: AtomicUsize,
    stripes: Stripes<Stripe>,
    hasher: RandomState,
    next_sweep: AtomicU64,
}

#[derive(Default)]
struct Stripe {
    /// When each client's counts end, by a hash of its key, which takes half the space.
    ends: HashMap<u64, u64>,
    /// Later ends that are not yet in the table. Entered together, their cache misses overlap.
    renewals: SmallVec<[(u64, u64); RENEWALS]>,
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
        let (len, stripes, hasher) = Default::default();
        // The first reading sets the clock up, which is better done now than in a request.
        Self { max, len, stripes, hasher, next_sweep: clock::now().into() }
    }

    /// Tracks the client for `lifetime` from now, if there is room.
    #[inline]
    pub fn track(&self, key: &StoredKey, lifetime: Duration) -> Tracked {
        let now = clock::now();
        if self.len.load(Relaxed) >= self.max {
            self.sweep(now);
        }
        let (hash, end) = (self.hasher.hash_one(key), now + clock::nanos(lifetime));
        let stripe = &mut *self.stripes.lock(key);
        if stripe.ends.len() == stripe.ends.capacity() {
            self.forget_ended(stripe, now);
        }
        self.enter(&mut stripe.ends, hash, end)
    }

    /// As [`track`](Self::track), for a client that the store is known to have.
    #[inline]
    pub fn renew(&self, key: &StoredKey, lifetime: Duration) {
        let renewal = (self.hasher.hash_one(key), clock::now() + clock::nanos(lifetime));
        let stripe = &mut *self.stripes.lock(key);
        stripe.renewals.push(renewal);
        if stripe.renewals.len() == RENEWALS {
            self.enter_renewals(stripe);
        }
    }

    /// For a client that was newly tracked, and then never reached the store.
    #[cfg(feature = "redis")]
    pub fn forget(&self, key: &StoredKey) {
        if self.stripes.lock(key).ends.remove(&self.hasher.hash_one(key)).is_some() {
            self.len.fetch_sub(1, Relaxed);
        }
    }

    #[inline]
    fn enter(&self, ends: &mut HashMap<u64, u64>, hash: u64, end: u64) -> Tracked {
        if let Some(known) = ends.get_mut(&hash) {
            *known = end.max(*known);
            return Tracked::Already;
        }
        let add = |len| (len < self.max).then_some(len + 1);
        if self.len.fetch_update(Relaxed, Relaxed, add).is_err() {
            return Tracked::No;
        }
        ends.insert(hash, end);
        Tracked::Newly
    }

    fn enter_renewals(&self, stripe: &mut Stripe) {
        for (hash, end) in stripe.renewals.drain(..) {
            self.enter(&mut stripe.ends, hash, end);
        }
    }

    #[cold]
    fn sweep(&self, now: u64) {
        let claim = |next| (now >= next).then_some(now + PAUSE_BETWEEN_SWEEPS);
        if self.next_sweep.fetch_update(Relaxed, Relaxed, claim).is_ok() {
            self.stripes.each().for_each(|mut stripe| self.forget_ended(&mut stripe, now));
        }
    }

    fn forget_ended(&self, stripe: &mut Stripe, now: u64) {
        self.enter_renewals(stripe);
        let (before, ends) = (stripe.ends.len(), &mut stripe.ends);
        ends.retain(|_, end| now <= *end);
        self.len.fetch_sub(before - ends.len(), Relaxed);
        // With room for half as many again, a table is not scanned for each new client.
        ends.shrink_to(ends.len() * 2);
        ends.reserve(ends.len() / 2);
    }
}
