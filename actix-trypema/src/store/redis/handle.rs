//! What a backend's clones and limiters hold: its store, its leases, and their return at shutdown.

use std::{
    cell::RefCell,
    fmt,
    sync::{Arc, Weak, mpsc},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::{
    check::check_every_shard,
    connect::url::Seeds,
    store::RedisStore,
    transport::{Dispatcher, background},
};
use crate::{
    error::{BackendFailure, ConfigError},
    key::{Namespace, StoredKey},
    store::{
        controls::{Change, Controls, RefusedClient},
        decision::Standing,
        leases::Leases,
        operation::{Answer, Operation, Pending, RulesId, Store},
        settings::Settings,
    },
};

const FLUSH_WAIT: Duration = Duration::from_secs(1);

thread_local! {
    // actix does not wait for its workers to drop their apps, so the process may end before the
    // last handle is gone. It does not end before the thread that built the backend.
    static AT_THREAD_EXIT: RefCell<Vec<FlushOnDrop>> = const { RefCell::new(Vec::new()) };
}

/// No background task holds one, because dropping it blocks.
pub(super) struct BackendHandle {
    pub store: Arc<RedisStore>,
    /// Only `Hybrid` has them.
    leases: Option<Arc<Leases>>,
}

struct FlushOnDrop(Weak<BackendHandle>);

impl BackendHandle {
    pub fn start(
        seeds: Seeds,
        settings: Settings,
        may_lease: bool,
    ) -> Result<Arc<Self>, ConfigError> {
        let interval = Duration::from_millis(settings.sync_interval.as_milliseconds());
        let store = RedisStore::start(seeds, settings)?;
        let leases = may_lease.then(|| Leases::around(Arc::clone(&store) as _));
        if let Some(leases) = &leases {
            background::repeat(store.runtime, leases, interval, Leases::return_idle);
        }
        let handle = Arc::new(Self { store, leases });
        AT_THREAD_EXIT.with_borrow_mut(|guards| {
            guards.retain(|guard| guard.0.strong_count() > 0);
            guards.push(FlushOnDrop(Arc::downgrade(&handle)));
        });
        Ok(handle)
    }

    /// Gives every lease back. The future waits for that, and for every amended cost to be stored.
    pub fn flush(&self) -> impl Future<Output = Result<(), BackendFailure>> + use<> {
        let returns = self.leases.as_deref().map(Leases::return_all).unwrap_or_default();
        let store = Arc::clone(&self.store);
        let flush = async move {
            let returned = join_all(returns).await;
            if let Some(failure) = returned.iter().flatten().find_map(|it| it.decision.failure()) {
                return Err(failure.cause.clone());
            }
            while store.router.any(Dispatcher::has_amendments) {
                sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        async {
            timeout(FLUSH_WAIT, flush).await.unwrap_or(Err(BackendFailure::Timeout(FLUSH_WAIT)))
        }
    }

    /// The answer can be awaited under any runtime.
    pub fn in_background<T, F>(&self, call: impl FnOnce(Arc<RedisStore>) -> F) -> Answer<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, BackendFailure>> + Send + 'static,
    {
        let task = self.store.runtime.spawn(call(Arc::clone(&self.store)));
        Box::pin(async { task.await.unwrap_or_else(|_| Err(BackendFailure::lost())) })
    }

    fn flush_blocking(&self) {
        let flush = self.flush();
        if self.store.router.any(Dispatcher::has_amendments) {
            let (done, wait) = mpsc::channel();
            self.store.runtime.spawn(async move { done.send(flush.await) });
            let _ = wait.recv_timeout(FLUSH_WAIT);
        }
    }
}

impl Store for BackendHandle {
    fn apply(&self, operations: &mut [Operation]) -> Vec<Pending> {
        match &self.leases {
            Some(leases) => leases.apply(operations),
            None => self.store.apply(operations),
        }
    }

    fn spend_leased(
        &self,
        namespace: Namespace,
        key: &StoredKey,
        rules: RulesId,
        cost: u64,
    ) -> Option<Standing> {
        self.leases.as_ref()?.spend_leased(&(namespace, *key), rules, cost)
    }

    fn settings(&self) -> &Settings {
        self.store.settings()
    }

    fn controls(&self) -> &Arc<Controls> {
        self.store.controls()
    }

    fn change(&self, change: Change) -> Answer<bool> {
        self.in_background(async |store| store.shared.change(change).await)
    }

    fn refresh(&self) -> Answer<()> {
        self.in_background(async |store| store.shared.refresh().await)
    }

    fn refused_elsewhere(&self) -> Answer<Vec<RefusedClient>> {
        self.in_background(async |store| store.read_refused().await)
    }

    fn check(&self, limit: Duration) -> Answer<()> {
        self.in_background(async move |store| {
            let check = timeout(limit, check_every_shard(&store));
            check.await.unwrap_or(Err(BackendFailure::Timeout(limit)))
        })
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn fallback(&self) -> Option<Arc<dyn Store>> {
        self.store.fallback()
    }

    #[cfg(feature = "metrics")]
    fn breaker_is_open(&self, timeout: Duration) -> Option<bool> {
        self.store.breaker_is_open(timeout)
    }
}

impl Drop for BackendHandle {
    fn drop(&mut self) {
        self.flush_blocking();
    }
}

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|handle| handle.flush_blocking());
    }
}

impl fmt::Debug for BackendHandle {
    // The connection's `Debug` would print its address.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings().fmt(f)
    }
}
