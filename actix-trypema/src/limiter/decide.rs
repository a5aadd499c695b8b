//! One decision over all the limiters that a request meets at one point.

use std::{pin::Pin, sync::Arc, time::Duration};

use super::{dispatch, limiter::Limiter, meter::Stopwatch, reservation::Reservation};
use crate::store::{Charge, Operation, Patience, Pending, Ticket};

/// A decision on its way. Dropping it gives back whatever has been charged.
pub type Deciding = Pin<Box<dyn Future<Output = Vec<Operation>> + Send>>;

/// Spends each operation's cost from its limiter's budget, or none of them.
///
/// The decisions are filled in, in place or by the future that is returned. If the request is served,
/// the caller makes a [`Reservation`] of each slot, and of each cost that is not final.
#[inline]
pub fn decide<'a>(
    limiters: impl Iterator<Item = &'a Arc<Limiter>> + Clone,
    operations: &mut [Operation],
) -> Option<Deciding> {
    let stopwatch = Stopwatch::start();
    let calls = dispatch::apply(limiters.clone().map(|limiter| &limiter.store), operations);
    if calls.is_empty() {
        conclude(limiters, operations, stopwatch, false);
        return None;
    }
    let waiting =
        Waiting { limiters: limiters.cloned().collect(), operations: operations.to_vec() };
    Some(Box::pin(waiting.finish(calls, stopwatch)))
}

/// Operations of which some may be charged while others are not yet decided.
struct Waiting {
    limiters: Vec<Arc<Limiter>>,
    operations: Vec<Operation>,
}

impl Waiting {
    async fn finish(mut self, mut calls: Vec<Pending>, stopwatch: Stopwatch) -> Vec<Operation> {
        let Self { limiters, operations } = &mut self;
        while !calls.is_empty() {
            dispatch::collect(calls, operations).await;
            let is_open = operations.iter().any(|operation| operation.decision.is_undecided());
            if !is_open || operations.iter().any(Operation::vetoes) {
                break;
            }
            for operation in operations.iter_mut().filter(|it| it.decision.is_undecided()) {
                operation.decision = operation.decision.restart();
            }
            calls = dispatch::apply(limiters.iter().map(|limiter| &limiter.store), operations);
        }
        conclude(limiters.iter(), operations, stopwatch, true);
        std::mem::take(operations)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        give_back(self.limiters.iter(), &mut self.operations);
    }
}

#[inline]
fn conclude<'a>(
    limiters: impl Iterator<Item = &'a Arc<Limiter>> + Clone,
    operations: &mut [Operation],
    stopwatch: Stopwatch,
    has_waited: bool,
) {
    let mut are_all_admitted = true;
    for (limiter, operation) in limiters.clone().zip(&mut *operations) {
        if operation.decision.is_undecided() {
            continue;
        }
        if has_waited || operation.decision.failure().is_none() {
            limiter.meter.answered(stopwatch, &*limiter.store);
        }
        if !operation.decision.is_admitted() {
            limiter.apply_failure_policy(operation);
            are_all_admitted = false;
        }
        if operation.decision.has_evicted {
            limiter.report_eviction();
        }
        let may_wait = || operation.spend().is_some_and(|it| it.patience != Patience::None);
        if operation.decision.admits() {
            limiter.meter.admitted(stopwatch);
        } else if !(operation.vetoes() && may_wait()) {
            // One that may wait is counted only when it gives up.
            limiter.note_refusal(operation);
        }
    }
    let has_ticket = |it: &Operation| it.decision.ticket.or(it.decision.fallback_ticket).is_some();
    if !are_all_admitted && operations.iter().any(has_ticket) {
        tell_stores(limiters, operations);
    }
}

/// Tells the stores what became of a request that they did not all admit.
#[inline(never)]
fn tell_stores<'a>(limiters: impl Iterator<Item = &'a Arc<Limiter>>, operations: &mut [Operation]) {
    if operations.iter().any(Operation::stops_request) {
        return give_back(limiters, operations);
    }
    // A store that timed out must learn that the request was served.
    let mut served = Reservation::default();
    for (limiter, operation) in limiters.zip(operations) {
        let is_final = operation.spend().is_some_and(|spend| spend.charge == Charge::Final);
        if is_final && operation.decision.ticket.is_some_and(Ticket::is_awaited) {
            served.append(Reservation::of_cost(limiter, operation, None));
        }
    }
}

fn give_back<'a>(limiters: impl Iterator<Item = &'a Arc<Limiter>>, operations: &mut [Operation]) {
    let mut charged = Reservation::default();
    for (limiter, operation) in limiters.zip(operations) {
        charged.append(Reservation::of_cost(limiter, operation, None));
        charged.append(Reservation::of_slot(limiter, operation));
        (operation.decision.ticket, operation.decision.fallback_ticket) = (None, None);
    }
    charged.set_cost(0);
}

impl Limiter {
    #[cold]
    fn report_eviction(&self) {
        self.meter.evicted();
        if self.eviction_log.allows_every(Duration::from_mins(1)) {
            tracing::warn!(
                namespace = &**self.terms.namespace.name(),
                "the namespace has `max_clients` clients, so those with least to lose are forgotten \
                 to make room; if this is not a flood of keys, raise `max_clients`"
            );
        }
    }
}
