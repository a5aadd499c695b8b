//! Charges a request to a budget once, when several of the limiters that it meets share one.
//!
//! Under each rule, the request pays the highest cost that any of those limiters gives it.

use std::{
    mem::Discriminant,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use smallvec::SmallVec;

use super::{
    claim::{Claim, Finality},
    limiter::{Handle, Limiter},
};
use crate::{
    key::{Namespace, StoredKey},
    limit::{Rule, RuleKind, Strategy},
    record::Prior,
};

/// What one request has paid.
#[derive(Default)]
pub struct Payments {
    payments: SmallVec<[Payment; 1]>,
    /// For each client, the highest cost that `on_charge` has been told. It is apart from the payments,
    /// as a cost is reported even where no store has counted it.
    reported: Vec<(Namespace, StoredKey, Arc<AtomicU64>)>,
}

/// What one limiter has charged under one rule.
struct Payment {
    /// Its address.
    limiter: usize,
    count: Tally,
    charged: u64,
    /// For a cost that is held: the highest final cost so far, which all that share the count update.
    settled: Option<Arc<AtomicU64>>,
}

/// One of a client's counts in one store.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Tally {
    /// Its address.
    store: usize,
    namespace: Namespace,
    key: StoredKey,
    kind: (Discriminant<RuleKind>, u32),
    /// Each strategy has its own windows, but both have the same slots.
    strategy: Option<Strategy>,
}

impl Payments {
    /// Whether this very limiter has decided the request already, as when it wraps it twice.
    pub fn has_met(&self, limiter: &Arc<Limiter>) -> bool {
        self.payments.iter().any(|payment| payment.limiter == Arc::as_ptr(limiter).addr())
    }

    /// Tells the claims of one decision what is paid under each of their rules.
    pub fn deduct<L: Handle>(&mut self, claims: &mut [Claim<L>]) {
        let decided = self.payments.len();
        // A limiter in shadow mode may charge nothing, so the others cannot leave a cost to it.
        for is_shadow in [false, true] {
            for claim in claims.iter_mut().filter(|it| it.limiter().terms.is_shadow == is_shadow) {
                let (mut priors, mut may_change) = (Vec::new(), false);
                for rule in claim.subject.rules() {
                    let count = Tally::new(claim, rule);
                    let (counted, covered) =
                        (charged(&self.payments[..decided], count), charged(&self.payments, count));
                    may_change |= rule.kind.is_window() && covered > self.settled(count);
                    priors.push(Prior { counted, covered, used: 0 });
                }
                // If another limiter gives back what covers this cost, this one must charge it after all.
                if may_change {
                    claim.manner.finality = Finality::Held;
                }
                if priors.iter().any(|prior| prior.covered > 0) {
                    claim.subject.extras().priors = priors;
                    claim.manner.wants_details = true;
                }
                self.add(claim, true, |_, _| Arc::default());
                self.share_reports(claim, 0);
            }
        }
        self.payments.truncate(decided);
    }

    /// Notes a limiter's decision to serve the request.
    pub fn note<L: Handle>(&mut self, claim: &mut Claim<L>) {
        self.share_reports(
            claim,
            if claim.manner.finality == Finality::Final { claim.cost } else { 0 },
        );
        let first = self.payments.len();
        self.add(claim, claim.is_charged(), |earlier, count| {
            let shared = earlier
                .payments
                .iter()
                .filter(|it| it.count == count)
                .find_map(|it| it.settled.clone());
            shared.unwrap_or_else(|| Arc::new(earlier.settled(count).into()))
        });
        let (earlier, own) = self.payments.split_at(first);
        if claim.manner.finality == Finality::Held {
            claim.subject.extras().settled =
                own.iter().filter_map(|it| it.settled.clone()).collect();
            return;
        }
        for payment in own {
            let shared =
                earlier.iter().filter(|it| it.count == payment.count).flat_map(|it| &it.settled);
            shared.for_each(|settled| _ = settled.fetch_max(payment.charged, Relaxed));
        }
    }

    /// `reported` is what the claim has told `on_charge`, if it is the first of its client.
    fn share_reports<L: Handle>(&mut self, claim: &mut Claim<L>, reported: u64) {
        let (terms, key) = (claim.limiter().terms, claim.subject.key);
        if !terms.is_metered {
            return;
        }
        let known = self.reported.iter().position(|it| (it.0, it.1) == (terms.namespace, key));
        let index = known.unwrap_or_else(|| {
            self.reported.push((terms.namespace, key, Arc::new(reported.into())));
            self.reported.len() - 1
        });
        claim.subject.extras().reported = Some(Arc::clone(&self.reported[index].2));
    }

    /// `share` gives a held cost its `settled`.
    fn add<L: Handle>(
        &mut self,
        claim: &Claim<L>,
        is_charged: bool,
        share: impl Fn(&Self, Tally) -> Arc<AtomicU64>,
    ) {
        for quota in claim.subject.quotas() {
            let count = Tally::new(claim, &quota.rule);
            let charged = if is_charged { quota.demand(claim.cost) } else { 0 };
            let settled = (claim.manner.finality == Finality::Held).then(|| share(self, count));
            self.payments.push(Payment {
                limiter: Arc::as_ptr(claim.limiter()).addr(),
                count,
                charged,
                settled,
            });
        }
    }

    /// The highest cost that is final.
    fn settled(&self, count: Tally) -> u64 {
        let settled = |it: &Payment| it.settled.as_ref().map_or(it.charged, |it| it.load(Relaxed));
        self.payments.iter().filter(|it| it.count == count).map(settled).max().unwrap_or(0)
    }
}

/// The highest cost so far, held or not.
fn charged(payments: &[Payment], count: Tally) -> u64 {
    payments.iter().filter(|it| it.count == count).map(|it| it.charged).max().unwrap_or(0)
}

impl Tally {
    fn new<L: Handle>(claim: &Claim<L>, rule: &Rule) -> Self {
        let terms = &claim.limiter().terms;
        Self {
            store: Arc::as_ptr(claim.subject.store()).addr(),
            namespace: terms.namespace,
            key: claim.subject.key,
            kind: rule.kind.count(),
            strategy: rule.kind.is_window().then_some(terms.strategy),
        }
    }
}
