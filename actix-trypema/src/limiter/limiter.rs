//! A limiter: the rules in force for a namespace, and the store that counts them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;

use super::{failure::FailurePolicy, meter::Meter, reason::Reason};
use crate::{
    clock::Clock,
    error::ConfigError,
    key::{KeyText, StoredKey},
    limit::{Rule, Strategy},
    store::{Action, Charge, Decision, Operation, Quota, RulesId, Standing, Store, Terms},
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
    has_no_rules: AtomicBool,
}

/// What a request brings to its limiter's rules.
#[derive(Clone, Copy, Hash)]
pub enum Given<'a> {
    /// A limit for each rule that has none of its own, in their order.
    Limits(&'a [Option<u64>]),
    /// Rules that take the place of the limiter's windows, and of its slots if they have any.
    Plan(&'a [Rule]),
}

impl Given<'_> {
    pub const NOTHING: Self = Self::Limits(&[]);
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
        let has_no_rules = rules.is_empty().into();
        let (rules, rules_id) = (ArcSwap::from_pointee((id, rules)), id.0.into());
        Ok(Self { terms, store, on_failure, meter, eviction_log, rules, rules_id, has_no_rules })
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.rules.load().1.clone()
    }

    /// They apply from the next operation on. Nothing that is stored changes.
    pub fn set_rules(&self, rules: Vec<Rule>) {
        let id = rules_id(&self.terms, &rules);
        self.has_no_rules.store(rules.is_empty(), Relaxed);
        self.rules.store(Arc::new((id, rules)));
        self.rules_id.store(id.0, Relaxed);
    }

    /// Whether a request that brings this has nothing to be counted under.
    #[inline]
    pub fn is_unlimited(&self, given: Given<'_>) -> bool {
        self.has_no_rules.load(Relaxed) && !matches!(given, Given::Plan([_, ..]))
    }

    /// Whether it need not even ask if its client is blocked.
    #[inline]
    pub fn is_bypassed(&self, given: Given<'_>) -> bool {
        self.is_unlimited(given) && !self.has_blocks()
    }

    #[inline(never)]
    fn has_blocks(&self) -> bool {
        self.store.controls().has_blocks(self.terms.namespace.name(), Duration::ZERO)
    }

    pub fn clock(&self) -> &Clock {
        &self.store.settings().clock
    }

    /// An action on the client, under the rules in force. It has at least one quota.
    #[inline]
    pub fn operation(&self, key: StoredKey, action: Action, given: Given<'_>) -> Operation {
        let current = self.rules.load();
        let (id, rules) = &**current;
        let mut operation = Operation::new(self.terms, key, action, Decision::default());
        operation.rules_id = with_limits(*id, given);
        let quotas = &mut operation.decision.quotas;
        match given {
            Given::Limits(limits) => {
                let mut limits = limits.iter().copied();
                for &rule in rules {
                    let rule =
                        if rule.is_given { rule.given(limits.next().flatten()) } else { rule };
                    quotas.push(Quota::new(rule));
                }
            }
            Given::Plan(plan) => {
                let has_slots =
                    |rules: &[Rule]| rules.last().filter(|it| !it.kind.is_window()).copied();
                let slots = has_slots(rules).filter(|_| has_slots(plan).is_none());
                quotas.extend(plan.iter().copied().chain(slots).map(Quota::new));
            }
        }
        if quotas.is_empty() {
            quotas.push(Quota::new(Rule::NONE));
        }
        // Tokens that were given back late would come on top of those that have refilled meanwhile.
        if let Action::Spend(spend) = &mut operation.action
            && spend.charge == Charge::Returnable
            && quotas.iter().any(|quota| quota.rule.kind.is_bucket())
        {
            spend.charge = Charge::Held;
        }
        operation
    }

    /// As [`Store::spend_leased`], under the rules in force. Callers that need no more than a
    /// [`Standing`] try this before they build an operation.
    #[inline]
    pub fn spend_leased(&self, key: &StoredKey, cost: u64, given: Given<'_>) -> Option<Standing> {
        let id = with_limits(RulesId(self.rules_id.load(Relaxed)), given);
        self.meter.leased(|| self.store.spend_leased(self.terms.namespace, key, id, cost))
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
            shadow = self.terms.is_shadow && reason != Reason::Ban,
            "a rate limit refused the request"
        );
    }

    /// For an operation whose decision does not admit.
    pub(super) fn note_refusal(&self, operation: &Operation) {
        self.note_rejection(Reason::of(&operation.decision), Some(&operation.key));
    }
}

fn rules_id(terms: &Terms, rules: &[Rule]) -> RulesId {
    RulesId::of((rules, terms.strategy, terms.block_for))
}

#[inline]
fn with_limits(id: RulesId, given: Given<'_>) -> RulesId {
    if matches!(given, Given::Limits([])) { id } else { RulesId::of((id, given)) }
}
