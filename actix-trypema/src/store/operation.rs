//! What a store is asked to do.

use std::{
    future::ready,
    hash::{BuildHasher, Hash},
    pin::Pin,
    sync::{Arc, LazyLock},
    time::Duration,
};

use foldhash::quality::RandomState;

use super::{
    controls::{Change, Controls, RefusedClient},
    decision::{Decision, Paid, Quota, Standing},
    settings::Settings,
};
use crate::{
    clock::Nanos,
    error::BackendFailure,
    key::{Namespace, StoredKey},
    limit::{MAX_COUNT, Strategy},
};

/// Keeps clients' counts. It knows no limits of its own: each operation brings its rules.
pub trait Store: Send + Sync {
    /// Applies one request's operations, and fills in their decisions.
    ///
    /// Spending is all or nothing: if one operation is refused, the others are left `Undecided`, and
    /// none is charged. Where that cannot be one step, as across a cluster's shards, some may be
    /// charged all the same. Those have a ticket, with which the caller gives their cost back.
    ///
    /// What can be decided at once is decided in place. The other operations come back, decided, from
    /// the calls that are returned. If they are `Undecided` though none was refused, apply them again.
    fn apply(&self, operations: &mut [Operation]) -> Vec<Pending>;

    /// Spends a final cost from the client's lease, if it has one under these rules that covers it.
    ///
    /// A lease is room that an earlier decision found, and which the store knows to be still there. It
    /// spares a busy client the work of an [`Operation`], and decides nothing by itself.
    fn spend_leased(
        &self,
        _: Namespace,
        _: &StoredKey,
        _: RulesId,
        _cost: u64,
    ) -> Option<Standing> {
        None
    }

    fn settings(&self) -> &Settings;

    /// This process's copy of what operators have set.
    fn controls(&self) -> &Arc<Controls>;

    /// Makes the change for every instance. Tells whether it replaced or removed something.
    fn change(&self, change: Change) -> Answer<bool> {
        let is_of_limits = matches!(change, Change::Limit(..));
        let has_replaced = self.controls().apply(change);
        if is_of_limits {
            self.controls().notify();
        }
        Box::pin(ready(Ok(has_replaced)))
    }

    /// Brings [`controls`](Self::controls) up to date.
    fn refresh(&self) -> Answer<()> {
        Box::pin(ready(Ok(())))
    }

    /// Whom other instances have refused. A client may be listed once for each instance and minute.
    fn refused_elsewhere(&self) -> Answer<Vec<RefusedClient>> {
        Box::pin(ready(Ok(Vec::new())))
    }

    /// Whether it can decide for any client, within that time.
    fn check(&self, _timeout: Duration) -> Answer<()> {
        Box::pin(ready(Ok(())))
    }

    /// Whether other processes see its counts.
    fn is_shared(&self) -> bool {
        false
    }

    /// Counts in this process, with this store's settings. `None` for a store that cannot fail.
    fn fallback(&self) -> Option<Arc<dyn Store>> {
        None
    }

    /// `None` for a store that has no breaker.
    #[cfg(feature = "metrics")]
    fn breaker_is_open(&self, _timeout: Duration) -> Option<bool> {
        None
    }
}

/// A call that is on its way. Dropping it undoes what it spends; any other action still takes place.
pub type Pending = Pin<Box<dyn Future<Output = Vec<Operation>> + Send>>;

/// The answer to a call that no request waits for.
pub type Answer<T> = Pin<Box<dyn Future<Output = Result<T, BackendFailure>> + Send>>;

/// One action on one client's budget.
#[derive(Clone)]
pub struct Operation {
    pub terms: Terms,
    pub key: StoredKey,
    pub action: Action,
    pub rules_id: RulesId,
    /// It brings the rules to the store, and the client's standing under each of them back.
    pub decision: Decision,
    /// Its place among its request's operations, by which a [`Pending`] call's answer is put back.
    pub position: usize,
}

/// What is the same for all of a limiter's operations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    pub namespace: Namespace,
    pub strategy: Strategy,
    pub block_for: Option<Duration>,
    pub timeout: Duration,
    /// In shadow mode, a refusal stops neither the request nor its other operations.
    pub is_shadow: bool,
}

/// Equal for operations that may spend each other's leases. It is a hash, with a secret, of their rules
/// and of the terms that matter.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RulesId(pub u64);

#[derive(Clone, Copy)]
pub enum Action {
    Spend(Spend),
    Settle(Settle),
    /// Frees the slot that a spend took.
    FreeSlot,
    /// Frees the slot for other instances. This one counts it until [`EndSlot`](Self::EndSlot).
    WithdrawSlot,
    EndSlot,
    Read,
    /// Forgets the client's usage under any rules, and its blocks. Overrides and slots stay.
    Reset,
    /// Refuses the client for this long, under any rules and terms.
    Block(Duration),
    /// Gives the client its own limit for windows of this length.
    Override {
        seconds: u32,
        limit: u64,
    },
    ClearOverrides,
}

#[derive(Clone, Copy)]
pub struct Spend {
    /// At most `MAX_COUNT`.
    pub cost: u64,
    pub charge: Charge,
    /// Whether it is an HTTP request's.
    pub is_request: bool,
    /// Whether the quotas' `frees_in` will be shown, which can take another call in process.
    pub wants_reset: bool,
    /// Whether its quotas will be shown even if another operation is refused.
    #[cfg_attr(
        not(feature = "redis"),
        allow(dead_code, reason = "in process they are always read")
    )]
    pub wants_quotas: bool,
    pub patience: Patience,
    /// How much more to charge as a lease, if the client is far enough from its limit.
    #[cfg(feature = "redis")]
    pub lease: u64,
}

/// What follows a refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    None,
    /// It may be tried again, for `max_delay`.
    Brief,
    /// It is tried until it fits, and is paced in process while the store fails.
    Endless,
}

/// What can still happen to a cost once it is spent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Charge {
    Final,
    /// It is given back if a later decision refuses the request.
    Returnable,
    /// It is settled when the request's work is done. Until then, a refusal that is due to it alone
    /// is provisional.
    Held,
}

/// Replaces what a spend charged with the request's final cost.
#[derive(Clone, Copy)]
pub struct Settle {
    pub ticket: Ticket,
    pub charged: u64,
    pub was_held: bool,
    /// It is charged even past the limit. A cost that was not held can only stay, or become 0.
    pub cost: u64,
}

/// What a store needs to find a charge again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ticket {
    Local {
        time: Moment,
        /// The generation of the client's record. A reset starts another.
        generation: u32,
    },
    #[cfg(feature = "redis")]
    Redis {
        /// In microseconds, on the clock of the client's record.
        time: u64,
    },
    /// Redis failed. If it only timed out, this is the id of the call, which may yet be answered.
    #[cfg(feature = "redis")]
    Unanswered { call: Option<u64> },
}

/// One moment on both of a clock's scales.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Moment {
    pub steady: Nanos,
    /// 0 where no calendar window needs it.
    pub unix: Nanos,
}

impl Operation {
    #[inline]
    pub fn new(terms: Terms, key: StoredKey, action: Action, decision: Decision) -> Self {
        Self { terms, key, action, rules_id: RulesId::default(), decision, position: 0 }
    }

    /// A read of nothing but the client's slots.
    #[cfg(feature = "redis")]
    pub fn on_slots(terms: Terms, key: StoredKey) -> Self {
        let quotas = smallvec::smallvec![Quota::new(crate::limit::Rule::NONE)];
        Self::new(terms, key, Action::Read, Decision { quotas, ..Decision::default() })
    }

    /// Another action on the same client, under the same rules.
    #[inline]
    pub fn followed_by(&self, action: Action) -> Self {
        Self { action, decision: self.decision.restart(), position: 0, ..*self }
    }

    #[inline]
    pub fn spend(&self) -> Option<&Spend> {
        match &self.action {
            Action::Spend(spend) => Some(spend),
            _ => None,
        }
    }

    /// 0 unless it spends.
    #[inline]
    pub fn cost(&self) -> u64 {
        self.spend().map_or(0, |spend| spend.cost)
    }

    /// Whether it is a spend that may be granted a lease: one whose cost is neither held nor shared
    /// with another limiter, and which takes no slot.
    #[inline]
    pub fn may_lease(&self) -> bool {
        let is_plain = |quota: &Quota| quota.rule.kind.is_window() && quota.paid == Paid::default();
        self.spend().is_some_and(|spend| spend.charge != Charge::Held)
            && self.decision.quotas.iter().all(is_plain)
    }

    /// Whether it takes a slot of its own if it is admitted.
    #[inline]
    pub fn takes_slot(&self) -> bool {
        let last = self.decision.quotas.last();
        last.is_some_and(|quota| !quota.rule.kind.is_window() && quota.takes(1) > 0)
    }

    /// Whether a limit or a failure policy keeps its request from being served.
    #[inline]
    pub fn stops_request(&self) -> bool {
        !self.decision.admits() && !self.decision.is_undecided() && !self.terms.is_shadow
    }

    /// Whether a limit has refused it, and so its whole request.
    #[inline]
    pub fn vetoes(&self) -> bool {
        self.decision.refusal().is_some() && self.spend().is_some() && !self.terms.is_shadow
    }
}

impl RulesId {
    #[inline]
    pub fn of(rules: impl Hash) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        Self(HASHER.hash_one(rules))
    }
}

impl Spend {
    /// A final cost, from outside any request.
    #[inline]
    pub fn new(cost: u64) -> Self {
        Self {
            cost: cost.min(MAX_COUNT),
            charge: Charge::Final,
            is_request: false,
            wants_reset: false,
            wants_quotas: false,
            patience: Patience::None,
            #[cfg(feature = "redis")]
            lease: 0,
        }
    }
}

impl Ticket {
    /// Whether other instances learn of an amendment only once a call has been answered.
    pub fn is_remote(self) -> bool {
        match self {
            #[cfg(feature = "redis")]
            Self::Redis { .. } => true,
            _ => false,
        }
    }

    /// Whether the store is waiting to be told what the request cost.
    #[inline]
    pub fn is_awaited(self) -> bool {
        match self {
            #[cfg(feature = "redis")]
            Self::Unanswered { call } => call.is_some(),
            _ => false,
        }
    }
}
