//! Spending from a client's budget, and what happens when its store fails.

use std::{sync::Arc, time::Duration};

use super::{
    meter::{Meter, Stopwatch},
    throttle::Throttle,
};
use crate::{
    error::{BackendFailure, ConfigError},
    limit::{Decision, FailureAction, Refusal, Reservation, Verdict, Window},
    store::{Answer, Charge, Counter, Plan, Store},
};

/// What decides a request that its store could not. `C` is where a fallback counts.
pub enum FailurePolicy<C = Arc<dyn Store>> {
    Choose(Arc<dyn Fn(&BackendFailure) -> FailureAction + Send + Sync>),
    Fallback(C),
}

/// A plan, bound to a store.
pub struct Limiter {
    namespace: Arc<str>,
    pub(super) windows: Vec<Window>,
    pub(super) counter: Arc<dyn Counter>,
    on_failure: FailurePolicy<Arc<dyn Counter>>,
    /// Whether what it refuses is served all the same.
    is_shadow: bool,
    meter: Meter,
    ceiling_log: Throttle,
}

impl Limiter {
    pub fn new(
        plan: &Plan,
        store: &dyn Store,
        on_failure: FailurePolicy,
        is_shadow: bool,
    ) -> Result<Self, ConfigError> {
        plan.check()?;
        let counter = store.open(plan)?;
        Ok(Self {
            meter: Meter::new(plan, is_shadow, &*counter),
            namespace: Arc::clone(&plan.namespace),
            windows: plan.rates.iter().map(|rate| rate.window).collect(),
            counter,
            on_failure: match on_failure {
                FailurePolicy::Choose(choose) => FailurePolicy::Choose(choose),
                FailurePolicy::Fallback(store) => FailurePolicy::Fallback(store.open(plan)?),
            },
            is_shadow,
            ceiling_log: Throttle::new(),
        })
    }

    /// Decides as far as it can without waiting.
    #[inline]
    pub fn spend(self: &Arc<Self>, charge: &Charge) -> Answer {
        let stopwatch = Stopwatch::start();
        let mut answer = self.counter.decide(charge);
        match answer {
            Answer::Ready(ref mut decision) => {
                if !matches!(decision.verdict, Verdict::Failed(_)) {
                    self.meter.answered(stopwatch, &*self.counter);
                }
                self.conclude(charge, decision);
                answer
            }
            Answer::Pending(pending) => {
                let (this, charge) = (Arc::clone(self), charge.clone());
                Answer::Pending(Box::pin(async move {
                    let mut decision = pending.await;
                    this.meter.answered(stopwatch, &*this.counter);
                    this.conclude(&charge, &mut decision);
                    decision
                }))
            }
        }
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

    pub(super) fn fallback(&self) -> Option<&Arc<dyn Counter>> {
        match &self.on_failure {
            FailurePolicy::Fallback(counter) => Some(counter),
            FailurePolicy::Choose(_) => None,
        }
    }

    #[inline]
    fn conclude(&self, charge: &Charge, decision: &mut Decision) {
        if !matches!(decision.verdict, Verdict::Admitted) {
            // A store that timed out may yet charge the request, and is told here what it cost.
            let unanswered = decision.reservation.take();
            self.apply_failure_policy(charge, decision);
            // The store's wait makes room for this part, and a retry needs it for the whole.
            if let (Verdict::Refused(refusal), true) = (&mut decision.verdict, charge.is_partial) {
                let window = decision.quotas[refusal.quota].window.length();
                refusal.wait = refusal.wait.map(|wait| wait.max(window));
            }
            if let Some(mut unanswered) = unanswered.filter(|_| self.serves(decision)) {
                unanswered.cost = charge.cost;
                if charge.is_held {
                    let both =
                        decision.reservation.take().into_iter().fold(*unanswered, |a, b| a.and(*b));
                    decision.reservation = Some(Box::new(both));
                }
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
    fn apply_failure_policy(&self, charge: &Charge, decision: &mut Decision) {
        let Verdict::Failed(failure) = &mut decision.verdict else { return };
        self.report(&failure.cause);
        if let Some(quota) = decision.quotas.iter().position(|it| charge.cost > it.capacity()) {
            decision.verdict = Verdict::Refused(Box::new(Refusal { quota, ..Refusal::default() }));
            return;
        }
        match &self.on_failure {
            // A flood must not be a way past the limit.
            _ if matches!(failure.cause, BackendFailure::Overloaded) => {}
            FailurePolicy::Choose(choose) => failure.action = choose(&failure.cause),
            FailurePolicy::Fallback(counter) => {
                let limits = decision.quotas.iter().map(|quota| quota.limit).collect();
                if let Answer::Ready(own) = counter.decide(&Charge { limits, ..charge.clone() }) {
                    *decision = own;
                }
            }
        }
    }

    fn report(&self, failure: &BackendFailure) {
        static LOG: Throttle = Throttle::new();
        self.meter.failed(&*self.counter);
        // The error's text may hold a key or an address, so it stays out.
        if LOG.allows() {
            let namespace = &*self.namespace;
            tracing::warn!(
                namespace,
                kind = failure.kind(),
                code = failure.code(),
                "the rate limit backend failed"
            );
        }
    }
}
