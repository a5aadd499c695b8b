//! From a request to its operation: who is counted, for how much, and against which limits.

use std::ops::Deref;

use smallvec::SmallVec;

use super::{
    extract::KeyError, limiter::HttpLimiter, options::KeyErrorPolicy, passage::RequestContext,
    policy::Args,
};
use crate::{
    key::{Key, Plain, StoredKey},
    limit::Strategy,
    limiter::Payments,
    store::{Action, Charge, Decision, Operation, Spend},
};

/// One limiter's part in a decision.
#[derive(Clone)]
pub(crate) struct Claim<L> {
    pub limiter: L,
    /// Whether it has an operation.
    pub is_counted: bool,
    /// Whether the same limiter has decided the request already.
    pub is_repeated: bool,
    pub is_by_address: bool,
}

impl<L> Claim<L> {
    #[inline]
    pub fn new(limiter: L) -> Self {
        Self { limiter, is_counted: false, is_repeated: false, is_by_address: false }
    }
}

/// Adds the limiter's operation, unless it does not count the request.
#[inline]
pub(super) fn add<L: Deref<Target = HttpLimiter>>(
    claim: &mut Claim<L>,
    context: RequestContext<'_>,
    args: Option<&Args>,
    payments: Option<&Payments>,
    operations: &mut SmallVec<[Operation; 4]>,
) -> Result<(), KeyError> {
    let (http, request) = (&*claim.limiter, context.request);
    let (policy, limiter) = (&http.policy, &http.limiter);
    claim.is_repeated = payments.is_some_and(|payments| payments.has_met(limiter));
    if claim.is_repeated {
        return Ok(());
    }
    let bypass = || {
        limiter.note_bypass();
        Ok(())
    };
    if policy.is_disabled
        || policy.excludes.iter().any(|excludes| excludes(request))
        || policy.allowed.has_sender_of(request)
    {
        return bypass();
    }
    let cost = match &policy.cost_fn {
        Some(cost_fn) => cost_fn(request),
        None => args.and_then(|args| args.cost).unwrap_or(policy.cost),
    };
    if cost == 0 && !policy.reserves {
        return bypass();
    }

    let extracted = match (args.and_then(|args| args.key.as_deref()), &policy.extractor) {
        (None, Some(extractor)) => extractor.extract(request),
        (Some(user), Some(_)) => Ok(Key::from(user).into_name()),
        (text, None) => Ok(text.unwrap_or_default().into()),
    };
    let key = match &extracted {
        Ok(key) => key,
        Err(error) => {
            http.explain(error);
            match policy.on_key_error {
                KeyErrorPolicy::Reject => return Err(error.clone()),
                KeyErrorPolicy::Bypass => return bypass(),
                KeyErrorPolicy::UseGlobalKey => &Key::GLOBAL,
            }
        }
    };
    if policy.allowed.has_key(key) {
        return bypass();
    }

    claim.is_counted = true;
    claim.is_by_address =
        policy.key_is_ip || matches!(key.0, Plain::Address(_) | Plain::Embedded(_));
    let charge = match context.has_later_point && !claim.is_by_address {
        _ if policy.holds_cost() => Charge::Held,
        // Being held, a cost that may yet be given back starts no block for another request.
        true if policy.block_for.is_some() && policy.strategy == Strategy::Absolute => Charge::Held,
        true => Charge::Returnable,
        false => Charge::Final,
    };
    let action = Action::Spend(Spend::new(cost, charge, true));
    let computed = policy.limit_fn.as_ref().map(|limit_fn| [Some(limit_fn(request, &key.text()))]);
    let limits = computed.as_ref().map_or(args.map_or(&[][..], |args| &args.limits), |it| it);
    operations.push(Operation::new(limiter.terms, StoredKey::of(key), action, Decision::default()));
    if let Some(operation) = operations.last_mut() {
        limiter.add_rules(operation, limits);
    }
    Ok(())
}
