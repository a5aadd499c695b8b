//! A limiter's counters, which a change of its limits replaces.

use std::sync::{
    Arc,
    atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

use arc_swap::ArcSwap;

use crate::{
    error::ConfigError,
    limit::Rate,
    store::{Counter, LeaseReader, Opened, Plan, Store},
};

/// One plan, opened.
pub struct Counters {
    pub(super) plan: Plan,
    pub(super) backend: Arc<dyn Counter>,
    pub(super) leases: Option<LeaseReader>,
    pub(super) fallback: Option<Arc<dyn Counter>>,
}

/// The counters in force. Until they first change, reading them costs one load of a flag.
pub(super) struct Current {
    first: Arc<Counters>,
    has_changed: AtomicBool,
    latest: ArcSwap<Counters>,
}

impl Counters {
    pub(super) fn open(
        plan: Plan,
        backend: &dyn Store,
        fallback: Option<&dyn Store>,
    ) -> Result<Self, ConfigError> {
        plan.check()?;
        // Each charge brings the fallback all of its limits, as some may be the client's own.
        let rates = plan.rates.iter().map(|rate| Rate { limit: None, ..*rate }).collect();
        let unlimited = Plan { rates, ..plan.clone() };
        let fallback =
            fallback.map(|store| store.open(&unlimited)).transpose()?.map(|it| it.counter);
        let Opened { counter, leases } = backend.open(&plan)?;
        Ok(Self { backend: counter, leases, fallback, plan })
    }
}

impl Current {
    pub fn new(counters: Counters) -> Self {
        let first = Arc::new(counters);
        Self { latest: Arc::clone(&first).into(), first, has_changed: AtomicBool::new(false) }
    }

    #[inline]
    pub fn with<T>(&self, action: impl FnOnce(&Arc<Counters>) -> T) -> T {
        let latest = self.has_changed.load(Acquire).then(|| self.latest.load());
        action(latest.as_deref().unwrap_or(&self.first))
    }

    pub fn get(&self) -> Arc<Counters> {
        self.latest.load_full()
    }

    pub fn set(&self, counters: Counters) {
        self.latest.store(Arc::new(counters));
        self.has_changed.store(true, Release);
    }
}
