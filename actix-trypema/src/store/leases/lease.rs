//! One client's lease.

use crate::{
    clock::Nanos,
    store::{
        decision::{Lease, Paid, Quota, Standing, Verdict},
        operation::{Action, Charge, Operation, RulesId, Settle},
    },
};

pub(super) struct Granted {
    /// The spend that got the lease, with the client's standing at that time.
    grant: Operation,
    /// `None` if no window is limited.
    standing: Option<Standing>,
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
    // A bucket would refill while its lease is unspent, and so allow more than its size at once.
    let is_alike = |Quota { rule, paid, .. }: &Quota| {
        rule.kind.is_window() && !rule.kind.is_bucket() && *paid == first.paid
    };
    let is_even =
        operation.decision.quotas.iter().all(is_alike) && first.paid.counted == first.paid.covered;
    is_even.then(|| first.takes(spend.cost))
}

impl Granted {
    pub fn new(grant: &Operation, lease: Lease, now: Nanos) -> Self {
        let standing = Standing::of(&grant.decision.quotas);
        Self { grant: grant.clone(), standing, lease, since: now, spent: 0 }
    }

    pub fn left(&self) -> u64 {
        self.lease.amount - self.spent
    }

    /// Leases double, so the latest is about half of a burst. It is 0 for a client that used none.
    pub fn size_for_next_burst(&self) -> u64 {
        if self.spent == 0 { 0 } else { self.lease.amount.max(2 * self.spent) }
    }

    /// Admits the operation if the lease covers its cost, under the rules that it was granted under.
    #[inline]
    pub fn spend(&mut self, operation: &mut Operation, cost: u64, now: Nanos) -> bool {
        if !self.take(operation.rules_id, cost, now) {
            return false;
        }
        let (decision, age) = (&mut operation.decision, now.saturating_sub(self.since));
        for (quota, granted) in decision.quotas.iter_mut().zip(&self.grant.decision.quotas) {
            (quota.own_limit, quota.used) = (granted.own_limit, granted.used + self.spent);
            quota.frees_in = granted.frees_in.saturating_sub(age);
        }
        (decision.verdict, decision.ticket) = (Verdict::Admitted, self.grant.decision.ticket);
        true
    }

    /// As [`Store::spend_leased`](crate::store::Store::spend_leased).
    #[inline]
    pub fn spend_briefly(&mut self, rules: RulesId, cost: u64, now: Nanos) -> Option<Standing> {
        let Standing { limit, remaining } = self.standing?;
        self.take(rules, cost, now)
            .then(|| Standing { limit, remaining: remaining.saturating_sub(self.spent) })
    }

    #[inline]
    fn take(&mut self, rules: RulesId, cost: u64, now: Nanos) -> bool {
        let can = rules == self.grant.rules_id && cost <= self.left() && now < self.lease.expires;
        self.spent += if can { cost } else { 0 };
        can
    }

    /// Puts a cost that is given back into the lease that it came from. Returns whether it is one.
    pub fn refund(&mut self, operation: &mut Operation) -> bool {
        let Action::Settle(Settle { ticket, charged, was_held: false, cost: 0 }) = operation.action
        else {
            return false;
        };
        let is_ours = self.grant.decision.ticket == Some(ticket)
            && charged <= self.spent
            && self.grant.rules_id == operation.rules_id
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
}
