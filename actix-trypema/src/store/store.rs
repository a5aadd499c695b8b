use std::{future::ready, pin::Pin, sync::Arc, time::Duration};

use smallvec::SmallVec;

use super::{
    controls::{Change, Controls, RefusedClient},
    settings::Settings,
};
use crate::{
    error::BackendFailure,
    record::{Operation, Outcome},
};

/// Keeps clients' records, and applies operations to them.
pub trait Store: Send + Sync {
    /// Applies one request's operations, as [`decide`](crate::record::decide) does. They are all spends,
    /// or none is.
    ///
    /// Where spending cannot be one step, as across a cluster's shards, some may be charged though
    /// another is refused. Those have a ticket, with which the caller gives their cost back.
    ///
    /// What can be decided at once is decided in place. The other outcomes come from the calls that are
    /// returned. If they are `Undecided` though none was refused, apply those operations again.
    fn apply(&self, operations: &mut [Operation<'_>]) -> Option<Vec<Pending>>;

    fn settings(&self) -> &Settings;

    /// This process's copy of what operators have set.
    fn controls(&self) -> &Arc<Controls>;

    /// Makes the change for every instance. Tells whether it replaced or removed something.
    fn change(&self, change: Change) -> Answer<bool> {
        let is_of_limits = matches!(change, Change::Limit(..));
        let has_replaced = self.controls().apply(change);
        if is_of_limits {
            self.controls().notify();
        }
        Box::pin(ready(Ok(has_replaced)))
    }

    /// Brings [`controls`](Self::controls) up to date.
    fn refresh(&self) -> Answer<()> {
        Box::pin(ready(Ok(())))
    }

    /// Notes that a request is about to read the controls. Returns whether they may be outdated, as the
    /// store has been idle.
    fn note_use(&self) -> bool {
        false
    }

    /// As [`refresh`](Self::refresh), within that time, if the store has been idle.
    fn catch_up(&self, _timeout: Duration) -> Option<Answer<()>> {
        None
    }

    /// How many keys its servers have evicted since it connected.
    fn evictions(&self) -> Answer<u64> {
        Box::pin(ready(Ok(0)))
    }

    /// Whom other instances have refused. A client may be listed once for each instance and minute.
    fn refused_elsewhere(&self) -> Answer<Vec<RefusedClient>> {
        Box::pin(ready(Ok(Vec::new())))
    }

    /// Whether it can decide for any client, within that time.
    fn check(&self, _timeout: Duration) -> Answer<()> {
        Box::pin(ready(Ok(())))
    }

    /// Whether other processes see its counts.
    fn is_shared(&self) -> bool {
        false
    }

    /// Counts in this process, with this store's settings. `None` for a store that cannot fail.
    fn fallback(&self) -> Option<Arc<dyn Store>> {
        None
    }

    /// `None` for a store that has no breaker.
    #[cfg(feature = "metrics")]
    fn breaker_is_open(&self, _timeout: Duration) -> Option<bool> {
        None
    }
}

/// The shared stores whose controls a limiter obeys.
#[derive(Clone, Default)]
pub struct SharedStores(Vec<Arc<dyn Store>>);

impl SharedStores {
    pub fn among<'a>(stores: impl IntoIterator<Item = &'a Arc<dyn Store>>) -> Self {
        Self(stores.into_iter().filter(|store| store.is_shared()).cloned().collect())
    }

    /// As [`Store::catch_up`], for all of them. If that fails, the last controls that were seen hold.
    #[inline]
    pub fn catch_up(&self, timeout: impl Fn() -> Duration) -> Option<CatchingUp> {
        let asleep = self.0.iter().filter(|store| store.note_use()).count();
        (asleep > 0).then(|| self.wake(timeout()))
    }

    #[cold]
    fn wake(&self, timeout: Duration) -> CatchingUp {
        let calls: Vec<_> = self.0.iter().filter_map(|store| store.catch_up(timeout)).collect();
        Box::pin(async {
            for call in calls {
                let _ = call.await;
            }
        })
    }
}

pub type CatchingUp = Pin<Box<dyn Future<Output = ()> + Send>>;

/// A call that is on its way. It gives each of its operations' outcomes with that operation's position.
/// Dropping it undoes what it spends; any other action still takes place.
pub type Pending = Pin<Box<dyn Future<Output = SmallVec<[(usize, Outcome); 1]>> + Send>>;

/// The answer to a call that no request waits for.
pub type Answer<T> = Pin<Box<dyn Future<Output = Result<T, BackendFailure>> + Send>>;
