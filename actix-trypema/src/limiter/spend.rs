//! Spending from a client's budget, and what happens when its store fails.

use std::{sync::Arc, time::Duration};

use super::{
    counters::{Counters, Current},
    meter::{Meter, Stopwatch},
};
use crate::{
    error::{BackendFailure, ConfigError},
    limit::{Decision, FailureAction, Refusal, Reservation, Standing, Verdict},
    store::{Answer, Charge, Plan, Store},
    throttle::Throttle,
};

/// What decides a request that its store could not.
pub enum FailurePolicy {
    Choose(Arc<dyn Fn(&BackendFailure) -> FailureAction + Send + Sync>),
    Fallback(Arc<dyn Store>),
}

impl FailurePolicy {
    fn store(&self) -> Option<&dyn Store> {
        match self {
            Self::Fallback(store) => Some(&**store),
            Self::Choose(_) => None,
        }
    }
}

/// A plan, bound to a store.
pub struct Limiter {
    namespace: Arc<str>,
    pub(super) counters: Current,
    store: Arc<dyn Store>,
    on_failure: FailurePolicy,
    /// Whether what it refuses is served all the same.
    is_shadow: bool,
    meter: Meter,
    ceiling_log: Throttle,
}

impl Limiter {
    pub fn new(
        plan: &Plan,
        store: Arc<dyn Store>,
        on_failure: FailurePolicy,
        is_shadow: bool,
    ) -> Result<Self, ConfigError> {
        let counters = Counters::open(plan.clone(), &*store, on_failure.store())?;
        Ok(Self {
            namespace: Arc::clone(&plan.namespace),
            meter: Meter::new(plan, is_shadow, &*counters.backend),
            counters: Current::new(counters),
            store,
            on_failure,
            is_shadow,
            ceiling_log: Throttle::new(),
        })
    }

    #[cfg(feature = "utoipa")]
    pub fn plan(&self) -> Plan {
        self.counters.get().plan.clone()
    }

    /// The first step of a change of plan, which is the one that can fail.
    pub fn prepare(&self, plan: Plan) -> Result<Counters, ConfigError> {
        Counters::open(plan, &*self.store, self.on_failure.store())
    }

    pub fn install(&self, counters: Counters) {
        self.counters.set(counters);
    }

    /// Admits the charge if its client's lease covers it. Callers that need no more than a
    /// [`Standing`] try this first, as it takes no lock and builds no decision.
    #[inline]
    pub fn spend_leased(&self, charge: &Charge) -> Option<Standing> {
        if charge.is_held {
            return None;
        }
        self.counters.with(|counters| {
            let stopwatch = Stopwatch::start();
            let standing = counters.leases.as_ref()?.spend(&charge.key, charge.cost)?;
            self.meter.answered(stopwatch, &*counters.backend);
            self.meter.decided(true);
            Some(standing)
        })
    }

    /// Decides as far as it can without waiting.
    #[inline]
    pub fn spend(self: &Arc<Self>, charge: &Charge) -> Answer {
        self.counters.with(|counters| {
            let stopwatch = Stopwatch::start();
            let mut answer = counters.backend.decide(charge);
            match answer {
                Answer::Ready(ref mut decision) => {
                    if !matches!(decision.verdict, Verdict::Failed(_)) {
                        self.meter.answered(stopwatch, &*counters.backend);
                    }
                    self.conclude(counters, charge, decision);
                    answer
                }
                Answer::Pending(pending) => {
                    let (this, counters, charge) =
                        (Arc::clone(self), Arc::clone(counters), charge.clone());
                    Answer::Pending(Box::pin(async move {
                        let mut decision = pending.await;
                        this.meter.answered(stopwatch, &*counters.backend);
                        this.conclude(&counters, &charge, &mut decision);
                        decision
                    }))
                }
            }
        })
    }

    /// Gives a held cost its final amount.
    pub async fn amend(&self, reservation: Reservation, cost: u64) {
        if let Err(failure) = reservation.settle(cost).await {
            self.report(&failure);
        }
    }

    /// Whether the request goes on to be served.
    #[inline]
    pub fn serves(&self, decision: &Decision) -> bool {
        decision.admits() || self.is_shadow
    }

    /// Notes a request that is let through uncounted.
    pub fn note_bypass(&self) {
        self.meter.bypassed();
    }

    /// Notes a request that is turned away before it has a charge.
    pub fn note_rejection(&self) {
        self.meter.decided(false);
    }

    #[inline]
    fn conclude(&self, counters: &Counters, charge: &Charge, decision: &mut Decision) {
        if !matches!(decision.verdict, Verdict::Admitted) {
            // A store that timed out may yet charge the request, and is told here what it cost.
            let (mut unanswered, slot) = (decision.reservation.take(), decision.slot.take());
            self.apply_failure_policy(counters, charge, decision);
            // The store's wait makes room for this part, and a retry needs it for the whole.
            if let (Verdict::Refused(refusal), true) = (&mut decision.verdict, charge.is_partial) {
                let window = decision.quotas[refusal.quota].window.length();
                refusal.wait = refusal.wait.map(|wait| wait.max(window));
            }
            if self.serves(decision) {
                if let Some(unanswered) = &mut unanswered {
                    unanswered.cost = charge.cost;
                }
                let held = unanswered.filter(|_| charge.is_held);
                decision.reservation = Reservation::both(held, decision.reservation.take());
                decision.slot = Reservation::both(slot, decision.slot.take());
            }
        }
        if decision.is_shared {
            self.report_ceiling();
        }
        self.meter.decided(decision.admits());
    }

    #[cold]
    fn report_ceiling(&self) {
        self.meter.shared();
        if self.ceiling_log.allows_every(Duration::from_mins(1)) {
            tracing::warn!(
                namespace = &*self.namespace,
                "the namespace tracks `max_clients` clients, so new ones share budgets until some \
                 expire; if this is not a flood of keys, raise `max_clients`"
            );
        }
    }

    #[cold]
    fn apply_failure_policy(&self, counters: &Counters, charge: &Charge, decision: &mut Decision) {
        let Verdict::Failed(failure) = &mut decision.verdict else { return };
        self.report(&failure.cause);
        if let Some(quota) = decision.quotas.iter().position(|it| it.is_too_low_for(charge.cost)) {
            decision.verdict = Verdict::Refused(Box::new(Refusal { quota, ..Refusal::default() }));
            return;
        }
        match &self.on_failure {
            // A flood must not be a way past the limit.
            _ if matches!(failure.cause, BackendFailure::Overloaded) => {}
            FailurePolicy::Choose(choose) => failure.action = choose(&failure.cause),
            FailurePolicy::Fallback(_) => {
                let limits = decision.quotas.iter().map(|quota| quota.limit).collect();
                let charge = Charge { limits, ..charge.clone() };
                if let Some(Answer::Ready(own)) =
                    counters.fallback.as_ref().map(|it| it.decide(&charge))
                {
                    *decision = own;
                }
            }
        }
    }

    fn report(&self, failure: &BackendFailure) {
        self.counters.with(|counters| self.meter.failed(&*counters.backend));
        failure.log(&self.namespace);
    }
}
