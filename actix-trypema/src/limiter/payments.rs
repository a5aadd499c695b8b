//! Charges a request to a budget once, when several of the limiters that it meets share one.
//!
//! Under each rule, the request pays the highest cost that any of those limiters gives it.

use std::{
    mem::Discriminant,
    sync::{Arc, Mutex},
};

use super::limiter::Limiter;
use crate::{
    key::{Namespace, StoredKey},
    limit::{RuleKind, Strategy},
    store::{Action, Charge, Operation, Paid},
    sync::lock,
};

/// What one request has paid. Clones share it.
#[derive(Clone, Default)]
pub struct Payments(Arc<Mutex<Book>>);

#[derive(Clone, Default)]
struct Book {
    /// The addresses of the limiters that have decided the request.
    limiters: Vec<usize>,
    payments: Vec<(Count, Payment)>,
}

/// One of a client's counts in one store.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Count {
    /// Its address.
    store: usize,
    namespace: Namespace,
    key: StoredKey,
    kind: (Discriminant<RuleKind>, u32),
    /// Each strategy has its own windows, but both have the same slots.
    strategy: Option<Strategy>,
}

#[derive(Clone, Copy, Default)]
struct Payment {
    /// The highest cost so far, held or not.
    charged: u64,
    /// The highest cost that is final.
    settled: u64,
}

impl Payments {
    /// Whether this very limiter has decided the request already, as when it wraps it twice.
    pub fn has_met(&self, limiter: &Arc<Limiter>) -> bool {
        lock(&self.0).limiters.contains(&Arc::as_ptr(limiter).addr())
    }

    /// Tells the operations of one decision what is paid under each of their rules.
    pub fn deduct<'a>(
        &self,
        limiters: impl Iterator<Item = &'a Arc<Limiter>>,
        operations: &mut [Operation],
    ) {
        let limiters: Vec<_> = limiters.collect();
        let mut before = lock(&self.0).clone();
        let mut planned = before.clone();
        // A limiter in shadow mode may charge nothing, so the others cannot leave a cost to it.
        for is_shadow in [false, true] {
            let pairs = limiters.iter().zip(&mut *operations);
            for (limiter, operation) in pairs.filter(|(it, _)| it.terms.is_shadow == is_shadow) {
                let mut may_change = false;
                for quota in &mut operation.decision.quotas {
                    let count = Count::new(limiter, operation.key, quota.rule.kind);
                    let others = *planned.payment(count);
                    quota.paid =
                        Paid { counted: before.payment(count).charged, covered: others.charged };
                    may_change |= quota.rule.kind.is_window() && others.charged > others.settled;
                }
                // If another limiter gives back what covers this cost, this one must charge it after all.
                if let (Action::Spend(spend), true) = (&mut operation.action, may_change) {
                    spend.charge = Charge::Held;
                }
                planned.add(limiter, operation);
            }
        }
    }

    /// Notes a limiter's decision to serve the request.
    pub fn note(&self, limiter: &Arc<Limiter>, operation: &Operation) {
        let mut book = lock(&self.0);
        book.limiters.push(Arc::as_ptr(limiter).addr());
        if operation.decision.ticket.or(operation.decision.fallback_ticket).is_some() {
            book.add(limiter, operation);
        }
    }

    /// Notes a held cost's final amount, and tells its spend how much of that is paid already.
    pub(super) fn settle(&self, limiter: &Limiter, spend: &mut Operation, cost: u64) {
        let mut book = lock(&self.0);
        for quota in &mut spend.decision.quotas {
            let payment = book.payment(Count::new(limiter, spend.key, quota.rule.kind));
            quota.paid.counted = payment.settled;
            payment.settled = payment.settled.max(cost);
        }
    }
}

impl Book {
    fn payment(&mut self, count: Count) -> &mut Payment {
        let index =
            self.payments.iter().position(|(other, _)| *other == count).unwrap_or_else(|| {
                self.payments.push((count, Payment::default()));
                self.payments.len() - 1
            });
        &mut self.payments[index].1
    }

    fn add(&mut self, limiter: &Limiter, operation: &Operation) {
        let Some(spend) = operation.spend() else { return };
        for quota in &operation.decision.quotas {
            let payment = self.payment(Count::new(limiter, operation.key, quota.rule.kind));
            payment.charged = payment.charged.max(quota.demand(spend.cost));
            if spend.charge != Charge::Held {
                payment.settled = payment.settled.max(spend.cost);
            }
        }
    }
}

impl Count {
    fn new(limiter: &Limiter, key: StoredKey, kind: RuleKind) -> Self {
        let (store, terms) = (Arc::as_ptr(&limiter.store).addr(), limiter.terms);
        Self {
            store,
            namespace: terms.namespace,
            key,
            kind: kind.count(),
            strategy: kind.is_window().then_some(terms.strategy),
        }
    }
}
