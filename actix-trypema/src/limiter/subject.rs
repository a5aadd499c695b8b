//! Whose budget an operation is on, and under which rules.

use std::sync::{Arc, atomic::AtomicU64};

use smallvec::SmallVec;

use super::limiter::Handle;
use crate::{
    key::StoredKey,
    limit::Rule,
    record::{Action, Operation, Outcome, Prior, Quota, Ticket},
    store::Store,
};

/// What a request brings to its limiter's rules.
#[derive(Clone, Copy)]
pub enum Given<'a> {
    /// A limit for each rule that has none of its own, in their order.
    Limits(&'a [Option<u64>]),
    /// Rules that take the place of the limiter's windows, and of its slots if they have any.
    Plan(&'a [Rule]),
}

pub struct Subject<L> {
    pub limiter: L,
    pub key: StoredKey,
    pub(super) extras: Option<Box<Extras>>,
}

/// What few requests have.
#[derive(Clone, Default)]
pub(super) struct Extras {
    /// Empty where the limiter's first rules hold.
    pub rules: SmallVec<[Rule; 2]>,
    /// What the request gave for the rules that have no limit of their own.
    limits: SmallVec<[Option<u64>; 1]>,
    is_plan: bool,
    /// Whether a final cost is held for now, while its request waits in a line.
    pub is_placeholder: bool,
    /// One for each rule, or none at all, as is the next.
    pub priors: Vec<Prior>,
    /// The highest final cost of the limiters that share the request's count.
    pub settled: Vec<Arc<AtomicU64>>,
    pub fallback: Option<Box<Fallback>>,
    /// The highest cost that the limiters which share the request's budget have told `on_charge`.
    pub reported: Option<Arc<AtomicU64>>,
    /// For `on_charge`, and the list of refused clients.
    pub plain_key: Option<Box<str>>,
}

/// What was charged in process while the store failed.
#[derive(Clone)]
pub(super) struct Fallback {
    pub store: Arc<dyn Store>,
    /// With the client's overrides.
    pub rules: Vec<Rule>,
    pub ticket: Ticket,
}

impl<'a> Given<'a> {
    pub const NOTHING: Self = Self::Limits(&[]);

    /// Empty if it is not a plan.
    pub fn plan(self) -> &'a [Rule] {
        if let Self::Plan(plan) = self { plan } else { &[] }
    }
}

impl<L: Handle> Subject<L> {
    /// Under the rules that are now in force.
    #[inline(always)]
    pub fn new(limiter: L, key: StoredKey, given: Given<'_>) -> Self {
        let is_usual = limiter.limiter().first_rules_hold() && matches!(given, Given::Limits(_));
        let extras = (!is_usual).then(|| with_rules(&limiter.limiter().rules.load(), given));
        Self { limiter, key, extras }
    }

    /// Takes on the rules that are now in force. A plan stays as it is.
    pub(super) fn follow_rules(&mut self) {
        let limits = match self.extras.as_deref() {
            Some(extras) if extras.is_plan => return,
            Some(extras) => &extras.limits[..],
            None => &[],
        };
        let new = with_rules(&self.limiter.limiter().rules.load(), Given::Limits(limits));
        if *new.rules != *self.rules() {
            let prior = |rule: &Rule| {
                let same = self.quotas().find(|old| old.rule.kind.count() == rule.kind.count());
                same.map(|old| old.prior).unwrap_or_default()
            };
            let priors = new.rules.iter().map(prior).collect();
            let extras = self.extras();
            extras.priors = priors;
            extras.rules = new.rules;
        }
    }

    /// There is at least one.
    pub(super) fn rules(&self) -> &[Rule] {
        match &self.extras {
            Some(extras) if !extras.rules.is_empty() => &extras.rules,
            _ => &self.limiter.limiter().first_rules,
        }
    }

    pub(super) fn has_calendar(&self) -> bool {
        self.rules().iter().any(|rule| rule.kind.is_calendar())
    }

    pub fn has_first_rules(&self) -> bool {
        self.extras.as_ref().is_none_or(|extras| extras.rules.is_empty())
    }

    pub(super) fn priors(&self) -> &[Prior] {
        self.extras.as_ref().map_or(&[], |extras| &extras.priors)
    }

    pub(super) fn quotas(&self) -> impl Iterator<Item = Quota> {
        Quota::each(self.rules(), self.priors())
    }

    pub(super) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub(super) fn fallback(&self) -> Option<&Fallback> {
        self.extras.as_ref()?.fallback.as_deref()
    }

    pub fn plain_key(&self) -> Option<&str> {
        self.extras.as_ref()?.plain_key.as_deref()
    }

    pub fn keep_plain_key(&mut self, key: &str) {
        self.extras().plain_key = Some(key.into());
    }

    /// For work outside a request, which takes no slot.
    pub fn waive_slot(&mut self) {
        if self.rules().last().is_some_and(|rule| !rule.kind.is_window()) {
            let mut rules = SmallVec::from_slice(self.rules());
            rules.pop();
            rules.push(Rule::NONE);
            self.extras().rules = rules;
        }
    }

    pub(super) fn store(&self) -> &Arc<dyn Store> {
        &self.limiter.limiter().store
    }

    #[inline(always)]
    pub(super) fn operation<'a>(
        &'a self,
        action: Action,
        outcome: &'a mut Outcome,
    ) -> Operation<'a> {
        Operation {
            terms: &self.limiter.limiter().terms,
            key: &self.key,
            rules: self.rules(),
            priors: self.priors(),
            action,
            drawn: &[],
            wants_details: false,
            position: 0,
            outcome,
        }
    }
}

fn with_rules(own: &[Rule], given: Given<'_>) -> Box<Extras> {
    let mut extras = Box::<Extras>::default();
    match given {
        Given::Limits(limits) => {
            extras.limits = SmallVec::from_slice(limits);
            let mut limits = limits.iter().copied();
            for &rule in own {
                extras.rules.push(if rule.is_given {
                    rule.given(limits.next().flatten())
                } else {
                    rule
                });
            }
        }
        Given::Plan(plan) => {
            let slots = |rules: &[Rule]| rules.last().filter(|it| !it.kind.is_window()).copied();
            extras.is_plan = true;
            extras.rules.extend_from_slice(plan);
            if let Some(own_slots) = slots(own).filter(|_| slots(plan).is_none()) {
                extras.rules.push(own_slots);
            }
        }
    }
    if extras.rules.is_empty() {
        extras.rules.push(Rule::NONE);
    }
    extras
}
