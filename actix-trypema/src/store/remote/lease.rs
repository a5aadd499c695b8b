//! One client's lease.

use super::order::Order;
use crate::{
    clock::Nanos,
    record::{Action, Operation, Outcome, Prior, Settle, Standing, Verdict},
};

pub(super) struct Granted {
    /// The spend that got the lease, and the client's standing at that time.
    order: Order,
    outcome: Outcome,
    is_overridden: bool,
    amount: u64,
    since: Nanos,
    expires: Nanos,
    pub spent: u64,
}

/// What the spend would take from a lease, or `None` if it must be decided in the store.
pub(super) fn cost_from_lease(operation: &Operation<'_>) -> Option<u64> {
    // A block must hold on every instance at once.
    let spend = operation.action.spend().filter(|it| !it.is_held && !operation.terms.blocks())?;
    // A bucket would refill while its lease is unspent, and so allow more than its size at once.
    let are_windows = operation.rules.iter().all(|it| it.kind.is_window() && !it.kind.is_bucket());
    // Only the store can tell which charge crosses a share of a limit.
    if operation.terms.is_metered && operation.rules.iter().any(|it| it.kind.is_calendar()) {
        return None;
    }
    let first = operation.priors.first().copied().unwrap_or_default();
    let is_even = first.counted == first.covered && operation.priors.iter().all(|it| *it == first);
    (are_windows && is_even).then(|| spend.cost.saturating_sub(first.covered))
}

/// Whether no other limiter has a share in its cost.
pub(super) fn pays_alone(operation: &Operation<'_>) -> bool {
    operation.priors.iter().all(|prior| *prior == Prior::default())
}

impl Granted {
    pub fn new(order: &Order, outcome: &Outcome, amount: u64, now: Nanos, expires: Nanos) -> Self {
        let is_overridden = outcome.quotas().iter().any(|quota| quota.is_overridden);
        Self {
            order: order.clone(),
            outcome: outcome.clone(),
            is_overridden,
            amount,
            since: now,
            expires,
            spent: 0,
        }
    }

    pub fn left(&self) -> u64 {
        self.amount - self.spent
    }

    /// Leases double, so the latest is about half of a burst. It is 0 for a client that used none.
    pub fn size_for_next_burst(&self) -> u64 {
        if self.spent == 0 { 0 } else { self.amount.max(2 * self.spent) }
    }

    fn is_for(&self, operation: &Operation<'_>) -> bool {
        *self.order.rules == *operation.rules
            && self.order.terms.strategy == operation.terms.strategy
    }

    /// Admits the operation if the lease covers its cost, under the rules that it was granted under.
    pub fn spend(&mut self, operation: &mut Operation<'_>, cost: u64, now: Nanos) -> bool {
        if cost > self.left() || now >= self.expires || !self.is_for(operation) {
            return false;
        }
        self.spent += cost;
        let outcome = &mut *operation.outcome;
        outcome.verdict = Verdict::Admitted;
        outcome.ticket = self.outcome.ticket;
        outcome.standing = (self.outcome.standing)
            .map(|it| Standing::new(it.limit, it.remaining().saturating_sub(self.spent)));
        if operation.wants_details || self.is_overridden {
            outcome.details.clone_from(&self.outcome.details);
            for quota in &mut outcome.details_mut().quotas {
                quota.used += self.spent;
                quota.frees_in = quota.frees_in.saturating_sub(now.saturating_sub(self.since));
            }
        }
        true
    }

    /// Puts a cost that is given back into the lease that it came from. Returns whether it is one.
    pub fn refund(&mut self, operation: &mut Operation<'_>) -> bool {
        let Action::Settle(Settle { ticket, charged, held_at: None, cost: 0 }) = operation.action
        else {
            return false;
        };
        let is_ours = self.outcome.ticket == Some(ticket)
            && charged <= self.spent
            && self.is_for(operation)
            && pays_alone(operation);
        if is_ours {
            self.spent -= charged;
            operation.outcome.verdict = Verdict::Admitted;
        }
        is_ours
    }

    /// Gives back what is unspent, if anything is.
    pub fn give_back(&self, send: impl FnOnce(Order)) {
        if let Some(ticket) = self.outcome.ticket.filter(|_| self.left() > 0) {
            let settle = Settle { ticket, charged: self.left(), held_at: None, cost: 0 };
            send(self.order.followed_by(Action::Settle(settle)));
        }
    }
}
