//! A list of amounts that expire. Everything in a record is one.

use super::ledger::{Entry, Ledger};
use crate::{clock::Nanos, limit::MAX_COUNT};

/// What a series' amounts are. The numbers are those of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind(pub u8);

impl Kind {
    pub const ABSOLUTE: Self = Self(0);
    pub const SUPPRESSED: Self = Self(1);
    /// The load offered to the suppressed strategy.
    pub const OFFERED: Self = Self(2);
    /// Its cached share to shed, in billionths.
    pub const FACTOR: Self = Self(3);
    /// The part of a window's cost that running requests hold.
    pub const HELD: Self = Self(4);
    pub const OVERRIDE: Self = Self(5);
    /// It expires with the client's wait. Its amount is how much of that wait follows the block.
    pub const BLOCK: Self = Self(6);
    pub const CALENDAR: Self = Self(7);
    /// An entry for each running request, as earlier releases wrote them.
    pub const REQUEST_SLOTS: Self = Self(8);
    /// Its amount is the time of the latest reset.
    pub const LAST_RESET: Self = Self(9);
    /// The requests that run on one instance, whose id stands in place of the window.
    pub const INSTANCE_SLOTS: Self = Self(10);
    /// It expires when the bucket is full. Its amount is the bucket's rate.
    pub const BUCKET: Self = Self(11);
    pub const MANUAL_BLOCK: Self = Self(12);
    /// The tokens that running requests hold. An entry that expires is taken from the bucket.
    pub const HELD_TOKENS: Self = Self(13);
    /// Keeps a stored record until held tokens that are never settled have refilled.
    pub const KEEP: Self = Self(14);
    /// What is left of each credit.
    pub const CREDIT: Self = Self(15);
    /// The part of a calendar window's cost that credit has paid.
    pub const PAID: Self = Self(16);
    /// The cost in the latest month that has any.
    pub const MONTH_TOTAL: Self = Self(17);
    /// The cost in the month that had any before that one.
    pub const EARLIER_TOTAL: Self = Self(18);
    /// The ids of recent grants. Each has two entries, whose amounts are the halves of its hash.
    pub const GRANTS: Self = Self(19);
    /// How many blocks the client has had in a row. It expires a day after the last.
    pub const BLOCKS_IN_A_ROW: Self = Self(20);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesId {
    /// In seconds, or 0 for a kind that has none.
    pub window: u32,
    pub kind: Kind,
}

/// Its id is spelt out so that it takes 32 bytes.
#[derive(Clone, Default)]
pub struct Series {
    pub window: u32,
    pub kind: Kind,
    /// Whether an archive has its closed time buckets, and a place for the open one.
    pub is_archived: bool,
    /// The series is gone when this expires. For a sliding window it is the open time bucket.
    pub newest: Entry,
    pub older: Option<Box<Older>>,
}

#[derive(Clone)]
pub enum Older {
    Ledger(Ledger),
    Archived(Summary),
}

/// What a record knows of the time buckets in an archive.
#[derive(Clone, Copy, Default)]
pub struct Summary {
    /// Of the closed ones.
    pub total: u64,
    pub oldest: Option<Entry>,
    /// What stands in the archive for the open one.
    pub in_open_bucket: u64,
    /// At most how many there are, and the most that there have been.
    pub len: u32,
    pub longest: u32,
}

/// Costs that are charged past the limit must not take a total out of a float's exact range.
pub const MAX_TOTAL: u64 = 4 * MAX_COUNT;

impl Kind {
    pub const fn of(self, window: u32) -> SeriesId {
        SeriesId { window, kind: self }
    }

    /// Whether its times are the time of day, and not the record's.
    pub fn follows_calendar(self) -> bool {
        self == Self::CALENDAR || (Self::CREDIT..=Self::EARLIER_TOTAL).contains(&self)
    }
}

impl Series {
    pub fn is(&self, id: SeriesId) -> bool {
        self.kind == id.kind && self.window == id.window
    }

    pub fn id(&self) -> SeriesId {
        self.kind.of(self.window)
    }

    #[inline(always)]
    pub fn total(&self) -> u64 {
        let older = self.older.as_deref().map_or(0, |older| match older {
            Older::Ledger(ledger) => ledger.total,
            Older::Archived(summary) => summary.total,
        });
        older + self.newest.amount
    }

    #[inline(always)]
    pub fn oldest(&self) -> Entry {
        let older = self.older.as_deref().and_then(|older| match older {
            Older::Ledger(ledger) => ledger.entries.front().copied(),
            Older::Archived(summary) => summary.oldest,
        });
        older.unwrap_or(self.newest)
    }

    /// Oldest first. Those in an archive are left out.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Entry> {
        let ledger = match self.older.as_deref() {
            Some(Older::Ledger(ledger)) => Some(&ledger.entries),
            _ => None,
        };
        ledger.into_iter().flatten().copied().chain([self.newest])
    }

    /// For a series that is not archived, as are all the methods below.
    pub fn ledger(&mut self) -> &mut Ledger {
        let older = self.older.get_or_insert_with(|| Older::Ledger(Ledger::default()).into());
        let Older::Ledger(ledger) = &mut **older else { unreachable!("it was recalled first") };
        ledger
    }

    /// Makes it one entry.
    pub fn set(&mut self, entry: Entry) {
        self.newest = entry;
        self.older = None;
    }

    pub fn drop_expired(&mut self, now: Nanos) {
        if self.newest.expires <= now {
            self.set(Entry::default());
        } else if self.older.is_some() {
            self.ledger().drop_expired(now);
        }
    }

    /// Whether an amount with this expiry joins the newest entry.
    pub fn is_open(&self, expires: Nanos, width: Nanos) -> bool {
        self.newest.expires > 0 && expires < self.newest.expires + width
    }

    /// Closes the newest entry, and starts an empty one.
    pub fn start_entry(&mut self, expires: Nanos) {
        let closed = std::mem::replace(&mut self.newest, Entry { expires, amount: 0 });
        if closed.amount > 0 {
            self.ledger().push(closed);
        }
    }

    pub fn add_to_newest(&mut self, amount: u64) {
        self.newest.amount += amount.min(MAX_TOTAL.saturating_sub(self.total()));
    }

    /// Adds to the entry that expires at most `width` sooner, or else as an entry of its own.
    #[inline(always)]
    pub fn add(&mut self, entry: Entry, width: Nanos) {
        if entry.expires < self.newest.expires {
            self.ledger().insert(entry, width);
            return;
        }
        if !self.is_open(entry.expires, width) {
            self.start_entry(entry.expires);
        }
        self.add_to_newest(entry.amount);
    }

    /// Undoes an `add`, and returns how much of the amount was there. An open entry stays open.
    #[inline(always)]
    pub fn take(&mut self, charge: Entry, width: Nanos) -> u64 {
        if charge.expires < self.newest.expires {
            return if self.older.is_some() { self.ledger().take(charge, width) } else { 0 };
        }
        let is_in_newest = charge.expires - self.newest.expires < width;
        let taken = if is_in_newest { charge.amount.min(self.newest.amount) } else { 0 };
        self.newest.amount -= taken;
        taken
    }

    /// As [`take`](Self::take), and leaves no empty entry.
    #[inline(always)]
    pub fn remove(&mut self, charge: Entry, width: Nanos) -> u64 {
        let taken = self.take(charge, width);
        self.drop_empty_newest();
        taken
    }

    pub fn drop_empty_newest(&mut self) {
        if self.newest.amount == 0 {
            let previous = if self.older.is_some() { self.ledger().pop() } else { None };
            self.newest = previous.unwrap_or_default();
        }
    }

    /// When at least `amount` has expired, and how much has by then.
    pub fn when_freed(&self, amount: u64) -> Option<Entry> {
        let mut freed = 0;
        self.entries().find_map(|entry| {
            freed += entry.amount;
            (freed >= amount).then_some(Entry { expires: entry.expires, amount: freed })
        })
    }
}
