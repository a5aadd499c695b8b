//! A calendar window: the cost in a period, all of which expires when the period ends.

use std::ops::Range;

use super::{
    ledger::Entry,
    open::OpenRecord,
    series::{Kind, SeriesId},
};
use crate::{
    clock::{MAX_NANOS, Nanos, SECOND},
    limit::RuleKind,
};

#[derive(Clone, Copy)]
pub struct Calendar(pub RuleKind);

impl Calendar {
    pub fn id(self) -> SeriesId {
        Kind::CALENDAR.of(self.0.seconds())
    }

    /// The present one, by the time of day.
    fn period(self, open: &OpenRecord<'_>) -> Range<Nanos> {
        let period = self.0.period(open.now.unix / SECOND);
        period.start * SECOND..period.end * SECOND
    }

    /// Whether a cost that was charged at that time on the record's clock is of an earlier period.
    pub fn has_left(self, open: &OpenRecord<'_>, charged_at: Nanos) -> bool {
        open.now.steady.saturating_sub(charged_at) > open.now.unix - self.period(open).start
    }

    pub fn frees_in(self, open: &mut OpenRecord<'_>) -> Nanos {
        let series = open.current(self.id()).filter(|series| series.total() > 0);
        let oldest = series.map(|series| series.oldest().expires);
        oldest.unwrap_or_else(|| self.period(open).end) - open.now.unix
    }

    pub fn charge(self, open: &mut OpenRecord<'_>, amount: u64) {
        let expires = self.period(open).end;
        let series = open.current_or_new(self.id());
        let used = series.total();
        // The period can change with a plan. What was counted then ends no later than the new one.
        if series.newest.expires > expires {
            series.set(Entry { expires, amount: used });
        }
        series.add(Entry { expires, amount }, SECOND);
        // Holds that are left are of an earlier period.
        if used == 0 {
            open.record.end(Kind::HELD.of(self.0.seconds()));
        }
    }

    /// Undoes a charge of this period, even if a change of plan has since brought its end forward.
    pub fn refund(self, open: &mut OpenRecord<'_>, amount: u64) {
        let charge = Entry { expires: self.period(open).end, amount };
        if let Some(series) = open.current(self.id()) {
            series.remove(charge, MAX_NANOS);
        }
    }

    /// How long until at least `excess` has left the window, and how much has by then.
    pub fn wait(self, open: &mut OpenRecord<'_>, excess: u64) -> (Nanos, u64) {
        let freed = open.current(self.id()).and_then(|series| series.when_freed(excess));
        let freed =
            freed.unwrap_or_else(|| Entry { expires: self.period(open).end, amount: excess });
        (freed.expires - open.now.unix, freed.amount)
    }
}
