use std::{
    any::Any,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::table::{Entry, Granted, Leases, Stripe};
use crate::{
    key::StoredKey,
    limit::{Decision, Quotas, Reply, Standing},
    store::{
        clock,
        counter::{Answer, Charge, Command, Counter, Opened, Pending, Plan},
        lease_cells::{Cells, LeaseReader, MAX_LEASE, Owner},
    },
};

/// A counter with leases in front. Whatever it asks of the store, it first gives the client's lease
/// back, so one process by itself is exact.
pub(in crate::store) struct LeasedCounter<C> {
    this: Weak<Self>,
    inner: Arc<C>,
    leases: Arc<Leases>,
    terms: u32,
    may_lease: bool,
    /// A backend lasts as long as its limiters.
    _backend: Arc<dyn Any + Send + Sync>,
}

impl<C: Counter + 'static> LeasedCounter<C> {
    pub fn open(
        inner: Arc<C>,
        leases: Arc<Leases>,
        plan: &Plan,
        may_lease: bool,
        backend: Arc<dyn Any + Send + Sync>,
    ) -> Opened {
        let (reader, may_lease) = (leases.reader(plan), may_lease && plan.concurrency().is_none());
        let LeaseReader { terms, .. } = reader;
        let counter = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            inner,
            leases,
            terms,
            may_lease,
            _backend: backend,
        });
        // Limits that come with a request must be compared with the lease's, which the reader cannot.
        let is_limited = plan.rates.iter().all(|rate| rate.limit.is_some());
        Opened { counter, leases: (may_lease && is_limited).then_some(reader) }
    }

    /// Spends from the client's lease, and gives the standing in every window.
    fn spend(&self, lease: &Granted, charge: &Charge) -> Option<Quotas> {
        let (_, left) = self
            .leases
            .cells
            .get(&charge.key)?
            .spend(Owner::new(&charge.key, self.terms), charge.cost)?;
        let age = Duration::from_nanos(clock::now().saturating_sub(lease.time));
        let mut quotas = Quotas::from_slice(&lease.quotas);
        for quota in &mut quotas {
            quota.used = quota.used.saturating_sub(left);
            quota.frees_in = quota.frees_in.map(|frees_in| frees_in.saturating_sub(age));
        }
        Some(quotas)
    }

    /// For a charge that no lease covers: gives the client's lease back, and returns how large a one
    /// to ask for. Leases double while they are used up.
    #[inline]
    fn renew(&self, stripe: &mut Stripe, charge: &Charge, may_lease: bool) -> u64 {
        let (cell, now) = (Cells::index(&charge.key), clock::now());
        let is_busy = may_lease && stripe.saw(&charge.key, now);
        let wanted = match stripe.entries.get_mut(&cell) {
            None if is_busy => charge.cost,
            None => return 0,
            Some(entry) if entry.key == charge.key && entry.lease.is_some() => {
                let amount = entry.lease.as_ref().map_or(0, |lease| lease.amount);
                let spent = self.leases.end(entry).map_or(0, |reservation| reservation.cost);
                if amount - spent < charge.cost { 2 * spent } else { spent }
            }
            // It is another client's, or a request is already asking for this one's.
            Some(entry) => {
                if !is_busy || !self.leases.is_idle(entry, now) {
                    return 0;
                }
                self.leases.end(entry);
                charge.cost
            }
        };
        if wanted == 0 || !may_lease {
            stripe.entries.remove(&cell);
            return 0;
        }
        stripe.entries.insert(cell, Entry { key: charge.key, active: (now, 0), lease: None });
        wanted.max(charge.cost).min(MAX_LEASE)
    }

    /// Takes the lease out of the decision that was asked for one.
    fn keep(&self, stripe: &mut Stripe, charge: &Charge, decision: &mut Decision) {
        let cell = Cells::index(&charge.key);
        // Without its entry, the client has been reset or flushed since it asked.
        let entry =
            stripe.entries.get_mut(&cell).filter(|it| it.key == charge.key && it.lease.is_none());
        let Some(lease) = decision.lease.take() else {
            if entry.is_some() {
                stripe.entries.remove(&cell);
            }
            return;
        };
        let (quotas, amount) = (decision.quotas.clone(), lease.amount);
        decision.quotas.iter_mut().for_each(|quota| quota.used = quota.used.saturating_sub(amount));
        let Some(entry) = entry else { return };
        let (time, standing) = (clock::now(), Standing::of(&quotas).unwrap_or(Standing::UNLIMITED));
        let expires = time + clock::nanos(lease.expires.saturating_duration_since(Instant::now()));
        self.leases.cells.get_or_make(&charge.key).fill(
            Owner::new(&charge.key, self.terms),
            amount,
            expires,
            standing,
        );
        let (reservation, terms, limits) = (lease.reservation, self.terms, charge.limits.clone());
        entry.active = (time, amount);
        entry.lease = Some(Granted { amount, reservation, terms, limits, quotas, time });
    }

    fn keep_later(&self, charge: Charge, pending: Pending) -> Pending {
        let Some(this) = self.this.upgrade() else { return pending };
        Box::pin(async move {
            let mut decision = pending.await;
            if charge.lease > 0 {
                this.keep(&mut this.leases.lock(&charge.key), &charge, &mut decision);
            }
            // What it lacked may have been leased to a request just ahead of it.
            if decision.refusal().is_some()
                && lease_of(&this.leases.lock(&charge.key), &charge.key).is_some()
            {
                return this.decide(&charge).decision().await;
            }
            decision
        })
    }
}

#[inline]
fn lease_of<'a>(stripe: &'a Stripe, key: &StoredKey) -> Option<&'a Granted> {
    stripe.entries.get(&Cells::index(key)).filter(|entry| entry.key == *key)?.lease.as_ref()
}

impl<C: Counter + 'static> Counter for LeasedCounter<C> {
    fn decide(&self, charge: &Charge) -> Answer {
        let stripe = &mut *self.leases.lock(&charge.key);
        let may_lease = self.may_lease && !charge.is_held && !self.leases.is_stopped();
        let is_ours = |lease: &&Granted| {
            may_lease && lease.terms == self.terms && lease.limits == charge.limits
        };
        if let Some(quotas) =
            lease_of(stripe, &charge.key).filter(is_ours).and_then(|it| self.spend(it, charge))
        {
            return Answer::Ready(Decision::admitted(quotas));
        }
        let asking;
        let charge = match self.renew(stripe, charge, may_lease) {
            lease if lease == charge.lease => charge,
            lease => {
                asking = Charge { lease, ..charge.clone() };
                &asking
            }
        };
        let mut answer = self.inner.decide(charge);
        match answer {
            Answer::Ready(ref mut decision) if charge.lease > 0 => {
                self.keep(stripe, charge, decision);
            }
            Answer::Pending(pending) if self.may_lease => {
                return Answer::Pending(self.keep_later(charge.clone(), pending));
            }
            _ => {}
        }
        answer
    }

    fn manage(&self, key: StoredKey, command: Command) -> Reply<Decision> {
        let (mut stripe, cell) = (self.leases.lock(&key), Cells::index(&key));
        if let Some(entry) = stripe.entries.get_mut(&cell).filter(|entry| entry.key == key) {
            self.leases.end(entry);
            stripe.entries.remove(&cell);
        }
        self.inner.manage(key, command)
    }

    fn breaker_is_open(&self) -> Option<bool> {
        self.inner.breaker_is_open()
    }
}
