//! A decision that waits its turn in place of being refused: for `max_delay` and `Client::wait`.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use super::{decide::decide, limiter::Limiter, line::Place};
use crate::{
    clock::{Nanos, SECOND, nanos},
    store::{Decision, Operation, Refusal, Standing},
};

/// A reset or a raised limit on another instance may end a wait early.
const LONGEST_PAUSE: Nanos = SECOND;
/// For a refusal that names no true wait. It may end with a request on another instance.
const SHORT_PAUSE: Nanos = SECOND / 20;
/// One that was expected in time may miss its deadline by this much, as timers and calls take time.
const GRACE: Nanos = SECOND / 10;

/// As [`decide`], but the limiter at `index` has the request wait, for at most `max_delay`. `build`
/// gives the operations for each attempt.
pub async fn decide_in_turn(
    limiters: Vec<Arc<Limiter>>,
    index: usize,
    max_delay: Option<Duration>,
    build: impl Fn() -> Vec<Operation>,
) -> Vec<Operation> {
    let (limiter, mut operations) = (&limiters[index], build());
    let (clock, start) = (limiter.clock(), limiter.clock().now());
    let deadline = max_delay.map_or(Nanos::MAX, |delay| start + nanos(delay));
    let turned_away = |mut operations: Vec<Operation>, decision: Option<Decision>| {
        let own = &mut operations[index].decision;
        match decision {
            Some(decision) => *own = decision,
            None => own.refuse(Refusal::provisional(0)),
        }
        limiter.note_refusal(&operations[index]);
        operations
    };
    let Some(mut place) = Place::join(limiter, &operations[index], start, deadline) else {
        return turned_away(operations, None);
    };

    let (_waiter, mut retry_at) = (limiter.meter.waiter(), None);
    loop {
        let wake_at = retry_at.unwrap_or(deadline.saturating_add(GRACE));
        let mut timer = pin!(clock.sleep_until(wake_at));
        let turn = poll_fn(|cx| match place.poll_turn(cx) {
            Poll::Pending if wake_at == Nanos::MAX => Poll::Pending,
            Poll::Pending => timer.as_mut().poll(cx).map(|()| None),
            Poll::Ready(refusal) => Poll::Ready(Some(refusal)),
        });
        match turn.await {
            Some(None) => {}
            None if retry_at.is_some() => place.ask_again(),
            refusal => return turned_away(build(), refusal.flatten()),
        }

        let asked = clock.now();
        operations = build();
        if let Some(deciding) = decide(limiters.iter(), &mut operations) {
            operations = deciding.await;
        }
        let own = &operations[index];
        if !operations.iter().any(Operation::stops_request) {
            let standing = Standing::of(&own.decision.quotas).filter(|_| !own.takes_slot());
            place.room = standing.map_or(0, |standing| standing.remaining);
        }
        let Some(refusal) = own.decision.refusal() else { return operations };

        // The least that it must wait, and how long until it asks again.
        let (least, pause) = match (refusal.wait, own.decision.factor) {
            (Some(wait), _) if !refusal.is_provisional => (Some(nanos(wait)), nanos(wait)),
            (None, None) => (None, 0),
            _ => (Some(1), SHORT_PAUSE),
        };
        let has_waited = retry_at.is_some() || asked > start + GRACE;
        let latest =
            deadline.saturating_add(if has_waited && !refusal.is_provisional { GRACE } else { 0 });
        let is_alone = operations.iter().filter(|it| it.stops_request()).count() == 1;
        let in_time = |least: &Nanos| is_alone && asked + least <= latest;
        let Some(least) = least.filter(in_time) else {
            limiter.note_refusal(own);
            return operations;
        };
        let is_first = place.note_refusal(own, clock.now(), asked + least);
        retry_at =
            is_first.then(|| (asked + pause.clamp(SECOND / 1000, LONGEST_PAUSE)).min(latest));
    }
}
