use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::stored_key::{STRIPES, StoredKey};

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
    pub fn lock(&self, key: &StoredKey) -> MutexGuard<'_, T> {
        lock(&self.0[key.stripe()].0)
    }

    #[cfg(feature = "redis")]
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().map(|stripe| lock(&stripe.0))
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
