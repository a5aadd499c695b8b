//! The one answer to an operation, from the store that makes it to the response that shows it.

use std::{cmp::Reverse, time::Duration};

use smallvec::SmallVec;

use super::operation::Ticket;
use crate::{
    clock::Nanos,
    error::BackendFailure,
    limit::{MAX_AT_ONCE, MAX_COUNT, Rule, RuleKind, interval},
};

/// It starts as a list of rules with nothing used, and the store fills in the rest.
#[derive(Default)]
pub struct Decision {
    pub verdict: Verdict,
    /// One for each rule, in their order.
    pub quotas: SmallVec<[Quota; 2]>,
    /// The share of requests being shed, once the suppressed strategy is past its limit.
    pub factor: Option<f64>,
    /// For what the backend has charged, or may have.
    pub ticket: Option<Ticket>,
    /// For what the fallback charged when the backend failed.
    pub fallback_ticket: Option<Ticket>,
    /// Whether a store has filled the quotas in, as it may have even if it is `Undecided`.
    pub is_read: bool,
    /// Whether another client was forgotten to make room for this one.
    pub has_evicted: bool,
    #[cfg(feature = "redis")]
    pub lease: Option<Lease>,
}

#[derive(Clone, Default)]
pub enum Verdict {
    /// It has not been applied yet, or another of its request's operations was refused.
    #[default]
    Undecided,
    Admitted,
    Refused(Box<Refusal>),
    #[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only Redis can fail"))]
    Failed(Box<Failure>),
}

#[derive(Clone, Copy, Default)]
pub struct Refusal {
    /// The index of the quota with the longest wait.
    pub quota: usize,
    /// After this long, every window admits the same cost. `None` if no wait is known or would help.
    pub wait: Option<Duration>,
    pub remaining_after_waiting: Option<u64>,
    /// What is left of the client's block.
    pub blocked_for: Option<Duration>,
    /// Whether this refusal is the one that started the block.
    pub starts_block: bool,
    /// Only requests that are still running stand in the way, so it may end at any moment.
    pub is_provisional: bool,
}

#[derive(Clone)]
pub struct Failure {
    pub cause: BackendFailure,
    pub action: FailureAction,
}

/// What a failure policy chose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FailureAction {
    Admit,
    /// With the status that a custom policy gave, for the entry point to answer with.
    Refuse(Option<u16>),
}

/// An amount that was charged beyond the cost, to be spent without asking the store.
#[cfg(feature = "redis")]
#[derive(Clone, Copy)]
pub struct Lease {
    pub amount: u64,
    /// Until then, what is spent from it leaves its window no earlier than the store allows.
    pub expires: Nanos,
}

/// A client's standing under one rule.
#[derive(Clone, Copy)]
pub struct Quota {
    pub rule: Rule,
    pub paid: Paid,
    /// The client's override, which takes the place of the rule's limit.
    pub own_limit: Option<u64>,
    pub used: u64,
    /// Until `used` next falls, or a calendar window starts anew. 0 if neither will happen.
    pub frees_in: Nanos,
}

/// What other limiters charge a request under the same rule of the same budget.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Paid {
    /// What the store has already counted, so there need be no room for it.
    pub counted: u64,
    /// What this operation leaves to them. It includes operations in the same call.
    pub covered: u64,
}

// A derived `Clone` would copy the quotas one by one, which takes several times as long.
impl Clone for Decision {
    #[inline]
    fn clone(&self) -> Self {
        Self { verdict: self.verdict.clone(), quotas: SmallVec::from_slice(&self.quotas), ..*self }
    }
}

impl Decision {
    /// The same rules, before any store has seen them.
    #[inline]
    pub fn restart(&self) -> Self {
        let mut quotas: SmallVec<[Quota; 2]> = SmallVec::from_slice(&self.quotas);
        quotas.iter_mut().for_each(|it| *it = Quota { paid: it.paid, ..Quota::new(it.rule) });
        Self { quotas, ..Self::default() }
    }

    #[inline]
    pub fn is_admitted(&self) -> bool {
        matches!(self.verdict, Verdict::Admitted)
    }

    #[inline]
    pub fn is_undecided(&self) -> bool {
        matches!(self.verdict, Verdict::Undecided)
    }

    /// Whether a limit or a failure policy lets the request through.
    #[inline]
    pub fn admits(&self) -> bool {
        self.is_admitted() || self.failure().is_some_and(|it| it.action == FailureAction::Admit)
    }

    #[inline]
    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.verdict {
            Verdict::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    #[inline]
    pub fn failure(&self) -> Option<&Failure> {
        match &self.verdict {
            Verdict::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        self.verdict = Verdict::Refused(Box::new(refusal));
    }

    #[cfg(feature = "redis")]
    pub fn fail(&mut self, cause: BackendFailure) {
        let action = FailureAction::Refuse(None);
        self.verdict = Verdict::Failed(Box::new(Failure { cause, action }));
    }

    /// Refuses a cost that no wait would make room for. Returns whether it is one.
    pub fn refuse_if_hopeless(&mut self, cost: u64) -> bool {
        let quota = self.quotas.iter().position(|quota| quota.is_too_low_for(cost));
        quota.map(|quota| self.refuse(Refusal { quota, ..Refusal::default() })).is_some()
    }

    /// For a client with an override of 0. It holds even if its window is no longer among the rules.
    pub fn apply_zero_override(&mut self) {
        if self.quotas.iter().all(|quota| quota.own_limit != Some(0)) {
            self.quotas.iter_mut().for_each(|quota| quota.own_limit = Some(0));
        }
    }
}

impl Refusal {
    /// For want of a slot or of a place in a queue, which may come free at any moment.
    pub fn provisional(quota: usize) -> Self {
        Self { quota, wait: Some(Duration::from_secs(1)), is_provisional: true, ..Self::default() }
    }
}

impl Quota {
    #[inline]
    pub fn new(rule: Rule) -> Self {
        Self { rule, paid: Paid::default(), own_limit: None, used: 0, frees_in: 0 }
    }

    /// `None` for a rule that is counted, but not limited.
    #[inline]
    pub fn limit(&self) -> Option<u64> {
        self.own_limit.or(self.rule.size())
    }

    /// For a bucket, what refills in its window. An override is both that and its size.
    #[inline]
    pub fn refill(&self) -> Option<u64> {
        self.own_limit.or(self.rule.limit).filter(|_| self.rule.kind.is_bucket())
    }

    /// For a bucket, the time in which it gains one token.
    #[inline]
    pub fn interval(&self) -> Option<Nanos> {
        let RuleKind::Bucket(seconds, _) = self.rule.kind else { return None };
        Some(interval(seconds, self.refill()?))
    }

    /// The limit, as stores and Structured Field integers hold it.
    #[inline]
    pub fn capacity(&self) -> u64 {
        let most = if self.rule.kind.is_window() { MAX_COUNT } else { MAX_AT_ONCE };
        self.limit().map_or(MAX_COUNT, |limit| limit.min(most))
    }

    #[inline]
    pub fn remaining(&self) -> u64 {
        self.capacity().saturating_sub(self.used)
    }

    pub fn frees_in(&self) -> Option<Duration> {
        (self.frees_in > 0).then(|| Duration::from_nanos(self.frees_in))
    }

    /// Whether it is a limit over time, which is what headers advertise.
    #[inline]
    pub fn is_rate(&self) -> bool {
        self.limit().is_some() && self.rule.kind.is_window()
    }

    /// What a request of this cost comes to under the rule. Without a limit, no slot is taken.
    #[inline]
    pub fn demand(&self, cost: u64) -> u64 {
        if self.rule.kind.is_window() { cost } else { self.rule.limit.is_some().into() }
    }

    /// The part of the demand that there must be room for.
    #[inline]
    pub fn needs(&self, cost: u64) -> u64 {
        self.demand(cost).saturating_sub(self.paid.counted)
    }

    /// The part of the demand that this operation charges.
    #[inline]
    pub fn takes(&self, cost: u64) -> u64 {
        self.demand(cost).saturating_sub(self.paid.covered)
    }

    #[inline]
    pub fn has_room_for(&self, cost: u64) -> bool {
        let capacity = self.capacity();
        self.used + self.needs(cost) <= capacity && capacity > 0
    }

    fn is_too_low_for(&self, cost: u64) -> bool {
        self.demand(cost).max(1) > self.capacity()
    }
}

/// All that most answers show of a decision: the limit with the least left, and what is left of it.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    pub limit: u64,
    pub remaining: u64,
}

impl Standing {
    /// `None` if no window is limited.
    #[inline]
    pub fn of(quotas: &[Quota]) -> Option<Self> {
        let quota = tightest(quotas)?;
        Some(Self { limit: quota.limit()?, remaining: quota.remaining() })
    }
}

/// The limited window with the least left. Of equals it is the longest, which frees last.
#[inline]
pub fn tightest(quotas: &[Quota]) -> Option<&Quota> {
    let limited = quotas.iter().filter(|quota| quota.is_rate());
    limited.min_by_key(|quota| (quota.remaining(), Reverse(quota.rule.kind.seconds())))
}
