//! A limiter's calls to Redis, and how an answer that comes late or not at all is accounted for.

use std::{
    future::ready,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use tokio::sync::oneshot::Receiver;

use super::{
    job::{Job, Outcome},
    refusals::Lookup,
    script::{Operation, ScriptAnswer, ScriptPolicy},
    slots::Slot,
    store::{Namespace, RedisStore},
};
use crate::{
    error::{BackendFailure, ConfigError},
    key::StoredKey,
    limit::{Decision, Lease, MAX_COUNT, Reply, Reservation, Verdict},
    store::{
        ceiling::Tracked,
        counter::{Answer, Charge, Command, Counter, Limits, Pending, Plan},
    },
};

/// No request waits on these calls, so they get more time than `backend_timeout`.
const MANAGEMENT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct RedisCounter {
    this: Weak<Self>,
    policy: Arc<ScriptPolicy>,
    store: Arc<RedisStore>,
    namespace: Arc<Namespace>,
}

/// A charge that has been sent. If it is dropped unanswered, its request was not served.
struct Sent {
    counter: Arc<RedisCounter>,
    charge: Charge,
    asked: Instant,
    tracked: Tracked,
    slot: Option<Slot>,
    receiver: Option<Receiver<Outcome>>,
}

impl RedisCounter {
    pub fn open(store: &Arc<RedisStore>, plan: &Plan) -> Result<Arc<Self>, ConfigError> {
        let namespace = store.namespace(&plan.namespace);
        let policy = Arc::new(ScriptPolicy::new(plan, namespace.id, &store.settings)?);
        let store = Arc::clone(store);
        Ok(Arc::new_cyclic(|this| Self { this: this.clone(), policy, store, namespace }))
    }

    fn this(&self) -> Arc<Self> {
        self.this.upgrade().expect("a counter is only made in an `Arc`")
    }

    fn submit(
        &self,
        key: StoredKey,
        operation: Operation,
    ) -> Result<Receiver<Outcome>, BackendFailure> {
        let is_managing = matches!(operation, Operation::Manage(_));
        let timeout = if is_managing { MANAGEMENT_TIMEOUT } else { self.policy.plan.timeout };
        let (job, receiver) = Job::new(&self.policy, key, Limits::new(), operation, timeout);
        self.store.router.submit(job).map(|()| receiver)
    }

    fn ask(&self, charge: &Charge, track: impl FnOnce() -> Tracked) -> Answer {
        match self.namespace.refusals.look_up(&self.policy, charge) {
            Lookup::Repeat(decision) => return Answer::Ready(decision),
            Lookup::Ask(None) => {}
            Lookup::Ask(Some((quota, cost))) => {
                let _ = self.submit(charge.key, Operation::Shed { quota, cost });
            }
        }
        let (&Charge { cost, is_held, lease, .. }, asked, tracked) =
            (charge, Instant::now(), track());
        let limits_slots =
            |_| self.policy.plan.quotas_for(charge).last().is_some_and(|it| it.limit.is_some());
        let takes_slot = self.policy.plan.concurrency().is_some_and(limits_slots);
        let slot = takes_slot.then(|| self.namespace.slots.add(&self.policy, charge.key));
        let (slot_id, if_known) = (slot.as_ref().map(|slot| slot.id), tracked == Tracked::No);
        let operation = Operation::Spend { cost, is_held, lease, slot: slot_id, if_known };
        let (limits, timeout) = (charge.limits.clone(), self.policy.plan.timeout);
        let (job, receiver) = Job::new(&self.policy, charge.key, limits, operation, timeout);
        // A slot may be freed, and a lease be needed, by a job that is queued right behind this one.
        let submitted = if charge.is_request && slot.is_none() && lease == 0 {
            self.store.router.submit_from_worker(job)
        } else {
            self.store.router.submit(job)
        };
        match submitted {
            Ok(()) => {
                let (counter, charge) = (self.this(), charge.clone());
                let sent = Sent { counter, charge, asked, tracked, slot, receiver: Some(receiver) };
                Answer::Pending(Box::pin(sent.decision()))
            }
            Err(failure) => {
                if tracked == Tracked::Newly {
                    self.namespace.ceiling.forget(&charge.key);
                }
                Answer::Ready(self.failed(charge, failure, slot.map(Slot::not_stored)))
            }
        }
    }

    /// Boxed, because it and [`Sent::decision`] await each other.
    fn ask_shared_budget(&self, charge: &Charge) -> Pending {
        let shared = Charge { key: charge.key.shared(), lease: 0, ..charge.clone() };
        let answer = self.ask(&shared, || Tracked::Already);
        Box::pin(async { Decision { is_shared: true, ..answer.decision().await } })
    }

    /// What is known without Redis still holds.
    fn failed(&self, charge: &Charge, failure: BackendFailure, slot: Option<Slot>) -> Decision {
        let mut quotas = self.policy.plan.quotas_for(charge);
        let known = self.namespace.refusals.recall(&self.policy, charge, &mut quotas);
        let decision = known.unwrap_or_else(|| Decision::failed(quotas, failure));
        Decision { slot: slot.map(|slot| self.keep_open_for(slot).into()), ..decision }
    }

    /// A slot is renewed only while its backend lives.
    fn keep_open_for(&self, slot: Slot) -> Reservation {
        let this = self.this();
        Reservation::immediate(1, move |_| {
            drop((slot, this));
        })
    }

    /// A reservation of `amount`, which was charged at the time `since`.
    fn reservation(&self, key: StoredKey, since: u64, amount: u64, was_held: bool) -> Reservation {
        let this = self.this();
        Reservation::new(amount, move |cost| {
            let cost = cost.min(MAX_COUNT);
            let (refund, cost) = match amount.checked_sub(cost) {
                Some(0) if !was_held => return Box::pin(ready(Ok(()))),
                Some(unspent) if !was_held => (unspent, 0),
                _ => (amount, cost),
            };
            if refund > cost {
                this.namespace.refusals.invalidate(&key);
            }
            let amend = Operation::Amend { since, was_held, refund, cost };
            let sent =
                this.submit(key, amend).inspect_err(|it| it.log(&this.policy.plan.namespace));
            Box::pin(async move { Outcome::of(&mut sent?).await.into_result().map(drop) })
        })
    }
}

impl Counter for RedisCounter {
    fn decide(&self, charge: &Charge) -> Answer {
        self.ask(charge, || self.namespace.ceiling.track(&charge.key, self.policy.plan.lifetime()))
    }

    fn manage(&self, key: StoredKey, command: Command) -> Reply<Decision> {
        let (this, asked) = (self.this(), Instant::now());
        let sent = self.submit(key, Operation::Manage(command));
        Box::pin(async move {
            let answer = Outcome::of(&mut sent?).await.into_result()?;
            if command != Command::Read {
                let known = ScriptAnswer { refusal: None, ..answer.clone() };
                this.namespace.refusals.learn(&this.policy, &Charge::new(key, 0), &known, asked);
            }
            Ok(decision_of(answer))
        })
    }

    fn breaker_is_open(&self) -> Option<bool> {
        Some(self.store.router.any(|node| node.state().breakers.is_open(self.policy.plan.timeout)))
    }
}

impl Sent {
    async fn decision(mut self) -> Decision {
        let outcome = match &mut self.receiver {
            Some(receiver) => Outcome::of(receiver).await,
            None => Outcome::Failed(BackendFailure::lost()),
        };
        self.receiver = None;
        let slot = match (&outcome, self.slot.take()) {
            (Outcome::Answered(answer), slot) if answer.is_unknown || answer.refusal.is_some() => {
                drop(slot.map(Slot::not_stored));
                None
            }
            (_, slot) => slot,
        };
        let Self { counter, charge, asked, .. } = &self;
        let (failure, receiver) = match outcome {
            Outcome::Answered(answer) if answer.is_unknown => {
                return counter.ask_shared_budget(charge).await;
            }
            Outcome::Answered(answer) => {
                counter.namespace.refusals.learn(&counter.policy, charge, &answer, *asked);
                return Decision {
                    slot: slot.map(|it| counter.keep_open_for(it).into()),
                    ..self.accept(answer)
                };
            }
            Outcome::Failed(failure) => return counter.failed(charge, failure, slot),
            Outcome::Unsent(failure) => (failure, None),
            Outcome::Late(failure, receiver) => (failure, Some(receiver)),
        };
        // The failure policy has yet to say whether the request is served, and so what it costs.
        let mut decision = counter.failed(charge, failure, slot);
        decision.reservation = Some(Box::new(Reservation::immediate(0, move |cost| {
            self.reconcile(receiver, cost);
        })));
        decision
    }

    fn accept(&self, answer: ScriptAnswer) -> Decision {
        let Self { counter, charge, .. } = self;
        let reserve =
            |amount, is_held| counter.reservation(charge.key, answer.time, amount, is_held);
        let is_held = charge.is_held && answer.refusal.is_none();
        let reservation = is_held.then(|| Box::new(reserve(charge.cost, true)));
        let lease = (answer.lease > 0).then(|| {
            let mut reservation = reserve(answer.lease, false);
            reservation.cost = 0;
            let expires = self.asked + answer.lease_lifetime;
            Box::new(Lease { amount: answer.lease, expires, reservation })
        });
        Decision { reservation, lease, ..decision_of(answer) }
    }

    /// Once Redis has answered, makes what it charged equal to `cost`.
    fn reconcile(&self, mut receiver: Option<Receiver<Outcome>>, cost: u64) {
        let (counter, charge) = (Arc::clone(&self.counter), self.charge.clone());
        let has_own_budget = self.tracked != Tracked::No;
        self.counter.store.runtime.spawn(async move {
            let (mut since, mut charged) = (0, 0);
            while let Some(mut waiting) = receiver.take() {
                match Outcome::of(&mut waiting).await {
                    Outcome::Late(_, next) => receiver = Some(next),
                    Outcome::Answered(answer) if answer.refusal.is_none() && !answer.is_unknown => {
                        (since, charged) = (answer.time, charge.cost + answer.lease);
                    }
                    Outcome::Answered(_) | Outcome::Unsent(_) => {}
                    Outcome::Failed(_) => return,
                }
            }
            let was_held = charge.is_held && charged > 0;
            let key = if has_own_budget || charged > 0 { charge.key } else { charge.key.shared() };
            drop(counter.reservation(key, since, charged, was_held).settle(cost));
        });
    }
}

impl Drop for Sent {
    fn drop(&mut self) {
        if let Some(receiver) = self.receiver.take() {
            self.reconcile(Some(receiver), 0);
        }
    }
}

fn decision_of(answer: ScriptAnswer) -> Decision {
    let verdict = answer.refusal.map_or(Verdict::Admitted, |it| Verdict::Refused(Box::new(it)));
    Decision { verdict, factor: answer.factor, ..Decision::admitted(answer.quotas) }
}
