//! A decision, which waits its turn in place of being refused under `max_delay` and `Client::wait`.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

use super::{
    claim::{Claim, Finality, Patience},
    decide::{Attempt, attempt, place_holders},
    limiter::Handle,
    line::{self, Place, Turn, nobody_waits},
    settle::{Ends, settle},
};
use crate::{
    clock::{Nanos, SECOND, nanos},
    record::{Outcome, Refusal, Standing},
};

/// A reset or a raised limit on another instance may end a wait early.
const LONGEST_PAUSE: Nanos = SECOND;
/// For a refusal that names no true wait. It may end with a request on another instance.
const SHORT_PAUSE: Nanos = SECOND / 20;
/// One that was expected in time may miss its deadline by this much, as timers and calls take time.
const GRACE: Nanos = SECOND / 10;

/// A decision that could not be made at once.
pub enum Deciding {
    Asked(Attempt),
    /// The claim at this index is to wait its turn.
    Queued(usize),
}

/// Spends each claim's cost from its limiter's budget, or none of them.
///
/// The claims have their outcomes when this returns `None`, or once what it returns has finished.
#[inline(always)]
pub fn decide<L: Handle>(claims: &mut [Claim<L>]) -> Option<Box<Deciding>> {
    let patient = claims.iter().position(|claim| claim.manner.patience != Patience::None);
    // A request that is decided at once, while nobody waits, passes nobody.
    let must_queue =
        patient.is_some() && (!nobody_waits() || claims.iter().any(|it| it.limiter().is_shared));
    if !must_queue && let Some(attempt) = attempt(claims) {
        return Some(Box::new(Deciding::Asked(attempt)));
    }
    let index = patient.filter(|&index| must_queue || claims[index].vetoes())?;
    if claims.iter().filter(|claim| claim.stops_request()).count() > 1 {
        claims[index].note_refusal();
        return None;
    }
    Some(Box::new(Deciding::Queued(index)))
}

impl Deciding {
    /// `ban` is asked at each turn in a line. What it returns ends the wait, with nothing spent.
    pub async fn finish<L: Handle, Ban>(
        self,
        claims: &mut [Claim<L>],
        ban: impl Fn(&Claim<L>) -> Option<Ban>,
    ) -> Option<Ban> {
        match self {
            Self::Asked(attempt) => attempt.finish(claims).await,
            Self::Queued(index) => {
                let mut banned = None;
                let own = &claims[index];
                if !line::has_waiters(own.limiter(), &own.subject.key)
                    || hold_others(claims, index).await
                {
                    let is_banned = |claim: &Claim<L>| {
                        banned = ban(claim);
                        banned.is_some()
                    };
                    Box::pin(wait_in_line(claims, index, is_banned)).await;
                }
                if claims[index].vetoes() {
                    claims[index].note_refusal();
                }
                return banned;
            }
        }
        None
    }
}

/// Has a request that waits hold its room under its other limits. So a client can have no more places in a
/// shared line than those limits would serve. Returns whether it has that room.
async fn hold_others<L: Handle>(claims: &mut [Claim<L>], index: usize) -> bool {
    // Room that was given back to its own namespace would wake its own line.
    let namespace = claims[index].limiter().terms.namespace;
    let namesakes = claims.iter().filter(|it| it.limiter().terms.namespace == namespace).count();
    if claims.len() == 1 || namesakes > 1 {
        return true;
    }
    start_anew(claims);
    place_holders(claims, index).await;
    !claims.iter().any(Claim::vetoes)
}

/// Readies the claims for another attempt, under the rules that are now in force.
///
/// A store takes what is given back before any later decision, so nothing waits for that.
fn start_anew<L: Handle>(claims: &mut [Claim<L>]) {
    settle(claims, |_| Ends::All);
    for claim in claims {
        claim.forget_charge();
        if claim.subject.extras.as_mut().is_some_and(|it| std::mem::take(&mut it.is_placeholder)) {
            claim.manner.finality = Finality::Final;
        }
        claim.outcome = Outcome::default();
        claim.subject.follow_rules();
        if !claim.manner.is_request {
            claim.subject.waive_slot();
        }
    }
}

async fn wait_in_line<L: Handle>(
    claims: &mut [Claim<L>],
    index: usize,
    mut is_banned: impl FnMut(&Claim<L>) -> bool,
) {
    let limiter = Arc::clone(claims[index].limiter());
    let (clock, start) = (limiter.clock(), limiter.clock().now());
    let max_delay = limiter.max_delay.filter(|_| claims[index].manner.patience == Patience::Brief);
    let deadline = max_delay.map_or(Nanos::MAX, |delay| start + nanos(delay));
    let (key, cost) = (claims[index].subject.key, claims[index].cost);
    let blank = Outcome::blank(claims[index].subject.quotas());
    let Some(mut place) = Place::join(&limiter, &key, cost, blank, start, deadline) else {
        turn_away(claims, index, None);
        return;
    };

    let (_waiter, mut retry_at) = (limiter.meter.waiter(), None);
    loop {
        let wake_at = retry_at.unwrap_or(deadline.saturating_add(GRACE));
        let mut timer = pin!(clock.sleep_until(wake_at));
        let turn = poll_fn(|cx| match place.poll_turn(cx) {
            Poll::Pending if wake_at == Nanos::MAX => Poll::Pending,
            Poll::Pending => timer.as_mut().poll(cx).map(|()| Turn::TimeIsUp),
            turn @ Poll::Ready(_) => turn,
        });
        match turn.await {
            Turn::Go => {}
            Turn::TimeIsUp if retry_at.is_some() => place.ask_again(),
            Turn::TimeIsUp => return turn_away(claims, index, None),
            Turn::Refused(outcome) => return turn_away(claims, index, Some(outcome)),
        }

        if let Some(catching_up) = limiter.catch_up() {
            catching_up.await;
        }
        start_anew(claims);
        if is_banned(&claims[index]) {
            return;
        }
        let asked = clock.now();
        if let Some(attempt) = attempt(claims) {
            attempt.finish(claims).await;
        }
        let stopping = claims.iter().filter(|claim| claim.stops_request()).count();
        let own = &claims[index];
        if stopping == 0 && !own.has_slot() {
            place.room = own.outcome.standing.map_or(0, Standing::remaining);
        }
        let Some(refusal) = own.outcome.refusal() else { return };

        // The least that it must wait, and how long until it asks again.
        let (least, pause) = match (refusal.wait, own.outcome.factor()) {
            (Some(wait), _) if !refusal.is_provisional => (nanos(wait), nanos(wait)),
            (None, None) => return,
            _ => (1, SHORT_PAUSE),
        };
        let has_waited = retry_at.is_some() || asked > start + GRACE;
        let latest =
            deadline.saturating_add(if has_waited && !refusal.is_provisional { GRACE } else { 0 });
        if stopping > 1 || asked + least > latest {
            return;
        }
        let is_first = place.note_refusal(&own.outcome, cost, clock.now(), asked + least);
        retry_at =
            is_first.then(|| (asked + pause.clamp(SECOND / 1000, LONGEST_PAUSE)).min(latest));
        if !hold_others(claims, index).await {
            return;
        }
    }
}

/// Without a refusal, it gets one that may end at any moment.
fn turn_away<L: Handle>(claims: &mut [Claim<L>], index: usize, refused: Option<Outcome>) {
    start_anew(claims);
    let own = &mut claims[index];
    own.outcome = refused.unwrap_or_else(|| {
        let mut outcome = Outcome::blank(own.subject.quotas());
        outcome.refuse(Refusal::provisional(0));
        outcome
    });
}
