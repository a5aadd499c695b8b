//! Costs and slots that a request still holds.

use std::{pin::Pin, sync::Arc};

use smallvec::SmallVec;

use super::{dispatch, limiter::Limiter, line, payments::Payments};
use crate::store::{Action, Charge, Decision, Operation, Settle, Store, Ticket};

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

/// The stores' answers to the end of a reservation, on their way. Dropping it changes nothing.
pub type Settling = Pin<Box<dyn Future<Output = ()> + Send>>;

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

    #[inline]
    pub fn append(&mut self, mut other: Self) {
        if self.0.is_empty() {
            std::mem::swap(&mut self.0, &mut other.0);
        } else {
            self.0.reserve_exact(other.0.len());
            self.0.append(&mut other.0);
        }
    }

    pub fn set_cost(&mut self, cost: u64) {
        let cost = cost.min(crate::limit::MAX_COUNT);
        self.0.iter_mut().filter_map(|item| item.cost.as_mut()).for_each(|old| *old = cost);
    }

    /// As dropping it. What is returned waits until the stores have it all.
    #[inline]
    pub fn settle(mut self) -> Option<Settling> {
        if self.0.is_empty() { None } else { self.submit() }
    }

    fn submit(&mut self) -> Option<Settling> {
        let mut items = std::mem::take(&mut self.0);
        let mut stores = SmallVec::<[(&Arc<Limiter>, Option<Arc<dyn Store>>); 2]>::new();
        let mut operations = SmallVec::<[Operation; 2]>::new();
        for item in &mut items {
            item.note_payment();
            let Decision { ticket, fallback_ticket, .. } = item.spend.decision;
            let fallback =
                fallback_ticket.and_then(|it| Some((it, Some(item.limiter.fallback()?))));
            for (ticket, store) in ticket.map(|it| (it, None)).into_iter().chain(fallback) {
                if let Some(action) = item.action(ticket) {
                    operations.push(item.spend.followed_by(action));
                    stores.push((&item.limiter, store));
                }
            }
        }
        let of_each =
            stores.iter().map(|(limiter, fallback)| fallback.as_ref().unwrap_or(&limiter.store));
        let calls = dispatch::apply(of_each, &mut operations);
        for ((limiter, _), operation) in stores.iter().zip(&operations) {
            line::wake(limiter, operation);
        }
        if calls.is_empty() && operations.iter().all(|it| it.decision.failure().is_none()) {
            return None;
        }
        let limiters: Vec<_> = stores.iter().map(|(limiter, _)| Arc::clone(limiter)).collect();
        let mut operations = operations.to_vec();
        Some(Box::pin(async move {
            dispatch::collect(calls, &mut operations).await;
            for (limiter, operation) in limiters.iter().zip(&operations) {
                if let Some(failure) = operation.decision.failure() {
                    limiter.report(&failure.cause);
                }
            }
        }))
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
    fn was_held(&self) -> bool {
        self.spend.spend().is_some_and(|spend| spend.charge == Charge::Held)
    }

    /// Tells the spend how much of its final cost other limiters have charged.
    fn note_payment(&mut self) {
        match (self.cost, &self.payments) {
            (Some(cost), Some(payments)) if self.was_held() => {
                payments.settle(&self.limiter, &mut self.spend, cost);
            }
            _ => self
                .spend
                .decision
                .quotas
                .iter_mut()
                .for_each(|it| it.paid.counted = it.paid.covered),
        }
    }

    /// What the store that gave the ticket must be told, if anything.
    fn action(&self, ticket: Ticket) -> Option<Action> {
        let (charged, was_held) = (self.spend.cost(), self.was_held());
        match self.cost {
            Some(cost) if cost == charged && !was_held && !ticket.is_awaited() => None,
            Some(cost) => Some(Action::Settle(Settle { ticket, charged, was_held, cost })),
            None => Some(self.release),
        }
    }
}
