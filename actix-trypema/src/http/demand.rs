//! From a request to its claim on a budget: who is counted, for how much, and against which limits.

use std::ops::Deref;

use actix_web::{Error, dev::ServiceRequest};

use crate::{
    key::{Key, Plain, StoredKey},
    limiter::{Charge, Claim, Given, Handle, Patience},
    policy::{
        extract::{KeyError, route},
        http_limiter::HttpLimiter,
        options::{HeaderMode, KeyErrorPolicy},
        request::Args,
    },
};

/// How an entry point holds a limiter.
pub(crate) trait HttpHandle: Handle + Deref<Target = HttpLimiter> {}

impl<L: Handle + Deref<Target = HttpLimiter>> HttpHandle for L {}

/// What a limiter makes of a request, before any store is asked.
pub(crate) enum Demand {
    Counted {
        key: StoredKey,
        cost: u64,
        is_by_address: bool,
        computed_limit: Option<u64>,
    },
    Uncounted,
    Banned,
    /// It has no key, or its limit cannot be enforced.
    Faulty(Error),
}

pub(super) fn read(http: &HttpLimiter, request: &ServiceRequest, args: Option<&Args>) -> Demand {
    let (policy, options) = (&http.policy, &http.policy.request);
    if http.has_exemptions && policy.exempts(request) {
        return Demand::Uncounted;
    }
    let address = policy.client_ip_for_bans().map(|client_ip| client_ip.extract(request));
    if let Some(Ok(address)) = &address
        && policy.ban_on(address).is_some()
    {
        return Demand::Banned;
    }
    let plan = match args.and_then(|args| args.plan.as_ref()).map(|it| policy.budget.check_plan(it))
    {
        Some(Ok(rules)) => rules,
        Some(Err(fix)) => return Demand::Faulty(http.misconfigured(&fix)),
        None => &[],
    };
    if http.limiter.is_bypassed(plan) {
        return Demand::Uncounted;
    }
    let cost = match &options.cost_fn {
        Some(cost_fn) => cost_fn(request),
        None => args.and_then(|args| args.cost).unwrap_or(policy.budget.cost),
    };
    if cost == 0 && !policy.budget.reserves {
        return Demand::Uncounted;
    }

    let other;
    let extracted = match &address {
        Some(address) if options.key_is_ip => address,
        _ => {
            other = key(http, request, args);
            &other
        }
    };
    let key = match extracted {
        Ok(key) => key,
        // It is asked for only to see whether the client is blocked.
        Err(_) if http.limiter.is_unlimited(plan) => return Demand::Uncounted,
        Err(error) => {
            http.explain(error);
            match options.on_key_error {
                KeyErrorPolicy::Reject => return Demand::Faulty(error.clone().into()),
                KeyErrorPolicy::Bypass => return Demand::Uncounted,
                KeyErrorPolicy::UseGlobalKey => &Key::GLOBAL,
            }
        }
    };
    if http.has_exemptions && options.allowed.has_key(key) {
        return Demand::Uncounted;
    }
    Demand::Counted {
        computed_limit: options.limit_fn.as_ref().map(|limit_fn| limit_fn(request, &key.text())),
        is_by_address: options.key_is_ip || matches!(key.0, Plain::Address(_) | Plain::Embedded(_)),
        key: if options.per_route {
            StoredKey::of(&route::key(request, key))
        } else {
            StoredKey::of(key)
        },
        cost,
    }
}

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

/// `computed_limit` is what `rate_fn` returned.
pub(super) fn given<'a>(args: Option<&'a Args>, computed_limit: &'a [Option<u64>; 1]) -> Given<'a> {
    match args {
        Some(Args { plan: Some(plan), .. }) => Given::Plan(plan.rules()),
        Some(args) => Given::Limits(&args.limits),
        None => Given::Limits(computed_limit),
    }
}

/// Gives a request's claim what its policy says. `may_go_back` says that a later decision of the same
/// entry point would give its cost back.
pub(super) fn apply_policy<L: HttpHandle>(claim: &mut Claim<L>, may_go_back: bool) {
    let http = &*claim.subject.limiter;
    claim.is_request = true;
    claim.wants_details |=
        http.wants_details || (http.headers.shows_rules() && !claim.subject.has_first_rules());
    claim.wants_quotas = http.policy.response.headers == HeaderMode::OpenAi;
    if http.limiter.max_delay.is_some() {
        claim.patience = Patience::Brief;
    }
    if http.policy.holds_cost() {
        claim.charge = Charge::Held;
    } else if may_go_back {
        claim.make_returnable();
    }
}

/// Finds the plain key again, if a refusal would be listed under it. Keeping it from the start would
/// cost every admitted request an allocation.
pub(super) fn find_shown_key<L: HttpHandle>(
    claim: &mut Claim<L>,
    request: &ServiceRequest,
    args: Option<&Args>,
) {
    let http = &*claim.subject.limiter;
    let options = &http.policy.request;
    if options.shows_keys
        && let Ok(key) = key(http, request, args)
    {
        let key = if options.per_route { route::key(request, &key) } else { key };
        claim.subject.show_key(&key.text());
    }
}
