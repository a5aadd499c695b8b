use std::sync::OnceLock;

type Segment<T> = Box<[OnceLock<T>]>;

/// A table that grows without moving its entries, so a request borrows its limiter with neither a
/// lock nor a reference count. Segment `n` has `2^n` slots.
pub(super) struct Slots<T>([OnceLock<Segment<T>>; 32]);

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> Slots<T> {
    #[inline]
    pub fn slot(&self, index: usize) -> &OnceLock<T> {
        let segment = (index + 1).ilog2() as usize;
        let len = 1 << segment;
        let slots = self.0[segment].get_or_init(|| (0..len).map(|_| OnceLock::new()).collect());
        &slots[index + 1 - len]
    }
}
