//! A limiter: the rules in force for a namespace, and the store that counts them.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
    time::Duration,
};

use arc_swap::ArcSwap;

use super::{budget::Budget, charge::Hook, meter::Meter, reason::Reason};
use crate::{
    clock::Clock,
    error::{BackendFailure, ConfigError},
    key::{KeyText, StoredKey},
    limit::{Rule, Strategy},
    record::{FailureAction, Terms},
    store::{CatchingUp, SharedStores, Store},
};

pub struct Limiter {
    pub terms: Terms,
    /// How long a request may wait. In shadow mode none does.
    pub max_delay: Option<Duration>,
    pub(super) store: Arc<dyn Store>,
    pub is_shared: bool,
    obeyed: SharedStores,
    pub(super) on_failure: FailurePolicy,
    pub(super) on_charge: Arc<[Hook]>,
    pub(super) meter: Meter,
    /// The rules that it was built with, or `Rule::NONE`. Requests borrow them for as long as they last.
    pub(super) first_rules: Box<[Rule]>,
    /// Whether those are in force, and need nothing from a request.
    first_rules_hold: AtomicBool,
    pub(super) rules: ArcSwap<Vec<Rule>>,
    has_no_rules: AtomicBool,
}

pub enum FailurePolicy {
    /// Admits it. But a Redis that is too full to write would admit every new client without end, so
    /// those are counted in process.
    Open,
    Choose(Arc<dyn Fn(&BackendFailure) -> FailureAction + Send + Sync>),
    Fallback(Arc<dyn Store>),
}

/// How an entry point holds its limiter.
pub trait Handle {
    fn limiter(&self) -> &Arc<Limiter>;
}

impl Handle for Arc<Limiter> {
    fn limiter(&self) -> &Arc<Limiter> {
        self
    }
}

impl Limiter {
    pub fn new(
        budget: &Budget,
        store: Arc<dyn Store>,
        obeyed: SharedStores,
        on_failure: FailurePolicy,
    ) -> Result<Self, ConfigError> {
        let terms = budget.check(&budget.rules)?;
        let has_test_clock =
            |store: &Arc<dyn Store>| matches!(store.settings().clock, Clock::Test(_));
        let falls_back_on_one =
            matches!(&on_failure, FailurePolicy::Fallback(it) if has_test_clock(it));
        if terms.strategy == Strategy::Suppressed && (has_test_clock(&store) || falls_back_on_one) {
            return Err(ConfigError::SuppressedTestClock);
        }
        let first_rules = if budget.rules.is_empty() { &[Rule::NONE][..] } else { &budget.rules };
        let limiter = Self {
            terms,
            max_delay: budget.max_delay.filter(|_| !terms.is_shadow),
            is_shared: store.is_shared(),
            meter: Meter::new(&terms, &*store),
            store,
            obeyed,
            on_failure,
            on_charge: budget.on_charge.clone().into(),
            first_rules: first_rules.into(),
            first_rules_hold: AtomicBool::new(false),
            rules: ArcSwap::default(),
            has_no_rules: AtomicBool::new(false),
        };
        limiter.set_rules(budget.rules.clone());
        Ok(limiter)
    }

    /// What a request must wait for before it reads the bans and the rules, if anything.
    #[inline]
    pub fn catch_up(&self) -> Option<CatchingUp> {
        self.obeyed.catch_up(|| self.terms.timeout)
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.rules.load().to_vec()
    }

    /// They apply from the next operation on. Nothing that is stored changes.
    pub fn set_rules(&self, rules: Vec<Rule>) {
        let are_first = *rules == *self.first_rules && rules.iter().all(|rule| !rule.is_given);
        self.has_no_rules.store(rules.is_empty(), Release);
        self.rules.store(Arc::new(rules));
        self.first_rules_hold.store(are_first, Release);
    }

    #[inline]
    pub(super) fn first_rules_hold(&self) -> bool {
        self.first_rules_hold.load(Acquire)
    }

    /// Whether a request with this plan, if it has one, has nothing to be counted under.
    pub fn is_unlimited(&self, plan: &[Rule]) -> bool {
        self.has_no_rules.load(Acquire) && plan.is_empty()
    }

    /// Whether it need not even ask if its client is blocked.
    #[inline]
    pub fn is_bypassed(&self, plan: &[Rule]) -> bool {
        self.is_unlimited(plan) && !self.may_have_blocks()
    }

    #[cold]
    fn may_have_blocks(&self) -> bool {
        self.store.controls().has_blocks(self.terms.namespace.name(), Duration::ZERO)
    }

    pub fn clock(&self) -> &Clock {
        &self.store.settings().clock
    }

    /// Where this limiter counts, if it does, while its store fails.
    pub(super) fn fallback(&self) -> Option<Arc<dyn Store>> {
        match &self.on_failure {
            FailurePolicy::Open => self.store.fallback(),
            FailurePolicy::Choose(_) => None,
            FailurePolicy::Fallback(store) => Some(Arc::clone(store)),
        }
    }

    pub(super) fn report(&self, failure: &BackendFailure) {
        self.meter.failed(&*self.store);
        failure.log(self.terms.namespace.name());
    }

    /// Notes a request that is let through uncounted.
    pub fn note_bypass(&self) {
        self.meter.bypassed();
    }

    /// Notes a request that is turned away, or would be but for shadow mode.
    pub fn note_rejection(&self, reason: Reason, key: Option<&StoredKey>) {
        self.meter.rejected(reason);
        let namespace = self.terms.namespace;
        tracing::debug!(
            namespace = &**namespace.name(),
            reason = reason.as_str(),
            key = key.map(|key| namespace.key_text(key)).as_ref().map(KeyText::as_str),
            shadow = reason.is_waived(self.terms.is_shadow),
            "a rate limit refused the request"
        );
    }
}
