//! Containers that threads share.

use std::{
    hash::{BuildHasher, Hash},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
};

use foldhash::fast::RandomState;

/// Ignores poisoning, as one panic must not take every later request with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// State split by key, so that one client's requests are in order and others' rarely wait for them.
pub struct Stripes<T> {
    stripes: Box<[Padded<T>]>,
    /// It has a secret, so that nobody can aim keys at one stripe.
    hasher: RandomState,
}

// Two locks on one cache line would slow each other down.
#[derive(Default)]
#[repr(align(64))]
struct Padded<T>(Mutex<T>);

impl<T: Default> Stripes<T> {
    pub const MOST: usize = 64;

    /// `count` is rounded down to a power of two, from 1 to [`MOST`](Self::MOST).
    pub fn new(count: usize) -> Self {
        let count = 1 << count.clamp(1, Self::MOST).ilog2();
        let stripes = (0..count).map(|_| Padded::default()).collect();
        Self { stripes, hasher: RandomState::default() }
    }

    pub fn hasher(&self) -> &RandomState {
        &self.hasher
    }

    pub fn hash(&self, key: &impl Hash) -> u64 {
        self.hasher.hash_one(key)
    }

    /// The stripe of a key with this hash. It leaves a table the bits that it uses.
    pub fn at(&self, hash: u64) -> &Mutex<T> {
        &self.stripes[(hash >> 32) as usize & (self.stripes.len() - 1)].0
    }

    pub fn of(&self, key: &impl Hash) -> &Mutex<T> {
        self.at(self.hash(key))
    }

    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.stripes.iter().map(|stripe| lock(&stripe.0))
    }
}

/// A value for each small number, made on first use. The array grows without moving its values, so a
/// request borrows one with neither a lock nor a reference count.
pub struct OnceArray<T>([OnceLock<Segment<T>>; 32]);

/// The nth segment has `2^n` cells.
type Segment<T> = Box<[OnceLock<T>]>;

impl<T> Default for OnceArray<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> OnceArray<T> {
    pub fn cell(&self, index: usize) -> &OnceLock<T> {
        let segment = (index + 1).ilog2() as usize;
        let len = 1 << segment;
        let cells = self.0[segment].get_or_init(|| (0..len).map(|_| OnceLock::new()).collect());
        &cells[index + 1 - len]
    }

    pub fn get(&self, index: usize) -> Option<&T> {
        let segment = (index + 1).ilog2() as usize;
        self.0.get(segment)?.get()?.get(index + 1 - (1 << segment))?.get()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceLock::get).flatten().filter_map(OnceLock::get)
    }
}
