//! Amounts that expire, each of which can be seen and amended.

use std::collections::VecDeque;

use crate::clock::Nanos;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub expires: Nanos,
    pub amount: u64,
}

#[derive(Clone, Default)]
pub struct Ledger {
    /// The first to expire comes first.
    pub entries: VecDeque<Entry>,
    pub total: u64,
    /// Entries that expire before this came back from an archive, which tells their times a little late.
    pub exact_from: Nanos,
}

/// By how much an archive may be late.
const ARCHIVE_DELAY: Nanos = 2_000_000;

impl Ledger {
    pub fn push(&mut self, entry: Entry) {
        self.total += entry.amount;
        self.entries.push_back(entry);
    }

    pub fn pop(&mut self) -> Option<Entry> {
        self.entries.pop_back().inspect(|entry| self.total -= entry.amount)
    }

    pub fn drop_expired(&mut self, now: Nanos) {
        while let Some(entry) = self.entries.front().filter(|entry| entry.expires <= now) {
            self.total -= entry.amount;
            self.entries.pop_front();
        }
    }

    /// Adds to the entry that expires at most `width` sooner, or else as an entry of its own.
    pub fn insert(&mut self, entry: Entry, width: Nanos) {
        self.total += entry.amount;
        match self.find(entry.expires, width) {
            Ok(index) => self.entries[index].amount += entry.amount,
            Err(index) => self.entries.insert(index, entry),
        }
    }

    /// Takes an amount out of the entry that it went to, and returns how much of it was there.
    pub fn take(&mut self, charge: Entry, width: Nanos) -> u64 {
        let found = if charge.expires < self.exact_from {
            let latest = (charge.expires + ARCHIVE_DELAY).min(self.exact_from - 1);
            self.find(latest, width + ARCHIVE_DELAY)
        } else {
            self.find(charge.expires, width)
        };
        let Ok(index) = found else { return 0 };
        let taken = charge.amount.min(self.entries[index].amount);
        self.total -= taken;
        self.entries[index].amount -= taken;
        if self.entries[index].amount == 0 {
            self.entries.remove(index);
        }
        taken
    }

    /// The index of the entry that an amount with this expiry belongs in, or else where a new one goes.
    fn find(&self, expires: Nanos, width: Nanos) -> Result<usize, usize> {
        let after = self.entries.partition_point(|entry| entry.expires <= expires);
        let is_near = |&index: &usize| expires - self.entries[index].expires < width;
        after.checked_sub(1).filter(is_near).ok_or(after)
    }
}
