//! A limiter: the rules in force for a namespace, and the store that counts them.

use std::sync::{
    Arc,
    atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

use arc_swap::ArcSwap;

use super::{failure::FailurePolicy, meter::Meter};
use crate::{
    clock::Clock,
    error::ConfigError,
    key::StoredKey,
    limit::{Rule, Strategy},
    store::{Action, Decision, Operation, Quota, Store, Terms},
    throttle::Throttle,
};

pub struct Limiter {
    pub terms: Terms,
    pub(super) store: Arc<dyn Store>,
    pub(super) on_failure: FailurePolicy,
    pub(super) meter: Meter,
    pub(super) eviction_log: Throttle,
    /// Until the rules first change, reading them costs one load of the flag.
    first_rules: Vec<Rule>,
    has_changed: AtomicBool,
    latest_rules: ArcSwap<Vec<Rule>>,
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
        Ok(Self {
            meter: Meter::new(&terms, &*store),
            terms,
            store,
            on_failure,
            eviction_log: Throttle::new(),
            latest_rules: ArcSwap::from_pointee(rules.clone()),
            first_rules: rules,
            has_changed: AtomicBool::new(false),
        })
    }

    pub fn rules(&self) -> Arc<Vec<Rule>> {
        self.latest_rules.load_full()
    }

    /// They apply from the next operation on. Nothing that is stored changes.
    pub fn set_rules(&self, rules: Vec<Rule>) {
        self.latest_rules.store(Arc::new(rules));
        self.has_changed.store(true, Release);
    }

    pub fn clock(&self) -> &Clock {
        &self.store.settings().clock
    }

    /// An action on the client, under the rules in force. `limits` has a limit for each rule that has
    /// none of its own, in their order.
    pub fn operation(&self, key: StoredKey, action: Action, limits: &[Option<u64>]) -> Operation {
        let mut operation = Operation::new(self.terms, key, action, Decision::default());
        self.add_rules(&mut operation, limits);
        operation
    }

    /// The second half of [`operation`](Self::operation), for one that is already in its place.
    #[inline]
    pub fn add_rules(&self, operation: &mut Operation, limits: &[Option<u64>]) {
        let latest = self.has_changed.load(Acquire).then(|| self.latest_rules.load());
        let mut limits = limits.iter();
        for rule in latest.as_ref().map_or(&self.first_rules, |latest| latest) {
            let limit = rule.limit.or_else(|| *limits.next()?);
            operation.decision.quotas.push(Quota::new(Rule { limit, ..*rule }));
        }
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
