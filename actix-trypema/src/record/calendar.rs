//! A calendar window: the cost in a period, all of which expires when the period ends.

use std::ops::Range;

use super::{
    ledger::Entry,
    open::OpenRecord,
    operation::Action,
    quota::Quota,
    series::{Kind, SeriesId},
    totals,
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

    pub fn paid_id(self) -> SeriesId {
        Kind::PAID.of(self.0.seconds())
    }

    pub fn holds_id(self) -> SeriesId {
        Kind::HELD.of(self.0.seconds())
    }

    fn is_month(self) -> bool {
        matches!(self.0, RuleKind::Month(_))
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

    /// What it has counted that no running request holds.
    pub fn final_costs(self, open: &mut OpenRecord<'_>) -> u64 {
        open.total(self.id()).saturating_sub(open.total(self.holds_id()))
    }

    pub fn charge(self, open: &mut OpenRecord<'_>, amount: u64) {
        let expires = self.period(open).end;
        // The period can change with a plan. What was counted then ends no later than the new one.
        for id in [self.id(), self.paid_id()] {
            if let Some(series) = open.current(id).filter(|it| it.newest.expires > expires) {
                series.set(Entry { expires, amount: series.total() });
            }
        }
        let series = open.current_or_new(self.id());
        let is_first = series.total() == 0;
        series.add(Entry { expires, amount }, SECOND);
        let used = series.total();
        // Holds that are left are of an earlier period.
        if is_first {
            open.record.end(self.holds_id());
        }
        if self.is_month() {
            totals::add(open, expires, amount, used);
        }
    }

    /// Undoes a charge of this period, even if a change of plan has since brought its end forward.
    pub fn refund(self, open: &mut OpenRecord<'_>, amount: u64) {
        self.remove(open, self.id(), amount);
    }

    /// Takes an amount out of the total of the month that it was charged in, which may have ended.
    pub fn refund_total(self, open: &mut OpenRecord<'_>, charged_at: Nanos, amount: u64) {
        if self.is_month() {
            let age = open.now.steady.saturating_sub(charged_at);
            totals::refund(open, open.now.unix.saturating_sub(age), amount);
        }
    }

    /// Notes that credit pays that much of what is about to be charged.
    pub fn note_paid(self, open: &mut OpenRecord<'_>, amount: u64) {
        if amount > 0 {
            let expires = self.period(open).end;
            open.current_or_new(self.paid_id()).add(Entry { expires, amount }, SECOND);
        }
    }

    pub fn refund_paid(self, open: &mut OpenRecord<'_>, amount: u64) {
        self.remove(open, self.paid_id(), amount);
    }

    fn remove(self, open: &mut OpenRecord<'_>, id: SeriesId, amount: u64) {
        let charge = Entry { expires: self.period(open).end, amount };
        if let Some(series) = open.current(id) {
            series.remove(charge, MAX_NANOS);
        }
    }

    /// Fills in what a quota's balance tells beyond credit. What it has used must be read.
    pub fn describe(self, open: &mut OpenRecord<'_>, quota: &mut Quota, action: &Action) {
        quota.balance.held = open.total(self.holds_id()).min(quota.used);
        if self.is_month() {
            quota.balance.previous = totals::previous(open, self.period(open).start);
        }
        if let Action::Settle(settle) = action
            && self.has_left(open, settle.ticket.time())
        {
            quota.balance.in_earlier_period = quota.takes(settle.charged);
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
