//! Orders that have been sent, and how an answer that comes late, or to nobody, is accounted for.

use std::{sync::Arc, time::Instant};

use futures_util::FutureExt;
use smallvec::SmallVec;

use super::{
    followed::{Answer, Charged},
    job::{Delivery, Receipt},
    order::{Order, Reply},
    store::RemoteStore,
};
use crate::{
    error::BackendFailure,
    record::{Action, Outcome, Ticket, Verdict},
    store::store::Pending,
    sync::lock,
    throttle::Throttle,
};

/// If a spend is dropped unanswered, its request was not served, and what it charged is given back.
pub(super) struct Call {
    store: Arc<RemoteStore>,
    orders: Arc<[Order]>,
    asked: Instant,
    receipt: Option<Receipt>,
}

impl Call {
    pub fn pending(store: &Arc<RemoteStore>, orders: Arc<[Order]>, receipt: Receipt) -> Pending {
        let (store, asked) = (Arc::clone(store), Instant::now());
        let mut call = Self { store, orders, asked, receipt: Some(receipt) };
        Box::pin(async move {
            let Some(receipt) = &mut call.receipt else { return SmallVec::new() };
            let delivery = receipt.delivery().await;
            call.receipt = None;
            let outcomes = call.conclude(delivery);
            call.orders.iter().map(|order| order.position).zip(outcomes).collect()
        })
    }

    fn is_spend(&self) -> bool {
        self.orders[0].action.spend().is_some()
    }

    fn conclude(&self, delivery: Delivery) -> SmallVec<[Outcome; 1]> {
        let orders = self.orders.iter();
        let mut outcomes: SmallVec<_> = match delivery {
            Delivery::Answered(replies) => {
                orders.zip(replies).map(|(it, reply)| self.accept(it, reply)).collect()
            }
            // They are applied again, and then sent one by one.
            Delivery::SpansShards => orders.map(Order::blank_outcome).collect(),
            Delivery::Unsent(failure) if self.is_spend() => self.time_out(&failure, None),
            Delivery::Late(failure, receipt) if self.is_spend() => {
                self.time_out(&failure, Some(receipt))
            }
            Delivery::Failed(failure)
            | Delivery::Unknown(failure)
            | Delivery::Unsent(failure)
            | Delivery::Late(failure, _) => {
                orders.map(|order| self.store.fail(order, &failure)).collect()
            }
        };
        for (order, outcome) in
            self.orders.iter().zip(&mut outcomes).filter(|(it, _)| it.takes_slot())
        {
            lock(&self.store.slots).answer(order, outcome, true);
        }
        outcomes
    }

    fn accept(&self, order: &Order, reply: Reply) -> Outcome {
        let (store, charge) = (&*self.store, Charged::of(Some(&reply)));
        let Reply { mut outcome, time, lease, write_error, was_damaged } = reply;
        if was_damaged {
            warn_of_damage(order);
        }
        if let Some(cause) = write_error {
            // The quotas keep what the store has counted, for a fallback to add to.
            outcome.fail(cause);
            outcome.ticket = order.takes_slot().then_some(Ticket::Uncharged);
            return outcome;
        }
        if !matches!(
            order.action,
            Action::Read | Action::Inspect | Action::Settle(_) | Action::CountSlots { .. }
        ) {
            store.refusals(order.terms.namespace).learn(order, &outcome, time, self.asked);
        }
        if order.is_held() && charge.exists() {
            outcome.ticket =
                Some(lock(&store.followed).follow(order.clone(), Answer::Known(Some(charge))));
        }
        if let Some(leases) = &store.leases {
            leases.keep(order, &outcome, lease, self.asked, |refund| drop(store.amend(refund)));
            // What a refused request lacked may have been leased to one just ahead of it.
            if outcome.is_refused() && self.is_spend() && leases.has_lease(order) {
                outcome.verdict = Verdict::Undecided;
            }
        }
        outcome
    }

    /// The failure policy has yet to say whether the request is served, and so what it costs.
    fn time_out(
        &self,
        failure: &BackendFailure,
        receipt: Option<Receipt>,
    ) -> SmallVec<[Outcome; 1]> {
        let replies = async {
            if let Some(it) = receipt { it.replies().await } else { Some(SmallVec::new()) }
        };
        let replies = replies.boxed().shared();
        let outcome = |(index, order): (usize, &Order)| {
            let charge = replies.clone().map(move |replies| Some(Charged::of(replies?.get(index))));
            let ticket =
                lock(&self.store.followed).follow(order.clone(), Answer::Awaited(charge.boxed()));
            Outcome { ticket: Some(ticket), ..self.store.fail(order, failure) }
        };
        self.orders.iter().enumerate().map(outcome).collect()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let Some(receipt) = self.receipt.take().filter(|_| self.is_spend()) else { return };
        let (store, orders) = (Arc::clone(&self.store), Arc::clone(&self.orders));
        self.store.runtime.spawn(async move {
            let replies = receipt.replies().await.unwrap_or_default();
            for (index, order) in orders.iter().enumerate() {
                let charge = Charged::of(replies.get(index));
                if order.takes_slot() {
                    store.undo_slot(order, charge.exists());
                }
                if let Some(refund) = charge.settlement(order, 0, order.clone()) {
                    store.amend(refund);
                }
            }
        });
    }
}

#[cold]
fn warn_of_damage(order: &Order) {
    static LOG: Throttle = Throttle::new();
    if LOG.allows() {
        tracing::warn!(
            namespace = &**order.terms.namespace.name(),
            "a client's stored record was damaged, and has been replaced by an empty one"
        );
    }
}
