//! Operations that have been sent to Redis, and how an answer that comes late, or to nobody, is
//! accounted for.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use foldhash::HashMap;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use super::{
    script::Answers,
    store::RedisStore,
    transport::{Class, Delivery, Receipt, Reply},
};
use crate::{
    clock::nanos,
    error::BackendFailure,
    limit::Strategy,
    store::{
        decision::Paid,
        operation::{Action, Charge, Operation, Pending, Settle, Store, Ticket},
    },
    sync::lock,
    throttle::Throttle,
};

/// If a spend is dropped unanswered, its request was not served, and what it charged is given back.
pub(super) struct Call {
    store: Arc<RedisStore>,
    /// In the order of their answers, which is the reverse of their parts'.
    operations: Vec<Operation>,
    asked: Instant,
    receipt: Option<Receipt>,
}

/// The spends that timed out, until their callers have said what each request cost.
#[derive(Default)]
pub(super) struct LateCalls {
    next_id: AtomicU64,
    /// By id: the spend, and what Redis makes of its call in the end.
    calls: Mutex<HashMap<u64, (usize, LateAnswer)>>,
}

/// The operations with their decisions, or `None` if it cannot be known whether Redis ran them.
type LateAnswer = Shared<BoxFuture<'static, Option<Arc<[Operation]>>>>;

impl Call {
    /// Sends the undecided operations as one step. If it is turned away at once, they fail in place.
    pub fn spend(store: Arc<RedisStore>, chunk: &mut [Operation]) -> Option<Pending> {
        // Collecting would make room for four, which is too large for the allocator's quick lists.
        let mut operations = chunk.to_vec();
        operations.retain(|operation| operation.decision.is_undecided());
        operations.first()?;
        // The script judges the last first. Those that shed must know if another has refused.
        operations.sort_by_key(|operation| operation.terms.strategy == Strategy::Absolute);
        let mut takes_slot = false;
        for operation in operations.iter().filter(|operation| operation.takes_slot()) {
            lock(&store.slots).ask(operation);
            takes_slot = true;
        }
        let parts =
            operations.iter().rev().map(|operation| store.packer.operation(operation)).collect();
        let (mut job, receipt) = store.job(&operations, parts, Class::Decision);
        let spends = || operations.iter().filter_map(Operation::spend);
        let wants_lease = spends().any(|spend| spend.lease > 0);
        job.may_merge = !wants_lease
            && operations.iter().all(|operation| {
                operation.terms.strategy == Strategy::Absolute
                    && operation.decision.quotas.iter().all(|quota| quota.paid == Paid::default())
            });

        // A slot may be freed, and a lease be needed, by a job that is queued right behind this one.
        let submitted = if takes_slot || wants_lease {
            store.router.submit(job)
        } else {
            store.router.submit_from_worker(job, spends().any(|spend| !spend.is_request))
        };
        if let Err(failure) = submitted {
            for operation in chunk.iter_mut().filter(|it| it.decision.is_undecided()) {
                fail(&store, operation, &failure, None);
                note_slot(&store, operation, false);
            }
            return None;
        }
        Some(Self::pending(store, operations, receipt))
    }

    /// For any other action, which has been sent.
    pub fn manage(store: Arc<RedisStore>, operation: Operation, receipt: Receipt) -> Pending {
        Self::pending(store, vec![operation], receipt)
    }

    fn pending(store: Arc<RedisStore>, operations: Vec<Operation>, receipt: Receipt) -> Pending {
        let mut call = Self { store, operations, asked: Instant::now(), receipt: Some(receipt) };
        Box::pin(async move {
            if let Some(receipt) = &mut call.receipt {
                let delivery = receipt.delivery().await;
                call.receipt = None;
                call.conclude(delivery);
            }
            std::mem::take(&mut call.operations)
        })
    }

    fn conclude(&mut self, delivery: Delivery) {
        let is_spend = self.operations[0].spend().is_some();
        match delivery {
            Delivery::Answered(reply) => self.accept(&reply),
            // They are applied again, and then sent one by one.
            Delivery::SpansShards => {}
            Delivery::Unsent(failure) if is_spend => self.time_out(&failure, None),
            Delivery::Late(failure, receipt) if is_spend => self.time_out(&failure, Some(receipt)),
            Delivery::Failed(failure) | Delivery::Unsent(failure) | Delivery::Late(failure, _) => {
                self.operations.iter_mut().for_each(|it| fail(&self.store, it, &failure, None));
            }
        }
        self.operations.iter_mut().for_each(|operation| note_slot(&self.store, operation, true));
    }

    fn accept(&mut self, reply: &Reply) {
        let mut answers = Answers { bytes: &reply.bytes, place: reply.place };
        for operation in &mut self.operations {
            let Some(notes) = answers.read_into(operation) else {
                fail(&self.store, operation, &BackendFailure::malformed(), None);
                continue;
            };
            if notes.was_damaged {
                warn_of_damage(operation);
            }
            if !notes.is_saved {
                // The quotas keep what Redis has counted, for a fallback to add to.
                let cause =
                    reply.write_error.clone().map_or_else(BackendFailure::malformed, Into::into);
                operation.decision.fail(cause);
                operation.decision.ticket =
                    operation.takes_slot().then_some(Ticket::Unanswered { call: None });
            } else if !matches!(
                operation.action,
                Action::Read | Action::Settle(_) | Action::FreeSlot
            ) {
                self.store
                    .refusals(operation.terms.namespace)
                    .learn(operation, notes.time, self.asked);
            }
            if let Some(lease) = &mut operation.decision.lease {
                let now = self.store.settings().clock.now();
                lease.expires += now.saturating_sub(nanos(self.asked.elapsed()));
            }
        }
    }

    /// The failure policy has yet to say whether the request is served, and so what it costs.
    fn time_out(&mut self, failure: &BackendFailure, receipt: Option<Receipt>) {
        let answer = late_answer(self.operations.clone(), receipt).boxed().shared();
        for (index, operation) in self.operations.iter_mut().enumerate() {
            let id = self.store.late_calls.next_id.fetch_add(1, Relaxed);
            lock(&self.store.late_calls.calls).insert(id, (index, answer.clone()));
            fail(&self.store, operation, failure, Some(id));
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let is_spend = self.operations.first().is_some_and(|operation| operation.spend().is_some());
        let Some(receipt) = self.receipt.take().filter(|_| is_spend) else { return };
        let (store, operations) = (Arc::clone(&self.store), std::mem::take(&mut self.operations));
        self.store.runtime.spawn(async move {
            let answered = late_answer(operations.clone(), Some(receipt)).await;
            for operation in answered.as_deref().unwrap_or(&operations) {
                note_slot(&store, &mut operation.clone(), true);
                if operation.decision.ticket.is_some() && operation.takes_slot() {
                    store.apply(&mut [operation.followed_by(Action::FreeSlot)]);
                }
                reconcile(&store, operation, operation.followed_by(Action::Read), 0);
            }
        });
    }
}

impl LateCalls {
    /// Once Redis has answered the call, makes what it charged equal to the settled cost.
    pub fn settle(&self, store: Arc<RedisStore>, call: u64, operation: &Operation, settle: Settle) {
        let Some((index, answer)) = lock(&self.calls).remove(&call) else { return };
        let operation = operation.clone();
        store.runtime.spawn(async move {
            if let Some(answered) = answer.await {
                reconcile(&store, &answered[index], operation, settle.cost);
            }
        });
    }
}

/// Without a receipt, the call was never sent.
async fn late_answer(
    mut operations: Vec<Operation>,
    mut receipt: Option<Receipt>,
) -> Option<Arc<[Operation]>> {
    while let Some(mut waiting) = receipt.take() {
        match waiting.delivery().await {
            Delivery::Late(_, next) => receipt = Some(next),
            Delivery::Answered(reply) => {
                let mut answers = Answers { bytes: &reply.bytes, place: reply.place };
                operations.iter_mut().try_for_each(|it| answers.read_into(it).map(drop))?;
            }
            Delivery::Unsent(_) | Delivery::SpansShards => {}
            Delivery::Failed(_) => return None,
        }
    }
    Some(operations.into())
}

/// Makes what Redis charged for `spend` come to `cost`. `settling` has the rules to do that under.
fn reconcile(store: &RedisStore, spend: &Operation, mut settling: Operation, cost: u64) {
    let lease = spend.decision.lease.map_or(0, |lease| lease.amount);
    let was_held = spend.spend().is_some_and(|spend| spend.charge == Charge::Held);
    let (ticket, charged, cost) = match spend.decision.ticket {
        None => (Ticket::Redis { time: 0 }, 0, cost),
        Some(ticket) if was_held => (ticket, spend.cost(), cost),
        Some(ticket) => (ticket, lease + spend.cost().saturating_sub(cost), 0),
    };
    if charged > 0 || cost > 0 {
        settling.action = Action::Settle(Settle { ticket, charged, was_held, cost });
        store.apply(&mut [settling]);
    }
}

/// What is known without Redis still holds. `call` is the id of a call that may yet be answered.
fn fail(
    store: &RedisStore,
    operation: &mut Operation,
    failure: &BackendFailure,
    call: Option<u64>,
) {
    operation.decision = operation.decision.restart();
    if operation.spend().is_some() {
        store.refusals(operation.terms.namespace).recall(operation);
        let has_ticket = call.is_some() || operation.takes_slot();
        operation.decision.ticket = has_ticket.then_some(Ticket::Unanswered { call });
    }
    if operation.decision.is_undecided() {
        operation.decision.fail(failure.clone());
    }
}

fn note_slot(store: &RedisStore, operation: &mut Operation, was_sent: bool) {
    if operation.spend().is_some() && operation.takes_slot() {
        lock(&store.slots).answer(operation, was_sent);
    }
}

#[cold]
fn warn_of_damage(operation: &Operation) {
    static LOG: Throttle = Throttle::new();
    if LOG.allows() {
        tracing::warn!(
            namespace = &**operation.terms.namespace.name(),
            "a client's record in Redis was damaged, and has been replaced by an empty one"
        );
    }
}
