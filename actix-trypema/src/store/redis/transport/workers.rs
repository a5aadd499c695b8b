//! A connection on each actix worker, for a request that has Redis to itself. Passing it to the
//! background thread and back would double its time.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use redis::RedisResult;
use tokio::{
    runtime::{Handle, Id},
    sync::watch,
};

use super::{
    driver::{Context, Driver},
    endpoint::Endpoint,
};
use crate::{
    store::{
        redis::connect::{Connection, Connector},
        remote::Job,
    },
    sync::lock,
};

/// A job that has waited this long for its worker's driver is taken over by the background thread.
const BLOCKED_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Workers(Mutex<HashMap<Id, Worker>>);

struct Worker {
    dispatcher: Arc<Endpoint>,
    /// Whether something has waited for a job by blocking the thread that was to send it.
    has_blocked: bool,
    /// What made the background thread dial again, such as a failover, outdates this connection too.
    background: watch::Receiver<Option<RedisResult<Connection>>>,
}

impl Workers {
    /// This worker's dispatcher, if both it and `background` are idle and healthy. Whatever was
    /// queued before has then been answered, so no order is lost.
    pub fn idle(
        &self,
        background: &Endpoint,
        connector: &Connector,
        context: &Arc<Context>,
        may_block: bool,
    ) -> Option<Arc<Endpoint>> {
        let breakers = Some(background.state()).filter(|it| it.is_idle())?.breakers.clone();
        let runtime = actix_rt::Arbiter::try_current().and(Handle::try_current().ok())?;
        let (mut workers, is_healthy) = (lock(&self.0), !breakers.has_failures());
        if let Some(worker) = workers.get(&runtime.id())
            && is_healthy
            && worker.is_running()
            && worker.background.has_changed().is_ok_and(|has_changed| !has_changed)
        {
            let is_usable =
                !(may_block && worker.has_blocked) && worker.dispatcher.state().is_idle();
            return is_usable.then(|| Arc::clone(&worker.dispatcher));
        }
        workers.retain(|id, it| *id != runtime.id() && it.is_running());
        if is_healthy {
            let dispatcher = Arc::<Endpoint>::default();
            dispatcher.state().breakers = breakers;
            let driver =
                Driver::new(Arc::clone(&dispatcher), connector.clone(), Arc::clone(context), true);
            runtime.spawn(driver.run());
            workers.insert(
                runtime.id(),
                Worker {
                    dispatcher,
                    has_blocked: false,
                    background: background.dialled.subscribe(),
                },
            );
        }
        None
    }

    /// Hands `background` the jobs of workers that do not get round to sending them.
    pub fn rescue(&self, background: &Endpoint) {
        for worker in lock(&self.0).values_mut() {
            let is_stuck = |job: &Job| job.queued.elapsed() > BLOCKED_AFTER;
            if worker.dispatcher.state().queue.iter().any(is_stuck) {
                worker.has_blocked = true;
                for mut job in worker.dispatcher.take_waiting() {
                    job.queued = Instant::now();
                    background.forward(job);
                }
            }
        }
    }
}

impl Worker {
    /// Its driver holds the dispatcher too, and ends with the worker's runtime.
    fn is_running(&self) -> bool {
        Arc::strong_count(&self.dispatcher) > 1
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.dispatcher.close();
    }
}
