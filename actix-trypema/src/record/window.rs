//! A sliding window: the cost in time buckets, each of which expires a window after its first request.

use super::{
    ledger::Entry,
    open::OpenRecord,
    series::{Kind, SeriesId},
};
use crate::clock::{Nanos, SECOND};

#[derive(Clone, Copy)]
pub struct Window {
    pub id: SeriesId,
    pub limit: u64,
}

impl Window {
    fn length(self) -> Nanos {
        u64::from(self.id.window) * SECOND
    }

    /// When a cost that was charged at that time leaves the window.
    pub fn expiry(self, charged_at: Nanos) -> Nanos {
        charged_at + self.length()
    }

    pub fn frees_in(self, open: &mut OpenRecord<'_>) -> Nanos {
        let now = open.now.steady;
        let series = open.current(self.id).filter(|series| series.total() > 0);
        series.map_or(0, |series| series.oldest().expires - now)
    }

    #[inline(always)]
    pub fn charge(self, open: &mut OpenRecord<'_>, amount: u64) {
        let expires = self.expiry(open.now.steady);
        let width = open.config.bucket_width(self.id.window);
        let series = open.current_or_new(self.id);
        if series.is_open(expires, width) {
            series.add_to_newest(amount);
        } else {
            self.start_bucket(open, expires, amount);
        }
    }

    #[cold]
    fn start_bucket(self, open: &mut OpenRecord<'_>, expires: Nanos, amount: u64) {
        // A held cost is about to be amended, which an archive cannot do once its bucket has closed.
        if open.total(Kind::HELD.of(self.id.window)) > 0 && open.total(self.id) > 0 {
            open.recalled(self.id);
        }
        let archive = open.archive.filter(|_| self.id.kind == Kind::ABSOLUTE);
        let series = open.record.series(self.id);
        if !archive.is_some_and(|archive| archive.start_bucket(series, expires, self.limit)) {
            series.start_entry(expires);
        }
        series.add_to_newest(amount);
    }

    /// Undoes a charge, in the time bucket that it went to.
    pub fn refund(self, open: &mut OpenRecord<'_>, charged_at: Nanos, amount: u64) {
        let charge = Entry { expires: self.expiry(charged_at), amount };
        let width = open.config.bucket_width(self.id.window);
        let Some(series) = open.current(self.id) else { return };
        if charge.expires < series.newest.expires {
            open.recalled(self.id).take(charge, width);
        } else {
            series.take(charge, width);
        }
    }

    /// How long until at least `excess` has left the window, and how much has by then.
    pub fn wait(self, open: &mut OpenRecord<'_>, excess: u64) -> (Nanos, u64) {
        let now = open.now.steady;
        let series = open.current_or_new(self.id);
        let (oldest, total) = (series.oldest(), series.total());
        let freed = if oldest.amount >= excess {
            Some(oldest)
        } else if total - series.newest.amount < excess {
            (total >= excess).then_some(Entry { expires: series.newest.expires, amount: total })
        } else {
            open.recalled(self.id).when_freed(excess)
        };
        // What was used in another store is gone within a window.
        freed.map_or((self.length(), excess), |freed| (freed.expires - now, freed.amount))
    }

    /// Where a hold is noted, and how finely. It ends when its cost leaves the window.
    pub fn hold_place(
        self,
        open: &OpenRecord<'_>,
        charged_at: Nanos,
        held_at: Nanos,
    ) -> (Nanos, Nanos) {
        let width = open.config.bucket_width(self.id.window).min(SECOND);
        (self.expiry(charged_at).min(open.lapse(held_at)), width)
    }
}
