//! What a backend's clones and limiters hold: its store, its leases, and their return at shutdown.

use std::{
    cell::RefCell,
    fmt,
    sync::{Arc, Weak, mpsc},
    time::Duration,
};

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::{
    background, counter::RedisCounter, dispatcher::Dispatcher, store::RedisStore, url::Seeds,
};
use crate::{
    error::{BackendFailure, ConfigError},
    store::{
        counter::{Opened, Plan},
        leases::{LeasedCounter, Leases},
        once_map::OnceMap,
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
    leases: Arc<OnceMap<Arc<str>, Leases>>,
    may_lease: bool,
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
        let handle = Arc::new(Self { store, leases: Arc::default(), may_lease });
        if may_lease {
            background::repeat(handle.store.runtime, &handle.leases, interval, |namespaces| {
                namespaces.values().iter().for_each(|leases| leases.return_idle());
            });
        }
        AT_THREAD_EXIT.with_borrow_mut(|guards| {
            guards.retain(|guard| guard.0.strong_count() > 0);
            guards.push(FlushOnDrop(Arc::downgrade(&handle)));
        });
        Ok(handle)
    }

    pub fn open(self: &Arc<Self>, plan: &Plan) -> Result<Opened, ConfigError> {
        let counter = RedisCounter::open(&self.store, plan)?;
        let leases = self.leases.get_or(Arc::clone(&plan.namespace), Leases::default);
        // A block must hold on every instance at once.
        let may_lease = self.may_lease && plan.block_for.is_none();
        Ok(LeasedCounter::open(counter, leases, plan, may_lease, Arc::<Self>::clone(self)))
    }

    /// Gives every lease back. The future waits for that, and for every amended cost to be stored.
    pub fn flush(&self) -> impl Future<Output = Result<(), BackendFailure>> + use<> {
        let returns: Vec<_> = self.leases.values().iter().flat_map(|it| it.return_all()).collect();
        let store = Arc::clone(&self.store);
        let flush = async move {
            try_join_all(returns).await?;
            while store.router.any(Dispatcher::has_amendments) {
                sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        async {
            timeout(FLUSH_WAIT, flush).await.unwrap_or(Err(BackendFailure::Timeout(FLUSH_WAIT)))
        }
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
        self.store.settings.fmt(f)
    }
}
