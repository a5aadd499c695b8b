//! From a request to its claim on a budget: who is counted, for how much, and against which limits.

use std::ops::Deref;

use actix_web::{Error, dev::ServiceRequest};
use arrayvec::ArrayVec;

use crate::{
    key::{Key, Plain, StoredKey},
    limiter::{Claim, Finality, Given, Handle, Reason},
    policy::{
        error_info::ErrorKind,
        extract::{KeyError, route},
        http_limiter::HttpLimiter,
        options::KeyErrorPolicy,
        request::Args,
    },
};

/// How an entry point holds a limiter.
pub(crate) trait HttpHandle: Handle + Deref<Target = HttpLimiter> {}

impl<L: Handle + Deref<Target = HttpLimiter>> HttpHandle for L {}

#[derive(Clone, Copy)]
pub(crate) struct RequestContext<'a> {
    pub request: &'a ServiceRequest,
    /// Whether the handler asks for the outcome, whatever the policy says.
    pub wants_outcome: bool,
    /// Whether a limiter that is yet to decide, or decides with another, may spend from the same budget.
    pub may_overlap: bool,
    /// Whether more of the entry point's limiters decide later, after extraction.
    pub has_later_point: bool,
}

/// Adds the limiter's claim, and returns whether it counts the request. The error turns the request away.
#[inline(always)]
pub(super) fn add_claim<L: HttpHandle, const N: usize>(
    claims: &mut ArrayVec<Claim<L>, N>,
    limiter: L,
    context: RequestContext<'_>,
    args: Option<&Args>,
) -> Result<bool, Error> {
    let (http, request) = (&*limiter, context.request);
    let (policy, options) = (&http.policy, &http.policy.request);
    if http.has_exemptions && policy.exempts(request) {
        return uncounted(http);
    }
    if let Some(error) = http.refuse_if_banned(request) {
        return Err(error);
    }
    let plan = match args.and_then(|args| args.plan.as_ref()) {
        Some(plan) => match policy.budget.check_plan(plan) {
            Ok(rules) => rules,
            Err(fix) => return faulty(http, http.misconfigured(&fix)),
        },
        None => &[],
    };
    if http.limiter.is_bypassed(plan) {
        return uncounted(http);
    }
    let cost = match &options.cost_fn {
        Some(cost_fn) => cost_fn(request),
        None => args.and_then(|args| args.cost).unwrap_or(policy.budget.cost),
    };
    if cost == 0 && !policy.budget.reserves {
        return uncounted(http);
    }

    let extracted = key(http, request, args);
    let key = match &extracted {
        Ok(key) => key,
        // It is asked for only to see whether the client is blocked.
        Err(_) if http.limiter.is_unlimited(plan) => return uncounted(http),
        Err(error) => {
            http.explain(error);
            match options.on_key_error {
                KeyErrorPolicy::Reject => {
                    return faulty(http, http.error(ErrorKind::InvalidKey, error.clone().into()));
                }
                KeyErrorPolicy::Bypass => return uncounted(http),
                KeyErrorPolicy::UseGlobalKey => &Key::GLOBAL,
            }
        }
    };
    if http.has_exemptions && options.allowed.has_key(key) {
        return uncounted(http);
    }
    let computed_limit = [options.limit_fn.as_ref().map(|limit_fn| limit_fn(request, &key.text()))];
    let given = match args {
        Some(Args { plan: Some(plan), .. }) => Given::Plan(plan.rules()),
        Some(args) => Given::Limits(&args.limits),
        None => Given::Limits(&computed_limit),
    };
    let stored = if options.per_route { route_key(request, key) } else { StoredKey::of(key) };
    let is_by_address =
        options.key_is_ip || matches!(key.0, Plain::Address(_) | Plain::Embedded(_));
    let manner = http.manner;

    let index = claims.len();
    claims.push(Claim::new(limiter, stored, cost, given));
    let claim = &mut claims[index];
    claim.manner = manner;
    claim.manner.wants_details |= context.wants_outcome
        || (!claim.subject.has_first_rules() && claim.subject.limiter.headers.shows_rules());
    if claim.limiter().terms.is_metered && stored.address().is_none() {
        keep_plain_key(claim, request, key);
    }
    // A limit by address is what guards the extraction, so a refusal after that does not undo it.
    claim.outlasts_refusal = is_by_address;
    if context.has_later_point && !is_by_address && manner.finality == Finality::Final {
        claim.make_returnable();
    }
    Ok(true)
}

#[expect(clippy::unnecessary_wraps, reason = "it is what `add_claim` returns")]
fn uncounted(http: &HttpLimiter) -> Result<bool, Error> {
    http.limiter.note_bypass();
    Ok(false)
}

/// For a request that has no key, or whose limit cannot be enforced.
#[cold]
fn faulty(http: &HttpLimiter, error: Error) -> Result<bool, Error> {
    http.limiter.note_rejection(Reason::Key, None);
    if http.policy.budget.permissive { Ok(false) } else { Err(error) }
}

#[inline(always)]
fn key<'r>(
    http: &HttpLimiter,
    request: &'r ServiceRequest,
    args: Option<&'r Args>,
) -> Result<Key<'r>, KeyError> {
    match (args.and_then(|args| args.key.as_deref()), &http.policy.request.extractor) {
        (None, Some(extractor)) => extractor.extract(request),
        (Some(user), Some(_)) => Ok(Key::from(user).into_name()),
        (text, None) => Ok(text.unwrap_or_default().into()),
    }
}

#[inline(never)]
fn route_key(request: &ServiceRequest, key: &Key<'_>) -> StoredKey {
    StoredKey::of(&route::key(request, key))
}

/// Finds the plain key again, if a refusal would be listed under it. Keeping it from the start would
/// cost every admitted request an allocation.
pub(super) fn find_plain_key<L: HttpHandle>(
    claim: &mut Claim<L>,
    request: &ServiceRequest,
    args: Option<&Args>,
) {
    let http = &*claim.subject.limiter;
    if http.policy.request.shows_keys
        && let Ok(key) = key(http, request, args)
    {
        keep_plain_key(claim, request, &key);
    }
}

#[inline(never)]
fn keep_plain_key<L: HttpHandle>(claim: &mut Claim<L>, request: &ServiceRequest, key: &Key<'_>) {
    let per_route = claim.subject.limiter.policy.request.per_route;
    let on_route = per_route.then(|| route::key(request, key));
    claim.subject.keep_plain_key(&on_route.as_ref().unwrap_or(key).text());
}
