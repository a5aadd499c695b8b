//! One limiter's part in a request, from its decision to its end.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    limiter::{Handle, Limiter},
    line,
    reason::Reason,
    subject::{Fallback, Given, Subject},
};
use crate::{
    key::StoredKey,
    limit::{MAX_COUNT, Strategy},
    record::{Action, Operation, Outcome, Prior, Quota, Settle, Spend, Standing, Ticket, tightest},
    store::Store,
};

/// A cost to be spent, and then what it holds. Dropping it settles that cost and frees its slot, so a
/// panic or a cancelled request leaves nothing behind.
pub struct Claim<L: Handle> {
    pub subject: Subject<L>,
    pub cost: u64,
    pub manner: Manner,
    /// Whether its cost stays if a later decision refuses the request.
    pub outlasts_refusal: bool,
    pub outcome: Outcome,
    /// Whether the store has yet to be told what the cost comes to, and what that is unless it is changed.
    has_open_cost: bool,
    final_cost: u64,
    pub(super) slot: Slot,
}

/// How a cost is spent. It is much the same for all of a limiter's requests.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    pub finality: Finality,
    pub patience: Patience,
    pub is_request: bool,
    pub wants_details: bool,
    /// Whether its quotas will be shown even if another claim is refused.
    pub wants_quotas: bool,
}

/// What can still happen to a cost once it is spent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Finality {
    #[default]
    Final,
    /// It is given back if a later decision refuses the request.
    Returnable,
    /// It is settled later. Until then, a refusal that is due to it alone is provisional.
    Held,
}

/// What follows a refusal.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Patience {
    #[default]
    None,
    /// It is tried again, for its limiter's `max_delay`.
    Brief,
    /// It is tried until it fits.
    Endless,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    None,
    Taken,
    /// It is free for other instances, while this one goes on counting it.
    Withdrawn,
}

impl<L: Handle> Claim<L> {
    /// A final cost, from outside any request.
    #[inline(always)]
    pub fn new(limiter: L, key: StoredKey, cost: u64, given: Given<'_>) -> Self {
        Self::of(Subject::new(limiter, key, given), cost.min(MAX_COUNT))
    }

    #[inline(always)]
    fn of(subject: Subject<L>, cost: u64) -> Self {
        Self {
            subject,
            cost,
            manner: Manner::default(),
            outlasts_refusal: false,
            outcome: Outcome::default(),
            has_open_cost: false,
            final_cost: cost,
            slot: Slot::None,
        }
    }

    pub fn limiter(&self) -> &Arc<Limiter> {
        self.subject.limiter.limiter()
    }

    /// Lets a later decision give the cost back.
    pub fn make_returnable(&mut self) {
        let terms = &self.limiter().terms;
        // Tokens that were given back late would come on top of those that have refilled meanwhile. And
        // a cost that may yet be given back must start no block for another request, and must not be
        // among the final costs that another's charge is reported with.
        let must_hold = self.subject.rules().iter().any(|rule| rule.kind.is_bucket())
            || (terms.blocks() && terms.strategy == Strategy::Absolute)
            || (terms.is_metered && self.subject.has_calendar());
        self.manner.finality = if must_hold { Finality::Held } else { Finality::Returnable };
    }

    /// The operation that spends it, and the store for that.
    #[inline(always)]
    pub(super) fn spend(&mut self, position: usize) -> (&dyn Store, Operation<'_>) {
        let (cost, Manner { is_request, wants_quotas, wants_details, .. }) =
            (self.cost, self.manner);
        let is_held = self.manner.finality == Finality::Held;
        let spend = Action::Spend(Spend { cost, is_held, is_request, wants_quotas, draw: 0.0 });
        let operation = self.subject.operation(spend, &mut self.outcome);
        (&**self.subject.store(), Operation { wants_details, position, ..operation })
    }

    /// Whether a limit or a failure policy keeps its request from being served.
    pub fn stops_request(&self) -> bool {
        !self.outcome.admits() && !self.outcome.is_undecided() && !self.limiter().terms.is_shadow
    }

    /// Whether a limit has refused it, and so its whole request.
    pub fn vetoes(&self) -> bool {
        self.outcome.is_refused() && !self.limiter().terms.is_shadow
    }

    /// For a claim that is not admitted.
    pub(super) fn note_refusal(&self) {
        self.limiter().note_rejection(Reason::of(&self.outcome), Some(&self.subject.key));
    }

    /// Whether its store or its fallback has charged it, or may have.
    pub(super) fn is_charged(&self) -> bool {
        self.outcome.ticket.is_some() || self.subject.fallback().is_some()
    }

    /// Takes on what the store has charged. Its cost comes to `cost`, or stays as it is without one.
    #[inline(always)]
    pub(super) fn hold(&mut self, cost: Option<u64>) {
        if self.is_charged() {
            self.has_open_cost = cost.is_some();
            self.final_cost = cost.unwrap_or(self.cost);
            let takes_slot = Quota::takes_slot(self.subject.rules(), self.subject.priors());
            self.slot = if takes_slot { Slot::Taken } else { Slot::None };
        }
    }

    /// For a charge that has been given back.
    pub(super) fn forget_charge(&mut self) {
        self.outcome.ticket = None;
        if let Some(extras) = &mut self.subject.extras {
            extras.fallback = None;
        }
    }

    pub fn has_open_cost(&self) -> bool {
        self.has_open_cost
    }

    pub fn has_slot(&self) -> bool {
        self.slot != Slot::None
    }

    /// Whether another limiter's held cost stands in for some of its own.
    pub fn is_covered_by_a_hold(&self) -> bool {
        let extras = self.subject.extras.iter();
        let mut shares = extras.flat_map(|extras| extras.priors.iter().zip(&extras.settled));
        shares.any(|(prior, settled)| prior.covered > settled.load(Relaxed))
    }

    /// Changes what an open cost comes to, and what the outcome shows as used.
    pub fn set_cost(&mut self, cost: u64) {
        if !self.has_open_cost {
            return;
        }
        let cost = cost.min(MAX_COUNT);
        let before = std::mem::replace(&mut self.final_cost, cost);
        if let Some(details) = &mut self.outcome.details {
            for quota in details.quotas.iter_mut().filter(|quota| quota.is_rate()) {
                quota.used = quota.used.saturating_sub(quota.needs(before)) + quota.needs(cost);
            }
            self.outcome.standing = tightest(&details.quotas).and_then(Quota::standing);
        } else if let Some(standing) = &mut self.outcome.standing {
            *standing =
                Standing::new(standing.limit, (standing.remaining() + before).saturating_sub(cost));
        }
    }

    /// A claim that any thread can settle, which takes over this one's open cost or else its slot.
    pub(super) fn detach(&mut self, is_cost: bool) -> Claim<Arc<Limiter>> {
        let (limiter, extras) = (Arc::clone(self.limiter()), self.subject.extras.clone());
        let mut other = Claim::of(Subject { limiter, key: self.subject.key, extras }, self.cost);
        other.manner.finality = self.manner.finality;
        other.outcome.verdict = self.outcome.verdict;
        other.outcome.ticket = self.outcome.ticket;
        if is_cost {
            if !self.outcome.drawn().is_empty() {
                other.outcome.details.clone_from(&self.outcome.details);
            }
            other.has_open_cost = std::mem::take(&mut self.has_open_cost);
            other.final_cost = self.final_cost;
        } else {
            other.slot = std::mem::replace(&mut self.slot, Slot::None);
        }
        other
    }

    /// Makes its cost final. Returns what a shared store must be told of that.
    #[inline(always)]
    pub(super) fn end_cost(&mut self) -> Option<Action> {
        let cost = std::mem::take(&mut self.has_open_cost).then_some(self.final_cost)?;
        let (charged, is_held) = (self.cost, self.manner.finality == Finality::Held);
        if cost > 0 && self.subject.extras.is_some() {
            self.share_final_cost(cost);
        }
        let settlement = |ticket: Ticket| {
            let is_news = is_held || cost != charged || matches!(ticket, Ticket::Followed(_));
            let held_at = is_held.then(|| ticket.time());
            is_news.then_some(Settle { ticket, charged, held_at, cost })
        };
        if self.limiter().terms.is_metered && self.manner.finality != Finality::Final {
            return self.end_metered(cost, &settlement);
        }
        self.end(|ticket| settlement(ticket).map(Action::Settle))
    }

    /// As [`end`](Self::end), and reports the cost.
    #[inline(never)]
    fn end_metered(
        &mut self,
        cost: u64,
        settlement: &impl Fn(Ticket) -> Option<Settle>,
    ) -> Option<Action> {
        let charge = self.subject.charge_of(cost);
        if charge.is_some()
            && self.is_counted_by_store()
            && self.subject.has_calendar()
            && let Some(settle) = self.outcome.ticket.and_then(settlement)
        {
            self.subject.settle_and_report(settle, self.outcome.drawn(), charge);
            return None;
        }
        let action = self.end(|ticket| settlement(ticket).map(Action::Settle));
        charge.inspect(|charge| charge.report(&self.limiter().on_charge));
        action
    }

    /// For a request that is served: reports its cost, or sees to it that its end does.
    #[inline]
    pub(super) fn meter(&mut self) {
        let cost = self.cost;
        if self.manner.finality != Finality::Final {
            (self.has_open_cost, self.final_cost) = (true, cost);
        } else if let Some(mut charge) = self.subject.charge_of(cost) {
            if self.outcome.details.is_none() {
                let calendars = self.subject.quotas().filter(|quota| quota.rule.kind.is_calendar());
                for (quota, after) in calendars.zip(self.outcome.final_costs) {
                    charge.note_window(&quota, after, quota.takes(cost));
                }
            } else if self.is_counted_by_store() {
                charge.note_quotas(self.outcome.quotas(), |quota| quota.takes(cost));
            }
            charge.report(&self.limiter().on_charge);
        }
    }

    fn is_counted_by_store(&self) -> bool {
        self.outcome.is_admitted() && self.subject.fallback().is_none()
    }

    /// Notes how much of the final cost the limiters that share the request's counts have charged.
    fn share_final_cost(&mut self, cost: u64) {
        let extras = self.subject.extras();
        if extras.settled.is_empty() {
            extras.priors.iter_mut().for_each(|prior| prior.counted = prior.covered);
            return;
        }
        extras.priors.resize(extras.settled.len(), Prior::default());
        for (prior, settled) in extras.priors.iter_mut().zip(&extras.settled) {
            prior.counted = settled.fetch_max(cost, Relaxed);
        }
    }

    /// Frees its slot. Returns what a shared store must be told of that.
    #[inline(always)]
    pub(super) fn end_slot(&mut self) -> Option<Action> {
        let action = match std::mem::replace(&mut self.slot, Slot::None) {
            Slot::None => return None,
            Slot::Taken => Action::FreeSlot,
            Slot::Withdrawn => Action::EndSlot,
        };
        self.end(|_| Some(action))
    }

    /// As [`end_slot`](Self::end_slot), but this instance counts the slot until that is called.
    pub(super) fn withdraw_slot(&mut self) -> Option<Action> {
        let is_in_store = self.limiter().is_shared && self.is_counted_by_store();
        (self.slot == Slot::Taken && is_in_store).then(|| {
            self.slot = Slot::Withdrawn;
            Action::WithdrawSlot
        })
    }

    /// Tells the stores in this process at once, and returns what is left for a shared one.
    #[inline(always)]
    fn end(&self, action: impl Fn(Ticket) -> Option<Action>) -> Option<Action> {
        if let Some(fallback) = self.subject.fallback()
            && let Some(action) = action(fallback.ticket)
        {
            self.tell_fallback(fallback, action);
        }
        let action = action(self.outcome.ticket?)?;
        if self.limiter().is_shared {
            return Some(action);
        }
        self.tell(action);
        None
    }

    #[cold]
    fn tell_fallback(&self, fallback: &Fallback, action: Action) {
        let mut outcome = Outcome::default();
        let operation = self.subject.operation(action, &mut outcome);
        fallback.store.apply(&mut [Operation { rules: &fallback.rules, ..operation }]);
    }

    /// The operation for what [`end_cost`](Self::end_cost) or [`end_slot`](Self::end_slot) has returned.
    #[inline(always)]
    pub(super) fn ending<'a>(&'a self, action: Action, outcome: &'a mut Outcome) -> Operation<'a> {
        Operation { drawn: self.outcome.drawn(), ..self.subject.operation(action, outcome) }
    }

    fn tell(&self, action: Action) {
        let (subject, mut outcome) = (&self.subject, Outcome::default());
        subject.store().apply(&mut [self.ending(action, &mut outcome)]);
        line::wake(self.limiter(), &subject.key);
    }

    #[inline(never)]
    fn end_all(&mut self) {
        for action in [self.end_cost(), self.end_slot()].into_iter().flatten() {
            self.tell(action);
        }
    }
}

impl<L: Handle> Drop for Claim<L> {
    fn drop(&mut self) {
        if self.has_open_cost() || self.has_slot() {
            self.end_all();
        }
    }
}
