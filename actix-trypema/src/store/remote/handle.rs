//! What a backend's clones and limiters hold. It applies operations from what is already known or by
//! sending them, and at shutdown waits for what is still on its way.

use std::{
    cell::RefCell,
    fmt,
    sync::{Arc, OnceLock, Weak, mpsc},
    time::Duration,
};

use smallvec::SmallVec;
use tokio::time::{sleep, timeout};

use super::{
    call::Call,
    job::{Class, Job},
    order::Order,
    store::RemoteStore,
    transport::{Route, Transport},
};
use crate::{
    error::BackendFailure,
    limit::Strategy,
    record::{Action, Operation, Prior, Verdict},
    store::{
        controls::{Change, Controls, RefusedClient},
        local::LocalStore,
        settings::Settings,
        store::{Answer, Pending, Store},
    },
    sync::lock,
};

const FLUSH_WAIT: Duration = Duration::from_secs(1);

thread_local! {
    // actix does not wait for its workers to drop their apps, so the process may end before the
    // last handle is gone. It does not end before the thread that built the backend.
    static AT_THREAD_EXIT: RefCell<Vec<FlushOnDrop>> = const { RefCell::new(Vec::new()) };
}

/// No background task holds one, because dropping it blocks.
pub struct RemoteHandle {
    store: Arc<RemoteStore>,
    fallback: OnceLock<Arc<LocalStore>>,
}

struct FlushOnDrop(Weak<RemoteHandle>);

impl RemoteHandle {
    pub fn start(transport: Arc<dyn Transport>, settings: Settings, may_lease: bool) -> Arc<Self> {
        let store = RemoteStore::start(transport, settings, may_lease);
        let handle = Arc::new(Self { store, fallback: OnceLock::new() });
        AT_THREAD_EXIT.with_borrow_mut(|guards| {
            guards.retain(|guard| guard.0.strong_count() > 0);
            guards.push(FlushOnDrop(Arc::downgrade(&handle)));
        });
        handle
    }

    /// Gives every lease back. The answer waits for that, and for every amended cost to be stored.
    pub fn flush(&self) -> Answer<()> {
        let (store, mut returns) = (Arc::clone(&self.store), Vec::new());
        if let Some(leases) = &store.leases {
            leases.return_all(|refund| returns.extend(store.amend(refund)));
        }
        let flush = async move {
            for receipt in returns {
                receipt.replies().await.ok_or_else(BackendFailure::lost)?;
            }
            while store.owes() {
                sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        self.in_background(async {
            timeout(FLUSH_WAIT, flush).await.unwrap_or(Err(BackendFailure::Timeout(FLUSH_WAIT)))
        })
    }

    fn flush_blocking(&self) {
        let flush = self.flush();
        if self.store.owes() {
            let (done, wait) = mpsc::channel();
            let transport = self.transport();
            self.store.runtime.spawn(async move {
                if flush.await.is_err() {
                    transport.any(&|queue| {
                        queue.report_owed();
                        false
                    });
                }
                done.send(())
            });
            let _ = wait.recv_timeout(2 * FLUSH_WAIT);
        }
    }

    /// The answer can be awaited under any runtime.
    fn in_background<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T, BackendFailure>> + Send + 'static,
    ) -> Answer<T> {
        let task = self.store.runtime.spawn(call);
        Box::pin(async { task.await.unwrap_or_else(|_| Err(BackendFailure::lost())) })
    }

    fn transport(&self) -> Arc<dyn Transport> {
        Arc::clone(&self.store.transport)
    }

    /// Decides the operation from its client's lease, or else returns how large a lease to ask for.
    fn lease_for(&self, operation: &mut Operation<'_>) -> Option<u64> {
        let give_back = |refund| drop(self.store.amend(refund));
        self.store.leases.as_ref().map_or(Some(0), |leases| leases.serve(operation, give_back))
    }

    /// The slots that have been withdrawn from the store still count on this instance.
    fn order(&self, operation: &Operation<'_>) -> Order {
        let mut order = Order::of(operation);
        if order.rules.last().is_some_and(|rule| !rule.kind.is_window())
            && let withdrawn @ 1.. = lock(&self.store.slots).withdrawn(order.client())
        {
            order.priors.resize(order.rules.len(), Prior::default());
            order.priors[order.rules.len() - 1].used = withdrawn;
        }
        order
    }

    /// `asking` has the indexes of the operations that no lease has served, and the lease that each wants.
    fn spend(
        &self,
        operations: &mut [Operation<'_>],
        asking: &[(usize, u64)],
        calls: &mut Vec<Pending>,
    ) {
        let wants_quotas = |it: &Operation<'_>| it.action.spend().is_some_and(|it| it.wants_quotas);
        if operations.len() == 1 || !operations.iter().any(wants_quotas) {
            for &(index, _) in asking {
                let operation = &mut operations[index];
                if let Some(load) = self.store.refusals(operation.terms.namespace).repeat(operation)
                {
                    let _ = self.store.send(load, Class::Command);
                }
            }
        }
        if operations.iter().any(Operation::vetoes) {
            return;
        }
        let open = asking.iter().filter(|(index, _)| operations[*index].outcome.is_undecided());
        let mut open: SmallVec<[_; 4]> = open.copied().collect();
        open.sort_by_key(|&(index, _)| operations[index].terms.strategy == Strategy::Suppressed);
        // One step can touch only one shard, so there each operation is a call of its own.
        let together = if self.store.transport.is_sharded() { 1 } else { operations.len() };
        for chunk in open.chunks(together) {
            let order =
                |&(index, lease): &(usize, u64)| Order { lease, ..self.order(&operations[index]) };
            let orders: Arc<[Order]> = chunk.iter().map(order).collect();
            match self.send_spends(&orders) {
                Ok(call) => calls.push(call),
                Err(failure) => {
                    for (order, &(index, _)) in orders.iter().zip(chunk) {
                        let outcome = &mut *operations[index].outcome;
                        *outcome = self.store.fail(order, &failure);
                        if order.takes_slot() {
                            lock(&self.store.slots).answer(order, outcome, false);
                        }
                    }
                }
            }
        }
    }

    fn send_spends(&self, orders: &Arc<[Order]>) -> Result<Pending, BackendFailure> {
        let mut route = Route::Any {
            may_block: orders.iter().any(|it| it.action.spend().is_some_and(|it| !it.is_request)),
        };
        // A slot may be freed, and a lease be needed, by a job that is queued right behind this one.
        for order in orders.iter().filter(|order| order.takes_slot() || order.lease > 0) {
            route = Route::InOrder;
            if order.takes_slot() {
                lock(&self.store.slots).ask(order);
            }
        }
        let (job, receipt) = Job::new(Arc::clone(orders), Class::Decision);
        self.store.transport.submit(job, route)?;
        Ok(Call::pending(&self.store, Arc::clone(orders), receipt))
    }

    /// Each is a job of its own. They are queued at once, so that they travel in one batch.
    fn manage(
        &self,
        operations: &mut [Operation<'_>],
        asking: &[(usize, u64)],
        calls: &mut Vec<Pending>,
    ) {
        let orders: SmallVec<[_; 1]> =
            asking.iter().map(|&(it, _)| (it, self.order(&operations[it]))).collect();
        // Counts of slots are queued under the lock, or they could overtake each other.
        let mut slots = None;
        let (mut jobs, mut sent) = (Vec::new(), Vec::new());
        for (index, order) in orders {
            let (order, class) = match order.action {
                Action::Settle(settle) => (self.store.resolve(order, settle), Class::Amendment),
                Action::FreeSlot | Action::WithdrawSlot | Action::EndSlot => {
                    let slots = slots.get_or_insert_with(|| lock(&self.store.slots));
                    let count = slots.free(order.client(), order.action);
                    (
                        count.map(|count| Order { position: order.position, ..count }),
                        Class::Amendment,
                    )
                }
                _ => (Some(order), Class::Command),
            };
            let Some(order) = order else {
                operations[index].outcome.verdict = Verdict::Admitted;
                continue;
            };
            self.store.note_refund(&order);
            let orders: Arc<[Order]> = [order].into();
            let (job, receipt) = Job::new(Arc::clone(&orders), class);
            jobs.push(job);
            sent.push((index, orders, receipt));
        }
        let results = self.store.transport.submit_together(jobs);
        drop(slots);
        for ((index, orders, receipt), result) in sent.into_iter().zip(results) {
            match result {
                Ok(()) => calls.push(Call::pending(&self.store, orders, receipt)),
                Err(failure) => {
                    failure.log(orders[0].terms.namespace.name());
                    operations[index].outcome.fail(failure);
                }
            }
        }
    }
}

impl Store for RemoteHandle {
    fn apply(&self, operations: &mut [Operation<'_>]) -> Option<Vec<Pending>> {
        let mut asking = SmallVec::<[(usize, u64); 4]>::new();
        for (index, operation) in operations.iter_mut().enumerate() {
            if let Some(lease) = self.lease_for(operation) {
                asking.push((index, lease));
            }
        }
        let (&(first, _), mut calls) = (asking.first()?, Vec::new());
        match operations[first].action {
            Action::Spend(_) => self.spend(operations, &asking, &mut calls),
            _ => self.manage(operations, &asking, &mut calls),
        }
        Some(calls).filter(|calls| !calls.is_empty())
    }

    fn settings(&self) -> &Settings {
        &self.store.settings
    }

    fn controls(&self) -> &Arc<Controls> {
        self.store.transport.controls()
    }

    fn change(&self, change: Change) -> Answer<bool> {
        self.in_background(self.transport().change(change))
    }

    fn refresh(&self) -> Answer<()> {
        self.store.activity.note_use();
        self.in_background(self.transport().refresh())
    }

    fn note_use(&self) -> bool {
        self.store.activity.note_use();
        self.store.activity.is_asleep()
    }

    fn catch_up(&self, limit: Duration) -> Option<Answer<()>> {
        self.store.activity.is_asleep().then(|| {
            let (activity, refresh) =
                (Arc::clone(&self.store.activity), self.transport().refresh());
            self.in_background(async move {
                let result = timeout(limit, refresh).await;
                activity.set_asleep(false);
                result.unwrap_or(Err(BackendFailure::Timeout(limit)))
            })
        })
    }

    fn evictions(&self) -> Answer<u64> {
        self.in_background(self.transport().evictions())
    }

    fn refused_elsewhere(&self) -> Answer<Vec<RefusedClient>> {
        self.in_background(self.transport().refused_elsewhere())
    }

    fn check(&self, limit: Duration) -> Answer<()> {
        let check = self.transport().check();
        self.in_background(async move {
            timeout(limit, check).await.unwrap_or(Err(BackendFailure::Timeout(limit)))
        })
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn fallback(&self) -> Option<Arc<dyn Store>> {
        // Stored records expire by themselves, so cleanup may have been turned off as needless.
        let make = || LocalStore::new(Settings { cleanup: true, ..self.settings().clone() });
        Some(Arc::clone(self.fallback.get_or_init(make)) as _)
    }

    #[cfg(feature = "metrics")]
    fn breaker_is_open(&self, timeout: Duration) -> Option<bool> {
        Some(self.store.transport.any(&|queue| queue.breaker_is_open(timeout)))
    }
}

impl Drop for RemoteHandle {
    fn drop(&mut self) {
        self.flush_blocking();
    }
}

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|handle| handle.flush_blocking());
    }
}

impl fmt::Debug for RemoteHandle {
    // The connection's `Debug` would print its address.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings().fmt(f)
    }
}
