//! The end of what a request holds. All that is on one shared store goes in one call.

use std::{pin::Pin, sync::Arc};

use smallvec::SmallVec;

use super::{
    claim::Claim,
    limiter::{Handle, Limiter},
    line,
};
use crate::record::{Action, Operation, Outcome};

/// What of a claim ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ends {
    Nothing,
    Cost,
    /// Its cost, and its slot for other instances.
    CostAndSharedSlot,
    All,
}

/// The stores' answers to a settlement, on their way. Dropping it changes nothing.
pub type Settling = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Costs or slots that outlive their request's response. Dropping it ends them.
#[derive(Default)]
pub struct Holds(SmallVec<[Claim<Arc<Limiter>>; 1]>);

/// What is returned waits until the stores have it all.
#[inline(always)]
pub fn settle<L: Handle>(
    claims: &mut [Claim<L>],
    ends: impl Fn(&Claim<L>) -> Ends,
) -> Option<Settling> {
    let mut shared = Vec::new();
    for (index, claim) in claims.iter_mut().enumerate() {
        let ends = ends(claim);
        if ends != Ends::Nothing
            && let Some(action) = claim.end_cost()
        {
            shared.push((index, action, Outcome::default()));
        }
        let slot = match ends {
            Ends::Nothing | Ends::Cost => None,
            Ends::CostAndSharedSlot => claim.withdraw_slot(),
            Ends::All => claim.end_slot(),
        };
        if let Some(action) = slot {
            shared.push((index, action, Outcome::default()));
        }
    }
    if shared.is_empty() { None } else { send(claims, shared) }
}

#[inline(never)]
fn send<L: Handle>(
    claims: &[Claim<L>],
    mut actions: Vec<(usize, Action, Outcome)>,
) -> Option<Settling> {
    let (store, mut calls) = (|index: usize| claims[index].subject.store(), Vec::new());
    for run in actions.chunk_by_mut(|a, b| Arc::ptr_eq(store(a.0), store(b.0))) {
        let store = store(run[0].0);
        let operations = run.iter_mut().map(|(index, action, outcome)| Operation {
            position: *index,
            ..claims[*index].ending(*action, outcome)
        });
        calls
            .extend(store.apply(&mut operations.collect::<SmallVec<[_; 2]>>()).unwrap_or_default());
    }
    for (index, _, outcome) in &actions {
        let (limiter, key) = (claims[*index].limiter(), &claims[*index].subject.key);
        outcome.failure().inspect(|failure| limiter.report(&failure.cause));
        line::wake(limiter, key);
    }
    calls.first()?;
    let limiters: SmallVec<[_; 2]> =
        claims.iter().map(|claim| Arc::clone(claim.limiter())).collect();
    Some(Box::pin(async move {
        for call in calls {
            for (index, outcome) in call.await {
                outcome.failure().inspect(|failure| limiters[index].report(&failure.cause));
            }
        }
    }))
}

impl Holds {
    pub fn take_cost<L: Handle>(&mut self, claim: &mut Claim<L>) {
        if claim.has_open_cost() {
            self.0.push(claim.detach(true));
        }
    }

    pub fn take_slot<L: Handle>(&mut self, claim: &mut Claim<L>) {
        if claim.has_slot() {
            self.0.push(claim.detach(false));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `cost` is given each namespace. Where it has none, the cost stays.
    pub fn set_costs(&mut self, cost: impl Fn(&str) -> Option<u64>) {
        for claim in &mut self.0 {
            if let Some(cost) = cost(claim.limiter().terms.namespace.name()) {
                claim.set_cost(cost);
            }
        }
    }

    /// As dropping it. What is returned waits until the stores have it all.
    pub fn end(&mut self) -> Option<Settling> {
        let settling = settle(&mut self.0, |_| Ends::All);
        self.0.clear();
        settling
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        if !self.is_empty() {
            self.end();
        }
    }
}
