use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::key::StoredKey;

/// A power of two.
pub(super) const STRIPES: usize = 64;

/// State split by key, so that one client's requests are in order and others' rarely wait for them.
pub(super) struct Stripes<T>(Box<[Padded<T>; STRIPES]>);

// Two locks on one cache line would slow each other down.
#[derive(Default)]
#[repr(align(64))]
struct Padded<T>(Mutex<T>);

impl<T: Default> Default for Stripes<T> {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| Padded::default())))
    }
}

impl<T> Stripes<T> {
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the top few bits are kept")]
    pub fn lock(&self, key: &StoredKey) -> MutexGuard<'_, T> {
        lock(&self.0[(key.spread() >> (64 - STRIPES.ilog2())) as usize].0)
    }

    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().map(|stripe| lock(&stripe.0))
    }
}

/// One panic must not take every later request with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
