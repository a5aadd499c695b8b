//! A client's standing under its rules.

use std::{num::NonZero, time::Duration};

use crate::{
    clock::Nanos,
    limit::{
        MAX_AT_ONCE, MAX_COUNT, Rule,
        RuleKind::{self, Bucket, Sliding},
        interval,
    },
};

/// A client's standing under one rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    /// With the client's override, if it has one.
    pub rule: Rule,
    pub is_overridden: bool,
    /// Whether it is the longest calendar window of its rules.
    pub takes_credit: bool,
    pub prior: Prior,
    pub used: u64,
    /// Until `used` next falls, or a calendar window starts anew. 0 if neither will happen.
    pub frees_in: Nanos,
    pub balance: Balance,
}

/// What only a calendar window has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Balance {
    /// By how much credit lets `used` pass the limit.
    pub added_room: u64,
    /// The credit that is left, or that running requests may give back.
    pub credit: u64,
    /// The part of `used` that running requests hold.
    pub held: u64,
    /// For a month, the total of the one before.
    pub previous: u64,
    /// What an earlier period has counted of the charge that was just settled.
    pub in_earlier_period: u64,
}

/// What an operation knows of its client under one rule, beyond the record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prior {
    /// What other limiters have had the store count for this request, so there need be no room for it.
    pub counted: u64,
    /// What this operation leaves to them. It includes operations in the same call.
    pub covered: u64,
    /// What the client has used that this store does not have.
    pub used: u64,
}

/// All that most answers show: the limit with the least left, and what is left of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    pub limit: u64,
    /// It is never 0, so an `Option` of it takes no more room in each request's future.
    remaining_plus_one: NonZero<u64>,
}

impl Standing {
    pub fn new(limit: u64, remaining: u64) -> Self {
        Self { limit, remaining_plus_one: NonZero::<u64>::MIN.saturating_add(remaining) }
    }

    pub fn remaining(self) -> u64 {
        self.remaining_plus_one.get() - 1
    }
}

impl Quota {
    pub fn new(rule: Rule, prior: Prior) -> Self {
        let (used, balance) = (prior.used, Balance::default());
        Self { rule, is_overridden: false, takes_credit: false, prior, used, frees_in: 0, balance }
    }

    /// For the rule at that index.
    #[inline(always)]
    pub fn at(rules: &[Rule], priors: &[Prior], index: usize) -> Self {
        let is_calendar = |rule: &Rule| rule.kind.is_calendar();
        Self {
            takes_credit: is_calendar(&rules[index]) && !rules[index + 1..].iter().any(is_calendar),
            ..Self::new(rules[index], priors.get(index).copied().unwrap_or_default())
        }
    }

    /// One for each rule. `priors` has one for each too, or none at all.
    pub fn each(rules: &[Rule], priors: &[Prior]) -> impl Iterator<Item = Self> {
        (0..rules.len()).map(|index| Self::at(rules, priors, index))
    }

    /// Whether `step` holds for [`each`](Self::each) quota in turn.
    ///
    /// Most rules are windows or buckets without a prior. Naming those has the compiler build `step` for
    /// each of them alone, which halves its time.
    #[inline(always)]
    pub fn all(rules: &[Rule], priors: &[Prior], mut step: impl FnMut(Self) -> bool) -> bool {
        for (index, &rule) in rules.iter().enumerate() {
            let plain = |kind| Self::new(Rule { kind, ..rule }, Prior::default());
            let holds = match (rule.kind, priors.get(index)) {
                (Sliding(seconds), None) => step(plain(Sliding(seconds))),
                (Bucket(seconds, size), None) => step(plain(Bucket(seconds, size))),
                _ => step(Self::at(rules, priors, index)),
            };
            if !holds {
                return false;
            }
        }
        true
    }

    /// Whether a spend under these takes a slot of its own if it is admitted.
    pub fn takes_slot(rules: &[Rule], priors: &[Prior]) -> bool {
        matches!(rules.last(), Some(Rule { kind: RuleKind::AtOnce, limit: Some(_), .. }))
            && priors.last().is_none_or(|prior| prior.covered == 0)
    }

    /// Puts the client's own limit in place of the rule's. For a bucket it is the size and the refill.
    pub fn set_override(&mut self, limit: u64) {
        self.is_overridden = true;
        self.rule.limit = Some(limit);
        if let RuleKind::Bucket(_, size) = &mut self.rule.kind {
            *size = limit;
        }
        if limit == 0 {
            self.balance = Balance { added_room: 0, credit: 0, ..self.balance };
        }
    }

    /// `None` for a rule that is counted, but not limited.
    pub fn limit(&self) -> Option<u64> {
        self.rule.size()
    }

    /// For a bucket, what refills in its window.
    pub fn refill(&self) -> Option<u64> {
        self.rule.limit.filter(|_| self.rule.kind.is_bucket())
    }

    /// For a bucket, the time in which it gains one token.
    pub fn interval(&self) -> Option<Nanos> {
        Some(interval(self.rule.kind.seconds(), self.refill()?))
    }

    /// The limit, as stores and Structured Field integers hold it.
    pub fn capacity(&self) -> u64 {
        let most = if self.rule.kind.is_window() { MAX_COUNT } else { MAX_AT_ONCE };
        self.limit().map_or(MAX_COUNT, |limit| limit.min(most))
    }

    pub fn remaining(&self) -> u64 {
        self.ceiling().saturating_sub(self.used).min(MAX_COUNT)
    }

    /// How high `used` may go, with the client's credit.
    pub fn ceiling(&self) -> u64 {
        self.capacity() + self.balance.added_room
    }

    /// The highest cost that it admits after any wait.
    pub fn highest_cost(&self) -> u64 {
        self.capacity() + self.balance.credit
    }

    /// Whether it admits nothing but what credit pays for.
    pub fn is_prepaid(&self) -> bool {
        self.takes_credit && self.limit() == Some(0) && !self.is_overridden
    }

    pub fn frees_in(&self) -> Option<Duration> {
        (self.frees_in > 0).then(|| Duration::from_nanos(self.frees_in))
    }

    /// Whether it is a limit over time, which is what headers advertise.
    pub fn is_rate(&self) -> bool {
        self.limit().is_some() && self.rule.kind.is_window()
    }

    /// What a request of this cost comes to under the rule. Without a limit, no slot is taken.
    pub fn demand(&self, cost: u64) -> u64 {
        if self.rule.kind.is_window() { cost } else { self.rule.limit.is_some().into() }
    }

    /// The part of the demand that there must be room for.
    pub fn needs(&self, cost: u64) -> u64 {
        self.demand(cost).saturating_sub(self.prior.counted)
    }

    /// The part of the demand that this operation charges.
    pub fn takes(&self, cost: u64) -> u64 {
        self.demand(cost).saturating_sub(self.prior.covered)
    }

    pub fn has_room_for(&self, cost: u64) -> bool {
        !self.is_too_low_for(cost) && self.used + self.needs(cost) <= self.ceiling()
    }

    /// Whether no wait would make room for the cost.
    pub fn is_too_low_for(&self, cost: u64) -> bool {
        self.demand(cost).max(1) > self.highest_cost()
    }

    /// `None` unless it is a rate.
    pub fn standing(&self) -> Option<Standing> {
        let limit = self.limit().filter(|_| self.rule.kind.is_window())?;
        Some(Standing::new(limit, self.remaining()))
    }
}

/// The limited window with the least left. Of equals it is the longest, which frees last.
pub fn tightest(quotas: &[Quota]) -> Option<&Quota> {
    quotas.iter().rev().filter(|quota| quota.is_rate()).min_by_key(|quota| quota.remaining())
}
