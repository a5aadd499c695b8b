//! Leads each step of a decision to the kind of rule that it is under.
//!
//! A window counts a held cost at once, and notes beside it that this part may yet be given back.

use super::{
    bucket::Bucket,
    calendar::Calendar,
    credit,
    ledger::Entry,
    open::OpenRecord,
    operation::{Action, Settle},
    overrides,
    quota::Quota,
    series::{Kind, SeriesId},
    slots::Slots,
    window::Window,
};
use crate::{
    clock::{Nanos, SECOND},
    limit::{RuleKind, Strategy},
};

#[derive(Clone, Copy)]
pub enum Counter {
    Window(Window),
    Calendar(Calendar),
    Bucket(Bucket),
    Slots,
}

/// With the client's override, if it has one.
#[inline(always)]
pub fn in_force(open: &OpenRecord<'_>, mut quota: Quota) -> Quota {
    if let Some(limit) = overrides::get(open, quota.rule.kind.seconds()) {
        quota.set_override(limit);
    }
    quota
}

/// As [`in_force`], with what the client has used and the room that its credit adds.
#[inline(always)]
pub fn read(open: &mut OpenRecord<'_>, quota: Quota, strategy: Strategy) -> Quota {
    let mut quota = in_force(open, quota);
    quota.used += Counter::of(&quota, strategy).used(open);
    if quota.takes_credit && credit::is_involved(open) {
        quota.balance = credit::balance(open, quota);
    }
    quota
}

/// As [`read`], with all else that an outcome's details tell.
#[inline(always)]
pub fn read_all(
    open: &mut OpenRecord<'_>,
    quota: Quota,
    strategy: Strategy,
    action: &Action,
) -> Quota {
    let mut quota = read(open, quota, strategy);
    let counter = Counter::of(&quota, strategy);
    quota.frees_in = counter.frees_in(open);
    if let Counter::Calendar(calendar) = counter {
        calendar.describe(open, &mut quota, action);
    }
    quota
}

impl Counter {
    #[inline(always)]
    pub fn of(quota: &Quota, strategy: Strategy) -> Self {
        match quota.rule.kind {
            RuleKind::Sliding(seconds) => {
                let kind = match strategy {
                    Strategy::Absolute => Kind::ABSOLUTE,
                    Strategy::Suppressed => Kind::SUPPRESSED,
                };
                Self::Window(Window { id: kind.of(seconds), limit: quota.capacity() })
            }
            RuleKind::Bucket(seconds, _) => {
                Self::Bucket(Bucket::new(seconds, quota.rule.limit.unwrap_or(0)))
            }
            RuleKind::AtOnce => Self::Slots,
            kind => Self::Calendar(Calendar(kind)),
        }
    }

    #[inline(always)]
    pub fn used(self, open: &mut OpenRecord<'_>) -> u64 {
        match self {
            Self::Window(window) => open.total(window.id),
            Self::Calendar(calendar) => open.total(calendar.id()),
            Self::Bucket(bucket) => bucket.used(open),
            Self::Slots => Slots::used(open),
        }
    }

    /// Until what is used next falls, or 0.
    pub fn frees_in(self, open: &mut OpenRecord<'_>) -> Nanos {
        match self {
            Self::Window(window) => window.frees_in(open),
            Self::Calendar(calendar) => calendar.frees_in(open),
            Self::Bucket(bucket) => bucket.frees_in(open),
            Self::Slots => 0,
        }
    }

    /// The part of what is used that running requests hold.
    pub fn held(self, open: &mut OpenRecord<'_>) -> u64 {
        match self {
            Self::Bucket(bucket) => bucket.held(open),
            Self::Slots => Slots::used(open),
            _ => open.total(self.holds()),
        }
    }

    /// Counts the amount from now, whatever the limit.
    #[inline(always)]
    pub fn charge(self, open: &mut OpenRecord<'_>, amount: u64) {
        match self {
            Self::Window(window) => window.charge(open, amount),
            Self::Calendar(calendar) => calendar.charge(open, amount),
            Self::Bucket(bucket) => bucket.amend(open, amount, 0),
            Self::Slots => Slots::change(open, |count| count + amount),
        }
    }

    /// As [`charge`](Self::charge), for an amount that will be settled.
    #[inline(always)]
    pub fn hold(self, open: &mut OpenRecord<'_>, ticket: Nanos, amount: u64) {
        match self {
            Self::Bucket(bucket) => bucket.hold(open, ticket, amount),
            Self::Slots => self.charge(open, amount),
            _ => {
                self.charge(open, amount);
                self.note_hold(open, ticket, ticket, amount);
            }
        }
    }

    /// Takes `charged` back, and counts `due` from now. A window that the charge has already left gets
    /// only the excess. Returns whether the charge was still there.
    #[inline(always)]
    pub fn settle(
        self,
        open: &mut OpenRecord<'_>,
        settle: &Settle,
        charged: u64,
        due: u64,
    ) -> bool {
        let charged_at = settle.ticket.time();
        let has_left = self.has_left(open, charged_at);
        let was_kept = charged > 0 && !open.was_reset_since(charged_at);
        let is_there = was_kept && !has_left;
        match self {
            Self::Window(window) if is_there => window.refund(open, charged_at, charged),
            Self::Calendar(calendar) if is_there => {
                calendar.refund(open, charged);
                calendar.refund_total(open, charged_at, charged);
            }
            Self::Calendar(calendar) if was_kept => {
                calendar.refund_total(open, charged_at, charged.saturating_sub(due));
            }
            Self::Bucket(bucket) => {
                let taken = match settle.held_at {
                    Some(held_at) => bucket.release(open, held_at, charged),
                    None if is_there => charged,
                    None => 0,
                };
                bucket.amend(open, due, taken);
                return is_there;
            }
            Self::Slots => return false,
            _ => {}
        }
        if let Some(held_at) = settle.held_at.filter(|_| was_kept) {
            self.end_hold(open, charged_at, held_at, charged);
        }
        let due = if has_left { due.saturating_sub(charged) } else { due };
        if due > 0 {
            self.charge(open, due);
        }
        is_there
    }

    /// Makes a hold last from `ticket` on.
    pub fn renew(self, open: &mut OpenRecord<'_>, hold: &Settle, ticket: Nanos, amount: u64) {
        let (charged_at, held_at) = (hold.ticket.time(), hold.held_at.unwrap_or(0));
        match self {
            Self::Bucket(bucket) => {
                let taken = bucket.release(open, held_at, amount);
                bucket.amend(open, 0, taken);
                bucket.hold(open, ticket, amount);
            }
            Self::Slots => {}
            _ if self.has_left(open, charged_at) || open.was_reset_since(charged_at) => {}
            _ => {
                self.end_hold(open, charged_at, held_at, amount);
                self.note_hold(open, charged_at, ticket, amount);
            }
        }
    }

    /// For a cost that does not fit in a window or a bucket: how long until it does, and the room then.
    pub fn wait(self, open: &mut OpenRecord<'_>, quota: &Quota, cost: u64) -> (Nanos, u64) {
        // What credit has paid frees nothing, so there is room only once all has gone.
        if let (Self::Calendar(calendar), 1..) = (self, quota.balance.added_room) {
            return (calendar.wait(open, quota.used).0, quota.highest_cost());
        }
        // A retry must find room for all of its cost, even if some of this request's is paid.
        let excess = quota.used + cost - quota.capacity();
        let (wait, freed) = match self {
            Self::Window(window) => window.wait(open, excess),
            Self::Calendar(calendar) => calendar.wait(open, excess),
            Self::Bucket(bucket) => {
                (bucket.wait(open, quota.capacity(), cost + quota.prior.used), excess)
            }
            Self::Slots => (SECOND, excess),
        };
        (wait, cost + freed - excess)
    }

    #[inline(always)]
    fn has_left(self, open: &OpenRecord<'_>, charged_at: Nanos) -> bool {
        match self {
            Self::Window(window) => window.expiry(charged_at) <= open.now.steady,
            Self::Calendar(calendar) => calendar.has_left(open, charged_at),
            Self::Bucket(_) | Self::Slots => false,
        }
    }

    /// The series in which a window notes its holds.
    #[inline(always)]
    fn holds(self) -> SeriesId {
        Kind::HELD.of(match self {
            Self::Window(window) => window.id.window,
            Self::Calendar(calendar) => calendar.id().window,
            Self::Bucket(_) | Self::Slots => 0,
        })
    }

    /// When the note of a hold expires, and how finely such notes are kept.
    #[inline(always)]
    fn hold_place(
        self,
        open: &OpenRecord<'_>,
        charged_at: Nanos,
        held_at: Nanos,
    ) -> (Nanos, Nanos) {
        match self {
            Self::Window(window) => window.hold_place(open, charged_at, held_at),
            _ => (open.lapse(held_at), SECOND),
        }
    }

    #[inline(always)]
    fn note_hold(self, open: &mut OpenRecord<'_>, charged_at: Nanos, held_at: Nanos, amount: u64) {
        let (expires, width) = self.hold_place(open, charged_at, held_at);
        open.current_or_new(self.holds()).add(Entry { expires, amount }, width);
    }

    #[inline(always)]
    fn end_hold(self, open: &mut OpenRecord<'_>, charged_at: Nanos, held_at: Nanos, amount: u64) {
        let (expires, width) = self.hold_place(open, charged_at, held_at);
        if let Some(holds) = open.current(self.holds()) {
            holds.remove(Entry { expires, amount }, width);
        }
    }
}
