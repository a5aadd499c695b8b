//! From a request to its claim on a budget: who is counted, for how much, and against which limits.

use std::ops::Deref;

use actix_web::{Error, dev::ServiceRequest};

use crate::{
    key::{Key, Plain, StoredKey},
    limit::Strategy,
    limiter::Given,
    policy::{
        extract::{KeyError, route},
        http_limiter::HttpLimiter,
        options::{HeaderMode, KeyErrorPolicy},
        policy::Args,
    },
    store::{Charge, Patience, Spend},
};

/// One limiter's part in a decision.
#[derive(Clone)]
pub(crate) struct Claim<L> {
    pub limiter: L,
    /// `None` if the limiter does not count the request.
    pub demand: Option<Demand>,
    /// Whether the same limiter has decided the request already.
    pub is_repeated: bool,
    /// The plain key, for the list of refused clients.
    pub shown_key: Option<Box<str>>,
}

/// Why a request is turned away before any store is asked.
pub(crate) enum Unclaimed {
    Banned,
    /// It has no key, or its limit cannot be enforced.
    Faulty(Error),
}

#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub key: StoredKey,
    pub cost: u64,
    pub is_by_address: bool,
    /// What `rate_fn` returned.
    computed_limit: Option<u64>,
}

impl<L: Deref<Target = HttpLimiter>> Claim<L> {
    #[inline]
    pub fn new(limiter: L) -> Self {
        Self { limiter, demand: None, is_repeated: false, shown_key: None }
    }

    /// Fills in the demand, unless the request is not counted.
    #[inline(always)]
    #[expect(clippy::inline_always, reason = "it is a part of `Passage::check`")]
    pub fn read(&mut self, request: &ServiceRequest, args: Option<&Args>) -> Result<(), Unclaimed> {
        let policy = &self.limiter.policy;
        if self.limiter.has_exemptions && policy.exempts(request) {
            return Ok(());
        }
        let address = policy.client_ip_for_bans().map(|client_ip| client_ip.extract(request));
        if let Some(Ok(address)) = &address
            && policy.ban_on(address).is_some()
        {
            return Err(Unclaimed::Banned);
        }
        let given = match args.and_then(|args| args.plan.as_ref()).map(|it| policy.check_plan(it)) {
            Some(Ok(rules)) => Given::Plan(rules),
            Some(Err(fix)) => return Err(Unclaimed::Faulty(self.limiter.misconfigured(&fix))),
            None => Given::NOTHING,
        };
        if self.limiter.limiter.is_bypassed(given) {
            return Ok(());
        }
        let cost = match &policy.cost_fn {
            Some(cost_fn) => cost_fn(request),
            None => args.and_then(|args| args.cost).unwrap_or(policy.cost),
        };
        if cost == 0 && !policy.reserves {
            return Ok(());
        }

        let other;
        let extracted = match &address {
            Some(address) if policy.key_is_ip => address,
            _ => {
                other = self.key(request, args);
                &other
            }
        };
        let key = match extracted {
            Ok(key) => key,
            // It is asked for only to see whether the client is blocked.
            Err(_) if self.limiter.limiter.is_unlimited(given) => return Ok(()),
            Err(error) => {
                self.limiter.explain(error);
                match policy.on_key_error {
                    KeyErrorPolicy::Reject => return Err(Unclaimed::Faulty(error.clone().into())),
                    KeyErrorPolicy::Bypass => return Ok(()),
                    KeyErrorPolicy::UseGlobalKey => &Key::GLOBAL,
                }
            }
        };
        if !(self.limiter.has_exemptions && policy.allowed.has_key(key)) {
            let computed_limit = policy.limit_fn.as_ref().map(|it| it(request, &key.text()));
            self.demand = Some(Demand {
                key: if policy.per_route {
                    StoredKey::of(&route::key(request, key))
                } else {
                    StoredKey::of(key)
                },
                cost,
                is_by_address: policy.key_is_ip
                    || matches!(key.0, Plain::Address(_) | Plain::Embedded(_)),
                computed_limit,
            });
        }
        Ok(())
    }

    /// Finds the plain key again, if a refusal would be listed under it. Keeping it from the start would
    /// cost every admitted request an allocation.
    pub fn find_shown_key(&mut self, request: &ServiceRequest, args: Option<&Args>) {
        let policy = &self.limiter.policy;
        if policy.shows_keys && self.demand.is_some() {
            let on_route = |key| if policy.per_route { route::key(request, &key) } else { key };
            self.shown_key = self.key(request, args).ok().map(|key| on_route(key).text().into());
        }
    }

    #[inline(always)]
    #[expect(clippy::inline_always, reason = "it is a part of `read`")]
    fn key<'r>(
        &self,
        request: &'r ServiceRequest,
        args: Option<&'r Args>,
    ) -> Result<Key<'r>, KeyError> {
        match (args.and_then(|args| args.key.as_deref()), &self.limiter.policy.extractor) {
            (None, Some(extractor)) => extractor.extract(request),
            (Some(user), Some(_)) => Ok(Key::from(user).into_name()),
            (text, None) => Ok(text.unwrap_or_default().into()),
        }
    }
}

impl Demand {
    #[inline]
    pub fn given<'a>(&'a self, args: Option<&'a Args>) -> Given<'a> {
        match args {
            Some(Args { plan: Some(plan), .. }) => Given::Plan(plan.rules()),
            Some(args) => Given::Limits(&args.limits),
            None if self.computed_limit.is_some() => {
                Given::Limits(std::slice::from_ref(&self.computed_limit))
            }
            None => Given::NOTHING,
        }
    }

    /// `has_later_point` says that more of the entry point's limiters decide after extraction.
    #[inline]
    pub fn spend(&self, http: &HttpLimiter, has_later_point: bool, wants_outcome: bool) -> Spend {
        let policy = &http.policy;
        let charge = match has_later_point && !self.is_by_address {
            _ if policy.holds_cost() => Charge::Held,
            // Being held, a cost that may yet be given back starts no block for another request.
            true if policy.block_for.is_some() && policy.strategy == Strategy::Absolute => {
                Charge::Held
            }
            true => Charge::Returnable,
            false => Charge::Final,
        };
        let wants_reset = http.headers.shows_reset() || wants_outcome || policy.records();
        let wants_quotas = policy.headers == HeaderMode::OpenAi;
        let patience = if policy.delay().is_some() { Patience::Brief } else { Patience::None };
        Spend {
            charge,
            is_request: true,
            wants_reset,
            wants_quotas,
            patience,
            ..Spend::new(self.cost)
        }
    }
}
