//! What this instance knows of a store's clients, and keeps up to date there.

use std::{
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    runtime::Handle,
    time::{sleep, timeout},
};

use super::{
    activity::{AWAKE_FOR, Activity},
    dispatcher::Dispatcher,
    followed::{Answer, Charged, Followed},
    job::{Class, Job, Receipt},
    leases::Leases,
    loss,
    order::Order,
    refusals::Refusals,
    slots::Slots,
    transport::{Route, Transport},
};
use crate::{
    background,
    error::BackendFailure,
    key::Namespace,
    record::{Action, Outcome, Settle, Ticket},
    store::settings::Settings,
    sync::{OnceArray, lock},
};

const UPKEEP_PAUSE: Duration = Duration::from_secs(1);
/// How many renewals are queued at a time, and so the most that a decision waits behind.
const RENEWALS_AT_ONCE: usize = 64;

pub(super) struct RemoteStore {
    pub settings: Settings,
    pub transport: Arc<dyn Transport>,
    pub activity: Arc<Activity>,
    pub runtime: &'static Handle,
    pub slots: Mutex<Slots>,
    pub followed: Mutex<Followed>,
    /// Only `Hybrid` has them.
    pub leases: Option<Leases>,
    /// By the namespace's index.
    refusals: OnceArray<Refusals>,
}

impl RemoteStore {
    pub fn start(transport: Arc<dyn Transport>, settings: Settings, may_lease: bool) -> Arc<Self> {
        let store = Arc::new(Self {
            activity: Arc::clone(transport.activity()),
            transport,
            runtime: background::runtime(),
            slots: Mutex::default(),
            followed: Mutex::default(),
            leases: may_lease.then(|| Leases::new(&settings)),
            refusals: OnceArray::default(),
            settings,
        });
        store.runtime.spawn(upkeep(Arc::downgrade(&store)));
        store.runtime.spawn(poll(Arc::downgrade(&store)));
        if may_lease {
            let pause = store.settings.sync_interval;
            background::repeat(&store, pause, |store| {
                store
                    .leases
                    .iter()
                    .for_each(|it| it.return_idle(|refund| drop(store.amend(refund))));
            });
        }
        store
    }

    pub fn refusals(&self, namespace: Namespace) -> &Refusals {
        self.refusals.cell(namespace.index()).get_or_init(|| Refusals::new(&self.settings))
    }

    pub fn send(&self, order: Order, class: Class) -> Result<Receipt, BackendFailure> {
        self.activity.note_use();
        let (job, receipt) = Job::new([order].into(), class);
        self.transport.submit(job, Route::InOrder).map(|()| receipt)
    }

    /// Sends what no caller waits for.
    pub fn amend(&self, order: Order) -> Option<Receipt> {
        let namespace = order.terms.namespace;
        self.note_refund(&order);
        self.send(order, Class::Amendment).inspect_err(|failure| failure.log(namespace.name())).ok()
    }

    /// Whether an amendment is on its way, or a charge has yet to be reported.
    pub fn owes(&self) -> bool {
        self.transport.any(&Dispatcher::has_amendments) || background::has_owed_tasks()
    }

    pub fn note_refund(&self, order: &Order) {
        if matches!(order.action, Action::Settle(settle) if settle.cost < settle.charged) {
            self.refusals(order.terms.namespace).invalidate(&order.key);
        }
    }

    /// What must be sent now for the settlement. If the store has yet to say what it charged, the
    /// settlement is sent when it has.
    pub fn resolve(self: &Arc<Self>, order: Order, settle: Settle) -> Option<Order> {
        let id = match settle.ticket {
            Ticket::Charged(_) => return Some(order),
            Ticket::Uncharged => return None,
            Ticket::Followed(id) => id,
        };
        let (spend, answer) = lock(&self.followed).end(id)?;
        let settling = move |charge: Option<Charged>| {
            if charge.is_none() && spend.is_held() {
                loss::report(&order, "it is not known what its request was charged");
            }
            charge?.settlement(&spend, settle.cost, order)
        };
        match answer {
            Answer::Known(charge) => settling(charge),
            Answer::Awaited(charge) => {
                let store = Arc::clone(self);
                self.runtime
                    .spawn(async move { drop(settling(charge.await).map(|it| store.amend(it))) });
                None
            }
        }
    }

    /// For a request that asked for a slot, and left before it had the answer.
    pub fn undo_slot(&self, spend: &Order, was_taken: bool) {
        let mut slots = lock(&self.slots);
        let ticket = was_taken.then_some(Ticket::Uncharged);
        slots.answer(spend, &mut Outcome { ticket, ..Outcome::default() }, true);
        if let Some(count) =
            was_taken.then(|| slots.free(spend.client(), Action::FreeSlot)).flatten()
        {
            self.amend(count);
        }
    }

    /// The outcome of an order that the store did not decide. What is known without it still holds.
    pub fn fail(&self, order: &Order, failure: &BackendFailure) -> Outcome {
        let mut outcome = order.blank_outcome();
        if order.action.spend().is_some() {
            self.refusals(order.terms.namespace).recall(order, &mut outcome);
            outcome.ticket = order.takes_slot().then_some(Ticket::Uncharged);
        }
        if outcome.is_undecided() {
            outcome.fail(failure.clone());
        }
        outcome
    }

    async fn renew_slots(&self) {
        loop {
            let receipts: Vec<_> = {
                let mut slots = lock(&self.slots);
                let due = std::iter::from_fn(|| slots.next_renewal()).take(RENEWALS_AT_ONCE);
                due.flat_map(|renewal| self.send(renewal, Class::Upkeep)).collect()
            };
            if receipts.is_empty() {
                break;
            }
            // A shard that is down must not hold up the renewals for the others.
            let _ =
                timeout(UPKEEP_PAUSE / 20, join_all(receipts.into_iter().map(Receipt::replies)))
                    .await;
        }
    }

    async fn renew_holds(&self) {
        let due = lock(&self.followed).due();
        for ids in due.chunks(RENEWALS_AT_ONCE) {
            for &id in ids {
                lock(&self.followed).renew(id, |renewal| self.amend(renewal));
            }
            sleep(Duration::from_millis(1)).await;
        }
    }
}

/// Keeps the controls up to date, for as long as the store is in use.
async fn poll(store: Weak<RemoteStore>) {
    let mut last_use = Instant::now();
    while let Some(store) = store.upgrade() {
        let (activity, transport) = (Arc::clone(&store.activity), Arc::clone(&store.transport));
        drop(store);
        let pause = transport.poll_pause();
        if activity.take_use() {
            last_use = Instant::now();
        }
        let is_idle = last_use.elapsed() > AWAKE_FOR;
        if let Some(transport) = Some(transport).filter(|_| !is_idle) {
            // An outage is logged by the decisions that it fails.
            let _ = transport.poll().await;
        }
        activity.set_asleep(is_idle);
        sleep(pause).await;
    }
}

/// Forgets refusals that have ended, and renews slots and holds, for as long as the store lives.
async fn upkeep(store: Weak<RemoteStore>) {
    loop {
        sleep(UPKEEP_PAUSE).await;
        let Some(store) = store.upgrade() else { return };
        store.refusals.values().for_each(Refusals::sweep);
        tokio::join!(store.renew_slots(), store.renew_holds());
    }
}
