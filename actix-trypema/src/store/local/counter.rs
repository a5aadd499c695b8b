//! What one client has used in one window.
//!
//! Trypema keeps a sliding window's buckets. The first request of a bucket starts it there. Later ones
//! add up here, and join it in one call when the bucket closes or Trypema is next read. So a client
//! that comes rarely costs one call of Trypema, and a busy one costs almost none.
//!
//! The ledger takes what Trypema cannot: held costs, buckets that had to be taken out to be seen, and
//! all buckets of a calendar window or under a test clock.

use std::cell::Cell;

use smallvec::SmallVec;

use super::{
    bucket::Bucket,
    ledger::{Entry, Ledger},
    table::Place,
};
use crate::{
    clock::{Nanos, SECOND},
    limit::{RuleKind, Strategy},
    store::{decision::Quota, operation::Moment, settings::Settings},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Sliding,
    Suppressed,
    Calendar,
    Bucket,
}

pub(super) struct Counter {
    pub seconds: u32,
    pub method: Method,
    /// Whether the client's latest request found or left no room.
    pub is_exhausted: bool,
    /// Whether what is spent from the record's lease belongs in the newest bucket.
    pub is_leased: bool,
    /// Whether Trypema has the client's key, which must then be deleted with this counter.
    has_series: bool,
    /// Trypema's total when it was last read, and what has been added there since.
    in_trypema: u64,
    /// When Trypema's oldest bucket expires, and `in_trypema` must be read again.
    recount_at: Nanos,
    /// The newest bucket. Its amount is what Trypema does not have of it.
    newest: Entry,
    ledgers: Option<Box<Ledgers>>,
    /// The two share a field because each byte here is megabytes under a flood of keys.
    ///
    /// For a window, it is the amount in Trypema's oldest bucket, or 0 if that is not known. It spares a
    /// refused client all calls of Trypema.
    ///
    /// For a token bucket, it is the time in which it gains a token. `newest` then expires when it is
    /// full, and has the tokens that it lacked when it was last read.
    oldest_or_interval: u64,
}

#[derive(Default)]
struct Ledgers {
    /// Buckets that are older than any in Trypema.
    older: Ledger,
    /// The costs of running requests.
    held: Ledger,
    /// What the suppressed strategy has given back. Trypema cannot take it out of the load.
    returned: Ledger,
}

thread_local! {
    /// The ledgers that were last emptied. Each held cost would otherwise allocate and free its own.
    static SPARE: Cell<Option<Box<Ledgers>>> = const { Cell::new(None) };
}

/// When a cost that does not fit will.
pub(super) enum Wait {
    /// Only held costs stand in the way.
    Provisional,
    /// After this long, with this much room.
    For(Nanos, u64),
}

impl Method {
    #[inline]
    pub fn of(kind: RuleKind, strategy: Strategy) -> Self {
        match strategy {
            _ if kind.is_calendar() => Self::Calendar,
            _ if kind.is_bucket() => Self::Bucket,
            Strategy::Absolute => Self::Sliding,
            Strategy::Suppressed => Self::Suppressed,
        }
    }
}

/// When a cost that is charged at `time` leaves the window.
#[inline]
pub(super) fn expiry(kind: RuleKind, time: Moment) -> Nanos {
    if kind.is_calendar() {
        kind.period(time.unix / SECOND).end * SECOND
    } else {
        time.steady + u64::from(kind.seconds()) * SECOND
    }
}

impl Counter {
    pub fn new(seconds: u32, method: Method) -> Self {
        let (is_exhausted, is_leased, has_series, in_trypema, recount_at, newest, ledgers) =
            Default::default();
        Self {
            seconds,
            method,
            is_exhausted,
            is_leased,
            has_series,
            in_trypema,
            recount_at,
            newest,
            ledgers,
            oldest_or_interval: 0,
        }
    }

    /// The moment, on the scale that this counter's times are on.
    #[inline]
    pub fn time(&self, moment: Moment) -> Nanos {
        if self.method == Method::Calendar { moment.unix } else { moment.steady }
    }

    /// What is used, as of the last [`read`](Self::read).
    #[inline]
    pub fn used(&self) -> u64 {
        let counted = self.in_trypema + self.newest.amount;
        self.ledgers.as_ref().map_or(counted, |ledgers| {
            (counted + ledgers.older.total() + ledgers.held.total())
                .saturating_sub(ledgers.returned.total())
        })
    }

    /// When the last of what is counted expires.
    pub fn expires(&self) -> Nanos {
        self.newest.expires
    }

    /// Whether a running request holds a cost that is still in the window.
    pub fn is_holding(&self, now: Moment) -> bool {
        let last = self.ledgers.as_ref().and_then(|ledgers| ledgers.held.entries().next_back());
        last.is_some_and(|hold| hold.expires > self.time(now))
    }

    /// Drops what has left the window, and fills in what is used and when that next falls.
    #[inline]
    pub fn read(&mut self, place: &Place<'_>, quota: &mut Quota, wants_reset: bool) {
        let now = self.time(place.now);
        if let Some(interval) = quota.interval() {
            self.with_tokens(now, |bucket| bucket.set_interval(now, interval));
        } else if self.method == Method::Suppressed {
            self.in_trypema = place.series(self.seconds).admitted();
        } else if self.in_trypema > 0 && now >= self.recount_at {
            // Knowing when the total next falls costs three more calls, and spares a busy client many.
            if wants_reset || self.open_for(place.settings(), place.now) > 0 {
                self.recount(place);
            } else {
                self.flush(place);
                self.in_trypema = place.series(self.seconds).total();
            }
        }
        if self.newest.expires <= now {
            self.newest.amount = 0;
        }
        let in_ledgers = if self.ledgers.is_some() { self.tidy_ledgers(now) } else { Nanos::MAX };
        let in_buckets = match self.method {
            // Trypema does not tell the age of these buckets, so this is the latest that it can be.
            Method::Suppressed if self.in_trypema > 0 => self.newest.expires,
            Method::Bucket if self.newest.amount > 0 => now + self.tokens().time_to_gain(now, 1),
            _ if self.in_trypema > 0 => self.recount_at,
            _ if self.newest.amount > 0 => self.newest.expires,
            _ => Nanos::MAX,
        };
        quota.used += self.used();
        let first = in_ledgers.min(in_buckets);
        if first < Nanos::MAX {
            quota.frees_in = first.saturating_sub(now).max(1);
        }
    }

    /// For how long the newest bucket still takes requests. For a calendar window it is at most a
    /// second, as the time of day can be set.
    #[inline]
    pub fn open_for(&self, settings: &Settings, now: Moment) -> Nanos {
        match self.method {
            Method::Sliding => (self.newest.expires + settings.bucket_width(self.seconds))
                .saturating_sub(now.steady + u64::from(self.seconds) * SECOND),
            Method::Calendar => self.newest.expires.saturating_sub(now.unix).min(SECOND),
            Method::Suppressed | Method::Bucket => 0,
        }
    }

    #[inline]
    pub fn add_to_open_bucket(&mut self, cost: u64) {
        self.newest.amount += cost;
    }

    /// Counts the cost from now, whatever the limit.
    #[inline]
    pub fn add(&mut self, place: &Place<'_>, quota: &Quota, cost: u64) {
        if self.method == Method::Suppressed {
            self.add_suppressed(place, quota, cost);
        } else if let Some(interval) = quota.interval() {
            self.with_tokens(place.now.steady, |bucket| {
                bucket.set_interval(place.now.steady, interval);
                bucket.take(place.now.steady, cost);
            });
        } else if self.is_open(place, quota.rule.kind) {
            self.add_to_open_bucket(cost);
            if place.is_watched() {
                self.flush(place);
            }
        } else {
            self.start_bucket(place, quota, cost);
        }
    }

    /// A calendar window's period can change with a plan. What was counted then ends no later than it.
    #[inline]
    fn is_open(&mut self, place: &Place<'_>, kind: RuleKind) -> bool {
        if self.method != Method::Calendar {
            return self.open_for(place.settings(), place.now) > 0;
        }
        let ends = expiry(kind, place.now);
        self.newest.expires = self.newest.expires.min(ends);
        self.newest.expires == ends
    }

    fn start_bucket(&mut self, place: &Place<'_>, quota: &Quota, cost: u64) {
        self.flush(place);
        if self.newest.amount > 0 {
            self.ledgers.get_or_insert_default().older.push(self.newest);
        }
        let expires = expiry(quota.rule.kind, place.now);
        self.newest = Entry { expires, amount: cost };
        self.has_series =
            self.has_series || (self.method == Method::Sliding && place.try_add_series());
        if self.has_series {
            place.series(self.seconds).start_bucket(quota.capacity(), cost);
            if self.in_trypema == 0 {
                self.recount_at = expires;
            }
            self.oldest_or_interval = 0;
            self.in_trypema += std::mem::take(&mut self.newest.amount);
        }
    }

    /// Hands Trypema the rest of its newest bucket.
    pub fn flush(&mut self, place: &Place<'_>) {
        if self.in_trypema > 0 && self.newest.amount > 0 {
            let amount = std::mem::take(&mut self.newest.amount);
            self.oldest_or_interval = 0;
            self.in_trypema = place.series(self.seconds).add_to_newest(self.in_trypema, amount);
        }
    }

    /// Reads Trypema's total again, and returns its oldest bucket.
    #[inline(never)]
    fn recount(&mut self, place: &Place<'_>) -> Option<Entry> {
        self.flush(place);
        let series = (self.in_trypema > 0).then(|| place.series(self.seconds))?;
        self.in_trypema = series.total();
        let Some((wait, amount)) = (self.in_trypema > 0).then(|| series.oldest()).flatten() else {
            self.in_trypema = 0;
            return None;
        };
        (self.recount_at, self.oldest_or_interval) = (place.now.steady + wait, amount);
        Some(Entry { expires: self.recount_at, amount })
    }

    /// Trypema shows only its oldest bucket. To see further, this moves buckets to the ledger until
    /// those there and the oldest that is left hold `amount`. Returns that oldest one.
    fn uncover(
        &mut self,
        place: &Place<'_>,
        mut oldest: Option<Entry>,
        amount: u64,
    ) -> Option<Entry> {
        let in_ledger = |this: &Self| this.ledgers.as_ref().map_or(0, |it| it.older.total());
        while let Some(bucket) = oldest.filter(|bucket| in_ledger(self) + bucket.amount < amount) {
            if place.series(self.seconds).remove_oldest(self.in_trypema, bucket.amount) {
                self.ledgers.get_or_insert_default().older.push(bucket);
            }
            oldest = self.recount(place);
        }
        oldest
    }

    /// For a cost that did not fit. Returns `None` if it does once Trypema has been read again.
    pub fn wait(&mut self, place: &Place<'_>, quota: &mut Quota, cost: u64) -> Option<Wait> {
        let before = self.used();
        let is_known =
            self.in_trypema > 0 && self.oldest_or_interval > 0 && self.newest.amount == 0;
        let oldest = if is_known && place.now.steady < self.recount_at && !place.is_watched() {
            Some(Entry { expires: self.recount_at, amount: self.oldest_or_interval })
        } else {
            self.recount(place)
        };
        quota.used = (quota.used + self.used()).saturating_sub(before);
        if quota.has_room_for(cost) {
            return None;
        }
        let held = self.ledgers.as_ref().map_or(0, |ledgers| ledgers.held.total());
        if quota.used - held + quota.needs(cost) <= quota.capacity() {
            return Some(Wait::Provisional);
        }

        // A retry must find room for all of its cost, even if some of this request's is paid.
        let excess = quota.used + cost - quota.capacity();
        if self.method == Method::Bucket {
            return Some(Wait::For(self.tokens().time_to_gain(place.now.steady, excess), cost));
        }
        let oldest = self.uncover(place, oldest, excess);
        let mut entries = SmallVec::<[Entry; 8]>::new();
        entries.extend_from_slice(&[oldest.unwrap_or_default(), self.newest]);
        if let Some(ledgers) = &self.ledgers {
            entries.extend(ledgers.older.entries().chain(ledgers.held.entries()));
            entries.sort_by_key(|entry| entry.expires);
        }
        let (now, mut freed) = (self.time(place.now), 0);
        let enough = entries.iter().find(|entry| {
            freed += entry.amount;
            freed >= excess
        });
        // Without one, the rest was used on Redis, and is gone within a window.
        let expires = enough.map_or(expiry(quota.rule.kind, place.now), |entry| entry.expires);
        Some(Wait::For(expires.saturating_sub(now), cost + freed.saturating_sub(excess)))
    }

    pub fn hold(&mut self, hold: Entry) {
        self.ledgers
            .get_or_insert_with(|| SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default())
            .held
            .push(hold);
    }

    pub fn release(&mut self, hold: Entry, now: Nanos) {
        if let Some(ledgers) = self.ledgers.as_mut().filter(|_| hold.expires > now) {
            ledgers.held.take(hold.expires, hold.amount);
        }
    }

    /// Undoes an [`add`](Self::add), in the bucket that it went to.
    pub fn take_back(&mut self, place: &Place<'_>, charge: Entry) {
        let earliest = match self.method {
            Method::Calendar => charge.expires,
            _ => {
                charge.expires - place.settings().bucket_width(self.seconds).min(charge.expires) + 1
            }
        };
        if self.method == Method::Suppressed {
            let credit = Entry { expires: earliest, ..charge };
            self.ledgers.get_or_insert_default().returned.push(credit);
        } else if self.method == Method::Bucket {
            self.with_tokens(place.now.steady, |bucket| bucket.put_back(charge.amount));
        } else if self.newest.expires <= charge.expires && self.newest.amount >= charge.amount {
            self.newest.amount -= charge.amount;
        } else {
            let oldest = self.recount(place);
            self.uncover(place, oldest, u64::MAX);
            if let Some(ledgers) = &mut self.ledgers {
                ledgers.older.take(earliest, charge.amount);
            }
        }
    }

    /// Drops expired entries, and returns when the first of the others expires.
    #[inline(never)]
    pub fn tidy_ledgers(&mut self, now: Nanos) -> Nanos {
        let Some(Ledgers { older, held, returned }) = self.ledgers.as_deref_mut() else {
            return Nanos::MAX;
        };
        for ledger in [&mut *older, held, returned] {
            ledger.drop_expired(now);
        }
        let firsts = older.entries().take(1).chain(held.entries().take(1));
        let first = firsts.map(|entry| entry.expires).min();
        if first.is_none() && returned.total() == 0 {
            // A cost may be settled while its thread is ending.
            let emptied = self.ledgers.take();
            let _ = SPARE.try_with(|spare| spare.set(emptied));
        }
        first.unwrap_or(Nanos::MAX)
    }

    /// Deletes the client's buckets from Trypema.
    pub fn delete(&self, place: &Place<'_>) {
        match self.method {
            Method::Sliding if self.has_series => {
                place.series(self.seconds).delete();
                place.remove_series();
            }
            Method::Suppressed => place.series(self.seconds).delete_suppressed(),
            _ => {}
        }
    }
}

/// A token bucket. Held costs are in the ledger, and take their tokens when they are settled.
impl Counter {
    #[inline]
    fn tokens(&self) -> Bucket {
        Bucket { full_at: self.newest.expires, interval: self.oldest_or_interval }
    }

    #[inline]
    fn with_tokens(&mut self, now: Nanos, change: impl FnOnce(&mut Bucket)) {
        let mut bucket = self.tokens();
        change(&mut bucket);
        self.newest = Entry { expires: bucket.full_at, amount: bucket.missing(now) };
        self.oldest_or_interval = bucket.interval;
    }

    /// Whether nothing but its own tokens decides what it admits.
    pub fn is_plain_bucket(&self) -> bool {
        self.method == Method::Bucket && self.ledgers.is_none()
    }

    /// Takes the cost if that leaves any of `size` tokens, and returns how many.
    #[inline]
    pub fn take_spare_tokens(&mut self, now: Nanos, cost: u64, size: u64) -> Option<u64> {
        let mut bucket = self.tokens();
        bucket.take(now, cost);
        let missing = bucket.missing(now);
        (missing < size).then(|| {
            self.newest = Entry { expires: bucket.full_at, amount: missing };
            size - missing
        })
    }
}

/// The suppressed strategy. Trypema sheds by the load that it has seen, so it sees every request.
impl Counter {
    #[inline(never)]
    fn add_suppressed(&mut self, place: &Place<'_>, quota: &Quota, cost: u64) {
        self.newest.expires = expiry(quota.rule.kind, place.now);
        place.series(self.seconds).admit(quota.capacity(), self.in_trypema, cost);
        self.in_trypema += cost;
    }

    /// Lets Trypema admit or shed a cost that is past the limit, and counts it if it is admitted.
    /// Returns whether it was, and the share being shed.
    pub fn offer(
        &mut self,
        place: &Place<'_>,
        quota: &Quota,
        cost: u64,
        may_pass: bool,
    ) -> (bool, Option<f64>) {
        self.newest.expires = expiry(quota.rule.kind, place.now);
        // Trypema still counts what was given back, so its limit is higher by that much.
        let returned = if may_pass { self.in_trypema - self.used() } else { 0 };
        place.series(self.seconds).offer(quota.capacity() + returned, self.in_trypema, cost)
    }
}
