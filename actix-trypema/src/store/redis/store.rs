//! Applies a request's operations in Redis: from what is already known, or by sending them.

use std::{
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use tokio::{runtime::Handle, task::AbortHandle, time::sleep};

use super::{
    call::{Call, LateCalls},
    connect::url::Seeds,
    controls::SharedControls,
    import::{self, Import},
    refusals::Refusals,
    script::{Errand, Packer, SCRIPT},
    slots::{RENEW_AFTER, Slots},
    transport::{COMMAND_TIMEOUT, Class, Job, Part, Protocol, Receipt, Router, background},
};
use crate::{
    error::{BackendFailure, ConfigError},
    key::Namespace,
    store::{
        controls::Controls,
        decision::Verdict,
        local::LocalStore,
        operation::{Action, Operation, Pending, Store, Ticket},
        settings::Settings,
    },
    sync::{OnceArray, lock},
};

const UPKEEP_PAUSE: Duration = Duration::from_secs(1);
/// How many renewals of slots are queued at a time, and so the most that a decision waits behind.
const RENEWALS_AT_ONCE: usize = 64;
const MAX_PREFIX: usize = 200;

pub(super) struct RedisStore {
    this: Weak<Self>,
    pub packer: Packer,
    pub runtime: &'static Handle,
    pub router: Arc<Router>,
    pub import: Arc<Import>,
    pub shared: Arc<SharedControls>,
    pub slots: Mutex<Slots>,
    pub late_calls: LateCalls,
    /// By the namespace's index.
    refusals: OnceArray<Refusals>,
    fallback: OnceLock<Arc<LocalStore>>,
    routing: AbortHandle,
}

impl RedisStore {
    /// It connects in the background, so that an app starts while Redis is down.
    pub fn start(seeds: Seeds, settings: Settings) -> Result<Arc<Self>, ConfigError> {
        if settings.prefix.len() > MAX_PREFIX {
            return Err(ConfigError::PrefixTooLong);
        }
        settings.check()?;
        let (runtime, import) = (background::runtime()?, Arc::new(Import::new(&settings)));
        let protocol = Protocol {
            root: format!("{}.v2:", settings.prefix),
            script: &SCRIPT,
            prelude: &import::SCRIPT,
            on_prelude_error: Box::new({
                let import = Arc::clone(&import);
                move |error| import.stop_if_impossible(error)
            }),
        };
        let (router, routing) = Router::start(runtime, seeds, protocol);
        let shared = Arc::new(SharedControls::new(Arc::clone(&router), &settings.clock));
        let routing = runtime.spawn({
            let (import, router, shared) = (import.clone(), router.clone(), shared.clone());
            async move { tokio::join!(routing, import.run(&router), shared.poll()) }
        });
        let store = Arc::new_cyclic(|this| {
            let (slots, late_calls, refusals, fallback) = Default::default();
            let packer = Packer { settings, instance: fastrand::u32(1..) };
            let (this, routing) = (this.clone(), routing.abort_handle());
            Self {
                this,
                packer,
                runtime,
                router,
                import,
                shared,
                slots,
                late_calls,
                refusals,
                fallback,
                routing,
            }
        });
        runtime.spawn(upkeep(Arc::downgrade(&store)));
        runtime.spawn(Self::share_refused(Arc::downgrade(&store)));
        Ok(store)
    }

    pub fn refusals(&self, namespace: Namespace) -> &Refusals {
        self.refusals.cell(namespace.index()).get_or_init(|| Refusals::new(&self.packer.settings))
    }

    /// A job for the parts, which are of these operations.
    pub fn job(&self, operations: &[Operation], parts: Vec<Part>, class: Class) -> (Job, Receipt) {
        // A request waits for the most patient of its limiters anyway.
        let timeout = match class {
            Class::Decision | Class::Amendment => {
                operations.iter().map(|it| it.terms.timeout).max()
            }
            Class::Upkeep => Some(RENEW_AFTER),
            Class::Command => None,
        };
        let timeout = timeout.unwrap_or(COMMAND_TIMEOUT);
        let (mut job, receipt) = Job::new(parts, class, operations[0].terms.namespace, timeout);
        if !self.router.is_sharded() {
            job.prelude = self.import.calls_before(operations);
        }
        (job, receipt)
    }

    pub fn errand(
        &self,
        operation: &Operation,
        errand: Errand,
        class: Class,
    ) -> Result<Receipt, BackendFailure> {
        let parts = vec![self.packer.errand(operation, errand)];
        let (job, receipt) = self.job(std::slice::from_ref(operation), parts, class);
        self.router.submit(job).map(|()| receipt)
    }

    fn this(&self) -> Arc<Self> {
        self.this.upgrade().expect("a store is only made in an `Arc`")
    }

    fn spend(&self, operations: &mut [Operation]) -> Vec<Pending> {
        let wants_quotas = |it: &Operation| it.spend().is_some_and(|spend| spend.wants_quotas);
        let must_ask = operations.len() > 1 && operations.iter().any(wants_quotas);
        for operation in operations.iter_mut().filter(|_| !must_ask) {
            if let Some(errand) = self.refusals(operation.terms.namespace).repeat(operation) {
                let _ = self.errand(operation, errand, Class::Command);
            }
        }
        if operations.iter().any(Operation::vetoes) {
            return Vec::new();
        }
        // A script can touch only one shard, so there each operation is a call of its own.
        let together = if self.router.is_sharded() { 1 } else { operations.len() };
        operations
            .chunks_mut(together)
            .filter_map(|chunk| Call::spend(self.this(), chunk))
            .collect()
    }

    /// Each is a job of its own. They are queued at once, so that they travel in one batch.
    fn manage(&self, operations: &mut [Operation]) -> Vec<Pending> {
        let mut slots = None;
        let (mut jobs, mut sent) = (Vec::new(), Vec::new());
        for operation in operations {
            let (part, class) = match operation.action {
                Action::Settle(settle) if let Ticket::Unanswered { call } = settle.ticket => {
                    call.inspect(|&call| {
                        self.late_calls.settle(self.this(), call, operation, settle);
                    });
                    (None, Class::Amendment)
                }
                Action::Settle(settle) => {
                    if settle.cost < settle.charged {
                        self.refusals(operation.terms.namespace).invalidate(&operation.key);
                    }
                    (Some(self.packer.operation(operation)), Class::Amendment)
                }
                Action::FreeSlot | Action::WithdrawSlot | Action::EndSlot => {
                    let errand = slots.get_or_insert_with(|| lock(&self.slots)).free(operation);
                    (errand.map(|errand| self.packer.errand(operation, errand)), Class::Amendment)
                }
                _ => (Some(self.packer.operation(operation)), Class::Command),
            };
            let Some(part) = part else {
                operation.decision.verdict = Verdict::Admitted;
                continue;
            };
            let (job, receipt) = self.job(std::slice::from_ref(operation), vec![part], class);
            jobs.push(job);
            sent.push((operation, receipt));
        }
        let results = self.router.submit_together(jobs);
        drop(slots);
        let call =
            |((operation, receipt), result): ((&mut Operation, _), Result<(), BackendFailure>)| {
                if let Err(failure) = result {
                    failure.log(operation.terms.namespace.name());
                    operation.decision.fail(failure);
                    return None;
                }
                Some(Call::manage(self.this(), operation.clone(), receipt))
            };
        sent.into_iter().zip(results).filter_map(call).collect()
    }
}

impl Store for RedisStore {
    fn apply(&self, operations: &mut [Operation]) -> Vec<Pending> {
        for operation in &mut *operations {
            if let Some(last) =
                operation.decision.quotas.iter().position(|it| !it.rule.kind.is_window())
            {
                operation.decision.quotas[last].used = lock(&self.slots).withdrawn(operation);
            }
        }
        let are_spends = operations.iter().any(|operation| operation.spend().is_some());
        if are_spends { self.spend(operations) } else { self.manage(operations) }
    }

    fn settings(&self) -> &Settings {
        &self.packer.settings
    }

    fn controls(&self) -> &Arc<Controls> {
        &self.shared.controls
    }

    fn fallback(&self) -> Option<Arc<dyn Store>> {
        // Keys in Redis expire by themselves, so cleanup may have been turned off as needless.
        let make = || LocalStore::new(Settings { cleanup: true, ..self.packer.settings.clone() });
        Some(Arc::clone(self.fallback.get_or_init(make)) as _)
    }

    #[cfg(feature = "metrics")]
    fn breaker_is_open(&self, timeout: Duration) -> Option<bool> {
        Some(self.router.any(|node| node.breaker_is_open(timeout)))
    }
}

/// Forgets refusals that have ended, and renews slots, for as long as the store lives.
async fn upkeep(store: Weak<RedisStore>) {
    loop {
        sleep(UPKEEP_PAUSE).await;
        let Some(store) = store.upgrade() else { return };
        store.refusals.values().for_each(Refusals::sweep);
        loop {
            let receipts: Vec<_> = {
                let mut slots = lock(&store.slots);
                let due = std::iter::from_fn(|| slots.next_renewal()).take(RENEWALS_AT_ONCE);
                due.flat_map(|(operation, errand)| store.errand(&operation, errand, Class::Upkeep))
                    .collect()
            };
            if receipts.is_empty() {
                break;
            }
            // A shard that is down must not hold up the renewals for the others.
            let answers =
                receipts.into_iter().map(|mut it| async move { drop(it.delivery().await) });
            let _ =
                tokio::time::timeout(UPKEEP_PAUSE / 20, futures_util::future::join_all(answers))
                    .await;
        }
    }
}

impl Drop for RedisStore {
    fn drop(&mut self) {
        self.routing.abort();
        self.router.dispatchers().iter().for_each(|dispatcher| dispatcher.close());
    }
}
