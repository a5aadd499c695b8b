//! A limiter: the rules in force for a namespace, and the store that counts them.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use arc_swap::ArcSwap;

use super::{
    failure::FailurePolicy,
    meter::{Meter, Stopwatch},
};
use crate::{
    clock::Clock,
    error::ConfigError,
    key::StoredKey,
    limit::{Rule, Strategy},
    store::{Action, Decision, Operation, Quota, RulesId, Standing, Store, Terms},
    throttle::Throttle,
};

pub struct Limiter {
    pub terms: Terms,
    pub(super) store: Arc<dyn Store>,
    pub(super) on_failure: FailurePolicy,
    pub(super) meter: Meter,
    pub(super) eviction_log: Throttle,
    rules: ArcSwap<(RulesId, Vec<Rule>)>,
    /// The id in `rules`, where a request that has a lease reads it for less.
    rules_id: AtomicU64,
}

impl Limiter {
    pub fn new(
        terms: Terms,
        rules: Vec<Rule>,
        store: Arc<dyn Store>,
        on_failure: FailurePolicy,
    ) -> Result<Self, ConfigError> {
        let has_test_clock =
            |store: &Arc<dyn Store>| matches!(store.settings().clock, Clock::Test(_));
        let falls_back_on_one =
            matches!(&on_failure, FailurePolicy::Fallback(it) if has_test_clock(it));
        if terms.strategy == Strategy::Suppressed && (has_test_clock(&store) || falls_back_on_one) {
            return Err(ConfigError::SuppressedTestClock);
        }
        let (meter, eviction_log, id) =
            (Meter::new(&terms, &*store), Throttle::new(), rules_id(&terms, &rules));
        let (rules, rules_id) = (ArcSwap::from_pointee((id, rules)), id.0.into());
        Ok(Self { terms, store, on_failure, meter, eviction_log, rules, rules_id })
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.rules.load().1.clone()
    }

    /// They apply from the next operation on. Nothing that is stored changes.
    pub fn set_rules(&self, rules: Vec<Rule>) {
        let id = rules_id(&self.terms, &rules);
        self.rules.store(Arc::new((id, rules)));
        self.rules_id.store(id.0, Relaxed);
    }

    pub fn clock(&self) -> &Clock {
        &self.store.settings().clock
    }

    /// An action on the client, under the rules in force. `limits` has a limit for each rule that has
    /// none of its own, in their order.
    #[inline]
    pub fn operation(&self, key: StoredKey, action: Action, limits: &[Option<u64>]) -> Operation {
        let (current, mut given) = (self.rules.load(), limits.iter());
        let (id, rules) = &**current;
        let mut operation = Operation::new(self.terms, key, action, Decision::default());
        operation.rules_id = with_limits(*id, limits);
        for rule in rules {
            let limit = rule.limit.or_else(|| *given.next()?);
            operation.decision.quotas.push(Quota::new(Rule { limit, ..*rule }));
        }
        operation
    }

    /// As [`Store::spend_leased`], under the rules in force. Callers that need no more than a
    /// [`Standing`] try this before they build an operation.
    #[inline]
    pub fn spend_leased(
        &self,
        key: &StoredKey,
        cost: u64,
        limits: &[Option<u64>],
    ) -> Option<Standing> {
        let (stopwatch, id) =
            (Stopwatch::start(), with_limits(RulesId(self.rules_id.load(Relaxed)), limits));
        let standing = self.store.spend_leased(self.terms.namespace, key, id, cost)?;
        self.meter.answered(stopwatch, &*self.store);
        self.meter.decided(true);
        Some(standing)
    }

    /// Notes a request that is let through uncounted.
    pub fn note_bypass(&self) {
        self.meter.bypassed();
    }

    /// Notes a request that is turned away before it has an operation.
    pub fn note_rejection(&self) {
        self.meter.decided(false);
    }
}

fn rules_id(terms: &Terms, rules: &[Rule]) -> RulesId {
    RulesId::of((rules, terms.strategy, terms.block_for))
}

#[inline]
fn with_limits(id: RulesId, limits: &[Option<u64>]) -> RulesId {
    if limits.is_empty() { id } else { RulesId::of((id, limits)) }
}
