//! A record at one moment, as the rules see it.

use super::{
    archive::Archive,
    ledger::Entry,
    record::Record,
    series::{Kind, Series, SeriesId},
};
use crate::clock::{MAX_NANOS, Nanos, SECOND};

/// The time between two tickets that must be told apart.
pub const TICK: Nanos = 1000;
/// In a shared store, a hold that its instance no longer renews becomes a plain count after this.
pub const HOLD_LIFETIME: Nanos = 30 * SECOND;
/// A stored series counts its entries in 16 bits.
const MAX_STORED_BUCKETS: u64 = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    /// On the record's clock, which never steps back.
    pub steady: Nanos,
    /// The time of day. It may be 0 where no calendar window is read.
    pub unix: Nanos,
}

/// How one backend counts, whatever the rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Config {
    /// The backend's own window, in seconds.
    pub window: u64,
    /// In milliseconds, if it was set.
    pub bucket_size: Option<u64>,
    pub hard_limit_factor: f64,
    /// For how long the suppressed strategy keeps a share that it has worked out.
    pub factor_lifetime: Nanos,
    /// The caller's id, in a store that instances share. They can die there, so what they hold lapses.
    pub instance: Option<u32>,
}

pub struct OpenRecord<'a> {
    pub record: &'a mut Record,
    pub now: Moment,
    pub config: &'a Config,
    pub archive: Option<&'a dyn Archive>,
}

impl Moment {
    /// On the scale that a series of this kind has its times on.
    pub fn of(self, kind: Kind) -> Nanos {
        if kind.follows_calendar() { self.unix } else { self.steady }
    }
}

impl Config {
    /// In milliseconds. A time bucket expires by its first request's time, so its later requests leave
    /// the window early. The default bounds that at 1% of the window.
    pub fn bucket_size(&self, window: u64) -> u64 {
        let default = window * 10 - 1;
        // A size that suits the backend's own window may be too coarse for another.
        self.bucket_size.filter(|&size| size < default || window == self.window).unwrap_or(default)
    }

    /// For how long a time bucket takes requests. As in Trypema, that is a millisecond more than its size.
    pub fn bucket_width(&self, window: u32) -> Nanos {
        let width = (self.bucket_size(window.into()) + 1) * 1_000_000;
        let least = self.instance.map_or(0, |_| u64::from(window) * (SECOND / MAX_STORED_BUCKETS));
        width.max(least)
    }

    /// `shared` where instances can die, and else for ever.
    pub fn lifetime(&self, shared: Nanos) -> Nanos {
        self.instance.map_or(MAX_NANOS, |_| shared)
    }
}

impl OpenRecord<'_> {
    #[inline(always)]
    pub fn live(&self, id: SeriesId) -> Option<Entry> {
        self.record.live(id, self.now.of(id.kind))
    }

    /// The series without what has expired, if the record has it.
    #[inline(always)]
    pub fn current(&mut self, id: SeriesId) -> Option<&mut Series> {
        let series = self.record.get_mut(id)?;
        drop_expired(series, self.now.of(id.kind), self.archive);
        Some(series)
    }

    /// As [`current`](Self::current), for a series that is about to be added to.
    #[inline(always)]
    pub fn current_or_new(&mut self, id: SeriesId) -> &mut Series {
        let series = self.record.series(id);
        drop_expired(series, self.now.of(id.kind), self.archive);
        series
    }

    #[inline(always)]
    pub fn total(&mut self, id: SeriesId) -> u64 {
        self.current(id).map_or(0, |series| series.total())
    }

    /// Makes the series one entry.
    #[inline(always)]
    pub fn put(&mut self, id: SeriesId, expires: Nanos, amount: u64) {
        self.record.series(id).set(Entry { expires, amount });
    }

    /// The series, with every entry in the record.
    pub fn recalled(&mut self, id: SeriesId) -> &mut Series {
        let series = self.record.series(id);
        if let Some(archive) = self.archive.filter(|_| series.is_archived) {
            archive.recall(series, self.now.steady);
        }
        series
    }

    /// Adds another record's counts. Of other series that both have, the one that lasts longer stays.
    pub fn merge(&mut self, other: &mut OpenRecord<'_>) {
        let ids: Vec<_> = other.record.iter().map(Series::id).collect();
        for id in ids.into_iter().filter(|&id| id != SeriesId::default()) {
            let (theirs, ours) = (other.recalled(id), self.recalled(id));
            let is_count = matches!(id.kind, Kind::ABSOLUTE | Kind::SUPPRESSED | Kind::CALENDAR);
            if is_count || matches!(id.kind, Kind::CREDIT | Kind::PAID) {
                theirs.entries().for_each(|entry| ours.add(entry, 1));
            } else if theirs.newest.expires > ours.newest.expires {
                ours.clone_from(theirs);
            }
        }
    }

    /// The time of a charge that is made now. One that follows a reset at the same moment must be told
    /// from one that came before it.
    #[inline(always)]
    pub fn ticket(&self) -> Nanos {
        let reset = self.live(Kind::LAST_RESET.of(0)).filter(|it| it.amount >= self.now.steady);
        reset.map_or(self.now.steady, |reset| reset.amount + TICK)
    }

    /// Whether a charge with this ticket has been forgotten, and so is not given back.
    pub fn was_reset_since(&self, ticket: Nanos) -> bool {
        self.live(Kind::LAST_RESET.of(0)).is_some_and(|reset| ticket <= reset.amount)
    }

    /// When a hold that was made or renewed at `held_at` lapses.
    pub fn lapse(&self, held_at: Nanos) -> Nanos {
        held_at + self.config.lifetime(HOLD_LIFETIME)
    }
}

#[inline(always)]
fn drop_expired(series: &mut Series, now: Nanos, archive: Option<&dyn Archive>) {
    if series.oldest().expires > now {
        return;
    }
    match archive.filter(|_| series.is_archived) {
        Some(archive) => archive.drop_expired(series, now),
        None => series.drop_expired(now),
    }
}
