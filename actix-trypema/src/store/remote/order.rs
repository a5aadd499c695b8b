//! An operation that owns what it needs to cross a wire, and what comes back.

use std::time::Duration;

use smallvec::SmallVec;

use crate::{
    clock::Nanos,
    error::BackendFailure,
    key::{Namespace, StoredKey},
    limit::{Rule, Strategy},
    record::{Action, Entry, Operation, Outcome, Prior, Quota, Terms},
};

#[derive(Clone)]
pub struct Order {
    pub terms: Terms,
    pub key: StoredKey,
    pub rules: SmallVec<[Rule; 2]>,
    /// One for each rule, or none at all.
    pub priors: Vec<Prior>,
    pub action: Action,
    pub drawn: Vec<Entry>,
    /// How much more to charge as a lease, if the client is far enough from its limit.
    pub lease: u64,
    pub position: usize,
}

pub type ClientId = (Namespace, StoredKey);

/// A store's answer to an order.
#[derive(Clone, Default)]
pub struct Reply {
    /// It has details.
    pub outcome: Outcome,
    /// When it was decided, as a ticket has it.
    pub time: Nanos,
    pub lease: Option<Lease>,
    /// Why it could not be saved. Its quotas then have what was used before it.
    pub write_error: Option<BackendFailure>,
    pub was_damaged: bool,
}

/// An amount that was charged beyond the cost, to be spent without asking the store.
#[derive(Clone, Copy)]
pub struct Lease {
    pub amount: u64,
    /// For this long, what is spent from it leaves its window no earlier than the store allows.
    pub lifetime: Nanos,
}

impl Order {
    pub fn of(operation: &Operation<'_>) -> Self {
        let mut action = operation.action;
        if let (Action::Spend(spend), Strategy::Suppressed) =
            (&mut action, operation.terms.strategy)
        {
            spend.draw = rand::random();
        }
        Self {
            terms: *operation.terms,
            key: *operation.key,
            rules: SmallVec::from_slice(operation.rules),
            priors: operation.priors.to_vec(),
            action,
            drawn: operation.drawn.to_vec(),
            lease: 0,
            position: operation.position,
        }
    }

    /// The inverse of [`of`](Self::of). Its outcome gets details.
    pub fn operation<'a>(&'a self, outcome: &'a mut Outcome) -> Operation<'a> {
        let Self { terms, key, rules, priors, action, drawn, position, .. } = self;
        Operation {
            terms,
            key,
            rules,
            priors,
            action: *action,
            drawn,
            wants_details: true,
            position: *position,
            outcome,
        }
    }

    /// An action on nothing but the client's slots.
    pub fn on_slots(terms: Terms, key: StoredKey, action: Action) -> Self {
        let rules = smallvec::smallvec![Rule::NONE];
        Self {
            terms,
            key,
            rules,
            priors: Vec::new(),
            action,
            drawn: Vec::new(),
            lease: 0,
            position: 0,
        }
    }

    /// Has a record of the library's own saved, which needs all that a decision does.
    pub fn touch(key: StoredKey) -> Self {
        let terms = Terms {
            namespace: Namespace::reserved(),
            strategy: Strategy::Absolute,
            block_for: &[],
            timeout: Duration::ZERO,
            is_shadow: false,
            is_metered: false,
        };
        Self::on_slots(terms, key, Action::Touch)
    }

    /// Another action on the same client, under the same rules.
    pub fn followed_by(&self, action: Action) -> Self {
        Self { action, lease: 0, ..self.clone() }
    }

    pub fn client(&self) -> ClientId {
        (self.terms.namespace, self.key)
    }

    /// Whether all is the same but for the client and the action.
    pub fn has_policy_of(&self, other: &Self) -> bool {
        self.terms == other.terms
            && self.rules == other.rules
            && self.priors == other.priors
            && self.drawn == other.drawn
    }

    /// 0 unless it spends.
    pub fn cost(&self) -> u64 {
        self.action.spend().map_or(0, |spend| spend.cost)
    }

    pub fn is_held(&self) -> bool {
        self.action.spend().is_some_and(|spend| spend.is_held)
    }

    /// Whether it spends from a count that may be on an invoice, or grants credit.
    pub fn is_billed(&self) -> bool {
        let has_calendar = self.rules.iter().any(|rule| rule.kind.is_calendar());
        self.action.spend().is_some_and(|spend| spend.is_held || has_calendar)
            || matches!(self.action, Action::Grant(_))
    }

    /// A quota for each rule, with nothing read yet.
    pub fn quotas(&self) -> impl Iterator<Item = Quota> {
        Quota::each(&self.rules, &self.priors)
    }

    /// An undecided outcome with those quotas.
    pub fn blank_outcome(&self) -> Outcome {
        Outcome::blank(self.quotas())
    }

    /// Whether it takes a slot of its own if it is admitted.
    pub fn takes_slot(&self) -> bool {
        self.action.spend().is_some() && Quota::takes_slot(&self.rules, &self.priors)
    }
}
