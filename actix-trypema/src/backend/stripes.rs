use std::{
    hash::BuildHasher,
    sync::{Mutex, MutexGuard, PoisonError},
};

const STRIPES: usize = 64;

/// State split by key, so that one client's requests are in order and others' rarely wait for them.
pub(super) struct Stripes<T> {
    hasher: foldhash::fast::RandomState,
    stripes: Box<[Padded<T>; STRIPES]>,
}

// Two locks on one cache line would slow each other down.
#[derive(Default)]
#[repr(align(64))]
struct Padded<T>(Mutex<T>);

impl<T: Default> Default for Stripes<T> {
    fn default() -> Self {
        Self {
            hasher: foldhash::fast::RandomState::default(),
            stripes: Box::new(std::array::from_fn(|_| Padded::default())),
        }
    }
}

impl<T> Stripes<T> {
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are used")]
    pub fn lock(&self, key: &str) -> MutexGuard<'_, T> {
        lock(&self.stripes[self.hasher.hash_one(key) as usize % STRIPES].0)
    }

    #[cfg(feature = "redis")]
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.stripes.iter().map(|stripe| lock(&stripe.0))
    }
}

/// One panic must not take every later request with it.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// True for one in `n` values of a counter. Unlike `tick % n`, it also picks one in `n` of every
/// second or third value, so clients that take turns are all picked.
pub(super) fn one_in(n: u32, tick: u32) -> bool {
    tick.wrapping_mul(0x9E37_79B9) > u32::MAX - u32::MAX / n
}
