//! What a store is asked to do.

use std::time::Duration;

use super::{
    ledger::Entry,
    outcome::{Outcome, Ticket},
    quota::{Prior, Quota},
};
use crate::{
    clock::Nanos,
    key::{Namespace, StoredKey},
    limit::{Rule, Strategy},
};

/// One action on one client. It brings its rules, so a store has no limits of its own.
pub struct Operation<'a> {
    pub terms: &'a Terms,
    pub key: &'a StoredKey,
    /// There is at least one.
    pub rules: &'a [Rule],
    /// One for each rule, or none at all.
    pub priors: &'a [Prior],
    pub action: Action,
    /// For a settlement, the credit that its spend drew.
    pub drawn: &'a [Entry],
    /// Whether its outcome is to have a quota for each rule. A refusal always has, and so has the outcome
    /// of a client with an override, or of a spend that drew credit.
    pub wants_details: bool,
    /// The caller's name for it, with which an outcome that comes later is returned.
    pub position: usize,
    pub outcome: &'a mut Outcome,
}

/// What is the same for all of a limiter's operations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    pub namespace: Namespace,
    pub strategy: Strategy,
    /// The length of each block in a row, of which the last repeats. It is empty without `block_for`.
    pub block_for: &'static [Nanos],
    pub timeout: Duration,
    /// In shadow mode, a refusal stops neither the request nor its other operations.
    pub is_shadow: bool,
    /// Whether its final costs are reported, each with what it did to its calendar windows.
    pub is_metered: bool,
}

impl Terms {
    pub fn blocks(&self) -> bool {
        !self.block_for.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Spend(Spend),
    Settle(Settle),
    /// Keeps a hold from lapsing. Its outcome's ticket is the hold's next `held_at`.
    Renew(Settle),
    /// Frees the slot that a spend took.
    FreeSlot,
    /// Frees the slot for other instances. This one counts it until [`EndSlot`](Self::EndSlot).
    WithdrawSlot,
    EndSlot,
    /// Takes `freed` from this instance's count of the client's slots, keeps that count within
    /// `least..=most`, and renews it.
    CountSlots {
        freed: u64,
        least: u64,
        most: u64,
    },
    /// Adds what was shed without asking the store to the load of the rule at that index.
    AddShedLoad {
        rule: usize,
        cost: u64,
    },
    Read,
    /// As `Read`, and tells every window that the record has, whatever the rules.
    Inspect,
    /// Stores the record as it is, which needs every right that a decision does.
    Touch,
    /// Forgets the client's usage under any rules, and its blocks. Overrides, slots, credit and the
    /// totals of months that have ended stay.
    Reset,
    /// Refuses the client for at least this long, under any rules and terms.
    Block(Nanos),
    Unblock,
    /// Gives the client its own limit for windows of this length.
    Override {
        seconds: u32,
        limit: u64,
    },
    ClearOverrides,
    Grant(Grant),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spend {
    /// At most `MAX_COUNT`.
    pub cost: u64,
    /// Whether it is settled later. Until then, a refusal that is due to it alone is provisional.
    pub is_held: bool,
    /// Whether it is an HTTP request's.
    pub is_request: bool,
    /// Whether its quotas will be shown even if another operation is refused.
    pub wants_quotas: bool,
    /// A random number below 1. Without an archive, it is shed if this is below the share being shed.
    pub draw: f32,
}

/// Replaces what a spend charged with its final cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settle {
    pub ticket: Ticket,
    pub charged: u64,
    /// When the hold was made or last renewed, if the cost is held.
    pub held_at: Option<Nanos>,
    /// It is charged even past the limit. A cost that was not held can only stay, or become 0.
    pub cost: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    /// The halves of its id's hash. Each is above 0, and at most 2^41.
    pub id: [u64; 2],
    pub amount: u64,
    /// A time of day, in whole microseconds.
    pub expires: Nanos,
}

impl Action {
    pub fn spend(&self) -> Option<&Spend> {
        match self {
            Self::Spend(spend) => Some(spend),
            _ => None,
        }
    }

    /// Whether the client's credit is read with it, under these rules.
    pub fn shows_credit(&self, rules: &[Rule]) -> bool {
        rules.iter().any(|rule| rule.kind.is_calendar())
            || matches!(self, Self::Read | Self::Inspect | Self::Grant(_))
    }
}

impl<'a> Operation<'a> {
    /// A quota for each rule, with nothing read yet.
    pub fn quotas(&self) -> impl Iterator<Item = Quota> + use<'a> {
        Quota::each(self.rules, self.priors)
    }

    /// Whether a limit has refused it, and so its whole request.
    pub fn vetoes(&self) -> bool {
        self.outcome.is_refused() && !self.terms.is_shadow
    }
}
