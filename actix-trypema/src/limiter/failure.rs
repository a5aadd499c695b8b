//! What decides a request that its store could not.

use std::sync::Arc;

use super::limiter::Limiter;
use crate::{
    error::BackendFailure,
    limit::Rule,
    store::{FailureAction, Operation, Patience, Store, Verdict},
};

pub enum FailurePolicy {
    /// Admits it. But a Redis that is too full to write would admit every new client without end, so
    /// those are counted in process.
    Open,
    Choose(Arc<dyn Fn(&BackendFailure) -> FailureAction + Send + Sync>),
    Fallback(Arc<dyn Store>),
}

impl Limiter {
    /// Where this limiter counts, if it does, while its store fails.
    pub(super) fn fallback(&self) -> Option<Arc<dyn Store>> {
        match &self.on_failure {
            FailurePolicy::Open => self.store.fallback(),
            FailurePolicy::Choose(_) => None,
            FailurePolicy::Fallback(store) => Some(Arc::clone(store)),
        }
    }

    /// Does nothing unless the store failed.
    #[cold]
    pub(super) fn apply_failure_policy(&self, operation: &mut Operation) {
        let Some(cause) = operation.decision.failure().map(|failure| failure.cause.clone()) else {
            return;
        };
        self.report(&cause);
        if operation.decision.refuse_if_hopeless(operation.cost()) {
            return;
        }
        let is_unlimited =
            matches!(operation.decision.quotas[..], [only] if only.rule == Rule::NONE);
        let action = match &self.on_failure {
            // The store was asked only whether the client is blocked.
            _ if is_unlimited => FailureAction::Admit,
            // A flood must not be a way past the limit.
            _ if matches!(cause, BackendFailure::Overloaded) => return,
            FailurePolicy::Choose(choose) => choose(&cause),
            FailurePolicy::Open if cause.code() != Some("OOM") => FailureAction::Admit,
            FailurePolicy::Open | FailurePolicy::Fallback(_) => {
                return fall_back(self.fallback(), operation);
            }
        };
        let is_paced = operation.spend().is_some_and(|spend| spend.patience == Patience::Endless);
        if action == FailureAction::Admit && is_paced {
            return fall_back(self.store.fallback(), operation);
        }
        if let Verdict::Failed(failure) = &mut operation.decision.verdict {
            failure.action = action;
        }
    }

    pub(super) fn report(&self, failure: &BackendFailure) {
        self.meter.failed(&*self.store);
        failure.log(self.terms.namespace.name());
    }
}

/// The fallback starts from what is known of the client: its overrides, and its usage in Redis.
fn fall_back(fallback: Option<Arc<dyn Store>>, operation: &mut Operation) {
    let Some(fallback) = fallback else { return };
    let ticket = operation.decision.ticket.take();
    operation.decision.verdict = Verdict::Undecided;
    fallback.apply(std::slice::from_mut(operation));
    let decision = &mut operation.decision;
    decision.fallback_ticket = std::mem::replace(&mut decision.ticket, ticket);
}
