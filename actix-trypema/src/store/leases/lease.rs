//! One client's lease.

use crate::{
    clock::Nanos,
    store::{
        decision::{Lease, Paid, Quota, Verdict},
        operation::{Action, Charge, Operation, Settle},
    },
};

pub(super) struct Granted {
    /// The spend that got the lease, with the client's standing at that time.
    grant: Operation,
    lease: Lease,
    since: Nanos,
    pub spent: u64,
}

/// What the spend would take from a lease, or `None` if it must be decided in the store.
#[inline]
pub(super) fn cost_from_lease(operation: &Operation) -> Option<u64> {
    // A block must hold on every instance at once.
    let spend = operation
        .spend()
        .filter(|it| it.charge != Charge::Held && operation.terms.block_for.is_none())?;
    let first = operation.decision.quotas.first()?;
    let is_alike = |quota: &Quota| quota.rule.kind.is_window() && quota.paid == first.paid;
    let is_even =
        operation.decision.quotas.iter().all(is_alike) && first.paid.counted == first.paid.covered;
    is_even.then(|| first.takes(spend.cost))
}

impl Granted {
    pub fn new(grant: &Operation, lease: Lease, now: Nanos) -> Self {
        Self { grant: grant.clone(), lease, since: now, spent: 0 }
    }

    pub fn left(&self) -> u64 {
        self.lease.amount - self.spent
    }

    /// Admits the operation if the lease covers its cost, under the rules that it was granted under.
    #[inline]
    pub fn spend(&mut self, operation: &mut Operation, cost: u64, now: Nanos) -> bool {
        if cost > self.left() || now >= self.lease.expires || !self.has_rules_of(operation) {
            return false;
        }
        self.spent += cost;
        let (decision, age) = (&mut operation.decision, now.saturating_sub(self.since));
        for (quota, granted) in decision.quotas.iter_mut().zip(&self.grant.decision.quotas) {
            (quota.own_limit, quota.used) = (granted.own_limit, granted.used + self.spent);
            quota.frees_in = granted.frees_in.saturating_sub(age);
        }
        (decision.verdict, decision.ticket) = (Verdict::Admitted, self.grant.decision.ticket);
        true
    }

    /// Puts a cost that is given back into the lease that it came from. Returns whether it is one.
    pub fn refund(&mut self, operation: &mut Operation) -> bool {
        let Action::Settle(Settle { ticket, charged, was_held: false, cost: 0 }) = operation.action
        else {
            return false;
        };
        let is_ours = self.grant.decision.ticket == Some(ticket)
            && charged <= self.spent
            && self.has_rules_of(operation)
            && operation.decision.quotas.iter().all(|quota| quota.paid == Paid::default());
        if is_ours {
            self.spent -= charged;
            operation.decision.verdict = Verdict::Admitted;
        }
        is_ours
    }

    /// The operation that gives back what is unspent, if anything is.
    pub fn give_back(&self) -> Option<Operation> {
        let ticket = self.grant.decision.ticket.filter(|_| self.left() > 0)?;
        let settle = Settle { ticket, charged: self.left(), was_held: false, cost: 0 };
        Some(self.grant.followed_by(Action::Settle(settle)))
    }

    #[inline]
    fn has_rules_of(&self, operation: &Operation) -> bool {
        let rule = |quota: &Quota| quota.rule;
        self.grant.terms.strategy == operation.terms.strategy
            && self.grant.decision.quotas.iter().map(rule).eq(operation
                .decision
                .quotas
                .iter()
                .map(rule))
    }
}
