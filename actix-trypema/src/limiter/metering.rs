//! Tells `on_charge` of a cost, once that is final.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use tokio::task::JoinHandle;

use super::{
    charge::{Charge, Hook},
    limiter::Handle,
    line,
    subject::Subject,
};
use crate::{
    background,
    error::BackendFailure,
    limit::MAX_COUNT,
    record::{Action, Entry, Operation, Outcome, Settle, Ticket},
};

type Settled = Result<(), BackendFailure>;

/// A settlement whose charge is reported once the store has answered. Dropping it changes nothing.
pub(super) enum Reporting {
    Done(Settled),
    Awaited(JoinHandle<Settled>),
}

impl<L: Handle> Subject<L> {
    /// Counts a cost that no spend came before, whatever the limit.
    pub async fn charge(mut self, cost: u64) -> Settled {
        let cost = cost.min(MAX_COUNT);
        let settle = Settle { ticket: Ticket::Charged(0), charged: 0, held_at: None, cost };
        let charge = self.charge_of(cost);
        let result = match self.settle_and_report(settle, &[], charge) {
            Reporting::Done(result) => result,
            Reporting::Awaited(task) => task.await.unwrap_or_else(|_| Err(BackendFailure::lost())),
        };
        result.inspect_err(|failure| self.limiter.limiter().report(failure))
    }

    /// What there is to report of a final cost. A request that meets a budget twice pays the higher cost,
    /// so each limiter reports only what it adds.
    #[inline]
    pub(super) fn charge_of(&mut self, mut cost: u64) -> Option<Charge> {
        let terms = &self.limiter.limiter().terms;
        if !terms.is_metered || !self.rules()[0].kind.is_window() {
            return None;
        }
        if let Some(reported) = self.extras.as_ref().and_then(|extras| extras.reported.as_ref()) {
            cost = cost.saturating_sub(reported.fetch_max(cost, Relaxed));
        }
        if cost == 0 {
            return None;
        }
        let key = self.extras.as_mut().and_then(|extras| extras.plain_key.take());
        Some(Charge::new(terms.namespace, self.key, key, cost))
    }

    pub(super) fn settle_and_report(
        &self,
        settle: Settle,
        drawn: &[Entry],
        charge: Option<Charge>,
    ) -> Reporting {
        let (limiter, mut outcome) = (self.limiter.limiter(), Outcome::default());
        let operation = self.operation(Action::Settle(settle), &mut outcome);
        let wants_details = charge.is_some();
        let calls = self.store().apply(&mut [Operation { drawn, wants_details, ..operation }]);
        line::wake(limiter, &self.key);
        let Some(call) = calls.and_then(|mut calls| calls.pop()) else {
            return Reporting::Done(report(&limiter.on_charge, settle.cost, &outcome, charge));
        };
        // The task must not keep the store alive, as dropping that waits for the task.
        let hooks = Arc::clone(&limiter.on_charge);
        Reporting::Awaited(background::spawn_owed(async move {
            let (_, outcome) = call.await.pop().unwrap_or_default();
            report(&hooks, settle.cost, &outcome, charge)
        }))
    }
}

fn report(hooks: &[Hook], cost: u64, outcome: &Outcome, charge: Option<Charge>) -> Settled {
    let failure = outcome.failure().map(|failure| failure.cause.clone());
    if let Some(mut charge) = charge {
        let quotas = if failure.is_none() { outcome.quotas() } else { &[] };
        charge
            .note_quotas(quotas, |it| it.needs(cost).saturating_sub(it.balance.in_earlier_period));
        charge.report(hooks);
    }
    failure.map_or(Ok(()), Err)
}
