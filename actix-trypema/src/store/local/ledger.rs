//! Costs that must be seen or amended one by one, which Trypema cannot do.

use std::collections::VecDeque;

use crate::clock::Nanos;

/// An amount that leaves its window at one time.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    pub expires: Nanos,
    pub amount: u64,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// The first to expire comes first.
    entries: VecDeque<Entry>,
    total: u64,
}

impl Ledger {
    #[inline]
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Entry> {
        self.entries.iter().copied()
    }

    pub fn push(&mut self, entry: Entry) {
        self.total += entry.amount;
        match self.entries.back_mut() {
            _ if entry.amount == 0 => {}
            Some(last) if last.expires >= entry.expires => last.amount += entry.amount,
            _ => self.entries.push_back(entry),
        }
    }

    pub fn drop_expired(&mut self, now: Nanos) {
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.expires <= now) {
            self.total -= entry.amount;
        }
    }

    /// Takes up to `amount` out of the first entry that expires at `earliest` or later.
    pub fn take(&mut self, earliest: Nanos, amount: u64) {
        let index = self.entries.partition_point(|entry| entry.expires < earliest);
        let Some(entry) = self.entries.get_mut(index) else { return };
        let taken = amount.min(entry.amount);
        (entry.amount, self.total) = (entry.amount - taken, self.total - taken);
        if entry.amount == 0 {
            self.entries.remove(index);
        }
    }
}
