//! What decides a request that its store could not.

use std::sync::Arc;

use super::{
    claim::{Claim, Patience},
    limiter::{FailurePolicy, Handle},
    subject::Fallback,
};
use crate::{
    error::BackendFailure,
    limit::Rule,
    record::{FailureAction, Operation, Prior, Quota},
    store::Store,
};

/// Does nothing unless the store failed.
pub(super) fn apply_failure_policy<L: Handle>(claim: &mut Claim<L>) {
    let Some(cause) = claim.outcome.failure().map(|failure| failure.cause.clone()) else { return };
    claim.limiter().report(&cause);
    // Only the store knows what a prepaid client has left.
    let is_prepaid = claim.outcome.quotas().iter().any(Quota::is_prepaid);
    if !is_prepaid && claim.outcome.refuse_if_hopeless(claim.cost) {
        return;
    }
    let limiter = claim.limiter();
    let action = match &limiter.on_failure {
        // The store was asked only whether the client is blocked.
        _ if claim.subject.rules() == [Rule::NONE] => FailureAction::Admit,
        // A flood must not be a way past the limit.
        _ if matches!(cause, BackendFailure::Overloaded) => return,
        FailurePolicy::Choose(choose) => choose(&cause),
        FailurePolicy::Open if cause.code() != Some("OOM") => FailureAction::Admit,
        FailurePolicy::Open | FailurePolicy::Fallback(_) if is_prepaid => return,
        FailurePolicy::Open | FailurePolicy::Fallback(_) => {
            fall_back(limiter.fallback(), claim);
            return;
        }
    };
    // A queue is there to set a pace, which would be lost if all who wait were let through.
    if action == FailureAction::Admit && claim.manner.patience != Patience::None {
        fall_back(limiter.store.fallback().filter(|_| !is_prepaid), claim);
    } else if let Some(failure) = &mut claim.outcome.details_mut().failure {
        failure.action = action;
    }
}

/// The fallback starts from what is known of the client: its overrides, and its usage in the store.
fn fall_back<L: Handle>(store: Option<Arc<dyn Store>>, claim: &mut Claim<L>) {
    let Some(store) = store else { return };
    let known = claim.outcome.quotas().iter();
    let used = |quota: &Quota| quota.used.saturating_sub(quota.balance.added_room);
    let (rules, priors): (Vec<_>, Vec<_>) =
        known.map(|quota| (quota.rule, Prior { used: used(quota), ..quota.prior })).unzip();
    let ticket = std::mem::take(&mut claim.outcome).ticket;
    let operation =
        Operation { rules: &rules, priors: &priors, wants_details: true, ..claim.spend(0).1 };
    store.apply(&mut [operation]);
    if let Some(ticket) = std::mem::replace(&mut claim.outcome.ticket, ticket) {
        claim.subject.extras().fallback = Some(Box::new(Fallback { store, rules, ticket }));
    }
}
