//! One attempt to spend all of a request's claims, or none of them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    claim::{Claim, Finality, Patience},
    failure::apply_failure_policy,
    limiter::Handle,
    meter::Stopwatch,
    settle::{Ends, settle},
};
use crate::{
    limit::Strategy,
    record::{Outcome, Ticket, Verdict},
    store::Pending,
};

/// An attempt that waits for its stores. If it and its claims are dropped, all that was charged goes back.
pub struct Attempt {
    calls: Vec<Pending>,
    stopwatch: Stopwatch,
}

/// The claims have their outcomes when this returns `None`, or once what it returns has finished. If the
/// request is served they then hold their slots, and the costs that are not final.
#[inline(always)]
pub(super) fn attempt<L: Handle>(claims: &mut [Claim<L>]) -> Option<Attempt> {
    let stopwatch = Stopwatch::start();
    let calls = match claims {
        [claim] => {
            let (store, operation) = claim.spend(0);
            store.apply(&mut [operation])
        }
        _ => ask_each_store(claims),
    };
    let Some(calls) = calls else {
        conclude(claims, stopwatch, false);
        return None;
    };
    for claim in &mut *claims {
        claim.hold(Some(0));
    }
    Some(Attempt { calls, stopwatch })
}

impl Attempt {
    pub(super) async fn finish<L: Handle>(self, claims: &mut [Claim<L>]) {
        await_answers(self.calls, claims).await;
        conclude(claims, self.stopwatch, true);
    }
}

async fn await_answers<L: Handle>(mut calls: Vec<Pending>, claims: &mut [Claim<L>]) {
    while !calls.is_empty() {
        for claim in &mut *claims {
            claim.hold(Some(0));
        }
        for call in calls.drain(..) {
            for (index, outcome) in call.await {
                claims[index].outcome = outcome;
                claims[index].hold(Some(0));
            }
        }
        if !claims.iter().any(Claim::vetoes) {
            for claim in claims.iter_mut().filter(|claim| claim.outcome.is_undecided()) {
                claim.outcome = Outcome::default();
            }
            calls = ask_each_store(claims).unwrap_or_default();
        }
    }
}

/// Spends all claims but the one at `waiting`, at a cost that goes back. It counts as a decision only if a
/// limit refuses it.
pub(super) async fn place_holders<L: Handle>(claims: &mut [Claim<L>], waiting: usize) {
    let stopwatch = Stopwatch::start();
    for claim in claims.iter_mut().filter(|claim| claim.manner.finality == Finality::Final) {
        claim.subject.extras().is_placeholder = true;
        let can_hold = claim.limiter().terms.strategy == Strategy::Absolute;
        claim.manner.finality = if can_hold { Finality::Held } else { Finality::Returnable };
    }
    claims[waiting].outcome.verdict = Verdict::Admitted;
    let calls = ask_each_store(claims).unwrap_or_default();
    let has_waited = !calls.is_empty();
    await_answers(calls, claims).await;
    claims[waiting].outcome = Outcome::default();
    for claim in &mut *claims {
        claim.hold(Some(0));
    }
    if claims.iter().any(Claim::vetoes) {
        conclude(claims, stopwatch, has_waited);
    }
}

/// Hands each store its undecided claims in one call. It stops at a store that refuses at once, so that
/// a flood which one backend stops does not reach the next.
#[inline(never)]
fn ask_each_store<L: Handle>(claims: &mut [Claim<L>]) -> Option<Vec<Pending>> {
    let mut calls: Option<Vec<_>> = None;
    let address = |claim: &Claim<L>| Arc::as_ptr(claim.subject.store()).addr();
    for first in 0..claims.len() {
        let own = address(&claims[first]);
        if claims[..first].iter().any(|it| address(it) == own) || claims.iter().any(Claim::vetoes) {
            continue;
        }
        let (mut store, mut operations) = (None, SmallVec::<[_; 4]>::new());
        for (position, claim) in claims.iter_mut().enumerate() {
            if address(claim) == own && claim.outcome.is_undecided() {
                let (its_store, operation) = claim.spend(position);
                store = Some(its_store);
                operations.push(operation);
            }
        }
        if let Some(more) = store.and_then(|store| store.apply(&mut operations)) {
            calls.get_or_insert_default().extend(more);
        }
    }
    calls
}

#[inline(always)]
fn conclude<L: Handle>(claims: &mut [Claim<L>], stopwatch: Stopwatch, has_waited: bool) {
    let (mut are_all_admitted, mut is_any_metered) = (true, false);
    for claim in &mut *claims {
        let limiter = claim.limiter();
        is_any_metered |= limiter.terms.is_metered;
        if claim.outcome.is_admitted() {
            limiter.meter.admitted(stopwatch, has_waited, &*limiter.store);
        } else {
            are_all_admitted = false;
            conclude_other(claim, stopwatch, has_waited);
        }
        claim.hold((claim.manner.finality != Finality::Final).then_some(claim.cost));
    }
    if !are_all_admitted {
        tell_stores(claims);
    }
    if is_any_metered {
        meter(claims);
    }
}

#[inline(never)]
fn meter<L: Handle>(claims: &mut [Claim<L>]) {
    if !claims.iter().any(Claim::stops_request) {
        claims.iter_mut().filter(|claim| claim.limiter().terms.is_metered).for_each(Claim::meter);
    }
}

#[cold]
fn conclude_other<L: Handle>(claim: &mut Claim<L>, stopwatch: Stopwatch, has_waited: bool) {
    if claim.outcome.is_undecided() {
        return;
    }
    if has_waited || claim.outcome.is_refused() {
        claim.limiter().meter.answered(stopwatch, has_waited, &*claim.limiter().store);
    }
    apply_failure_policy(claim);
    if claim.outcome.admits() {
        claim.limiter().meter.admitted_by_policy();
    } else if !claim.vetoes() || claim.manner.patience == Patience::None {
        // One that may wait is counted only when it gives up.
        claim.note_refusal();
    }
}

/// Tells the stores what became of a request that they did not all admit.
#[cold]
fn tell_stores<L: Handle>(claims: &mut [Claim<L>]) {
    if claims.iter().any(Claim::stops_request) {
        for claim in &mut *claims {
            claim.hold(Some(0));
        }
        settle(claims, |_| Ends::All);
        claims.iter_mut().for_each(Claim::forget_charge);
        return;
    }
    // A store that timed out must learn that the request was served.
    let is_awaited = |claim: &Claim<L>| {
        claim.manner.finality == Finality::Final
            && matches!(claim.outcome.ticket, Some(Ticket::Followed(_)))
    };
    claims
        .iter_mut()
        .filter(|claim| is_awaited(claim))
        .for_each(|claim| claim.hold(Some(claim.cost)));
    settle(claims, |claim| if is_awaited(claim) { Ends::Cost } else { Ends::Nothing });
}
