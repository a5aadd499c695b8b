//! When `Hybrid`'s counts go to Redis: each interval, on request, and at shutdown.

use std::{
    cell::RefCell,
    sync::{Arc, Weak, mpsc},
    time::Duration,
};

use futures_util::future::join_all;
use trypema::TrypemaError;

use super::{
    background::Background,
    remote::{Remote, UPKEEP},
    shares::Shares,
    turn::Turn,
};
use crate::{
    backend::{Reply, stripes::lock},
    stored_key::StoredKey,
};

/// Enough to fill the connection, and few enough that a request's own call never waits long.
const KEYS_AT_ONCE: usize = 64;
const FLUSH_WAIT: Duration = Duration::from_secs(1);

thread_local! {
    // actix does not wait for its workers to drop their apps, so the process may end before the
    // last handle is gone. It does not end before the thread that built the backend.
    static AT_THREAD_EXIT: RefCell<Vec<FlushOnDrop>> = const { RefCell::new(Vec::new()) };
}

/// Held by the backend's clones and limiters, but by no background task: dropping it blocks.
pub(super) struct Syncer {
    // Fields drop in order, and this one needs the shares alive.
    last_flush: FlushOnDrop,
    pub shares: Arc<Shares>,
}

impl Syncer {
    pub fn start(remote: &Remote) -> Self {
        let shares = Arc::new(Shares::default());
        let background = &remote.background;
        let interval = Duration::from_millis(remote.link.sync_interval.as_milliseconds());
        background.repeat(&shares, interval, sync_queued);
        background.repeat(&shares, UPKEEP, |shares| async move { shares.sweep() });

        let guard = || FlushOnDrop(Arc::downgrade(&shares), background.clone());
        AT_THREAD_EXIT.with_borrow_mut(|guards| {
            guards.retain(|guard| guard.0.strong_count() > 0);
            guards.push(guard());
        });
        Self { last_flush: guard(), shares }
    }

    pub fn flush(&self) -> Reply<()> {
        self.last_flush.1.call(FLUSH_WAIT, flush(Arc::clone(&self.shares)))
    }
}

async fn sync_queued(shares: Arc<Shares>) {
    let mut keys = std::mem::take(&mut *lock(&shares.queue));
    while !keys.is_empty() {
        let batch = keys.split_off(keys.len().saturating_sub(KEYS_AT_ONCE));
        let results = join_all(batch.into_iter().map(|key| sync(&shares, key))).await;
        if results.iter().any(Result::is_err) {
            lock(&shares.queue).append(&mut keys);
            tokio::time::sleep(UPKEEP).await;
        }
    }
}

async fn sync(shares: &Shares, key: StoredKey) -> Result<(), TrypemaError> {
    let turn = Turn::take(shares, key).await;
    turn.dequeued();
    turn.send().await
}

async fn flush(shares: Arc<Shares>) -> Result<(), TrypemaError> {
    for batch in shares.unconfirmed().chunks(KEYS_AT_ONCE) {
        let sends = batch.iter().map(|&key| {
            let shares = &shares;
            async move { Turn::take(shares, key).await.send().await }
        });
        join_all(sends).await.into_iter().collect::<Result<(), _>>()?;
    }
    Ok(())
}

struct FlushOnDrop(Weak<Shares>, Background);

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        let Some(shares) = self.0.upgrade().filter(|shares| !shares.unconfirmed().is_empty())
        else {
            return;
        };
        let (done, wait) = mpsc::channel();
        self.1.0.spawn(async move { done.send(flush(shares).await) });
        let _ = wait.recv_timeout(FLUSH_WAIT);
    }
}
