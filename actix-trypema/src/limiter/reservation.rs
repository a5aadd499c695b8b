//! Costs and slots that a request still holds.

use std::sync::Arc;

use super::{dispatch, limits::Limiter, line, payments::Payments};
use crate::store::{Action, Charge, Operation, Pending, Settle, Store, Ticket};

/// Dropping it settles its costs and frees its slots, so that a panic or a cancelled request leaves
/// nothing behind. All that is on one store goes in one call.
#[derive(Default)]
pub struct Reservation(Vec<Item>);

#[derive(Clone)]
struct Item {
    limiter: Arc<Limiter>,
    /// The spend, with its tickets.
    spend: Operation,
    /// What the cost comes to, unless that is changed first. `None` for a slot.
    cost: Option<u64>,
    payments: Option<Payments>,
    /// What is done with a slot.
    release: Action,
}

/// The operations that end a reservation, and whose and where each is.
#[derive(Default)]
struct Settling {
    limiters: Vec<(Arc<Limiter>, Arc<dyn Store>)>,
    operations: Vec<Operation>,
}

impl Reservation {
    /// The spend's cost, if it was charged. `payments` are the request's, if it has any.
    pub fn of_cost(limiter: &Arc<Limiter>, spend: &Operation, payments: Option<&Payments>) -> Self {
        Self::of(limiter, spend, Some(spend.cost()), payments)
    }

    /// The spend's slot, if it took one.
    pub fn of_slot(limiter: &Arc<Limiter>, spend: &Operation) -> Self {
        if spend.takes_slot() { Self::of(limiter, spend, None, None) } else { Self::default() }
    }

    fn of(
        limiter: &Arc<Limiter>,
        spend: &Operation,
        cost: Option<u64>,
        payments: Option<&Payments>,
    ) -> Self {
        if spend.decision.ticket.or(spend.decision.fallback_ticket).is_none() {
            return Self::default();
        }
        let (limiter, spend, payments) = (Arc::clone(limiter), spend.clone(), payments.cloned());
        Self(vec![Item { limiter, spend, cost, payments, release: Action::FreeSlot }])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For a reservation of slots. Settling the result frees them for other instances, while this one
    /// goes on counting them.
    pub fn withdraw_slots(&mut self) -> Self {
        let is_remote =
            |item: &&mut Item| item.spend.decision.ticket.is_some_and(Ticket::is_remote);
        let withdraw = |item: &mut Item| {
            item.release = Action::EndSlot;
            Item { release: Action::WithdrawSlot, ..item.clone() }
        };
        Self(self.0.iter_mut().filter(is_remote).map(withdraw).collect())
    }

    pub fn append(&mut self, mut other: Self) {
        if self.0.is_empty() {
            std::mem::swap(&mut self.0, &mut other.0);
        }
        self.0.append(&mut other.0);
    }

    pub fn set_cost(&mut self, cost: u64) {
        let cost = cost.min(crate::limit::MAX_COUNT);
        self.0.iter_mut().filter_map(|item| item.cost.as_mut()).for_each(|old| *old = cost);
    }

    /// As dropping it, but waits until the stores have it all.
    pub async fn settle(mut self) {
        let (mut settling, calls) = self.submit();
        dispatch::collect(calls, &mut settling.operations).await;
        for ((limiter, _), operation) in settling.limiters.iter().zip(&settling.operations) {
            if let Some(failure) = operation.decision.failure() {
                limiter.report(&failure.cause);
            }
        }
    }

    fn submit(&mut self) -> (Settling, Vec<Pending>) {
        let mut settling = Settling::default();
        self.0.drain(..).for_each(|item| item.add_to(&mut settling));
        let stores = settling.limiters.iter().map(|(_, store)| store);
        let calls = dispatch::apply(stores, &mut settling.operations);
        for ((limiter, _), operation) in settling.limiters.iter().zip(&settling.operations) {
            line::wake(limiter, operation);
        }
        (settling, calls)
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.submit();
        }
    }
}

impl Item {
    fn add_to(mut self, settling: &mut Settling) {
        let (charged, limiter) = (self.spend.cost(), &self.limiter);
        let was_held = self.spend.spend().is_some_and(|spend| spend.charge == Charge::Held);
        match (self.cost, &self.payments) {
            (Some(cost), Some(payments)) if was_held => {
                payments.settle(limiter, &mut self.spend, cost);
            }
            _ => self
                .spend
                .decision
                .quotas
                .iter_mut()
                .for_each(|it| it.paid.counted = it.paid.covered),
        }
        let decision = &self.spend.decision;
        let in_backend = decision.ticket.map(|ticket| (ticket, Arc::clone(&limiter.store)));
        let in_fallback =
            decision.fallback_ticket.and_then(|ticket| Some((ticket, limiter.fallback()?)));
        for (ticket, store) in in_backend.into_iter().chain(in_fallback) {
            let action = match self.cost {
                Some(cost) if cost == charged && !was_held && !ticket.is_awaited() => continue,
                Some(cost) => Action::Settle(Settle { ticket, charged, was_held, cost }),
                None => self.release,
            };
            settling.limiters.push((Arc::clone(limiter), store));
            settling.operations.push(self.spend.followed_by(action));
        }
    }
}
